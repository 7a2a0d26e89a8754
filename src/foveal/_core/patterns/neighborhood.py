"""Neighborhood attention over one to three token axes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from .base import Lowering, Pattern, Shape
from .checks import integer
from .geometry import RANK, Axis, Band, Geometry, Indices, Part, clamp, padded, sum_below
from .rules import Join, Neighbors, Node, Sequences

_FIELDS = ("kernel_size", "stride", "dilation", "causal")


@dataclass(frozen=True)
class _Neighbors(Axis):
    """One residue class of one axis."""

    size: int
    stride: int
    causal: bool
    rows_are_keys: bool = False

    def bounds(self, rows: Indices) -> tuple[Indices, Indices]:
        if self.rows_are_keys:
            return rows if self.causal else self._starting_by(rows - self.size), self._starting_by(rows)
        leader = self.stride - 1 if self.causal else self.stride // 2
        anchor = np.minimum(rows // self.stride * self.stride + leader, self.rows - 1)
        if self.causal:
            return np.maximum(anchor - (self.size - 1), 0), rows + 1
        start = clamp(anchor - self.size // 2, 0, self.rows - self.size)
        return start, start + self.size

    def _starting_by(self, keys: Indices) -> Indices:
        """How many queries' windows start at or before each of `keys`."""
        lead = self.size - self.stride if self.causal else self.size // 2 - self.stride // 2
        queries = np.minimum(((keys + lead) // self.stride + 1) * self.stride, self.rows)
        return np.where(keys < 0, 0, np.where(keys >= self.rows - self.size, self.rows, queries))

    def pairs(self) -> int:
        if not self.causal:
            return self.rows * self.size
        # Each query sees the keys up to itself, less those before its group's window.
        groups, unmoved = self.rows // self.stride, self.size // self.stride
        moved = max(groups - unmoved, 0)
        starts = moved * (unmoved * self.stride - self.size) + self.stride * sum_below(moved + 1)
        return sum_below(self.rows + 1) - self.stride * starts - self.rows % self.stride * (self.rows - self.size)

    def transposed(self) -> Axis:
        return replace(self, rows_are_keys=not self.rows_are_keys)

    def likeness(self, starts: Indices, length: int) -> Indices:
        margin = self.stride + (self.size if self.causal or self.rows_are_keys else self.size // 2 + 1)
        inside = (starts >= margin) & (starts + length + margin <= self.rows)
        return np.where(inside, -1 - starts % self.stride, starts)


def _classes(length: int, size: int, stride: int, dilation: int, causal: bool) -> list[tuple[Axis, range]]:
    """An axis's residue classes by size: the first `length % dilation` of them have one more member."""
    members, longer = length // dilation, length % dilation
    groups = [(members + 1, range(longer)), (members, range(longer, dilation))]
    return [(_Neighbors(n, n, size, stride, causal), residues) for n, residues in groups if residues]


def _positive(name: str, value: Any) -> int:
    return integer(name, value, 1)


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be a bool, or one bool per axis, got {value!r}")
    return bool(value)


def _one_or_each(name: str, value: Any, check: Callable[[str, Any], Any]) -> Any:
    if not isinstance(value, (tuple, list)):
        return check(name, value)
    if not 1 <= len(value) <= RANK:
        raise ValueError(f"{name} must be one value, or one for each of 1 to {RANK} axes, got {value!r}")
    return tuple(check(name, item) for item in value)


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

    def __post_init__(self) -> None:
        rank, first = 1, None
        for name in _FIELDS:
            value = _one_or_each(name, getattr(self, name), _flag if name == "causal" else _positive)
            object.__setattr__(self, name, value)
            if isinstance(value, tuple):
                if first is not None and len(value) != rank:
                    raise ValueError(f"{name}={value} has {len(value)} axes, but {first} has {rank}")
                rank, first = len(value), name
        for size, stride, _dilation, _causal in self._per_axis(rank):
            if stride > size:
                raise ValueError(f"stride must not exceed kernel_size, got {self.stride} and {self.kernel_size}")

    def _per_axis(self, rank: int) -> list[tuple[Any, ...]]:
        values = self.kernel_size, self.stride, self.dilation, self.causal
        return list(zip(*[value if isinstance(value, tuple) else (value,) * rank for value in values], strict=True))

    def _check(self, queries: Shape, keys: Shape) -> None:
        if len(queries) != len(keys) or queries != keys:
            raise ValueError(f"Neighborhood needs query and key of one token shape, got {queries} and {keys}")
        for name in _FIELDS:
            value = getattr(self, name)
            if isinstance(value, tuple) and len(value) != len(queries):
                raise ValueError(f"{name}={value} has {len(value)} axes, but the token shape is {queries}")
        for axis, (size, _stride, dilation, _causal) in enumerate(self._per_axis(len(queries))):
            if size * dilation > queries[axis]:
                raise ValueError(
                    f"kernel_size * dilation must fit the token axis, got {size} * {dilation} "
                    f"on axis {axis} of {queries}"
                )

    def _geometry(self, queries: Shape, keys: Shape) -> Geometry:
        rules = self._per_axis(len(queries))
        classes = tuple(_classes(length, *rule) for length, rule in zip(queries, rules, strict=True))
        unused: list[tuple[Axis, range]] = [(Band.whole(1, 1), range(1))]
        parts = tuple(
            Part(tuple(axis for axis, _ in choice), tuple(residues for _, residues in choice))
            for choice in itertools.product(*padded(classes, unused))
        )
        sizes, _, dilation, _ = zip(*rules, strict=True)
        return Geometry(padded(queries, 1), padded(keys, 1), parts, padded(dilation, 1), padded(sizes, 1))

    def _node(self, lowering: Lowering, sequences: Sequences | None) -> Node:
        rules = self._per_axis(len(lowering.call.queries))
        return Join(False, tuple(Neighbors(axis, *rule) for axis, rule in enumerate(rules, RANK - len(rules))))

    def _numbers(self) -> list[int]:
        """Per argument, how many axes it names (0 for a single value), then its values."""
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
