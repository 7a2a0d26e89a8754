"""Derivatives of the block-sparse operators. Each operator's are made of the others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.ops.autograd import Derivatives, add_optional
from .._core.ops.primitives import Primitive
from .._core.planning.problem import lse_dtype
from . import _operators as operators
from ._index import dense_shape, transposed

Index = Sequence[Tensor]
NeedsGrad = Sequence[bool]


def _make_primitive(compute: Callable[..., Tensor], tensors: int, *rest: Any) -> Primitive:
    return Primitive(operators.OPERATORS[compute], tensors, compute, *rest)


def _count_batch(data: Tensor, index: Index) -> int:
    return dense_shape(index[0], 1)[0] if index else data.shape[0]


def _product_backward(grad: Tensor, needs_grad: NeedsGrad, left: Tensor, right: Tensor, *options: Any) -> Derivatives:
    left_index, right_index, index, _, block = options
    grad_left = grad_right = None
    if needs_grad[0]:
        grad_left = product(
            grad, right.mT, index, transposed(right_index), left_index, _count_batch(left, left_index), block
        )
    if needs_grad[1]:
        grad_right = product(
            left.mT, grad, transposed(left_index), index, right_index, _count_batch(right, right_index), block
        )
    return grad_left, grad_right


def _product_jvp(tangents: Derivatives, left: Tensor, right: Tensor, *options: Any) -> Tensor | None:
    return add_optional(
        None if tangents[0] is None else product(tangents[0], right, *options),
        None if tangents[1] is None else product(left, tangents[1], *options),
    )


def _move_backward(grad: Tensor, _: NeedsGrad, source_index: Index, index: Index, *options: Any) -> Derivatives:
    source_block, block, _fill = options
    return (move(grad, index, source_index, block, source_block, 0),)


def _move_jvp(tangents: Derivatives, *options: Any) -> Tensor:
    return move(tangents[0], *options[:-1], 0)


def _collect_backward(grad: Tensor, _: NeedsGrad, route: Index, backwards: bool) -> Derivatives:
    return (collect(grad, route, not backwards),)


def spread(rows: Tensor, index: Index, block: int) -> Tensor:
    """Write each row's number to all of the row's elements."""
    return outer(None, rows, None, index, block)


def _row_sum_backward(grad: Tensor, _: NeedsGrad, index: Index, block: int) -> Derivatives:
    return (spread(grad, index, block),)


def _find_maxima(values: Tensor, row_maxima: Tensor, index: Index, block: int) -> tuple[Tensor, Tensor]:
    """Return where the maxima lie, and how many each row has. They share its gradient, as in `torch.amax`."""
    hits = values == spread(row_maxima.detach(), index, block)
    return hits, row_sum(hits.to(lse_dtype(values.dtype)), index, block).clamp_min(1)


def _row_max_backward(
    grad: Tensor, _: NeedsGrad, values: Tensor, row_maxima: Tensor, index: Index, block: int
) -> Derivatives:
    hits, counts = _find_maxima(values, row_maxima, index, block)
    return (hits * spread((grad / counts).to(grad.dtype), index, block),)


def _row_max_jvp(tangents: Any, values: Tensor, row_maxima: Tensor, index: Index, block: int) -> Tensor:
    hits, counts = _find_maxima(values, row_maxima, index, block)
    return (row_sum(torch.where(hits, tangents[0], 0), index, block) / counts).to(values.dtype)


def _outer_backward(grad: Tensor, needs_grad: NeedsGrad, index: Index, block: int) -> Derivatives:
    return (
        grad if needs_grad[0] else None,
        row_sum(grad, index, block) if needs_grad[1] else None,
        row_sum(grad.mT, transposed(index), block) if needs_grad[2] else None,
    )


def _dot_rows(first: Tensor, second: Tensor, index: Index) -> Tensor:
    """Return the dot product of two matrices' rows, at all of each row's elements."""
    block = first.shape[-1]
    return spread(row_sum(first * second, index, block), index, block)


def _softmax_double_backward(
    grad_output: Tensor, needs_grad: NeedsGrad, grad: Tensor, weights: Tensor, index: Index
) -> Derivatives:
    grad_weights = None
    if needs_grad[1]:
        grad_weights = grad_output * (grad - _dot_rows(grad, weights, index)) - grad * _dot_rows(
            grad_output, weights, index
        )
    return softmax_backward(grad_output, weights, index) if needs_grad[0] else None, grad_weights


def _softmax_backward_jvp(tangents: Derivatives, grad: Tensor, weights: Tensor, index: Index) -> Tensor | None:
    dgrad, dweights = tangents
    if dweights is not None:
        dweights = dweights * (grad - _dot_rows(grad, weights, index)) - weights * _dot_rows(dweights, grad, index)
    return add_optional(None if dgrad is None else softmax_backward(dgrad, weights, index), dweights)


product: Primitive = _make_primitive(operators.sparse_product, 2, _product_backward, _product_jvp, (0, 1))
move: Primitive = _make_primitive(operators.sparse_move, 1, _move_backward, _move_jvp)
collect: Primitive = _make_primitive(
    operators.sparse_collect, 1, _collect_backward, lambda tangents, *options: collect(*tangents, *options)
)
row_sum: Primitive = _make_primitive(
    operators.sparse_row_sum, 1, _row_sum_backward, lambda tangents, *options: row_sum(*tangents, *options)
)
row_max: Primitive = _make_primitive(operators.sparse_row_max, 1, _row_max_backward, _row_max_jvp, (0, -1))
outer: Primitive = _make_primitive(
    operators.sparse_outer, 3, _outer_backward, lambda tangents, *options: outer(*tangents, *options)
)
softmax: Primitive = _make_primitive(
    operators.sparse_softmax,
    1,
    lambda grad, _, weights, index: (softmax_backward(grad, weights, index),),
    lambda tangents, weights, index: softmax_backward(tangents[0], weights, index),
    (-1,),
)
softmax_backward: Primitive = _make_primitive(
    operators.sparse_softmax_backward, 2, _softmax_double_backward, _softmax_backward_jvp, (0, 1)
)
gather: Primitive = _make_primitive(
    operators.sparse_gather,
    2,
    lambda grad, _, *rest: (scatter_sum(grad, *rest), None),
    lambda tangents, *rest: gather(tangents[0], *rest),
    (1,),
)
scatter_sum: Primitive = _make_primitive(
    operators.sparse_scatter_sum,
    2,
    lambda grad, _, *rest: (gather(grad, *rest), None),
    lambda tangents, *rest: scatter_sum(tangents[0], *rest),
    (1,),
)
reached = operators.sparse_reached
winners = operators.OPERATORS[operators.sparse_winners]
