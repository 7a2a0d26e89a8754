"""The index tables of a block-sparse layout, and matrices as backends take them. Nothing here waits for the device.

A *cell* is a block's flat position in the layout, a *line* a flat block row, and a *place* a block's position among the
values. An index travels as a plain sequence of tensors, which is empty for a dense matrix.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.torch_compat import assert_async

MOST_CELLS = 2**31 - 2**16
"""Cells, lines and the elements along a side are numbered in int32, with room for a tile past the end."""


class Index(NamedTuple):
    """All int32."""

    slots: Any
    """`[*batch, block rows, block columns]`: each block's place, or -1."""
    starts: Any
    """`[lines + 1]`: where each line starts in `entries`."""
    entries: Any
    """`[blocks, 2]`: a cell and a place, in the order of cells."""
    column_starts: Any
    column_entries: Any
    """The same two of the transposed layout, with the places of this one."""


def transposed(index: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The index under which `values.mT` is the transposed matrix, without moving a block."""
    return (index[0].mT, index[3], index[4], index[1], index[2]) if index else ()


def _running(counts: Tensor) -> Tensor:
    return counts.flatten().cumsum(0, dtype=torch.int32)


def _walk(slots: Tensor, count: int) -> tuple[Tensor, Tensor]:
    present, ranks = slots >= 0, torch.arange(1, count + 1, dtype=torch.int32, device=slots.device)
    cells = torch.searchsorted(_running(present), ranks, out_int32=True)
    starts = torch.nn.functional.pad(_running(present.sum(-1, dtype=torch.int32)), (1, 0))
    return starts, torch.stack([cells, slots.flatten()[cells]], 1)


def make_index(mask: Tensor, count: int) -> Index:
    """Of a bool mask with exactly `count` blocks."""
    slots = (_running(mask) - 1).view(mask.shape).masked_fill_(~mask, -1)
    return Index(slots, *_walk(slots, count), *_walk(slots.mT, count))


class Route(NamedTuple):
    """How one set of blocks is taken from another. All int32."""

    sources: Any
    """For each block that is taken, the place that it comes from, or -1 for zeros."""
    takers: Any
    """The taken blocks, sorted by their source."""
    starts: Any
    """`[source blocks + 1]`: where each source's takers start."""


def make_route(sources: Tensor, count: int) -> Route:
    """`count` is the number of source blocks."""
    ordered, takers = sources.sort(stable=True)
    places = torch.arange(count + 1, dtype=torch.int32, device=sources.device)
    return Route(sources.clone(), takers.int(), torch.searchsorted(ordered, places, out_int32=True))


class Matrix(NamedTuple):
    """A batch of matrices with any strides: `[batch, rows, columns]` if dense, and else `[blocks, size, size]`."""

    data: Any
    """A tensor, or while `portable` plans a buffer, as are the index's."""
    index: Index | None = None  # type: ignore[assignment]

    @staticmethod
    def of(data: Tensor, index: Sequence[Tensor]) -> Matrix:
        return Matrix(data, Index(*index) if index else None)

    def check(self) -> None:
        """A pytree can pair a layout with any tensor."""
        if self.index is not None:
            check_blocks(self.data, self.index.entries.shape[0])

    @property
    def block(self) -> int:
        """0 if it is dense."""
        return 0 if self.index is None else self.data.shape[-1]

    @property
    def shape(self) -> tuple[int, ...]:
        """As a dense `[batch, rows, columns]`."""
        if self.index is None:
            return self.data.shape
        return dense_shape(self.index.slots, self.data.shape[-1])

    @property
    def mT(self) -> Matrix:
        return Matrix.of(self.data.mT, transposed(self.index or ()))

    @property
    def tables(self) -> Index:
        assert self.index is not None
        return self.index


def check_blocks(values: Any, count: int) -> None:
    side = values.shape[-1] if values.ndim else 0
    if values.shape != (count, side, side) or side < 16 or side & side - 1:
        raise ValueError(
            f"values must be the layout's {count} square blocks, whose size is a power of two from 16, "
            f"got shape {tuple(values.shape)}"
        )


def dense_shape(slots: Tensor, block: int) -> tuple[int, int, int]:
    *batch, rows, columns = slots.shape
    return math.prod(batch), rows * block, columns * block


def members_of(batch: int, left: int, right: int) -> int:
    """How many products an entry of a result sums, from the three batch sizes, none of which is 0."""
    return max(batch, left, right) // batch


def flat_slots(slots: Any) -> Any:
    """With one batch axis."""
    return slots[None] if slots.ndim == 2 else slots.flatten(0, -3)


class Reach(NamedTuple):
    """Where the indices of a gather or scatter point. One coordinate of each element is replaced by its index."""

    slots: Any
    """Of the matrix that is pointed into, as `[batch, block rows, block columns]`."""
    axis: int
    """0 for a batch axis, 1 for rows and 2 for columns."""
    size: int
    """Along that axis."""
    own_size: int
    inner: int
    """For a batch axis: the indices' size along it, and the batch entries per step. Otherwise 1."""
    checks: bool
    """Whether an index out of range is an error. Otherwise it points at nothing."""


def reach(slots: Tensor, block: int, own_slots: Tensor, dim: int, checks: bool = False) -> Reach:
    """`dim` is negative. Along other axes the indices may be the smaller."""
    batch, at = own_slots.shape[:-2], own_slots.ndim + dim
    cut = flat_slots(slots[tuple(slice(None) if axis == at else slice(size) for axis, size in enumerate(batch))])
    if dim >= -2:
        return Reach(cut, 3 + dim, slots.shape[dim] * block, 1, 1, checks)
    return Reach(cut, 0, slots.shape[dim], batch[at], math.prod(batch[at + 1 :]), checks)


def check_range(indices: Tensor, size: int) -> None:
    """Raises for an index outside `range(size)` on a CPU. Another device fails an assertion, with no wait for it."""
    if indices.numel() == 0:
        return
    low, high = indices.aminmax()
    if not indices.is_cpu or torch.compiler.is_dynamo_compiling():
        assert_async((low >= 0) & (high < size), "an index of a block-sparse gather or scatter is out of range")
    elif low < 0 or high >= size:
        raise IndexError(f"index holds {int(low if low < 0 else high)}, which is out of range for a size of {size}")
