"""The Hessian kernels: backward's passes, with the tangent of each quantity beside it.

Backward has `dS = P * (dP + delta)`. With `t` a logit's tangent less the lse's, and a prime for any other tangent,

    dS' = P * (t * (dP + delta) + dP' + delta')

A first pass over the queries measures the lse's tangent, and the `delta'` for which each row of `dS'` sums to 0. It
keeps them in a second `Statistics`, in the slots of the offset and of the delta. Then `dQ' = dS' @ K + dS @ K'`,
likewise for the keys, and `dV' = (P * t).T @ dO`.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ..common.bwd_preprocess import DELTA, OFFSET, ROW_MAX, Statistics, statistics_at
from ..common.centering import load_means, without_mean
from ..common.device_tables import BlockSchedule
from ..common.saving import to_half
from ..common.score_mod import Kind
from ..common.scores import Pairs, boosted, distances, in_blocks, kept, sink_of, through_cap, through_slope
from ..common.softmax import Scale, score_scale
from .boxes import EXTRA, QK, VALUE, Box, Frame, channels_in, rows_inside, store_per_row, store_rows
from .mainloop import Gather, after_loads, mainloop
from .pairs import (
    Columns,
    Recomputed,
    Rows,
    _with_delta,
    add_qk_gradient,
    hoist_shift,
    hold_rows,
    no_qk_gradient,
    probabilities,
    read_columns,
    recompute_from,
    store_qk_gradient,
)
from .products import over_channels, over_tokens
from .tangent_kernel import logit_tangents, product_tangents

_LN_2 = tl.constexpr(math.log(2))
_BY_QUERY, _BY_KEY, _TABLE, _SLOPES, _BLOCKS = (
    tl.constexpr(int(kind)) for kind in (Kind.BY_QUERY, Kind.BY_KEY, Kind.TABLE, Kind.SLOPES, Kind.BLOCKS)
)


class _Operands(NamedTuple):
    primals: tl.tuple
    tangents: tl.tuple
    """Each as backward's: the rows', the columns', and the statistics. dO has no tangent, and stands in for one."""
    tangent_mod: tl.tuple
    sums: tl.tuple
    """Where the terms' results go, or empty. The first pass has each query's part of the sink's. The queries' pass
    has a `ScoreMod` whose biases are the sums of `dS'`."""


class _Box(NamedTuple):
    """What all passes recompute of a box's pairs."""

    primal: Recomputed
    """Its columns' Q/K input is the tangent, which is what dS is multiplied with here."""
    weights: tl.tensor
    products: tl.tensor
    logits: tl.tensor
    """Both are tangents."""


@triton.jit
def _hold(operands: _Operands, frame: Frame, batch: tl.tensor, head: tl.tensor, cfg: tl.constexpr) -> tuple:
    return hold_rows(operands.primals, frame, batch, head, cfg), hold_rows(operands.tangents, frame, batch, head, cfg)


@triton.jit
def _recompute(
    columns: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr, KIND: tl.constexpr
) -> _Box:
    operands, rows, hoisted = fixed
    own = columns[0]
    crossed = Columns(columns[1].qk_inputs, own.dov_inputs, own.facing_qk, own.facing_dov, own.numbers)
    primal = recompute_from(crossed, (operands.primals, rows[0], hoisted), frame, box, cfg, KIND)
    products = product_tangents(
        (rows[0].qk_inputs, rows[1].qk_inputs), (columns[0].facing_qk, columns[1].facing_qk), cfg
    )
    is_hidden = primal.weights == 0.0
    logits = logit_tangents(
        products, primal.capped, primal.slope, is_hidden, operands.tangent_mod, primal.pairs, frame, cfg, KIND
    )
    return _Box(primal, probabilities(primal, cfg), products, logits)


@triton.jit
def _dp_tangents(rows: tl.tuple, columns: tl.tuple, box: _Box, frame: Frame, cfg: tl.constexpr) -> tl.tensor:
    """Return dP', the product of dO with the values' tangents."""
    if cfg.rows_are_keys:
        tangents = over_channels((rows[1].dov_inputs,), columns[0].facing_dov, cfg)
    else:
        tangents = over_channels((rows[0].dov_inputs,), columns[1].facing_dov, cfg)
    if cfg.dropout:
        tangents = tl.where(kept(frame.score_mod, box.primal.pairs), tangents * frame.score_mod.boost, 0.0)
    return tangents


@triton.jit
def _weighted(values: tl.tensor, box: _Box) -> tl.tensor:
    """Multiply by the probabilities, so that a query's NaN reaches no key that it does not see."""
    return tl.where(box.primal.weights == 0.0, 0.0, values * box.weights)


@triton.jit
def _no_moments(cfg: tl.constexpr) -> tuple:
    zeros = tl.zeros([cfg.rows], tl.float32)
    return zeros, zeros, zeros, zeros


@triton.jit
def _add_moments(
    state: tl.tuple, weights: tl.tensor, logits: tl.tensor, grads: tl.tensor, dp_tangents: tl.tensor
) -> tuple:
    """Add columns to each row's weight, its lse's tangent, and its weighted sums of `grads` and `t * grads + dP'`.

    `grads` are `dP + delta`. Taking `t` from the lse's tangent so far keeps what the logits' tangents share out of it.
    """
    mass, lse_tangent, grad_sum, mixed_sum = state
    new_mass = mass + tl.sum(weights, 1)
    center = tl.fma(mass, lse_tangent, tl.sum(weights * logits, 1)) / tl.where(new_mass == 0.0, 1.0, new_mass)
    mixed = tl.sum(weights * tl.fma(logits - center[:, None], grads, dp_tangents), 1)
    mixed_sum = tl.fma(lse_tangent - center, grad_sum, mixed_sum) + mixed
    return new_mass, center, grad_sum + tl.sum(weights * grads, 1), mixed_sum


@triton.jit
def _sink_weights(rows: Rows, frame: Frame, head: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Return the sink's probability in each row."""
    logs = sink_of(frame.score_mod, head) - rows.numbers[ROW_MAX] * score_scale(frame.scale, cfg.explicit)
    return tl.exp(logs) * rows.numbers[OFFSET] if cfg.refined else tl.exp(tl.fma(rows.numbers[OFFSET], _LN_2, logs))


@triton.jit
def _store_moments(
    state: tl.tuple,
    operands: _Operands,
    rows: tl.tuple,
    frame: Frame,
    batch: tl.tensor,
    head: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    if cfg.sink:  # It is one more column, whose dP is 0.
        weight, delta = _sink_weights(rows[0], frame, head, cfg), rows[0].numbers[DELTA]
        tangent = tl.where(weight == 0.0, 0.0, sink_of(operands.tangent_mod, head))
        state = _add_moments(state, weight[:, None], tangent[:, None], delta[:, None], 0.0)
    mass, lse_tangent, _grad_sum, mixed_sum = state
    delta_tangent, inside = tl.div_rn(mixed_sum * -1.0, tl.where(mass == 0.0, 1.0, mass)), rows_inside(frame)
    batch_head = batch, head, frame.residue
    at = statistics_at(operands.tangents[2], frame.schedule, batch_head, frame.origin, frame.row_offsets)
    tl.store(at + OFFSET, lse_tangent, inside)
    tl.store(at + DELTA, delta_tangent, inside)
    if cfg.sink:
        store_per_row(weight * tl.fma(tangent - lse_tangent, delta, delta_tangent), operands.sums, frame, batch, head)


@triton.jit
def _add_to_bias(
    sums: tl.tuple, values: tl.tensor, score_mod: tl.tuple, pairs: Pairs, cfg: tl.constexpr, KIND: tl.constexpr
) -> None:
    """Add a box's `dS'` to the sums for a bias of this `Kind`, after summing along the axes that share an element."""
    if KIND == _TABLE:
        places = pairs.key_place + score_mod.table_size // 2 - pairs.query_place
    elif KIND == _BLOCKS:
        places, present = in_blocks(sums, pairs, cfg)
        values = tl.where(present, values, 0.0)
    else:
        if KIND == _SLOPES:
            values *= distances(sums, pairs, cfg) * -1.0
        if _BY_KEY & KIND == 0:
            values = tl.sum(values, 1, keep_dims=True)
        if _BY_QUERY & KIND == 0:
            values = tl.sum(values, 0, keep_dims=True)
        places = tl.zeros(values.shape, tl.int64)
        if _BY_KEY & KIND:
            places += pairs.key * sums.strides.key
        if _BY_QUERY & KIND:
            places += pairs.query * sums.strides.query
    if KIND == _BLOCKS:
        start = sums.shift.data
    else:
        start = sums.data + (pairs.batch * sums.strides.batch + pairs.head * sums.strides.head)
    tl.atomic_add(start + places, values.to(start.dtype.element_ty), values != 0.0, sem="relaxed")


@triton.jit
def _no_gradients(cfg: tl.constexpr) -> tuple:
    """Return the state of dQ' or dK', the rows' dV', and by how much rounding has changed each row sum of `dS'`."""
    return no_qk_gradient(cfg), tl.zeros([cfg.rows, cfg.value_width], tl.float32), tl.zeros([cfg.rows], tl.float32)


@triton.jit
def _add_gradients(
    state: tl.tuple, columns: tl.tuple, fixed: tl.tuple, box: _Box, frame: Frame, cfg: tl.constexpr, KIND: tl.constexpr
) -> tuple:
    qk_grad, value_grad, rounding = state
    operands, rows, primal = fixed[0], fixed[1], box.primal
    HALF: tl.constexpr = columns[0].dov_inputs.dtype
    if cfg.rows_are_keys:
        lse_tangent, delta_tangent = columns[1].numbers[OFFSET][None, :], columns[1].numbers[DELTA][None, :]
    else:
        lse_tangent, delta_tangent = rows[1].numbers[OFFSET][:, None], rows[1].numbers[DELTA][:, None]
    deviations = box.logits - lse_tangent
    if cfg.gives_value:
        weight_tangents = _weighted(deviations, box)
        if cfg.dropout:
            weight_tangents = tl.where(kept(frame.score_mod, primal.pairs), weight_tangents, 0.0)
        value_grad = over_tokens(weight_tangents.to(HALF), columns[0].dov_inputs, value_grad, cfg)
    if cfg.gives_qk:
        qk_grad, ds = add_qk_gradient(qk_grad, rows[0], primal, frame, cfg)
        dp_tangents = _dp_tangents(rows, columns, box, frame, cfg)
        grads = tl.fma(deviations, _with_delta(rows[0], primal, frame, cfg), dp_tangents)
        ds_tangents = through_slope(_weighted(grads + delta_tangent, box), primal.slope)
        if KIND != EXTRA:
            for which in tl.static_range(len(cfg.summed_biases)):
                if cfg.summed_biases[which] is not None:
                    own = tl.where(rows_inside(frame)[:, None], ds_tangents, 0.0)
                    sums = operands.sums.biases[which]
                    _add_to_bias(sums, own, frame.score_mod, primal.pairs, cfg, cfg.biases[which])
        if cfg.capped:  # The tangent of tanh's slope.
            ds_tangents = tl.fma(ds * primal.capped, box.products * (frame.score_mod.squeeze * -2.0), ds_tangents)
        factors = through_cap(ds_tangents, primal.capped, cfg)
        if cfg.centers:
            half, rounded = to_half(factors, HALF, cfg.ptx)
            rounding += tl.sum(rounded - factors, 1)
        else:
            half = factors.to(HALF)
        qk_grad = (over_tokens(half, columns[0].qk_inputs[0], qk_grad[0][0], cfg),), qk_grad[1]
    return qk_grad, value_grad, rounding


@triton.jit
def _store_gradients(
    state: tl.tuple,
    operands: _Operands,
    rows: tl.tuple,
    frame: Frame,
    batch: tl.tensor,
    head: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """Store the results in the third and fourth operand of the rows' tangents, without the means of K and K'."""
    qk_grad, value_grad, rounding = state
    if cfg.gives_value:
        store_rows(boosted(value_grad, frame.score_mod, cfg), operands.tangents[0][3], frame, batch, head, cfg, VALUE)
    if cfg.gives_qk:
        total = qk_grad[0][0]
        if cfg.centers:
            means, box = operands.primals[2].means, (frame.origin, frame.row_offsets, frame.schedule.rows)
            mean = load_means(means, means.query_sequences, (batch, head), box, channels_in(cfg, QK), cfg)
            total = without_mean(total, rounding, mean)
        store_qk_gradient(((total,), qk_grad[1]), operands.tangents, rows[0], frame, batch, head, cfg)


@triton.jit
def _step(state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr, KIND: tl.constexpr) -> tuple:
    operands = fixed[0]
    columns = (
        read_columns(operands.primals, frame, box, cfg, KIND),
        read_columns(operands.tangents, frame, box, cfg, KIND),
    )
    if not cfg.loads_first or after_loads():
        pairs = _recompute(columns, fixed, frame, box, cfg, KIND)
        if cfg.measures:
            grads = _with_delta(fixed[1][0], pairs.primal, frame, cfg)
            dp_tangents = _dp_tangents(fixed[1], columns, pairs, frame, cfg)
            state = _add_moments(state, pairs.weights, pairs.logits, grads, dp_tangents)
        else:
            state = _add_gradients(state, columns, fixed, pairs, frame, cfg, KIND)
    return state


@triton.jit
def hessian_kernel(
    rows: tl.tuple,
    columns: tl.tuple,
    stats: Statistics,
    tangent_stats: Statistics,
    tangent_mod: tl.tuple,
    sums: tl.tuple,
    group: tl.tensor,
    schedule: BlockSchedule,
    gather: Gather,
    score_mod: tl.tuple,
    scale: Scale,
    cfg: tl.constexpr,
) -> None:
    """Run one of the passes. `rows` and `columns` each hold backward's operands and then their tangents."""
    operands = _Operands((rows[0], columns[0], stats), (rows[1], columns[1], tangent_stats), tangent_mod, sums)
    ZERO: tl.constexpr = _no_moments if cfg.measures else _no_gradients
    FINISH: tl.constexpr = _store_moments if cfg.measures else _store_gradients
    mainloop(hoist_shift, ZERO, _hold, _step, FINISH, operands, group, schedule, gather, score_mod, scale, cfg)
