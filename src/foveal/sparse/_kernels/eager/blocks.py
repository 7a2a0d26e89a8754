"""Where a matrix's blocks lie."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._index import Index


def cells(index: Index) -> Tensor:
    """In the order of the values."""
    listed, places = index.entries.long().unbind(1)
    return torch.empty_like(listed).scatter_(0, places, listed)


def coordinates(index: Index) -> tuple[Tensor, Tensor, Tensor]:
    """The batch entry, block row and block column of each block, in the order of the values."""
    found, (rows, columns) = cells(index), (max(size, 1) for size in index.slots.shape[-2:])
    return found // (rows * columns), found // columns % rows, found % columns


def tiled(data: Tensor, size: int) -> Tensor:
    """A view of `[outer, rows, columns]` as `[outer, rows / size, columns / size, size, size]`."""
    outer, rows, columns = data.shape
    return data.view(outer, rows // size, size, columns // size, size).transpose(2, 3)


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
