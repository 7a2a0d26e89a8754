"""The unfused products as releases 0.14 to 0.17.4 spell them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .arguments import ArgumentError, function_class, plain
from .unfused import av_of, qk_of

_Product = Callable[..., Tensor]


def functions() -> dict[str, Any]:
    return {**_planar(1), **_planar(2), **_spatial()}


def _planar(rank: int) -> dict[str, Any]:
    scores, sums = qk_of(rank), av_of(rank)

    def qkrpb(query: Tensor, key: Tensor, rpb: Tensor | None, kernel_size: int, dilation: int) -> Tensor:
        """`q·k + rpb` as `[batch, heads, *tokens, slots]`, with no scale and no softmax."""
        return scores(query, key, kernel_size, dilation, None, False, rpb)

    def qk(query: Tensor, key: Tensor, kernel_size: int, dilation: int) -> Tensor:
        """`q·k` as `[batch, heads, *tokens, slots]`, with no scale and no softmax."""
        return scores(query, key, kernel_size, dilation)

    def av(attn: Tensor, value: Tensor, kernel_size: int, dilation: int) -> Tensor:
        """The sums of each window's values, weighted by `attn`."""
        return sums(attn, value, kernel_size, dilation)

    def qk_with_bias(
        query: Tensor,
        key: Tensor,
        bias: Tensor | None,
        kernel_size: int,
        dilation: int,
        additional_keys: Tensor | None = None,
    ) -> Tensor:
        """`q·k + bias` as `[batch, heads, *tokens, slots + additional keys]`."""
        return scores(query, key, kernel_size, dilation, additional_keys, False, bias)

    biased = _inferring(qkrpb, "rpb", lambda width: (width + 1) // 2)
    applied = _inferring(av, "attn", lambda width: round(width ** (1 / rank)))
    return {
        f"natten{rank}dqkrpb": biased,
        f"natten{rank}dqk": qk,
        f"natten{rank}dav": applied,
        f"na{rank}d_qk_with_bias": qk_with_bias,
        f"NATTEN{rank}DQKRPBFunction": function_class(biased),
        f"NATTEN{rank}DAVFunction": function_class(applied),
    }


def _inferring(product: _Product, source: str, size_of: Callable[[int], int]) -> _Product:
    """Before 0.14.6, calls leave `kernel_size` out, and it follows from the last axis of `source`."""
    names = tuple(inspect.signature(product).parameters)
    older = (*names[:-2], names[-1])

    @functools.wraps(product)
    def call(*arguments: Any, **keywords: Any) -> Tensor:
        if len(arguments) + len(keywords) != len(older) or set(keywords) != set(older[len(arguments) :]):
            return product(*arguments, **keywords)
        named = {**dict(zip(older, arguments, strict=False)), **keywords}
        if not isinstance(named[source], Tensor) or named[source].is_nested or named[source].ndim == 0:
            raise ArgumentError(f"without kernel_size, {source} must be a dense tensor from which it follows")
        return product(**named, kernel_size=size_of(plain(named[source].shape[-1])))

    return call


def _spatial() -> dict[str, Any]:
    """The arguments that end in `_d` are of the first axis, and the others of both remaining ones."""
    scores, sums = qk_of(3), av_of(3)

    def qkrpb(
        query: Tensor,
        key: Tensor,
        rpb: Tensor | None,
        kernel_size_d: int,
        kernel_size: int,
        dilation_d: int,
        dilation: int,
    ) -> Tensor:
        """`q·k + rpb` as `[batch, heads, *tokens, slots]`, with no scale and no softmax."""
        return scores(query, key, (kernel_size_d, kernel_size, kernel_size), (dilation_d, dilation, dilation), rpb=rpb)

    def qk(query: Tensor, key: Tensor, kernel_size_d: int, kernel_size: int, dilation_d: int, dilation: int) -> Tensor:
        """`q·k` as `[batch, heads, *tokens, slots]`, with no scale and no softmax."""
        return qkrpb(query, key, None, kernel_size_d, kernel_size, dilation_d, dilation)

    def av(attn: Tensor, value: Tensor, kernel_size_d: int, kernel_size: int, dilation_d: int, dilation: int) -> Tensor:
        """The sums of each window's values, weighted by `attn`."""
        return sums(attn, value, (kernel_size_d, kernel_size, kernel_size), (dilation_d, dilation, dilation))

    return {"natten3dqkrpb": qkrpb, "natten3dqk": qk, "natten3dav": av}
