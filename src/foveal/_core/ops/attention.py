"""`foveal.attention`."""

from __future__ import annotations

import math
from typing import Any, Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from ..kernels.support import WIDEST
from ..patterns import Bias, Pattern
from ..patterns.joins import sequences_in
from ..patterns.prepared import Prepared
from ..patterns.recomputing import as_in_forward
from ..planning import scoring as roles
from .attention_autograd import attend
from .checks import autocast, call_of, check_options, check_tensor, check_together, checked_pattern, checked_scale
from .seed import draw_seed
from .terms import Scored, bias_terms, check_terms, checked_dropout, checked_softcap


class _Options(TypedDict, total=False):
    scale: float | None
    bias: Bias | tuple[Bias, ...] | None
    softcap: float | None
    sink: Tensor | None
    extra_key: Tensor | None
    extra_value: Tensor | None
    extra_mask: Tensor | None
    dropout_p: float
    backend: str | None


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern | None = None,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_Options],
) -> Tensor: ...


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern | None = None,
    *,
    return_lse: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern | None = None,
    *,
    return_lse: bool,
    **options: Unpack[_Options],
) -> Tensor | tuple[Tensor, Tensor]: ...


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern | None = None,
    *,
    scale: float | None = None,
    bias: Bias | tuple[Bias, ...] | None = None,
    softcap: float | None = None,
    sink: Tensor | None = None,
    extra_key: Tensor | None = None,
    extra_value: Tensor | None = None,
    extra_mask: Tensor | None = None,
    dropout_p: float = 0,  # Dynamo would trace a float as a symbol, and start again once it is compared.
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Softmax attention over the pairs that `pattern` keeps.

    A logit is `s = scale * q·k`, then `softcap * tanh(s / softcap)`, then `+ bias`.

    Args:
        query: `[batch, *tokens, heads, dim]`, with one to three token axes and any strides.
        key: `[batch, *key tokens, kv_heads, dim]`. Query head `h` reads key head `h // (heads // kv_heads)`.
        value: `[batch, *key tokens, kv_heads, value_dim]`.
        pattern: which keys each query sees. `None` means all of them.
        scale: multiplies `q·k`. Defaults to `dim ** -0.5`.
        bias: a tensor that broadcasts to `[batch, heads, queries, keys]`, a `RelativeBias`, an `Alibi`, or a tuple of
            these, which are added up.
        softcap: bounds the logits before the bias.
        sink: `[heads]` logits that join the softmax and the lse, and have no value.
        extra_key: `[batch, E, kv_heads, dim]`, tokens that every query sees. They get the softcap but no bias.
        extra_value: `[batch, E, kv_heads, value_dim]`.
        extra_mask: `[batch, E]` bools, true for the extra tokens that count.
        dropout_p: the chance that a weight is dropped after the softmax. It follows PyTorch's generator.
        return_lse: also return the natural log of each query's summed `exp(logit)`, which is differentiable.
        backend: `"hopper"`, `"portable"` or `"eager"`. Left out, the fastest that can serve the call is used.

    Returns:
        The contiguous `[batch, *tokens, heads, value_dim]` output, and with `return_lse` a `[batch, *tokens, heads]`
        tensor in float32 (float64 for float64 input). A query that sees nothing gives 0 and -inf.

    Raises:
        ValueError, TypeError: an argument is wrong; nothing has been launched.
        UnsupportedError: the named backend cannot serve the call.
    """
    query, key, value, pattern, scale = checked_call(query, key, value, pattern, scale, return_lse, backend)
    scored = checked_scores(
        query, key, value, pattern, bias, softcap, sink, extra_key, extra_value, extra_mask, dropout_p
    )
    if scored is not None and scored.dropout_p > 0:
        scored = scored.with_term(roles.SEED, draw_seed(query.device))
    unpadded = None if extra_key is None else _unpadded(query, pattern)
    if unpadded is not None:
        query = torch.where(unpadded[..., None], query, 0)
    out, lse = attend_checked(query, key, value, pattern, scale, backend, scored, return_lse)
    if unpadded is not None:
        out = torch.where(unpadded[..., None], out, 0)
    if unpadded is not None and return_lse:
        lse = torch.where(unpadded, lse, -torch.inf if sink is None else sink.to(lse.dtype))
    return (out, lse) if return_lse else out


def _unpadded(query: Tensor, pattern: Pattern) -> Tensor | None:
    """Return `[batch, *tokens, 1]` bools that are false for padded queries, or None if there can be none.

    Kernels would show the extra tokens to padded queries too, so `attention` hides them itself.
    """
    sequences = sequences_in(pattern)
    unpadded = None if sequences is None else sequences._unpadded(math.prod(query.shape[1:-2]))
    return None if unpadded is None else unpadded.view(*query.shape[:-2], 1)


def attend_checked(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern,
    scale: float | None,
    backend: str | None,
    scored: Scored | None,
    is_lse_used: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return a validated call's output, and its lse if `is_lse_used`. Wide values run in slices."""
    if value.shape[-1] <= WIDEST:
        return attend(query, key, value, pattern, scale, backend, scored, is_lse_used)
    results = []
    for index, part in enumerate(value.split(WIDEST, -1)):
        part_scored = None if scored is None else slice_terms(scored, index)
        results.append(attend(query, key, part, pattern, scale, backend, part_scored, is_lse_used and index == 0))
    return torch.cat([out for out, _ in results], -1), results[0][1]


def slice_terms(scored: Scored, index: int) -> Scored:
    """Return the options for one of the slices in which wide values run, with that slice of `extra_value`."""
    terms = [
        term.split(WIDEST, -1)[index] if role == roles.EXTRA_VALUE else term
        for role, term in zip(scored.roles.split(), scored.terms, strict=True)
    ]
    return Scored(scored.roles, terms, scored.softcap, scored.dropout_p)


def checked_call(
    query: Any, key: Any, value: Any, pattern: Any, scale: Any, return_lse: Any, backend: Any
) -> tuple[Tensor, Tensor, Tensor, Pattern, float | None]:
    """Validate a call, and cast its tensors as autocast asks."""
    check_tensor("query", query)
    check_tensor("key", key)
    check_tensor("value", value)
    check_options(return_lse, backend)
    pattern, scale = checked_pattern(pattern), checked_scale(scale)
    query, key, value = autocast(query, key, value)
    check_together(query, key, value, pattern)
    if not pattern._has_geometry:
        pattern = pattern._evaluated(call_of(query, key))
        pattern = pattern if torch.compiler.is_compiling() else as_in_forward(pattern)
    elif isinstance(pattern, Prepared):
        pattern = pattern.pattern
    return query, key, value, pattern, scale


def checked_scores(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern,
    bias: Any,
    softcap: Any,
    sink: Any,
    extra_key: Any,
    extra_value: Any,
    extra_mask: Any,
    dropout_p: Any,
) -> Scored | None:
    """Validate the options that change scores and return them as terms, or None if none is in use."""
    has_extras = extra_key is not None or extra_value is not None or extra_mask is not None
    is_undropped = type(dropout_p) in (int, float) and dropout_p == 0
    if bias is None and softcap is None and sink is None and not has_extras and is_undropped:
        return None
    softcap, dropout_p, terms = (
        checked_softcap(softcap),
        checked_dropout(dropout_p),
        bias_terms(bias, query, key, pattern),
    )
    for role, term in ((roles.EXTRA_KEY, extra_key), (roles.EXTRA_VALUE, extra_value)):
        if term is not None:
            check_tensor(role, term)
            terms.append((role, autocast(term)[0]))
    terms += [(role, term) for role, term in ((roles.EXTRA_MASK, extra_mask), (roles.SINK, sink)) if term is not None]
    check_terms(terms, query, key, value, pattern)
    if not terms and softcap is None and dropout_p == 0:
        return None
    return Scored(" ".join([role for role, _ in terms]), [term for _, term in terms], softcap, dropout_p)
