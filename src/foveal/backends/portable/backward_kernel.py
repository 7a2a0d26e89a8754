"""The backward kernel. It runs twice, with keys and then queries as rows, and writes only its rows' gradients."""

import triton
import triton.language as tl

from ..gpu.resident import Walk
from ..gpu.scores import boosted, kept, product_scale, through_cap
from ..gpu.softmax import Scale
from ..gpu.statistics import Statistics
from .boxes import Box, Frame, store_rows
from .pairs import hoist_shift, hold_rows, logit_gradients, probabilities, recompute
from .walking import Gather, walk_columns, walk_slabs


@triton.jit
def _step(state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, B: tl.constexpr, KIND: tl.constexpr) -> tuple:
    scorer_grad, carrier_grad = state
    rows, columns, shift = fixed
    pairs = recompute(rows, columns, shift, frame, box, B, KIND)
    if B.rows_are_keys:
        weights = probabilities(pairs, B)
        if B.dropout:
            weights = tl.where(kept(frame.stage, pairs.pairs), weights, 0.0)
        carrier_grad = tl.dot(
            weights.to(pairs.carriers.dtype), pairs.carriers, carrier_grad, input_precision=B.precision
        )
    grads = through_cap(logit_gradients(rows, pairs, frame, B), pairs.capped, B).to(pairs.scorers.dtype)
    return tl.dot(grads, pairs.scorers, scorer_grad, input_precision=B.precision), carrier_grad


@triton.jit
def _differentiate(
    operands: tl.tuple, frame: Frame, batch: tl.tensor, head: tl.tensor, shift: tl.tensor, B: tl.constexpr
) -> None:
    rows, columns, stats, group = operands
    fixed = (hold_rows(rows, stats, frame, batch, head, B), columns, shift)
    state = (tl.zeros([B.rows, B.width], tl.float32), tl.zeros([B.rows, B.value_width], tl.float32))
    if not B.rows_are_keys:
        state = walk_columns(_step, state, fixed, frame, batch, head // group, head, B)
    elif B.lone:  # Heads are not grouped.
        state = walk_columns(_step, state, fixed, frame, batch, head, head, B)
    else:
        for reader in range(head * group, (head + 1) * group):
            state = walk_columns(_step, state, fixed, frame, batch, reader, reader, B)
    if B.rows_are_keys:
        store_rows(boosted(state[1], frame.stage, B), rows[3], frame, batch, head, B, True)
    store_rows(state[0] * product_scale(frame.stage, frame.scale, B), rows[2], frame, batch, head, B, False)


@triton.jit
def backward_kernel(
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
    """`rows` are a scorer and a carrier, and then their gradients. Queries have no gradient for the carrier."""
    walk_slabs(_differentiate, hoist_shift, (rows, columns, stats, group), walk, gather, stage, scale, B)
