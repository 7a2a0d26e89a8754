"""Between the plain tensors of blksprs and the objects of `foveal.sparse`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _disable_current_modes

from ...ops.autograd import is_plain
from ...planning.sparse import MOST_CELLS
from ...sparse import BlockSparse, Layout
from ...sparse._checks import check_dense, check_room, check_same
from ...sparse._memory import is_selectively_checkpointed
from .checks import check_axes, check_blocks
from .memo import Memo
from .switches import switches
from .tensor import BlksprsTensor, plain

Cache = dict[Any, Any] | None
Pair = tuple[Tensor, Tensor]
LAYOUTS = Memo[Layout](1024)
_ZERO = torch.zeros((), dtype=torch.int32, device="cpu")
"""Comparing with a Python number takes twice as long."""


def layout_from(name: str, given: Any, cache: Cache = None) -> Layout:
    """A `layout_cache` holds the last layout of each name, which serves again for another tensor of equal content."""
    if is_dynamo_compiling():
        return Layout(_mask(name, given))
    if cache is None:
        return LAYOUTS.get(given) or _new_layout(name, given, None)
    if not isinstance(cache, dict):
        raise ValueError(f"layout_cache must be a dict or None, got {cache!r}")
    known = LAYOUTS.get(given)
    layout = known or _new_layout(name, given, cache.get(("foveal", name)))
    if known or is_plain():  # What a tracer or transform makes must not outlive it.
        cache["foveal", name] = layout
    return layout


def _new_layout(name: str, given: Any, layout: Layout | None) -> Layout:
    if is_selectively_checkpointed():
        with _disable_current_modes():
            return _new_layout(name, given, layout)
    mask = _mask(name, given)
    if not is_plain(mask):
        return Layout(mask)
    if layout is None or layout.device != mask.device or not torch.equal(layout.mask, mask):
        layout = Layout(mask)
        if mask.is_cuda:  # The caller knows of no tables, so cannot have another stream wait for them.
            torch.cuda.current_stream(mask.device).synchronize()
    if switches.validates or given.dtype == torch.bool or torch.equal(mask, given):
        LAYOUTS.put(given, layout)
    return layout


def _mask(name: str, given: Any) -> Tensor:
    mask = plain(given)
    check_axes(name, mask)
    return mask != 0 if mask.dtype != torch.bool and (torch.compiler.is_compiling() or not switches.validates) else mask


def _counted(name: str, given: Any, values: Tensor) -> Layout:
    """For compiled code, without waiting for the device. Blocks past the last of `values` are never listed."""
    mask, count = _mask(name, given), values.shape[0]
    check_room(tuple(mask.shape))
    torch._assert_async(mask.sum() == count, "a compressed tensor must hold as many blocks as its layout")
    return Layout._counted(mask & (mask.flatten().cumsum(0) <= count).view(mask.shape), count)


def compressed(name: str, x: Any, layout_name: str, given: Any, block: int, cache: Cache = None) -> BlockSparse:
    if is_dynamo_compiling():
        values = dense(name, x)
        layout = _counted(layout_name, given, values)
    else:
        values = x.as_subclass(Tensor) if type(x) is BlksprsTensor else x if type(x) is Tensor else dense(name, x)
        layout = (cache is None and LAYOUTS.get(given)) or layout_from(layout_name, given, cache)
    slots, _, entries, _, _ = layout._index
    if values.shape != (entries.shape[0], block, block) or values.device != entries.device:
        check_blocks(name, values, entries.shape[0], block)
        check_same("device", name, values.device, layout_name, entries.device)
    if values.layout is not torch.strided or slots.numel() * block > MOST_CELLS:
        check_dense(name, values)
        check_room(tuple(slots.shape), block)
    return BlockSparse._of(values, layout)


def published(layout: Layout, like: Tensor | None = None) -> Tensor:
    """A new tensor for the caller, bool or with the dtype of `like`. Handed back unchanged, it is known at once."""
    is_real = is_plain()
    if is_real and torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return published(layout, like)
    mask = layout._index[0].ge(_ZERO) if is_real else layout.mask
    mask = mask if like is None or like.dtype is torch.bool else mask.to(like.dtype)
    if is_real:
        LAYOUTS.put_own(mask, layout)
    return mask


def dense(name: str, x: Any, axes: int = 3) -> Tensor:
    tensor = plain(x)
    check_axes(name, tensor, axes)
    return tensor
