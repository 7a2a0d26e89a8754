"""Derivatives of the unfused halves. Each operator's are made of the others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..patterns import decode
from . import unfused_operators as operators
from . import unfused_passes as halves
from .autograd import Derivatives, add_optional
from .primitives import Primitive

Encoded = tuple[str, Sequence[int]]
"""A pattern's kind and numbers."""


def scores(query: Tensor, key: Tensor, table: Tensor | None, pattern: Encoded, zero_masked: bool = True) -> Tensor:
    return _SCORES(query, key, table, *pattern, zero_masked)


def apply(weights: Tensor, value: Tensor, pattern: Encoded) -> Tensor:
    return _APPLY(weights, value, *pattern)


def spread(weights: Tensor, query: Tensor, pattern: Encoded, key_shape: Sequence[int]) -> Tensor:
    return _SPREAD(weights, query, *pattern, key_shape)


def tally(weights: Tensor, pattern: Encoded) -> Tensor:
    return _TALLY(weights, *pattern)


def _table_at_slots(table: Tensor, like: Tensor, pattern: Encoded) -> Tensor:
    """The scores of queries and keys without a dim, with the batch, tokens, heads and dtype of `like`."""
    nothing = like.new_empty((*like.shape[:-1], 0))
    return scores(nothing, nothing, table, pattern)


def _scores_backward(grad: Tensor, wanted: Sequence[bool], query: Tensor, key: Tensor, *options: Any) -> Derivatives:
    pattern = options[0], options[1]
    return (
        apply(grad, key, pattern) if wanted[0] else None,
        spread(grad, query, pattern, key.shape[1:-1]) if wanted[1] else None,
        tally(grad, pattern) if wanted[2] else None,
    )


def _scores_jvp(tangents: Derivatives, query: Tensor, key: Tensor, *options: Any) -> Tensor | None:
    (by_query, by_key, by_table), pattern = tangents, (options[0], options[1])
    if by_query is None and by_key is None:
        return None if by_table is None else _table_at_slots(by_table, query, pattern)
    return add_optional(
        None if by_query is None else scores(by_query, key, by_table, pattern),
        None if by_key is None else scores(query, by_key, by_table if by_query is None else None, pattern),
    )


def _apply_backward(grad: Tensor, wanted: Sequence[bool], weights: Tensor, value: Tensor, *options: Any) -> Derivatives:
    pattern = options[0], options[1]
    return (
        scores(grad, value, None, pattern) if wanted[0] else None,
        spread(weights, grad, pattern, value.shape[1:-1]) if wanted[1] else None,
    )


def _spread_backward(
    grad: Tensor, wanted: Sequence[bool], weights: Tensor, query: Tensor, *options: Any
) -> Derivatives:
    pattern = options[0], options[1]
    return (
        scores(query, grad, None, pattern) if wanted[0] else None,
        apply(weights, grad, pattern) if wanted[1] else None,
    )


def _bilinear_jvp(
    product: Callable[..., Tensor], tangents: Derivatives, left: Tensor, right: Tensor, *options: Any
) -> Tensor | None:
    return add_optional(
        None if tangents[0] is None else product(tangents[0], right, options[:2], *options[2:]),
        None if tangents[1] is None else product(left, tangents[1], options[:2], *options[2:]),
    )


def _tally_backward(grad: Tensor, wanted: Sequence[bool], weights: Tensor, *options: Any) -> Derivatives:
    return (_table_at_slots(grad, weights, (options[0], options[1])),)


def _tally_jvp(tangents: Derivatives, weights: Tensor, *options: Any) -> Tensor | None:
    return None if tangents[0] is None else tally(tangents[0], (options[0], options[1]))


def _half(operator: Any, count: int, compute: Callable[..., Tensor], *derivatives: Any) -> Primitive:
    """Its arguments are `count` tensors, the pattern, and options. Derivatives get the first two tensors."""

    def decoded(*arguments: Any) -> Tensor:
        return compute(*arguments[:count], decode(*arguments[count : count + 2]), *arguments[count + 2 :])

    return Primitive(operator, count, decoded, derivatives[0], derivatives[1], (0, 1)[:count])


_SCORES = _half(operators.neighborhood_scores, 3, halves.scores, _scores_backward, _scores_jvp)
_APPLY = _half(operators.neighborhood_apply, 2, halves.apply, _apply_backward, functools.partial(_bilinear_jvp, apply))
_SPREAD = _half(
    operators.neighborhood_spread, 2, halves.spread, _spread_backward, functools.partial(_bilinear_jvp, spread)
)
_TALLY = _half(operators.neighborhood_tally, 1, halves.tally, _tally_backward, _tally_jvp)
