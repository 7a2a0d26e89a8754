"""Keep a NaN or an infinity in its packed sequence where a tile may hold several sequences.

A weight of 0 does not hide such a number. So the tiles get zeros in its place, and the results that it would have
reached within its sequence are set to NaN afterwards. Nothing here waits for the device.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..planning.problem import Problem
from .contract import Gradients, GradOutputs, Inputs, NeedsGrad, Outputs, Save


def _zero_nonfinite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0, 0, 0)


def _mark_nonfinite(tensor: Tensor) -> Tensor:
    """Return `[tokens, heads]` bools for the vectors that hold a NaN or an infinity, in a batch of 1."""
    return ~tensor.isfinite().all(-1).flatten(0, -2)


def _any_between(marks: Tensor, first: Tensor, end: Tensor) -> Tensor:
    """Return whether each half-open interval of tokens holds a mark, for each head."""
    counts = torch.nn.functional.pad(marks.cumsum(0), (0, 0, 1, 0))
    return counts[end] > counts[first]


def _mark_queries(problem: Problem, inputs: Inputs, *per_query: Tensor) -> Tensor:
    """Mark the queries that meet a number which is not finite: their own, one in `per_query`, or that of a key."""
    low, high = inputs.selection.spans[0, 0]
    own = torch.stack([_mark_nonfinite(tensor) for tensor in (inputs.query, *per_query)]).any(0)
    if not problem.scoring.extras:
        own &= (low < high)[:, None]
    seen = _any_between(_mark_nonfinite(inputs.key) | _mark_nonfinite(inputs.value), low, high)
    return own | seen[..., None].expand(-1, -1, problem.group).flatten(1)


def _make_finite(inputs: Inputs) -> Inputs:
    query, key, value = map(_zero_nonfinite, inputs[:3])
    return inputs._replace(query=query, key=key, value=value)


def _fill_nan(tensor: Tensor | None, marks: Tensor) -> None:
    if tensor is not None:
        tensor.masked_fill_(marks.view(*tensor.shape[:-1], 1), torch.nan)


def forward(run: Callable[..., Outputs], problem: Problem, inputs: Inputs, save: Save) -> Outputs:
    """Do the forward pass `run`, with the sequences isolated."""
    outputs = run(problem, _make_finite(inputs), save)
    queries = _mark_queries(problem, inputs)
    for tensor in outputs.out, outputs.lse[..., None]:
        _fill_nan(tensor, queries)
    return outputs


def backward(
    run: Callable[..., Gradients],
    problem: Problem,
    inputs: Inputs,
    outputs: Outputs,
    grad_outputs: GradOutputs,
    needs_grad: NeedsGrad,
) -> Gradients:
    """Do the backward pass `run`, with the sequences isolated. Marked queries take part as if they saw nothing."""
    grad, grad_lse = grad_outputs
    per_query = [outputs.lse.clamp_min(0)[..., None], grad]  # The lse tells of a bias that is not finite.
    if grad_lse is not None:
        per_query.append(grad_lse[..., None])
        grad_lse = _zero_nonfinite(grad_lse)
    queries = _mark_queries(problem, inputs, *per_query)
    outputs = outputs._replace(lse=outputs.lse.masked_fill(queries.view(outputs.lse.shape), -torch.inf))
    grad = _zero_nonfinite(grad).masked_fill(queries.view(*outputs.lse.shape, 1), 0)
    grads = run(problem, _make_finite(inputs), outputs, GradOutputs(grad, grad_lse), needs_grad)
    numbers = torch.arange(problem.keys, dtype=torch.int32, device=problem.device)
    end, first = (torch.searchsorted(bounds, numbers, right=True) for bounds in inputs.selection.spans[0, 0])
    keys = _any_between(queries.unflatten(1, (problem.kv_heads, -1)).any(-1), first, end)
    for tensor, marks in zip(grads[:3], (queries, keys, keys), strict=True):
        _fill_nan(tensor, marks)
    return grads
