"""Which pairs a row keeps, worked out apart from the planner, and a check of results on a slice."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...patterns import Causal, Neighborhood, Window
from .rows import Row

_SAMPLES = 96


def is_visible(row: Row) -> Callable[[Tensor, Tensor], Tensor]:
    """A rule over the numbers of queries and keys."""
    pattern = row.pattern
    if isinstance(pattern, Causal):
        return lambda i, j: j <= i
    if isinstance(pattern, Window):
        left, right = (math.prod(row.tokens) if reach is None else reach for reach in (pattern.left, pattern.right))
        return lambda i, j: (j >= i - left) & (j <= i + right)
    if not isinstance(pattern, Neighborhood):
        return lambda i, j: (i >= 0) & (j >= 0)
    rules = pattern._per_axis(len(row.tokens))
    axes = [(n, math.prod(row.tokens[a + 1 :]), *rules[a][:2]) for a, n in enumerate(row.tokens)]

    def in_window(i: Tensor, j: Tensor) -> Tensor:
        visible = i >= 0
        for length, step, size, stride in axes:
            centre = (i // step % length // stride * stride + stride // 2).clamp(max=length - 1)
            start, position = (centre - size // 2).clamp(0, length - size), j // step % length
            visible = visible & (position >= start) & (position < start + size)
        return visible

    return in_window


def error_on_a_slice(row: Row, attend: Callable[..., Tensor], inputs: Sequence[Tensor]) -> float:
    """The worst relative error against float64 of the output and gradients, for some queries of the last head."""
    tokens = torch.arange(math.prod(row.tokens), device=row.device)
    chosen = torch.linspace(0, len(tokens) - 1, _SAMPLES, device=row.device).long()

    def last_head(tensor: Tensor) -> Tensor:
        return tensor.flatten(1, -3)[-1, :, -1]

    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    query, key, value = exact = [last_head(tensor).double().requires_grad_() for tensor in inputs]
    grad = torch.randn(_SAMPLES, row.dim, device=row.device).to(row.dtype)
    logits = (query[chosen] @ key.T * row.dim**-0.5).masked_fill(~is_visible(row)(chosen[:, None], tokens), -math.inf)
    want, got = [logits.softmax(-1) @ value], [last_head(attend(*leaves))[chosen]]
    want += torch.autograd.grad(want[0], exact, grad.double())
    got += map(last_head, torch.autograd.grad(got[0], leaves, grad))
    return torch.stack([(a - b).norm() / b.norm() for a, b in zip(got, want, strict=True)]).max().item()
