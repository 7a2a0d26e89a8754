"""FlashAttention's ways to say where sequences lie, as `Packed` or `Lengths` and the tensors that go with them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.patterns import Lengths, Packed, Pattern
from ..._core.patterns.checks import check_device, check_held
from .._errors import ArgumentError
from .arguments import check_rank


class Side:
    """How the queries or the keys become foveal's `[batch, tokens, ...]`. This class leaves a batch as it is."""

    def to_native(self, tensor: Tensor) -> Tensor:
        return tensor

    def from_native(self, tensor: Tensor) -> Tensor:
        return tensor


class _Packed(Side):
    """Packed tokens are a batch of 1."""

    def to_native(self, tensor: Tensor) -> Tensor:
        return tensor.unsqueeze(0)

    def from_native(self, tensor: Tensor) -> Tensor:
        return tensor.squeeze(0)


class _Padded(Side):
    """Packed tokens are copied to a batch entry for each sequence, for what `Packed` cannot say."""

    def __init__(self, offsets: Tensor, tokens: int, longest: Any) -> None:
        longest = tokens if longest is None else min(max(int(longest), 1), tokens)
        self._rows = (offsets[:-1, None] + torch.arange(longest, device=offsets.device)).clamp(max=tokens - 1)
        self._offsets, self._tokens = offsets, tokens

    def to_native(self, tensor: Tensor) -> Tensor:
        return tensor[self._rows]

    def from_native(self, tensor: Tensor) -> Tensor:
        sequences, places = locate(self._offsets, self._tokens)
        is_inside = torch.arange(self._tokens, device=tensor.device) < self._offsets[-1]
        taken = tensor[sequences, places.clamp(max=tensor.shape[1] - 1)]
        return torch.where(is_inside.view(-1, *[1] * (taken.ndim - 1)), taken, 0)


BATCHED, PACKED = Side(), _Packed()


def locate(offsets: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Return each packed token's sequence and its place there. Tokens past the last sequence count as its own."""
    numbers = torch.arange(tokens, device=offsets.device)
    sequences = torch.searchsorted(offsets[1:-1].contiguous(), numbers, right=True)
    return sequences, numbers - offsets[sequences]


class Layout(NamedTuple):
    """A call's sequences as foveal takes them."""

    pattern: Pattern | None
    queries: Side
    keys: Side


class Sequences(NamedTuple):
    """A call's arguments that say where its sequences lie. A side without offsets is a batch."""

    query_offsets: Any = None
    key_offsets: Any = None
    longest_queries: Any = None
    longest_keys: Any = None
    used_queries: Any = None
    used_keys: Any = None
    """It counts the padding on the left too."""
    left_padding: Any = None
    table: Any = None
    """Of pages. With it, the keys' offsets give only their lengths."""

    @property
    def has_packed_keys(self) -> bool:
        return self.key_offsets is not None and self.table is None

    def count(self, q: Tensor) -> int:
        return q.shape[0] if self.query_offsets is None else self.query_offsets.shape[0] - 1

    def query_lengths(self, q: Tensor) -> Tensor:
        return self._ends(self.used_queries, self.query_offsets, q, q.shape[1])

    def key_lengths(self, q: Tensor, k: Tensor) -> Tensor:
        room = k.shape[1] * (1 if self.table is None else self.table.shape[1])
        ends = self._ends(self.used_keys, self.key_offsets, q, room)
        return ends if self.left_padding is None else (ends - self.left_padding).clamp(min=0)

    def _ends(self, used: Tensor | None, offsets: Tensor | None, q: Tensor, tokens: int) -> Tensor:
        if used is not None:
            return used
        return q.new_full((self.count(q),), tokens, dtype=torch.int32) if offsets is None else offsets.diff()

    def locate_queries(self, q: Tensor) -> tuple[Tensor, Tensor]:
        """Return each query's sequence and place, which broadcast to the axes before `q`'s heads."""
        if self.query_offsets is not None:
            return locate(self.query_offsets, q.shape[0])
        return torch.arange(q.shape[0], device=q.device)[:, None], torch.arange(q.shape[1], device=q.device)

    def layout(self, q: Any, k: Any, v: Any, needs_batch: bool = False) -> Layout:
        """Validate the tensors' ranks and translate. `needs_batch` asks for a batch entry for each sequence."""
        query_offsets, key_offsets, _, _, used_queries, used_keys, left_padding, table = self
        are_packed = query_offsets is not None, key_offsets is not None and table is None
        _check_tokens("q", q, are_packed[0])
        _check_tokens("k", k, are_packed[1])
        _check_tokens("v", v, are_packed[1])
        is_whole = used_queries is None and used_keys is None and left_padding is None
        is_batch = query_offsets is None and key_offsets is None
        if is_batch and is_whole and table is None:
            return _DENSE
        if is_batch and used_keys is not None and left_padding is None:
            return Layout(Lengths(used_keys, used_queries), BATCHED, BATCHED)
        if is_whole and query_offsets is not None and key_offsets is not None and not needs_batch:
            packed = Packed(query_offsets, None if key_offsets is query_offsets else key_offsets)
            return Layout(packed, PACKED, PACKED if table is None else BATCHED)
        self.check(q)
        if are_packed[0] and not needs_batch:
            if are_packed[1]:
                return Layout(self._with_gaps(q, k), PACKED, PACKED)
            if table is not None and used_queries is None and left_padding is None:
                ends = self.key_lengths(q, k).cumsum(0, dtype=torch.int32)
                return Layout(Packed(query_offsets, torch.constant_pad_nd(ends, (1, 0))), PACKED, BATCHED)
        queries = _Padded(query_offsets, q.shape[0], self.longest_queries) if are_packed[0] else BATCHED
        keys = _Padded(key_offsets, k.shape[0], self.longest_keys) if are_packed[1] else BATCHED
        query_lengths = self.query_lengths(q) if are_packed[0] else used_queries
        return Layout(Lengths(self.key_lengths(q, k), query_lengths, key_starts=left_padding), queries, keys)

    def _with_gaps(self, q: Tensor, k: Tensor) -> Packed:
        """Give the unused tokens sequences of their own, which are empty on the other side."""
        query_starts, key_starts = self.query_offsets[:-1], self.key_offsets[:-1]
        key_ends = key_starts + self._ends(self.used_keys, self.key_offsets, q, 0)
        key_starts = key_ends - self.key_lengths(q, k)
        queries = query_starts, query_starts + self.query_lengths(q), self.query_offsets[1:]
        sides = torch.stack(queries, 1), torch.stack((key_starts, key_ends, key_ends), 1)
        return Packed(*[torch.constant_pad_nd(side.flatten(), (1, 0)) for side in sides])

    def check(self, q: Tensor) -> None:
        """Validate the tensors that are computed with before foveal sees them."""
        if self.query_offsets is not None:
            check_rank("cu_seqlens_q", self.query_offsets, 1, "[sequences + 1]")
        count = self.count(q)
        check_indices("cu_seqlens_q", self.query_offsets, q, count + 1)
        check_indices("cu_seqlens_k", self.key_offsets, q, count + 1)
        check_indices("seqused_q", self.used_queries, q, count)
        check_indices("seqused_k or cache_seqlens", self.used_keys, q, count)
        check_indices("leftpad_k or cache_leftpad", self.left_padding, q, count)
        if self.table is not None:
            check_rank("page_table", self.table, 2, "[sequences, pages]")


DENSE, _DENSE = Sequences(), Layout(None, BATCHED, BATCHED)


def _check_tokens(name: str, tensor: Any, is_packed: bool) -> None:
    if not isinstance(tensor, Tensor) or tensor.ndim != 4 - is_packed:
        check_rank(name, tensor, 4 - is_packed, "[tokens, heads, dim]" if is_packed else "[batch, tokens, heads, dim]")


def check_indices(name: str, tensor: Any, q: Tensor, entries: int) -> None:
    if tensor is not None:
        check_held(name, tensor, (torch.int32, torch.int64))
        check_device(name, tensor, q.device)
        if tensor.shape != (entries,):
            raise ArgumentError(f"{name} must have shape {(entries,)}, got {tuple(tensor.shape)}")


def packed(cu_seqlens_q: Any, cu_seqlens_k: Any, *others: Any) -> Sequences:
    """Return the sequences of a FlashAttention 2 call, which needs offsets on both sides."""
    if cu_seqlens_q is None or cu_seqlens_k is None:
        raise ArgumentError("cu_seqlens_q and cu_seqlens_k must be tensors, got None")
    return Sequences(cu_seqlens_q, cu_seqlens_k, *others)
