"""Morphological attention's queries, keys and values, from the tokens."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import helpers
from ..planning.problem import lse_dtype
from .autograd import is_plain

PROJECTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": lambda z: torch.tanh(z / 2),
    "hardtanh": torch.nn.functional.hardtanh,
    "identity": lambda z: z * 2 - 1,
}
"""Each as `2 * phi - 1`."""


def heads_of(
    x: Tensor, w_phi: Tensor, gate_q: Tensor, gate_k: Tensor, w_v: Tensor, projection: str
) -> tuple[Tensor, ...]:
    """Query, key, value and the gates' product, of which a score is `scale / 2 * (query · key - sum_c gate_c)`.

    The key is the centred embedding, and the query that times the product, which has the dtype of sums.
    """
    tensors = x, w_phi, gate_q, gate_k, w_v
    if not (is_plain(*tensors) and helpers.can_serve("embedding", x) and w_phi.numel()):
        return _composed(*tensors, projection)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _Fused.apply(projection, *tensors)
    return _fused(*tensors, projection)[:4]


def _embedded(projected: Tensor, gate: Tensor, projection: str) -> tuple[Tensor, Tensor]:
    centred = PROJECTIONS[projection](projected.to(gate.dtype))
    return (centred * gate).to(projected.dtype), centred.to(projected.dtype)


def _composed(
    x: Tensor, w_phi: Tensor, gate_q: Tensor, gate_k: Tensor, w_v: Tensor, projection: str
) -> tuple[Tensor, ...]:
    """In PyTorch's operations, which every device and transform can take, and which a compiler fuses itself."""
    heads, gate = gate_q.shape[0], gate_q.to(lse_dtype(x.dtype)) * gate_k
    query, key = _embedded((x @ w_phi).unflatten(-1, gate.shape), gate, projection)
    return query, key, (x @ w_v).unflatten(-1, (heads, x.shape[-1] // heads)), gate


def _fused(
    x: Tensor, w_phi: Tensor, gate_q: Tensor, gate_k: Tensor, w_v: Tensor, projection: str
) -> tuple[Tensor, ...]:
    """Also the projection that is embedded."""
    rows, gate = x.flatten(0, -2), gate_q.float() * gate_k
    shape = *x.shape[:-1], gate.shape[0], -1
    arguments = torch.mm(rows, w_phi).view(shape), gate, projection
    query, key = helpers.run("embedding", "forward", x, *arguments) or _embedded(*arguments)
    return query, key, torch.mm(rows, w_v).view(shape), gate, arguments[0]


class _Fused(torch.autograd.Function):
    """One node for it all: those of its dozen operations would take the host longer than the GPU takes."""

    @staticmethod
    def forward(ctx: Any, projection: str, *tensors: Tensor) -> tuple[Tensor, ...]:
        *results, projected = _fused(*tensors, projection)  # type: ignore[call-arg, arg-type]
        ctx.save_for_backward(*tensors, results[-1], projected)
        ctx.projection = projection
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        (*tensors, gate, projected), is_recorded = ctx.saved_tensors, torch.is_grad_enabled()
        with torch._C._DisableAutocast():
            if not is_recorded and is_plain(*incoming):
                grads = helpers.run("embedding", "backward", projected, projected, gate, ctx.projection, *incoming[:2])
                if grads is not None:
                    by_gate = grads[1].sum(0).add_(incoming[3])
                    return None, *_back_to_inputs(tensors, ctx.needs_input_grad[1:], grads[0], by_gate, incoming[2])
            with torch.enable_grad():  # Views keep a tensor that is given twice from getting the sum each time.
                leaves = [t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in tensors]
                results = _composed(*leaves, ctx.projection)  # type: ignore[call-arg]
            return None, *torch.autograd.grad(results, leaves, incoming, create_graph=is_recorded)


def _back_to_inputs(
    tensors: Sequence[Tensor], wanted: Sequence[bool], by_projected: Tensor, by_gate: Tensor, by_value: Tensor
) -> tuple[Tensor | None, ...]:
    x, w_phi, gate_q, gate_k, w_v = tensors
    by_projected, by_value = by_projected.view(-1, w_phi.shape[1]), by_value.reshape(-1, w_v.shape[1])
    columns = x.flatten(0, -2).t() if wanted[1] or wanted[4] else x
    return (
        torch.mm(by_projected, w_phi.t()).addmm_(by_value, w_v.t()).view(x.shape) if wanted[0] else None,
        torch.mm(columns, by_projected) if wanted[1] else None,
        by_gate * gate_k if wanted[2] else None,
        by_gate * gate_q if wanted[3] else None,
        torch.mm(columns, by_value) if wanted[4] else None,
    )
