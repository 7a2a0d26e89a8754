"""Gather and scatter, by the flat position of every element that an index points at."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ... import _index as sparse
from ..._index import Matrix, Reach
from .blocks import coordinates, sum_dtype


def positions(indices: Matrix, reach: Reach) -> Tensor:
    """Among the contiguous values that they point into, counted from 1. Those that miss give 0."""
    if reach.checks:
        sparse.check_range(indices.data, reach.size)
    size, given = indices.block, indices.data.long()
    if reach.slots.numel() == 0:
        return torch.zeros_like(given)
    within = torch.arange(size, device=given.device)
    batch, row, column = (along[:, None, None] for along in coordinates(indices.tables))
    at = [batch, row * size + within[:, None], column * size + within]
    at[reach.axis] = clamped = given.clamp(0, reach.size - 1)
    if reach.axis == 0:
        at[0] = (batch // (reach.own_size * reach.inner) * reach.size + clamped) * reach.inner + batch % reach.inner
    places = reach.slots[at[0], at[1] // size, at[2] // size].long()
    found = (places * size + at[1] % size) * size + at[2] % size + 1
    return found.masked_fill_((places < 0) | (given != clamped), 0)


def gather(out: Matrix, source: Matrix, indices: Matrix, reach: Reach) -> None:
    out.data.copy_(torch.cat([source.data.new_zeros(1), source.data.flatten()])[positions(indices, reach)])


def scatter_sum(out: Matrix, source: Matrix, indices: Matrix, reach: Reach) -> None:
    dtype = sum_dtype(out.data.dtype)
    sums = out.data.new_zeros(out.data.numel() + 1, dtype=dtype)
    sums.index_add_(0, positions(indices, reach).flatten(), source.data.to(dtype).flatten())
    out.data.copy_(sums[1:].view(out.data.shape))


def winners(out: Matrix, indices: Matrix, reach: Reach, count: int) -> None:
    """Whether each element is the last of those that point at the same one, among `count` blocks."""
    found = positions(indices, reach).flatten()
    numbers = torch.arange(len(found), device=found.device)
    last = numbers.new_zeros(count * indices.block**2 + 1).scatter_reduce_(0, found, numbers, "amax")
    out.data.copy_((last[found] == numbers).view(out.data.shape))


def reached(indices: Matrix, grid: Sequence[int], dim: int, checks: bool) -> Tensor:
    cells, size = torch.arange(math.prod(grid), dtype=torch.int32, device=indices.data.device), indices.block
    found = positions(indices, sparse.reach(cells.view(grid), size, indices.tables.slots, dim, checks)).flatten()
    hits = cells.new_zeros(len(cells) + 1, dtype=torch.bool).index_fill_(0, (found + (size**2 - 1)) // size**2, True)
    return hits[1:].clone().view(grid)
