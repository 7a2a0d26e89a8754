"""The numbers per query that backward needs, laid out so that a run of them is contiguous."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...._runtime import Buffer, Kernel
from ...._runtime.kernel import may_be_misaligned
from ...planning.problem import Problem, width_of
from ...planning.scoring import SINK
from ..contract import GradOutputs, Inputs, Outputs
from ..residual import residual_of
from .block_schedule import class_offset, class_steps, is_inside
from .centering import typical_square
from .device_tables import BlockSchedule
from .key_means import KeyMeans, may_have_mean
from .operands import VECTOR_BYTES, Operand, Strides, operand, per_row
from .saving import residual_places, restore
from .score_mod import scale_of
from .softmax import Scale, exponent_terms, score_scale

_ELEMENTS = 4096  # Per program.
_NEG_INF = tl.constexpr(-math.inf)

ROW_MAX, DELTA, OFFSET, DS_SUM, SLOTS = (tl.constexpr(slot) for slot in range(5))


class Statistics(NamedTuple):
    """`[batch, head, x, y, residue of z, z within its class, slots]`. A query's slots hold:

    * its row maximum and its offset, which turn its scores into probabilities: see `softmax.exponents`;
    * its *delta*, `grad_lse - out · grad_out`, which is added to the gradients of its probabilities;
    * the exact sum of its logits' gradients over the keys, which is 0 unless the lse has a gradient or there is a sink.

    Most maxima are 0, having joined their offsets. Kernels subtract them only if `has_row_max` holds for the call.

    In float32 they are *refined* by a pass over the scores, which measures the delta and puts the reciprocal of the
    row's sum in the offset's place. Until then the delta holds only the lse's gradient.
    """

    data: Buffer
    strides: Strides
    """That of `z` is the residue's."""
    means: KeyMeans


class Accumulators(NamedTuple):
    """The float32 sums of `hopper`'s single pass, which the statistics' launch starts."""

    dq: Buffer
    """Half of `dS @ (K - mean)`, in the query's shape."""
    ds_sums: Operand
    """The sum of each row of dS, which is the factor of the mean. It is left unwritten where it would be all 0."""


class _Sources(NamedTuple):
    """The lse stands in for what a call does not have."""

    out: Buffer
    lse: Buffer
    row_stats: Buffer
    residual: Buffer


@dataclass(frozen=True)
class _Config:
    dtype: torch.dtype
    value_dim: int
    value_width: int
    rows: int
    unit: int
    explicit: bool
    refined: bool
    has_grad_lse: bool
    sink: bool
    capped: bool
    """Whether the single pass must measure the sums of dS."""
    accum_dim: int
    accum_width: int

    @property
    def aligned(self) -> bool:
        return self.unit > 1

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": 4}


@may_be_misaligned
class _Misaligned(NamedTuple):
    grad_lse: Operand
    sink: Buffer


def empty_statistics(problem: Problem, lse: Buffer, means: KeyMeans) -> Statistics:
    tokens, spacing = problem.geometry.row_shape, problem.geometry.dilation[-1]
    places = *tokens[:2], spacing, -(-tokens[2] // spacing)
    data = lse.new_empty((problem.batch, problem.heads, *places, SLOTS.value))
    batch, head, x, y, z = data.stride()[:5]
    return Statistics(data, Strides(batch, x, y, z, head, 1), means)


def statistics(
    problem: Problem,
    inputs: Inputs,
    outputs: Outputs,
    grad_outputs: GradOutputs,
    means: KeyMeans,
    accumulators: Accumulators | None = None,
) -> Statistics:
    tokens, queries, lse = problem.geometry.row_shape, problem.queries, outputs.lse
    assert outputs.row_stats is not None
    if problem.is_half and outputs.residual is None:  # The backend that ran forward could not compile its backward.
        outputs = outputs._replace(residual=outputs.out.apply(lambda out: residual_of(out.float(), out.dtype)))
    sources = _Sources._make(lse if tensor is None else tensor for tensor in outputs)
    grad, sink = operand(grad_outputs.out, tokens), problem.scoring.places.get(SINK)
    vector = VECTOR_BYTES // problem.dtype.itemsize
    starts_aligned = all(source.is_aligned for source in sources)
    unit = vector if starts_aligned and grad.is_aligned and problem.value_dim % vector == 0 else 1
    accum_dim = 0 if accumulators is None else problem.dim
    config = _Config(
        dtype=problem.dtype,
        value_dim=problem.value_dim,
        value_width=width_of(problem.value_dim),
        rows=_ELEMENTS // width_of(max(problem.value_dim, accum_dim), 32),
        unit=unit,
        explicit=not problem.folds_scale,
        refined=not problem.is_half,
        has_grad_lse=grad_outputs.lse is not None,
        sink=sink is not None,
        capped=accumulators is not None and problem.scoring.softcap is not None,
        accum_dim=accum_dim,
        accum_width=width_of(accum_dim),
    )
    result = empty_statistics(problem, lse, means)
    grad_lse = per_row(lse if grad_outputs.lse is None else grad_outputs.lse, tokens)
    lse.planner.launch(
        _kernel,
        problem.batch * problem.heads * -(-queries // config.rows),
        config,
        sources,
        grad.in_units(unit),
        _Misaligned(grad_lse, lse if sink is None else inputs.terms[sink]),
        result,
        accumulators or (),
        tokens,
        problem.geometry.dilation[-1],
        problem.heads,
        scale_of(problem),
    )
    return result


def in_token_order(stats: Statistics, problem: Problem) -> Statistics:
    """Reorder the statistics as those of an undilated sequence: `[batch, head, token, slots]`."""
    data = stats.data.apply(_by_token, problem.geometry.row_shape[2])
    return Statistics(data, Strides(data.strides[0], 0, 0, 0, data.strides[1], 1), stats.means)


def _by_token(data: torch.Tensor, length: int) -> torch.Tensor:
    return data.transpose(4, 5).flatten(4, 5)[..., :length, :].flatten(2, 4).contiguous()


def sink_gradient(stats: Statistics, problem: Problem, sink: Buffer, row_stats: Buffer) -> Buffer:
    """Return the sinks' gradient: each row's delta times the sink's probability, summed per head."""
    arguments = sink, row_stats, stats.data, problem.score_scale, problem.geometry.row_shape[2]
    return sink.planner.compute_new(sink.shape, sink.dtype, _sink_gradient, *arguments)


def _sink_gradient(
    sink: torch.Tensor, row_stats: torch.Tensor, stats: torch.Tensor, scale: float, length: int
) -> torch.Tensor:
    row_max, log_sum = row_stats.flatten(1, -3).unbind(-1)
    probabilities = (sink - row_max * scale).sub_(log_sum).exp_()
    return (probabilities.mT * _by_token(stats, length)[..., DELTA.value]).sum((0, 2))


@triton.jit
def _statistics(
    sources: _Sources,
    grad: Operand,
    others: _Misaligned,
    result: Statistics,
    accumulators: Accumulators,
    shape: tl.tuple,
    spacing: tl.tensor,
    heads: tl.tensor,
    scale: Scale,
    cfg: tl.constexpr,
) -> None:
    queries = shape[0] * shape[1] * shape[2]
    boxes = tl.cdiv(queries, cfg.rows)
    head, box, batch = tl.program_id(0) % heads, tl.program_id(0) // heads % boxes, tl.program_id(0) // heads // boxes
    token = box * cfg.rows + tl.arange(0, cfg.rows)
    inside = token < queries
    place = (token // shape[2] // shape[1], token // shape[2] % shape[1], token % shape[2])
    row = (batch.to(tl.int64) * queries + token) * heads + head

    fully_masked = tl.load(sources.lse + row, inside, 0.0) == _NEG_INF
    row_max, log_sum = (
        tl.load(sources.row_stats + 2 * row, inside, 0.0),
        tl.load(sources.row_stats + 2 * row + 1, inside, 0.0),
    )
    by_lse = tl.zeros([cfg.rows], tl.float32)
    if cfg.has_grad_lse:
        grad_lse = others.grad_lse
        by_lse += tl.load(
            grad_lse.data + class_offset(grad_lse.strides, batch, head, place), inside & ~fully_masked, 0.0
        )
    delta, ds_sum, offset = by_lse, by_lse, tl.zeros([cfg.rows], tl.float32)
    if not cfg.refined:
        dims = tl.arange(0, cfg.value_width)[None, :]
        wanted, elements = inside[:, None] & (dims < cfg.value_dim), residual_places(row, dims, cfg.value_dim, cfg.unit)
        starts = grad.data + (class_offset(grad.strides, batch, head, place) * cfg.unit)[:, None]
        grads = tl.load(starts + (dims if cfg.unit > 1 else dims * grad.strides.dim), wanted, 0)
        outs = restore(tl.load(sources.out + elements, wanted, 0), tl.load(sources.residual + elements, wanted, 0))
        delta = tl.where(fully_masked, 0.0, by_lse - tl.sum(outs * grads.to(tl.float32), 1))
        if cfg.sink:
            ds_sum -= tl.exp(tl.load(others.sink + head) - row_max * score_scale(scale, cfg.explicit) - log_sum) * delta
        may_join = True
        if cfg.capped:  # The loop that subtracts the maxima also measures the sums of dS, which a mean needs.
            may_join = ~may_have_mean(result.means, batch, head)
            tl.store(result.means.has_row_max, 1, ~may_join)
        row_max, offset = exponent_terms(row_max, log_sum, scale, cfg.explicit, may_join)
        note_row_max(result, row_max)
    residue, slots = (place[0], place[1], place[2] % spacing), tl.arange(0, SLOTS)[None, :]
    at = result.data + class_offset(result.strides, batch, head, residue) + (place[2] // spacing).to(tl.int64) * SLOTS
    values = (row_max[:, None], delta[:, None], offset[:, None], ds_sum[:, None])
    tl.store(at[:, None] + slots, in_slots(values, slots), inside[:, None])
    if cfg.accum_dim > 0:
        channels, sums = tl.arange(0, cfg.accum_width)[None, :], accumulators.ds_sums
        tl.store(
            accumulators.dq + row[:, None] * cfg.accum_dim + channels, 0.0, inside[:, None] & (channels < cfg.accum_dim)
        )
        if cfg.has_grad_lse or (cfg.sink or cfg.capped):
            if cfg.capped:
                ds_sum *= 1.0 - typical_square(row_max, scale, cfg.explicit)
            tl.store(sums.data + class_offset(sums.strides, batch, head, place), ds_sum, inside)


@triton.jit
def note_row_max(stats: Statistics, row_max: tl.tensor) -> None:
    is_apart = row_max != 0.0
    tl.store(stats.means.has_row_max + is_apart.to(tl.int32) * 0, 1, is_apart)


@triton.jit
def has_row_max(stats: Statistics) -> tl.tensor:
    return tl.load(stats.means.has_row_max) != 0


@triton.jit
def in_slots(numbers: tl.tuple, slots: tl.tensor) -> tl.tensor:
    """Put `[rows, 1]` numbers side by side, given the `[1, columns]` indices of the columns."""
    values = numbers[0]
    for which in tl.static_range(1, len(numbers)):
        values = tl.where(slots == which, numbers[which], values)
    return values


@triton.jit
def statistics_at(
    stats: Statistics, schedule: BlockSchedule, batch_head: tl.tuple, origin: tl.tuple, offsets: tl.tuple
) -> tl.tensor:
    x, y, _z = class_steps(stats.strides, schedule)
    start = class_offset(stats.strides, batch_head[0], batch_head[1], batch_head[2]) + origin[0] * x + origin[1] * y
    return (
        stats.data + (start + origin[2].to(tl.int64) * SLOTS) + (offsets[0] * x + offsets[1] * y) + offsets[2] * SLOTS
    )


@triton.jit
def load_statistics(
    stats: Statistics,
    schedule: BlockSchedule,
    batch_head: tl.tuple,
    origin: tl.tuple,
    offsets: tl.tuple,
    extent: tl.tuple,
) -> tuple:
    """Return a box's statistics slot by slot, with 0 for padding. `extent` is None if it has none."""
    at, result = statistics_at(stats, schedule, batch_head, origin, offsets), ()
    for slot in tl.static_range(SLOTS):
        if extent is None:
            result = result + (tl.load(at + slot),)
        else:
            result = result + (tl.load(at + slot, is_inside(origin, offsets, extent), 0.0),)
    return result


_kernel = Kernel(_statistics)
