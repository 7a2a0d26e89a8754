"""FlashAttention 2's public functions. Callers read their signatures, so each spells out all its parameters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from .arguments import Scores, band_of, scores_of, unstacked
from .attending import attend, attend_with_by_products, lse_of_two
from .caching import NewTokens, attend_to_cache, update_cache
from .sequences import DENSE, Sequences, packed

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
_BATCHED, _PACKED = ("batch", "tokens"), ("tokens",)


def _results(inputs: tuple[Any, ...], sequences: Sequences, scores: Scores, return_attn_probs: bool) -> Any:
    q, k, v = inputs
    if return_attn_probs:
        return attend_with_by_products(q, k, v, sequences, scores, True)[:3]
    return attend(q, k, v, sequences, scores)


class _WithoutBackward(torch.autograd.Function):
    """Runs a paged call for a program that records gradients, and fails only if it asks for them."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Any], *tensors: Tensor) -> Any:
        return compute()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise NotImplementedError("flash_attn_varlen_func has no backward with a block_table")


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on `[batch, tokens, heads, dim]` tensors, with the last query at the last key.

    Returns the output, or with `return_attn_probs` also the `[batch, heads, queries]` lse and dropout's signs.
    """
    scores = scores_of(softmax_scale, band_of(causal, window_size), softcap, alibi_slopes, dropout_p, deterministic)
    return _results((q, k, v), DENSE, scores, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on `[batch, tokens, 3, heads, dim]`."""
    scores = scores_of(softmax_scale, band_of(causal, window_size), softcap, alibi_slopes, dropout_p, deterministic)
    return _results(unstacked("qkv", qkv, 3, _BATCHED), DENSE, scores, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with keys and values as `[batch, tokens, 2, kv_heads, dim]`."""
    scores = scores_of(softmax_scale, band_of(causal, window_size), softcap, alibi_slopes, dropout_p, deterministic)
    return _results((q, *unstacked("kv", kv, 2, _BATCHED)), DENSE, scores, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on `[tokens, heads, dim]` sequences that lie end to end. The lse is `[heads, tokens]`.

    With `block_table`, `k` and `v` are `[pages, page_size, kv_heads, dim]`.
    """
    scores = scores_of(softmax_scale, band_of(causal, window_size), softcap, alibi_slopes, dropout_p, deterministic)
    sequences = packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, None, None, None, block_table)
    recorded = [] if block_table is None else [x for x in (q, k, v) if getattr(x, "requires_grad", False)]
    if not recorded or not torch.is_grad_enabled():
        return _results((q, k, v), sequences, scores, return_attn_probs)
    return _WithoutBackward.apply(lambda: _results((q, k, v), sequences, scores, return_attn_probs), *recorded)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on `[tokens, 3, heads, dim]`."""
    scores = scores_of(softmax_scale, band_of(causal, window_size), softcap, alibi_slopes, dropout_p, deterministic)
    sequences = packed(cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return _results(unstacked("qkv", qkv, 3, _PACKED), sequences, scores, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with keys and values as `[tokens, 2, kv_heads, dim]`."""
    scores = scores_of(softmax_scale, band_of(causal, window_size), softcap, alibi_slopes, dropout_p, deterministic)
    sequences = packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _results((q, *unstacked("kv", kv, 2, _PACKED)), sequences, scores, return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write `k` and `v` into the caches from slot `cache_seqlens` on, and attend to the caches, without gradients.

    With tables, `q` and `k` are rotated first. A negative length marks an idle row, which writes nothing and gives 0.
    """
    scores = scores_of(softmax_scale, band_of(causal, window_size), softcap, alibi_slopes)
    new = NewTokens(k, v, rotary_cos, rotary_sin, rotary_interleaved)
    sequences = Sequences(None, None, None, None, None, cache_seqlens, cache_leftpad, block_table)
    if not return_softmax_lse:
        return attend_to_cache(q, k_cache, v_cache, new, cache_batch_idx, sequences, scores)
    q, k_cache, v_cache, sequences = update_cache(q, k_cache, v_cache, new, cache_batch_idx, sequences, scores)
    out, lse = attend(q, k_cache, v_cache, sequences, scores, True)
    return out, lse_of_two(lse, q, k_cache, sequences, scores)
