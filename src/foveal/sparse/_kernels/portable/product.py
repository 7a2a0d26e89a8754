"""Cutting and launching products."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...._core.kernels.common.operands import VECTOR_BYTES
from ...._core.kernels.portable.config import INTERPRETER
from ...._core.planning.problem import Hardware, width_of
from ...._runtime import Kernel
from ..._index import Matrix, members_of
from .addressing import ANY, SparseConfig, lines_of, slots_of, strided
from .product_kernel import Sizes, product_kernel

_kernel = Kernel(product_kernel)
_MMA_ROWS = 64  # Hopper's fastest product needs as many on its left.


class Cut(NamedTuple):
    rows: int
    columns: int
    depth: int
    """Of a tile, and of a step along the inner axis."""
    flipped: bool
    """Whether the tile is computed as its transpose."""
    warps: int
    stages: int


@dataclass(frozen=True)
class _Config(SparseConfig):
    sparse: tuple[bool, ...]
    block: int
    precision: str
    ragged: int
    """0 if tiles divide the one length that blocks do not, and else what that length is a multiple of."""
    rows: int
    columns: int
    depth: int
    flipped: bool
    stages: int

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


def cut_for(block: int, widest: int, is_sampled: bool, is_fast: bool, itemsize: int, hardware: Hardware) -> Cut:
    """`widest` is the most columns that a tile can use, or 0 for a square. `is_fast` means half precision in vectors.

    Lines share few blocks, so a tile is one block high, and only its width lowers the traffic from the cache.
    """
    rows = min(block, 128 if is_fast else 64)
    columns = min(widest, 256 if is_fast else 64) if widest else rows
    warps = min(max(rows * columns // 256, 1), 8 if rows * columns > 64 * 256 else 4)
    # Lines are short, so two programs should fit on a multiprocessor: one multiplies while the other starts or ends.
    room = hardware.shared_memory // (1 if warps == 8 else 2)
    is_deep = is_fast and room >= 3 * (rows + columns) * 64 * itemsize  # With two stages, loads and products alternate.
    depth = min(64 if is_sampled else block, 64 if is_deep else 32)
    stages = min(max(room // ((rows + columns) * depth * itemsize), 2), 5)
    return Cut(rows, columns, depth, rows < _MMA_ROWS <= columns, warps, stages)


def product(out: Matrix, left: Matrix, right: Matrix) -> None:
    if left.data.numel() == 0 or right.data.numel() == 0:
        out.data.fill_(0)
        return
    right = right.mT
    if left.index is None and right.index is not None:
        out, left, right = out.mT, right, left
    (batch, rows, columns), (left_batch, _, inner), right_batch = out.shape, left.shape, right.shape[0]
    data, block = out.data, out.block or left.block
    matrices, orders, aligned = strided(data, left.data, right.data)
    sparse = out.index is not None, left.index is not None, right.index is not None
    widest = 0 if sparse[0] or sparse[2] else min(width_of(columns, 16), 256)
    is_fast, hardware = data.itemsize == 2 and ANY not in orders, Hardware.of(data.planner.device) or INTERPRETER
    cut = cut_for(block, widest, not sparse[1], is_fast, data.itemsize, hardware)
    length, step = (columns, cut.columns) if sparse[1] else (inner, cut.depth)
    ragged = math.gcd(length, VECTOR_BYTES // data.itemsize) if length % step else 0
    is_rough = data.dtype == torch.float32 and data.planner.allows_tf32
    precision = "tf32" if is_rough and hardware.architecture.startswith("sm_") else "ieee"
    config = _Config(data.dtype, orders, aligned, cut.warps, sparse, block, precision, ragged, *cut[:4], cut.stages)
    programs = data.numel() // cut.rows**2 if sparse[0] else batch * (rows // cut.rows) * -(-columns // cut.columns)
    tables = lines_of(out), lines_of(left), () if right.index is None else slots_of(right.index.slots)
    sizes = Sizes(batch, left_batch, right_batch, members_of(batch, left_batch, right_batch), rows, columns, inner)
    data.planner.launch(_kernel, programs, config, *matrices, *tables, sizes)
