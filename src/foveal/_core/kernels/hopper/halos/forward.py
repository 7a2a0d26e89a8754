"""The computing warps' work in forward."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ...common.block_schedule import is_inside, row_places
from ...common.saving import rounding_correction, store_row_stats
from ...common.softmax import finish, online_softmax_step_to
from ..residual import store_residual
from .lines import (
    PRODUCT,
    Own,
    add_rounded,
    add_weighted,
    await_batch_head,
    held_rows,
    line_of,
    own_lines,
    scores_of,
    tile_offsets,
)
from .state import DOV_INPUT, QK_INPUT, ROW_QK, Program, end_batch_head, next_batch_head, work_of


@gluon.jit
def _softmax(program: Program, own: Own, turn: gl.tensor, cfg: gl.constexpr) -> tuple:
    """Attend over a warp's lines. Return `acc`, the rows' maxima, and their sums of P before and after rounding."""
    stage, first = await_batch_head(program, own, turn, cfg)
    queries, scores, tops = held_rows(program, ROW_QK, stage), (), None
    for at in gl.static_range(cfg.most_lines):
        scores = scores + (
            scores_of(program, queries, line_of(program, QK_INPUT, first + at, cfg), own.shifts[at], cfg),
        )
        tops = scores[at] if at == 0 else gl.maximum(tops, scores[at])
    row_max = gl.max(tops, 1)
    acc, row_sums = gl.zeros([64, cfg.width], gl.float32, PRODUCT), None
    rounded_sums = gl.zeros([64, 8], gl.float32, PRODUCT)
    for at in gl.static_range(cfg.most_lines):
        p = online_softmax_step_to(scores[at], row_max, row_max, program.scale, cfg.explicit)[0]
        row_sums = p if at == 0 else row_sums + p
        if cfg.has_residual:
            rounded_sums = add_rounded(rounded_sums, p, queries.dtype)
        acc = add_weighted(acc, p, line_of(program, DOV_INPUT, first + at, cfg))
    return acc, row_max, gl.sum(row_sums, 1), gl.max(rounded_sums, 1)


@gluon.jit
def attend(program: Program, cfg: gl.constexpr) -> None:
    schedule, outputs, work = program.schedule, program.numbers, work_of(program, cfg)
    own, offsets = own_lines(program, work, cfg), tile_offsets()
    inside = is_inside(work.origin, offsets, schedule.rows)
    within, strides = row_places(outputs.lse, schedule, (0, 0, work.residue), work.origin, offsets), outputs.lse.strides
    batch, head = work.first
    for turn in range(work.count):
        acc, row_max, row_sum, rounded_sum = _softmax(program, own, turn, cfg)
        factor, lse = finish(row_max, row_sum, None, program.scale, cfg.explicit)
        end_batch_head((acc * factor[:, None],), program, work, turn, (batch, head), False)
        at = within + (batch * strides.batch + head * strides.head)
        gl.store(outputs.lse.data + at, lse, inside)
        if cfg.saves:
            store_row_stats(outputs, at, inside, (row_max, row_sum), program.scale, cfg.explicit, None)
        if cfg.has_residual:
            HALF: gl.constexpr = program.buffers.result.dtype
            precise = acc * (factor * rounding_correction(row_sum, rounded_sum, HALF))[:, None]
            store_residual(outputs.residual, precise, gl.where(inside, at.to(gl.int32), -1), program.by_part[0], HALF)
        batch, head = next_batch_head(program, batch, head)
    tma.store_wait(0)
