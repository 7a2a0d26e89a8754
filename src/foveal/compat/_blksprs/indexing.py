"""Gather and scatter. `is_strict` marks 2.6, which refuses an index or `dim` that is out of range."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from ... import sparse
from ...ops import sparse_autograd as ops
from ...sparse import BlockSparse, Layout
from ...sparse._checks import check_room, check_same
from .checks import axis_of, block_size, check_blocks, check_index, grid_of, integers
from .memo import outlier
from .operands import Cache, compressed, dense, layout_from, published
from .tensor import wrap


def _refuse_gradient(_: Tensor) -> NoReturn:
    raise ValueError("a scatter with reduce_op 'none' has no gradient; use reduce_op='sum'")


def _check_reach(index: Layout, far_name: str, far: Layout, axis: int) -> None:
    own, other = index.shape, far.shape
    if (own[0] > other[0] and axis != 0) or (own[1] > other[1] and axis != 1) or (own[2] > other[2] and axis != 2):
        raise ValueError(
            f"the layout of idx must be no larger than {far_name} except along dimension {axis}, "
            f"got shapes {tuple(own)} and {tuple(other)}"
        )
    check_same("device", "idx", index.device, far_name, far.device)


def gathered(source: BlockSparse, axis: int, index: BlockSparse) -> Tensor:
    _check_reach(index.layout, "sparsity_layout_src", source.layout, axis)
    return ops.gather(source.values, index.values, index._index, source._index, axis - 3)


def scattered(source: BlockSparse, axis: int, idx: Tensor, target: Layout, reduce_op: Any) -> Tensor:
    """`idx` has the layout of `source`."""
    if reduce_op not in ("sum", "none"):
        raise ValueError(f"reduce_op must be 'sum' or 'none', got {reduce_op!r}")
    _check_reach(source.layout, "sparsity_layout_tgt", target, axis)
    check_room(target._grid, source.block_size)
    where = idx, source._index, target._index, axis - 3
    if reduce_op == "sum":
        return ops.scatter_sum(source.values, *where)
    values = ops.scatter_sum(source.values.masked_fill(~ops.winners(*where), 0), *where)
    if values.requires_grad and not torch.compiler.is_compiling():
        values.register_hook(_refuse_gradient)
    return values


def indices_for(source: BlockSparse, idx: Any, block: int) -> Tensor:
    indices = dense("idx", idx)
    check_blocks("idx", indices, source.layout.count, block)
    check_index("idx", indices)
    check_same("device", "src", source.device, "idx", indices.device)
    return indices


def _check_range(name: str, indices: Tensor, axis: int, size: int) -> None:
    if (found := outlier(indices, size - 1)) is not None:
        raise IndexError(f"{name} holds {found}, which is out of range for dimension {axis} of size {size}")


def _length(layout: Layout, axis: int, block: int) -> int:
    return layout.shape[axis] * (block if axis else 1)


def distribution(is_strict: bool) -> dict[str, Callable[..., Any]]:
    def gather(
        src: Tensor,
        sparsity_layout_src: Tensor,
        dim: int,
        idx: Tensor,
        sparsity_layout_idx: Tensor,
        sparsity_block_size: int,
        layout_cache: Cache = None,
    ) -> Tensor:
        """`torch.gather` at the blocks of `idx`. Absent blocks read 0."""
        block, axis = block_size(sparsity_block_size), axis_of(dim, is_strict)
        source = compressed("src", src, "sparsity_layout_src", sparsity_layout_src, block, layout_cache)
        index = compressed("idx", idx, "sparsity_layout_idx", sparsity_layout_idx, block, layout_cache)
        check_index("idx", index.values)
        if is_strict:
            _check_range("idx", idx, axis, _length(source.layout, axis, block))
        return wrap(gathered(source, axis, index))

    def scatter_reduce(
        src: Tensor,
        sparsity_layout_src: Tensor,
        dim: int,
        idx: Tensor,
        sparsity_layout_tgt: Tensor,
        sparsity_block_size: int,
        reduce_op: str = "sum",
        layout_cache: Cache = None,
    ) -> Tensor:
        """Add `src` to zeros under the target layout, or with `"none"` write it there."""
        block, axis = block_size(sparsity_block_size), axis_of(dim, is_strict)
        source = compressed("src", src, "sparsity_layout_src", sparsity_layout_src, block, layout_cache)
        indices = indices_for(source, idx, block)
        target = layout_from("sparsity_layout_tgt", sparsity_layout_tgt, layout_cache)
        if is_strict:
            _check_range("idx", idx, axis, _length(target, axis, block))
        return wrap(scattered(source, axis, indices, target, reduce_op))

    def scatter(
        src: Tensor,
        sparsity_layout_src: Tensor,
        dim: int,
        idx: Tensor,
        sparsity_layout_tgt: Tensor,
        sparsity_block_size: int,
        layout_cache: Cache = None,
    ) -> Tensor:
        """`scatter_reduce` with `"none"`."""
        return scatter_reduce(
            src, sparsity_layout_src, dim, idx, sparsity_layout_tgt, sparsity_block_size, "none", layout_cache
        )

    return {"gather": gather, "scatter": scatter, "scatter_reduce": scatter_reduce}


def distribution_layout(is_strict: bool) -> dict[str, Callable[..., Any]]:
    def build_distribution_layout(
        indices: Tensor, sparsity_layout_indices: Tensor, dim: int, size_target: Any, sparsity_block_size: int
    ) -> Tensor:
        """The blocks of a dense tensor of shape `size_target` that the indices point into."""
        block, axis = block_size(sparsity_block_size), axis_of(dim, is_strict)
        shape = integers("size_target", size_target, 3, 0)
        grid_of("size_target", shape, block)
        index = compressed("indices", indices, "sparsity_layout_indices", sparsity_layout_indices, block)
        check_index("indices", index.values)
        if is_strict:
            _check_range("indices", indices, axis, shape[axis])
        return published(sparse.reached_layout(index, axis, shape))

    return {"build_distribution_layout": build_distribution_layout}
