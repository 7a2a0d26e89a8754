"""The unfused operations of neighborhood attention on a GPU, over the small-window kernel's plans."""

from __future__ import annotations

from ...._runtime import Buffer, Kernel
from ...planning.problem import Problem
from ..common.score_mod import scale_of, score_mod_for
from ..common.slots import Unfused, are_near, operations_of, slots_by_part
from .launches import MOST_BATCH_HEADS, prepare
from .unfused_kernels import unfused_kernel

_kernel = Kernel(unfused_kernel)


def launch(
    problem: Problem, which: Unfused, rows: Buffer, columns: Buffer, slots: Buffer, terms: tuple[Buffer, ...]
) -> None:
    launches = prepare(problem, which, (rows,), (columns,), allow_flat=are_near(problem, slots))
    by_head = which == "scores" and problem.batch >= MOST_BATCH_HEADS  # A query's slots for all heads go out together.
    score_mod = score_mod_for(problem, terms, None)
    for own, schedule in zip(slots_by_part(problem, which, launches.tiling, slots), launches.schedules, strict=True):
        programs, gather = launches.spread(schedule, by_head)
        rest = own, problem.group, schedule, gather, score_mod, scale_of(problem)
        launches.planner.launch(_kernel, programs, launches.config, *launches.operands, *rest)


scores, apply, spread = operations_of(launch)
