"""The score stage in a warpgroup's layout, and the loads that it and extra tokens need.

One tensor bias can be *streamed*: TMA brings its boxes through a ring with a slot for each box and warpgroup. Any
other bias is read where it lies.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from ..gpu.resident import Walk
from ..gpu.scores import Pairs, pairs_of, sum_biases
from ..gpu.softmax import Scale, score
from ..gpu.walk import box_offsets
from .masks import product_layout
from .names import reinterpret, tma_load
from .rings import Ring, boxes_for, make_ring, matrix_at, release, slot_of, wait_free, wait_full


class Stream(NamedTuple):
    descriptor: gl.base_value
    placement: gl.tuple
    ring: Ring


class Extras(NamedTuple):
    descriptors: gl.tuple
    placements: gl.tuple
    """Each of a key and a value."""


class Where(NamedTuple):
    """Of a warpgroup's rows, and of the columns that they meet."""

    slab: gl.tuple
    """With the query's head."""
    rows: gl.tuple
    columns: gl.tuple


@gluon.jit
def make_stream(descriptor: gl.base_value, placement: gl.tuple, B: gl.constexpr) -> Stream:
    return Stream(descriptor, placement, make_ring(boxes_for(descriptor, B.bias_stages * B.warpgroups), 1, 1))


@gluon.jit
def fetch_bias(stream: Stream, position: gl.tensor, where: Where, B: gl.constexpr) -> None:
    """`where.rows` are the first warpgroup's."""
    ring, slab = stream.ring, where.slab[0] * stream.placement.batch + where.slab[1] * stream.placement.head
    for me in gl.static_range(B.warpgroups):
        own, row, column = position * B.warpgroups + me, where.rows[2] + 64 * me, where.columns[2]
        wait_free(ring, own)
        full, buffer = ring.full.index(slot_of(ring, own)), ring.buffers.index(slot_of(ring, own))
        mbarrier.expect(full, stream.descriptor.block_type.nbytes)
        if B.rows_are_keys:
            tma_load(stream.descriptor, [slab, 0, 0, column, row], full, buffer)
        else:
            tma_load(stream.descriptor, [slab, 0, 0, row, column], full, buffer)


@gluon.jit
def fetch_extras(
    ring: Ring,
    position: gl.tensor,
    extras: Extras,
    batch: gl.tensor,
    head: gl.tensor,
    start: gl.tensor,
    WHICH: gl.constexpr,
) -> None:
    """A run of extra keys or values, into a buffer that is shaped for a box."""
    descriptor, placement, slot = extras.descriptors[WHICH], extras.placements[WHICH], slot_of(ring, position)
    wait_free(ring, position)
    buffer = reinterpret(ring.buffers.index(slot), descriptor.dtype, descriptor.block_shape, descriptor.layout)
    mbarrier.expect(ring.full.index(slot), descriptor.block_type.nbytes)
    tma_load(
        descriptor, [batch * placement.batch + head * placement.head, 0, 0, start, 0], ring.full.index(slot), buffer
    )


@gluon.jit
def box_pairs(stage: gl.tuple, walk: Walk, where: Where, B: gl.constexpr, EXTRA: gl.constexpr) -> Pairs:
    PRODUCT: gl.constexpr = product_layout(B.columns)
    rows = box_offsets(gl.arange(0, 64, gl.SliceLayout(1, PRODUCT)), B.row_box)
    along = gl.arange(0, B.columns, gl.SliceLayout(0, PRODUCT))
    columns = (along, along, along) if EXTRA else box_offsets(along, B.column_box)
    return pairs_of(stage, walk, where.slab, (where.rows, rows), (where.columns, columns), B, B.rows_are_keys, EXTRA)


@gluon.jit
def box_scores(
    capped: gl.tensor,
    stage: gl.tuple,
    scale: Scale,
    pairs: Pairs,
    stream: Stream,
    position: gl.tensor,
    ME: gl.constexpr,
    B: gl.constexpr,
    EXTRA: gl.constexpr,
) -> gl.tensor:
    if EXTRA or len(B.biases) == 0:
        scores = score(capped, None, scale, B.explicit)
    elif B.streamed < 0:
        scores = score(capped, sum_biases(stage, pairs, None, B, -1), scale, B.explicit)
    else:
        own = position * B.warpgroups + ME
        wait_full(stream.ring, own)
        box = matrix_at(stream.ring, own)
        loaded = (box.permute((1, 0)) if B.rows_are_keys else box).load(capped.type.layout)
        scores = score(capped, sum_biases(stage, pairs, loaded.to(gl.float32), B, B.streamed), scale, B.explicit)
    return scores


@gluon.jit
def release_bias(stream: Stream, position: gl.tensor, ME: gl.constexpr, B: gl.constexpr) -> None:
    if B.streamed >= 0:
        fence_async_shared()
        release(stream.ring, position * B.warpgroups + ME)
