"""Split a problem into steps, each small enough to be computed by one batched call."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...._runtime.cache import PlanCache
from ...patterns.selection import Selection
from ...planning.boxes import gathered_boxes
from ...planning.plan import Plan, Tiling, make_plans
from ...planning.problem import Problem
from ...planning.selected import has_narrow_blocks, planes_of, rule_boxes, tiles_of
from .batches import Batch, make_batches, make_rule_batch

_plans: PlanCache[tuple[Plan, ...]] = PlanCache()
_MOST_KEPT_BYTES = 4 << 20
_kept: PlanCache[list[Batch]] = PlanCache(most_entries=64, most_bytes=4 * _MOST_KEPT_BYTES, least_entries=1)


class Step(NamedTuple):
    """One batch of tiles, for a slice of the batch entries and of the heads."""

    batch: Batch
    entries: slice
    heads: slice
    kv_heads: slice

    @property
    def queries(self) -> tuple[slice, ...]:
        """The index of its entries and heads in a `[batch, tokens, heads, dim]` tensor."""
        return self.entries, slice(None), self.heads

    @property
    def keys(self) -> tuple[slice, ...]:
        """The index of its entries and key heads in such a tensor."""
        return self.entries, slice(None), self.kv_heads

    @property
    def shape(self) -> tuple[int, int, int]:
        """Its numbers of batch entries, tiles and heads."""
        return self.entries.stop - self.entries.start, self.batch.rows.tiles, self.heads.stop - self.heads.start

    def gather(
        self, inputs: Sequence[Tensor], dtype: torch.dtype, by_head: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Gather its tiles of query, key and value, each as `[entries * tiles, heads, tokens, dim]`."""
        query, key, value = inputs
        rows, columns = self.batch.rows, self.batch.columns
        return (
            rows.gather(query[self.queries], dtype, by_head),
            columns.gather(key[self.keys], dtype, by_head),
            columns.gather(value[self.keys], dtype, by_head),
        )


def flat(tensor: Tensor) -> Tensor:
    """Flatten the token axes into one."""
    return tensor.flatten(1, -3)


def tiling(problem: Problem) -> Tiling:
    """Choose the boxes that this backend cuts a problem into."""
    if problem.rule is not None:  # A tile takes each key that it sees, by itself.
        rows = 64 if has_narrow_blocks(problem.rule) else 128
        return Tiling(problem.geometry, rule_boxes(problem.rule, rows, 1)[0], (1, 1, 1), hide_padding=True)
    # A CPU's tiles stay near the size of its caches, until that would leave too few rows for a fast product.
    most_pairs = min(max(128 * problem.keys, 1 << 21), 1 << 23) if problem.device.type == "cpu" else 1 << 23
    return Tiling(problem.geometry, *gathered_boxes(problem.geometry, most_pairs // problem.group), hide_padding=True)


def _budget(device: torch.device) -> int:
    """Return the elements of one step: what a CPU's caches hold, or enough to hide an accelerator's launches."""
    return (1 << 20) * torch.get_num_threads() if device.type == "cpu" else 1 << 26


def _split(length: int, step: int) -> list[slice]:
    return [slice(at, min(at + step, length)) for at in range(0, length, step)]


def skips_keys(device: torch.device) -> bool:
    """Return whether a rule's tiles gather only the keys they see. Finding those would make a CUDA stream wait."""
    return device.type != "cuda"


def _make_rule_steps(problem: Problem, selection: Selection) -> Iterator[list[Step]]:
    """Yield the steps of a rule, for one tile and one plane at a time."""
    budget, group, dims = _budget(problem.device), problem.group, problem.dim + problem.value_dim
    for queries in tiles_of(problem.geometry.row_shape, tiling(problem).row_box, problem.device):
        for entries, heads in planes_of(selection.rule, problem.batch, problem.heads):
            batch = make_rule_batch(selection, (entries, heads), queries, dims, skips_keys(problem.device))
            if selection.rule.by_head:
                most_heads = max(budget // batch.cost, 1)
                head_slices = [(heads, slice(heads.start // group, heads.start // group + 1))]
            else:
                some = max(budget // (batch.cost * group), 1)
                most_heads = max(some // problem.kv_heads, 1)
                head_slices = [(slice(s.start * group, s.stop * group), s) for s in _split(problem.kv_heads, some)]
            parts = [entries] if selection.rule.by_batch else _split(problem.batch, most_heads)
            yield [Step(batch, part, *both) for both in head_slices for part in parts]


def _plan_batches(cut: Tiling, dims: int, extras: int, budget: int, device: torch.device) -> Iterator[Batch]:
    """Yield the batches of a tiling's plans, which are cached."""
    plans = _plans.get(cut)
    if plans is None:
        plans = make_plans(cut)
        _plans.put(cut, plans, sum(plan.nbytes for plan in plans))
    for plan in plans:
        yield from make_batches(plan, cut, dims, extras, budget, device)


def _get_batches(problem: Problem, budget: int) -> Iterator[Batch]:
    """Yield a problem's batches. A CPU caches small ones, because one thread makes them while the others wait."""
    key = tiling(problem), problem.dim + problem.value_dim, problem.scoring.extras, budget, problem.device
    if (known := _kept.get(key)) is not None:
        yield from known
        return
    made, nbytes, room = [], 0, _MOST_KEPT_BYTES if problem.device.type == "cpu" else 0
    for batch in _plan_batches(*key):
        nbytes += batch.nbytes
        if nbytes < room:
            made.append(batch)
        yield batch
    if nbytes < room:
        _kept.put(key, made, nbytes)


def make_steps(problem: Problem, selection: Selection | None) -> Iterator[list[Step]]:
    """Yield the steps of one batch of tiles at a time.

    In each list the first step has the most batch entries, and entries change fastest.
    """
    if selection is not None:
        yield from _make_rule_steps(problem, selection)
        return
    budget, group = _budget(problem.device), problem.group
    for batch in _get_batches(problem, budget // problem.heads):
        most_heads = max(budget // (batch.cost * group), 1)
        yield [
            Step(batch, entries, slice(heads.start * group, heads.stop * group), heads)
            for heads in _split(problem.kv_heads, most_heads)
            for entries in _split(problem.batch, max(most_heads // problem.kv_heads, 1))
        ]
