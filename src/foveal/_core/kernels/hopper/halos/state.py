"""What the producer and the computing warps of a halo kernel share."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from ....._runtime import Buffer
from ....._runtime.triton_compat import barrier, tma_store
from ....planning import shared_halos
from ...common.block_schedule import class_offset, run_origin, tile_origin, tile_residue, tile_runs
from ...common.bwd_preprocess import Statistics
from ...common.device_tables import BlockSchedule
from ...common.operands import Operand
from ...common.softmax import Scale
from ...portable.mainloop import batch_head_range
from ..pipelines import Pipeline, as_matrix, release

ROW_BOX, STRIP = gl.constexpr(shared_halos.ROW_BOX), gl.constexpr(shared_halos.STRIP)
LINES, LINE = gl.constexpr(shared_halos.STRIP[1]), gl.constexpr(shared_halos.STRIP[2])
"""The lines of a strip, and the tokens of a line."""
ROW_QK, ROW_DOV, QK_INPUT, DOV_INPUT, RESULT = (gl.constexpr(place) for place in range(5))
"""Among the `Sides`."""


class Sides(NamedTuple):
    """One thing for each tensor. The rows of forward have no dO, and only keys have a second result.

    An unfused operation has one tensor of columns. Its rows stand both for an input and for the result.
    """

    row_qk: gl.base_value
    row_dov: gl.base_value
    qk_input: gl.base_value
    dov_input: gl.base_value
    result: gl.base_value
    second_result: gl.base_value


class Assignment(NamedTuple):
    """Of batch-heads to programs."""

    batch_heads: int
    """Per program, at most."""
    step: int
    """Between a program's batch-heads: 1, or the number of heads."""


class Sources(NamedTuple):
    """What the queries' pass makes the statistics of, and their room. The lse stands in for a missing gradient."""

    lse: Operand
    """Only its strides are used, which place the rows in `row_stats`."""
    row_stats: Buffer
    grad_lse: Operand
    statistics: Statistics


class Program(NamedTuple):
    descriptors: Sides
    placements: Sides
    buffers: Sides
    pipeline: Pipeline
    """A stage is all that one batch-head reads. The pipeline's own buffers hold the queries' `numbers`."""
    numbers: gl.tuple
    """`RowOutputs` in forward, `Sources` in the queries' pass, and the statistics in the keys'."""
    by_part: gl.tuple
    """For a table, the tensor of each program's sums of the logits' gradients. For a residual, its row's length in
    groups of eight channels. For an unfused operation, its `Slots`."""
    schedule: BlockSchedule
    assignment: Assignment
    scale: Scale
    score_mod: gl.tuple


class Work(NamedTuple):
    """A program's tile, and the batch-heads that it takes the tile through."""

    origin: gl.tuple
    residue: gl.tuple
    run: gl.tensor
    corner: gl.tuple
    """Of the halo."""
    first: gl.tuple
    """A batch entry and head."""
    count: gl.tensor


@gluon.jit
def work_of(program: Program, cfg: gl.constexpr) -> Work:
    schedule, step = program.schedule, program.assignment.step
    tile = gl.program_id(0) // step % schedule.tile_count
    first, count = batch_head_range(
        schedule, program.assignment, gl.program_id(0) % step, gl.program_id(0) // step // schedule.tile_count
    )
    run, batch_head = tile_runs(schedule, tile, cfg)[0], (first // schedule.heads, first % schedule.heads)
    return Work(
        tile_origin(schedule, tile, cfg),
        tile_residue(schedule, tile, cfg),
        run,
        run_origin(schedule, run, cfg),
        batch_head,
        count,
    )


@gluon.jit
def next_batch_head(program: Program, batch: gl.tensor, head: gl.tensor) -> tuple:
    head += program.assignment.step
    wraps = head >= program.schedule.heads
    return batch + wraps.to(gl.int32), gl.where(wraps, head - program.schedule.heads, head)


@gluon.jit
def line_origin(work: Work, line: gl.tensor) -> tuple:
    return work.corner[0], work.corner[1] + line, work.corner[2]


@gluon.jit
def end_batch_head(
    results: gl.tuple, program: Program, work: Work, turn: gl.tensor, batch_head: gl.tuple, EARLY: gl.constexpr
) -> None:
    """Start storing a batch-head's results, and release its stage.

    The release follows the writes, or with `EARLY` comes before them and after a further fence.
    """
    tma.store_wait(0)
    if EARLY:
        fence_async_shared()
        release(program.pipeline, turn)
    else:
        barrier()
    for which in gl.static_range(len(results)):
        as_matrix(program.buffers[RESULT + which].index(0)).store(results[which].to(program.buffers.result.dtype))
    fence_async_shared()
    if EARLY:
        barrier()
    else:
        release(program.pipeline, turn)
    for which in gl.static_range(len(results)):
        at = class_offset(program.placements[RESULT + which], batch_head[0], batch_head[1], work.residue)
        place = [at, work.origin[0], work.origin[1], work.origin[2], 0]
        tma_store(program.descriptors[RESULT + which], place, program.buffers[RESULT + which].index(0))
