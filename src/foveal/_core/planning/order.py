"""Order the tiles of a 2-D or 3-D map so that they reuse keys from the L2 cache.

Tiles that run together should read the same columns. In raster order, a whole slice of a volume must stay cached until
the next slice has read it. Where that is too much, tiles go in bands: a band is swept along one axis, and is a few
tiles wide on the others. Cache misses cost power, and so clock speed, even when the kernel never waits for them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..patterns.geometry import RANK, Indices
from .cuts import Reach

_AT_ONCE = 128  # Tiles.
_OVERFLOW = 3  # Reads grow about as this power of what must stay cached, once that exceeds the cache.


class _Bands(NamedTuple):
    """One way to order tiles in bands."""

    axis: int
    """The axis along which bands are swept."""
    sizes: tuple[int, ...]
    """How many tiles along each axis run at the same time."""


def _count_columns(reach: Reach, size: int) -> Indices:
    """Count the columns that each group of `size` row boxes reads."""
    starts, (low, high) = np.arange(0, len(reach.origin), size), reach.some
    return np.maximum(np.maximum.reduceat(high, starts) - np.minimum.reduceat(low, starts), 1)


def _list_even_sizes(count: int) -> list[int]:
    """List the group sizes that cut `count` into nearly equal groups, largest first."""
    return sorted({-(-count // groups) for groups in range(1, min(count, _AT_ONCE) + 1)}, reverse=True)


def _list_bands(counts: Sequence[int]) -> Iterator[_Bands]:
    """Yield the candidate orders for a map with these numbers of tiles. Raster order comes first."""
    for axis in (a for a in range(RANK) if counts[a] > 1):
        for across in itertools.product(*(_list_even_sizes(count) for a, count in enumerate(counts) if a != axis)):
            depth = -(-_AT_ONCE // math.prod(across))
            if depth <= counts[axis]:
                yield _Bands(axis, (*across[:axis], depth, *across[axis:]))


def in_bands(reaches: Sequence[Reach], cached: int) -> Indices | slice:
    """Return the permutation of row-major tiles that reads least, given a cache that holds `cached` columns."""
    counts = [len(reach.origin) for reach in reaches]
    known: dict[tuple[int, int], tuple[float, float]] = {}

    def read(axis: int, size: int) -> tuple[float, float]:
        """Return the columns that an average group of `size` row boxes reads, and the sum over all groups."""
        if (axis, size) not in known:
            spans = _count_columns(reaches[axis], size)
            known[axis, size] = float(spans.mean()), float(spans.sum())
        return known[axis, size]

    def held(bands: _Bands) -> float:
        return math.prod(read(a, size)[0] for a, size in enumerate(bands.sizes))

    def cost(bands: _Bands) -> float:
        once = math.prod(read(a, counts[a] if a == bands.axis else size)[1] for a, size in enumerate(bands.sizes))
        return once * max(held(bands) / cached, 1) ** _OVERFLOW

    raster = next(_list_bands(counts), None)
    if raster is None or held(raster) <= cached or (best := min(_list_bands(counts), key=cost)) == raster:
        return slice(None)
    places = np.unravel_index(np.arange(math.prod(counts)), counts)
    across = [a for a in range(RANK) if a != best.axis]
    bands = [places[a] // best.sizes[a] for a in reversed(across)]
    return np.lexsort([*(places[a] for a in across), places[best.axis], *bands])
