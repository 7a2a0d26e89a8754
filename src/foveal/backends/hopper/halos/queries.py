"""The computing warps' work for the gradients of queries and of a table. It leaves the statistics for later passes.

A warp has all the pairs of its rows, so it takes their deltas from those, as `portable`'s refining pass would. That
spares reading the output, and its rounding.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ...gpu.centering import without_mean
from ...gpu.key_means import VECTOR, mean_start
from ...gpu.softmax import LOG2_E, advance_to, exponent_terms, exponents, folding_error
from ...gpu.statistics import DELTA, DS_SUM, OFFSET, ROW_MAX, SLOTS, in_slots, note_row_max, statistics_at
from ...gpu.walk import is_inside
from .lines import (
    PRODUCT,
    Own,
    add_rounded,
    add_weighted,
    await_slab,
    held_rows,
    line_of,
    own_lines,
    products,
    scores_of,
    tile_offsets,
)
from .state import CARRIER, ROW_CARRIER, ROW_SCORER, SCORER, Program, Work, end_slab, next_slab, work_of
from .sums import add_to_sums, start_sums, store_sums


@gluon.jit
def _fetched(program: Program, which: gl.constexpr, slot: gl.tensor, B: gl.constexpr) -> gl.tensor:
    return program.ring.buffers.index(which * B.stages + slot).load(gl.SliceLayout(1, PRODUCT))


@gluon.jit
def _logit_gradients(program: Program, own: Own, turn: gl.tensor, B: gl.constexpr) -> tuple:
    """Return those of each line times the rows' masses, the masses, the warp's first line, and the rows' statistics.

    Without a bias the weights are forward's, which cost an instruction less than probabilities. With one they are
    probabilities, as a table's gradient needs, and their mass is 1.
    """
    slot, first = await_slab(program, own, turn, B)
    queries, out_grads = held_rows(program, ROW_SCORER, slot), held_rows(program, ROW_CARRIER, slot)
    peak, log_sum = _fetched(program, ROW_MAX, slot, B), _fetched(program, OFFSET, slot, B)
    row_max, offset = exponent_terms(peak[:, None], log_sum[:, None], program.scale, B.explicit, True)
    kept, masses, moments = (), None, None
    for at in gl.static_range(B.most_lines):
        scores = scores_of(program, queries, line_of(program, SCORER, first + at, B), own.shifts[at], B)
        if B.explicit:
            weights = gl.exp2(exponents(scores, peak[:, None], (log_sum * -LOG2_E)[:, None], program.scale, True))
        else:
            weights = advance_to(scores, peak, peak, program.scale, False)[0]
        weight_grads = products(out_grads, line_of(program, CARRIER, first + at, B), None)
        masses = weights if at == 0 else masses + weights
        moments = weights * weight_grads if at == 0 else gl.fma(weights, weight_grads, moments)
        kept = kept + ((weights, weight_grads),)
    by_lse = gl.zeros_like(peak)
    if B.has_grad_lse:
        by_lse = gl.where(gl.sum(masses, 1) == 0.0, 0.0, _fetched(program, DELTA, slot, B))
    mass = (
        gl.full_like(peak, 1.0) if B.explicit else gl.exp2(gl.fma(log_sum, LOG2_E, folding_error(peak, program.scale)))
    )
    deltas, grads = (by_lse - gl.sum(moments, 1) * (1.0 / mass))[:, None], ()
    for at in gl.static_range(B.most_lines):
        grads = grads + (kept[at][0] * (kept[at][1] + deltas),)
    return grads, mass[:, None], first, (row_max, deltas, offset, by_lse[:, None])


@gluon.jit
def _store_statistics(numbers: gl.tuple, program: Program, work: Work, slab: gl.tuple) -> None:
    offsets, slots = tile_offsets(), gl.arange(0, 8, gl.SliceLayout(0, PRODUCT))[None, :]
    at = statistics_at(program.numbers.statistics, program.walk, slab, work.origin, offsets)[:, None]
    inside = is_inside(work.origin, offsets, program.walk.rows)[:, None]
    gl.store(at + slots, in_slots(numbers, slots), inside & (slots < SLOTS))
    note_row_max(program.numbers.statistics, numbers[ROW_MAX])


@gluon.jit
def _query_gradient(
    program: Program, logit_grads: gl.tuple, first: gl.tensor, ds_sum: gl.tensor, slab: gl.tuple, B: gl.constexpr
) -> gl.tensor:
    means, dims = program.numbers.statistics.means, gl.arange(0, B.width, gl.SliceLayout(0, PRODUCT))
    mean = gl.load(mean_start(means, slab[0], 0, slab[1]) + dims, dims < means.vectors * VECTOR, 0.0)[None, :]
    grad, error = gl.zeros([64, B.width], gl.float32, PRODUCT), (ds_sum * -1.0).broadcast_to([64, 8])
    for at in gl.static_range(B.most_lines):
        keys = line_of(program, SCORER, first + at, B)
        grad, error = add_weighted(grad, logit_grads[at], keys), add_rounded(error, logit_grads[at], keys.dtype)
    return without_mean(grad, gl.max(error, 1), mean)


@gluon.jit
def differentiate_queries(program: Program, B: gl.constexpr) -> None:
    work = work_of(program)
    own, sums = own_lines(program, work, B), start_sums(program, B) if B.for_table else ()
    batch, head = work.first
    for turn in range(work.count):
        logit_grads, mass, first, numbers = _logit_gradients(program, own, turn, B)
        grad = _query_gradient(program, logit_grads, first, numbers[DS_SUM] * mass, (batch, head), B)
        if B.for_table:
            sums = add_to_sums(sums, logit_grads)
        end_slab((grad * (program.scale.factor * (1.0 / mass)),), program, work, turn, (batch, head), True)
        _store_statistics(numbers, program, work, (batch, head, work.residue))
        batch, head = next_slab(program, batch, head)
    if B.for_table:
        store_sums(sums, program, work, own, B)
    tma.store_wait(0)
