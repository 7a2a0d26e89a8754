"""The tile scheduler of the persistent kernels.

A program starts on the work item of its own number. Its producer takes each further one from an atomic counter, and
passes it to the program's other warps. Whoever takes the last ticket resets the counter for the next launch.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.band_schedule import find_sequence
from ..common.block_schedule import in_plane, locate
from ..common.device_tables import BlockSchedule
from .pipelines import Pipeline, make_pipeline, publish, release, stage_of, wait_empty, wait_full


@gluon.jit
def make_queue(READERS: gl.constexpr) -> Pipeline:
    return make_pipeline(gl.allocate_shared_memory(gl.int32, [2, 4], gl.SwizzledSharedLayout(1, 1, 1, [0])), 1, READERS)


@gluon.jit
def next_work_tile(counter: gl.tensor, schedule: BlockSchedule) -> gl.tensor:
    """Take the next work item. Each program does so once after every item, so there are as many tickets as items."""
    ticket = gl.atomic_add(counter, 1, sem="relaxed")
    gl.store(counter, 0, ticket == schedule.items - 1)
    return ticket + gl.num_programs(0)


@gluon.jit
def _fields() -> gl.tensor:
    return gl.arange(0, 4, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))


@gluon.jit
def _work_of(schedule: BlockSchedule, item: gl.tensor, cfg: gl.constexpr) -> tuple:
    """Return an item's tile, batch entry or sequence, and head, and whether that tile exists."""
    tile, batch, head = locate(schedule, gl.minimum(item, schedule.items - 1))
    if cfg.by_head:  # The schedule was made with the two swapped.
        batch, head = head, batch
    tile, exists = in_plane(schedule, tile, batch, head, cfg), True
    if cfg.varlen:
        tile, batch, exists = find_sequence(schedule, tile, batch, cfg)
    return tile, batch, head, exists


@gluon.jit
def announce(
    queue: Pipeline, turn: gl.tensor, schedule: BlockSchedule, item: gl.tensor, counter: gl.tensor, cfg: gl.constexpr
) -> tuple:
    """Pass on an item's tile, batch entry or sequence, and head, and return them.

    Unused slots are skipped. Past the last item, the tile is negative.
    """
    tile, batch, head, exists = _work_of(schedule, item, cfg)
    if cfg.varlen:
        while (item < schedule.items) & ~exists:
            item = next_work_tile(counter, schedule)
            tile, batch, head, exists = _work_of(schedule, item, cfg)
    tile = gl.where(item < schedule.items, tile, -1)
    wait_empty(queue, turn)
    field = _fields()
    queue.buffers.index(stage_of(queue, turn)).store(gl.where(field == 0, tile, gl.where(field == 1, batch, head)))
    publish(queue, turn)
    return tile, batch, head


@gluon.jit
def receive(queue: Pipeline, turn: gl.tensor) -> tuple:
    """Wait for the producer's next item, and return its tile, batch entry and head."""
    wait_full(queue, turn)
    field = _fields()
    work = queue.buffers.index(stage_of(queue, turn)).load(field.type.layout)
    release(queue, turn)
    return (
        gl.sum(gl.where(field == 0, work, 0), 0),
        gl.sum(gl.where(field == 1, work, 0), 0),
        gl.sum(gl.where(field == 2, work, 0), 0),
    )
