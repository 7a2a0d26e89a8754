"""The backward kernel: persistent programs of a loader warp and two warpgroups of 64 rows each.

Each side has a *scorer* (query or key), whose products are the scores, and a *carrier* (output gradient or value),
whose products are the gradients of the probabilities. A tile's own gradients are summed in registers. With keys as
rows, the queries' gradient can be computed in the same pass: the warpgroups swap their score gradients through
shared memory, each multiplies out a share, and a writer warp adds that share to a float32 tensor. Shares lag one
step behind, so that the warpgroups need not move in step, and one's products run under the other's exponentials.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..gpu.resident import Walk
from ..gpu.scores import boosted, cap, hide_extras, kept, product_scale, through_cap
from ..gpu.softmax import Scale, exponents
from ..gpu.statistics import DELTA, NORMALISER, OFFSET, Statistics, load_statistics
from ..gpu.walk import (
    box_offsets,
    class_offset,
    run_length,
    run_mask,
    run_origin,
    tile_origin,
    tile_residue,
    tile_runs,
)
from .masks import apply_mask, load_mask, product_layout
from .names import tma_add, tma_load
from .pins import pinned
from .rings import (
    Ring,
    as_matrix,
    barriers,
    boxes_for,
    fetch,
    make_ring,
    matrix_at,
    publish,
    release,
    release_both,
    slot_of,
    stepped,
    store_box,
    wait_free,
    wait_full,
)
from .schedule import announce, draw, make_queue, receive
from .staging import Extras, Where, box_pairs, box_scores, fetch_bias, fetch_extras, make_stream, release_bias


class _Tensors(NamedTuple):
    """One thing for each tensor."""

    row_scorer: gl.base_value
    row_carrier: gl.base_value
    scorer: gl.base_value
    carrier: gl.base_value
    scorer_grad: gl.base_value
    carrier_grad: gl.base_value
    column_grad: gl.base_value


class _Memory(NamedTuple):
    """Shared memory. What a pass does not use stands for another field."""

    rows: Ring
    """One slot, whose buffers are both warpgroups' scorers and carriers."""
    scorers: Ring
    carriers: Ring
    stats: gl.shared_memory_descriptor
    """The statistics, which travel with the scorers."""
    out: gl.shared_memory_descriptor
    score_grads: Ring
    """Two slots of a buffer per warpgroup. A slot is free again once both have filled the other slot, which each
    does after reading this one."""
    shares: Ring
    """A slot per warpgroup."""


class _Program(NamedTuple):
    descriptors: _Tensors
    placements: _Tensors
    memory: _Memory
    queue: Ring
    walk: Walk
    stats: Statistics
    group: gl.tensor
    scale: Scale
    stage: gl.tuple
    extras: gl.tuple
    stream: gl.tuple
    """An `Extras` and a `Stream`, each empty if the pass has none."""


@gluon.jit
def _column_heads(program: _Program, head: gl.tensor, B: gl.constexpr) -> tuple:
    """The range of heads that the rows of `head` meet."""
    if B.rows_are_keys:
        first, count = head * program.group, program.group
    else:
        first, count = head // program.group, 1
    return first, first + count


@gluon.jit
def _load_rows(program: _Program, turn: gl.tensor, slab: gl.tuple, origin: gl.tuple, B: gl.constexpr) -> None:
    descriptors, placements, rows = program.descriptors, program.placements, program.memory.rows
    full = rows.full.index(0)
    wait_free(rows, turn)
    mbarrier.expect(full, (4 if B.scorer_grad else 2) * descriptors.row_scorer.block_type.nbytes)
    for side in gl.static_range(2 if B.scorer_grad else 1):
        at = class_offset(placements[side], slab[0], slab[1], slab[2])
        for me in gl.static_range(2):
            x, y, z = stepped(origin, B.row_step, me)
            tma_load(descriptors[side], [at, x, y, z, 0], full, rows.buffers.index(2 * side + me))


@gluon.jit
def _load_columns(program: _Program, position: gl.tensor, slab: gl.tuple, origin: gl.tuple, B: gl.constexpr) -> None:
    descriptors, placements, memory = program.descriptors, program.placements, program.memory
    if B.rows_are_keys:
        offsets = box_offsets(gl.arange(0, B.columns, gl.BlockedLayout([1], [32], [1], [0])), B.column_box)
        numbers = load_statistics(program.stats, program.walk, slab, origin, offsets, program.walk.columns, B)
    at = class_offset(placements.scorer, slab[0], slab[1], slab[2])
    fetch(memory.scorers, position, descriptors.scorer, at, origin)
    if B.rows_are_keys:
        for which in gl.static_range(B.statistics):
            memory.stats.index(B.statistics * slot_of(memory.scorers, position) + which).store(numbers[which])
        publish(memory.scorers, position)
    at = class_offset(placements.carrier, slab[0], slab[1], slab[2])
    fetch(memory.carriers, position, descriptors.carrier, at, origin)


@gluon.jit
def _load(program: _Program, counter: gl.tensor, B: gl.constexpr) -> None:
    walk = program.walk
    turn, position = gl.to_tensor(0), gl.to_tensor(0)
    tile, batch, head = announce(program.queue, turn, walk, gl.program_id(0), B)
    while tile >= 0:
        origin, residue = tile_origin(walk, tile), tile_residue(walk, tile)
        first, _first_full, end, _boxes = tile_runs(walk, tile)
        _load_rows(program, turn, (batch, head, residue), origin, B)
        first_head, end_head = _column_heads(program, head, B)
        for column_head in range(first_head, end_head):
            for run in range(first, end):
                x, y, z = run_origin(walk, run)
                for _box in range(run_length(walk, run)):
                    _load_columns(program, position, (batch, column_head, residue), (x, y, z), B)
                    if B.streamed >= 0:
                        slab = (batch, column_head if B.rows_are_keys else head, residue)
                        fetch_bias(program.stream, position, Where(slab, origin, (x, y, z)), B)
                    z += B.column_box[2]
                    position += 1
        if B.extras:
            for start in range(0, program.stage.extras, B.columns):
                fetch_extras(program.memory.scorers, position, program.extras, batch, first_head, start, 0)
                fetch_extras(program.memory.carriers, position, program.extras, batch, first_head, start, 1)
                position += 1
        turn += 1
        tile, batch, head = announce(program.queue, turn, walk, draw(counter, walk), B)


@gluon.jit
def _write_shares(program: _Program, ME: gl.constexpr, B: gl.constexpr) -> None:
    walk, shares = program.walk, program.memory.shares
    FIRST_DIM: gl.constexpr = ME * (B.width - B.share_width)
    turn, position = gl.to_tensor(0), gl.to_tensor(ME)
    tile, batch, head = receive(program.queue, turn)
    while tile >= 0:
        first, _first_full, end, _boxes = tile_runs(walk, tile)
        first_head, end_head = _column_heads(program, head, B)
        for column_head in range(first_head, end_head):
            at = class_offset(program.placements.column_grad, batch, column_head, tile_residue(walk, tile))
            for run in range(first, end):
                x, y, z = stepped(run_origin(walk, run), B.share_step, ME)
                for _box in range(run_length(walk, run)):
                    wait_full(shares, position)
                    tma_add(program.descriptors.column_grad, [at, x, y, z, FIRST_DIM], shares.buffers.index(ME))
                    tma.store_wait(0)
                    release(shares, position)
                    z += B.column_box[2]
                    position += 2
        turn += 1
        tile, batch, head = receive(program.queue, turn)


@gluon.jit
def _row_buffer(memory: _Memory, INDEX: gl.constexpr) -> gl.shared_memory_descriptor:
    """Its wgmma descriptors are worked out at every use: hoisted out of the loop, they would spill."""
    return memory.rows.buffers.index(pinned(gl.to_tensor(INDEX)))


@gluon.jit
def _start_products(
    rows: gl.shared_memory_descriptor, columns: Ring, position: gl.tensor, start: gl.tensor, B: gl.constexpr
) -> gl.base_value:
    """Start the products of rows and columns, added to `start` unless that is None."""
    sums = gl.zeros([64, B.columns], gl.float32, product_layout(B.columns))
    if start is not None:
        sums = start.broadcast_to(sums.shape)
    wait_full(columns, position)
    transposed = matrix_at(columns, position).permute((1, 0))
    return warpgroup_mma(as_matrix(rows), transposed, sums, use_acc=start is not None, is_async=True)


@gluon.jit
def _start_share(memory: _Memory, position: gl.tensor, ME: gl.constexpr, B: gl.constexpr) -> gl.base_value:
    """This warpgroup's share of the columns' gradient, over the rows of both. Two products are left in flight."""
    wait_full(memory.score_grads, position)
    share = gl.zeros([64, B.share_width], gl.float32, product_layout(B.share_width))
    for owner in gl.static_range(2):
        grads = memory.score_grads.buffers.index(2 * slot_of(memory.score_grads, position) + owner)
        scorers = as_matrix(_row_buffer(memory, owner))
        if B.share_width == B.width:
            grads = grads.slice(ME * 64, 64, 1)
        else:
            scorers = scorers.slice(ME * B.share_width, B.share_width, 1)
        share = warpgroup_mma(grads.permute((1, 0)), scorers, share, use_acc=owner > 0, is_async=True)
    return share


@gluon.jit
def _put_share(memory: _Memory, position: gl.tensor, share: gl.tensor, ME: gl.constexpr) -> None:
    wait_free(memory.shares, 2 * position + ME)
    as_matrix(memory.shares.buffers.index(ME)).store(share)


@gluon.jit
def _statistic(
    memory: _Memory, row_stats: gl.tuple, position: gl.tensor, WHICH: gl.constexpr, B: gl.constexpr
) -> gl.tensor:
    if B.rows_are_keys:
        buffer = memory.stats.index(B.statistics * slot_of(memory.scorers, position) + WHICH)
        result = buffer.load(gl.SliceLayout(0, product_layout(B.columns)))[None, :]
    else:
        result = row_stats[WHICH][:, None]
    return result


@gluon.jit
def _start_weight_grads(
    memory: _Memory, row_stats: gl.tuple, position: gl.tensor, ME: gl.constexpr, B: gl.constexpr
) -> gl.base_value:
    """With the deltas added, unless dropout must come first."""
    deltas = None if B.dropout else _statistic(memory, row_stats, position, DELTA, B)
    return _start_products(_row_buffer(memory, 2 + ME), memory.carriers, position, deltas, B)


@gluon.jit
def _step(
    state: gl.tuple,
    program: _Program,
    fixed: gl.tuple,
    where: Where,
    mask: gl.tensor,
    ME: gl.constexpr,
    B: gl.constexpr,
    EXTRA: gl.constexpr,
) -> tuple:
    scorer_grad, carrier_grad, position = state
    row_stats, first_position = fixed
    memory, stage = program.memory, program.stage
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, product_layout(B.width), 2)
    HALF: gl.constexpr = memory.out.dtype
    if mask is not None:
        words = load_mask(program.walk, mask, ME, B)
    scores = _start_products(_row_buffer(memory, ME), memory.scorers, position, None, B)
    # Registers cannot hold two wider products and offsets, or two products and a bias.
    EARLY: gl.constexpr = B.scorer_grad and (B.columns == 64 and len(B.biases) == 0)
    if EARLY:
        weight_grads = _start_weight_grads(memory, row_stats, position, ME, B)
    offsets = _statistic(memory, row_stats, position, OFFSET, B)
    pairs = box_pairs(stage, program.walk, where, B, EXTRA)
    capped = cap(warpgroup_mma_wait(1 if EARLY else 0, deps=(scores,)), stage, B)
    scores = box_scores(capped, stage, program.scale, pairs, program.stream, position, ME, B, EXTRA)
    rest = _statistic(memory, row_stats, position, NORMALISER, B) if B.normalised else None
    logs = exponents(scores, offsets, rest, program.scale, B.explicit)
    if B.scorer_grad and not EARLY:
        logs = pinned(logs)
        weight_grads = _start_weight_grads(memory, row_stats, position, ME, B)
    release_bias(program.stream, position, ME, B)
    if mask is not None:
        logs = apply_mask(logs, words)
    if EXTRA or B.extra_rows:
        logs = hide_extras(logs, stage, pairs, B)
    weights = gl.exp2(logs)
    # ptxas hoists the next wait for a product above the exponentials, unless a branch stands between.
    if B.capped:
        factors, weights = pinned(through_cap(weights, capped, B)), pinned(weights.to(HALF))
    else:
        factors = pinned(weights)
        weights = factors
    wait_full(memory.carriers, position)

    if B.dropout:
        survives = kept(stage, pairs)
        weights = gl.where(survives, weights, gl.zeros_like(weights))
    if B.scorer_grad:
        weight_grads = warpgroup_mma_wait(0, deps=(weight_grads,))
        if not B.carrier_grad:
            release(memory.carriers, position)
        if B.dropout:
            deltas = _statistic(memory, row_stats, position, DELTA, B)
            weight_grads = gl.where(survives, gl.fma(weight_grads, stage.boost, deltas), deltas)
        score_grads = (factors * weight_grads).to(HALF)
    if B.column_grad:
        # A tile's first step has no share behind it. Computing a stale one is cheaper than a branch round a product.
        share = _start_share(memory, position - 1, ME, B)
    if B.carrier_grad:
        weights = gl.convert_layout(weights.to(HALF), OPERAND)
        carrier_grad = warpgroup_mma(weights, matrix_at(memory.carriers, position), carrier_grad, is_async=True)
    if B.scorer_grad:
        operand = gl.convert_layout(score_grads, OPERAND)
        scorer_grad = warpgroup_mma(operand, matrix_at(memory.scorers, position), scorer_grad, is_async=True)
    if B.column_grad:
        share = warpgroup_mma_wait(2, deps=(share,))
        if position != first_position:
            _put_share(memory, position - 1, share, ME)
        memory.score_grads.buffers.index(2 * slot_of(memory.score_grads, position) + ME).store(score_grads)
        fence_async_shared()
        publish(memory.score_grads, position)
        mbarrier.arrive(memory.shares.full.index(ME), pred=position != first_position)

    if B.scorer_grad:
        scorer_grad, operand = warpgroup_mma_wait(0, deps=(scorer_grad, operand))
    if B.carrier_grad:
        carrier_grad, weights = warpgroup_mma_wait(0, deps=(carrier_grad, weights))
        release_both(memory.scorers, memory.carriers, position)
    else:
        release(memory.scorers, position)
    return scorer_grad, carrier_grad, position + 1


@gluon.jit
def _differentiate(program: _Program, ME: gl.constexpr, B: gl.constexpr) -> None:
    descriptors, placements, memory, queue, walk, stats, group, scale, stage, _extras, _stream = program
    turn, position = gl.to_tensor(0), gl.to_tensor(0)
    tile, batch, head = receive(queue, turn)
    while tile >= 0:
        first, first_full, end, boxes = tile_runs(walk, tile)
        rows, own = stepped(tile_origin(walk, tile), B.row_step, ME), (batch, head, tile_residue(walk, tile))
        if B.rows_are_keys:
            row_stats = ()
        else:
            offsets = box_offsets(gl.arange(0, 64, gl.SliceLayout(1, product_layout(B.columns))), B.row_box)
            row_stats = load_statistics(stats, walk, own, rows, offsets, walk.rows, B)
        zeros = gl.zeros([64, B.width], gl.float32, product_layout(B.width))
        state, fixed = (zeros, zeros, position), (row_stats, position)
        wait_full(memory.rows, turn)
        for member in range(group if B.rows_are_keys else 1):
            slab, mask = (batch, head * group + member, own[2]) if B.rows_are_keys else own, run_mask(walk, first)
            for run in range(first, first_full):
                next_mask = run_mask(walk, run + 1)
                state = _step(state, program, fixed, Where(slab, rows, run_origin(walk, run)), mask, ME, B, False)
                mask = next_mask
            if B.positional:
                for run in range(first_full, end):
                    x, y, z = run_origin(walk, run)
                    for box in range(run_length(walk, run)):
                        where = Where(slab, rows, (x, y, z + box * B.column_box[2]))
                        state = _step(state, program, fixed, where, None, ME, B, False)
            else:
                for _box in range(first_full - first, boxes):
                    state = _step(state, program, fixed, Where(slab, rows, rows), None, ME, B, False)
        if B.extras:
            for extra in range(0, stage.extras, B.columns):
                state = _step(state, program, fixed, Where(own, rows, (extra, extra, extra)), None, ME, B, True)
        scorer_grad, carrier_grad, position = state

        if B.column_grad:
            share = warpgroup_mma_wait(0, deps=(_start_share(memory, position - 1, ME, B),))
        if not B.out_over_rows:
            release(memory.rows, turn)
        origin, residue = stepped(tile_origin(walk, tile), B.row_step, ME), tile_residue(walk, tile)
        # Over the rows it takes this warpgroup's carriers, as the other may still be reading its scorers for a share.
        out = memory.out.index(2 + ME if B.out_over_rows and B.scorer_grad else ME)
        if B.carrier_grad:
            at = class_offset(placements.carrier_grad, batch, head, residue)
            store_box(boosted(carrier_grad, stage, B), out, descriptors.carrier_grad, at, origin)
        if B.column_grad:
            _put_share(memory, position - 1, share, ME)
            fence_async_shared()
            publish(memory.shares, 2 * (position - 1) + ME)
        if B.scorer_grad:
            at = class_offset(placements.scorer_grad, batch, head, residue)
            store_box(scorer_grad * product_scale(stage, scale, B), out, descriptors.scorer_grad, at, origin)
        if B.out_over_rows:
            tma.store_wait(0)
            release(memory.rows, turn)
        turn += 1
        tile, batch, head = receive(queue, turn)
    tma.store_wait(0)


@gluon.jit
def _allocate(descriptors: _Tensors, B: gl.constexpr) -> _Memory:
    rows = Ring(boxes_for(descriptors.row_scorer, 4 if B.scorer_grad else 2), barriers(1, 1), barriers(1, 2))
    scorers = make_ring(boxes_for(descriptors.scorer, B.scorer_stages), 2 if B.rows_are_keys else 1, 2)
    carriers = make_ring(boxes_for(descriptors.carrier, B.carrier_stages), 1, 2)
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    stats = gl.allocate_shared_memory(gl.float32, [B.statistics * B.scorer_stages, B.columns], FLAT)
    out = rows.buffers if B.out_over_rows else boxes_for(descriptors.scorer_grad, 2)
    if B.column_grad:
        filled = barriers(2, 2)
        halves = gl.allocate_shared_memory(out.dtype, [4, 64, B.columns], gl.NVMMASharedLayout(128, 16))
        score_grads, shares = Ring(halves, filled, filled), make_ring(boxes_for(descriptors.column_grad, 2), 1, 1)
    else:
        score_grads, shares = rows, rows
    return _Memory(rows, scorers, carriers, stats, out, score_grads, shares)


@gluon.jit
def backward_kernel(
    row_scorer: gl.base_value,
    row_carrier: gl.base_value,
    scorer: gl.base_value,
    carrier: gl.base_value,
    scorer_grad: gl.base_value,
    carrier_grad: gl.base_value,
    column_grad: gl.base_value,
    at: gl.tuple,
    stats: Statistics,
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
    """Takes a descriptor and a placement for every tensor, also for those that the pass leaves alone."""
    descriptors = _Tensors(row_scorer, row_carrier, scorer, carrier, scorer_grad, carrier_grad, column_grad)
    placements = _Tensors(at[0], at[1], at[2], at[3], at[4], at[5], at[6])
    queue = make_queue(4 if B.column_grad else 2)
    extras = Extras((extra_key, extra_value), extra_placements) if B.extras else ()
    stream = make_stream(bias, bias_placement, B) if B.streamed >= 0 else ()
    memory = _allocate(descriptors, B)
    program = _Program(descriptors, placements, memory, queue, walk, stats, group, scale, stage, extras, stream)
    fence_async_shared()
    if B.column_grad:
        gl.warp_specialize(
            [
                (_differentiate, (program, gl.constexpr(0), B)),
                (_differentiate, (program, gl.constexpr(1), B)),
                (_load, (program, counter, B)),
                (_write_shares, (program, gl.constexpr(0), B)),
                (_write_shares, (program, gl.constexpr(1), B)),
            ],
            [4, 1, 1, 1],
            [232, 40, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_differentiate, (program, gl.constexpr(0), B)),
                (_differentiate, (program, gl.constexpr(1), B)),
                (_load, (program, counter, B)),
            ],
            [4, 1],
            [232, 40],
        )
