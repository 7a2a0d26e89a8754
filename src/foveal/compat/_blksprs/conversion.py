"""Between dense tensors, compressed ones and other block sizes."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from ... import sparse
from ...sparse import BlockSparse, Layout
from ...sparse import _autograd as ops
from ...sparse._checks import check_same
from .checks import block_size, check_output, check_shape, grid_of
from .operands import Cache, Pair, compressed, dense, layout_from, published
from .tensor import plain, wrap


def kept(x: Any, given: Any, block: int, cache: Cache = None) -> Tensor:
    data, layout = dense("x", x), layout_from("sparsity_layout", given, cache)
    check_shape("sparsity_layout", layout.shape, grid_of("x", data.shape, block))
    return BlockSparse.from_dense(data, layout, block).values


def to_sparse(x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, layout_cache: Cache = None) -> Tensor:
    """The blocks of dense `x` that the layout names."""
    return wrap(kept(x, sparsity_layout, block_size(sparsity_block_size), layout_cache))


def to_dense(
    x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, fill_value: float = 0, layout_cache: Cache = None
) -> Tensor:
    """With `fill_value` in the absent blocks."""
    block = block_size(sparsity_block_size)
    return compressed("x", x, "sparsity_layout", sparsity_layout, block, layout_cache).to_dense(fill_value)


def is_row_striped_layout(sparsity_layout: Tensor, layout_cache: Cache = None) -> bool:
    """Whether each block row is wholly present or wholly absent."""
    return layout_from("sparsity_layout", sparsity_layout, layout_cache).is_row_striped()


def _check_striped(given: Tensor, cache: Cache) -> None:
    if not is_row_striped_layout(given, cache):
        raise ValueError("sparsity_layout must be row-striped, but one of its block rows is partly present")


def to_sparse_row_striped(
    x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, layout_cache: Cache = None
) -> Tensor:
    """`to_sparse`, for a row-striped layout."""
    _check_striped(sparsity_layout, layout_cache)
    return to_sparse(x, sparsity_layout, sparsity_block_size, layout_cache)


def to_dense_row_striped(
    x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, fill_value: float = 0, layout_cache: Cache = None
) -> Tensor:
    """`to_dense`, for a row-striped layout."""
    _check_striped(sparsity_layout, layout_cache)
    return to_dense(x, sparsity_layout, sparsity_block_size, fill_value, layout_cache)


def rounded_up(x: Any, given: Any, block: int, new_block: int) -> BlockSparse:
    """With absent blocks past its last row and column, up to whole blocks of the new size."""
    source = compressed("x", x, "sparsity_layout_from", given, block)
    layout, joins = source.layout, new_block // block or 1
    _, rows, columns = layout.shape
    if rows % joins == 0 and columns % joins == 0:
        return source
    margins = 0, -columns % joins, 0, -rows % joins
    wider = layout._recall("padded", lambda: Layout._counted(pad(layout.mask, margins), layout.count), None, margins)
    return BlockSparse._of(source.values, wider)


def adapted(source: BlockSparse, block: int, given: Any) -> tuple[Tensor, Layout]:
    layout = sparse.layout_of(source, block) if given is None else layout_from("sparsity_layout_to", given)
    (batch, rows, columns), own = source.layout.shape, source.block_size
    check_output("sparsity_layout_to", layout.shape, (batch, rows * own // block, columns * own // block))
    check_same("device", "x", source.device, "sparsity_layout_to", layout.device)
    return ops.move(source.values, source._index, layout._index, own, block, 0), layout


def block_sizes(before: Any, after: Any) -> tuple[int, int]:
    return block_size(before, "sparsity_block_size_from"), block_size(after, "sparsity_block_size_to")


def adapt_layout(
    x: Tensor,
    sparsity_layout_from: Tensor,
    sparsity_block_size_from: int,
    sparsity_block_size_to: int,
    sparsity_layout_to: Tensor | None = None,
) -> Pair:
    """In blocks of another size: those of `sparsity_layout_to`, or else those that are not all 0."""
    block, new_block = block_sizes(sparsity_block_size_from, sparsity_block_size_to)
    values, layout = adapted(rounded_up(x, sparsity_layout_from, block, new_block), new_block, sparsity_layout_to)
    return wrap(values), published(layout) if sparsity_layout_to is None else plain(sparsity_layout_to)
