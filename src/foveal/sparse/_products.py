"""Matrix products and linear layers."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from .._core.ops.checks import autocast
from . import _autograd as ops
from ._checks import Shape, block_size_for, broadcast, check_alike, check_dense, check_float, check_same, padded
from ._conversion import flat, full_beside, unflat, widened
from ._index import MOST_CELLS
from ._layout import Layout, as_layout, layout_shape, product_of
from ._rearranging import expanded
from ._rows import per_entry
from ._stored import S, Stored, check_sparse, data_of


def _repeats_whole(own: Shape, batch: Shape) -> bool:
    """Whether it broadcasts only along leading axes, which kernels do without a copy."""
    sizes = padded(own, len(batch))
    for axis in range(len(batch)):
        if sizes[axis] != 1:
            return sizes[axis:] == batch[axis:]
    return True


def _factor(operand: Any, data: Tensor, own: Shape, batch: Shape) -> tuple[Tensor, tuple[Tensor, ...]]:
    """As the operator takes it."""
    is_ready = _repeats_whole(own, batch)
    if not isinstance(operand, Stored):
        return flat(data if is_ready else data.expand(*batch, *data.shape[-2:])), ()
    if is_ready:
        return data, operand._index
    copied = expanded(Stored._of(data, operand._layout), widened(operand._layout, batch))
    return copied._values, copied._index


def matmul(kind: type[S], left: Any, right: Any, at: Any, is_dense: bool = False) -> S | Tensor:
    first, second = autocast(data_of("left", left, 1), data_of("right", right, 1))
    check_alike("left", first, "right", second)
    check_float("left and right", first.dtype)
    is_left_sparse, is_right_sparse = isinstance(left, Stored), isinstance(right, Stored)
    if at is None and not (is_left_sparse or is_right_sparse):
        raise ValueError("a product of two dense tensors needs a layout, as at=")
    if at is not None and is_dense:
        raise ValueError("at= asks for a sparse result and dense=True for a dense one; pass one of them")
    left_shape, right_shape = tuple(left.shape), tuple(right.shape)
    if left_shape[-1] != right_shape[-2:][0]:
        raise ValueError(f"left's columns must be right's rows, got shapes {left_shape} and {right_shape}")
    if at is None and len(left_shape) == 1:
        return matmul(kind, left[None], right, None).squeeze(-2)  # type: ignore[attr-defined, union-attr]
    if at is None and len(right_shape) == 1:
        return matmul(kind, left, right[:, None], None).squeeze(-1)  # type: ignore[attr-defined, union-attr]
    if min(len(left_shape), len(right_shape)) == 1:
        raise ValueError(f"a product at a layout needs two matrices, got shapes {left_shape} and {right_shape}")
    if max(*left_shape[-2:], right_shape[-1]) > MOST_CELLS:
        raise ValueError(f"a side has at most {MOST_CELLS} elements, got shapes {left_shape} and {right_shape}")
    if is_left_sparse and is_right_sparse:
        check_same("block size", "left", left.block_size, "right", right.block_size)
    left_batch, right_batch = left_shape[:-2], right_shape[:-2]
    batch = broadcast("left", left_batch, "right", right_batch)
    block, layout = left.block_size if is_left_sparse else right.block_size if is_right_sparse else 0, None
    if at is not None:
        grid = layout_shape("at", at)
        check_same("device", "left", first.device, "at", at.device)
        own = block_size_for("at", grid, left_shape[-2], right_shape[-1])
        if block != 0 and 0 not in grid[-2:]:
            check_same("block size", "the sparse operand", block, f"at, of shape {grid},", own)
        block, batch = block or own, broadcast("the operands", batch, "at", grid[:-2])
        layout = widened(as_layout("at", at), batch)
    elif is_left_sparse and is_right_sparse and not is_dense:
        layout = product_of("exact", left._layout, right._layout)  # PyTorch 2.11 cannot compile `@` here.
    first, left_index = _factor(left, first, left_batch, batch)
    second, right_index = _factor(right, second, right_batch, batch)
    index = () if layout is None else layout._index
    result = ops.product(first, second, left_index, right_index, index, math.prod(batch), block)
    return unflat(result, batch) if layout is None else kind._of(result, layout)


def _striped(layout: Layout, columns: int) -> Layout:
    """Whole block rows where the layout has any block."""
    return Layout(layout.mask.any(-1, keepdim=True).expand(*layout._grid[:-1], columns))


def linear(x: S, weight: Any, bias: Any) -> S:
    check_sparse("x", x)
    check_dense("weight", weight, 2)
    layout, block = x._layout, x.block_size
    if weight.ndim != 2 or weight.shape[1] != x.shape[-1] or weight.shape[0] % block != 0:
        raise ValueError(
            f"weight must be [features divisible by {block}, {x.shape[-1]}] for x of shape {tuple(x.shape)}, "
            f"got shape {tuple(weight.shape)}"
        )
    values, weight = autocast(x._values, weight)
    check_alike("x", values, "weight", weight)
    grid = *layout._grid[:-1], weight.shape[0] // block
    if bias is None:
        at = layout._recall("striped", lambda: _striped(layout, grid[-1]), None, grid[-1:])
        return matmul(type(x), x._of(values, layout), weight.mT, at)  # type: ignore[return-value]
    return _with_bias(type(x), x, weight, bias)


def linear_by_sparse(x: Any, weight: Any, bias: Any) -> Any:
    """`x` may be dense, and then so is the result."""
    if weight.ndim != 2:
        raise ValueError(f"weight must be a matrix, got shape {tuple(weight.shape)}")
    return matmul(type(weight), x, weight.mT, None) if bias is None else _with_bias(type(weight), x, weight, bias)


def _with_bias(kind: type[S], x: Any, weight: Any, bias: Any) -> Any:
    """A sparse result has every block."""
    check_dense("bias", bias)
    (data, bias), features = autocast(data_of("x", x, 1), bias), weight.shape[0]
    check_alike("x", data, "bias", bias)
    if tuple(bias.shape) != (features,):
        raise ValueError(
            f"bias must have shape {(features,)} for weight of {tuple(weight.shape)}, got {tuple(bias.shape)}"
        )
    if not isinstance(x, Stored):
        return matmul(kind, x, weight.mT, None) + bias
    at = full_beside(x._layout, (*x._layout._grid[:-1], features // x.block_size))
    product: Any = matmul(kind, x, weight.mT, at)
    return kind._of(ops.outer(product._values, None, per_entry(bias, at, features), at._index, x.block_size), at)
