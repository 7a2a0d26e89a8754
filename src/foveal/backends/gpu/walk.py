"""Reading a plan on the device. These functions inline into Triton and Gluon kernels alike."""

import triton
import triton.language as tl

from ...planning.plan import Run, Tile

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
def locate(walk: tl.tuple, item: tl.tensor) -> tuple:
    """The tile, batch entry and head of a work item."""
    tail_start = walk.items - walk.tail_slabs * walk.tile_count
    if item < tail_start:
        slab = item // walk.tile_count
        tile = item % walk.tile_count
    else:
        slab = tail_start // walk.tile_count + (item - tail_start) % walk.tail_slabs
        tile = (item - tail_start) // walk.tail_slabs
    return tile, slab // walk.heads, slab % walk.heads


@triton.jit
def in_plane(walk: tl.tuple, tile: tl.tensor, batch: tl.tensor, head: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """A slab's own version of a tile."""
    if B.listed:
        tile += batch * walk.planes.batch + head * walk.planes.head
    return tile


@triton.jit
def _triple(at: tl.tensor) -> tuple:
    return tl.load(at), tl.load(at + 1), tl.load(at + 2)


@triton.jit
def _tile(walk: tl.tuple, tile: tl.tensor) -> tl.tensor:
    return walk.tiles + tile.to(tl.int64) * _TILE_WIDTH


@triton.jit
def _run(walk: tl.tuple, run: tl.tensor) -> tl.tensor:
    return walk.runs + tl.cast(run, tl.int64) * _RUN_WIDTH


@triton.jit
def tile_origin(walk: tl.tuple, tile: tl.tensor) -> tuple:
    return _triple(_tile(walk, tile) + _TILE_ORIGIN)


@triton.jit
def tile_residue(walk: tl.tuple, tile: tl.tensor) -> tuple:
    return _triple(_tile(walk, tile) + _TILE_RESIDUE)


@triton.jit
def tile_runs(walk: tl.tuple, tile: tl.tensor) -> tuple:
    """A tile's first run, its first run of full boxes, the end of its runs, and how many boxes they hold."""
    at = _tile(walk, tile)
    first = tl.load(at + _TILE_FIRST_RUN)
    return first, first + tl.load(at + _TILE_MASKED_RUNS), first + tl.load(at + _TILE_RUNS), tl.load(at + _TILE_BOXES)


@triton.jit
def member_runs(walk: tl.tuple, tile: tl.tensor, runs: tl.tuple, member: tl.tensor, B: tl.constexpr) -> tuple:
    """The same for one of the query heads that a tile of keys meets, given those of the first."""
    if B.listed:
        runs = tile_runs(walk, tile + member * walk.planes.member)
    return runs


@triton.jit
def run_origin(walk: tl.tuple, run: tl.tensor) -> tuple:
    return _triple(_run(walk, run) + _RUN_ORIGIN)


@triton.jit
def run_length(walk: tl.tuple, run: tl.tensor) -> tl.tensor:
    return tl.load(_run(walk, run) + _RUN_LENGTH)


@triton.jit
def run_mask(walk: tl.tuple, run: tl.tensor) -> tl.tensor:
    return tl.load(_run(walk, run) + _RUN_MASK)


@triton.jit
def box_offsets(tokens: tl.tensor, BOX: tl.constexpr) -> tuple:
    """Where tokens lie within a box, given their row-major numbers."""
    x = tokens // (BOX[1] * BOX[2]) if BOX[0] > 1 else tokens * 0
    y = tokens // BOX[2] & (BOX[1] - 1)
    return (
        x,
        y,
        tokens & (BOX[2] - 1) if BOX[0] * BOX[1] > 1 else tokens,
    )  # A mask would hide that they are consecutive.


@triton.jit
def opaque(indices: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """`indices` themselves, at no cost, but no longer known to come from a thread's number.

    Triton 3.6's LLVM vectorises index arithmetic back to that number, and can then pack a lane that overflows into one
    register with a lane that is used, which corrupts it. `tests/offline.py` watches for the sign of this.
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
    """Where a slab's residue class starts."""
    return batch * strides.batch + head * strides.head + dot3(residue, (strides.x, strides.y, strides.z))


@triton.jit
def class_steps(strides: tl.tuple, walk: tl.tuple) -> tuple:
    """The strides between the members of a residue class."""
    return strides.x * walk.dilation[0], strides.y * walk.dilation[1], strides.z * walk.dilation[2]


@triton.jit
def row_places(rows: tl.tuple, walk: tl.tuple, slab: tl.tuple, origin: tl.tuple, offsets: tl.tuple) -> tl.tensor:
    """The offsets of a box in an operand with one number per row. `slab` is a batch entry, head and residue."""
    steps = class_steps(rows.strides, walk)
    return class_offset(rows.strides, slab[0], slab[1], slab[2]) + dot3(origin, steps) + dot3(offsets, steps)
