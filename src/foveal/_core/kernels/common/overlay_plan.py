"""The one launch that plans an `Adaptive`'s blocks, alone or over windows. `planning/overlay.py` makes its tables."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...._runtime import Buffer, Kernel
from ...._runtime.tables import make_tables
from ...patterns.geometry import Triple
from ...patterns.rules import block_counts
from ...patterns.selection import Selection
from ...planning import overlay
from ...planning.device_plan import CHUNK, layout_for
from ...planning.plan import Run, Tile
from ...planning.problem import Problem
from ..selection_input import SelectionInput
from .block_schedule import store_run, store_tile
from .device_plan import Order, device_schedule
from .device_tables import LOOKAHEAD, BlockSchedule, Planes

_CHUNK, _HIDDEN, _SKIPPED, _FULL = map(tl.constexpr, (CHUNK, overlay.HIDDEN, overlay.SKIPPED, overlay.FULL))


class Boxes(NamedTuple):
    """Of the rows or of the columns."""

    table: Buffer
    """`[4, boxes]`: a box's number along each axis, and its block."""
    total: int
    counts: Triple
    box: Triple
    stride: int
    """From one of their blocks to the next, in the layout."""


class Overlay(NamedTuple):
    layout: Buffer
    plane_size: int
    rows: Boxes
    columns: Boxes
    places: tuple[Buffer, ...]
    codes: Buffer


@dataclass(frozen=True)
class _Config:
    aligned: bool = True

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": 2, "num_stages": 1}


@triton.jit
def _describe(boxes: Boxes, box: tl.tensor) -> tuple:
    """Return a box's number along each axis, its origin, and its block's offset in the layout."""
    at = boxes.table + box
    x, y, z = tl.load(at), tl.load(at + boxes.total), tl.load(at + 2 * boxes.total)
    origin = x * boxes.box[0], y * boxes.box[1], z * boxes.box[2]
    return (x, y, z), origin, tl.load(at + 3 * boxes.total) * boxes.stride


@triton.jit
def _chunk(overlay: Overlay, layout: tl.tensor, row: tl.tuple, start: tl.tensor) -> tuple:
    """Return the origins and codes of some of a tile's boxes. `layout` points to the tile's block."""
    box, columns = start + tl.arange(0, _CHUNK), overlay.columns
    column, origin, block = _describe(columns, tl.minimum(box, columns.total - 1))
    place = (tl.load(layout + block) != 0).to(tl.int32)
    for axis in tl.static_range(3):
        place += tl.load(overlay.places[axis] + (row[axis] * columns.counts[axis] + column[axis]))
    return origin, tl.load(overlay.codes + place, box < columns.total, _SKIPPED)


@triton.jit
def overlay_kernel(overlay: Overlay, tiles: tl.tensor, runs: tl.tensor, cfg: tl.constexpr) -> None:
    """Write a tile and its runs of one box each. Masked ones come first, so they are counted first."""
    number, columns = tl.program_id(0), overlay.columns
    row, corner, block = _describe(overlay.rows, number % overlay.rows.total)
    layout = overlay.layout + ((number // overlay.rows.total).to(tl.int64) * overlay.plane_size + block)
    first, masked = number * columns.total, 0 * number
    for start in range(0, columns.total, _CHUNK):
        masked += tl.sum((_chunk(overlay, layout, row, start)[1] >= 0).to(tl.int32))
    next_masked, next_full = first, first + masked
    for start in range(0, columns.total, _CHUNK):
        origin, code = _chunk(overlay, layout, row, start)
        steps = tl.where(code == _FULL, 1 << 16, (code >= 0).to(tl.int32))  # Two counts in one sum.
        before, total = tl.cumsum(steps, 0) - steps, tl.sum(steps)
        run = tl.where(code == _FULL, next_full + (before >> 16), next_masked + (before & 0xFFFF))
        store_run(runs, run, origin, 1, tl.maximum(code, _HIDDEN), code != _SKIPPED)
        next_masked, next_full = next_masked + (total & 0xFFFF), next_full + (total >> 16)
    # A tile that sees nothing still gets one box, past the last column, so that no kernel has an empty loop.
    boxes = next_full - first
    store_run(runs, first, (0, 0, columns.counts[2] * columns.box[2]), 1, _HIDDEN, boxes == 0)
    store_tile(tiles, number, corner, first, tl.where(boxes == 0, 1, masked), tl.maximum(boxes, 1))


_kernel = Kernel(overlay_kernel)


def _layout_of(selection: Selection) -> torch.Tensor:
    return selection.tables[0]


def rule_schedule(
    problem: Problem, selection: SelectionInput, order: Order, programs: int, by_head: bool = False
) -> BlockSchedule:
    """Return what `device_schedule` does, in one launch if the rule is an overlay."""
    tiling, by_key = order.tiling, order.rows_are_keys
    if not overlay.is_overlay(problem, tiling, by_key):
        return device_schedule(problem, selection, order, programs, by_head)
    rule, geometry, planner = selection.rule, tiling.geometry, selection.handle.planner
    (grid,), layout = rule.grids, layout_for(problem, tiling, by_key)
    tables = make_tables(
        overlay.overlay_tables, rule, tiling, by_key, *layout.lookups, problem.is_invariant, order.encode
    )
    masks, codes, row_table, column_table, *places = planner.read(tables)
    blocks = block_counts(grid.query_block, rule.query_shape), block_counts(grid.key_block, rule.key_shape)
    shape = tuple(map(math.prod, blocks))
    chosen = planner.compute_new((*grid.planes, *shape), torch.bool, _layout_of, selection.handle)
    sides = [(layout.queries, shape[1]), (layout.keys, 1)][:: -1 if by_key else 1]
    rows, columns = (
        Boxes(table, table.shape[1], side.counts, side.box, stride)
        for table, (side, stride) in zip((row_table, column_table), sides, strict=True)
    )
    count = rows.total * math.prod(layout.planes)
    tiles = planner.empty((count * Tile.WIDTH,), torch.int32)
    runs = planner.empty(((count * columns.total + LOOKAHEAD) * Run.WIDTH,), torch.int32)
    arguments = Overlay(chosen.view(torch.uint8), math.prod(shape), rows, columns, tuple(places), codes)
    planner.launch(_kernel, count, _Config(), arguments, tiles, runs)

    group, member = problem.group if order.sums_groups else 1, rows.total * rule.by_head
    heads, planes = (
        problem.heads // group,
        Planes(rows.total * layout.planes[1] * rule.by_batch, member * group, member),
    )
    shapes = geometry.row_shape, geometry.column_shape, geometry.dilation
    counts = rows.total, problem.batch if by_head else heads, rows.total * problem.batch * heads
    return BlockSchedule(tiles, runs, masks, *shapes, *counts, 0, planes)
