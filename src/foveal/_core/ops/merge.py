"""`foveal.merge`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime import torch_compat
from ..kernels.residual import residual_of, restore
from ..planning.problem import lse_dtype
from . import merge_passes as passes
from .autograd import Derivatives, Operation, apply_plain, is_plain
from .checks import autocast, check_tensor
from .mergeable import claim_residual, remember_residual
from .operators import define_composite

_Merged = tuple[Tensor, Tensor, Tensor | None]
"""An output, its lse, and its residual if the branches had any."""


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
    outs = _validate(outs, lses)
    if torch.compiler.is_compiling():  # Dynamo could not follow the search for residuals.
        return merge_branches(list(outs), list(lses))
    return _merge(outs, lses)


@define_composite
def merge_branches(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Merge as an operator, which Dynamo does not look into."""
    return _merge(outs, lses)


def _merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Merge validated branches, by the kernel where it can serve, and keep the result's residual for further merges."""
    branches = [tensor for pair in zip(outs, lses, strict=True) for tensor in pair]
    is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in branches)
    residuals = _collect_residuals(outs) if is_recorded else []
    if not (is_plain(*branches) and passes.can_serve(branches)):
        out, lse, residual = _merge_eager(branches, residuals)
    elif is_recorded:
        out, lse, residual = apply_plain(_FUSED, residuals, *branches)
    else:
        out, lse, residual = passes.forward(branches, []) or _merge_eager(branches, [])
    remember_residual(out, residual)
    return out, lse


def _collect_residuals(outs: Sequence[Tensor]) -> list[Tensor]:
    """Return a residual for every output, or none if no output has one."""
    found = [claim_residual(out) for out in outs]
    if all(residual is None for residual in found) or not _can_view_bits():
        return []
    pairs = zip(outs, found, strict=True)
    return [residual_of(out.detach().float(), out.dtype) if residual is None else residual for out, residual in pairs]


def _can_view_bits() -> bool:
    """Whether a float tensor can be viewed as integers, which `jit.trace` and PyTorch 2.11's `vmap` cannot follow."""
    return not torch.jit.is_tracing() and not torch_compat.is_under_vmap()


def _forward(ctx: Any, residuals: list[Tensor], *branches: Tensor) -> _Merged:
    """Run the kernel as one autograd node. `branches` are outputs and their lses, in turn."""
    ctx.save_for_backward(*branches, *residuals)
    ctx.set_materialize_grads(True)
    return passes.forward(branches, residuals) or _merge_eager(branches, residuals)


def _backward(ctx: Any, needs_grad: Sequence[bool], grad: Tensor, grad_lse: Tensor, _: Tensor | None) -> Derivatives:
    """Run the kernel, or differentiate `_merge_eager` if this pass is itself recorded or transformed."""
    saved, is_recorded = ctx.saved_tensors, torch.is_grad_enabled()
    branches, residuals, grad_outputs = saved[: len(needs_grad)], saved[len(needs_grad) :], (grad, grad_lse)
    if not is_recorded and is_plain(*grad_outputs) and (grads := passes.backward(branches, residuals, *grad_outputs)):
        return tuple(grads)
    with torch.enable_grad():  # Views keep a tensor that is several branches from getting their sum each time.
        leaves = [each.view_as(each) if each.requires_grad else each.detach().requires_grad_() for each in branches]
        results = _merge_eager(leaves, residuals)[:2]
    return torch.autograd.grad(results, leaves, grad_outputs, create_graph=is_recorded)


_FUSED = Operation("merge", _forward, _backward)


def _merge_eager(branches: Sequence[Tensor], residuals: Sequence[Tensor]) -> _Merged:
    """Merge with PyTorch's operations, which every device and transform can take."""
    outs, lses = branches[::2], branches[1::2]
    dtype = outs[0].dtype
    logs = torch.stack([lse.to(lse_dtype(dtype)) for lse in lses])
    unseen = logs == -torch.inf
    fully_masked = unseen.all(0)
    # Weights come from the maximum and the sum apart: a huge lse would absorb the log of the sum.
    row_max = logs.detach().amax(0).masked_fill(fully_masked, 0)
    p = (logs - row_max).exp()
    row_sum = p.sum(0).masked_fill(fully_masked, 1)
    weights = (p / row_sum).masked_fill(unseen, 0)
    if residuals:
        pairs = zip(outs, residuals, strict=True)
        outs = [out + (restore(out.detach(), residual) - out.detach()).nan_to_num(0, 0, 0) for out, residual in pairs]
    out = _sum_weighted(outs, weights[..., None], unseen[..., None]).contiguous()
    lse = (row_max + row_sum.log()).masked_fill(fully_masked, -torch.inf).contiguous()
    return out.to(dtype), lse, residual_of(out.detach(), dtype) if residuals else None


def _sum_weighted(outs: Sequence[Tensor], weights: Tensor, unseen: Tensor) -> Tensor:
    """Add up the weighted outputs. The products widen them as they read them, so autograd keeps no float32 copies."""

    def term(index: int) -> Tensor:
        return (outs[index] * weights[index]).masked_fill_(unseen[index], 0)

    in_place = is_plain(weights, *outs)  # `vmap` cannot add a mapped branch into one that is not.
    total = term(0)
    for index in range(1, len(outs)):
        total = total.add_(term(index)) if in_place else total + term(index)
    return total


def _validate(outs: Any, lses: Any) -> tuple[Tensor, ...]:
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
