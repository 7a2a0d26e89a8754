"""The forward kernel of dilation. Its operands are the rows', the columns', the maxima and the `Head`."""

import triton
import triton.language as tl

from ...._core.kernels.common.device_tables import BlockSchedule
from ...._core.kernels.common.operands import Operand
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
from ...._core.kernels.portable.channels import column_channels, load_channel
from ...._core.kernels.portable.mainloop import Gather, mainloop
from ...._core.kernels.portable.pairs import hoist_shift
from .common import NEG_INF, Heads, as_factor, base_of, own_head, scaled_log, scored, shifts_of


@triton.jit
def _hold(operands: tl.tuple, frame: Frame, batch: tl.tensor, head: tl.tensor, cfg: tl.constexpr) -> tuple:
    """The queries and their shifts."""
    shifts = load_per_row(shifts_of(operands[3], operands[2]), frame, batch, head)
    return load_rows(operands[0][0], frame, batch, head, cfg, QK), shifts


@triton.jit
def _warm_zero(cfg: tl.constexpr) -> tuple:
    return tl.zeros([cfg.rows, cfg.value_width], tl.float32), tl.full([cfg.rows], NEG_INF, tl.float32)


@triton.jit
def _warm_step(
    state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr, KIND: tl.constexpr
) -> tuple:
    sums, row_max = state
    columns, rate = fixed[0][1], fixed[0][3].rate
    scores = scored(fixed, frame, box, cfg, KIND)[0]
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    base = base_of(new_max)
    weights, acc_scale = tl.exp2((scores - base[:, None]) * rate), tl.exp2((row_max - base) * rate)
    powers = load_columns(columns, frame, box, cfg, VALUE, KIND)
    sums = tl.dot(as_factor(weights, columns[1], cfg), powers, sums * acc_scale[:, None], input_precision=cfg.precision)
    return sums, new_max


@triton.jit
def _cold_zero(cfg: tl.constexpr) -> tuple:
    """Also the largest term of each sum."""
    sums, row_max = _warm_zero(cfg)
    return sums, row_max, tl.full([cfg.rows, cfg.value_width], NEG_INF, tl.float32)


@triton.jit
def _cold_step(
    state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr, KIND: tl.constexpr
) -> tuple:
    sums, row_max, tops = state
    own = fixed[0][3]
    scores, values = scored(fixed, frame, box, cfg, KIND)[0], column_channels(fixed[0][1][2], frame, box, cfg)
    box_sums, _, box_tops = _cold_zero(cfg)
    shifted = scores + fixed[1][1][:, None]
    for channel in range(cfg.value_dim):
        terms = shifted + (load_channel(values, channel, cfg) * own.sign)[None, :]
        top = tl.max(terms, 1)
        total = tl.sum(tl.exp2((terms - base_of(top)[:, None]) * own.rate), 1)
        is_here = tl.arange(0, cfg.value_width)[None, :] == channel
        box_sums, box_tops = tl.where(is_here, total[:, None], box_sums), tl.where(is_here, top[:, None], box_tops)
    new_tops = tl.maximum(tops, box_tops)
    base = base_of(new_tops)
    sums = tl.fma(sums, tl.exp2((tops - base) * own.rate), box_sums * tl.exp2((box_tops - base) * own.rate))
    return sums, tl.maximum(row_max, tl.max(scores, 1)), new_tops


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
    sums, row_max, own = state[0], state[1], operands[3]
    rise = scaled_log(sums, own, cfg)
    if len(state) == 3:
        rise += state[2] - (row_max + rows[1])[:, None]
    fully_masked = (row_max == NEG_INF)[:, None] & (sums == 0)  # A maximum drops NaN, but a sum keeps it.
    out = (rise + (row_max + rows[1])[:, None]) * own.sign
    store_rows(tl.where(fully_masked, 0.0, out), operands[0][1], frame, batch, head, cfg, VALUE)
    store_rows(tl.where(fully_masked, 0.0, rise), operands[0][2], frame, batch, head, cfg, VALUE)
    store_per_row(row_max, operands[2], frame, batch, head)


@triton.jit
def dilation_kernel(
    rows: tl.tuple,
    columns: tl.tuple,
    row_maxima: Operand,
    heads: Heads,
    schedule: BlockSchedule,
    gather: Gather,
    score_mod: tl.tuple,
    scale: Scale,
    cfg: tl.constexpr,
) -> None:
    """`rows` are the query, the output and its rise; `columns` the key, the values' powers and the value."""
    own = own_head(heads, schedule, gather, cfg)
    operands = (rows, columns, row_maxima, own)
    if own.is_warm:
        mainloop(
            hoist_shift, _warm_zero, _hold, _warm_step, _finish, operands, 1, schedule, gather, score_mod, scale, cfg
        )
    else:
        mainloop(
            hoist_shift, _cold_zero, _hold, _cold_step, _finish, operands, 1, schedule, gather, score_mod, scale, cfg
        )
