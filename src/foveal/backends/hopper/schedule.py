"""Dealing work to persistent programs.

A program starts on the item of its own number. Its loader draws each further one from a counter in device memory,
and passes it to the program's other warps. Whoever draws the last ticket resets the counter for the next launch.
"""

import numpy as np
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...replay import Address
from ..gpu.resident import Walk
from ..gpu.streams import Stream, address, upload
from ..gpu.walk import in_plane, locate
from .rings import Ring, make_ring, publish, release, slot_of, wait_free, wait_full

_counters: dict[Stream, Address | torch.Tensor] = {}


def counter_for(stream: Stream) -> Address | torch.Tensor:
    """A zero that no concurrent launch uses: one per stream, and one per captured launch, as graphs change streams."""
    if stream.is_capturing:
        return torch.zeros(1, dtype=torch.int32, device=stream.device)
    counter = _counters.get(stream)
    if counter is None:
        counter = _counters.setdefault(stream, address(upload(np.zeros(1, np.int32), stream.device)))
    return counter


@gluon.jit
def make_queue(READERS: gl.constexpr) -> Ring:
    return make_ring(gl.allocate_shared_memory(gl.int32, [2, 4], gl.SwizzledSharedLayout(1, 1, 1, [0])), 1, READERS)


@gluon.jit
def draw(counter: gl.tensor, walk: Walk) -> gl.tensor:
    """The next item. Each program draws once after every item, so there are as many draws as items."""
    ticket = gl.atomic_add(counter, 1, sem="relaxed")
    gl.store(counter, 0, ticket == walk.items - 1)
    return ticket + gl.num_programs(0)


@gluon.jit
def _fields() -> gl.tensor:
    return gl.arange(0, 4, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))


@gluon.jit
def announce(queue: Ring, turn: gl.tensor, walk: Walk, item: gl.tensor, B: gl.constexpr) -> tuple:
    """Pass on an item's tile, batch entry and head, and return them. Past the last item, the tile is negative."""
    tile, batch, head = locate(walk, gl.minimum(item, walk.items - 1))
    if B.by_head:  # The walk was made with the two swapped.
        batch, head = head, batch
    tile = gl.where(item < walk.items, in_plane(walk, tile, batch, head, B), -1)
    wait_free(queue, turn)
    field = _fields()
    queue.buffers.index(slot_of(queue, turn)).store(gl.where(field == 0, tile, gl.where(field == 1, batch, head)))
    publish(queue, turn)
    return tile, batch, head


@gluon.jit
def receive(queue: Ring, turn: gl.tensor) -> tuple:
    wait_full(queue, turn)
    field = _fields()
    work = queue.buffers.index(slot_of(queue, turn)).load(field.type.layout)
    release(queue, turn)
    return (
        gl.sum(gl.where(field == 0, work, 0), 0),
        gl.sum(gl.where(field == 1, work, 0), 0),
        gl.sum(gl.where(field == 2, work, 0), 0),
    )
