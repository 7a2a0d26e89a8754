"""Morphological attention's queries, keys and values, from the tokens."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import helpers
from ..planning.problem import lse_dtype
from .autograd import is_plain
from .primitives import Derivatives, added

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
        return _Fused.apply(projection, *tensors)[:4]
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
    """One node for it all: those of its dozen operations would take the host longer than the GPU takes.

    It saves, and tracks, no more than those would. The projection is a result so that second derivatives reach it.
    """

    @staticmethod
    def forward(ctx: Any, projection: str, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = _fused(*tensors, projection)  # type: ignore[call-arg, arg-type]
        x, w_phi, gate_q, gate_k, w_v = ctx.needs_input_grad[1:]
        needed = w_phi or w_v, x, gate_k, gate_q, x
        tracked = x or w_phi or gate_q or gate_k, x or w_phi, x or w_v, gate_q or gate_k, x or w_phi
        ctx.save_for_backward(*[t if need else None for t, need in zip(tensors, needed, strict=True)], *results[3:])
        ctx.mark_non_differentiable(*[t for t, is_tracked in zip(results, tracked, strict=True) if not is_tracked])
        ctx.set_materialize_grads(False)
        ctx.projection, ctx.shape = projection, tensors[0].shape
        return results

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Tensor | None, ...]:
        *tensors, gate, projected = ctx.saved_tensors
        by_query, by_key, by_value, by_gate, by_projected = incoming
        with torch._C._DisableAutocast():
            if by_query is not None or by_key is not None:
                grads = _unembedded(projected, gate, ctx.projection, by_query, by_key)
                by_projected, by_gate = added(by_projected, grads[0]), added(by_gate, grads[1])
            return None, *_back_to_inputs(tensors, ctx.shape, ctx.needs_input_grad[1:], by_projected, by_gate, by_value)


def _unembedded(projected: Tensor, gate: Tensor, projection: str, *incoming: Tensor | None) -> Derivatives:
    """The gradients of the projection and the gate, from those of query and key."""
    grads, is_recorded = [torch.zeros_like(projected) if g is None else g for g in incoming], torch.is_grad_enabled()
    if not is_recorded and is_plain(*grads):
        fused = helpers.run("embedding", "backward", projected, projected, gate, projection, *grads)
        if fused is not None:
            return fused[0], fused[1].sum(0)
    with torch.enable_grad():
        leaves = projected.view_as(projected), gate.view_as(gate)
        count, tracked = 1 + projected.requires_grad, [leaf for leaf in leaves if leaf.requires_grad]
        results = _embedded(*leaves, projection)[:count]  # The gate does not reach the key.
        found = iter(torch.autograd.grad(results, tracked, grads[:count], create_graph=is_recorded))
    return tuple(next(found) if leaf.requires_grad else None for leaf in leaves)


def _back_to_inputs(
    tensors: Sequence[Tensor], shape: torch.Size, wanted: Sequence[bool], *incoming: Tensor | None
) -> tuple[Tensor | None, ...]:
    """From the gradients of the projection, the gate and the value."""
    (x, w_phi, gate_q, gate_k, w_v), by_gate = tensors, incoming[1]
    by_projected, by_value = (g if g is None else g.reshape(shape[:-1].numel(), -1) for g in incoming[::2])
    by_x: Tensor | None = None
    for grad, weight in (by_projected, w_phi), (by_value, w_v):
        if wanted[0] and grad is not None:
            add = Tensor.addmm_ if is_plain(grad) else torch.addmm  # `vmap` has no rule for the first.
            by_x = torch.mm(grad, weight.t()) if by_x is None else add(by_x, grad, weight.t())
    columns = x if x is None else x.flatten(0, -2).t()
    return (
        by_x if by_x is None else by_x.view(shape),
        torch.mm(columns, by_projected) if wanted[1] and by_projected is not None else None,
        by_gate * gate_k if wanted[2] and by_gate is not None else None,
        by_gate * gate_q if wanted[3] and by_gate is not None else None,
        torch.mm(columns, by_value) if wanted[4] and by_value is not None else None,
    )
