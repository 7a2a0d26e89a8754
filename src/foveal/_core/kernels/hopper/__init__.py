"""Gluon kernels for sm_90, in float16 and bfloat16: TMA boxes, wgmma and warp specialisation."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._runtime.replay import Layout
from ...patterns.selection import Selection
from ...planning.halos import halos_beat_tiles
from ...planning.plan import Tiling
from ...planning.problem import Problem
from ...planning.scoring import SINK
from ...planning.shared_halos import use_halo_kernel, use_halo_kernel_in_backward
from .. import portable
from ..common.bwd_preprocess import Accumulators, Statistics, statistics
from ..common.device_plan import Order, can_skip_padding, listed_schedule
from ..common.device_tables import BlockSchedule, schedules
from ..common.extras import ExtraPass, are_wanted, extra_tensors
from ..common.groups import added_up, with_smaller_groups
from ..common.key_means import count_sequences, key_means
from ..common.launch import Call, Kernel
from ..common.operands import VECTOR_BYTES, Operand, Strides, per_row, strides_of
from ..common.saving import RowOutputs
from ..common.score_mod import ScoreMod, scale_of, score_mod_for
from ..common.softmax import Scale
from ..common.streams import Stream, current_stream
from ..contract import Gradients, GradOutputs, Inputs, NeedsGrad, Outputs
from ..portable.config import cut_for, is_decoding
from ..portable.decoding import decode
from ..portable.terms import Backward, term_gradients
from . import halos
from .backward_kernel import backward_kernel
from .bwd_postprocess import bwd_postprocess
from .config import (
    NOT_STREAMED,
    QUERY_PASSES,
    Forward,
    Pass,
    Streaming,
    backward_for,
    backward_width,
    forward_for,
    is_narrow,
)
from .descriptors import Placement, Template, addressable, can_address, describe, template
from .forward_kernel import forward_kernel
from .masks import encode_masks
from .terms import NOTHING, described, streaming
from .tile_scheduler import counter_for

_forward, _backward = Kernel(forward_kernel), Kernel(backward_kernel)
_LEAST_SOFTCAP = 20


def tiling(problem: Problem) -> Tiling:
    if use_halo_kernel(problem):
        return halos.tiling(problem)
    return cut_for(problem, "decode").tiling if is_decoding(problem) else forward_for(problem)[1]


def reads_residual(problem: Problem) -> bool:
    return is_decoding(problem) or not use_halo_kernel_in_backward(problem)


class _Launch(NamedTuple):
    """What the launch for one part of a geometry needs that stays the same from call to call."""

    templates: tuple[Template, ...]
    placements: tuple[Placement, ...]

    @staticmethod
    def of(pairs: Sequence[tuple[Template, Placement]]) -> _Launch:
        return _Launch(tuple(fields for fields, _ in pairs), tuple(placement for _, placement in pairs))


class _Forward(NamedTuple):
    config: Forward
    tiling: Tiling
    launches: list[_Launch]
    lse_strides: Strides
    scale: Scale


@functools.lru_cache(maxsize=1024)
def _prepare_forward(
    problem: Problem, streamed: Streaming, saves: bool, *input_strides: tuple[int, ...]
) -> _Forward | None:
    """Return what forward's launches need for these layouts, or None if TMA cannot address one of the inputs."""
    geometry, (config, cut) = problem.geometry, forward_for(problem, streamed, saves)
    queries, keys, dilation = geometry.row_shape, geometry.column_shape, geometry.dilation
    if not all(map(can_address, problem.shapes, input_strides, (queries, keys, keys), (dilation,) * 3)):
        return None
    query, key, value = (Layout(*each, problem.dtype) for each in zip(problem.shapes, input_strides, strict=True))
    (out_shape, out_strides), (lse_shape, lse_strides) = problem.output_layouts
    out = Layout(out_shape, out_strides, problem.dtype)
    launches = []
    for part in geometry.parts:
        templates = (
            template(query, queries, part.rows, dilation, config.row_box, config.width),
            template(key, keys, part.columns, dilation, config.column_box, config.width),
            template(value, keys, part.columns, dilation, config.column_box, config.value_width),
            template(out, queries, part.rows, dilation, config.row_box, config.value_width),
        )
        launches.append(_Launch.of(templates))
    per_row = strides_of((*lse_shape, 1), (*lse_strides, 0), queries)
    assert per_row is not None
    return _Forward(config, cut, launches, per_row, scale_of(problem))


def _schedules(
    problem: Problem, selection: Selection | None, cut: Tiling, config: Any, stream: Stream
) -> tuple[list[BlockSchedule], int]:
    """Return the block schedule of each part, and the most programs to start."""
    assert problem.hardware is not None
    most, by_key = problem.hardware.multiprocessors * config.programs, config.rows_are_keys
    if selection is not None:
        order = Order(cut, by_key, True, isinstance(config, Forward) and can_skip_padding(problem), by_key)
        return [listed_schedule(problem, selection, order, stream, most, config.by_head)], most
    heads = problem.kv_heads if by_key else problem.heads
    outer, inner = (heads, problem.batch) if config.by_head else (problem.batch, heads)
    return schedules(cut, encode_masks, stream, outer, inner, most), most


def forward(problem: Problem, inputs: Inputs, outputs: Outputs) -> None:
    if is_decoding(problem):
        return decode(problem, inputs, outputs)
    if use_halo_kernel(problem):
        return halos.forward(problem, inputs, outputs)
    if problem.rule is not None and not can_skip_padding(problem):
        inputs = inputs.cleared()
    query, key, value, terms, selection = inputs
    out, lse, saves = outputs.out, outputs.lse, outputs.row_stats is not None
    streamed = streaming(problem, terms) if terms else NOT_STREAMED
    prepared = _prepare_forward(problem, streamed, saves, query.stride(), key.stride(), value.stride())
    if prepared is None or (query.data_ptr() | key.data_ptr() | value.data_ptr()) % VECTOR_BYTES:
        query, key, value = _addressable(problem, inputs)
        prepared = _prepare_forward(problem, streamed, saves, query.stride(), key.stride(), value.stride())
        assert prepared is not None
    config, cut, launches, lse_strides, scale = prepared
    row_outputs = RowOutputs(Operand(lse, lse_strides), *(outputs[2:] if saves else ()))
    stream, score_mod = current_stream(problem.device), score_mod_for(problem, terms, selection)
    more = described(problem, terms, config) if terms else NOTHING
    parts, most = _schedules(problem, selection, cut, config, stream)
    for schedule, (templates, placements) in zip(parts, launches, strict=True):
        descriptors = map(describe, templates, (query, key, value, out))
        rest = (
            placements,
            row_outputs,
            problem.value_dim // 8,
            schedule,
            counter_for(stream),
            problem.group,
            scale,
            score_mod,
        )
        _forward.launch(stream, min(schedule.items, most), config, *descriptors, *rest, *more)


def _addressable(problem: Problem, inputs: Inputs) -> tuple[Tensor, ...]:
    queries, keys, dilation = problem.geometry.row_shape, problem.geometry.column_shape, problem.geometry.dilation
    return tuple(map(addressable, inputs[:3], (queries, keys, keys), (dilation,) * 3))


def _can_center_keys(problem: Problem, selection: Selection | None) -> bool:
    """Whether the single pass can subtract the keys' mean and make up for it afterwards.

    Extra tokens would meet the means of all sequences, and their pass does not measure the sums that a softcap needs.
    Under a low softcap, a row's slopes lie too far from that at its maximum for `ds_sums` to be accurate, and
    under a sink the maximum may be no key's at all.
    """
    softcap, has_extras = problem.scoring.softcap, problem.scoring.extras > 0
    if softcap is not None:
        return softcap >= _LEAST_SOFTCAP and not has_extras and SINK not in problem.scoring.places
    return not has_extras or count_sequences(problem, selection) == 1


def _passes(problem: Problem, needs_grad: NeedsGrad, selection: Selection | None = None) -> list[Pass]:
    """Choose backward's passes: a single one where possible.

    That one adds up dQ in any order, so deterministic mode cannot use it.
    """
    query: list[Pass] = ["wide query" if needs_grad.wide_query else "query"] if needs_grad.query else []
    if backward_width(problem) == 256:  # Registers hold a single gradient this wide.
        singles: list[tuple[Pass, bool]] = [("key", needs_grad.key), ("value", needs_grad.value)]
        return query + [which for which, want in singles if want]
    if not (needs_grad.key or needs_grad.value):
        return query
    is_apart = is_narrow(problem) or torch.are_deterministic_algorithms_enabled()  # Partial dQs take two warpgroups.
    return ["all"] if query and not is_apart and _can_center_keys(problem, selection) else [*query, "key and value"]


class _Shared(NamedTuple):
    """By the passes over one problem."""

    problem: Problem
    terms: Sequence[Tensor]
    streamed: Streaming
    score_mod: ScoreMod | tuple[()]
    stats: Statistics
    selection: Selection | None = None
    ds_sums: Operand | tuple[()] = ()


def backward(
    problem: Problem, inputs: Inputs, outputs: Outputs, grad_outputs: GradOutputs, needs_grad: NeedsGrad
) -> Gradients:
    if use_halo_kernel_in_backward(problem):
        return halos.backward(problem, inputs, outputs, grad_outputs, needs_grad)
    if use_halo_kernel(problem) and halos_beat_tiles(problem):
        return portable.backward(problem, inputs, outputs, grad_outputs, needs_grad)
    (query, key, value), terms = _addressable(problem, inputs), inputs.terms
    grad = addressable(grad_outputs.out, problem.geometry.row_shape, problem.geometry.dilation)
    passes, means = _passes(problem, needs_grad, inputs.selection), key_means(problem, inputs, needs_grad.query)
    sums = _accumulators(problem, outputs.lse) if "all" in passes else None
    stats = statistics(problem, inputs, outputs, GradOutputs(grad, grad_outputs.lse), means, sums)
    total, ds_sums = sums or (None, ())
    score_mod = score_mod_for(problem, terms, inputs.selection)
    shared = _Shared(problem, terms, streaming(problem, terms), score_mod, stats, inputs.selection, ds_sums)
    dq = query.new_empty(query.shape) if needs_grad.query and total is None else None
    remainder = query.new_empty(query.shape) if "wide query" in passes else None
    split = with_smaller_groups(problem, False)
    dk = key.new_empty(split.shapes[1]) if {"all", "key and value", "key"} & set(passes) else None
    dv = value.new_empty(split.shapes[2]) if {"all", "key and value", "value"} & set(passes) else None
    calls: list[Call] = []
    for which in passes:
        if which in QUERY_PASSES:
            calls += _calls(shared, which, (query, grad, key, value), (dq, remainder, None))
        else:
            calls += _calls(shared._replace(problem=split), which, (key, value, query, grad), (dk, dv, total))
    extra = None
    if are_wanted(problem, needs_grad) or (problem.scoring.extras and total is not None):
        extra = ExtraPass.of(problem, extra_tensors(problem, terms), shared.score_mod, stats)
        calls += _extra_calls(extra, query, grad, total)
    _backward.launch_all(current_stream(problem.device), calls)
    grads = term_gradients(Backward(problem, inputs, outputs, grad, stats, shared.score_mod), needs_grad)
    if extra is not None:
        extra.collect(grads)
    if sums is not None:
        has_ds_sums = (
            grad_outputs.lse is not None or SINK in problem.scoring.places or problem.scoring.softcap is not None
        )
        dq = bwd_postprocess(
            problem, sums, means, has_ds_sums, torch.float32 if needs_grad.wide_query else problem.dtype
        )
    elif dq is not None and remainder is not None:
        dq = dq.float().add_(remainder)
    return added_up(Gradients(dq, dk, dv, grads), problem.kv_heads)


def _accumulators(problem: Problem, lse: Tensor) -> Accumulators:
    """Allocate the single pass's float32 sums. Those of dS lie head by head, so that a box's are side by side."""
    tokens = problem.geometry.row_shape
    ds_sums = lse.new_empty((problem.batch, problem.heads, *tokens)).movedim(1, -1)
    return Accumulators(lse.new_empty(problem.shapes[0]), per_row(ds_sums, tokens))


def _extra_calls(extra: ExtraPass, query: Tensor, grad: Tensor, total: Tensor | None) -> Iterator[Call]:
    problem, shared = extra.problem, _Shared(extra.problem, (), NOT_STREAMED, extra.score_mod, extra.stats)
    query, key, value = _addressable(problem, Inputs(query, extra.key, extra.value))
    grad = addressable(grad, problem.geometry.row_shape, problem.geometry.dilation)
    passes: list[Pass] = _passes(problem, NeedsGrad(False, True, True)) if total is None else ["all"]
    for which in passes:
        yield from _calls(shared, which, (key, value, query, grad), (extra.key_grad, extra.value_grad, total))


@functools.lru_cache(maxsize=1024)
def _backward_launches(problem: Problem, which: Pass, streamed: Streaming, *layouts: Layout) -> list[_Launch]:
    config, cut = backward_for(problem, which, streamed)
    geometry, width = cut.geometry, config.width
    partial_dq = (config.partial_dq_box, config.partial_dq_width) if config.column_grad else (config.column_box, width)
    launches = []
    for part in geometry.parts:
        rows = geometry.row_shape, part.rows, geometry.dilation, config.row_box, width
        columns = geometry.column_shape, part.columns, geometry.dilation, config.column_box, width
        sides = rows, rows, columns, columns, rows, rows, (*columns[:3], *partial_dq)
        templates = [template(layout, *side) for layout, side in zip(layouts, sides, strict=True)]
        launches.append(_Launch.of(templates))
    return launches


def _calls(
    shared: _Shared, which: Pass, inputs: tuple[Tensor, ...], grads: tuple[Tensor | None, ...]
) -> Iterator[Call]:
    """Make the launches of one pass.

    `inputs` are the Q/K and dO/V inputs of the rows and then of the columns. Each stands in for an unused gradient.
    """
    problem, terms, streamed, score_mod, stats, selection, ds_sums = shared
    config, cut = backward_for(problem, which, streamed)
    tensors = *inputs, *(tensor if grad is None else grad for tensor, grad in zip(inputs, grads, strict=False))
    stream, more = current_stream(problem.device), described(problem, terms, config)
    parts, most = _schedules(problem, selection, cut, config, stream)
    launches = _backward_launches(problem, which, streamed, *map(Layout.of, tensors))
    measured = ds_sums if config.measures_ds else ()
    copies = problem.kv_heads // inputs[0].shape[-2] if config.rows_are_keys else 1
    for schedule, (templates, placements) in zip(parts, launches, strict=True):
        rest = (
            placements,
            stats,
            measured,
            schedule,
            counter_for(stream),
            problem.group,
            copies,
            scale_of(problem),
            score_mod,
        )
        yield Call(min(schedule.items, most), config, (*map(describe, templates, tensors), *rest, *more))
