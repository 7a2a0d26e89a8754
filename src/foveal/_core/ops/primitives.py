"""Operators with one result whose derivatives are made of such operators, and the two ways into them, as in `autograd`.

A family of them that is closed under differentiation has derivatives of every order in both modes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from .autograd import below_autograd, is_plain
from .operators import implement

Derivatives = tuple[Tensor | None, ...]


def added(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first + second


@dataclass(frozen=True)
class Primitive:
    """An operator's arguments are its differentiable tensors, and then its *options*."""

    operator: Any
    tensors: int
    compute: Callable[..., Tensor]
    """With the operator's signature, for plain calls."""
    backward: Callable[..., Derivatives]
    """Of the result's gradient, which tensors want one, what was kept, and the options."""
    jvp: Callable[..., Tensor | None]
    """Of the tangents, what was kept, and the options."""
    keeps: tuple[int, ...] = ()
    """The tensors that derivatives need, by position. -1 is the result."""

    def __post_init__(self) -> None:
        implement(self.operator, self._kernel, "Autograd", with_keyset=True)

    def __call__(self, *arguments: Any) -> Tensor:
        tensors = arguments[: self.tensors]
        if not is_plain(*tensors):
            return self.operator(*arguments)
        if torch.is_grad_enabled():
            for tensor in tensors:
                if tensor is not None and tensor.requires_grad:
                    return _Direct.apply((self, arguments[self.tensors :]), *tensors)
        return self.compute(*arguments)

    def _kernel(self, keys: Any, *arguments: Any) -> Tensor:
        with enable_single_level_autograd_function():
            call = self, arguments[self.tensors :], keys
            return _Dispatched.apply(call, *arguments[: self.tensors])  # type: ignore[attr-defined]


def _save(ctx: Any, call: tuple[Any, ...], tensors: Sequence[Tensor], out: Tensor) -> list[Tensor]:
    kept = [out if place < 0 else tensors[place] for place in call[0].keeps]
    ctx.call = call
    ctx.save_for_backward(*kept)
    ctx.set_materialize_grads(False)
    return kept


def _backward(ctx: Any, grad: Tensor | None) -> Derivatives:
    primitive, options, *_ = ctx.call
    if grad is None:
        return (None,) * (1 + primitive.tensors)
    return None, *primitive.backward(grad, ctx.needs_input_grad[1:], *ctx.saved_tensors, *options)


class _Direct(torch.autograd.Function):
    backward = staticmethod(_backward)  # type: ignore[assignment]

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Tensor) -> Tensor:
        out = call[0].compute(*tensors, *call[1])
        _save(ctx, call, tensors, out)
        return out


class _Dispatched(_SingleLevelFunction):
    backward = staticmethod(_backward)  # type: ignore[assignment]

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Tensor) -> Tensor:
        primitive, options, keys = call
        out = below_autograd(primitive.operator, keys, *tensors, *options)
        ctx.save_for_forward(*_save(ctx, call, tensors, out))
        return out

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor | None:
        primitive, options, _ = ctx.call
        # PyTorch turns forward mode off here, which would make an outer `torch.func.jvp` of this one zero.
        with forward_ad._set_fwd_grad_enabled(True):
            primals = [forward_ad.unpack_dual(tensor, level=0).primal for tensor in ctx.saved_tensors]
            return primitive.jvp(tangents[1:], *primals, *options)
