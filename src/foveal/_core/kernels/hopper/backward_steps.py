"""One step of the backward main loop, in a warpgroup: a box's P and dS, and their products."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ...._runtime.triton_compat import barrier
from ..common.block_schedule import (
    box_offsets,
    is_inside,
    row_places,
)
from ..common.bwd_preprocess import DELTA, DS_SUM, OFFSET, ROW_MAX
from ..common.centering import add_ds_sums, typical_square
from ..common.saving import to_half
from ..common.scores import are_kept, cap, hide_extras, through_cap, through_slope
from ..common.softmax import exponents
from .backward_state import Memory, Program, partial_dq_buffer
from .bwd_postprocess import evens_first
from .channels import (
    channels_of,
    piece_of,
    pieces_of,
    start_over_channels,
    start_over_tokens,
    zero_piece,
)
from .ds_sums import column_sums, through_slopes
from .masks import apply_mask, load_mask, product_layout
from .pipelines import (
    as_matrix,
    matrix_at,
    pieces_at,
    release,
    stage_of,
    wait_empty,
    wait_full,
)
from .ptx import pack, pinned, unpack, widen
from .score_mod import (
    Where,
    box_columns,
    box_modified,
    box_pairs,
    box_scores,
    box_words,
    release_bias,
)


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
def start_partial_dq(memory: Memory, position: gl.tensor, ME: gl.constexpr, cfg: gl.constexpr) -> gl.base_value:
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
def put_partial_dq(
    memory: Memory, position: gl.tensor, partial_dq: gl.tensor, ME: gl.constexpr, cfg: gl.constexpr
) -> None:
    """Store a partial dQ in shared memory, for its writer warp."""
    wait_empty(memory.partial_dqs, 2 * position + ME + cfg.is_tight)  # In a single buffer, the other's came last.
    channels_of(as_matrix(partial_dq_buffer(memory, ME)), 0, partial_dq.shape[1]).store(evens_first(partial_dq))


@gluon.jit
def publish_step(memory: Memory, position: gl.tensor, first: gl.tensor, ME: gl.constexpr, exists: gl.tensor) -> None:
    """Hand over what a step has stored: its dS and, unless it is the tile's `first`, the partial dQ before."""
    fence_async_shared()
    barrier()
    mbarrier.arrive(memory.ds.full.index(stage_of(memory.ds, position)), pred=exists)
    mbarrier.arrive(memory.partial_dqs.full.index(ME), pred=position - first > 0)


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
def step(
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
        publish_step(memory, position - 1, first_position, ME, position != first_position)
    pairs = box_pairs(score_mod, program.schedule, where, cfg, EXTRA)
    columns = box_columns(score_mod, program.schedule, where, cfg, EXTRA)
    if cfg.dropout:
        hashed = box_words(score_mod, program.schedule, where, cfg, EXTRA)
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
        survives = are_kept(score_mod, hashed)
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
        partial_dq = start_partial_dq(memory, position - 1, ME, cfg)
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
            put_partial_dq(memory, position - 1, partial_dq, ME, cfg)
        if not cfg.publishes_late:
            memory.ds.buffers.index(2 * ME + stage_of(memory.ds, position)).store(ds)
            publish_step(memory, position, first_position, ME, True)

    if cfg.qk_grad:
        qk_grad = warpgroup_mma_wait(0, deps=(operand,) + qk_grad)[1:]
    if cfg.dov_grad and not cfg.in_turn:
        dov_grad = warpgroup_mma_wait(0, deps=(p,) + dov_grad)[1:]
    release(memory.qk_inputs, position)
    return qk_grad, dov_grad, ds_sums, position + 1
