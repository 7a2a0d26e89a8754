"""morphottention's function, module and operators."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._core.ops.attention import attention
from .._core.ops.checks import check_tensor, checked_number
from .._core.patterns import Causal
from .._core.patterns.checks import integer
from .._morphology.attention import checked_tensors, morphological_attention
from .._morphology.embedding import project_heads
from ..nn._shared import checked_heads, factory_kwargs

_CAUSAL = Causal()


def modules(release: tuple[int, ...] | None) -> dict[str, dict[str, object]]:
    names: dict[str, object] = {
        "morpho_attention": morpho_attention,
        "MorphoAttentionFunction": MorphoAttentionFunction,
        "MorphoAttention": MorphoAttention,
    }
    return {"": names, "autograd": names}


def morpho_attention(
    x: Tensor,
    W_phi: Tensor,
    gate_q: Tensor,
    gate_k: Tensor,
    W_V: Tensor,
    num_heads: int,
    cube_m: int,
    *,
    scale: float = 1.0,
    causal: bool = False,
) -> Tensor:
    """`foveal.morphological_attention` over `[batch, tokens, dim]`."""
    pattern = _checked(x, gate_q, num_heads, cube_m, causal)
    return morphological_attention(x, W_phi, gate_q, gate_k, W_V, pattern, scale=scale)


class MorphoAttentionFunction:
    @staticmethod
    def apply(
        x: Tensor,
        W_phi: Tensor,
        gate_q: Tensor,
        gate_k: Tensor,
        W_V: Tensor,
        H: int,
        cube_m: int,
        scale: float,
        causal: bool,
    ) -> Tensor:
        return morpho_attention(x, W_phi, gate_q, gate_k, W_V, H, cube_m, scale=scale, causal=causal)


class MorphoAttention(nn.Module):
    """`morpho_attention` with its parameters, which are float16 unless `dtype` says otherwise."""

    def __init__(
        self,
        dim: int,
        num_heads: int,
        cube_m: int,
        *,
        scale: float = 1.0,
        causal: bool = False,
        dtype: torch.dtype | None = torch.float16,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.num_heads = checked_heads(dim, num_heads)
        self.cube_m, self.scale, self.causal = integer("cube_m", cube_m, 1), checked_number("scale", scale), causal
        options, gates = factory_kwargs(device, dtype), (self.num_heads, self.cube_m)
        self.W_phi = nn.Parameter(torch.empty(self.dim, math.prod(gates), **options))
        self.gate_q, self.gate_k = (nn.Parameter(torch.empty(gates, **options)) for _ in range(2))
        self.W_V = nn.Parameter(torch.empty(self.dim, self.dim, **options))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in (self.W_phi, self.W_V):
            nn.init.normal_(weight, std=self.dim**-0.5)
        for gate in (self.gate_q, self.gate_k):
            nn.init.ones_(gate)

    def forward(self, x: Tensor) -> Tensor:
        tensors = x, self.W_phi, self.gate_q, self.gate_k, self.W_V
        return morpho_attention(*tensors, self.num_heads, self.cube_m, scale=self.scale, causal=self.causal)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in ("dim", "num_heads", "cube_m", "scale", "causal"))


def _checked(x: Any, gate_q: Any, heads: Any, cube_m: Any, causal: Any) -> Causal | None:
    """Returns the pattern."""
    check_tensor("x", x)
    check_tensor("gate_q", gate_q)
    if x.ndim != 3:
        raise ValueError(f"x must be [batch, tokens, dim], got shape {tuple(x.shape)}")
    if gate_q.shape != (heads, cube_m):
        raise ValueError(f"gate_q must be [num_heads, cube_m], here {(heads, cube_m)}, got shape {tuple(gate_q.shape)}")
    if not isinstance(causal, int):
        raise TypeError(f"causal must be a bool, got {causal!r}")
    return _CAUSAL if causal else None


def _forward(x: Tensor, w_phi: Tensor, gate_q: Tensor, gate_k: Tensor, w_v: Tensor, *options: Any) -> list[Tensor]:
    heads, cube_m, scale, causal = options
    pattern = _checked(x, gate_q, heads, cube_m, causal)
    x, w_phi, w_v = checked_tensors(x, w_phi, gate_q, gate_k, w_v)
    query, key, value, baseline = project_heads(x, w_phi, gate_q, gate_k, w_v, "sigmoid")
    out, lse = attention(query, key, value, pattern, scale=scale / 2, return_lse=True)
    bits = (lse - baseline.squeeze(-1) * (scale / 2)) / math.log(2)
    return [out.flatten(-2), bits.mT.flatten(0, 1).float().contiguous()]


def _backward(grad_out: Tensor, *arguments: Any) -> list[Tensor]:
    """The forward pass runs again, since `out` and `lse` alone do not hold its projections."""
    tensors, (heads, cube_m, scale, causal) = arguments[:5], arguments[7:]
    if grad_out.shape != tensors[0].shape:
        raise ValueError(f"grad_out must have X's shape {tuple(tensors[0].shape)}, got {tuple(grad_out.shape)}")
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [tensor.detach().clone().requires_grad_() for tensor in tensors]
        out = MorphoAttentionFunction.apply(*leaves, heads, cube_m, scale, causal)  # type: ignore[call-arg, arg-type]
        return list(torch.autograd.grad(out, leaves, grad_out))


_TENSORS = "Tensor X, Tensor W_phi, Tensor gate_q, Tensor gate_k, Tensor W_V"
_OPTIONS = "int H, int cube_m, float scale, bool causal"
_LIBRARY = torch.library.Library("morphottention", "FRAGMENT")
if not hasattr(torch.ops.morphottention, "forward"):  # Another copy of foveal may have defined them.
    _LIBRARY.define(f"forward({_TENSORS}, {_OPTIONS}) -> Tensor[]")
    _LIBRARY.define(f"backward(Tensor grad_out, {_TENSORS}, Tensor out, Tensor lse, {_OPTIONS}) -> Tensor[]")
    _LIBRARY.impl("forward", _forward, "CompositeImplicitAutograd")
    _LIBRARY.impl("backward", _backward, "CompositeImplicitAutograd")
