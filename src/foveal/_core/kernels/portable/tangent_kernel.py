"""The tangent kernel: forward and its tangent in one pass, with six products for each box."""

import math

import triton
import triton.language as tl

from ..common.block_schedule import row_places
from ..common.device_tables import BlockSchedule
from ..common.saving import RowOutputs, residual_of, residual_places, store_row_stats
from ..common.scores import Pairs, boosted, cap, kept, product_scale, report_failures, sink_of, sum_biases, through_cap
from ..common.softmax import Scale, online_softmax_step
from ..common.tangent_softmax import add_tangents, finish_tangents, no_row_sums
from .boxes import (
    EXTRA,
    VALUE,
    Box,
    Frame,
    channels_in,
    load_columns,
    load_qk_columns,
    load_qk_rows,
    rows_inside,
    store_rows,
)
from .mainloop import Gather, after_loads, mainloop
from .pairs import _hide, _modified, _scored, hoist_shift, pairs_in
from .products import facing, over_channels, over_tokens

_NEG_INF = tl.constexpr(-math.inf)


@triton.jit
def product_tangents(rows: tl.tuple, columns: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    """Return the tangent of `q·k`. Each side has a Q/K input and then its tangent, and the columns are `facing`."""
    if cfg.refined:  # Apart, the two round alike whether keys or queries are the rows.
        result = tl.fma(over_channels(rows[1], columns[0], cfg), 1.0, over_channels(rows[0], columns[1], cfg))
    else:
        result = over_channels(rows[1] + rows[0], columns[0] + columns[1], cfg)
    return result


@triton.jit
def logit_tangents(
    products: tl.tensor,
    capped: tl.tensor,
    slope: tl.tuple,
    is_hidden: tl.tensor,
    tangent_mod: tl.tuple,
    pairs: Pairs,
    frame: Frame,
    cfg: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tensor:
    """Turn the tangents of the products into those of the logits. `slope` is that of any user's function."""
    tangents = through_cap(products * product_scale(frame.score_mod, frame.scale, cfg), capped, cfg)
    if cfg.bias_tangents and KIND != EXTRA:
        tangents += sum_biases(tangent_mod, pairs, None, cfg, -1)
    if len(slope) > 0:
        tangents *= slope[0]
    if cfg.bias_tangents or len(slope) > 0:  # Either may be NaN at a hidden pair.
        tangents = tl.where(is_hidden, 0.0, tangents)
    return tangents


@triton.jit
def _zero(cfg: tl.constexpr) -> tuple:
    acc = tl.zeros([cfg.rows, cfg.value_width], tl.float32)
    return acc, acc, no_row_sums(tl.zeros([cfg.rows], tl.float32))


@triton.jit
def _hold(operands: tl.tuple, frame: Frame, batch: tl.tensor, head: tl.tensor, cfg: tl.constexpr) -> tuple:
    rows = operands[0]
    return load_qk_rows(rows[0][0], frame, batch, head, cfg), load_qk_rows(rows[1][0], frame, batch, head, cfg)


@triton.jit
def _attend(
    state: tl.tuple, fixed: tl.tuple, loaded: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr, KIND: tl.constexpr
) -> tuple:
    acc, acc_tangent, sums = state
    operands, queries, hoisted = fixed
    keys, values, value_tangents = loaded
    pairs = pairs_in(frame, box, cfg, KIND)
    capped = cap(over_channels(queries[0], keys[0], cfg), frame.score_mod, cfg)
    scores, slope = _modified(_scored(capped, frame, pairs, hoisted, cfg, KIND), frame, pairs, cfg, KIND, True)
    scores = _hide(scores, frame, box, pairs, cfg, KIND)
    if cfg.may_fail:
        report_failures(scores, frame.score_mod, rows_inside(frame))
    step = online_softmax_step(scores, sums.row_max, frame.scale, cfg.explicit)
    products = product_tangents(queries, keys, cfg)
    tangents = logit_tangents(products, capped, slope, scores == _NEG_INF, operands[4], pairs, frame, cfg, KIND)
    is_kept = kept(frame.score_mod, pairs) if cfg.dropout else None
    weights, deviations, sums, shift = add_tangents(sums, step, tangents, is_kept, values.dtype, cfg)
    acc *= step[2][:, None]
    acc_tangent = tl.fma(acc, shift[:, None], acc_tangent * step[2][:, None])
    acc_tangent = over_tokens(weights, value_tangents, over_tokens(deviations, values, acc_tangent, cfg), cfg)
    return over_tokens(weights, values, acc, cfg), acc_tangent, sums


@triton.jit
def _step(state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr, KIND: tl.constexpr) -> tuple:
    primals, tangents = fixed[0][1]
    keys = load_qk_columns(primals, frame, box, cfg, KIND), load_qk_columns(tangents, frame, box, cfg, KIND)
    loaded = (
        (facing(keys[0], cfg), facing(keys[1], cfg)),
        load_columns(primals, frame, box, cfg, VALUE, KIND),
        load_columns(tangents, frame, box, cfg, VALUE, KIND),
    )
    if not cfg.loads_first or after_loads():
        state = _attend(state, fixed, loaded, frame, box, cfg, KIND)
    return state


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
    acc, acc_tangent, sums = state
    out, out_tangent, outputs = operands[0][0][1], operands[0][1][1], operands[2]
    sink = sink_of(frame.score_mod, head) if cfg.sink else None
    sink_tangent = sink_of(operands[4], head) if cfg.sink else None
    factor, shift, lse, lse_tangent = finish_tangents(sums, sink, sink_tangent, frame.scale, cfg)
    factor = boosted(factor, frame.score_mod, cfg)[:, None]
    result = acc * factor
    store_rows(result, out, frame, batch, head, cfg, VALUE)
    store_rows(tl.fma(result, shift[:, None], acc_tangent * factor), out_tangent, frame, batch, head, cfg, VALUE)
    at = row_places(outputs.lse, frame.schedule, (batch, head, frame.residue), frame.origin, frame.row_offsets)
    inside = rows_inside(frame)
    tl.store(outputs.lse.data + at, lse, inside)
    tl.store(operands[3] + at, lse_tangent, inside)
    store_row_stats(outputs, at, inside, (sums.row_max, sums.row_sum), frame.scale, cfg.explicit, sink)
    if cfg.has_residual:
        dims = channels_in(cfg, VALUE)[None, :]
        residuals = outputs.residual + residual_places(at, dims, cfg.value_dim, cfg.unit)
        tl.store(residuals, residual_of(result, out.data.dtype.element_ty), inside[:, None] & (dims < cfg.value_dim))


@triton.jit
def tangent_kernel(
    rows: tl.tuple,
    columns: tl.tuple,
    outputs: RowOutputs,
    lse_tangent: tl.tensor,
    tangent_mod: tl.tuple,
    group: tl.tensor,
    schedule: BlockSchedule,
    gather: Gather,
    score_mod: tl.tuple,
    scale: Scale,
    cfg: tl.constexpr,
) -> None:
    """Attend. `rows` and `columns` hold forward's operands and then their tangents. `tangent_mod` has the terms'."""
    operands = rows, columns, outputs, lse_tangent, tangent_mod
    mainloop(hoist_shift, _zero, _hold, _step, _finish, operands, group, schedule, gather, score_mod, scale, cfg)
