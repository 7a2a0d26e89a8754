"""A block schedule on the device: reading a plan's tables or a band's formula, and writing those tables.

These functions inline into Triton and Gluon kernels alike.
"""

import triton
import triton.language as tl

from ...planning.plan import Run, Tile
from .band_schedule import band_column, band_span, masked_boxes

_TILE_WIDTH = tl.constexpr(int(Tile.WIDTH))
_TILE_ORIGIN = tl.constexpr(int(Tile.ORIGIN))
_TILE_RESIDUE = tl.constexpr(int(Tile.RESIDUE))
_TILE_FIRST_RUN = tl.constexpr(int(Tile.FIRST_RUN))
_TILE_MASKED_RUNS = tl.constexpr(int(Tile.MASKED_RUNS))
_TILE_RUNS = tl.constexpr(int(Tile.RUNS))
_TILE_BOXES = tl.constexpr(int(Tile.BOXES))
_RUN_WIDTH = tl.constexpr(int(Run.WIDTH))
_RUN_ORIGIN = tl.constexpr(int(Run.ORIGIN))
_RUN_LENGTH = tl.constexpr(int(Run.LENGTH))
_RUN_MASK = tl.constexpr(int(Run.MASK))


@triton.jit
def locate(schedule: tl.tuple, item: tl.tensor) -> tuple:
    """Return the tile, batch entry and head of a work item."""
    tail_start = schedule.items - schedule.tail_batch_heads * schedule.tile_count
    if item < tail_start:
        batch_head = item // schedule.tile_count
        tile = item % schedule.tile_count
    else:
        batch_head = tail_start // schedule.tile_count + (item - tail_start) % schedule.tail_batch_heads
        tile = (item - tail_start) // schedule.tail_batch_heads
    return tile, batch_head // schedule.heads, batch_head % schedule.heads


@triton.jit
def in_plane(schedule: tl.tuple, tile: tl.tensor, batch: tl.tensor, head: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Return a batch-head's own version of a tile, where the plan differs between them."""
    if cfg.has_rule and not cfg.varlen:
        tile += batch * schedule.planes.batch + head * schedule.planes.head
    return tile


@triton.jit
def _triple(at: tl.tensor) -> tuple:
    return tl.load(at), tl.load(at + 1), tl.load(at + 2)


@triton.jit
def _tile(schedule: tl.tuple, tile: tl.tensor) -> tl.tensor:
    return schedule.tiles + tile.to(tl.int64) * _TILE_WIDTH


@triton.jit
def _run(schedule: tl.tuple, run: tl.tensor) -> tl.tensor:
    return schedule.runs + tl.cast(run, tl.int64) * _RUN_WIDTH


@triton.jit
def _on_last_axis(position: tl.tensor) -> tuple:
    return position * 0, position * 0, position


@triton.jit
def tile_origin(schedule: tl.tuple, tile: tl.tensor, cfg: tl.constexpr) -> tuple:
    if cfg.banded:
        origin = _on_last_axis(schedule.band.top)
    else:
        origin = _triple(_tile(schedule, tile) + _TILE_ORIGIN)
    return origin


@triton.jit
def tile_residue(schedule: tl.tuple, tile: tl.tensor, cfg: tl.constexpr) -> tuple:
    return _on_last_axis(tile * 0) if cfg.banded else _triple(_tile(schedule, tile) + _TILE_RESIDUE)


@triton.jit
def tile_runs(schedule: tl.tuple, tile: tl.tensor, cfg: tl.constexpr) -> tuple:
    """Return a tile's first run, its first run of full boxes, the end of its runs, and how many boxes they hold."""
    if cfg.banded:
        span = band_span(schedule, cfg)
        masked = masked_boxes(span)
        runs = tile * 0, masked, masked + tl.minimum(span.boxes - masked, 1), span.boxes
    else:
        at = _tile(schedule, tile)
        first = tl.load(at + _TILE_FIRST_RUN)
        masked = tl.load(at + _TILE_MASKED_RUNS)
        runs = first, first + masked, first + tl.load(at + _TILE_RUNS), tl.load(at + _TILE_BOXES)
    return runs


@triton.jit
def member_runs(schedule: tl.tuple, tile: tl.tensor, runs: tl.tuple, member: tl.tensor, cfg: tl.constexpr) -> tuple:
    """Return `tile_runs` for one of the query heads that a tile of keys meets, given those of the first."""
    if cfg.has_rule and not cfg.varlen:
        runs = tile_runs(schedule, tile + member * schedule.planes.member, cfg)
    return runs


@triton.jit
def run_origin(schedule: tl.tuple, run: tl.tensor, cfg: tl.constexpr) -> tuple:
    if cfg.banded:
        origin = _on_last_axis(band_column(band_span(schedule, cfg), run, cfg))
    else:
        origin = _triple(_run(schedule, run) + _RUN_ORIGIN)
    return origin


@triton.jit
def run_length(schedule: tl.tuple, run: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    if cfg.banded:
        span = band_span(schedule, cfg)
        length = tl.where(run < masked_boxes(span), 1, span.full)
    else:
        length = tl.load(_run(schedule, run) + _RUN_LENGTH)
    return length


@triton.jit
def mask_number(schedule: tl.tuple, run: tl.tensor) -> tl.tensor:
    return tl.load(_run(schedule, run) + _RUN_MASK)


@triton.jit
def run_mask(schedule: tl.tuple, run: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Return the number of a run's mask, or in a band its first column, which `band_interval` takes."""
    return run_origin(schedule, run, cfg)[2] if cfg.banded else mask_number(schedule, run)


@triton.jit
def store_run(
    runs: tl.tensor, run: tl.tensor, origin: tl.tuple, length: tl.tensor, mask: tl.tensor, wanted: tl.tensor
) -> None:
    at = runs + run.to(tl.int64) * _RUN_WIDTH
    for axis in tl.static_range(3):
        tl.store(at + _RUN_ORIGIN + axis, origin[axis], wanted)
    tl.store(at + _RUN_LENGTH, length, wanted)
    tl.store(at + _RUN_MASK, mask, wanted)


@triton.jit
def store_tile(
    tiles: tl.tensor, tile: tl.tensor, origin: tl.tuple, first_run: tl.tensor, masked: tl.tensor, boxes: tl.tensor
) -> None:
    """Write a tile that has no residues, and whose runs are one box each."""
    at = tiles + tile.to(tl.int64) * _TILE_WIDTH
    for axis in tl.static_range(3):
        tl.store(at + _TILE_ORIGIN + axis, origin[axis])
        tl.store(at + _TILE_RESIDUE + axis, 0)
    tl.store(at + _TILE_FIRST_RUN, first_run)
    tl.store(at + _TILE_MASKED_RUNS, masked)
    tl.store(at + _TILE_RUNS, boxes)
    tl.store(at + _TILE_BOXES, boxes)


@triton.jit
def box_offsets(tokens: tl.tensor, BOX: tl.constexpr) -> tuple:
    """Return where tokens lie within a box, given their row-major numbers."""
    x = tokens // (BOX[1] * BOX[2]) if BOX[0] > 1 else tokens * 0
    y = tokens // BOX[2] & (BOX[1] - 1)
    return (
        x,
        y,
        tokens & (BOX[2] - 1) if BOX[0] * BOX[1] > 1 else tokens,
    )  # A mask would hide that they are consecutive.


@triton.jit
def opaque(indices: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Return `indices` at no cost, but hide from the compiler that they come from a thread's number.

    Triton 3.6's LLVM vectorises index arithmetic back to that number, and can then pack a lane that overflows into one
    register with a lane that is used, which corrupts it. `tests/support/offline.py` watches for the sign of this.
    """
    if PTX:
        indices = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [indices], tl.int32, True, 1)
    return indices


@triton.jit
def is_inside(origin: tl.tuple, offsets: tl.tuple, extent: tl.tuple) -> tl.tensor:
    x, y, z = offsets
    return (x < extent[0] - origin[0]) & (y < extent[1] - origin[1]) & (z < extent[2] - origin[2])


@triton.jit
def dot3(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@triton.jit
def class_offset(strides: tl.tuple, batch: tl.tensor, head: tl.tensor, residue: tl.tuple) -> tl.tensor:
    """Return where a batch-head's residue class starts."""
    return batch * strides.batch + head * strides.head + dot3(residue, (strides.x, strides.y, strides.z))


@triton.jit
def class_steps(strides: tl.tuple, schedule: tl.tuple) -> tuple:
    """Return the strides between the members of a residue class."""
    return strides.x * schedule.dilation[0], strides.y * schedule.dilation[1], strides.z * schedule.dilation[2]


@triton.jit
def row_places(
    rows: tl.tuple, schedule: tl.tuple, batch_head: tl.tuple, origin: tl.tuple, offsets: tl.tuple
) -> tl.tensor:
    """Return the offsets of a box in an operand with one number per row.

    `batch_head` is a batch entry, head and residue.
    """
    steps = class_steps(rows.strides, schedule)
    return (
        class_offset(rows.strides, batch_head[0], batch_head[1], batch_head[2])
        + dot3(origin, steps)
        + dot3(offsets, steps)
    )
