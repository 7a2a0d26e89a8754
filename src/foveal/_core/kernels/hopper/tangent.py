"""Planning the launches of the tangent kernel. It takes head dims up to 128, a softcap and a sink."""

from __future__ import annotations

from dataclasses import replace

from ...._runtime import Kernel
from ...planning.plan import Tiling
from ...planning.problem import Problem, width_of
from ..common.saving import RowOutputs
from ..common.score_mod import scale_of, score_mod_for
from ..common.sequence_bounds import add_check, check_of
from ..contract import Outputs
from ..support import WIDEST
from ..tangents import Duals, TangentOutputs
from .config import Forward, channel_pieces, forward_for
from .descriptors import all_addressable, describe
from .schedules import schedules_for
from .tangent_kernel import tangent_kernel

_kernel = Kernel(tangent_kernel)


def _config_for(problem: Problem) -> tuple[Forward, Tiling]:
    """Take forward's boxes for the widest heads: two warpgroups, each of which meets 64 keys at a time."""
    config, tiling = forward_for(replace(problem, dim=WIDEST, value_dim=WIDEST), saves=True, may_pack=False)
    assert (config.warpgroups, config.columns) == (2, 64)
    width, value_width = width_of(problem.dim, 32), width_of(problem.value_dim, 32)
    pieces = {"pieces": channel_pieces(problem.dim, 16), "value_pieces": channel_pieces(problem.value_dim, 32)}
    stages = 4 if max(width, value_width) <= 64 else 2
    return replace(config, width=width, value_width=value_width, stages=stages, **pieces), tiling  # type: ignore[arg-type]


def tangent(problem: Problem, duals: Duals, outputs: Outputs, tangent_outputs: TangentOutputs) -> None:
    """Add one launch for each part of the geometry."""
    geometry, planner, (config, tiling) = problem.geometry, outputs.out.planner, _config_for(problem)
    sides = zip(duals[:2], (outputs.out, tangent_outputs.out), strict=True)
    tensors = [tensor for side, out in sides for tensor in (*all_addressable(geometry, *side[:3]), out)]
    score_mods = [score_mod_for(problem, side.terms, side.selection) for side in duals[:2]]
    add_check(check_of(problem, duals.primals))
    for schedule, programs in schedules_for(planner, problem, duals.primals.selection, tiling, config, problem.heads):
        rows = geometry.row_shape, schedule.rows, geometry.dilation, config.row_box
        columns = geometry.column_shape, schedule.columns, geometry.dilation, config.column_box
        boxes = (
            (*rows, config.width),
            (*columns, config.width),
            (*columns, config.value_width),
            (*rows, config.value_width),
        )
        described = (describe(tensor, *box, config.varlen) for tensor, box in zip(tensors, boxes * 2, strict=True))
        descriptors, placements = zip(*described, strict=True)
        written = RowOutputs.of(outputs, geometry.row_shape), tangent_outputs.lse, problem.value_dim // 8
        work = schedule, planner.counter(), problem.group, scale_of(problem), *score_mods
        planner.launch(_kernel, programs, config, *descriptors, placements, *written, *work)
