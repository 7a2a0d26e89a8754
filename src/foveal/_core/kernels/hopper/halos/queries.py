"""The computing warps' work for the gradients of queries and of a table. It leaves the statistics for later passes.

A warp has all the pairs of its rows, so it takes their deltas from those, as `portable`'s refining pass would. That
spares reading the output, and its rounding.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ...common.block_schedule import is_inside
from ...common.bwd_preprocess import DELTA, DS_SUM, OFFSET, ROW_MAX, SLOTS, in_slots, note_row_max, statistics_at
from ...common.centering import without_mean
from ...common.key_means import VECTOR, mean_start
from ...common.softmax import LOG2_E, exponent_terms, exponents, folding_error, online_softmax_step_to
from .lines import (
    PRODUCT,
    Own,
    add_rounded,
    add_weighted,
    await_batch_head,
    held_rows,
    line_of,
    own_lines,
    products,
    scores_of,
    tile_offsets,
)
from .state import DOV_INPUT, QK_INPUT, ROW_DOV, ROW_QK, Program, Work, end_batch_head, next_batch_head, work_of
from .sums import add_to_sums, start_sums, store_sums


@gluon.jit
def _fetched(program: Program, which: gl.constexpr, stage: gl.tensor, cfg: gl.constexpr) -> gl.tensor:
    return program.pipeline.buffers.index(which * cfg.stages + stage).load(gl.SliceLayout(1, PRODUCT))


@gluon.jit
def _logit_gradients(program: Program, own: Own, turn: gl.tensor, cfg: gl.constexpr) -> tuple:
    """Return each line's dS times the rows' sums of P, those sums, the warp's first line, and the statistics.

    Without a bias P is unnormalised, as in forward, which saves an instruction. With one it is normalised, as a table's
    gradient needs, and its sums are 1.
    """
    stage, first = await_batch_head(program, own, turn, cfg)
    queries, out_grads = held_rows(program, ROW_QK, stage), held_rows(program, ROW_DOV, stage)
    row_max, log_sum = _fetched(program, ROW_MAX, stage, cfg), _fetched(program, OFFSET, stage, cfg)
    max_apart, offset = exponent_terms(row_max[:, None], log_sum[:, None], program.scale, cfg.explicit, True)
    kept, masses, moments = (), None, None
    for at in gl.static_range(cfg.most_lines):
        scores = scores_of(program, queries, line_of(program, QK_INPUT, first + at, cfg), own.shifts[at], cfg)
        if cfg.explicit:
            p = gl.exp2(exponents(scores, row_max[:, None], (log_sum * -LOG2_E)[:, None], program.scale, True))
        else:
            p = online_softmax_step_to(scores, row_max, row_max, program.scale, False)[0]
        dp = products(out_grads, line_of(program, DOV_INPUT, first + at, cfg), None)
        masses = p if at == 0 else masses + p
        moments = p * dp if at == 0 else gl.fma(p, dp, moments)
        kept = kept + ((p, dp),)
    by_lse = gl.zeros_like(row_max)
    if cfg.has_grad_lse:
        by_lse = gl.where(gl.sum(masses, 1) == 0.0, 0.0, _fetched(program, DELTA, stage, cfg))
    mass = (
        gl.full_like(row_max, 1.0)
        if cfg.explicit
        else gl.exp2(gl.fma(log_sum, LOG2_E, folding_error(row_max, program.scale)))
    )
    deltas, grads = (by_lse - gl.sum(moments, 1) * (1.0 / mass))[:, None], ()
    for at in gl.static_range(cfg.most_lines):
        grads = grads + (kept[at][0] * (kept[at][1] + deltas),)
    return grads, mass[:, None], first, (max_apart, deltas, offset, by_lse[:, None])


@gluon.jit
def _store_statistics(numbers: gl.tuple, program: Program, work: Work, batch_head: gl.tuple) -> None:
    offsets, slots = tile_offsets(), gl.arange(0, 8, gl.SliceLayout(0, PRODUCT))[None, :]
    at = statistics_at(program.numbers.statistics, program.schedule, batch_head, work.origin, offsets)[:, None]
    inside = is_inside(work.origin, offsets, program.schedule.rows)[:, None]
    gl.store(at + slots, in_slots(numbers, slots), inside & (slots < SLOTS))
    note_row_max(program.numbers.statistics, numbers[ROW_MAX])


@gluon.jit
def _load_mean(program: Program, batch: gl.tensor, head: gl.tensor, cfg: gl.constexpr) -> gl.tensor:
    means, dims = program.numbers.statistics.means, gl.arange(0, cfg.width, gl.SliceLayout(0, PRODUCT))
    return gl.load(mean_start(means, batch, 0, head) + dims, dims < means.vectors * VECTOR, 0.0)[None, :]


@gluon.jit
def _query_gradient(
    program: Program, logit_grads: gl.tuple, first: gl.tensor, ds_sum: gl.tensor, mean: gl.tensor, cfg: gl.constexpr
) -> gl.tensor:
    grad, error = gl.zeros([64, cfg.width], gl.float32, PRODUCT), (ds_sum * -1.0).broadcast_to([64, 8])
    for at in gl.static_range(cfg.most_lines):
        keys = line_of(program, QK_INPUT, first + at, cfg)
        grad, error = add_weighted(grad, logit_grads[at], keys), add_rounded(error, logit_grads[at], keys.dtype)
    return without_mean(grad, gl.max(error, 1), mean)


@gluon.jit
def differentiate_queries(program: Program, cfg: gl.constexpr) -> None:
    work = work_of(program, cfg)
    own, sums = own_lines(program, work, cfg), start_sums(program, cfg) if cfg.for_table else ()
    batch, head = work.first
    for turn in range(work.count):
        mean = _load_mean(program, batch, head, cfg)  # Loaded where it is used, it costs the pass 15%.
        logit_grads, mass, first, numbers = _logit_gradients(program, own, turn, cfg)
        grad = _query_gradient(program, logit_grads, first, numbers[DS_SUM] * mass, mean, cfg)
        if cfg.for_table:
            sums = add_to_sums(sums, logit_grads)
        end_batch_head((grad * (program.scale.factor * (1.0 / mass)),), program, work, turn, (batch, head), True)
        _store_statistics(numbers, program, work, (batch, head, work.residue))
        batch, head = next_batch_head(program, batch, head)
    if cfg.for_table:
        store_sums(sums, program, work, own, cfg)
    tma.store_wait(0)
