"""The computing warps' work in backward. Keys and then queries are the rows, and a pass writes its rows' gradients."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ...gpu.softmax import exponents
from ...gpu.statistics import DELTA, NORMALISER, OFFSET
from .lines import (
    PRODUCT,
    Own,
    add_weighted,
    await_slab,
    held_rows,
    line_of,
    line_pairs,
    own_lines,
    products,
    scores_of,
)
from .state import CARRIER, LINE, LINES, ROW_CARRIER, ROW_SCORER, SCORER, Program, Work, end_slab, next_slab, work_of


@gluon.jit
def _statistics(program: Program, place: gl.tensor, B: gl.constexpr) -> tuple:
    """Of the queries, to broadcast over a line's pairs. `place` is their line, or their slot if they are rows."""
    buffers, numbers = program.ring.buffers, ()
    for which in gl.static_range(B.statistics):
        if B.rows_are_keys:
            lines = buffers._reinterpret(gl.float32, [buffers.shape[0] * LINES, LINE], buffers.layout)
            line = lines.index(which * (B.stages * B.strips * LINES) + place)
            loaded = line.load(gl.SliceLayout(0, PRODUCT))[None, :]
        else:
            loaded = buffers.index(which * B.stages + place).load(gl.SliceLayout(1, PRODUCT))[:, None]
        numbers = numbers + (loaded,)
    return numbers


@gluon.jit
def _add_line(
    grads: gl.tuple, program: Program, rows: gl.tuple, line: gl.tensor, shift: gl.tensor, B: gl.constexpr
) -> tuple:
    """The gradients of the rows' scorers and of keys' carriers so far, and those of this line's logits."""
    scorer_grad, carrier_grad = grads
    scorers, carriers = line_of(program, SCORER, line, B), line_of(program, CARRIER, line, B)
    numbers = _statistics(program, line, B) if B.rows_are_keys else rows[2]
    scores, rest = scores_of(program, rows[0], scorers, shift, B), numbers[NORMALISER] if B.normalised else None
    weights = gl.exp2(exponents(scores, numbers[OFFSET], rest, program.scale, B.explicit))
    if B.rows_are_keys:
        logit_grads = weights * (products(rows[1], carriers, None) + numbers[DELTA])
        carrier_grad = add_weighted(carrier_grad, weights, carriers)
    else:
        logit_grads = weights * products(rows[1], carriers, numbers[DELTA].broadcast_to(weights.shape))
    return (add_weighted(scorer_grad, logit_grads, scorers), carrier_grad), logit_grads


@gluon.jit
def _own_sums(program: Program) -> gl.tensor:
    """`[entries of the table, rows]`"""
    return program.sums[0] + gl.program_id(0).to(gl.int64) * program.stage.table_size * 64


@gluon.jit
def _clear_sums(program: Program) -> None:
    """A row meets only some entries. Each slab's barriers order this before `_store_sums`."""
    size, along = program.stage.table_size * 64, gl.arange(0, 512, gl.BlockedLayout([4], [32], [4], [0]))
    for start in range(0, size, 512):
        gl.store(_own_sums(program) + start + along, 0.0, start + along < size)


@gluon.jit
def _store_sums(totals: gl.tuple, program: Program, work: Work, own: Own, B: gl.constexpr) -> None:
    rows = gl.arange(0, 64, gl.SliceLayout(1, PRODUCT))[:, None]
    for at in gl.static_range(B.most_lines):
        pairs = line_pairs(program, work, own.first + at, B)
        entries = pairs.key_place + program.stage.table_size // 2 - pairs.query_place
        counts = (own.shifts[at] != float("-inf")) & (entries >= 0) & (entries < program.stage.table_size)
        gl.store(_own_sums(program) + (entries * 64 + rows), totals[at], counts)


@gluon.jit
def differentiate(program: Program, B: gl.constexpr) -> None:
    work = work_of(program)
    own, zeros, totals = own_lines(program, work, B), gl.zeros([64, B.width], gl.float32, PRODUCT), ()
    for _line in gl.static_range(B.most_lines * B.for_table):
        totals = totals + (gl.zeros([64, LINE], gl.float32, PRODUCT),)
    if B.for_table:
        _clear_sums(program)
    batch, head = work.first
    for turn in range(work.count):
        slot, first = await_slab(program, own, turn, B)
        numbers = () if B.rows_are_keys else _statistics(program, slot, B)
        rows = held_rows(program, ROW_SCORER, slot), held_rows(program, ROW_CARRIER, slot), numbers
        grads, added = (zeros, zeros), ()
        for at in gl.static_range(B.usual_lines):
            grads, logit_grads = _add_line(grads, program, rows, first + at, own.shifts[at], B)
            if B.for_table:
                added = added + (totals[at] + logit_grads,)
        for at in gl.static_range(B.usual_lines, B.most_lines):
            if at < own.count:
                grads = _add_line(grads, program, rows, first + at, own.shifts[at], B)[0]
        totals, scaled = added, grads[0] * program.scale.factor
        end_slab((scaled, grads[1]) if B.rows_are_keys else (scaled,), program, work, turn, (batch, head), True)
        batch, head = next_slab(program, batch, head)
    if B.for_table:
        _store_sums(totals, program, work, own, B)
    tma.store_wait(0)
