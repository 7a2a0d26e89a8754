"""The two numbers per query that backward needs, laid out so that a run of them is contiguous."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...planning.problem import Problem
from ..contract import Incoming, Outputs
from .launch import Kernel
from .operands import VECTOR_BYTES, Operand, Strides, operand, per_row
from .resident import Walk
from .softmax import exponent_offset
from .streams import current_stream
from .walk import class_offset, class_steps, dot3, is_inside

_ELEMENTS = 4096  # Per program.
_NOTHING = tl.constexpr(-math.inf)


class Statistics(NamedTuple):
    """`[batch, head, x, y, residue of z, z within its class, 2]`.

    A query's *offset* turns its scores into the logs of its probabilities. Its *delta*, `grad_lse - out · grad_out`,
    is added to the gradients of its probabilities.
    """

    data: Tensor
    strides: Strides
    """That of `z` is the residue's."""


@dataclass(frozen=True)
class _Blueprint:
    dtype: torch.dtype
    value_dim: int
    value_width: int
    rows: int
    unit: int
    explicit: bool
    uses_out: bool
    has_grad_lse: bool
    cleared_dim: int
    cleared_width: int

    @property
    def aligned(self) -> bool:
        return self.unit > 1

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": 4}


def width_of(dim: int, least: int = 1) -> int:
    return max(1 << (dim - 1).bit_length(), least)


def statistics(
    problem: Problem,
    outputs: Outputs,
    incoming: Incoming,
    *,
    explicit: bool,
    uses_out: bool = True,
    clear: Tensor | None = None,
) -> Statistics:
    """Without `uses_out`, deltas hold the lse's gradient alone.

    Also zeroes `clear`, a new float32 tensor of the query's shape, which saves a launch.
    """
    tokens, queries = problem.geometry.row_shape, problem.queries
    out, grad = operand(outputs.out, tokens), operand(incoming.out, tokens)
    vector = VECTOR_BYTES // problem.dtype.itemsize
    unit = vector if out.is_aligned and grad.is_aligned and problem.value_dim % vector == 0 else 1
    cleared = 0 if clear is None else problem.dim
    blueprint = _Blueprint(
        dtype=problem.dtype,
        value_dim=problem.value_dim,
        value_width=width_of(problem.value_dim),
        rows=_ELEMENTS // width_of(max(problem.value_dim, cleared), 32),
        unit=unit,
        explicit=explicit,
        uses_out=uses_out,
        has_grad_lse=incoming.lse is not None,
        cleared_dim=cleared,
        cleared_width=width_of(cleared),
    )
    spacing = problem.geometry.dilation[-1]
    data = outputs.lse.new_empty((problem.batch, problem.heads, *tokens[:2], spacing, -(-tokens[2] // spacing), 2))
    batch, head, x, y, z = data.stride()[:5]
    result = Statistics(data, Strides(batch, x, y, z, head, 1))
    _kernel.launch(
        current_stream(problem.device),
        problem.batch * problem.heads * -(-queries // blueprint.rows),
        blueprint,
        outputs.out,
        outputs.lse,
        grad.in_units(unit),
        per_row(outputs.lse if incoming.lse is None else incoming.lse, tokens),
        result,
        outputs.lse if clear is None else clear,
        tokens,
        spacing,
        problem.heads,
    )
    return result


@triton.jit
def _statistics(
    out: tl.tensor,
    lse: tl.tensor,
    grad: Operand,
    grad_lse: Operand,
    result: Statistics,
    clear: tl.tensor,
    shape: tl.tuple,
    spacing: tl.tensor,
    heads: tl.tensor,
    B: tl.constexpr,
) -> None:
    queries = shape[0] * shape[1] * shape[2]
    boxes = tl.cdiv(queries, B.rows)
    head, box, batch = tl.program_id(0) % heads, tl.program_id(0) // heads % boxes, tl.program_id(0) // heads // boxes
    token = box * B.rows + tl.arange(0, B.rows)
    inside = token < queries
    place = (token // shape[2] // shape[1], token // shape[2] % shape[1], token % shape[2])
    row = (batch.to(tl.int64) * queries + token) * heads + head

    delta = tl.zeros([B.rows], tl.float32)
    if B.uses_out:
        dims = tl.arange(0, B.value_width)[None, :]
        wanted = inside[:, None] & (dims < B.value_dim)
        starts = grad.data + (class_offset(grad.strides, batch, head, place) * B.unit)[:, None]
        grads = tl.load(starts + (dims if B.unit > 1 else dims * grad.strides.dim), wanted, 0)
        outs = tl.load(out + row[:, None] * B.value_dim + dims, wanted, 0)
        delta -= tl.sum(outs.to(tl.float32) * grads.to(tl.float32), 1)
    if B.has_grad_lse:
        delta += tl.load(grad_lse.data + class_offset(grad_lse.strides, batch, head, place), inside, 0)
    row_lse = tl.load(lse + row, inside, 0)
    blind = row_lse == _NOTHING
    residue = (place[0], place[1], place[2] % spacing)
    at = result.data + class_offset(result.strides, batch, head, residue) + place[2] // spacing * 2
    tl.store(at, tl.where(blind, 0.0, exponent_offset(row_lse, B.explicit)), inside)
    tl.store(at + 1, tl.where(blind, 0.0, delta), inside)
    if B.cleared_dim > 0:
        cleared = tl.arange(0, B.cleared_width)[None, :]
        tl.store(clear + row[:, None] * B.cleared_dim + cleared, 0.0, inside[:, None] & (cleared < B.cleared_dim))


@triton.jit
def statistics_at(stats: Statistics, walk: Walk, slab: tl.tuple, origin: tl.tuple, offsets: tl.tuple) -> tl.tensor:
    x, y, _z = class_steps(stats.strides, walk)
    start = class_offset(stats.strides, slab[0], slab[1], slab[2]) + dot3(origin, (x, y, 2))
    return stats.data + start + (offsets[0] * x + offsets[1] * y) + offsets[2] * 2


@triton.jit
def load_statistics(
    stats: Statistics, walk: Walk, slab: tl.tuple, origin: tl.tuple, offsets: tl.tuple, extent: tl.tuple
) -> tuple:
    """The offsets and deltas of a box, with 0 for padding. `extent` is None for a box that has none."""
    at = statistics_at(stats, walk, slab, origin, offsets)
    if extent is None:
        result = tl.load(at), tl.load(at + 1)
    else:
        inside = is_inside(origin, offsets, extent)
        result = tl.load(at, inside, 0.0), tl.load(at + 1, inside, 0.0)
    return result


_kernel = Kernel(_statistics)
