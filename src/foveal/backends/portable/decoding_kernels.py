"""Forward for a few queries over many keys.

A program's rows are the queries of all the heads that read one key head, so that keys are read once. Its columns are a
share of the tile's boxes. It leaves its sums unnormalised, and a second kernel joins the shares.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..gpu.resident import Walk
from ..gpu.saving import RowOutputs, residual_of, rounding_correction, store_row_stats
from ..gpu.scores import boosted, sink_of
from ..gpu.softmax import Scale, finish, rescaling
from ..gpu.walk import in_plane, run_length, run_origin, tile_runs
from .boxes import FULL, MASKED, Frame
from .forward_kernel import attend_box, no_sums
from .walking import box_at, whole_box

_NOTHING = tl.constexpr(-math.inf)


class Split(NamedTuple):
    partials: Tensor
    """`[batch, queries, heads, shares, value_width + 4]` float32: the four parts of `no_sums`."""
    shares: int
    packed: int
    """Query heads per program."""
    heads: int
    queries: int


@triton.jit
def _share(count: tl.tensor, share: tl.tensor, split: Split) -> tuple:
    each = tl.cdiv(count, split.shares)
    return tl.minimum(share * each, count), tl.minimum(share * each + each, count)


@triton.jit
def shares_kernel(
    rows: tl.tuple,
    columns: tl.tuple,
    split: Split,
    group: tl.tensor,
    walk: Walk,
    stage: tl.tuple,
    scale: Scale,
    B: tl.constexpr,
) -> None:
    """`rows` has the query alone. Neighbouring programs take neighbouring heads, which lie together in memory."""
    packs = split.heads // split.packed
    first_head = tl.program_id(0) % packs * split.packed
    share, batch = tl.program_id(0) // packs % split.shares, tl.program_id(0) // packs // split.shares
    row, dims = tl.arange(0, B.rows), tl.arange(0, B.width)[None, :]
    query, head = row % split.queries, first_head + tl.minimum(row // split.queries, split.packed - 1)
    strides, zero = rows[0].strides, 0 * batch
    starts = rows[0].data + ((batch * strides.batch + head * strides.head + query * strides.z) * B.unit)[:, None]
    queries = tl.load(starts + (dims if B.unit > 1 else dims * strides.dim), dims < B.dim, 0.0)

    runs = tile_runs(walk, in_plane(walk, zero, batch, first_head, B))
    frame = Frame(walk, stage, scale, (zero, zero, zero), (zero, zero, zero), (0 * row, 0 * row, query), (), runs, ())
    fixed, whole, state = ((rows, columns), queries, ()), whole_box(frame, B), no_sums(B)
    first, first_full, end, boxes = runs
    masked, key_head, heads = first_full - first, first_head // group, head[:, None]
    low, high = _share(boxes, share, split)
    for run in range(first + low, first + tl.minimum(high, masked)):
        box = box_at((batch, key_head, heads, run, run_origin(walk, run)), whole)
        state = attend_box(state, fixed, frame, box, B, MASKED)
    if B.alone:
        for run in range(first + tl.maximum(low, masked), first + high):
            box = box_at((batch, key_head, heads, run, run_origin(walk, run)), whole)
            state = attend_box(state, fixed, frame, box, B, FULL)
    else:
        before = masked
        for run in range(first_full, end):
            x, y, z = run_origin(walk, run)
            length = run_length(walk, run)
            for step in range(tl.maximum(low - before, 0), tl.minimum(high - before, length)):
                box = box_at((batch, key_head, heads, run, (x, y, z + step * B.columns)), whole)
                state = attend_box(state, fixed, frame, box, B, FULL)
            before += length

    number = ((batch.to(tl.int64) * split.queries + query) * split.heads + head) * split.shares + share
    at, is_real = split.partials + number * (B.value_width + 4), row < split.packed * split.queries
    tl.store(at[:, None] + tl.arange(0, B.value_width)[None, :], state[0], is_real[:, None])
    tl.store(at + B.value_width, state[1], is_real)
    tl.store(at + B.value_width + 1, state[2], is_real)
    if B.has_residual:
        tl.store(at + B.value_width + 2, state[3], is_real)


@triton.jit
def join_kernel(
    split: Split, out: tl.tensor, outputs: RowOutputs, stage: tl.tuple, scale: Scale, B: tl.constexpr
) -> None:
    """A program for each row of the contiguous outputs."""
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, B.value_width)
    sums, peak = tl.zeros([B.value_width], tl.float32), tl.full([], _NOTHING, tl.float32)
    total, rounded_total = tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    for start in range(0, split.shares, B.joined):
        share = start + tl.arange(0, B.joined)
        at, is_real = split.partials + (row * split.shares + share) * (B.value_width + 4), share < split.shares
        peaks = tl.load(at + B.value_width, is_real, _NOTHING)
        top = tl.maximum(peak, tl.max(peaks, 0))
        weights, shrink = rescaling(peaks, top, scale, B.explicit), rescaling(peak, top, scale, B.explicit)
        sums = sums * shrink + tl.sum(tl.load(at[:, None] + dims[None, :], is_real[:, None], 0.0) * weights[:, None], 0)
        peak, total = top, total * shrink + tl.sum(tl.load(at + B.value_width + 1, is_real, 0.0) * weights, 0)
        if B.has_residual:
            rounded_total = rounded_total * shrink + tl.sum(tl.load(at + B.value_width + 2, is_real, 0.0) * weights, 0)
    sink = sink_of(stage, row % split.heads) if B.sink else None
    factor, lse = finish(peak, total, sink, scale, B.explicit)
    result, elements = sums * boosted(factor, stage, B), row * B.value_dim + dims
    tl.store(out + elements, result, dims < B.value_dim)
    tl.store(outputs.lse.data + row, lse)
    if B.saves:
        store_row_stats(outputs, row, None, (peak, total), scale, B.explicit, sink)
    if B.has_residual:
        HALF: tl.constexpr = out.dtype.element_ty
        residual = residual_of(result * rounding_correction(total, rounded_total, HALF), HALF)
        tl.store(outputs.residual + elements, residual, dims < B.value_dim)
