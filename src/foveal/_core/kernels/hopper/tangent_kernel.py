"""The tangent kernel: persistent programs of one producer warp and two warpgroups of 64 queries each.

A tensor and its tangent lie in buffers of their own, but share a pipeline's barriers. The producer loads the boxes
in the order in which the warpgroups take them. The warpgroups start their products in turn, so that each one's softmax
runs under the other's six products.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma_wait

from ..common.band_schedule import enter_tile, rows_read
from ..common.block_schedule import (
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
from ..common.device_tables import BlockSchedule
from ..common.saving import RowOutputs, store_row_stats
from ..common.scores import cap, product_scale, sink_of, through_cap
from ..common.softmax import LOG2_E, Scale, online_softmax_step_to, score
from ..common.tangent_softmax import RowSums, add_tangents, finish_tangents, no_row_sums
from .channels import per_row, scaled, start_over_channels, start_over_tokens, zero_sums
from .descriptors import box_coordinates
from .forward_steps import Four
from .masks import apply_mask, load_mask, product_layout
from .pipelines import (
    Pipeline,
    arrive,
    barriers,
    boxes_for,
    fetch,
    make_pipeline,
    matrix_at,
    pieces_at,
    release,
    stepped,
    store_box,
    wait_full,
)
from .ptx import any_above, paired, prepare_votes, unpack
from .residual import store_residual
from .softmax import thread_sums
from .tile_scheduler import announce, make_queue, next_work_tile, receive

_QUERY, _KEY, _VALUE = (gl.constexpr(place) for place in range(3))


class _Side(NamedTuple):
    """The primals or the tangents."""

    descriptors: Four
    placements: Four
    pipelines: Four
    """The output has plain buffers, one for each warpgroup, through which its tangent leaves too."""
    score_mod: gl.tuple


class _Program(NamedTuple):
    primals: _Side
    tangents: _Side
    queue: Pipeline
    schedule: BlockSchedule
    outputs: RowOutputs
    lse_tangent: gl.tensor
    vectors: gl.tensor
    """The values' head dim, in groups of eight."""
    scale: Scale
    turns: gl.shared_memory_descriptor


class _State(NamedTuple):
    acc: gl.tuple
    acc_tangent: gl.tuple
    """In pieces, over the boxes before the last."""
    weights: gl.tensor
    deviations: gl.tensor
    """Of the last box, packed."""
    sums: RowSums


@gluon.jit
def _fetch_both(
    program: _Program, WHICH: gl.constexpr, position: gl.tensor, batch_head: gl.tuple, origin: gl.tuple
) -> None:
    """Start loading a box of a tensor and of its tangent. Its stage is full once both have arrived."""
    for side in gl.static_range(2):
        own = program.tangents if side else program.primals
        at = class_offset(own.placements[WHICH], batch_head[0], batch_head[1], batch_head[2])
        fetch(own.pipelines[WHICH], position, own.descriptors[WHICH], at, origin)


@gluon.jit
def _producer(program: _Program, counter: gl.tensor, group: gl.tensor, cfg: gl.constexpr) -> None:
    """Run the warp that takes tiles, announces them, and loads all that they need.

    The second warpgroup's queries follow a tile's first box, which every tile has. It then starts late, so that the two
    take turns at the tensor cores.
    """
    whole, turn, position = program.schedule, gl.to_tensor(0), gl.to_tensor(0)
    tile, sequence, head = announce(program.queue, turn, whole, gl.program_id(0), counter, cfg)
    while tile >= 0:
        schedule, batch = enter_tile(whole, tile, sequence, cfg)
        origin, residue = tile_origin(schedule, tile, cfg), tile_residue(schedule, tile, cfg)
        rows_end, start = rows_read(schedule, cfg)[2], position
        _fetch_both(program, _QUERY, 2 * turn, (batch, head, residue), box_coordinates(origin, rows_end, cfg))
        first, _first_full, end, _boxes = tile_runs(schedule, tile, cfg)
        for run in range(first, end):
            x, y, z = run_origin(schedule, run, cfg)
            for _box in range(run_length(schedule, run, cfg)):
                columns = box_coordinates((x, y, z), schedule.columns[2], cfg)
                _fetch_both(program, _KEY, position, (batch, head // group, residue), columns)
                _fetch_both(program, _VALUE, position, (batch, head // group, residue), columns)
                if position == start:
                    rows = box_coordinates(stepped(origin, cfg.row_step, 1), rows_end, cfg)
                    _fetch_both(program, _QUERY, 2 * turn + 1, (batch, head, residue), rows)
                z += cfg.column_box[2]
                position += 1
        turn += 1
        tile, sequence, head = announce(program.queue, turn, whole, next_work_tile(counter, whole), counter, cfg)


@gluon.jit
def _start_sums(state: _State, program: _Program, position: gl.tensor, cfg: gl.constexpr) -> tuple:
    """Start the last box's three products with the values at `position`. Return all that a wait for them must hold."""
    values = matrix_at(program.primals.pipelines.value, position)
    value_tangents = matrix_at(program.tangents.pipelines.value, position)
    LAYOUT: gl.constexpr = product_layout(cfg.value_pieces[0])
    weights, deviations = unpack(state.weights, values.dtype, LAYOUT), unpack(state.deviations, values.dtype, LAYOUT)
    acc = start_over_tokens(weights, values, state.acc, cfg.value_pieces)
    acc_tangent = start_over_tokens(deviations, values, state.acc_tangent, cfg.value_pieces)
    acc_tangent = start_over_tokens(weights, value_tangents, acc_tangent, cfg.value_pieces)
    return (weights, deviations) + acc + acc_tangent


@gluon.jit
def _wait_for_sums(started: gl.tuple, LATER: gl.constexpr, cfg: gl.constexpr) -> tuple:
    """Wait for `_start_sums`, but not for this many products that were started later. Return both sums."""
    done = warpgroup_mma_wait(LATER, deps=started)
    return done[2 : 2 + len(cfg.value_pieces)], done[2 + len(cfg.value_pieces) :]


@gluon.jit
def _shifted(acc_tangent: gl.tuple, factor: gl.tensor, acc: gl.tuple, shift: gl.tensor) -> tuple:
    """Return `acc_tangent * factor + acc * shift`, with a factor and a shift for each row."""
    own = scaled(acc_tangent, factor)
    result: gl.tuple = ()
    for which in gl.static_range(len(acc)):
        result = result + (gl.fma(acc[which], per_row(shift, acc[which]), own[which]),)
    return result


@gluon.jit
def _logit_tangents(
    started: gl.base_value, capped: gl.tensor, program: _Program, position: gl.tensor, cfg: gl.constexpr
) -> gl.tensor:
    """Wait for the tangents of `q·k`, release the keys at `position`, and return the logits' tangents."""
    products = warpgroup_mma_wait(0, deps=(started,))
    release(program.primals.pipelines.key, position)
    return through_cap(products * product_scale(program.primals.score_mod, program.scale, cfg), capped, cfg)


@gluon.jit
def _lazy_max(scores: gl.tensor, row_max: gl.tensor, scale: Scale, cfg: gl.constexpr) -> gl.tensor:
    """Return each row's maximum, which stays unless a weight would exceed 4. Few steps then rescale the sums."""
    margin = 2.0 / LOG2_E if cfg.explicit else gl.where(gl.abs(row_max) < scale.limit, 2.0 / scale.rate, 0.0)
    top = gl.max(scores, 1)
    return gl.where(top - row_max > margin, top, row_max)


@gluon.jit
def _step(
    state: _State,
    program: _Program,
    schedule: BlockSchedule,
    run: gl.tuple,
    positions: gl.tuple,
    ME: gl.constexpr,
    cfg: gl.constexpr,
) -> _State:
    """Add a box to the softmax, and the box before it to the sums. `state` is None for a tile's first box.

    `run` is the box's run and whether that is masked. `positions` are the queries' and the box's.
    """
    primals, tangents, score_mod = program.primals.pipelines, program.tangents.pipelines, program.primals.score_mod
    own, position = positions
    unused = gl.zeros([64, cfg.columns], gl.float32, product_layout(cfg.columns))
    HALF: gl.constexpr = primals.out.dtype
    queries, keys = pieces_at(primals.query, own, cfg.pieces), pieces_at(primals.key, position, cfg.pieces)
    wait_full(primals.key, position)
    mbarrier.wait(program.turns.index(ME), position & 1 ^ (1 - ME))
    if state is None:
        qk = start_over_channels(queries, keys, unused, False)
        sums = no_row_sums(gl.zeros([64], gl.float32, gl.SliceLayout(1, unused.type.layout)))
    else:  # The tangents' products take the registers of the last box's weights, while `qk` keeps the cores busy.
        wait_full(primals.value, position - 1)
        started = _start_sums(state, program, position - 1, cfg)
        qk, sums = start_over_channels(queries, keys, unused, False), state.sums
        acc, acc_tangent = _wait_for_sums(started, len(cfg.pieces), cfg)
    rows = pieces_at(tangents.query, own, cfg.pieces) + queries
    products = start_over_channels(rows, keys + pieces_at(tangents.key, position, cfg.pieces), unused, False)
    if state is not None:
        release(primals.value, position - 1)
    arrive(program.turns.index(1 - ME))
    capped = cap(warpgroup_mma_wait(2 * len(cfg.pieces), deps=(qk,)), score_mod, cfg)
    logit_tangents = _logit_tangents(products, capped, program, position, cfg)
    scores = score(capped, None, program.scale, cfg.explicit)
    if run[1]:
        scores = apply_mask(scores, load_mask(schedule, run_mask(schedule, run[0], cfg), ME, cfg))
    new_max = _lazy_max(scores, sums.row_max, program.scale, cfg)
    p, row_max, acc_scale = online_softmax_step_to(scores, sums.row_max, new_max, program.scale, cfg.explicit)
    weights, deviations, sums, shift = add_tangents(sums, (p, row_max, acc_scale), logit_tangents, None, HALF, cfg)
    if state is None:
        acc, acc_tangent = zero_sums(cfg.value_pieces), zero_sums(cfg.value_pieces)
    else:
        zeros = gl.zeros_like(thread_sums(p))
        if any_above(per_row(gl.abs(shift) + (1.0 - acc_scale), zeros) + zeros, zeros):
            acc = scaled(acc, acc_scale)
            acc_tangent = _shifted(acc_tangent, acc_scale, acc, shift)
    return _State(acc, acc_tangent, paired(weights), paired(deviations), sums)


@gluon.jit
def _store_tile(
    program: _Program,
    schedule: BlockSchedule,
    accs: gl.tuple,
    sums: RowSums,
    batch_head: gl.tuple,
    origin: gl.tuple,
    ME: gl.constexpr,
    cfg: gl.constexpr,
) -> None:
    """Store a warpgroup's rows of every result."""
    primals, tangents, outputs = program.primals, program.tangents, program.outputs
    batch, head, residue = batch_head
    sink = sink_of(primals.score_mod, head) if cfg.sink else None
    sink_tangent = sink_of(tangents.score_mod, head) if cfg.sink else None
    factor, shift, lse, lse_tangent = finish_tangents(sums, sink, sink_tangent, program.scale, cfg)
    result = scaled(accs[0], factor)
    result_tangent = _shifted(accs[1], factor, result, shift)
    buffer, target = primals.pipelines.out.index(ME), box_coordinates(origin, schedule.rows[2], cfg)
    start = class_offset(tangents.placements.out, batch, head, residue)
    store_box(result_tangent, cfg.value_pieces, buffer, tangents.descriptors.out, start, target)
    offsets = box_offsets(gl.arange(0, 64, lse.type.layout), cfg.row_box)
    at, inside = (
        row_places(outputs.lse, schedule, batch_head, origin, offsets),
        is_inside(origin, offsets, schedule.rows),
    )
    gl.store(outputs.lse.data + at, lse, inside)
    gl.store(program.lse_tangent + at, lse_tangent, inside)
    store_row_stats(outputs, at, inside, (sums.row_max, sums.row_sum), program.scale, cfg.explicit, sink)
    rows = gl.where(inside, at.to(gl.int32), -1)
    for which in gl.static_range(len(result)):
        store_residual(
            outputs.residual, result[which], rows, program.vectors, buffer.dtype, which * cfg.value_pieces[0]
        )
    start = class_offset(primals.placements.out, batch, head, residue)
    store_box(result, cfg.value_pieces, buffer, primals.descriptors.out, start, target)


@gluon.jit
def _consumer(program: _Program, ME: gl.constexpr, cfg: gl.constexpr) -> None:
    """Run a consumer warpgroup: take tiles from the queue, attend, and store the results."""
    pipelines, turn, position = program.primals.pipelines, gl.to_tensor(0), gl.to_tensor(0)
    tile, sequence, head = receive(program.queue, turn)
    while tile >= 0:
        schedule, batch = enter_tile(program.schedule, tile, sequence, cfg)
        first, first_full, _end, boxes = tile_runs(schedule, tile, cfg)
        own = 2 * turn + ME
        wait_full(pipelines.query, own)
        state = _step(None, program, schedule, (first, first < first_full), (own, position), ME, cfg)
        for box in range(1, boxes):  # The masked boxes come first, and each is a run.
            run = first + box, first + box < first_full
            state = _step(state, program, schedule, run, (own, position + box), ME, cfg)
        position += boxes
        release(pipelines.query, own)
        wait_full(pipelines.value, position - 1)
        accs = _wait_for_sums(_start_sums(state, program, position - 1, cfg), 0, cfg)
        release(pipelines.value, position - 1)
        origin, residue = stepped(tile_origin(schedule, tile, cfg), cfg.row_step, ME), tile_residue(schedule, tile, cfg)
        _store_tile(program, schedule, accs, state.sums, (batch, head, residue), origin, ME, cfg)
        turn += 1
        tile, sequence, head = receive(program.queue, turn)
    tma.store_wait(0)


@gluon.jit
def _beside(pipeline: Pipeline, descriptor: gl.base_value) -> Pipeline:
    """Return a pipeline with the same barriers, and new buffers."""
    return Pipeline(boxes_for(descriptor, pipeline.buffers.shape[0]), pipeline.full, pipeline.empty)


@gluon.jit
def tangent_kernel(
    query: gl.base_value,
    key: gl.base_value,
    value: gl.base_value,
    out: gl.base_value,
    query_tangent: gl.base_value,
    key_tangent: gl.base_value,
    value_tangent: gl.base_value,
    out_tangent: gl.base_value,
    placements: gl.tuple,
    outputs: RowOutputs,
    lse_tangent: gl.tensor,
    vectors: gl.tensor,
    schedule: BlockSchedule,
    counter: gl.tensor,
    group: gl.tensor,
    scale: Scale,
    score_mod: gl.tuple,
    tangent_mod: gl.tuple,
    cfg: gl.constexpr,
) -> None:
    prepare_votes()
    pipelines = Four(
        make_pipeline(boxes_for(query, cfg.warpgroups), 2, 1),
        make_pipeline(boxes_for(key, cfg.stages), 2, cfg.warpgroups),
        make_pipeline(boxes_for(value, cfg.stages), 2, cfg.warpgroups),
        boxes_for(out, cfg.warpgroups),
    )
    places = Four(placements[0], placements[1], placements[2], placements[3])
    primals = _Side(Four(query, key, value, out), places, pipelines, score_mod)
    tangents = _Side(
        Four(query_tangent, key_tangent, value_tangent, out_tangent),
        Four(placements[4], placements[5], placements[6], placements[7]),
        Four(
            _beside(pipelines.query, query_tangent),
            _beside(pipelines.key, key_tangent),
            _beside(pipelines.value, value_tangent),
            (),
        ),
        tangent_mod,
    )
    program = _Program(
        primals, tangents, make_queue(cfg.warpgroups), schedule, outputs, lse_tangent, vectors, scale, barriers(2, 1)
    )
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consumer, (program, gl.constexpr(0), cfg)),
            (_consumer, (program, gl.constexpr(1), cfg)),
            (_producer, (program, counter, group, cfg)),
        ],
        [4, 1],
        [240, 24],
    )
