"""The second pass of dilation's backward, with keys as rows."""

import triton
import triton.language as tl

from ...gpu.resident import Walk
from ...gpu.softmax import Scale
from ..boxes import Box, Frame, load_columns, load_per_column, load_rows, store_per_row, store_rows
from ..channels import column_channels, load_channel, row_channels
from ..pairs import hoist_shift
from ..walking import Gather, walk_tiles
from .common import NOTHING, Heads, as_factor, base_of, own_head, scaled_log, scored, shifts_of


@triton.jit
def _zero(B: tl.constexpr) -> tuple:
    return tl.zeros([B.rows, B.width], tl.float32), tl.zeros([B.rows, B.value_width], tl.float32)


@triton.jit
def _warm_hold(operands: tl.tuple, frame: Frame, batch: tl.tensor, head: tl.tensor, B: tl.constexpr) -> tuple:
    keys = load_rows(operands[0][0], frame, batch, head, B, False)
    return keys, load_rows(operands[0][1], frame, batch, head, B, True)


@triton.jit
def _warm_step(state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, B: tl.constexpr, KIND: tl.constexpr) -> tuple:
    """The values' gradient is still short of their powers."""
    operands, powers = fixed[0], fixed[1][1]
    scores, queries = scored(fixed, frame, box, B, KIND)
    base = base_of(load_per_column(operands[2][0], frame, box, B))
    weights = tl.exp2((scores - base[None, :]) * operands[3].rate)
    shares = load_columns(operands[1], frame, box, B, True, KIND)
    by_value = tl.dot(as_factor(weights, operands[1][1], B), shares, state[1], input_precision=B.precision)
    grads = weights * tl.dot(powers, shares.T, input_precision=B.precision)
    return tl.dot(grads.to(queries.dtype), queries, state[0], input_precision=B.precision), by_value


@triton.jit
def _cold_hold(operands: tl.tuple, frame: Frame, batch: tl.tensor, head: tl.tensor, B: tl.constexpr) -> tuple:
    return load_rows(operands[0][0], frame, batch, head, B, False), row_channels(operands[0][2], frame, batch, head, B)


@triton.jit
def _cold_step(state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, B: tl.constexpr, KIND: tl.constexpr) -> tuple:
    columns, values, own = fixed[0][1], fixed[1][1], fixed[0][3]
    scores, queries = scored(fixed, frame, box, B, KIND)
    incoming, rise = column_channels(columns[2], frame, box, B), column_channels(columns[3], frame, box, B)
    peaks = fixed[0][2][0]
    peak, shifts = load_per_column(peaks, frame, box, B), load_per_column(shifts_of(own, peaks), frame, box, B)
    sees, base, shifted = peak != NOTHING, base_of(peak) + shifts, scores + shifts[None, :]
    incoming, grads, by_value = (incoming[0], incoming[1] & sees, incoming[2]), tl.zeros_like(scores), state[1]
    for channel in range(B.value_dim):
        terms = shifted + (load_channel(values, channel, B) * own.sign)[:, None]
        gaps = terms - base[None, :] - load_channel(rise, channel, B)[None, :]
        parts = tl.exp2(gaps * own.rate) * load_channel(incoming, channel, B)[None, :]
        grads += parts
        by_value += tl.where(tl.arange(0, B.value_width)[None, :] == channel, tl.sum(parts, 1)[:, None], 0.0)
    return tl.dot(grads.to(queries.dtype), queries, state[0], input_precision=B.precision), by_value


@triton.jit
def _store(
    state: tl.tuple,
    moments: tl.tensor,
    operands: tl.tuple,
    frame: Frame,
    batch: tl.tensor,
    head: tl.tensor,
    B: tl.constexpr,
) -> None:
    store_rows(state[0] * (frame.scale.factor * operands[3].sign), operands[0][3], frame, batch, head, B, False)
    store_rows(state[1], operands[0][4], frame, batch, head, B, True)
    store_per_row(moments, operands[2][1], frame, batch, head)


@triton.jit
def _warm_finish(
    state: tl.tuple,
    operands: tl.tuple,
    rows: tl.tuple,
    frame: Frame,
    batch: tl.tensor,
    head: tl.tensor,
    B: tl.constexpr,
) -> None:
    powers = rows[1].to(tl.float32)
    by_value = state[1] * powers
    moments = tl.sum(by_value * scaled_log(tl.where(powers == 0, 1.0, powers), operands[3], B), 1)  # 0 is padding.
    _store((state[0], by_value), moments, operands, frame, batch, head, B)


@triton.jit
def _cold_finish(
    state: tl.tuple,
    operands: tl.tuple,
    rows: tl.tuple,
    frame: Frame,
    batch: tl.tensor,
    head: tl.tensor,
    B: tl.constexpr,
) -> None:
    _store(state, tl.zeros([B.rows], tl.float32), operands, frame, batch, head, B)


@triton.jit
def dilation_key_kernel(
    rows: tl.tuple,
    columns: tl.tuple,
    per_row: tl.tuple,
    heads: Heads,
    walk: Walk,
    gather: Gather,
    stage: tl.tuple,
    scale: Scale,
    B: tl.constexpr,
) -> None:
    """`rows` are the key, the values' powers, the value and the two gradients; `columns` the query, its shares, the
    incoming gradient and the rise; `per_row` the queries' peaks and the keys' part of the moments."""
    own = own_head(heads, walk, gather, B)
    operands = (rows, columns, per_row, own)
    if own.is_warm:
        walk_tiles(hoist_shift, _zero, _warm_hold, _warm_step, _warm_finish, operands, 1, walk, gather, stage, scale, B)
    else:
        walk_tiles(hoist_shift, _zero, _cold_hold, _cold_step, _cold_finish, operands, 1, walk, gather, stage, scale, B)
