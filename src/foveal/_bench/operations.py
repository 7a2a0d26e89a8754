"""Rows other than `foveal.attention`: one operation beside its peers."""

from __future__ import annotations

import abc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .examples import tile_example
from .row import MOST_ERROR

_SAMPLES = 96


@dataclass(frozen=True)
class Operation(abc.ABC):
    """A subclass is a kind of problem, and an instance a row."""

    name: str
    sizes: tuple[int, ...]
    dtype: torch.dtype
    peer: str
    target: float
    """The least ratio of the peer's time to ours, or the most milliseconds on Hopper."""
    unit: Literal["ratio", "ms"] = "ratio"
    clock: Literal["gpu", "cpu"] = field(default="gpu", kw_only=True)
    backward_target: float | None = field(default=None, kw_only=True)
    """Without one, only forward is timed."""

    @property
    def most_error(self) -> float:
        return MOST_ERROR[self.dtype]

    @property
    def device(self) -> str:
        return "cpu" if self.clock == "cpu" else "cuda"

    @property
    def flops(self) -> float | None:
        """None if memory bounds the row."""
        return None

    @abc.abstractmethod
    def problem(self) -> str:
        """In words, without the dtype."""

    @abc.abstractmethod
    def inputs(self) -> list[Tensor]:
        """Every contender gets the same."""

    @abc.abstractmethod
    def contenders(self) -> dict[str, Callable[..., Tensor]]:
        """`foveal` and the peers, as functions of the inputs. One called `copy` is timed but not checked.

        A peer with several forms has a space and the form's name after its own, and is credited with the fastest.
        """

    @abc.abstractmethod
    def on_a_slice(self, out: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Some of `out`, and what that should be in float64."""

    def __str__(self) -> str:
        return f"{self.problem()}, {str(self.dtype).removeprefix('torch.')}"

    def _random(self, *shapes: tuple[int, ...]) -> list[Tensor]:
        return [torch.randn(shape, device=self.device, dtype=self.dtype) for shape in shapes]

    def _spread(self, size: int, samples: int = _SAMPLES) -> Tensor:
        """Indices from the first to the last."""
        return (torch.arange(samples, device=self.device) * (size - 1) // (samples - 1)).unique()


class TileAdd(Operation):
    def problem(self) -> str:
        return f"the sum of two vectors of {self.sizes[0]} elements in foveal.tile"

    def inputs(self) -> list[Tensor]:
        return self._random(self.sizes, self.sizes)

    def contenders(self) -> dict[str, Callable[..., Tensor]]:
        return {"foveal": tile_example("add"), self.peer: torch.add}

    def on_a_slice(self, out: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        (x, y), chosen = inputs, self._spread(len(out), _SAMPLES**2)
        return out[chosen], x[chosen].double() + y[chosen].double()


class TileMatmul(Operation):
    @property
    def flops(self) -> float:
        m, n, k = self.sizes
        return 2 * m * n * k

    def problem(self) -> str:
        m, n, k = self.sizes
        return f"a {m}×{k} by {k}×{n} matrix product in foveal.tile"

    def inputs(self) -> list[Tensor]:
        m, n, k = self.sizes
        return self._random((m, k), (k, n))

    def contenders(self) -> dict[str, Callable[..., Tensor]]:
        return {"foveal": tile_example("matmul"), self.peer: torch.matmul}

    def on_a_slice(self, out: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        (a, b), chosen = inputs, self._spread(len(out))
        return out[chosen], a[chosen].double() @ b.double()


class TileAttention(Operation):
    @property
    def flops(self) -> float:
        batch, heads, tokens, dim = self.sizes
        return 4 * dim * batch * heads * tokens**2

    def problem(self) -> str:
        batch, heads, tokens, dim = self.sizes
        return f"{batch} × {tokens}, {heads} heads, dim {dim}, heads first, in foveal.tile"

    def inputs(self) -> list[Tensor]:
        return self._random(self.sizes, self.sizes, self.sizes)

    def contenders(self) -> dict[str, Callable[..., Tensor]]:
        return {"foveal": tile_example("attention"), self.peer: scaled_dot_product_attention}

    def on_a_slice(self, out: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value = (tensor[-1, -1].double() for tensor in inputs)
        chosen = self._spread(len(query))
        return out[-1, -1, chosen], (query[chosen] @ key.T * query.shape[-1] ** -0.5).softmax(-1) @ value
