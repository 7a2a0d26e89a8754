"""Plans that the device lists from a selection, on the call's stream and without waiting for it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...patterns.geometry import RANK
from ...patterns.rules import Neighbors
from ...patterns.selection import Selection
from ...planning.device_plan import FIXED_MASKS, Layout, envelope, layout_for, sides_of
from ...planning.plan import Run, Tile, Tiling
from ...planning.problem import Problem
from ...planning.scoring import TENSOR
from .device_plan_kernels import Form, Lists, arrange_kernel, find_kernel, mask_kernel
from .device_tables import LOOKAHEAD, BlockSchedule, Planes, pin, resident_tables
from .launch import Kernel
from .rule import Table, Tests
from .score_mod import pair_strides, score_mod_fields
from .streams import Stream, address

_find, _mask, _arrange = Kernel(find_kernel), Kernel(mask_kernel), Kernel(arrange_kernel)

# Bytes. Where its bound is larger, a plan is counted first and given just what it needs, which waits for the device.
_MOST_UNCOUNTED, _MOST_UNCOUNTED_TO_KEEP = 1 << 30, 1 << 24
_MASK_PROGRAMS = 8  # Per multiprocessor.
_UNEVENNESS = 3  # Taken for the longest tile over the average one, which only the device knows.


class Order(NamedTuple):
    """What a kernel asks of its plan."""

    tiling: Tiling
    rows_are_keys: bool
    interleaved: bool
    """Whether masks are as `hopper` encodes them, or as `portable` does."""
    skips_padding: bool = False
    """As `Form` has it."""
    sums_groups: bool = False
    """Whether a batch-head is a key head, whose tile is walked once for each query head."""


@dataclass(frozen=True)
class _Config:
    rows_are_keys: bool
    cells: tuple[bool, ...]
    rows: int = 0
    columns: int = 0
    interleaved: bool = False
    repeats: bool = False
    ptx: bool = False
    strip: int = 16
    """Rows that are evaluated at a time."""
    aligned: bool = False

    @property
    def words(self) -> int:
        return self.rows * (4 if self.interleaved else -(-self.columns // 32))

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": 4, "num_stages": 1}


def can_skip_padding(problem: Problem) -> bool:
    """Whether forward can keep off padded keys without a copy. A bias for every pair wants its boxes aligned."""
    if problem.rule is None or not problem.rule.has_padding or problem.geometry.column_shape[:-1] != (1, 1):
        return False
    return not any(term.role == TENSOR and 1 not in (1, 1, *term.shape)[-2:] for term in problem.scoring.terms)


@functools.lru_cache(maxsize=1024)
def _settle(problem: Problem, order: Order, repeats: bool) -> tuple[Layout, _Config, _Config]:
    """Return the plan's layout, and the configs of the kernels that take boxes and of the one that takes pairs."""
    assert problem.rule is not None
    common = order.rows_are_keys, tuple(grid.cells is not None for grid in problem.rule.grids)
    rows, columns = map(math.prod, order.tiling.boxes)
    for_pairs = _Config(*common, rows, columns, order.interleaved, repeats, score_mod_fields(problem)["ptx"])
    layout = layout_for(problem, order.tiling, order.rows_are_keys)._replace(mask_words=for_pairs.words)
    return layout, _Config(*common), for_pairs


def _as_table(words: tuple[int, ...]) -> list[np.ndarray]:
    return [np.array(words).reshape(-1, 4)]


def _tests(selection: Selection, layout: Layout, stream: Stream) -> Tests:
    tables = []
    for grid, table, lookups in zip(selection.rule.grids, selection.tables, layout.lookups, strict=True):
        if grid.cells is None:
            tables.append(Table(table.view(torch.uint8), pair_strides(table), *lookups, (), 0))
        else:
            tables.append(Table(table, pair_strides(table), *lookups, selection.tensors[grid.place + 1], grid.cells))
    (program,), spans = resident_tables(_as_table, (layout.program,), stream), selection.spans
    return Tests._make((*program, spans, spans.shape[1], tuple(tables), layout.queries, layout.keys, layout.planes[1]))


def _allocate(make: Callable[..., Tensor], device: torch.device, *sizes: int) -> tuple[Tensor, list[Any]]:
    """Allocate one int32 tensor. Return it and the addresses of its parts, each on a multiple of 16 bytes."""
    *starts, total = 0, *itertools.accumulate(-(-size // 4) * 4 for size in sizes)
    memory = make(total + 4, dtype=torch.int32, device=device)
    return memory, [address(memory, start) for start in starts]


def _lists(device: torch.device, tiles: int, runs: int, masks: int) -> Lists:
    memory, (_, *parts) = _allocate(torch.zeros, device, 4, 3 * tiles, 2 * runs, 3 * masks, masks)
    return Lists._make((memory[:4].view(torch.int64), *parts, runs, masks))


def _check_count(boxes: int) -> None:
    if boxes >= 2**31 - 2**20:
        raise ValueError(f"pattern needs a plan of up to {boxes:,} boxes, over all batch entries and heads; 2**31 fit")


def _write_masks(problem: Problem, stream: Stream, config: _Config, *arguments: Any) -> None:
    most = _MASK_PROGRAMS * problem.hardware.multiprocessors if problem.hardware else 2
    programs = min(FIXED_MASKS + arguments[2].most_unsure, most)
    _mask.launch(stream, programs, config, *arguments, programs)


def _make(problem: Problem, selection: Selection, order: Order, sorts: bool, stream: Stream) -> tuple:
    """Plan on the device. Return the plan's memory, and the tiles, runs and masks in it."""
    (layout, for_boxes, for_pairs), device = _settle(problem, order, False), problem.device
    tests, tiles = _tests(selection, layout, stream), layout.tiles * math.prod(layout.planes)
    runs, masks = layout.runs, layout.masks
    lengths = selection.key_lengths if order.skips_padding else selection.spans
    form = Form(
        layout.tiles, int(layout.joins), int(order.tiling.hide_padding), int(sorts), int(order.skips_padding), lengths
    )
    if (
        layout.nbytes > (_MOST_UNCOUNTED if selection.plans is None else _MOST_UNCOUNTED_TO_KEEP)
        and not stream.is_capturing
    ):
        counted = _lists(device, tiles, 0, 0)
        _find.launch(stream, tiles, for_boxes, tests, form, counted)
        runs, masks = counted.counters.tolist()
    _check_count(max(runs, masks))
    lists = _lists(device, tiles, runs, masks)
    sizes = tiles * Tile.WIDTH, (runs + 1 + LOOKAHEAD) * Run.WIDTH, (FIXED_MASKS + masks) * for_pairs.words
    memory, plan = _allocate(torch.empty, device, *sizes)
    _find.launch(stream, tiles, for_boxes, tests, form, lists)
    _write_masks(problem, stream, for_pairs, tests, form, lists, plan[2])
    _arrange.launch(stream, tiles, for_boxes, tests, form, lists, *plan[:2])
    return memory, *plan


def _plan(problem: Problem, selection: Selection, order: Order, sorts: bool, stream: Stream) -> tuple:
    """Return the plan that the selection has kept, or else `_make` one."""
    kept, key = selection.plans, (order, sorts, _settle(problem, order, False)[0].planes)
    if kept is None:
        return _make(problem, selection, order, sorts, stream)
    by_stream = kept.setdefault(key, {})
    if stream.is_capturing:  # A captured plan is made only when its graph is replayed, and so is not kept.
        for plan in list(by_stream.values()):
            pin(plan)
            return plan
        return _make(problem, selection, order, sorts, stream)
    if stream not in by_stream:
        by_stream[stream] = _make(problem, selection, order, sorts, stream)
        selection.nbytes += by_stream[stream][0].nbytes
    return by_stream[stream]


def listed_schedule(
    problem: Problem, selection: Selection | None, order: Order, stream: Stream, programs: int, by_head: bool = False
) -> BlockSchedule:
    """Return the block schedule of a plan that is made on the device.

    `programs` is how many run at a time. With `by_head`, work goes head by head instead of entry by entry.
    """
    assert selection is not None
    rule, geometry = selection.rule, order.tiling.geometry
    layout, group = _settle(problem, order, False)[0], problem.group if order.sums_groups else 1
    sorts = geometry.is_sequence and not (rule.by_head and group > 1)  # The heads of a group must agree on a tile.
    _, *plan = _plan(problem, selection, order, sorts, stream)
    tiles, heads = layout.tiles, problem.heads // group
    member = tiles * rule.by_head
    planes = Planes(tiles * layout.planes[1] * rule.by_batch, member * group, member)
    batch_heads = problem.batch * heads
    tail = min(math.ceil(1.5 * programs * _UNEVENNESS / tiles), batch_heads) if sorts and layout.masks else 0
    shapes = geometry.row_shape, geometry.column_shape, geometry.dilation
    return BlockSchedule._make(
        (*plan, *shapes, tiles, problem.batch if by_head else heads, tiles * batch_heads, tail, planes)
    )


def _envelope_tables(tiling: Tiling, neighbors: tuple[Neighbors, ...]) -> list[np.ndarray]:
    """Return the envelope's tables, and its boxes as a list of unsure ones."""
    (tiles, runs), keys = envelope(tiling, neighbors), sides_of(tiling, False)[1]
    boxes = np.ravel_multi_index(tuple((runs[:, Run.ORIGIN : Run.ORIGIN + RANK] // keys.box).T), keys.counts)
    return [tiles, runs, np.column_stack([0 * boxes, np.arange(len(tiles)).repeat(tiles[:, Tile.RUNS]), boxes])]


def envelope_schedule(problem: Problem, selection: Selection | None, order: Order, stream: Stream) -> BlockSchedule:
    """Return a block schedule for kernels that sum a box over planes.

    All planes share the rule's `envelope`, and each has its own masks of it. A run's mask is its number plus
    `FIXED_MASKS`, plus the offset of the plane.
    """
    assert selection is not None
    rule, geometry, (layout, _, for_pairs) = selection.rule, order.tiling.geometry, _settle(problem, order, True)
    tiles, runs, unsure = resident_tables(_envelope_tables, (order.tiling, rule.neighbors), stream)
    count = runs.rows * math.prod(layout.planes)
    _check_count(count)
    _, (masks,) = _allocate(torch.empty, problem.device, (FIXED_MASKS + count) * for_pairs.words)
    lists = Lists(selection.spans, masks, masks, unsure.address, masks, runs.rows, count)
    form, tests = Form(tiles.rows, 0, 1, 0, 0, selection.spans), _tests(selection, layout, stream)
    _write_masks(problem, stream, for_pairs, tests, form, lists, masks)
    planes = Planes(runs.rows * layout.planes[1] * rule.by_batch, runs.rows * rule.by_head, 0)
    shapes, items = (
        (geometry.row_shape, geometry.column_shape, geometry.dilation),
        tiles.rows * problem.batch * problem.heads,
    )
    return BlockSchedule(tiles.address, runs.address, masks, *shapes, tiles.rows, problem.heads, items, 0, planes)
