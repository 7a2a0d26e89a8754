"""The offsets of `Packed` and the lengths of `Lengths`, which kernels read from the user's own tensors.

Their dtype, stride and kind are run-time arguments, so that one kernel serves all of them.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...._runtime import Buffer, Kernel
from ...._runtime.expressions import ceil_div, maximum
from ...._runtime.kernel import may_be_misaligned
from ...planning.problem import Problem
from ..selection_input import SelectionInput

_CHECKED = tl.constexpr(512)  # Entries for each program.


@may_be_misaligned
class Side(NamedTuple):
    """The bounds of the queries or of the keys, as int32 words. An int64's low word comes first."""

    data: Buffer
    step: int
    is_given: int
    """`Lengths` may leave out those of the queries."""


class Bounds(NamedTuple):
    rows: Side
    columns: Side
    total: int
    """How many sequences there are. Under `Packed`, the tokens after the last count as one more, which is padding."""
    is_packed: int


def _tensors(problem: Problem, selection: SelectionInput) -> tuple[Buffer, Buffer]:
    """Return the queries' tensor and the keys'. The second stands for a first that is left out."""
    sequences = problem.sequences
    keys = selection.bounds(sequences.key)
    return keys if sequences.query is None else selection.bounds(sequences.query), keys


def bounds_of(problem: Problem, selection: SelectionInput, rows_are_keys: bool = False) -> Bounds:
    sequences, sides = problem.sequences, []
    has_queries = sequences.is_packed or sequences.query is not None
    for tensor, is_given in zip(_tensors(problem, selection), (has_queries, True), strict=True):
        step = tensor.strides[0] * (tensor.itemsize // 4)
        sides.append(Side(replace(tensor, dtype=torch.int32).as_strided(tensor.shape, (step,)), step, int(is_given)))
    return Bounds(*sides[:: -1 if rows_are_keys else 1], sequences.total, int(sequences.is_packed))  # type: ignore[call-arg,arg-type]


@triton.jit
def load_bound(side: Side, index: tl.tensor, is_wanted: tl.tensor, otherwise: tl.tensor, most: tl.tensor) -> tl.tensor:
    """Read an offset or a length. Bad ones have failed an assertion; the clamp only keeps every access in bounds."""
    bound = tl.load(side.data + index.to(tl.int64) * side.step, is_wanted, otherwise)
    return tl.minimum(tl.maximum(bound, 0), most)


@triton.jit
def sequence_span(bounds: Bounds, side: Side, sequence: tl.tensor, tokens: tl.tensor) -> tuple:
    """Return where a sequence's tokens start and end, and where the padding that follows them ends."""
    is_packed, is_real = bounds.is_packed != 0, sequence < bounds.total
    start = load_bound(side, sequence, is_packed, sequence * 0, tokens)
    otherwise = tl.where(is_packed, start, tokens)
    end = load_bound(side, sequence + bounds.is_packed, is_real & (side.is_given != 0), otherwise, tokens)
    end = tl.maximum(end, start)
    return start, end, tl.where(is_packed & is_real, end, tokens)


@dataclass(frozen=True)
class _CheckConfig:
    aligned: bool = False

    @property
    def options(self) -> dict[str, int]:
        """Triton drops assertions outside its debug mode, which would also check every integer for overflow."""
        return {"num_warps": 4, "debug": True, "sanitize_overflow": False}


def check_bounds(problem: Problem, selection: SelectionInput) -> None:
    """Add the launch that asserts on the device that all bounds are valid.

    An assertion inside an attention kernel would be a function call, around which ptxas serialises every wgmma.
    """
    bounds, words = bounds_of(problem, selection), [each.itemsize // 4 for each in _tensors(problem, selection)]
    programs = maximum(ceil_div(bounds.total + bounds.is_packed, _CHECKED.value), 1)
    arguments = bounds, (problem.queries, words[0]), (problem.keys, words[1])
    selection.handle.planner.launch(_check, programs, _CheckConfig(), *arguments)


@triton.jit
def _check_side(bounds: Bounds, side: Side, tokens: tl.tensor, words: tl.tensor) -> None:
    index = tl.program_id(0) * _CHECKED + tl.arange(0, _CHECKED)
    exists = (index < bounds.total + bounds.is_packed) & (side.is_given != 0)
    at = side.data + index.to(tl.int64) * side.step
    bound, high_word = tl.load(at, exists, 0), tl.load(at + 1, exists & (words > 1), 0)
    is_in_range = (bound >= 0) & (bound <= tokens) & (high_word == 0)
    if bounds.is_packed != 0:
        tl.device_assert(is_in_range, "Packed: offsets must not be negative or exceed the tokens")
        tl.device_assert((index > 0) | (bound == 0), "Packed: offsets must start with 0")
        before = tl.load(at - side.step, exists & (index > 0), 0)
        tl.device_assert(bound >= before, "Packed: offsets must not decrease")
    else:
        tl.device_assert(is_in_range, "Lengths: lengths must be from 0 to the number of tokens")


@triton.jit
def check_bounds_kernel(bounds: Bounds, queries: tl.tuple, keys: tl.tuple, cfg: tl.constexpr) -> None:
    _check_side(bounds, bounds.rows, queries[0], queries[1])
    _check_side(bounds, bounds.columns, keys[0], keys[1])


_check = Kernel(check_bounds_kernel)
