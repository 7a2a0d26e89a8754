"""Soft dilation and erosion: the operators and their derivatives.

Exported programs store the schemas: new arguments go last and have defaults.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.kernels.contract import Inputs
from .._core.kernels.support import WIDEST
from .._core.ops.autograd import Derivatives, Operation, apply_plain, is_plain, refuse_derivatives, register_autograd
from .._core.ops.checks import call_of
from .._core.ops.operators import LIBRARY, checked_problem, define, describe_call, vmap_by_loop
from .._core.ops.prepare import prepare_cached
from .._core.ops.saving import load_direct_call, load_operator_call, save_direct_call, save_operator_call
from .._core.patterns import Pattern, encode
from .._core.planning.problem import Problem, lse_dtype
from . import dilation_passes as passes

TAUS = 1e-30, 1e30
"""The least and the largest. Kernels divide by it in float32."""


def check_tau_values(tau: Tensor) -> None:
    """Require `tau` within `TAUS`, on the CPU. Elsewhere that would wait, and a `tau` of 0 or less gives NaN."""
    least, largest = TAUS[0] / 2, TAUS[1] * 2  # The bounds themselves may have been rounded.
    if tau.is_cpu and not ((tau.double() >= least) & (tau.double() <= largest)).all():
        raise ValueError(f"tau must be positive, from {TAUS[0]} to {TAUS[1]}, got {tau.tolist()}")


def _checked_problem(
    inputs: Inputs, pattern: tuple[Any, ...], scale: float, shift: Tensor, tau: Tensor
) -> tuple[Problem, Inputs]:
    """Validate an operator's arguments and describe the call. An exported program skips the public checks."""
    problem, inputs = checked_problem(inputs, pattern, scale, None)
    if problem.shapes[0] != problem.shapes[1]:
        raise ValueError(f"key must have query's shape {problem.shapes[0]}, got {problem.shapes[1]}")
    per_head = (problem.heads,)
    per_row = per_head if shift.ndim == 1 else tuple(inputs.query.shape[:-1])
    for name, tensor, shape in ("shift", shift, per_row), ("tau", tau, per_head):
        expected = shape, lse_dtype(problem.dtype), problem.device
        if (found := (tuple(tensor.shape), tensor.dtype, tensor.device)) != expected:
            raise ValueError(f"{name} must have the shape, dtype and device {expected}, got {found}")
    check_tau_values(tau)
    return problem, inputs


@define
def dilation(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    shift: Tensor,
    tau: Tensor,
    kind: str,
    numbers: Sequence[int],
    tensors: Sequence[Tensor],
    scale: float,
    erodes: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the fields of a `Dilated`."""
    problem, inputs = _checked_problem(Inputs(query, key, value), (kind, numbers, tensors), scale, shift, tau)
    return passes.forward(problem, inputs, shift, tau, erodes)[:]


@torch.library.register_fake(dilation, lib=LIBRARY)
def _(query: Tensor, key: Tensor, value: Tensor, *_others: Any) -> tuple[Tensor, ...]:
    return passes.empty_outputs(query, value)[:]


@define
def dilation_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    shift: Tensor,
    tau: Tensor,
    rise: Tensor,
    peak: Tensor,
    grad: Tensor,
    kind: str,
    numbers: Sequence[int],
    tensors: Sequence[Tensor],
    scale: float,
    erodes: bool,
) -> list[Tensor]:
    """Return the gradients of query, key, value, shift and tau. `peak` is the schema's name for `Dilated.row_max`."""
    problem, inputs = _checked_problem(Inputs(query, key, value), (kind, numbers, tensors), scale, shift, tau)
    return list(passes.backward(problem, inputs, shift, tau, rise, peak, grad, erodes))


@torch.library.register_fake(dilation_backward, lib=LIBRARY)
def _(*arguments: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in arguments[:5]]


def dilate(
    query: Tensor, key: Tensor, value: Tensor, shift: Tensor, tau: Tensor, pattern: Pattern, scale: float, erodes: bool
) -> Tensor:
    """Return the output of a validated call, whose scores are `scale * q·k + shift`. Wide values run in slices.

    `shift` has a number for each head, or for each query and head.
    """
    if value.shape[-1] > WIDEST:
        parts = [dilate(query, key, part, shift, tau, pattern, scale, erodes) for part in value.split(WIDEST, -1)]
        return torch.cat(parts, -1)
    tensors = query, key, value, shift, tau
    if not is_plain(*tensors, *pattern._tensors()):
        return dilation(*tensors, *encode(pattern), scale, erodes)[0]
    if not pattern._has_geometry:
        pattern = prepare_cached(pattern, call_of(query, key))
    problem, inputs = describe_call(Inputs(query, key, value), pattern, scale)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return apply_plain(_DIRECT, (problem, inputs, pattern, scale, erodes), *tensors)
    return passes.forward(problem, inputs, shift, tau, erodes).out


def _forward(ctx: Any, call: tuple[Any, ...], *tensors: Tensor) -> Tensor:
    (problem, inputs, pattern, ctx.scale, ctx.erodes), (shift, tau) = call, tensors[3:]
    outputs = passes.forward(problem, inputs, shift, tau, ctx.erodes)
    save_direct_call(ctx, tensors + outputs[1:], pattern, problem, inputs.selection)
    return outputs.out


def _save(ctx: Any, options: tuple[Any, ...], tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Keep what the backward pass of a call of the operator needs."""
    save_operator_call(ctx, (*tensors, *outputs[1:]), options[:3])
    ctx.scale, ctx.erodes = options[3:]
    ctx.mark_non_differentiable(*outputs[1:])


def _backward(ctx: Any, needs_grad: Sequence[bool], grad: Tensor | None, *_: None) -> Derivatives:
    if grad is None:
        return (None,) * len(needs_grad)
    if ctx.problem is None or torch.is_grad_enabled() or not is_plain(grad):
        saved, pattern = load_operator_call(ctx)
        return dilation_backward(*saved, grad, *pattern, ctx.scale, ctx.erodes)
    (query, key, value, shift, tau, rise, row_max), selection = load_direct_call(ctx)
    inputs = Inputs(query, key, value, (), selection)
    return passes.backward(ctx.problem, inputs, shift, tau, rise, row_max, grad, ctx.erodes)


_DIRECT = Operation("fused attention", _forward, _backward)
register_autograd(dilation, _DIRECT.name, 5, _save, _backward)
refuse_derivatives(dilation_backward, _DIRECT.name)
torch.library.register_vmap(dilation, vmap_by_loop(dilation), lib=LIBRARY)
torch.library.register_vmap(dilation_backward, vmap_by_loop(dilation_backward), lib=LIBRARY)
