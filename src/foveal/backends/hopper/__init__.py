"""Gluon kernels for sm_90, in float16 and bfloat16: TMA boxes, wgmma and warp specialisation."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...planning.plan import Tiling
from ...planning.problem import Problem
from ..contract import Gradients, Incoming, Inputs, Outputs, Wanted
from ..gpu.launch import Call, Kernel
from ..gpu.operands import VECTOR_BYTES, Operand, Strides, strides_of
from ..gpu.resident import walks
from ..gpu.softmax import Scale, scale_argument
from ..gpu.statistics import Statistics, statistics
from ..gpu.streams import current_stream
from .backward_kernel import backward_kernel
from .blueprint import Forward, Pass, backward_for, backward_width, forward_for
from .descriptors import Layout, Placement, Template, addressable, can_address, describe, template
from .forward_kernel import forward_kernel
from .masks import encode_masks
from .narrow import narrow
from .schedule import counter_for

_forward, _backward = Kernel(forward_kernel), Kernel(backward_kernel)


def tiling(problem: Problem) -> Tiling:
    return forward_for(problem)[1]


class _Launch(NamedTuple):
    """What the launch for one part of a geometry needs that stays the same from call to call."""

    templates: tuple[Template, ...]
    placements: tuple[Placement, ...]

    @staticmethod
    def of(described: Sequence[tuple[Template, Placement]]) -> _Launch:
        return _Launch(tuple(fields for fields, _ in described), tuple(placement for _, placement in described))


class _Forward(NamedTuple):
    blueprint: Forward
    tiling: Tiling
    launches: list[_Launch]
    lse_strides: Strides
    scale: Scale


@functools.lru_cache(maxsize=1024)
def _prepare_forward(problem: Problem, *input_strides: tuple[int, ...]) -> _Forward | None:
    """None if TMA cannot address one of the inputs."""
    geometry, (blueprint, cut) = problem.geometry, forward_for(problem)
    queries, keys, dilation = geometry.row_shape, geometry.column_shape, geometry.dilation
    if not all(map(can_address, problem.shapes, input_strides, (queries, keys, keys), (dilation,) * 3)):
        return None
    query, key, value = (Layout(*each, problem.dtype) for each in zip(problem.shapes, input_strides, strict=True))
    (out_shape, out_strides), (lse_shape, lse_strides) = problem.output_layouts
    out = Layout(out_shape, out_strides, problem.dtype)
    launches = []
    for part in geometry.parts:
        described = (
            template(query, queries, part.rows, dilation, blueprint.row_box, blueprint.width),
            template(key, keys, part.columns, dilation, blueprint.column_box, blueprint.width),
            template(value, keys, part.columns, dilation, blueprint.column_box, blueprint.value_width),
            template(out, queries, part.rows, dilation, blueprint.row_box, blueprint.value_width),
        )
        launches.append(_Launch.of(described))
    per_row = strides_of((*lse_shape, 1), (*lse_strides, 0), queries)
    assert per_row is not None
    return _Forward(blueprint, cut, launches, per_row, scale_argument(problem.scale))


def _programs(problem: Problem) -> int:
    assert problem.hardware is not None
    return problem.hardware.multiprocessors


def forward(problem: Problem, inputs: Inputs, outputs: Outputs) -> None:
    query, key, value, _ = inputs
    prepared = _prepare_forward(problem, query.stride(), key.stride(), value.stride())
    if prepared is None or (query.data_ptr() | key.data_ptr() | value.data_ptr()) % VECTOR_BYTES:
        query, key, value, _ = _addressable(problem, inputs)
        prepared = _prepare_forward(problem, query.stride(), key.stride(), value.stride())
        assert prepared is not None
    blueprint, cut, launches, lse_strides, scale = prepared
    lse, stream, most = Operand(outputs.lse, lse_strides), current_stream(problem.device), _programs(problem)
    parts = walks(cut, encode_masks, stream, problem.batch, problem.heads, most)
    for walk, (templates, placements) in zip(parts, launches, strict=True):
        descriptors = map(describe, templates, (query, key, value, outputs.out))
        rest = placements, lse, walk, counter_for(stream), problem.group, scale
        _forward.launch(stream, min(walk.items, most), blueprint, *descriptors, *rest)


def _addressable(problem: Problem, inputs: Inputs) -> Inputs:
    queries, keys, dilation = problem.geometry.row_shape, problem.geometry.column_shape, problem.geometry.dilation
    return Inputs(*map(addressable, inputs, (queries, keys, keys), (dilation,) * 3))


def _passes(problem: Problem, wanted: Wanted) -> list[Pass]:
    """One pass where it can be. Its sums into the query's gradient land in any order, so it is not repeatable."""
    query: list[Pass] = ["query"] if wanted.query else []
    if backward_width(problem) == 256:  # Registers hold a single gradient this wide.
        singles: list[tuple[Pass, bool]] = [("key", wanted.key), ("value", wanted.value)]
        return query + [which for which, want in singles if want]
    if not (wanted.key or wanted.value):
        return query
    return ["all"] if query and not torch.are_deterministic_algorithms_enabled() else [*query, "key and value"]


def backward(problem: Problem, inputs: Inputs, outputs: Outputs, incoming: Incoming, wanted: Wanted) -> Gradients:
    query, key, value, _ = _addressable(problem, inputs)
    grad = addressable(incoming.out, problem.geometry.row_shape, problem.geometry.dilation)
    passes = _passes(problem, wanted)
    total = query.new_empty(query.shape, dtype=torch.float32) if "all" in passes else None
    stats = statistics(problem, outputs, Incoming(grad, incoming.lse), explicit=False, clear=total)
    dq = query.new_empty(query.shape) if "query" in passes else None
    dk = key.new_empty(key.shape) if {"all", "key and value", "key"} & set(passes) else None
    dv = value.new_empty(value.shape) if {"all", "key and value", "value"} & set(passes) else None
    calls: list[Call] = []
    for which in passes:
        if which == "query":
            calls += _calls(problem, which, (query, grad, key, value), (dq, None, None), stats)
        else:
            calls += _calls(problem, which, (key, value, query, grad), (dk, dv, total), stats)
    _backward.launch_all(current_stream(problem.device), calls)
    return Gradients(dq if total is None else narrow(total, problem.scale, problem.dtype), dk, dv)


@functools.lru_cache(maxsize=1024)
def _backward_launches(problem: Problem, which: Pass, *layouts: Layout) -> list[_Launch]:
    blueprint, cut = backward_for(problem, which)
    geometry, width = cut.geometry, blueprint.width
    share = (blueprint.share_box, blueprint.share_width) if blueprint.column_grad else (blueprint.column_box, width)
    launches = []
    for part in geometry.parts:
        rows = geometry.row_shape, part.rows, geometry.dilation, blueprint.row_box, width
        columns = geometry.column_shape, part.columns, geometry.dilation, blueprint.column_box, width
        sides = rows, rows, columns, columns, rows, rows, (*columns[:3], *share)
        described = [template(layout, *side) for layout, side in zip(layouts, sides, strict=True)]
        launches.append(_Launch.of(described))
    return launches


def _calls(
    problem: Problem, which: Pass, inputs: tuple[Tensor, ...], grads: tuple[Tensor | None, ...], stats: Statistics
) -> Iterator[Call]:
    """`inputs` are the scorers and carriers of the rows and then the columns; each stands in for an unused gradient."""
    blueprint, cut = backward_for(problem, which)
    tensors = *inputs, *(tensor if grad is None else grad for tensor, grad in zip(inputs, grads, strict=False))
    heads = problem.kv_heads if blueprint.rows_are_keys else problem.heads
    stream, most, scale = current_stream(problem.device), _programs(problem), scale_argument(problem.scale)
    parts = walks(cut, encode_masks, stream, problem.batch, heads, most)
    launches = _backward_launches(problem, which, *map(Layout.of, tensors))
    for walk, (templates, placements) in zip(parts, launches, strict=True):
        rest = placements, stats, walk, counter_for(stream), problem.group, scale
        yield Call(min(walk.items, most), blueprint, (*map(describe, templates, tensors), *rest))
