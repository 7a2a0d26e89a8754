"""Gather and scatter-sum. The matrix that the indices point into is the *far* one."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from ...._core.kernels.common.operands import MatrixStrides
from ...._runtime import Buffer, Kernel
from ..._index import Matrix, Reach, check_range
from .addressing import (
    Lines,
    Slots,
    SparseConfig,
    Strided,
    lines_of,
    piece_of,
    pieces_of,
    pointers,
    slot_at,
    slots_of,
    strided,
)

_SIDE = 32


@dataclass(frozen=True)
class _Config(SparseConfig):
    index_dtype: torch.dtype
    side: int
    group: int
    block: int
    axis: int
    scatters: bool
    checks: bool

    @property
    def options(self) -> dict[str, int]:
        """Triton drops assertions outside its debug mode, which would also check every integer for overflow."""
        return {**super().options, "debug": self.checks, "sanitize_overflow": False}


@triton.jit
def indexing_kernel(
    own: Strided,
    indices: Strided,
    far: Strided,
    lines: Lines,
    slots: Slots,
    grid: tl.tuple,
    count: tl.tensor,
    sizes: tl.tuple,
    cfg: tl.constexpr,
) -> None:
    numbers, exists = pieces_of(count, cfg.group)
    place, position = piece_of(lines, numbers, grid, cfg.side, cfg.block)
    size, own_size, inner = sizes
    given = tl.load(pointers(indices, place, cfg.side, cfg.side, cfg.orders[1]))
    is_inside = (given >= 0) & (given < size)
    if cfg.checks:
        tl.device_assert(is_inside, "an index of a block-sparse gather or scatter is out of range")
    hits = exists & is_inside
    index = tl.where(hits, given, 0).to(tl.int32)
    batch, row, column = position
    row, column = row + tl.arange(0, cfg.side)[:, None], column + tl.arange(0, cfg.side)[None, :]
    if cfg.axis == 0:
        batch = (batch // inner // own_size * size + index) * inner + batch % inner
    elif cfg.axis == 1:
        row = index
    else:
        column = index
    found = tl.load(slot_at(slots, batch, row // cfg.block, column // cfg.block), hits, -1)
    strides = far.strides
    there = far.data + (found * strides.outer + row % cfg.block * strides.row + column % cfg.block * strides.column)
    here = pointers(own, place, cfg.side, cfg.side, cfg.orders[0])
    if cfg.scatters:
        tl.atomic_add(there, tl.load(here).to(tl.float32), found >= 0, sem="relaxed")
    else:
        tl.store(here, tl.load(there, found >= 0, 0.0), exists)


_kernel = Kernel(indexing_kernel)


def _launch(own: Matrix, indices: Matrix, far: Buffer, reach: Reach, scatters: bool) -> None:
    """Does nothing but check the indices if either matrix is empty."""
    is_empty = own.data.numel() == 0 or far.numel() == 0
    if reach.checks and (is_empty or far.planner.device.type == "cpu"):  # The interpreter skips assertions.
        far.planner.compute(check_range, indices.data, reach.size)
    if is_empty:
        return
    (matrices, orders, aligned), block = strided(own.data, indices.data), own.block
    aligned_too = aligned and far.is_aligned
    side = min(block, _SIDE)
    group, count, dtypes = (_SIDE // side) ** 2, own.data.numel() // side**2, (own.data.dtype, indices.data.dtype)
    choices = side, group, block, reach.axis, scatters, reach.checks
    config = _Config(dtypes[0], orders, aligned_too, 4, dtypes[1], *choices)
    matrices.append(Strided(far, MatrixStrides(*far.stride())))
    rest = lines_of(own), slots_of(reach.slots), tuple(own.tables.slots.shape[-2:]), count, reach[2:5]
    far.planner.launch(_kernel, -(-count // group), config, *matrices, *rest)


def gather(out: Matrix, source: Matrix, indices: Matrix, reach: Reach) -> None:
    if source.data.numel() == 0:
        out.data.fill_(0)
    _launch(out, indices, source.data, reach, False)


def scatter_sum(out: Matrix, source: Matrix, indices: Matrix, reach: Reach) -> None:
    """Through float32 atomics, so not in deterministic mode."""
    sums = out.data.fill_(0) if out.data.dtype == torch.float32 else out.data.new_full(out.data.shape, 0, torch.float32)
    _launch(source, indices, sums, reach, True)
    if sums is not out.data:
        sums.planner.compute(torch.Tensor.copy_, out.data, sums)
