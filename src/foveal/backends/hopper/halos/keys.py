"""The computing warps' work for the gradients of keys and values, which are the rows. It follows the queries' pass."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ...gpu.softmax import exponents
from ...gpu.statistics import DELTA, OFFSET, ROW_MAX, has_row_max
from ..names import reinterpret
from .lines import PRODUCT, Own, add_weighted, await_slab, held_rows, line_of, own_lines, products, scores_of
from .state import CARRIER, LINE, LINES, ROW_CARRIER, ROW_SCORER, SCORER, Program, end_slab, next_slab, work_of


@gluon.jit
def _statistics(program: Program, line: gl.tensor, B: gl.constexpr) -> tuple:
    """Of a line of queries, to broadcast over its pairs."""
    buffers, numbers = program.ring.buffers, ()
    lines = reinterpret(buffers, gl.float32, [buffers.shape[0] * LINES, LINE], buffers.layout)
    for which in gl.static_range(B.statistics):
        loaded = lines.index(which * (B.stages * B.strips * LINES) + line).load(gl.SliceLayout(0, PRODUCT))
        numbers = numbers + (loaded[None, :],)
    return numbers


@gluon.jit
def _add_line(
    grads: gl.tuple,
    program: Program,
    rows: gl.tuple,
    line: gl.tensor,
    shift: gl.tensor,
    B: gl.constexpr,
    WITH_MAX: gl.constexpr,
) -> tuple:
    queries, out_grads = line_of(program, SCORER, line, B), line_of(program, CARRIER, line, B)
    numbers = _statistics(program, line, B)
    scores, row_max = scores_of(program, rows[0], queries, shift, B), numbers[ROW_MAX] if WITH_MAX else None
    weights = gl.exp2(exponents(scores, row_max, numbers[OFFSET], program.scale, B.explicit))
    logit_grads = weights * (products(rows[1], out_grads, None) + numbers[DELTA])
    value_grad = add_weighted(grads[1], weights, out_grads)
    return add_weighted(grads[0], logit_grads, queries), value_grad


@gluon.jit
def _add_lines(
    program: Program, own: Own, slot: gl.tensor, first: gl.tensor, B: gl.constexpr, WITH_MAX: gl.constexpr
) -> tuple:
    zeros = gl.zeros([64, B.width], gl.float32, PRODUCT)
    rows, grads = (held_rows(program, ROW_SCORER, slot), held_rows(program, ROW_CARRIER, slot)), (zeros, zeros)
    for at in gl.static_range(B.usual_lines):
        grads = _add_line(grads, program, rows, first + at, own.shifts[at], B, WITH_MAX)
    for at in gl.static_range(B.usual_lines, B.most_lines):
        if at < own.count:
            grads = _add_line(grads, program, rows, first + at, own.shifts[at], B, WITH_MAX)
    return grads


@gluon.jit
def differentiate_keys(program: Program, B: gl.constexpr) -> None:
    work = work_of(program)
    own, is_large = own_lines(program, work, B), has_row_max(program.numbers)
    batch, head = work.first
    for turn in range(work.count):
        slot, first = await_slab(program, own, turn, B)
        if is_large:
            grads = _add_lines(program, own, slot, first, B, True)
        else:
            grads = _add_lines(program, own, slot, first, B, False)
        end_slab((grads[0] * program.scale.factor, grads[1]), program, work, turn, (batch, head), True)
        batch, head = next_slab(program, batch, head)
    tma.store_wait(0)
