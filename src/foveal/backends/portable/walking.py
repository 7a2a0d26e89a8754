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
from ..gpu.walk import (
    box_offsets,
    dot3,
    in_plane,
    locate,
    member_runs,
    opaque,
    run_length,
    run_origin,
    tile_origin,
    tile_residue,
    tile_runs,
)
from .boxes import EXTRA, FULL, LONE, MASKED, Box, Frame, visible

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
def _halo_offsets(indices: tl.tensor, box: tl.tuple, B: tl.constexpr) -> tuple:
    tokens = opaque(indices, B.ptx)
    x = tokens // (box[1] * box[2])
    return tl.where(x < box[0], x, _OUTSIDE), tokens // box[2] % box[1], tokens % box[2]


@triton.jit
def _numbering(shape: tl.tuple, walk: Walk, residue: tl.tuple) -> tuple:
    """The steps between the numbers of a class's tokens, its first number, and the last of all."""
    steps = (shape[1] * shape[2] * walk.dilation[0], shape[2] * walk.dilation[1], walk.dilation[2])
    return steps, dot3(residue, (shape[1] * shape[2], shape[2], 1)), shape[0] * shape[1] * shape[2] - 1


@triton.jit
def _numbers(indices: tl.tensor, last: tl.tensor, box: tl.tuple, numbering: tl.tuple, B: tl.constexpr) -> tl.tensor:
    """Tokens past the `last` repeat it, and so cost no traffic."""
    return dot3(_halo_offsets(tl.minimum(opaque(indices, B.ptx), last), box, B), numbering[0])


@triton.jit
def _last_of(box: tl.tuple) -> tl.tensor:
    return box[0] * box[1] * box[2] - 1


@triton.jit
def frame_of(tile: tl.tensor, walk: Walk, gather: Gather, stage: tl.tuple, scale: Scale, B: tl.constexpr) -> Frame:
    indices, residue = tl.arange(0, B.rows), tile_residue(walk, tile)
    offsets = _halo_offsets(indices, gather.row_box, B) if B.gathered else box_offsets(indices, B.row_box)
    if B.flat:
        numberings = (_numbering(gather.row_shape, walk, residue), _numbering(gather.column_shape, walk, residue))
        numbers = _numbers(indices, _last_of(gather.row_box), gather.row_box, numberings[0], B)
    else:
        numberings, numbers = (), ()
    return Frame(
        walk, stage, scale, tile_origin(walk, tile), residue, offsets, numbers, tile_runs(walk, tile), numberings
    )


@triton.jit
def _piece(indices: tl.tensor, last: tl.tensor, frame: Frame, gather: Gather, B: tl.constexpr) -> tuple:
    """The trailing fields of a `Box`."""
    offsets = _halo_offsets(indices, gather.column_box, B) if B.gathered else box_offsets(indices, B.column_box)
    return (indices, offsets, _numbers(indices, last, gather.column_box, frame.numberings[1], B) if B.flat else ())


@triton.jit
def whole_box(frame: Frame, B: tl.constexpr) -> tuple:
    """As a single piece, in the tiled form."""
    return _piece(tl.arange(0, B.columns), None, frame, (), B)


@triton.jit
def last_seen(frame: Frame, run: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """The last column of a box that any row sees."""
    everything = tl.arange(0, B.padded_columns)
    seen = visible(frame, run, everything, B) & (everything < B.columns)[None, :]
    return tl.max(tl.where(seen, everything[None, :], 0))


@triton.jit
def pieces_of(frame: Frame, gather: Gather, last: tl.tensor, B: tl.constexpr, COUNT: tl.constexpr) -> tuple:
    """A box's first pieces. Narrow ones leave registers for what is hoisted, and need not add up to a power of two."""
    pieces = ()
    for which in tl.static_range(COUNT):
        pieces = pieces + (_piece(tl.arange(B.pieces[which], B.pieces[which + 1]), last, frame, gather, B),)
    return pieces


@triton.jit
def hoist_all(
    HOIST: tl.constexpr, operands: tl.tuple, frame: Frame, place: tl.tuple, pieces: tl.tuple, B: tl.constexpr
) -> tuple:
    """`place` has the leading fields of a `Box`."""
    hoisted = ()
    for which in tl.static_range(len(pieces)):
        hoisted = hoisted + (HOIST(operands, frame, box_at(place, pieces[which]), B),)
    return hoisted


@triton.jit
def box_at(place: tl.tuple, piece: tl.tuple) -> Box:
    return Box(place[0], place[1], place[2], place[3], place[4], piece[0], piece[1], piece[2])


@triton.jit
def slab_range(walk: Walk, gather: Gather, lane: tl.tensor, chunk: tl.tensor) -> tuple:
    """The first slab of a program, and how many it has."""
    count = tl.minimum(gather.slabs, walk.items // walk.tile_count // gather.step - chunk * gather.slabs)
    return chunk * gather.slabs * gather.step + lane, count


@triton.jit
def _heads(head: tl.tensor, reader: tl.tensor, group: tl.tensor, B: tl.constexpr) -> tuple:
    """The head of a slab's rows, and those of the columns and the queries for one of its readers."""
    if B.sums_groups:
        heads = head, head * group + reader, head * group + reader
    elif B.rows_are_keys:
        heads = head // group, head, head
    else:
        heads = head, head // group, head
    return heads


@triton.jit
def _over_extras(
    STEP: tl.constexpr,
    state: tl.tuple,
    fixed: tl.tuple,
    frame: Frame,
    batch: tl.tensor,
    heads: tl.tuple,
    B: tl.constexpr,
) -> tuple:
    if B.extras:
        along = tl.arange(0, B.extra_columns)
        for start in range(0, frame.stage.extras, B.extra_columns):
            box = Box(batch, heads[1], heads[2], start, (start, start, start), along, (along, along, along), along)
            state = STEP(state, fixed, frame, box, B, EXTRA)
    return state


@triton.jit
def _over_runs(
    STEP: tl.constexpr,
    state: tl.tuple,
    fixed: tl.tuple,
    frame: Frame,
    batch: tl.tensor,
    heads: tl.tuple,
    runs: tl.tuple,
    B: tl.constexpr,
) -> tuple:
    walk, whole = frame.walk, whole_box(frame, B)
    first, first_full, end, _boxes = runs
    for run in range(first, first_full):
        state = STEP(
            state, fixed, frame, box_at((batch, heads[1], heads[2], run, run_origin(walk, run)), whole), B, MASKED
        )
    for run in range(first_full, end):
        x, y, z = run_origin(walk, run)
        if B.alone:  # Only an innermost loop loads ahead.
            state = STEP(state, fixed, frame, box_at((batch, heads[1], heads[2], run, (x, y, z)), whole), B, FULL)
        else:
            for box in range(run_length(walk, run)):
                origin = (x, y, z + box * B.column_box[2])
                state = STEP(state, fixed, frame, box_at((batch, heads[1], heads[2], run, origin), whole), B, FULL)
    return state


@triton.jit
def _over_slabs(
    HOIST: tl.constexpr,
    ZERO: tl.constexpr,
    HOLD: tl.constexpr,
    STEP: tl.constexpr,
    FINISH: tl.constexpr,
    operands: tl.tuple,
    group: tl.tensor,
    frame: Frame,
    gather: Gather,
    pieces: tl.tuple,
    B: tl.constexpr,
) -> None:
    walk, program = frame.walk, tl.program_id(0)
    first, count = slab_range(walk, gather, program % gather.step, program // gather.step // walk.tile_count)
    if B.lone:
        only, firsts = frame.runs[0], _heads(first % walk.heads, 0, group, B)
        origin = run_origin(walk, only)
        hoisted = hoist_all(
            HOIST, operands, frame, (first // walk.heads, firsts[1], firsts[2], only, origin), pieces, B
        )
    for member in range(count):
        slab = first + member * gather.step
        batch, head = slab // walk.heads, slab % walk.heads
        heads = _heads(head, 0, group, B)
        rows, state = HOLD(operands, frame, batch, heads[0], B), ZERO(B)
        if B.lone:
            for which in tl.static_range(len(pieces)):
                box = box_at((batch, heads[1], heads[2], only, origin), pieces[which])
                state = STEP(state, (operands, rows, hoisted[which]), frame, box, B, LONE)
        else:
            for reader in range(group if B.sums_groups else 1):
                read = _heads(head, reader, group, B)
                for run in range(frame.runs[0], frame.runs[2]):
                    place = (batch, read[1], read[2], run, run_origin(walk, run))
                    for which in tl.static_range(len(pieces)):
                        state = STEP(state, (operands, rows, ()), frame, box_at(place, pieces[which]), B, MASKED)
        state = _over_extras(STEP, state, (operands, rows, ()), frame, batch, heads, B)
        FINISH(state, operands, rows, frame, batch, head, B)


@triton.jit
def walk_tiles(
    HOIST: tl.constexpr,
    ZERO: tl.constexpr,
    HOLD: tl.constexpr,
    STEP: tl.constexpr,
    FINISH: tl.constexpr,
    operands: tl.tuple,
    group: tl.tensor,
    walk: Walk,
    gather: Gather,
    stage: tl.tuple,
    scale: Scale,
    B: tl.constexpr,
) -> None:
    """For each of a program's slabs, `HOLD` the rows, fold `STEP` over the boxes from `ZERO`, and `FINISH`.

    A step's fixed part is the operands, the rows, and what `HOIST` made of a lone box in the first slab.
    """
    if B.gathered:
        frame = frame_of(tl.program_id(0) // gather.step % walk.tile_count, walk, gather, stage, scale, B)
        last = last_seen(frame, frame.runs[0], B) if B.lone else _last_of(gather.column_box)
        if B.usual_pieces == len(B.pieces) - 1 or last < B.pieces[B.usual_pieces]:
            usual = pieces_of(frame, gather, last, B, B.usual_pieces)
            _over_slabs(HOIST, ZERO, HOLD, STEP, FINISH, operands, group, frame, gather, usual, B)
        else:
            pieces = pieces_of(frame, gather, last, B, len(B.pieces) - 1)
            _over_slabs(HOIST, ZERO, HOLD, STEP, FINISH, operands, group, frame, gather, pieces, B)
    else:
        tile, batch, head = locate(walk, tl.program_id(0))
        tile = in_plane(walk, tile, batch, head, B)
        frame, heads = frame_of(tile, walk, gather, stage, scale, B), _heads(head, 0, group, B)
        rows, state = HOLD(operands, frame, batch, heads[0], B), ZERO(B)
        for reader in range(group if B.sums_groups else 1):
            read, runs = _heads(head, reader, group, B), member_runs(walk, tile, frame.runs, reader, B)
            state = _over_runs(STEP, state, (operands, rows, ()), frame, batch, read, runs, B)
        state = _over_extras(STEP, state, (operands, rows, ()), frame, batch, heads, B)
        FINISH(state, operands, rows, frame, batch, head, B)
