"""Repeating heads, and adding them up again. A launch costs the host less than PyTorch's operations."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from ...._runtime import Buffer, Kernel
from ...patterns.geometry import padded
from ...planning.problem import width_of
from .block_schedule import class_offset
from .operands import VECTOR_BYTES, Operand, operand

_ELEMENTS = 2048  # Per program.


@dataclass(frozen=True)
class _Config:
    dtype: torch.dtype
    dim: int
    width: int
    rows: int
    unit: int

    @property
    def aligned(self) -> bool:
        return self.unit > 1

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": 4}


def regrouped(tensor: Buffer, heads: int) -> Buffer:
    """Repeat each head, or add up neighbouring heads in float32. The result has under 2**31 vectors."""
    *places, own, dim = tensor.shape
    result, tokens = tensor.new_empty((*places, heads, dim)), padded(tuple(places[1:]), 1)
    source, vector, width = operand(tensor, tokens), VECTOR_BYTES // tensor.itemsize, width_of(dim)
    unit = vector if source.is_aligned and dim % vector == 0 else 1
    config, rows = _Config(tensor.dtype, dim, width, _ELEMENTS // width, unit), math.prod(places) * heads
    arguments = source.in_units(unit), result, (*tokens, heads), rows, max(heads // own, 1), max(own // heads, 1)
    tensor.planner.launch(_kernel, -(-rows // config.rows), config, *arguments)
    return result


@triton.jit
def _regroup(
    source: Operand,
    result: tl.tensor,
    shape: tl.tuple,
    rows: tl.tensor,
    repeats: tl.tensor,
    summed: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    row, dims = tl.program_id(0) * cfg.rows + tl.arange(0, cfg.rows), tl.arange(0, cfg.width)[None, :]
    token, first, inside = row // shape[3], row % shape[3] // repeats * summed, (row < rows)[:, None] & (dims < cfg.dim)
    line = token // shape[2]
    batch, place = line // shape[1] // shape[0], (line // shape[1] % shape[0], line % shape[1], token % shape[2])
    total = tl.zeros([cfg.rows, cfg.width], tl.float32)
    for member in range(summed):
        starts = source.data + (class_offset(source.strides, batch, first + member, place) * cfg.unit)[:, None]
        total += tl.load(starts + (dims if cfg.unit > 1 else dims * source.strides.dim), inside, 0.0).to(tl.float32)
    tl.store(result + row.to(tl.int64)[:, None] * cfg.dim + dims, total, inside)


_kernel = Kernel(_regroup)
