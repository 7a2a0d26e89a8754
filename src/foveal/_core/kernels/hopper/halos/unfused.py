"""Planning the unfused operations in the halo kernel.

`spread` stays with `portable`. Its lines cannot be folded, and it took half as long again here.
"""

from __future__ import annotations

from ....._runtime import Buffer
from ....planning.problem import Problem
from ...common.score_mod import score_mod_for
from ...common.slots import Unfused, are_near, operations_of, slots_by_part
from ...portable import unfused as portable
from ..descriptors import addressable
from . import add_pass
from .config import config_for
from .state import Sides


def _launch(
    problem: Problem, which: Unfused, rows: Buffer, columns: Buffer, slots: Buffer, terms: tuple[Buffer, ...]
) -> None:
    if which == "spread" or not are_near(problem, slots):
        portable.launch(problem, which, rows, columns, slots, terms)
        return
    config, tiling = config_for(problem, which)
    geometry, by_part = tiling.geometry, slots_by_part(problem, which, tiling, slots)
    rows = addressable(rows, geometry.row_shape, geometry.dilation)
    columns = addressable(columns, geometry.column_shape, geometry.dilation)
    buffers = Sides(rows, None, columns, None, rows, None)
    add_pass(problem, config, buffers, (), score_mod_for(problem, terms, None), by_part)


scores, apply, spread = operations_of(_launch)
