"""From a pass and its tensors to the launches that run it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...planning.plan import Tiling
from ...planning.problem import Problem
from ..gpu.launch import Call
from ..gpu.operands import VECTOR_BYTES, Operand, Strides, operand, strides_of
from ..gpu.resident import Walk, walks
from ..gpu.softmax import Scale
from ..gpu.stage import Kind, scale_of
from ..gpu.streams import Stream, current_stream
from .blueprint import INTERPRETER, KEY_PASSES, Blueprint, Pass, blueprint_for, cut_for
from .boxes import encode_masks
from .walking import Gather

_MOST_SLABS = (
    16  # Per program. Beyond it, the tokens that neighbouring tiles share leave the cache between their reads.
)
_MOST_NUMBERED = 2**28  # A box may reach as far again past the end of each axis.
_WARPS = 32  # Per multiprocessor, that a launch should have before its programs take several slabs.


class Launches(NamedTuple):
    blueprint: Blueprint
    tiling: Tiling
    stream: Stream
    operands: tuple[tuple[Operand, ...], tuple[Operand, ...]]
    """Of the rows and of the columns."""
    parts: list[tuple[Walk, int]]
    """Each with the slabs that one of its programs takes."""
    step: int
    scale: Scale

    def gather(self, slabs: int, step: int) -> Gather:
        cut = self.tiling
        return Gather(cut.row_box, cut.column_box, cut.geometry.row_shape, cut.geometry.column_shape, slabs, step)

    def calls(self, arguments: tuple[Any, ...], stage: tuple[Any, ...]) -> list[Call]:
        """`arguments` are those between the operands and the walk."""
        calls = []
        for walk, slabs in self.parts:
            gather, programs = (), walk.items
            if self.blueprint.gathered:
                lane = walk.tile_count * self.step
                gather, programs = self.gather(slabs, self.step), lane * -(-(walk.items // lane) // slabs)  # type: ignore[assignment]
            calls.append(Call(programs, self.blueprint, (*self.operands, *arguments, walk, gather, stage, self.scale)))
        return calls


def flat_strides(tensor: Tensor) -> Strides | None:
    """As those of a sequence, if one stride steps through its tokens and an int32 holds every offset within a slab."""
    return _flat_strides(tensor.shape, tensor.stride())


@functools.lru_cache(maxsize=4096)
def _flat_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> Strides | None:
    tokens = math.prod(shape[1:-2])
    flat = strides_of(shape, strides, (1, 1, tokens))
    fits = flat is not None and flat.z * tokens + flat.dim * shape[-1] < 2**31 and tokens < _MOST_NUMBERED
    return flat if fits else None


def prepare(
    problem: Problem,
    which: Pass,
    rows: Sequence[Tensor],
    columns: Sequence[Tensor],
    extras: Sequence[Tensor] = (),
    *,
    allow_flat: bool = True,
    unit_of_pairs: int = 0,
) -> Launches:
    cut, hardware = cut_for(problem, which), problem.hardware or INTERPRETER
    geometry, tensors = cut.tiling.geometry, (*rows, *columns)
    strides = [each for each in map(flat_strides, tensors if cut.gathered and allow_flat else ()) if each is not None]
    flat = len(strides) == len(tensors)
    if flat:
        operands = list(map(Operand, tensors, strides))
    else:
        operands = [operand(t, geometry.row_shape) for t in rows] + [operand(t, geometry.column_shape) for t in columns]
    operands += [operand(tensor, (1, 1, tensor.shape[1])) for tensor in extras]
    vector = VECTOR_BYTES // problem.dtype.itemsize
    aligned = problem.dim % vector == problem.value_dim % vector == 0
    aligned = aligned and all(each.is_aligned for each in operands)
    blueprint = blueprint_for(problem, which, vector if aligned else 1, flat, unit_of_pairs, uses_tf32(problem))

    stream, heads = current_stream(problem.device), problem.kv_heads if which in KEY_PASSES else problem.heads
    parts = walks(cut.tiling, encode_masks, stream, problem.batch, heads, hardware.multiprocessors)
    programs = hardware.multiprocessors * _WARPS // blueprint.warps
    keeps_head = Kind.TABLE in blueprint.biases  # Its biases are then those of every slab.
    operands = [each.in_units(blueprint.unit) for each in operands]
    return Launches(
        blueprint,
        cut.tiling,
        stream,
        (tuple(operands[: len(rows)]), tuple(operands[len(rows) :])),
        [(walk, min(max(walk.items // programs, 1), _MOST_SLABS)) for walk in parts],
        heads if keeps_head else 1,
        scale_of(problem),
    )


def uses_tf32(problem: Problem) -> bool:
    return (
        problem.dtype == torch.float32
        and torch.backends.cuda.matmul.fp32_precision == "tf32"
        and (problem.hardware or INTERPRETER).architecture.startswith("sm_")
    )
