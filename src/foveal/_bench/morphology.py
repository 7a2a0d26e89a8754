"""The rows of morphological attention. Their sizes are the batch, the token axes, the heads and a head's width."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .._core.patterns import Neighborhood
from .._morphology.attention import morphological_attention
from .operations import Operation


def _embedded(x: Tensor, w_phi: Tensor, gate_q: Tensor, gate_k: Tensor, w_v: Tensor) -> tuple[Tensor, ...]:
    """Query, key and value, heads last."""
    key = torch.tanh(x @ w_phi / 2).unflatten(-1, gate_q.shape)
    return key * (gate_q * gate_k), key, (x @ w_v).unflatten(-1, gate_q.shape)


class _Morphological(Operation):
    def inputs(self) -> list[Tensor]:
        *leading, heads, width = self.sizes
        dim = heads * width
        x, w_phi, w_v, gates = self._random((*leading, dim), (dim, dim), (dim, dim), (2, heads, width))
        return [x, w_phi * dim**-0.5, *(1 + gates / 10), w_v * dim**-0.5]

    @abc.abstractmethod
    def plain(self, *inputs: Tensor) -> Tensor:
        """In PyTorch's operations."""

    def on_a_slice(self, out: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return out[-1:], self.plain(inputs[0][-1:].double(), *(tensor.double() for tensor in inputs[1:]))

    def _tokens(self) -> str:
        batch, *tokens, heads, width = self.sizes
        return f"{batch} × {'×'.join(map(str, tokens))}, {heads} heads, dim and cube {width}, with both projections"


class Morph(_Morphological):
    def problem(self) -> str:
        return f"morphological attention, {self._tokens()}"

    def plain(self, *inputs: Tensor) -> Tensor:
        query, key, value = (tensor.transpose(1, 2) for tensor in _embedded(*inputs))
        return scaled_dot_product_attention(query, key, value, scale=0.5).transpose(1, 2).flatten(2)

    def contenders(self) -> dict[str, Callable[..., Tensor]]:
        return {"foveal": morphological_attention, self.peer: self.plain}


def _starts(length: int, window: int, device: torch.device) -> Tensor:
    return (torch.arange(length, device=device) - window // 2).clamp(0, length - window)


def _gathered(image: Tensor, window: int) -> Tensor:
    """From `[batch, height, width, heads, dim]` to the same with each token's window along a fourth axis."""
    steps = torch.arange(window, device=image.device)
    rows, columns = (_starts(length, window, image.device)[:, None] + steps for length in image.shape[1:3])
    return image[:, rows[:, None, :, None], columns[None, :, None, :]].flatten(3, 4)


def _unfolded(image: Tensor, window: int) -> Tensor:
    rows, columns = (_starts(length, window, image.device) for length in image.shape[1:3])
    return image.unfold(1, window, 1).unfold(2, window, 1)[:, rows[:, None], columns].flatten(-2).movedim(-1, 3)


@dataclass(frozen=True)
class Dilation(_Morphological):
    window: int = field(kw_only=True)
    is_cold: bool = field(default=False, kw_only=True)
    """By one large token. A small `tau` costs the same, but its gradients are beyond bfloat16 in any contender."""

    def problem(self) -> str:
        return f"{'cold' if self.is_cold else 'warm'} dilation, window {self.window}×{self.window}, {self._tokens()}"

    def inputs(self) -> list[Tensor]:
        x, *weights = super().inputs()
        x[0, 0, 0] *= 100 if self.is_cold else 1
        return [x, *weights, torch.ones(self.sizes[-2], device=self.device)]

    def plain(self, *inputs: Tensor, windows: Callable[[Tensor, int], Tensor] = _gathered) -> Tensor:
        (query, key, value), tau = _embedded(*inputs[:5]), inputs[5][:, None]
        products = query[:, :, :, None].to(tau.dtype) * windows(key, self.window)
        scores = (products.sum(-1, keepdim=True) - (inputs[2] * inputs[3]).to(tau.dtype).sum(-1, keepdim=True)) / 2
        return (tau * ((scores + windows(value, self.window)) / tau).logsumexp(3)).to(value.dtype).flatten(-2)

    def contenders(self) -> dict[str, Callable[..., Tensor]]:
        def fused(x: Tensor, w_phi: Tensor, gate_q: Tensor, gate_k: Tensor, w_v: Tensor, tau: Tensor) -> Tensor:
            return morphological_attention(x, w_phi, gate_q, gate_k, w_v, pattern, aggregate="dilation", tau=tau)

        pattern, forms = Neighborhood(self.window), {"gathered": _gathered, "unfolded": _unfolded}
        plain = {f"{self.peer} {name}": functools.partial(self.plain, windows=form) for name, form in forms.items()}
        return {"foveal": fused} | {name: torch.compile(form, dynamic=False) for name, form in plain.items()}
