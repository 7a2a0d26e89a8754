"""Crop a geometry to some queries and keys along the first token axis.

Windows stay where the whole tensor puts them, so they shift only at its edges, and no pair is computed twice.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

import numpy as np

from .._core.patterns import Pattern
from .._core.patterns.base import Shape
from .._core.patterns.geometry import RANK, Axis, Band, Geometry, Indices, Part, clamp


def overlap(one: range, other: range) -> range:
    """Return the intersection of two ranges, which may be empty."""
    start = max(one.start, other.start)
    return range(start, max(min(one.stop, other.stop), start))


@dataclass(frozen=True)
class _Stretch:
    """The part of an axis's rows or columns that a crop keeps."""

    start: int
    counted: range
    """The tokens in it that have pairs, numbered from `start`. The others are padding."""


@dataclass(frozen=True)
class _CroppedAxis(Axis):
    """An axis cut down to a stretch of its rows and a stretch of its columns."""

    whole: Axis
    of_rows: _Stretch
    of_columns: _Stretch

    def _unclamped_bounds(self, rows: Indices) -> tuple[Indices, Indices]:
        """Return the bounds of the nearest counted rows, which may reach past the counted columns."""
        own = self.of_rows
        nearest = clamp(rows.astype(np.int64), own.counted.start, own.counted.stop - 1)
        low, high = self.whole.bounds(nearest + own.start)
        return low - self.of_columns.start, high - self.of_columns.start

    def bounds(self, rows: Indices) -> tuple[Indices, Indices]:
        counted, columns = self.of_rows.counted, self.of_columns.counted
        if not counted or not columns:
            return rows * 0, rows * 0
        low, high = (clamp(end, columns.start, columns.stop) for end in self._unclamped_bounds(rows))
        return np.where(rows >= counted.stop, high, low), np.where(rows < counted.start, low, high)

    def likeness(self, starts: Indices, length: int) -> Indices:
        counted, columns = self.of_rows.counted, self.of_columns.counted
        if not counted or not columns:
            return starts
        inside = (starts >= counted.start) & (starts + length <= counted.stop)
        inside &= (self._unclamped_bounds(starts)[0] >= columns.start) & (
            self._unclamped_bounds(starts + length - 1)[1] <= columns.stop
        )
        kind = self.whole.likeness(starts + self.of_rows.start, length)
        return np.where(inside, np.where(kind < 0, 2 * kind, -1 - 2 * kind), starts)  # None of them is a start.

    def transposed(self) -> Axis:
        return _CroppedAxis(self.columns, self.rows, self.whole.transposed(), self.of_columns, self.of_rows)


@dataclass(frozen=True)
class _Cropped(Pattern):
    """A pattern with a given geometry, for the pieces of a call."""

    geometry: Geometry
    _has_geometry = True

    def _geometry(self, queries: Shape, keys: Shape) -> Geometry:
        return self.geometry


class Cropper:
    """Crops a spatial pattern, or one with a geometry over one token axis. Ranges index the whole tensors."""

    def __init__(self, pattern: Pattern, queries: Shape, keys: Shape) -> None:
        self._whole, self._axis = pattern._geometry(queries, keys), RANK - len(queries)
        self.dilation = self._whole.dilation[self._axis]
        self.period = keys[0] if self._whole.parts[0].axes[self._axis].wraps else None
        """The length of the keys' first axis if it wraps. Ranges of keys then go on past its ends."""
        self._classes = {(part.axes[self._axis], part.residues[self._axis]) for part in self._whole.parts}

    def reach(self, rows: range) -> range:
        """Return the range from the first to the last key that these queries see."""
        ends, step = [], self.dilation
        for axis, members in self._classes:
            residues = np.arange(members.start, members.stop)
            first, last = -((residues - rows.start) // step), (rows.stop - 1 - residues) // step
            if (present := first <= last).any():
                low, high = axis.bounds(np.array([first[present], last[present]]))
                ends += [
                    (low[0] * step + residues[present]).min(),
                    ((high[1] - 1) * step + residues[present]).max() + 1,
                ]
        return range(int(min(ends)), int(max(ends))) if ends else range(0)

    def laps(self, keys: range) -> list[range]:
        """Return each place where a window may meet these keys: where they are, and a lap before and after that."""
        shifts = (-self.period, 0, self.period) if self.period else (0,)
        return [range(keys.start + shift, keys.stop + shift) for shift in shifts]

    def square(self, rows: range) -> range:
        """Return one range for both these queries and their keys, which keeps offsets and residues unchanged."""
        seen, step, length = self.reach(rows), self.dilation, self._whole.row_shape[self._axis]
        start, stop = min(rows.start, seen.start, length - step), max(rows.stop, seen.stop)
        stop += -stop % step
        return range(start - start % step, stop if self.period else min(stop, length))

    def crop(self, counted: range, rows: range, columns: range) -> Pattern:
        """Return the pattern for tensors that hold `rows` and `columns`. Queries outside `counted` see nothing."""
        parts = []
        for part in self._whole.parts:
            whole, residues = part.axes[self._axis], part.residues[self._axis]
            classes = [(self._crop_axis(whole, residue, counted, rows, columns), residue) for residue in residues]
            for axis, alike in itertools.groupby(classes, key=lambda pair: pair[0]):
                members = [residue for _, residue in alike]
                own = range(members[0], members[-1] + 1)
                parts.append(Part(self._replace_axis(part.axes, axis), self._replace_axis(part.residues, own)))
        if len(parts) > 1:  # The planner fits its boxes to the first.
            parts.sort(key=lambda part: -part.axes[self._axis].pairs())
        shapes = (
            self._replace_axis(self._whole.row_shape, len(rows)),
            self._replace_axis(self._whole.column_shape, len(columns)),
        )
        geometry = replace(self._whole, whole_table_window=self._whole.table_window if self._whole.wraps else None)
        return _Cropped(replace(geometry, row_shape=shapes[0], column_shape=shapes[1], parts=tuple(parts)))

    def _replace_axis(self, values: tuple, value: object) -> tuple:
        return *values[: self._axis], value, *values[self._axis + 1 :]

    def _crop_axis(self, whole: Axis, residue: int, counted: range, rows: range, columns: range) -> Axis:
        """Crop one residue class of the first axis."""
        if isinstance(whole, Band) and counted == rows:  # Equal bands share a plan, wherever they lie.
            shift, height, width = rows.start - columns.start, len(rows), len(columns)
            first = min(max(whole.first + shift, -height), width)
            return Band(height, width, first, max(min(whole.last + shift, width), first - 1))

        def places(tokens: range) -> range:
            return range(*(-((residue - end) // self.dilation) for end in (tokens.start, tokens.stop)))

        counted, rows, columns = places(counted), places(rows), places(columns)
        of_rows = _Stretch(rows.start, range(counted.start - rows.start, counted.stop - rows.start))
        return _CroppedAxis(len(rows), len(columns), whole, of_rows, _Stretch(columns.start, range(len(columns))))
