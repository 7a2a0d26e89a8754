"""Tile kernels that pass once over matrices of one shape, with a number for each column."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import tile

_ROWS, _COLUMNS = tile.Symbol("rows", constexpr=True), tile.Symbol("columns", constexpr=True)
_ELEMENTS, _WIDEST = 4096, 64  # Per program and matrix.


def _arrangement(option: tile.Tensor, numbers: tile.Tensor, summary: tile.Tensor, *matrices: tile.Tensor) -> Any:
    blocks = [matrix.tile((_ROWS, _COLUMNS)) for matrix in matrices]
    row = numbers.unsqueeze(0).tile((1, _COLUMNS)).expand((blocks[0].shape[0], -1))
    return option, row, summary.tile((1, _COLUMNS)), *blocks


@functools.cache
def _kernel(application: Callable[..., None], matrices: int) -> Callable[..., None]:
    height, width = tile.Symbol("height"), tile.Symbol("width")
    option, numbers = tile.Tensor(0, constexpr=True), tile.Tensor(shape=(width,))
    summary = tile.Tensor(shape=(tile.Symbol("tiles"), width))
    tensors = option, numbers, summary, *[tile.Tensor(shape=(height, width))] * matrices
    return tile.make(_arrangement, application, tensors, num_warps=4, num_stages=1)


def _block(width: int) -> dict[str, int]:
    columns = min(1 << (width - 1).bit_length(), _WIDEST)
    return {"rows": _ELEMENTS // columns, "columns": columns}


def summarise(application: Callable[..., None], option: object, numbers: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    """Return the float32 `[blocks, heads, dim]` summary, of which each program writes a row.

    `numbers` are `[heads, dim]`, and `tensors` are `[..., heads, dim]`. Those that are written are contiguous. The
    application gets `option` at compile time, a row of the numbers, one of the summary, and a block of each tensor.
    """
    matrices, block = [tensor.reshape(-1, numbers.numel()) for tensor in tensors], _block(numbers.numel())
    summary = numbers.new_empty((-(-len(matrices[0]) // block["rows"]), *numbers.shape), dtype=torch.float32)
    _kernel(application, len(matrices))(option, numbers.flatten(), summary.flatten(1), *matrices, **block)
    return summary
