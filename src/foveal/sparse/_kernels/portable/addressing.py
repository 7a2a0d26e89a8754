"""Matrices as kernels address them, on the host and on the device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...._core.kernels.common.operands import VECTOR_BYTES, MatrixStrides
from ...._runtime import Buffer
from ...._runtime.kernel import may_be_misaligned
from ..._index import Matrix, flat_slots

ANY, BY_ROWS, BY_COLUMNS = 0, 1, 2
"""The *order* of a matrix: which of its sides, if any, is made of whole, aligned vectors of 16 bytes."""
_BY_ROWS, _BY_COLUMNS, _VECTOR_BITS = tl.constexpr(BY_ROWS), tl.constexpr(BY_COLUMNS), tl.constexpr(8 * VECTOR_BYTES)


@dataclass(frozen=True)
class SparseConfig:
    dtype: torch.dtype
    orders: tuple[int, ...]
    """For each matrix, the result's first."""
    aligned: bool
    warps: int

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps}


class Strided(NamedTuple):
    data: tl.tensor
    strides: MatrixStrides
    """Unless the order is `ANY`, those that are not 1 count vectors."""


@may_be_misaligned
class Lines(NamedTuple):
    """A sparse matrix's blocks in order."""

    starts: Buffer
    entries: Buffer


@may_be_misaligned
class Slots(NamedTuple):
    """A sparse matrix's blocks by position."""

    table: Buffer
    batch: int
    row: int
    column: int
    """Strides."""


def lines_of(matrix: Matrix) -> Lines | tuple[()]:
    index = matrix.index
    return () if index is None else Lines._make((index.starts.contiguous(), index.entries.contiguous()))


def slots_of(table: Buffer) -> Slots:
    table = flat_slots(table)
    return Slots(table, *table.stride())


def _ordered(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, MatrixStrides]:
    unit, outer, (_, row, column) = VECTOR_BYTES // itemsize, strides[0] if shape[0] > 1 else 0, strides
    if column == 1 and not (outer % unit or row % unit or shape[2] % unit):
        return BY_ROWS, MatrixStrides(outer // unit, row // unit, 1)
    if row == 1 and not (outer % unit or column % unit or shape[1] % unit):
        return BY_COLUMNS, MatrixStrides(outer // unit, 1, column // unit)
    return ANY, MatrixStrides(outer, row, column)


def strided(*tensors: Buffer) -> tuple[list[Strided], tuple[int, ...], bool]:
    """Tensors with three axes as kernels take them, their orders, and whether all start on a vector."""
    if any(not tensor.is_aligned for tensor in tensors):
        return [Strided(tensor, MatrixStrides(*tensor.stride())) for tensor in tensors], (ANY,) * len(tensors), False
    orders, strides = zip(*[_ordered(t.shape, t.stride(), t.itemsize) for t in tensors], strict=True)
    return list(map(Strided, tensors, strides)), orders, True


def warps_for(elements: int) -> int:
    """For a tile that is only read and written."""
    return min(max(elements // 1024, 1), 8)


@triton.jit
def pointers(matrix: Strided, place: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ORDER: tl.constexpr) -> tuple:
    """To a tile from its `(outer, row, column)`, or to several if those are tensors.

    Along a side made of vectors, tiles start on one. Counting in vectors tells the compiler so.
    """
    UNIT: tl.constexpr = _VECTOR_BITS // matrix.data.dtype.element_ty.primitive_bitwidth
    outer, row, column = place
    strides, rows, columns = matrix.strides, tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    if ORDER == _BY_ROWS:
        start = (outer * strides.outer + row * strides.row + column // UNIT) * UNIT
        within = rows * strides.row * UNIT + columns
    elif ORDER == _BY_COLUMNS:
        start = (outer * strides.outer + column * strides.column + row // UNIT) * UNIT
        within = columns * strides.column * UNIT + rows
    else:
        start = outer * strides.outer + row * strides.row + column * strides.column
        within = rows * strides.row + columns * strides.column
    return matrix.data + start + within


@triton.jit
def slot_at(slots: Slots, batch: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """A pointer to the place of the block in this block row and block column."""
    return slots.table + (batch.to(tl.int64) * slots.batch + row * slots.row + column * slots.column)


@triton.jit
def entry_at(lines: Lines, number: tl.tensor) -> tl.tensor:
    """A pointer to the cell of a block, which its place follows."""
    return lines.entries + 2 * number.to(tl.int64)


@triton.jit
def piece_of(lines: tl.tuple, number: tl.tensor, grid: tl.tuple, SIDE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """A matrix is cut into numbered squares of `SIDE`. This gives one's place, and its `(batch, row, column)`.

    `grid` counts the rows and columns of blocks, or of squares if the matrix is dense.
    """
    if BLOCK == 0:
        line = number // grid[1]
        place = (line // grid[0], line % grid[0] * SIDE, number % grid[1] * SIDE)
        position = place
    else:
        CUTS: tl.constexpr = BLOCK // SIDE
        entry = entry_at(lines, number // (CUTS * CUTS))
        cell, place = tl.load(entry), (tl.load(entry + 1), number // CUTS % CUTS * SIDE, number % CUTS * SIDE)
        line = cell // grid[1]
        position = (line // grid[0], line % grid[0] * BLOCK + place[1], cell % grid[1] * BLOCK + place[2])
    return place, position


@triton.jit
def pieces_of(count: tl.tensor, GROUP: tl.constexpr) -> tl.tuple:
    """This program's squares as `[GROUP, 1, 1]`, and which exist. The others repeat the last."""
    numbers = tl.program_id(0) * GROUP + tl.arange(0, GROUP)[:, None, None]
    return tl.minimum(numbers, count - 1), numbers < count
