"""Layouts from values, from other layouts and from lengths. Unless it is full, each waits for the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .._core.patterns.checks import integer
from .._runtime.torch_compat import assert_async
from . import _autograd as ops
from ._checks import Shape, check_dense, check_room, check_same, checked_block_size, grid_of, reserve
from ._conversion import any_within, covering, full, reblock
from ._indexing import checked_axis
from ._layout import Layout, as_layout, layout_shape, product_of
from ._stored import S, Stored, data_of


def _checked_shape(shape: Any) -> Shape:
    if not isinstance(shape, (tuple, list)):
        raise TypeError(f"shape must be a sequence of sizes, got {type(shape).__name__}")
    if len(shape) < 2:
        raise ValueError(f"shape must have 2 or more dimensions, got {tuple(shape)}")
    return tuple([integer("a size in shape", size, 0) for size in shape])


def full_layout(shape: Sequence[int], block_size: int, *, device: torch.device | str | None = None) -> Layout:
    """Every block of a dense tensor of this shape."""
    grid = grid_of("shape", _checked_shape(shape), checked_block_size(block_size))
    return full(grid, torch.empty(0, device=device).device)


def layout_of(x: Tensor | Stored, block_size: int) -> Layout:
    """The blocks of this size in which `x` holds anything but 0. NaN counts."""
    data, block = data_of("x", x).detach(), checked_block_size(block_size)
    reserve(grid_of("x", x.shape, block), data.device)
    if not isinstance(x, Stored):
        return Layout(any_within(data != 0, block))
    size = min(block, x.block_size)
    fine = reblock(Stored._of(data != 0, x._layout), size, None)
    is_filled = torch.nn.functional.pad(fine._values.any(-1).any(-1), (1, 0))
    return Layout(any_within(is_filled[covering(x._layout, x.block_size, size)._slots + 1], block // size))


def product_layout(
    left: Layout | Tensor, right: Layout | Tensor, rule: Literal["exact", "both", "either"] = "exact"
) -> Layout:
    """Blocks for a product of matrices with these layouts.

    `"exact"` is `left @ right`. `"both"` keeps block `(i, j)` if row `i` of `left` and column `j` of `right` both hold
    a block, and `"either"` if one of them does.
    """
    if rule not in ("exact", "both", "either"):
        raise ValueError(f"rule must be 'exact', 'both' or 'either', got {rule!r}")
    return product_of(rule, left, right)


def reached_layout(index: Stored, dim: int, shape: Sequence[int]) -> Layout:
    """The blocks of a tensor of this shape that a gather or scatter along `dim` would touch.

    An index out of range is an error, as in `BlockSparse.gather`.
    """
    return reached(index, dim, shape, True)


def reached(index: Any, dim: Any, shape: Any, checks: bool) -> Layout:
    """`reached_layout`, in which an index out of range touches nothing unless `checks`."""
    sizes = _checked_shape(shape)
    axis = checked_axis(index, dim, "shape", sizes)
    grid = grid_of("shape", sizes, index.block_size)
    reserve(grid, index.device)
    return Layout(ops.reached(index._values, index._index, grid, axis, checks))


def _checked_lengths(lengths: Any, device: torch.device | None) -> Tensor:
    if isinstance(lengths, (tuple, list)):
        return torch.tensor([integer("a length", each, 0) for each in lengths], dtype=torch.int64, device=device)
    check_dense("lengths", lengths)
    if lengths.dtype.is_floating_point or lengths.dtype.is_complex or lengths.dtype == torch.bool:
        raise TypeError(f"lengths must be integers, got {lengths.dtype}")
    return lengths.long()


def _checked_window(window: Any) -> int:
    """None is a window that hides nothing."""
    return 2**62 if window is None else min(integer("window", window, 1), 2**62)


def causal_layout(lengths: Tensor | Sequence[int], block_size: int, window: int | None = None) -> Layout:
    """`[*lengths.shape, n, n]` blocks that hold a pair with `0 <= i - j < window` and `i < length`.

    `n` blocks hold the longest sequence.
    """
    block, reach, tokens = checked_block_size(block_size), _checked_window(window), _checked_lengths(lengths, None)
    shortest, longest = map(int, tokens.aminmax()) if tokens.numel() else (0, 0)
    if shortest < 0:
        raise ValueError(f"lengths must be at least 0, got {shortest}")
    count = -(-longest // block)
    grid = *tokens.shape, count, count
    check_room(grid)
    reserve(grid, tokens.device)
    starts = torch.arange(count, device=tokens.device) * block
    behind = starts[:, None] - starts
    return Layout((behind >= 0) & (behind - (block - 1) < reach) & (starts[:, None] < tokens[..., None, None]))


def causal_mask(kind: type[S], lengths: Any, given: Any, block_size: Any, window: Any) -> S:
    block, reach = checked_block_size(block_size), _checked_window(window)
    (*batch, rows, columns), tokens = layout_shape("layout", given, block), _checked_lengths(lengths, given.device)
    check_same("device", "lengths", tokens.device, "layout", given.device)
    if tuple(tokens.shape) != tuple(batch):
        raise ValueError(f"lengths must have the layout's batch shape {tuple(batch)}, got {tuple(tokens.shape)}")
    if torch.compiler.is_compiling() or not tokens.is_cpu:
        assert_async((tokens >= 0).all(), "the lengths of a causal mask must be at least 0")
    elif (tokens < 0).any():
        raise ValueError(f"lengths must be at least 0, got {int(tokens.min())}")
    layout = as_layout("layout", given)

    def hidden(length: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key > query) | (query >= length) | (query - reach >= key)

    first_rows, first_keys = (torch.arange(size, device=layout.device) * block for size in (rows, columns))
    lengths_at, top = tokens[..., None, None], first_rows[:, None]
    # A block hides a pair only if it hides its top right or its bottom left one.
    needed = hidden(lengths_at, top, first_keys + (block - 1)) | hidden(lengths_at, top + (block - 1), first_keys)
    stored = Layout(needed & layout.mask)
    reserve(stored._grid, stored.device, stored.count, 3 * block * block)
    cells, within = stored._index[2][:, 0, None, None].long(), torch.arange(block, device=layout.device)
    lines = cells // max(columns, 1)
    query, key = lines % max(rows, 1) * block + within[:, None], cells % max(columns, 1) * block + within
    return kind._of(hidden(tokens.flatten()[lines // max(rows, 1)], query, key), stored)
