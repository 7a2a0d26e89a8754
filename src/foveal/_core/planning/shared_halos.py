"""Choose the tiling of `hopper`'s halo kernel for small windows, and estimate when it is fastest.

A tile of 8×8 rows shares one halo, so a column is read about half as often as with `portable`'s halos of 16 rows.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from ..patterns.geometry import Geometry
from .halos import halo_cost, problem_width, spans_of, tiled_cost
from .plan import EACH_ALONE, Tiling
from .problem import Problem
from .scoring import TABLE

ROW_BOX, STRIP = (1, 8, 8), (1, 2, 16)
"""A halo is a stack of strips, each of two *lines* of 16 columns."""
_FEWEST_STRIPS, _MOST_STRIPS = 4, 8
_MOST_LINES, _MOST_KEY_LINES = 10, 14  # Per warp. Registers hold a mask for each line, and in forward its scores.
_RATES = {32: (210, 27.5), 64: (290, 85)}
"""By the widest head dim served: an H200's picoseconds for a row and for each of its lines, forward and backward."""
_FEWEST_TILES = 32  # Per multiprocessor. With fewer, the gain is less than the host's time for TMA's descriptors.
_NARROW_DIM = 16  # Up to this head dim `portable` can beat its rates, as its kernels pad no further.


@functools.lru_cache(maxsize=1024)
def shared_tiling(geometry: Geometry) -> Tiling | None:
    """Return the tiling with one column box per tile, or None if some halo is too large for that or crosses a seam."""
    depth, height, width = (
        max(int(spans_of(part.axes[a], (side,)).max()) for part in geometry.parts) for a, side in enumerate(ROW_BOX)
    )
    strips = max(-(-height // STRIP[1]), _FEWEST_STRIPS)
    if geometry.wraps or depth > STRIP[0] or strips > _MOST_STRIPS or width > STRIP[2]:
        return None
    return Tiling(geometry, ROW_BOX, (STRIP[0], strips * STRIP[1], STRIP[2]), True, EACH_ALONE)


def lines_seen(geometry: Geometry) -> tuple[int, int]:
    """Return the median and the largest number of lines of keys seen by a warp, which holds two lines of a tile."""
    spans = np.sort(np.concatenate([spans_of(part.axes[1], (2,))[0] for part in geometry.parts]))
    return int(spans[(len(spans) - 1) // 2]), int(spans[-1])


def _fits(geometry: Geometry, most_lines: int) -> bool:
    return shared_tiling(geometry) is not None and lines_seen(geometry)[1] <= most_lines


def _count_tiles(geometry: Geometry) -> int:
    return math.prod(-(-rows // side) for rows, side in zip(geometry.parts[0].rows, ROW_BOX, strict=True))


def _estimate_cost(problem: Problem) -> float:
    """Estimate the halo kernel, in the unit of `tiled_cost`."""
    geometry, (row, line) = problem.geometry, _RATES[problem_width(problem)]
    return _count_tiles(geometry) * math.prod(ROW_BOX) * (row + lines_seen(geometry)[1] * line)


def _can_use_halo_kernel(problem: Problem) -> bool:
    """Return whether the halo kernel supports the problem's window, head dim and options."""
    geometry, scoring = problem.geometry, problem.scoring
    is_plain = scoring.softcap is None and [term.role for term in scoring.terms] in ([], [TABLE])
    is_served = is_plain and problem.rule is None and problem.group == 1 and problem_width(problem) in _RATES
    if problem.is_empty or not is_served or geometry.window is None or geometry.is_sequence:
        return False
    return max(geometry.window) <= STRIP[2] and _fits(geometry, _MOST_LINES)


@functools.lru_cache(maxsize=1024)
def use_halo_kernel(problem: Problem) -> bool:
    """Return whether `hopper` runs its halo kernel in forward, in place of its tiled kernel."""
    return _can_use_halo_kernel(problem) and _estimate_cost(problem) < tiled_cost(problem, "hopper")


@functools.lru_cache(maxsize=1024)
def use_halo_kernel_in_backward(problem: Problem) -> bool:
    """Return whether `hopper` runs its halo kernel in backward too.

    Windows shift at the edges, so keys there can have larger halos than any query.
    """
    return use_halo_kernel(problem) and _fits(problem.geometry.transposed(), _MOST_KEY_LINES)


def can_run_unfused(problem: Problem) -> bool:
    """Return whether the halo kernel supports the unfused operations, which need a window of half a line at most."""
    return _can_use_halo_kernel(problem) and (problem.geometry.window or STRIP)[2] <= STRIP[2] // 2


def halo_kernel_pays(problem: Problem) -> bool:
    """Return whether the halo kernel should also beat `portable`'s small-window kernel."""
    if problem.hardware is None or max(problem.dim, problem.value_dim) <= _NARROW_DIM or not use_halo_kernel(problem):
        return False
    tiles = problem.batch * problem.heads * math.prod(problem.geometry.dilation) * _count_tiles(problem.geometry)
    has_enough = not problem.is_invariant and tiles >= _FEWEST_TILES * problem.hardware.multiprocessors
    return has_enough and _estimate_cost(problem) < halo_cost(problem)
