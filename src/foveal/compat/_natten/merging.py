"""Joining attention over disjoint keys, and the row sums that hand-written backward passes for it need."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.ops.merge import merge
from ..._core.patterns.base import PACKAGE
from ..._core.planning.problem import lse_dtype
from ..._runtime import torch_compat
from .arguments import ArgumentError, check_rank, translated
from .hints import checked_flag


def merge_attentions(
    outputs: Sequence[Tensor], lse_tensors: Sequence[Tensor], torch_compile: bool = True, use_autograd_fix: bool = True
) -> tuple[Tensor, Tensor]:
    """The output and lse of one attention over all the branches' keys.

    Gradients are those of the formula under either `use_autograd_fix`, since foveal's lse is differentiable.
    """
    checked_flag("torch_compile", torch_compile)
    for name, tensors in (("outputs", outputs), ("lse_tensors", lse_tensors)):
        if not isinstance(tensors, (list, tuple)):
            raise ArgumentError(f"{name} must be a list of tensors, got {type(tensors).__name__}")
        if len(tensors) < 2:
            raise ArgumentError(f"{name} must list at least two tensors, got {len(tensors)}")
        for tensor in tensors:
            if not isinstance(tensor, Tensor):
                raise ArgumentError(f"{name} must list tensors, got {type(tensor).__name__}")
            if not tensor.is_contiguous():
                raise ArgumentError(f"{name} must be contiguous, got strides {tensor.stride()}")
    check_rank("outputs[0]", outputs[0], 4, "[batch, tokens, heads, dim]")
    if checked_flag("use_autograd_fix", use_autograd_fix) and torch.is_grad_enabled():
        for out, lse in zip(outputs, lse_tensors, strict=False):
            if out.requires_grad:
                _check_branch(out, lse)
    return _merged(outputs, lse_tensors)


def _check_branch(out: Tensor, lse: Tensor) -> None:
    """Refuses a branch whose lse may get no gradient, which NATTEN makes up for by overwriting the branch's tensors."""
    if not lse.requires_grad:
        raise NotImplementedError(
            "use_autograd_fix=True needs lse_tensors that have gradients where outputs do, as those of "
            "natten.attention have; pass use_autograd_fix=False if they are constants"
        )
    node = None if torch.compiler.is_compiling() else _function_behind(lse)
    function = torch_compat.function_of_node(node)
    if function is not None and not _is_trusted(function) and node is _function_behind(out):
        raise NotImplementedError(
            f"use_autograd_fix=True cannot tell whether {function.__qualname__} drops the gradient of its "
            "lse; compute that branch with natten.attention, or pass use_autograd_fix=False if it does not"
        )


def _is_trusted(function: type) -> bool:
    """foveal's and PyTorch's functions use an lse's gradient, but those that wrap a custom operator may not."""
    is_generated = function.__name__.startswith("GeneratedBackwardFor")
    return function.__module__.startswith((f"{PACKAGE}.", "torch.")) and not is_generated


def _function_behind(tensor: Tensor) -> Any:
    """The node of the `autograd.Function` that `tensor` comes from through operations on one tensor, or None."""
    node = tensor.grad_fn
    while node is not None and torch_compat.function_of_node(node) is None:
        node = node.next_functions[0][0] if len(node.next_functions) == 1 else None
    return node


def merge_two(output_fna: Tensor, output_sdpa: Tensor, lse_fna: Tensor, lse_sdpa: Tensor) -> Tensor:
    """Joins a neighborhood's result with a dense one, whose lse is `[batch, heads, tokens]`."""
    for name, tensor in (("output_fna", output_fna), ("output_sdpa", output_sdpa), ("lse_fna", lse_fna)):
        if not isinstance(tensor, Tensor):
            raise ArgumentError(f"{name} must be a tensor, got {type(tensor).__name__}")
    check_rank("lse_sdpa", lse_sdpa, 3, "[batch, heads, tokens]")
    outputs = [output_fna.flatten(1, -3), output_sdpa.flatten(1, -3)]
    return _merged(outputs, [lse_fna.flatten(1, -2), lse_sdpa.mT])[0].view(output_fna.shape)


def _merged(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """In the first output's dtype, whatever the others and autocast have."""
    if torch_compat.is_any_autocast_enabled():
        kind = outputs[0].device.type
        if kind != "meta" and torch.is_autocast_enabled(kind):
            with torch.autocast(kind, enabled=False):
                return _merged(outputs, lses)
    dtype = outputs[0].dtype
    for each in outputs[1:]:
        if each.dtype != dtype:
            out, lse = _merged([output.to(lse_dtype(dtype)) for output in outputs], lses)
            return out.to(dtype), lse
    try:
        return merge(outputs, lses)
    except (TypeError, ValueError) as error:
        raise translated(error) from None


def compute_delta(out: Tensor, d_out: Tensor, delta: Tensor) -> None:
    """Write the sums of `out * d_out` over the last axis into `delta`."""
    for name, tensor in (("out", out), ("d_out", d_out), ("delta", delta)):
        if not isinstance(tensor, Tensor):
            raise ArgumentError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if tensor.device != out.device:
            raise ArgumentError(f"{name} must be on out's device {out.device}, got {tensor.device}")
    if out.ndim < 2 or d_out.shape != out.shape:
        raise ArgumentError(
            f"out and d_out must share a shape of two axes or more, got {tuple(out.shape)} and {tuple(d_out.shape)}"
        )
    if delta.dtype != torch.float32 or delta.shape != out.shape[:-1]:
        raise ArgumentError(
            f"delta must be float32 of shape {tuple(out.shape[:-1])}, got {delta.dtype} of shape {tuple(delta.shape)}"
        )
    with torch.no_grad():
        delta.copy_((out.float() * d_out).sum(-1))
