"""The offsets of `Packed` and the lengths and starts of `Lengths`, which kernels read from the user's own tensors.

Their dtype, stride and kind are run-time arguments, so that one kernel serves all of them.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...._runtime import Buffer, Kernel
from ...._runtime.expressions import ceil_div, maximum
from ...._runtime.kernel import may_be_misaligned
from ...patterns.rules import Sequences
from ...planning.problem import Problem
from ..contract import Inputs
from ..selection_input import SelectionInput
from .pages import Pages, entry_at, pages_of

_CHECKED = tl.constexpr(512)  # Entries for each program.


@may_be_misaligned
class Side(NamedTuple):
    """The bounds of the queries or of the keys, as int32 words. An int64's low word comes first.

    Under `Packed`, both `starts` and `lengths` are the offsets. `Lengths` may leave out all but the keys' lengths,
    and their step is then -1. Flags of their own would cost registers in Hopper's main loops.
    """

    starts: Buffer
    starts_step: int
    lengths: Buffer
    lengths_step: int


class Bounds(NamedTuple):
    rows: Side
    columns: Side
    total: int
    """How many sequences there are. Under `Packed`, the tokens after the last count as one more, which is padding."""
    is_packed: int


def _places(sequences: Sequences) -> tuple[tuple[int | None, int | None], ...]:
    """Return where the starts and the lengths lie among the selection's tensors, for the queries and for the keys."""
    if not sequences.is_packed:
        return (sequences.query_starts, sequences.query), (sequences.key_starts, sequences.key)
    query = sequences.key if sequences.query is None else sequences.query
    return (query, query), (sequences.key, sequences.key)


def _read_sides(problem: Problem, selection: SelectionInput) -> list[tuple[Side, tuple[int, ...]]]:
    """Return the queries' side and the keys', each with the words per element of its two tensors.

    The keys' lengths stand in for a tensor that is left out.
    """
    sequences, sides = problem.sequences, []
    tensor_at = functools.cache(selection.bounds)
    for places in _places(sequences):
        tensors = [tensor_at(sequences.key if place is None else place) for place in places]
        fields: list[Buffer | int] = []
        for place, tensor in zip(places, tensors, strict=True):
            step = tensor.strides[0] * (tensor.itemsize // 4)
            words = replace(tensor, dtype=torch.int32).as_strided(tensor.shape, (step,))
            fields += words, -1 if place is None else step
        sides.append((Side._make(fields), tuple(tensor.itemsize // 4 for tensor in tensors)))
    return sides


def bounds_of(problem: Problem, selection: SelectionInput, rows_are_keys: bool = False) -> Bounds:
    (queries, _), (keys, _) = _read_sides(problem, selection)
    rows, columns = (keys, queries) if rows_are_keys else (queries, keys)
    return Bounds(rows, columns, problem.sequences.total, int(problem.sequences.is_packed))


def _has_sequences(problem: Problem) -> bool:
    return problem.rule is not None and problem.rule.sequences is not None


def paged_bounds(problem: Problem, inputs: Inputs) -> Bounds:
    """Return the bounds of a paged call. Without `Lengths` or `Packed`, each sequence has all of its tokens."""
    if _has_sequences(problem):
        return bounds_of(problem, inputs.selection)
    unread = pages_of(problem, inputs).table
    whole = Side(unread, -1, unread, -1)
    return Bounds(whole, whole, problem.batch, 0)


@triton.jit
def _load(data: tl.tensor, step: tl.tensor, index: tl.tensor, is_wanted: tl.tensor, otherwise: tl.tensor) -> tl.tensor:
    """Read a bound, if its tensor is given. Bad ones have failed an assertion; clamps only keep accesses in bounds.

    The step seems to depend on the index, which is never negative. Otherwise ptxas hoists what follows from it out of
    the loop over tiles, and runs out of uniform registers in Hopper's backward.
    """
    step += index >> 31
    return tl.maximum(tl.load(data + index.to(tl.int64) * step, is_wanted & (step >= 0), otherwise), 0)


@triton.jit
def sequence_start(side: Side, sequence: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return tl.minimum(_load(side.starts, side.starts_step, sequence, True, sequence * 0), tokens)


@triton.jit
def padding_before(bounds: Bounds, start: tl.tensor) -> tl.tensor:
    """Return how many tokens of padding precede the sequence that starts there."""
    return tl.where(bounds.is_packed != 0, 0, start)


@triton.jit
def sequence_span(bounds: Bounds, side: Side, sequence: tl.tensor, tokens: tl.tensor) -> tuple:
    """Return where a sequence's tokens start and end, and where the padding that follows them ends."""
    is_packed, is_real = bounds.is_packed != 0, sequence < bounds.total
    start = sequence_start(side, sequence, tokens)
    skipped, otherwise = padding_before(bounds, start), tl.where(is_packed, start, tokens)
    length = _load(side.lengths, side.lengths_step, sequence + bounds.is_packed, is_real, otherwise)
    end = tl.maximum(skipped + tl.minimum(length, tokens - skipped), start)
    return start, end, tl.where(is_packed & is_real, end, tokens)


ASSERTING = {"debug": True, "sanitize_overflow": False}
"""A kernel's options. Triton drops assertions outside its debug mode, which would also check integers for overflow."""


class Check(NamedTuple):
    """What `assert_valid` checks."""

    bounds: Bounds
    queries: tuple[int, ...]
    keys: tuple[int, ...]
    """A side's tokens, and the words per element of its starts and of its lengths."""
    pages: Pages | tuple[()]
    programs: int


@dataclass(frozen=True)
class _CheckConfig:
    is_paged: bool
    aligned: bool = False

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": 4, **ASSERTING}


def check_of(problem: Problem, inputs: Inputs) -> Check | tuple[()]:
    """Return what the device must assert about the bounds and the page table that kernels read in place."""
    if inputs.page_table is not None:
        return _check_for(problem, inputs.selection, paged_bounds(problem, inputs), pages_of(problem, inputs))
    return () if problem.reach is None else bounds_check(problem, inputs.selection)


def bounds_check(problem: Problem, selection: SelectionInput) -> Check | tuple[()]:
    return () if selection.is_checked else _check_for(problem, selection, bounds_of(problem, selection), None)


def _check_for(problem: Problem, selection: SelectionInput, bounds: Bounds, pages: Pages | None) -> Check | tuple[()]:
    if problem.hardware is None:  # On a CPU the host has checked them.
        return ()
    words = [each for _, each in _read_sides(problem, selection)] if _has_sequences(problem) else [(1, 1)] * 2
    entries = bounds.total * (1 if pages is None else pages.entries) + bounds.is_packed
    programs = maximum(ceil_div(entries, _CHECKED.value), 1)
    return Check(bounds, (problem.queries, *words[0]), (problem.keys, *words[1]), pages or (), programs)


def add_check(check: Check | tuple[()]) -> None:
    """Add a launch that makes a check.

    An assertion inside an attention kernel would be a function call, around which ptxas serialises every wgmma.
    """
    if check:
        check.bounds.columns.lengths.planner.launch(_check, check.programs, _CheckConfig(bool(check.pages)), check)


def as_checked(inputs: Inputs) -> Inputs:
    """Return inputs that spare kernels their own check, because another launch makes it."""
    return inputs._replace(selection=inputs.selection and replace(inputs.selection, is_checked=True))


@triton.jit
def _load_whole(at: tl.tensor, exists: tl.tensor, words: tl.tensor) -> tl.tensor:
    """Read integers of one or two words. Those that no int32 holds read as -1."""
    return tl.where(tl.load(at + 1, exists & (words > 1), 0) == 0, tl.load(at, exists, 0), -1)


@triton.jit
def _check_side(bounds: Bounds, side: Side, sizes: tl.tuple) -> None:
    """Check a side's bounds. `sizes` are its tokens, and the words per element of its starts and of its lengths."""
    index, tokens = tl.program_id(0) * _CHECKED + tl.arange(0, _CHECKED), sizes[0]
    exists, at = index < bounds.total + bounds.is_packed, side.starts + index.to(tl.int64) * side.starts_step
    start = _load_whole(at, exists & (side.starts_step >= 0), sizes[1])
    is_in_range = (start >= 0) & (start <= tokens)
    if bounds.is_packed != 0:
        tl.device_assert(is_in_range, "Packed: offsets must not be negative or exceed the tokens")
        tl.device_assert((index > 0) | (start == 0), "Packed: offsets must start with 0")
        before = tl.load(at - side.starts_step, exists & (index > 0), 0)
        tl.device_assert(start >= before, "Packed: offsets must not decrease")
    else:
        tl.device_assert(is_in_range, "Lengths: starts must be from 0 to the number of tokens")
        lengths = side.lengths + index.to(tl.int64) * side.lengths_step
        length = _load_whole(lengths, exists & (side.lengths_step >= 0), sizes[2])
        is_inside = (length >= 0) & (length <= tokens - start)
        tl.device_assert(is_inside, "Lengths: lengths must be from 0 to the number of tokens, less any start")


@triton.jit
def _check_pages(bounds: Bounds, pages: Pages, keys: tl.tensor) -> None:
    index = tl.program_id(0) * _CHECKED + tl.arange(0, _CHECKED)
    sequence, entry = tl.minimum(index // pages.entries, bounds.total - 1), index % pages.entries
    start, end, _stop = sequence_span(bounds, bounds.columns, sequence, keys)
    first = padding_before(bounds, start)
    last = first + end - start
    tl.device_assert(last <= pages.entries * pages.size, "page_table: a sequence has more keys than its pages hold")
    is_used = tl.maximum(entry * pages.size, first) < tl.minimum((entry + 1) * pages.size, last)
    page = _load_whole(entry_at(pages, sequence, entry), is_used, pages.words)
    is_in_range = (page >= 0) & (page < pages.total)
    tl.device_assert(is_in_range | ~is_used, "page_table: entries in use must be from 0 to below the number of pages")


@triton.jit
def assert_valid(check: Check) -> None:
    """Do this program's part of a check. The launch must have at least `check.programs`."""
    if tl.program_id(0) < check.programs:
        _check_side(check.bounds, check.bounds.rows, check.queries)
        _check_side(check.bounds, check.bounds.columns, check.keys)
        if len(check.pages) > 0:
            _check_pages(check.bounds, check.pages, check.keys[0])


@triton.jit
def check_bounds_kernel(check: Check, cfg: tl.constexpr) -> None:
    assert_valid(check)


_check = Kernel(check_bounds_kernel)
