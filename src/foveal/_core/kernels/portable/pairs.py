"""A box's pairs: their scores in forward, and their probabilities and gradients in backward.

Either keys or queries can be the rows. So each side has a `qk_input` (Q or K), whose product is the scores, and a
`dov_input` (dO or V), whose product is dP.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ..common.bwd_preprocess import DELTA, DS_SUM, OFFSET, ROW_MAX, Statistics, has_row_max, load_statistics
from ..common.centering import add_ds_sums, ds_error, load_means, no_ds_sums, without_mean
from ..common.saving import to_half
from ..common.scores import (
    Pairs,
    cap,
    column_values,
    hide_extras,
    kept,
    modify,
    pairs_of,
    product_scale,
    report_failures,
    sum_biases,
    through_cap,
    through_slope,
)
from ..common.softmax import exponents, score
from .boxes import (
    EXTRA,
    FULL,
    LONE,
    MASKED,
    QK,
    TAIL,
    VALUE,
    Box,
    Frame,
    channels_in,
    load_columns,
    load_qk_columns,
    load_qk_rows,
    load_rows,
    rows_inside,
    store_rows,
    visible,
)
from .products import facing, over_channels, over_tokens

_NEG_INF = tl.constexpr(-math.inf)


@triton.jit
def pairs_in(frame: Frame, box: Box, cfg: tl.constexpr, KIND: tl.constexpr) -> Pairs:
    batch_head, rows = (box.batch, box.query_head, frame.residue), (frame.origin, frame.row_offsets)
    return pairs_of(
        frame.score_mod,
        frame.schedule,
        batch_head,
        rows,
        (box.origin, box.offsets),
        cfg,
        cfg.rows_are_keys,
        KIND == EXTRA,
    )


@triton.jit
def hoist_shift(operands: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr) -> tl.tensor:
    """Return a box's biases and mask, as one thing to add to its scores."""
    bias = sum_biases(frame.score_mod, pairs_in(frame, box, cfg, LONE), None, cfg, -1) if len(cfg.biases) > 0 else 0.0
    return tl.where(visible(frame, box.run, box.indices, cfg), bias, _NEG_INF)


@triton.jit
def _hide(scores: tl.tensor, frame: Frame, box: Box, pairs: Pairs, cfg: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    if KIND == MASKED:
        scores = tl.where(visible(frame, box.run, box.indices, cfg), scores, _NEG_INF)
    if KIND == EXTRA or cfg.extra_rows:
        scores = hide_extras(scores, frame.score_mod, pairs, cfg)
    return scores


@triton.jit
def _scored(
    capped: tl.tensor, frame: Frame, pairs: Pairs, shift: tl.tensor, cfg: tl.constexpr, KIND: tl.constexpr
) -> tl.tensor:
    if KIND == LONE:
        scores = score(capped, shift, frame.scale, cfg.explicit)
    elif KIND != EXTRA and len(cfg.biases) > 0:
        scores = score(capped, sum_biases(frame.score_mod, pairs, None, cfg, -1), frame.scale, cfg.explicit)
    else:
        scores = score(capped, None, frame.scale, cfg.explicit)
    return scores


@triton.jit
def _modified(
    scores: tl.tensor, frame: Frame, pairs: Pairs, cfg: tl.constexpr, KIND: tl.constexpr, MARKS: tl.constexpr
) -> tuple:
    """Apply any function of the user's, as `modify` does."""
    if cfg.has_function and KIND != EXTRA:
        result = modify(scores, frame.score_mod, pairs, column_values(frame.score_mod, pairs, cfg), cfg, MARKS)
    else:
        result = scores, ()
    return result


@triton.jit
def box_scores(
    products: tl.tensor, frame: Frame, box: Box, pairs: Pairs, shift: tl.tensor, cfg: tl.constexpr, KIND: tl.constexpr
) -> tl.tensor:
    scores = _scored(cap(products, frame.score_mod, cfg), frame, pairs, shift, cfg, KIND)
    scores = _hide(_modified(scores, frame, pairs, cfg, KIND, True)[0], frame, box, pairs, cfg, KIND)
    if cfg.may_fail:
        report_failures(scores, frame.score_mod, rows_inside(frame))
    return scores


class Rows(NamedTuple):
    """What backward holds of a tile's rows."""

    qk_inputs: tl.tuple
    dov_inputs: tl.tensor
    numbers: tl.tuple
    """Their statistics if they are queries, and otherwise whether any query has a row maximum."""


@triton.jit
def hold_rows(operands: tl.tuple, frame: Frame, batch: tl.tensor, head: tl.tensor, cfg: tl.constexpr) -> Rows:
    """Load a tile's rows.

    Backward's operands start with those of the rows, those of the columns, and the statistics.
    """
    qk_inputs = load_qk_rows(operands[0][0], frame, batch, head, cfg)
    dov_inputs = load_rows(operands[0][1], frame, batch, head, cfg, VALUE)
    if cfg.rows_are_keys:
        numbers = () if cfg.refined else (has_row_max(operands[2]),)
    else:
        batch_head = (batch, head, frame.residue)
        numbers = load_statistics(
            operands[2], frame.schedule, batch_head, frame.origin, frame.row_offsets, frame.schedule.rows
        )
    return Rows(qk_inputs, dov_inputs, numbers)


class Columns(NamedTuple):
    """What backward reads of a box's columns."""

    qk_inputs: tl.tuple
    dov_inputs: tl.tensor
    facing_qk: tl.tuple
    facing_dov: tl.tuple
    """The same, for products over their channels."""
    numbers: tl.tuple
    """Their statistics if they are queries."""


@triton.jit
def _column_statistics(stats: Statistics, frame: Frame, box: Box, KIND: tl.constexpr) -> tuple:
    extent = None if KIND == FULL else frame.schedule.columns
    return load_statistics(stats, frame.schedule, (box.batch, box.head, frame.residue), box.origin, box.offsets, extent)


@triton.jit
def read_columns(operands: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr, KIND: tl.constexpr) -> Columns:
    qk_inputs = load_qk_columns(operands[1], frame, box, cfg, KIND)
    dov_inputs = load_columns(operands[1], frame, box, cfg, VALUE, KIND)
    numbers = _column_statistics(operands[2], frame, box, KIND) if cfg.rows_are_keys else ()
    return Columns(qk_inputs, dov_inputs, facing(qk_inputs, cfg), facing((dov_inputs,), cfg), numbers)


class Recomputed(NamedTuple):
    columns: Columns
    pairs: Pairs
    capped: tl.tensor
    weights: tl.tensor
    """The probabilities, not yet divided by their row's sum if the statistics are refined."""
    delta: tl.tensor
    offset: tl.tensor
    unmodified: tl.tensor
    slope: tl.tuple
    """The scores that the user's function took, and what `modify` gives of its derivative by them."""


@triton.jit
def recompute(fixed: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr, KIND: tl.constexpr) -> Recomputed:
    return recompute_from(read_columns(fixed[0], frame, box, cfg, KIND), fixed, frame, box, cfg, KIND)


@triton.jit
def recompute_from(
    columns: Columns, fixed: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr, KIND: tl.constexpr
) -> Recomputed:
    operands, rows, shift = fixed
    if cfg.rows_are_keys:
        delta, offset = columns.numbers[DELTA][None, :], columns.numbers[OFFSET][None, :]
    else:
        delta, offset = rows.numbers[DELTA][:, None], rows.numbers[OFFSET][:, None]
    pairs = pairs_in(frame, box, cfg, KIND)
    capped = cap(over_channels(rows.qk_inputs, columns.facing_qk, cfg), frame.score_mod, cfg)
    unmodified = _scored(capped, frame, pairs, shift, cfg, KIND)
    scores, slope = _modified(unmodified, frame, pairs, cfg, KIND, False)
    if not cfg.rows_are_keys:
        scores -= rows.numbers[ROW_MAX][:, None]
    elif cfg.refined or rows.numbers[0]:
        scores -= _column_statistics(operands[2], frame, box, KIND)[ROW_MAX][None, :]
    logs = exponents(scores, None, 0.0 if cfg.refined else offset, frame.scale, cfg.explicit)
    weights = tl.exp2(_hide(logs, frame, box, pairs, cfg, KIND))
    return Recomputed(columns, pairs, capped, weights, delta, offset, unmodified, slope)


@triton.jit
def probabilities(box: Recomputed, cfg: tl.constexpr) -> tl.tensor:
    return box.weights * box.offset if cfg.refined else box.weights


@triton.jit
def weight_gradients(rows: Rows, box: Recomputed, frame: Frame, cfg: tl.constexpr) -> tl.tensor:
    grads = over_channels((rows.dov_inputs,), box.columns.facing_dov, cfg)
    if cfg.dropout:
        grads = tl.where(kept(frame.score_mod, box.pairs), grads * frame.score_mod.boost, 0.0)
    return grads


@triton.jit
def _with_delta(rows: Rows, box: Recomputed, frame: Frame, cfg: tl.constexpr) -> tl.tensor:
    grads = weight_gradients(rows, box, frame, cfg)
    # Triton would start the product's sum from a delta that is added, and it would then round unlike the refined one.
    return tl.fma(grads, 1.0, box.delta) if cfg.refined else grads + box.delta


@triton.jit
def result_gradients(rows: Rows, box: Recomputed, frame: Frame, cfg: tl.constexpr) -> tl.tensor:
    """Return the gradients of what the softmax takes."""
    return probabilities(box, cfg) * _with_delta(rows, box, frame, cfg)


@triton.jit
def logit_gradients(rows: Rows, box: Recomputed, frame: Frame, cfg: tl.constexpr) -> tl.tensor:
    """Return the gradients of the biased logits, which come before any function of the user's."""
    return through_slope(probabilities(box, cfg), box.slope) * _with_delta(rows, box, frame, cfg)


@triton.jit
def no_qk_gradient(cfg: tl.constexpr) -> tuple:
    """Return the rows' dQ or dK before any box, and the sums that `centering` needs of it."""
    totals: tl.tuple = (tl.zeros([cfg.rows, cfg.width], tl.float32),)
    if cfg.tail > 0:
        totals = totals + (tl.zeros([cfg.rows, cfg.tail], tl.float32),)
    return totals, no_ds_sums(tl.zeros([cfg.rows], tl.float32), cfg)


@triton.jit
def add_qk_gradient(state: tl.tuple, rows: Rows, box: Recomputed, frame: Frame, cfg: tl.constexpr) -> tuple:
    """Add a box to the rows' dQ or dK. Also return the gradients of its logits."""
    totals, ds_sums = state
    weights, grads = probabilities(box, cfg), _with_delta(rows, box, frame, cfg)
    sloped = through_slope(weights, box.slope)
    factors = through_cap(sloped, box.capped, cfg)
    if cfg.centers:
        half, rounded = to_half(factors * grads, box.columns.dov_inputs.dtype, cfg.ptx)
        ds_sums = add_ds_sums(ds_sums, rounded, weights, factors, grads, cfg)
    else:
        half = (factors * grads).to(box.columns.dov_inputs.dtype)
    added: tl.tuple = ()
    for which in tl.static_range(len(totals)):
        added = added + (over_tokens(half, box.columns.qk_inputs[which], totals[which], cfg),)
    return (added, ds_sums), sloped * grads


@triton.jit
def store_qk_gradient(
    state: tl.tuple, operands: tl.tuple, rows: Rows, frame: Frame, batch: tl.tensor, head: tl.tensor, cfg: tl.constexpr
) -> None:
    """Store the rows' dQ or dK in their third operand."""
    means, box = operands[2].means, (frame.origin, frame.row_offsets, frame.schedule.rows)
    for which in tl.static_range(len(state[0])):
        total = state[0][which]
        if cfg.centers:
            dims = channels_in(cfg, TAIL if which else QK)
            mean = load_means(means, means.query_sequences, (batch, head), box, dims, cfg)
            total = without_mean(total, ds_error(state[1], rows.numbers[DS_SUM], cfg), mean)
        total *= product_scale(frame.score_mod, frame.scale, cfg)
        store_rows(total, operands[0][2], frame, batch, head, cfg, TAIL if which else QK)
