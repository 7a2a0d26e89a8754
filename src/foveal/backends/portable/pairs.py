"""A box's pairs: their scores in forward, and their probabilities and gradients in backward.

Each side has a *scorer* (query or key), whose products are the scores, and a *carrier* (output gradient or value),
whose products are the gradients of the probabilities.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ..gpu.centering import add_ds_sums, ds_error, load_means, no_ds_sums, without_mean
from ..gpu.saving import to_half
from ..gpu.scores import Pairs, cap, hide_extras, kept, pairs_of, product_scale, sum_biases, through_cap
from ..gpu.softmax import exponents, score
from ..gpu.statistics import DELTA, DS_SUM, OFFSET, ROW_MAX, has_row_max, load_statistics
from .boxes import EXTRA, FULL, LONE, MASKED, Box, Frame, load_columns, load_rows, store_rows, visible

_NOTHING = tl.constexpr(-math.inf)


@triton.jit
def pairs_in(frame: Frame, box: Box, B: tl.constexpr, KIND: tl.constexpr) -> Pairs:
    slab, rows = (box.batch, box.query_head, frame.residue), (frame.origin, frame.row_offsets)
    return pairs_of(frame.stage, frame.walk, slab, rows, (box.origin, box.offsets), B, B.rows_are_keys, KIND == EXTRA)


@triton.jit
def hoist_shift(operands: tl.tuple, frame: Frame, box: Box, B: tl.constexpr) -> tl.tensor:
    """A box's biases and mask, as one thing to add to its scores."""
    bias = sum_biases(frame.stage, pairs_in(frame, box, B, LONE), None, B, -1) if len(B.biases) > 0 else 0.0
    return tl.where(visible(frame, box.run, box.indices, B), bias, _NOTHING)


@triton.jit
def _hide(scores: tl.tensor, frame: Frame, box: Box, pairs: Pairs, B: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    if KIND == MASKED:
        scores = tl.where(visible(frame, box.run, box.indices, B), scores, _NOTHING)
    if KIND == EXTRA or B.extra_rows:
        scores = hide_extras(scores, frame.stage, pairs, B)
    return scores


@triton.jit
def _scored(
    capped: tl.tensor, frame: Frame, pairs: Pairs, shift: tl.tensor, B: tl.constexpr, KIND: tl.constexpr
) -> tl.tensor:
    if KIND == LONE:
        scores = score(capped, shift, frame.scale, B.explicit)
    elif KIND != EXTRA and len(B.biases) > 0:
        scores = score(capped, sum_biases(frame.stage, pairs, None, B, -1), frame.scale, B.explicit)
    else:
        scores = score(capped, None, frame.scale, B.explicit)
    return scores


@triton.jit
def box_scores(
    products: tl.tensor, frame: Frame, box: Box, pairs: Pairs, shift: tl.tensor, B: tl.constexpr, KIND: tl.constexpr
) -> tl.tensor:
    return _hide(_scored(cap(products, frame.stage, B), frame, pairs, shift, B, KIND), frame, box, pairs, B, KIND)


class Rows(NamedTuple):
    """What backward holds of a tile's rows."""

    scorers: tl.tensor
    carriers: tl.tensor
    numbers: tl.tuple
    """Their statistics if they are queries, and otherwise whether any query has a row maximum."""


@triton.jit
def hold_rows(operands: tl.tuple, frame: Frame, batch: tl.tensor, head: tl.tensor, B: tl.constexpr) -> Rows:
    """Backward's operands start with those of the rows, those of the columns, and the statistics."""
    scorers = load_rows(operands[0][0], frame, batch, head, B, False)
    carriers = load_rows(operands[0][1], frame, batch, head, B, True)
    if B.rows_are_keys:
        numbers = () if B.refined else (has_row_max(operands[2]),)
    else:
        slab = (batch, head, frame.residue)
        numbers = load_statistics(operands[2], frame.walk, slab, frame.origin, frame.row_offsets, frame.walk.rows)
    return Rows(scorers, carriers, numbers)


class Recomputed(NamedTuple):
    scorers: tl.tensor
    carriers: tl.tensor
    """The columns'."""
    pairs: Pairs
    capped: tl.tensor
    weights: tl.tensor
    """The probabilities, not yet divided by their row's sum if the statistics are refined."""
    delta: tl.tensor
    offset: tl.tensor


@triton.jit
def recompute(fixed: tl.tuple, frame: Frame, box: Box, B: tl.constexpr, KIND: tl.constexpr) -> Recomputed:
    operands, rows, shift = fixed
    columns = operands[1]
    scorers, carriers = (
        load_columns(columns, frame, box, B, False, KIND),
        load_columns(columns, frame, box, B, True, KIND),
    )
    if B.rows_are_keys:
        slab, walk = (box.batch, box.head, frame.residue), frame.walk
        extent = None if KIND == FULL else walk.columns
        numbers = load_statistics(operands[2], walk, slab, box.origin, box.offsets, extent)
        delta, offset = numbers[DELTA][None, :], numbers[OFFSET][None, :]
    else:
        delta, offset = rows.numbers[DELTA][:, None], rows.numbers[OFFSET][:, None]
    pairs = pairs_in(frame, box, B, KIND)
    capped = cap(tl.dot(rows.scorers, scorers.T, input_precision=B.precision), frame.stage, B)
    scores = _scored(capped, frame, pairs, shift, B, KIND)
    if not B.rows_are_keys:
        scores -= rows.numbers[ROW_MAX][:, None]
    elif B.refined or rows.numbers[0]:
        scores -= load_statistics(operands[2], walk, slab, box.origin, box.offsets, extent)[ROW_MAX][None, :]
    logs = exponents(scores, None, 0.0 if B.refined else offset, frame.scale, B.explicit)
    return Recomputed(scorers, carriers, pairs, capped, tl.exp2(_hide(logs, frame, box, pairs, B, KIND)), delta, offset)


@triton.jit
def probabilities(box: Recomputed, B: tl.constexpr) -> tl.tensor:
    return box.weights * box.offset if B.refined else box.weights


@triton.jit
def weight_gradients(rows: Rows, box: Recomputed, frame: Frame, B: tl.constexpr) -> tl.tensor:
    grads = tl.dot(rows.carriers, box.carriers.T, input_precision=B.precision)
    if B.dropout:
        grads = tl.where(kept(frame.stage, box.pairs), grads * frame.stage.boost, 0.0)
    return grads


@triton.jit
def _with_delta(rows: Rows, box: Recomputed, frame: Frame, B: tl.constexpr) -> tl.tensor:
    grads = weight_gradients(rows, box, frame, B)
    # Triton would start the product's sum from a delta that is added, and it would then round unlike the refined one.
    return tl.fma(grads, 1.0, box.delta) if B.refined else grads + box.delta


@triton.jit
def logit_gradients(rows: Rows, box: Recomputed, frame: Frame, B: tl.constexpr) -> tl.tensor:
    return probabilities(box, B) * _with_delta(rows, box, frame, B)


@triton.jit
def no_scorer_gradient(B: tl.constexpr) -> tuple:
    """The gradient of the rows' scorers before any box, and the sums that `centering` needs of it."""
    return tl.zeros([B.rows, B.width], tl.float32), no_ds_sums(tl.zeros([B.rows], tl.float32), B)


@triton.jit
def add_scorer_gradient(state: tl.tuple, rows: Rows, box: Recomputed, frame: Frame, B: tl.constexpr) -> tuple:
    """Add a box to the gradient of the rows' scorers. Also return the gradients of its logits."""
    total, ds_sums = state
    weights, grads = probabilities(box, B), _with_delta(rows, box, frame, B)
    factors = through_cap(weights, box.capped, B)
    if B.centers:
        half, rounded = to_half(factors * grads, box.scorers.dtype, B.ptx)
        ds_sums = add_ds_sums(ds_sums, rounded, weights, factors, grads, B)
    else:
        half = (factors * grads).to(box.scorers.dtype)
    return (tl.dot(half, box.scorers, total, input_precision=B.precision), ds_sums), weights * grads


@triton.jit
def store_scorer_gradient(
    state: tl.tuple, operands: tl.tuple, rows: Rows, frame: Frame, batch: tl.tensor, head: tl.tensor, B: tl.constexpr
) -> None:
    """It goes to the third operand of the rows."""
    total, means = state[0], operands[2].means
    if B.centers:
        box, dims = (frame.origin, frame.row_offsets, frame.walk.rows), tl.arange(0, B.width)
        mean = load_means(means, means.query_sequences, (batch, head), box, dims, B)
        total = without_mean(total, ds_error(state[1], rows.numbers[DS_SUM], B), mean)
    store_rows(total * product_scale(frame.stage, frame.scale, B), operands[0][2], frame, batch, head, B, False)
