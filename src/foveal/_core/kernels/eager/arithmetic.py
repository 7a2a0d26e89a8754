"""Attention over gathered tiles, `[tiles, heads, tokens, dim]`, with an additive mask."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ...._runtime.torch_compat import flash_attention_for_cpu, softmax_backward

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


def can_fuse(query: Tensor, value: Tensor) -> bool:
    """Return whether PyTorch's fused CPU kernel takes these operands."""
    return query.device.type == "cpu" and value.shape[-1] == query.shape[-1] > 0


def _make_vectors_contiguous(tensor: Tensor) -> Tensor:
    """Copy the tensor unless its vectors are contiguous and no other axis steps within them.

    PyTorch's CPU kernel assumes both, and does not check.
    """
    dim = tensor.shape[-1]
    if tensor.stride(-1) == 1 and all(stride >= dim for stride in tensor.stride()[:-1]):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def stack_groups(rows: Tensor, kv_heads: int) -> Tensor:
    """Stack the rows of the query heads that share a key head."""
    tiles, heads, tokens, dim = rows.shape
    return rows.reshape(tiles, kv_heads, heads // kv_heads * tokens, dim)


def scaled_logits(query: Tensor, key: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Return `scale * q @ k.T + mask` as `[tiles, heads, queries, keys]`."""
    logits = (stack_groups(query, key.shape[1]) @ key.mT).view(*query.shape[:3], key.shape[2]).mul_(scale)
    return logits if mask is None else logits.add_(mask)


def attend_fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Softmax:
    """Run PyTorch's CPU kernel, which needs `can_fuse`. A row that sees nothing gives 0 and any lse."""
    out, lse = flash_attention_for_cpu(*map(_make_vectors_contiguous, (query, key, value)), attn_mask=mask, scale=scale)
    return Softmax(out, lse[..., None], None)


def has_modest_lse(fused: Softmax) -> bool:
    """Return whether every lse is small enough that rounding it has not lost the log of its row's sum."""
    return not fused.row_max.nan_to_num(0, 0, 0).abs_().gt_(_MODEST_LSE).any()


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Softmax:
    """Compute attention with plain operations on any device, keeping `row_max` apart from the log of `row_sum`."""
    logits = scaled_logits(query, key, mask, scale)
    row_max = logits.amax(-1, keepdim=True)
    row_max.masked_fill_(row_max == -torch.inf, 0)
    weights = logits.sub_(row_max).exp_()
    row_sum = weights.sum(-1, keepdim=True).clamp_min_(1)  # The maximum alone weighs 1, so only empty rows change.
    out = (stack_groups(weights, key.shape[1]) @ value).view(*query.shape[:3], value.shape[-1])
    return Softmax(out.div_(row_sum), row_max, row_sum.log_())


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
    weights = scaled_logits(query, key, mask, scale).softmax(-1)
    weights = stack_groups(weights if fully_masked is None else weights.masked_fill_(fully_masked, 0), kv_heads)
    grad = stack_groups(grad, kv_heads)
    grad_logits = softmax_backward(grad @ value.mT, weights, -1, weights.dtype)
    if grad_lse is not None:
        grad_logits.addcmul_(weights, stack_groups(grad_lse, kv_heads))
    return *through_logits(query, key, grad_logits, scale), weights.mT @ grad


def through_logits(query: Tensor, key: Tensor, grad_logits: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Return the gradients of query and key from that of the logits, whose rows are as `stack_groups` gives them."""
    grad_query, grad_key = grad_logits @ key, grad_logits.mT @ stack_groups(query, key.shape[1])
    return grad_query.view(query.shape).mul_(scale), grad_key.mul_(scale)
