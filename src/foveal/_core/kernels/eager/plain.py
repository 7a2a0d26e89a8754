"""Forward and backward for calls that only scale and mask their scores."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ...planning.problem import Problem, lse_dtype
from ..contract import Gradients, GradOutputs, Inputs, NeedsGrad, Outputs
from . import short
from .accumulators import Accumulators
from .arithmetic import attend, attend_fused, differentiate, should_fuse
from .results import write_fully_masked, write_results
from .steps import Step, flat, make_steps


def masked_steps(
    problem: Problem, inputs: Inputs, is_forward: bool = False
) -> Iterator[tuple[Step, Tensor | None, Tensor | None]]:
    """Yield each step with its additive mask and its fully masked rows. Either is None if it is not needed."""
    for alike in make_steps(problem, inputs.selection, is_forward):
        batch = alike[0].batch
        if batch.mask is None or batch.mask.is_floating_point():
            yield from ((step, batch.mask, batch.fully_masked) for step in alike)
            continue
        mask, fully_masked = _make_masks(batch.mask, alike[0].shape[0], lse_dtype(problem.dtype))
        for step in alike:
            entries, tiles, _ = step.shape
            stacked = slice(entries * tiles)
            yield step, mask[stacked], None if fully_masked is None else fully_masked[stacked]


def _make_masks(visible: Tensor, entries: int, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Turn a bool mask into an additive one, and find its fully masked rows. Both repeat for each batch entry."""
    if visible.is_cpu:  # Its loops over bools are not vectorised. As bits, -inf is the integer -1 shifted to the left.
        integer, shift = (torch.int64, 52) if dtype == torch.float64 else (torch.int32, 23)
        hidden = visible.view(torch.int8) - 1
        mask, fully_masked = hidden.to(integer).mul_(1 << shift).view(dtype), hidden.amax(-1, keepdim=True) < 0
    else:
        mask = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
        fully_masked = ~visible.any(-1, keepdim=True)
    mask, fully_masked = (tensor.expand(entries, *tensor.shape).flatten(0, 1) for tensor in (mask, fully_masked))
    return mask, fully_masked if fully_masked.device.type != "cpu" or fully_masked.any() else None


def forward(problem: Problem, inputs: Inputs, outputs: Outputs) -> None:
    if short.serves(problem, inputs):
        short.forward(problem, inputs, outputs)
        return
    sources = [flat(tensor) for tensor in inputs[:3]]
    for step, mask, fully_masked in masked_steps(problem, inputs, is_forward=True):
        if not step.batch.columns.length:
            write_fully_masked(step, outputs)
            continue
        is_fused = should_fuse(problem, step.batch.columns.length)
        tiles = step.gather(sources, outputs.lse.dtype, by_head=not is_fused)
        if is_fused:
            result = attend_fused(*tiles, mask, problem.scale, step.batch.is_causal)
        else:
            result = attend(*tiles, mask, problem.scale)
        write_results(problem, step, result if fully_masked is None else result.hide(fully_masked), outputs)


def backward(
    problem: Problem, inputs: Inputs, outputs: Outputs, grad_outputs: GradOutputs, needs_grad: NeedsGrad
) -> Gradients:
    if short.serves(problem, inputs):
        return short.backward(problem, inputs, grad_outputs, needs_grad)
    dtype = outputs.lse.dtype
    sources = [flat(tensor) for tensor in inputs[:3]]
    per_query = [flat(grad_outputs.out), *([] if grad_outputs.lse is None else [flat(grad_outputs.lse[..., None])])]
    accumulators = Accumulators(inputs, needs_grad)
    for step, mask, fully_masked in masked_steps(problem, inputs):
        if not step.batch.columns.length:
            accumulators.skip(step)
            continue
        rows = [step.gather_gradient(tensor, dtype, by_head=True) for tensor in per_query]
        if fully_masked is not None:
            rows = [tensor.masked_fill(fully_masked, 0) for tensor in rows]
        grad, grad_lse = rows[0], None if grad_outputs.lse is None else rows[1]
        tiles = step.gather(sources, dtype, by_head=True)
        accumulators.add(step, *differentiate(tiles, grad, grad_lse, mask, fully_masked, problem.scale))
    return accumulators.result()
