"""Unfused neighborhood attention: products of whole halos, scattered to slots or gathered from them."""

import triton
import triton.language as tl

from ..common.device_tables import BlockSchedule
from ..common.scores import sum_biases
from ..common.slots import Slots, first_slot, moved, slot_offsets
from ..common.softmax import Scale
from .boxes import LONE, QK, Box, Frame, load_columns, load_rows, store_rows, unhoisted, visible
from .mainloop import Gather, mainloop
from .pairs import pairs_in
from .products import over_channels, over_tokens


@triton.jit
def _slots(operands: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr) -> tuple:
    """Return what each query and each key add to the address of a pair's slot, which pairs count, and their biases."""
    rows, columns = (frame.origin, frame.row_offsets), (box.origin, box.offsets)
    queries, keys = slot_offsets(operands[2], frame.schedule, rows, columns, cfg, cfg.flat)
    bias = sum_biases(frame.score_mod, pairs_in(frame, box, cfg, LONE), None, cfg, -1) if len(cfg.biases) > 0 else ()
    seen = visible(frame, box.run, box.indices, cfg)
    return queries, keys, seen if cfg.rows_are_keys else tl.trans(seen), bias


@triton.jit
def _zero(cfg: tl.constexpr) -> tuple:
    return () if cfg.writes_slots else (tl.zeros([cfg.rows, cfg.width], tl.float32),)


@triton.jit
def _hold(operands: tl.tuple, frame: Frame, batch: tl.tensor, head: tl.tensor, cfg: tl.constexpr) -> tuple:
    return (load_rows(operands[0][0], frame, batch, head, cfg, QK),) if cfg.writes_slots else ()


@triton.jit
def _step(state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr, KIND: tl.constexpr) -> tuple:
    operands, rows, hoisted = fixed
    queries, keys, seen, bias = hoisted if KIND == LONE else _slots(operands, frame, box, cfg)
    columns = load_columns(operands[1], frame, box, cfg, QK, KIND)
    batch_head = box.batch, box.query_head, frame.residue
    first = first_slot(operands[2], frame.schedule, batch_head, box.origin if cfg.rows_are_keys else frame.origin)
    # Keys by queries, because Triton lays a warp's lanes along the first axis, and a query's slots are neighbours.
    at = moved((first + keys)[:, None], unhoisted(queries, box.batch)[None, :], cfg.ptx)
    if cfg.writes_slots:
        scores = over_channels(rows, (columns,), cfg)
        if len(cfg.biases) > 0:
            scores = tl.fma(scores, 1.0, bias)  # As a plain sum, Triton would add each term of the product to the bias.
        tl.store(at, tl.trans(scores), seen)
    else:
        weights = tl.load(at, seen, 0.0)
        state = (over_tokens(weights if cfg.rows_are_keys else weights.T, columns, state[0], cfg),)
    return state


@triton.jit
def _finish(
    state: tl.tuple,
    operands: tl.tuple,
    rows: tl.tuple,
    frame: Frame,
    batch: tl.tensor,
    head: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    if not cfg.writes_slots:
        store_rows(state[0], operands[0][0], frame, batch, head, cfg, QK)


@triton.jit
def unfused_kernel(
    rows: tl.tuple,
    columns: tl.tuple,
    slots: Slots,
    group: tl.tensor,
    schedule: BlockSchedule,
    gather: Gather,
    score_mod: tl.tuple,
    scale: Scale,
    cfg: tl.constexpr,
) -> None:
    """Write the slots from rows and columns, or the rows from slots and columns."""
    operands = (rows, columns, slots)
    mainloop(_slots, _zero, _hold, _step, _finish, operands, group, schedule, gather, score_mod, scale, cfg)
