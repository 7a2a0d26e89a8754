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
    tma,
    warpgroup_mma_wait,
)

from ...._runtime.triton_compat import barrier, reinterpret
from ..common.block_schedule import (
    box_offsets,
    class_offset,
    member_runs,
    run_length,
    run_mask,
    run_origin,
    tile_origin,
    tile_residue,
    tile_runs,
)
from ..common.bwd_preprocess import DS_SUM, Statistics, has_row_max, load_statistics
from ..common.centering import ds_error, load_means, no_ds_sums, without_mean
from ..common.device_tables import BlockSchedule
from ..common.operands import Operand
from ..common.scores import product_scale
from ..common.softmax import Scale
from .backward_producer import load, write_partial_dqs
from .backward_state import Memory, Program, Tensors, allocate, enter, has_steps, with_schedule
from .backward_steps import publish_step, put_partial_dq, start_partial_dq, step
from .channels import (
    pieces_of,
    scaled,
    zero_sums,
)
from .descriptors import box_coordinates
from .masks import product_layout
from .pipelines import (
    as_matrix,
    publish,
    release,
    stepped,
    store_box,
    wait_empty,
    wait_full,
)
from .ptx import half_difference
from .score_mod import (
    Extras,
    Where,
    make_stream,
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
            state = step(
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
                    state = step(state, program, fixed, where, None, ME, cfg, False, MEASURES)
        else:
            for _box in range(first_full - first, boxes):
                state = step(state, program, fixed, Where(batch_head, rows, rows), None, ME, cfg, False, MEASURES)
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
            state = step(state, program, fixed, Where(own, rows, (extra, extra, extra)), None, ME, cfg, True, False)
    qk_grad, dov_grad, ds_sums, position = state

    if cfg.publishes_late:
        publish_step(memory, position - 1, fixed[1], ME, True)
    if not cfg.out_over_rows:
        release(memory.rows, turn)
    if cfg.column_grad:
        partial_dq = warpgroup_mma_wait(0, deps=(start_partial_dq(memory, position - 1, ME, cfg),))
        release(memory.centered, turn)
        put_partial_dq(memory, position - 1, partial_dq, ME, cfg)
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
