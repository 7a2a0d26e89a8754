"""Products, as batched products of gathered blocks, a bounded number at a time."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ...._core.kernels.eager import without_autocast
from ..._index import Matrix, flat_slots, members_of
from .blocks import coordinates, sum_dtype, tiled

_AT_ONCE = {"cpu": 1 << 20}  # Elements, which on a CPU should stay in the cache.


def product(out: Matrix, left: Matrix, right: Matrix) -> None:
    """Entry `b` of `out` is the sum over the entries `b + member * batch`, which operands take modulo their batch."""
    if out.index is None and left.index is None:
        return product(out.mT, right.mT, left.mT)
    if left.data.numel() == 0 or right.data.numel() == 0:
        out.data.zero_()
        return None
    dtype = sum_dtype(out.data.dtype)
    in_place = dtype == out.data.dtype and out.data.is_contiguous()
    total = out.data.zero_() if in_place else out.data.new_zeros(out.data.shape, dtype=dtype)
    if right.index is None and (out.index is None or left.index is None):
        add = _add_rows if out.index is None else _add_sampled
    else:
        add = _add_pairs
    with without_autocast(total.device):
        add(Matrix(total, out.index), left, right, members_of(out.shape[0], left.shape[0], right.shape[0]))
    if not in_place:
        out.data.copy_(total)
    return None


def _chunks(count: int, elements: int, device: torch.device) -> Iterator[slice]:
    step = max(_AT_ONCE.get(device.type, 1 << 25) // elements, 1)
    return (slice(start, start + step) for start in range(0, count, step))


def _add_rows(out: Matrix, left: Matrix, right: Matrix, members: int) -> None:
    """Sparse times dense, to dense."""
    total, size, (batch, rows, columns) = out.data, left.block, out.shape
    own, row, inner = coordinates(left.tables)
    strips, lines = right.data.unflatten(1, (-1, size)), total.view(-1, size, columns)
    for first in range(0, members * batch, left.shape[0]):
        for part in _chunks(len(own), size * max(size, columns), total.device):
            entry = own[part] + first
            terms = left.data[part].to(total.dtype) @ strips[entry % len(strips), inner[part]].to(total.dtype)
            lines.index_add_(0, entry % batch * (rows // size) + row[part], terms)


def _add_sampled(out: Matrix, left: Matrix, right: Matrix, members: int) -> None:
    """Dense times dense, at some blocks."""
    total, size = out.data, out.block
    own, row, column = coordinates(out.tables)
    rows, columns = (side.data.unflatten(1, (-1, size)) for side in (left, right.mT))
    for member in range(members):
        for part in _chunks(len(own), size * max(size, rows.shape[-1]), total.device):
            entry = own[part] + member * out.shape[0]
            first, second = rows[entry % len(rows), row[part]], columns[entry % len(columns), column[part]]
            total[part].baddbmm_(first.to(total.dtype), second.to(total.dtype).mT)


def _slots(matrix: Matrix, size: int) -> Tensor:
    """A dense matrix has every block."""
    if matrix.index is not None:
        return flat_slots(matrix.index.slots)
    return torch.zeros((), dtype=torch.int32, device=matrix.data.device).expand(tiled(matrix.data, size).shape[:3])


def _blocks(matrix: Matrix, slots: Tensor, size: int, *at: Tensor) -> Tensor:
    return tiled(matrix.data, size)[at] if matrix.index is None else matrix.data[slots[at]]


def _add_pairs(out: Matrix, left: Matrix, right: Matrix, members: int) -> None:
    """With two or three of them sparse. Finding the pairs of blocks that meet waits for a GPU."""
    total, size = out.data, left.block or right.block
    if out.index is None:
        own, row, column = torch.ones_like(_slots(out, size)).nonzero().unbind(1)
        sums = total.new_zeros(len(own), size, size)
    else:
        (own, row, column), sums = coordinates(out.index), total
    left_slots, right_slots = _slots(left, size), _slots(right, size)
    for member in range(members):
        first, second = ((own + member * out.shape[0]) % len(slots) for slots in (left_slots, right_slots))
        for part in _chunks(len(own), left_slots.shape[-1], total.device):
            meet = (left_slots[first[part], row[part]] >= 0) & (right_slots[second[part], :, column[part]] >= 0)
            pairs = meet.nonzero()
            for some in _chunks(len(pairs), size * size, total.device):
                at, inner = pairs[some, 0] + part.start, pairs[some, 1]
                factor = _blocks(left, left_slots, size, first[at], row[at], inner).to(total.dtype)
                other = _blocks(right, right_slots, size, second[at], inner, column[at]).to(total.dtype)
                sums.index_add_(0, at, factor @ other)
    if out.index is None:
        tiled(total, size).copy_(sums.view(*_slots(out, size).shape, size, size))
