"""The warp that reads each batch-head's rows and halo."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ....._runtime.triton_compat import copy_to_shared, tma_load
from ...common.block_schedule import box_offsets, class_offset, class_steps, is_inside, row_places
from ...common.bwd_preprocess import DELTA, OFFSET, ROW_MAX, statistics_at
from ..pipelines import stage_of, wait_empty
from .state import LINES, QK_INPUT, ROW_BOX, STRIP, Program, Work, line_origin, next_batch_head, work_of

_LANES = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))


@gluon.jit
def _fetch_statistics(program: Program, work: Work, stage: gl.tensor, batch_head: gl.tuple, cfg: gl.constexpr) -> None:
    """Start loading the statistics of the halo's queries, with 0 for padding."""
    pipeline, schedule, stats = program.pipeline, program.schedule, program.numbers
    origin, offsets = work.corner, box_offsets(gl.arange(0, pipeline.buffers.shape[1], _LANES), STRIP)
    at = statistics_at(stats, schedule, batch_head, origin, offsets)
    for strip in gl.static_range(cfg.strips):
        inside = is_inside((origin[0], origin[1] + strip * LINES, origin[2]), offsets, schedule.columns)
        for which in gl.static_range(cfg.statistics):
            buffer = pipeline.buffers.index((which * cfg.stages + stage) * cfg.strips + strip)
            copy_to_shared(buffer, at + which, inside)
        at += LINES * class_steps(stats.strides, schedule)[1]


@gluon.jit
def _fetch_sources(program: Program, work: Work, stage: gl.tensor, batch_head: gl.tuple, cfg: gl.constexpr) -> None:
    """Start loading what forward saved for the tile's queries, with 0 for padding."""
    buffers, schedule, sources = program.pipeline.buffers, program.schedule, program.numbers
    offsets, strides = box_offsets(gl.arange(0, buffers.shape[1], _LANES), ROW_BOX), sources.lse.strides
    inside = is_inside(work.origin, offsets, schedule.rows)
    at = row_places(sources.lse, schedule, (0, 0, batch_head[2]), work.origin, offsets)
    at += batch_head[0] * strides.batch + batch_head[1] * strides.head
    copy_to_shared(buffers.index(ROW_MAX * cfg.stages + stage), sources.row_stats + 2 * at, inside)
    copy_to_shared(buffers.index(OFFSET * cfg.stages + stage), sources.row_stats + 2 * at + 1, inside)
    if cfg.has_grad_lse:
        grads = sources.grad_lse.data + row_places(sources.grad_lse, schedule, batch_head, work.origin, offsets)
        copy_to_shared(buffers.index(DELTA * cfg.stages + stage), grads, inside)


@gluon.jit
def _fetch(
    program: Program, SIDE: gl.constexpr, batch_head: gl.tuple, origin: gl.tuple, stage: gl.tensor, place: gl.tensor
) -> None:
    at = class_offset(program.placements[SIDE], batch_head[0], batch_head[1], batch_head[2])
    full, buffer = program.pipeline.full.index(stage), program.buffers[SIDE].index(place)
    tma_load(program.descriptors[SIDE], [at, origin[0], origin[1], origin[2], 0], full, buffer)


@gluon.jit
def load(program: Program, cfg: gl.constexpr) -> None:
    pipeline, work = program.pipeline, work_of(program, cfg)
    batch, head = work.first
    for turn in range(work.count):
        batch_head, stage = (batch, head, work.residue), stage_of(pipeline, turn)
        wait_empty(pipeline, turn)
        if cfg.statistics > 0:
            if cfg.rows_are_keys:
                _fetch_statistics(program, work, stage, batch_head, cfg)
            else:
                _fetch_sources(program, work, stage, batch_head, cfg)
            async_copy.mbarrier_arrive(pipeline.full.index(stage), increment_count=False)  # Once they have landed.
        mbarrier.expect(pipeline.full.index(stage), cfg.stage_bytes)
        for side in gl.static_range(cfg.row_tensors):
            _fetch(program, side, batch_head, work.origin, stage, stage)
        for side in gl.static_range(QK_INPUT, QK_INPUT + cfg.column_tensors):
            for strip in gl.static_range(cfg.strips):
                _fetch(program, side, batch_head, line_origin(work, strip * LINES), stage, stage * cfg.strips + strip)
        batch, head = next_batch_head(program, batch, head)
