"""The operators of unfused attention. Exported programs store these schemas: new arguments go last, with defaults.

With `j` the key in slot `m` of query `i`, take the sum over all slots that are not masked of

    weights[i, m] * (query[i] · key[j] + table[j - i])

`scores`, `apply`, `spread` and `tally` are its derivatives by the weights, the query, the key and the table.

A neighborhood holds no tensors, so a pattern is only its kind and numbers. A list of tensors in a schema would rule out
`is_grads_batched` and `jacobian(vectorize=True)`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..patterns import Neighborhood, decode
from ..patterns.slots import window
from ..planning import scoring
from ..planning.problem import lse_dtype
from . import unfused_passes as passes
from .checks import check_tensor, check_together
from .operators import LIBRARY, define
from .terms import check_terms
from .unfused_checks import check_groups, check_weighted, check_weights, checked_neighborhood


def _validate(pattern: tuple[Any, ...], **tensors: Tensor) -> Neighborhood:
    """Validate the tensors and return the pattern. An exported program skips the public checks."""
    (first, like), *_ = tensors.items()
    for name, tensor in tensors.items():
        check_tensor(name, tensor)
        if tensor.dtype != like.dtype:
            raise TypeError(f"{name} must have the dtype of {first}, {like.dtype}, got {tensor.dtype}")
    neighborhood = checked_neighborhood(decode(*pattern))
    if neighborhood._wraps:
        raise ValueError(f"the unfused operators take no axis that wraps, got edge={neighborhood.edge!r}")
    return neighborhood


def _decode_window(numbers: Sequence[int], like: Tensor) -> list[int]:
    return window(checked_neighborhood(Neighborhood._from_numbers(numbers)), like.ndim - 3)


@define
def neighborhood_scores(
    query: Tensor,
    key: Tensor,
    table: Tensor | None,
    kind: str,
    numbers: Sequence[int],
    zero_masked: bool,
) -> Tensor:
    """Return the score at each slot. Masked slots hold -inf, or with `zero_masked` 0, as derivatives need."""
    pattern = _validate((kind, numbers), query=query, key=key)
    check_together(query, key, key, pattern)
    if table is not None:
        check_terms([(scoring.TABLE, table)], query, key, key, pattern)
    return passes.scores(query, key, table, pattern, zero_masked)


@torch.library.register_fake(neighborhood_scores, lib=LIBRARY)
def _(query: Tensor, key: Tensor, table: Tensor | None, kind: str, numbers: Sequence[int], *_options: Any) -> Tensor:
    return query.new_empty((*query.shape[:-1], math.prod(_decode_window(numbers, query))))


@define
def neighborhood_apply(weights: Tensor, value: Tensor, kind: str, numbers: Sequence[int]) -> Tensor:
    """Return each query's weighted sum of the values in its window."""
    pattern = _validate((kind, numbers), weights=weights, value=value)
    check_weighted(weights, "value", value, pattern)
    return passes.apply(weights, value, pattern)


@torch.library.register_fake(neighborhood_apply, lib=LIBRARY)
def _(weights: Tensor, value: Tensor, *_options: Any) -> Tensor:
    return value.new_empty((*weights.shape[:-1], value.shape[-1]))


@define
def neighborhood_spread(
    weights: Tensor,
    query: Tensor,
    kind: str,
    numbers: Sequence[int],
    key_shape: Sequence[int],
) -> Tensor:
    """Return each key's weighted sum of the queries that see it: the transpose of `neighborhood_apply`.

    `key_shape` is the result's `[*tokens, kv_heads]`.
    """
    pattern = _validate((kind, numbers), weights=weights, query=query)
    check_weighted(weights, "query", query, pattern, tuple(key_shape[:-1]))
    if query.shape[-2] != weights.shape[-2]:
        raise ValueError(f"query must have weights' {weights.shape[-2]} heads, got shape {tuple(query.shape)}")
    check_groups("key_shape", key_shape[-1], weights.shape[-2])
    return passes.spread(weights, query, pattern, key_shape)


@torch.library.register_fake(neighborhood_spread, lib=LIBRARY)
def _(weights: Tensor, query: Tensor, *options: Any) -> Tensor:
    return query.new_empty((query.shape[0], *options[2], query.shape[-1]))


@define
def neighborhood_tally(weights: Tensor, kind: str, numbers: Sequence[int]) -> Tensor:
    """Sum the weights by head and by the key's offset from the query, into a table in the accumulator's dtype."""
    pattern = _validate((kind, numbers), weights=weights)
    check_weights(weights, pattern)
    return passes.table_gradient(weights, pattern)


@torch.library.register_fake(neighborhood_tally, lib=LIBRARY)
def _(weights: Tensor, kind: str, numbers: Sequence[int], *_options: Any) -> Tensor:
    shape = weights.shape[-2], *(2 * size - 1 for size in _decode_window(numbers, weights))
    return weights.new_empty(shape, dtype=lse_dtype(weights.dtype))


def _move_mapped_axis(axis: int, count: int, tensor: Tensor, dim: int | None) -> Tensor:
    """Move `vmap`'s axis in front of `axis`. A tensor that is not mapped is expanded to `count` entries."""
    tensor = tensor.expand(count, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
    return tensor.movedim(0, axis if axis >= 0 else axis - 1)


def _fold_into_batch(operator: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, int]]:
    """Return a `vmap` rule that joins the mapped axis to the batch of the operator's first two arguments."""

    def rule(info: Any, dims: tuple[Any, ...], *arguments: Any) -> tuple[Tensor, int]:
        first, second = (_move_mapped_axis(0, info.batch_size, arguments[place], dims[place]) for place in range(2))
        return operator(first.flatten(0, 1), second.flatten(0, 1), *arguments[2:]).unflatten(0, first.shape[:2]), 0

    return rule


def _vmap_scores(info: Any, dims: tuple[Any, ...], *arguments: Any) -> tuple[Tensor, int]:
    """Join the mapped axis to the batch, or to the heads if the table is mapped, since a table has no batch axis."""
    if dims[2] is None:
        return _fold_into_batch(neighborhood_scores)(info, dims, *arguments)
    query, key, table = (
        _move_mapped_axis(a, info.batch_size, arguments[p], dims[p]) for p, a in enumerate((-2, -2, 0))
    )
    scores = neighborhood_scores(query.flatten(-3, -2), key.flatten(-3, -2), table.flatten(0, 1), *arguments[3:])
    return scores.unflatten(-2, table.shape[:2]), scores.ndim - 2


def _vmap_tally(info: Any, dims: tuple[Any, ...], weights: Tensor, *pattern: Any) -> tuple[Tensor, int]:
    weights = _move_mapped_axis(-2, info.batch_size, weights, dims[0])
    return neighborhood_tally(weights.flatten(-3, -2), *pattern).unflatten(0, weights.shape[-3:-1]), 0


torch.library.register_vmap(neighborhood_scores, _vmap_scores, lib=LIBRARY)
torch.library.register_vmap(neighborhood_apply, _fold_into_batch(neighborhood_apply), lib=LIBRARY)
torch.library.register_vmap(neighborhood_spread, _fold_into_batch(neighborhood_spread), lib=LIBRARY)
torch.library.register_vmap(neighborhood_tally, _vmap_tally, lib=LIBRARY)
