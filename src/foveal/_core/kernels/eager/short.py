"""Forward and backward for a padded batch of short sequences on a CPU.

There PyTorch's fused kernel spends its time on single rows of logits, which it wants padded to whole SIMD vectors, and
the general steps spend theirs in Python. Here batch entries with about as many keys go together, each as one tile, and
logits lie key by key in memory. A vector then holds several queries, so a tile may have any number of keys.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...._runtime.torch_compat import softmax_backward
from ...patterns.rules import Stretch
from ...planning.problem import Problem, lse_dtype
from ..contract import Gradients, GradOutputs, Inputs, NeedsGrad, Outputs
from ..residual import residual_of
from . import steps
from .arithmetic import exponentiate
from .batches import LONE_SHARE
from .tokens import _widen_elements

_MOST_KEYS = 128  # Beyond, the general steps are as fast, and skip more of a band.
_LEAST_ROWS = 8
_FEW_ROWS = 32  # Below, PyTorch does not vectorise a maximum over the keys of one tile.


class _Step(NamedTuple):
    """Some batch entries. A tile is one entry's key head, with the queries of all its group's heads."""

    tiles: int
    rows: Tensor
    """The numbers of the queries' vectors in a contiguous tensor, by batch entry, head and token."""
    columns: Tensor
    """Likewise for the keys. An entry that has fewer than the others repeats its last, so padding is never read."""
    mask: Tensor
    """Additive, as `[entries, 1, keys, 1, queries or 1]`."""

    def gather(self, source: Tensor, places: Tensor) -> Tensor:
        """Return these rows of a matrix as `[tiles, tokens, dim]`, in the dtype of sums."""
        return source.index_select(0, places).view(self.tiles, -1, source.shape[1]).to(self.mask.dtype)

    def write(self, target: Tensor, values: Tensor) -> None:
        """Scatter its queries' values into the rows of a matrix."""
        target, values = _widen_elements(target, values.view(-1, target.shape[1]).to(target.dtype))
        target.index_copy_(0, self.rows, values)

    def add(self, target: Tensor, values: Tensor) -> None:
        """Add its keys' values to the rows of a matrix. A key gets one term and zeros, so any dtype sums them."""
        target.index_add_(0, self.columns, values.view(-1, target.shape[1]).to(target.dtype))


def serves(problem: Problem, inputs: Inputs) -> bool:
    """Return whether a call without score options is computed here. Every query must see a key.

    A batch without padding is left to the general steps, which read it in place. Deterministic mode is left out,
    because a tile's shape depends on the other entries.
    """
    rule = problem.rule
    if rule is None or not rule.has_padding or not isinstance(rule.root, Stretch) or problem.device.type != "cpu":
        return False
    most = LONE_SHARE * steps._budget(problem.device)
    is_short = problem.keys <= _MOST_KEYS and _count_elements(problem, problem.keys) <= most
    has_vectors = problem.queries * problem.group >= _LEAST_ROWS and min(problem.dim, problem.value_dim) > 0
    if not (is_short and has_vectors) or torch.are_deterministic_algorithms_enabled():
        return False
    low, high = inputs.selection.spans[0].numpy().swapaxes(0, 1)
    if problem.keys >= _FEW_ROWS and not low.any() and high.min() == problem.keys:
        return False
    return all(tensor.is_contiguous() for tensor in inputs[:3]) and bool((low < high).all())


def _count_elements(problem: Problem, keys: int) -> int:
    """Count the logits and operands of a batch entry with so many keys."""
    dims = problem.dim + problem.value_dim
    return problem.heads * problem.queries * (keys + dims) + problem.kv_heads * keys * dims


def make_steps(problem: Problem, inputs: Inputs) -> Iterator[_Step]:
    """Group the entries by their number of keys, in about as many groups as steps, and cut those to the budget."""
    low, high = inputs.selection.spans[0].numpy().swapaxes(0, 1)
    first, last, budget = low[:, 0], high[:, -1] - 1, steps._budget(problem.device)
    if (first == low[:, -1]).all() and (last + 1 == high[:, 0]).all():  # Neither bound ever falls.
        low, high = low[:, :1], high[:, :1]
    counts, groups = last + 1 - first, problem.batch * _count_elements(problem, problem.keys) / budget
    most = int(counts.max())
    unit = max(int(most / max(groups, 1)), 2)
    widths = most - (most - counts) // unit * unit
    by_head = np.arange(problem.queries * problem.heads).reshape(-1, problem.heads).T.ravel()
    scalar = np.float64 if problem.dtype == torch.float64 else np.float32
    for width in np.unique(widths).tolist():
        entries = np.flatnonzero(widths == width)[:, None]
        keys = first[entries] + np.arange(width, dtype=np.int32)
        is_visible = (low[entries] <= keys[..., None]) & (keys[..., None] < high[entries])
        mask = np.where(is_visible, scalar(0), scalar(-np.inf))[:, None, :, None]
        tokens = entries * problem.keys + np.minimum(keys, last[entries])
        columns = tokens[:, None] * problem.kv_heads + np.arange(problem.kv_heads)[:, None]
        rows = entries * len(by_head) + by_head
        pieces = -(-len(entries) * _count_elements(problem, width) // budget)
        size = -(-len(entries) // pieces)
        for at in range(0, len(entries), size):
            tables = rows[at : at + size].ravel(), columns[at : at + size].ravel(), mask[at : at + size]
            yield _Step(len(tables[2]) * problem.kv_heads, *map(torch.from_numpy, tables))


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.view(-1, tensor.shape[-1])


def _softmax(problem: Problem, query: Tensor, key: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `[tiles, queries, keys]` weights, and each row's maximum and sum."""
    logits = torch.bmm(key, query.mT)
    tiles, keys, rows = logits.shape
    products = logits.view(len(mask), problem.kv_heads, keys, problem.group, problem.queries)
    if rows < _FEW_ROWS:  # Then a key's logits of all tiles lie together.
        logits = logits.new_empty(keys, tiles, rows).transpose(0, 1)
    torch.add(mask, products, alpha=problem.scale, out=logits.view(products.shape))
    weights, row_max, row_sum = exponentiate(logits.mT)
    return weights.div_(row_sum), row_max, row_sum


def forward(problem: Problem, inputs: Inputs, outputs: Outputs) -> None:
    query, key, value, out = map(_as_matrix, (*inputs[:3], outputs.out))
    lse = outputs.lse.view(-1)
    for step in make_steps(problem, inputs):
        tiles = step.gather(query, step.rows), step.gather(key, step.columns)
        weights, row_max, row_sum = _softmax(problem, *tiles, step.mask)
        result, log_sum = torch.bmm(weights, step.gather(value, step.columns)), row_sum.log_()
        step.write(out, result)
        lse.index_copy_(0, step.rows, (row_max + log_sum).view(-1))
        if outputs.row_stats is not None:
            step.write(_as_matrix(outputs.row_stats), torch.cat([row_max / problem.score_scale, log_sum], -1))
        if outputs.residual is not None:
            step.write(_as_matrix(outputs.residual), residual_of(result, problem.dtype))


def backward(problem: Problem, inputs: Inputs, grad_outputs: GradOutputs, needs_grad: NeedsGrad) -> Gradients:
    """Recompute the softmax, for the reason that `arithmetic.differentiate` gives."""
    query_dtype = lse_dtype(problem.dtype) if needs_grad.wide_query else problem.dtype
    dq = inputs.query.new_empty(inputs.query.shape, dtype=query_dtype) if needs_grad.query else None
    dk, dv = (
        each.new_zeros(each.shape) if want else None for each, want in zip(inputs[1:3], needs_grad[1:3], strict=True)
    )
    query, key, value, grad = map(_as_matrix, (*inputs[:3], grad_outputs.out.contiguous()))
    grad_lse = None if grad_outputs.lse is None else grad_outputs.lse.reshape(-1, 1)
    for step in make_steps(problem, inputs):
        queries, keys, grads = (
            step.gather(query, step.rows),
            step.gather(key, step.columns),
            step.gather(grad, step.rows),
        )
        weights = _softmax(problem, queries, keys, step.mask)[0].mT.contiguous()
        if dv is not None:
            step.add(_as_matrix(dv), torch.bmm(weights, grads))
        grad_logits = softmax_backward(torch.bmm(step.gather(value, step.columns), grads.mT), weights, 1, weights.dtype)
        if grad_lse is not None:
            grad_logits.addcmul_(weights, step.gather(grad_lse, step.rows).mT)
        if dq is not None:
            step.write(_as_matrix(dq), torch.bmm(grad_logits.mT, keys).mul_(problem.scale))
        if dk is not None:
            step.add(_as_matrix(dk), torch.bmm(grad_logits, queries).mul_(problem.scale))
    return Gradients(dq, dk, dv)
