"""The forward kernel: persistent programs of a loader warp and two or three warpgroups of 64 queries each."""

import math
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from ..gpu.operands import Operand
from ..gpu.resident import Walk
from ..gpu.softmax import Scale, advance, finish, score
from ..gpu.walk import (
    box_offsets,
    class_offset,
    is_inside,
    row_places,
    run_length,
    run_mask,
    run_origin,
    tile_origin,
    tile_residue,
    tile_runs,
)
from .masks import apply_mask, by_thread, load_mask, product_layout
from .pins import pack, pinned, unpack
from .rings import Ring, boxes_for, fetch, make_ring, matrix_at, release, stepped, store_box, wait_full
from .schedule import announce, draw, make_queue, receive

_NOTHING = gl.constexpr(-math.inf)


class _Four(NamedTuple):
    """One thing for each tensor."""

    query: gl.base_value
    key: gl.base_value
    value: gl.base_value
    out: gl.base_value


class _Program(NamedTuple):
    descriptors: _Four
    placements: _Four
    rings: _Four
    """The output has plain buffers."""
    queue: Ring
    walk: Walk
    lse: Operand
    scale: Scale


@gluon.jit
def _load(program: _Program, counter: gl.tensor, group: gl.tensor, B: gl.constexpr) -> None:
    descriptors, placements, rings, queue, walk, _lse, _scale = program
    turn, position = gl.to_tensor(0), gl.to_tensor(0)
    tile, batch, head = announce(queue, turn, walk, gl.program_id(0))
    while tile >= 0:
        origin, residue = tile_origin(walk, tile), tile_residue(walk, tile)
        first, _first_full, end, _boxes = tile_runs(walk, tile)
        for me in gl.static_range(B.warpgroups):
            slab = class_offset(placements.query, batch, head, residue)
            fetch(rings.query, turn * B.warpgroups + me, descriptors.query, slab, stepped(origin, B.row_step, me))
        key_slab = class_offset(placements.key, batch, head // group, residue)
        value_slab = class_offset(placements.value, batch, head // group, residue)
        for run in range(first, end):
            x, y, z = run_origin(walk, run)
            for _box in range(run_length(walk, run)):
                fetch(rings.key, position, descriptors.key, key_slab, (x, y, z))
                fetch(rings.value, position, descriptors.value, value_slab, (x, y, z))
                z += B.column_box[2]
                position += 1
        turn += 1
        tile, batch, head = announce(queue, turn, walk, draw(counter, walk))


@gluon.jit
def _start_scores(queries: gl.base_value, keys: Ring, position: gl.tensor, B: gl.constexpr) -> gl.base_value:
    unused = gl.zeros([64, B.columns], gl.float32, product_layout(B.columns))
    return warpgroup_mma(queries, matrix_at(keys, position).permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _thread_sums(weights: gl.tensor) -> gl.tensor:
    """`[rows, 4]`: the threads of a row add up their sums only once, at the end."""
    return gl.sum(gl.sum(by_thread(weights), 3), 1)


@gluon.jit
def _per_row(values: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(1, like.type.layout))[:, None].broadcast_to(like.shape)


@gluon.jit
def _step(
    state: gl.tuple, queries: gl.base_value, program: _Program, mask: gl.tensor, ME: gl.constexpr, B: gl.constexpr
) -> tuple:
    """Start this box's scores and the previous box's sums together, and run the softmax under the sums."""
    sums, weights, peak, totals, position = state
    keys, values = program.rings.key, program.rings.value
    if mask is not None:
        words = load_mask(program.walk, mask, ME, B)
    previous = unpack(weights, queries.dtype, product_layout(B.value_width))
    wait_full(keys, position)
    wait_full(values, position - 1)
    scores = _start_scores(queries, keys, position, B)
    sums = warpgroup_mma(previous, matrix_at(values, position - 1), sums, is_async=True)
    scores = score(warpgroup_mma_wait(1, deps=(scores,)), program.scale, B.explicit)
    release(keys, position)
    if mask is not None:
        scores = apply_mask(scores, words)
    weights, peak, shrink = advance(scores, peak, program.scale, B.explicit)
    totals = gl.fma(totals, _per_row(shrink, totals), _thread_sums(weights))
    # ptxas hoists the wait for the sums above the exponentials, unless a branch that needs them stands between.
    totals = pinned(totals)
    wait_full(values, position - 1)
    sums, previous = warpgroup_mma_wait(0, deps=(sums, previous))
    release(values, position - 1)
    return sums * _per_row(shrink, sums), pack(weights, queries.dtype), peak, totals, position + 1


@gluon.jit
def _attend_tile(
    program: _Program, tile: gl.tensor, own: gl.tensor, position: gl.tensor, ME: gl.constexpr, B: gl.constexpr
) -> tuple:
    """A tile's unnormalised output, its peaks and totals, and the rings' next position. `own` is the query's."""
    rings, walk = program.rings, program.walk
    SUMS: gl.constexpr = product_layout(B.value_width)
    first, first_full, _end, boxes = tile_runs(walk, tile)
    words = load_mask(walk, run_mask(walk, first), ME, B)
    mask = run_mask(walk, first + 1)
    wait_full(rings.query, own)
    if B.query_in_registers:
        queries = matrix_at(rings.query, own).load(gl.DotOperandLayout(0, product_layout(B.columns), 2))
        release(rings.query, own)
    else:
        queries = matrix_at(rings.query, own)

    wait_full(rings.key, position)
    scores = warpgroup_mma_wait(0, deps=(_start_scores(queries, rings.key, position, B),))
    release(rings.key, position)
    scores = apply_mask(score(scores, program.scale, B.explicit), words)
    peak = gl.full([64], _NOTHING, gl.float32, gl.SliceLayout(1, scores.type.layout))
    weights, peak, _shrink = advance(scores, peak, program.scale, B.explicit)
    zeros = gl.zeros([64, B.value_width], gl.float32, SUMS)
    state = (zeros, pack(weights, queries.dtype), peak, _thread_sums(weights), position + 1)

    for run in range(first + 1, first_full):
        next_mask = run_mask(walk, run + 1)
        state = _step(state, queries, program, mask, ME, B)
        mask = next_mask
    for _box in range(gl.maximum(first_full - first, 1), boxes):
        state = _step(state, queries, program, None, ME, B)
    if not (B.query_in_registers or B.out_over_query):
        release(rings.query, own)

    sums, weights, peak, totals, position = state
    last = unpack(weights, queries.dtype, SUMS)
    wait_full(rings.value, position - 1)
    sums = warpgroup_mma(last, matrix_at(rings.value, position - 1), sums)
    release(rings.value, position - 1)
    return sums, peak, gl.convert_layout(gl.sum(totals, 1), peak.type.layout), position


@gluon.jit
def _attend(program: _Program, ME: gl.constexpr, B: gl.constexpr) -> None:
    descriptors, placements, rings, queue, walk, lse, scale = program
    turn, position = gl.to_tensor(0), gl.to_tensor(0)
    tile, batch, head = receive(queue, turn)
    while tile >= 0:
        own = turn * B.warpgroups + ME
        sums, peak, total, position = _attend_tile(program, tile, own, position, ME, B)
        origin, residue = stepped(tile_origin(walk, tile), B.row_step, ME), tile_residue(walk, tile)
        normaliser, row_lse = finish(peak, total, scale, B.explicit)
        slab = class_offset(placements.out, batch, head, residue)
        store_box(sums * _per_row(normaliser, sums), rings.out.index(ME), descriptors.out, slab, origin)
        offsets = box_offsets(gl.arange(0, 64, peak.type.layout), B.row_box)
        at = row_places(lse, walk, (batch, head, residue), origin, offsets)
        gl.store(lse.data + at, row_lse, is_inside(origin, offsets, walk.rows))
        if B.out_over_query:
            tma.store_wait(0)
            release(rings.query, own)
        turn += 1
        tile, batch, head = receive(queue, turn)
    tma.store_wait(0)


@gluon.jit
def forward_kernel(
    query: gl.base_value,
    key: gl.base_value,
    value: gl.base_value,
    out: gl.base_value,
    placements: gl.tuple,
    lse: Operand,
    walk: Walk,
    counter: gl.tensor,
    group: gl.tensor,
    scale: Scale,
    B: gl.constexpr,
) -> None:
    queries = make_ring(boxes_for(query, B.warpgroups), 1, 1)
    rings = _Four(
        queries,
        make_ring(boxes_for(key, B.stages), 1, B.warpgroups),
        make_ring(boxes_for(value, B.stages), 1, B.warpgroups),
        queries.buffers if B.out_over_query else boxes_for(out, B.warpgroups),
    )
    places = _Four(placements[0], placements[1], placements[2], placements[3])
    program = _Program(_Four(query, key, value, out), places, rings, make_queue(B.warpgroups), walk, lse, scale)
    fence_async_shared()
    if B.warpgroups == 2:
        gl.warp_specialize(
            [
                (_attend, (program, gl.constexpr(0), B)),
                (_attend, (program, gl.constexpr(1), B)),
                (_load, (program, counter, group, B)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_attend, (program, gl.constexpr(0), B)),
                (_attend, (program, gl.constexpr(1), B)),
                (_attend, (program, gl.constexpr(2), B)),
                (_load, (program, counter, group, B)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
