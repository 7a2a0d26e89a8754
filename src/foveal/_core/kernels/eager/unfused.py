"""The unfused operations, as batched matrix products of boxes of queries with their halos of keys."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ...planning.problem import Problem, lse_dtype
from . import without_autocast
from .arithmetic import stack_groups
from .halos import Halos, halos
from .steps import flat


def scores(problem: Problem, query: Tensor, key: Tensor, table: Tensor | None, hidden: float) -> Tensor:
    """Return each query's products with the keys in its window's slots, plus the bias. Masked slots get `hidden`."""
    assert problem.geometry.window is not None
    result = query.new_empty((*query.shape[:-1], math.prod(problem.geometry.window)))
    query, key, target, dtype = flat(query), flat(key), flat(result), lse_dtype(problem.dtype)
    with without_autocast(problem.device):
        for boxes, batches in _make_steps(problem, with_entries=table is not None):
            bias = None
            if table is not None and boxes.entries is not None:
                bias = table.flatten(1)[:, boxes.entries[:, 0]].transpose(0, 1)
            for batch in batches:
                rows = stack_groups(boxes.rows.gather(query[batch], dtype), problem.kv_heads)
                products = _split_by_box(problem, boxes, rows @ boxes.columns.gather(key[batch], dtype).mT)
                slots = products.gather(-1, boxes.places.expand(*products.shape[:-1], -1))
                if bias is not None:
                    slots += bias
                if boxes.masked is not None:
                    slots.masked_fill_(boxes.masked, hidden)
                boxes.rows.write(target[batch], slots.flatten(0, 1))
    return result


def apply(problem: Problem, weights: Tensor, value: Tensor) -> Tensor:
    """Return each query's sum of the values in its window, weighted by slot."""
    result = value.new_empty(problem.shapes[0])
    weights, value, target = flat(weights), flat(value), flat(result)
    with without_autocast(problem.device):
        for boxes, batches in _make_steps(problem):
            for batch in batches:
                matrix = _scatter_weights(problem, boxes, weights[batch])
                sums = matrix @ boxes.columns.gather(value[batch], matrix.dtype)
                boxes.rows.write(target[batch], _split_by_box(problem, boxes, sums).flatten(0, 1))
    return result


def spread(problem: Problem, weights: Tensor, query: Tensor) -> Tensor:
    """Apply the transpose of `apply`: add each query's vector to the keys in its window, weighted by slot."""
    result = query.new_zeros(problem.shapes[1], dtype=lse_dtype(problem.dtype))
    weights, query, target = flat(weights), flat(query), flat(result)
    with without_autocast(problem.device):
        for boxes, batches in _make_steps(problem):
            for batch in batches:
                rows = stack_groups(boxes.rows.gather(query[batch], result.dtype), problem.kv_heads)
                boxes.columns.add(target[batch], _scatter_weights(problem, boxes, weights[batch]).mT @ rows)
    return result.to(problem.dtype)


def _make_steps(problem: Problem, with_entries: bool = False) -> Iterator[tuple[Halos, list[slice]]]:
    """Yield groups of boxes, each with slices of the batch.

    One group and slice is what a CPU's caches hold, or enough to hide an accelerator's launches.
    """
    budget = ((1 << 20) * torch.get_num_threads() if problem.device.type == "cpu" else 1 << 24) // problem.heads
    share = budget // min(problem.batch, 8)  # Batch entries share the work of numbering the slots.
    for boxes in halos(problem.geometry, problem.dim, share, problem.device, with_entries):
        step = max(budget // boxes.cost, 1)
        yield boxes, [slice(at, at + step) for at in range(0, problem.batch, step)]


def _scatter_weights(problem: Problem, boxes: Halos, weights: Tensor) -> Tensor:
    """Scatter slot weights into `[batch * boxes, kv_heads, the group's queries, halo]`, with 0 elsewhere."""
    slots = boxes.rows.gather(weights, lse_dtype(problem.dtype)).unflatten(0, (-1, boxes.rows.tiles))
    if boxes.masked is not None:
        slots = slots.masked_fill(boxes.masked, 0)
    matrix = slots.new_zeros((*slots.shape[:-1], boxes.width)).scatter_(-1, boxes.places.expand(slots.shape), slots)
    return stack_groups(matrix.flatten(0, 1), problem.kv_heads)


def _split_by_box(problem: Problem, boxes: Halos, grouped: Tensor) -> Tensor:
    """Undo `stack_groups`, and return `[batch, boxes, heads, queries of a box, last]`."""
    return grouped.reshape(-1, boxes.rows.tiles, problem.heads, boxes.places.shape[2], grouped.shape[-1])
