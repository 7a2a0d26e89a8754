"""Attention over gathered tiles, `[tiles, heads, tokens, dim]`, with an additive mask."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...._runtime.cache import memoize
from ...._runtime.torch_compat import flash_attention_for_cpu, softmax_backward
from ...planning.problem import PLAIN, Problem

LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
"""The float32 numbers in one of the CPU's SIMD vectors."""
FEW_COLUMNS = 8
_MODEST_LSE = 256  # Up to here, rounding an lse changes no probability by more than 2**-17 of itself.


class Softmax(NamedTuple):
    """The result of attention over tiles. Its lse is `row_max + log_sum`, each `[tiles, heads, tokens, 1]`."""

    out: Tensor
    row_max: Tensor
    log_sum: Tensor | None
    """None if `row_max` is the whole lse."""

    def hide(self, rows: Tensor) -> Softmax:
        """Give these rows the result of a query that sees nothing."""
        return Softmax(self.out.masked_fill(rows, 0), self.row_max.masked_fill(rows, -torch.inf), self.log_sum)


@memoize
def can_fuse(problem: Problem) -> bool:
    """Return whether PyTorch's fused CPU kernel can compute this problem's tiles. It gives no row's maximum."""
    only_adds = problem.scoring.softcap is None and problem.scoring.function is None and not problem.scoring.dropout
    return problem.device.type == "cpu" and problem.value_dim == problem.dim > 0 and only_adds and not problem.needs_max


def streams(problem: Problem, is_forward: bool) -> bool:
    """Return whether tiles go straight to that kernel, which never holds all their logits."""
    return is_forward and problem.scoring is PLAIN and can_fuse(problem)


def should_fuse(problem: Problem, columns: int) -> bool:
    """Return whether that kernel gets tiles with this many keys.

    It is slow on very few. Deterministic mode takes it even then, because its bits do not depend on the other tiles.
    """
    return can_fuse(problem) and (columns > FEW_COLUMNS or torch.are_deterministic_algorithms_enabled())


def _make_vectors_contiguous(tensor: Tensor) -> Tensor:
    """Copy the tensor unless its vectors are contiguous and no other axis steps within them.

    PyTorch's CPU kernel assumes both, and does not check.
    """
    *strides, step = tensor.stride()
    if step == 1 and min(strides) >= tensor.shape[-1]:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def stack_groups(rows: Tensor, kv_heads: int) -> Tensor:
    """Stack the rows of the query heads that share a key head."""
    tiles, heads, tokens, dim = rows.shape
    return rows if heads == kv_heads else rows.reshape(tiles, kv_heads, heads // kv_heads * tokens, dim)


def multiply(left: Tensor, right: Tensor, scale: float = 1.0) -> Tensor:
    """Return `scale * left @ right` for `[tiles, heads, ·, ·]` matrices. The scale takes no pass of its own."""
    result = left.new_empty((*left.shape[:3], right.shape[3]))
    result.flatten(0, 1).baddbmm_(left.flatten(0, 1), right.flatten(0, 1), beta=0, alpha=scale)
    return result


def scaled_logits(query: Tensor, key: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Return `scale * q @ k.T + mask` as `[tiles, heads, queries, keys]`."""
    logits = (stack_groups(query, key.shape[1]) @ key.mT).view(*query.shape[:3], key.shape[2])
    return logits.mul_(scale) if mask is None else torch.add(mask, logits, alpha=scale, out=logits)


def attend_fused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, is_causal: bool = False
) -> Softmax:
    """Run PyTorch's CPU kernel, which needs `can_fuse`. A row that sees nothing gives 0 and any lse."""

    def run(rows: Tensor) -> tuple[Tensor, Tensor]:
        rows = _make_vectors_contiguous(rows)
        return flash_attention_for_cpu(rows, *columns, is_causal=is_causal, attn_mask=mask, scale=scale)

    shape, columns = query.shape[:3], [_make_vectors_contiguous(key), _make_vectors_contiguous(value)]
    if shape[2] > 1 or shape[1] == key.shape[1] or (mask is not None and mask.shape[1] > 1):
        out, lse = run(query)
        return Softmax(out, lse.unsqueeze(-1), None)
    # In decoding, a group's heads share one product. That rounds large logits worse than a product for each head does.
    out, lse = run(stack_groups(query, key.shape[1]))
    out, lse = out.reshape(*shape, -1), lse.reshape(*shape, 1)
    if (is_redone := is_large(lse)).any():
        own_out, own_lse = run(query)
        out, lse = torch.where(is_redone, own_out, out), torch.where(is_redone, own_lse.unsqueeze(-1), lse)
    return Softmax(out, lse, None)


def is_large(lse: Tensor) -> Tensor:
    """Mark each lse that is so large that rounding it has lost the log of its row's sum."""
    return lse.nan_to_num(0, 0, 0).abs_() > _MODEST_LSE


def exponentiate(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Turn logits into `exp(logits - row_max)` in place. Return that, `row_max` and `row_sum`.

    A row that sees nothing gets zeros, -inf and 1. A CPU's `exp2` is several times faster than its `exp`.
    """
    row_max = logits.amax(-1, keepdim=True)
    weights = logits.sub_(row_max.clamp_min(torch.finfo(logits.dtype).min)).mul_(math.log2(math.e)).exp2_()
    return weights, row_max, weights.sum(-1, keepdim=True).clamp_min_(1)  # The maximum alone weighs 1.


def weigh_values(weights: Tensor, row_max: Tensor, row_sum: Tensor, value: Tensor) -> Softmax:
    """Finish attention from what `exponentiate` returns."""
    out = (stack_groups(weights, value.shape[1]) @ value).view(*weights.shape[:3], value.shape[-1])
    return Softmax(out.div_(row_sum), row_max, row_sum.log_())


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Softmax:
    """Compute attention with plain operations on any device, keeping `row_max` apart from the log of `row_sum`."""
    return weigh_values(*exponentiate(scaled_logits(query, key, mask, scale)), value)


def _has_short_rows(logits: Tensor) -> bool:
    """Return whether a row fills no SIMD vector, which makes PyTorch's softmax and its gradient ten times slower."""
    return logits.is_cpu and logits.shape[-1] < LANES


def softmax(logits: Tensor) -> Tensor:
    """Return the softmax of each row, and perhaps overwrite `logits`. A row that sees nothing may give NaN."""
    if not _has_short_rows(logits):
        return torch.softmax(logits, -1, out=logits) if logits.is_cpu else logits.softmax(-1)
    weights, _, row_sum = exponentiate(logits)
    return weights.div_(row_sum)


def through_softmax(grad: Tensor, weights: Tensor) -> Tensor:
    """Return the gradient of the logits from that of their softmax `weights`, and perhaps overwrite `grad`."""
    if not grad.is_cpu:
        return softmax_backward(grad, weights, -1, weights.dtype)
    if not _has_short_rows(weights):
        return softmax_backward(grad, weights, -1, weights.dtype, grad_input=grad)
    return grad.sub_((grad * weights).sum(-1, keepdim=True)).mul_(weights)


def differentiate(
    inputs: tuple[Tensor, ...],
    grad: Tensor,
    grad_lse: Tensor | None,
    mask: Tensor | None,
    fully_masked: Tensor | None,
    scale: float,
) -> tuple[Tensor, ...]:
    """Return the gradients of query, key and value.

    A tile holds whole rows, so the softmax is recomputed. Working from the saved output and lse would let their
    rounding errors through wherever the terms of a gradient cancel.
    """
    query, key, value = inputs
    kv_heads = key.shape[1]
    weights = softmax(scaled_logits(query, key, mask, scale))
    weights = stack_groups(weights if fully_masked is None else weights.masked_fill_(fully_masked, 0), kv_heads)
    grad = stack_groups(grad, kv_heads)
    grad_logits = through_softmax(grad @ value.mT, weights)
    if grad_lse is not None:
        grad_logits.addcmul_(weights, stack_groups(grad_lse, kv_heads))
    return *through_logits(query, key, grad_logits, scale), weights.mT @ grad


def through_logits(query: Tensor, key: Tensor, grad_logits: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Return the gradients of query and key from that of the logits, whose rows are as `stack_groups` gives them."""
    grad_query = multiply(grad_logits, key, scale).view(query.shape)
    return grad_query, multiply(grad_logits.mT, stack_groups(query, key.shape[1]), scale)
