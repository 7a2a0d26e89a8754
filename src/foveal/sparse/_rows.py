"""Operations along rows and columns."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._core.ops.primitives import Primitive
from . import _autograd as ops
from ._checks import block_size_for, broadcast, check_alike, check_dense, check_float, check_same, negative_dim
from ._conversion import to_dense, widened
from ._index import transposed
from ._layout import Layout, as_layout, layout_shape
from ._stored import S, Stored


def _along(x: Stored, dim: Any) -> tuple[int, Tensor, tuple[Tensor, ...]]:
    """The negative axis, and the values and index of a matrix whose rows run along it."""
    check_float("the tensor", x.dtype)
    axis = negative_dim(dim, x.ndim)
    if axis < -2:
        raise ValueError(f"dim must be one of the last two axes of shape {tuple(x.shape)}, got {dim}")
    return (axis, x._values, x._index) if axis == -1 else (axis, x._values.mT, transposed(x._index))


def softmax(x: S, dim: Any) -> S:
    axis, values, index = _along(x, dim)
    weights = ops.softmax(values, index)
    return x._of(weights if axis == -1 else weights.mT.contiguous(), x._layout)


def reduced(reduce: Primitive, x: Stored, dim: Any, keepdim: bool) -> Tensor:
    axis, values, index = _along(x, dim)
    flat = reduce(values, index, x.block_size)
    result = flat.view(*x._batch, flat.shape[1])
    return result.unsqueeze(axis) if keepdim else result


def per_entry(numbers: Tensor, layout: Layout, length: int) -> Tensor:
    """`[batch, length]`, from what broadcasts to the layout's batch and that length."""
    batch = layout._grid[:-2]
    return numbers.expand(*batch, length).reshape(math.prod(batch), length)


def outer_sum(kind: type[S], rows: Any, columns: Any, given: Any, subtracts: bool) -> S:
    check_dense("rows", rows, 1)
    check_dense("columns", columns, 1)
    check_alike("rows", rows, "columns", columns)
    grid = layout_shape("layout", given)
    check_same("device", "rows", rows.device, "layout", given.device)
    height, width = rows.shape[-1], columns.shape[-1]
    block = block_size_for("layout", grid, height, width, what="rows and columns")
    batch = broadcast("rows", tuple(rows.shape[:-1]), "columns", tuple(columns.shape[:-1]))
    layout = widened(as_layout("layout", given), broadcast("the operands", batch, "layout", grid[:-2]))
    terms = per_entry(rows, layout, height), per_entry(-columns if subtracts else columns, layout, width)
    return kind._of(ops.outer(None, *terms, layout._index, block), layout)


def _stacked(layout: Layout) -> Layout:
    """The block rows that hold a block, as one matrix. Its blocks keep their order."""
    lines = layout.mask.reshape(math.prod(layout._grid[:-1]), layout._grid[-1])
    present = Layout(lines.any(-1)[None])
    return Layout._counted(lines[present._index[2][:, 0]], layout.count)


def map_rows(x: S, function: Callable[[Tensor], Tensor]) -> S:
    layout, block = x._layout, x.block_size
    stacked = layout._recall("stacked", lambda: _stacked(layout))
    rows = to_dense(Stored._of(x._values, stacked))
    result = function(rows)
    check_dense("the function's result", result)
    if result.ndim != 2 or result.shape != rows.shape:
        raise ValueError(f"the function must keep the shape {tuple(rows.shape)} of the rows, got {tuple(result.shape)}")
    check_same("device", "the tensor", x.device, "the function's result", result.device)
    return x._of(ops.move(result[None], (), stacked._index, block, block, 0), layout)
