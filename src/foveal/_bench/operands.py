"""A row's tensors. Backward computes the gradients of all of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.patterns import RelativeBias
from .row import Row

_FARTHEST = 128  # Of the distances that a table tells apart.


def random_inputs(row: Row) -> list[Tensor]:
    """For attention: query, key and value, then the bias if any, then the extra keys and values if any."""
    count, keys = math.prod(row.tokens), (row.batch, *row.tokens, row.kv_heads or row.heads)
    width = math.prod(row.window) if row.call == "apply" else row.dim
    shapes: list[tuple[int, ...]] = [(row.batch, *row.queries, row.heads, width), (*keys, row.dim)]
    if row.call == "attention":
        shapes.append((*keys, row.value_dim or row.dim))
    if row.bias == "table":
        shapes.append((row.heads, *(2 * size - 1 for size in row.window)))
    if row.bias == "tensor":
        shapes.append((row.heads, count, count))
    if row.bias == "distance":
        shapes.append((row.heads, 2 * _FARTHEST + 1))
    if row.extras:
        shapes += [(row.batch, row.extras, row.heads, row.dim)] * 2
    inputs = [_random(row, shapes[0]).mul_(row.spread), *(_random(row, shape) for shape in shapes[1:])]
    if row.is_float8:
        inputs[1:3] = [tensor.to(torch.float8_e4m3fn).to(tensor.dtype) for tensor in inputs[1:3]]
    if row.is_latent:
        inputs[2] = inputs[1][..., : row.value_dim]
    return inputs


def page_table(row: Row) -> Tensor:
    """Return where each batch entry's pages lie in the pools. It is the same every time."""
    assert row.page_size is not None
    pages = torch.randperm(row.batch * row.tokens[0] // row.page_size, generator=torch.Generator().manual_seed(0))
    return pages.view(row.batch, -1).to(row.device, torch.int32)


def as_pool(row: Row, tensor: Tensor) -> Tensor:
    """Cut keys or values into pages, and put those where `page_table` says."""
    return tensor.unflatten(1, (-1, row.page_size)).flatten(0, 1)[page_table(row).flatten().argsort()]


def _random(row: Row, shape: tuple[int, ...]) -> Tensor:
    tensor = torch.randn(shape, device=row.device, dtype=row.dtype)
    return tensor.movedim(-2, 1).contiguous().movedim(1, -2) if row.is_heads_first else tensor


def random_grad(row: Row) -> Tensor:
    last = math.prod(row.window) if row.call == "scores" else row.value_dim or row.dim
    return _random(row, (row.batch, *row.queries, row.heads, last))


def score_mod_of(row: Row) -> Callable[..., Callable[..., Tensor]] | None:
    """Return, if the row has a `score_mod`, what makes that from the inputs that follow the value."""
    if row.bias == "distance":
        return lambda table: lambda s, b, h, i, j: s + table[h, (i - j).clamp(-_FARTHEST, _FARTHEST) + _FARTHEST]
    if not row.decays:
        return None
    times = torch.rand(row.batch, *row.tokens, generator=torch.Generator().manual_seed(0)).cumsum(1).to(row.device)
    return lambda: lambda s, b, h, i, j: s - 0.1 * torch.log1p((times[b, i] - times[b, j]).abs())


def options(row: Row, terms: Sequence[Tensor]) -> dict[str, Any]:
    """The keyword arguments of `attention`, given the inputs that follow the value."""
    given: dict[str, Any] = {"softcap": row.softcap, "dropout_p": row.dropout_p}
    if (score_mod := score_mod_of(row)) is not None:
        given["score_mod"] = score_mod(*terms)
    elif row.bias:
        given["bias"] = RelativeBias(terms[0]) if row.bias == "table" else terms[0]
    if row.extras:
        given["extra_key"], given["extra_value"] = terms[-2:]
    return given
