"""`SameChunk`, the pattern of chunked attention. It is private."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from .axis_window import Array
from .base import Pattern
from .checks import integer
from .interval import Interval
from .limits import MOST_TOKENS
from .registry import register_pattern


@register_pattern()
@dataclass(frozen=True)
class SameChunk(Interval):
    """Each query sees the keys in its own chunk of `size` keys. The last query lines up with the last key."""

    size: int
    align = "end"

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", min(integer("size", self.size, 1), MOST_TOKENS))

    def _bounds(self, places: Array) -> tuple[Array, Array]:
        start = places // self.size * self.size
        return start, start + self.size

    def _numbers(self) -> list[int]:
        return [self.size]

    @classmethod
    def _from_numbers(cls, numbers: Sequence[int], *tensors: Tensor) -> Pattern:
        return cls(numbers[0])
