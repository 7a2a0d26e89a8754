"""Choose boxes for `portable`'s small-window kernel, and estimate when it beats the tiled kernels.

A halo is all the columns that a few rows see: 4×4 rows of a 7×7 window see 10×10 columns. Cut to that exact size, it
wastes far fewer pairs than boxes whose sides are powers of two, but it is read again for every few rows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ..patterns.geometry import RANK, Axis, Geometry, Indices, Triple
from .boxes import fixed_boxes
from .problem import Problem, width_of
from .scoring import TABLE


class _Rates(NamedTuple):
    """An H200's picoseconds for one row and for one pair, in half precision, forward and backward together."""

    row: float
    pair: float


# By the widest head dim served. The rates for 256 are extrapolated.
_LOOPED = {32: _Rates(320, 4.5), 64: _Rates(500, 7.5), 128: _Rates(1100, 14), 256: _Rates(2400, 30)}
_TILED = {
    "hopper": {32: _Rates(310, 1.5), 64: _Rates(500, 1.7), 128: _Rates(750, 2.6), 256: _Rates(1500, 6)},
    "portable": {32: _Rates(340, 3.4), 64: _Rates(750, 3.7), 128: _Rates(1200, 6.2), 256: _Rates(2400, 13)},
}
_TILED_STEP = {"hopper": (128, 128), "portable": (64, 64)}
_BIAS_COST = 1.4  # The factor on a pair's cost, unless its bias is hoisted.
_TOKEN_COST = 8  # Picoseconds to read a column. Among boxes that fit one step, this favours the smaller.
# The small-window kernel may be a little slower than hopper's: its backward is deterministic and needs no dq_accum.
_PREFERENCE = {"hopper": 1.2, "portable": 1}
_BY_PARTS = {32: 1.15, 64: 1.4, 128: math.inf}
"""The factor on its cost where float32 is multiplied in parts, by the widest head dim. Few rows share their making."""
_LARGEST_WINDOW = 512  # No halo beyond it pays, so larger windows skip the search.

# Rows and columns of a step. Registers and shared memory set the largest.
_LOOPED_STEPS = {32: (16, 64), 64: (16, 32), 128: (32, 64), 256: (32, 32)}
_SINGLE_STEPS = {32: (16, 64), 64: (16, 32), 128: (16, 32), 256: (16, 16)}  # For float32, lone or not.
_COLUMNS_BY_PARTS = 32  # Parts need the registers.
_LONE_STEPS: dict[int, dict[int, dict[int, float]]] = {
    32: {16: {32: 400, 64: 420, 96: 500, 128: 590, 160: 760, 192: 900}},
    64: {16: {32: 570, 64: 655, 96: 1000, 128: 1330}},
    128: {16: {32: 1220}, 32: {64: 1330}},
    256: {},
}
"""The steps for tiles with a lone box, whose mask and biases are computed once for all batch entries.

By padded head dim, rows and columns, it gives the picoseconds of a row.
"""


class Halo(NamedTuple):
    """The small-window kernel's step and boxes for a geometry, and their estimated cost in picoseconds."""

    rows: int
    columns: int
    """The size of a step, which the boxes need not fill."""
    row_box: Triple
    column_box: Triple
    is_lone: bool
    """Whether every tile has a single box."""
    cost: float


@functools.lru_cache(maxsize=256)
def spans_of(axis: Axis, heights: tuple[int, ...]) -> Indices:
    """Return `[heights, tiles]`: how many columns each tile sees for each tile height, or 0 past the last tile."""
    height = np.array(heights)[:, None]
    first = np.arange(-(-axis.rows // min(heights))) * height
    low, high = axis.bounds(np.minimum([first, first + height - 1], axis.rows - 1))
    return np.maximum(high[1] - low[0], 1) * (first < axis.rows)


@functools.lru_cache(maxsize=256)
def _list_boxes(tokens: int, limits: Triple) -> Indices:
    """List all boxes of at most this many tokens whose sides are within `limits`."""
    sides = np.indices(limits).reshape(RANK, -1).T + 1
    return sides[sides.prod(1) <= tokens]


def _list_row_boxes(geometry: Geometry, rows: int) -> Indices:
    """List the row boxes that fill most of a step of `rows` rows."""
    boxes = _list_boxes(rows, tuple(min(axis.rows, rows) for axis in geometry.parts[0].axes))
    return boxes[-1:] if geometry.is_sequence else boxes[boxes.prod(1) > 0.7 * boxes.prod(1).max()]


def _measure_heights(axis: Axis, heights: Indices, measure: Callable[[Indices], Indices]) -> Indices:
    """Apply `measure` to the tiles' spans once for each distinct height, and return a result for each box."""
    least = int(heights.min())
    return measure(spans_of(axis, tuple(range(least, int(heights.max()) + 1))))[heights - least]


def _summarize(spans: Indices) -> Indices:
    """Return for each height the number of tiles, the sum of their spans, and the largest span."""
    return np.array([np.count_nonzero(spans, 1), spans.sum(1), spans.max(1)]).T


def _choose_lone_halo(geometry: Geometry, rows: int, costs: dict[int, float]) -> Halo | None:
    """Choose the cheapest boxes with one column box per tile, or None if no step is wide enough.

    `costs` gives the cost of a row for each width of step.
    """
    row_boxes, widths = _list_row_boxes(geometry, rows), list(costs)
    summaries = np.array(
        [
            [_measure_heights(axis, row_boxes[:, a], _summarize) for a, axis in enumerate(part.axes)]
            for part in geometry.parts
        ]
    )
    tiles, seen, _ = summaries[0].prod(0).T
    column_boxes = summaries[..., 2].max(0).T
    steps = np.searchsorted(widths, column_boxes.prod(1))
    cost = tiles * rows * np.array([*costs.values(), math.inf])[steps]
    best = int((cost + seen * _TOKEN_COST).argmin())
    if cost[best] == math.inf:
        return None
    boxes = tuple(row_boxes[best].tolist()), tuple(column_boxes[best].tolist())
    return Halo(rows, widths[steps[best]], *boxes, True, float(cost[best]))


def _choose_looped_halo(geometry: Geometry, rows: int, columns: int, rates: _Rates) -> Halo:
    """Choose the cheapest boxes for a kernel that loops over several column boxes per tile."""
    axes, window, row_boxes = geometry.parts[0].axes, geometry.window or (), _list_row_boxes(geometry, rows)
    reach = tuple(min(axis.columns, columns, 2 * size + rows) for axis, size in zip(axes, window, strict=True))
    column_boxes = _list_boxes(columns, reach)
    tiles, boxes = np.ones((len(row_boxes), 1)), np.ones((len(row_boxes), len(column_boxes)))
    for a, axis in enumerate(axes):
        counts = _measure_heights(
            axis, row_boxes[:, a], functools.partial(_count_boxes, widths=np.arange(1, reach[a] + 1))
        )
        tiles, boxes = tiles * counts[:, :1], boxes * counts[:, column_boxes[:, a]]
    cost = tiles * rows * rates.row + boxes * rows * columns * rates.pair
    reading = boxes * column_boxes.prod(1) * _TOKEN_COST
    row, column = divmod(int((cost + reading).argmin()), len(column_boxes))
    row_box, column_box = tuple(row_boxes[row].tolist()), tuple(column_boxes[column].tolist())
    return Halo(rows, columns, row_box, column_box, False, float(cost[row, column]))


def _count_boxes(spans: Indices, widths: Indices) -> Indices:
    """Return for each height the number of tiles, followed by the number of column boxes for each width."""
    lengths = np.arange(spans.max() + 1)
    repeats = np.array([np.bincount(each, minlength=len(lengths)) for each in spans])
    return repeats @ np.column_stack([lengths > 0, -(-lengths[:, None] // widths)])


def lone_reach(geometry: Geometry, row_box: Triple, column_box: Triple) -> Indices:
    """Return for each tile of the first part how many leading columns of its only box hold all that it sees."""
    x, y, z = np.ix_(
        *(spans_of(axis, (height,))[0] for axis, height in zip(geometry.parts[0].axes, row_box, strict=True))
    )
    return (((x - 1) * column_box[1] + y - 1) * column_box[2] + z).ravel()


def problem_width(problem: Problem) -> int:
    """Return the padded head dim that the rates are looked up by."""
    return width_of(max(problem.dim, problem.value_dim), 32)


def multiplies_parts(problem: Problem) -> bool:
    """Return whether float32 runs on the tensor cores, as `portable`'s `products` does it. That pays on Hopper."""
    is_hopper = problem.hardware is not None and problem.hardware.architecture == "sm_90"
    return problem.dtype == torch.float32 and is_hopper and problem_width(problem) in _BY_PARTS


def may_hoist(problem: Problem) -> bool:
    """Return whether biases can move out of the loop over the batch: they are the same for all entries, and small."""
    return all(problem.scoring.terms[place].role == TABLE for place in problem.scoring.biases)


@functools.lru_cache(maxsize=1024)
def halo_for(geometry: Geometry, width: int, dtype: torch.dtype, may_be_lone: bool, by_parts: bool = False) -> Halo:
    """Choose the small-window kernel's boxes for a geometry that has a window. A lone box is preferred."""
    rows, columns = (_SINGLE_STEPS if dtype == torch.float32 else _LOOPED_STEPS)[width]
    columns, rates = _COLUMNS_BY_PARTS if by_parts else columns, _LOOPED[width]
    steps = {rows: {columns: rates.row + columns * rates.pair}} if dtype == torch.float32 else _LONE_STEPS[width]
    may_be_lone = may_be_lone and not geometry.wraps  # A tile at the seam has a box on each side of it.
    lone = [halo for step in steps.items() if may_be_lone and (halo := _choose_lone_halo(geometry, *step))]
    return min(lone, key=lambda halo: halo.cost) if lone else _choose_looped_halo(geometry, rows, columns, rates)


def _bias_cost(problem: Problem) -> float:
    return _BIAS_COST if problem.scoring.biases else 1


@functools.lru_cache(maxsize=1024)
def count_steps(geometry: Geometry, rows: int, columns: int) -> tuple[int, int]:
    """Return the numbers of tiles and of boxes in one residue class, for a tiled kernel with a step of this size."""
    row_box, column_box = fixed_boxes(geometry, rows, columns)
    spans = [spans_of(axis, (row_box[a],)) for a, axis in enumerate(geometry.parts[0].axes)]
    boxes = math.prod(int(-(-each // side).sum()) for each, side in zip(spans, column_box, strict=True))
    return math.prod(each.size for each in spans), boxes


def tiled_cost(problem: Problem, backend: str) -> float:
    """Estimate a backend's tiled kernel in picoseconds, for one residue class of one batch entry and head."""
    (rows, columns), rates = _TILED_STEP[backend], _TILED[backend][problem_width(problem)]
    tiles, boxes = count_steps(problem.geometry, rows, columns)
    steps = boxes * _bias_cost(problem) + tiles * -(-problem.scoring.extras // columns)
    return tiles * rows * rates.row + steps * rows * columns * rates.pair


def halo_cost(problem: Problem, by_parts: bool = False) -> float:
    """Estimate the small-window kernel, in the unit of `tiled_cost`."""
    geometry, width = problem.geometry, problem_width(problem)
    halo = halo_for(geometry, width, problem.dtype, may_hoist(problem), by_parts)
    for_extras = math.prod(geometry.parts[0].rows) * problem.scoring.extras * _LOOPED[width].pair
    cost = halo.cost * (1 if halo.is_lone else _bias_cost(problem)) + for_extras
    return cost * _BY_PARTS[width] if by_parts else cost


def halos_pay(problem: Problem, rival: str, allows_parts: bool = True) -> bool:
    """Return whether the small-window kernel should beat the tiled kernel of the backend `rival`."""
    if problem.is_invariant and problem.band is not None:  # As in a batch of several lengths.
        return False
    window = problem.geometry.window
    is_small = window is not None and math.prod(window) <= _LARGEST_WINDOW and not problem.is_empty
    return (
        is_small
        and problem_width(problem) in _LOOPED
        and problem.decide(lambda each: _halos_cost_less(each.rounded, rival, allows_parts))
    )


@functools.lru_cache(maxsize=1024)
def _halos_cost_less(problem: Problem, rival: str, allows_parts: bool) -> bool:
    return (
        halo_cost(problem, allows_parts and multiplies_parts(problem)) < tiled_cost(problem, rival) * _PREFERENCE[rival]
    )


def halos_beat_tiles(problem: Problem) -> bool:
    """Return whether the small-window kernel should beat the tiled kernels of both backends."""
    return halos_pay(problem, "hopper") and halos_pay(problem, "portable")
