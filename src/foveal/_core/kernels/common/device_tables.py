"""A geometry's plans as kernels read them: their tables, and the argument that points to those."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...._runtime import Buffer, Planner
from ...._runtime.expressions import ceil_div, maximum, minimum, where
from ...._runtime.tables import make_tables
from ...patterns.geometry import Band, Triple
from ...planning.plan import Plan, Run, Tile, Tiling, make_plans
from ...planning.problem import Problem
from ..selection_input import SelectionInput
from .sequence_bounds import Bounds, add_check, bounds_check, bounds_of

Encoder = Callable[[NDArray[np.bool_]], NDArray[np.int32]]
"""Turns `[masks, rows, columns]` into the words that a backend's kernels read."""

_MASKS_AT_ONCE = 256
LOOKAHEAD = 2  # Kernels fetch a run before they know that they need it.
_TAIL_WAVES = 1.5
"""The batch-heads that go together hold this many longest tiles' worth of work per program."""
_FRACTION = 2**24
_FEWEST_TOGETHER = 4  # Batch-heads, where the last sequence may be a long one.


class Planes(NamedTuple):
    """Where a plan differs between batch-heads: the steps through its tiles."""

    batch: int
    head: int
    member: int
    """From one query head of a batch-head's group to the next."""


class Diagonals(NamedTuple):
    """A band as kernels take it: row `i` sees the columns from `i + first` up to but not including `i + end`."""

    first: int
    end: int
    is_reversed: int
    """Whether the last tile goes first, because it is the longer end."""


class Varlen(NamedTuple):
    """A band in each sequence: a row sees `left` columns back and `right` ahead of the one that it lines up with."""

    bounds: Bounds
    left: int
    right: int
    to_end: int
    is_reversed: int


class BlockSchedule(NamedTuple):
    """A plan as a kernel argument. A work item is a tile in a batch-head, which is one batch entry and head."""

    tiles: Buffer | tuple[()]
    runs: Buffer | tuple[()]
    masks: Buffer | tuple[()]
    """A band has no tables."""
    rows: Triple
    columns: Triple
    dilation: Triple
    tile_count: int
    heads: int
    items: int
    tail_batch_heads: int
    """Work goes by batch-head, which keeps keys cached. These last ones go together, so that short tiles end it."""
    planes: Planes | tuple[()] = ()
    """Of a plan that was listed from a rule."""
    band: Any = ()
    """`Diagonals` or `Varlen`, for a formula. Within a kernel, `enter_tile` turns either into a `TileBand`."""


def tail_batch_heads(unevenness: float, programs: int, batch_heads: int) -> int:
    """Return `BlockSchedule.tail_batch_heads`. `unevenness` is the longest tile's share of a batch-head's work."""
    share = math.floor(_TAIL_WAVES * unevenness * _FRACTION)
    return minimum(ceil_div(programs * share, _FRACTION), batch_heads) if share else 0


def _unevenness(tiles: np.ndarray, tiling: Tiling) -> float:
    boxes = tiles[:, Tile.BOXES]
    uneven = tiling.geometry.is_sequence and boxes[0] > 1.1 * boxes[-1]  # A sequence's tiles go longest first.
    return float(boxes[0] / boxes.sum()) if uneven else 0.0


def _plan_tables(tiling: Tiling, encode: Encoder) -> Sequence[np.ndarray]:
    return [table for plan in make_plans(tiling) for table in tables_of(plan, tiling, encode)]


def schedules(
    planner: Planner, tiling: Tiling, encode: Encoder, batch: int, heads: int, programs: int
) -> list[BlockSchedule]:
    """Return one block schedule per part of a geometry. `programs` is how many run at a time."""
    tables, geometry, batch_heads = make_tables(_plan_tables, tiling, encode), tiling.geometry, batch * heads
    buffers, result = iter(planner.read(tables)), []
    for part, tiles in zip(geometry.parts, tables.arrays[::3], strict=True):
        tail = tail_batch_heads(_unevenness(tiles, tiling), programs, batch_heads)
        fixed = next(buffers), next(buffers), next(buffers), part.rows, part.columns, geometry.dilation
        result.append(BlockSchedule(*fixed, len(tiles), heads, len(tiles) * batch_heads, tail))
    return result


def band_schedule(tiling: Tiling, batch: int, heads: int, programs: int) -> BlockSchedule:
    """Return the block schedule of a geometry that is one band. `programs` is how many run at a time."""
    geometry, height = tiling.geometry, tiling.row_box[-1]
    band = geometry.parts[0].axes[-1]
    assert isinstance(band, Band)
    tile_count, batch_heads = ceil_div(band.rows, height), batch * heads
    top, bottom = band.span(0, height), band.span(band.rows - height, height)
    longest, mean = maximum(top, bottom), maximum(band.pairs() // band.rows, 1)
    together = ceil_div(int(2 * _TAIL_WAVES) * programs * longest, 2 * tile_count * mean)
    tail = where(10 * longest > 11 * minimum(top, bottom), minimum(together, batch_heads), 0)
    diagonals = Diagonals(band.first, minimum(band.last + 1, band.columns), where(bottom > top, 1, 0))
    shapes = geometry.row_shape, geometry.column_shape, geometry.dilation
    return BlockSchedule((), (), (), *shapes, tile_count, heads, tile_count * batch_heads, tail, band=diagonals)


def varlen_schedule(
    problem: Problem,
    selection: SelectionInput,
    tiling: Tiling,
    rows_are_keys: bool,
    counts: tuple[int, int, int],
    checks: bool,
) -> BlockSchedule:
    """Return the block schedule of a problem that has a `reach`. `counts` are `band_schedule`'s last arguments.

    Only the device knows how many tiles packed sequences have. Sequence `s` gets the *slots* from
    `offset // height + s` on, which are enough for its tiles, and the scheduler skips the unused ones. Padding
    before a sequence may take one more. Forward `checks` the bounds first.
    """
    assert problem.reach is not None
    if checks:
        add_check(bounds_check(problem, selection))
    (batch, heads, programs), geometry, height = counts, tiling.geometry, tiling.row_box[-1]
    bounds, farthest = bounds_of(problem, selection, rows_are_keys), maximum(problem.queries, problem.keys)
    sides = problem.reach[:2][:: -1 if rows_are_keys else 1]
    left, right = (farthest if side is None else minimum(min(side, 2**30), farthest) for side in sides)
    varlen = Varlen(bounds, left, right, int(problem.reach.to_end), where(left > right, 1, 0))
    starts = problem.sequences.key_starts if rows_are_keys else problem.sequences.query_starts
    rows, has_starts = geometry.row_shape[-1], int(starts is not None)
    slots = rows // height + bounds.total + 1 if bounds.is_packed else ceil_div(rows, height) + has_starts
    together = maximum(ceil_div(int(2 * _TAIL_WAVES) * programs, slots), _FEWEST_TOGETHER)
    shapes = geometry.row_shape, geometry.column_shape, geometry.dilation
    tail = minimum(together, batch * heads)
    return BlockSchedule((), (), (), *shapes, slots, heads, slots * batch * heads, tail, band=varlen)


def tables_of(plan: Plan, tiling: Tiling, encode: Encoder) -> tuple[np.ndarray, ...]:
    """Return a plan's tiles, runs and masks, as kernels read them."""
    masks = []
    for at in range(0, len(plan.masks), _MASKS_AT_ONCE):
        some = plan.masks.take(np.arange(at, min(at + _MASKS_AT_ONCE, len(plan.masks))))
        if tiling.step is not None:
            some = np.pad(some, [(0, 0), (0, tiling.step[0] - some.shape[1]), (0, tiling.step[1] - some.shape[2])])
        masks.append(encode(some))
    return plan.tiles, np.concatenate([plan.runs, np.zeros((LOOKAHEAD, Run.WIDTH), np.int32)]), np.concatenate(masks)
