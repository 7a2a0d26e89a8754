"""The forward kernel: persistent programs of a loader warp and one to three warpgroups of 64 queries each."""

import math
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from ..gpu.resident import Walk
from ..gpu.scores import boosted, cap, hide_extras, kept, sink_of
from ..gpu.softmax import Scale, advance, finish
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
from .staging import Extras, Where, box_pairs, box_scores, fetch_bias, fetch_extras, make_stream, release_bias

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
    per_row: gl.tuple
    """The lse and, with a bias, the normaliser."""
    scale: Scale
    stage: gl.tuple
    extras: gl.tuple
    stream: gl.tuple
    """An `Extras` and a `Stream`, each empty if the pass has none."""


@gluon.jit
def _load(program: _Program, counter: gl.tensor, group: gl.tensor, B: gl.constexpr) -> None:
    descriptors, placements, rings, queue, walk, _per_row, _scale, stage, extras, stream = program
    turn, position = gl.to_tensor(0), gl.to_tensor(0)
    tile, batch, head = announce(queue, turn, walk, gl.program_id(0), B)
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
                if B.streamed >= 0:
                    fetch_bias(stream, position, Where((batch, head, residue), origin, (x, y, z)), B)
                fetch(rings.value, position, descriptors.value, value_slab, (x, y, z))
                z += B.column_box[2]
                position += 1
        if B.extras:
            for start in range(0, stage.extras, B.columns):
                fetch_extras(rings.key, position, extras, batch, head // group, start, 0)
                fetch_extras(rings.value, position, extras, batch, head // group, start, 1)
                position += 1
        turn += 1
        tile, batch, head = announce(queue, turn, walk, draw(counter, walk), B)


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
def _weigh(
    products: gl.tensor,
    peak: gl.tensor,
    program: _Program,
    where: Where,
    position: gl.tensor,
    words: gl.tensor,
    ME: gl.constexpr,
    B: gl.constexpr,
    EXTRA: gl.constexpr,
) -> tuple:
    """The weights that dropout keeps, the sums of all weights, and the rest as `advance` gives it."""
    stage = program.stage
    pairs = box_pairs(stage, program.walk, where, B, EXTRA)
    scores = box_scores(cap(products, stage, B), stage, program.scale, pairs, program.stream, position, ME, B, EXTRA)
    release_bias(program.stream, position, ME, B)
    if words is not None:
        scores = apply_mask(scores, words)
    if EXTRA:
        scores = hide_extras(scores, stage, pairs, B)
    weights, peak, shrink = advance(scores, peak, program.scale, B.explicit)
    return gl.where(kept(stage, pairs), weights, 0.0) if B.dropout else weights, _thread_sums(weights), peak, shrink


@gluon.jit
def _step(
    state: gl.tuple,
    queries: gl.base_value,
    program: _Program,
    where: Where,
    mask: gl.tensor,
    ME: gl.constexpr,
    B: gl.constexpr,
    EXTRA: gl.constexpr,
) -> tuple:
    """Start this box's scores and the previous box's sums together, and run the softmax under the sums."""
    sums, weights, peak, totals, position = state
    keys, values = program.rings.key, program.rings.value
    words = None if mask is None else load_mask(program.walk, mask, ME, B)
    previous = unpack(weights, queries.dtype, product_layout(B.value_width))
    wait_full(keys, position)
    wait_full(values, position - 1)
    scores = _start_scores(queries, keys, position, B)
    sums = warpgroup_mma(previous, matrix_at(values, position - 1), sums, is_async=True)
    scores = warpgroup_mma_wait(1, deps=(scores,))
    release(keys, position)
    weights, more, peak, shrink = _weigh(scores, peak, program, where, position, words, ME, B, EXTRA)
    # ptxas hoists the wait for the sums above the exponentials, unless a branch that needs them stands between.
    totals = pinned(gl.fma(totals, _per_row(shrink, totals), more))
    wait_full(values, position - 1)
    sums, previous = warpgroup_mma_wait(0, deps=(sums, previous))
    release(values, position - 1)
    return sums * _per_row(shrink, sums), pack(weights, queries.dtype), peak, totals, position + 1


@gluon.jit
def _attend_tile(
    program: _Program,
    tile: gl.tensor,
    slab: gl.tuple,
    own: gl.tensor,
    position: gl.tensor,
    ME: gl.constexpr,
    B: gl.constexpr,
) -> tuple:
    """A tile's unnormalised output, its peaks and totals, and the rings' next position. `own` is the query's."""
    rings, walk = program.rings, program.walk
    SUMS: gl.constexpr = product_layout(B.value_width)
    first, first_full, end, boxes = tile_runs(walk, tile)
    words = load_mask(walk, run_mask(walk, first), ME, B)
    mask = run_mask(walk, first + 1)
    rows = stepped(tile_origin(walk, tile), B.row_step, ME)
    start = Where(slab, rows, run_origin(walk, first))
    wait_full(rings.query, own)
    if B.query_in_registers:
        queries = matrix_at(rings.query, own).load(gl.DotOperandLayout(0, product_layout(B.columns), 2))
    else:
        queries = matrix_at(rings.query, own)

    wait_full(rings.key, position)
    scores = warpgroup_mma_wait(0, deps=(_start_scores(queries, rings.key, position, B),))
    release(rings.key, position)
    if B.query_in_registers:  # Only their first use shows that the loads are over: see `release`.
        release(rings.query, own)
    peak = gl.full([64], _NOTHING, gl.float32, gl.SliceLayout(1, scores.type.layout))
    weights, totals, peak, _shrink = _weigh(scores, peak, program, start, position, words, ME, B, False)
    zeros = gl.zeros([64, B.value_width], gl.float32, SUMS)
    state = (zeros, pack(weights, queries.dtype), peak, totals, position + 1)

    for run in range(first + 1, first_full):
        next_mask = run_mask(walk, run + 1)
        state = _step(state, queries, program, Where(slab, rows, run_origin(walk, run)), mask, ME, B, False)
        mask = next_mask
    if B.positional:
        for run in range(first_full, end):
            x, y, z = run_origin(walk, run)
            for box in range((run == first).to(gl.int32), run_length(walk, run)):
                where = Where(slab, rows, (x, y, z + box * B.column_box[2]))
                state = _step(state, queries, program, where, None, ME, B, False)
    else:
        for _box in range(gl.maximum(first_full - first, 1), boxes):
            state = _step(state, queries, program, start, None, ME, B, False)
    if B.extras:
        for extra in range(0, program.stage.extras, B.columns):
            state = _step(state, queries, program, Where(slab, rows, (extra, extra, extra)), None, ME, B, True)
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
    descriptors, placements, rings, queue, walk, per_row, scale, stage, _extras, _stream = program
    turn, position = gl.to_tensor(0), gl.to_tensor(0)
    tile, batch, head = receive(queue, turn)
    while tile >= 0:
        own = turn * B.warpgroups + ME
        slab = (batch, head, tile_residue(walk, tile))
        sums, peak, total, position = _attend_tile(program, tile, slab, own, position, ME, B)
        origin, residue = stepped(tile_origin(walk, tile), B.row_step, ME), tile_residue(walk, tile)
        factor, lse, normaliser = finish(peak, total, sink_of(stage, head) if B.sink else None, scale, B.explicit)
        sums *= _per_row(boosted(factor, stage, B), sums)
        store_box(
            sums, rings.out.index(ME), descriptors.out, class_offset(placements.out, batch, head, residue), origin
        )
        offsets = box_offsets(gl.arange(0, 64, peak.type.layout), B.row_box)
        at, inside = (
            row_places(per_row[0], walk, (batch, head, residue), origin, offsets),
            is_inside(origin, offsets, walk.rows),
        )
        gl.store(per_row[0].data + at, lse, inside)
        if len(B.biases) > 0:
            gl.store(per_row[1].data + at, normaliser, inside)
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
    per_row: gl.tuple,
    walk: Walk,
    counter: gl.tensor,
    group: gl.tensor,
    scale: Scale,
    stage: gl.tuple,
    extra_key: gl.base_value,
    extra_value: gl.base_value,
    bias: gl.base_value,
    extra_placements: gl.tuple,
    bias_placement: gl.tuple,
    B: gl.constexpr,
) -> None:
    queries = make_ring(boxes_for(query, B.warpgroups * B.query_stages), 1, 1)
    rings = _Four(
        queries,
        make_ring(boxes_for(key, B.stages), 1, B.warpgroups),
        make_ring(boxes_for(value, B.stages), 1, B.warpgroups),
        queries.buffers if B.out_over_query else boxes_for(out, B.warpgroups),
    )
    places = _Four(placements[0], placements[1], placements[2], placements[3])
    extras = Extras((extra_key, extra_value), extra_placements) if B.extras else ()
    stream = make_stream(bias, bias_placement, B) if B.streamed >= 0 else ()
    descriptors, queue = _Four(query, key, value, out), make_queue(B.warpgroups)
    program = _Program(descriptors, places, rings, queue, walk, per_row, scale, stage, extras, stream)
    fence_async_shared()
    if B.warpgroups == 1:
        gl.warp_specialize(
            [(_attend, (program, gl.constexpr(0), B)), (_load, (program, counter, group, B))],
            [1],
            [B.lone_loader_registers],
        )
    elif B.warpgroups == 2:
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
