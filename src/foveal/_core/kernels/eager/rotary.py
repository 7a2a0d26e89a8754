"""Rotary embedding and appending to a KV cache, in PyTorch's operations. They wait for the device to check indices."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ...planning.problem import lse_dtype
from ..rotation import AppendInputs, RotaryInputs, Rotation


class _Tokens(NamedTuple):
    """A list of some of a tensor's tokens."""

    at: tuple[Tensor, Tensor]
    """Their index into its first two axes."""
    sequences: Tensor
    places: Tensor
    """Within their sequences."""


def _count_tokens(x: Tensor, offsets: Tensor | None, name: str) -> Tensor:
    """Return each sequence's number of tokens."""
    if offsets is None:
        return torch.full((len(x),), x.shape[1], device=x.device)
    counts = offsets.long().diff()
    if offsets[0] != 0 or offsets[-1] > x.shape[1] or (counts < 0).any():
        raise ValueError(f"{name} must rise from 0 to at most the {x.shape[1]} tokens, got {offsets}")
    return counts


def _list_tokens(counts: Tensor, offsets: Tensor | None) -> _Tokens:
    """List the first `counts` tokens of each sequence."""
    sequences = torch.repeat_interleave(counts)
    places = torch.arange(len(sequences), device=counts.device) - (counts.cumsum(0) - counts)[sequences]
    at = (sequences, places) if offsets is None else (torch.zeros_like(places), offsets[sequences] + places)
    return _Tokens(at, sequences, places)


def _check_range(what: str, numbers: Tensor, end: int) -> None:
    if len(wrong := numbers[(numbers < 0) | (numbers >= end)]):
        raise ValueError(f"{what} must be from 0 to {end - 1}, got {int(wrong[0])}")


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, rotation: Rotation) -> Tensor:
    """Rotate `[tokens, heads, dim]`."""
    _check_range(f"positions in rotary tables of {len(cos)} rows", positions, len(cos))
    wide, pairs = x.to(lse_dtype(x.dtype), copy=True), cos.shape[1]
    cos, sin = (table[positions, None].to(wide.dtype) for table in (cos, sin))
    sin = -sin if rotation.inverse else sin
    rotary = wide[..., : 2 * pairs]
    first, second = (rotary[..., ::2], rotary[..., 1::2]) if rotation.interleaved else rotary.tensor_split(2, -1)
    first[:], second[:] = first * cos - second * sin, first * sin + second * cos
    return wide.to(x.dtype)


def rotate(rotation: Rotation, inputs: RotaryInputs[Tensor]) -> Tensor:
    x, cos, sin, positions, offsets = inputs
    tokens = _list_tokens(_count_tokens(x, offsets, "offsets"), offsets)
    places = tokens.places if positions is None else tokens.places + positions[tokens.sequences]
    out = x if rotation.in_place else x.clone(memory_format=torch.contiguous_format)
    out[tokens.at] = _rotated(x[tokens.at], cos, sin, places, rotation)
    return out


def append(rotation: Rotation, inputs: AppendInputs[Tensor]) -> tuple[Tensor, Tensor | None]:
    key_cache, value_cache, key, value, lengths, table, new_offsets, cos, sin, query, query_offsets, positions = inputs
    is_busy, page_size = lengths >= 0, key_cache.shape[1]
    counts = _count_tokens(key, new_offsets, "new_offsets") * is_busy
    totals, room = lengths * is_busy + counts, page_size * (1 if table is None else table.shape[1])
    _check_range(f"cache_lengths plus the new tokens, in a cache of {room} slots,", totals, room + 1)
    new = _list_tokens(counts, new_offsets)
    pages, slots = new.sequences, lengths[new.sequences] + new.places
    if table is not None:
        pages, slots = table[pages, slots // page_size], slots % page_size
        _check_range("page_table's entries in use", pages, len(key_cache))
    keys, values = key[new.at], value[new.at]
    if query is not None and cos is not None and sin is not None:
        starts = lengths if positions is None else positions
        keys = _rotated(keys, cos, sin, starts[new.sequences] + new.places, rotation)
        asking = _list_tokens(_count_tokens(query, query_offsets, "query_offsets") * is_busy, query_offsets)
        places = starts[asking.sequences] + asking.places * rotation.advances_queries
        query = query.clone(memory_format=torch.contiguous_format)
        query[asking.at] = _rotated(query[asking.at], cos, sin, places, rotation)
    key_cache[pages, slots], value_cache[pages, slots] = keys, values
    return totals.int(), query
