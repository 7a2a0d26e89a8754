"""Neighborhood attention over one to three token axes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from torch import Tensor

from .axis_window import AxisWindow
from .base import Lowering, Pattern, Shape
from .checks import integer
from .geometry import RANK, Axis, Band, Geometry, Part, padded
from .registry import register_pattern
from .rules import Join, Neighbors, Node, Sequences

_FIELDS = ("kernel_size", "stride", "dilation", "causal")


def _check_positive(name: str, value: Any) -> int:
    return integer(name, value, 1)


def _check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be a bool, or one bool per axis, got {value!r}")
    return bool(value)


def _check_per_axis(name: str, value: Any, check: Callable[[str, Any], Any]) -> Any:
    """Apply `check` to a single value or to each axis's value. A list comes back as a tuple."""
    if not isinstance(value, (tuple, list)):
        return check(name, value)
    if not 1 <= len(value) <= RANK:
        raise ValueError(f"{name} must be one value, or one for each of 1 to {RANK} axes, got {value!r}")
    return tuple(check(name, item) for item in value)


def on_each_axis(value: Any, rank: int) -> tuple[Any, ...]:
    """Repeat a single value for each axis. A tuple stays as it is."""
    return value if isinstance(value, tuple) else (value,) * rank


@register_pattern()
@dataclass(frozen=True)
class Neighborhood(Pattern):
    """Each query sees a window of `kernel_size` keys per axis, which shifts inward at the edges.

    Every argument is one value for all axes, or one per axis. `stride` makes that many neighbouring queries share a
    window; `dilation` spaces a window's keys apart; on a `causal` axis the window ends at the query and shrinks at
    the edge.
    """

    kernel_size: int | Sequence[int]
    _: KW_ONLY
    stride: int | Sequence[int] = 1
    dilation: int | Sequence[int] = 1
    causal: bool | Sequence[bool] = False
    _has_geometry = True
    _is_spatial = True
    _drops_repeats = True

    def __post_init__(self) -> None:
        rank, first = 1, None
        for name in _FIELDS:
            value = _check_per_axis(name, getattr(self, name), _check_flag if name == "causal" else _check_positive)
            object.__setattr__(self, name, value)
            if isinstance(value, tuple):
                if first is not None and len(value) != rank:
                    raise ValueError(f"{name}={value} has {len(value)} axes, but {first} has {rank}")
                rank, first = len(value), name
        for size, stride in zip(on_each_axis(self.kernel_size, rank), on_each_axis(self.stride, rank), strict=True):
            if stride > size:
                raise ValueError(f"stride must not exceed kernel_size, got {self.stride} and {self.kernel_size}")

    def _per_axis(self, rank: int) -> list[AxisWindow]:
        """Return its window on each of `rank` token axes."""
        size, stride = on_each_axis(self.kernel_size, rank), on_each_axis(self.stride, rank)
        dilation, causal = on_each_axis(self.dilation, rank), on_each_axis(self.causal, rank)
        return [AxisWindow(size[a], stride[a], dilation[a], causal[a]) for a in range(len(size))]

    def _check(self, queries: Shape, keys: Shape) -> None:
        if len(queries) != len(keys) or queries != keys:
            raise ValueError(f"Neighborhood needs query and key of one token shape, got {queries} and {keys}")
        for name in _FIELDS:
            value = getattr(self, name)
            if isinstance(value, tuple) and len(value) != len(queries):
                raise ValueError(f"{name}={value} has {len(value)} axes, but the token shape is {queries}")
        sizes, dilations = on_each_axis(self.kernel_size, len(queries)), on_each_axis(self.dilation, len(queries))
        for axis, (size, dilation) in enumerate(zip(sizes, dilations, strict=True)):
            if size * dilation > queries[axis]:
                raise ValueError(
                    f"kernel_size * dilation must fit the token axis, got {size} * {dilation} "
                    f"on axis {axis} of {queries}"
                )

    def _geometry(self, queries: Shape, keys: Shape) -> Geometry:
        """Make one part for each combination of the axes' sizes of residue class."""
        windows = self._per_axis(len(queries))
        classes = tuple(window.split(length) for window, length in zip(windows, queries, strict=True))
        unused: list[tuple[Axis, range]] = [(Band.whole(1, 1), range(1))]
        parts = tuple(
            Part(tuple(axis for axis, _ in choice), tuple(residues for _, residues in choice))
            for choice in itertools.product(*padded(classes, unused))
        )
        sizes, dilation = on_each_axis(self.kernel_size, len(queries)), on_each_axis(self.dilation, len(queries))
        return Geometry(padded(queries, 1), padded(keys, 1), parts, padded(dilation, 1), padded(sizes, 1))

    def _node(self, lowering: Lowering, sequences: Sequences | None) -> Node:
        windows = self._per_axis(len(lowering.call.queries))
        return Join(False, tuple(Neighbors(axis, window) for axis, window in enumerate(windows, RANK - len(windows))))

    def _numbers(self) -> list[int]:
        """Return for each argument how many axes it names (0 for a single value), followed by its values."""
        numbers = []
        for name in _FIELDS:
            value = getattr(self, name)
            items = value if isinstance(value, tuple) else (value,)
            numbers.append(len(value) if isinstance(value, tuple) else 0)
            numbers.extend([int(item) for item in items] if name == "causal" else items)
        return numbers

    @classmethod
    def _from_numbers(cls, numbers: Sequence[int], *tensors: Tensor) -> Pattern:
        arguments: dict[str, Any] = {}
        at = 0
        for name in _FIELDS:
            axes = numbers[at]
            items = numbers[at + 1 : at + 1 + max(axes, 1)]
            values = tuple(bool(item) if name == "causal" else item for item in items)
            arguments[name] = values if axes else values[0]
            at += 1 + len(items)
        return cls(**arguments)
