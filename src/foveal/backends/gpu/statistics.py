"""The numbers per query that backward needs, laid out so that a run of them is contiguous."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...planning.problem import Problem, width_of
from ..contract import Incoming, Outputs
from .launch import Kernel
from .operands import VECTOR_BYTES, Operand, Strides, operand, per_row
from .resident import Walk
from .softmax import exponent_offset
from .streams import current_stream
from .walk import class_offset, class_steps, is_inside

_ELEMENTS = 4096  # Per program.
_NOTHING = tl.constexpr(-math.inf)


OFFSET, DELTA, NORMALISER, BY_LSE = (tl.constexpr(slot) for slot in range(4))


class Statistics(NamedTuple):
    """`[batch, head, x, y, residue of z, z within its class, 2 or 4]`.

    A query's *offset* turns its scores into the logs of its probabilities. Its *delta*, `grad_lse - out · grad_out`,
    is added to the gradients of its probabilities. Normalised statistics have two more slots: for the normaliser, and
    for the lse's gradient. A normaliser that is not refined is a base-2 log.
    """

    data: Tensor
    strides: Strides
    """That of `z` is the residue's."""


class Form(NamedTuple):
    """Of statistics."""

    explicit: bool
    refined: bool = False
    """Whether a later pass measures the normalisers."""
    measured: bool = False
    """Whether a later pass measures the deltas, which hold only the lse's gradient until then."""


@dataclass(frozen=True)
class _Blueprint:
    dtype: torch.dtype
    value_dim: int
    value_width: int
    rows: int
    unit: int
    explicit: bool
    refined: bool
    measured: bool
    normalised: bool
    has_grad_lse: bool
    cleared_dim: int
    cleared_width: int

    @property
    def aligned(self) -> bool:
        return self.unit > 1

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": 4}


def empty_statistics(problem: Problem, lse: Tensor, normalised: bool) -> Statistics:
    tokens, spacing = problem.geometry.row_shape, problem.geometry.dilation[-1]
    places = *tokens[:2], spacing, -(-tokens[2] // spacing)
    data = lse.new_empty((problem.batch, problem.heads, *places, 4 if normalised else 2))
    batch, head, x, y, z = data.stride()[:5]
    return Statistics(data, Strides(batch, x, y, z, head, 1))


def statistics(
    problem: Problem,
    outputs: Outputs,
    incoming: Incoming,
    form: Form,
    clear: Tensor | None = None,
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
        explicit=form.explicit,
        refined=form.refined,
        measured=form.measured,
        normalised=form.refined or outputs.normaliser is not None,
        has_grad_lse=incoming.lse is not None,
        cleared_dim=cleared,
        cleared_width=width_of(cleared),
    )
    result = empty_statistics(problem, outputs.lse, blueprint.normalised)
    _kernel.launch(
        current_stream(problem.device),
        problem.batch * problem.heads * -(-queries // blueprint.rows),
        blueprint,
        outputs.out,
        outputs.lse,
        outputs.lse if outputs.normaliser is None else outputs.normaliser,
        grad.in_units(unit),
        per_row(outputs.lse if incoming.lse is None else incoming.lse, tokens),
        result,
        outputs.lse if clear is None else clear,
        tokens,
        problem.geometry.dilation[-1],
        problem.heads,
    )
    return result


def in_token_order(stats: Statistics, problem: Problem) -> Statistics:
    """As those of an undilated sequence: `[batch, head, token, slots]`."""
    data = stats.data.transpose(4, 5).flatten(4, 5)[..., : problem.geometry.row_shape[2], :].flatten(2, 4).contiguous()
    return Statistics(data, Strides(data.stride(0), 0, 0, 0, data.stride(1), 1))


def sink_gradient(stats: Statistics, problem: Problem, sink: Tensor, lse: Tensor, form: Form) -> Tensor:
    """A sink's probability has no gradient but the delta."""
    _, deltas, *others = in_token_order(stats, problem).data.unbind(-1)
    # Where both are -inf, the delta is 0.
    terms = (sink - lse.flatten(1, -2)).nan_to_num_(0).exp_().mT * deltas
    if others:
        terms *= others[0] if form.refined else others[0].exp2()
    return terms.sum((0, 2))


@triton.jit
def _statistics(
    out: tl.tensor,
    lse: tl.tensor,
    normaliser: tl.tensor,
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
    if not B.measured:
        dims = tl.arange(0, B.value_width)[None, :]
        wanted = inside[:, None] & (dims < B.value_dim)
        starts = grad.data + (class_offset(grad.strides, batch, head, place) * B.unit)[:, None]
        grads = tl.load(starts + (dims if B.unit > 1 else dims * grad.strides.dim), wanted, 0)
        outs = tl.load(out + row[:, None] * B.value_dim + dims, wanted, 0)
        delta -= tl.sum(outs.to(tl.float32) * grads.to(tl.float32), 1)
    by_lse = tl.zeros([B.rows], tl.float32)
    if B.has_grad_lse:
        by_lse += tl.load(grad_lse.data + class_offset(grad_lse.strides, batch, head, place), inside, 0)
        delta += by_lse
    row_lse = tl.load(lse + row, inside, 0)
    blind = row_lse == _NOTHING
    residue = (place[0], place[1], place[2] % spacing)
    at = (
        result.data
        + class_offset(result.strides, batch, head, residue)
        + (place[2] // spacing).to(tl.int64) * (4 if B.normalised else 2)
    )
    tl.store(at + OFFSET, tl.where(blind, 0.0, exponent_offset(row_lse, B.explicit)), inside)
    if B.normalised:
        tl.store(at + BY_LSE, tl.where(blind, 0.0, by_lse), inside)
    tl.store(at + DELTA, tl.where(blind, 0.0, delta), inside)
    if B.normalised and not B.refined:
        tl.store(at + NORMALISER, tl.log2(tl.load(normaliser + row, inside, 1.0)), inside)
    if B.cleared_dim > 0:
        cleared = tl.arange(0, B.cleared_width)[None, :]
        tl.store(clear + row[:, None] * B.cleared_dim + cleared, 0.0, inside[:, None] & (cleared < B.cleared_dim))


@triton.jit
def statistics_at(
    stats: Statistics, walk: Walk, slab: tl.tuple, origin: tl.tuple, offsets: tl.tuple, B: tl.constexpr
) -> tl.tensor:
    SLOTS: tl.constexpr = 4 if B.normalised else 2
    x, y, _z = class_steps(stats.strides, walk)
    start = class_offset(stats.strides, slab[0], slab[1], slab[2]) + origin[0] * x + origin[1] * y
    return (
        stats.data + (start + origin[2].to(tl.int64) * SLOTS) + (offsets[0] * x + offsets[1] * y) + offsets[2] * SLOTS
    )


@triton.jit
def load_statistics(
    stats: Statistics,
    walk: Walk,
    slab: tl.tuple,
    origin: tl.tuple,
    offsets: tl.tuple,
    extent: tl.tuple,
    B: tl.constexpr,
) -> tuple:
    """The offsets, deltas and any normalisers of a box, with 0 for padding. `extent` is None if it has none."""
    at = statistics_at(stats, walk, slab, origin, offsets, B)
    third = at + (NORMALISER if B.normalised else OFFSET)
    if extent is None:
        result = tl.load(at + OFFSET), tl.load(at + DELTA), tl.load(third)
    else:
        inside = is_inside(origin, offsets, extent)
        result = tl.load(at + OFFSET, inside, 0.0), tl.load(at + DELTA, inside, 0.0), tl.load(third, inside, 0.0)
    return result


_kernel = Kernel(_statistics)
