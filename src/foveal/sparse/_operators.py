"""The operators of block-sparse tensors. Exported programs store these schemas: new arguments go last, with defaults.

A matrix is its data and its index, as `planning.sparse` describes them. Each function allocates its result and leaves
the rest to a backend, which passes over fake tensors, so it is its own fake implementation too. `block` is the block
size, which derivatives need even where the values show it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.types import Number

from .._core.ops.operators import LIBRARY, define, one_by_one
from ._index import Matrix, Route, dense_shape, make_index, make_route, reach
from ._kernels.eager.indexing import reached
from ._passes import run

OPERATORS: dict[Callable[..., Tensor], Any] = {}


def _operator(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    operator = OPERATORS[function] = define(function)
    torch.library.register_fake(operator, function, lib=LIBRARY)
    rule = one_by_one(lambda *arguments: (operator(*arguments),))
    torch.library.register_vmap(operator, functools.partial(_only, rule), lib=LIBRARY)
    return function


def _only(rule: Callable[..., Any], *arguments: Any) -> tuple[Tensor, int]:
    (result,), (dim,) = rule(*arguments)
    return result, dim


def _new(like: Tensor, index: Sequence[Tensor], block: int) -> Matrix:
    return Matrix.of(like.new_empty((index[2].shape[0], block, block)), index)


@define
def sparse_index(mask: Tensor, count: int) -> list[Tensor]:
    return list(make_index(mask, count))


@torch.library.register_fake(sparse_index, lib=LIBRARY)
def _(mask: Tensor, count: int) -> list[Tensor]:
    batch, rows, columns = dense_shape(mask, 1)
    shapes = mask.shape, (batch * rows + 1,), (count, 2), (batch * columns + 1,), (count, 2)
    return [mask.new_empty(shape, dtype=torch.int32) for shape in shapes]


@define
def sparse_route(sources: Tensor, count: int) -> list[Tensor]:
    return list(make_route(sources, count))


@torch.library.register_fake(sparse_route, lib=LIBRARY)
def _(sources: Tensor, count: int) -> list[Tensor]:
    return [sources.new_empty(length) for length in (sources.shape[0], sources.shape[0], count + 1)]


@_operator
def sparse_product(
    left: Tensor,
    right: Tensor,
    left_index: Sequence[Tensor],
    right_index: Sequence[Tensor],
    index: Sequence[Tensor],
    batch: int,
    block: int,
) -> Tensor:
    """The result has `index` and `batch` entries. Each of the three batches is repeated up to the longest of them, and
    the result is summed over its own repeats. At least one of the three is sparse.
    """
    first, second = Matrix.of(left, left_index), Matrix.of(right, right_index)
    out = _new(left, index, block) if index else Matrix(left.new_empty((batch, first.shape[1], second.shape[2])))
    return run("product", out, first, second)


@_operator
def sparse_move(
    source: Tensor, source_index: Sequence[Tensor], index: Sequence[Tensor], source_block: int, block: int, fill: Number
) -> Tensor:
    """The same matrix under another index and block size, with `fill` where `source` has no block."""
    matrix = Matrix.of(source, source_index)
    return run("move", _new(source, index, block) if index else Matrix(source.new_empty(matrix.shape)), matrix, fill)


@_operator
def sparse_collect(values: Tensor, route: Sequence[Tensor], backwards: bool) -> Tensor:
    """Blocks taken along a route, or summed back along it."""
    count = route[2].shape[0] - 1 if backwards else route[0].shape[0]
    out = Matrix(values.new_empty((count, *values.shape[1:])))
    return run("pool" if backwards else "take", out, Matrix(values), Route(*route))


def _per_row(operation: str, values: Tensor, index: Sequence[Tensor]) -> Tensor:
    matrix = Matrix.of(values, index)
    return run(operation, Matrix(values.new_empty(matrix.shape[:2])), matrix)


@_operator
def sparse_row_sum(values: Tensor, index: Sequence[Tensor], block: int) -> Tensor:
    """`[batch, rows]`"""
    return _per_row("row_sum", values, index)


@_operator
def sparse_row_max(values: Tensor, index: Sequence[Tensor], block: int) -> Tensor:
    return _per_row("row_max", values, index)


@_operator
def sparse_outer(
    values: Tensor | None, rows: Tensor | None, columns: Tensor | None, index: Sequence[Tensor], block: int
) -> Tensor:
    """`values[b, i, j] + rows[b, i] + columns[b, j]`, of which at least one is given."""
    like = next(term for term in (values, rows, columns) if term is not None)
    return run("outer", _new(like, index, block), values, rows, columns)


@_operator
def sparse_softmax(values: Tensor, index: Sequence[Tensor]) -> Tensor:
    return run("softmax", _new(values, index, values.shape[-1]), Matrix.of(values, index))


@_operator
def sparse_softmax_backward(grad: Tensor, weights: Tensor, index: Sequence[Tensor]) -> Tensor:
    out = _new(grad, index, grad.shape[-1])
    return run("softmax_backward", out, Matrix.of(grad, index), Matrix.of(weights, index))


@_operator
def sparse_gather(
    source: Tensor,
    indices: Tensor,
    index: Sequence[Tensor],
    far_index: Sequence[Tensor],
    dim: int,
    checks: bool = False,
) -> Tensor:
    """`indices` and the result have `index`, and `source` has `far_index`. `dim` is negative.

    An index out of range is an error if `checks`, and otherwise reads 0.
    """
    block = source.shape[-1]
    where = reach(far_index[0], block, index[0], dim, checks)
    return run("gather", _new(source, index, block), Matrix.of(source, far_index), Matrix.of(indices, index), where)


@_operator
def sparse_scatter_sum(
    source: Tensor,
    indices: Tensor,
    index: Sequence[Tensor],
    far_index: Sequence[Tensor],
    dim: int,
    checks: bool = False,
) -> Tensor:
    """The transpose of `sparse_gather`: `indices` and `source` have `index`, and the result has `far_index`."""
    block = source.shape[-1]
    out, where = _new(source, far_index, block), reach(far_index[0], block, index[0], dim, checks)
    return run("scatter_sum", out, Matrix.of(source, index), Matrix.of(indices, index), where)


@_operator
def sparse_winners(indices: Tensor, index: Sequence[Tensor], far_index: Sequence[Tensor], dim: int) -> Tensor:
    """Of the elements that a scatter would write to one place, the last."""
    out, block = Matrix.of(indices.new_empty(indices.shape, dtype=torch.bool), index), indices.shape[-1]
    return run(
        "winners", out, Matrix.of(indices, index), reach(far_index[0], block, index[0], dim), far_index[2].shape[0]
    )


@define
def sparse_reached(
    indices: Tensor, index: Sequence[Tensor], grid: Sequence[int], dim: int, checks: bool = False
) -> Tensor:
    """The mask of the blocks that the indices point into, in a layout of shape `grid`."""
    return reached(Matrix.of(indices, index), grid, dim, checks)


@torch.library.register_fake(sparse_reached, lib=LIBRARY)
def _(indices: Tensor, index: Sequence[Tensor], grid: Sequence[int], dim: int, checks: bool = False) -> Tensor:
    return indices.new_empty(grid, dtype=torch.bool)
