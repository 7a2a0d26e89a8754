"""Between the plain tensors of blksprs and the objects of `foveal.sparse`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core.ops.autograd import is_plain
from ..._core.patterns.checks import is_capturing
from ..._runtime import torch_compat
from ...sparse import BlockSparse, Layout
from ...sparse._checks import check_dense, check_room, check_same
from ...sparse._index import MOST_CELLS
from ...sparse._memory import is_selectively_checkpointed
from .checks import check_axes, check_blocks, check_supported
from .memo import Memo, matches
from .switches import switches
from .tensor import BlksprsTensor, plain

Cache = dict[Any, Any] | None
Pair = tuple[Tensor, Tensor]
Seen = dict[int, Layout] | None
"""The layouts of one call so far, by the identity of their tensors, so that each is compared once."""
LAYOUTS = Memo(1024)
_ZERO = torch.zeros((), dtype=torch.int32, device="cpu")
"""Comparing with a Python number takes twice as long."""


def layout_from(name: str, given: Any, cache: Cache = None, seen: Seen = None) -> Layout:
    """A `layout_cache` holds the last layout of each name, which serves again for another tensor of equal content."""
    if torch.compiler.is_compiling():
        return Layout(_mask(name, given))
    if cache is not None and not isinstance(cache, dict):
        raise ValueError(f"layout_cache must be a dict or None, got {cache!r}")
    if is_selectively_checkpointed():
        with torch_compat.disable_dispatch_modes():
            return layout_from(name, given, cache, seen)
    layout = None if seen is None else seen.get(id(given))
    if layout is None:
        layout = _current(name, given, None if cache is None else cache.get(("foveal", name)))
    if seen is not None:
        seen[id(given)] = layout
    if cache is not None and is_plain():  # What a tracer or transform makes must not outlive it.
        cache["foveal", name] = layout
    return layout


def _current(name: str, given: Any, cached: Layout | None) -> Layout:
    """The layout that `given` holds now: the one last made for it or the cached one if it is equal, or a new one."""
    mask = _mask(name, given)
    if not is_plain(mask) or mask.layout is not torch.strided or mask.is_nested:
        return Layout(mask)
    tensor = plain(given)
    layout = LAYOUTS.get(tensor, mask)
    if layout is not None:
        return layout
    if cached is not None and not is_capturing(mask.device) and matches(cached, mask):
        layout = cached
    else:
        layout = Layout(mask)
        if mask.is_cuda:  # The caller knows of no tables, so cannot have another stream wait for them.
            torch.cuda.current_stream(mask.device).synchronize()
    LAYOUTS.put(tensor, layout)
    return layout


def _mask(name: str, given: Any) -> Tensor:
    mask = plain(given)
    check_axes(name, mask)
    if mask.dtype.is_complex:
        raise ValueError(f"{name} must hold 0 or 1 and not be complex, got {mask.dtype}")
    return mask != 0 if mask.dtype != torch.bool and (torch.compiler.is_compiling() or not switches.validates) else mask


def _counted(name: str, given: Any, values: Tensor) -> Layout:
    """For compiled code, without waiting for the device. Blocks past the last of `values` are never listed."""
    mask, count = _mask(name, given), values.shape[0]
    check_room(tuple(mask.shape))
    torch_compat.assert_async(mask.sum() == count, "a compressed tensor must hold as many blocks as its layout")
    return Layout._counted(mask & (mask.flatten().cumsum(0) <= count).view(mask.shape), count)


def compressed(
    name: str, x: Any, layout_name: str, given: Any, block: int, cache: Cache = None, seen: Seen = None
) -> BlockSparse:
    if torch.compiler.is_compiling():
        values = dense(name, x)
        layout = _counted(layout_name, given, values)
    else:
        values = x.as_subclass(Tensor) if type(x) is BlksprsTensor else x if type(x) is Tensor else dense(name, x)
        layout = layout_from(layout_name, given, cache, seen)
    slots, _, entries, _, _ = layout._index
    if values.shape != (entries.shape[0], block, block) or values.device != entries.device:
        check_blocks(name, values, entries.shape[0], block)
        check_same("device", name, values.device, layout_name, entries.device)
    if values.layout is not torch.strided or slots.numel() * block > MOST_CELLS:
        check_dense(name, values)
        check_room(tuple(slots.shape), block)
    check_supported(name, values)
    return BlockSparse._of(values, layout)


def published(layout: Layout, like: Tensor | None = None) -> Tensor:
    """A new tensor for the caller, bool or with the dtype of `like`. Handed back unchanged, it needs no new tables."""
    is_real = is_plain()
    mask = layout._index[0].ge(_ZERO) if is_real else layout.mask
    mask = mask if like is None or like.dtype is torch.bool else mask.to(like.dtype)
    if is_real:
        LAYOUTS.put(mask, layout)
    return mask


def dense(name: str, x: Any, axes: int = 3) -> Tensor:
    tensor = plain(x)
    check_axes(name, tensor, axes)
    check_supported(name, tensor)
    return tensor
