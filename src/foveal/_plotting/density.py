"""Compute the fraction of visible pairs in each cell of a mask, without building the mask."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from .._core.patterns.geometry import RANK, Geometry, Indices

Density = NDArray[np.floating]

_SAMPLES = 16
_GOLDEN = (5**0.5 - 1) / 2


def sample_places(count: int, length: int, turn: int = 0) -> Indices:
    """Sample one place from each of `count` equal intervals. Each `turn` gives other places.

    Evenly spaced places could all fall on one column of a map.
    """
    steps = np.arange(count)
    return ((steps + (0.5 + (steps + turn * count) * _GOLDEN) % 1) * length / count).astype(np.int64)


def find_key_ranges(geometry: Geometry, queries: Indices) -> tuple[Indices, Indices]:
    """Return each query's first key on every axis and how many it sees there, each as `[axes, queries]`."""
    first, count = np.zeros((2, RANK, len(queries)), np.int64)
    for a, coordinate in enumerate(np.unravel_index(queries, geometry.row_shape)):
        position, residue = np.divmod(coordinate, geometry.dilation[a])
        for part in geometry.parts:
            members = (part.residues[a].start <= residue) & (residue < part.residues[a].stop)
            low, high = part.axes[a].bounds(position[members])
            first[a, members], count[a, members] = low * geometry.dilation[a] + residue[members], high - low
    return first, count


def mask_density(geometry: Geometry, tokens: range, cell: int) -> Density:
    """Return a geometry's density among these tokens, in squares of `cell`. Large cells sample their queries."""
    edges = np.append(np.arange(tokens.start, tokens.stop, cell), tokens.stop)
    sizes = np.diff(edges)
    # Evenly spaced samples could all fall on one column of a map.
    places = (np.arange(cell) + 0.5) / cell if cell <= _SAMPLES else np.arange(_SAMPLES) * _GOLDEN % 1
    seen = sum(
        np.diff(_count_keys_before(geometry, edges[:-1] + (at * sizes).astype(np.int64), edges)) for at in places
    )
    return seen / (len(places) * sizes)


def _count_keys_before(geometry: Geometry, queries: Indices, numbers: Indices) -> Indices:
    """Return `[queries, numbers]`: how many of each query's keys have a lower token number."""
    first, count = (array[:, :, None] for array in find_key_ranges(geometry, queries))
    # One more slice on the first axis gives the number past the last token a coordinate.
    coordinates = np.unravel_index(numbers, (geometry.column_shape[0] + 1, *geometry.column_shape[1:]))
    before, per_slice = np.zeros((), np.int64), np.ones((), np.int64)
    for a in reversed(range(RANK)):
        steps, off = np.divmod(coordinates[a] - first[a], geometry.dilation[a])
        is_key = (off == 0) & (steps >= 0) & (steps < count[a])
        before = (steps + (off > 0)).clip(0, count[a]) * per_slice + is_key * before
        per_slice = per_slice * count[a]
    return before


def pool(visible: NDArray[np.bool_], cells: int) -> Density:
    """Average a bool array down to at most `cells` cells per axis."""
    density = visible.astype(np.float32)
    for a, size in enumerate(visible.shape):
        if size > cells:
            edges = np.arange(cells + 1) * size // cells
            sums = np.add.reduceat(density, edges[:-1], a)
            density = (sums.swapaxes(a, -1) / np.diff(edges)).swapaxes(a, -1)
    return density
