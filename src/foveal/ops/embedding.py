"""Morphological attention's queries and keys, from the tokens' projections."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backends import helpers
from .autograd import is_plain

PROJECTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": lambda z: torch.tanh(z / 2),
    "hardtanh": torch.nn.functional.hardtanh,
    "identity": lambda z: z * 2 - 1,
}
"""Each as `2 * phi - 1`."""


def embed(projected: Tensor, gate: Tensor, projection: str) -> tuple[Tensor, Tensor]:
    """`gate * t` and `t`, for the centred embedding `t`. `gate` is `[heads, cube_dim]`, in the dtype of sums."""
    if not (is_plain(projected, gate) and helpers.can_serve("embedding", projected)):
        return _composed(projected, gate, projection)
    if torch.is_grad_enabled() and (projected.requires_grad or gate.requires_grad):
        return _Fused.apply(projected, gate, projection)
    return _fused(projected, gate, projection)


def _composed(projected: Tensor, gate: Tensor, projection: str) -> tuple[Tensor, Tensor]:
    """In PyTorch's operations, which every device and transform can take, and which a compiler fuses itself."""
    centred = PROJECTIONS[projection](projected.to(gate.dtype))
    return (centred * gate).to(projected.dtype), centred.to(projected.dtype)


def _fused(projected: Tensor, gate: Tensor, projection: str) -> tuple[Tensor, Tensor]:
    arguments = projected, gate, projection
    return helpers.run("embedding", "forward", projected, *arguments) or _composed(*arguments)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected: Tensor, gate: Tensor, projection: str) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(projected, gate)
        ctx.projection = projection
        return _fused(projected, gate, projection)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        (projected, gate), is_recorded = ctx.saved_tensors, torch.is_grad_enabled()
        if not is_recorded and is_plain(*incoming):
            grads = helpers.run("embedding", "backward", projected, projected, gate, ctx.projection, *incoming)
            if grads is not None:
                return *grads, None
        with torch.enable_grad():
            projected, gate = (
                each if each.requires_grad else each.detach().requires_grad_() for each in (projected, gate)
            )
            results = _composed(projected, gate, ctx.projection)
        return *torch.autograd.grad(results, (projected, gate), incoming, create_graph=is_recorded), None
