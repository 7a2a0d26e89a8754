"""Gather and scatter."""

from __future__ import annotations

from typing import Any

import torch

from . import _autograd as ops
from ._checks import Shape, check_same, negative_dim
from ._conversion import values_at
from ._layout import as_layout, layout_shape
from ._stored import S, Stored, check_sparse


def checked_axis(index: Any, dim: Any, name: str, shape: Shape) -> int:
    """The negative axis along which `index` points into a tensor of this shape."""
    check_sparse("index", index)
    if index.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"index must be int32 or int64, got {index.dtype}")
    axis, own = negative_dim(dim, len(shape)), tuple(index.shape)
    if len(own) != len(shape) or any(own[at] > shape[at] for at in range(-len(own), 0) if at != axis):
        raise ValueError(
            f"index must have as many dimensions as {name} and be no larger except along dim {dim}, "
            f"got shapes {own} and {shape}"
        )
    return axis


def _check_with(x: Stored, index: Stored) -> None:
    check_same("device", "the tensor", x.device, "index", index.device)
    check_same("block size", "the tensor", x.block_size, "index", index.block_size)


def gather(x: S, dim: Any, index: Any) -> S:
    axis = checked_axis(index, dim, "the tensor", tuple(x.shape))
    _check_with(x, index)
    return x._of(ops.gather(x._values, index._values, index._index, x._index, axis, True), index._layout)


def scatter(x: S, dim: Any, index: Any, given: Any, sums: bool) -> S:
    block = x.block_size
    *batch, rows, columns = layout_shape("layout", given, block)
    shape = *batch, rows * block, columns * block
    axis = checked_axis(index, dim, "the result", shape)
    _check_with(x, index)
    check_same("device", "the tensor", x.device, "layout", given.device)
    check_same("shape", "the tensor", tuple(x.shape), "index", tuple(index.shape))
    layout = as_layout("layout", given)
    values, where = values_at(x, index._layout), (index._values, index._index, layout._index, axis)
    if not sums:  # One element reaches each place, so the sum is that element, and only it has a gradient.
        values = values.masked_fill(~ops.winners(*where), 0)
    return x._of(ops.scatter_sum(values, *where, True), layout)
