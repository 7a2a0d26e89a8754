"""Each query's share of the gradient of Alibi's slopes.

A delta comes from the rounded output, and distances would multiply its error by hundreds. But the gradients of a row's
logits must add up to that of its lse. By as much as they miss it the delta is off, and that is taken out again.
"""

import triton
import triton.language as tl

from ..gpu.operands import Operand
from ..gpu.resident import Walk
from ..gpu.scores import distances, sink_of
from ..gpu.softmax import Scale
from ..gpu.statistics import BY_LSE, Statistics, statistics_at
from .boxes import EXTRA, Box, Frame, rows_inside, store_per_row
from .pairs import hoist_shift, hold_rows, logit_gradients, probabilities, recompute
from .walking import Gather, walk_tiles


@triton.jit
def _zero(B: tl.constexpr) -> tuple:
    return tl.zeros([B.rows], tl.float32), tl.zeros([B.rows], tl.float32), tl.zeros([B.rows], tl.float32)


@triton.jit
def _step(state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, B: tl.constexpr, KIND: tl.constexpr) -> tuple:
    total, moment, mean_distance = state
    pairs = recompute(fixed, frame, box, B, KIND)
    grads = logit_gradients(fixed[1], pairs, frame, B)
    if KIND != EXTRA:
        apart = distances(frame.stage.biases[B.bias], pairs.pairs, B)
        moment += tl.sum(grads * apart, 1)
        mean_distance += tl.sum(probabilities(pairs, B) * apart, 1)
    return total + tl.sum(grads, 1), moment, mean_distance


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
    total, moment, mean_distance = state
    if not B.refined:
        offset, delta, normaliser = rows.numbers
        if B.sink:
            total += tl.exp(sink_of(frame.stage, head) + offset) * tl.exp2(normaliser) * delta
        at = statistics_at(operands[2], frame.walk, (batch, head, frame.residue), frame.origin, frame.row_offsets, B)
        moment -= (total - tl.load(at + BY_LSE, rows_inside(frame), 0.0)) * mean_distance
    store_per_row(moment * -1.0, operands[3], frame, batch, head)


@triton.jit
def slopes_kernel(
    rows: tl.tuple,
    columns: tl.tuple,
    stats: Statistics,
    group: tl.tensor,
    sums: Operand,
    walk: Walk,
    gather: Gather,
    stage: tl.tuple,
    scale: Scale,
    B: tl.constexpr,
) -> None:
    operands = (rows, columns, stats, sums)
    walk_tiles(hoist_shift, _zero, hold_rows, _step, _finish, operands, group, walk, gather, stage, scale, B)
