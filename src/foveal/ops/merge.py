"""`foveal.merge`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import merging
from ..planning.problem import lse_dtype
from .autograd import is_plain
from .checks import autocast, check_tensor


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Join the results of attention over disjoint sets of keys into that of one attention over all of them.

    Args:
        outs: each branch's `[batch, *tokens, heads, dim]` output, with any strides.
        lses: each branch's `[batch, *tokens, heads]` lse. Where it is -inf, the branch's output has no effect.

    Returns:
        The contiguous output, and its lse in float32 (float64 for float64 outputs). A query that saw nothing in any
        branch gives 0 and -inf. Gradients flow through both `outs` and `lses`.

    Raises:
        ValueError, TypeError: an argument is wrong.
    """
    outs = _checked(outs, lses)
    branches = [tensor for pair in zip(outs, lses, strict=True) for tensor in pair]
    if not (is_plain(*branches) and merging.can_serve(branches)):
        return _composed(branches)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in branches):
        return _Fused.apply(*branches)
    return merging.forward(branches) or _composed(branches)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *branches: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*branches)
        return merging.forward(branches) or _composed(branches)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        branches, is_recorded = ctx.saved_tensors, torch.is_grad_enabled()
        if not is_recorded and is_plain(*incoming) and (grads := merging.backward(branches, *incoming)):
            return tuple(grads)
        with torch.enable_grad():  # Views keep a tensor that is several branches from getting their sum each time.
            leaves = [each.view_as(each) if each.requires_grad else each.detach().requires_grad_() for each in branches]
            results = _composed(leaves)
        return torch.autograd.grad(results, leaves, incoming, create_graph=is_recorded)


def _composed(branches: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """In PyTorch's operations, which every device and transform can take."""
    outs, lses = branches[::2], branches[1::2]
    dtype = outs[0].dtype
    logs = torch.stack([lse.to(lse_dtype(dtype)) for lse in lses])
    unseen = logs == -torch.inf
    blind = unseen.all(0)
    # Weights come from the peak and the sum apart: a huge lse would absorb the log of the sum.
    peak = logs.detach().amax(0).masked_fill(blind, 0)
    shares = (logs - peak).exp()
    total = shares.sum(0).masked_fill(blind, 1)
    weights = (shares / total).masked_fill(unseen, 0)
    out = _weighted_sum(outs, weights[..., None], unseen[..., None])
    return out.to(dtype).contiguous(), (peak + total.log()).masked_fill(blind, -torch.inf).contiguous()


def _weighted_sum(outs: Sequence[Tensor], weights: Tensor, unseen: Tensor) -> Tensor:
    """Products widen the outputs as they read them, so autograd keeps no copy of any."""

    def term(index: int) -> Tensor:
        return (outs[index] * weights[index]).masked_fill_(unseen[index], 0)

    in_place = is_plain(weights, *outs)  # `vmap` cannot add a mapped branch into one that is not.
    total = term(0)
    for index in range(1, len(outs)):
        total = total.add_(term(index)) if in_place else total + term(index)
    return total


def _checked(outs: Any, lses: Any) -> tuple[Tensor, ...]:
    """Validate a call, and cast its outputs as autocast asks."""
    for name, tensors in (("outs", outs), ("lses", lses)):
        if not isinstance(tensors, (list, tuple)):
            raise TypeError(f"{name} must be a list or tuple with a tensor per branch, got {type(tensors).__name__}")
        for index, tensor in enumerate(tensors):
            check_tensor(f"{name}[{index}]", tensor)
    if len(outs) == 0 or len(outs) != len(lses):
        raise ValueError(f"outs and lses must list the same branches, at least one, got {len(outs)} and {len(lses)}")
    outs = autocast(*outs)
    shape, dtype, device = tuple(outs[0].shape), outs[0].dtype, outs[0].device
    if not 4 <= len(shape) <= 6:
        raise ValueError(f"outs[0] must be [batch, *tokens, heads, dim] with 1 to 3 token axes, got shape {shape}")
    for index, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        if out.dtype != dtype:
            raise TypeError(f"outs[{index}] must have outs[0]'s dtype {dtype}, got {out.dtype}")
        if out.ndim != len(shape) or tuple(out.shape) != shape:
            raise ValueError(f"outs[{index}] must have outs[0]'s shape {shape}, got {tuple(out.shape)}")
        if lse.ndim != len(shape) - 1 or tuple(lse.shape) != shape[:-1]:
            raise ValueError(
                f"lses[{index}] must be [batch, *tokens, heads], here {shape[:-1]}, got shape {tuple(lse.shape)}"
            )
        for name, tensor in (("outs", out), ("lses", lse)):
            if tensor.device != device:
                raise ValueError(f"{name}[{index}] must be on outs[0]'s device {device}, got {tensor.device}")
    return outs
