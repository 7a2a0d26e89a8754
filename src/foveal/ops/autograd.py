"""Derivatives of attention, and the three ways into it.

Plain eager calls skip the dispatcher, which costs more host time than a launch. Compiled code calls the operator.
Everything else (`torch.func`, forward-mode AD, modes, subclasses) calls the operator inside an `autograd.Function`,
because a bare custom operator answers `jvp` with silent zeros and refuses `torch.func.grad`.
"""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import backends
from ..backends.contract import Incoming, Inputs, Outputs, Wanted
from ..patterns import Pattern, encode
from ..planning.problem import Problem, describe
from . import operators

_PLAIN = (Tensor, torch.nn.Parameter)
_NO_FORWARD_MODE = "foveal.attention has no forward-mode derivative"


def attend(
    query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, scale: float | None, backend: str | None
) -> tuple[Tensor, Tensor]:
    """The output and lse of a validated call."""
    if torch.compiler.is_compiling():
        if forward_ad._current_level >= 0:
            raise NotImplementedError(_NO_FORWARD_MODE)
        return operators.attention(query, key, value, *encode(pattern), scale, backend)
    if not _is_plain(query, key, value):
        return _Transformable.apply(query, key, value, _Options(*encode(pattern), scale, backend))
    problem = describe(query.shape, value.shape, query.dtype, query.device, pattern, scale)
    if torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad):
        return _Direct.apply(query, key, value, problem, pattern, backend)
    return backends.forward(problem, backend, Inputs(query, key, value))


def _is_plain(*tensors: Tensor | None) -> bool:
    """Whether these tensors hold real data and nothing is watching or transforming PyTorch's calls."""
    if (
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    ):
        return False
    for t in tensors:
        if t is not None and (type(t) not in _PLAIN or t.is_meta or t.is_neg() or not torch._C._has_storage(t)):
            return False
    return True


class _Options:
    """The operators' trailing arguments, hidden from pytrees, which would take their lists apart."""

    def __init__(self, *values: Any) -> None:
        self.values = values


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.set_materialize_grads(False)


def _through_operator(
    ctx: Any, grad: Tensor | None, grad_lse: Tensor | None, options: _Options, saved: tuple[Tensor, ...]
) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[:3])
    tensors = (*saved, torch.zeros_like(saved[3]) if grad is None else grad, grad_lse)
    grads = _Backward.apply(*tensors, _Options(wanted, *options.values))
    return tuple(g if want else None for g, want in zip(grads, wanted, strict=True))


class _Direct(torch.autograd.Function):
    """Has no `setup_context`, which would make `apply` inspect its signature on every call."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, problem: Problem, pattern: Pattern, backend: str | None
    ) -> tuple[Tensor, Tensor]:
        inputs = Inputs(query, key, value)
        out, lse = backends.forward(problem, backend, inputs)
        _save(ctx, inputs, (out, lse))
        ctx.call = problem, pattern, backend
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        problem, pattern, backend = ctx.call
        saved = ctx.saved_tensors
        if grad is None or torch.is_grad_enabled() or torch.compiler.is_compiling() or not _is_plain(grad, grad_lse):
            grads = _through_operator(ctx, grad, grad_lse, _Options(*encode(pattern), problem.scale, backend), saved)
        else:
            wanted, incoming = Wanted(*ctx.needs_input_grad[:3]), Incoming(grad, grad_lse)
            grads = backends.backward(problem, backend, Inputs(*saved[:3]), Outputs(*saved[3:]), incoming, wanted)
        return *grads, None, None, None


class _Transformable(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(query: Tensor, key: Tensor, value: Tensor, options: _Options) -> tuple[Tensor, Tensor]:
        return operators.attention(query, key, value, *options.values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        _save(ctx, inputs, output)
        ctx.options = inputs[3]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        return *_through_operator(ctx, grad, grad_lse, ctx.options, ctx.saved_tensors), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
        raise NotImplementedError(_NO_FORWARD_MODE)


class _Backward(torch.autograd.Function):
    """The backward operator, refusing to be differentiated in either mode."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        return operators.attention_backward(*arguments[:-1], *arguments[-1].values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """Saves nothing."""

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise NotImplementedError("foveal.attention has no second derivative")

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
        raise NotImplementedError(_NO_FORWARD_MODE)


def _operator_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _save(ctx, inputs, output)
    ctx.options = _Options(*inputs[3:])


def _operator_backward(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
    grads = _through_operator(ctx, grad, grad_lse, ctx.options, ctx.saved_tensors)
    # PyTorch expects a list for every list of tensors, and takes any empty list for one.
    nothing = [[None] * len(flags) if isinstance(flags, list) else None for flags in ctx.needs_input_grad[3:]]
    return *grads, *nothing


operators.attention.register_autograd(_operator_backward, setup_context=_operator_context)
