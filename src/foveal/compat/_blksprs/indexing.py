"""Gather and scatter. Before 2.6, an index out of range reads 0 or is dropped."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from ...sparse import BlockSparse, Layout
from ...sparse import _autograd as ops
from ...sparse._builders import reached
from ...sparse._checks import check_room, check_same
from .checks import FLOATS, INDICES, axis_of, block_size, check_blocks, check_index, check_whole, grid_of, integers
from .operands import Cache, Seen, compressed, dense, layout_from, published
from .switches import generation, switches
from .tensor import wrap
from .values import check_indices, is_read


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


def gathered(source: BlockSparse, axis: int, index: BlockSparse, checks: bool) -> Tensor:
    _check_reach(index.layout, "sparsity_layout_src", source.layout, axis)
    return ops.gather(source.values, index.values, index._index, source._index, axis - 3, checks)


def scattered(source: BlockSparse, axis: int, idx: Tensor, target: Layout, reduce_op: Any, checks: bool) -> Tensor:
    """`idx` has the layout of `source`."""
    if reduce_op not in ("sum", "none"):
        raise ValueError(f"reduce_op must be 'sum' or 'none', got {reduce_op!r}")
    _check_reach(source.layout, "sparsity_layout_tgt", target, axis)
    check_room(target._grid, source.block_size)
    where = idx, source._index, target._index, axis - 3
    if reduce_op == "sum":
        if generation.is_newest and source.dtype not in (*FLOATS, *INDICES):
            raise ValueError(f"reduce_op 'sum' does not support {source.dtype}: src must be a float, int32 or int64")
        return ops.scatter_sum(source.values, *where, checks)
    values = ops.scatter_sum(source.values.masked_fill(~ops.winners(*where), 0), *where, checks)
    if values.requires_grad and not torch.compiler.is_compiling():
        values.register_hook(_refuse_gradient)
    return values


def indices_for(source: BlockSparse, idx: Any, block: int) -> Tensor:
    indices = dense("idx", idx)
    check_blocks("idx", indices, source.layout.count, block)
    check_index("idx", indices)
    check_same("device", "src", source.device, "idx", indices.device)
    return indices


def checks_range(name: str, indices: Tensor, axis: int, size: int) -> bool:
    """2.6 refuses an index out of range. Returns whether operators must check too, where the host could not look."""
    if not (generation.is_newest and switches.validates):
        return False
    check_indices(name, indices, axis, size)
    return not is_read(indices)


def widened(name: str, indices: Tensor) -> Tensor:
    """Integers of any width, as int32 or int64."""
    check_whole(name, indices)
    return indices if indices.dtype in INDICES else indices.long()


def _length(layout: Layout, axis: int, block: int) -> int:
    return layout.shape[axis] * (block if axis else 1)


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
    block, axis = block_size(sparsity_block_size), axis_of(dim)
    seen: Seen = {}
    source = compressed("src", src, "sparsity_layout_src", sparsity_layout_src, block, layout_cache, seen)
    index = compressed("idx", idx, "sparsity_layout_idx", sparsity_layout_idx, block, layout_cache, seen)
    check_index("idx", index.values)
    checks = checks_range("idx", index.values, axis, _length(source.layout, axis, block))
    return wrap(gathered(source, axis, index, checks))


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
    block, axis = block_size(sparsity_block_size), axis_of(dim)
    seen: Seen = {}
    source = compressed("src", src, "sparsity_layout_src", sparsity_layout_src, block, layout_cache, seen)
    indices = indices_for(source, idx, block)
    target = layout_from("sparsity_layout_tgt", sparsity_layout_tgt, layout_cache, seen)
    checks = checks_range("idx", indices, axis, _length(target, axis, block))
    return wrap(scattered(source, axis, indices, target, reduce_op, checks))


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


def build_distribution_layout(
    indices: Tensor, sparsity_layout_indices: Tensor, dim: int, size_target: Any, sparsity_block_size: int
) -> Tensor:
    """The blocks of a dense tensor of shape `size_target` that the indices point into."""
    block, axis = block_size(sparsity_block_size), axis_of(dim)
    shape = integers("size_target", size_target, 3, 0)
    grid_of("size_target", shape, block)
    index = compressed("indices", indices, "sparsity_layout_indices", sparsity_layout_indices, block)
    index = BlockSparse._of(widened("indices", index.values), index.layout)
    return published(reached(index, axis, shape, checks_range("indices", index.values, axis, shape[axis])))
