"""`layouting`: builders of layouts, and of causal masks."""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch import Tensor

from ... import sparse
from .algebra import check_factors
from .checks import block_size, check_axes, check_shape, check_whole, integer
from .conversion import block_sizes, rounded_up
from .operands import Pair, dense, layout_from, published
from .tensor import plain, wrap
from .values import outlier


def build_sparsity_layout(x: Tensor, sparsity_block_size: int) -> Tensor:
    """The blocks of dense `x` that hold anything but 0."""
    return published(sparse.layout_of(dense("x", x), block_size(sparsity_block_size)))


def build_sparsity_layout_full(x: Tensor, sparsity_block_size: int) -> Tensor:
    """Every block of dense `x`."""
    data = dense("x", x)
    return published(sparse.full_layout(data.shape, block_size(sparsity_block_size), device=data.device))


def build_sparsity_layout_adaption(
    x: Tensor, sparsity_layout_from: Tensor, sparsity_block_size_from: int, sparsity_block_size_to: int
) -> Tensor:
    """The blocks of another size in which compressed `x` holds anything but 0."""
    block, new_block = block_sizes(sparsity_block_size_from, sparsity_block_size_to)
    return published(sparse.layout_of(rounded_up(x, sparsity_layout_from, block, new_block), new_block))


def _product(first: Any, second: Any, rule: Literal["exact", "both", "either"]) -> Tensor:
    left, right = layout_from("sparsity_layout_x", first), layout_from("sparsity_layout_y", second)
    check_factors(left.shape, right.shape)
    return published(sparse.product_layout(left, right, rule))


def build_sparsity_layout_matmul(sparsity_layout_x: Tensor, sparsity_layout_y: Tensor) -> Tensor:
    """The blocks that the product can fill."""
    return _product(sparsity_layout_x, sparsity_layout_y, "exact")


def build_sparsity_layout_matmul_fast(sparsity_layout_x: Tensor, sparsity_layout_y: Tensor) -> Tensor:
    """Where both the left layout's row and the right one's column hold a block."""
    return _product(sparsity_layout_x, sparsity_layout_y, "both")


def build_sparsity_layout_matmul_outer(sparsity_layout_x: Tensor, sparsity_layout_y: Tensor) -> Tensor:
    """Where the left layout's row or the right one's column holds a block."""
    return _product(sparsity_layout_x, sparsity_layout_y, "either")


def lengths_from(name: str, given: Any) -> Tensor:
    if isinstance(given, (tuple, list)):
        return torch.tensor([integer(name, length, 0) for length in given], dtype=torch.int64)
    lengths = plain(given)
    check_axes(name, lengths, 1)
    check_whole(name, lengths)
    return lengths


def lengths_within(name: str, given: Any, batch: int, tokens: int, device: torch.device) -> Tensor:
    lengths = lengths_from(name, given)
    check_shape(name, lengths.shape, (batch,))
    if (found := outlier(lengths, tokens)) is not None:
        raise ValueError(f"{name} must be from 0 to the {tokens} tokens, got {found}")
    return lengths.to(device, torch.int32 if lengths.dtype == torch.int32 else torch.int64)


def _causal_layout(lengths: Any, size: Any, window: int | None) -> Tensor:
    return published(sparse.causal_layout(lengths_from("valid_lengths", lengths), block_size(size), window))


def _causal_mask(given_lengths: Any, given: Any, size: Any, window: int | None) -> Pair:
    layout, block = layout_from("attention_layout", given), block_size(size)
    batch, rows, columns = layout.shape
    lengths = lengths_within("valid_lengths", given_lengths, batch, rows * block, layout.device)
    row, ends = torch.arange(rows, device=layout.device)[:, None], lengths[:, None, None]
    behind = row - torch.arange(columns, device=layout.device)
    edges = (behind == 0) | ((row == ends // block) & (ends % block != 0))
    if window is not None:
        outermost = min(-(-(window - 1) // block), rows + 1)
        edges = edges | (behind == outermost) | (behind == max(outermost - 1, 0))
    mask = sparse.causal_mask(lengths, edges & layout.mask, block, window)
    return wrap(mask.values), published(mask.layout)


def build_causal_self_attention_layout(valid_lengths: Any, sparsity_block_size: int) -> Tensor:
    """The lower triangle of blocks, as far as each sequence reaches."""
    return _causal_layout(valid_lengths, sparsity_block_size, None)


def build_causal_self_attention_mask(valid_lengths: Any, attention_layout: Tensor, sparsity_block_size: int) -> Pair:
    """True for later keys and for padding, on the diagonal and in a block row that is partly filled."""
    return _causal_mask(valid_lengths, attention_layout, sparsity_block_size, None)


def build_causal_window_self_attention_layout(valid_lengths: Any, sparsity_block_size: int, window_size: int) -> Tensor:
    """The blocks that hold a pair with `0 <= i - j < window_size`, as far as each sequence reaches."""
    return _causal_layout(valid_lengths, sparsity_block_size, integer("window_size", window_size, 1))


def build_causal_window_self_attention_mask(
    valid_lengths: Any, attention_layout: Tensor, sparsity_block_size: int, window_size: int
) -> Pair:
    """The causal mask, and true for keys before the window on the one or two diagonals where it ends."""
    return _causal_mask(valid_lengths, attention_layout, sparsity_block_size, integer("window_size", window_size, 1))
