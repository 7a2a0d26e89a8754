"""Kernels that only move blocks, and the one that sums them back."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch.types import Number

from ...._core.kernels.common.operands import Bits
from ...._runtime import Kernel
from ..._index import Matrix, Route
from .addressing import (
    SparseConfig,
    Strided,
    lines_of,
    piece_of,
    pieces_of,
    pointers,
    slot_at,
    slots_of,
    strided,
    warps_for,
)

_RAW = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SIDE = 64
_MOST_SQUARES = 4  # Transposing more shows the sign of the compiler fault that `schedule.opaque` describes.


@dataclass(frozen=True)
class _Config(SparseConfig):
    side: int
    group: int
    """Squares per program."""
    block: int
    source_block: int
    """0 for a dense matrix."""
    pools: bool = False


@triton.jit
def move_kernel(
    out: Strided,
    source: Strided,
    lines: tl.tuple,
    slots: tl.tuple,
    grid: tl.tuple,
    count: tl.tensor,
    fill: tl.tuple,
    cfg: tl.constexpr,
) -> None:
    numbers, exists = pieces_of(count, cfg.group)
    place, position = piece_of(lines, numbers, grid, cfg.side, cfg.block)
    if cfg.source_block == 0:
        values = tl.load(pointers(source, position, cfg.side, cfg.side, cfg.orders[1]))
    else:
        batch, row, column = position
        found = tl.load(slot_at(slots, batch, row // cfg.source_block, column // cfg.source_block))
        at = pointers(
            source, (found, row % cfg.source_block, column % cfg.source_block), cfg.side, cfg.side, cfg.orders[1]
        )
        values = tl.where(found >= 0, tl.load(at, found >= 0), fill.value.to(out.data.dtype.element_ty))
    tl.store(pointers(out, place, cfg.side, cfg.side, cfg.orders[0]), values, exists)


@triton.jit
def collect_kernel(out: Strided, source: Strided, route: tl.tuple, cfg: tl.constexpr) -> None:
    CUTS: tl.constexpr = cfg.block // cfg.side
    sources, takers, starts = route
    piece = tl.program_id(0)
    block, row, column = piece // (CUTS * CUTS), piece // CUTS % CUTS * cfg.side, piece % CUTS * cfg.side
    if cfg.pools:
        values = tl.zeros([cfg.side, cfg.side], tl.float32)
        for taker in range(tl.load(starts + block), tl.load(starts + block + 1)):
            at = pointers(source, (tl.load(takers + taker), row, column), cfg.side, cfg.side, cfg.orders[1])
            values += tl.load(at).to(tl.float32)
    else:
        found = tl.load(sources + block)
        values = tl.load(pointers(source, (found, row, column), cfg.side, cfg.side, cfg.orders[1]), found >= 0, 0.0)
    tl.store(pointers(out, (block, row, column), cfg.side, cfg.side, cfg.orders[0]), values)


_move, _collect = Kernel(move_kernel), Kernel(collect_kernel)


def _bits(fill: Number, dtype: torch.dtype) -> Bits:
    if type(fill) is int and fill == 0:
        return Bits(0)
    return Bits(int(torch.full((), fill, dtype=dtype, device="cpu").view(_RAW[dtype.itemsize])))


def move(out: Matrix, source: Matrix, fill: Number) -> None:
    """Elements move as integers of their size, so four kernels serve every dtype."""
    if source.data.numel() == 0:
        out.data.fill_(fill)
        return
    raw, block, source_block = _RAW[out.data.itemsize], out.block, source.block
    matrices, orders, aligned = strided(out.data.view(raw), source.data.view(raw))
    side = min(block or _SIDE, source_block or _SIDE, _SIDE)
    group, count, step = min((_SIDE // side) ** 2, _MOST_SQUARES), out.data.numel() // side**2, block or side
    config = _Config(raw, orders, aligned, warps_for(group * side**2), side, group, block, source_block)
    tables = lines_of(out), () if source.index is None else slots_of(source.index.slots)
    _, rows, columns = out.shape
    rest = (rows // step, columns // step), count, _bits(fill, out.data.dtype)
    out.data.planner.launch(_move, -(-count // group), config, *matrices, *tables, *rest)


def _along(out: Matrix, source: Matrix, route: Route, pools: bool) -> None:
    if source.data.numel() == 0:
        out.data.fill_(0)
        return
    block = out.data.shape[-1]
    (matrices, orders, aligned), side = strided(out.data, source.data), min(block, _SIDE)
    config = _Config(out.data.dtype, orders, aligned, warps_for(side**2), side, 1, block, block, pools)
    tables = tuple(table.contiguous() for table in route)
    out.data.planner.launch(_collect, out.data.numel() // side**2, config, *matrices, tables)


def take(out: Matrix, source: Matrix, route: Route) -> None:
    _along(out, source, route, False)


def pool(out: Matrix, taken: Matrix, route: Route) -> None:
    _along(out, taken, route, True)
