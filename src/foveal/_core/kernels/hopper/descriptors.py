"""TMA descriptors that read boxes in place.

A descriptor has five axes, `[batch_head, x, y, z, dim]`. The first stands for batch, head and residue together: its
stride is the greatest common divisor of theirs, and a kernel steps along it by their multiples. So heads may lie
anywhere, dilation is a stride, and the hardware pads both a box that leaves its axis and a head dim short of its width.

Under `Packed` and `Lengths` a descriptor is *ragged*, so that the hardware also stops at the end of each sequence. Its
`z` has 2**30 tokens, and a box is placed so that its sequence ends there. A step along `y` is one token too, and moves
that end. One along `x` is 2**34 elements less a token, so 2**30 of them wrap round to take the excess off again.
"""

import functools
from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ...._runtime import Buffer, Descriptor
from ...._runtime.buffers import VECTOR_BYTES, NoData
from ...._runtime.expressions import all_of, gcd, is_constant, maximum, where
from ...patterns.geometry import Geometry, Triple
from ..common.operands import Strides, are_aligned, broadcast_strides, strides_of

_RAGGED, _WRAP = 2**30, 2**34
_RAGGED_END = gl.constexpr(_RAGGED)


class Placement(NamedTuple):
    """Steps along a descriptor's first axis per batch entry, residue and head."""

    batch: int
    x: int
    y: int
    z: int
    head: int


def _batch_head_axis(buffer: Buffer, strides: Strides, dilation: Triple) -> tuple[int, int, Placement]:
    """Fold batch, head and residue into a descriptor's first axis. Return its length, stride and steps."""
    residues = (stride if count > 1 else 0 for stride, count in zip(strides[1:], dilation, strict=False))
    used, counts = (strides.batch, *residues, strides.head), (buffer.shape[0], *dilation, buffer.shape[-2])
    stride = where(common := gcd(*used), common, VECTOR_BYTES)
    placement = Placement._make(0 if is_constant(each, 0) else each // stride for each in used)
    return 1 + sum(step * (count - 1) for step, count in zip(placement, counts, strict=True)), stride, placement


def _token_steps(strides: Strides, dilation: Triple) -> list[int]:
    return [step * spacing for step, spacing in zip(strides[1:], dilation, strict=False)]


def can_address(buffer: Buffer, tokens: Triple, dilation: Triple) -> bool:
    """Whether a half-precision buffer is aligned, and its layout fits the hardware's fields."""
    strides = strides_of(buffer.shape, buffer.strides, tokens)
    if strides is None or not buffer.is_aligned or not are_aligned(strides, 2):
        return False
    length, stride, _ = _batch_head_axis(buffer, strides, dilation)
    return bool(all_of(length < 2**31, maximum(stride, *_token_steps(strides, dilation)) < 2**38, strides.z < _WRAP))


def has_adjacent_heads(buffer: Buffer) -> bool:
    """Whether a head is one step along the first axis of a sequence's descriptor."""
    batch, *_, head, _ = broadcast_strides(buffer.shape, buffer.strides)
    return bool(head > 0 and batch % head == 0)


def addressable(buffer: Buffer, tokens: Triple, dilation: Triple) -> Buffer:
    """Return the buffer itself if TMA can address it, and otherwise a copy."""
    return buffer if can_address(buffer, tokens, dilation) else buffer.clone()


def all_addressable(geometry: Geometry, *buffers: Buffer) -> list[Buffer]:
    """Make the query, key and value, and perhaps the output's gradient, addressable."""
    shapes = geometry.row_shape, geometry.column_shape, geometry.column_shape, geometry.row_shape
    return [addressable(buffer, shape, geometry.dilation) for buffer, shape in zip(buffers, shapes, strict=False)]


def describe(
    buffer: Buffer,
    tokens: Triple,
    extent: Triple,
    dilation: Triple,
    box: Triple,
    width: int,
    is_ragged: bool = False,
    heads: int = 1,
) -> tuple[Descriptor, Placement]:
    """Return an addressable buffer's descriptor and placement, for the residue classes that have `extent` members.

    A box has this many `heads`, which needs `has_adjacent_heads`.
    """
    strides = strides_of(buffer.shape, buffer.strides, tokens)
    assert strides is not None, "`addressable` copies such views"
    length, stride, placement = _batch_head_axis(buffer, strides, dilation)
    shape, steps = (length, *extent, buffer.shape[-1]), (stride, *_token_steps(strides, dilation), 1)
    if is_ragged:
        shape = length, _RAGGED + 1, extent[2] + 1, _RAGGED, buffer.shape[-1]
        steps = stride, _WRAP - strides.z, strides.z, strides.z, 1
    return Descriptor(buffer, shape, steps, _form(buffer.dtype, (heads, *box, width))), placement


@gluon.jit
def box_coordinates(origin: gl.tuple, end: gl.tensor, cfg: gl.constexpr) -> tuple:
    """Return a box's `x`, `y` and `z` in a descriptor. In a ragged one, it holds no token from `end` on."""
    return (end * 0 + _RAGGED_END, end, _RAGGED_END - end + origin[2]) if cfg.varlen else origin


@functools.cache
def _form(dtype: torch.dtype, block: tuple[int, ...]) -> Any:
    shared = gl.NVMMASharedLayout(min(block[-1] * dtype.itemsize, 128), 8 * dtype.itemsize, rank=5)
    return TensorDescriptor(NoData(dtype), list(block), [VECTOR_BYTES] * 4 + [1], list(block), shared)
