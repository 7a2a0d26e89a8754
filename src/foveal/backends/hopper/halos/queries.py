"""The computing warps' work for the gradients of queries and of a table. It leaves the statistics for later passes.

A warp has all the pairs of its rows, so it takes their deltas from those, as `portable`'s refining pass would. That
spares reading the output, and its rounding.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ...gpu.softmax import exponent_offset
from ...gpu.statistics import DELTA, NORMALISER, OFFSET, statistics_at
from ...gpu.walk import is_inside
from .lines import (
    PRODUCT,
    Own,
    add_weighted,
    await_slab,
    held_rows,
    line_of,
    own_lines,
    products,
    tile_offsets,
    weights_of,
)
from .state import CARRIER, ROW_CARRIER, ROW_SCORER, SCORER, Program, Work, end_slab, next_slab, work_of
from .sums import add_to_sums, start_sums, store_sums


@gluon.jit
def _fetched(program: Program, which: gl.constexpr, slot: gl.tensor, B: gl.constexpr) -> gl.tensor:
    return program.ring.buffers.index(which * B.stages + slot).load(gl.SliceLayout(1, PRODUCT))[:, None]


@gluon.jit
def _first_statistics(program: Program, slot: gl.tensor, B: gl.constexpr) -> tuple:
    """Of the rows, to broadcast over a line's pairs. The deltas hold only the lse's gradient."""
    lse = _fetched(program, OFFSET, slot, B)
    blind = lse == float("-inf")
    by_lse = gl.where(blind, 0.0, _fetched(program, DELTA, slot, B)) if B.has_grad_lse else gl.zeros_like(lse)
    numbers = gl.where(blind, 0.0, exponent_offset(lse, B.explicit)), by_lse
    if B.normalised:
        normaliser = _fetched(program, NORMALISER, slot, B)  # `gl.log2` would take 25 instructions.
        log = gl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [normaliser], gl.float32, True, 1)
        numbers = numbers + (log, by_lse)
    return numbers


@gluon.jit
def _logit_gradients(program: Program, own: Own, turn: gl.tensor, B: gl.constexpr) -> tuple:
    """Those of each line, the warp's first line, and the rows' statistics."""
    slot, first = await_slab(program, own, turn, B)
    queries, out_grads = held_rows(program, ROW_SCORER, slot), held_rows(program, ROW_CARRIER, slot)
    numbers, kept, masses, moments = _first_statistics(program, slot, B), (), None, None
    for at in gl.static_range(B.most_lines):
        weights = weights_of(program, queries, line_of(program, SCORER, first + at, B), own.shifts[at], numbers, B)
        weight_grads = products(out_grads, line_of(program, CARRIER, first + at, B), None)
        masses = weights if at == 0 else masses + weights
        moments = weights * weight_grads if at == 0 else gl.fma(weights, weight_grads, moments)
        kept = kept + ((weights, weight_grads),)
    mean = gl.sum(moments, 1)[:, None]
    if not B.normalised:  # By the lse's rounding, the weights miss a sum of 1.
        mass = gl.sum(masses, 1)[:, None]
        mean /= gl.where(mass == 0.0, 1.0, mass)
    deltas, grads = numbers[DELTA] - mean, ()
    for at in gl.static_range(B.most_lines):
        grads = grads + (kept[at][0] * (kept[at][1] + deltas),)
    return grads, first, (numbers[OFFSET], deltas) + numbers[2:]


@gluon.jit
def _store_statistics(numbers: gl.tuple, program: Program, work: Work, slab: gl.tuple, B: gl.constexpr) -> None:
    offsets, slots, values = tile_offsets(), gl.arange(0, 8, gl.SliceLayout(0, PRODUCT))[None, :], numbers[0]
    for which in gl.static_range(1, len(numbers)):
        values = gl.where(slots == which, numbers[which], values)
    at = statistics_at(program.numbers.statistics, program.walk, slab, work.origin, offsets, B)[:, None]
    gl.store(at + slots, values, is_inside(work.origin, offsets, program.walk.rows)[:, None] & (slots < len(numbers)))


@gluon.jit
def differentiate_queries(program: Program, B: gl.constexpr) -> None:
    work = work_of(program)
    own, sums = own_lines(program, work, B), start_sums(program, B) if B.for_table else ()
    batch, head = work.first
    for turn in range(work.count):
        logit_grads, first, numbers = _logit_gradients(program, own, turn, B)
        grad = gl.zeros([64, B.width], gl.float32, PRODUCT)
        for at in gl.static_range(B.most_lines):
            grad = add_weighted(grad, logit_grads[at], line_of(program, SCORER, first + at, B))
        if B.for_table:
            sums = add_to_sums(sums, logit_grads)
        end_slab((grad * program.scale.factor,), program, work, turn, (batch, head), True)
        _store_statistics(numbers, program, work, (batch, head, work.residue), B)
        batch, head = next_slab(program, batch, head)
    if B.for_table:
        store_sums(sums, program, work, own, B)
    tma.store_wait(0)
