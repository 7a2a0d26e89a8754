"""The form of `hopper` for small windows on a map, where a tile of 8×8 rows shares one halo."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ....._runtime.replay import Layout
from ....planning.plan import Tiling
from ....planning.problem import Problem
from ....planning.shared_halos import ROW_BOX, STRIP
from ...common.bwd_preprocess import Statistics, empty_statistics
from ...common.device_tables import BlockSchedule, schedules
from ...common.key_means import key_means
from ...common.launch import Call, Kernel
from ...common.operands import per_row
from ...common.saving import RowOutputs
from ...common.score_mod import ScoreMod, scale_of, score_mod_for
from ...common.streams import current_stream
from ...contract import Gradients, GradOutputs, Inputs, NeedsGrad, Outputs
from ...portable.terms import Backward, term_gradients
from ..descriptors import Placement, Template, addressable, describe, template
from .config import PROGRAMS, ROWS, Config, Pass, batch_heads_per_program, config_for
from .kernel import halo_kernel
from .lines import encode_masks
from .state import Deal, Sides, Sources
from .table import room_for_sums, table_gradient

_kernel = Kernel(halo_kernel)
_UNUSED = None, Placement(0, 0, 0, 0, 0)
FEWEST_SUMMED = 8
"""From dim 32, a program's sums for a table take less memory than dQ in float32 for that many batch-heads."""


def tiling(problem: Problem) -> Tiling:
    """Return forward's tiling, with a step that counts only the lines that a warp takes."""
    config, cut = config_for(problem, "forward")
    return dataclasses.replace(cut, step=(ROWS, config.most_lines * STRIP[2]))


@functools.lru_cache(maxsize=1024)
def _templates(problem: Problem, which: Pass, *layouts: Layout | None) -> list[tuple[list[Template | None], Sides]]:
    """Return each part's descriptor fields and placements."""
    config, cut = config_for(problem, which)
    geometry, parts = cut.geometry, []
    for part in geometry.parts:
        rows = geometry.row_shape, part.rows, geometry.dilation, ROW_BOX, config.width
        columns = geometry.column_shape, part.columns, geometry.dilation, STRIP, config.width
        sides = zip(layouts, (rows, rows, columns, columns, rows, rows), strict=True)
        pairs = [_UNUSED if layout is None else template(layout, *side) for layout, side in sides]
        parts.append(([fields for fields, _ in pairs], Sides(*[placement for _, placement in pairs])))
    return parts


def _dealt(problem: Problem, which: Pass) -> Iterator[tuple[BlockSchedule, Deal, int]]:
    """Yield each part's schedule, deal and number of programs. A program's batch-heads share their biases."""
    assert problem.hardware is not None
    config, cut = config_for(problem, which)
    at_once, step = problem.hardware.multiprocessors * PROGRAMS, problem.heads if config.biases else 1
    for schedule in schedules(cut, encode_masks, current_stream(problem.device), problem.batch, problem.heads, at_once):
        lanes = schedule.tile_count * step
        batch_heads = batch_heads_per_program(schedule.items // lanes, lanes, at_once)
        yield schedule, Deal(batch_heads, step), lanes * -(-(schedule.items // lanes) // batch_heads)


def _calls(
    problem: Problem, config: Config, tensors: Sides, numbers: Any, score_mod: ScoreMod | tuple[()], sums: Any = None
) -> Iterator[Call]:
    """Yield a pass's launch for each part. `sums` has a tensor for each part, if the pass is for a table."""
    vectors = (problem.value_dim // 8,) if config.has_residual else ()
    which, layouts = config.which, [None if t is None else Layout.of(t) for t in tensors]
    parts = zip(_dealt(problem, which), _templates(problem, which, *layouts), strict=True)
    for at, ((schedule, deal, programs), (templates, placements)) in enumerate(parts):
        descriptors = [each and describe(each, tensor) for each, tensor in zip(templates, tensors, strict=True)]
        rest = numbers, (sums[at],) if sums else vectors, schedule, deal, scale_of(problem), score_mod
        yield Call(programs, config, (*descriptors, placements, *rest))


def _addressable(problem: Problem, *tensors: Tensor) -> list[Tensor]:
    """Make the query, key and value, and perhaps the output's gradient, addressable by TMA."""
    geometry = problem.geometry
    shapes = geometry.row_shape, geometry.column_shape, geometry.column_shape, geometry.row_shape
    return [addressable(tensor, shape, geometry.dilation) for tensor, shape in zip(tensors, shapes, strict=False)]


def forward(problem: Problem, inputs: Inputs, outputs: Outputs) -> None:
    query, key, value = _addressable(problem, *inputs[:3])
    numbers = RowOutputs.of(outputs, problem.geometry.row_shape)
    tensors, score_mod = Sides(query, None, key, value, outputs.out, None), score_mod_for(problem, inputs.terms, None)
    config, _ = config_for(problem, "forward", False, outputs.row_stats is not None, outputs.residual is not None)
    for programs, _, arguments in _calls(problem, config, tensors, numbers, score_mod):
        _kernel.launch(current_stream(problem.device), programs, config, *arguments)


def _table_sums(problem: Problem, table: Tensor) -> list[Tensor]:
    """Allocate each part's sums for a table's gradient.

    Return none where programs take too few batch-heads. `portable`'s pass then adds up several tiles instead.
    """
    dealt = list(_dealt(problem, "table and queries"))
    if any(deal.batch_heads < FEWEST_SUMMED for _, deal, _ in dealt):
        return []
    return [room_for_sums(table, programs) for _, _, programs in dealt]


def _sources(problem: Problem, outputs: Outputs, grad_outputs: GradOutputs, stats: Statistics) -> Sources:
    lse, tokens = outputs.lse, problem.geometry.row_shape
    assert outputs.row_stats is not None
    grad_lse = per_row(lse if grad_outputs.lse is None else grad_outputs.lse, tokens)
    return Sources(per_row(lse, tokens), outputs.row_stats, grad_lse, stats)


def backward(
    problem: Problem, inputs: Inputs, outputs: Outputs, grad_outputs: GradOutputs, needs_grad: NeedsGrad
) -> Gradients:
    """Run the queries' pass and then the keys'. The first always runs, since it measures the deltas."""
    query, key, value, grad = _addressable(problem, *inputs[:3], grad_outputs.out)
    sums = _table_sums(problem, inputs.terms[0]) if any(needs_grad.terms) else []
    stats = empty_statistics(problem, outputs.lse, key_means(problem, inputs, needs_grad.query))
    dq, dk, dv, score_mod = query.new_empty(query.shape), None, None, score_mod_for(problem, inputs.terms, None)
    config, _ = config_for(problem, "table and queries" if sums else "queries", grad_outputs.lse is not None)
    sources = _sources(problem, outputs, grad_outputs, stats)
    calls = list(_calls(problem, config, Sides(query, grad, key, value, dq, None), sources, score_mod, sums))
    if needs_grad.key or needs_grad.value:
        dk, dv = key.new_empty(key.shape), value.new_empty(value.shape)
        config, _ = config_for(problem, "keys")
        calls += _calls(problem, config, Sides(key, value, query, grad, dk, dv), stats, score_mod)
    _kernel.launch_all(current_stream(problem.device), calls)
    if sums:
        return Gradients(dq, dk, dv, [table_gradient(inputs.terms[0], sums)])
    return Gradients(dq, dk, dv, term_gradients(Backward(problem, inputs, outputs, grad, stats, score_mod), needs_grad))
