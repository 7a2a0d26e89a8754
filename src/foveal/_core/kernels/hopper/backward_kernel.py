"""The backward kernel: persistent programs of a producer warp and one or two warpgroups of 64 rows each.

Either keys or queries can be the rows. So each side has a `qk_input` (Q or K), whose product is the scores, and a
`dov_input` (dO or V), whose product is dP. The rows' gradients are summed in registers.

With keys as rows, the same pass can compute dQ. The warpgroups exchange dS through shared memory, each computes a
partial dQ, and a writer warp adds that to a float32 tensor. The partial dQs lag one step behind, so that the warpgroups
need not move in step, and one's products run under the other's exponentials.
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

from ...._runtime.triton_compat import barrier, reinterpret
from ..common.block_schedule import (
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
from ..common.bwd_preprocess import DELTA, DS_SUM, OFFSET, ROW_MAX, Statistics, has_row_max, load_statistics
from ..common.centering import add_ds_sums, ds_error, load_means, no_ds_sums, typical_square, without_mean
from ..common.device_tables import BlockSchedule
from ..common.operands import Operand
from ..common.saving import to_half
from ..common.scores import cap, hide_extras, product_scale, through_cap, through_slope
from ..common.softmax import Scale, exponents
from .backward_producer import load, write_partial_dqs
from .backward_state import Memory, Program, Tensors, allocate, enter, has_steps, partial_dq_buffer, with_schedule
from .bwd_postprocess import evens_first
from .channels import (
    channels_of,
    piece_of,
    pieces_of,
    scaled,
    start_over_channels,
    start_over_tokens,
    zero_piece,
    zero_sums,
)
from .descriptors import box_coordinates
from .ds_sums import column_sums, through_slopes
from .masks import apply_mask, load_mask, product_layout
from .pipelines import (
    as_matrix,
    matrix_at,
    pieces_at,
    publish,
    release,
    stage_of,
    stepped,
    store_box,
    wait_empty,
    wait_full,
)
from .ptx import half_difference, pack, pinned, unpack, widen
from .score_mod import (
    Extras,
    Where,
    box_columns,
    box_modified,
    box_pairs,
    box_scores,
    box_survivors,
    make_stream,
    release_bias,
)
from .tile_scheduler import make_queue, receive


@gluon.jit
def _held_rows(memory: Memory, SIDE: gl.constexpr, ME: gl.constexpr, cfg: gl.constexpr) -> tuple:
    """Load the pieces of the rows' Q/K input (`SIDE` 0) or dO/V input (1), if registers hold it."""
    held: gl.tuple = ()
    if cfg.in_registers[SIDE]:
        rows = as_matrix(memory.rows.buffers.index(SIDE * cfg.warpgroups + ME))
        pieces = pieces_of(rows, cfg.dp_pieces if SIDE else cfg.pieces)
        for which in gl.static_range(len(pieces)):
            held = held + (pieces[which].load(gl.DotOperandLayout(0, product_layout(cfg.columns), 2)),)
    return held


@gluon.jit
def _start_products(
    memory: Memory,
    held: gl.tuple,
    position: gl.tensor,
    start: gl.tensor,
    SIDE: gl.constexpr,
    ME: gl.constexpr,
    cfg: gl.constexpr,
) -> gl.base_value:
    """Start the scores (`SIDE` 0) or dP (1), added to `start` unless that is None.

    The index of the rows' buffer is pinned, so that its wgmma descriptors are computed at every use. Hoisted out of the
    loop, they spill.
    """
    PIECES: gl.constexpr = cfg.dp_pieces if SIDE else cfg.pieces
    columns, rows = memory.dov_inputs if SIDE else memory.qk_inputs, held[SIDE]
    if not cfg.in_registers[SIDE]:
        index = pinned(gl.to_tensor(SIDE * cfg.warpgroups + ME))
        rows = pieces_of(as_matrix(memory.rows.buffers.index(index)), PIECES)
    sums = gl.zeros([64, cfg.columns], gl.float32, product_layout(cfg.columns))
    if start is not None:
        sums = start.broadcast_to(sums.shape)
    wait_full(columns, position)
    return start_over_channels(rows, pieces_at(columns, position, PIECES), sums, start is not None)


@gluon.jit
def _start_partial_dq(memory: Memory, position: gl.tensor, ME: gl.constexpr, cfg: gl.constexpr) -> gl.base_value:
    """Start this warpgroup's partial dQ, over the keys of both warpgroups. Two products are left in flight."""
    wait_full(memory.ds, position)
    partial_dq = zero_piece(cfg.partial_dq_pieces, ME)
    for owner in gl.static_range(2):
        grads = memory.ds.buffers.index(2 * owner + stage_of(memory.ds, position))
        qk_inputs = as_matrix(memory.centered.buffers.index(pinned(gl.to_tensor(owner))))
        if cfg.partial_dq_width == cfg.width:
            grads = grads.slice(ME * 64, 64, 1)
        else:
            qk_inputs = piece_of(qk_inputs, cfg.partial_dq_pieces, ME)
        partial_dq = warpgroup_mma(grads.permute((1, 0)), qk_inputs, partial_dq, use_acc=owner > 0, is_async=True)
    return partial_dq


@gluon.jit
def _put_partial_dq(
    memory: Memory, position: gl.tensor, partial_dq: gl.tensor, ME: gl.constexpr, cfg: gl.constexpr
) -> None:
    """Store a partial dQ in shared memory, for its writer warp."""
    wait_empty(memory.partial_dqs, 2 * position + ME + cfg.is_tight)  # In a single buffer, the other's came last.
    channels_of(as_matrix(partial_dq_buffer(memory, ME)), 0, partial_dq.shape[1]).store(evens_first(partial_dq))


@gluon.jit
def _publish_step(memory: Memory, position: gl.tensor, first: gl.tensor, ME: gl.constexpr, exists: gl.tensor) -> None:
    """Hand over what a step has stored: its dS and, unless it is the tile's `first`, the partial dQ before."""
    fence_async_shared()
    barrier()
    mbarrier.arrive(memory.ds.full.index(stage_of(memory.ds, position)), pred=exists)
    mbarrier.arrive(memory.partial_dqs.full.index(ME), pred=position - first > 0)


@gluon.jit
def _center_keys(
    program: Program, turn: gl.tensor, batch_head: gl.tuple, origin: gl.tuple, ME: gl.constexpr, cfg: gl.constexpr
) -> None:
    """Write half of `keys - mean` for this warpgroup's keys. The whole could overflow float16."""
    memory, means = program.memory, program.stats.means
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [256 // cfg.width, cfg.width // 8], [4, 1], [1, 0])
    rows = origin, box_offsets(gl.arange(0, 64, gl.SliceLayout(1, LAYOUT)), cfg.row_box), program.schedule.rows
    mean = load_means(
        means, means.key_sequences, batch_head, rows, gl.arange(0, cfg.width, gl.SliceLayout(0, LAYOUT)), cfg
    )
    tma.store_wait(0)
    barrier()
    wait_full(memory.rows, turn)
    keys = as_matrix(memory.rows.buffers.index(ME)).load(LAYOUT)
    as_matrix(memory.centered.buffers.index(ME)).store(half_difference(keys, mean))


@gluon.jit
def _statistic(
    memory: Memory, row_stats: gl.tuple, position: gl.tensor, WHICH: gl.constexpr, cfg: gl.constexpr
) -> gl.tensor:
    """Return one statistic of the box's queries, shaped to broadcast over the scores."""
    if cfg.rows_are_keys:
        buffer = memory.stats.index(DS_SUM * stage_of(memory.qk_inputs, position) + WHICH)
        result = buffer.load(gl.SliceLayout(0, product_layout(cfg.columns)))[None, :]
    else:
        result = row_stats[WHICH][:, None]
    return result


@gluon.jit
def _start_dp(
    memory: Memory, fixed: gl.tuple, position: gl.tensor, ME: gl.constexpr, cfg: gl.constexpr, ADDS: gl.constexpr
) -> gl.base_value:
    """Start dP, with the deltas added if `ADDS`."""
    deltas = _statistic(memory, fixed[0], position, DELTA, cfg) if ADDS else None
    return _start_products(memory, fixed[3], position, deltas, 1, ME, cfg)


@gluon.jit
def _add_ds_sums(sums: gl.tensor, program: Program, where: Where, cfg: gl.constexpr) -> None:
    target, schedule = program.ds_sums, program.schedule
    offsets = box_offsets(gl.arange(0, cfg.columns, gl.SliceLayout(0, sums.type.layout)), cfg.column_box)
    at, inside = (
        row_places(target, schedule, where.batch_head, where.columns, offsets),
        is_inside(where.columns, offsets, schedule.columns),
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
    cfg: gl.constexpr,
    EXTRA: gl.constexpr,
    MEASURES: gl.constexpr,
) -> tuple:
    """Process one box of columns: compute P and dS again, and add their products to the gradients."""
    qk_grad, dov_grad, ds_sums, position = state
    row_stats, first_position, is_large, held = fixed
    memory, score_mod = program.memory, program.score_mod
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, product_layout(cfg.columns), 2)
    HALF: gl.constexpr = memory.out.dtype
    if mask is not None:
        words = load_mask(program.schedule, mask, ME, cfg)
    scores = _start_products(memory, held, position, None, 0, ME, cfg)
    # Registers cannot hold a tanh across a branch on the row maxima. The single pass has a loop for either case.
    SUBTRACTS: gl.constexpr = MEASURES or (cfg.has_slope and not cfg.measures_ds)
    # Nor can they hold two wider products and offsets, or two products and a bias or the row maxima.
    EARLY: gl.constexpr = (cfg.qk_grad and not cfg.in_turn) and (
        cfg.columns == 64 and (not cfg.is_biased and not SUBTRACTS)
    )
    # Dropout comes before the deltas. In a masked step, ptxas would wait for the scores before it copies them into dP.
    ADDS: gl.constexpr = not cfg.dropout and not (EARLY and cfg.rows_are_keys and mask is not None)
    if EARLY:
        dp = _start_dp(memory, fixed, position, ME, cfg, ADDS)
    offsets = _statistic(memory, row_stats, position, OFFSET, cfg)
    if cfg.publishes_late:
        _publish_step(memory, position - 1, first_position, ME, position != first_position)
    pairs = box_pairs(score_mod, program.schedule, where, cfg, EXTRA)
    columns = box_columns(score_mod, program.schedule, where, cfg, EXTRA)
    capped = cap(warpgroup_mma_wait(len(cfg.dp_pieces) if EARLY else 0, deps=(scores,)), score_mod, cfg)
    scores = box_scores(capped, score_mod, program.scale, pairs, program.stream, position, ME, cfg, EXTRA)
    scores, slope = box_modified(scores, score_mod, pairs, columns, cfg, EXTRA, False)
    if SUBTRACTS or (not cfg.has_slope and is_large):
        scores -= _statistic(memory, row_stats, position, ROW_MAX, cfg)
    logs = exponents(scores, None, offsets, program.scale, cfg.explicit)
    if MEASURES:
        typical = typical_square(_statistic(memory, row_stats, position, ROW_MAX, cfg), program.scale, cfg.explicit)
        deviations = pinned(pack(gl.fma(capped, capped * -1.0, typical), HALF))
    if cfg.qk_grad and not (EARLY or cfg.in_turn):
        logs = pinned(logs)
        dp = _start_dp(memory, fixed, position, ME, cfg, ADDS)
    release_bias(program.stream, position, ME, cfg)
    if mask is not None:
        logs = apply_mask(logs, words)
    if EXTRA or cfg.extra_rows:
        logs = hide_extras(logs, score_mod, pairs, cfg)
    exps = gl.exp2(logs)
    # ptxas hoists the next wait for a product above the exponentials, unless a branch stands between.
    if cfg.has_slope and not MEASURES:
        factors = pinned(through_cap(through_slope(exps, slope), capped, cfg))
        p = pinned(exps.to(HALF) if cfg.rows_are_keys else exps)
    elif cfg.in_turn:
        packed = pinned(pack(exps, HALF))
        dp, p = _start_dp(memory, fixed, position, ME, cfg, ADDS), unpack(packed, HALF, product_layout(cfg.columns))
        dov_grad = start_over_tokens(p, matrix_at(memory.dov_inputs, position), dov_grad, cfg.dov_grad_pieces)
    else:
        factors = pinned(exps)
        p = factors
    wait_full(memory.dov_inputs, position)

    if cfg.dropout:
        survives = box_survivors(score_mod, program.schedule, where, cfg, EXTRA)
        if cfg.dov_grad:
            p = pinned(gl.where(survives, p, gl.zeros_like(p)))
    if cfg.qk_grad:
        if cfg.in_turn:
            done = warpgroup_mma_wait(0, deps=(dp, p) + dov_grad)
            dp, dov_grad, factors = done[0], done[2:], gl.join(*widen(pinned(packed), HALF)).reshape(exps.shape)
            factors = gl.convert_layout(factors, exps.type.layout, assert_trivial=True)
        else:
            dp = warpgroup_mma_wait(0, deps=(dp,))
        if not cfg.dov_grad:
            release(memory.dov_inputs, position)
        if cfg.dropout:
            deltas = _statistic(memory, row_stats, position, DELTA, cfg)
            dp = gl.where(survives, gl.fma(dp, score_mod.boost, deltas), deltas)
        elif not ADDS:
            dp += _statistic(memory, row_stats, position, DELTA, cfg)
        if MEASURES:
            typical = typical_square(_statistic(memory, row_stats, position, ROW_MAX, cfg), program.scale, cfg.explicit)
            packed, measured = through_slopes(factors * dp, deviations, 1.0 - typical, HALF)
            ds, p = unpack(packed, HALF, product_layout(cfg.columns)), pinned(p.to(HALF))
            _add_ds_sums(column_sums(measured, HALF), program, where, cfg)
        elif cfg.rows_are_keys:
            ds = (factors * dp).to(HALF)
        else:
            ds, rounded = to_half(factors * dp, HALF, True)
    if cfg.column_grad:
        # A tile's first step has no partial dQ behind it. A stale one is cheaper than a branch round a product.
        partial_dq = _start_partial_dq(memory, position - 1, ME, cfg)
    if cfg.dov_grad and not cfg.in_turn:
        p = gl.convert_layout(p.to(HALF), OPERAND)
        dov_grad = start_over_tokens(p, matrix_at(memory.dov_inputs, position), dov_grad, cfg.dov_grad_pieces)
    if cfg.qk_grad:
        operand = gl.convert_layout(ds, OPERAND)
        qk_grad = start_over_tokens(operand, matrix_at(memory.qk_inputs, position), qk_grad, cfg.qk_grad_pieces)
    if not cfg.rows_are_keys:
        ds_sums = add_ds_sums(ds_sums, rounded, p, factors, dp, cfg)
    if cfg.column_grad:
        if cfg.publishes_late:
            memory.ds.buffers.index(2 * ME + stage_of(memory.ds, position)).store(ds)
        partial_dq = warpgroup_mma_wait(len(qk_grad) + len(dov_grad), deps=(partial_dq,))
        if position != first_position:
            _put_partial_dq(memory, position - 1, partial_dq, ME, cfg)
        if not cfg.publishes_late:
            memory.ds.buffers.index(2 * ME + stage_of(memory.ds, position)).store(ds)
            _publish_step(memory, position, first_position, ME, True)

    if cfg.qk_grad:
        qk_grad = warpgroup_mma_wait(0, deps=(operand,) + qk_grad)[1:]
    if cfg.dov_grad and not cfg.in_turn:
        dov_grad = warpgroup_mma_wait(0, deps=(p,) + dov_grad)[1:]
    release(memory.qk_inputs, position)
    return qk_grad, dov_grad, ds_sums, position + 1


@gluon.jit
def _over_boxes(
    state: gl.tuple,
    program: Program,
    fixed: gl.tuple,
    work: gl.tuple,
    members: gl.tensor,
    ME: gl.constexpr,
    cfg: gl.constexpr,
    MEASURES: gl.constexpr,
) -> tuple:
    """Take a tile through its boxes, for so many heads. `MEASURES` says whether to measure the sums of dS."""
    tile, runs, start = work
    schedule, group, own, rows = program.schedule, program.group, start.batch_head, start.rows
    batch, head = own[0], own[1]
    for member in range(members):
        first, first_full, end, boxes = member_runs(schedule, tile, runs, member, cfg)
        batch_head, mask = (
            (batch, head * group + member, own[2]) if cfg.rows_are_keys else own,
            run_mask(schedule, first, cfg),
        )
        for run in range(first, first_full):
            next_mask = run_mask(schedule, run + 1, cfg)
            state = _step(
                state,
                program,
                fixed,
                Where(batch_head, rows, run_origin(schedule, run, cfg)),
                mask,
                ME,
                cfg,
                False,
                MEASURES,
            )
            mask = next_mask
        if cfg.positional or MEASURES:
            for run in range(first_full, end):
                x, y, z = run_origin(schedule, run, cfg)
                for box in range(run_length(schedule, run, cfg)):
                    where = Where(batch_head, rows, (x, y, z + box * cfg.column_box[2]))
                    state = _step(state, program, fixed, where, None, ME, cfg, False, MEASURES)
        else:
            for _box in range(first_full - first, boxes):
                state = _step(state, program, fixed, Where(batch_head, rows, rows), None, ME, cfg, False, MEASURES)
    return state


@gluon.jit
def _without_mean(
    dq: gl.tuple,
    ds_sums: gl.tuple,
    row_stats: gl.tuple,
    program: Program,
    batch_head: gl.tuple,
    origin: gl.tuple,
    cfg: gl.constexpr,
) -> tuple:
    """Subtract from dQ what the rounding of dS has added of the keys' mean."""
    means, errors = program.stats.means, ds_error(ds_sums, row_stats[DS_SUM], cfg)
    result: gl.tuple = ()
    for which in gl.static_range(len(dq)):
        piece = dq[which]
        dims = which * cfg.qk_grad_pieces[0] + gl.arange(0, piece.shape[1], gl.SliceLayout(0, piece.type.layout))
        offsets = box_offsets(gl.arange(0, 64, gl.SliceLayout(1, piece.type.layout)), cfg.row_box)
        mean = load_means(means, means.query_sequences, batch_head, (origin, offsets, program.schedule.rows), dims, cfg)
        error = gl.convert_layout(errors, gl.SliceLayout(1, piece.type.layout), assert_trivial=True)
        result = result + (without_mean(piece, error, mean),)
    return result


@gluon.jit
def _remainders(sums: gl.tuple, HALF: gl.constexpr) -> tuple:
    result: gl.tuple = ()
    for which in gl.static_range(len(sums)):
        result = result + (sums[which] - sums[which].to(HALF),)
    return result


@gluon.jit
def _sum_gradients(
    program: Program,
    tile: gl.tensor,
    start: Where,
    counts: gl.tuple,
    is_large: gl.tensor,
    ME: gl.constexpr,
    cfg: gl.constexpr,
) -> tuple:
    """Return a tile's gradients, unscaled, and the pipelines' next position. `counts` are of tiles and of boxes."""
    memory, schedule, group, own, rows = program.memory, program.schedule, program.group, start.batch_head, start.rows
    turn, position, runs = counts[0], counts[1], tile_runs(schedule, tile, cfg)
    if cfg.rows_are_keys:
        row_stats, ds_sums = (), ()
    else:
        offsets = box_offsets(gl.arange(0, 64, gl.SliceLayout(1, product_layout(cfg.columns))), cfg.row_box)
        row_stats = load_statistics(program.stats, schedule, own, rows, offsets, schedule.rows)
        ds_sums = no_ds_sums(gl.zeros_like(row_stats[DS_SUM]), cfg)
    if cfg.column_grad:
        _center_keys(program, turn, (own[0], own[1] * group), rows, ME, cfg)
    else:
        wait_full(memory.rows, turn)
    state = zero_sums(cfg.qk_grad_pieces), zero_sums(cfg.dov_grad_pieces), ds_sums, position
    fixed = row_stats, position, is_large, (_held_rows(memory, 0, ME, cfg), _held_rows(memory, 1, ME, cfg))
    members = group if cfg.rows_are_keys else 1
    if cfg.measures_ds:  # One of the two loops is empty. Around a branch, ptxas would serialise the products.
        measured = gl.where(is_large, group, 0)
        state = _over_boxes(state, program, fixed, (tile, runs, start), measured, ME, cfg, True)
        members -= measured
    state = _over_boxes(state, program, fixed, (tile, runs, start), members, ME, cfg, False)
    if cfg.extras:
        for extra in range(0, program.score_mod.extras, cfg.columns):
            state = _step(state, program, fixed, Where(own, rows, (extra, extra, extra)), None, ME, cfg, True, False)
    qk_grad, dov_grad, ds_sums, position = state

    if cfg.publishes_late:
        _publish_step(memory, position - 1, fixed[1], ME, True)
    if not cfg.out_over_rows:
        release(memory.rows, turn)
    if cfg.column_grad:
        partial_dq = warpgroup_mma_wait(0, deps=(_start_partial_dq(memory, position - 1, ME, cfg),))
        release(memory.centered, turn)
        _put_partial_dq(memory, position - 1, partial_dq, ME, cfg)
        fence_async_shared()
        publish(memory.partial_dqs, 2 * (position - 1) + ME)
        wait_empty(memory.centered, turn + 1)  # The other warpgroup's dQ reads this one's keys and dS too.
    if not cfg.rows_are_keys:
        origin = stepped(tile_origin(schedule, tile, cfg), cfg.row_step, ME)
        qk_grad = _without_mean(qk_grad, ds_sums, row_stats, program, own, origin, cfg)
    return qk_grad, dov_grad, position


@gluon.jit
def _store_gradients(
    program: Program,
    grads: gl.tuple,
    tile: gl.tensor,
    batch: gl.tensor,
    head: gl.tensor,
    ME: gl.constexpr,
    cfg: gl.constexpr,
) -> None:
    descriptors, placements, memory, schedule = (
        program.descriptors,
        program.placements,
        program.memory,
        program.schedule,
    )
    origin, residue = stepped(tile_origin(schedule, tile, cfg), cfg.row_step, ME), tile_residue(schedule, tile, cfg)
    out, target = memory.out.index(ME), box_coordinates(origin, schedule.rows[2], cfg)
    if cfg.dov_grad:
        at = class_offset(placements.dov_grad, batch, head, residue)
        dov_grad = scaled(grads[1], program.score_mod.boost) if cfg.dropout else grads[1]
        store_box(dov_grad, cfg.dov_grad_pieces, out, descriptors.dov_grad, at, target)
    if cfg.qk_grad:
        at = class_offset(placements.qk_grad, batch, head, residue)
        qk_grad = scaled(grads[0], product_scale(program.score_mod, program.scale, cfg))
        if cfg.column_grad:  # Waiting for dV to leave would take as long as a step.
            BOXES: gl.constexpr = 2 * cfg.columns // cfg.width
            out = reinterpret(memory.ds.buffers, out.dtype, [2 * BOXES] + descriptors.qk_grad.block_shape, out.layout)
            out = out.index(ME * BOXES)
        store_box(qk_grad, cfg.qk_grad_pieces, out, descriptors.qk_grad, at, target, 1 if cfg.column_grad else 0)
        if cfg.with_remainder:
            store_box(_remainders(qk_grad, out.dtype), cfg.qk_grad_pieces, out, descriptors.dov_grad, at, target)


@gluon.jit
def _differentiate(whole: Program, ME: gl.constexpr, cfg: gl.constexpr) -> None:
    """Run a consumer warpgroup: take tiles from the queue, sum their gradients, and store them."""
    turn, summed, position, is_large = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0), has_row_max(whole.stats)
    tile, sequence, split_head = receive(whole.queue, turn)
    while tile >= 0:
        schedule, batch, head = enter(whole, tile, sequence, split_head, cfg)
        program, rows = with_schedule(whole, schedule), stepped(tile_origin(schedule, tile, cfg), cfg.row_step, ME)
        if has_steps(schedule, cfg):
            start = Where((batch, head, tile_residue(schedule, tile, cfg)), rows, rows)
            count = summed if cfg.skips_padding else turn
            qk_grad, dov_grad, position = _sum_gradients(program, tile, start, (count, position), is_large, ME, cfg)
            summed += 1
        else:
            qk_grad, dov_grad = zero_sums(cfg.qk_grad_pieces), zero_sums(cfg.dov_grad_pieces)
        _store_gradients(program, (qk_grad, dov_grad), tile, batch, split_head, ME, cfg)
        if cfg.out_over_rows:
            tma.store_wait(0)
            release(whole.memory.rows, turn)
        turn += 1
        tile, sequence, split_head = receive(whole.queue, turn)
    tma.store_wait(0)


@gluon.jit
def backward_kernel(
    row_qk: gl.base_value,
    row_dov: gl.base_value,
    qk_input: gl.base_value,
    dov_input: gl.base_value,
    qk_grad: gl.base_value,
    dov_grad: gl.base_value,
    column_grad: gl.base_value,
    at: gl.tuple,
    stats: Statistics,
    ds_sums: Operand,
    schedule: BlockSchedule,
    counter: gl.tensor,
    group: gl.tensor,
    copies: gl.tuple,
    scale: Scale,
    score_mod: gl.tuple,
    extra_key: gl.base_value,
    extra_value: gl.base_value,
    bias: gl.base_value,
    extra_placements: gl.tuple,
    bias_placement: gl.tuple,
    cfg: gl.constexpr,
) -> None:
    """Allocate shared memory and start the warps.

    There is a descriptor and a placement for every tensor, also for those that the pass leaves alone.
    """
    descriptors = Tensors(row_qk, row_dov, qk_input, dov_input, qk_grad, dov_grad, column_grad)
    placements = Tensors(at[0], at[1], at[2], at[3], at[4], at[5], at[6])
    queue = make_queue(4 if cfg.column_grad else cfg.warpgroups)
    extras = Extras((extra_key, extra_value), extra_placements) if cfg.extras else ()
    stream = make_stream(bias, bias_placement, cfg) if cfg.streamed >= 0 else ()
    memory = allocate(descriptors, cfg)
    program = Program(
        descriptors,
        placements,
        memory,
        queue,
        schedule,
        stats,
        ds_sums,
        group,
        copies,
        scale,
        score_mod,
        extras,
        stream,
    )
    fence_async_shared()
    if cfg.column_grad:
        gl.warp_specialize(
            [
                (_differentiate, (program, gl.constexpr(0), cfg)),
                (_differentiate, (program, gl.constexpr(1), cfg)),
                (load, (program, counter, cfg)),
                (write_partial_dqs, (program, gl.constexpr(0), cfg)),
                (write_partial_dqs, (program, gl.constexpr(1), cfg)),
            ],
            [4, 1, 1, 1],
            [232, 40, 40, 40],
        )
    elif cfg.warpgroups == 1:
        gl.warp_specialize(
            [(_differentiate, (program, gl.constexpr(0), cfg)), (load, (program, counter, cfg))],
            [1],
            [cfg.lone_producer_registers],
        )
    else:
        gl.warp_specialize(
            [
                (_differentiate, (program, gl.constexpr(0), cfg)),
                (_differentiate, (program, gl.constexpr(1), cfg)),
                (load, (program, counter, cfg)),
            ],
            [4, 1],
            [232 + 8 * cfg.in_turn, 40 - 16 * cfg.in_turn],
        )
