"""Soft dilation and erosion: the operators, their derivatives, and the two ways into them, as in `autograd`.

Exported programs store the schemas: new arguments go last and have defaults.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd.function import _SingleLevelFunction

from .._core.kernels.contract import Inputs
from .._core.kernels.support import WIDEST
from .._core.ops.autograd import backward_kernel, below_autograd, is_plain, no_forward_mode, restored, save
from .._core.ops.operators import LIBRARY, checked_problem, define, implement, one_by_one, posed
from .._core.ops.prepare import remembered
from .._core.patterns import Pattern, encode
from .._core.planning.problem import Problem, lse_dtype
from . import dilation_passes as backends

TAUS = 1e-30, 1e30
"""The least and the largest. Kernels divide by it in float32."""


def check_tau_values(tau: Tensor) -> None:
    """On any device but the CPU this would wait. There, a head whose `tau` is not positive gives NaN."""
    least, largest = TAUS[0] / 2, TAUS[1] * 2  # The bounds themselves may have been rounded.
    if tau.is_cpu and not ((tau.double() >= least) & (tau.double() <= largest)).all():
        raise ValueError(f"tau must be positive, from {TAUS[0]} to {TAUS[1]}, got {tau.tolist()}")


def _problem(
    inputs: Inputs, pattern: tuple[Any, ...], scale: float, shift: Tensor, tau: Tensor
) -> tuple[Problem, Inputs]:
    """Validates again, since an exported program reaches the operator without the public function."""
    problem, inputs = checked_problem(inputs, pattern, scale, None)
    if problem.shapes[0] != problem.shapes[1]:
        raise ValueError(f"key must have query's shape {problem.shapes[0]}, got {problem.shapes[1]}")
    per_head = (problem.heads,)
    per_row = per_head if shift.ndim == 1 else tuple(inputs.query.shape[:-1])
    for name, tensor, shape in ("shift", shift, per_row), ("tau", tau, per_head):
        wanted = shape, lse_dtype(problem.dtype), problem.device
        if (found := (tuple(tensor.shape), tensor.dtype, tensor.device)) != wanted:
            raise ValueError(f"{name} must have the shape, dtype and device {wanted}, got {found}")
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
    """A `Dilated`."""
    problem, inputs = _problem(Inputs(query, key, value), (kind, numbers, tensors), scale, shift, tau)
    return backends.forward(problem, inputs, shift, tau, erodes)[:]


@torch.library.register_fake(dilation, lib=LIBRARY)
def _(query: Tensor, key: Tensor, value: Tensor, *_others: Any) -> tuple[Tensor, ...]:
    return backends.empty_outputs(query, value)[:]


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
    problem, inputs = _problem(Inputs(query, key, value), (kind, numbers, tensors), scale, shift, tau)
    return list(backends.backward(problem, inputs, shift, tau, rise, peak, grad, erodes))


@torch.library.register_fake(dilation_backward, lib=LIBRARY)
def _(*arguments: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in arguments[:5]]


def dilate(
    query: Tensor, key: Tensor, value: Tensor, shift: Tensor, tau: Tensor, pattern: Pattern, scale: float, erodes: bool
) -> Tensor:
    """The output of a validated call, whose scores are `scale * q·k + shift`. Wide values run in slices.

    `shift` has a number for each head, or for each query and head.
    """
    if value.shape[-1] > WIDEST:
        parts = [dilate(query, key, part, shift, tau, pattern, scale, erodes) for part in value.split(WIDEST, -1)]
        return torch.cat(parts, -1)
    tensors = query, key, value, shift, tau
    if not is_plain(*tensors, *pattern._tensors()):
        return dilation(*tensors, *encode(pattern), scale, erodes)[0]
    if not pattern._has_geometry:
        pattern = remembered(pattern, query, key)
    problem, inputs = posed(Inputs(query, key, value), pattern, scale)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _Direct.apply((problem, inputs.selection), (pattern, scale, erodes), *tensors)
    return backends.forward(problem, inputs, shift, tau, erodes).out


def _through_operator(ctx: Any, grad: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 7
    saved, options = restored(ctx)
    return None, None, *dilation_backward(*saved, grad, *options)


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], options: tuple[Any, ...], *tensors: Tensor) -> Tensor:
        (ctx.problem, ctx.selection), (query, key, value, shift, tau) = call, tensors
        outputs = backends.forward(ctx.problem, Inputs(query, key, value, (), ctx.selection), shift, tau, options[-1])
        save(ctx, (*tensors, *outputs[1:]), options)
        return outputs.out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None or ctx.problem is None or torch.is_grad_enabled() or not is_plain(grad):
            return _through_operator(ctx, grad)
        query, key, value, shift, tau, rise, peak = ctx.saved_tensors
        inputs = Inputs(query, key, value, (), ctx.selection)
        return None, None, *backends.backward(ctx.problem, inputs, shift, tau, rise, peak, grad, ctx.options[-1])


class _Dispatched(_SingleLevelFunction):
    jvp = staticmethod(no_forward_mode)
    backward = staticmethod(_through_operator)

    @staticmethod
    def forward(ctx: Any, keys: Any, options: tuple[Any, ...], *tensors: Tensor) -> Any:
        outputs = below_autograd(dilation, keys, *tensors, *options)
        save(ctx, (*tensors, *outputs[1:]), options)
        ctx.mark_non_differentiable(*outputs[1:])
        return outputs


def _kernel(keys: Any, *arguments: Any) -> Any:
    with enable_single_level_autograd_function():
        return _Dispatched.apply(keys, arguments[5:], *arguments[:5])  # type: ignore[attr-defined]


implement(dilation, _kernel, "Autograd", with_keyset=True)
implement(dilation_backward, functools.partial(backward_kernel, dilation_backward), "Autograd", with_keyset=True)
torch.library.register_vmap(dilation, one_by_one(dilation), lib=LIBRARY)
torch.library.register_vmap(dilation_backward, one_by_one(dilation_backward), lib=LIBRARY)
