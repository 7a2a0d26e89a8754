"""FlashAttention 3's functions. Callers read their signatures, so each spells out all its parameters."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core.ops.merge import merge
from .._errors import ArgumentError
from .arguments import Scores, band_of, check_rank, scores_of, split_heads, translated, unstacked
from .attending import attend, differentiate
from .caching import NewTokens, attend_to_cache, update_cache
from .operands import FLOAT8, dequantized, with_latent, with_value_scales
from .sequences import DENSE, Sequences

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]
_OLDER_KEYWORDS = {"out": "out_", "causal": "is_causal"}


def _results(
    inputs: tuple[Any, ...], qv: Any, descales: tuple[Any, ...], sequences: Sequences, scores: Scores, wants_lse: bool
) -> Any:
    """Return the output, and if wanted the lse with heads before tokens."""
    q, k, v = inputs
    is_quantized = getattr(q, "dtype", None) is FLOAT8
    if is_quantized:
        q, k, v, qv = dequantized(q, k, v, qv, descales, sequences)
    if qv is not None:
        q, k, v = with_latent(q, k, v, qv)
    results = attend(q, k, v, sequences, scores, bool(wants_lse))
    out = results[0] if wants_lse else results
    if is_quantized:
        out = with_value_scales(out, descales[2], sequences)
    if not wants_lse:
        return out
    lse = results[1].mT.contiguous()
    return out, lse if k.numel() else torch.full_like(lse, torch.inf)


def _with_scratch(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on `[batch, tokens, heads, dim]` tensors, with the last query at the last key.

    Returns the output, or with `return_attn_probs` also the `[batch, heads, queries]` lse.
    """
    scores = scores_of(softmax_scale, band_of(causal, window_size, attention_chunk), softcap, None, 0, deterministic)
    return _results((q, k, v), qv, (q_descale, k_descale, v_descale), DENSE, scores, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on `[tokens, heads, dim]` sequences that lie end to end. The lse is `[heads, tokens]`.

    Only the first `seqused_q` queries and `seqused_k` keys of each take part.
    """
    scores = scores_of(softmax_scale, band_of(causal, window_size, attention_chunk), softcap, None, 0, deterministic)
    sequences = Sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k)
    return _results((q, k, v), qv, (q_descale, k_descale, v_descale), sequences, scores, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on `[batch, tokens, 3, heads, dim]` or `[batch, tokens, num_heads_q + 2 * kv_heads, dim]`."""
    scores = scores_of(softmax_scale, band_of(causal, window_size, attention_chunk), softcap, None, 0, deterministic)
    if getattr(qkv, "ndim", 5) == 5:
        inputs = unstacked("qkv", qkv, 3, ("batch", "tokens"))
    else:
        inputs = qkv.split(split_heads(qkv, num_heads_q), 2)
    return _results(inputs, None, (q_descale, k_descale, v_descale), DENSE, scores, return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write `k` and `v` into the caches from slot `cache_seqlens` on, and attend to the caches, without gradients.

    With tables, `q` and `k` are rotated first. A negative length marks an idle row, which writes nothing and gives 0.
    `return_softmax_lse` adds the lse and two tensors without elements.
    """
    scores = scores_of(softmax_scale, band_of(causal, window_size, attention_chunk), softcap)
    new = NewTokens(k, v, rotary_cos, rotary_sin, rotary_interleaved, cu_seqlens_k_new, rotary_seqlens)
    sequences = Sequences(cu_seqlens_q, None, max_seqlen_q, None, None, cache_seqlens, cache_leftpad, page_table)
    if qv is None and not return_softmax_lse and getattr(q, "dtype", None) is not FLOAT8:
        return attend_to_cache(q, k_cache, v_cache, new, cache_batch_idx, sequences, scores)
    q, k_cache, v_cache, sequences = update_cache(q, k_cache, v_cache, new, cache_batch_idx, sequences, scores)
    qv, descales = qv.detach() if isinstance(qv, Tensor) else qv, (q_descale, k_descale, v_descale)
    results = _results((q, k_cache, v_cache), qv, descales, sequences, scores, return_softmax_lse)
    return _with_scratch(*results) if return_softmax_lse else results


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merge `[parts, batch, tokens, heads, dim]` outputs by their `[parts, batch, tokens, heads]` lses."""
    check_rank("out_partial", out_partial, 5, "[parts, batch, tokens, heads, dim]")
    check_rank("lse_partial", lse_partial, 4, "[parts, batch, tokens, heads]")
    try:
        with torch.autocast(out_partial.device.type, enabled=False):
            merged, lse = merge(out_partial.unbind(), lse_partial.unbind())
    except (TypeError, ValueError) as error:
        raise translated(error) from None
    return merged.to(out_dtype or merged.dtype) if out is None else _written(out, merged), lse


def _written(out: Any, result: Tensor) -> Tensor:
    if not isinstance(out, Tensor) or out.shape != result.shape:
        raise ArgumentError(f"out must be a tensor of shape {tuple(result.shape)}, got {getattr(out, 'shape', out)}")
    return out.copy_(result)


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """Return a placeholder. foveal's kernels schedule their work themselves."""
    check_rank("cache_seqlens", cache_seqlens, 1, "[batch]")
    return cache_seqlens.new_zeros(1, dtype=torch.int32)


def _also_with_one_window(older_results: Callable[..., Any]) -> Callable[..., Any]:
    """Let a private function also take the arguments of August 2025, which have one `window_size` and other names.

    A call in that form returns `older_results(results, arguments)`.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        names = list(inspect.signature(function).parameters)
        place, renamed = names.index("window_size_left"), {a: b for a, b in _OLDER_KEYWORDS.items() if b in names}

        @functools.wraps(function)
        def either(*args: Any, **kwargs: Any) -> Any:
            if len(args) > place and isinstance(args[place], (tuple, list)):
                args = *args[:place], *args[place], *args[place + 1 :]
            elif "window_size" in kwargs:
                kwargs["window_size_left"], kwargs["window_size_right"] = kwargs.pop("window_size")
            elif not any(name in kwargs for name in renamed):
                return function(*args, **kwargs)
            kwargs = {renamed.get(name, name): value for name, value in kwargs.items()}
            return older_results(function(*args, **kwargs), dict(zip(names, args, strict=False)) | kwargs)

        vars(either)["__signature__"] = inspect.signature(function)  # `getfullargspec` ignores `__wrapped__`.
        return either

    return decorate


@_also_with_one_window(lambda results, _: results)
def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the output, the lse and two tensors without elements. It records nothing for autograd."""
    scores = scores_of(softmax_scale, band_of(causal, (window_size_left, window_size_right), attention_chunk), softcap)
    new = NewTokens(k_new, v_new, rotary_cos, rotary_sin, rotary_interleaved, cu_seqlens_k_new, seqlens_rotary)
    sequences = Sequences(
        cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k, leftpad_k, page_table
    )
    with torch.no_grad():
        if any(each is not None for each in (*new[:4], kv_batch_idx)):
            if cu_seqlens_k is not None:
                raise ArgumentError("cu_seqlens_k excludes k_new, v_new, rotary_cos, rotary_sin and kv_batch_idx")
            q, k, v, sequences = update_cache(q, k, v, new, kv_batch_idx, sequences, scores)
        out, lse = _results((q, k, v), qv, (q_descale, k_descale, v_descale), sequences, scores, True)
        return _with_scratch(out if out_ is None else _written(out_, out), lse)


@_also_with_one_window(lambda sums, given: (given.get("dq"), given.get("dk"), given.get("dv"), sums))
def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """Overwrite `dq`, `dk` and `dv`, and return the padded sums of `dout * out`.

    `out` and `softmax_lse` may be merged over more keys than these, which then give their share of the gradients.
    """
    band = band_of(is_causal, (window_size_left, window_size_right))
    scores = scores_of(softmax_scale, band, softcap, None, 0, deterministic)
    sequences = Sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, sequed_q, sequed_k)
    return differentiate((q, k, v), (dout, out, softmax_lse), (dq, dk, dv), sequences, scores)
