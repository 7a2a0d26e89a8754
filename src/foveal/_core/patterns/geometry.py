"""`Geometry`: a pattern as the interval of columns that each row sees on each axis, known from the shapes alone.

Rows are queries and columns are keys, until a geometry is transposed. A pair is visible when every axis admits it.
"""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..._runtime.expressions import maximum, minimum

Indices = NDArray[np.signedinteger]
Triple = tuple[int, ...]
"""One number per token axis. Lower ranks get leading axes of length 1, so that no code depends on the rank."""

RANK = 3
_T = TypeVar("_T")


def padded(values: tuple[_T, ...], fill: _T) -> tuple[_T, ...]:
    """Pad per-axis values to `RANK` axes by putting `fill` in front."""
    return (fill,) * (RANK - len(values)) + values


def clamp(values: Indices, low: int, high: int) -> Indices:
    """Clamp as `np.clip` does, without its overhead on short arrays."""
    return np.minimum(np.maximum(values, low), high)


def sum_below(end: int) -> int:
    """Return the sum of the positive integers below `end`."""
    return maximum(end, 0) * (end - 1) // 2


def invert(
    bounds: Callable[[Indices], tuple[Indices, Indices]], rows: int, columns: Indices
) -> tuple[Indices, Indices]:
    """Return the interval of the `rows` rows that see each of `columns`, by bisection. Neither bound may fall.

    A column's rows come after those whose interval has ended, and have started theirs.
    """
    counts: Indices = np.zeros((2, *columns.shape), np.int64)
    for bit in reversed(range(rows.bit_length())):
        more = np.minimum(counts + (1 << bit), rows)
        low, high = bounds(more - 1)
        counts = np.where(np.array([high[0], low[1]]) <= columns, more, counts)
    return counts[0], counts[1]


def _round_up(length: int) -> int:
    """One that is no multiple of the step stays so, since its last box needs a mask."""
    step = 1 if length < 64 else 1 << max(length.bit_length() - 4, 4)
    return length if length % step == 0 else length | step - 1


@dataclass(frozen=True)
class Axis(ABC):
    """One token axis of a pattern, on which each of `rows` rows sees one interval of `columns` columns."""

    rows: int
    columns: int
    wraps: ClassVar[bool] = False
    """Whether intervals go on past the ends. `bounds` then serve only estimates, and `laps` give the pairs."""

    @abstractmethod
    def bounds(self, rows: Indices) -> tuple[Indices, Indices]:
        """Return the half-open interval of columns that each of `rows` sees. Neither end may fall as the row grows."""

    @abstractmethod
    def likeness(self, starts: Indices, length: int) -> Indices:
        """Return a number for each box of `length` rows that begins at one of `starts`.

        Boxes with equal numbers must have the same mask, shifted along the diagonal, except where the last row or
        column cuts it off. The planner computes each such mask only once.
        """

    @abstractmethod
    def transposed(self) -> Axis:
        """Return the axis with the same visible pairs, but with rows and columns swapped."""

    def laps(self) -> tuple[Axis, ...]:
        """Return axes that do not wrap, and together hold each of its pairs once."""
        return (self,)

    def window_starts(self, rows: Indices) -> Indices:
        """Return the column of each row's first slot, which lies outside the axis where a window is cut off."""
        return self.bounds(rows)[0]

    def pairs(self) -> int:
        """Count the visible pairs."""
        low, high = self.bounds(np.arange(self.rows))
        return int((high - low).sum())


@dataclass(frozen=True)
class Band(Axis):
    """Row `i` sees columns `i + first` to `i + last`, as far as they exist."""

    first: int
    last: int

    @staticmethod
    def whole(rows: int, columns: int) -> Band:
        """Return the band in which every row sees every column."""
        return Band(rows, columns, -rows, columns)

    @staticmethod
    def of(rows: int, columns: int, left: int | None, right: int | None, to_end: bool) -> Band:
        """Return the band in which each row sees `left` columns back and `right` ahead. None is unbounded."""
        shift = columns - rows if to_end else 0
        first = -rows if left is None else max(shift - left, -rows)
        return Band(rows, columns, first, columns if right is None else min(shift + right, columns))

    def bounds(self, rows: Indices) -> tuple[Indices, Indices]:
        return clamp(rows + self.first, 0, self.columns), clamp(rows + (self.last + 1), 0, self.columns)

    def rounded(self) -> Band:
        """Return a band like this one, with its lengths rounded up to one of eight steps in each octave."""
        rows, columns = _round_up(self.rows), _round_up(self.columns)
        first = -rows if self.first <= 1 - self.rows else self.first
        return Band(rows, columns, first, columns if self.last >= self.columns - 1 else self.last)

    def span(self, row: int, count: int) -> int:
        """Count the columns that any of `count` rows from `row` on sees."""
        end = minimum(minimum(row + count, self.rows) + self.last, self.columns)
        return maximum(end - maximum(maximum(row, 0) + self.first, 0), 0)

    def pairs(self) -> int:
        return self._before(self.last + 1) - self._before(self.first)

    def _before(self, offset: int) -> int:
        """Count the pairs whose column is less than their row plus `offset`."""
        end, beyond = offset + self.rows, offset - self.columns
        return sum_below(end) - sum_below(offset) - sum_below(beyond + self.rows) + sum_below(beyond)

    def likeness(self, starts: Indices, length: int) -> Indices:
        return starts * 0

    def transposed(self) -> Axis:
        return Band(self.columns, self.rows, -self.last, -self.first)


@dataclass(frozen=True)
class Part:
    """The residue classes of a dilated pattern that have the same size, and so can share a plan.

    Dilation splits an axis into independent classes. Position `p` of class `r` is the token at coordinate `p * dilation
    + r`. An undilated pattern has one part with one class.
    """

    axes: tuple[Axis, ...]
    residues: tuple[range, ...] = (range(1),) * RANK

    @property
    def rows(self) -> Triple:
        return tuple(axis.rows for axis in self.axes)

    @property
    def columns(self) -> Triple:
        return tuple(axis.columns for axis in self.axes)


@dataclass(frozen=True)
class Geometry:
    """The visible pairs of a pattern for given token shapes. The host plans it without reading any tensor."""

    row_shape: Triple
    column_shape: Triple
    parts: tuple[Part, ...]
    dilation: Triple = (1,) * RANK
    window: Triple | None = None
    """The most keys that a query sees on each axis, if the pattern bounds that whatever the lengths."""
    is_split: bool = False
    """Whether the first axis's classes are copies of one sequence that divide each tile's boxes, as in split-KV."""
    whole_table_window: Triple | None = None
    """If it is cropped from another geometry: that one's `table_window`."""

    @staticmethod
    def sequence(axis: Axis, window: int | None = None) -> Geometry:
        """Return the geometry of one axis over the row-major token numbers, whatever the tokens' shape."""
        parts = (Part(padded((axis,), Band.whole(1, 1))),)
        return Geometry((1, 1, axis.rows), (1, 1, axis.columns), parts, window=(1, 1, window) if window else None)

    @property
    def is_sequence(self) -> bool:
        return self.is_split or self.row_shape[:-1] == self.column_shape[:-1] == (1, 1)

    @property
    def wraps(self) -> bool:
        return any(axis.wraps for axis in self.parts[0].axes)

    @property
    def table_window(self) -> Triple:
        """The window that a table of biases covers. On an axis that wraps, that is the whole residue class."""
        sizes = zip(self.parts[0].axes, self.window or (), strict=False)
        return self.whole_table_window or tuple(axis.columns if axis.wraps else size for axis, size in sizes)

    def laps(self) -> list[Geometry]:
        """Return geometries that do not wrap, and together hold each of its pairs once."""
        choices = zip(*(itertools.product(*(axis.laps() for axis in part.axes)) for part in self.parts), strict=True)
        residues = [part.residues for part in self.parts]
        return [replace(self, parts=tuple(map(Part, choice, residues))) for choice in choices]

    def transposed(self) -> Geometry:
        """Return the geometry with rows and columns swapped, for a backward pass that tiles the keys."""
        parts = tuple(replace(part, axes=tuple(axis.transposed() for axis in part.axes)) for part in self.parts)
        return replace(self, row_shape=self.column_shape, column_shape=self.row_shape, parts=parts)

    def pairs(self) -> int:
        """Count the visible pairs of one batch entry and head."""
        return sum(
            math.prod(axis.pairs() * len(residues) for axis, residues in zip(part.axes, part.residues, strict=True))
            for part in self.parts
        )
