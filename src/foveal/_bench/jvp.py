"""The row for forward-mode derivatives. No peer has them, so it is held to a multiple of a plain forward."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .._core.ops.attention import attention
from .operations import Operation


def _fused(*inputs: Tensor) -> tuple[Tensor, ...]:
    return torch.func.jvp(attention, inputs[:3], inputs[3:])


def _cudnn_forward(*inputs: Tensor) -> tuple[Tensor]:
    query, key, value = (tensor.transpose(1, 2) for tensor in inputs[:3])
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return (scaled_dot_product_attention(query, key, value).transpose(1, 2),)


def _one_head(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return (query @ key.T * query.shape[-1] ** -0.5).softmax(-1) @ value


class ForwardMode(Operation):
    """`sizes` are the batch, the tokens, the heads and their width. Contenders return the output and any tangent."""

    @property
    def flops(self) -> float:
        return 6 * 2 * math.prod(self.sizes) * self.sizes[1]

    def problem(self) -> str:
        batch, tokens, heads, dim = self.sizes
        return f"{batch} × {tokens}, {heads} heads, dim {dim}, with tangents for q, k and v, beside a plain forward"

    def inputs(self) -> list[Tensor]:
        return self._random(*[self.sizes] * 6)

    def contenders(self) -> dict[str, Callable[..., Tensor]]:
        return {"foveal": _fused, self.peer: _cudnn_forward}  # type: ignore[dict-item]

    def on_a_slice(self, out: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value, query_tangent, *tangents = (tensor[-1, :, -1].double() for tensor in inputs)
        chosen = self._spread(len(query))
        want = torch.func.jvp(_one_head, (query[chosen], key, value), (query_tangent[chosen], *tangents))
        return torch.stack([each[-1, chosen, -1] for each in out]), torch.stack(want[: len(out)])
