"""The first kernel of a `Predicate`'s plan. It writes the ids and bits of `Cells`.

A program first judges its cells as one box. If that leaves doubt, it tests every pair.

A thread holds a few queries and walks over a cell's keys. So the queries' part of the function is computed once, a
key's part serves all of them, and a pair costs one instruction beyond its own tests.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime import Buffer, Kernel, run_function
from ...._runtime.torch_compat import assert_async
from ...patterns.predicate import NAME
from ...patterns.rules import CELL
from ...planning.problem import Hardware
from ...tracing import Program
from ...tracing.evaluation import OUT_OF_RANGE
from .function_source import Setting
from .functions import Compiled, FunctionInputs, compiled, function_inputs, has_ptx, types_of
from .mask_source import mask_source

_CELL, _WORDS = tl.constexpr(CELL), tl.constexpr(CELL // 32)
_MIXED = tl.constexpr(2)
_MOST_CELLS = 8  # Of a program, one above the other.


@dataclass(frozen=True)
class _Config:
    function: Compiled
    types: str
    ptx: bool
    cells: int
    writes_ids: bool
    writes_bits: bool
    """With only the first, the id of every mixed cell is `_MIXED`. With only the second, it reads the ids."""
    aligned: bool = True

    @property
    def may_fail(self) -> bool:
        return self.function.may_fail

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": 4, "num_stages": 1}


@triton.jit
def _by_cell(values: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    return values.reshape([cfg.cells, _CELL])


@triton.jit
def _set_where(holds: tl.tensor, words: tl.tensor, bit: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    if cfg.ptx:  # LLVM would select once for each term of a conjunction.
        words = tl.inline_asm_elementwise("@$2 or.b32 $0, $0, $3;", "=r,0,b,r", [words, holds, bit], tl.int32, True, 1)
    else:
        words = tl.where(holds, words | bit, words)
    return words


@triton.jit
def predicate_kernel(
    inputs: FunctionInputs, ids: tl.tensor, bits: tl.tensor, counts: tl.tuple, tokens: tl.tuple, cfg: tl.constexpr
) -> None:
    """Evaluate some cells of one column. `counts` is the shape of `ids`, and `bits` are zeros.

    Padding repeats the last token.
    """
    stacks = tl.cdiv(counts[2], cfg.cells)
    column, stack, plane = (
        tl.program_id(0) % counts[3],
        tl.program_id(0) // counts[3] % stacks,
        tl.program_id(0) // counts[3] // stacks,
    )
    rows, own = stack * cfg.cells * _CELL + tl.arange(0, cfg.cells * _CELL), stack * cfg.cells + tl.arange(0, cfg.cells)
    queries, is_written = tl.minimum(rows, tokens[0] - 1), rows // _CELL < counts[2]
    slots = (plane * counts[2] + rows // _CELL) * counts[3] + column
    batch, head, keys = (
        plane // counts[1],
        plane % counts[1],
        tl.minimum(column * _CELL + tl.arange(0, _CELL), tokens[1] - 1),
    )
    some, every, failed = 0 * rows, 0 * rows - 1, 0 * rows
    if cfg.writes_ids:
        least, most = cfg.function.judge(inputs, batch, head, queries, keys)[0]
        slots, words, some = slots + _MIXED, tl.where(least == most, 0, _WORDS), some + least.to(tl.int32)
    else:
        slots = tl.load(ids + slots, is_written, 0)
        is_written = slots >= _MIXED
        words = tl.where(tl.max(slots) >= _MIXED, _WORDS, 0)
    for word in range(words):
        seen = 0 * rows
        for bit in tl.range(32, loop_unroll_factor=4):
            key = tl.minimum(column * _CELL + word * 32 + bit, tokens[1] - 1)
            holds, fails = cfg.function.holds(inputs, batch, head, queries, key)
            seen = _set_where(holds[0], seen, (1 << tl.cast(bit, tl.uint32)).to(tl.int32), cfg)
            if cfg.may_fail:
                failed = tl.where(fails[0], 1, failed)
        some, every = some | seen, every & seen
        if cfg.writes_bits:
            tl.store(bits + (slots.to(tl.int64) * _CELL + rows % _CELL) * _WORDS + word, seen, is_written)
    if cfg.writes_ids:
        cell = (plane * counts[2] + own) * counts[3] + column
        is_empty = tl.max(_by_cell((some != 0).to(tl.int32), cfg), 1) == 0
        is_full = tl.min(_by_cell((every == -1).to(tl.int32), cfg), 1) != 0
        mixed = cell + _MIXED if cfg.writes_bits else _MIXED
        tl.store(ids + cell, tl.where(is_empty, 0, tl.where(is_full, 1, mixed)), own < counts[2])
    if cfg.writes_bits and tl.program_id(0) == 0:
        tl.store(bits + _CELL * _WORDS + tl.arange(0, _CELL * _WORDS), -1)
    if cfg.may_fail:
        tl.store(inputs.is_valid, 0, tl.max(failed) != 0)


_kernel = Kernel(predicate_kernel)


def _plan(
    program: Program, tensors: Sequence[Buffer], sizes: torch.Size, counts: torch.Size, kept: int, ids: Buffer | None
) -> tuple[Buffer, Buffer]:
    """Plan the launch that writes the ids unless they are given, and the bits of `kept` cells if that is not 0."""
    like, planner = tensors[0], tensors[0].planner
    shapes, ptx = tuple(each.shape for each in tensors), has_ptx(Hardware.of(planner.device))
    function = compiled(mask_source(program, Setting(tuple(sizes), shapes, ptx, False)))  # type: ignore[arg-type]
    cells = _MOST_CELLS if counts[2] > 2 else 1
    config = _Config(function, types_of(program, tensors), ptx, cells, ids is None, kept > 0)
    ids, bits = (
        like.new_empty(counts, torch.int32) if ids is None else ids,
        like.new_full((kept, CELL, CELL // 8), 0, torch.uint8),
    )
    is_valid = like.new_full((1,), 1, torch.int32) if function.may_fail else None
    programs = counts[0] * counts[1] * math.ceil(counts[2] / cells) * counts[3]
    arguments = ids, bits.view(torch.int32) if kept else ids, tuple(counts), tuple(sizes[2:])
    planner.launch(_kernel, programs, config, function_inputs(program, tensors, is_valid), *arguments)
    if is_valid is not None:
        planner.compute(assert_async, is_valid, f"{NAME} {OUT_OF_RANGE}")
    return ids, bits


def cells(
    program: Program, tensors: list[Tensor], sizes: Sequence[int], counts: Sequence[int], keeps_all: bool
) -> tuple[Tensor, Tensor]:
    """Return the tensors of `Cells`. Unless it `keeps_all` bits, it waits for the device to count the mixed cells."""
    arguments = program, tensors, torch.Size(sizes), torch.Size(counts)
    if keeps_all:
        return run_function(_plan, *arguments, _MIXED.value + math.prod(counts), None)
    ids = run_function(_plan, *arguments, 0, None)[0]
    is_mixed = ids == _MIXED.value
    ranks = is_mixed.flatten().cumsum(0, dtype=torch.int32)
    ids = torch.where(is_mixed, ranks.view_as(ids) + 1, ids)
    return run_function(_plan, *arguments, _MIXED.value + int(ranks[-1]), ids)
