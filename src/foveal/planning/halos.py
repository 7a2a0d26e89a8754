"""Boxes for small windows, and when they pay.

A *halo* is all the columns that a few rows see. Cut to its exact size (4×4 rows of a 7×7 window see 10×10 columns), it
wastes far fewer pairs than boxes whose sides are powers of two, but is read again for every few rows.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np
import torch

from ..patterns.geometry import RANK, Axis, Geometry, Indices, Triple
from .boxes import fixed_boxes
from .cuts import Reach
from .problem import Problem, width_of

# Nanoseconds of an H200, fitted to forward passes in half precision. Each is a constant and a rate per head dim.
_HALO_PAIR, _HALO_TOKEN, _HALO_ROW = (0.35e-3, 0.005e-3), (0.0, 0.33e-3), (0.0, 0.5e-3)
_LOOP = 0.015, 0.2e-3  # Per row and per pair, where a tile has several boxes, whose masks are then read in turn.
_TILED_PAIR = {"hopper": (0.4e-3, 0.004e-3), "portable": (0.55e-3, 0.006e-3)}
_TILED_STEP = {"hopper": (128, 128), "portable": (64, 64)}
_TILED_START = 1.5  # Of a tile, in boxes.
_LARGEST_WINDOW = 1024  # No halo beyond it has been seen to pay, so larger windows skip the search.

# Rows and columns of a step, by the widest head dim served. Registers and shared memory set the largest.
_HALF_STEPS = {
    32: ((16, 32), (16, 64), (16, 128)),
    64: ((16, 32), (16, 64), (32, 128)),
    128: ((16, 32), (32, 64)),
    256: ((32, 32),),
}
_SINGLE_STEPS = {32: ((16, 32), (16, 64)), 64: ((16, 32),), 128: ((16, 32),), 256: ((16, 16),)}


class Halo(NamedTuple):
    rows: int
    columns: int
    """The size of a step, which the boxes need not fill."""
    row_box: Triple
    column_box: Triple
    is_lone: bool
    """Whether every tile has a single box."""
    cost: float


def _rate(cost: tuple[float, float], width: int) -> float:
    return cost[0] + cost[1] * width


def _spans(axis: Axis, height: int) -> Indices:
    start, end = Reach.of(axis, height, hide_padding=False).some
    return np.maximum(end - start, 1)


@functools.lru_cache(maxsize=1024)
def _counts(axis: Axis, height: int, widest: int) -> Indices:
    """Per width of a box, from 0: how many boxes the axis has. Width 0 counts its tiles."""
    spans, repeats = np.unique(_spans(axis, height), return_counts=True)
    boxes = -(-spans // np.arange(1, widest + 1)[:, None]) @ repeats
    return np.concatenate([[repeats.sum()], boxes])


@functools.lru_cache(maxsize=256)
def _shapes(tokens: int, limits: Triple) -> Indices:
    """All boxes of at most this many tokens."""
    sides = np.indices(limits).reshape(RANK, -1).T + 1
    return sides[sides.prod(1) <= tokens]


def _best(geometry: Geometry, rows: int, columns: int, width: int) -> Halo:
    axes, window = geometry.parts[0].axes, geometry.window
    assert window is not None
    limits = tuple(min(axis.rows, rows) for axis in axes)
    row_boxes = _shapes(rows, limits)
    tokens = row_boxes.prod(1)
    row_boxes = row_boxes[tokens > tokens.max() * (0.99 if geometry.is_sequence else 0.7)]
    reach = tuple(min(axis.columns, columns, 2 * size + rows) for axis, size in zip(axes, window, strict=True))
    column_boxes = _shapes(columns, reach)
    tiles, boxes = np.ones((len(row_boxes), 1)), np.ones((len(row_boxes), len(column_boxes)))
    for a, axis in enumerate(axes):
        counts = np.array([_counts(axis, height, reach[a]) for height in row_boxes[:, a].tolist()])
        tiles, boxes = tiles * counts[:, :1], boxes * counts[:, column_boxes[:, a]]
    per_box = rows * columns * _rate(_HALO_PAIR, width) + column_boxes.prod(1) * _rate(_HALO_TOKEN, width)
    cost = boxes * (per_box + (boxes > tiles) * rows * (_LOOP[0] + columns * _LOOP[1])) + tiles * rows * _rate(_HALO_ROW, width)
    row, column = divmod(int(cost.argmin()), len(column_boxes))
    row_box, column_box = tuple(row_boxes[row].tolist()), tuple(column_boxes[column].tolist())
    is_lone = all(
        _spans(axis, row_box[a]).max() <= column_box[a] for part in geometry.parts for a, axis in enumerate(part.axes)
    )
    return Halo(rows, columns, row_box, column_box, is_lone, float(cost[row, column]))


def problem_width(problem: Problem) -> int:
    return width_of(max(problem.dim, problem.value_dim), 32)


@functools.lru_cache(maxsize=1024)
def halo_for(geometry: Geometry, width: int, dtype: torch.dtype, most_columns: int = 128) -> Halo:
    """The cheapest cut of a geometry that has a window."""
    steps = (_SINGLE_STEPS if dtype == torch.float32 else _HALF_STEPS)[width]
    options = {(rows, min(columns, most_columns)): None for rows, columns in steps}
    return min((_best(geometry, *step, width) for step in options), key=lambda halo: halo.cost)


@functools.lru_cache(maxsize=1024)
def halos_pay(problem: Problem, rival: str) -> bool:
    """Whether the small-window kernel should beat the tiled kernel of the backend `rival`."""
    geometry, width = problem.geometry, problem_width(problem)
    if problem.is_empty or geometry.window is None or math.prod(geometry.window) > _LARGEST_WINDOW:
        return False
    rows, columns = _TILED_STEP[rival]
    row_box, column_box = fixed_boxes(geometry, rows, columns)
    counts = [_counts(axis, row_box[a], column_box[a]) for a, axis in enumerate(geometry.parts[0].axes)]
    tiles, boxes = (math.prod(int(each[at]) for each in counts) for at in (0, -1))
    halo = halo_for(geometry, width, problem.dtype)
    # Extra tokens cost both kernels their pairs, but the small one reads them again for every few rows.
    tokens, extras = math.prod(geometry.parts[0].rows), problem.scoring.extras
    tiled = (boxes + tiles * (_TILED_START - (-extras // columns))) * rows * columns * _rate(_TILED_PAIR[rival], width)
    per_extra = _rate(_HALO_PAIR, width) + _rate(_HALO_TOKEN, width) / halo.rows
    return halo.cost + tokens * extras * per_extra < tiled
