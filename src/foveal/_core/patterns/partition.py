"""`Partition`: attention within the windows of a fixed grid, as in Swin and chunked attention."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .axis_window import Array, AxisWindow
from .base import Lowering, Pattern, Shape
from .checks import ALIGNS, Align, check_align, integer
from .geometry import Geometry
from .interval import Interval
from .limits import MOST_TOKENS
from .registry import register_pattern
from .rules import Node, Sequences
from .windowed import Windowed, decode_per_axis, encode_per_axis, on_each_axis


def _check_value(name: str, value: Any) -> int:
    number = integer(name, value, 1 if name == "size" else -MOST_TOKENS)
    if number > MOST_TOKENS:
        raise ValueError(f"{name} must be at most {MOST_TOKENS}, got {number}")
    return number


@register_pattern()
@dataclass(frozen=True)
class Partition(Windowed, Interval):
    """Each query sees the keys with the same `(x - shift) // size` on every axis, where `x` is the coordinate.

    `size` and `shift` are one value for all axes, or one per axis. Swin's shifted windows are `Partition(7, 3)`. On one
    axis it counts within each sequence, and `align` is as for `Causal`.
    """

    size: int | Sequence[int]
    shift: int | Sequence[int] = 0
    align: Align = None
    _fields = ("size", "shift")

    def __post_init__(self) -> None:
        self._check_fields(_check_value)
        check_align(self.align)

    def _windows(self, rank: int) -> list[AxisWindow]:
        """Each window is a group of queries as long as itself, which shares it."""
        size, shift = on_each_axis(self.size, rank), on_each_axis(self.shift, rank)
        return [AxisWindow(size[a], size[a], 1, False, "cut", shift[a] % size[a]) for a in range(rank)]

    def _bounds(self, places: Array) -> tuple[Array, Array]:
        return self._windows(1)[0].ends(places, 0)

    def _check(self, queries: Shape, keys: Shape) -> None:
        Windowed._check(self, queries, keys)
        if len(queries) == 1:
            Interval._check(self, queries, keys)
        elif queries != keys:
            raise ValueError(f"Partition on several axes needs query and key of one shape, got {queries} and {keys}")

    def _geometry(self, queries: Shape, keys: Shape) -> Geometry:
        return (Windowed if queries == keys else Interval)._geometry(self, queries, keys)

    def _node(self, lowering: Lowering, sequences: Sequences | None) -> Node:
        queries, keys = lowering.call.queries, lowering.call.keys
        starts_anywhere = sequences is not None and sequences.start_anywhere
        if len(queries) > 1 and starts_anywhere:
            raise ValueError(
                f"Partition joined to Packed or to Lengths with starts takes one token axis, got the shape {queries}"
            )
        is_moved = starts_anywhere or queries != keys or (sequences is not None and self.align == "end")
        return (Interval if len(queries) == 1 and is_moved else Windowed)._node(self, lowering, sequences)

    def _numbers(self) -> list[int]:
        return [*encode_per_axis(self.size), *encode_per_axis(self.shift), ALIGNS.index(self.align)]

    @classmethod
    def _from_numbers(cls, numbers: Sequence[int], *tensors: Tensor) -> Pattern:
        size, numbers = decode_per_axis(numbers)
        shift, numbers = decode_per_axis(numbers)
        return cls(size, shift, ALIGNS[numbers[0]])
