"""Neighborhood attention for other libraries' modules, whose weights pass through a dropout module."""

from __future__ import annotations

from torch import Tensor, nn

from ..._runtime import torch_compat
from ..patterns import Neighborhood, RelativeBias
from .attention import attention
from .unfused import neighborhood_apply, neighborhood_scores


def attend_through(
    dropout: nn.Module, heads: tuple[Tensor, ...], pattern: Neighborhood, scale: float, table: Tensor | None, fuse: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the output with its heads joined, and the heads-first weights unless the call ran fused.

    It runs unfused where `dropout` is hooked or replaced to see the weights.
    """
    (query, key, value), bias = heads, None if table is None else RelativeBias(table)
    is_stock = type(dropout) is nn.Dropout and not torch_compat.has_forward_hooks(dropout)
    if fuse and is_stock:
        dropout_p: float = dropout.p if dropout.training else 0  # type: ignore[assignment]
        return attention(query, key, value, pattern, scale=scale, bias=bias, dropout_p=dropout_p).flatten(-2), None
    weights = dropout(neighborhood_scores(query * scale, key, pattern, bias=bias).movedim(-2, 1).softmax(-1))
    return neighborhood_apply(weights.movedim(1, -2), value, pattern).flatten(-2), weights
