"""A table's gradient, from the sums that each program of the queries' pass leaves for every entry and row."""

import math
from dataclasses import dataclass
from typing import ClassVar

import triton
import triton.language as tl

from ....._runtime import Buffer, Kernel
from .config import SUMMED_ROWS


@dataclass(frozen=True)
class _Config:
    rows: int = SUMMED_ROWS
    partials: int = 32
    """That are added at a time."""

    aligned: ClassVar[bool] = True
    options: ClassVar[dict[str, int]] = {"num_warps": 4}


def room_for_sums(table: Buffer, programs: int) -> Buffer:
    """Allocate every program's sums. Programs take the heads in turn."""
    return table.new_empty((programs // len(table), len(table), math.prod(table.shape[1:]), SUMMED_ROWS))


def table_gradient(table: Buffer, sums: list[Buffer]) -> Buffer:
    """Add up the sums of all parts."""
    grad = table.new_empty(table.shape)
    for part, each in enumerate(sums):
        table.planner.launch(_kernel, grad.numel(), _Config(), each, grad, len(each), part)
    return grad


@triton.jit
def _add_sums(sums: tl.tensor, grad: tl.tensor, partials: tl.tensor, part: tl.tensor, cfg: tl.constexpr) -> None:
    """Add up one entry of one head. The launches of later parts add to it."""
    entry, total = tl.program_id(0), tl.zeros([cfg.partials, cfg.rows], tl.float32)
    for start in range(0, partials, cfg.partials):
        partial = start + tl.arange(0, cfg.partials)[:, None]
        at = sums + (partial.to(tl.int64) * tl.num_programs(0) + entry) * cfg.rows + tl.arange(0, cfg.rows)[None, :]
        total += tl.load(at, partial < partials, 0.0)
    tl.store(grad + entry, tl.load(grad + entry, part != 0, 0.0) + tl.sum(total))


_kernel = Kernel(_add_sums)
