"""Forward and backward for whole windows. A program takes one job of one head through some batch entries.

Its windows are of one kind, so their mask and bias stay in registers, and so does the sum of the bias's gradient.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ....planning.whole_windows import Job
from ...common.operands import Operand
from ...common.saving import RowOutputs, residual_of, residual_places, rounding_correction, store_row_stats, to_half
from ...common.softmax import Scale, finish, online_softmax_step, score
from ..products import over_channels, over_tokens

_NEG_INF = tl.constexpr(-math.inf)
_KIND, _ORIGIN, _STEP, _WINDOWS, _JOB_WIDTH = (tl.constexpr(int(column)) for column in Job)


class Schedule(NamedTuple):
    """The tables of `window_tables`, and how programs divide the work."""

    jobs: Any
    tokens: Any
    entries: Any
    partners: Any
    job_count: int
    heads: int
    batch: int
    share: int
    """The batch entries of a program."""
    table_size: int


class _Work(NamedTuple):
    head: tl.tensor
    first_batch: tl.tensor
    kind: tl.tensor
    step: tl.tensor
    windows: tl.tensor
    steps: tl.tensor
    """Windows times batch entries."""
    origin: tl.tuple
    offsets: tl.tuple
    is_used: tl.tensor


@triton.jit
def _take_work(schedule: Schedule, cfg: tl.constexpr) -> _Work:
    """Heads vary fastest, so that programs which run together read the same lines of memory."""
    rest, head = tl.program_id(0) // schedule.heads, tl.program_id(0) % schedule.heads
    job, first_batch = (
        schedule.jobs + rest % schedule.job_count * _JOB_WIDTH,
        rest // schedule.job_count * schedule.share,
    )
    kind, windows = tl.load(job + _KIND), tl.load(job + _WINDOWS)
    origin = tl.load(job + _ORIGIN), tl.load(job + _ORIGIN + 1), tl.load(job + _ORIGIN + 2)
    at = schedule.tokens + kind * 3 * cfg.slots + tl.arange(0, cfg.slots)
    offsets = tl.load(at), tl.load(at + cfg.slots), tl.load(at + 2 * cfg.slots)
    steps = windows * tl.minimum(schedule.share, schedule.batch - first_batch)
    return _Work(head, first_batch, kind, tl.load(job + _STEP), windows, steps, origin, offsets, offsets[0] >= 0)


@triton.jit
def _places(tensor: Operand, work: _Work, number: tl.tensor) -> tuple:
    """Return where a step's window starts in a tensor, and its tokens' offsets from there, in the strides' unit."""
    strides, x, y, z = tensor.strides, work.origin[0], work.origin[1], work.origin[2]
    start = work.head * strides.head + x * strides.x + y * strides.y + z * strides.z + work.first_batch * strides.batch
    start += number // work.windows * strides.batch + number % work.windows * (work.step * strides.z)
    offsets = work.offsets[0] * strides.x + work.offsets[1] * strides.y + work.offsets[2] * strides.z
    return start, offsets


@triton.jit
def _elements(
    tensor: Operand, work: _Work, number: tl.tensor, cfg: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr
) -> tuple:
    start, offsets = _places(tensor, work, number)
    dims = tl.arange(0, WIDTH)[None, :]
    offsets = offsets.to(tl.int32) if cfg.is_near else offsets
    within = (offsets * cfg.unit)[:, None] + (dims if cfg.unit > 1 else dims * tensor.strides.dim)
    return tensor.data + start * cfg.unit + within, work.is_used[:, None] & (dims < DIM)


@triton.jit
def _load(tensor: Operand, work: _Work, number: tl.tensor, cfg: tl.constexpr, IS_VALUE: tl.constexpr) -> tl.tensor:
    at, inside = _elements(tensor, work, number, cfg, cfg.widths[IS_VALUE], cfg.dims[IS_VALUE])
    return tl.load(at, inside, 0.0)


@triton.jit
def _store(
    values: tl.tensor, tensor: Operand, work: _Work, number: tl.tensor, cfg: tl.constexpr, IS_VALUE: tl.constexpr
) -> None:
    at, inside = _elements(tensor, work, number, cfg, cfg.widths[IS_VALUE], cfg.dims[IS_VALUE])
    tl.store(at, values.to(at.dtype.element_ty), inside)


@triton.jit
def _shift(table: tl.tensor, schedule: Schedule, work: _Work, cfg: tl.constexpr) -> tl.tensor:
    """Return the windows' bias and mask, as one thing to add to their scores."""
    slots = tl.arange(0, cfg.slots)
    entries = tl.load(schedule.entries + (work.kind * cfg.slots + slots[:, None]) * cfg.slots + slots[None, :])
    if cfg.has_table:
        shift = tl.load(table + work.head.to(tl.int64) * schedule.table_size + entries, entries >= 0, _NEG_INF)
    else:
        shift = tl.where(entries >= 0, 0.0, _NEG_INF)
    return shift


@triton.jit
def _weigh(queries: tl.tensor, keys: tl.tensor, shift: tl.tensor, scale: Scale, cfg: tl.constexpr) -> tuple:
    """Return the weights, each row's largest score, and its sum."""
    scores = score(over_channels((queries,), (keys,), cfg), shift, scale, cfg.explicit)
    weights, row_max, _ = online_softmax_step(scores, tl.full([cfg.slots], _NEG_INF, tl.float32), scale, cfg.explicit)
    return weights, row_max, tl.sum(weights, 1)


@triton.jit
def _mixed(weights: tl.tensor, tokens: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    return over_tokens(weights, tokens, tl.zeros(tokens.shape, tl.float32), cfg)


@triton.jit
def forward_kernel(
    tensors: tl.tuple, outputs: RowOutputs, table: tl.tensor, schedule: Schedule, scale: Scale, cfg: tl.constexpr
) -> None:
    """Attend. `tensors` are the query, key, value and output."""
    work = _take_work(schedule, cfg)
    shift = _shift(table, schedule, work, cfg)
    for number in tl.range(work.steps):
        queries, keys = _load(tensors[0], work, number, cfg, 0), _load(tensors[1], work, number, cfg, 0)
        values = _load(tensors[2], work, number, cfg, 1)
        weights, row_max, row_sum = _weigh(queries, keys, shift, scale, cfg)
        factor, lse = finish(row_max, row_sum, None, scale, cfg.explicit)
        rounded = weights.to(values.dtype)
        result = _mixed(rounded, values, cfg) * factor[:, None]
        _store(result, tensors[3], work, number, cfg, 1)
        start, offsets = _places(outputs.lse, work, number)
        rows = start + offsets
        tl.store(outputs.lse.data + rows, lse, work.is_used)
        if cfg.saves:
            store_row_stats(outputs, rows, work.is_used, (row_max, row_sum), scale, cfg.explicit, None)
        if cfg.has_residual:
            correction = rounding_correction(row_sum, tl.sum(rounded.to(tl.float32), 1), values.dtype)
            dims = tl.arange(0, cfg.widths[1])[None, :]
            at = outputs.residual + residual_places(rows, dims, cfg.dims[1], cfg.unit)
            residual = residual_of(result * correction[:, None], values.dtype)
            tl.store(at, residual, work.is_used[:, None] & (dims < cfg.dims[1]))


@triton.jit
def _store_table_sums(sums: tl.tensor, partials: tl.tensor, schedule: Schedule, work: _Work, cfg: tl.constexpr) -> None:
    """Add up the pairs that share each entry of the table, in the same order every time."""
    slots = tl.arange(0, cfg.slots)
    for first in tl.range(0, schedule.table_size, cfg.slots, num_stages=1):
        entries = first + slots
        inside = entries < schedule.table_size
        at = schedule.partners + (work.kind * cfg.slots + slots[:, None]) * schedule.table_size + entries[None, :]
        partners = tl.load(at, inside[None, :], -1)
        total = tl.sum(tl.where(partners >= 0, tl.gather(sums, tl.maximum(partners, 0), 1), 0.0), 0)
        tl.store(partials + tl.program_id(0).to(tl.int64) * schedule.table_size + entries, total, inside)


@triton.jit
def backward_kernel(
    tensors: tl.tuple,
    grads: tl.tuple,
    grad_lse: Operand,
    table: tl.tuple,
    schedule: Schedule,
    scale: Scale,
    cfg: tl.constexpr,
) -> None:
    """Compute the gradients of query, key and value from those and the output's gradient, which are the `tensors`.

    It needs nothing that forward saved, since it has each row's whole softmax. `table` is the biases, and room for each
    program's share of their gradient.
    """
    work = _take_work(schedule, cfg)
    shift, sums = _shift(table[0], schedule, work, cfg), tl.zeros([cfg.slots, cfg.slots], tl.float32)
    for number in tl.range(work.steps):
        queries, keys = _load(tensors[0], work, number, cfg, 0), _load(tensors[1], work, number, cfg, 0)
        values, coming = _load(tensors[2], work, number, cfg, 1), _load(tensors[3], work, number, cfg, 1)
        weights, row_max, row_sum = _weigh(queries, keys, shift, scale, cfg)
        weights *= finish(row_max, row_sum, None, scale, cfg.explicit)[0][:, None]
        weight_grads = over_channels((coming,), (values,), cfg)
        delta = tl.sum(weights * weight_grads, 1)
        if cfg.has_grad_lse:
            start, offsets = _places(grad_lse, work, number)
            delta -= tl.where(row_sum != 0.0, tl.load(grad_lse.data + start + offsets, work.is_used, 0.0), 0.0)
        logit_grads = weights * (weight_grads - delta[:, None])
        if cfg.sums_table:
            sums += logit_grads
        if keys.dtype == tl.float32:
            rounded, query_grads = logit_grads, _mixed(logit_grads, keys, cfg)
        else:  # A rounded row would not cancel the keys' mean, so what the rounding lost is multiplied too.
            rounded, kept = to_half(logit_grads, keys.dtype, cfg.ptx)
            query_grads = tl.dot((logit_grads - kept).to(keys.dtype), keys, tl.dot(rounded, keys))
        _store(query_grads * scale.factor, grads[0], work, number, cfg, 0)
        _store(_mixed(rounded.T, queries, cfg) * scale.factor, grads[1], work, number, cfg, 0)
        _store(_mixed(weights.to(coming.dtype).T, coming, cfg), grads[2], work, number, cfg, 1)
    if cfg.sums_table:
        _store_table_sums(sums, table[1], schedule, work, cfg)
