"""Products, softmax and transposition."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..._core.ops.checks import autocast
from ...sparse import BlockSparse
from ...sparse import _autograd as ops
from ...sparse._checks import check_alike, check_same
from .checks import block_size, check_flag, check_float, check_output
from .operands import Cache, Pair, Seen, compressed, layout_from, published
from .tensor import wrap


def check_factors(left: Any, right: Any) -> None:
    """Of two layouts' shapes."""
    if left[0] != right[0] or left[2] != right[1]:
        raise ValueError(
            "the batch dimensions of the two layouts must match, and so must their inner dimensions, "
            f"got shapes {tuple(left)} and {tuple(right)}"
        )


def product(x: BlockSparse, y: BlockSparse, given: Any, cache: Cache, seen: Seen, follows_autocast: bool) -> Tensor:
    """`sparse.matmul` without its checks, which these imply."""
    layout, left, right = layout_from("sparsity_layout_output", given, cache, seen), x.layout.shape, y.layout.shape
    first, second = autocast(x.values, y.values) if follows_autocast else (x.values, y.values)
    check_float("x", first)
    check_alike("x", first, "y", second)
    check_factors(left, right)
    check_output("sparsity_layout_output", layout.shape, (left[0], left[1], right[2]))
    check_same("device", "x", first.device, "sparsity_layout_output", layout.device)
    return ops.product(first, second, x._index, y._index, layout._index, left[0], x.block_size)


def matmul(
    x: Tensor,
    sparsity_layout_x: Tensor,
    y: Tensor,
    sparsity_layout_y: Tensor,
    sparsity_layout_output: Tensor,
    sparsity_block_size: int,
    layout_cache: Cache = None,
) -> Tensor:
    """`x @ y` at the blocks of the output layout."""
    block = block_size(sparsity_block_size)
    seen: Seen = {}
    left = compressed("x", x, "sparsity_layout_x", sparsity_layout_x, block, layout_cache, seen)
    right = compressed("y", y, "sparsity_layout_y", sparsity_layout_y, block, layout_cache, seen)
    return wrap(product(left, right, sparsity_layout_output, layout_cache, seen, True))


def softmax(
    x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, flag_fused: bool = True, layout_cache: Cache = None
) -> Tensor:
    """Along rows, over the present blocks. `flag_fused` has no effect."""
    check_flag("flag_fused", flag_fused)
    return softmax_fused(x, sparsity_layout, sparsity_block_size, layout_cache)


def softmax_fused(x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, layout_cache: Cache = None) -> Tensor:
    """Along rows, over the present blocks."""
    scores = compressed("x", x, "sparsity_layout", sparsity_layout, block_size(sparsity_block_size), layout_cache)
    check_float("x", scores.values)
    return wrap(ops.softmax(scores.values, scores._index))


def transpose(x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, layout_cache: Cache = None) -> Pair:
    """With rows and columns swapped."""
    result = compressed("x", x, "sparsity_layout", sparsity_layout, block_size(sparsity_block_size), layout_cache).mT
    return wrap(result.values), published(result.layout, sparsity_layout)
