"""Calls that leave their scores alone."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ...planning.problem import Problem, lse_dtype
from ..contract import Gradients, Incoming, Inputs, Outputs, Wanted
from .arithmetic import attend, attend_fused, can_fuse, differentiate, has_modest_lse
from .results import write_results
from .steps import Step, flat, steps
from .totals import Totals


def masked_steps(problem: Problem, inputs: Inputs) -> Iterator[tuple[Step, Tensor | None, Tensor | None]]:
    """Each step with its additive mask, and the rows that see nothing if there are any."""
    for alike in steps(problem, inputs.selection):
        mask, blind = _masks(alike[0].batch.visible, alike[0].shape[0], lse_dtype(problem.dtype))
        for step in alike:
            entries, tiles, _ = step.shape
            stacked = slice(entries * tiles)
            yield step, None if mask is None else mask[stacked], None if blind is None else blind[stacked]


def _masks(visible: Tensor | None, entries: int, dtype: torch.dtype) -> tuple[Tensor | None, Tensor | None]:
    if visible is None:
        return None, None
    if visible.is_cpu:  # Its loops over bools are not vectorised, and 1 - 1 / x is several times faster.
        mask = visible.to(dtype).reciprocal_().neg_().add_(1)
        blind = mask.amax(-1, keepdim=True) < 0
    else:
        mask = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
        blind = ~visible.any(-1, keepdim=True)
    mask, blind = (tensor.expand(entries, *tensor.shape).flatten(0, 1) for tensor in (mask, blind))
    return mask, blind if blind.device.type != "cpu" or blind.any() else None


def forward(problem: Problem, inputs: Inputs, outputs: Outputs) -> None:
    sources = [flat(tensor) for tensor in inputs[:3]]
    for step, mask, blind in masked_steps(problem, inputs):
        tiles = step.gather(sources, outputs.lse.dtype)
        result = attend_fused(*tiles, mask, problem.scale) if can_fuse(tiles[0], tiles[2]) else None
        if result is None or (outputs.row_stats is not None and not has_modest_lse(result)):
            result = attend(*tiles, mask, problem.scale)
        write_results(problem, step, result if blind is None else result.hide(blind), outputs)


def backward(problem: Problem, inputs: Inputs, outputs: Outputs, incoming: Incoming, wanted: Wanted) -> Gradients:
    dtype = outputs.lse.dtype
    sources = [flat(tensor) for tensor in inputs[:3]]
    per_query = [flat(incoming.out), *([] if incoming.lse is None else [flat(incoming.lse[..., None])])]
    totals = Totals(inputs, wanted)
    for step, mask, blind in masked_steps(problem, inputs):
        rows = [step.batch.rows.gather(tensor[step.queries], dtype, by_head=True) for tensor in per_query]
        if blind is not None:
            rows = [tensor.masked_fill(blind, 0) for tensor in rows]
        grad, grad_lse = rows[0], None if incoming.lse is None else rows[1]
        tiles = step.gather(sources, dtype, by_head=True)
        totals.add(step, *differentiate(tiles, grad, grad_lse, mask, blind, problem.scale))
    return totals.result()
