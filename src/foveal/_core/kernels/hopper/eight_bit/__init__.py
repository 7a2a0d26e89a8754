"""Planning the launches of forward in 8 bits: those of `common/quantising.py`, and then one kernel of its own."""

from __future__ import annotations

from ....._runtime import Buffer, Descriptor, Kernel
from ....planning.plan import Tiling
from ....planning.problem import Problem
from ...common.operands import per_row
from ...common.quantising import quantise
from ...common.score_mod import score_mod_for
from ...common.sequence_bounds import add_check, check_of
from ...contract import Inputs, Outputs
from ..descriptors import Placement, describe
from ..schedules import schedules_for
from .config import config_for
from .kernel import eight_bit_kernel

_kernel = Kernel(eight_bit_kernel)


def tiling(problem: Problem) -> Tiling:
    return config_for(problem)[1]


def _describe_slots(boxes: Buffer) -> tuple[Descriptor, Placement]:
    """Describe `[batch, heads, slots, rows, width]` so that a box is one slot, which `y` numbers."""
    _, _, slots, rows, width = boxes.shape
    return describe(boxes.permute(0, 2, 3, 1, 4), (1, slots, rows), (1, slots, rows), (1, 1, 1), (1, 1, rows), width)


def forward(problem: Problem, inputs: Inputs[Buffer], outputs: Outputs[Buffer]) -> None:
    """Quantise, and add one launch for each part of the geometry."""
    geometry, planner, (config, tiling) = problem.geometry, inputs.query.planner, config_for(problem)
    add_check(check_of(problem, inputs))
    query, query_rows, boxes = quantise(problem, inputs, config.column_box)
    lse, score_mod = per_row(outputs.lse, geometry.row_shape), score_mod_for(problem, inputs.terms, inputs.selection)
    for schedule, programs in schedules_for(planner, problem, inputs.selection, tiling, config, problem.heads):
        rows = geometry.row_shape, schedule.rows, geometry.dilation, config.row_box
        descriptors, placements = zip(
            describe(query, *rows, config.width, config.varlen),
            _describe_slots(boxes.key),
            _describe_slots(boxes.value),
            describe(outputs.out, *rows, config.value_width, config.varlen),
            strict=True,
        )
        work = query_rows, boxes, lse, schedule, planner.counter(), problem.group, score_mod
        planner.launch(_kernel, programs, config, *descriptors, placements, *work)
