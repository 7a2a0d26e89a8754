"""The forward kernel."""

import math

import triton
import triton.language as tl

from ..gpu.resident import Walk
from ..gpu.saving import RowOutputs, residual_of, residual_places, rounding_correction, store_row_stats, to_half
from ..gpu.scores import boosted, kept, sink_of
from ..gpu.softmax import Scale, advance, finish
from ..gpu.walk import row_places
from .boxes import Box, Frame, load_columns, load_rows, rows_inside, store_rows
from .pairs import box_scores, hoist_shift, pairs_in
from .walking import Gather, walk_tiles

_NOTHING = tl.constexpr(-math.inf)


@triton.jit
def no_sums(B: tl.constexpr) -> tuple:
    """The weighted values, the peaks, the total weights, and the totals of the weights as they were rounded."""
    zeros = tl.zeros([B.rows], tl.float32)
    return tl.zeros([B.rows, B.value_width], tl.float32), tl.full([B.rows], _NOTHING, tl.float32), zeros, zeros


@triton.jit
def _hold(operands: tl.tuple, frame: Frame, batch: tl.tensor, head: tl.tensor, B: tl.constexpr) -> tl.tensor:
    return load_rows(operands[0][0], frame, batch, head, B, False)


@triton.jit
def attend_box(state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, B: tl.constexpr, KIND: tl.constexpr) -> tuple:
    sums, peak, total, rounded_total = state
    operands, queries, shift = fixed
    columns = operands[1]
    keys, pairs = load_columns(columns, frame, box, B, False, KIND), pairs_in(frame, box, B, KIND)
    scores = box_scores(tl.dot(queries, keys.T, input_precision=B.precision), frame, box, pairs, shift, B, KIND)
    weights, peak, shrink = advance(scores, peak, frame.scale, B.explicit)
    values = load_columns(columns, frame, box, B, True, KIND)
    used = tl.where(kept(frame.stage, pairs), weights, 0.0) if B.dropout else weights
    if B.has_residual:
        half, rounded = to_half(used, values.dtype, B.ptx)
        if B.dropout:  # Dropped weights meet no value, and so count as they are.
            rounded += weights - used
        rounded_total = tl.fma(rounded_total, shrink, tl.sum(rounded, 1))
    else:
        half = used.to(values.dtype)
    sums = tl.dot(half, values, sums * shrink[:, None], input_precision=B.precision)
    return sums, peak, tl.fma(total, shrink, tl.sum(weights, 1)), rounded_total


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
    sums, peak, total, rounded_total = state
    out, outputs = operands[0][1], operands[2]
    sink = sink_of(frame.stage, head) if B.sink else None
    factor, lse = finish(peak, total, sink, frame.scale, B.explicit)
    result = sums * boosted(factor, frame.stage, B)[:, None]
    store_rows(result, out, frame, batch, head, B, True)
    at = row_places(outputs.lse, frame.walk, (batch, head, frame.residue), frame.origin, frame.row_offsets)
    inside = rows_inside(frame)
    tl.store(outputs.lse.data + at, lse, inside)
    if B.saves:
        store_row_stats(outputs, at, inside, (peak, total), frame.scale, B.explicit, sink)
    if B.has_residual:
        HALF: tl.constexpr = out.data.dtype.element_ty
        dims = tl.arange(0, B.value_width)[None, :]
        residual = residual_of(result * rounding_correction(total, rounded_total, HALF)[:, None], HALF)
        elements = residual_places(at, dims, B.value_dim, B.unit)
        tl.store(outputs.residual + elements, residual, inside[:, None] & (dims < B.value_dim))


@triton.jit
def forward_kernel(
    rows: tl.tuple,
    columns: tl.tuple,
    outputs: RowOutputs,
    group: tl.tensor,
    walk: Walk,
    gather: Gather,
    stage: tl.tuple,
    scale: Scale,
    B: tl.constexpr,
) -> None:
    """`rows` are the query and the output."""
    walk_tiles(
        hoist_shift, no_sums, _hold, attend_box, _finish, (rows, columns, outputs), group, walk, gather, stage, scale, B
    )
