"""The forward kernel: persistent programs of a loader warp and one to three warpgroups of 64 queries each."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait

from ..gpu.resident import Walk
from ..gpu.saving import RowOutputs, rounding_correction, store_row_stats
from ..gpu.scores import boosted, sink_of
from ..gpu.softmax import Scale, finish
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
from .forward_steps import Four, Program, first_step, rounding_with_last, start_sums, step
from .masks import load_mask, product_layout
from .pins import pinned
from .residual import store_residual
from .rings import boxes_for, fetch, make_ring, matrix_at, release, stepped, store_box, wait_full
from .schedule import announce, draw, make_queue, receive
from .softmax import Running, per_row, row_totals, without_excess
from .staging import Extras, Where, fetch_bias, fetch_extras, make_stream
from .votes import prepare_votes


@gluon.jit
def _load(program: Program, counter: gl.tensor, group: gl.tensor, B: gl.constexpr) -> None:
    descriptors, placements, rings, queue, walk, _outputs, _vectors, _scale, stage, extras, stream = program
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
def _attend_tile(
    program: Program,
    tile: gl.tensor,
    slab: gl.tuple,
    own: gl.tensor,
    position: gl.tensor,
    ME: gl.constexpr,
    B: gl.constexpr,
) -> tuple:
    """The softmax over all of a tile's boxes, and the rings' next position. `own` is the query's."""
    rings, walk = program.rings, program.walk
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
    state = first_step(queries, program, start, (words, first < first_full), (own, position), ME, B)
    for run in range(first + 1, first_full):
        next_mask = run_mask(walk, run + 1)
        state = step(state, queries, program, Where(slab, rows, run_origin(walk, run)), mask, ME, B, False)
        mask = next_mask
    if B.positional:
        for run in range(first_full, end):
            x, y, z = run_origin(walk, run)
            for box in range((run == first).to(gl.int32), run_length(walk, run)):
                where = Where(slab, rows, (x, y, z + box * B.column_box[2]))
                state = step(state, queries, program, where, None, ME, B, False)
    else:
        for _box in range(gl.maximum(first_full - first, 1), boxes):
            state = step(state, queries, program, start, None, ME, B, False)
    if B.extras:
        for extra in range(0, program.stage.extras, B.columns):
            state = step(state, queries, program, Where(slab, rows, (extra, extra, extra)), None, ME, B, True)
    if not (B.query_in_registers or B.out_over_query):
        release(rings.query, own)
    return state


@gluon.jit
def _finish_rows(program: Program, running: Running, slab: gl.tuple, origin: gl.tuple, B: gl.constexpr) -> tuple:
    """Store the numbers per row. Return the factors of the rows' sums, and what their residual needs.

    That is a further factor, and each row's place in the lse, or -1 for padding.
    """
    walk, stage, outputs, peak = program.walk, program.stage, program.outputs, running.peak
    total = row_totals(running.totals, peak)
    sink = sink_of(stage, slab[1]) if B.sink else None
    factor, lse = finish(peak, total, sink, program.scale, B.explicit)
    divisor = total
    if B.hopeful:
        excess = row_totals(running.excess, peak)
        factor, divisor = without_excess(factor, total, excess), total + excess
    offsets = box_offsets(gl.arange(0, 64, peak.type.layout), B.row_box)
    at, inside = row_places(outputs.lse, walk, slab, origin, offsets), is_inside(origin, offsets, walk.rows)
    gl.store(outputs.lse.data + at, lse, inside)
    if B.saves:
        store_row_stats(outputs, at, inside, (peak, total), program.scale, B.explicit, sink)
        rounded = total + row_totals(rounding_with_last(running, program.rings.value, B), peak)
        saved = (
            pinned(rounding_correction(divisor, rounded, program.rings.out.dtype)),
            gl.where(inside, at.to(gl.int32), -1),
        )
    else:
        saved = ()
    return pinned(boosted(factor, stage, B)), saved


@gluon.jit
def _attend(program: Program, ME: gl.constexpr, B: gl.constexpr) -> None:
    rings, walk = program.rings, program.walk
    turn, position = gl.to_tensor(0), gl.to_tensor(0)
    tile, batch, head = receive(program.queue, turn)
    while tile >= 0:
        own = turn * B.warpgroups + ME
        running, position = _attend_tile(program, tile, (batch, head, tile_residue(walk, tile)), own, position, ME, B)
        if not B.values_ahead:
            wait_full(rings.value, position - 1)
        sums, weights = start_sums(running, rings.value, position, B)
        origin, residue = stepped(tile_origin(walk, tile), B.row_step, ME), tile_residue(walk, tile)
        factor, saved = _finish_rows(program, running, (batch, head, residue), origin, B)
        at = class_offset(program.placements.out, batch, head, residue)
        # ptxas hoists the wait for the product above that work, unless a branch stands between.
        wait_full(rings.value, position - 1)
        sums, weights = warpgroup_mma_wait(0, deps=(sums, weights))
        release(rings.value, position - 1)
        result = sums * per_row(factor, sums)
        store_box(result, rings.out.index(ME), program.descriptors.out, at, origin)
        if B.saves:
            precise = result * per_row(saved[0], result)
            store_residual(program.outputs.residual, precise, saved[1], program.vectors, rings.out.dtype)
        if B.out_over_query:
            tma.store_wait(0)
            release(rings.query, own)
        turn += 1
        tile, batch, head = receive(program.queue, turn)
    tma.store_wait(0)


@gluon.jit
def forward_kernel(
    query: gl.base_value,
    key: gl.base_value,
    value: gl.base_value,
    out: gl.base_value,
    placements: gl.tuple,
    outputs: RowOutputs,
    vectors: gl.tensor,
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
    prepare_votes()
    queries = make_ring(boxes_for(query, B.warpgroups * B.query_stages), 1, 1)
    rings = Four(
        queries,
        make_ring(boxes_for(key, B.stages), 1, B.warpgroups),
        make_ring(boxes_for(value, B.value_stages), 1, B.warpgroups),
        queries.buffers if B.out_over_query else boxes_for(out, B.warpgroups),
    )
    places = Four(placements[0], placements[1], placements[2], placements[3])
    extras = Extras((extra_key, extra_value), extra_placements) if B.extras else ()
    stream = make_stream(bias, bias_placement, B) if B.streamed >= 0 else ()
    descriptors, queue = Four(query, key, value, out), make_queue(B.warpgroups)
    program = Program(descriptors, places, rings, queue, walk, outputs, vectors, scale, stage, extras, stream)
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
