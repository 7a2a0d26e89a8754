"""Rings of shared-memory buffers, through which a kernel's warps hand each other boxes.

Writers and readers each count the items they have passed. That position gives an item's slot and its barriers' phase.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from .names import barrier, tma_load, tma_store


class Ring(NamedTuple):
    buffers: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    result = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(result.index(i), count=ARRIVALS)
    return result


@gluon.jit
def boxes_for(descriptor: gl.base_value, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(descriptor.dtype, [COUNT] + descriptor.block_shape, descriptor.layout)


@gluon.jit
def make_ring(buffers: gl.shared_memory_descriptor, WRITERS: gl.constexpr, READERS: gl.constexpr) -> Ring:
    return Ring(buffers, barriers(buffers.shape[0], WRITERS), barriers(buffers.shape[0], READERS))


@gluon.jit
def slot_of(ring: Ring, position: gl.tensor) -> gl.tensor:
    return (position.to(gl.uint32) % ring.full.shape[0]).to(gl.int32)


@gluon.jit
def _phase(ring: Ring, position: gl.tensor) -> gl.tensor:
    return (position.to(gl.uint32) // ring.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def arrive(bar: gl.shared_memory_descriptor) -> None:
    """One thread arrives for its whole partition, so all of them must be done first."""
    barrier()
    mbarrier.arrive(bar)


@gluon.jit
def wait_free(ring: Ring, position: gl.tensor) -> None:
    mbarrier.wait(ring.free.index(slot_of(ring, position)), _phase(ring, position) ^ 1)


@gluon.jit
def wait_full(ring: Ring, position: gl.tensor) -> None:
    mbarrier.wait(ring.full.index(slot_of(ring, position)), _phase(ring, position))


@gluon.jit
def publish(ring: Ring, position: gl.tensor) -> None:
    arrive(ring.full.index(slot_of(ring, position)))


@gluon.jit
def release(ring: Ring, position: gl.tensor) -> None:
    """A barrier does not keep TMA from overtaking a load into registers. So use what was loaded first, or fence."""
    arrive(ring.free.index(slot_of(ring, position)))


@gluon.jit
def release_both(first: Ring, position: gl.tensor, second: Ring, second_position: gl.tensor) -> None:
    release(first, position)
    mbarrier.arrive(second.free.index(slot_of(second, second_position)))


@gluon.jit
def fetch(ring: Ring, position: gl.tensor, descriptor: gl.base_value, slab: gl.tensor, origin: gl.tuple) -> None:
    """Start loading a box, once its slot is free."""
    wait_free(ring, position)
    slot = slot_of(ring, position)
    mbarrier.expect(ring.full.index(slot), descriptor.block_type.nbytes)
    tma_load(descriptor, [slab, origin[0], origin[1], origin[2], 0], ring.full.index(slot), ring.buffers.index(slot))


@gluon.jit
def as_matrix(box: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    return box.reshape([box.shape[1] * box.shape[2] * box.shape[3], box.shape[4]])


@gluon.jit
def matrix_at(ring: Ring, position: gl.tensor) -> gl.shared_memory_descriptor:
    return as_matrix(ring.buffers.index(slot_of(ring, position)))


@gluon.jit
def stepped(origin: gl.tuple, STEP: gl.constexpr, TIMES: gl.constexpr) -> tuple:
    return origin[0] + TIMES * STEP[0], origin[1] + TIMES * STEP[1], origin[2] + TIMES * STEP[2]


@gluon.jit
def store_box(
    values: gl.tensor,
    buffer: gl.shared_memory_descriptor,
    descriptor: gl.base_value,
    slab: gl.tensor,
    origin: gl.tuple,
) -> None:
    """Start storing a box through a buffer that this warpgroup has to itself."""
    values = values.to(buffer.dtype)
    tma.store_wait(0)
    barrier()
    as_matrix(buffer).store(values)
    fence_async_shared()
    barrier()
    tma_store(descriptor, [slab, origin[0], origin[1], origin[2], 0], buffer)
