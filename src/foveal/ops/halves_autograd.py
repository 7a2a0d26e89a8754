"""Derivatives of the unfused halves, and the two ways into them, as in `autograd`.

Each operator's derivatives are made of the others, so there are derivatives of every order in both modes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from ..backends import halves
from ..patterns import decode
from . import halves_operators as operators
from .autograd import below_autograd, is_plain
from .operators import LIBRARY

Encoded = tuple[str, Sequence[int]]
"""A pattern's kind and numbers."""
Derivatives = tuple[Tensor | None, ...]


def scores(query: Tensor, key: Tensor, table: Tensor | None, pattern: Encoded, zero_masked: bool = True) -> Tensor:
    return _call(_SCORES, (query, key, table), pattern, zero_masked)


def apply(weights: Tensor, value: Tensor, pattern: Encoded) -> Tensor:
    return _call(_APPLY, (weights, value), pattern)


def spread(weights: Tensor, query: Tensor, pattern: Encoded, key_shape: Sequence[int]) -> Tensor:
    return _call(_SPREAD, (weights, query), pattern, key_shape)


def tally(weights: Tensor, pattern: Encoded) -> Tensor:
    return _call(_TALLY, (weights,), pattern)


def _table_at_slots(table: Tensor, like: Tensor, pattern: Encoded) -> Tensor:
    """The scores of queries and keys without a dim, with the batch, tokens, heads and dtype of `like`."""
    nothing = like.new_empty((*like.shape[:-1], 0))
    return scores(nothing, nothing, table, pattern)


def _added(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first + second


def _scores_backward(grad: Tensor, wanted: Sequence[bool], pattern: Encoded, query: Tensor, key: Tensor) -> Derivatives:
    return (
        apply(grad, key, pattern) if wanted[0] else None,
        spread(grad, query, pattern, key.shape[1:-1]) if wanted[1] else None,
        tally(grad, pattern) if wanted[2] else None,
    )


def _scores_jvp(tangents: Derivatives, pattern: Encoded, options: Any, query: Tensor, key: Tensor) -> Tensor | None:
    by_query, by_key, by_table = tangents
    if by_query is None and by_key is None:
        return None if by_table is None else _table_at_slots(by_table, query, pattern)
    return _added(
        None if by_query is None else scores(by_query, key, by_table, pattern),
        None if by_key is None else scores(query, by_key, by_table if by_query is None else None, pattern),
    )


def _apply_backward(
    grad: Tensor, wanted: Sequence[bool], pattern: Encoded, weights: Tensor, value: Tensor
) -> Derivatives:
    return (
        scores(grad, value, None, pattern) if wanted[0] else None,
        spread(weights, grad, pattern, value.shape[1:-1]) if wanted[1] else None,
    )


def _spread_backward(
    grad: Tensor, wanted: Sequence[bool], pattern: Encoded, weights: Tensor, query: Tensor
) -> Derivatives:
    return (
        scores(query, grad, None, pattern) if wanted[0] else None,
        apply(weights, grad, pattern) if wanted[1] else None,
    )


def _bilinear_jvp(
    product: Callable[..., Tensor], tangents: Derivatives, pattern: Encoded, options: Any, left: Tensor, right: Tensor
) -> Tensor | None:
    return _added(
        None if tangents[0] is None else product(tangents[0], right, pattern, *options),
        None if tangents[1] is None else product(left, tangents[1], pattern, *options),
    )


def _tally_backward(grad: Tensor, wanted: Sequence[bool], pattern: Encoded, weights: Tensor) -> Derivatives:
    return (_table_at_slots(grad, weights, pattern),)


def _tally_jvp(tangents: Derivatives, pattern: Encoded, options: Any, weights: Tensor) -> Tensor | None:
    return None if tangents[0] is None else tally(tangents[0], pattern)


@dataclass(frozen=True)
class _Half:
    """An operator's arguments are its tensors, the pattern and its options. Derivatives get the first two tensors."""

    operator: Any
    tensors: int
    compute: Callable[..., Tensor]
    backward: Callable[..., Derivatives]
    jvp: Callable[..., Tensor | None]


_SCORES = _Half(operators.neighborhood_scores, 3, halves.scores, _scores_backward, _scores_jvp)
_APPLY = _Half(operators.neighborhood_apply, 2, halves.apply, _apply_backward, functools.partial(_bilinear_jvp, apply))
_SPREAD = _Half(
    operators.neighborhood_spread, 2, halves.spread, _spread_backward, functools.partial(_bilinear_jvp, spread)
)
_TALLY = _Half(operators.neighborhood_tally, 1, halves.tally, _tally_backward, _tally_jvp)


def _call(half: _Half, tensors: tuple[Tensor | None, ...], pattern: Encoded, *options: Any) -> Tensor:
    if not is_plain(*tensors):
        return half.operator(*tensors, *pattern, *options)
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return _Direct.apply((half, pattern, options), *tensors)
    return half.compute(*tensors, decode(*pattern), *options)


def _save(ctx: Any, call: tuple[Any, ...], tensors: Sequence[Tensor]) -> None:
    ctx.call = call
    ctx.save_for_backward(*tensors[:2])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None) -> Derivatives:
    half, pattern, *_ = ctx.call
    if grad is None:
        return (None,) * (1 + half.tensors)
    return None, *half.backward(grad, ctx.needs_input_grad[1:], pattern, *ctx.saved_tensors)


class _Direct(torch.autograd.Function):
    backward = staticmethod(_backward)  # type: ignore[assignment]

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Tensor) -> Tensor:
        half, pattern, options = call
        _save(ctx, call, tensors)
        return half.compute(*tensors, decode(*pattern), *options)


class _Dispatched(_SingleLevelFunction):
    backward = staticmethod(_backward)  # type: ignore[assignment]

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Tensor) -> Tensor:
        half, pattern, options, keys = call
        _save(ctx, call, tensors)
        ctx.save_for_forward(*tensors[:2])
        return below_autograd(half.operator, keys, *tensors, *pattern, *options)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor | None:
        half, pattern, options, _ = ctx.call
        # PyTorch turns forward mode off here, which would make an outer `torch.func.jvp` of this one zero.
        with forward_ad._set_fwd_grad_enabled(True):
            primals = [forward_ad.unpack_dual(tensor, level=0).primal for tensor in ctx.saved_tensors]
            return half.jvp(tangents[1:], pattern, options, *primals)


def _kernel(half: _Half, keys: Any, *arguments: Any) -> Tensor:
    tensors, rest = arguments[: half.tensors], arguments[half.tensors :]
    with enable_single_level_autograd_function():
        return _Dispatched.apply((half, rest[:2], rest[2:], keys), *tensors)  # type: ignore[attr-defined]


for _half in _SCORES, _APPLY, _SPREAD, _TALLY:
    LIBRARY.impl(_half.operator, functools.partial(_kernel, _half), "Autograd", with_keyset=True)
