"""One step of the forward main loop, in a warpgroup. A box's P is multiplied with its V in the next box's step."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from ..common.device_tables import BlockSchedule
from ..common.scores import cap, hide_extras
from ..common.softmax import Scale, online_softmax_step
from .channels import per_row, scaled, start_over_channels, start_over_tokens, zero_sums
from .masks import apply_mask, load_mask, product_layout
from .pipelines import Pipeline, matrix_at, pieces_at, release, release_both, wait_full
from .ptx import keep_packed, pack, paired, pinned, unpack
from .score_mod import Where, box_columns, box_modified, box_pairs, box_scores, box_survivors, check_box, release_bias
from .softmax import SoftmaxState, add_rounded, halves_of, initial_row_max, lazy_softmax_step, thread_sums, weigh_half


class Four(NamedTuple):
    """One thing for each tensor."""

    query: gl.base_value
    key: gl.base_value
    value: gl.base_value
    out: gl.base_value


class Program(NamedTuple):
    descriptors: Four
    placements: Four
    pipelines: Four
    """The output has plain buffers."""
    queue: Pipeline
    schedule: BlockSchedule
    outputs: gl.tuple
    """`RowOutputs`, or `Partials` if the pass is split."""
    vectors: gl.tensor
    """The values' head dim, in groups of eight."""
    scale: Scale
    score_mod: gl.tuple
    extras: gl.tuple
    stream: gl.tuple
    """An `Extras` and a `Stream`, each empty if the pass has none."""


@gluon.jit
def _start_qk(queries: gl.tuple, keys: Pipeline, position: gl.tensor, cfg: gl.constexpr) -> gl.base_value:
    PRODUCT: gl.constexpr = product_layout(cfg.columns)
    rows: gl.tuple = () if cfg.query_in_registers else queries
    for which in gl.static_range(len(queries) if cfg.query_in_registers else 0):
        rows = rows + (unpack(queries[which], keys.buffers.dtype, PRODUCT),)
    unused = gl.zeros([64, cfg.columns], gl.float32, PRODUCT)
    return start_over_channels(rows, pieces_at(keys, position, cfg.pieces), unused, False)


@gluon.jit
def start_pv(
    p: gl.tensor, acc: gl.tuple, values: Pipeline, position: gl.tensor, cfg: gl.constexpr, FIRST: gl.constexpr = 0
) -> tuple:
    """Start `acc += P @ V` for the box before `position`, or its keys from `FIRST` on that the packed `p` holds.

    P is the second result, and must outlast the product.
    """
    KEYS: gl.constexpr = 2 * p.shape[1]
    p, box = unpack(p, values.buffers.dtype, product_layout(cfg.value_pieces[0])), matrix_at(values, position - 1)
    return start_over_tokens(p, box if cfg.columns == KEYS else box.slice(FIRST, KEYS), acc, cfg.value_pieces), p


@gluon.jit
def rounding_with_last(softmax: SoftmaxState, values: Pipeline, cfg: gl.constexpr) -> gl.tensor:
    """Return `softmax.rounding`, complete. Without lazy rescaling, it lacks the last box's rounded P.

    That is added a step late, while the warpgroup waits for products.
    """
    rounding = softmax.rounding
    return add_rounded(rounding, softmax.p, values.buffers.dtype) if cfg.saves and not cfg.lazy_rescale else rounding


@gluon.jit
def _scores(
    qk: gl.tensor,
    program: Program,
    where: Where,
    position: gl.tensor,
    words: gl.tensor,
    columns: gl.tuple,
    ME: gl.constexpr,
    cfg: gl.constexpr,
    EXTRA: gl.constexpr,
) -> gl.tensor:
    """Apply the score mod and the mask to `qk`."""
    score_mod = program.score_mod
    pairs = box_pairs(score_mod, program.schedule, where, cfg, EXTRA)
    scores = box_scores(
        cap(qk, score_mod, cfg), score_mod, program.scale, pairs, program.stream, position, ME, cfg, EXTRA
    )
    release_bias(program.stream, position, ME, cfg)
    scores = box_modified(scores, score_mod, pairs, columns, cfg, EXTRA, True)[0]
    if words is not None:
        scores = apply_mask(scores, words)
    return hide_extras(scores, score_mod, pairs, cfg) if EXTRA else scores


@gluon.jit
def _survivors(p: gl.tensor, program: Program, where: Where, cfg: gl.constexpr, EXTRA: gl.constexpr) -> gl.tensor:
    return gl.where(box_survivors(program.score_mod, program.schedule, where, cfg, EXTRA), p, 0.0) if cfg.dropout else p


@gluon.jit
def start_first_qk(pipelines: Four, positions: gl.tuple, exists: gl.tensor, cfg: gl.constexpr) -> tuple:
    """Return a tile's queries, and start their product with its first keys. `positions` are the query's and the key's.

    After the last tile it multiplies stale buffers, since ptxas would serialise the products around a branch.
    """
    wait_full(pipelines.query, positions[0], exists)
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, product_layout(cfg.columns), 2)
    pieces = pieces_at(pipelines.query, positions[0], cfg.pieces)
    queries: gl.tuple = ()
    for which in gl.static_range(len(pieces)):
        queries = queries + (paired(pieces[which].load(OPERAND)) if cfg.query_in_registers else pieces[which],)
    wait_full(pipelines.key, positions[1], exists)
    return queries, _start_qk(queries, pipelines.key, positions[1], cfg)


@gluon.jit
def finish_first_qk(
    qk: gl.base_value, pipelines: Four, positions: gl.tuple, exists: gl.tensor, cfg: gl.constexpr
) -> gl.tensor:
    if cfg.values_ahead:
        wait_full(pipelines.value, positions[1], exists)
    qk = warpgroup_mma_wait(0, deps=(qk,))
    if cfg.query_in_registers:  # Only their first use shows that the loads are over: see `release`.
        release_both(pipelines.key, positions[1], pipelines.query, positions[0])
    else:
        release(pipelines.key, positions[1])
    return qk


@gluon.jit
def first_step(
    qk: gl.tensor,
    program: Program,
    where: Where,
    mask: gl.tuple,
    position: gl.tensor,
    ME: gl.constexpr,
    cfg: gl.constexpr,
) -> tuple:
    """Start the softmax with a tile's first box. `mask` is the mask's words, and whether they hide anything."""
    HALF: gl.constexpr = program.pipelines.value.buffers.dtype
    columns = box_columns(program.score_mod, program.schedule, where, cfg, False)
    scores = _scores(qk, program, where, position, None, columns, ME, cfg, False)
    if mask[1]:
        scores = apply_mask(scores, mask[0])
    check_box(scores, program.score_mod, program.schedule, where, cfg)
    p, row_max, _shrink = online_softmax_step(scores, initial_row_max(scores), program.scale, cfg.explicit)
    survivors, row_sums = _survivors(p, program, where, cfg, False), thread_sums(p)
    packed, rounding = pack(survivors, HALF), thread_sums(survivors) * -1.0
    if cfg.saves and cfg.lazy_rescale:
        rounding = add_rounded(rounding, packed, HALF)
    acc, excess = zero_sums(cfg.value_pieces), gl.zeros_like(row_sums)
    return SoftmaxState(acc, packed, row_max, row_sums, excess, rounding), position + 1


@gluon.jit
def step(
    state: gl.tuple,
    queries: gl.tuple,
    program: Program,
    where: Where,
    mask: gl.tensor,
    ME: gl.constexpr,
    cfg: gl.constexpr,
    EXTRA: gl.constexpr,
) -> tuple:
    """Add one more box to the softmax. `mask` is None for a box that needs none."""
    softmax, position = state
    keys, values, row_max, row_sums = program.pipelines.key, program.pipelines.value, softmax.row_max, softmax.row_sums
    words = None if mask is None else load_mask(program.schedule, mask, ME, cfg)
    columns = box_columns(program.score_mod, program.schedule, where, cfg, EXTRA)
    HALF: gl.constexpr = keys.buffers.dtype
    if cfg.lazy_rescale:
        if not cfg.values_ahead:
            wait_full(values, position - 1)
        parts: gl.tuple = halves_of(softmax.p) if cfg.halves_pv else (softmax.p,)
        acc, previous = start_pv(parts[0], softmax.acc, values, position, cfg)
        wait_full(keys, position)
        qk = _start_qk(queries, keys, position, cfg)
        if cfg.halves_pv:
            acc, late = start_pv(parts[1], acc, values, position, cfg, cfg.columns // 2)
            qk, previous = warpgroup_mma_wait(1, deps=(qk, previous))[0], late
            scores = _scores(qk, program, where, position, words, columns, ME, cfg, EXTRA)
            check_box(scores, program.score_mod, program.schedule, where, cfg)
            first = weigh_half(scores, 0, softmax, program.scale, cfg.explicit, HALF)
            # ptxas hoists the wait for the sums above the exponentials, unless a branch stands between.
            wait_full(values, position if cfg.values_ahead else position - 1)
            acc = warpgroup_mma_wait(0, deps=(previous,) + acc)[1:]
        else:
            if cfg.values_ahead:
                wait_full(values, position)
            done = warpgroup_mma_wait(0, deps=(qk, previous) + acc)
            qk, acc = done[0], done[2:]
        if cfg.frees_together:
            release(keys, position)
        else:
            release_both(keys, position, values, position - 1)
        if not cfg.halves_pv:
            scores = _scores(qk, program, where, position, words, columns, ME, cfg, EXTRA)
            check_box(scores, program.score_mod, program.schedule, where, cfg)
            first = weigh_half(scores, 0, softmax, program.scale, cfg.explicit, HALF)
        before = SoftmaxState(acc, softmax.p, row_max, row_sums, softmax.excess, softmax.rounding)
        softmax = lazy_softmax_step(scores, first, before, program.scale, cfg.explicit, HALF)
        if cfg.dropout:
            kept = keep_packed(softmax.p, box_survivors(program.score_mod, program.schedule, where, cfg, EXTRA))
            softmax = SoftmaxState(
                softmax.acc, kept, softmax.row_max, softmax.row_sums, softmax.excess, softmax.rounding
            )
    else:  # Any other starts under this warpgroup's own sums.
        wait_full(keys, position)
        wait_full(values, position - 1)
        qk = _start_qk(queries, keys, position, cfg)
        acc, previous = start_pv(softmax.p, softmax.acc, values, position, cfg)
        rounding = rounding_with_last(softmax, values, cfg)
        if cfg.saves:  # ptxas hoists the wait for the products above that work, unless a branch stands between.
            wait_full(keys, position)
        qk = warpgroup_mma_wait(len(cfg.value_pieces), deps=(qk,))
        release(keys, position)
        scores = _scores(qk, program, where, position, words, columns, ME, cfg, EXTRA)
        check_box(scores, program.score_mod, program.schedule, where, cfg)
        p, row_max, acc_scale = online_softmax_step(scores, row_max, program.scale, cfg.explicit)
        used = _survivors(p, program, where, cfg, EXTRA)
        rounding = gl.fma(rounding, per_row(acc_scale, rounding), thread_sums(used) * -1.0)
        # ptxas hoists the wait for the sums above the exponentials, unless a branch that needs them stands between.
        row_sums = pinned(gl.fma(row_sums, per_row(acc_scale, row_sums), thread_sums(p)))
        wait_full(values, position - 1)
        acc = warpgroup_mma_wait(0, deps=(previous,) + acc)[1:]
        release(values, position - 1)
        softmax = SoftmaxState(
            scaled(acc, acc_scale),
            pack(used, HALF),
            row_max,
            row_sums,
            softmax.excess,
            rounding,
        )
    return softmax, position + 1
