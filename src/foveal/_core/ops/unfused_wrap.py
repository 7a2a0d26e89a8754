"""The unfused operations around an axis that wraps. They run on copies that repeat its ends past each other."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..patterns import Neighborhood, encode
from ..patterns.windowed import on_each_axis
from .unfused_autograd import Encoded


def cut_at_seams(pattern: Neighborhood) -> Neighborhood:
    """Return the pattern with `"cut"` in place of each `"wrap"`."""
    if not pattern._wraps:
        return pattern
    edges = ["cut" if edge == "wrap" else edge for edge in on_each_axis(pattern.edge, 1)]
    edge = edges if isinstance(pattern.edge, tuple) else edges[0]
    size, stride, dilation = pattern.kernel_size, pattern.stride, pattern.dilation
    return Neighborhood(size, stride=stride, dilation=dilation, causal=pattern.causal, edge=edge)  # type: ignore[arg-type]


def unrolled(
    operation: Callable[[Tensor, Tensor, Encoded], Tensor], by_query: Tensor, by_key: Tensor, pattern: Neighborhood
) -> Tensor:
    """Run an operation on a tensor over the queries and one over the keys, and return its result over the queries.

    The margins are whole strides and dilations, so every query keeps its window.
    """
    tokens, keys = tuple(by_query.shape[1:-2]), tuple(by_key.shape[1:-2])
    inside = [slice(None)] * (1 + len(tokens))
    for axis, window in enumerate(pattern._windows(len(tokens))):
        if window.edge != "wrap":
            continue
        if tokens[axis] != keys[axis]:
            raise ValueError(
                f"the unfused operations need query and key of one length on an axis that wraps, got axis {axis} of "
                f"{tokens} and {keys}"
            )
        margin = (window.size // 2 // window.stride + 2) * window.stride * window.dilation
        places = torch.arange(-margin, tokens[axis] + margin, device=by_key.device) % tokens[axis]
        by_query, by_key = by_query.index_select(1 + axis, places), by_key.index_select(1 + axis, places)
        inside[1 + axis] = slice(margin, margin + tokens[axis])
    return operation(by_query, by_key, encode(cut_at_seams(pattern))[:2])[tuple(inside)].contiguous()
