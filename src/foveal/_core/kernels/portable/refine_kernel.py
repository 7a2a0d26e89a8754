"""A pass over the scores that makes float32 gradients as exact as those of a plain softmax.

Backward works from saved statistics, whose rounding shows in float32 where a gradient's terms cancel. This pass takes
each query's delta from the very products that backward subtracts it from, and its sum from the very weights.
"""

import triton
import triton.language as tl

from ..common.bwd_preprocess import DELTA, OFFSET, ROW_MAX, Statistics, statistics_at
from ..common.device_tables import BlockSchedule
from ..common.scores import sink_of
from ..common.softmax import Scale
from .boxes import Box, Frame, rows_inside
from .mainloop import Gather, mainloop
from .pairs import hoist_shift, hold_rows, recompute, weight_gradients


@triton.jit
def _zero(cfg: tl.constexpr) -> tuple:
    return tl.zeros([cfg.rows], tl.float32), tl.zeros([cfg.rows], tl.float32)


@triton.jit
def _step(state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr, KIND: tl.constexpr) -> tuple:
    rows, pairs = fixed[1], recompute(fixed, frame, box, cfg, KIND)
    return state[0] + tl.sum(pairs.weights, 1), state[1] + tl.sum(
        pairs.weights * weight_gradients(rows, pairs, frame, cfg), 1
    )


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
    mass, moment = state
    if cfg.sink:
        mass += tl.exp(sink_of(frame.score_mod, head) - rows.numbers[ROW_MAX])
    mass, inside = tl.where(mass == 0.0, 1.0, mass), rows_inside(frame)
    at = statistics_at(operands[2], frame.schedule, (batch, head, frame.residue), frame.origin, frame.row_offsets)
    tl.store(at + OFFSET, tl.div_rn(tl.full([cfg.rows], 1.0, tl.float32), mass), inside)
    tl.store(at + DELTA, rows.numbers[DELTA] - tl.div_rn(moment, mass), inside)


@triton.jit
def refine_kernel(
    rows: tl.tuple,
    columns: tl.tuple,
    stats: Statistics,
    group: tl.tensor,
    schedule: BlockSchedule,
    gather: Gather,
    score_mod: tl.tuple,
    scale: Scale,
    cfg: tl.constexpr,
) -> None:
    """Complete each query's statistics."""
    mainloop(
        hoist_shift,
        _zero,
        hold_rows,
        _step,
        _finish,
        (rows, columns, stats),
        group,
        schedule,
        gather,
        score_mod,
        scale,
        cfg,
    )
