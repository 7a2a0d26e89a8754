"""The row of a whole model. Its sizes are the batch, the side of an image, the layers, the heads and a head's width."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from .._core.patterns import Neighborhood
from .operations import Operation
from .reference import is_visible
from .row import Row

_PATCH, _CLASSES = 4, 100


class _Layer(nn.Module):
    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        dim, self.parts = heads * width, (3, heads, width)
        self.qkv, self.proj = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim)), nn.Linear(dim, dim)
        self.mlp = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim), nn.GELU(), nn.Linear(3 * dim, dim))

    def forward(self, x: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        x = x + self.proj(attend(*self.qkv(x).unflatten(-1, self.parts).unbind(-3)).flatten(-2))
        return x + self.mlp(x)


class _Classifier(nn.Module):
    def __init__(self, layers: int, heads: int, width: int) -> None:
        super().__init__()
        self.embed = nn.Conv2d(3, heads * width, _PATCH, _PATCH)
        self.layers = nn.ModuleList(_Layer(heads, width) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(heads * width), nn.Linear(heads * width, _CLASSES))

    def forward(self, images: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        x = self.embed(images).movedim(1, -1).contiguous()
        for layer in self.layers:
            x = layer(x, attend)
        return self.head(x.mean((1, 2)))


@dataclass(frozen=True)
class TrainingStep(Operation):
    window: int = field(kw_only=True)

    def problem(self) -> str:
        batch, side, layers, heads, width = self.sizes
        return (
            f"a training step of a classifier of {batch} × {side}×{side} pixels in {_PATCH}×{_PATCH} patches: "
            f"{layers} layers, {heads} heads, dim {width}, window {self.window}×{self.window}"
        )

    def _attention(self) -> Row:
        (batch, side, _, heads, width), pattern = self.sizes, Neighborhood((self.window,) * 2)
        return Row(self.name, batch, (side // _PATCH,) * 2, heads, width, pattern, (), (), clock=self.clock)

    def inputs(self) -> list[Any]:
        batch, side, *shape = self.sizes
        images, labels = torch.randn(batch, 3, side, side), torch.randint(_CLASSES, (batch,))
        return [each.to(self.device) for each in (images, labels, _Classifier(*shape))]

    def _stepper(self, name: str) -> Callable[..., Tensor]:
        """It trains a copy of the model, and returns the logits before each step."""
        from .contenders import MAKERS  # FlexAttention would add half a second to the start of every command.

        @functools.cache
        def own(start: nn.Module) -> tuple[nn.Module, torch.optim.Optimizer, Callable[..., Tensor]]:
            model = copy.deepcopy(start)
            return model, torch.optim.AdamW(model.parameters(), 1e-4, fused=True), MAKERS[name](self._attention())

        def step(images: Tensor, labels: Tensor, start: nn.Module) -> Tensor:
            model, optimizer, attend = own(start)
            with torch.autocast(self.device, self.dtype, enabled=self.dtype != torch.float32):
                logits = model(images, attend)
            cross_entropy(logits.float(), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
            return logits.detach()

        return step

    def contenders(self) -> dict[str, Callable[..., Tensor]]:
        return {name: self._stepper(name) for name in ("foveal", self.peer)}

    def on_a_slice(self, out: Tensor, *inputs: Any) -> tuple[Tensor, Tensor]:
        def attend(*tensors: Tensor) -> Tensor:
            query, key, value = (tensor.flatten(1, 2).transpose(1, 2) for tensor in tensors)
            numbers = torch.arange(query.shape[2], device=self.device)
            visible = is_visible(self._attention())(numbers[:, None], numbers)
            return scaled_dot_product_attention(query, key, value, visible).transpose(1, 2).reshape(tensors[0].shape)

        with torch.no_grad():
            return out[-1:], copy.deepcopy(inputs[2]).double()(inputs[0][-1:].double(), attend)
