"""Morphological attention's queries, keys and values, from the tokens.

With `t = 2 * phi - 1` and the gates' product `w`, the query is `w * t`, the key is `t`, and a score is
`scale / 2 * (query_i · key_j - baseline_i)`. A *baseline* is `sum_c w_c`, plus what rounding added to the token's
product with itself: where `phi` is near 0 or 1 the two terms nearly cancel, and similar tokens are rounded alike.
There `t` also keeps few digits of `phi`, so one channel of each key makes up for the rounding of the others.

Where `t` varies little, the chain rule gives `w` a gradient that is mostly rounding. Backward takes two other steps:

1. It goes through the keys, as `sum_j (t_j * grad_key_j / w + grad_baseline_j)`. The queries' gradients are made of
   rounded keys, which have lost their differences. A gate too small to divide by multiplies the key, not the query.
2. It measures `t` from its mean, weighted by the sizes of those gradients. Any point gives the same sum, since adding a
   vector to every key, and its product with the query to each baseline, changes no score. Unlike a mean that is taken
   in forward, this lets no token affect another's output.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.dispatch import Site, portable_or_eager
from .._core.kernels.support import cannot_sum
from .._core.ops.autograd import Derivatives, Direct, Operation, add_optional, apply_plain, is_plain
from .._core.ops.operators import LIBRARY, NAMESPACE
from .._core.planning.problem import lse_dtype
from .._runtime import torch_compat
from .thresholds import NEAR_CUBE, SATURATED, SMALL_GATE

PROJECTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": lambda z: torch.tanh(z / 2),
    "hardtanh": torch.nn.functional.hardtanh,
    "identity": lambda z: z * 2 - 1,
}
"""Each as `2 * phi - 1`."""
_WIDEST_CUBE = 4096
"""A program of the kernels holds a head's whole embedding."""
KERNELS = portable_or_eager("_morphology.kernels.embedding", None, cannot_sum)


def _has_kernel(x: Tensor) -> bool:
    return x.numel() > 0 and KERNELS.choose(Site(x.device, x.dtype), None).backend != "eager"


def project_heads(
    x: Tensor, w_phi: Tensor, gate_q: Tensor, gate_k: Tensor, w_v: Tensor, projection: str, has_baseline: bool = True
) -> tuple[Tensor, ...]:
    """Return query, key, value and, if asked for, the `[batch, *tokens, heads, 1]` baselines in lse's dtype.

    The gates' gradients are right only if query, key and baseline are used through the scores alone, and their second
    derivatives only without baselines, which a softmax's output does not need.
    """
    tensors, options = (x, w_phi, gate_q, gate_k, w_v), (projection, has_baseline)
    if not (is_plain(*tensors) and _has_kernel(x) and 0 < gate_q.shape[1] <= _WIDEST_CUBE):
        return _project_eager(*tensors, *options)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return apply_plain(_FUSED, options, *tensors)[2:]
    return _project_fused(*tensors, *options)[2:]


def _split_gate(gate: Tensor) -> tuple[Tensor, Tensor]:
    """Split the gate into the query's factor and the key's. Only the key's has a derivative."""
    query_factor = torch.where(gate.abs() >= SMALL_GATE, gate.detach(), 1)
    return query_factor, gate / query_factor


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `x.to(dtype).to(x.dtype)`, detached, by arithmetic. Inductor would drop the two casts."""
    x, limits = x.detach(), torch.finfo(dtype)
    if dtype == x.dtype:
        return x
    step = x.abs().clamp_min(max(limits.tiny, 2.0**-100)).log2().floor().exp2() * limits.eps
    return (x / step).round() * step


def _key_rounding(centred: Tensor, gate: Tensor, dtype: torch.dtype) -> Tensor:
    """Return what rounds a key's saturated channels to `dtype`, and keeps its product with its query.

    The most saturated channel takes the others' errors.
    """
    size, query = centred.abs(), centred * gate
    is_saturated = (size > SATURATED) & (size < NEAR_CUBE) & (gate.abs() >= SMALL_GATE)
    errors = (_rounded(centred, dtype) - centred).where(is_saturated, 0)
    total = (errors * query).sum(-1, keepdim=True)
    is_chosen = size.where(is_saturated, 0).argmax(-1, keepdim=True) == torch.arange(gate.shape[1], device=gate.device)
    return errors - (total / query).where(is_chosen & is_saturated, 0)


def _embed(projected: Tensor, gate: Tensor, projection: str, has_baseline: bool) -> tuple[Tensor, ...]:
    """Return query, key and any baseline, from the projected tokens and the gate."""
    centred, (query_factor, key_factor) = PROJECTIONS[projection](projected.to(gate.dtype)), _split_gate(gate)
    query, key, dtype = centred * query_factor, centred * key_factor, projected.dtype
    if dtype != gate.dtype and gate.shape[1] > 0:
        key = key + _key_rounding(centred.detach(), gate.detach(), dtype)
    if not has_baseline:
        return query.to(dtype), key.to(dtype)
    rounding = _rounded(query, dtype) * _rounded(key, dtype) - centred * gate * centred
    baseline = (gate + rounding.detach().where(centred.abs() < NEAR_CUBE, 0)).sum(-1, keepdim=True)
    return query.to(dtype), key.to(dtype), baseline


def _activate(z: Tensor, projection: str) -> tuple[Tensor, Tensor, Tensor | int]:
    """Return `phi`, `1 - phi` and the derivative of `2 * phi - 1`, none of them by a difference that loses digits."""
    if projection == "sigmoid":
        phi, rest = z.sigmoid(), (-z).sigmoid()
        return phi, rest, 2 * phi * rest
    if projection == "hardtanh":
        centred = PROJECTIONS[projection](z)
        return (1 + centred) / 2, (1 - centred) / 2, z.abs() < 1
    return z, 1 - z, 2


def _embed_backward(projected: Tensor, gate: Tensor, projection: str, *grad_outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of the projection and the gate, from those of query, key and any baseline."""
    (phi, rest, slope), (query_factor, key_factor) = _activate(projected.to(gate.dtype), projection), _split_gate(gate)
    grad_projected = (grad_outputs[0] * query_factor + grad_outputs[1] * key_factor) * slope
    grad_key, grad_baseline = (
        grad_outputs[1] / query_factor,
        grad_outputs[2] if grad_outputs[2:] else gate.new_zeros(()),
    )
    sizes = grad_key.abs() + grad_baseline.abs()
    terms = 2 * phi * (grad_baseline + grad_key), 2 * rest * (grad_baseline - grad_key), phi * sizes, sizes
    from_0, from_1, weighted, weight = [term.flatten(0, -3).sum(0) for term in terms]
    grad_gate = _blend_gate_gradient(from_0, from_1, weighted, weight + 1e-30)  # There may be no tokens.
    return grad_projected.to(projected.dtype), grad_gate


def _blend_gate_gradient(from_0: Tensor, from_1: Tensor, weighted: Tensor, weight: Tensor) -> Tensor:
    """Return the gate's gradient with `phi` measured from its mean, `weighted / weight`, given it from 0 and from 1.

    The identity's mean may lie outside the two, where extrapolating would multiply their rounding.
    """
    return torch.lerp(from_0, from_1, (weighted / weight).detach().clamp(0, 1))


def _eager_forward(ctx: Any, options: tuple[str, bool], projected: Tensor, gate: Tensor) -> tuple[Tensor, ...]:
    ctx.save_for_backward(projected, gate)
    ctx.set_materialize_grads(True)
    ctx.projection = options[0]
    return _embed(projected, gate, *options)


def _eager_backward(ctx: Any, _needs_grad: Sequence[bool], *grad_outputs: Tensor) -> Derivatives:
    projected, gate = ctx.saved_tensors
    return _embed_backward(projected, gate, ctx.projection, *grad_outputs)


_EAGER = Operation("embedding", _eager_forward, _eager_backward)


def _is_transformed() -> bool:
    return torch_compat.are_transforms_active() or torch_compat.forward_ad_level() >= 0


def _embed_for_transforms(projected: Tensor, gate: Tensor, projection: str, has_baseline: bool) -> list[Tensor]:
    """Run `_embed` under `torch.func` and forward mode, which cannot take an autograd function wherever they run.

    The keys move by 0, with the derivative that measures `t` from its plain mean. Padding, which is 0, is left out.
    """
    query, key, *baseline = _embed(projected, gate, projection, has_baseline)
    centred, (query_factor, key_factor) = PROJECTIONS[projection](projected.to(gate.dtype)), _split_gate(gate)
    counts = (projected != 0).flatten(0, -3)
    mean = (centred.detach().flatten(0, -3) * counts).sum(0) / counts.sum(0)
    move = mean.nan_to_num(0, 0, 0) * (key_factor.detach() - key_factor)
    moved = [each + (centred * query_factor * move).sum(-1, keepdim=True) for each in baseline]
    return [query, (key + move).to(key.dtype), *moved]


def embedding(projected: Tensor, gate: Tensor, projection: str, has_baseline: bool) -> list[Tensor]:
    """Return query, key and any baseline. As an operator, it lets an exported or traced program keep its backward."""
    if _is_transformed():
        return _embed_for_transforms(projected, gate, projection, has_baseline)
    return list(Direct.apply(_EAGER, (projection, has_baseline), projected, gate))


LIBRARY.define("embedding" + torch.library.infer_schema(embedding, mutates_args=()))
LIBRARY.impl("embedding", embedding, "CompositeImplicitAutograd")
_OPERATOR = getattr(torch.ops, NAMESPACE).embedding.default


def _project_eager(
    x: Tensor, w_phi: Tensor, gate_q: Tensor, gate_k: Tensor, w_v: Tensor, *options: Any
) -> tuple[Tensor, ...]:
    """Project with PyTorch's operations, which every device and transform takes, and which a compiler fuses."""
    heads, gate = gate_q.shape[0], gate_q.to(lse_dtype(x.dtype)) * gate_k
    embed = _embed_for_transforms if _is_transformed() else _OPERATOR  # `vmap` has no rule for the operator.
    query, key, *baseline = embed((x @ w_phi).unflatten(-1, gate.shape), gate, *options)
    return query, key, (x @ w_v).unflatten(-1, (heads, x.shape[-1] // heads)), *baseline


def _project_fused(
    x: Tensor, w_phi: Tensor, gate_q: Tensor, gate_k: Tensor, w_v: Tensor, *options: Any
) -> tuple[Tensor, ...]:
    """Project with the kernel. Return the projection and the gate, and then the results of `project_heads`."""
    rows, gate = x.flatten(0, -2), gate_q.float() * gate_k
    shape = *x.shape[:-1], gate.shape[0], -1
    arguments: tuple[Any, ...] = torch.mm(rows, w_phi).view(shape), gate, *options
    query, key, *baseline = KERNELS.call(Site(x.device, x.dtype), "forward", *arguments) or _embed(*arguments)
    return *arguments[:2], query, key, torch.mm(rows, w_v).view(shape), *baseline


def _fused_forward(ctx: Any, options: tuple[str, bool], *tensors: Tensor) -> tuple[Tensor, ...]:
    """Run `_project_fused` as one autograd node. The nodes of its dozen operations would keep the GPU waiting.

    It saves and tracks no more than those would. The projection and the gate are outputs so that second derivatives
    reach them.
    """
    results = _project_fused(*tensors, *options)  # type: ignore[arg-type]
    x, w_phi, gate_q, gate_k, w_v = [tensor.requires_grad for tensor in tensors]
    needed, embeds = (w_phi or w_v, x, gate_k, gate_q, x), x or w_phi or gate_q or gate_k
    tracked = x or w_phi, gate_q or gate_k, x or w_phi, embeds, x or w_v, gate_q or gate_k
    ctx.save_for_backward(*[t if need else None for t, need in zip(tensors, needed, strict=True)], *results[:2])
    ctx.mark_non_differentiable(*[t for t, is_tracked in zip(results, tracked, strict=False) if not is_tracked])
    ctx.projection, ctx.shape = options[0], tensors[0].shape
    return results


def _fused_backward(ctx: Any, needs_grad: Sequence[bool], *grad_outputs: Any) -> Derivatives:
    *tensors, projected, gate = ctx.saved_tensors
    grad_projected, grad_gate, grad_query, grad_key, grad_value, *grad_baseline = grad_outputs
    with torch_compat.disable_autocast():
        if grad_query is not None or grad_key is not None:
            given = [torch.zeros_like(projected) if grad is None else grad for grad in (grad_query, grad_key)]
            given += [grad for grad in grad_baseline if grad is not None]
            grads = _run_backward_kernel(projected, gate, ctx.projection, *given)
            grad_projected, grad_gate = add_optional(grad_projected, grads[0]), add_optional(grad_gate, grads[1])
        return _backpropagate_products(tensors, ctx.shape, needs_grad, grad_projected, grad_gate, grad_value)


_FUSED = Operation("embedding", _fused_forward, _fused_backward)


def _run_backward_kernel(
    projected: Tensor, gate: Tensor, projection: str, *grad_outputs: Tensor
) -> tuple[Tensor, Tensor]:
    """Return what `_embed_backward` does, by the kernel unless this pass is itself recorded or transformed."""
    if not torch.is_grad_enabled() and is_plain(*grad_outputs):
        fused = KERNELS.call(
            Site(projected.device, projected.dtype), "backward", projected, gate, projection, *grad_outputs
        )
        if fused is not None:
            return fused[0], _blend_gate_gradient(*fused[1].sum(1))
    return _embed_backward(projected, gate, projection, *grad_outputs)


def _backpropagate_products(
    tensors: Sequence[Tensor], shape: torch.Size, needs_grad: Sequence[bool], *grad_outputs: Tensor | None
) -> tuple[Tensor | None, ...]:
    """Return the gradients of `project_heads`'s tensors, from those of the projection, the gate and the value."""
    (x, w_phi, gate_q, gate_k, w_v), grad_gate = tensors, grad_outputs[1]
    grad_projected, grad_value = (g if g is None else g.reshape(shape[:-1].numel(), -1) for g in grad_outputs[::2])
    grad_x: Tensor | None = None
    for grad, weight in (grad_projected, w_phi), (grad_value, w_v):
        if needs_grad[0] and grad is not None:
            add = Tensor.addmm_ if is_plain(grad) else torch.addmm  # `vmap` has no rule for the first.
            grad_x = torch.mm(grad, weight.t()) if grad_x is None else add(grad_x, grad, weight.t())
    columns = x if x is None else x.flatten(0, -2).t()
    return (
        grad_x if grad_x is None else grad_x.view(shape),
        torch.mm(columns, grad_projected) if needs_grad[1] and grad_projected is not None else None,
        grad_gate * gate_k if needs_grad[2] and grad_gate is not None else None,
        grad_gate * gate_q if needs_grad[3] and grad_gate is not None else None,
        torch.mm(columns, grad_value) if needs_grad[4] and grad_value is not None else None,
    )
