"""Tensors as kernels address them: `[batch, x, y, z, head, dim]`, whatever their rank and layout."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from torch import Tensor

from ...patterns.geometry import Triple, padded

VECTOR_BYTES = 16


class Strides(NamedTuple):
    """Kernels take these as int64. An axis of length 1 has stride 0."""

    batch: int
    x: int
    y: int
    z: int
    head: int
    dim: int


class PairStrides(NamedTuple):
    """The same for a tensor with a number for every pair."""

    batch: int
    head: int
    query: int
    key: int


class MatrixStrides(NamedTuple):
    """The same for a batch of matrices."""

    outer: int
    row: int
    column: int


class Bits(NamedTuple):
    """An element of any dtype, which kernels take as an int64."""

    value: int


class Operand(NamedTuple):
    data: Tensor
    strides: Strides

    @property
    def is_aligned(self) -> bool:
        """Whether every token's vector is contiguous and starts on a multiple of 16 bytes."""
        return self.data.data_ptr() % VECTOR_BYTES == 0 and are_aligned(self.strides, self.data.itemsize)

    def in_units(self, unit: int) -> Operand:
        """Divide the outer strides by `unit`.

        Multiplying them back in the kernel tells the compiler their alignment.
        """
        return Operand(self.data, divided(self.strides, unit))


def operand(tensor: Tensor, tokens: Triple) -> Operand:
    """Describe a `[batch, *tokens, heads, dim]` tensor.

    It is copied only to number tokens that no single stride can.
    """
    strides = strides_of(tensor.shape, tensor.stride(), tokens)
    return operand(tensor.contiguous(), tokens) if strides is None else Operand(tensor, strides)


def per_row(tensor: Tensor, tokens: Triple) -> Operand:
    """Describe a `[batch, *tokens, heads]` tensor, as `operand` does."""
    strides = strides_of((*tensor.shape, 1), (*tensor.stride(), 0), tokens)
    return per_row(tensor.contiguous(), tokens) if strides is None else Operand(tensor, strides)


@functools.lru_cache(maxsize=4096)
def strides_of(shape: tuple[int, ...], strides: tuple[int, ...], tokens: Triple) -> Strides | None:
    """Return a layout's strides, or None if the tokens are to be numbered and no single stride does that."""
    batch, *steps, head, dim = (0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
    sizes = tuple(shape[1:-2])
    if padded(sizes, 1) != tokens:
        step = next((step for size, step in zip(sizes[::-1], steps[::-1], strict=True) if size > 1), 0)
        if any(size > 1 and steps[a] != step * math.prod(sizes[a + 1 :]) for a, size in enumerate(sizes)):
            return None
        steps = [step]
    x, y, z = padded(tuple(steps), 0)
    return Strides(batch, x, y, z, head, dim)


@functools.lru_cache(maxsize=4096)
def are_aligned(strides: Strides, itemsize: int) -> bool:
    return strides.dim == 1 and math.gcd(*strides[:-1]) * itemsize % VECTOR_BYTES == 0


@functools.lru_cache(maxsize=4096)
def divided(strides: Strides, unit: int) -> Strides:
    return Strides._make([*(stride // unit for stride in strides[:-1]), strides.dim])
