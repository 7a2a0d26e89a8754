"""Cut the sequences of `Packed` and `Lengths` into tiles, and batch the tiles of similar size.

A tile holds queries and keys of one sequence only, and its padding repeats them. So the work follows the sequences'
own lengths, a NaN cannot leave its sequence, and keys past a length are never read.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...._runtime.tables import to_device
from ...patterns.geometry import Indices
from ...patterns.rules import Stretch
from ...patterns.selection import Planes, Selection
from ...planning.cuts import ragged
from ...planning.problem import Problem
from ...planning.selected import planes_of
from .batches import LANES, Batch, make_rule_batch, make_tokens, most_pairs
from .tokens import Tokens

_NARROW_BAND = 512  # Keys. Up to here, tiles of half the height save more masked pairs than they cost.
_LONE_SHARE = 1 / 4  # Of the budget. A larger tile gains more from being read in place than from sharing a step.
_STEP_WORK = 6  # The host time of a step, in multiply-adds per element of the budget.
_PAIRS_PER_TEST = 1 << 15


class _Tiles(NamedTuple):
    """Runs of queries, each with the run of keys that they see. Every field has one element per tile."""

    entry: Indices
    first_row: Indices
    rows: Indices
    first_column: Indices
    columns: Indices

    def take(self, which: Indices) -> _Tiles:
        return _Tiles._make(field[which] for field in self)


def make_varlen_batches(
    problem: Problem, selection: Selection, height: int, budget: int
) -> Iterator[tuple[Planes, Batch]]:
    """Yield batches of about `budget` elements, in which each query occurs once, with the planes that they are for.

    Tiles that need a mask have at most `height` queries. Those of queries that see no key have no columns.
    """
    low, high = selection.spans[0].transpose(0, 1).contiguous().cpu().numpy()  # The first span is the sequences'.
    tiles = _cut_tiles(problem, selection, low, high, height)
    is_lone = _count_elements(problem, tiles.rows, tiles.columns) * problem.heads > _LONE_SHARE * budget
    small = tiles.take(np.flatnonzero(~is_lone))
    groups = list(_group_tiles(problem, small, budget))
    for _, heads in planes_of(selection.rule, 1, problem.heads):
        for tile in np.stack(tiles, 1)[is_lone].tolist():
            planes = slice(tile[0], tile[0] + 1), heads
            yield planes, _make_lone_batch(problem, selection, planes, tile[1:], low[tile[0]], high[tile[0]])
        planes = slice(0, problem.batch), heads
        for members, rows, columns in groups:
            step = max(budget // (_count_elements(problem, rows, columns) * problem.heads), 1)
            for at in range(0, len(members), step):
                some = small.take(members[at : at + step])
                yield planes, _make_padded_batch(problem, selection, planes, some, (rows, columns), low, high)


def _count_elements(problem: Problem, rows: Any, columns: Any) -> Any:
    """Count the logits and operands of a tile, per query head."""
    return rows * columns + (rows + columns // problem.group) * max(problem.dim + problem.value_dim, 1)


def _list_sequences(problem: Problem, selection: Selection) -> tuple[Indices, Indices, Indices]:
    """Return the batch entry, first query and number of queries of each sequence that has any.

    The padding after an entry's last sequence is listed as one more sequence.
    """
    sequences, queries = selection.rule.sequences, problem.queries
    assert sequences is not None
    edges = np.arange(problem.batch + 1) * queries
    if sequences.is_packed:
        offsets = selection.tensors[sequences.key if sequences.query is None else sequences.query]
        edges = np.append(offsets.cpu().numpy().astype(np.int64), queries)
    elif sequences.query is not None:
        edges = edges.repeat(2)[:-1]
        edges[1::2] += selection.tensors[sequences.query].cpu().numpy()
    counts = edges[1:] - edges[:-1]
    entry, start = np.divmod(edges[:-1][counts > 0], queries)
    return entry, start, counts[counts > 0]


def _cut_tiles(problem: Problem, selection: Selection, low: Indices, high: Indices, height: int) -> _Tiles:
    """Cut each sequence into tiles, from its start. `low` and `high` bound each query's keys, and never fall."""
    entry, start, count = _list_sequences(problem, selection)
    first, last = (entry, start), (entry, start + count - 1)
    keys = (high[last] - low[first]).astype(np.int64).clip(1)
    heights = (most_pairs(keys) // (keys * problem.group)).clip(1)
    is_band = (low[first] != low[last]) | (high[first] != high[last])
    if not isinstance(selection.rule.root, Stretch):
        heights = heights.clip(max=height)
    elif is_band.any():
        widest = np.maximum.reduceat((high - low).ravel(), entry * problem.queries + start)
        heights = np.where(is_band, np.minimum(heights, np.where(widest > _NARROW_BAND, height, height // 2)), heights)
    sequence, place = ragged(-(-count // heights))
    entry, skipped = entry[sequence], place * heights[sequence]
    first_row, rows = start[sequence] + skipped, np.minimum(count[sequence] - skipped, heights[sequence])
    first_column = low[entry, first_row].astype(np.int64)
    return _Tiles(entry, first_row, rows, first_column, (high[entry, first_row + rows - 1] - first_column).clip(0))


def _round_up(sizes: Indices, unit: int) -> Indices:
    """Round sizes up to multiples of `unit`, and large ones to their four leading bits."""
    units = np.maximum(1 << (np.frexp(sizes)[1] - 4).clip(0), unit)
    return -(-sizes // units) * units


def _group_tiles(problem: Problem, tiles: _Tiles, budget: int) -> Iterator[tuple[Indices, int, int]]:
    """Yield the indices of tiles that are padded to one shape, with its numbers of rows and columns.

    Columns fill whole SIMD vectors, past which PyTorch's softmax is several times slower. Two groups merge if their
    padding costs less than a step, but not in deterministic mode: there a tile's shape must depend on the tile alone.
    """
    if not len(tiles.rows):
        return
    rows, columns = _round_up(tiles.rows, 1), _round_up(tiles.columns, LANES)
    shapes = columns << 32 | rows
    order = np.argsort(shapes, kind="stable")
    _, starts, counts = np.unique(shapes[order], return_index=True, return_counts=True)
    may_merge = not torch.are_deterministic_algorithms_enabled()

    def work(count: int, rows: int, columns: int) -> int:
        """Estimate multiply-adds. The constants stand for the cost of a key, a query and a logit by themselves."""
        return count * problem.heads * (rows + 4) * (columns + 16) * (problem.dim + problem.value_dim + 32)

    groups: list[tuple[int, int, int]] = []
    for group in zip(counts.tolist(), rows[order[starts]].tolist(), columns[order[starts]].tolist(), strict=True):
        if may_merge and groups and bool(groups[-1][2]) == bool(group[2]):
            merged = groups[-1][0] + group[0], max(groups[-1][1], group[1]), group[2]
            if work(*merged) - work(*groups[-1]) - work(*group) < _STEP_WORK * budget:
                groups[-1] = merged
                continue
        groups.append(group)
    at = 0
    for count, height, width in groups:
        yield np.sort(order[at : at + count]), height, width
        at += count


def _make_lone_batch(
    problem: Problem, selection: Selection, planes: Planes, tile: list[int], low: Indices, high: Indices
) -> Batch:
    """Return the batch of one tile, which needs no padding. `low` and `high` are those of its batch entry."""
    first_row, rows, first_column, columns = tile
    queries, keys = slice(first_row, first_row + rows), slice(first_column, first_column + columns)
    if columns and not isinstance(selection.rule.root, Stretch):
        numbers, among = (torch.arange(run.start, run.stop, device=problem.device) for run in (queries, keys))
        return make_rule_batch(selection, planes, numbers, among, problem.dim + problem.value_dim, skip=True)
    visible = _mask_intervals(problem, low[None, queries] - first_column, high[None, queries] - first_column, columns)
    return Batch(Tokens(1, queries), Tokens(1, keys), visible, _count_elements(problem, rows, columns))


def _make_padded_batch(
    problem: Problem,
    selection: Selection,
    planes: Planes,
    tiles: _Tiles,
    shape: tuple[int, int],
    low: Indices,
    high: Indices,
) -> Batch:
    """Return the batch of these tiles, each padded to `shape` by repeating its last query and its last key."""
    (height, width), device = shape, problem.device
    entries = to_device(tiles.entry, device) if problem.batch > 1 else None

    def pad(first: Indices, count: Indices, length: int) -> Indices:
        return first[:, None] + np.minimum(np.arange(length), count[:, None] - 1)

    queries = pad(tiles.first_row, tiles.rows, height)
    rows = make_tokens(queries, np.arange(height) < tiles.rows[:, None], device, entries)
    columns = make_tokens(pad(tiles.first_column, tiles.columns, width), None, device, entries)
    if width and not isinstance(selection.rule.root, Stretch):
        is_real = to_device(np.arange(width) < tiles.columns[:, None, None, None], device)
        visible: Tensor | None = _test_tiles(selection, planes, rows.listed(device), columns.listed(device)) & is_real
    else:
        places = tiles.entry[:, None] * problem.queries + queries
        first = tiles.first_column[:, None].astype(low.dtype)
        visible = _mask_intervals(problem, low.take(places) - first, high.take(places) - first, width)
    return Batch(rows, columns, visible, rows.tiles * _count_elements(problem, height, width))


def _mask_intervals(problem: Problem, low: Indices, high: Indices, columns: int) -> Tensor | None:
    """Return the mask in which `[tiles, rows]` queries see the columns from `low` to `high`, or None if that is all.

    It has a single row if the queries of each tile agree.
    """
    has_low = low[:, -1].any()
    if not columns or (not has_low and high[:, 0].min() == columns):
        return None
    if not has_low and (high[:, 0] == high[:, -1]).all():
        high = high[:, :1]
    places = np.arange(columns, dtype=high.dtype)
    visible = places < high[:, None, :, None]
    if has_low:
        visible &= places >= low[:, None, :, None]
    return to_device(visible, problem.device)


def _test_tiles(selection: Selection, planes: Planes, queries: Tensor, keys: Tensor) -> Tensor:
    """Return the `[tiles, 1, rows, columns]` mask of a rule, from `[tiles, ·]` token numbers.

    A selection tests all queries against all keys. So it gets a few tiles at a time, and the diagonal is kept.
    """
    step = max(math.isqrt(_PAIRS_PER_TEST // (queries.shape[1] * keys.shape[1])), 1)
    parts = []
    for rows, columns in zip(queries.split(step), keys.split(step), strict=True):
        pairs = selection.visible(planes, rows.flatten(), columns.flatten()).reshape(*rows.shape, *columns.shape)
        parts.append(pairs.diagonal(0, 0, 2).permute(2, 0, 1))
    return torch.cat(parts)[:, None]
