"""The unfused halves of neighborhood attention on a GPU, over the small-window kernel's plans."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator

import numpy as np
import torch
from torch import Tensor

from ...patterns.geometry import RANK, Triple
from ...planning.plan import Tiling
from ...planning.problem import Problem
from ...planning.scoring import TABLE, Scoring, Term
from ..common.device_tables import resident_tables
from ..common.launch import Kernel
from ..common.operands import operand
from ..common.score_mod import score_mod_for, steps_of
from .config import Pass
from .launches import prepare
from .unfused_kernels import halves_kernel

_kernel = Kernel(halves_kernel)


def _window(problem: Problem) -> Triple:
    assert problem.geometry.window is not None
    return problem.geometry.window


def _starts(tiling: Tiling, are_rows_keys: bool) -> list[np.ndarray]:
    geometry = tiling.geometry.transposed() if are_rows_keys else tiling.geometry
    return [axis.bounds(np.arange(axis.rows))[0] for part in geometry.parts for axis in part.axes]


def _run(
    problem: Problem, which: Pass, rows: Tensor, columns: Tensor, slots: Tensor, terms: tuple[Tensor, ...] = ()
) -> None:
    tokens = problem.geometry.row_shape
    slotted = operand(slots, tokens)
    span = sum(map(operator.mul, (*slotted.strides[1:4], slotted.strides.dim), (*tokens, slots.shape[-1])))
    launches = prepare(problem, which, (rows,), (columns,), allow_flat=span < 2**31)  # Slots then take int32 offsets.
    tables = resident_tables(_starts, (launches.settled.tiling, which == "spread"), launches.stream)
    starts = [table.address for table in tables]
    calls = launches.calls((slotted, steps_of(_window(problem)), problem.group), score_mod_for(problem, terms, None))
    for part, (programs, config, arguments) in enumerate(calls):
        own = tuple(starts[RANK * part : RANK * (part + 1)])
        _kernel.launch(launches.stream, programs, config, *arguments[:5], own, *arguments[5:])


@functools.lru_cache(maxsize=1024)
def _with_table(problem: Problem, shape: tuple[int, ...]) -> Problem:
    return dataclasses.replace(problem, scoring=Scoring(terms=(Term(TABLE, shape, torch.float32),)))


def scores(problem: Problem, query: Tensor, key: Tensor, table: Tensor | None, hidden: float) -> Tensor:
    shape = (*query.shape[:-1], math.prod(_window(problem)))
    slots = query.new_full(shape, hidden) if problem.pairs < problem.queries * shape[-1] else query.new_empty(shape)
    if table is None:
        _run(problem, "scores", query, key, slots)
    else:
        _run(_with_table(problem, table.shape), "scores", query, key, slots, (table,))
    return slots


def apply(problem: Problem, weights: Tensor, value: Tensor) -> Tensor:
    out = value.new_empty(problem.shapes[0])
    _run(problem, "apply", out, value, weights)
    return out


def spread(problem: Problem, weights: Tensor, query: Tensor) -> Tensor:
    out = query.new_empty(problem.shapes[1])
    _run(problem, "spread", out, query, weights)
    return out
