"""The forward kernel."""

import math

import triton
import triton.language as tl

from ..gpu.resident import Walk
from ..gpu.scores import boosted, kept, sink_of
from ..gpu.softmax import Scale, advance, finish
from .boxes import Box, Frame, load_columns, load_rows, store_per_row, store_rows
from .pairs import box_scores, hoist_shift, pairs_in
from .walking import Gather, walk_tiles

_NOTHING = tl.constexpr(-math.inf)


@triton.jit
def no_sums(B: tl.constexpr) -> tuple:
    return (
        tl.zeros([B.rows, B.value_width], tl.float32),
        tl.full([B.rows], _NOTHING, tl.float32),
        tl.zeros([B.rows], tl.float32),
    )


@triton.jit
def _hold(operands: tl.tuple, frame: Frame, batch: tl.tensor, head: tl.tensor, B: tl.constexpr) -> tl.tensor:
    return load_rows(operands[0][0], frame, batch, head, B, False)


@triton.jit
def attend_box(state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, B: tl.constexpr, KIND: tl.constexpr) -> tuple:
    sums, peak, total = state
    operands, queries, shift = fixed
    columns = operands[1]
    keys, pairs = load_columns(columns, frame, box, B, False, KIND), pairs_in(frame, box, B, KIND)
    scores = box_scores(tl.dot(queries, keys.T, input_precision=B.precision), frame, box, pairs, shift, B, KIND)
    weights, peak, shrink = advance(scores, peak, frame.scale, B.explicit)
    values = load_columns(columns, frame, box, B, True, KIND)
    used = tl.where(kept(frame.stage, pairs), weights, 0.0) if B.dropout else weights
    sums = tl.dot(used.to(values.dtype), values, sums * shrink[:, None], input_precision=B.precision)
    return sums, peak, tl.fma(total, shrink, tl.sum(weights, 1))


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
    sums, peak, total = state
    out, per_row = operands[0][1], operands[2]
    sink = sink_of(frame.stage, head) if B.sink else None
    factor, lse, normaliser = finish(peak, total, sink, frame.scale, B.explicit)
    store_rows(sums * boosted(factor, frame.stage, B)[:, None], out, frame, batch, head, B, True)
    store_per_row(lse, per_row[0], frame, batch, head)
    if len(B.biases) > 0:
        store_per_row(normaliser, per_row[1], frame, batch, head)


@triton.jit
def forward_kernel(
    rows: tl.tuple,
    columns: tl.tuple,
    per_row: tl.tuple,
    group: tl.tensor,
    walk: Walk,
    gather: Gather,
    stage: tl.tuple,
    scale: Scale,
    B: tl.constexpr,
) -> None:
    """`rows` are the query and the output; `per_row` the lse and, with a bias, the normaliser."""
    walk_tiles(
        hoist_shift, no_sums, _hold, attend_box, _finish, (rows, columns, per_row), group, walk, gather, stage, scale, B
    )
