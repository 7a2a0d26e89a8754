"""Draw on one Matplotlib axes. Token `i` is the unit square around `i`."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgb
from matplotlib.ticker import MaxNLocator, StrMethodFormatter
from numpy.typing import NDArray

from .density import Density

# Colours are explicit, so that a user's style cannot hide one of them. They differ in lightness as well as in hue.
INK, MUTED, PAPER, HIDDEN = "#1f2937", "#5f6b7a", "#ffffff", "#eef1f5"
VISIBLE, QUERY, FULL, MASKED = "#24589c", "#e0314b", "#5bb8a6", "#fccd68"
IN_VAIN = "#f3e4c4"  # What `fade` makes of `MASKED`.

_FAINTEST = 0.4  # Keeps a thin diagonal in sight.
_PALING = 0.65
_MOST_RULED = 64


def set_frame(axes: Axes, rows: range, columns: range, row_name: str, column_name: str) -> None:
    """Set a panel's limits, ticks and labels. Rows run downward, and an axis without a name gets no ticks."""
    axes.set(xlim=(columns.start - 0.5, columns.stop - 0.5), ylim=(rows.stop - 0.5, rows.start - 0.5), facecolor=HIDDEN)
    axes.grid(False)
    axes.spines[:].set_visible(False)
    axes.tick_params(colors=MUTED, labelsize=8, length=2, width=0.6, pad=2)
    sizes = np.array(axes.bbox.size) / axes.figure.dpi
    for axis, name, span, inches in zip(
        (axes.xaxis, axes.yaxis), (column_name, row_name), (columns, rows), sizes, strict=True
    ):
        room = 0.4 + 0.05 * len(str(span.stop)) if axis is axes.xaxis else 0.4
        axis.set_major_locator(MaxNLocator(max(int(inches / room), 1), integer=True, min_n_ticks=1, steps=[1, 2, 4, 5]))
        axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axis.set_label_text(name, color=MUTED, fontsize=9)
        if not name:
            axis.set_ticks([])


def shade(axes: Axes, density: Density, colour: str = VISIBLE, opacity: float = 1) -> None:
    """Fill the panel with one colour, darker where a cell's density is higher."""
    pixels = np.empty((*density.shape, 4))
    pixels[..., :3] = to_rgb(colour)
    pixels[..., 3] = (density > 0) * opacity * (_FAINTEST + (1 - _FAINTEST) * density)
    extent = *axes.get_xlim(), *axes.get_ylim()
    axes.imshow(pixels.clip(0, 1), extent=extent, origin="upper", aspect="auto", interpolation="nearest", zorder=2)


def fade(axes: Axes, wanted: NDArray[np.bool_]) -> None:
    """Fade the boxes wherever they compute masked pairs."""
    shade(axes, 1.0 - wanted, HIDDEN, _PALING)


def draw_grid(axes: Axes, rows: range, columns: range) -> None:
    """Draw thin lines between tokens, if they are few enough to tell apart."""
    if len(rows) <= _MOST_RULED and len(columns) <= _MOST_RULED * (2 if len(rows) == 1 else 1):
        width = 0.7 if len(rows) == 1 or max(len(rows), len(columns)) <= _MOST_RULED // 2 else 0.3
        axes.hlines(np.array(rows[1:]) - 0.5, *axes.get_xlim(), colors=PAPER, linewidth=width, zorder=3)
        axes.vlines(np.array(columns[1:]) - 0.5, *axes.get_ylim(), colors=PAPER, linewidth=width, zorder=3)


def draw_boxes(axes: Axes, corners: NDArray, size: NDArray, is_masked: NDArray[np.bool_]) -> None:
    """Draw full and masked boxes. `corners` is `[boxes, 2]`, with rows before columns."""
    outlines = _outlines(corners, size)
    fills = [MASKED if masked else FULL for masked in is_masked]
    width = min(0.8, 12 / max(len(fills), 1) ** 0.5)
    axes.add_collection(PolyCollection(outlines, facecolors=fills, linewidths=0, zorder=1), autolim=False)
    axes.add_collection(PolyCollection(outlines, facecolors="none", edgecolors=INK, linewidths=width, zorder=4), False)


def draw_query_box(axes: Axes, corner: NDArray, size: NDArray) -> None:
    outline = _outlines(corner[None], size)
    axes.add_collection(PolyCollection(outline, facecolors="none", edgecolors=QUERY, linewidths=2, zorder=5), False)


def _outlines(corners: NDArray, size: NDArray) -> list[NDArray]:
    return list((corners[:, None] + np.array([[0, 0], [0, 1], [1, 1], [1, 0]]) * size)[..., ::-1])


def draw_query_row(axes: Axes, number: int) -> None:
    axes.axhline(number, color=QUERY, linewidth=1.2, zorder=6)


def draw_query_dot(axes: Axes, row: int, column: int) -> None:
    axes.plot(column, row, "o", color=QUERY, markersize=7, markeredgecolor=PAPER, zorder=6, clip_on=False)
