"""The warp that reads each slab's rows and halo."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ...gpu.statistics import DELTA, OFFSET, ROW_MAX, statistics_at
from ...gpu.walk import box_offsets, class_offset, class_steps, is_inside, row_places
from ..names import copy_to_shared, tma_load
from ..rings import slot_of, wait_free
from .state import LINES, RESULT, ROW_BOX, SCORER, STRIP, Program, Work, line_origin, next_slab, work_of

_LANES = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))


@gluon.jit
def _fetch_statistics(program: Program, work: Work, slot: gl.tensor, slab: gl.tuple, B: gl.constexpr) -> None:
    """Of the halo's queries, with 0 for padding."""
    ring, walk, stats = program.ring, program.walk, program.numbers
    origin, offsets = work.corner, box_offsets(gl.arange(0, ring.buffers.shape[1], _LANES), STRIP)
    at = statistics_at(stats, walk, slab, origin, offsets)
    for strip in gl.static_range(B.strips):
        inside = is_inside((origin[0], origin[1] + strip * LINES, origin[2]), offsets, walk.columns)
        for which in gl.static_range(B.statistics):
            buffer = ring.buffers.index((which * B.stages + slot) * B.strips + strip)
            copy_to_shared(buffer, at + which, inside)
        at += LINES * class_steps(stats.strides, walk)[1]


@gluon.jit
def _fetch_sources(program: Program, work: Work, slot: gl.tensor, slab: gl.tuple, B: gl.constexpr) -> None:
    """Of the tile's queries, with 0 for padding."""
    buffers, walk, sources = program.ring.buffers, program.walk, program.numbers
    offsets, strides = box_offsets(gl.arange(0, buffers.shape[1], _LANES), ROW_BOX), sources.lse.strides
    inside = is_inside(work.origin, offsets, walk.rows)
    at = row_places(sources.lse, walk, (0, 0, slab[2]), work.origin, offsets)
    at += slab[0] * strides.batch + slab[1] * strides.head
    copy_to_shared(buffers.index(ROW_MAX * B.stages + slot), sources.row_stats + 2 * at, inside)
    copy_to_shared(buffers.index(OFFSET * B.stages + slot), sources.row_stats + 2 * at + 1, inside)
    if B.has_grad_lse:
        grads = sources.grad_lse.data + row_places(sources.grad_lse, walk, slab, work.origin, offsets)
        copy_to_shared(buffers.index(DELTA * B.stages + slot), grads, inside)


@gluon.jit
def _fetch(
    program: Program, SIDE: gl.constexpr, slab: gl.tuple, origin: gl.tuple, slot: gl.tensor, place: gl.tensor
) -> None:
    at = class_offset(program.placements[SIDE], slab[0], slab[1], slab[2])
    full, buffer = program.ring.full.index(slot), program.buffers[SIDE].index(place)
    tma_load(program.descriptors[SIDE], [at, origin[0], origin[1], origin[2], 0], full, buffer)


@gluon.jit
def load(program: Program, B: gl.constexpr) -> None:
    ring, work = program.ring, work_of(program)
    batch, head = work.first
    for turn in range(work.count):
        slab, slot = (batch, head, work.residue), slot_of(ring, turn)
        wait_free(ring, turn)
        if B.statistics > 0:
            if B.rows_are_keys:
                _fetch_statistics(program, work, slot, slab, B)
            else:
                _fetch_sources(program, work, slot, slab, B)
            async_copy.mbarrier_arrive(ring.full.index(slot), increment_count=False)  # Once they have landed.
        mbarrier.expect(ring.full.index(slot), B.slot_bytes)
        for side in gl.static_range(B.row_tensors):
            _fetch(program, side, slab, work.origin, slot, slot)
        for side in gl.static_range(SCORER, RESULT):
            for strip in gl.static_range(B.strips):
                _fetch(program, side, slab, line_origin(work, strip * LINES), slot, slot * B.strips + strip)
        batch, head = next_slab(program, batch, head)
