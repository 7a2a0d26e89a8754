"""The attention product of a layer whose tokens are a grid, with text before or after it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._core.ops.attention import attention
from ..._core.ops.checks import autocast
from ..._core.ops.merge import merge
from ..._core.ops.sdpa import compact
from ..._core.patterns import Mask, Pattern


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
    """Serves this thread's calls of PyTorch's `scaled_dot_product_attention`, and counts them."""

    def __init__(self, pattern: Pattern, tokens: Tokens) -> None:
        super().__init__()
        self.pattern, self.tokens, self.products = pattern, tokens, 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.unflatten and torch.compiler.is_compiling():
            function = torch.unflatten  # PyTorch 2.11's Dynamo cannot trace the method from within a mode.
        if function is not torch.nn.functional.scaled_dot_product_attention:
            return function(*args, **(kwargs or {}))
        self.products += 1
        return _product(self.pattern, self.tokens, *args, **(kwargs or {}))


def _product(
    pattern: Pattern,
    tokens: Tokens,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if is_causal:
        raise ValueError("the stock processor asks for causal attention, which has no meaning over a grid and text")
    grid, text = _places(tokens, query, key)
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    mask = None if attn_mask is None else compact(attn_mask)[(None,) * (4 - attn_mask.ndim)]
    options: dict[str, Any] = {"scale": scale, "dropout_p": dropout_p}

    queries, keys, values = (tensor[:, grid].unflatten(1, tokens.grid) for tensor in (query, key, value))
    over_grid = _restricted(pattern, None if tokens.masks_only_text else _part(mask, grid, grid))
    if text is None:
        return attention(queries, keys, values, **over_grid, **options).flatten(1, -3).transpose(1, 2)

    to_text = _part(mask, grid, text)
    if to_text is None or (to_text.dtype == torch.bool and to_text.shape[1] == 1 and to_text.shape[2] == 1):
        seen = None if to_text is None else to_text[:, 0, 0].expand(key[:, text].shape[:2])
        extras: dict[str, Any] = {"extra_key": key[:, text], "extra_value": value[:, text], "extra_mask": seen}
        of_grid = attention(queries, keys, values, **over_grid, **extras, **options)
    else:  # Extra tokens take no bias, and one mask for all queries.
        near, far = (keys, values, over_grid), (key[:, text], value[:, text], _restricted(None, to_text))
        of_grid = _merged(queries, (near, far), options)
    of_text = attention(query[:, text], key, value, **_restricted(None, _part(mask, text, slice(None))), **options)
    parts = [of_grid.flatten(1, -3), of_text]
    return torch.cat(parts[::-1] if tokens.text == "before" else parts, 1).transpose(1, 2)


def _merged(query: Tensor, parts: Sequence[tuple[Tensor, Tensor, dict[str, Any]]], options: dict[str, Any]) -> Tensor:
    """Take one softmax over all parts' keys."""
    (query,) = autocast(query)  # Once, so that the parts' gradients are added up before they are rounded.
    results = [attention(query, key, value, **own, **options, return_lse=True) for key, value, own in parts]
    return merge([out for out, _ in results], [lse for _, lse in results])[0]


def _places(tokens: Tokens, query: Tensor, key: Tensor) -> tuple[slice, slice | None]:
    """Where the grid lies among the tokens, and the text if there is any."""
    if query.ndim != 4 or key.ndim != 4 or query.shape[2] != key.shape[2]:
        raise ValueError(
            "a pattern needs self-attention over [batch, heads, tokens, dim], but the stock processor multiplies a "
            f"query of shape {tuple(query.shape)} with a key of shape {tuple(key.shape)}"
        )
    total, cells = query.shape[2], math.prod(tokens.grid)
    if total == cells and not tokens.text_length:
        return slice(None), None
    if tokens.text is None:
        raise ValueError(
            f"the layer's {total} tokens do not fit the grid {tokens.grid}, which has {cells}; "
            "if text joins them, pass text='before' or text='after'"
        )
    if total < cells or (tokens.text_length is not None and total != cells + tokens.text_length):
        among = "" if tokens.text_length is None else f", {tokens.text_length} of them text,"
        raise ValueError(f"the layer's {total} tokens{among} do not fit the grid {tokens.grid}, which has {cells}")
    if tokens.text == "before":
        return slice(total - cells, None), slice(total - cells)
    return slice(cells), slice(cells, None)


def _part(mask: Tensor | None, queries: slice, keys: slice) -> Tensor | None:
    """Axes along which the mask broadcasts stay so."""
    if mask is None:
        return None
    mask = mask if mask.shape[2] == 1 else mask[:, :, queries]
    return mask if mask.shape[3] == 1 else mask[..., keys]


def _restricted(pattern: Pattern | None, mask: Tensor | None) -> dict[str, Any]:
    """The arguments of `attention` that apply both."""
    if mask is None or mask.dtype != torch.bool:
        return {"pattern": pattern, "bias": mask}
    return {"pattern": Mask(mask) if pattern is None else pattern & Mask(mask)}
