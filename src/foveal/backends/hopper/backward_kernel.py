"""The backward kernel: persistent programs of a loader warp and two warpgroups of 64 rows each, or one.

Each side has a *scorer* (query or key), whose products are the scores, and a *carrier* (output gradient or value),
whose products are the gradients of the probabilities. A tile's own gradients are summed in registers. With keys as
rows, the queries' gradient can be computed in the same pass: the warpgroups swap their score gradients through
shared memory, each multiplies out a share, and a writer warp adds that share to a float32 tensor. Shares lag one
step behind, so that the warpgroups need not move in step, and one's products run under the other's exponentials.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..gpu.centering import add_ds_sums, ds_error, load_means, no_ds_sums, typical_square, without_mean
from ..gpu.operands import Operand
from ..gpu.resident import Walk
from ..gpu.saving import to_half
from ..gpu.scores import boosted, cap, hide_extras, kept, product_scale, through_cap
from ..gpu.softmax import Scale, exponents
from ..gpu.statistics import DELTA, DS_SUM, OFFSET, ROW_MAX, Statistics, has_row_max, load_statistics
from ..gpu.walk import (
    box_offsets,
    class_offset,
    is_inside,
    member_runs,
    row_places,
    run_length,
    run_mask,
    run_origin,
    tile_origin,
    tile_residue,
    tile_runs,
)
from .backward_state import Memory, Program, Tensors, allocate, share_buffer
from .backward_traffic import load, write_shares
from .ds_sums import column_sums, through_slopes
from .masks import apply_mask, load_mask, product_layout
from .names import barrier
from .narrow import evens_first
from .pins import half_difference, pack, pinned, unpack
from .rings import (
    Ring,
    as_matrix,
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
from .schedule import make_queue, receive
from .staging import Extras, Where, box_pairs, box_scores, make_stream, release_bias


@gluon.jit
def _row_buffer(memory: Memory, INDEX: gl.constexpr) -> gl.shared_memory_descriptor:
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
def _start_share(memory: Memory, position: gl.tensor, ME: gl.constexpr, B: gl.constexpr) -> gl.base_value:
    """This warpgroup's share of the columns' gradient, over the rows of both. Two products are left in flight."""
    wait_full(memory.score_grads, position)
    share = gl.zeros([64, B.share_width], gl.float32, product_layout(B.share_width))
    for owner in gl.static_range(2):
        grads = memory.score_grads.buffers.index(2 * slot_of(memory.score_grads, position) + owner)
        scorers = as_matrix(memory.centered.buffers.index(pinned(gl.to_tensor(owner))))
        if B.share_width == B.width:
            grads = grads.slice(ME * 64, 64, 1)
        else:
            scorers = scorers.slice(ME * B.share_width, B.share_width, 1)
        share = warpgroup_mma(grads.permute((1, 0)), scorers, share, use_acc=owner > 0, is_async=True)
    return share


@gluon.jit
def _put_share(memory: Memory, position: gl.tensor, share: gl.tensor, ME: gl.constexpr, B: gl.constexpr) -> None:
    wait_free(memory.shares, 2 * position + ME + B.is_tight)  # In a single buffer, the other's share came last.
    as_matrix(share_buffer(memory, ME)).store(evens_first(share))


@gluon.jit
def _center_keys(
    program: Program, turn: gl.tensor, slab: gl.tuple, origin: gl.tuple, ME: gl.constexpr, B: gl.constexpr
) -> None:
    """Write half of `keys - mean` for this warpgroup's keys. The whole could overflow float16."""
    memory, means = program.memory, program.stats.means
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [256 // B.width, B.width // 8], [4, 1], [1, 0])
    rows = origin, box_offsets(gl.arange(0, 64, gl.SliceLayout(1, LAYOUT)), B.row_box), program.walk.rows
    mean = load_means(means, means.key_sequences, slab, rows, gl.arange(0, B.width, gl.SliceLayout(0, LAYOUT)), B)
    tma.store_wait(0)
    barrier()
    wait_full(memory.rows, turn)
    keys = as_matrix(memory.rows.buffers.index(ME)).load(LAYOUT)
    as_matrix(memory.centered.buffers.index(ME)).store(half_difference(keys, mean))


@gluon.jit
def _statistic(
    memory: Memory, row_stats: gl.tuple, position: gl.tensor, WHICH: gl.constexpr, B: gl.constexpr
) -> gl.tensor:
    if B.rows_are_keys:
        buffer = memory.stats.index(DS_SUM * slot_of(memory.scorers, position) + WHICH)
        result = buffer.load(gl.SliceLayout(0, product_layout(B.columns)))[None, :]
    else:
        result = row_stats[WHICH][:, None]
    return result


@gluon.jit
def _start_weight_grads(
    memory: Memory, row_stats: gl.tuple, position: gl.tensor, ME: gl.constexpr, B: gl.constexpr
) -> gl.base_value:
    """With the deltas added, unless dropout must come first."""
    deltas = None if B.dropout else _statistic(memory, row_stats, position, DELTA, B)
    return _start_products(_row_buffer(memory, B.warpgroups + ME), memory.carriers, position, deltas, B)


@gluon.jit
def _add_ds_sums(sums: gl.tensor, program: Program, where: Where, B: gl.constexpr) -> None:
    target, walk = program.ds_sums, program.walk
    offsets = box_offsets(gl.arange(0, B.columns, gl.SliceLayout(0, sums.type.layout)), B.column_box)
    at, inside = (
        row_places(target, walk, where.slab, where.columns, offsets),
        is_inside(where.columns, offsets, walk.columns),
    )
    gl.atomic_add((target.data + at)[None, :].broadcast_to(sums.shape), sums, inside[None, :], sem="relaxed")


@gluon.jit
def _step(
    state: gl.tuple,
    program: Program,
    fixed: gl.tuple,
    where: Where,
    mask: gl.tensor,
    ME: gl.constexpr,
    B: gl.constexpr,
    EXTRA: gl.constexpr,
    MEASURES: gl.constexpr,
) -> tuple:
    scorer_grad, carrier_grad, ds_sums, position = state
    row_stats, first_position, is_large = fixed
    memory, stage = program.memory, program.stage
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, product_layout(B.width), 2)
    HALF: gl.constexpr = memory.out.dtype
    if mask is not None:
        words = load_mask(program.walk, mask, ME, B)
    scores = _start_products(_row_buffer(memory, ME), memory.scorers, position, None, B)
    # Registers cannot hold a tanh across a branch on the row maxima. The single pass has a loop for either case.
    SUBTRACTS: gl.constexpr = MEASURES or (B.capped and not B.measures_ds)
    # Nor can they hold two wider products and offsets, or two products and a bias or the row maxima.
    EARLY: gl.constexpr = B.scorer_grad and (B.columns == 64 and (len(B.biases) == 0 and not SUBTRACTS))
    if EARLY:
        weight_grads = _start_weight_grads(memory, row_stats, position, ME, B)
    offsets = _statistic(memory, row_stats, position, OFFSET, B)
    pairs = box_pairs(stage, program.walk, where, B, EXTRA)
    capped = cap(warpgroup_mma_wait(1 if EARLY else 0, deps=(scores,)), stage, B)
    scores = box_scores(capped, stage, program.scale, pairs, program.stream, position, ME, B, EXTRA)
    if SUBTRACTS or (not B.capped and is_large):
        scores -= _statistic(memory, row_stats, position, ROW_MAX, B)
    logs = exponents(scores, None, offsets, program.scale, B.explicit)
    if MEASURES:
        typical = typical_square(_statistic(memory, row_stats, position, ROW_MAX, B), program.scale, B.explicit)
        deviations = pinned(pack(gl.fma(capped, capped * -1.0, typical), HALF))
    if B.scorer_grad and not EARLY:
        logs = pinned(logs)
        weight_grads = _start_weight_grads(memory, row_stats, position, ME, B)
    release_bias(program.stream, position, ME, B)
    if mask is not None:
        logs = apply_mask(logs, words)
    if EXTRA or B.extra_rows:
        logs = hide_extras(logs, stage, pairs, B)
    exps = gl.exp2(logs)
    # ptxas hoists the next wait for a product above the exponentials, unless a branch stands between.
    if B.capped and not MEASURES:
        factors, weights = pinned(through_cap(exps, capped, B)), pinned(exps.to(HALF) if B.rows_are_keys else exps)
    else:
        factors = pinned(exps)
        weights = factors
    wait_full(memory.carriers, position)

    if B.dropout:
        survives = kept(stage, pairs)
        if B.carrier_grad:
            weights = gl.where(survives, weights, gl.zeros_like(weights))
    if B.scorer_grad:
        weight_grads = warpgroup_mma_wait(0, deps=(weight_grads,))
        if not B.carrier_grad:
            release(memory.carriers, position)
        if B.dropout:
            deltas = _statistic(memory, row_stats, position, DELTA, B)
            weight_grads = gl.where(survives, gl.fma(weight_grads, stage.boost, deltas), deltas)
        if MEASURES:
            typical = typical_square(_statistic(memory, row_stats, position, ROW_MAX, B), program.scale, B.explicit)
            packed, measured = through_slopes(factors * weight_grads, deviations, 1.0 - typical, HALF)
            score_grads, weights = unpack(packed, HALF, product_layout(B.width)), pinned(weights.to(HALF))
            _add_ds_sums(column_sums(measured, HALF), program, where, B)
        elif B.rows_are_keys:
            score_grads = (factors * weight_grads).to(HALF)
        else:
            score_grads, rounded = to_half(factors * weight_grads, HALF, True)
    if B.column_grad:
        # A tile's first step has no share behind it. Computing a stale one is cheaper than a branch round a product.
        share = _start_share(memory, position - 1, ME, B)
    if B.carrier_grad:
        weights = gl.convert_layout(weights.to(HALF), OPERAND)
        carrier_grad = warpgroup_mma(weights, matrix_at(memory.carriers, position), carrier_grad, is_async=True)
    if B.scorer_grad:
        operand = gl.convert_layout(score_grads, OPERAND)
        scorer_grad = warpgroup_mma(operand, matrix_at(memory.scorers, position), scorer_grad, is_async=True)
    if not B.rows_are_keys:
        ds_sums = add_ds_sums(ds_sums, rounded, weights, factors, weight_grads, B)
    if B.column_grad:
        share = warpgroup_mma_wait(2, deps=(share,))
        if position != first_position:
            _put_share(memory, position - 1, share, ME, B)
        memory.score_grads.buffers.index(2 * slot_of(memory.score_grads, position) + ME).store(score_grads)
        fence_async_shared()
        publish(memory.score_grads, position)
        mbarrier.arrive(memory.shares.full.index(ME), pred=position != first_position)

    if B.scorer_grad:
        scorer_grad, operand = warpgroup_mma_wait(0, deps=(scorer_grad, operand))
    if B.carrier_grad:
        carrier_grad, weights = warpgroup_mma_wait(0, deps=(carrier_grad, weights))
        release_both(memory.scorers, position, memory.carriers, position)
    else:
        release(memory.scorers, position)
    return scorer_grad, carrier_grad, ds_sums, position + 1


@gluon.jit
def _over_boxes(
    state: gl.tuple,
    program: Program,
    fixed: gl.tuple,
    work: gl.tuple,
    members: gl.tensor,
    ME: gl.constexpr,
    B: gl.constexpr,
    MEASURES: gl.constexpr,
) -> tuple:
    """Take a tile through its boxes, for so many heads. `MEASURES` says whether to measure the sums of dS."""
    tile, runs, start = work
    walk, group, own, rows = program.walk, program.group, start.slab, start.rows
    batch, head = own[0], own[1]
    for member in range(members):
        first, first_full, end, boxes = member_runs(walk, tile, runs, member, B)
        slab, mask = (batch, head * group + member, own[2]) if B.rows_are_keys else own, run_mask(walk, first)
        for run in range(first, first_full):
            next_mask = run_mask(walk, run + 1)
            state = _step(state, program, fixed, Where(slab, rows, run_origin(walk, run)), mask, ME, B, False, MEASURES)
            mask = next_mask
        if B.positional or MEASURES:
            for run in range(first_full, end):
                x, y, z = run_origin(walk, run)
                for box in range(run_length(walk, run)):
                    where = Where(slab, rows, (x, y, z + box * B.column_box[2]))
                    state = _step(state, program, fixed, where, None, ME, B, False, MEASURES)
        else:
            for _box in range(first_full - first, boxes):
                state = _step(state, program, fixed, Where(slab, rows, rows), None, ME, B, False, MEASURES)
    return state


@gluon.jit
def _without_mean(
    dq: gl.tensor,
    ds_sums: gl.tuple,
    row_stats: gl.tuple,
    program: Program,
    slab: gl.tuple,
    origin: gl.tuple,
    B: gl.constexpr,
) -> gl.tensor:
    ROWS: gl.constexpr = gl.SliceLayout(1, dq.type.layout)
    means, dims = program.stats.means, gl.arange(0, B.width, gl.SliceLayout(0, dq.type.layout))
    rows = origin, box_offsets(gl.arange(0, 64, ROWS), B.row_box), program.walk.rows
    error = gl.convert_layout(ds_error(ds_sums, row_stats[DS_SUM], B), ROWS, assert_trivial=True)
    return without_mean(dq, error, load_means(means, means.query_sequences, slab, rows, dims, B))


@gluon.jit
def _differentiate(program: Program, ME: gl.constexpr, B: gl.constexpr) -> None:
    descriptors, placements, memory, queue, walk, stats, _ds_sums, group, _copies, scale, stage, _extras, _stream = (
        program
    )
    turn, position, is_large = gl.to_tensor(0), gl.to_tensor(0), has_row_max(stats)
    tile, batch, head = receive(queue, turn)
    while tile >= 0:
        runs = tile_runs(walk, tile)
        rows, own = stepped(tile_origin(walk, tile), B.row_step, ME), (batch, head, tile_residue(walk, tile))
        if B.rows_are_keys:
            row_stats, ds_sums = (), ()
        else:
            offsets = box_offsets(gl.arange(0, 64, gl.SliceLayout(1, product_layout(B.columns))), B.row_box)
            row_stats = load_statistics(stats, walk, own, rows, offsets, walk.rows)
            ds_sums = no_ds_sums(gl.zeros_like(row_stats[DS_SUM]), B)
        if B.column_grad:
            _center_keys(program, turn, (batch, head * group), rows, ME, B)
        else:
            wait_full(memory.rows, turn)
        zeros = gl.zeros([64, B.width], gl.float32, product_layout(B.width))
        state, fixed = (zeros, zeros, ds_sums, position), (row_stats, position, is_large)
        start, members = Where(own, rows, rows), group if B.rows_are_keys else 1
        if B.measures_ds:  # One of the two loops is empty. Around a branch, ptxas would serialise the products.
            measured = gl.where(is_large, group, 0)
            state = _over_boxes(state, program, fixed, (tile, runs, start), measured, ME, B, True)
            members -= measured
        state = _over_boxes(state, program, fixed, (tile, runs, start), members, ME, B, False)
        if B.extras:
            for extra in range(0, stage.extras, B.columns):
                state = _step(state, program, fixed, Where(own, rows, (extra, extra, extra)), None, ME, B, True, False)
        scorer_grad, carrier_grad, ds_sums, position = state

        if not B.out_over_rows:
            release(memory.rows, turn)
        origin, residue = stepped(tile_origin(walk, tile), B.row_step, ME), tile_residue(walk, tile)
        if B.column_grad:
            share = warpgroup_mma_wait(0, deps=(_start_share(memory, position - 1, ME, B),))
            release(memory.centered, turn)
            _put_share(memory, position - 1, share, ME, B)
            fence_async_shared()
            publish(memory.shares, 2 * (position - 1) + ME)
            wait_free(memory.centered, turn + 1)  # The other warpgroup's share reads this one's keys too.
        if not B.rows_are_keys:
            scorer_grad = _without_mean(scorer_grad, ds_sums, row_stats, program, (batch, head), origin, B)
        out = memory.out.index(ME)
        if B.carrier_grad:
            at = class_offset(placements.carrier_grad, batch, head, residue)
            store_box(boosted(carrier_grad, stage, B), out, descriptors.carrier_grad, at, origin)
        if B.scorer_grad:
            at = class_offset(placements.scorer_grad, batch, head, residue)
            scorer_grad *= product_scale(stage, scale, B)
            store_box(scorer_grad, out, descriptors.scorer_grad, at, origin)
            if B.with_remainder:
                store_box(scorer_grad - scorer_grad.to(out.dtype), out, descriptors.carrier_grad, at, origin)
        if B.out_over_rows:
            tma.store_wait(0)
            release(memory.rows, turn)
        turn += 1
        tile, batch, head = receive(queue, turn)
    tma.store_wait(0)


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
    ds_sums: Operand,
    walk: Walk,
    counter: gl.tensor,
    group: gl.tensor,
    copies: gl.tensor,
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
    descriptors = Tensors(row_scorer, row_carrier, scorer, carrier, scorer_grad, carrier_grad, column_grad)
    placements = Tensors(at[0], at[1], at[2], at[3], at[4], at[5], at[6])
    queue = make_queue(4 if B.column_grad else B.warpgroups)
    extras = Extras((extra_key, extra_value), extra_placements) if B.extras else ()
    stream = make_stream(bias, bias_placement, B) if B.streamed >= 0 else ()
    memory = allocate(descriptors, B)
    program = Program(
        descriptors, placements, memory, queue, walk, stats, ds_sums, group, copies, scale, stage, extras, stream
    )
    fence_async_shared()
    if B.column_grad:
        gl.warp_specialize(
            [
                (_differentiate, (program, gl.constexpr(0), B)),
                (_differentiate, (program, gl.constexpr(1), B)),
                (load, (program, counter, B)),
                (write_shares, (program, gl.constexpr(0), B)),
                (write_shares, (program, gl.constexpr(1), B)),
            ],
            [4, 1, 1, 1],
            [232, 40, 40, 40],
        )
    elif B.warpgroups == 1:
        gl.warp_specialize(
            [(_differentiate, (program, gl.constexpr(0), B)), (load, (program, counter, B))],
            [1],
            [B.lone_loader_registers],
        )
    else:
        gl.warp_specialize(
            [
                (_differentiate, (program, gl.constexpr(0), B)),
                (_differentiate, (program, gl.constexpr(1), B)),
                (load, (program, counter, B)),
            ],
            [4, 1],
            [232, 40],
        )
