"""The block schedules of the persistent kernels."""

from __future__ import annotations

from ...._runtime import Planner
from ...._runtime.expressions import minimum
from ...planning.plan import Tiling
from ...planning.problem import Problem
from ..common.device_plan import Order
from ..common.device_tables import BlockSchedule, band_schedule, schedules, varlen_schedule
from ..common.overlay_plan import rule_schedule
from ..selection_input import SelectionInput
from ..support import can_skip_padding
from .config import Forward, Shared
from .masks import encode_masks


def schedules_for(
    planner: Planner,
    problem: Problem,
    selection: SelectionInput | None,
    tiling: Tiling,
    config: Shared,
    heads: int,
) -> list[tuple[BlockSchedule, int]]:
    """Return the block schedule of each part over this many heads, and the number of programs to start for it."""
    assert problem.hardware is not None
    most, by_key = problem.hardware.multiprocessors * config.programs, config.rows_are_keys
    counts = (heads, problem.batch, most) if config.by_head else (problem.batch, heads, most)
    if selection is None:
        parts = [band_schedule(tiling, *counts)] if config.banded else schedules(planner, tiling, encode_masks, *counts)
    elif config.varlen:
        parts = [varlen_schedule(problem, selection, tiling, by_key, counts, checks=False)]
    else:
        skips_padding = isinstance(config, Forward) and can_skip_padding(problem)
        order = Order(tiling, by_key, encode_masks, True, skips_padding, by_key)
        parts = [rule_schedule(problem, selection, order, most, config.by_head)]
    return [(schedule, minimum(schedule.items, most)) for schedule in parts]
