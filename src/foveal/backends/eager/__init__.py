"""The plan through batched PyTorch calls, on any device and in any float dtype."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...planning.boxes import gathered_boxes
from ...planning.cache import PlanCache
from ...planning.plan import Plan, Tiling, make_plans
from ...planning.problem import Problem, lse_dtype
from ..contract import Gradients, Incoming, Inputs, Outputs, Wanted
from .arithmetic import attend, differentiate
from .batches import Batch, batches

_plans: PlanCache[tuple[Plan, ...]] = PlanCache()


class _Step(NamedTuple):
    """Some tiles, for some batch entries and heads."""

    batch: Batch
    queries: tuple[slice, ...]
    keys: tuple[slice, ...]
    mask: Tensor | None
    blind: Tensor | None
    """The rows that see nothing, if there are any."""


def tiling(problem: Problem) -> Tiling:
    # A CPU's tiles stay near the size of its caches, until that would leave too few rows for a fast product.
    most_pairs = min(max(128 * problem.keys, 1 << 21), 1 << 23) if problem.device.type == "cpu" else 1 << 23
    return Tiling(problem.geometry, *gathered_boxes(problem.geometry, most_pairs // problem.group), hide_padding=True)


def _budget(device: torch.device) -> int:
    """Elements in flight: what a CPU's caches hold, or enough to hide an accelerator's launches."""
    return (1 << 20) * torch.get_num_threads() if device.type == "cpu" else 1 << 26


def _steps(problem: Problem) -> Iterator[_Step]:
    cut = tiling(problem)
    plans = _plans.get(cut)
    if plans is None:
        plans = make_plans(cut)
        _plans.put(cut, plans, sum(plan.nbytes for plan in plans))
    budget, group, everything = _budget(problem.device), problem.group, slice(None)
    for plan in plans:
        for batch in batches(plan, cut, problem.dim + problem.value_dim, budget // problem.heads, problem.device):
            heads = max(budget // (batch.cost * group), 1)
            entries = min(max(heads // problem.kv_heads, 1), problem.batch)
            mask, blind = _masks(batch.visible, entries, lse_dtype(problem.dtype))
            for b in range(0, problem.batch, entries):
                stacked = min(entries, problem.batch - b) * batch.rows.tiles
                for h in range(0, problem.kv_heads, heads):
                    yield _Step(
                        batch,
                        (slice(b, b + entries), everything, slice(h * group, (h + heads) * group)),
                        (slice(b, b + entries), everything, slice(h, h + heads)),
                        None if mask is None else mask[:stacked],
                        None if blind is None else blind[:stacked],
                    )


def _masks(visible: Tensor | None, entries: int, dtype: torch.dtype) -> tuple[Tensor | None, Tensor | None]:
    if visible is None:
        return None, None
    mask = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
    blind = ~visible.any(-1, keepdim=True)
    mask, blind = (tensor.expand(entries, *tensor.shape).flatten(0, 1) for tensor in (mask, blind))
    return mask, blind if blind.device.type != "cpu" or blind.any() else None


def _flat(tensor: Tensor) -> Tensor:
    return tensor.flatten(1, -3)


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def _gather(step: _Step, inputs: list[Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = inputs
    rows, columns = step.batch.rows, step.batch.columns
    return (
        rows.gather(query[step.queries], dtype),
        columns.gather(key[step.keys], dtype),
        columns.gather(value[step.keys], dtype),
    )


def forward(problem: Problem, inputs: Inputs, outputs: Outputs) -> None:
    sources = [_flat(tensor) for tensor in inputs[:3]]
    outs, lses = _flat(outputs.out), _flat(outputs.lse[..., None])
    with _without_autocast(problem.device):
        for step in _steps(problem):
            out, lse = attend(*_gather(step, sources, lses.dtype), step.mask, problem.scale)
            if step.blind is not None:
                out, lse = out.masked_fill(step.blind, 0), lse.masked_fill(step.blind, -torch.inf)
            step.batch.rows.write(outs[step.queries], out)
            step.batch.rows.write(lses[step.queries], lse)


def backward(problem: Problem, inputs: Inputs, outputs: Outputs, incoming: Incoming, wanted: Wanted) -> Gradients:
    dtype = outputs.lse.dtype
    sources = [_flat(tensor) for tensor in inputs[:3]]
    per_query = [_flat(incoming.out), *([] if incoming.lse is None else [_flat(incoming.lse[..., None])])]
    grad_query = inputs.query.new_empty(inputs.query.shape) if wanted.query else None
    sums = [
        t.new_zeros(t.shape, dtype=dtype) if want else None for t, want in zip(inputs[1:3], wanted[1:3], strict=True)
    ]
    with _without_autocast(problem.device):
        for step in _steps(problem):
            rows = [step.batch.rows.gather(tensor[step.queries], dtype) for tensor in per_query]
            if step.blind is not None:
                rows = [tensor.masked_fill(step.blind, 0) for tensor in rows]
            grad, grad_lse = rows[0], None if incoming.lse is None else rows[1]
            parts = differentiate(_gather(step, sources, dtype), grad, grad_lse, step.mask, step.blind, problem.scale)
            if grad_query is not None:
                step.batch.rows.write(_flat(grad_query)[step.queries], parts[0])
            for total, part in zip(sums, parts[1:], strict=True):
                if total is not None:
                    step.batch.columns.add(_flat(total)[step.keys], part)
    return Gradients(grad_query, *(None if total is None else total.to(problem.dtype) for total in sums))
