"""Patterns over token numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from .base import Lowering, Pattern, Shape
from .checks import integer
from .geometry import Band, Geometry
from .rules import Node, Reach, Sequences, Stretch

Align = Literal["start", "end"] | None
_ALIGNS: tuple[Align, ...] = (None, "start", "end")
_UNBOUNDED = -1
_FARTHEST = 2**62  # Wider than any sequence, and still an int64 for the operator's schema.


def check_align(align: Align) -> None:
    if align is not None and not isinstance(align, str):
        raise TypeError(f"align must be 'start', 'end' or None, got {align!r}")
    if align not in _ALIGNS:
        raise ValueError(f"align must be 'start', 'end' or None, got {align!r}")


def check_lengths(align: Align, queries: Shape, keys: Shape) -> None:
    if align is None and math.prod(queries) != math.prod(keys):
        raise ValueError(
            f"align must be given when the lengths differ ({math.prod(queries)} queries, {math.prod(keys)} keys): "
            "'start' lines up the first tokens, 'end' the last ones, as a KV cache needs"
        )


def _band(left: int | None, right: int | None, align: Align, queries: Shape, keys: Shape) -> Geometry:
    rows, columns = math.prod(queries), math.prod(keys)
    shift = columns - rows if align == "end" else 0
    first = -rows if left is None else max(shift - left, -rows)
    last = columns if right is None else min(shift + right, columns)
    window = None if left is None or right is None else left + right + 1
    return Geometry.sequence(Band(rows, columns, first, last), window)


@dataclass(frozen=True)
class Causal(Pattern):
    """Query `i` sees keys `j <= i`.

    When the lengths differ, `align` must say which tokens line up: the first (`"start"`) or the last (`"end"`).
    """

    align: Align = None
    _has_geometry = True

    def __post_init__(self) -> None:
        check_align(self.align)

    def _check(self, queries: Shape, keys: Shape) -> None:
        check_lengths(self.align, queries, keys)

    def _geometry(self, queries: Shape, keys: Shape) -> Geometry:
        return _band(None, 0, self.align, queries, keys)

    def _node(self, lowering: Lowering, sequences: Sequences | None) -> Node:
        return Stretch(sequences, (Reach(None, 0, self.align == "end"),))

    def _numbers(self) -> list[int]:
        return [_ALIGNS.index(self.align)]

    @classmethod
    def _from_numbers(cls, numbers: Sequence[int], *tensors: Tensor) -> Pattern:
        return cls(_ALIGNS[numbers[0]])


@dataclass(frozen=True)
class Window(Pattern):
    """Query `i` sees keys `i - left <= j <= i + right`, cut off at the edges. `None` leaves a side unbounded.

    `align` is as for `Causal`.
    """

    left: int | None
    right: int | None
    align: Align = None
    _has_geometry = True

    def __post_init__(self) -> None:
        for name, reach in (("left", self.left), ("right", self.right)):
            if reach is not None:
                object.__setattr__(self, name, integer(name, reach, 0, "; use None for an unbounded side"))
        check_align(self.align)

    def _check(self, queries: Shape, keys: Shape) -> None:
        check_lengths(self.align, queries, keys)

    def _geometry(self, queries: Shape, keys: Shape) -> Geometry:
        return _band(self.left, self.right, self.align, queries, keys)

    def _node(self, lowering: Lowering, sequences: Sequences | None) -> Node:
        return Stretch(sequences, (Reach(self.left, self.right, self.align == "end"),))

    def _numbers(self) -> list[int]:
        reaches = [_UNBOUNDED if reach is None else min(reach, _FARTHEST) for reach in (self.left, self.right)]
        return [*reaches, _ALIGNS.index(self.align)]

    @classmethod
    def _from_numbers(cls, numbers: Sequence[int], *tensors: Tensor) -> Pattern:
        left, right = (None if reach == _UNBOUNDED else reach for reach in numbers[:2])
        return cls(left, right, _ALIGNS[numbers[2]])


@dataclass(frozen=True)
class Prefix(Pattern):
    """Every query sees the keys `j < n`."""

    n: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", integer("n", self.n, 0))

    def _node(self, lowering: Lowering, sequences: Sequences | None) -> Node:
        return Stretch(sequences, prefix=self.n)

    def _numbers(self) -> list[int]:
        return [min(self.n, _FARTHEST)]

    @classmethod
    def _from_numbers(cls, numbers: Sequence[int], *tensors: Tensor) -> Pattern:
        return cls(numbers[0])
