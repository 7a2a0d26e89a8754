"""A whole new pattern. `test_new_pattern.py` imports this file as if it lay among foveal's patterns."""

from dataclasses import dataclass

from .checks import ALIGNS, Align, check_align, integer
from .interval import Interval
from .registry import register_pattern


@register_pattern()
@dataclass(frozen=True)
class Chunks(Interval):
    """Each query sees the keys in its own chunk of `size` tokens."""

    size: int
    align: Align = None

    def __post_init__(self):
        object.__setattr__(self, "size", integer("size", self.size, 1))
        check_align(self.align)

    def _bounds(self, places):
        start = places // self.size * self.size
        return start, start + self.size

    def _numbers(self):
        return [self.size, ALIGNS.index(self.align)]

    @classmethod
    def _from_numbers(cls, numbers):
        return cls(numbers[0], ALIGNS[numbers[1]])
