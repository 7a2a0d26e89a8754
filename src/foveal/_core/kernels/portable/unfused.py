"""The unfused operations of neighborhood attention on a GPU, over the small-window kernel's plans."""

from __future__ import annotations

import dataclasses
import math
import operator

import numpy as np
import torch

from ...._runtime import Buffer, Kernel, planned
from ...._runtime.tables import make_tables
from ...patterns.geometry import RANK, Triple
from ...planning.plan import Tiling
from ...planning.problem import Problem
from ...planning.scoring import TABLE, Scoring, Term
from ..common.operands import operand
from ..common.score_mod import scale_of, score_mod_for, steps_of
from .config import Pass
from .launches import MOST_BATCH_HEADS, prepare
from .unfused_kernels import unfused_kernel

_kernel = Kernel(unfused_kernel)


def _window(problem: Problem) -> Triple:
    assert problem.geometry.window is not None
    return problem.geometry.window


def _starts(tiling: Tiling, are_rows_keys: bool) -> list[np.ndarray]:
    geometry = tiling.geometry.transposed() if are_rows_keys else tiling.geometry
    return [axis.window_starts(np.arange(axis.rows)) for part in geometry.parts for axis in part.axes]


def _run(
    problem: Problem, which: Pass, rows: Buffer, columns: Buffer, slots: Buffer, terms: tuple[Buffer, ...] = ()
) -> None:
    tokens = problem.geometry.row_shape
    slotted = operand(slots, tokens)
    span = sum(map(operator.mul, (*slotted.strides[1:4], slotted.strides.dim), (*tokens, slots.shape[-1])))
    launches = prepare(problem, which, (rows,), (columns,), allow_flat=span < 2**31)  # Slots then take int32 offsets.
    starts = launches.planner.read(make_tables(_starts, launches.tiling, which == "spread"))
    by_head = which == "scores" and problem.batch >= MOST_BATCH_HEADS  # A query's slots for all heads go out together.
    arguments, score_mod = (slotted, steps_of(_window(problem)), problem.group), score_mod_for(problem, terms, None)
    for part, schedule in enumerate(launches.schedules):
        programs, gather = launches.spread(schedule, by_head)
        rest = tuple(starts[RANK * part : RANK * (part + 1)]), schedule, gather, score_mod, scale_of(problem)
        launches.planner.launch(_kernel, programs, launches.config, *launches.operands, *arguments, *rest)


def _with_table(problem: Problem, shape: tuple[int, ...]) -> Problem:
    return dataclasses.replace(problem, scoring=Scoring(terms=(Term(TABLE, shape, torch.float32),)))


@planned
def scores(problem: Problem, query: Buffer, key: Buffer, table: Buffer | None, hidden: float) -> Buffer:
    shape = (*query.shape[:-1], math.prod(_window(problem)))
    slots = query.new_full(shape, hidden) if problem.pairs < problem.queries * shape[-1] else query.new_empty(shape)
    if table is None:
        _run(problem, "scores", query, key, slots)
    else:
        _run(_with_table(problem, table.shape), "scores", query, key, slots, (table,))
    return slots


@planned
def apply(problem: Problem, weights: Buffer, value: Buffer) -> Buffer:
    out = value.new_empty(problem.shapes[0])
    _run(problem, "apply", out, value, weights)
    return out


@planned
def spread(problem: Problem, weights: Buffer, query: Buffer) -> Buffer:
    out = query.new_empty(problem.shapes[1])
    _run(problem, "spread", out, query, weights)
    return out
