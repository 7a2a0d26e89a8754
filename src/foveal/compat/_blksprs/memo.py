"""The `Layout` that was last made for a caller's tensor, which serves again only if the tensor still equals it.

PyTorch counts no write through `.data`, NumPy, a collective or another library's kernel, so a version proves nothing.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.patterns.checks import is_capturing
from ..._runtime import torch_compat
from ...sparse import Layout


class _Entry(NamedTuple):
    layout: Layout
    is_in_graph: bool
    """Whether the tensor was made while a CUDA graph was captured, so that the graph owns its memory."""
    reference: Any
    """To the tensor's storage, with which the entry goes. One to the tensor would make `swap_tensors` refuse it."""


def matches(layout: Layout, tensor: Tensor) -> bool:
    """Whether `tensor` holds the layout's mask. It waits for the device."""
    return tensor.device == layout.device and torch.equal(tensor, _mask_of(layout))


def _mask_of(layout: Layout) -> Tensor:
    return layout._recall("mask", lambda: layout.mask)


def _key(tensor: Tensor) -> Hashable:
    """Views that are taken anew for every call share it."""
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()


class Memo:
    """Layouts by the memory of plain tensors, for as long as that lives."""

    def __init__(self, room: int) -> None:
        self._room, self._lock = room, threading.Lock()
        self._entries: dict[Hashable, _Entry] = {}
        self._captured: dict[Hashable, tuple[Layout, Tensor | None]] = {}
        """What CUDA graphs read in every replay."""

    def get(self, tensor: Tensor, mask: Tensor) -> Layout | None:
        """The last layout of `tensor`, if it equals `mask`: the tensor itself, or where that is not 0.

        A CUDA graph cannot wait for the comparison, so its replays fail an assertion if the tensor has changed.
        """
        key = _key(tensor)
        entry = self._entries.get(key)
        if entry is None:
            return None
        layout = entry.layout
        if not is_capturing(tensor.device):
            return layout if matches(layout, mask) else None
        self._captured[key, id(layout)] = layout, None if entry.is_in_graph else tensor.detach()
        torch_compat.assert_async(
            (mask == _mask_of(layout)).all(), "a layout has changed since a CUDA graph was captured"
        )
        return layout

    def put(self, tensor: Tensor, layout: Layout) -> None:
        entries, key = self._entries, _key(tensor)
        reference = weakref.ref(tensor.untyped_storage(), lambda _: entries.pop(key, None))
        with self._lock:
            entries[key] = _Entry(layout, is_capturing(tensor.device), reference)
            if len(entries) > self._room:
                for oldest in list(entries)[: self._room // 4]:
                    entries.pop(oldest, None)
