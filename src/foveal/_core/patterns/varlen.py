"""`Packed` and `Lengths`: patterns that say where sequences of variable length start and end."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from .base import Call, Lowering, Pattern
from .checks import Align, check_device, check_held
from .limits import MOST_TOKENS, check_room, exceeds
from .registry import register_pattern
from .rules import Node, Sequences, Stretch

_OFFSET_BYTES = 32  # For each offset, while it is checked and searched.


def _check_vector(name: str, tensor: Tensor) -> None:
    check_held(name, tensor, (torch.int32, torch.int64))
    if tensor.ndim != 1:
        raise ValueError(f"{name} must have one axis, got shape {tuple(tensor.shape)}")


class Varlen(Pattern):
    """A pattern that divides the tokens into sequences. Patterns joined to it by `&` count within each sequence."""

    def _named_tensors(self) -> list[tuple[str, Tensor]]:
        """Return its tensors with their argument names, for error messages."""
        raise NotImplementedError

    def _sequences(self, lowering: Lowering) -> Sequences:
        """Add its tensors to `lowering`, and return their indices."""
        raise NotImplementedError

    def _tensors(self) -> list[Tensor]:
        return [tensor for _, tensor in self._named_tensors()]

    def _outline(self) -> Hashable:
        return type(self), *[(each.shape, each.device) for each in self._tensors()]

    def _node(self, lowering: Lowering, sequences: Sequences | None) -> Node:
        return Stretch(self._sequences(lowering))

    def _snapshot(self, call: Call) -> Pattern:
        return self._from_numbers((), *(tensor.clone() for tensor in self._tensors()))

    def _check_joined(self, members: list[Pattern], numbered: list[Pattern]) -> None:
        """Raise if `&` cannot join it to `members`, of which `numbered` count their tokens within its sequences."""

    def _unpadded(self, queries: int) -> Tensor | None:
        """Return `[batch, queries]` bools that mark the queries which are not padding, or None if that is all."""
        raise NotImplementedError

    def _used(self, tokens: int) -> Tensor | None:
        """Do as `_unpadded` for the tokens that are queries or keys, where both sides have the same shape."""
        raise NotImplementedError


@register_pattern("query_offsets", "key_offsets")
@dataclass(frozen=True, eq=False)
class Packed(Varlen):
    """Sequences laid end to end in a batch of 1. Each query sees the keys of its own.

    Offsets are cumulative, with a leading 0; a repeated one is an empty sequence, and tokens past the last see nothing.
    `key_offsets` defaults to `query_offsets`. Patterns that are joined to it by `&` count within each sequence.
    """

    query_offsets: Tensor
    key_offsets: Tensor | None = None

    def __post_init__(self) -> None:
        _check_vector("query_offsets", self.query_offsets)
        count = self.query_offsets.shape[0]
        if count == 0:
            raise ValueError("query_offsets must hold at least its leading 0, got no elements")
        if exceeds(count, MOST_TOKENS):
            raise ValueError(f"query_offsets must have at most {MOST_TOKENS:,} elements, got {count:,}")
        if self.key_offsets is not None:
            _check_vector("key_offsets", self.key_offsets)
            if self.key_offsets.shape[0] != count:
                raise ValueError(
                    f"key_offsets must have the shape of query_offsets, {(count,)}, got {tuple(self.key_offsets.shape)}"
                )

    def _named_tensors(self) -> list[tuple[str, Tensor]]:
        keys = [] if self.key_offsets is None else [("key_offsets", self.key_offsets)]
        return [("query_offsets", self.query_offsets), *keys]

    def _check_joined(self, members: list[Pattern], numbered: list[Pattern]) -> None:
        for member in members:
            if member._is_spatial:
                name = type(member).__name__
                raise ValueError(f"Packed & {name} is undefined: packed sequences have no shape; use Window")
        for member in numbered:
            member._check_within(self)

    def _check_align(self, align: Align) -> None:
        """Raise if queries and keys have offsets of their own, and `align` does not say how they line up."""
        if align is None and self.key_offsets is not None:
            raise ValueError(
                "align must be given when Packed has key_offsets: 'start' lines up the first tokens of each sequence, "
                "'end' the last ones"
            )

    def _check_tensors(self, call: Call) -> None:
        if call.batch != 1:
            raise ValueError(f"Packed needs a batch of 1, with all sequences laid end to end; got batch {call.batch}")
        for name, tensor in self._named_tensors():
            check_device(name, tensor, call.device)

    def _check_values(self, call: Call) -> None:
        queries, keys = math.prod(call.queries), math.prod(call.keys)
        count = self.query_offsets.shape[0]
        check_room(f"the tables of {count:,} query_offsets", _OFFSET_BYTES * count, call.device)
        limits = (min(queries, keys),) if self.key_offsets is None else (queries, keys)
        for (name, offsets), tokens in zip(self._named_tensors(), limits, strict=True):
            if offsets[0] != 0:
                raise ValueError(f"{name} must start with 0, got {int(offsets[0])}")
            if len(falls := (offsets[1:] < offsets[:-1]).nonzero()):
                at = int(falls[0])
                raise ValueError(f"{name} must not decrease, got {offsets[at : at + 2].tolist()} at index {at}")
            if int(offsets[-1]) > tokens:
                raise ValueError(f"{name} must not exceed the {tokens} tokens, got {int(offsets[-1])}")

    def _sequences(self, lowering: Lowering) -> Sequences:
        places = [lowering.add(tensor) for tensor in self._tensors()]
        return Sequences(True, None if self.key_offsets is None else places[0], places[-1], len(self.query_offsets) - 1)

    def _unpadded(self, queries: int) -> Tensor | None:
        return torch.arange(queries, device=self.query_offsets.device)[None] < self.query_offsets.amax()

    def _used(self, tokens: int) -> Tensor | None:
        end = torch.cat([offsets for _, offsets in self._named_tensors()]).amax()
        return torch.arange(tokens, device=end.device)[None] < end


@register_pattern("key_lengths", "query_lengths")
@dataclass(frozen=True, eq=False)
class Lengths(Varlen):
    """Batch entry `b` has `key_lengths[b]` keys, and queries past `query_lengths[b]` see nothing.

    The padding may hold anything. Patterns that are joined to it by `&` align with these lengths.
    """

    key_lengths: Tensor
    query_lengths: Tensor | None = None

    def __post_init__(self) -> None:
        for name, tensor in self._named_tensors():
            _check_vector(name, tensor)

    def _named_tensors(self) -> list[tuple[str, Tensor]]:
        queries = [] if self.query_lengths is None else [("query_lengths", self.query_lengths)]
        return [("key_lengths", self.key_lengths), *queries]

    def _check_tensors(self, call: Call) -> None:
        for name, tensor in self._named_tensors():
            check_device(name, tensor, call.device)
            if tensor.shape[0] != call.batch:
                raise ValueError(f"{name} must be [batch], here {(call.batch,)}, got shape {tuple(tensor.shape)}")

    def _check_values(self, call: Call) -> None:
        for (name, lengths), shape in zip(self._named_tensors(), (call.keys, call.queries), strict=False):
            tokens = math.prod(shape)
            if len(wrong := ((lengths < 0) | (lengths > tokens)).nonzero()):
                at = int(wrong[0])
                raise ValueError(f"{name} must be from 0 to the {tokens} tokens, got {int(lengths[at])} at index {at}")

    def _sequences(self, lowering: Lowering) -> Sequences:
        places = [lowering.add(tensor) for tensor in self._tensors()]
        return Sequences(False, None if self.query_lengths is None else places[1], places[0], len(self.key_lengths))

    def _unpadded(self, queries: int) -> Tensor | None:
        lengths = self.query_lengths
        return None if lengths is None else torch.arange(queries, device=lengths.device) < lengths[:, None]

    def _used(self, tokens: int) -> Tensor | None:
        if self.query_lengths is None:
            return None
        ends = torch.maximum(self.key_lengths, self.query_lengths)
        return torch.arange(tokens, device=ends.device) < ends[:, None]
