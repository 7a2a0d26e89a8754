"""`foveal.attention`."""

from __future__ import annotations

from typing import Any, Literal, overload

import torch
from torch import Tensor

from ..backends.support import WIDEST
from ..patterns import Pattern
from .autograd import attend
from .checks import check_options, check_tensor, check_together, checked_pattern, checked_scale


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern | None = None,
    *,
    scale: float | None = None,
    return_lse: Literal[False] = False,
    backend: str | None = None,
) -> Tensor: ...


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern | None = None,
    *,
    scale: float | None = None,
    return_lse: Literal[True],
    backend: str | None = None,
) -> tuple[Tensor, Tensor]: ...


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern | None = None,
    *,
    scale: float | None = None,
    return_lse: bool,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]: ...


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern | None = None,
    *,
    scale: float | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Softmax attention over the pairs that `pattern` keeps.

    Args:
        query: `[batch, *tokens, heads, dim]`, with one to three token axes and any strides.
        key: `[batch, *key tokens, kv_heads, dim]`. Query head `h` reads key head `h // (heads // kv_heads)`.
        value: `[batch, *key tokens, kv_heads, value_dim]`.
        pattern: which keys each query sees. `None` means all of them.
        scale: multiplies `q·k`. Defaults to `dim ** -0.5`.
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
    if value.shape[-1] <= WIDEST:
        out, lse = attend(query, key, value, pattern, scale, backend)
    else:
        slices = [attend(query, key, part, pattern, scale, backend) for part in value.split(WIDEST, -1)]
        out, lse = torch.cat([out for out, _ in slices], -1), slices[0][1]
    return (out, lse) if return_lse else out


def checked_call(
    query: Any, key: Any, value: Any, pattern: Any, scale: Any, return_lse: Any, backend: Any
) -> tuple[Tensor, Tensor, Tensor, Pattern, float | None]:
    """Validate a call, and cast its tensors as autocast asks."""
    check_tensor("query", query)
    check_tensor("key", key)
    check_tensor("value", value)
    check_options(return_lse, backend)
    pattern, scale = checked_pattern(pattern), checked_scale(scale)
    kind = "cuda" if query.is_cuda else query.device.type
    # Dynamo cannot trace `is_autocast_available`.
    has_autocast = kind != "meta" if torch.compiler.is_compiling() else torch.amp.is_autocast_available(kind)
    if has_autocast and torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
        query, key, value = (t if t.dtype == torch.float64 else t.to(dtype) for t in (query, key, value))
    check_together(query, key, value, pattern)
    return query, key, value, pattern, scale
