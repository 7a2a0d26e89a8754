"""Operators with one result whose derivatives are made of such operators.

A family of them that is closed under differentiation has derivatives of every order in both modes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .autograd import Derivatives, Operation, apply_plain, is_plain, register_autograd


@dataclass
class Primitive:
    """A differentiable operator. Its arguments are `count` differentiable tensors, and then its *options*."""

    operator: Any
    count: int
    compute: Callable[..., Tensor]
    """Takes the operator's arguments, and runs a call on plain tensors."""
    backward: Callable[..., Derivatives]
    """`(grad, needs_grad, *saved, *options)`"""
    jvp: Callable[..., Tensor | None]
    """`(tangents, *saved, *options)`"""
    saves: tuple[int, ...] = ()
    """The tensors that the derivatives need, by position. -1 is the result."""

    def __post_init__(self) -> None:
        self._direct = Operation(self.operator.name(), self._forward, self._backward)
        register_autograd(self.operator, self._direct.name, self.count, self._save, self._backward, self._jvp)

    def __call__(self, *arguments: Any) -> Tensor:
        tensors = arguments[: self.count]
        if not is_plain(*tensors):
            return self.operator(*arguments)
        if torch.is_grad_enabled():
            for tensor in tensors:
                if tensor is not None and tensor.requires_grad:
                    return apply_plain(self._direct, arguments[self.count :], *tensors)
        return self.compute(*arguments)

    def _forward(self, ctx: Any, options: tuple[Any, ...], *tensors: Tensor) -> Tensor:
        out = self.compute(*tensors, *options)
        self._save(ctx, options, tensors, out)
        return out

    def _save(self, ctx: Any, options: tuple[Any, ...], tensors: Sequence[Tensor], out: Tensor) -> None:
        ctx.options = options
        ctx.save_for_backward(*[out if place < 0 else tensors[place] for place in self.saves])

    def _backward(self, ctx: Any, needs_grad: Sequence[bool], grad: Tensor | None) -> Derivatives:
        if grad is None:
            return (None,) * self.count
        return self.backward(grad, needs_grad, *ctx.saved_tensors, *ctx.options)

    def _jvp(self, ctx: Any, saved: Sequence[Tensor], *tangents: Tensor | None) -> Tensor | None:
        return self.jvp(tangents, *saved, *ctx.options)
