"""Gluon kernels for sm_90, in float16 and bfloat16: TMA boxes, wgmma and warp specialisation."""

from __future__ import annotations

import torch
from torch import Tensor

from ...patterns.geometry import Triple
from ...planning.plan import Tiling
from ...planning.problem import Problem
from ..contract import Gradients, Incoming, Inputs, Outputs, Wanted
from ..gpu.launch import Kernel
from ..gpu.operands import Operand, operand, per_row
from ..gpu.resident import Walk, walks
from ..gpu.softmax import scale_argument
from ..gpu.statistics import Statistics, statistics
from .backward_kernel import backward_kernel
from .blueprint import Pass, backward_for, backward_width, forward_for
from .descriptors import addressable, describe
from .forward_kernel import forward_kernel
from .masks import encode_masks
from .narrow import narrow
from .schedule import counter_for

_forward, _backward = Kernel(forward_kernel), Kernel(backward_kernel)


def tiling(problem: Problem) -> Tiling:
    return forward_for(problem)[1]


def _walks(problem: Problem, cut: Tiling, heads: int) -> list[tuple[Walk, int]]:
    """Each part's walk, and how many programs share it."""
    assert problem.hardware is not None
    most = problem.hardware.multiprocessors
    parts = walks(cut, encode_masks, problem.device, problem.batch, heads, most)
    return [(walk, min(walk.items, most)) for walk in parts]


def forward(problem: Problem, inputs: Inputs, outputs: Outputs) -> None:
    geometry, device = problem.geometry, problem.device
    queries, keys, dilation = geometry.row_shape, geometry.column_shape, geometry.dilation
    blueprint, cut = forward_for(problem)
    query, out = addressable(inputs.query, queries, dilation), operand(outputs.out, queries)
    key, value = addressable(inputs.key, keys, dilation), addressable(inputs.value, keys, dilation)
    lse, scale = per_row(outputs.lse, queries), scale_argument(problem.scale)
    for walk, programs in _walks(problem, cut, problem.heads):
        descriptors, placements = zip(
            describe(query, walk.rows, dilation, blueprint.row_box, blueprint.width),
            describe(key, walk.columns, dilation, blueprint.column_box, blueprint.width),
            describe(value, walk.columns, dilation, blueprint.column_box, blueprint.value_width),
            describe(out, walk.rows, dilation, blueprint.row_box, blueprint.value_width),
            strict=True,
        )
        _forward.launch(
            device, programs, blueprint, *descriptors, placements, lse, walk, counter_for(device), problem.group, scale
        )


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
    queries, keys, dilation = problem.geometry.row_shape, problem.geometry.column_shape, problem.geometry.dilation
    query_side = addressable(inputs.query, queries, dilation), addressable(incoming.out, queries, dilation)
    key_side = addressable(inputs.key, keys, dilation), addressable(inputs.value, keys, dilation)
    passes = _passes(problem, wanted)

    def new(like: Tensor, tokens: Triple, dtype: torch.dtype = problem.dtype) -> Operand:
        return operand(like.new_empty(like.shape, dtype=dtype), tokens)

    total = new(inputs.query, queries, torch.float32) if "all" in passes else None
    incoming = Incoming(query_side[1].data, incoming.lse)
    stats = statistics(problem, outputs, incoming, explicit=False, clear=total and total.data)
    dq = new(inputs.query, queries) if "query" in passes else None
    dk = new(inputs.key, keys) if {"all", "key and value", "key"} & set(passes) else None
    dv = new(inputs.value, keys) if {"all", "key and value", "value"} & set(passes) else None
    for which in passes:
        if which == "query":
            _run_pass(problem, which, query_side, key_side, (dq, None, None), stats)
        else:
            _run_pass(problem, which, key_side, query_side, (dk, dv, total), stats)
    grad_query = narrow(total.data, problem.scale, problem.dtype) if total else dq and dq.data
    return Gradients(grad_query, dk and dk.data, dv and dv.data)


def _run_pass(
    problem: Problem,
    which: Pass,
    rows: tuple[Operand, Operand],
    columns: tuple[Operand, Operand],
    grads: tuple[Operand | None, Operand | None, Operand | None],
    stats: Statistics,
) -> None:
    """`grads` are those of the rows' scorer and carrier and of the columns' scorer; inputs stand in for unused ones."""
    blueprint, cut = backward_for(problem, which)
    row_views = *rows, grads[0] or rows[0], grads[1] or rows[1]
    share = (blueprint.share_box, blueprint.share_width) if grads[2] else (blueprint.column_box, blueprint.width)
    for walk, programs in _walks(problem, cut, problem.kv_heads if blueprint.rows_are_keys else problem.heads):
        by_row = [describe(view, walk.rows, walk.dilation, blueprint.row_box, blueprint.width) for view in row_views]
        descriptors, placements = zip(
            *by_row[:2],
            *(describe(view, walk.columns, walk.dilation, blueprint.column_box, blueprint.width) for view in columns),
            *by_row[2:],
            describe(grads[2] or columns[0], walk.columns, walk.dilation, *share),
            strict=True,
        )
        rest = stats, walk, counter_for(problem.device), problem.group, scale_argument(problem.scale)
        _backward.launch(problem.device, programs, blueprint, *descriptors, placements, *rest)
