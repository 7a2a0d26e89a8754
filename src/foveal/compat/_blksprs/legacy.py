"""The functions of 1.4. They give plain tensors, take blocks below 16, and index along the last dimension alone.

`triton_block_size` is validated and has no effect.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ... import sparse
from ...sparse._builders import reached
from ...sparse._index import check_range
from . import algebra, conversion, indexing, layouts, rows
from . import small_blocks as small
from .checks import (
    SMALLEST,
    block_size,
    check_float,
    check_index,
    check_shape,
    grid_of,
    integer,
    integers,
    power_of_two,
)
from .operands import Pair, dense, layout_from, published
from .rows import detached
from .small_blocks import operand, shrunk


def _block(size: Any, hint: Any, name: str = "sparsity_block_size") -> int:
    block = power_of_two(name, size)
    if hint is not None and power_of_two("triton_block_size", hint) > block:
        raise ValueError(f"triton_block_size must be at most {name}, {block}, got {hint}")
    return block


def to_sparse(
    x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, triton_block_size: int | None = None
) -> Tensor:
    """The blocks of dense `x` that the layout names."""
    block = _block(sparsity_block_size, triton_block_size)
    if block < SMALLEST:
        return small.to_sparse(dense("x", x), sparsity_layout, block)
    return conversion.kept(x, sparsity_layout, block)


def to_dense(
    x: Tensor,
    sparsity_layout: Tensor,
    sparsity_block_size: int,
    fill_value: float = 0,
    triton_block_size: int | None = None,
) -> Tensor:
    """With `fill_value` in the absent blocks."""
    block = _block(sparsity_block_size, triton_block_size)
    if block < SMALLEST:
        return small.to_dense(*small.stored("x", x, "sparsity_layout", sparsity_layout, block), fill_value)
    return conversion.to_dense(x, sparsity_layout, block, fill_value)


def _blocks(before: Any, after: Any, hint: Any) -> tuple[int, int]:
    return _block(before, hint, "sparsity_block_size_from"), _block(after, hint, "sparsity_block_size_to")


def adapt_layout(
    x: Tensor,
    sparsity_layout_from: Tensor,
    sparsity_block_size_from: int,
    sparsity_block_size_to: int,
    preprocess_data: dict[str, Any] | None = None,
    triton_block_size: int | None = None,
) -> Tensor:
    """In blocks of another size: those of `preprocess_data["sparsity_layout_to"]`, or else those that are not all 0."""
    block, new_block = _blocks(sparsity_block_size_from, sparsity_block_size_to, triton_block_size)
    if preprocess_data is not None and not isinstance(preprocess_data, dict):
        raise ValueError(f"preprocess_data must be a dict or None, got {type(preprocess_data).__name__}")
    target = None if preprocess_data is None else preprocess_data.get("sparsity_layout_to")
    if min(block, new_block) < SMALLEST:
        matrix = small.rounded_up(x, sparsity_layout_from, block, new_block)
        return small.to_sparse(matrix, small.layout_of(matrix, new_block) if target is None else target, new_block)
    source = conversion.rounded_up(x, sparsity_layout_from, block_size(block), new_block)
    return conversion.adapted(source, new_block, target)[0]


def matmul(
    x: Tensor,
    sparsity_layout_x: Tensor,
    y: Tensor,
    sparsity_layout_y: Tensor,
    sparsity_layout_output: Tensor,
    sparsity_block_size: int,
    triton_block_size: int | None = None,
) -> Tensor:
    """`x @ y` at the blocks of the output layout. 1.4 knows no autocast."""
    block = _block(sparsity_block_size, triton_block_size)
    left = operand("x", x, "sparsity_layout_x", sparsity_layout_x, block)
    right = operand("y", y, "sparsity_layout_y", sparsity_layout_y, block)
    return shrunk(algebra.product(left, right, sparsity_layout_output, None, None, False), block)


def softmax(
    x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, triton_block_size: int | None = None
) -> Tensor:
    """Along rows, over the present blocks."""
    block = _block(sparsity_block_size, triton_block_size)
    scores = operand("x", x, "sparsity_layout", sparsity_layout, block, -math.inf)
    check_float("x", scores.values)
    return shrunk(scores.softmax().values, block)


def transpose(
    x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, triton_block_size: int | None = None
) -> Pair:
    """With rows and columns swapped."""
    block = _block(sparsity_block_size, triton_block_size)
    result = operand("x", x, "sparsity_layout", sparsity_layout, block).mT
    return shrunk(result.values, block), published(result.layout, sparsity_layout)


def exp(x: Tensor, sparsity_block_size: int, triton_block_size: int | None = None) -> Tensor:
    """Of the stored blocks."""
    block, values = _block(sparsity_block_size, triton_block_size), dense("x", x)
    check_shape("x", values.shape, (values.shape[0], block, block))
    check_float("x", values)
    return values.exp().contiguous()


def _grown(name: str, indices: Tensor, columns: int, block: int) -> tuple[Tensor, bool]:
    """The indices for blocks of at least 16 in a layout of `columns`, and whether operators must check their range."""
    checks = indexing.checks_range(name, indices, 2, columns * block)
    if checks and block < SMALLEST:  # Operators would take the margins for indices out of range.
        check_range(indices, columns * block)
    return small.grown_indices(indices, block), checks and block >= SMALLEST


def gather(
    src: Tensor,
    sparsity_layout_src: Tensor,
    idx: Tensor,
    sparsity_layout_idx: Tensor,
    sparsity_block_size: int,
    triton_block_size: int | None = None,
) -> Tensor:
    """`torch.gather` along rows, at the blocks of `idx`. Absent blocks read 0."""
    block = _block(sparsity_block_size, triton_block_size)
    source = operand("src", src, "sparsity_layout_src", sparsity_layout_src, block)
    indices, layout = small.stored("idx", idx, "sparsity_layout_idx", sparsity_layout_idx, block)
    check_index("idx", indices)
    indices, checks = _grown("idx", indices, source.layout.shape[2], block)
    return shrunk(indexing.gathered(source, 2, sparse.BlockSparse._of(indices, layout), checks), block)


def scatter_reduce(
    src: Tensor,
    sparsity_layout_src: Tensor,
    idx: Tensor,
    sparsity_layout_tgt: Tensor,
    sparsity_block_size: int,
    reduce_op: str = "sum",
    triton_block_size: int | None = None,
) -> Tensor:
    """Add `src` to zeros under the target layout, along rows, or with `"none"` write it there."""
    block = _block(sparsity_block_size, triton_block_size)
    source = operand("src", src, "sparsity_layout_src", sparsity_layout_src, block)
    target = layout_from("sparsity_layout_tgt", sparsity_layout_tgt)
    indices, checks = _grown("idx", indexing.indices_for(source, idx, block), target.shape[2], block)
    return shrunk(indexing.scattered(source, 2, indices, target, reduce_op, checks), block)


def scatter(
    src: Tensor,
    sparsity_layout_src: Tensor,
    idx: Tensor,
    sparsity_layout_tgt: Tensor,
    sparsity_block_size: int,
    triton_block_size: int | None = None,
) -> Tensor:
    """`scatter_reduce` with `"none"`."""
    return scatter_reduce(
        src, sparsity_layout_src, idx, sparsity_layout_tgt, sparsity_block_size, "none", triton_block_size
    )


def build_sparsity_layout(x: Tensor, sparsity_block_size: int, triton_block_size: int | None = None) -> Tensor:
    """The blocks of dense `x` that hold anything but 0."""
    block = _block(sparsity_block_size, triton_block_size)
    return small.layout_of(dense("x", x), block) if block < SMALLEST else layouts.build_sparsity_layout(x, block)


def build_sparsity_layout_adaption(
    x: Tensor,
    sparsity_layout_from: Tensor,
    sparsity_block_size_from: int,
    sparsity_block_size_to: int,
    triton_block_size: int | None = None,
) -> Tensor:
    """The blocks of another size in which compressed `x` holds anything but 0."""
    block, new_block = _blocks(sparsity_block_size_from, sparsity_block_size_to, triton_block_size)
    if min(block, new_block) < SMALLEST:
        return small.layout_of(small.rounded_up(x, sparsity_layout_from, block, new_block), new_block)
    return layouts.build_sparsity_layout_adaption(x, sparsity_layout_from, block, new_block)


def build_distribution_layout(
    indices: Tensor,
    sparsity_layout_indices: Tensor,
    size_target: Any,
    sparsity_block_size: int,
    triton_block_size: int | None = None,
) -> Tensor:
    """The blocks of a dense tensor of shape `size_target` that the indices point into, along rows."""
    block = _block(sparsity_block_size, triton_block_size)
    values, layout = small.stored("indices", indices, "sparsity_layout_indices", sparsity_layout_indices, block)
    batch, height, width = grid_of("size_target", integers("size_target", size_target, 3, 0), block)
    values, checks = _grown("indices", indexing.widened("indices", values), width, block)
    size = block_size(max(block, SMALLEST))
    return published(reached(sparse.BlockSparse._of(values, layout), 2, (batch, height * size, width * size), checks))


def repeat_interleave(
    x: Tensor, sparsity_layout: Tensor, repeats: int, sparsity_block_size: int, triton_block_size: int | None = None
) -> Pair:
    """As `Tensor.repeat_interleave` along the batch, without a gradient."""
    block = _block(sparsity_block_size, triton_block_size)
    source = operand("x", detached(x), "sparsity_layout", sparsity_layout, block)
    result = source.repeat_interleave(integer("repeats", repeats, 1))
    return shrunk(result.values, block), published(result.layout, sparsity_layout)


def row_wise_sum(
    x: Tensor,
    sparsity_layout: Tensor,
    sparsity_block_size: int,
    flag_slice_only: bool = False,
    triton_block_size: int | None = None,
) -> Pair:
    """In column 0 of one block for each block row that has any, or with the flag only that column."""
    block = _block(sparsity_block_size, triton_block_size)
    source = operand("x", detached(x), "sparsity_layout", sparsity_layout, block)
    return rows.reduced(source, True, block, flag_slice_only, source.dtype, 0)


def row_wise_max(
    x: Tensor,
    sparsity_layout: Tensor,
    sparsity_block_size: int,
    flag_slice_only: bool = False,
    triton_block_size: int | None = None,
) -> Pair:
    """Over the present blocks, stored as by `row_wise_sum`, but in float32 and beside -inf."""
    block = _block(sparsity_block_size, triton_block_size)
    source = operand("x", detached(x), "sparsity_layout", sparsity_layout, block, -math.inf)
    dtype = torch.promote_types(source.dtype, torch.float32)
    return rows.reduced(source, False, block, flag_slice_only, dtype, -math.inf)


def row_wise_add(
    x: Tensor, sparsity_layout_x: Tensor, y: Tensor, sparsity_block_size: int, triton_block_size: int | None = None
) -> Tensor:
    """`y` holds a number for each row, as `row_wise_sum` gives them."""
    block = _block(sparsity_block_size, triton_block_size)
    return rows.shifted(*small.stored("x", detached(x), "sparsity_layout_x", sparsity_layout_x, block), y, torch.add)


def row_wise_sub(
    x: Tensor, sparsity_layout_x: Tensor, y: Tensor, sparsity_block_size: int, triton_block_size: int | None = None
) -> Tensor:
    """`y` holds a number for each row, as `row_wise_sum` gives them."""
    block = _block(sparsity_block_size, triton_block_size)
    return rows.shifted(*small.stored("x", detached(x), "sparsity_layout_x", sparsity_layout_x, block), y, torch.sub)


def _outer(x: Any, y: Any, given: Any, block: int, subtracts: bool) -> Tensor:
    first, second, layout = rows.outer_operands(x, y, given, block)
    lines = small.grown_lines(first, block), small.grown_lines(rows.negated(second) if subtracts else second, block)
    return shrunk(rows.outer(*lines, layout, max(block, SMALLEST)), block)


def broadcast_add(
    x: Tensor, y: Tensor, sparsity_layout_output: Tensor, sparsity_block_size: int, triton_block_size: int | None = None
) -> Tensor:
    """`x[b, i] + y[b, j]` at the blocks of the layout."""
    return _outer(x, y, sparsity_layout_output, _block(sparsity_block_size, triton_block_size), False)


def broadcast_sub(
    x: Tensor, y: Tensor, sparsity_layout_output: Tensor, sparsity_block_size: int, triton_block_size: int | None = None
) -> Tensor:
    """`x[b, i] - y[b, j]` at the blocks of the layout."""
    return _outer(x, y, sparsity_layout_output, _block(sparsity_block_size, triton_block_size), True)
