"""A pass over the scores that makes float32 gradients as exact as those of a plain softmax.

Backward works from saved statistics, whose rounding shows in float32 where a gradient's terms cancel. This pass takes
each query's delta from the very products that backward subtracts it from, and its sum from the very weights.
"""

import triton
import triton.language as tl

from ..gpu.resident import Walk
from ..gpu.scores import sink_of
from ..gpu.softmax import Scale
from ..gpu.statistics import DELTA, OFFSET, ROW_MAX, Statistics, statistics_at
from .boxes import Box, Frame, rows_inside
from .pairs import hoist_shift, hold_rows, recompute, weight_gradients
from .walking import Gather, walk_tiles


@triton.jit
def _zero(B: tl.constexpr) -> tuple:
    return tl.zeros([B.rows], tl.float32), tl.zeros([B.rows], tl.float32)


@triton.jit
def _step(state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, B: tl.constexpr, KIND: tl.constexpr) -> tuple:
    rows, pairs = fixed[1], recompute(fixed, frame, box, B, KIND)
    return state[0] + tl.sum(pairs.weights, 1), state[1] + tl.sum(
        pairs.weights * weight_gradients(rows, pairs, frame, B), 1
    )


@triton.jit
def _finish(
    state: tl.tuple,
    operands: tl.tuple,
    rows: tl.tuple,
    frame: Frame,
    batch: tl.tensor,
    head: tl.tensor,
    B: tl.constexpr,
) -> None:
    mass, moment = state
    if B.sink:
        mass += tl.exp(sink_of(frame.stage, head) - rows.numbers[ROW_MAX])
    mass, inside = tl.where(mass == 0.0, 1.0, mass), rows_inside(frame)
    at = statistics_at(operands[2], frame.walk, (batch, head, frame.residue), frame.origin, frame.row_offsets)
    tl.store(at + OFFSET, tl.div_rn(tl.full([B.rows], 1.0, tl.float32), mass), inside)
    tl.store(at + DELTA, rows.numbers[DELTA] - tl.div_rn(moment, mass), inside)


@triton.jit
def refine_kernel(
    rows: tl.tuple,
    columns: tl.tuple,
    stats: Statistics,
    group: tl.tensor,
    walk: Walk,
    gather: Gather,
    stage: tl.tuple,
    scale: Scale,
    B: tl.constexpr,
) -> None:
    """Completes each query's statistics."""
    walk_tiles(
        hoist_shift, _zero, hold_rows, _step, _finish, (rows, columns, stats), group, walk, gather, stage, scale, B
    )
