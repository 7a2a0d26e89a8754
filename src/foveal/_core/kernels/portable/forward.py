"""Planning the launches of forward, in the tiled form or in that for small windows."""

from __future__ import annotations

from ...._runtime import Buffer, Kernel
from ...planning.plan import Tiling
from ...planning.problem import Problem
from ..common.extras import extra_tensors
from ..common.saving import RowOutputs
from ..common.score_mod import pair_unit, score_mod_for
from ..common.sequence_bounds import add_check, as_checked, check_of
from ..contract import Inputs, Outputs
from .config import cut_for
from .forward_kernel import forward_kernel
from .launches import prepare_forward

READS_PAGES = True
_kernel = Kernel(forward_kernel)


def tiling(problem: Problem) -> Tiling:
    return cut_for(problem, "forward").tiling


def reads_residual(problem: Problem) -> bool:
    return True


def forward(problem: Problem, inputs: Inputs[Buffer], outputs: Outputs[Buffer]) -> None:
    if inputs.page_table is not None:
        add_check(check_of(problem, inputs))
        inputs = as_checked(inputs)
    query, terms, selection = inputs.query, inputs.terms, inputs.selection
    extras, unit, rows = extra_tensors(problem, terms), pair_unit(problem, terms), (query, outputs.out)
    launches = prepare_forward(problem, "forward", rows, inputs, extras, unit)
    arguments = RowOutputs.of(outputs, problem.geometry.row_shape), problem.group
    score_mod = score_mod_for(problem, terms, selection)
    launches.variant(saves=outputs.row_stats is not None).add(_kernel, arguments, score_mod)
