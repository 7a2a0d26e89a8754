"""`Causal`, `Window` and `Prefix`: patterns over token numbers, whatever the tokens' shape.

They replace the general formula of an `Interval` with closed forms, which plan faster and bound a device plan's size.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from torch import Tensor

from .base import Lowering, Pattern, Shape
from .checks import ALIGNS, Align, check_align, integer
from .geometry import Band, Geometry, Indices
from .interval import Interval
from .registry import register_pattern
from .rules import Node, Reach, Sequences, Stretch

_UNBOUNDED = -1
_FARTHEST = 2**62  # Wider than any sequence, and still an int64 for the operator's schema.


def _make_band(left: int | None, right: int | None, align: Align, queries: Shape, keys: Shape) -> Geometry:
    """Return the geometry in which each query sees `left` keys back and `right` ahead. None is unbounded."""
    window = None if left is None or right is None else left + right + 1
    return Geometry.sequence(Band.of(math.prod(queries), math.prod(keys), left, right, align == "end"), window)


@register_pattern()
@dataclass(frozen=True)
class Causal(Interval):
    """Query `i` sees keys `j <= i`.

    When the lengths differ, `align` must say which tokens line up: the first (`"start"`) or the last (`"end"`).
    """

    align: Align = None
    _is_band = True
    _drops_repeats = True

    def __post_init__(self) -> None:
        check_align(self.align)

    def _geometry(self, queries: Shape, keys: Shape) -> Geometry:
        return _make_band(None, 0, self.align, queries, keys)

    def _node(self, lowering: Lowering, sequences: Sequences | None) -> Node:
        return Stretch(sequences, (Reach(None, 0, self.align == "end"),))

    def _numbers(self) -> list[int]:
        return [ALIGNS.index(self.align)]

    @classmethod
    def _from_numbers(cls, numbers: Sequence[int], *tensors: Tensor) -> Pattern:
        return cls(ALIGNS[numbers[0]])


@register_pattern()
@dataclass(frozen=True)
class Window(Interval):
    """Query `i` sees keys `i - left <= j <= i + right`, cut off at the edges. `None` leaves a side unbounded.

    `align` is as for `Causal`.
    """

    left: int | None
    right: int | None
    align: Align = None
    _is_band = True

    def __post_init__(self) -> None:
        for name, reach in (("left", self.left), ("right", self.right)):
            if reach is not None:
                object.__setattr__(self, name, integer(name, reach, 0, "; use None for an unbounded side"))
        check_align(self.align)

    def _geometry(self, queries: Shape, keys: Shape) -> Geometry:
        return _make_band(self.left, self.right, self.align, queries, keys)

    def _node(self, lowering: Lowering, sequences: Sequences | None) -> Node:
        return Stretch(sequences, (Reach(self.left, self.right, self.align == "end"),))

    def _numbers(self) -> list[int]:
        reaches = [_UNBOUNDED if reach is None else min(reach, _FARTHEST) for reach in (self.left, self.right)]
        return [*reaches, ALIGNS.index(self.align)]

    @classmethod
    def _from_numbers(cls, numbers: Sequence[int], *tensors: Tensor) -> Pattern:
        left, right = (None if reach == _UNBOUNDED else reach for reach in numbers[:2])
        return cls(left, right, ALIGNS[numbers[2]])


@register_pattern()
@dataclass(frozen=True)
class Prefix(Pattern):
    """Every query sees the keys `j < n`."""

    n: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", integer("n", self.n, 0))

    def _node(self, lowering: Lowering, sequences: Sequences | None) -> Node:
        return Stretch(sequences, prefix=self.n)

    def _outline(self, held: list[Tensor]) -> Hashable:
        return self

    def _cover(self, rows: Indices, queries: int, keys: int) -> tuple[Indices, Indices]:
        return super()._cover(rows, queries, min(self.n, keys))

    def _numbers(self) -> list[int]:
        return [min(self.n, _FARTHEST)]
