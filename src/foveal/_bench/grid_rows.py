"""Rows for Swin's windows, small maps, class tokens, a globe, and attention across scales."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .._core.ops.attention import attention
from .._core.patterns import Neighborhood, Partition, RelativeBias
from .._core.patterns.on_grid import OnGrid
from .operations import Operation


def _by(sizes: Sequence[int]) -> str:
    return "×".join(map(str, sizes))


def _last_head(tensor: Tensor) -> Tensor:
    return tensor[-1, ..., -1, :].flatten(0, -2)


def _exact(chosen: Tensor, inputs: Sequence[Tensor], visible: Tensor, bias: Tensor | float = 0.0) -> Tensor:
    """Return the chosen queries' output in the last batch entry and head, in float64."""
    query, key, value = (_last_head(tensor).double() for tensor in inputs[:3])
    logits = query[chosen] @ key.T * query.shape[-1] ** -0.5 + bias
    return logits.masked_fill(~visible, -math.inf).softmax(-1) @ value


def _coordinates(chosen: Tensor, queries: Sequence[int], keys: Sequence[int]) -> list[tuple[Tensor, Tensor]]:
    """Return for each axis the chosen queries' coordinates as a column, and those of all keys as a row."""
    numbers = torch.arange(math.prod(keys), device=chosen.device)
    sides = torch.unravel_index(chosen[:, None], tuple(queries)), torch.unravel_index(numbers, tuple(keys))
    return list(zip(*sides, strict=True))


def _in_shifted_window(place: Tensor, key: Tensor, size: int, length: int) -> Tensor:
    start = (place - size // 2).clamp(0, length - size)
    return (start <= key) & (key < start + size)


@dataclass(frozen=True, kw_only=True)
class SwinWindows(Operation):
    """`sizes` are the batch, height, width, heads and dim.

    PyTorch takes the same memory as windows that are already cut, with no roll and no mask, and returns them so.
    """

    window: int

    def problem(self) -> str:
        batch, *tokens, heads, dim = self.sizes
        pattern = f"Partition({self.window}, {self.window // 2})"
        return f"{batch} × {_by(tokens)}, {heads} heads, dim {dim}, {pattern}, a learned RelativeBias"

    def inputs(self) -> list[Tensor]:
        return self._random(self.sizes, self.sizes, self.sizes, (self.sizes[-2], *[2 * self.window - 1] * 2))

    def contenders(self) -> dict[str, Callable[..., Tensor]]:
        size, pattern = self.window, Partition(self.window, self.window // 2)
        places = _coordinates(torch.arange(size**2, device=self.device), (size, size), (size, size))
        rows, columns = (key - query + size - 1 for query, key in places)

        def in_windows(query: Tensor, key: Tensor, value: Tensor, table: Tensor) -> Tensor:
            q, k, v = (tensor.view(-1, size**2, *self.sizes[-2:]).transpose(1, 2) for tensor in (query, key, value))
            out = scaled_dot_product_attention(q, k, v, table[None, :, rows, columns])
            return out.transpose(1, 2).unflatten(0, (len(query), -1)).unsqueeze(1)

        return {
            "foveal": lambda query, key, value, table: attention(query, key, value, pattern, bias=RelativeBias(table)),
            self.peer: in_windows,
        }

    def on_a_slice(self, out: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        size, tokens = self.window, self.sizes[1:3]
        chosen, shift = self._spread(math.prod(tokens)), size // 2
        if out.ndim > len(self.sizes):  # Windows that are cut lie below each other.
            tokens, shift = (math.prod(tokens) // size, size), 0
        (y, key_y), (x, key_x) = _coordinates(chosen, tokens, tokens)
        visible = ((y - shift) // size == (key_y - shift) // size) & ((x - shift) // size == (key_x - shift) // size)
        rows, columns = ((ahead + size - 1).clamp(0, 2 * size - 2) for ahead in (key_y - y, key_x - x))
        return _last_head(out)[chosen], _exact(chosen, inputs, visible, inputs[3][-1].double()[rows, columns])


@dataclass(frozen=True, kw_only=True)
class SmallMap(SwinWindows):
    """A sliding window on a map so small that PyTorch takes all pairs, with the table and the mask as one bias."""

    def problem(self) -> str:
        batch, *tokens, heads, dim = self.sizes
        return f"{batch} × {_by(tokens)}, {heads} heads, dim {dim}, window {self.window}, a learned RelativeBias"

    def _pairs(self, chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return which keys the chosen queries see, and the table's row and column for each."""
        size, tokens = self.window, self.sizes[1:3]
        places = _coordinates(chosen, tokens, tokens)
        down, along = (_in_shifted_window(*pair, size, length) for pair, length in zip(places, tokens, strict=True))
        rows, columns = ((key - query + size - 1).clamp(0, 2 * size - 2) for query, key in places)
        return down & along, rows, columns

    def contenders(self) -> dict[str, Callable[..., Tensor]]:
        pattern = Neighborhood(self.window)
        visible, rows, columns = self._pairs(torch.arange(math.prod(self.sizes[1:3]), device=self.device))

        def masked(query: Tensor, key: Tensor, value: Tensor, table: Tensor) -> Tensor:
            q, k, v = (tensor.flatten(1, 2).transpose(1, 2) for tensor in (query, key, value))
            bias = torch.where(visible, table[None, :, rows, columns], -math.inf)
            return scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).unflatten(1, self.sizes[1:3])

        return {
            "foveal": lambda query, key, value, table: attention(query, key, value, pattern, bias=RelativeBias(table)),
            self.peer: masked,
        }

    def on_a_slice(self, out: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        chosen = self._spread(math.prod(self.sizes[1:3]))
        visible, rows, columns = self._pairs(chosen)
        return _last_head(out)[chosen], _exact(chosen, inputs, visible, inputs[3][-1].double()[rows, columns])


@dataclass(frozen=True, kw_only=True)
class Globe(Operation):
    """`sizes` are the batch, levels, latitudes, longitudes, heads and dim.

    The peer is foveal with windows that shift on every axis. It returns its tokens flattened.
    """

    window: tuple[int, int, int]

    def problem(self) -> str:
        batch, *tokens, heads, dim = self.sizes
        return f"{batch} × {_by(tokens)}, {heads} heads, dim {dim}, window {_by(self.window)}, edges shift, cut, wrap"

    def inputs(self) -> list[Tensor]:
        return self._random(self.sizes, self.sizes, self.sizes)

    def contenders(self) -> dict[str, Callable[..., Tensor]]:
        wrapped, shifted = Neighborhood(self.window, edge=("shift", "cut", "wrap")), Neighborhood(self.window)
        return {
            "foveal": lambda query, key, value: attention(query, key, value, wrapped),
            self.peer: lambda query, key, value: attention(query, key, value, shifted).flatten(1, 3),
        }

    def on_a_slice(self, out: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        tokens, (_, height, width) = self.sizes[1:4], self.window
        chosen = self._spread(math.prod(tokens))
        places = _coordinates(chosen, tokens, tokens)
        seen = [_in_shifted_window(*places[a], self.window[a], tokens[a]) for a in range(3)]
        if out.ndim == len(self.sizes):
            down, along = (
                key - query + size // 2 for (query, key), size in zip(places[1:], (height, width), strict=True)
            )
            seen[1:] = (down >= 0) & (down < height), along % tokens[2] < width
        return _last_head(out)[chosen], _exact(chosen, inputs, seen[0] & seen[1] & seen[2])


@dataclass(frozen=True, kw_only=True)
class Upsample(Operation):
    """`sizes` are the queries' batch, height, width, heads and dim."""

    keys: tuple[int, int]
    window: int

    def problem(self) -> str:
        batch, *tokens, heads, dim = self.sizes
        sides = f"{_by(tokens)} queries over {_by(self.keys)} keys"
        return f"{batch} × {sides}, {heads} heads, dim {dim}, window {self.window}"

    def inputs(self) -> list[Tensor]:
        coarse = self.sizes[0], *self.keys, *self.sizes[-2:]
        return self._random(self.sizes, coarse, coarse)

    def contenders(self) -> dict[str, Callable[..., Tensor]]:
        pattern = Neighborhood(self.window)
        return {
            "foveal": lambda query, key, value: attention(query, key, value, pattern),
            self.peer: lambda query, _key, _value: query.clone(),
        }

    def on_a_slice(self, out: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        tokens = self.sizes[1:3]
        chosen = self._spread(math.prod(tokens))
        down, along = (
            _in_shifted_window((2 * query + 1) * coarse // (2 * fine), key, self.window, coarse)
            for (query, key), fine, coarse in zip(
                _coordinates(chosen, tokens, self.keys), tokens, self.keys, strict=True
            )
        )
        return _last_head(out)[chosen], _exact(chosen, inputs, down & along)


@dataclass(frozen=True, kw_only=True)
class ClassTokens(Operation):
    """`sizes` are the batch, height, width, heads and dim. This many `others` come before the image's tokens.

    The peer attends densely, and returns its tokens under a further axis.
    """

    others: int
    window: int

    def problem(self) -> str:
        batch, *tokens, heads, dim = self.sizes
        return f"{batch} × ({self.others} + {_by(tokens)}), {heads} heads, dim {dim}, window {self.window}"

    def inputs(self) -> list[Tensor]:
        batch, height, width, heads, dim = self.sizes
        return self._random(*[(batch, self.others + height * width, heads, dim)] * 3)

    def contenders(self) -> dict[str, Callable[..., Tensor]]:
        def windowed(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            return attention(query, key, value, OnGrid(Neighborhood(self.window), self.sizes[1:3], self.others))

        def dense(*inputs: Tensor) -> Tensor:
            query, key, value = (tensor.transpose(1, 2) for tensor in inputs)
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if query.is_cuda else SDPBackend.MATH):
                return scaled_dot_product_attention(query, key, value).transpose(1, 2).unsqueeze(1)

        return {"foveal": windowed, self.peer: dense}

    def on_a_slice(self, out: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        tokens, count = self.sizes[1:3], inputs[0].shape[1]
        chosen = self._spread(count)
        visible = torch.ones(len(chosen), count, dtype=torch.bool, device=self.device)
        if out.ndim == inputs[0].ndim:
            places = _coordinates((chosen - self.others).clamp_min(0), tokens, tokens)
            down, along = (_in_shifted_window(*places[a], self.window, tokens[a]) for a in range(2))
            visible[:, self.others :] = (down & along) | (chosen < self.others)[:, None]
        return _last_head(out)[chosen], _exact(chosen, inputs, visible)


_BACKBONE = [
    SwinWindows("swin", (128, 56, 56, 4, 32), torch.bfloat16, "pytorch", 2, backward_target=2, window=7),
    SmallMap("small-map", (64, 14, 14, 16, 32), torch.bfloat16, "pytorch", 2.5, backward_target=2.5, window=7),
    SmallMap("last-stage", (256, 7, 7, 32, 32), torch.bfloat16, "pytorch", 2, backward_target=2, window=7),
]
GRID_ROWS = [
    *_BACKBONE,
    *(replace(row, name=f"{row.name}-float32", dtype=torch.float32) for row in _BACKBONE),
    ClassTokens("on-grid", (8, 74, 74, 16, 64), torch.bfloat16, "cudnn", 4, backward_target=4, others=5, window=15),
    Globe("wrap", (1, 8, 90, 180, 8, 64), torch.bfloat16, "shift", 0.9, backward_target=0.9, window=(5, 7, 7)),
    Upsample("upsample", (4, 448, 448, 4, 64), torch.bfloat16, "copy", 1 / 2, keys=(32, 32), window=9),
]
