"""The computing warps' work for the gradients of keys and values, which are the rows. It follows the queries' pass."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ....._runtime.triton_compat import reinterpret
from ...common.bwd_preprocess import DELTA, OFFSET, ROW_MAX, has_row_max
from ...common.softmax import exponents
from .lines import PRODUCT, Own, add_weighted, await_batch_head, held_rows, line_of, own_lines, products, scores_of
from .state import DOV_INPUT, LINE, LINES, QK_INPUT, ROW_DOV, ROW_QK, Program, end_batch_head, next_batch_head, work_of


@gluon.jit
def _statistics(program: Program, line: gl.tensor, cfg: gl.constexpr) -> tuple:
    """Load the statistics of a line of queries, shaped to broadcast over its pairs."""
    buffers, numbers = program.pipeline.buffers, ()
    lines = reinterpret(buffers, gl.float32, [buffers.shape[0] * LINES, LINE], buffers.layout)
    for which in gl.static_range(cfg.statistics):
        loaded = lines.index(which * (cfg.stages * cfg.strips * LINES) + line).load(gl.SliceLayout(0, PRODUCT))
        numbers = numbers + (loaded[None, :],)
    return numbers


@gluon.jit
def _add_line(
    grads: gl.tuple,
    program: Program,
    rows: gl.tuple,
    line: gl.tensor,
    shift: gl.tensor,
    cfg: gl.constexpr,
    WITH_MAX: gl.constexpr,
) -> tuple:
    queries, out_grads = line_of(program, QK_INPUT, line, cfg), line_of(program, DOV_INPUT, line, cfg)
    numbers = _statistics(program, line, cfg)
    scores, row_max = scores_of(program, rows[0], queries, shift, cfg), numbers[ROW_MAX] if WITH_MAX else None
    p = gl.exp2(exponents(scores, row_max, numbers[OFFSET], program.scale, cfg.explicit))
    logit_grads = p * (products(rows[1], out_grads, None) + numbers[DELTA])
    value_grad = add_weighted(grads[1], p, out_grads)
    return add_weighted(grads[0], logit_grads, queries), value_grad


@gluon.jit
def _add_lines(
    program: Program, own: Own, stage: gl.tensor, first: gl.tensor, cfg: gl.constexpr, WITH_MAX: gl.constexpr
) -> tuple:
    zeros = gl.zeros([64, cfg.width], gl.float32, PRODUCT)
    rows, grads = (held_rows(program, ROW_QK, stage), held_rows(program, ROW_DOV, stage)), (zeros, zeros)
    for at in gl.static_range(cfg.usual_lines):
        grads = _add_line(grads, program, rows, first + at, own.shifts[at], cfg, WITH_MAX)
    for at in gl.static_range(cfg.usual_lines, cfg.most_lines):
        if at < own.count:
            grads = _add_line(grads, program, rows, first + at, own.shifts[at], cfg, WITH_MAX)
    return grads


@gluon.jit
def differentiate_keys(program: Program, cfg: gl.constexpr) -> None:
    work = work_of(program, cfg)
    own, is_large = own_lines(program, work, cfg), has_row_max(program.numbers)
    batch, head = work.first
    for turn in range(work.count):
        stage, first = await_batch_head(program, own, turn, cfg)
        if is_large:
            grads = _add_lines(program, own, stage, first, cfg, True)
        else:
            grads = _add_lines(program, own, stage, first, cfg, False)
        end_batch_head((grads[0] * program.scale.factor, grads[1]), program, work, turn, (batch, head), True)
        batch, head = next_batch_head(program, batch, head)
    tma.store_wait(0)
