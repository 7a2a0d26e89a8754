"""The form of `hopper` for small windows on a map, where a tile of 8×8 rows shares one halo."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from ....._runtime import Buffer, Kernel, Planner
from ....planning.plan import Tiling
from ....planning.problem import Problem
from ....planning.shared_halos import ROW_BOX, STRIP, use_halo_kernel_in_backward
from ...common.bwd_preprocess import Statistics, empty_statistics
from ...common.device_tables import BlockSchedule, schedules
from ...common.key_means import key_means
from ...common.operands import per_row
from ...common.saving import RowOutputs
from ...common.score_mod import ScoreMod, scale_of, score_mod_for
from ...contract import Gradients, GradOutputs, Inputs, NeedsGrad, Outputs
from ...portable.terms import Backward, term_gradients
from ..descriptors import Placement, all_addressable, describe
from .config import ROWS, Config, Pass, batch_heads_per_program, config_for
from .kernel import halo_kernel
from .lines import encode_masks
from .state import Assignment, Sides, Sources
from .table import room_for_sums, table_gradient

_kernel = Kernel(halo_kernel)
_UNUSED = None, Placement(0, 0, 0, 0, 0)
FEWEST_SUMMED = 8
"""From dim 32, a program's sums for a table take less memory than dQ in float32 for that many batch-heads."""


def tiling(problem: Problem) -> Tiling:
    """Return forward's tiling, with a step that counts only the lines that a warp takes."""
    config, cut = config_for(problem, "forward")
    return dataclasses.replace(cut, step=(ROWS, config.most_lines * STRIP[2]))


def reads_residual(problem: Problem) -> bool:
    return not use_halo_kernel_in_backward(problem)


def _assign(planner: Planner, problem: Problem, which: Pass) -> Iterator[tuple[BlockSchedule, Assignment, int]]:
    """Yield each part's schedule, assignment and number of programs. A program's batch-heads share their biases."""
    assert problem.hardware is not None
    config, cut = config_for(problem, which)
    at_once, step = problem.hardware.multiprocessors * config.programs, problem.heads if config.biases else 1
    for schedule in schedules(planner, cut, encode_masks, problem.batch, problem.heads, at_once):
        lanes = schedule.tile_count * step
        batch_heads = batch_heads_per_program(schedule.items // lanes, lanes, at_once)
        yield schedule, Assignment(batch_heads, step), lanes * -(-(schedule.items // lanes) // batch_heads)


def add_pass(
    problem: Problem, config: Config, buffers: Sides, numbers: Any, score_mod: ScoreMod | tuple[()], by_part: Any = None
) -> None:
    """Add a pass's launch for each part. `by_part` has each one's sums for a table, or its slots."""
    planner, geometry = buffers.row_qk.planner, config_for(problem, config.which)[1].geometry
    vectors = (problem.value_dim // 8,) if config.has_residual else ()
    for at, (schedule, assignment, programs) in enumerate(_assign(planner, problem, config.which)):
        rows = geometry.row_shape, schedule.rows, geometry.dilation, ROW_BOX, config.width
        columns = geometry.column_shape, schedule.columns, geometry.dilation, STRIP, config.width
        sides = zip(buffers, (rows, rows, columns, columns, rows, rows), strict=True)
        descriptors, placements = zip(*(_UNUSED if b is None else describe(b, *side) for b, side in sides), strict=True)
        rest = numbers, (by_part[at],) if by_part else vectors, schedule, assignment, scale_of(problem), score_mod
        planner.launch(_kernel, programs, config, *descriptors, Sides(*placements), *rest)


def forward(problem: Problem, inputs: Inputs, outputs: Outputs) -> None:
    query, key, value = all_addressable(problem.geometry, *inputs[:3])
    numbers = RowOutputs.of(outputs, problem.geometry.row_shape)
    buffers, score_mod = Sides(query, None, key, value, outputs.out, None), score_mod_for(problem, inputs.terms, None)
    config, _ = config_for(problem, "forward", False, outputs.row_stats is not None, outputs.residual is not None)
    add_pass(problem, config, buffers, numbers, score_mod)


def _table_sums(problem: Problem, table: Buffer) -> list[Buffer]:
    """Allocate each part's sums for a table's gradient.

    Return none where programs take too few batch-heads. `portable`'s pass then adds up several tiles instead.
    """
    assigned = list(_assign(table.planner, problem, "table and queries"))
    if any(assignment.batch_heads < FEWEST_SUMMED for _, assignment, _ in assigned):
        return []
    return [room_for_sums(table, programs) for _, _, programs in assigned]


def _sources(problem: Problem, outputs: Outputs, grad_outputs: GradOutputs, stats: Statistics) -> Sources:
    lse, tokens = outputs.lse, problem.geometry.row_shape
    assert outputs.row_stats is not None
    grad_lse = per_row(lse if grad_outputs.lse is None else grad_outputs.lse, tokens)
    return Sources(per_row(lse, tokens), outputs.row_stats, grad_lse, stats)


def backward(
    problem: Problem, inputs: Inputs, outputs: Outputs, grad_outputs: GradOutputs, needs_grad: NeedsGrad
) -> Gradients:
    """Run the queries' pass and then the keys'. The first always runs, since it measures the deltas."""
    query, key, value, grad = all_addressable(problem.geometry, *inputs[:3], grad_outputs.out)
    sums = _table_sums(problem, inputs.terms[0]) if any(needs_grad.terms) else []
    stats = empty_statistics(problem, outputs.lse, key_means(problem, inputs, needs_grad.query))
    dq, dk, dv, score_mod = query.new_empty(query.shape), None, None, score_mod_for(problem, inputs.terms, None)
    config, _ = config_for(problem, "table and queries" if sums else "queries", grad_outputs.lse is not None)
    sources = _sources(problem, outputs, grad_outputs, stats)
    add_pass(problem, config, Sides(query, grad, key, value, dq, None), sources, score_mod, sums)
    if needs_grad.key or needs_grad.value:
        dk, dv = key.new_empty(key.shape), value.new_empty(value.shape)
        config, _ = config_for(problem, "keys")
        add_pass(problem, config, Sides(key, value, query, grad, dk, dv), stats, score_mod)
    if sums:
        return Gradients(dq, dk, dv, [table_gradient(inputs.terms[0], sums)])
    return Gradients(dq, dk, dv, term_gradients(Backward(problem, inputs, outputs, grad, stats, score_mod), needs_grad))
