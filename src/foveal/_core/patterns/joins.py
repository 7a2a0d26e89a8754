"""The patterns that `&` and `|` make. They know their parts only through `Pattern` and `Varlen`."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from .base import JOINS, Call, Everything, Lowering, Pattern, Shape
from .geometry import Band, Geometry
from .prepared import Prepared
from .registry import register_pytree
from .rules import Join, Node, Reach, Sequences, Stretch, with_extents
from .varlen import Varlen

MOST_PARTS = 64


@dataclass(frozen=True, repr=False)
class Joined(Pattern):
    """Two or more patterns under one operator."""

    parts: tuple[Pattern, ...]
    """Nested joins under the same operator are flattened, so no part has this join's own class."""
    _sign: ClassVar[str]

    @classmethod
    def _of(cls, *operands: Any) -> Pattern:
        """Join the operands, and simplify the result. None stands for all pairs."""
        parts: list[Pattern] = []
        for operand in operands:
            if operand is not None and (not isinstance(operand, Pattern) or type(operand) is Pattern):
                hint = "; wrap a bool tensor in Mask" if isinstance(operand, Tensor) else ""
                raise TypeError(f"{cls._sign} joins patterns, got {type(operand).__name__}{hint}")
            pattern = operand.pattern if type(operand) is Prepared else operand
            if pattern is not None and type(pattern) is not Everything:
                for part in pattern.parts if type(pattern) is cls else (pattern,):
                    if not (parts and _is_among(part, parts)):
                        parts.append(part)
            elif cls is Union:
                return Everything()
        if len(parts) < 2:
            return parts[0] if parts else Everything()
        joined = cls(tuple(parts))
        members = list_members(joined)
        if len(members) > MOST_PARTS:
            raise ValueError(f"a pattern has at most {MOST_PARTS} parts; put many regions into one Blocks or Mask")
        joined._check_parts(members)
        return joined

    def __repr__(self) -> str:
        return f" {self._sign} ".join(f"({part!r})" if isinstance(part, Joined) else repr(part) for part in self.parts)

    def _check_parts(self, members: list[Pattern]) -> None:
        """Raise if its parts cannot be joined. `members` are its leaves."""

    def _check(self, queries: Shape, keys: Shape) -> None:
        for part in self.parts:
            part._check(queries, keys)

    def _check_tensors(self, call: Call) -> None:
        for part in self.parts:
            part._check_tensors(call)

    def _check_values(self, call: Call) -> None:
        for part in self.parts:
            part._check_values(call)

    def _evaluated(self, call: Call) -> Pattern:
        return type(self)(tuple([part._evaluated(call) for part in self.parts]))

    def _outline(self, held: list[Tensor]) -> Hashable:
        outlines: list[Hashable] = [self._sign]
        own = sequences_in(self)  # `_node` takes it first.
        for part in self.parts if own is None else (own, *[part for part in self.parts if part is not own]):
            if (outline := part._outline(held)) is None:
                return None
            outlines.append(outline)
        return tuple(outlines)

    def _snapshot(self, call: Call) -> Pattern:
        return type(self)(tuple([part._snapshot(call) for part in self.parts]))

    def _tensors(self) -> list[Tensor]:
        return [tensor for part in self.parts for tensor in part._tensors()]


def _is_among(pattern: Pattern, others: list[Pattern]) -> bool:
    """Return whether a part is known to equal another. It avoids `==`, which Dynamo cannot trace on symbolic sizes."""
    for other in others:
        is_comparable = type(pattern) is type(other) and pattern._drops_repeats
        if pattern is other or (is_comparable and pattern._numbers() == other._numbers()):
            return True
    return False


def list_members(pattern: Pattern) -> list[Pattern]:
    """Return the leaves of a pattern's tree of joins."""
    if not isinstance(pattern, Joined):
        return [pattern]
    members = []
    for part in pattern.parts:
        if isinstance(part, Joined):
            members += list_members(part)
        else:
            members.append(part)
    return members


def sequences_in(pattern: Pattern) -> Varlen | None:
    """Return the `Packed` or `Lengths` that is joined to all the rest by `&`, if there is one."""
    for part in pattern._conjuncts():
        if isinstance(part, Varlen):
            return part
    return None


def _list_numbered(joined: Joined) -> list[Pattern]:
    """Return the leaves that count tokens within this join's sequences, and not within those of an inner join."""
    members = []
    for part in joined.parts:
        if not isinstance(part, Joined):
            members.append(part)
        elif sequences_in(part) is None:
            members += _list_numbered(part)
    return members


def _intersect_stretches(stretches: list[Stretch], sequences: Sequences | None) -> Stretch:
    """Merge intervals of key numbers into one, which a kernel tests in a single step."""
    reaches: tuple[Reach, ...] = ()
    formulas: tuple[Any, ...] = ()
    for each in stretches:
        reaches, formulas = reaches + each.reaches, formulas + each.formulas
    prefix = min([each.prefix for each in stretches if each.prefix is not None], default=None)
    return Stretch(sequences, reaches, prefix, formulas)


@register_pytree("parts")
@dataclass(frozen=True, repr=False)
class Intersection(Joined):
    """The pairs that all parts keep."""

    _sign = "&"

    @property
    def _has_geometry(self) -> bool:  # type: ignore[override]
        return all([part._is_band for part in self.parts])  # noqa: C419

    def _conjuncts(self) -> tuple[Pattern, ...]:
        return self.parts

    def _check_parts(self, members: list[Pattern]) -> None:
        sequences = None
        for part in self.parts:
            if isinstance(part, Varlen):
                if sequences is not None:
                    raise ValueError(
                        "& joins at most one Packed or Lengths, which says how tokens are numbered; got two"
                    )
                sequences = part
        if sequences is not None:
            is_flat = len(members) == len(self.parts)
            sequences._check_joined(members, members if is_flat else _list_numbered(self))

    def _geometry(self, queries: Shape, keys: Shape) -> Geometry:
        """Intersect the parts' bands."""
        bands: list[Any] = [part._geometry(queries, keys).parts[0].axes[-1] for part in self.parts]
        last = min(band.last for band in bands)
        first = min(max(band.first for band in bands), last + 1)
        rows, columns = math.prod(queries), math.prod(keys)
        is_bounded = first > -rows and last < columns
        return Geometry.sequence(Band(rows, columns, first, last), last + 1 - first if is_bounded else None)

    def _node(self, lowering: Lowering, sequences: Sequences | None) -> Node:
        """Lower the parts within this join's sequences, flatten nested `&`, and merge all stretches into one."""
        own = sequences_in(self)
        sequences = sequences if own is None else own._sequences(lowering)
        nodes = [part._node(lowering, sequences) for part in self.parts if part is not own]
        stretches = [node for node in nodes if isinstance(node, Stretch)]
        others = [node for node in nodes if not isinstance(node, Stretch)]
        parts = [each for n in others for each in (n.parts if isinstance(n, Join) and not n.is_union else [n])]
        if stretches or own is not None:
            stretch = _intersect_stretches(stretches, sequences)
            parts[:0] = [stretch] if own is None else with_extents(stretch, lowering.call[2:4])
        return Join(False, tuple(parts)) if len(parts) > 1 else parts[0]


@register_pytree("parts")
@dataclass(frozen=True, repr=False)
class Union(Joined):
    """The pairs that any part keeps."""

    _sign = "|"

    def _node(self, lowering: Lowering, sequences: Sequences | None) -> Node:
        return Join(True, tuple(part._node(lowering, sequences) for part in self.parts))


JOINS.update({"&": Intersection, "|": Union})
