"""The loops of the portable kernels: over a program's slabs, and over a tile's boxes of columns.

A tiled program has one tile of one slab. A program for small windows takes its tile through several slabs, so that
offsets, and a lone box's mask and biases, stay in registers while the next slab's tokens are on their way.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...patterns.geometry import Triple
from ..gpu.resident import Walk
from ..gpu.softmax import Scale
from ..gpu.walk import box_offsets, dot3, locate, run_length, run_origin, tile_origin, tile_residue, tile_runs
from .boxes import EXTRA, FULL, LONE, MASKED, Box, Frame

_OUTSIDE = tl.constexpr(2**30)  # Past any axis, and still an int32 with an origin added.


class Gather(NamedTuple):
    """Halos are shaped at run time, so that all windows share a few kernels."""

    row_box: Triple
    column_box: Triple
    row_shape: Triple
    column_shape: Triple
    slabs: int
    """Per program, at most."""
    step: int
    """Between a program's slabs, which are numbered `batch * heads + head`."""


@triton.jit
def _halo_offsets(tokens: tl.tensor, box: tl.tuple) -> tuple:
    x = tokens // (box[1] * box[2])
    return tl.where(x < box[0], x, _OUTSIDE), tokens // box[2] % box[1], tokens % box[2]


@triton.jit
def _numbering(shape: tl.tuple, box: tl.tuple, walk: Walk, residue: tl.tuple, SIZE: tl.constexpr) -> tuple:
    """The steps between the numbers of a class's tokens, its first number, those within a box, and the last of all."""
    dilation, tokens = walk.dilation, tl.minimum(tl.arange(0, SIZE), box[0] * box[1] * box[2] - 1)
    steps = (shape[1] * shape[2] * dilation[0], shape[2] * dilation[1], dilation[2])
    within = dot3((tokens // (box[1] * box[2]), tokens // box[2] % box[1], tokens % box[2]), steps)
    return steps, dot3(residue, (shape[1] * shape[2], shape[2], 1)), within, shape[0] * shape[1] * shape[2] - 1


@triton.jit
def frame_of(tile: tl.tensor, walk: Walk, gather: Gather, stage: tl.tuple, scale: Scale, B: tl.constexpr) -> Frame:
    if B.gathered:
        rows = _halo_offsets(tl.arange(0, B.rows), gather.row_box)
        columns = _halo_offsets(tl.arange(0, B.columns), gather.column_box)
    else:
        rows, columns = box_offsets(tl.arange(0, B.rows), B.row_box), box_offsets(tl.arange(0, B.columns), B.column_box)
    runs, origin, residue = tile_runs(walk, tile), tile_origin(walk, tile), tile_residue(walk, tile)
    if B.flat:
        numberings = (
            _numbering(gather.row_shape, gather.row_box, walk, residue, B.rows),
            _numbering(gather.column_shape, gather.column_box, walk, residue, B.columns),
        )
    else:
        numberings = ()
    return Frame(walk, stage, scale, origin, residue, rows, columns, runs, run_origin(walk, runs[0]), numberings)


@triton.jit
def slab_range(walk: Walk, gather: Gather, lane: tl.tensor, chunk: tl.tensor) -> tuple:
    """The first slab of a program, and how many it has."""
    count = tl.minimum(gather.slabs, walk.items // walk.tile_count // gather.step - chunk * gather.slabs)
    return chunk * gather.slabs * gather.step + lane, count


@triton.jit
def first_box(frame: Frame, batch: tl.tensor, head: tl.tensor, query_head: tl.tensor) -> Box:
    return Box(batch, head, query_head, frame.runs[0], frame.first_origin, frame.column_offsets)


@triton.jit
def walk_slabs(
    BODY: tl.constexpr,
    HOIST: tl.constexpr,
    operands: tl.tuple,
    walk: Walk,
    gather: Gather,
    stage: tl.tuple,
    scale: Scale,
    B: tl.constexpr,
) -> None:
    """Run `BODY` on each slab. It gets what `HOIST` made of a lone box, in the first slab."""
    program = tl.program_id(0)
    if B.gathered:
        frame = frame_of(program // gather.step % walk.tile_count, walk, gather, stage, scale, B)
        first, count = slab_range(walk, gather, program % gather.step, program // gather.step // walk.tile_count)
        head = first % walk.heads
        hoisted = HOIST(operands, frame, first_box(frame, first // walk.heads, head, head), B) if B.lone else ()
        for member in range(count):
            slab = first + member * gather.step
            BODY(operands, frame, slab // walk.heads, slab % walk.heads, hoisted, B)
    else:
        tile, batch, head = locate(walk, program)
        BODY(operands, frame_of(tile, walk, gather, stage, scale, B), batch, head, (), B)


@triton.jit
def walk_columns(
    STEP: tl.constexpr,
    state: tl.tuple,
    fixed: tl.tuple,
    frame: Frame,
    batch: tl.tensor,
    head: tl.tensor,
    query_head: tl.tensor,
    B: tl.constexpr,
) -> tuple:
    """Fold `STEP` over a tile's boxes of columns, which are those of `head`, and then over the extra tokens."""
    walk, offsets = frame.walk, frame.column_offsets
    first, first_full, end, _boxes = frame.runs
    if B.lone:
        state = STEP(state, fixed, frame, first_box(frame, batch, head, query_head), B, LONE)
    else:
        for run in range(first, first_full):
            state = STEP(
                state, fixed, frame, Box(batch, head, query_head, run, run_origin(walk, run), offsets), B, MASKED
            )
    if not B.gathered:
        for run in range(first_full, end):
            x, y, z = run_origin(walk, run)
            for box in range(run_length(walk, run)):
                origin = (x, y, z + box * B.column_box[2])
                state = STEP(state, fixed, frame, Box(batch, head, query_head, run, origin, offsets), B, FULL)
    if B.extras:
        along = tl.arange(0, B.extra_columns)
        for start in range(0, frame.stage.extras, B.extra_columns):
            extras = Box(batch, head, query_head, first, (start, start, start), (along, along, along))
            state = STEP(state, fixed, frame, extras, B, EXTRA)
    return state
