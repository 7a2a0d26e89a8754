"""The first pass of dilation's backward, with queries as rows.

A warm head's weight is `exp((s_ij - row_max_i) / tau) * power_jc * exp(-rise_ic / tau)`. The last factor times
the incoming gradient is a row's *share*, which this pass also writes for the next.

The moments are a small difference of three sums, so all three go by `scaled_grads` and powers as those were rounded.
"""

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
    load_per_row,
    load_rows,
    store_per_row,
    store_rows,
)
from ...._core.kernels.portable.channels import column_channels, load_channel, row_channels
from ...._core.kernels.portable.mainloop import Gather, mainloop
from ...._core.kernels.portable.pairs import hoist_shift
from .common import NEG_INF, Heads, as_factor, base_of, finite, own_head, scored, shifts_of


@triton.jit
def _zero(cfg: tl.constexpr) -> tuple:
    """The query's gradient and the rows' moments."""
    return tl.zeros([cfg.rows, cfg.width], tl.float32), tl.zeros([cfg.rows], tl.float32)


@triton.jit
def _hold(operands: tl.tuple, frame: Frame, batch: tl.tensor, head: tl.tensor, cfg: tl.constexpr) -> tuple:
    """The queries, which rows see something, the incoming gradient of those, and the maxima."""
    row_max = load_per_row(operands[2][0], frame, batch, head)
    sees = row_max != NEG_INF
    grads = tl.where(sees[:, None], load_rows(operands[0][2], frame, batch, head, cfg, VALUE).to(tl.float32), 0.0)
    store_per_row(tl.sum(grads, 1), operands[2][1], frame, batch, head)
    return load_rows(operands[0][0], frame, batch, head, cfg, QK), sees, grads, base_of(row_max)


@triton.jit
def _warm_hold(operands: tl.tuple, frame: Frame, batch: tl.tensor, head: tl.tensor, cfg: tl.constexpr) -> tuple:
    queries, _sees, grads, base = _hold(operands, frame, batch, head, cfg)
    gaps = load_rows(operands[0][3], frame, batch, head, cfg, VALUE) * -1.0
    factors = tl.exp2(gaps * operands[3].rate)
    scaled_grads = as_factor(grads * factors, operands[0][4], cfg)
    store_rows(scaled_grads, operands[0][4], frame, batch, head, cfg, VALUE)
    return queries, tl.sum(scaled_grads.to(tl.float32) / factors * gaps, 1), scaled_grads, base


@triton.jit
def _warm_step(
    state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr, KIND: tl.constexpr
) -> tuple:
    operands, rows = fixed[0], fixed[1]
    scores, keys = scored(fixed, frame, box, cfg, KIND)
    gaps, powers = scores - rows[3][:, None], load_columns(operands[1], frame, box, cfg, VALUE, KIND)
    grads = tl.exp2(gaps * operands[3].rate) * tl.dot(rows[2], powers.T, input_precision=cfg.precision)
    moments = state[1] + tl.sum(grads * finite(gaps), 1)
    return tl.dot(grads.to(keys.dtype), keys, state[0], input_precision=cfg.precision), moments


@triton.jit
def _cold_hold(operands: tl.tuple, frame: Frame, batch: tl.tensor, head: tl.tensor, cfg: tl.constexpr) -> tuple:
    queries, sees, _grads, base = _hold(operands, frame, batch, head, cfg)
    grads, rise = (
        row_channels(operands[0][2], frame, batch, head, cfg),
        row_channels(operands[0][3], frame, batch, head, cfg),
    )
    shifts = load_per_row(shifts_of(operands[3], operands[2][0]), frame, batch, head)
    return queries, tl.zeros([cfg.rows], tl.float32), (grads[0], grads[1] & sees, grads[2]), rise, base + shifts, shifts


@triton.jit
def _cold_step(
    state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr, KIND: tl.constexpr
) -> tuple:
    rows, own = fixed[1], fixed[0][3]
    scores, keys = scored(fixed, frame, box, cfg, KIND)
    values = column_channels(fixed[0][1][2], frame, box, cfg)
    shifted, grads, moments = scores + rows[5][:, None], tl.zeros_like(scores), tl.zeros_like(scores)
    for channel in range(cfg.value_dim):
        terms = shifted + (load_channel(values, channel, cfg) * own.sign)[None, :]
        gaps = terms - rows[4][:, None] - load_channel(rows[3], channel, cfg)[:, None]
        parts = tl.exp2(gaps * own.rate) * load_channel(rows[2], channel, cfg)[:, None]
        grads, moments = grads + parts, tl.fma(parts, finite(gaps), moments)
    return tl.dot(grads.to(keys.dtype), keys, state[0], input_precision=cfg.precision), state[1] + tl.sum(moments, 1)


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
    """`rows[1]` is the part of the moments that no column adds to."""
    store_rows(state[0] * (frame.scale.factor * operands[3].sign), operands[0][1], frame, batch, head, cfg, QK)
    store_per_row(state[1] + rows[1], operands[2][2], frame, batch, head)


@triton.jit
def dilation_query_kernel(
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
    """`rows` are the query, its gradient, the incoming gradient, the rise and `scaled_grads`; `columns` are as in
    forward; `per_row` are the maxima, `Sums.shift` and the queries' part of the moments."""
    own = own_head(heads, schedule, gather, cfg)
    operands = (rows, columns, per_row, own)
    if own.is_warm:
        mainloop(
            hoist_shift, _zero, _warm_hold, _warm_step, _finish, operands, 1, schedule, gather, score_mod, scale, cfg
        )
    else:
        mainloop(
            hoist_shift, _zero, _cold_hold, _cold_step, _finish, operands, 1, schedule, gather, score_mod, scale, cfg
        )
