"""Repeating, splitting and merging."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...sparse import Layout
from ...sparse._checks import Shape
from .checks import axis_of, block_size, check_output, integer, integers
from .operands import Cache, Pair, compressed, layout_from, published
from .switches import generation
from .tensor import wrap


def _limit(given: Any, layout: Layout, repeats: Shape, cache: Cache) -> Layout | None:
    if given is None:
        return None
    limit, (batch, rows, columns) = layout_from("sparsity_layout_output", given, cache), layout.shape
    check_output("sparsity_layout_output", limit.shape, (batch * repeats[0], rows * repeats[1], columns * repeats[2]))
    return limit


def _fewest() -> int:
    """2.6 allows zero repeats."""
    return 0 if generation.is_newest else 1


def repeat(
    x: Tensor,
    sparsity_layout_x: Tensor,
    repeats: tuple[int, int, int],
    sparsity_block_size: int,
    sparsity_layout_output: Tensor | None = None,
    layout_cache: Cache = None,
) -> Pair:
    """As `Tensor.repeat`. Only blocks that the output layout has too are made."""
    block, times = block_size(sparsity_block_size), integers("repeats", repeats, 3, _fewest())
    source = compressed("x", x, "sparsity_layout_x", sparsity_layout_x, block, layout_cache)
    result = source.repeat(*times, at=_limit(sparsity_layout_output, source.layout, times, layout_cache))
    return wrap(result.values), published(result.layout, sparsity_layout_x)


def repeat_interleave(
    x: Tensor,
    sparsity_layout_x: Tensor,
    repeats: int,
    sparsity_block_size: int,
    sparsity_layout_output: Tensor | None = None,
    layout_cache: Cache = None,
) -> Pair:
    """As `Tensor.repeat_interleave` along the batch. Only blocks that the output layout has too are made."""
    block, times = block_size(sparsity_block_size), integer("repeats", repeats, _fewest())
    source = compressed("x", x, "sparsity_layout_x", sparsity_layout_x, block, layout_cache)
    limit = _limit(sparsity_layout_output, source.layout, (times, 1, 1), layout_cache)
    result = source.repeat_interleave(times, at=limit)
    return wrap(result.values), published(result.layout, sparsity_layout_x)


def _partitions(partitions: Any, dim: Any) -> int:
    if axis_of(dim) != 2:
        raise NotImplementedError(f"only the last dimension can be split or merged, got dim {dim}")
    return integer("partitions", partitions, 1)


def split(
    x: Tensor,
    sparsity_layout: Tensor,
    partitions: int,
    dim: int,
    sparsity_block_size: int,
    layout_cache: Cache = None,
) -> Pair:
    """Slabs of columns join the batch."""
    source = compressed("x", x, "sparsity_layout", sparsity_layout, block_size(sparsity_block_size), layout_cache)
    result = source.split(_partitions(partitions, dim))
    return wrap(result.values), published(result.layout, sparsity_layout)


def merge(
    x: Tensor,
    sparsity_layout: Tensor,
    partitions: int,
    dim: int,
    sparsity_block_size: int,
    layout_cache: Cache = None,
) -> Pair:
    """The inverse of `split`."""
    source = compressed("x", x, "sparsity_layout", sparsity_layout, block_size(sparsity_block_size), layout_cache)
    result = source.merge(_partitions(partitions, dim))
    return wrap(result.values), published(result.layout, sparsity_layout)
