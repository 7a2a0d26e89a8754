"""The pattern base class."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from .checks import integer, token_shape
from .edits import check_unedited
from .geometry import Band, Geometry, padded
from .limits import check_pairs, check_room, check_tokens, exceeds
from .rules import Grid, Join, Neighbors, Node, Rule, Sequences, Stretch, leaves
from .selection import Selection, pairs_at_once

Shape = tuple[int, ...]
PACKAGE = __name__.rsplit(".", 3)[0]
_MOST_PAIRS_IN_ONE_PIECE = 1 << 28


class Call(NamedTuple):
    """What a pattern is applied to. Sizes may be symbolic."""

    batch: int
    heads: int
    queries: Shape
    keys: Shape
    device: torch.device


@dataclass
class Lowering:
    """What turning a pattern into a rule has found so far."""

    call: Call
    tensors: list[Any] = field(default_factory=list)

    def add(self, tensor: Tensor | Callable[..., Tensor]) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1


class Pattern:
    """Says which keys each query sees. Patterns are immutable, and combine with `&` and `|`. Subclassing is private."""

    _has_geometry = False
    """Whether it is an interval per axis that follows from the shapes. Any other pattern becomes a `Rule`."""

    def __init_subclass__(cls) -> None:
        if not cls.__module__.startswith(f"{PACKAGE}."):
            raise TypeError(f"{cls.__name__} cannot subclass a pattern: only foveal's own patterns can be planned")

    def __and__(self, other: Pattern | None) -> Pattern:
        return joins.Intersection._of(self, other)

    def __rand__(self, other: Pattern | None) -> Pattern:
        return joins.Intersection._of(other, self)

    def __or__(self, other: Pattern | None) -> Pattern:
        return joins.Union._of(self, other)

    def __ror__(self, other: Pattern | None) -> Pattern:
        return joins.Union._of(other, self)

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
        if self._has_geometry and not exceeds(math.prod(queries) * math.prod(keys), _MOST_PAIRS_IN_ONE_PIECE):
            return torch.as_tensor(_dense(self._geometry(queries, keys)), device=device)[None, None]
        home = (self._tensors() or [torch.empty(0, device=device)])[0].device
        call = Call(batch, heads, queries, keys, home)
        try:
            self._check_tensors(call)
        except ValueError as error:
            raise ValueError(f"{error} (to_dense was given batch={batch} and heads={heads})") from None
        if 0 in (batch, heads, *queries, *keys):
            return torch.zeros(1, 1, math.prod(queries), math.prod(keys), dtype=torch.bool, device=device or home)
        return _dense_in_pieces(self._selection(call), call).to(device)

    def _check(self, queries: Shape, keys: Shape) -> None:
        """Raise if the pattern cannot apply to these token shapes, whose sizes may be symbolic."""

    def _check_tensors(self, call: Call) -> None:
        """The same for the shapes and devices of its tensors."""

    def _check_values(self, call: Call) -> None:
        """The same for what they hold. It waits for their device."""

    def _geometry(self, queries: Shape, keys: Shape) -> Geometry:
        raise NotImplementedError

    def _node(self, lowering: Lowering, sequences: Sequences | None) -> Node:
        """Its tests, with tokens numbered within `sequences`."""
        raise NotImplementedError

    def _selection(self, call: Call) -> Selection:
        """For a checked call with concrete sizes."""
        check_unedited(self._tensors())
        if call.device.type not in ("cuda", "meta"):  # On a GPU the selection asserts the same, without waiting.
            self._check_values(call)
        lowering = Lowering(call)
        return Selection(_rule(self._node(lowering, None), call), lowering.tensors, call.device)

    def _evaluated(self, call: Call) -> Pattern:
        """Without predicates."""
        if not torch.compiler.is_compiling() and torch._C._len_torch_dispatch_stack():
            check_unedited(self._tensors())  # A selective checkpoint may skip the operator when it recomputes.
        return self

    def _snapshot(self, call: Call) -> Pattern:
        """Without predicates, and with tensors of its own."""
        return self

    def _conjuncts(self) -> tuple[Pattern, ...]:
        """The patterns that it joins by `&`, or else itself."""
        return (self,)

    def _numbers(self) -> list[int]:
        """The pattern's arguments as integers, which may be symbolic."""
        return []

    def _tensors(self) -> list[Tensor]:
        return []

    @classmethod
    def _from_numbers(cls, numbers: Sequence[int], *tensors: Tensor) -> Pattern:
        raise NotImplementedError


def _rule(root: Node, call: Call) -> Rule:
    uses_axes = [False, False]
    for leaf in leaves(root):
        if isinstance(leaf, Grid):
            uses_axes = [uses_axes[0] or any(leaf.query_block[:-1]), uses_axes[1] or any(leaf.key_block[:-1])]
        elif isinstance(leaf, Neighbors):
            uses_axes = [True, True]
    queries, keys = (
        padded(shape if used else (math.prod(shape),), 1)
        for shape, used in zip((call.queries, call.keys), uses_axes, strict=True)
    )
    outermost = root.parts if isinstance(root, Join) and not root.is_union else (root,)
    sequences = next((part.sequences for part in outermost if isinstance(part, Stretch)), None)
    neighbors = tuple(part for part in outermost if isinstance(part, Neighbors))[: len(call.queries)]
    return Rule(root, queries, keys, sequences, neighbors)


def _dense(geometry: Geometry) -> np.ndarray:
    """Make a geometry's mask in NumPy, which Dynamo can trace. It needs several times the result's memory."""
    mask = np.zeros(geometry.row_shape + geometry.column_shape, bool)
    for part in geometry.parts:
        factors = []
        for a, (axis, step) in enumerate(zip(part.axes, geometry.dilation, strict=True)):
            low, high = axis.bounds(np.arange(axis.rows)[:, None])
            factor = np.zeros((geometry.row_shape[a], geometry.column_shape[a]), bool)
            for residue in part.residues[a]:
                factor[residue::step, residue::step] = (low <= np.arange(axis.columns)) & (
                    np.arange(axis.columns) < high
                )
            factors.append(factor)
        mask |= np.einsum("ip,jq,kr->ijkpqr", *factors)
    return mask.reshape(math.prod(geometry.row_shape), math.prod(geometry.column_shape))


def _dense_in_pieces(selection: Selection, call: Call) -> Tensor:
    """Fill in a selection's mask piece by piece, so that it needs little more memory than the result."""
    rule, device, everywhere = selection.rule, call.device, (slice(None), slice(None))
    planes = call.batch if rule.by_batch else 1, call.heads if rule.by_head else 1
    shape = *planes, selection.queries, selection.keys
    if device.type == "meta":
        return torch.empty(shape, dtype=torch.bool, device=device)
    check_pairs(f"a dense mask of shape {shape}", math.prod(shape), device, "foveal.plot draws larger ones")
    check_room(f"a dense mask of shape {shape}", math.prod(shape), device)
    mask, at_once = None, max(pairs_at_once(device) // math.prod(planes), 1)
    width = min(at_once, selection.keys)
    height = at_once // width
    for row, column in itertools.product(range(0, selection.queries, height), range(0, selection.keys, width)):
        rows = torch.arange(row, min(row + height, selection.queries), device=device)
        columns = torch.arange(column, min(column + width, selection.keys), device=device)
        piece = selection.visible(everywhere, rows, columns)
        mask = piece.new_empty(shape) if mask is None else mask  # Under `vmap`, it is then mapped as the pieces are.
        mask[:, :, row : row + height, column : column + width] = piece
    assert mask is not None
    return mask


@dataclass(frozen=True)
class Everything(Pattern):
    """What `pattern=None` means."""

    _has_geometry = True

    def __repr__(self) -> str:
        return "None"

    def _geometry(self, queries: Shape, keys: Shape) -> Geometry:
        return Geometry.sequence(Band.whole(math.prod(queries), math.prod(keys)))

    def _node(self, lowering: Lowering, sequences: Sequences | None) -> Node:
        return Stretch(sequences)

    @classmethod
    def _from_numbers(cls, numbers: Sequence[int], *tensors: Tensor) -> Pattern:
        return cls()


from . import joins  # noqa: E402  Its classes derive from `Pattern`, whose operators make them.
