"""A tensor's levels, as frames within frames. Lengths are in cells, and rows run downward."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import is_color_like, to_rgba
from matplotlib.figure import Figure
from numpy.typing import NDArray

from .._inspection import concrete_shape
from .._tensor import Tensor
from . import CELL, INK, MUTED, PAPER, UNUSED

_MOST_CELLS, _MOST_NUMBERED = 1 << 16, 1 << 10
_PADDING, _GAP, _MARGIN = 0.16, 0.22, 0.15
_CELL_INCHES, _LEAST_NUMBERED_INCHES, _FIGURE_INCHES = 0.3, 0.17, (0.3, 16)
_SQUARE = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])

Points = NDArray[np.float64]
"""`(x, y)` in the last dimension."""


class Drawing:
    def __init__(self, tensor: Tensor, color: Any) -> None:
        shapes = _drawable_shapes(tensor)
        if color is not None and not is_color_like(color):
            raise ValueError(f"color must be a Matplotlib colour, such as 'C1' or '#a9c8ee', got {color!r}")
        self.color = to_rgba(CELL if color is None else color)
        self.positions = _positions(tensor)
        self.extent, self.levels = _laid_out(shapes)
        self.scale = min(_CELL_INCHES, _FIGURE_INCHES[1] / (self.extent.max() + 2 * _MARGIN))
        width, height = np.maximum(self.scale * (self.extent + 2 * _MARGIN), _FIGURE_INCHES[0])
        self.inches = float(width), float(height)

    def draw(self, figure: Figure) -> Figure:
        figure.set(facecolor=PAPER, layout_engine="none")
        axes = figure.add_axes((0, 0, 1, 1), aspect="equal")
        axes.set(xlim=(-_MARGIN, self.extent[0] + _MARGIN), ylim=(self.extent[1] + _MARGIN, -_MARGIN))
        axes.set_axis_off()
        *framed, (cells, _) = self.levels
        weight = self.scale / _CELL_INCHES
        for depth, (corners, size) in enumerate(framed):
            edge, width = (MUTED, 0.8) if depth else (INK, 1.4)
            frames = corners[:, None] + _SQUARE * size
            axes.add_collection(PolyCollection(list(frames), facecolors="none", edgecolors=edge, lw=width * weight))
        is_valid = np.ones(len(cells), bool) if self.positions is None else self.positions >= 0
        squares, colors = cells[:, None] + _SQUARE, np.where(is_valid[:, None], self.color, to_rgba(UNUSED))
        axes.add_collection(PolyCollection(list(squares), facecolors=colors, edgecolors=PAPER, lw=weight))
        crosses = (cells[~is_valid, None] + 0.3 + 0.4 * _SQUARE)[:, [[0, 2], [1, 3]]].reshape(-1, 2, 2)
        axes.add_collection(LineCollection(list(crosses), colors=MUTED, lw=0.8 * weight))
        if self.positions is not None and len(cells) <= _MOST_NUMBERED and self.scale >= _LEAST_NUMBERED_INCHES:
            self._number(axes, cells[is_valid], self.positions[is_valid])
        return figure

    def _number(self, axes: Axes, cells: Points, positions: NDArray[np.int64]) -> None:
        digits = len(str(positions.max(initial=0)))
        points = 72 * self.scale * min(0.42, 1.25 / digits)
        red, green, blue, alpha = self.color
        is_dark = alpha * (1 - 0.3 * red - 0.59 * green - 0.11 * blue) > 0.5
        for (x, y), position in zip(cells + 0.5, positions, strict=True):
            axes.text(x, y, str(position), ha="center", va="center_baseline", size=points, c=PAPER if is_dark else INK)


def _drawable_shapes(tensor: Tensor) -> list[tuple[int, ...]]:
    shapes = [concrete_shape(level) for level in tensor._levels()]
    for depth, shape in enumerate(shapes):
        if len(shape) > 2:
            advice = "squeeze, index or flatten it, or use visualize_arrangement"
            raise ValueError(f"a level can have at most 2 dimensions, but level {depth} has shape {shape}; {advice}")
    cells = math.prod(map(math.prod, shapes))
    if not 1 <= cells <= _MOST_CELLS:
        raise ValueError(f"a picture needs from 1 to {_MOST_CELLS:,} cells, but levels {shapes} make {cells:,}")
    return shapes


def _positions(tensor: Tensor) -> NDArray[np.int64] | None:
    """None for an inner level on its own, or if a symbol decides them."""
    try:
        return tensor.eval().ravel()
    except ValueError:
        return None


def _laid_out(shapes: list[tuple[int, ...]]) -> tuple[Points, list[tuple[Points, Points]]]:
    """The size of the whole. For each level, outermost first: its elements' corners in row-major order, and size."""
    size, gap, extent = np.ones(2), 0.0, np.zeros(2)
    local: list[tuple[Points, Points]] = []
    for shape in reversed(shapes):
        rows, columns = (1, 1, *shape)[-2:]
        local.append((np.indices((rows, columns)).reshape(2, -1).T[:, ::-1] * (size + gap), size))
        extent = (size + gap) * (columns, rows) - gap
        size, gap = extent + 2 * _PADDING, _GAP
    origins, levels = np.zeros((1, 2)), []
    for offsets, size in reversed(local):
        corners = (origins[:, None] + offsets).reshape(-1, 2)
        levels.append((corners, size))
        origins = corners + _PADDING
    return extent, levels
