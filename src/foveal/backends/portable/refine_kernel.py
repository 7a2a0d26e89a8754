"""A pass over the scores that makes float32 gradients as exact as those of a plain softmax.

Backward works from the saved lse and output. Their rounding hides under that of half-precision inputs, but in float32
it shows when logits are large or a gradient's terms cancel. This pass measures, per query, by how much the
probabilities miss a sum of 1, and takes the delta from the very products that backward subtracts it from.
"""

import triton
import triton.language as tl

from ..gpu.resident import Walk
from ..gpu.scores import sink_of
from ..gpu.softmax import Scale
from ..gpu.statistics import DELTA, NORMALISER, UNREFINED, Statistics, statistics_at
from .boxes import Box, Frame, rows_inside
from .pairs import hoist_shift, hold_rows, recompute, weight_gradients
from .walking import Gather, walk_columns, walk_slabs


@triton.jit
def _step(state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, B: tl.constexpr, KIND: tl.constexpr) -> tuple:
    rows, columns, shift = fixed
    pairs = recompute(rows, columns, shift, frame, box, B, KIND)
    return state[0] + tl.sum(pairs.weights, 1), state[1] + tl.sum(
        pairs.weights * weight_gradients(rows, pairs, frame, B), 1
    )


@triton.jit
def _refine(
    operands: tl.tuple, frame: Frame, batch: tl.tensor, head: tl.tensor, shift: tl.tensor, B: tl.constexpr
) -> None:
    tensors, columns, stats, group = operands
    rows, zeros = hold_rows(tensors, stats, frame, batch, head, B), tl.zeros([B.rows], tl.float32)
    mass, moment = walk_columns(_step, (zeros, zeros), (rows, columns, shift), frame, batch, head // group, head, B)
    if B.sink:
        mass += tl.exp(sink_of(frame.stage, head) + rows.numbers[0])
    mass, inside = tl.where(mass == 0.0, 1.0, mass), rows_inside(frame)
    at = statistics_at(stats, frame.walk, (batch, head, frame.residue), frame.origin, frame.row_offsets, B)
    tl.store(at + NORMALISER, tl.div_rn(tl.full([B.rows], 1.0, tl.float32), mass), inside)
    tl.store(at + DELTA, tl.load(at + UNREFINED, inside) - tl.div_rn(moment, mass), inside)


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
    """Fills in each query's normaliser and delta."""
    walk_slabs(_refine, hoist_shift, (rows, columns, stats, group), walk, gather, stage, scale, B)
