"""The functions that give a `BlockSparse` and are not its methods."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._core.patterns import Pattern
from . import _attention, _builders, _products, _rows
from ._layout import Layout
from ._tensor import BlockSparse


def matmul(
    left: BlockSparse | Tensor, right: BlockSparse | Tensor, *, at: Layout | Tensor | None = None, dense: bool = False
) -> Any:
    """`left @ right`, where either may be dense. Batch shapes broadcast, sums are float32, and autocast is followed.

    Args:
        at: evaluate only these blocks of the result, whose size follows from the layout's shape.
        dense: give a tensor for two sparse operands too.

    Returns:
        A `BlockSparse` with layout `at`. Without one, a tensor if an operand is dense, and otherwise a `BlockSparse`
        with layout `left.layout @ right.layout`.
    """
    if not isinstance(dense, bool):
        raise TypeError(f"dense must be a bool, got {dense!r}")
    return _products.matmul(BlockSparse, left, right, at, dense)


def linear(x: BlockSparse, weight: Tensor, bias: Tensor | None = None) -> BlockSparse:
    """`x @ weight.T + bias`. With a bias it has every block, and without one the block rows in which `x` has any."""
    return _products.linear(x, weight, bias)


def broadcast_add(rows: Tensor, columns: Tensor, layout: Layout | Tensor) -> BlockSparse:
    """`rows[..., :, None] + columns[..., None, :]` at the blocks of `layout`, whose size follows from its shape."""
    return _rows.outer_sum(BlockSparse, rows, columns, layout, False)


def broadcast_sub(rows: Tensor, columns: Tensor, layout: Layout | Tensor) -> BlockSparse:
    """The same for `rows[..., :, None] - columns[..., None, :]`."""
    return _rows.outer_sum(BlockSparse, rows, columns, layout, True)


def causal_mask(
    lengths: Tensor | Sequence[int], layout: Layout | Tensor, block_size: int, window: int | None = None
) -> BlockSparse:
    """A `mask` for `attention` that is true, and so hides, unless `0 <= i - j < window` and `i < length`.

    It stores only those blocks of `layout` that hide something. `lengths` has the layout's batch shape.
    """
    return _builders.causal_mask(BlockSparse, lengths, layout, block_size, window)


def attention(
    query: BlockSparse | Tensor,
    key: BlockSparse | Tensor,
    value: BlockSparse | Tensor,
    layout: Layout | Tensor,
    *,
    scale: float | None = None,
    mask: BlockSparse | None = None,
    bias: BlockSparse | None = None,
    pattern: Pattern | None = None,
    at: Layout | Tensor | None = None,
    backend: str | None = None,
) -> Any:
    """Fused attention over the pairs in the blocks of `layout`. A query that sees nothing gives 0.

    Args:
        query: `[*batch, queries, dim]`. Each of the three may be dense, and absent blocks hold zeros.
        key: `[*batch, keys, dim]`.
        value: `[*batch, keys, value_dim]`.
        layout: `[*batch, query blocks, key blocks]`. The block size follows from its shape.
        scale: multiplies `q·k`. Defaults to `dim ** -0.5`.
        mask: `[*batch, queries, keys]`. Pairs where it is **not zero are hidden**, so absent blocks hide nothing.
        bias: `[*batch, queries, keys]`, added to the scaled scores. It gets a gradient.
        pattern: hides further pairs, such as `Causal()`. Its heads are the last batch axis, and its batch the others.
        at: the layout of the result.
        backend: as for `foveal.attention`.

    Returns:
        `[*batch, queries, value_dim]`: a `BlockSparse` with layout `at`. Without one, a tensor if `value` is dense, and
        otherwise a `BlockSparse` with layout `layout @ value.layout`.
    """
    options = {"scale": scale, "mask": mask, "bias": bias, "pattern": pattern, "backend": backend}
    return _attention.attention(BlockSparse, (query, key, value), layout, at, options)
