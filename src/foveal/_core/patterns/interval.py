"""`Interval`: the base class of patterns in which each query sees one interval of its sequence's keys."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .axis_window import Array
from .base import Lowering, Pattern, Shape
from .checks import Align, check_lengths
from .geometry import Axis, Geometry, Indices, clamp, invert
from .rules import Node, Sequences, Stretch


class Interval(Pattern):
    """A pattern over token numbers, defined by the one formula `_bounds`.

    Its geometry, its part in a rule and its count of pairs all follow from that formula. Joined to `Packed` or
    `Lengths`, it counts within each sequence. A subclass is a frozen dataclass with an `align` field, as `Causal` has.
    """

    align: Align
    _has_geometry = True

    def _bounds(self, places: Array) -> tuple[Array, Array]:
        """Return the half-open interval of keys that is seen by the queries which line up with the keys at `places`.

        `places` holds int64, in NumPy or PyTorch. Places and ends may lie outside the sequence, and are cut off later.
        Neither end may fall as the place grows, and the interval may be empty but not reversed.
        """
        raise NotImplementedError

    def _check(self, queries: Shape, keys: Shape) -> None:
        check_lengths(self.align, queries, keys)

    def _check_within(self, sequences: Any) -> None:
        sequences._check_align(self.align)

    def _geometry(self, queries: Shape, keys: Shape) -> Geometry:
        rows, columns = math.prod(queries), math.prod(keys)
        return Geometry.sequence(_FormulaAxis(rows, columns, self, columns - rows if self.align == "end" else 0))

    def _cover(self, rows: Indices, queries: int, keys: int) -> tuple[Indices, Indices]:
        return self._geometry((queries,), (keys,)).parts[0].axes[-1].bounds(rows)

    def _node(self, lowering: Lowering, sequences: Sequences | None) -> Node:
        return Stretch(sequences, formulas=(self,))


@dataclass(frozen=True)
class _FormulaAxis(Axis):
    """The `Axis` of any `Interval`. Query `i` lines up with key `i + shift`."""

    pattern: Interval
    shift: int
    rows_are_keys: bool = False

    def bounds(self, rows: Indices) -> tuple[Indices, Indices]:
        if self.rows_are_keys:
            return invert(lambda queries: self.pattern._bounds(queries + self.shift), self.columns, rows)
        low, high = self.pattern._bounds(rows.astype(np.int64) + self.shift)
        return clamp(low, 0, self.columns), clamp(high, 0, self.columns)

    def likeness(self, starts: Indices, length: int) -> Indices:
        """Give each box a number of its own, since nothing is known of how the formula repeats."""
        return starts

    def transposed(self) -> Axis:
        return replace(self, rows=self.columns, columns=self.rows, rows_are_keys=not self.rows_are_keys)
