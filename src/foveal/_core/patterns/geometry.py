"""What a pattern tells the planner: per axis, the interval of columns that each row sees.

Rows are queries and columns are keys, until a geometry is transposed. A pair is visible when every axis admits it.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.signedinteger]
Triple = tuple[int, ...]
"""One number per token axis. Lower ranks get leading axes of length 1, so that rank is data."""

RANK = 3
_T = TypeVar("_T")


def padded(values: tuple[_T, ...], fill: _T) -> tuple[_T, ...]:
    return (fill,) * (RANK - len(values)) + values


def clamp(values: Indices, low: int, high: int) -> Indices:
    """`np.clip`, without its overhead on short arrays."""
    return np.minimum(np.maximum(values, low), high)


def sum_below(end: int) -> int:
    """Return the sum of the positive integers below `end`."""
    return end * (end - 1) // 2 if end > 0 else 0


@dataclass(frozen=True)
class Axis(ABC):
    rows: int
    columns: int

    @abstractmethod
    def bounds(self, rows: Indices) -> tuple[Indices, Indices]:
        """The half-open interval that each of `rows` sees. Neither end ever falls as the row grows."""

    @abstractmethod
    def likeness(self, starts: Indices, length: int) -> Indices:
        """A number for each stretch of `length` rows. Equal numbers promise one mask, shifted along the diagonal.

        The ends of the rows and of the columns may cut it off. The planner works out each mask only once.
        """

    @abstractmethod
    def transposed(self) -> Axis:
        """The same pairs, with rows and columns swapped."""

    def pairs(self) -> int:
        low, high = self.bounds(np.arange(self.rows))
        return int((high - low).sum())


@dataclass(frozen=True)
class Band(Axis):
    """Row `i` sees columns `i + first` to `i + last`, as far as they exist."""

    first: int
    last: int

    @staticmethod
    def whole(rows: int, columns: int) -> Band:
        return Band(rows, columns, -rows, columns)

    def bounds(self, rows: Indices) -> tuple[Indices, Indices]:
        return clamp(rows + self.first, 0, self.columns), clamp(rows + (self.last + 1), 0, self.columns)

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
    """Residue classes of one size. Position `p` of class `r` is the token at coordinate `p * dilation + r`."""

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
    row_shape: Triple
    column_shape: Triple
    parts: tuple[Part, ...]
    dilation: Triple = (1,) * RANK
    window: Triple | None = None
    """The most keys that a query sees on each axis, if the pattern bounds that whatever the lengths."""
    is_dealt: bool = False
    """Whether the classes of the first axis are copies of one sequence, among which each tile's boxes are dealt out."""

    @staticmethod
    def sequence(axis: Axis, window: int | None = None) -> Geometry:
        """A rule over token numbers, whatever the tokens' shape."""
        parts = (Part(padded((axis,), Band.whole(1, 1))),)
        return Geometry((1, 1, axis.rows), (1, 1, axis.columns), parts, window=(1, 1, window) if window else None)

    @property
    def is_sequence(self) -> bool:
        return self.is_dealt or self.row_shape[:-1] == self.column_shape[:-1] == (1, 1)

    def transposed(self) -> Geometry:
        parts = tuple(replace(part, axes=tuple(axis.transposed() for axis in part.axes)) for part in self.parts)
        return replace(self, row_shape=self.column_shape, column_shape=self.row_shape, parts=parts)

    def pairs(self) -> int:
        return sum(
            math.prod(axis.pairs() * len(residues) for axis, residues in zip(part.axes, part.residues, strict=True))
            for part in self.parts
        )
