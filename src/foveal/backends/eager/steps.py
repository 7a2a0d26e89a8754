"""A problem as a series of steps, each small enough to be in flight at once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...planning.boxes import gathered_boxes
from ...planning.cache import PlanCache
from ...planning.plan import Plan, Tiling, make_plans
from ...planning.problem import Problem
from .batches import Batch, batches

_plans: PlanCache[tuple[Plan, ...]] = PlanCache()


class Step(NamedTuple):
    """Some tiles, for some batch entries and heads."""

    batch: Batch
    entries: slice
    heads: slice
    kv_heads: slice

    @property
    def queries(self) -> tuple[slice, ...]:
        return self.entries, slice(None), self.heads

    @property
    def keys(self) -> tuple[slice, ...]:
        return self.entries, slice(None), self.kv_heads

    @property
    def shape(self) -> tuple[int, int, int]:
        """How many batch entries, tiles and heads."""
        return self.entries.stop - self.entries.start, self.batch.rows.tiles, self.heads.stop - self.heads.start

    def gather(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = inputs
        rows, columns = self.batch.rows, self.batch.columns
        return (
            rows.gather(query[self.queries], dtype),
            columns.gather(key[self.keys], dtype),
            columns.gather(value[self.keys], dtype),
        )


def flat(tensor: Tensor) -> Tensor:
    return tensor.flatten(1, -3)


def tiling(problem: Problem) -> Tiling:
    # A CPU's tiles stay near the size of its caches, until that would leave too few rows for a fast product.
    most_pairs = min(max(128 * problem.keys, 1 << 21), 1 << 23) if problem.device.type == "cpu" else 1 << 23
    return Tiling(problem.geometry, *gathered_boxes(problem.geometry, most_pairs // problem.group), hide_padding=True)


def _budget(device: torch.device) -> int:
    """Elements in flight: what a CPU's caches hold, or enough to hide an accelerator's launches."""
    return (1 << 20) * torch.get_num_threads() if device.type == "cpu" else 1 << 26


def _slices(length: int, step: int) -> list[slice]:
    return [slice(at, min(at + step, length)) for at in range(0, length, step)]


def steps(problem: Problem) -> Iterator[list[Step]]:
    """Those of one batch of tiles at a time. The first has the most batch entries, and entries change fastest."""
    cut = tiling(problem)
    plans = _plans.get(cut)
    if plans is None:
        plans = make_plans(cut)
        _plans.put(cut, plans, sum(plan.nbytes for plan in plans))
    budget, group, dims = _budget(problem.device), problem.group, problem.dim + problem.value_dim
    for plan in plans:
        for batch in batches(plan, cut, dims, problem.scoring.extras, budget // problem.heads, problem.device):
            most_heads = max(budget // (batch.cost * group), 1)
            yield [
                Step(batch, entries, slice(heads.start * group, heads.stop * group), heads)
                for heads in _slices(problem.kv_heads, most_heads)
                for entries in _slices(problem.batch, max(most_heads // problem.kv_heads, 1))
            ]
