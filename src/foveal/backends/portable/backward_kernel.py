"""The backward kernel. It runs twice, with keys and then queries as rows, and writes only its rows' gradients."""

import triton
import triton.language as tl

from ..gpu.resident import Walk
from ..gpu.scores import boosted, kept
from ..gpu.softmax import Scale
from ..gpu.statistics import Statistics
from .boxes import Box, Frame, store_rows
from .pairs import (
    add_scorer_gradient,
    hoist_shift,
    hold_rows,
    no_scorer_gradient,
    probabilities,
    recompute,
    store_scorer_gradient,
)
from .walking import Gather, walk_tiles


@triton.jit
def _zero(B: tl.constexpr) -> tuple:
    return no_scorer_gradient(B), tl.zeros([B.rows, B.value_width], tl.float32)


@triton.jit
def _step(state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, B: tl.constexpr, KIND: tl.constexpr) -> tuple:
    scorer_grad, carrier_grad = state
    rows, pairs = fixed[1], recompute(fixed, frame, box, B, KIND)
    if B.rows_are_keys:
        weights = probabilities(pairs, B)
        if B.dropout:
            weights = tl.where(kept(frame.stage, pairs.pairs), weights, 0.0)
        carrier_grad = tl.dot(
            weights.to(pairs.carriers.dtype), pairs.carriers, carrier_grad, input_precision=B.precision
        )
    return add_scorer_gradient(scorer_grad, rows, pairs, frame, B)[0], carrier_grad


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
    if B.rows_are_keys:
        store_rows(boosted(state[1], frame.stage, B), operands[0][3], frame, batch, head, B, True)
    store_scorer_gradient(state[0], operands, rows, frame, batch, head, B)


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
    walk_tiles(
        hoist_shift, _zero, hold_rows, _step, _finish, (rows, columns, stats), group, walk, gather, stage, scale, B
    )
