"""The forward kernel of dilation. Its operands are the rows', the columns', the peaks and the `Head`."""

import triton
import triton.language as tl

from ...gpu.operands import Operand
from ...gpu.resident import Walk
from ...gpu.softmax import Scale
from ..boxes import Box, Frame, load_columns, load_per_row, load_rows, store_per_row, store_rows
from ..channels import column_channels, load_channel
from ..pairs import hoist_shift
from ..walking import Gather, walk_tiles
from .common import NOTHING, Heads, as_factor, base_of, own_head, scaled_log, scored, shifts_of


@triton.jit
def _hold(operands: tl.tuple, frame: Frame, batch: tl.tensor, head: tl.tensor, B: tl.constexpr) -> tuple:
    """The queries and their shifts."""
    shifts = load_per_row(shifts_of(operands[3], operands[2]), frame, batch, head)
    return load_rows(operands[0][0], frame, batch, head, B, False), shifts


@triton.jit
def _warm_zero(B: tl.constexpr) -> tuple:
    return tl.zeros([B.rows, B.value_width], tl.float32), tl.full([B.rows], NOTHING, tl.float32)


@triton.jit
def _warm_step(state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, B: tl.constexpr, KIND: tl.constexpr) -> tuple:
    sums, peak = state
    columns, rate = fixed[0][1], fixed[0][3].rate
    scores = scored(fixed, frame, box, B, KIND)[0]
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    base = base_of(new_peak)
    weights, shrink = tl.exp2((scores - base[:, None]) * rate), tl.exp2((peak - base) * rate)
    powers = load_columns(columns, frame, box, B, True, KIND)
    sums = tl.dot(as_factor(weights, columns[1], B), powers, sums * shrink[:, None], input_precision=B.precision)
    return sums, new_peak


@triton.jit
def _cold_zero(B: tl.constexpr) -> tuple:
    """Also the largest term of each sum."""
    sums, peak = _warm_zero(B)
    return sums, peak, tl.full([B.rows, B.value_width], NOTHING, tl.float32)


@triton.jit
def _cold_step(state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, B: tl.constexpr, KIND: tl.constexpr) -> tuple:
    sums, peak, tops = state
    own = fixed[0][3]
    scores, values = scored(fixed, frame, box, B, KIND)[0], column_channels(fixed[0][1][2], frame, box, B)
    box_sums, _, box_tops = _cold_zero(B)
    shifted = scores + fixed[1][1][:, None]
    for channel in range(B.value_dim):
        terms = shifted + (load_channel(values, channel, B) * own.sign)[None, :]
        top = tl.max(terms, 1)
        total = tl.sum(tl.exp2((terms - base_of(top)[:, None]) * own.rate), 1)
        is_here = tl.arange(0, B.value_width)[None, :] == channel
        box_sums, box_tops = tl.where(is_here, total[:, None], box_sums), tl.where(is_here, top[:, None], box_tops)
    new_tops = tl.maximum(tops, box_tops)
    base = base_of(new_tops)
    sums = tl.fma(sums, tl.exp2((tops - base) * own.rate), box_sums * tl.exp2((box_tops - base) * own.rate))
    return sums, tl.maximum(peak, tl.max(scores, 1)), new_tops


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
    sums, peak, own = state[0], state[1], operands[3]
    rise = scaled_log(sums, own, B)
    if len(state) == 3:
        rise += state[2] - (peak + rows[1])[:, None]
    blind = (peak == NOTHING)[:, None] & (sums == 0)  # A maximum drops NaN, but a sum keeps it.
    out = (rise + (peak + rows[1])[:, None]) * own.sign
    store_rows(tl.where(blind, 0.0, out), operands[0][1], frame, batch, head, B, True)
    store_rows(tl.where(blind, 0.0, rise), operands[0][2], frame, batch, head, B, True)
    store_per_row(peak, operands[2], frame, batch, head)


@triton.jit
def dilation_kernel(
    rows: tl.tuple,
    columns: tl.tuple,
    peaks: Operand,
    heads: Heads,
    walk: Walk,
    gather: Gather,
    stage: tl.tuple,
    scale: Scale,
    B: tl.constexpr,
) -> None:
    """`rows` are the query, the output and its rise; `columns` the key, the values' powers and the value."""
    own = own_head(heads, walk, gather, B)
    operands = (rows, columns, peaks, own)
    if own.is_warm:
        walk_tiles(hoist_shift, _warm_zero, _hold, _warm_step, _finish, operands, 1, walk, gather, stage, scale, B)
    else:
        walk_tiles(hoist_shift, _cold_zero, _hold, _cold_step, _finish, operands, 1, walk, gather, stage, scale, B)
