"""Count the pairs that a pattern keeps from the shapes alone, for FLOP counts."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .base import Pattern, Shape
from .geometry import Band, Indices
from .interval import Interval
from .joins import Joined, Union, list_members

_ROWS_AT_ONCE = 1 << 16


def most_pairs(pattern: Pattern, queries: Shape, keys: Shape) -> int:
    """Count the visible pairs of one batch entry and head, without reading a tensor.

    A pattern that holds tensors counts as hiding nothing. In a join with a `Neighborhood`, the two are taken to share
    as many pairs as they can under `&`, and as few under `|`. Every other count is exact.
    """
    if 0 in (*queries, *keys):
        return 0
    pattern = pattern._for_shapes(queries, keys)
    if pattern._has_geometry:
        return pattern._geometry(queries, keys).pairs()
    sizes = math.prod(queries), math.prod(keys), len(keys)
    windows = [member for member in list_members(pattern) if _is_on_axes(member, len(keys))]
    pairs = _count_in_intervals(pattern, *sizes, windows_see=True)
    if not windows:
        return pairs
    inside = sum(_count_in_windows(window, queries, keys) for window in windows)
    return min(pairs, inside + _count_in_intervals(pattern, *sizes, windows_see=False))


def _count_in_windows(pattern: Any, queries: Shape, keys: Shape) -> int:
    """Count a spatial pattern's pairs. Where it has no geometry, every window counts as whole."""
    if pattern._for_shapes(queries, keys) is pattern:
        return pattern._geometry(queries, keys).pairs()
    return math.prod(queries) * math.prod(window.size for window in pattern._windows(len(keys)))


def _is_on_axes(pattern: Pattern, rank: int) -> bool:
    """Return whether a pattern is spatial, and no interval of token numbers at this rank."""
    return pattern._is_spatial and not (rank == 1 and isinstance(pattern, Interval))


def _count_in_intervals(pattern: Pattern, queries: int, keys: int, rank: int, windows_see: bool) -> int:
    """Count the pairs as if every spatial pattern saw all keys (`windows_see`), or none.

    Each row is cut wherever one of the pattern's intervals begins or ends, and the first key of each piece is tested.
    """
    pairs = 0
    for first in range(0, queries, _ROWS_AT_ONCE):
        rows = np.arange(first, min(first + _ROWS_AT_ONCE, queries))[:, None]
        ends, sees = _find_intervals(pattern, rows, queries, keys, rank, windows_see)
        cuts = np.sort(np.hstack(ends), 1)
        pairs += int((np.diff(cuts) * sees(cuts[:, :-1])).sum())
    return pairs


def _find_intervals(
    pattern: Pattern, rows: Indices, queries: int, keys: int, rank: int, windows_see: bool
) -> tuple[list[Indices], Callable[[Indices], np.ndarray]]:
    """Return the ends of all intervals in these rows, and a function that tests `[rows, n]` key numbers."""
    if isinstance(pattern, Joined):
        parts = [_find_intervals(part, rows, queries, keys, rank, windows_see) for part in pattern.parts]
        join = np.logical_or if isinstance(pattern, Union) else np.logical_and
        return [end for ends, _ in parts for end in ends], lambda at: join.reduce([sees(at) for _, sees in parts])
    if _is_on_axes(pattern, rank):
        low, high = Band.whole(queries, keys * windows_see).bounds(rows)
    else:
        low, high = pattern._cover(rows, queries, keys)
    return [low, high], lambda at: (low <= at) & (at < high)
