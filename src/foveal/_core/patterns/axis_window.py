"""The one formula for a window on one axis, and the `Axis` that the planner makes of it.

The formula takes NumPy arrays for plans on the host, and tensors on any device for rules and the unfused operations.
With tensors, the axis's length may be symbolic, or a tensor too.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from .geometry import Axis, Indices, clamp, invert, sum_below

Array = TypeVar("Array", Indices, Tensor)
Edge = Literal["shift", "cut", "wrap"]
EDGES: tuple[Edge, ...] = ("shift", "cut", "wrap")
"""A pattern's `_numbers` store `edge` as its index here."""


def _at_most(values: Any, limit: Any) -> Any:
    return np.minimum(values, limit) if isinstance(values, np.ndarray) else values.clamp(max=limit)


def _at_least(values: Any, limit: Any) -> Any:
    return np.maximum(values, limit) if isinstance(values, np.ndarray) else values.clamp(min=limit)


def on_keys(places: Array, queries: int, keys: int) -> Array:
    """Return the position of the key under the centre of each query, where the two axes cover the same extent."""
    return places if queries == keys else (2 * places + 1) * keys // (2 * queries)


class AxisWindow(NamedTuple):
    """The window of a `Neighborhood` or `Partition` on one axis.

    Its methods take `places`, the coordinates of queries on the keys' axis, and `length`, the number of keys on it.
    """

    size: int
    stride: int
    dilation: int
    causal: bool
    edge: Edge = "shift"
    origin: int = 0
    """A position where a group of `stride` queries starts."""
    lap: int = 0
    """Which keys `bounds` gives on an axis that wraps: those reached past its start (-1), its end (1), or neither."""

    def ends(self, places: Array, length: int) -> tuple[Array, Array]:
        """Return where each query's window starts and one past its last key, even if that is outside the axis."""
        _, residue, start = self._locate(places, length)
        low = start if self.dilation == 1 else start * self.dilation + residue
        return low, places + 1 if self.causal else low + ((self.size - 1) * self.dilation + 1)

    def bounds(self, places: Array, length: int) -> tuple[Array, Array]:
        """Return each query's first key and one past its last. It sees every `dilation`-th key between them."""
        low, high = self.ends(places, length)
        if self.edge == "shift":
            return low, high
        if self.lap:
            low, high = low - self.lap * length, high - self.lap * length
        low = _at_least(low, 0 if self.dilation == 1 else low % self.dilation)
        return _at_most(low, length), _at_most(_at_least(high, 0), length)

    def own_slots(self, places: Array, length: int) -> Array:
        """Return the index of each query's own place within its window. On a causal axis, later slots are masked."""
        position, _, start = self._locate(places, length)
        return position - start

    def _locate(self, places: Any, length: int) -> tuple[Any, Any, Any]:
        """Return each query's position in its residue class, the class, and the position where its window starts.

        Dilation splits the axis into classes that never see each other. Within a class, each group of `stride` queries
        shares the window of one anchor query. Steps that change nothing are skipped, since on a GPU each is a launch.
        """
        position, residue, last = places, 0, length - 1
        if self.dilation > 1:
            position, residue = places // self.dilation, places % self.dilation
            last = (last - residue) // self.dilation
        anchor = position
        if self.stride > 1:
            offset = self.stride - 1 if self.causal else self.stride // 2
            groups = (position - self.origin if self.origin else position) // self.stride
            anchor = groups * self.stride + (self.origin + offset)
            anchor = _at_most(anchor, last) if self.edge == "shift" else anchor
        start = anchor - (self.size - 1 if self.causal else self.size // 2)
        if self.edge != "shift":
            return position, residue, start
        # A window that would leave the axis shifts inward. A causal one never passes the far end.
        return position, residue, _at_least(start if self.causal else _at_most(start, last - (self.size - 1)), 0)

    def within(self, length: int) -> AxisWindow:
        """Return an equal window whose dilation leaves no residue class of the axis empty."""
        return self if self.dilation <= length else self._replace(dilation=max(length, 1))

    def split(self, queries: int, keys: int) -> list[tuple[Axis, range]]:
        """Split an axis into residue classes. Return an `Axis` for each size of class, with its residues.

        The first `keys % dilation` classes have one more member than the others.
        """
        kind = _WrappedAxis if self.edge == "wrap" else _WindowAxis
        if queries != keys:
            if self.dilation > 1:
                raise ValueError(
                    f"this operation needs query and key of one length on a dilated axis, got {queries} and {keys} "
                    f"with dilation {self.dilation}"
                )
            return [(kind(queries, keys, self), range(1))]
        members, longer = keys // self.dilation, keys % self.dilation
        groups = [(members + 1, range(longer)), (members, range(longer, self.dilation))]
        undilated = self if self.dilation == 1 else AxisWindow(self.size, self.stride, 1, self.causal, self.edge)
        make = _ResidueClass if self.edge == "shift" else kind
        return [(make(n, n, undilated), residues) for n, residues in groups if residues]


@dataclass(frozen=True)
class _WindowAxis(Axis):
    """Any undilated window as an `Axis`. Its inverse is found by bisection."""

    window: AxisWindow
    rows_are_keys: bool = False

    def _ends(self, queries: Indices) -> tuple[Indices, Indices]:
        """Return the ends of these queries' windows, counted from the start of the window's lap."""
        count, keys = (self.columns, self.rows) if self.rows_are_keys else (self.rows, self.columns)
        low, high = self.window.ends(on_keys(queries.astype(np.int64), count, keys), keys)
        return low - self.window.lap * keys, high - self.window.lap * keys

    def bounds(self, rows: Indices) -> tuple[Indices, Indices]:
        if self.rows_are_keys:
            return invert(self._ends, self.columns, rows)
        low, high = self._ends(rows)
        return clamp(low, 0, self.columns), clamp(high, 0, self.columns)

    def window_starts(self, rows: Indices) -> Indices:
        return self._ends(rows)[0]

    def pairs(self) -> int:
        return self.transposed().pairs() if self.rows_are_keys else super().pairs()

    def transposed(self) -> Axis:
        return replace(self, rows=self.columns, columns=self.rows, rows_are_keys=not self.rows_are_keys)

    def likeness(self, starts: Indices, length: int) -> Indices:
        """Number boxes by their offset within a stride, except near an edge or between lengths that differ."""
        margin = self.window.size + self.window.stride
        if self.rows != self.columns or 2 * margin > self.rows:
            return starts
        inside = (starts >= margin) & (starts + length + margin <= self.rows)
        return np.where(inside, -1 - starts % self.window.stride, starts)


@dataclass(frozen=True)
class _WrappedAxis(_WindowAxis):
    """An axis that wraps. Its `bounds` number the keys on past both ends, and its `laps` bring those back."""

    wraps = True

    def bounds(self, rows: Indices) -> tuple[Indices, Indices]:
        return super().bounds(rows) if self.rows_are_keys else self._ends(rows)

    def laps(self) -> tuple[Axis, ...]:
        windows = (self.window._replace(lap=lap) for lap in (0, -1, 1))
        return tuple(_WindowAxis(self.rows, self.columns, window, self.rows_are_keys) for window in windows)


@dataclass(frozen=True)
class _ResidueClass(Axis):
    """An undilated window that shifts inward, as an `Axis`. Its inverse and its count of pairs are closed forms."""

    window: AxisWindow
    rows_are_keys: bool = False

    def bounds(self, rows: Indices) -> tuple[Indices, Indices]:
        if not self.rows_are_keys:
            return self.window.bounds(rows, self.columns)
        return rows if self.window.causal else self._count_started(rows - self.window.size), self._count_started(rows)

    def _count_started(self, keys: Indices) -> Indices:
        """Count the queries whose windows start at or before each of `keys`."""
        size, stride, _, causal = self.window[:4]
        lead = size - stride if causal else size // 2 - stride // 2
        queries = np.minimum(((keys + lead) // stride + 1) * stride, self.rows)
        return np.where(keys < 0, 0, np.where(keys >= self.rows - size, self.rows, queries))

    def pairs(self) -> int:
        size, stride, _, causal = self.window[:4]
        if not causal:
            return self.rows * size
        # Each query sees the keys up to itself, less those before its group's window.
        groups, unmoved = self.rows // stride, size // stride
        moved = max(groups - unmoved, 0)
        starts = moved * (unmoved * stride - size) + stride * sum_below(moved + 1)
        return sum_below(self.rows + 1) - stride * starts - self.rows % stride * (self.rows - size)

    def transposed(self) -> Axis:
        return replace(self, rows_are_keys=not self.rows_are_keys)

    def likeness(self, starts: Indices, length: int) -> Indices:
        """Number boxes by their offset within a stride. Those near an edge each get a number of their own."""
        size, stride, _, causal = self.window[:4]
        margin = stride + (size if causal or self.rows_are_keys else size // 2 + 1)
        inside = (starts >= margin) & (starts + length + margin <= self.rows)
        return np.where(inside, -1 - starts % stride, starts)
