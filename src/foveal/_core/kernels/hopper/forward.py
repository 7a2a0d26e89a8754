"""Planning the launches of the tiled forward kernel."""

from __future__ import annotations

from ...._runtime import Buffer, Kernel
from ...planning.plan import Tiling
from ...planning.problem import Problem
from ..common.saving import RowOutputs
from ..common.score_mod import scale_of, score_mod_for
from ..contract import Inputs, Outputs
from .config import forward_for
from .descriptors import all_addressable, describe
from .forward_kernel import forward_kernel
from .schedules import schedules_for
from .terms import described, streaming

_kernel = Kernel(forward_kernel)


def tiling(problem: Problem) -> Tiling:
    return forward_for(problem)[1]


def reads_residual(problem: Problem) -> bool:
    return True


def forward(problem: Problem, inputs: Inputs[Buffer], outputs: Outputs[Buffer]) -> None:
    """Add one launch for each part of the geometry."""
    geometry, terms, planner = problem.geometry, inputs.terms, inputs.query.planner
    query, key, value = all_addressable(geometry, *inputs[:3])
    config, tiling = forward_for(problem, streaming(problem, terms), saves=outputs.row_stats is not None)
    row_outputs, score_mod = RowOutputs.of(outputs, geometry.row_shape), score_mod_for(problem, terms, inputs.selection)
    scoring = problem.group, scale_of(problem), score_mod, *described(problem, terms, config)
    for schedule, programs in schedules_for(planner, problem, inputs.selection, tiling, config):
        rows = geometry.row_shape, schedule.rows, geometry.dilation, config.row_box
        columns = geometry.column_shape, schedule.columns, geometry.dilation, config.column_box
        descriptors, placements = zip(
            describe(query, *rows, config.width, config.varlen),
            describe(key, *columns, config.width, config.varlen),
            describe(value, *columns, config.value_width, config.varlen),
            describe(outputs.out, *rows, config.value_width, config.varlen),
            strict=True,
        )
        work = row_outputs, problem.value_dim // 8, schedule, planner.counter()
        planner.launch(_kernel, programs, config, *descriptors, placements, *work, *scoring)
