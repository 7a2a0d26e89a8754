"""The one formula for a neighborhood's window on one axis, and the `Axis` that the planner makes of it.

The formula takes NumPy arrays for plans on the host, and tensors on any device for rules and the unfused operations.
With tensors, the axis's length may be symbolic.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from .geometry import Axis, Indices, sum_below

Array = TypeVar("Array", Indices, Tensor)


def _at_most(values: Any, limit: Any) -> Any:
    return np.minimum(values, limit) if isinstance(values, np.ndarray) else values.clamp(max=limit)


def _at_least(values: Any, limit: int) -> Any:
    return np.maximum(values, limit) if isinstance(values, np.ndarray) else values.clamp(min=limit)


class AxisWindow(NamedTuple):
    """The arguments of a `Neighborhood` for one axis.

    Its methods take `places`, the coordinates of queries on the keys' axis, and `length`, the number of keys on it.
    """

    size: int
    stride: int
    dilation: int
    causal: bool

    def bounds(self, places: Array, length: int) -> tuple[Array, Array]:
        """Return each query's first key and one past its last. It sees every `dilation`-th key between them."""
        _, residue, start = self._locate(places, length)
        low = start if self.dilation == 1 else start * self.dilation + residue
        return low, places + 1 if self.causal else low + ((self.size - 1) * self.dilation + 1)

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
            anchor = _at_most(position // self.stride * self.stride + offset, last)
        start = anchor - (self.size - 1 if self.causal else self.size // 2)
        # The edge rule: a window that would leave the axis shifts inward. A causal one never passes the far end.
        return position, residue, _at_least(start if self.causal else _at_most(start, last - (self.size - 1)), 0)

    def split(self, length: int) -> list[tuple[Axis, range]]:
        """Split an axis into residue classes. Return an `Axis` for each size of class, with its residues.

        The first `length % dilation` classes have one more member than the others.
        """
        members, longer = length // self.dilation, length % self.dilation
        groups = [(members + 1, range(longer)), (members, range(longer, self.dilation))]
        undilated = self if self.dilation == 1 else AxisWindow(self.size, self.stride, 1, self.causal)
        return [(_ResidueClass(n, n, undilated), residues) for n, residues in groups if residues]


@dataclass(frozen=True)
class _ResidueClass(Axis):
    """An undilated window as an `Axis`. Its inverse and its count of pairs are closed forms, so they cost no memory."""

    window: AxisWindow
    rows_are_keys: bool = False

    def bounds(self, rows: Indices) -> tuple[Indices, Indices]:
        if not self.rows_are_keys:
            return self.window.bounds(rows, self.columns)
        return rows if self.window.causal else self._count_started(rows - self.window.size), self._count_started(rows)

    def _count_started(self, keys: Indices) -> Indices:
        """Count the queries whose windows start at or before each of `keys`."""
        size, stride, _, causal = self.window
        lead = size - stride if causal else size // 2 - stride // 2
        queries = np.minimum(((keys + lead) // stride + 1) * stride, self.rows)
        return np.where(keys < 0, 0, np.where(keys >= self.rows - size, self.rows, queries))

    def pairs(self) -> int:
        size, stride, _, causal = self.window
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
        size, stride, _, causal = self.window
        margin = stride + (size if causal or self.rows_are_keys else size // 2 + 1)
        inside = (starts >= margin) & (starts + length + margin <= self.rows)
        return np.where(inside, -1 - starts % stride, starts)
