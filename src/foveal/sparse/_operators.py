"""The operators of block-sparse tensors. Exported programs store these schemas: new arguments go last, with defaults.

A matrix is its data and its index, as `_index` describes them. Each function allocates its result and leaves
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

from .._core.dispatch import KernelTable
from .._core.ops.operators import LIBRARY, define, vmap_by_loop
from .._runtime.lifetimes import own
from ._index import Matrix, Route, dense_shape, make_index, make_route, reach
from ._kernels.eager.indexing import reached
from ._passes import EAGER_ONLY, MOVING, SCATTERING, SUMMING, run, serve_from

OPERATORS: dict[Callable[..., Tensor], Any] = {}


def _operator(table: KernelTable) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Define an operator whose backends are in this table."""
    return lambda function: _register(serve_from(table, function), function)


def _register(function: Callable[..., Tensor], fake: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Define the function's operator, fake and `vmap` rule. List the operator in `OPERATORS`."""
    operator = OPERATORS[function] = define(fake, function)
    torch.library.register_fake(operator, fake, lib=LIBRARY)
    rule = vmap_by_loop(lambda *arguments: (operator(*arguments),))
    torch.library.register_vmap(operator, functools.partial(_unpack_single, rule), lib=LIBRARY)
    return function


def _unpack_single(rule: Callable[..., Any], *arguments: Any) -> tuple[Tensor, int]:
    (result,), (dim,) = rule(*arguments)
    return result, dim


def _allocate(like: Tensor, index: Sequence[Tensor], block: int) -> Matrix:
    return Matrix.of(like.new_empty((index[2].shape[0], block, block)), index)


@define
def sparse_index(mask: Tensor, count: int) -> list[Tensor]:
    """Return the index of a mask that has `count` blocks."""
    own(index := make_index(mask, count))
    return list(index)


@torch.library.register_fake(sparse_index, lib=LIBRARY)
def _(mask: Tensor, count: int) -> list[Tensor]:
    batch, rows, columns = dense_shape(mask, 1)
    shapes = mask.shape, (batch * rows + 1,), (count, 2), (batch * columns + 1,), (count, 2)
    return [mask.new_empty(shape, dtype=torch.int32) for shape in shapes]


@define
def sparse_route(sources: Tensor, count: int) -> list[Tensor]:
    own(route := make_route(sources, count))
    return list(route)


@torch.library.register_fake(sparse_route, lib=LIBRARY)
def _(sources: Tensor, count: int) -> list[Tensor]:
    return [sources.new_empty(length) for length in (sources.shape[0], sources.shape[0], count + 1)]


@_operator(SUMMING)
def sparse_product(
    left: Tensor,
    right: Tensor,
    left_index: Sequence[Tensor],
    right_index: Sequence[Tensor],
    index: Sequence[Tensor],
    batch: int,
    block: int,
) -> Tensor:
    """Multiply two matrices into one with `index` and `batch` entries. At least one of the three is sparse.

    Each of the three batches is repeated up to the longest of them, and the result is summed over its own repeats.
    """
    first, second = Matrix.of(left, left_index), Matrix.of(right, right_index)
    out = _allocate(left, index, block) if index else Matrix(left.new_empty((batch, first.shape[1], second.shape[2])))
    return run("product", out, first, second)


@_operator(MOVING)
def sparse_move(
    source: Tensor, source_index: Sequence[Tensor], index: Sequence[Tensor], source_block: int, block: int, fill: Number
) -> Tensor:
    """Copy a matrix to another index and block size, with `fill` where `source` has no block."""
    matrix = Matrix.of(source, source_index)
    return run(
        "move", _allocate(source, index, block) if index else Matrix(source.new_empty(matrix.shape)), matrix, fill
    )


@_operator(SUMMING)
def sparse_collect(values: Tensor, route: Sequence[Tensor], backwards: bool) -> Tensor:
    """Take blocks along a route, or with `backwards` sum them back along it."""
    count = route[2].shape[0] - 1 if backwards else route[0].shape[0]
    out = Matrix(values.new_empty((count, *values.shape[1:])))
    return run("pool" if backwards else "take", out, Matrix(values), Route(*route))


def _reduce_rows(operation: str, values: Tensor, index: Sequence[Tensor]) -> Tensor:
    matrix = Matrix.of(values, index)
    return run(operation, Matrix(values.new_empty(matrix.shape[:2])), matrix)


@_operator(SUMMING)
def sparse_row_sum(values: Tensor, index: Sequence[Tensor], block: int) -> Tensor:
    """Return the `[batch, rows]` sums of the rows."""
    return _reduce_rows("row_sum", values, index)


@_operator(SUMMING)
def sparse_row_max(values: Tensor, index: Sequence[Tensor], block: int) -> Tensor:
    """Return the `[batch, rows]` maxima of the rows."""
    return _reduce_rows("row_max", values, index)


@_operator(EAGER_ONLY)
def sparse_outer(
    values: Tensor | None, rows: Tensor | None, columns: Tensor | None, index: Sequence[Tensor], block: int
) -> Tensor:
    """Return `values[b, i, j] + rows[b, i] + columns[b, j]`, of which at least one is given."""
    like = next(term for term in (values, rows, columns) if term is not None)
    return run("outer", _allocate(like, index, block), values, rows, columns)


@_operator(SUMMING)
def sparse_softmax(values: Tensor, index: Sequence[Tensor]) -> Tensor:
    return run("softmax", _allocate(values, index, values.shape[-1]), Matrix.of(values, index))


@_operator(SUMMING)
def sparse_softmax_backward(grad: Tensor, weights: Tensor, index: Sequence[Tensor]) -> Tensor:
    out = _allocate(grad, index, grad.shape[-1])
    return run("softmax_backward", out, Matrix.of(grad, index), Matrix.of(weights, index))


@_operator(SUMMING)
def sparse_gather(
    source: Tensor,
    indices: Tensor,
    index: Sequence[Tensor],
    far_index: Sequence[Tensor],
    dim: int,
    checks: bool = False,
) -> Tensor:
    """Gather along `dim`, which is negative. `indices` and the result have `index`, and `source` has `far_index`.

    An index out of range is an error if `checks`, and otherwise reads 0.
    """
    block = source.shape[-1]
    where = reach(far_index[0], block, index[0], dim, checks)
    return run(
        "gather", _allocate(source, index, block), Matrix.of(source, far_index), Matrix.of(indices, index), where
    )


@_operator(SCATTERING)
def sparse_scatter_sum(
    source: Tensor,
    indices: Tensor,
    index: Sequence[Tensor],
    far_index: Sequence[Tensor],
    dim: int,
    checks: bool = False,
) -> Tensor:
    """Add up as the transpose of `sparse_gather`. `indices` and `source` have `index`, the result `far_index`."""
    block = source.shape[-1]
    out, where = _allocate(source, far_index, block), reach(far_index[0], block, index[0], dim, checks)
    return run("scatter_sum", out, Matrix.of(source, index), Matrix.of(indices, index), where)


@_operator(EAGER_ONLY)
def sparse_winners(indices: Tensor, index: Sequence[Tensor], far_index: Sequence[Tensor], dim: int) -> Tensor:
    """Mark the last of the elements that a scatter would write to each place."""
    out, block = Matrix.of(indices.new_empty(indices.shape, dtype=torch.bool), index), indices.shape[-1]
    return run(
        "winners", out, Matrix.of(indices, index), reach(far_index[0], block, index[0], dim), far_index[2].shape[0]
    )


@define
def sparse_reached(
    indices: Tensor, index: Sequence[Tensor], grid: Sequence[int], dim: int, checks: bool = False
) -> Tensor:
    """Return the mask of the blocks that the indices point into, in a layout of shape `grid`."""
    return reached(Matrix.of(indices, index), grid, dim, checks)


@torch.library.register_fake(sparse_reached, lib=LIBRARY)
def _(indices: Tensor, index: Sequence[Tensor], grid: Sequence[int], dim: int, checks: bool = False) -> Tensor:
    return indices.new_empty(grid, dtype=torch.bool)
