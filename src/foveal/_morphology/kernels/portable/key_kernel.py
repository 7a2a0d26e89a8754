"""The second pass of dilation's backward, with keys as rows."""

import triton
import triton.language as tl

from ...._core.kernels.common.device_tables import BlockSchedule
from ...._core.kernels.common.softmax import Scale
from ...._core.kernels.portable.boxes import (
    QK,
    VALUE,
    Box,
    Frame,
    load_columns,
    load_per_column,
    load_rows,
    store_per_row,
    store_rows,
)
from ...._core.kernels.portable.channels import column_channels, load_channel, row_channels
from ...._core.kernels.portable.mainloop import Gather, mainloop
from ...._core.kernels.portable.pairs import hoist_shift
from .common import NEG_INF, Heads, as_factor, base_of, own_head, scaled_log, scored, shifts_of


@triton.jit
def _zero(cfg: tl.constexpr) -> tuple:
    return tl.zeros([cfg.rows, cfg.width], tl.float32), tl.zeros([cfg.rows, cfg.value_width], tl.float32)


@triton.jit
def _warm_hold(operands: tl.tuple, frame: Frame, batch: tl.tensor, head: tl.tensor, cfg: tl.constexpr) -> tuple:
    keys = load_rows(operands[0][0], frame, batch, head, cfg, QK)
    return keys, load_rows(operands[0][1], frame, batch, head, cfg, VALUE)


@triton.jit
def _warm_step(
    state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr, KIND: tl.constexpr
) -> tuple:
    """The values' gradient is still short of their powers."""
    operands, powers = fixed[0], fixed[1][1]
    scores, queries = scored(fixed, frame, box, cfg, KIND)
    base = base_of(load_per_column(operands[2][0], frame, box, cfg))
    weights = tl.exp2((scores - base[None, :]) * operands[3].rate)
    scaled_grads = load_columns(operands[1], frame, box, cfg, VALUE, KIND)
    by_value = tl.dot(as_factor(weights, operands[1][1], cfg), scaled_grads, state[1], input_precision=cfg.precision)
    grads = weights * tl.dot(powers, scaled_grads.T, input_precision=cfg.precision)
    return tl.dot(grads.to(queries.dtype), queries, state[0], input_precision=cfg.precision), by_value


@triton.jit
def _cold_hold(operands: tl.tuple, frame: Frame, batch: tl.tensor, head: tl.tensor, cfg: tl.constexpr) -> tuple:
    return load_rows(operands[0][0], frame, batch, head, cfg, QK), row_channels(operands[0][2], frame, batch, head, cfg)


@triton.jit
def _cold_step(
    state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr, KIND: tl.constexpr
) -> tuple:
    columns, values, own = fixed[0][1], fixed[1][1], fixed[0][3]
    scores, queries = scored(fixed, frame, box, cfg, KIND)
    grad_outputs, rise = column_channels(columns[2], frame, box, cfg), column_channels(columns[3], frame, box, cfg)
    row_maxima = fixed[0][2][0]
    row_max, shifts = (
        load_per_column(row_maxima, frame, box, cfg),
        load_per_column(shifts_of(own, row_maxima), frame, box, cfg),
    )
    sees, base, shifted = row_max != NEG_INF, base_of(row_max) + shifts, scores + shifts[None, :]
    grad_outputs, grads, by_value = (
        (grad_outputs[0], grad_outputs[1] & sees, grad_outputs[2]),
        tl.zeros_like(scores),
        state[1],
    )
    for channel in range(cfg.value_dim):
        terms = shifted + (load_channel(values, channel, cfg) * own.sign)[:, None]
        gaps = terms - base[None, :] - load_channel(rise, channel, cfg)[None, :]
        parts = tl.exp2(gaps * own.rate) * load_channel(grad_outputs, channel, cfg)[None, :]
        grads += parts
        by_value += tl.where(tl.arange(0, cfg.value_width)[None, :] == channel, tl.sum(parts, 1)[:, None], 0.0)
    return tl.dot(grads.to(queries.dtype), queries, state[0], input_precision=cfg.precision), by_value


@triton.jit
def _store(
    state: tl.tuple,
    moments: tl.tensor,
    operands: tl.tuple,
    frame: Frame,
    batch: tl.tensor,
    head: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    store_rows(state[0] * (frame.scale.factor * operands[3].sign), operands[0][3], frame, batch, head, cfg, QK)
    store_rows(state[1], operands[0][4], frame, batch, head, cfg, VALUE)
    store_per_row(moments, operands[2][1], frame, batch, head)


@triton.jit
def _warm_finish(
    state: tl.tuple,
    operands: tl.tuple,
    rows: tl.tuple,
    frame: Frame,
    batch: tl.tensor,
    head: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    powers = rows[1].to(tl.float32)
    by_value = state[1] * powers
    moments = tl.sum(by_value * scaled_log(tl.where(powers == 0, 1.0, powers), operands[3], cfg), 1)  # 0 is padding.
    _store((state[0], by_value), moments, operands, frame, batch, head, cfg)


@triton.jit
def _cold_finish(
    state: tl.tuple,
    operands: tl.tuple,
    rows: tl.tuple,
    frame: Frame,
    batch: tl.tensor,
    head: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    _store(state, tl.zeros([cfg.rows], tl.float32), operands, frame, batch, head, cfg)


@triton.jit
def dilation_key_kernel(
    rows: tl.tuple,
    columns: tl.tuple,
    per_row: tl.tuple,
    heads: Heads,
    schedule: BlockSchedule,
    gather: Gather,
    score_mod: tl.tuple,
    scale: Scale,
    cfg: tl.constexpr,
) -> None:
    """`rows` are the key, the values' powers, the value and the two gradients; `columns` the query, `scaled_grads`,
    the incoming gradient and the rise; `per_row` the queries' maxima and the keys' part of the moments."""
    own = own_head(heads, schedule, gather, cfg)
    operands = (rows, columns, per_row, own)
    if own.is_warm:
        mainloop(
            hoist_shift,
            _zero,
            _warm_hold,
            _warm_step,
            _warm_finish,
            operands,
            1,
            schedule,
            gather,
            score_mod,
            scale,
            cfg,
        )
    else:
        mainloop(
            hoist_shift,
            _zero,
            _cold_hold,
            _cold_step,
            _cold_finish,
            operands,
            1,
            schedule,
            gather,
            score_mod,
            scale,
            cfg,
        )
