"""The attention product of a layer whose tokens are a grid, with text before or after it."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._core.ops.attention import attention
from ..._core.ops.sdpa import compact
from ..._core.patterns import Causal, Everything, Mask, OnGrid, Pattern
from ..._core.patterns.on_grid import TextMask


class Tokens(NamedTuple):
    """What a layer knows of its tokens."""

    grid: tuple[int, ...]
    text: str | None
    """Where the text lies: `"before"` the grid, `"after"` it, or nowhere."""
    text_length: int | None
    """If the layer was handed the text apart from the grid."""
    masks_only_text: bool
    """The mask is known to hide none of the grid, which could otherwise be learned only by waiting for the device."""


class Takeover(TorchFunctionMode):
    """Serves this thread's calls of PyTorch's `scaled_dot_product_attention`, and counts them.

    Without `tokens` they are dense, and cross-attention is left to PyTorch.
    """

    def __init__(self, pattern: Pattern, tokens: Tokens | None, precision: Literal["8bit"] | None = None) -> None:
        super().__init__()
        self.pattern, self.tokens, self.precision = pattern, tokens, precision
        self.products = self.entries = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.unflatten and torch.compiler.is_compiling():
            function = torch.unflatten  # PyTorch 2.11's Dynamo cannot trace the method from within a mode.
        if function is not torch.nn.functional.scaled_dot_product_attention:
            return function(*args, **(kwargs or {}))
        return self._product(*args, **(kwargs or {}))

    def _product(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        self.products, self.entries = self.products + 1, self.entries + query.shape[0]
        pattern, tokens = self.pattern, self.tokens
        if tokens is None and not _is_self_attention(query, key):
            return torch.nn.functional.scaled_dot_product_attention(
                query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )
        if tokens is None:
            pattern = Causal() if is_causal else pattern
        elif is_causal:
            raise ValueError("the stock processor asks for causal attention, which has no meaning over a grid and text")
        else:
            start = _find_grid(tokens, query, key)
            pattern = pattern if isinstance(pattern, Everything) else OnGrid(pattern, tokens.grid, start)
        bias = None if attn_mask is None else compact(attn_mask)
        if bias is not None and bias.dtype == torch.bool:
            spares_grid = isinstance(pattern, OnGrid) and tokens is not None and tokens.masks_only_text
            pattern, bias = pattern & (TextMask(bias) if spares_grid else Mask(bias)), None
        inputs = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        out = attention(*inputs, pattern, scale=scale, bias=bias, dropout_p=dropout_p, precision=self.precision)
        return out.transpose(1, 2)


def _is_self_attention(query: Tensor, key: Tensor) -> bool:
    return query.ndim == 4 and key.ndim == 4 and query.shape[0] == key.shape[0] and query.shape[2] == key.shape[2]


def _find_grid(tokens: Tokens, query: Tensor, key: Tensor) -> int:
    """Return the number of the grid's first token."""
    if not _is_self_attention(query, key):
        raise ValueError(
            "a pattern needs self-attention over [batch, heads, tokens, dim], but the stock processor multiplies a "
            f"query of shape {tuple(query.shape)} with a key of shape {tuple(key.shape)}"
        )
    total, cells = query.shape[2], math.prod(tokens.grid)
    if total == cells and not tokens.text_length:
        return 0
    if tokens.text is None:
        raise ValueError(
            f"the layer's {total} tokens do not fit the grid {tokens.grid}, which has {cells}; "
            "if text joins them, pass text='before' or text='after'"
        )
    if total < cells or (tokens.text_length is not None and total != cells + tokens.text_length):
        among = "" if tokens.text_length is None else f", {tokens.text_length} of them text,"
        raise ValueError(f"the layer's {total} tokens{among} do not fit the grid {tokens.grid}, which has {cells}")
    return total - cells if tokens.text == "before" else 0
