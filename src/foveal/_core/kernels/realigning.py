"""Forward in deterministic mode, for sequences that may start anywhere and whose pattern needs a plan.

A plan's boxes lie on a grid, so a sequence's start would decide which of its keys are summed together. Here each
sequence is copied to start on a box of its own. Grids, biases and a `score_mod` are not copied: kernels look up the
number that a token had before.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime import memoize
from ..patterns.rules import Rule
from ..patterns.selection import Selection
from ..planning.problem import Problem
from .contract import Inputs, Outputs, Save

_BOX = 128  # Every kernel's rows and columns divide it.


def applies(problem: Problem) -> bool:
    """Whether to realign. Under dropout it would gain nothing, since the mask depends on a token's place."""
    rule = problem.rule
    if not problem.is_invariant or rule is None or rule.sequences is None or problem.reach is not None:
        return False
    return (
        rule.sequences.start_anywhere and rule.sequences.total > 0 and not (problem.scoring.dropout or problem.is_empty)
    )


@memoize
def _realigned(problem: Problem) -> Problem:
    """Return the problem with room for the gaps. Its last query belongs to no sequence."""
    assert problem.rule is not None
    gaps = problem.sequences.total * (_BOX - 1) * problem.sequences.is_packed + 1
    queries, keys = problem.queries + gaps, problem.keys + gaps
    rule = Rule(problem.rule.root, (1, 1, queries), (1, 1, keys), None, (), problem.rule)
    shapes = ((shape[0], n, *shape[-2:]) for shape, n in zip(problem.shapes, (queries, keys, keys), strict=True))
    return replace(problem, shapes=tuple(shapes), geometry=rule.geometry, rule=rule)


class _Realigned(Selection):
    """The selection of realigned sequences. Only its spans are its own."""

    def __init__(self, rule: Rule, original: Selection, spans: Tensor, numbers: tuple[Tensor, Tensor]) -> None:
        super().__init__(rule, original.tensors, original.device)
        self._original, self.spans, self.tables = original, spans.int().contiguous(), original.tables
        self.numbers = [each.int() for each in numbers]

    def shifts(self, to_end: bool) -> Tensor:
        return self._original.shifts(to_end)


def original_numbers(selection: Selection) -> list[Tensor]:
    """Return the `[batch, tokens]` int32 numbers that the queries and the keys had, if they were realigned."""
    return selection.numbers if isinstance(selection, _Realigned) else []


class _Side(NamedTuple):
    """Where the queries or the keys of each sequence lie, as `[batch, sequences]`."""

    starts: Tensor
    lengths: Tensor
    new_starts: Tensor

    @staticmethod
    def of(starts: Tensor, ends: Tensor) -> _Side:
        rooms = (ends - starts + _BOX - 1) // _BOX * _BOX
        return _Side(starts.contiguous(), ends - starts, rooms.cumsum(1) - rooms)

    def move(self, count: int, is_forth: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Return for each old token, or else each new one, its sequence, its other number, and whether it is real.

        A gap repeats the last token of its sequence, so numbers never fall within a box.
        """
        own, other = (self.starts, self.new_starts) if is_forth else (self.new_starts, self.starts)
        numbers = torch.arange(count, device=own.device).repeat(len(own), 1)
        sequences = (torch.searchsorted(own, numbers, right=True) - 1).clamp_min_(0)
        within, last = numbers - own.gather(1, sequences), self.lengths.gather(1, sequences) - 1
        is_real = (within >= 0) & (within <= last)
        return sequences, (other.gather(1, sequences) + within.minimum(last)).clamp_min_(0), is_real


def _take(tokens: Tensor, numbers: Tensor) -> Tensor:
    """Return these of each batch entry's tokens, which lie on one axis."""
    return tokens[torch.arange(len(numbers), device=numbers.device)[:, None], numbers]


def forward(run: Callable[[Problem, Inputs, Save], Outputs], problem: Problem, inputs: Inputs, save: Save) -> Outputs:
    """Run forward on the realigned sequences, and put its results back."""
    moved, selection = _realigned(problem), inputs.selection
    queries, keys = (_Side.of(*ends) for ends in selection.sequence_ends())
    sequences, sources, is_real = queries.move(moved.queries, False)
    _, key_sources, is_real_key = keys.move(moved.keys, False)
    sides = (sources, is_real), (key_sources, is_real_key), (key_sources, is_real_key)
    query, key, value = (
        torch.where(is_kept[..., None, None], _take(tensor.flatten(1, -3), numbers), 0)
        for tensor, (numbers, is_kept) in zip(inputs[:3], sides, strict=True)
    )
    start, length, new_start = (each.gather(1, sequences)[:, None] for each in keys)
    spans = selection.spans.gather(3, sources[:, None].expand(*selection.spans.shape[:3], -1))
    spans = torch.where(is_real[:, None], (spans - start).clamp_min_(0).minimum(length), length) + new_start
    assert moved.rule is not None
    realigned = _Realigned(moved.rule, selection, spans, (sources, key_sources))
    outputs = run(moved, Inputs(query, key, value, inputs.terms, realigned), save)
    _, places, is_real = queries.move(problem.queries, True)
    places, tokens = places.masked_fill_(~is_real, moved.queries - 1), problem.shapes[0][1:-2]
    return Outputs._make(None if each is None else _take(each, places).unflatten(1, tokens) for each in outputs)
