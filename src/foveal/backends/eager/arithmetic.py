"""Attention over gathered tiles, `[tiles, heads, tokens, dim]`, with an additive mask of 0 and -inf."""

from __future__ import annotations

import torch
from torch import Tensor


def _can_fuse(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """PyTorch's CPU kernel takes one head dim, and checks neither that it is contiguous nor that rows lie apart."""
    dim = query.shape[-1]
    return (
        query.device.type == "cpu"
        and value.shape[-1] == dim > 0
        and all(tensor.stride(-1) == 1 and tensor.stride(-2) >= dim for tensor in (query, key, value))
    )


def _grouped(rows: Tensor, kv_heads: int) -> Tensor:
    """Stack the rows of the query heads that share a key head."""
    tiles, heads, tokens, dim = rows.shape
    return rows.reshape(tiles, kv_heads, heads // kv_heads * tokens, dim)


def _logits(query: Tensor, key: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    logits = (_grouped(query, key.shape[1]) @ key.mT).view(*query.shape[:3], key.shape[2]).mul_(scale)
    return logits if mask is None else logits.add_(mask)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    """The output and `[tiles, heads, tokens, 1]` lse. A row that sees nothing gives 0 and any lse."""
    if _can_fuse(query, key, value):
        out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, attn_mask=mask, scale=scale
        )
        return out, lse[..., None]
    logits = _logits(query, key, mask, scale)
    peak = logits.amax(-1, keepdim=True)
    peak.masked_fill_(peak == -torch.inf, 0)
    weights = logits.sub_(peak).exp_()
    total = weights.sum(-1, keepdim=True).clamp_min_(1)  # The peak alone weighs 1, so only empty rows change.
    out = (_grouped(weights, key.shape[1]) @ value).view(*query.shape[:3], value.shape[-1])
    return out.div_(total), peak + total.log()


def differentiate(
    inputs: tuple[Tensor, ...],
    outputs: tuple[Tensor, ...],
    grad: Tensor,
    grad_lse: Tensor | None,
    mask: Tensor | None,
    scale: float,
) -> tuple[Tensor, ...]:
    """The gradients of query, key and value. Rows that see nothing must come with a finite lse."""
    (query, key, value), (out, lse) = inputs, outputs
    if grad_lse is None and _can_fuse(query, key, value):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, query, key, value, out, lse[..., 0], 0.0, False, attn_mask=mask, scale=scale
        )
    kv_heads = key.shape[1]
    weights = _grouped(_logits(query, key, mask, scale).sub_(lse).exp_(), kv_heads)
    delta = (grad * out).sum(-1, keepdim=True)
    if grad_lse is not None:
        delta -= grad_lse
    grad = _grouped(grad, kv_heads)
    grad_logits = (grad @ value.mT).sub_(_grouped(delta, kv_heads)).mul_(weights).mul_(scale)
    return (grad_logits @ key).view(query.shape), grad_logits.mT @ _grouped(query, kv_heads), weights.mT @ grad
