"""The computing warps' work in forward."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ...gpu.saving import rounding_correction, store_row_stats
from ...gpu.softmax import advance_to, finish
from ...gpu.walk import is_inside, row_places
from ..residual import store_residual
from .lines import (
    PRODUCT,
    Own,
    add_rounded,
    add_weighted,
    await_slab,
    held_rows,
    line_of,
    own_lines,
    scores_of,
    tile_offsets,
)
from .state import CARRIER, ROW_SCORER, SCORER, Program, end_slab, next_slab, work_of


@gluon.jit
def _softmax(program: Program, own: Own, turn: gl.tensor, B: gl.constexpr) -> tuple:
    """The rows' weighted sums, peaks, total weights, and totals of the rounded weights."""
    slot, first = await_slab(program, own, turn, B)
    queries, scores, tops = held_rows(program, ROW_SCORER, slot), (), None
    for at in gl.static_range(B.most_lines):
        scores = scores + (scores_of(program, queries, line_of(program, SCORER, first + at, B), own.shifts[at], B),)
        tops = scores[at] if at == 0 else gl.maximum(tops, scores[at])
    peak = gl.max(tops, 1)
    sums, totals = gl.zeros([64, B.width], gl.float32, PRODUCT), None
    rounded_totals = gl.zeros([64, 8], gl.float32, PRODUCT)
    for at in gl.static_range(B.most_lines):
        weights = advance_to(scores[at], peak, peak, program.scale, B.explicit)[0]
        totals = weights if at == 0 else totals + weights
        if B.has_residual:
            rounded_totals = add_rounded(rounded_totals, weights, queries.dtype)
        sums = add_weighted(sums, weights, line_of(program, CARRIER, first + at, B))
    return sums, peak, gl.sum(totals, 1), gl.max(rounded_totals, 1)


@gluon.jit
def attend(program: Program, B: gl.constexpr) -> None:
    walk, outputs, work = program.walk, program.numbers, work_of(program)
    own, offsets = own_lines(program, work, B), tile_offsets()
    inside = is_inside(work.origin, offsets, walk.rows)
    within, strides = row_places(outputs.lse, walk, (0, 0, work.residue), work.origin, offsets), outputs.lse.strides
    batch, head = work.first
    for turn in range(work.count):
        sums, peak, total, rounded_total = _softmax(program, own, turn, B)
        factor, lse = finish(peak, total, None, program.scale, B.explicit)
        end_slab((sums * factor[:, None],), program, work, turn, (batch, head), False)
        at = within + (batch * strides.batch + head * strides.head)
        gl.store(outputs.lse.data + at, lse, inside)
        if B.saves:
            store_row_stats(outputs, at, inside, (peak, total), program.scale, B.explicit, None)
        if B.has_residual:
            HALF: gl.constexpr = program.buffers.result.dtype
            precise = sums * (factor * rounding_correction(total, rounded_total, HALF))[:, None]
            store_residual(outputs.residual, precise, gl.where(inside, at.to(gl.int32), -1), program.sums[0], HALF)
        batch, head = next_slab(program, batch, head)
    tma.store_wait(0)
