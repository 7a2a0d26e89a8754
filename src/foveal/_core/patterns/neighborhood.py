"""Neighborhood attention over one to three token axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from torch import Tensor

from .axis_window import EDGES, AxisWindow, Edge
from .base import Pattern, Shape
from .checks import integer
from .limits import MOST_TOKENS
from .registry import register_pattern
from .sequence import Prefix
from .windowed import Windowed, decode_per_axis, encode_per_axis, on_each_axis


def _check_value(name: str, value: Any) -> Any:
    if name == "causal":
        if not isinstance(value, (bool, np.bool_)):
            raise TypeError(f"{name} must be a bool, or one bool per axis, got {value!r}")
        return bool(value)
    if name != "edge":
        return integer(name, value, 1)
    if not isinstance(value, str) or value not in EDGES:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"edge must be 'shift', 'cut' or 'wrap', or one of those per axis, got {value!r}")
    return EDGES[EDGES.index(value)]


@register_pattern()
@dataclass(frozen=True)
class Neighborhood(Windowed):
    """Each query sees a window of `kernel_size` keys per axis.

    Every argument is one value for all axes, or one per axis. `stride` makes that many neighbouring queries share a
    window; `dilation` spaces a window's keys apart; on a `causal` axis the window ends at the query and shrinks at
    the edge. `edge` says what a window does at the ends of an axis: `"shift"` inward, get `"cut"` off, or `"wrap"`
    around. Where the keys' axis has another length, a query has the window of the key under its centre.
    """

    kernel_size: int | Sequence[int]
    _: KW_ONLY
    stride: int | Sequence[int] = 1
    dilation: int | Sequence[int] = 1
    causal: bool | Sequence[bool] = False
    edge: Edge | Sequence[Edge] = "shift"
    _fields = ("kernel_size", "stride", "dilation", "causal", "edge")

    def __post_init__(self) -> None:
        self._check_fields(_check_value)
        for window in self._windows(max(self._named_rank(), 1)):
            if window.stride > window.size:
                raise ValueError(f"stride must not exceed kernel_size, got {self.stride} and {self.kernel_size}")
            if window.edge == "wrap" and window.causal:
                raise ValueError(f"an axis that wraps cannot be causal, got edge={self.edge!r}, causal={self.causal}")
            if window.edge == "cut" and window.size * window.dilation > MOST_TOKENS:
                raise ValueError(
                    f"kernel_size * dilation must be at most {MOST_TOKENS}, got {window.size} * {window.dilation}"
                )

    @property
    def _wraps(self) -> bool:  # type: ignore[override]
        return "wrap" in on_each_axis(self.edge, 1)

    def _windows(self, rank: int) -> list[AxisWindow]:
        size, stride = on_each_axis(self.kernel_size, rank), on_each_axis(self.stride, rank)
        dilation, causal = on_each_axis(self.dilation, rank), on_each_axis(self.causal, rank)
        edge = on_each_axis(self.edge, rank)
        return [AxisWindow(size[a], stride[a], dilation[a], causal[a], edge[a]) for a in range(len(size))]

    def _per_axis(self, rank: int) -> list[tuple[int, int, int, bool]]:
        """Return each axis's size, stride, dilation and causality, for code that knows only windows which shift."""
        windows = self._windows(rank)
        for window in windows:
            if window.edge != "shift":
                raise ValueError(f"only a Neighborhood with edge='shift' can be used here, got edge={self.edge!r}")
        return [(window.size, window.stride, window.dilation, window.causal) for window in windows]

    def _check(self, queries: Shape, keys: Shape) -> None:
        super()._check(queries, keys)
        for axis, window in enumerate(self._windows(len(keys))):
            size, dilation = window.size, window.dilation
            if window.edge != "cut" and size * dilation > keys[axis]:
                raise ValueError(
                    f"kernel_size * dilation must fit the token axis, got {size} * {dilation} on axis {axis} of {keys}"
                )
            if window.edge == "wrap" and keys[axis] % dilation != 0:
                raise ValueError(f"dilation must divide an axis that wraps, got {dilation} on axis {axis} of {keys}")
            if (window.stride > 1 or window.causal) and queries[axis] != keys[axis]:
                raise ValueError(
                    f"stride and causal need query and key of one length on their axis, got stride={window.stride}, "
                    f"causal={window.causal} on axis {axis} of {queries} and {keys}"
                )

    def _for_shapes(self, queries: Shape, keys: Shape) -> Pattern:
        """Where a dilated axis has two lengths, its queries fall into no regular classes. A rule needs none."""
        if self.dilation != 1:
            for axis, window in enumerate(self._windows(len(keys))):
                if window.dilation > 1 and queries[axis] != keys[axis]:
                    return self & Prefix(MOST_TOKENS)
        return self

    def _numbers(self) -> list[int]:
        """The default `edge` is left out, as in the programs that were exported before there was one."""
        numbers = [*encode_per_axis(self.kernel_size), *encode_per_axis(self.stride), *encode_per_axis(self.dilation)]
        numbers += encode_per_axis(self.causal, int)
        return numbers if self.edge == "shift" else numbers + encode_per_axis(self.edge, lambda edge: EDGES.index(edge))

    @classmethod
    def _from_numbers(cls, numbers: Sequence[int], *tensors: Tensor) -> Pattern:
        kernel_size, numbers = decode_per_axis(numbers)
        stride, numbers = decode_per_axis(numbers)
        dilation, numbers = decode_per_axis(numbers)
        causal, numbers = decode_per_axis(numbers, bool)
        edge: Any = decode_per_axis(numbers, lambda number: EDGES[number])[0] if len(numbers) else "shift"
        return cls(kernel_size, stride=stride, dilation=dilation, causal=causal, edge=edge)
