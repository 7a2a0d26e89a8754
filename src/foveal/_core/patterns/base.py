"""`Pattern`, whose private members are all that the rest of foveal asks of a pattern.

A pattern reaches the planner in one of two forms. `_geometry` gives intervals that follow from the shapes alone, which
the host plans. `_node` gives a part of a `Rule`, a mask expression that may read tensors, which the device plans. Every
pattern has a node, since any pattern can be joined to one that has no geometry.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ..._runtime.torch_compat import dispatch_mode_count
from .checks import integer, token_shape
from .dense import geometry_to_dense, rule_to_dense
from .edits import check_unedited
from .geometry import Band, Geometry, Indices
from .limits import check_tokens, exceeds
from .rules import Node, Sequences, Stretch, make_rule
from .selection import Selection

Shape = tuple[int, ...]
PACKAGE = __name__.rsplit(".", 3)[0]
_MOST_PAIRS_IN_ONE_PIECE = 1 << 28

JOINS: dict[str, Any] = {}
"""The classes that `&` and `|` make, by sign. They derive from `Pattern`, so `joins.py` enters them here."""


class Call(NamedTuple):
    """The sizes and device of the call that a pattern is applied to. Sizes may be symbolic."""

    batch: int
    heads: int
    queries: Shape
    keys: Shape
    device: torch.device


@dataclass
class Lowering:
    """The state of turning a pattern into a rule: the call, and the tensors that the rule will read."""

    call: Call
    tensors: list[Any] = field(default_factory=list)

    def add(self, tensor: Tensor | Callable[..., Tensor]) -> int:
        """Append a tensor to the rule's tensors, and return its index."""
        self.tensors.append(tensor)
        return len(self.tensors) - 1


class Pattern:
    """Says which keys each query sees. Patterns are immutable, and combine with `&` and `|`. Subclassing is private."""

    _has_geometry = False
    """Whether `_geometry` describes it. Any other pattern becomes a `Rule`."""
    _is_band = False
    """Whether its geometry is one `Band`. Bands that are joined by `&` form a band again, and need no rule."""
    _is_spatial = False
    """Whether it is defined on the token axes. Packed sequences have none, and its tokens cannot be flattened."""
    _wraps = False
    """Whether its windows wrap around some axis."""
    _drops_repeats = False
    """Whether a join drops it if an earlier part has the same class and `_numbers`."""

    def __init_subclass__(cls) -> None:
        if not cls.__module__.startswith(f"{PACKAGE}."):
            raise TypeError(f"{cls.__name__} cannot subclass a pattern: only foveal's own patterns can be planned")

    def __and__(self, other: Pattern | None) -> Pattern:
        return JOINS["&"]._of(self, other)

    def __rand__(self, other: Pattern | None) -> Pattern:
        return JOINS["&"]._of(other, self)

    def __or__(self, other: Pattern | None) -> Pattern:
        return JOINS["|"]._of(self, other)

    def __ror__(self, other: Pattern | None) -> Pattern:
        return JOINS["|"]._of(other, self)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a pattern has no truth value, as `and` and `or` would drop one side: join patterns with & and |, "
            "and test for one with `is not None`"
        )

    def to_dense(
        self,
        query_shape: int | Sequence[int],
        key_shape: int | Sequence[int] | None = None,
        *,
        batch: int = 1,
        heads: int = 1,
        device: torch.device | str | None = None,
    ) -> Tensor:
        """Return a bool mask that broadcasts to `[batch, heads, queries, keys]`, given the shapes of the token axes.

        Left out, `device` is that of the pattern's tensors.
        """
        queries = token_shape("query_shape", query_shape)
        keys = queries if key_shape is None else token_shape("key_shape", key_shape)
        batch, heads = integer("batch", batch, 0), integer("heads", heads, 0)
        self._check(queries, keys)
        check_tokens("query_shape", queries)
        check_tokens("key_shape", keys)
        has_geometry = self._for_shapes(queries, keys)._has_geometry
        if has_geometry and not exceeds(math.prod(queries) * math.prod(keys), _MOST_PAIRS_IN_ONE_PIECE):
            return torch.as_tensor(geometry_to_dense(self._geometry(queries, keys)), device=device)[None, None]
        home = (self._tensors() or [torch.empty(0, device=device)])[0].device
        call = Call(batch, heads, queries, keys, home)
        try:
            self._check_tensors(call)
        except ValueError as error:
            raise ValueError(f"{error} (to_dense was given batch={batch} and heads={heads})") from None
        if 0 in (batch, heads, *queries, *keys):
            return torch.zeros(1, 1, math.prod(queries), math.prod(keys), dtype=torch.bool, device=device or home)
        return rule_to_dense(self._selection(call), batch, heads).to(device)

    def _check(self, queries: Shape, keys: Shape) -> None:
        """Raise if the pattern cannot apply to these token shapes, whose sizes may be symbolic."""

    def _for_shapes(self, queries: Shape, keys: Shape) -> Pattern:
        """Return an equal pattern that has no geometry, if its own does not cover these checked shapes."""
        return self

    def _check_tensors(self, call: Call) -> None:
        """Raise if the shapes or devices of its tensors do not fit the call."""

    def _check_values(self, call: Call) -> None:
        """Raise if its tensors hold values that are out of range. This waits for their device."""

    def _check_within(self, sequences: Any) -> None:
        """Raise if it cannot count its tokens within `sequences`, the `Packed` or `Lengths` that `&` joins it to."""

    def _geometry(self, queries: Shape, keys: Shape) -> Geometry:
        """Return its intervals for checked, concrete token shapes. Only called if `_has_geometry`."""
        raise NotImplementedError

    def _node(self, lowering: Lowering, sequences: Sequences | None) -> Node:
        """Return its part of a rule, and add its tensors to `lowering`. Tokens are counted within `sequences`."""
        raise NotImplementedError

    def _cover(self, rows: Indices, queries: int, keys: int) -> tuple[Indices, Indices]:
        """Return for each query number an interval that holds all its keys, for counting pairs from shapes alone."""
        return Band.whole(queries, keys).bounds(rows)

    def _outline(self, held: list[Tensor]) -> Hashable:
        """Return all that its checks and its rule depend on, or None if that takes more than shapes.

        An outline holds no tensors. Those that its rule reads are added to `held`, in the rule's order.
        """
        return self if self._has_geometry else None

    def _check_before_reading(self, tensors: list[Tensor], call: Call) -> None:
        """Raise if its `tensors` were edited under a checkpoint, or are out of range."""
        if tensors:
            check_unedited(tensors)
            if not (tensors[0].is_cuda or tensors[0].is_meta):  # A GPU asserts the same, without waiting.
                self._check_values(call)

    def _selection(self, call: Call) -> Selection:
        """Lower it to a rule with its tensors, for a checked call with concrete sizes."""
        self._check_before_reading(self._tensors(), call)
        lowering = Lowering(call)
        return Selection(make_rule(self._node(lowering, None), call.queries, call.keys), lowering.tensors, call.device)

    def _evaluated(self, call: Call) -> Pattern:
        """Return an equal pattern that backends can run, in which each `Predicate` is replaced by its mask."""
        if not torch.compiler.is_compiling() and dispatch_mode_count():
            check_unedited(self._tensors())  # A selective checkpoint may skip the operator when it recomputes.
        return self

    def _snapshot(self, call: Call) -> Pattern:
        """Return an equal pattern for `prepare`, with predicates evaluated and with its own copies of all tensors."""
        return self

    def _conjuncts(self) -> tuple[Pattern, ...]:
        """Return the patterns that it joins by `&`, or else just itself."""
        return (self,)

    def _numbers(self) -> list[int]:
        """Return its arguments other than tensors as integers, which may be symbolic. Exported programs store them."""
        return []

    def _tensors(self) -> list[Tensor]:
        """Return the tensors that it holds, in the order that `_from_numbers` takes them."""
        return []

    @classmethod
    def _from_numbers(cls, numbers: Sequence[int], *tensors: Tensor) -> Pattern:
        """Rebuild a pattern from its `_numbers` and `_tensors`."""
        return cls(*tensors, *numbers)


@dataclass(frozen=True)
class Everything(Pattern):
    """The pattern that `pattern=None` stands for: every query sees every key."""

    _has_geometry = True

    def __repr__(self) -> str:
        return "None"

    def _geometry(self, queries: Shape, keys: Shape) -> Geometry:
        return Geometry.sequence(Band.whole(math.prod(queries), math.prod(keys)))

    def _node(self, lowering: Lowering, sequences: Sequences | None) -> Node:
        return Stretch(sequences)
