"""What the GPU kernels of the unfused operations share: their results, and where a pair's slot lies."""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from ...._runtime import Buffer, planned
from ...._runtime.tables import make_tables
from ...patterns.geometry import RANK, Triple
from ...planning.plan import Tiling
from ...planning.problem import Problem
from ...planning.scoring import TABLE, Scoring, Term
from .block_schedule import class_offset, class_steps, dot3
from .device_tables import BlockSchedule
from .operands import Operand, operand
from .score_mod import steps_of

Unfused = Literal["scores", "apply", "spread"]
Launcher = Callable[[Problem, Unfused, Buffer, Buffer, Buffer, tuple[Buffer, ...]], None]
"""It plans an operation's launches, from its rows, columns, slots and terms."""


class Slots(NamedTuple):
    tensor: Operand
    steps: Triple
    """Between a window's slots, on each axis."""
    starts: tuple[Buffer, ...]
    """For each axis, the first key of each query's window."""


def _window(problem: Problem) -> Triple:
    assert problem.geometry.window is not None
    return problem.geometry.window


def _starts(tiling: Tiling, are_rows_keys: bool) -> list[np.ndarray]:
    geometry = tiling.geometry.transposed() if are_rows_keys else tiling.geometry
    return [axis.window_starts(np.arange(axis.rows)) for part in geometry.parts for axis in part.axes]


def slots_by_part(problem: Problem, which: Unfused, tiling: Tiling, slots: Buffer) -> list[Slots]:
    starts = slots.planner.read(make_tables(_starts, tiling, which == "spread"))
    shared = operand(slots, problem.geometry.row_shape), steps_of(_window(problem))
    return [Slots(*shared, tuple(starts[first : first + RANK])) for first in range(0, len(starts), RANK)]


def are_near(problem: Problem, slots: Buffer) -> bool:
    """Whether an int32 holds the offset of every slot within a batch-head."""
    tokens = problem.geometry.row_shape
    strides = operand(slots, tokens).strides
    return sum(map(operator.mul, (*strides[1:4], strides.dim), (*tokens, slots.shape[-1]))) < 2**31


def operations_of(launch: Launcher) -> tuple[Callable[..., Any], ...]:
    """Return a backend's `scores`, `apply` and `spread`."""

    def scores(problem: Problem, query: Buffer, key: Buffer, table: Buffer | None, hidden: float) -> Buffer:
        shape = (*query.shape[:-1], math.prod(_window(problem)))
        slots = query.new_full(shape, hidden) if problem.pairs < problem.queries * shape[-1] else query.new_empty(shape)
        if table is not None:
            problem = dataclasses.replace(problem, scoring=Scoring(terms=(Term(TABLE, table.shape, torch.float32),)))
        launch(problem, "scores", query, key, slots, () if table is None else (table,))
        return slots

    def apply(problem: Problem, weights: Buffer, value: Buffer) -> Buffer:
        out = value.new_empty(problem.shapes[0])
        launch(problem, "apply", out, value, weights, ())
        return out

    def spread(problem: Problem, weights: Buffer, query: Buffer) -> Buffer:
        out = query.new_empty(problem.shapes[1])
        launch(problem, "spread", out, query, weights, ())
        return out

    return planned(scores), planned(apply), planned(spread)


@triton.jit
def first_slot(slots: Slots, schedule: BlockSchedule, batch_head: tl.tuple, origin: tl.tuple) -> tl.tensor:
    """Return a pointer to the first slot of the query at `origin`."""
    start = class_offset(slots.tensor.strides, batch_head[0], batch_head[1], batch_head[2])
    return slots.tensor.data + (start + dot3(origin, class_steps(slots.tensor.strides, schedule)))


@triton.jit
def slot_offsets(
    slots: Slots, schedule: BlockSchedule, rows: tl.tuple, columns: tl.tuple, cfg: tl.constexpr, NEAR: tl.constexpr
) -> tuple:
    """Return what each query and each key add to `first_slot`. Both sides are an origin and offsets from it."""
    origin, offsets = columns if cfg.rows_are_keys else rows
    key_origin, key_offsets = rows if cfg.rows_are_keys else columns
    along = slots.tensor.strides.dim
    x, y, z = class_steps(slots.tensor.strides, schedule)
    if NEAR:
        along, x, y, z = tl.cast(along, tl.int32), x.to(tl.int32), y.to(tl.int32), z.to(tl.int32)
    extent, first = schedule.columns if cfg.rows_are_keys else schedule.rows, 0
    for axis in tl.static_range(3):
        place = tl.minimum(origin[axis] + offsets[axis], extent[axis] - 1)
        first += tl.load(slots.starts[axis] + place) * slots.steps[axis]
    queries = dot3(offsets, (x, y, z)) + (dot3(key_origin, slots.steps) - first) * along
    return queries, dot3(key_offsets, slots.steps) * along


@triton.jit
def moved(pointers: tl.tensor, offsets: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Add offsets to pointers. In half precision that takes one instruction, where the compiler would take three."""
    if PTX and offsets.dtype == tl.int32 and pointers.dtype.element_ty.primitive_bitwidth == 16:
        arguments = pointers.to(tl.int64), offsets
        result = tl.inline_asm_elementwise("mad.wide.s32 $0, $2, 2, $1;", "=l,l,r", arguments, tl.int64, True, 1)
        result = result.to(pointers.dtype)
    else:
        result = pointers + offsets
    return result
