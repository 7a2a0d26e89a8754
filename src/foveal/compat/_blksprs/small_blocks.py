"""Blocks below 16, which only 1.4 allows. Each lies in the corner of a block of 16, under the same layout.

All but the dense conversions leave larger blocks as they are.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...sparse import BlockSparse, Layout
from ...sparse._checks import check_room, check_same
from ...sparse._conversion import _checked_fill, any_within
from .checks import SMALLEST, block_size, check_float, check_shape, grid_of
from .operands import compressed, layout_from


def stored(name: str, x: Any, layout_name: str, given: Any, block: int) -> tuple[Tensor, Layout]:
    pair = compressed(name, x, layout_name, given, block)
    return pair.values, pair.layout


def grown(values: Tensor, block: int, fill: float = 0) -> Tensor:
    return values if block >= SMALLEST else pad(values, (0, SMALLEST - block, 0, SMALLEST - block), value=fill)


def shrunk(values: Tensor, block: int) -> Tensor:
    return values if block >= SMALLEST else values[:, :block, :block].contiguous()


def operand(name: str, x: Any, layout_name: str, given: Any, block: int, fill: float = 0) -> BlockSparse:
    if block >= SMALLEST:
        return compressed(name, x, layout_name, given, block_size(block))
    values, layout = stored(name, x, layout_name, given, block)
    check_room(tuple(layout.shape), SMALLEST)
    if fill != 0:
        check_float(name, values)
    return BlockSparse._of(grown(values, block, fill), layout)


def grown_indices(indices: Tensor, block: int) -> Tensor:
    """Column numbers, and -1 in the margins."""
    if block >= SMALLEST:
        return indices
    numbers = indices.long().clamp(-1, 2**31)
    return grown(numbers // block * SMALLEST + numbers % block, block, -1)


def grown_lines(numbers: Tensor, block: int) -> Tensor:
    """`[batch, rows]`"""
    return numbers if block >= SMALLEST else pad(numbers.unflatten(1, (-1, block)), (0, SMALLEST - block)).flatten(1)


def to_sparse(x: Tensor, given: Any, block: int) -> Tensor:
    layout, (batch, rows, columns) = layout_from("sparsity_layout", given), grid_of("x", x.shape, block)
    check_shape("sparsity_layout", layout.shape, (batch, rows, columns))
    check_same("device", "x", x.device, "sparsity_layout", layout.device)
    return x.reshape(batch, rows, block, columns, block).transpose(2, 3).flatten(0, 2)[layout._index[2][:, 0]]


def to_dense(values: Tensor, layout: Layout, fill: Any = 0) -> Tensor:
    (batch, rows, columns), block = layout.shape, values.shape[-1]
    absent = values.new_full((1, block, block), _checked_fill(fill, values.dtype))
    blocks = torch.cat([absent, values])[layout._slots + 1]
    return blocks.transpose(2, 3).reshape(batch, rows * block, columns * block)


def layout_of(x: Tensor, block: int) -> Tensor:
    grid_of("x", x.shape, block)
    return any_within(x != 0, block)


def rounded_up(x: Any, given: Any, block: int, new_block: int) -> Tensor:
    """Dense, with zeros up to whole blocks of the new size."""
    matrix = to_dense(*stored("x", x, "sparsity_layout_from", given, block))
    return pad(matrix, (0, -matrix.shape[2] % new_block, 0, -matrix.shape[1] % new_block))
