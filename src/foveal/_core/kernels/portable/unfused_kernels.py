"""Unfused neighborhood attention: products of whole halos, scattered to slots or gathered from them."""

import triton
import triton.language as tl

from ..common.block_schedule import class_offset, class_steps, dot3
from ..common.device_tables import BlockSchedule
from ..common.operands import Operand
from ..common.scores import sum_biases
from ..common.softmax import Scale
from .boxes import LONE, QK, Box, Frame, load_columns, load_rows, store_rows, unhoisted, visible
from .mainloop import Gather, mainloop
from .pairs import pairs_in


@triton.jit
def _window_start(starts: tl.tuple, origin: tl.tuple, offsets: tl.tuple, extent: tl.tuple) -> tuple:
    x = tl.load(starts[0] + tl.minimum(origin[0] + offsets[0], extent[0] - 1))
    y = tl.load(starts[1] + tl.minimum(origin[1] + offsets[1], extent[1] - 1))
    return x, y, tl.load(starts[2] + tl.minimum(origin[2] + offsets[2], extent[2] - 1))


@triton.jit
def _slots(operands: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr) -> tuple:
    """Return what each query and each key add to the address of a pair's slot, which pairs count, and their biases.

    `starts` are, per axis, the first key of each query's window, and `steps` those between a window's slots.
    """
    _rows, _columns, slotted, starts, steps = operands
    if cfg.rows_are_keys:
        query_origin, query_offsets, key_origin, key_offsets = box.origin, box.offsets, frame.origin, frame.row_offsets
    else:
        query_origin, query_offsets, key_origin, key_offsets = frame.origin, frame.row_offsets, box.origin, box.offsets
    along = slotted.strides.dim
    x, y, z = class_steps(slotted.strides, frame.schedule)
    if cfg.flat:
        along, x, y, z = along.to(tl.int32), x.to(tl.int32), y.to(tl.int32), z.to(tl.int32)
    extent = frame.schedule.columns if cfg.rows_are_keys else frame.schedule.rows
    first = dot3(_window_start(starts, query_origin, query_offsets, extent), steps)
    queries = dot3(query_offsets, (x, y, z)) + (dot3(key_origin, steps) - first) * along
    keys = dot3(key_offsets, steps) * along
    bias = sum_biases(frame.score_mod, pairs_in(frame, box, cfg, LONE), None, cfg, -1) if len(cfg.biases) > 0 else ()
    seen = visible(frame, box.run, box.indices, cfg)
    return queries, keys, seen if cfg.rows_are_keys else tl.trans(seen), bias


@triton.jit
def _first_slot(slotted: Operand, frame: Frame, box: Box, cfg: tl.constexpr) -> tl.tensor:
    origin = box.origin if cfg.rows_are_keys else frame.origin
    start = class_offset(slotted.strides, box.batch, box.query_head, frame.residue)
    return slotted.data + (start + dot3(origin, class_steps(slotted.strides, frame.schedule)))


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
    # Keys by queries, because Triton lays a warp's lanes along the first axis, and a query's slots are neighbours.
    at = _first_slot(operands[2], frame, box, cfg) + (unhoisted(queries, box.batch)[None, :] + keys[:, None])
    if cfg.writes_slots:
        scores = tl.dot(rows[0], columns.T, input_precision=cfg.precision)
        if len(cfg.biases) > 0:
            scores = tl.fma(scores, 1.0, bias)  # As a plain sum, Triton would add each term of the product to the bias.
        tl.store(at, tl.trans(scores), seen)
    else:
        weights = tl.load(at, seen, 0.0)
        state = (tl.dot(weights if cfg.rows_are_keys else weights.T, columns, state[0], input_precision=cfg.precision),)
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
    slotted: Operand,
    steps: tl.tuple,
    group: tl.tensor,
    starts: tl.tuple,
    schedule: BlockSchedule,
    gather: Gather,
    score_mod: tl.tuple,
    scale: Scale,
    cfg: tl.constexpr,
) -> None:
    """Write the slots from rows and columns, or the rows from slots and columns."""
    operands = (rows, columns, slotted, starts, steps)
    mainloop(_slots, _zero, _hold, _step, _finish, operands, group, schedule, gather, score_mod, scale, cfg)
