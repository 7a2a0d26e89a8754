"""A pass over the scores that makes gradients as exact as those of a plain softmax.

Backward works from the saved lse and output, whose rounding shows when logits are large or a gradient's terms cancel.
This pass takes each query's delta from the very products that backward subtracts it from. For float32 it also notes by
how much the probabilities miss a sum of 1, which hides under the rounding of half-precision inputs.
"""

import triton
import triton.language as tl

from ..gpu.resident import Walk
from ..gpu.scores import sink_of
from ..gpu.softmax import LOG2_E, Scale
from ..gpu.statistics import DELTA, NORMALISER, Statistics, statistics_at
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
    offset, by_lse, normaliser = rows.numbers
    if B.sink:
        share = tl.exp(sink_of(frame.stage, head) + (offset if B.explicit else offset / LOG2_E))
        mass += share * tl.exp2(normaliser) if B.normalised and not B.refined else share
    mass, inside = tl.where(mass == 0.0, 1.0, mass), rows_inside(frame)
    at = statistics_at(operands[2], frame.walk, (batch, head, frame.residue), frame.origin, frame.row_offsets, B)
    if B.refined:
        tl.store(at + NORMALISER, tl.div_rn(tl.full([B.rows], 1.0, tl.float32), mass), inside)
    tl.store(at + DELTA, by_lse - tl.div_rn(moment, mass), inside)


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
