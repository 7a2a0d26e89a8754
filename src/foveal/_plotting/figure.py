"""Lay out the figure and fill its panels. Lengths are in inches."""

from __future__ import annotations

import io
import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from numpy.typing import NDArray

from . import panels
from .density import pool
from .panels import INK, MUTED
from .scene import Scene

_SIDE, _STRIP, _THINNEST, _BETWEEN_SLICES = 3.2, 0.3, 0.4, 0.15
_GUTTER, _RIGHT, _HEADING, _CAPTION, _NUMBERS, _LEGEND = 1.0, 0.35, 0.5, 0.68, 0.5, 0.4
_CELLS = 256  # Fewer than a panel has pixels, so that none is dropped.
_LONGEST_WHOLE, _SHORTEST_CROP = 96, 32  # Tokens of an axis.
_BOXES_ACROSS = 16, 48  # In the close-up of a sequence: usually, and at most to take in the query's keys.
_LONGEST_NAME = 110
_AXES = "frame", "row", "column"


class _Picture(Figure):
    """A figure on which panels and text are placed in inches from the top left."""

    def _repr_png_(self) -> bytes:
        """Return a PNG for IPython, which displays a plain `Figure` only once pyplot has chosen a backend."""
        encoded = io.BytesIO()
        self.savefig(encoded, format="png")
        return encoded.getvalue()

    def add_panel(self, left: float, top: float, width: float, height: float) -> Axes:
        across, down = self.get_size_inches()
        return self.add_axes((left / across, 1 - (top + height) / down, width / across, height / down))

    def write(self, left: float, top: float, text: str, **style: Any) -> None:
        across, down = self.get_size_inches()
        self.text(left / across, 1 - top / down, text, va="top", **style)

    def caption(self, left: float, top: float, title: str, *lines: str) -> None:
        """Write a title and lines of text above the panel that has this top left corner."""
        self.write(left, top - 0.25 - 0.17 * len(lines), title, color=INK, fontsize=10.5, fontweight="bold")
        for index, line in enumerate(lines):
            self.write(left, top - 0.04 - 0.17 * (len(lines) - index), line, color=MUTED, fontsize=8.5)


def draw(scene: Scene, name: str, whole: Scene | None = None) -> Figure:
    """Draw a scene's three panels: the mask, the boxes that a kernel visits, and the query's keys.

    If the scene is a grid among other tokens, the mask is that of the `whole`.
    """
    whole = scene if whole is None else whole
    is_flat, top = len(scene.shape) == 1, _HEADING + _CAPTION
    lefts = [_GUTTER + index * (_SIDE + _GUTTER) for index in range(2 if is_flat else 3)]
    strip_top = top + _SIDE + _NUMBERS + _CAPTION - 0.1
    bottom = strip_top + _STRIP if is_flat else top + _SIDE
    size = lefts[-1] + _SIDE + _RIGHT, bottom + _NUMBERS + _LEGEND
    figure = _Picture(figsize=size, dpi=100, facecolor=panels.PAPER)
    figure.set_layout_engine("none")
    heading = f"{textwrap.shorten(name, _LONGEST_NAME, placeholder=' …')} on {_format_shape(whole.shape)} tokens"
    heading += ", batch entry 0, head 0" * scene.has_planes
    figure.write(_GUTTER, 0.15, heading, color=INK, fontsize=min(13, 115 * (size[0] - _GUTTER) / len(heading)))

    keys = scene.keys()
    _draw_mask(figure, lefts[0], top, whole)
    if scene.is_sequence:
        _draw_sequence_boxes(figure, lefts[1], top, scene, keys)
        view = _choose_view(scene, keys)
    else:
        view = _draw_map_boxes(figure, lefts[1], top, scene)
    if is_flat:
        _draw_strip(figure, lefts[0], strip_top, scene, keys, view[0])
    else:
        _draw_map_keys(figure, lefts[2], top, scene, keys, view)
    _draw_legend(figure, has_query_box=not scene.is_sequence)
    return figure


def _draw_mask(figure: _Picture, left: float, top: float, scene: Scene) -> None:
    tokens, cell, share = range(scene.tokens), _choose_cell(scene.shape), scene.pairs_wanted / scene.tokens**2
    percent = np.format_float_positional(100 * share, 2 if scene.is_estimated else 3, fractional=False, trim="-")
    grain = "One cell per pair" if cell == 1 else f"Cells of {_format_shape((cell, cell))} pairs; darker ones hold more"
    figure.caption(left, top, "Mask", f"{'About ' * scene.is_estimated}{percent}% of all pairs are visible", grain)
    axes = figure.add_panel(left, top, _SIDE, _SIDE)
    panels.set_frame(axes, tokens, tokens, "query number", "key number")
    panels.shade(axes, scene.density(tokens, cell))
    panels.draw_grid(axes, tokens, tokens)
    panels.draw_query_row(axes, scene.number)


def _choose_cell(shape: tuple[int, ...]) -> int:
    """Choose how many tokens one cell of the mask spans. Cells that straddle rows or frames would draw a moiré."""
    least = -(-math.prod(shape) // _CELLS)
    periods = [math.prod(shape[a:]) for a in range(1, len(shape))]
    fitting = (n for n in range(least, 2 * least) if all(period % n == 0 or n % period == 0 for period in periods))
    return next(fitting, least)


def _caption_boxes(figure: _Picture, left: float, top: float, scene: Scene, title: str) -> None:
    rank = 1 if scene.is_sequence else len(scene.shape)
    sizes = f"{_format_shape(scene.query_box[-rank:])} queries by {_format_shape(scene.key_box[-rank:])} keys"
    if scene.box_tokens < scene.gpu_box:
        sizes += f" (scaled down from {scene.gpu_box})"
    cost = "No sampled pair is wanted" if scene.is_estimated else "No pair is wanted"
    if scene.pairs_wanted:
        ratio = scene.pairs_computed / scene.pairs_wanted
        cost = f"{'About ' * scene.is_estimated}{ratio:.2f} computed per pair wanted"
    if (classes := math.prod(scene.dilation)) > 1:
        cost += f"; one of {classes:,} classes"
    figure.caption(left, top, title, sizes, cost)


def _draw_sequence_boxes(figure: _Picture, left: float, top: float, scene: Scene, keys: NDArray[np.bool_]) -> None:
    """Draw the visited boxes of a sequence, as a close-up of the mask around the query."""
    step = scene.dilation[-1]
    box, (low, high) = scene.box_tokens * step, _find_extent(keys.ravel(), scene.number)
    if high - low + 4 * box > _BOXES_ACROSS[1] * box:
        low = high = scene.number
    tokens = _center_range(low, high, max(high - low + 4 * box, _BOXES_ACROSS[0] * box), scene.tokens)
    _caption_boxes(figure, left, top, scene, "Boxes visited" + ", near the query" * (len(tokens) < scene.tokens))
    axes, boxes = figure.add_panel(left, top, _SIDE, _SIDE), scene.boxes(tokens)
    panels.set_frame(axes, tokens, tokens, "query number", "key number")
    corners = np.stack([boxes.query_corner[:, -1], boxes.key_corner[:, -1]], 1)
    panels.draw_boxes(axes, corners - step / 2, np.array([box, box]), boxes.is_masked)
    panels.fade(axes, scene.density(tokens, -(-len(tokens) // _CELLS)) > 0)
    panels.draw_query_row(axes, scene.number)


def _draw_map_boxes(figure: _Picture, left: float, top: float, scene: Scene) -> list[range]:
    """Draw the key boxes that the query's box visits, and return the part of the map that is shown."""
    _caption_boxes(figure, left, top, scene, "Boxes visited by the query's box")
    boxes, wanted, rank = scene.boxes(), scene.keys(scene.query_box), len(scene.shape)
    step = np.array(scene.dilation[-rank:])
    corners, size = boxes.key_corner[:, -rank:], step * scene.key_box[-rank:]
    query_corner, query_size = scene.corner(scene.query_box)[-rank:], step * scene.query_box[-rank:]
    lows, highs = np.vstack([corners, query_corner]), np.vstack([corners + size, np.add(scene.query, 1)])
    view = list(map(_crop, lows.min(0), highs.max(0), scene.shape))
    is_cut = (corners <= scene.query) & (scene.query < corners + size)
    for axes, plane in _add_slice_panels(figure, left, top, scene, view):
        rows, columns = (view[a] for a in plane)
        shown = np.delete(is_cut, plane, 1).all(1)
        panels.draw_boxes(axes, (corners - step / 2)[shown][:, plane], size[plane], boxes.is_masked[shown])
        panels.fade(axes, pool(wanted[_slice_through(scene.query, view, plane)], _CELLS) > 0)
        if step[plane].max() > 1 and max(len(rows), len(columns)) <= _CELLS:
            in_class = [(np.array(view[a]) - scene.query[a]) % step[a] == 0 for a in plane]
            panels.shade(axes, 1.0 - np.outer(*in_class), panels.HIDDEN)
        panels.draw_query_box(axes, (query_corner - step / 2)[plane], query_size[plane])
    return view


def _caption_keys(figure: _Picture, left: float, top: float, scene: Scene, keys: NDArray[np.bool_]) -> None:
    lines = [
        f"It sees {np.count_nonzero(keys):,} of {scene.tokens:,} keys"
        + f", and {scene.others:,} others" * (scene.others > 0)
    ]
    if len(scene.shape) == 2:
        lines.append(f"Its number is {scene.first + scene.number:,}")
    elif len(scene.shape) == 3:
        lines.append(f"Above: frame {scene.query[0]}. Below: row {scene.query[1]} of each frame")
    figure.caption(left, top, f"Keys of query {scene.query if len(scene.shape) > 1 else f'{scene.number:,}'}", *lines)


def _draw_strip(
    figure: _Picture, left: float, top: float, scene: Scene, keys: NDArray[np.bool_], tokens: range
) -> None:
    """Draw the keys of a sequence's query as one strip."""
    _caption_keys(figure, left, top, scene, keys)
    axes = figure.add_panel(left, top, 2 * _SIDE + _GUTTER, _STRIP)
    panels.set_frame(axes, range(1), tokens, "", "key number")
    panels.shade(axes, pool(keys[None, tokens.start : tokens.stop], 2 * _CELLS))
    panels.draw_grid(axes, range(1), tokens)
    panels.draw_query_dot(axes, 0, scene.number)


def _draw_map_keys(
    figure: _Picture, left: float, top: float, scene: Scene, keys: NDArray[np.bool_], view: list[range]
) -> None:
    _caption_keys(figure, left, top, scene, keys)
    for axes, plane in _add_slice_panels(figure, left, top, scene, view):
        panels.shade(axes, pool(keys[_slice_through(scene.query, view, plane)], _CELLS))


def _slice_through(query: tuple[int, ...], view: list[range], plane: list[int]) -> tuple[slice | int, ...]:
    """Return the index of the 2-D slice through the query along the axes in `plane`."""
    return tuple(slice(view[a].start, view[a].stop) if a in plane else at for a, at in enumerate(query))


def _add_slice_panels(
    figure: _Picture, left: float, top: float, scene: Scene, view: list[range]
) -> Iterator[tuple[Axes, list[int]]]:
    """Yield a panel for each 2-D slice through the query, with its axes. Tokens are square unless too thin."""
    last, names = len(view) - 1, _AXES[-len(view) :]
    room = _SIDE - _BETWEEN_SLICES * (last - 1)
    unit = min(_SIDE / len(view[last]), room / sum(map(len, view[:last])))
    heights = np.maximum([unit * len(span) for span in view[:last]], _THINNEST)
    heights *= min(room / heights.sum(), 1)
    for a in reversed(range(last)):
        axes = figure.add_panel(left, top, max(unit * len(view[last]), _THINNEST), heights[a])
        panels.set_frame(axes, view[a], view[last], names[a], "" if a else names[last])
        panels.draw_grid(axes, view[a], view[last])
        panels.draw_query_dot(axes, scene.query[a], scene.query[last])
        yield axes, [a, last]
        top += heights[a] + _BETWEEN_SLICES


def _choose_view(scene: Scene, keys: NDArray[np.bool_]) -> list[range]:
    """Return the range to show on each axis, which holds the query and its keys."""
    others = [tuple(b for b in range(keys.ndim) if b != a) for a in range(keys.ndim)]
    extents = (_find_extent(np.asarray(keys.any(axes)), at) for axes, at in zip(others, scene.query, strict=True))
    return [_crop(*extent, size) for extent, size in zip(extents, scene.shape, strict=True)]


def _find_extent(visible: NDArray[np.bool_], query: int) -> tuple[int, int]:
    """Return the smallest interval that holds the query and its keys."""
    if not visible.any():
        return query, query + 1
    return min(int(visible.argmax()), query), max(len(visible) - int(visible[::-1].argmax()), query + 1)


def _crop(low: int, high: int, size: int) -> range:
    """Return all of a short axis, or of a long one the interval from `low` to `high` with a margin."""
    return (
        range(size) if size <= _LONGEST_WHOLE else _center_range(low, high, max(2 * (high - low), _SHORTEST_CROP), size)
    )


def _center_range(low: int, high: int, length: int, size: int) -> range:
    """Return `length` tokens centered on an interval, shifted to stay within the axis."""
    start = max(min((low + high - length) // 2, size - length), 0)
    return range(start, min(start + length, size))


def _draw_legend(figure: _Picture, has_query_box: bool) -> None:
    handles = [
        Line2D([], [], color=panels.QUERY, marker="o", markeredgecolor=panels.PAPER, markersize=7, label="query"),
        Patch(facecolor=panels.VISIBLE, linewidth=0, label="visible"),
        Patch(facecolor=panels.FULL, edgecolor=INK, linewidth=0.8, label="full box"),
        Patch(facecolor=panels.MASKED, edgecolor=INK, linewidth=0.8, label="masked box"),
        Patch(facecolor=panels.IN_VAIN, linewidth=0, label="computed in vain"),
    ]
    if has_query_box:
        handles.append(Patch(facecolor="none", edgecolor=panels.QUERY, linewidth=2, label="the query's box"))
    figure.legend(handles=handles, loc="lower center", ncols=len(handles), frameon=False, fontsize=9, labelcolor=INK)


def _format_shape(sizes: Sequence[int]) -> str:
    return "×".join(f"{size:,}" for size in sizes)
