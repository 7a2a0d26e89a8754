"""The main loop of the portable kernels: over a program's batch-heads, and over a tile's boxes of columns.

A *batch-head* is one head of one batch entry. A tiled program has one tile of one. A program for small windows takes
its tile through several, so that offsets, and a lone box's mask and biases, stay in registers while the next one's
tokens are on their way.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...patterns.geometry import Triple
from ..common.band_schedule import enter_tile, find_sequence
from ..common.block_schedule import (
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
from ..common.device_tables import BlockSchedule
from ..common.softmax import Scale
from .boxes import EXTRA, FULL, LONE, MASKED, Box, Frame, visible
from .paged_columns import enter_pages

_OUTSIDE = tl.constexpr(2**30)  # Past any axis, and still an int32 with an origin added.


class Gather(NamedTuple):
    """Halos are shaped at run time, so that all windows share a few kernels."""

    row_box: Triple
    column_box: Triple
    row_shape: Triple
    column_shape: Triple
    batch_heads: int
    """Per program, at most."""
    step: int
    """Between a program's batch-heads, which are numbered `batch * heads + head`."""


@triton.jit
def _halo_offsets(indices: tl.tensor, box: tl.tuple, cfg: tl.constexpr) -> tuple:
    tokens = opaque(indices, cfg.ptx)
    x = tokens // (box[1] * box[2])
    return tl.where(x < box[0], x, _OUTSIDE), tokens // box[2] % box[1], tokens % box[2]


@triton.jit
def _numbering(shape: tl.tuple, schedule: BlockSchedule, residue: tl.tuple) -> tuple:
    """Return the steps between the numbers of a class's tokens, its first number, and the last of all."""
    steps = (shape[1] * shape[2] * schedule.dilation[0], shape[2] * schedule.dilation[1], schedule.dilation[2])
    return steps, dot3(residue, (shape[1] * shape[2], shape[2], 1)), shape[0] * shape[1] * shape[2] - 1


@triton.jit
def _numbers(indices: tl.tensor, last: tl.tensor, box: tl.tuple, numbering: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    """Number a box's tokens. Those past the `last` repeat it, and so cost no traffic."""
    return dot3(_halo_offsets(tl.minimum(opaque(indices, cfg.ptx), last), box, cfg), numbering[0])


@triton.jit
def _last_of(box: tl.tuple) -> tl.tensor:
    return box[0] * box[1] * box[2] - 1


@triton.jit
def frame_of(
    tile: tl.tensor, schedule: BlockSchedule, gather: Gather, score_mod: tl.tuple, scale: Scale, cfg: tl.constexpr
) -> Frame:
    indices, residue = tl.arange(0, cfg.rows), tile_residue(schedule, tile, cfg)
    offsets = _halo_offsets(indices, gather.row_box, cfg) if cfg.gathered else box_offsets(indices, cfg.row_box)
    if cfg.flat:
        numberings = (
            _numbering(gather.row_shape, schedule, residue),
            _numbering(gather.column_shape, schedule, residue),
        )
        numbers = _numbers(indices, _last_of(gather.row_box), gather.row_box, numberings[0], cfg)
    else:
        numberings, numbers = (), ()
    return Frame(
        schedule,
        score_mod,
        scale,
        tile_origin(schedule, tile, cfg),
        residue,
        offsets,
        numbers,
        tile_runs(schedule, tile, cfg),
        numberings,
    )


@triton.jit
def _piece(indices: tl.tensor, last: tl.tensor, frame: Frame, gather: Gather, cfg: tl.constexpr) -> tuple:
    """Return the trailing fields of a `Box`."""
    offsets = _halo_offsets(indices, gather.column_box, cfg) if cfg.gathered else box_offsets(indices, cfg.column_box)
    return (indices, offsets, _numbers(indices, last, gather.column_box, frame.numberings[1], cfg) if cfg.flat else ())


@triton.jit
def whole_box(frame: Frame, cfg: tl.constexpr) -> tuple:
    """Return a box as a single piece, for the tiled form."""
    return _piece(tl.arange(0, cfg.columns), None, frame, (), cfg)


@triton.jit
def last_seen(frame: Frame, run: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Return the last column of a box that any row sees."""
    everything = tl.arange(0, cfg.padded_columns)
    seen = visible(frame, run, everything, cfg) & (everything < cfg.columns)[None, :]
    return tl.max(tl.where(seen, everything[None, :], 0))


@triton.jit
def pieces_of(frame: Frame, gather: Gather, last: tl.tensor, cfg: tl.constexpr, COUNT: tl.constexpr) -> tuple:
    """Return a box's first pieces.

    Narrow ones leave registers for what is hoisted, and need not add up to a power of two.
    """
    pieces = ()
    for which in tl.static_range(COUNT):
        pieces = pieces + (_piece(tl.arange(cfg.pieces[which], cfg.pieces[which + 1]), last, frame, gather, cfg),)
    return pieces


@triton.jit
def hoist_all(
    HOIST: tl.constexpr, operands: tl.tuple, frame: Frame, place: tl.tuple, pieces: tl.tuple, cfg: tl.constexpr
) -> tuple:
    """Apply `HOIST` to each piece. `place` has the leading fields of a `Box`."""
    hoisted = ()
    for which in tl.static_range(len(pieces)):
        hoisted = hoisted + (HOIST(operands, frame, box_at(place, pieces[which]), cfg),)
    return hoisted


@triton.jit
def box_at(place: tl.tuple, piece: tl.tuple) -> Box:
    return Box(place[0], place[1], place[2], place[3], place[4], piece[0], piece[1], piece[2])


@triton.jit
def batch_head_range(schedule: BlockSchedule, gather: Gather, lane: tl.tensor, chunk: tl.tensor) -> tuple:
    """Return the first batch-head of a program, and how many it has."""
    count = tl.minimum(
        gather.batch_heads, schedule.items // schedule.tile_count // gather.step - chunk * gather.batch_heads
    )
    return chunk * gather.batch_heads * gather.step + lane, count


@triton.jit
def after_loads() -> tl.tensor:
    """Return True, which only LLVM knows. A step whose config `loads_first` does its arithmetic under this condition.

    Triton starts the next box's loads last in a step, so with room for two boxes they would overlap next to nothing.
    But it puts a branch later still. It then sees no product in the loop, which must name its `loop_stages`.
    """
    return tl.program_id(0) >= 0


@triton.jit
def _heads(head: tl.tensor, reader: tl.tensor, group: tl.tensor, cfg: tl.constexpr) -> tuple:
    """Return the head of a batch-head's rows, and those of the columns and the queries for one of its readers."""
    if cfg.sums_groups:
        heads = head, head * group + reader, head * group + reader
    elif cfg.rows_are_keys:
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
    cfg: tl.constexpr,
) -> tuple:
    if cfg.extras:
        along = tl.arange(0, cfg.extra_columns)
        STAGES: tl.constexpr = 1 if cfg.is_paged else None  # All of those for pages would become buffers.
        for start in tl.range(0, frame.score_mod.extras, cfg.extra_columns, num_stages=STAGES):
            box = Box(batch, heads[1], heads[2], start, (start, start, start), along, (along, along, along), along)
            state = STEP(state, fixed, frame, box, cfg, EXTRA)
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
    cfg: tl.constexpr,
) -> tuple:
    schedule, whole = frame.schedule, whole_box(frame, cfg)
    first, first_full, end, _boxes = runs
    # With wide heads LLVM would hoist two registers for every 16 channels of the rows, and spill them.
    for run in tl.range(first, first_full, num_stages=cfg.loop_stages, disable_licm=cfg.is_crowded):
        state = STEP(
            state,
            fixed,
            frame,
            box_at((batch, heads[1], heads[2], run, run_origin(schedule, run, cfg)), whole),
            cfg,
            MASKED,
        )
    OUTER_STAGES: tl.constexpr = cfg.loop_stages if cfg.alone else None
    for run in tl.range(first_full, end, num_stages=OUTER_STAGES, disable_licm=cfg.is_crowded):
        x, y, z = run_origin(schedule, run, cfg)
        if cfg.alone:  # Only an innermost loop loads ahead.
            state = STEP(state, fixed, frame, box_at((batch, heads[1], heads[2], run, (x, y, z)), whole), cfg, FULL)
        else:
            for box in tl.range(
                run_length(schedule, run, cfg), num_stages=cfg.loop_stages, disable_licm=cfg.is_crowded
            ):
                origin = (x, y, z + box * cfg.column_box[2])
                state = STEP(state, fixed, frame, box_at((batch, heads[1], heads[2], run, origin), whole), cfg, FULL)
    return state


@triton.jit
def _over_batch_heads(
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
    cfg: tl.constexpr,
) -> None:
    schedule, program = frame.schedule, tl.program_id(0)
    first, count = batch_head_range(
        schedule, gather, program % gather.step, program // gather.step // schedule.tile_count
    )
    if cfg.lone:
        only, firsts = frame.runs[0], _heads(first % schedule.heads, 0, group, cfg)
        origin = run_origin(schedule, only, cfg)
        hoisted = hoist_all(
            HOIST, operands, frame, (first // schedule.heads, firsts[1], firsts[2], only, origin), pieces, cfg
        )
    for member in range(count):
        batch_head = first + member * gather.step
        batch, head = batch_head // schedule.heads, batch_head % schedule.heads
        heads = _heads(head, 0, group, cfg)
        rows, state = HOLD(operands, frame, batch, heads[0], cfg), ZERO(cfg)
        if cfg.lone:
            for which in tl.static_range(len(pieces)):
                box = box_at((batch, heads[1], heads[2], only, origin), pieces[which])
                state = STEP(state, (operands, rows, hoisted[which]), frame, box, cfg, LONE)
        else:
            for reader in range(group if cfg.sums_groups else 1):
                read = _heads(head, reader, group, cfg)
                for run in range(frame.runs[0], frame.runs[2]):
                    place = (batch, read[1], read[2], run, run_origin(schedule, run, cfg))
                    for which in tl.static_range(len(pieces)):
                        state = STEP(state, (operands, rows, ()), frame, box_at(place, pieces[which]), cfg, MASKED)
        state = _over_extras(STEP, state, (operands, rows, ()), frame, batch, heads, cfg)
        FINISH(state, operands, rows, frame, batch, head, cfg)


@triton.jit
def mainloop(
    HOIST: tl.constexpr,
    ZERO: tl.constexpr,
    HOLD: tl.constexpr,
    STEP: tl.constexpr,
    FINISH: tl.constexpr,
    operands: tl.tuple,
    group: tl.tensor,
    schedule: BlockSchedule,
    gather: Gather,
    score_mod: tl.tuple,
    scale: Scale,
    cfg: tl.constexpr,
) -> None:
    """For each of a program's batch-heads, `HOLD` the rows, fold `STEP` over the boxes from `ZERO`, and `FINISH`.

    A step's fixed part is the operands, the rows, and what `HOIST` made of a lone box in the first batch-head.
    """
    if cfg.gathered:
        frame = frame_of(tl.program_id(0) // gather.step % schedule.tile_count, schedule, gather, score_mod, scale, cfg)
        last = last_seen(frame, frame.runs[0], cfg) if cfg.lone else _last_of(gather.column_box)
        if cfg.usual_pieces == len(cfg.pieces) - 1 or last < cfg.pieces[cfg.usual_pieces]:
            usual = pieces_of(frame, gather, last, cfg, cfg.usual_pieces)
            _over_batch_heads(HOIST, ZERO, HOLD, STEP, FINISH, operands, group, frame, gather, usual, cfg)
        else:
            pieces = pieces_of(frame, gather, last, cfg, len(cfg.pieces) - 1)
            _over_batch_heads(HOIST, ZERO, HOLD, STEP, FINISH, operands, group, frame, gather, pieces, cfg)
    else:
        tile, batch, head = locate(schedule, tl.program_id(0) // cfg.value_slices)
        tile = in_plane(schedule, tile, batch, head, cfg)
        if cfg.varlen:  # An unused slot's tile lies past its sequence, and reads and writes nothing.
            tile, batch, _is_used = find_sequence(schedule, tile, batch, cfg)
        sequence = batch
        entered, batch = enter_tile(schedule, tile, sequence, cfg)
        if cfg.is_paged:
            operands = operands[0], enter_pages(operands[1], schedule, entered, sequence, cfg), operands[2]
        frame, heads = frame_of(tile, entered, gather, score_mod, scale, cfg), _heads(head, 0, group, cfg)
        rows, state = HOLD(operands, frame, batch, heads[0], cfg), ZERO(cfg)
        for reader in range(group if cfg.sums_groups else 1):
            read, runs = _heads(head, reader, group, cfg), member_runs(schedule, tile, frame.runs, reader, cfg)
            state = _over_runs(STEP, state, (operands, rows, ()), frame, batch, read, runs, cfg)
        state = _over_extras(STEP, state, (operands, rows, ()), frame, batch, heads, cfg)
        FINISH(state, operands, rows, frame, batch, head, cfg)
