"""The form of `hopper` for small windows on a map, where a tile of 8×8 rows shares one halo."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ....planning.plan import Tiling
from ....planning.problem import Problem
from ....planning.shared_halos import ROW_BOX, STRIP
from ....replay import Layout
from ...contract import Gradients, Incoming, Inputs, Outputs, Wanted
from ...gpu.key_means import key_means
from ...gpu.launch import Call, Kernel
from ...gpu.operands import per_row
from ...gpu.resident import Walk, walks
from ...gpu.saving import RowOutputs
from ...gpu.stage import Stage, scale_of, stage_for
from ...gpu.statistics import Statistics, empty_statistics
from ...gpu.streams import current_stream
from ...portable.terms import Backward, term_gradients
from ..descriptors import Placement, Template, addressable, describe, template
from .blueprint import PROGRAMS, ROWS, Blueprint, Pass, blueprint_for, slabs_per_program
from .kernel import halo_kernel
from .lines import encode_masks
from .state import Deal, Sides, Sources
from .table import room_for_sums, table_gradient

_kernel = Kernel(halo_kernel)
_UNUSED = None, Placement(0, 0, 0, 0, 0)
FEWEST_SUMMED = 8
"""From dim 32, a program's sums for a table take less memory than that many slabs of query gradient in float32."""


def tiling(problem: Problem) -> Tiling:
    """Its step counts only the lines that a warp takes."""
    blueprint, cut = blueprint_for(problem, "forward")
    return dataclasses.replace(cut, step=(ROWS, blueprint.most_lines * STRIP[2]))


@functools.lru_cache(maxsize=1024)
def _templates(problem: Problem, which: Pass, *layouts: Layout | None) -> list[tuple[list[Template | None], Sides]]:
    """For each part, with their placements."""
    blueprint, cut = blueprint_for(problem, which)
    geometry, parts = cut.geometry, []
    for part in geometry.parts:
        rows = geometry.row_shape, part.rows, geometry.dilation, ROW_BOX, blueprint.width
        columns = geometry.column_shape, part.columns, geometry.dilation, STRIP, blueprint.width
        sides = zip(layouts, (rows, rows, columns, columns, rows, rows), strict=True)
        pairs = [_UNUSED if layout is None else template(layout, *side) for layout, side in sides]
        parts.append(([fields for fields, _ in pairs], Sides(*[placement for _, placement in pairs])))
    return parts


def _dealt(problem: Problem, which: Pass) -> Iterator[tuple[Walk, Deal, int]]:
    """For each part: its walk, its deal and its programs. A program's slabs share their biases."""
    assert problem.hardware is not None
    blueprint, cut = blueprint_for(problem, which)
    at_once, step = problem.hardware.multiprocessors * PROGRAMS, problem.heads if blueprint.biases else 1
    for walk in walks(cut, encode_masks, current_stream(problem.device), problem.batch, problem.heads, at_once):
        lanes = walk.tile_count * step
        slabs = slabs_per_program(walk.items // lanes, lanes, at_once)
        yield walk, Deal(slabs, step), lanes * -(-(walk.items // lanes) // slabs)


def _calls(
    problem: Problem, blueprint: Blueprint, tensors: Sides, numbers: Any, stage: Stage | tuple[()], sums: Any = None
) -> Iterator[Call]:
    """`sums` has a tensor for each part, if the pass is for a table."""
    vectors = (problem.value_dim // 8,) if blueprint.has_residual else ()
    which, layouts = blueprint.which, [None if t is None else Layout.of(t) for t in tensors]
    parts = zip(_dealt(problem, which), _templates(problem, which, *layouts), strict=True)
    for at, ((walk, deal, programs), (templates, placements)) in enumerate(parts):
        descriptors = [each and describe(each, tensor) for each, tensor in zip(templates, tensors, strict=True)]
        rest = numbers, (sums[at],) if sums else vectors, walk, deal, scale_of(problem), stage
        yield Call(programs, blueprint, (*descriptors, placements, *rest))


def _addressable(problem: Problem, *tensors: Tensor) -> list[Tensor]:
    """Query, key and value, and perhaps the output's gradient."""
    geometry = problem.geometry
    shapes = geometry.row_shape, geometry.column_shape, geometry.column_shape, geometry.row_shape
    return [addressable(tensor, shape, geometry.dilation) for tensor, shape in zip(tensors, shapes, strict=False)]


def forward(problem: Problem, inputs: Inputs, outputs: Outputs) -> None:
    query, key, value = _addressable(problem, *inputs[:3])
    numbers = RowOutputs.of(outputs, problem.geometry.row_shape)
    tensors, stage = Sides(query, None, key, value, outputs.out, None), stage_for(problem, inputs.terms, None)
    blueprint, _ = blueprint_for(problem, "forward", False, outputs.row_stats is not None, outputs.residual is not None)
    for programs, _, arguments in _calls(problem, blueprint, tensors, numbers, stage):
        _kernel.launch(current_stream(problem.device), programs, blueprint, *arguments)


def _table_sums(problem: Problem, table: Tensor) -> list[Tensor]:
    """For each part; or nothing where programs take too few slabs, and `portable`'s pass must add up several tiles."""
    dealt = list(_dealt(problem, "table and queries"))
    if any(deal.slabs < FEWEST_SUMMED for _, deal, _ in dealt):
        return []
    return [room_for_sums(table, programs) for _, _, programs in dealt]


def _sources(problem: Problem, outputs: Outputs, incoming: Incoming, stats: Statistics) -> Sources:
    lse, tokens = outputs.lse, problem.geometry.row_shape
    assert outputs.row_stats is not None
    grad_lse = per_row(lse if incoming.lse is None else incoming.lse, tokens)
    return Sources(per_row(lse, tokens), outputs.row_stats, grad_lse, stats)


def backward(problem: Problem, inputs: Inputs, outputs: Outputs, incoming: Incoming, wanted: Wanted) -> Gradients:
    """The queries' pass runs whatever is wanted, as it measures the deltas."""
    query, key, value, grad = _addressable(problem, *inputs[:3], incoming.out)
    sums = _table_sums(problem, inputs.terms[0]) if any(wanted.terms) else []
    stats = empty_statistics(problem, outputs.lse, key_means(problem, inputs, wanted.query))
    dq, dk, dv, stage = query.new_empty(query.shape), None, None, stage_for(problem, inputs.terms, None)
    blueprint, _ = blueprint_for(problem, "table and queries" if sums else "queries", incoming.lse is not None)
    sources = _sources(problem, outputs, incoming, stats)
    calls = list(_calls(problem, blueprint, Sides(query, grad, key, value, dq, None), sources, stage, sums))
    if wanted.key or wanted.value:
        dk, dv = key.new_empty(key.shape), value.new_empty(value.shape)
        blueprint, _ = blueprint_for(problem, "keys")
        calls += _calls(problem, blueprint, Sides(key, value, query, grad, dk, dv), stats, stage)
    _kernel.launch_all(current_stream(problem.device), calls)
    if sums:
        return Gradients(dq, dk, dv, [table_gradient(inputs.terms[0], sums)])
    return Gradients(dq, dk, dv, term_gradients(Backward(problem, inputs, outputs, grad, stats, stage), wanted))
