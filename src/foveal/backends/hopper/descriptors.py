"""TMA descriptors that read boxes in place.

A descriptor has five axes, `[slab, x, y, z, dim]`. The first stands for batch, head and residue together: its stride
is the greatest common divisor of theirs, and a kernel steps along it by their multiples. So heads may lie anywhere,
dilation is a stride, and the hardware pads both a box that leaves its axis and a head dim short of the box's width.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ...patterns.geometry import Triple
from ..gpu.operands import VECTOR_BYTES, Operand, Strides, operand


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


@functools.lru_cache(maxsize=4096)
def _slab_axis(strides: Strides, batch: int, heads: int, dilation: Triple) -> tuple[int, int, Placement] | None:
    """The first axis's length and stride, and the steps along it, unless the hardware's fields are too narrow."""
    counts = (batch, *dilation, heads)
    used = [stride if count > 1 else 0 for stride, count in zip(strides, counts, strict=False)]
    stride = math.gcd(*used) or VECTOR_BYTES
    placement = Placement._make(each // stride for each in used)
    length = 1 + sum(step * (count - 1) for step, count in zip(placement, counts, strict=True))
    widest = max(stride, *(step * spacing for step, spacing in zip(strides[1:], dilation, strict=False)))
    return (length, stride, placement) if length < 2**31 and widest < 2**38 else None


def addressable(tensor: Tensor, tokens: Triple, dilation: Triple) -> Operand:
    """The tensor itself if TMA can address it, otherwise a copy."""
    view = operand(tensor, tokens)
    if view.is_aligned and _slab_axis(view.strides, tensor.shape[0], tensor.shape[-2], dilation):
        return view
    return operand(view.data.clone(memory_format=torch.contiguous_format), tokens)


@functools.lru_cache(maxsize=4096)
def _template(
    shape: torch.Size, dtype: torch.dtype, strides: Strides, extent: Triple, dilation: Triple, box: Triple, width: int
) -> tuple[dict[str, Any], Placement]:
    slabs = _slab_axis(strides, shape[0], shape[-2], dilation)
    assert slabs is not None, "`addressable` copies such views"
    length, stride, placement = slabs
    steps = [step * spacing for step, spacing in zip(strides[1:], dilation, strict=False)]
    block = [1, *box, width]
    descriptor = TensorDescriptor(
        _Nowhere(dtype), [length, *extent, shape[-1]], [stride, *steps, 1], block, _layout(dtype, width)
    )
    return vars(descriptor), placement


@functools.cache
def _layout(dtype: torch.dtype, width: int) -> Any:
    return gl.NVMMASharedLayout(min(width * dtype.itemsize, 128), 8 * dtype.itemsize, rank=5)


def describe(view: Operand, extent: Triple, dilation: Triple, box: Triple, width: int) -> tuple[Any, Placement]:
    """A descriptor of the residue classes that have `extent` members, and its placement."""
    data = view.data
    fields, placement = _template(data.shape, data.dtype, view.strides, extent, dilation, box, width)
    descriptor = object.__new__(TensorDescriptor)  # The constructor would repeat the checks that the template passed.
    descriptor.__dict__.update(fields)
    descriptor.base = data
    return descriptor, placement
