"""What the loader and the computing warps of a halo kernel share."""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from ....planning import shared_halos
from ...gpu.operands import Operand
from ...gpu.resident import Walk
from ...gpu.softmax import Scale
from ...gpu.statistics import Statistics
from ...gpu.walk import class_offset, run_origin, tile_origin, tile_residue, tile_runs
from ...portable.walking import slab_range
from ..names import barrier, tma_store
from ..rings import Ring, as_matrix, release

ROW_BOX, STRIP = gl.constexpr(shared_halos.ROW_BOX), gl.constexpr(shared_halos.STRIP)
LINES, LINE = gl.constexpr(shared_halos.STRIP[1]), gl.constexpr(shared_halos.STRIP[2])
"""The lines of a strip, and the tokens of a line."""
ROW_SCORER, ROW_CARRIER, SCORER, CARRIER, RESULT = (gl.constexpr(place) for place in range(5))
"""Among the `Sides`."""


class Sides(NamedTuple):
    """One thing for each tensor. The rows of forward have no carrier, and only keys have a second result."""

    row_scorer: gl.base_value
    row_carrier: gl.base_value
    scorer: gl.base_value
    carrier: gl.base_value
    result: gl.base_value
    second_result: gl.base_value


class Deal(NamedTuple):
    """Of slabs to programs."""

    slabs: int
    """Per program, at most."""
    step: int
    """Between a program's slabs: 1, or the number of heads."""


class Sources(NamedTuple):
    """What the queries' pass makes the statistics of, and their room. The lse stands in for a missing gradient."""

    lse: Operand
    """Only its strides are used, which place the rows in `row_stats`."""
    row_stats: Tensor
    grad_lse: Operand
    statistics: Statistics


class Program(NamedTuple):
    descriptors: Sides
    placements: Sides
    buffers: Sides
    ring: Ring
    """A slot is all that one slab reads. The ring's own buffers hold the queries' `numbers`."""
    numbers: gl.tuple
    """`RowOutputs` in forward, `Sources` in the queries' pass, and the statistics in the keys'."""
    sums: gl.tuple
    """For a table, the tensor of each program's sums of the logits' gradients. For a residual, its row's length in
    groups of eight channels."""
    walk: Walk
    deal: Deal
    scale: Scale
    stage: gl.tuple


class Work(NamedTuple):
    """A program's tile, and the slabs that it takes the tile through."""

    origin: gl.tuple
    residue: gl.tuple
    run: gl.tensor
    corner: gl.tuple
    """Of the halo."""
    first: gl.tuple
    """A batch entry and head."""
    count: gl.tensor


@gluon.jit
def work_of(program: Program) -> Work:
    walk, step = program.walk, program.deal.step
    tile = gl.program_id(0) // step % walk.tile_count
    first, count = slab_range(walk, program.deal, gl.program_id(0) % step, gl.program_id(0) // step // walk.tile_count)
    run, slab = tile_runs(walk, tile)[0], (first // walk.heads, first % walk.heads)
    return Work(tile_origin(walk, tile), tile_residue(walk, tile), run, run_origin(walk, run), slab, count)


@gluon.jit
def next_slab(program: Program, batch: gl.tensor, head: gl.tensor) -> tuple:
    head += program.deal.step
    wraps = head >= program.walk.heads
    return batch + wraps.to(gl.int32), gl.where(wraps, head - program.walk.heads, head)


@gluon.jit
def line_origin(work: Work, line: gl.tensor) -> tuple:
    return work.corner[0], work.corner[1] + line, work.corner[2]


@gluon.jit
def end_slab(
    results: gl.tuple, program: Program, work: Work, turn: gl.tensor, slab: gl.tuple, EARLY: gl.constexpr
) -> None:
    """Start storing its results, and `release` its slot: after they are written, or early and after a further fence."""
    tma.store_wait(0)
    if EARLY:
        fence_async_shared()
        release(program.ring, turn)
    else:
        barrier()
    for which in gl.static_range(len(results)):
        as_matrix(program.buffers[RESULT + which].index(0)).store(results[which].to(program.buffers.result.dtype))
    fence_async_shared()
    if EARLY:
        barrier()
    else:
        release(program.ring, turn)
    for which in gl.static_range(len(results)):
        at = class_offset(program.placements[RESULT + which], slab[0], slab[1], work.residue)
        place = [at, work.origin[0], work.origin[1], work.origin[2], 0]
        tma_store(program.descriptors[RESULT + which], place, program.buffers[RESULT + which].index(0))
