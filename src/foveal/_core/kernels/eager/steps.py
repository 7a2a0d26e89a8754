"""Split a problem into steps, each small enough to be computed by one batched call."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._runtime.cache import PlanCache, memoize
from ...patterns.rules import Stretch
from ...patterns.selection import Planes, Selection, slice_leading
from ...planning.boxes import gathered_boxes
from ...planning.plan import Plan, Tiling, make_plans
from ...planning.problem import Problem
from ...planning.selected import has_narrow_blocks, planes_of, rule_boxes, tiles_of
from .bands import make_band_batches, tile_height, wide_band
from .batches import LONE_SHARE, Batch, list_candidates, make_batches, make_entry_batches, make_rule_batch, most_pairs
from .masks import find_table, make_table_batches
from .varlen import VarlenBatches

_plans: PlanCache[tuple[Plan, ...]] = PlanCache()
_MANY_KEYS = 1 << 15  # Up to here, testing all of them for each tile costs less than listing some.
_MOST_KEPT_BYTES = 4 << 20
_kept: PlanCache[list[Batch]] = PlanCache(most_entries=64, most_bytes=4 * _MOST_KEPT_BYTES, least_entries=1)


class Step(NamedTuple):
    """One batch of tiles, for a slice of the batch entries and of the heads.

    Tiles that name their own batch entries get the slice of all entries, which then counts as one.
    """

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
        entries = self.entries.stop - self.entries.start if self.batch.rows.entries is None else 1
        return entries, self.batch.rows.tiles, self.heads.stop - self.heads.start

    def list_entries(self, device: torch.device) -> Tensor:
        """Return the batch entry of each tile, as `[entries, 1]` or `[1, tiles]`."""
        if (entries := self.batch.rows.entries) is not None:
            return entries[None]
        return torch.arange(self.entries.start, self.entries.stop, device=device)[:, None]

    def take_entries(self, tensor: Tensor) -> Tensor:
        """Return each tile's part of a `[batch or 1, ...]` tensor, as `[entries or 1, tiles or 1, ...]`."""
        if (entries := self.batch.rows.entries) is not None and len(tensor) > 1:
            return tensor[entries][None]
        return slice_leading(tensor, self.entries)[:, None]

    def add_to_entries(self, target: Tensor, values: Tensor) -> None:
        """Add `[entries, tiles, ...]` values to their batch entries in a `[batch or 1, ...]` tensor."""
        if (entries := self.batch.rows.entries) is not None and len(target) > 1:
            target.index_add_(0, entries, values[0])
        else:
            target = self.take_entries(target)
            target += values.sum_to_size(target.shape)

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

    def gather_gradient(self, grad: Tensor, dtype: torch.dtype, by_head: bool = False) -> Tensor:
        """Gather a gradient for its queries, with zeros at the tiles' padding, so that no query counts twice."""
        rows, padding = self.batch.rows.gather(grad[self.queries], dtype, by_head), self.batch.rows.padding()
        if padding is not None:  # Then `rows` is a copy.
            rows.unflatten(0, self.shape[:2]).masked_fill_(padding[:, None, :, None], 0)
        return rows


def flat(tensor: Tensor) -> Tensor:
    """Flatten the token axes into one."""
    return tensor if tensor.ndim == 4 else tensor.flatten(1, -3)


@memoize
def tiling(problem: Problem) -> Tiling:
    """Choose the boxes that this backend cuts a problem into."""
    if problem.rule is not None:  # A tile takes each key that it sees, by itself.
        rows = 64 if has_narrow_blocks(problem.rule) else 128
        return Tiling(problem.geometry, rule_boxes(problem.rule, rows, 1)[0], (1, 1, 1), hide_padding=True)
    if (band := wide_band(problem)) is not None:  # PyTorch's kernel cuts a taller tile by itself.
        rows, columns = min(tile_height(problem, band, True), 256), band.columns if band.columns <= 256 else 128
        return Tiling(problem.geometry, (1, 1, rows), (1, 1, columns), hide_padding=True)
    pairs = int(most_pairs(problem.keys)) if problem.device.type == "cpu" else 1 << 23
    return Tiling(problem.geometry, *gathered_boxes(problem.geometry, pairs // problem.group), hide_padding=True)


def _budget(device: torch.device) -> int:
    """Return the elements of one step: what a CPU's caches hold, or enough to hide an accelerator's launches."""
    return (1 << 20) * torch.get_num_threads() if device.type == "cpu" else 1 << 26


def _split(length: int, step: int) -> list[slice]:
    return [slice(at, min(at + step, length)) for at in range(0, length, step)]


def skips_keys(device: torch.device) -> bool:
    """Return whether a rule's tiles gather only the keys they see. Finding those would make a CUDA stream wait."""
    return device.type != "cuda"


def cuts_sequences(problem: Problem) -> bool:
    """Return whether tiles follow the sequences of `Packed` or `Lengths`, and so never read their padding."""
    rule = problem.rule
    if rule is None or rule.sequences is None or not skips_keys(problem.device):
        return False
    if problem.is_invariant and (rule.sequences.start_anywhere or rule.geometry.is_sequence):
        return True
    return rule.sequences.is_packed or isinstance(rule.root, Stretch)


def _make_rule_batches(
    problem: Problem, selection: Selection, budget: int, is_forward: bool
) -> Iterator[tuple[Planes, Batch]]:
    """Yield the batches of a rule, each with the planes that it is for."""
    if (table := find_table(problem, selection, is_forward)) is not None and skips_keys(problem.device):
        yield from make_table_batches(problem, table, budget, is_forward)
        return
    box, device = tiling(problem).row_box, problem.device
    if cuts_sequences(problem):
        yield from VarlenBatches(problem, selection, box[-1], budget, is_forward)
        return
    keys, dims = torch.arange(problem.keys, device=device), problem.dim + problem.value_dim
    # In deterministic mode, how an entry is computed must not depend on how many there are.
    may_share = selection.rule.by_batch and problem.batch > 1 and not torch.are_deterministic_algorithms_enabled()
    may_narrow = skips_keys(device) and problem.keys > _MANY_KEYS and bool(selection.rule.spans)
    for queries in tiles_of(problem.geometry.row_shape, box, device):
        cost = problem.heads * (problem.keys * (len(queries) + dims) + len(queries) * dims)
        if may_share and skips_keys(device) and cost <= LONE_SHARE * budget:
            for _, heads in planes_of(selection.rule, 1, problem.heads):
                for entries in _split(problem.batch, budget // cost):
                    visible = selection.visible((entries, heads), queries, keys)
                    for batch in make_entry_batches(problem, entries, queries, visible):
                        yield (slice(0, problem.batch), heads), batch
            continue
        for planes in planes_of(selection.rule, problem.batch, problem.heads):
            among = list_candidates(selection, planes, queries) if may_narrow else keys
            yield planes, make_rule_batch(selection, planes, queries, among, dims, skips_keys(device))


def _split_planes(
    problem: Problem, batch: Batch, entries: slice, budget: int, heads: slice | None = None
) -> list[Step]:
    """Cut a batch into steps that fit the budget. Any `heads` that it is for stay together."""
    group, most = problem.group, budget // max(batch.cost, 1)
    if heads is None:
        slices = [slice(s.start * group, s.stop * group) for s in _split(problem.kv_heads, max(most // group, 1))]
    else:
        slices = [heads]
    is_whole = entries.stop - entries.start == 1 or batch.rows.entries is not None
    parts = [entries] if is_whole else _split(problem.batch, max(most // (slices[0].stop - slices[0].start), 1))
    return [Step(batch, part, s, slice(s.start // group, -(-s.stop // group))) for s in slices for part in parts]


def _plan_batches(cut: Tiling, dims: int, extras: int, budget: int, device: torch.device) -> Iterator[Batch]:
    """Yield the batches of a tiling's plans, which are cached."""
    plans = _plans.get(cut)
    if plans is None:
        plans = make_plans(cut)
        _plans.put(cut, plans, sum(plan.nbytes for plan in plans))
    for plan in plans:
        yield from make_batches(plan, cut, dims, extras, budget, device)


def _get_batches(problem: Problem, budget: int, is_forward: bool) -> Iterator[Batch]:
    """Yield a problem's batches. A CPU caches small ones, because one thread makes them while the others wait."""
    key: tuple[Any, ...]
    if (band := wide_band(problem)) is not None:
        key, batches = (problem, is_forward), make_band_batches(problem, band, is_forward)
    else:
        dims = problem.dim + problem.value_dim
        key = tiling(problem), dims, problem.scoring.extras, budget // problem.heads, problem.device
        batches = _plan_batches(*key)
    if (known := _kept.get(key)) is not None:
        yield from known
        return
    made, nbytes, room = [], 0, _MOST_KEPT_BYTES if problem.device.type == "cpu" else 0
    for batch in batches:
        nbytes += batch.nbytes
        if nbytes < room:
            made.append(batch)
        yield batch
    if nbytes < room:
        _kept.put(key, made, nbytes)


def make_steps(problem: Problem, selection: Selection | None, is_forward: bool) -> Iterator[list[Step]]:
    """Yield the steps of one batch of tiles at a time.

    In each list the first step has the most batch entries, and entries change fastest. Only forward may use
    PyTorch's fused CPU kernel, which prefers other tiles.
    """
    budget = _budget(problem.device)
    if selection is None:
        for batch in _get_batches(problem, budget, is_forward):
            yield _split_planes(problem, batch, slice(0, problem.batch), budget)
        return
    for (entries, heads), batch in _make_rule_batches(problem, selection, budget, is_forward):
        yield _split_planes(problem, batch, entries, budget, heads if selection.rule.by_head else None)
