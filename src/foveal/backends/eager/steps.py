"""A problem as a series of steps, each small enough to be in flight at once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...patterns.selection import Selection
from ...planning.boxes import gathered_boxes
from ...planning.cache import PlanCache
from ...planning.plan import Plan, Tiling, make_plans
from ...planning.problem import Problem
from ...planning.selected import has_narrow_blocks, planes_of, rule_boxes, tiles_of
from .batches import Batch, batches, selected_batch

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
    if problem.rule is not None:  # A tile takes each key that it sees, by itself.
        rows = 64 if has_narrow_blocks(problem.rule) else 128
        return Tiling(problem.geometry, rule_boxes(problem.rule, rows, 1)[0], (1, 1, 1), hide_padding=True)
    # A CPU's tiles stay near the size of its caches, until that would leave too few rows for a fast product.
    most_pairs = min(max(128 * problem.keys, 1 << 21), 1 << 23) if problem.device.type == "cpu" else 1 << 23
    return Tiling(problem.geometry, *gathered_boxes(problem.geometry, most_pairs // problem.group), hide_padding=True)


def _budget(device: torch.device) -> int:
    """Elements in flight: what a CPU's caches hold, or enough to hide an accelerator's launches."""
    return (1 << 20) * torch.get_num_threads() if device.type == "cpu" else 1 << 26


def _slices(length: int, step: int) -> list[slice]:
    return [slice(at, min(at + step, length)) for at in range(0, length, step)]


def skips_keys(device: torch.device) -> bool:
    """Whether a rule's tiles take only the keys that they see. Finding those would make a CUDA stream wait."""
    return device.type != "cuda"


def _selected_steps(problem: Problem, selection: Selection) -> Iterator[list[Step]]:
    budget, group, dims = _budget(problem.device), problem.group, problem.dim + problem.value_dim
    for queries in tiles_of(problem.geometry.row_shape, tiling(problem).row_box, problem.device):
        for entries, heads in planes_of(selection.rule, problem.batch, problem.heads):
            batch = selected_batch(selection, (entries, heads), queries, dims, skips_keys(problem.device))
            if selection.rule.by_head:
                most_heads = max(budget // batch.cost, 1)
                head_slices = [(heads, slice(heads.start // group, heads.start // group + 1))]
            else:
                some = max(budget // (batch.cost * group), 1)
                most_heads = max(some // problem.kv_heads, 1)
                head_slices = [(slice(s.start * group, s.stop * group), s) for s in _slices(problem.kv_heads, some)]
            parts = [entries] if selection.rule.by_batch else _slices(problem.batch, most_heads)
            yield [Step(batch, part, *both) for both in head_slices for part in parts]


def steps(problem: Problem, selection: Selection | None) -> Iterator[list[Step]]:
    """Those of one batch of tiles at a time. The first has the most batch entries, and entries change fastest."""
    if selection is not None:
        yield from _selected_steps(problem, selection)
        return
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
