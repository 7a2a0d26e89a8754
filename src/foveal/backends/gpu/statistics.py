"""The two numbers per query that backward needs, laid out so that a box of them is contiguous."""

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
from .softmax import exponent_offset
from .walk import class_offset

_ELEMENTS = 4096  # Per program.
_NOTHING = tl.constexpr(-math.inf)


class Statistics(NamedTuple):
    offset: Tensor
    """Turns a query's scores into the logs of its probabilities."""
    delta: Tensor
    """`grad_lse - out · grad_out`: added to the gradients of a query's probabilities."""
    strides: Strides


@dataclass(frozen=True)
class _Blueprint:
    dtype: torch.dtype
    value_dim: int
    value_width: int
    rows: int
    unit: int
    explicit: bool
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
    problem: Problem, outputs: Outputs, incoming: Incoming, *, explicit: bool, clear: Tensor | None = None
) -> Statistics:
    """Also zeroes `clear`, a new float32 tensor of the query's shape, which saves a launch."""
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
        has_grad_lse=incoming.lse is not None,
        cleared_dim=cleared,
        cleared_width=width_of(cleared),
    )
    offset, delta = outputs.lse.new_empty((2, problem.batch * problem.heads * -(-queries // 4) * 4))
    result = Statistics(offset, delta, Strides(problem.heads * queries, math.prod(tokens[1:]), tokens[2], 1, queries, 0))
    _kernel.launch(
        problem.device,
        problem.batch * problem.heads * -(-queries // blueprint.rows),
        blueprint,
        outputs.out,
        outputs.lse,
        grad.in_units(unit),
        per_row(outputs.lse if incoming.lse is None else incoming.lse, tokens),
        result,
        outputs.lse if clear is None else clear,
        tokens,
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

    dims = tl.arange(0, B.value_width)[None, :]
    wanted = inside[:, None] & (dims < B.value_dim)
    grad_dims = dims if B.unit > 1 else dims * grad.strides.dim
    grads = tl.load(grad.data + (class_offset(grad.strides, batch, head, place) * B.unit)[:, None] + grad_dims, wanted, 0)
    outs = tl.load(out + row[:, None] * B.value_dim + dims, wanted, 0)
    delta = -tl.sum(outs.to(tl.float32) * grads.to(tl.float32), 1)
    if B.has_grad_lse:
        delta += tl.load(grad_lse.data + class_offset(grad_lse.strides, batch, head, place), inside, 0)
    row_lse = tl.load(lse + row, inside, 0)
    blind = row_lse == _NOTHING
    at = class_offset(result.strides, batch, head, place)
    tl.store(result.offset + at, tl.where(blind, 0.0, exponent_offset(row_lse, B.explicit)), inside)
    tl.store(result.delta + at, tl.where(blind, 0.0, delta), inside)
    if B.cleared_dim > 0:
        cleared = tl.arange(0, B.cleared_width)[None, :]
        tl.store(clear + row[:, None] * B.cleared_dim + cleared, 0.0, inside[:, None] & (cleared < B.cleared_dim))


_kernel = Kernel(_statistics)
