"""The forward kernel."""

import math

import triton
import triton.language as tl

from ..common.block_schedule import row_places
from ..common.device_tables import BlockSchedule
from ..common.saving import RowOutputs, residual_of, residual_places, rounding_correction, store_row_stats, to_half
from ..common.scores import boosted, kept, sink_of
from ..common.softmax import PARTIALS, Scale, finish, online_softmax_step, partial_row_sums
from .boxes import VALUE, Box, Frame, channels_in, load_columns, load_qk_columns, load_qk_rows, rows_inside, store_rows
from .float8 import empty_sums, joined, scaled_queries, with_keys, with_values
from .mainloop import Gather, after_loads, mainloop
from .pairs import box_scores, hoist_shift, pairs_in
from .products import facing, over_channels, over_tokens

_NEG_INF = tl.constexpr(-math.inf)


@triton.jit
def initial_softmax(cfg: tl.constexpr) -> tuple:
    """Return the softmax's state before any box: `acc`, `row_max`, `row_sum` and partial sums of the rounded P.

    If several warps share a row, both sums are kept for each column, which saves barriers in every step.
    """
    acc = empty_sums(cfg) if cfg.is_float8 else tl.zeros([cfg.rows, cfg.value_width], tl.float32)
    row_max = tl.full([cfg.rows], _NEG_INF, tl.float32)
    partials = tl.zeros([cfg.rows, cfg.columns if cfg.shares_rows else PARTIALS], tl.float32)
    return acc, row_max, partials if cfg.shares_rows else tl.zeros([cfg.rows], tl.float32), partials


@triton.jit
def _add_partials(sums: tl.tensor, acc_scale: tl.tensor, weights: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    return tl.fma(sums, acc_scale[:, None], weights if cfg.shares_rows else partial_row_sums(weights))


@triton.jit
def acc_of(state: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    return joined(state[0], cfg) if cfg.is_float8 else state[0]


@triton.jit
def row_sum_of(state: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    return tl.sum(state[2], 1) if cfg.shares_rows else state[2]


@triton.jit
def _hold(operands: tl.tuple, frame: Frame, batch: tl.tensor, head: tl.tensor, cfg: tl.constexpr) -> tuple:
    queries = load_qk_rows(operands[0][0], frame, batch, head, cfg)
    return scaled_queries(queries, cfg) if cfg.is_float8 else queries


@triton.jit
def _values(
    keys: tl.tuple, columns: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr, KIND: tl.constexpr
) -> tl.tensor:
    return keys[0] if cfg.is_latent else load_columns(columns, frame, box, cfg, VALUE, KIND)


@triton.jit
def _attend(
    state: tl.tuple, fixed: tl.tuple, loaded: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr, KIND: tl.constexpr
) -> tuple:
    acc, row_max, row_sum, rounded_sum = state
    operands, queries, shift = fixed
    keys, pairs = loaded[0], pairs_in(frame, box, cfg, KIND)
    products = with_keys(queries, keys, cfg) if cfg.is_float8 else over_channels(queries, keys, cfg)
    scores = box_scores(products, frame, box, pairs, shift, cfg, KIND)
    p, row_max, acc_scale = online_softmax_step(scores, row_max, frame.scale, cfg.explicit)
    values = loaded[1] if cfg.loads_first else _values(keys, operands[1], frame, box, cfg, KIND)
    used = tl.where(kept(frame.score_mod, pairs), p, 0.0) if cfg.dropout else p
    if cfg.is_float8:  # No backward reads its residual.
        acc = with_values(acc, acc_scale, used, values, cfg)
    elif cfg.has_residual:
        half, rounded = to_half(used, values.dtype, cfg.ptx)
        if cfg.dropout:  # Dropped weights meet no value, and so count as they are.
            rounded += p - used
        rounded_sum = _add_partials(rounded_sum, acc_scale, rounded, cfg)
        acc = over_tokens(half, values, acc * acc_scale[:, None], cfg)
    else:
        acc = over_tokens(used.to(values.dtype), values, acc * acc_scale[:, None], cfg)
    if cfg.shares_rows:
        row_sum = _add_partials(row_sum, acc_scale, p, cfg)
    else:
        row_sum = tl.fma(row_sum, acc_scale, tl.sum(p, 1))
    return acc, row_max, row_sum, rounded_sum


@triton.jit
def attend_box(
    state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr, KIND: tl.constexpr
) -> tuple:
    columns = fixed[0][1]
    keys = load_qk_columns(columns, frame, box, cfg, KIND)
    if cfg.loads_first:
        loaded = keys if cfg.is_float8 else facing(keys, cfg), _values(keys, columns, frame, box, cfg, KIND)
        if after_loads():
            state = _attend(state, fixed, loaded, frame, box, cfg, KIND)
    else:
        state = _attend(state, fixed, (keys,), frame, box, cfg, KIND)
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
    acc, row_max, row_sum, rounded_sum = acc_of(state, cfg), state[1], row_sum_of(state, cfg), state[3]
    out, outputs = operands[0][1], operands[2]
    sink = sink_of(frame.score_mod, head) if cfg.sink else None
    factor, lse = finish(row_max, row_sum, sink, frame.scale, cfg.explicit)
    result = acc * boosted(factor, frame.score_mod, cfg)[:, None]
    store_rows(result, out, frame, batch, head, cfg, VALUE)
    at = row_places(outputs.lse, frame.schedule, (batch, head, frame.residue), frame.origin, frame.row_offsets)
    inside = rows_inside(frame)
    tl.store(outputs.lse.data + at, lse, inside)
    if cfg.saves:
        store_row_stats(outputs, at, inside, (row_max, row_sum), frame.scale, cfg.explicit, sink)
    if cfg.has_residual:
        HALF: tl.constexpr = out.data.dtype.element_ty
        dims = channels_in(cfg, VALUE)[None, :]
        residual = residual_of(result * rounding_correction(row_sum, tl.sum(rounded_sum, 1), HALF)[:, None], HALF)
        elements = residual_places(at, dims, cfg.value_dim, cfg.unit)
        tl.store(outputs.residual + elements, residual, inside[:, None] & (dims < cfg.value_dim))


@triton.jit
def forward_kernel(
    rows: tl.tuple,
    columns: tl.tuple,
    outputs: RowOutputs,
    group: tl.tensor,
    schedule: BlockSchedule,
    gather: Gather,
    score_mod: tl.tuple,
    scale: Scale,
    cfg: tl.constexpr,
) -> None:
    """Attend. `rows` are the query and the output."""
    mainloop(
        hoist_shift,
        initial_softmax,
        _hold,
        attend_box,
        _finish,
        (rows, columns, outputs),
        group,
        schedule,
        gather,
        score_mod,
        scale,
        cfg,
    )
