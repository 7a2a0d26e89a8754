"""From a pass and its buffers to the launches that run it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...._runtime import Buffer, Kernel, Planner
from ...._runtime.buffers import VECTOR_BYTES
from ...._runtime.expressions import all_of, ceil_div, gcd, is_multiple, maximum, minimum
from ...planning.plan import Tiling
from ...planning.problem import Problem
from ..common.device_plan import Order, envelope_schedule
from ..common.device_tables import BlockSchedule, band_schedule, schedules, varlen_schedule
from ..common.float8 import as_bytes, as_words, has_conversion
from ..common.operands import Operand, are_aligned, broadcast_strides, operand, token_stride
from ..common.overlay_plan import rule_schedule
from ..common.pages import pages_of, pools_of
from ..common.score_mod import Kind, scale_of
from ..contract import Inputs
from ..selection_input import SelectionInput
from ..support import can_skip_padding
from .boxes import encode_masks
from .config import INTERPRETER, KEY_PASSES, TRANSPOSED, Config, Pass, config_for, cut_for, has_tf32
from .mainloop import Gather

MOST_BATCH_HEADS = 16
"""Per program. With more, tokens that neighbouring tiles share leave the cache between their reads."""
MOST_NUMBERED = 2**28  # A box may reach as far again past the end of each axis.
WARPS = 32  # Per multiprocessor, that a launch should have before its programs take several batch-heads.


class Launches(NamedTuple):
    """What the launches of one pass share. There is one for each part of the geometry."""

    planner: Planner
    problem: Problem
    config: Config
    tiling: Tiling
    operands: tuple[tuple[Operand, ...], tuple[Any, ...]]
    """Of the rows and of the columns. Paged columns end with their `Pages`."""
    schedules: list[BlockSchedule]

    def variant(self, **changes: Any) -> Launches:
        """Return the same launches, with these fields of the config changed."""
        return self._replace(config=dataclasses.replace(self.config, **changes))

    def gather(self, batch_heads: int, step: int) -> Gather:
        geometry = self.tiling.geometry
        return Gather(*self.tiling.boxes, geometry.row_shape, geometry.column_shape, batch_heads, step)

    def spread(self, schedule: BlockSchedule, by_head: bool = False) -> tuple[int, Gather | tuple[()]]:
        """Return the number of programs for a part, and in the small-window form how they take its batch-heads.

        With `by_head`, all of a program's batch-heads have one head. They do under a table too, so that they share it.
        """
        if not self.config.gathered:
            return schedule.items * self.config.value_slices, ()
        wanted = schedule.items * self.config.warps // ((self.problem.hardware or INTERPRETER).multiprocessors * WARPS)
        batch_heads = minimum(maximum(wanted, 1), MOST_BATCH_HEADS)
        step = schedule.heads if by_head or Kind.TABLE in self.config.biases else 1
        lanes = schedule.tile_count * step
        return lanes * ceil_div(schedule.items // lanes, batch_heads), self.gather(batch_heads, step)

    def add(
        self, kernel: Kernel, arguments: tuple[Any, ...], score_mod: tuple[Any, ...], by_head: bool = False
    ) -> None:
        """Add the launches to the plan. `arguments` are those between the operands and the schedule."""
        for schedule in self.schedules:
            programs, gather = self.spread(schedule, by_head)
            rest = schedule, gather, score_mod, scale_of(self.problem)
            self.planner.launch(kernel, programs, self.config, *self.operands, *arguments, *rest)


def _numbered(buffer: Buffer) -> tuple[int, ...]:
    return 1, 1, math.prod(buffer.shape[1:-2])


def _is_flat(buffer: Buffer) -> int:
    """Whether one stride steps through the tokens, and an int32 holds every offset within a batch-head."""
    (stride, is_regular), count = token_stride(buffer.shape, buffer.strides), _numbered(buffer)[-1]
    return all_of(is_regular, stride * count + buffer.strides[-1] * buffer.shape[-1] < 2**31, count < MOST_NUMBERED)


def prepare(
    problem: Problem,
    which: Pass,
    rows: Sequence[Buffer],
    columns: Sequence[Buffer],
    extras: Sequence[Buffer] = (),
    *,
    allow_flat: bool = True,
    allows_parts: bool = True,
    unit_of_pairs: int = 0,
    selection: SelectionInput | None = None,
) -> Launches:
    """Choose a pass's config for these layouts, and make its schedules. A buffer that it writes must be contiguous."""
    planner, cut = rows[0].planner, cut_for(problem, which, allows_parts)
    tiling, is_gathered = cut.tiling, cut.gathered
    geometry, programs = tiling.geometry, (problem.hardware or INTERPRETER).multiprocessors
    flat = is_gathered and allow_flat and bool(all_of(*map(_is_flat, (*rows, *columns))))
    tokens = (1, 1, problem.page_size) if problem.page_size else geometry.column_shape  # A page is like a batch entry.
    sides = [(each, geometry.row_shape) for each in rows] + [(each, tokens) for each in columns]
    operands = [operand(buffer, _numbered(buffer) if flat else shape) for buffer, shape in sides]
    operands += [operand(buffer, _numbered(buffer)) for buffer in extras]
    vector = VECTOR_BYTES // problem.dtype.itemsize
    has_vectors = problem.dim % vector == problem.value_dim % vector == 0
    is_aligned = has_vectors and all(
        each.data.is_aligned and are_aligned(each.strides, problem.dtype.itemsize) for each in operands
    )
    unit = vector if is_aligned else 1
    tf32 = planner.allows_tf32 and problem.dtype == torch.float32 and has_tf32(problem)
    config = config_for(problem, which, cut, unit, flat, unit_of_pairs, tf32)
    heads = problem.kv_heads if which in KEY_PASSES else problem.heads
    counts, is_forward = (problem.batch, heads, programs), which in ("forward", "decode")
    if config.varlen and selection is not None:
        parts = [varlen_schedule(problem, selection, tiling, which in TRANSPOSED, counts, checks=is_forward)]
    elif config.banded:
        parts = [band_schedule(tiling, *counts)]
    elif selection is None:
        parts = schedules(planner, tiling, encode_masks, *counts)
    else:
        skips_padding = is_forward and can_skip_padding(problem)
        order = Order(tiling, which in TRANSPOSED, encode_masks, False, skips_padding, which in KEY_PASSES)
        if config.enveloped:
            parts = [envelope_schedule(problem, selection, order)]
        else:
            parts = [rule_schedule(problem, selection, order, programs)]
    in_units = tuple(each.in_units(unit) for each in operands)
    return Launches(planner, problem, config, tiling, (in_units[: len(rows)], in_units[len(rows) :]), parts)


def _has_whole_vectors(buffer: Buffer) -> int:
    """Whether each token of a float8 buffer is contiguous, and starts and ends on a multiple of 16 bytes."""
    *outer, last = broadcast_strides(buffer.shape, buffer.strides)
    return all_of(buffer.is_aligned, last == 1, is_multiple(gcd(buffer.shape[-1], *outer), VECTOR_BYTES))


def prepare_forward(
    problem: Problem,
    which: Pass,
    rows: Sequence[Buffer],
    inputs: Inputs,
    extras: Sequence[Buffer] = (),
    unit_of_pairs: int = 0,
) -> Launches:
    """Do as `prepare` for a pass whose columns are the inputs' keys and values, which may lie in pages."""
    columns = (inputs.key, inputs.value) if inputs.page_table is None else pools_of(inputs)
    if problem.is_float8:
        has_words = min(problem.dim, problem.value_dim) > 16 and bool(all_of(*map(_has_whole_vectors, columns)))
        columns = [as_words(each) if has_words else as_bytes(each) for each in columns]
    launches = prepare(problem, which, rows, columns, extras, unit_of_pairs=unit_of_pairs, selection=inputs.selection)
    if problem.is_float8:
        launches = launches.variant(planes=1 + has_words, converts_float8=has_conversion(problem.hardware))
    if inputs.page_table is None:
        return launches
    config, (of_rows, of_columns) = launches.config, launches.operands
    keys, values = of_columns[0].strides, of_columns[1].strides
    last = (columns[0].shape[0] - 1) * keys.batch + (problem.page_size - 1) * keys.z
    is_near = bool(all_of(keys.batch == values.batch, keys.z == values.z, last < 2**32))
    # A page's number is loaded ahead of its tokens, which takes stages unless loads come first.
    stages = config.stages if config.loads_first else 2 * config.stages - 1
    launches = launches._replace(operands=(of_rows, (*of_columns, pages_of(problem, inputs))))
    return launches.variant(is_paged=True, has_near_pages=is_near, stages=stages)
