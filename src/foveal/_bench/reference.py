"""Which pairs a row keeps, worked out apart from the planner, and a check of results on a slice."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.patterns import Causal, Neighborhood, Window
from .._errors import CommandError
from .operands import score_mod_of
from .operations import Operation
from .row import Row, Rule

_SAMPLES = 96


def require_accuracy(row: Row | Operation, name: str, error: float) -> None:
    if not error <= row.most_error:
        raise CommandError(f"{name} is wrong on row {row.name}: relative error {error:.2g} against float64")


def is_visible(row: Row) -> Rule:
    rule, count = _in_pattern(row), math.prod(row.tokens)
    return (lambda i, j: rule(i, j) | (j >= count)) if row.extras else rule


def _axes(row: Row) -> list[tuple[int, ...]]:
    """Of a neighborhood: each axis's length, its step in token numbers, and its kernel size, stride and dilation."""
    assert isinstance(row.pattern, Neighborhood)
    rules = row.pattern._per_axis(len(row.tokens))
    return [(n, math.prod(row.tokens[a + 1 :]), *rules[a][:3]) for a, n in enumerate(row.tokens)]


def _in_pattern(row: Row) -> Rule:
    if row.mask:
        return row.mask.rule(row)
    pattern = row.pattern
    if isinstance(pattern, Causal):
        return lambda i, j: j <= i
    if isinstance(pattern, Window):
        left, right = (math.prod(row.tokens) if reach is None else reach for reach in (pattern.left, pattern.right))
        return lambda i, j: (j >= i - left) & (j <= i + right)
    if not isinstance(pattern, Neighborhood):
        return lambda i, j: (i >= 0) & (j >= 0)
    axes = _axes(row)

    def in_window(i: Tensor, j: Tensor) -> Tensor:
        visible = i >= 0
        for length, step, size, stride, dilation in axes:
            query, key = i // step % length, j // step % length
            last: Any = length - 1
            if dilation > 1:
                visible = visible & (query % dilation == key % dilation)
                query, key, last = query // dilation, key // dilation, (last - query % dilation) // dilation
            centre = (query // stride * stride + stride // 2).clamp(max=last)
            start = (centre - size // 2).clamp(min=0).clamp(max=last + 1 - size)
            visible = visible & (key >= start) & (key < start + size)
        return visible

    return in_window


def table_entry(row: Row) -> Callable[[Tensor, Tensor], list[Tensor]]:
    """Where one head's table holds a pair's bias. A hidden pair gets some entry too."""
    axes = _axes(row)

    def entry(i: Tensor, j: Tensor) -> list[Tensor]:
        places = []
        for length, step, size, _, dilation in axes:
            ahead = j // step % length // dilation - i // step % length // dilation
            # Wrapped, since clamping would pile the hidden pairs' atomic adds onto a few entries in Flex's backward.
            places.append((ahead + size - 1) % (2 * size - 1))
        return places

    return entry


def _exact(row: Row, chosen: Tensor, inputs: Sequence[Tensor], dropout: Tensor | float) -> Tensor:
    """The result for the chosen queries, from one batch entry and head of each input. `dropout` scales the weights."""
    keys = torch.arange(math.prod(row.tokens) + row.extras, device=row.device)
    visible = is_visible(row)(chosen[:, None], keys)
    if row.call == "scores":
        return (inputs[0][chosen] @ inputs[1].T)[visible].view(len(chosen), -1)
    if row.call == "apply":
        return inputs[0].new_zeros(visible.shape).masked_scatter(visible, inputs[0][chosen]) @ inputs[1]
    query, key, value = inputs[:3]
    if row.extras:
        key, value = torch.cat([key, inputs[-2]]), torch.cat([value, inputs[-1]])
    logits = query[chosen] @ key.T * row.dim**-0.5
    if row.softcap is not None:
        logits = row.softcap * torch.tanh(logits / row.softcap)
    if row.bias == "table":
        logits = logits + inputs[3][*table_entry(row)(chosen[:, None], keys)]
    if row.bias == "tensor":
        logits = logits + inputs[3][chosen]
    if (score_mod := score_mod_of(row)) is not None:
        logits = score_mod(*(table[None] for table in inputs[3:]))(logits, -1, -1, chosen[:, None], keys)
    return (logits.masked_fill(~visible, -math.inf).softmax(-1) * dropout) @ value


def _dropout(row: Row, result: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Return what a contender's dropout multiplies each weight by.

    Each draws a mask of its own, which shows in its output when the values are columns of the identity.
    """
    keys, width = value.shape[1], value.shape[-1]
    identity = torch.eye(keys, keys + -keys % width, device=row.device, dtype=row.dtype)
    probes = (columns[:, None].expand_as(value).contiguous().requires_grad_() for columns in identity.split(width, 1))
    is_kept = torch.cat([result(query, key, probe) != 0 for probe in probes], 1)[:, :keys].double()
    if abs((share := 1 - is_kept.mean().item()) - row.dropout_p) > 0.02:
        raise CommandError(f"row {row.name} asks to drop {row.dropout_p:.0%} of the weights, but {share:.0%} were")
    return is_kept / (1 - row.dropout_p)


def error_on_a_slice(row: Row, attend: Callable[..., Tensor], inputs: Sequence[Tensor]) -> float:
    """The worst relative error against float64 of what the row's passes give, for some queries of the last head."""
    chosen = torch.linspace(0, math.prod(row.queries) - 1, _SAMPLES).long().unique().to(row.device)

    def last_head(tensor: Tensor) -> Tensor:
        return tensor.flatten(1, -3)[-1, :, -1]

    def sliced(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [t[-1] if row.bias and place == 3 else last_head(t) for place, t in enumerate(tensors)]

    def result(*tensors: Tensor) -> Tensor:
        torch.manual_seed(0)  # For dropout.
        return last_head(attend(*tensors))[chosen]

    leaves = [tensor.detach().requires_grad_("backward" in row.passes) for tensor in inputs]
    exact = [tensor.double().requires_grad_() for tensor in sliced(inputs)]
    dropout = _dropout(row, result, *leaves) if row.dropout_p else 1
    want, got = [_exact(row, chosen, exact, dropout)], [result(*leaves)]
    if "backward" in row.passes:
        grad = torch.randn_like(got[0])
        want += torch.autograd.grad(want[0], exact, grad.double())
        got += sliced(torch.autograd.grad(got[0], leaves, grad))
    return torch.stack([(a - b).norm() / b.norm() for a, b in zip(got, want, strict=True)]).max().item()
