"""A figure that marks, in each root tensor, the elements that one program gets."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.ticker import MaxNLocator
from matplotlib.widgets import Slider

from .._inspection import by_program, concrete_shape, is_scalar
from .._tensor import Tensor
from . import INK, MUTED, PAPER, UNUSED

_MOST_ELEMENTS, _MOST_ARRANGED, _MOST_RULED = 1 << 20, 1 << 24, 64
_SHADES = ListedColormap([UNUSED, "#24589c", "#7fabe0"])  # Successive blocks alternate.
_KEYS = {"up": 1, "down": -1}  # Matplotlib's toolbar has left and right.
_ACROSS = 3


class Panel:
    """One root tensor. Its last dimension runs across, and all the others down."""

    def __init__(self, place: int, tensor: Tensor) -> None:
        self.shape, self.grid = concrete_shape(tensor.source), concrete_shape(tensor)
        elements, arranged = math.prod(self.shape), math.prod(concrete_shape(tensor.ravel()))
        if not 1 <= elements <= _MOST_ELEMENTS or arranged > _MOST_ARRANGED:
            raise ValueError(
                f"the viewer takes tensors of 1 to {_MOST_ELEMENTS:,} elements, and up to {_MOST_ARRANGED:,} once "
                f"arranged, but result {place} has {elements:,} and {arranged:,}"
            )
        inner = [concrete_shape(level) for level in tensor._levels()[1:]]
        blocks, block = math.prod(map(math.prod, inner[:-1])), math.prod(inner[-1]) if inner else 1
        self.positions = by_program(tensor).reshape(math.prod(self.grid), blocks, block)
        self.columns = self.shape[-1] if self.shape else 1
        self.rows = elements // self.columns
        self.heading = f"result {place}, of a {self.shape} tensor\nlevels {' of '.join(map(str, [self.grid, *inner]))}"

    def draw(self, axes: Axes) -> None:
        self.axes = axes
        is_slender = max(self.rows, self.columns) > 16 * min(self.rows, self.columns)
        blank = np.zeros((self.rows, self.columns))
        self.image = axes.imshow(blank, _SHADES, vmin=0, vmax=2, interpolation="nearest", origin="upper")
        axes.set_aspect("auto" if is_slender else "equal")
        axes.set_title(self.heading, color=INK, size=9)
        axes.grid(False)
        axes.tick_params(colors=MUTED, labelsize=8)
        axes.spines[:].set_visible(False)
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        right, bottom = self.columns - 0.5, self.rows - 0.5
        if max(self.rows, self.columns) <= _MOST_RULED:
            axes.hlines(np.arange(0.5, bottom), -0.5, right, colors=PAPER, lw=0.6)
            axes.vlines(np.arange(0.5, right), -0.5, bottom, colors=PAPER, lw=0.6)
        if len(self.shape) > 2 and self.rows // self.shape[-2] <= _MOST_RULED:
            axes.hlines(np.arange(self.shape[-2] - 0.5, bottom, self.shape[-2]), -0.5, right, colors=INK, lw=0.8)

    def show(self, program: int) -> None:
        shades = np.zeros(self.rows * self.columns)
        if program < len(self.positions):
            positions = self.positions[program]
            is_valid = positions >= 0
            shades[positions[is_valid]] = 1 + np.nonzero(is_valid)[0] % 2
            index = tuple(map(int, np.unravel_index(program, self.grid)))
            caption = f"at {index}: {is_valid.sum():,} valid, {(~is_valid).sum():,} invalid"
        else:
            caption = f"its grid ends at program {len(self.positions) - 1:,}" if len(self.positions) else "no programs"
        self.image.set_data(shades.reshape(self.rows, self.columns))
        self.axes.set_xlabel(caption, color=INK, size=9)

    def programs_at(self, x: float, y: float) -> list[int]:
        row, column = round(y), round(x)
        if not (0 <= row < self.rows and 0 <= column < self.columns):
            return []
        return np.flatnonzero((self.positions == row * self.columns + column).any((1, 2))).tolist()


class Viewer:
    """Opens a pyplot figure, and lives as long as that does."""

    def __init__(self, results: Sequence[Tensor]) -> None:
        self.panels = [Panel(place, tensor) for place, tensor in enumerate(results) if not is_scalar(tensor)]
        self.programs = max((len(panel.positions) for panel in self.panels), default=0)
        if not self.programs:
            raise ValueError("there is nothing to show: the arrangement returns only scalars, or has no programs")
        across, down = min(len(self.panels), _ACROSS), math.ceil(len(self.panels) / _ACROSS)
        self.figure = pyplot.figure(
            figsize=(max(3.6 * across, 5), 3.6 * down + 0.5), facecolor=PAPER, layout="constrained"
        )
        upper, lower = self.figure.subfigures(2, 1, height_ratios=(3.6 * down, 0.5), squeeze=False)[:, 0]
        for place, panel in enumerate(self.panels, 1):
            panel.draw(upper.add_subplot(down, across, place))
        last = self.programs - 1
        track = lower.add_axes((0.18, 0.25, 0.66, 0.5))
        self.slider = Slider(track, "program", 0, max(last, 1), valinit=0, valstep=1, valfmt=f"%d of 0-{last}")
        for text in self.slider.label, self.slider.valtext:
            text.set(color=INK, size=9)
        self.slider.active = last > 0
        self.slider.on_changed(self._show)
        # The canvas holds bound methods weakly, and lambdas for good.
        self.figure.canvas.mpl_connect("key_press_event", lambda event: self._press(event))
        self.figure.canvas.mpl_connect("button_press_event", lambda event: self._click(event))
        self._show(0)
        self.figure.draw_without_rendering()
        self.figure.set_layout_engine("none")  # Laying out again at every step would make the slider lag.

    def _show(self, program: float) -> None:
        for panel in self.panels:
            panel.show(int(program))
        self.figure.canvas.draw_idle()

    def _press(self, event: Any) -> None:
        if event.key in _KEYS:
            self.slider.set_val((self.slider.val + _KEYS[event.key]) % self.programs)

    def _click(self, event: Any) -> None:
        if self.figure.canvas.widgetlock.locked():  # The toolbar is zooming or panning.
            return
        for panel in self.panels:
            if event.inaxes is panel.axes and (programs := panel.programs_at(event.xdata, event.ydata)):
                self.slider.set_val(next((each for each in programs if each > self.slider.val), programs[0]))
