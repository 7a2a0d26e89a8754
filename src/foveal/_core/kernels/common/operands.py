"""Buffers as kernels address them: `[batch, x, y, z, head, dim]`, whatever their rank and layout."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...._runtime import Buffer
from ...._runtime.buffers import VECTOR_BYTES
from ...._runtime.expressions import all_of, gcd, is_multiple, where
from ...._runtime.kernel import int64_fields
from ...patterns.geometry import Triple, padded


@int64_fields
class Strides(NamedTuple):
    """Kernels take these as int64. An axis of length 1 has stride 0."""

    batch: int
    x: int
    y: int
    z: int
    head: int
    dim: int


@int64_fields
class PairStrides(NamedTuple):
    """The same for a tensor with a number for every pair."""

    batch: int
    head: int
    query: int
    key: int


@int64_fields
class MatrixStrides(NamedTuple):
    """The same for a batch of matrices."""

    outer: int
    row: int
    column: int


@int64_fields
class Bits(NamedTuple):
    """An element of any dtype, which kernels take as an int64."""

    value: int


class Operand(NamedTuple):
    data: Buffer
    strides: Strides

    @property
    def is_aligned(self) -> bool:
        """Whether every token's vector is contiguous and starts on a multiple of 16 bytes."""
        return self.data.is_aligned and are_aligned(self.strides, self.data.itemsize)

    def in_units(self, unit: int) -> Operand:
        """Divide the outer strides by `unit`.

        Multiplying them back in the kernel tells the compiler their alignment.
        """
        return Operand(self.data, divided(self.strides, unit))


def operand(tensor: Buffer, tokens: Triple) -> Operand:
    """Describe a `[batch, *tokens, heads, dim]` tensor.

    It is copied only to number tokens that no single stride can.
    """
    strides = strides_of(tensor.shape, tensor.stride(), tokens)
    return operand(tensor.contiguous(), tokens) if strides is None else Operand(tensor, strides)


def per_row(tensor: Buffer, tokens: Triple) -> Operand:
    """Describe a `[batch, *tokens, heads]` tensor, as `operand` does."""
    strides = strides_of((*tensor.shape, 1), (*tensor.stride(), 0), tokens)
    return per_row(tensor.contiguous(), tokens) if strides is None else Operand(tensor, strides)


def broadcast_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> list[int]:
    """Return the strides with 0 on every axis of length 1."""
    return [where(size == 1, 0, stride) for size, stride in zip(shape, strides, strict=True)]


def token_stride(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int]:
    """Return the stride from one token to the next in row-major order, and whether it holds between all of them."""
    sizes, steps = shape[1:-2], strides[1:-2]
    stride = 0
    for size, step in zip(sizes, steps, strict=True):
        stride = where(size > 1, step, stride)
    fits = (where(size > 1, steps[a] == stride * math.prod(sizes[a + 1 :]), 1) for a, size in enumerate(sizes[:-1]))
    return stride, all_of(*fits)


def strides_of(shape: tuple[int, ...], strides: tuple[int, ...], tokens: Triple) -> Strides | None:
    """Return a layout's strides, or None if the tokens are to be numbered and no single stride does that."""
    batch, *steps, head, dim = broadcast_strides(shape, strides)
    if padded(tuple(shape[1:-2]), 1) != tokens:
        stride, is_regular = token_stride(shape, strides)
        if not is_regular:
            return None
        steps = [stride]
    x, y, z = padded(tuple(steps), 0)
    return Strides(batch, x, y, z, head, dim)


def are_aligned(strides: Strides, itemsize: int) -> bool:
    return bool(all_of(strides.dim == 1, is_multiple(gcd(*strides[:-1]), VECTOR_BYTES // itemsize)))


def divided(strides: Strides, unit: int) -> Strides:
    return Strides._make([*(stride // unit for stride in strides[:-1]), strides.dim])
