"""TMA descriptors that read boxes in place.

A descriptor has five axes, `[batch_head, x, y, z, dim]`. The first stands for batch, head and residue together: its
stride is the greatest common divisor of theirs, and a kernel steps along it by their multiples. So heads may lie
anywhere, dilation is a stride, and the hardware pads both a box that leaves its axis and a head dim short of its width.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ...._runtime.replay import Layout
from ...patterns.geometry import Triple
from ..common.operands import VECTOR_BYTES, Strides, are_aligned, strides_of


class Placement(NamedTuple):
    """Steps along a descriptor's first axis per batch entry, residue and head."""

    batch: int
    x: int
    y: int
    z: int
    head: int


class _Nowhere(NamedTuple):
    """Stands for the tensor in a cached descriptor, which must not keep one alive."""

    dtype: torch.dtype

    def data_ptr(self) -> int:
        return 0


Template = dict[str, Any]
"""The fields of a descriptor."""


@functools.lru_cache(maxsize=4096)
def _batch_head_axis(strides: Strides, batch: int, heads: int, dilation: Triple) -> tuple[int, int, Placement] | None:
    """Fold batch, head and residue into a descriptor's first axis.

    Return its length, its stride and the steps along it, unless the hardware's fields are too narrow.
    """
    counts = (batch, *dilation, heads)
    used = [stride if count > 1 else 0 for stride, count in zip(strides, counts, strict=False)]
    stride = math.gcd(*used) or VECTOR_BYTES
    placement = Placement._make(each // stride for each in used)
    length = 1 + sum(step * (count - 1) for step, count in zip(placement, counts, strict=True))
    widest = max(stride, *(step * spacing for step, spacing in zip(strides[1:], dilation, strict=False)))
    return (length, stride, placement) if length < 2**31 and widest < 2**38 else None


@functools.lru_cache(maxsize=4096)
def can_address(shape: tuple[int, ...], steps: tuple[int, ...], tokens: Triple, dilation: Triple) -> bool:
    strides = strides_of(shape, steps, tokens)
    return bool(strides and are_aligned(strides, 2) and _batch_head_axis(strides, shape[0], shape[-2], dilation))


def addressable(tensor: Tensor, tokens: Triple, dilation: Triple) -> Tensor:
    """Return a half-precision tensor itself if TMA can address it, and otherwise a copy."""
    if tensor.data_ptr() % VECTOR_BYTES == 0 and can_address(tensor.shape, tensor.stride(), tokens, dilation):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def template(
    layout: Layout, tokens: Triple, extent: Triple, dilation: Triple, box: Triple, width: int
) -> tuple[Template, Placement]:
    """Return a descriptor's fields and placement, for the residue classes that have `extent` members."""
    shape, dtype = layout.shape, layout.dtype
    strides = strides_of(shape, layout.strides, tokens)
    assert strides is not None, "`addressable` copies such views"
    batch_heads = _batch_head_axis(strides, shape[0], shape[-2], dilation)
    assert batch_heads is not None, "`addressable` copies such views"
    length, stride, placement = batch_heads
    steps = [step * spacing for step, spacing in zip(strides[1:], dilation, strict=False)]
    fields = {"shape": [length, *extent, shape[-1]], "strides": [stride, *steps, 1]}
    return box_fields(dtype, box, width) | fields, placement


@functools.cache
def box_fields(dtype: torch.dtype, box: Triple, width: int) -> Template:
    shared = gl.NVMMASharedLayout(min(width * dtype.itemsize, 128), 8 * dtype.itemsize, rank=5)
    block = [1, *box, width]
    return vars(TensorDescriptor(_Nowhere(dtype), block, [VECTOR_BYTES] * 4 + [1], block, shared))


def describe(fields: Template, tensor: Tensor) -> Any:
    descriptor = object.__new__(TensorDescriptor)  # The constructor would repeat what `addressable` has checked.
    descriptor.__dict__ = {**fields, "base": tensor}
    return descriptor
