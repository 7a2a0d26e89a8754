"""From a pass and its tensors to the launches that run it."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...patterns.selection import Selection
from ...planning.plan import Tiling
from ...planning.problem import Problem
from ..common.device_plan import Order, can_skip_padding, envelope_schedule, listed_schedule
from ..common.device_tables import BlockSchedule, schedules
from ..common.launch import Call
from ..common.operands import VECTOR_BYTES, Operand, Strides, are_aligned, divided, strides_of
from ..common.score_mod import Kind, scale_of
from ..common.softmax import Scale
from ..common.streams import Stream, current_stream
from .boxes import encode_masks
from .config import INTERPRETER, KEY_PASSES, TRANSPOSED, Config, Pass, allows_tf32, config_for, cut_for
from .mainloop import Gather

MOST_BATCH_HEADS = 16
"""Per program. With more, tokens that neighbouring tiles share leave the cache between their reads."""
MOST_NUMBERED = 2**28  # A box may reach as far again past the end of each axis.
WARPS = 32  # Per multiprocessor, that a launch should have before its programs take several batch-heads.


class Settled(NamedTuple):
    """What stays the same from call to call."""

    config: Config
    tiling: Tiling
    strides: tuple[Strides, ...]
    """Of each operand, in the config's units."""
    heads: int
    multiprocessors: int
    gathers: tuple[Gather, ...]
    """By the batch-heads that a program takes, from 1."""
    scale: Scale


_changed = functools.lru_cache(maxsize=1024)(dataclasses.replace)


class Launches(NamedTuple):
    config: Config
    settled: Settled
    stream: Stream
    operands: tuple[tuple[Operand, ...], tuple[Operand, ...]]
    """Of the rows and of the columns."""
    schedules: list[BlockSchedule]

    def variant(self, **changes: int) -> Launches:
        """Return the same launches, with these fields of the config changed."""
        return self._replace(config=_changed(self.config, **changes))

    def gather(self, batch_heads: int, step: int) -> Gather:
        return Gather(*self.settled.gathers[0][:4], batch_heads, step)

    def calls(self, arguments: tuple[Any, ...], score_mod: tuple[Any, ...], *, by_head: bool = False) -> list[Call]:
        """Return a launch for each part. `arguments` are those between the operands and the schedule.

        With `by_head`, all of a program's batch-heads have one head.
        """
        config, settled, _, operands, parts = self
        if not config.gathered:
            return [Call(w.items, config, (*operands, *arguments, w, (), score_mod, settled.scale)) for w in parts]
        calls = []
        for schedule in parts:
            batch_heads = min(
                max(schedule.items * config.warps // (settled.multiprocessors * WARPS), 1), MOST_BATCH_HEADS
            )
            gather = self.gather(batch_heads, settled.heads) if by_head else settled.gathers[batch_heads - 1]
            lanes = schedule.tile_count * gather.step
            programs = lanes * -(-(schedule.items // lanes) // batch_heads)
            calls.append(Call(programs, config, (*operands, *arguments, schedule, gather, score_mod, settled.scale)))
        return calls


def _flat_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> Strides | None:
    """Return strides as for a sequence, if one stride steps through the tokens and an int32 holds every offset.

    Those offsets are the ones within a batch-head.
    """
    tokens = math.prod(shape[1:-2])
    flat = strides_of(shape, strides, (1, 1, tokens))
    fits = flat is not None and flat.z * tokens + flat.dim * shape[-1] < 2**31 and tokens < MOST_NUMBERED
    return flat if fits else None


@functools.lru_cache(maxsize=1024)
def settle(
    problem: Problem,
    which: Pass,
    layouts: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...],
    counts: tuple[int, int],
    starts_aligned: bool,
    allow_flat: bool,
    unit_of_pairs: int,
    tf32: bool,
) -> Settled | int:
    """Fix a pass's config for these layouts, or return the place of a tensor whose tokens no stride can number.

    `counts` are of the rows' and columns' tensors.
    """
    cut, hardware = cut_for(problem, which), problem.hardware or INTERPRETER
    geometry, boxed = cut.tiling.geometry, sum(counts)
    flat = cut.gathered and allow_flat and all(_flat_strides(*layout) for layout in layouts[:boxed])
    strides = []
    for place, (shape, steps) in enumerate(layouts):
        tokens = geometry.row_shape if place < counts[0] else geometry.column_shape
        each = strides_of(shape, steps, (1, 1, math.prod(shape[1:-2])) if flat or place >= boxed else tokens)
        if each is None:
            return place
        strides.append(each)
    itemsize, vector = problem.dtype.itemsize, VECTOR_BYTES // problem.dtype.itemsize
    aligned = starts_aligned and problem.dim % vector == problem.value_dim % vector == 0
    unit = vector if aligned and all(are_aligned(each, itemsize) for each in strides) else 1
    config = config_for(problem, which, unit, flat, unit_of_pairs, tf32)

    heads = problem.kv_heads if which in KEY_PASSES else problem.heads
    # A program's batch-heads then share a head and its biases, and a query's slots for all heads are written together.
    step = heads if Kind.TABLE in config.biases or (which == "scores" and problem.batch >= MOST_BATCH_HEADS) else 1
    boxes = cut.tiling.row_box, cut.tiling.column_box, geometry.row_shape, geometry.column_shape
    gathers = tuple(Gather(*boxes, batch_heads + 1, step) for batch_heads in range(MOST_BATCH_HEADS))
    strides_in_units = tuple(divided(each, unit) for each in strides)
    return Settled(config, cut.tiling, strides_in_units, heads, hardware.multiprocessors, gathers, scale_of(problem))


def prepare(
    problem: Problem,
    which: Pass,
    rows: Sequence[Tensor],
    columns: Sequence[Tensor],
    extras: Sequence[Tensor] = (),
    *,
    allow_flat: bool = True,
    unit_of_pairs: int = 0,
    selection: Selection | None = None,
) -> Launches:
    """Prepare a pass's launches. A tensor that the kernel writes must be contiguous."""
    tensors, counts = [*rows, *columns, *extras], (len(rows), len(columns))
    while True:
        layouts = tuple([(tensor.shape, tensor.stride()) for tensor in tensors])
        aligned = math.gcd(*map(Tensor.data_ptr, tensors)) % VECTOR_BYTES == 0
        settled = settle(problem, which, layouts, counts, aligned, allow_flat, unit_of_pairs, allows_tf32(problem))
        if not isinstance(settled, int):
            break
        tensors[settled] = tensors[settled].contiguous()
    operands, stream = tuple(map(Operand, tensors, settled.strides)), current_stream(problem.device)
    if selection is None:
        parts = schedules(settled.tiling, encode_masks, stream, problem.batch, settled.heads, settled.multiprocessors)
    else:
        skips_padding = which in ("forward", "decode") and can_skip_padding(problem)
        order = Order(settled.tiling, which in TRANSPOSED, False, skips_padding, which in KEY_PASSES)
        if settled.config.enveloped:
            parts = [envelope_schedule(problem, selection, order, stream)]
        else:
            parts = [listed_schedule(problem, selection, order, stream, settled.multiprocessors)]
    return Launches(settled.config, settled, stream, (operands[: counts[0]], operands[counts[0] :]), parts)
