"""A pattern's selection while a call is planned. Its tables are made by steps of the plan, at each call."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._runtime import Buffer
from ..._runtime.tables import Tables
from ..patterns.rules import Rule
from ..patterns.selection import Selection
from ..planning.plan import Tiling


def selection_key(selection: Selection | None) -> Hashable:
    """Return all that a plan knows of a selection beyond its rule: the lengths of its offsets and lengths."""
    sequences = None if selection is None else selection.rule.sequences
    if selection is None or sequences is None:
        return None
    return selection.tensors[sequences.key].shape[0]


@dataclass(frozen=True)
class SelectionInput:
    rule: Rule
    handle: Buffer
    """A `Compute` step that is given this receives the call's `Selection`."""
    bounds: int
    """How many offsets or lengths the rule's sequences have."""
    on_host: Callable[[Tiling, Any], Tables] | None = None
    """For an export, which has no device: makes the plan of a rule that holds no tensors, given a tiling and the
    encoder of masks."""

    @staticmethod
    def of(selection: Selection, handle: Buffer) -> SelectionInput:
        return SelectionInput(selection.rule, handle, selection_key(selection) or 0)  # type: ignore[arg-type]

    def shifts(self, queries: int, to_end: bool) -> Buffer:
        """Return `Selection.shifts`."""
        sequences, shape = self.rule.sequences, (1, 1)
        if sequences is not None and not sequences.is_packed:
            shape = self.bounds if to_end else 1, 1
        elif sequences is not None and sequences.query is not None:
            shape = 1, queries
        return self.handle.planner.compute_new(shape, torch.int32, _shifts, self.handle, to_end, shape)

    def int32(self, place: int) -> Buffer:
        """Return the offsets or lengths at this place among the selection's tensors."""
        return self.handle.planner.compute_new((self.bounds,), torch.int32, _int32, self.handle, place)


def _shifts(selection: Selection, to_end: bool, shape: tuple[int, int]) -> Tensor:
    return selection.shifts(to_end).expand(shape)


def _int32(selection: Selection, place: int) -> Tensor:
    return selection.tensors[place].int()
