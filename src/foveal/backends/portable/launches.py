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
from ..gpu.launch import Call
from ..gpu.listing import Order, can_skirt, envelope_walk, listed_walk
from ..gpu.operands import VECTOR_BYTES, Operand, Strides, are_aligned, divided, strides_of
from ..gpu.resident import Walk, walks
from ..gpu.softmax import Scale
from ..gpu.stage import Kind, scale_of
from ..gpu.streams import Stream, current_stream
from .blueprint import INTERPRETER, KEY_PASSES, TRANSPOSED, Blueprint, Pass, allows_tf32, blueprint_for, cut_for
from .boxes import encode_masks
from .walking import Gather

MOST_SLABS = 16  # Per program. With more, tokens that neighbouring tiles share leave the cache between their reads.
MOST_NUMBERED = 2**28  # A box may reach as far again past the end of each axis.
WARPS = 32  # Per multiprocessor, that a launch should have before its programs take several slabs.


class Settled(NamedTuple):
    """What stays the same from call to call."""

    blueprint: Blueprint
    tiling: Tiling
    strides: tuple[Strides, ...]
    """Of each operand, in the blueprint's units."""
    heads: int
    multiprocessors: int
    gathers: tuple[Gather, ...]
    """By the slabs that a program takes, from 1."""
    scale: Scale


_changed = functools.lru_cache(maxsize=1024)(dataclasses.replace)


class Launches(NamedTuple):
    blueprint: Blueprint
    settled: Settled
    stream: Stream
    operands: tuple[tuple[Operand, ...], tuple[Operand, ...]]
    """Of the rows and of the columns."""
    walks: list[Walk]

    def variant(self, **changes: int) -> Launches:
        """The same launches, with these fields of the blueprint changed."""
        return self._replace(blueprint=_changed(self.blueprint, **changes))

    def gather(self, slabs: int, step: int) -> Gather:
        return Gather(*self.settled.gathers[0][:4], slabs, step)

    def calls(self, arguments: tuple[Any, ...], stage: tuple[Any, ...], *, by_head: bool = False) -> list[Call]:
        """One for each part. `arguments` are those between the operands and the walk.

        With `by_head`, all of a program's slabs have one head.
        """
        blueprint, settled, _, operands, parts = self
        if not blueprint.gathered:
            return [Call(w.items, blueprint, (*operands, *arguments, w, (), stage, settled.scale)) for w in parts]
        calls = []
        for walk in parts:
            slabs = min(max(walk.items * blueprint.warps // (settled.multiprocessors * WARPS), 1), MOST_SLABS)
            gather = self.gather(slabs, settled.heads) if by_head else settled.gathers[slabs - 1]
            lanes = walk.tile_count * gather.step
            programs = lanes * -(-(walk.items // lanes) // slabs)
            calls.append(Call(programs, blueprint, (*operands, *arguments, walk, gather, stage, settled.scale)))
        return calls


def _flat_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> Strides | None:
    """As those of a sequence, if one stride steps through the tokens and an int32 holds every offset within a slab."""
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
    """Or the place of a tensor whose tokens no stride can number. `counts` are of the rows' and columns' tensors."""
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
    blueprint = blueprint_for(problem, which, unit, flat, unit_of_pairs, tf32)

    heads = problem.kv_heads if which in KEY_PASSES else problem.heads
    # A program's slabs then share a head, and so their biases; and a query's slots for all heads are written together.
    step = heads if Kind.TABLE in blueprint.biases or (which == "scores" and problem.batch >= MOST_SLABS) else 1
    boxes = cut.tiling.row_box, cut.tiling.column_box, geometry.row_shape, geometry.column_shape
    gathers = tuple(Gather(*boxes, slabs + 1, step) for slabs in range(MOST_SLABS))
    strides_in_units = tuple(divided(each, unit) for each in strides)
    return Settled(blueprint, cut.tiling, strides_in_units, heads, hardware.multiprocessors, gathers, scale_of(problem))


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
    """A tensor that the kernel writes must be contiguous."""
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
        parts = walks(settled.tiling, encode_masks, stream, problem.batch, settled.heads, settled.multiprocessors)
    else:
        skirts = which in ("forward", "decode") and can_skirt(problem)
        order = Order(settled.tiling, which in TRANSPOSED, False, skirts, which in KEY_PASSES)
        if settled.blueprint.enveloped:
            parts = [envelope_walk(problem, selection, order, stream)]
        else:
            parts = [listed_walk(problem, selection, order, stream, settled.multiprocessors)]
    return Launches(settled.blueprint, settled, stream, (operands[: counts[0]], operands[counts[0] :]), parts)
