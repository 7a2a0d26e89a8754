"""What `flash_attn_with_kvcache` does besides attention: choosing rows, appending and rotating."""

from __future__ import annotations

from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.kernels.rotation import AppendInputs
from ..._core.ops.repeats import can_repeat, repeat
from ..._core.ops.rotary import append
from .._errors import ArgumentError
from .arguments import Scores, check_rank, translated
from .attending import attend
from .sequences import Sequences, check_indices

_NUMBERS = NoneType, float, int


class NewTokens(NamedTuple):
    """The arguments that say what to append. All but `interleaved` may be None."""

    k: Any
    v: Any
    cos: Any
    sin: Any
    interleaved: Any
    offsets: Any = None
    positions: Any = None


def attend_to_cache(
    q: Any, k_cache: Any, v_cache: Any, new: NewTokens, batch_index: Any, sequences: Sequences, scores: Scores
) -> Tensor:
    """Append the new tokens and return the output. A server's steps repeat the launches of its first."""
    k, v, cos, sin, interleaved, offsets, positions = new
    if k is None:
        q, k_cache, v_cache, sequences = update_cache(q, k_cache, v_cache, new, batch_index, sequences, scores)
    elif isinstance(sequences.used_keys, int) and sequences.query_offsets is None and getattr(q, "ndim", 0) == 4:
        sequences = sequences._replace(used_keys=_filled(q, len(q), sequences.used_keys))

    def call() -> Tensor:
        if k is None:
            return attend(q, k_cache, v_cache, sequences, scores)
        return attend(*update_cache(q, k_cache, v_cache, new, batch_index, sequences, scores), scores)

    given = q, k_cache, v_cache, k, v, cos, sin, offsets, positions, None if k is None else batch_index, *sequences[5:]
    tensors = [each for each in given if each is not None]
    is_usual = q is not None and scores.slopes is None and sequences.query_offsets is None
    if not (is_usual and can_repeat(tensors) and type(scores.scale) in _NUMBERS and type(scores.softcap) in _NUMBERS):
        return call()
    out = repeat(call, (*scores[:3], bool(interleaved), *[each is None for each in given]), tensors)
    if k is not None:
        torch.autograd.graph.increment_version((k_cache, v_cache))
    return out


def _filled(q: Tensor, count: int, length: int) -> Tensor:
    return q.new_full((count,), min(max(length, -1), 2**31 - 1), dtype=torch.int32)


def update_cache(
    q: Any, k_cache: Any, v_cache: Any, new: NewTokens, batch_index: Any, sequences: Sequences, scores: Scores
) -> tuple[Tensor, Tensor, Tensor, Sequences]:
    """Append the new tokens. Return the query, the caches and the sequences to attend with, all without gradients.

    `sequences.used_keys` is `cache_seqlens`.
    """
    query_offsets, _, longest, _, used_queries, lengths, left_padding, table = sequences
    try:
        is_packed = query_offsets is not None
        check_rank("q", q, 4 - is_packed, "[tokens, heads, dim]" if is_packed else "[batch, tokens, heads, dim]")
        check_rank("k_cache", k_cache, 4, "[batch or pages, tokens, heads, dim]")
        check_rank("v_cache", v_cache, 4, "[batch or pages, tokens, heads, dim]")
        if q.requires_grad or k_cache.requires_grad or v_cache.requires_grad:
            q, k_cache, v_cache = q.detach(), k_cache.detach(), v_cache.detach()
        if is_packed:
            check_rank("cu_seqlens_q", query_offsets, 1, "[sequences + 1]")
        count = sequences.count(q)
        if batch_index is not None:
            check_indices("cache_batch_idx", batch_index, q, count)
            table = batch_index.unsqueeze(1) if table is None else table.index_select(0, batch_index)
        elif table is None and is_packed:
            table = torch.arange(count, dtype=torch.int32, device=q.device).unsqueeze(1)
        elif table is None and k_cache.shape[0] > count:
            k_cache, v_cache = k_cache[:count], v_cache[:count]
        if isinstance(lengths, int):
            lengths = _filled(q, count, lengths)
        if new.k is not None or new.v is not None:
            q, lengths = _append(q, k_cache, v_cache, new, lengths, table, query_offsets, scores)
        elif new.cos is not None or new.sin is not None:
            raise ArgumentError("rotary_cos and rotary_sin need k and v, the tokens to append")
        elif isinstance(lengths, Tensor):
            lengths = lengths.clamp_min(0)
    except (TypeError, ValueError) as error:
        raise translated(error) from None
    return (
        q,
        k_cache,
        v_cache,
        Sequences(query_offsets, None, longest, None, used_queries, lengths, left_padding, table),
    )


def _append(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    new: NewTokens,
    lengths: Any,
    table: Any,
    query_offsets: Any,
    scores: Scores,
) -> tuple[Tensor, Tensor]:
    """Return the query, rotated if there are tables, and the lengths with the new tokens."""
    k, v, cos, sin, interleaved, offsets, positions = new
    if k is None or v is None or lengths is None:
        raise ArgumentError("appending needs all of k, v and cache_seqlens, but one of them is None")
    if offsets is not None:
        check_rank("k", k, 3, "[tokens, heads, dim] under cu_seqlens_k_new")
        check_rank("v", v, 3, "[tokens, heads, dim] under cu_seqlens_k_new")
        k, v = k.unsqueeze(0), v.unsqueeze(0)
    if torch.is_grad_enabled():
        k, v, cos, sin = [x.detach() if isinstance(x, Tensor) and x.requires_grad else x for x in (k, v, cos, sin)]
    if cos is None and sin is None:
        return q, append(AppendInputs(k_cache, v_cache, k, v, lengths, table, offsets), False, True)[0]
    query = q if query_offsets is None else q.unsqueeze(0)
    inputs = AppendInputs(k_cache, v_cache, k, v, lengths, table, offsets, cos, sin, query, query_offsets, positions)
    lengths, rotated = append(inputs, bool(interleaved), scores.band is not None)
    assert rotated is not None
    return rotated if query_offsets is None else rotated.squeeze(0), lengths
