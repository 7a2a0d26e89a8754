"""What has been worked out from a caller's tensor, for as long as that lives and does not change."""

from __future__ import annotations

import threading
import weakref
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ...ops.autograd import is_plain
from ...patterns.checks import is_capturing
from .switches import switches
from .tensor import plain

T = TypeVar("T")


def is_counted(tensor: Tensor) -> bool:
    """PyTorch counts no writes to an inference tensor, nor NumPy's to memory that they share."""
    return not tensor.is_inference() and (not tensor.is_cpu or tensor.untyped_storage().resizable())


class Memo(Generic[T]):
    """By a tensor's identity and version, or where writes are not counted, its content. Not for compiled code."""

    def __init__(self, room: int) -> None:
        self._room, self._lock = room, threading.Lock()
        self._entries: dict[int, tuple[T, Any, int, bool, Any]] = {}
        """The value, the version or copy, the address, whether on a GPU, and the reference that removes the entry."""
        self._captured: dict[int, T] = {}

    def get(self, tensor: Any) -> T | None:
        entry = self._entries.get(id(tensor))
        if entry is None:
            return None
        value, mark, address, is_cuda, reference = entry
        if reference() is not tensor or tensor.data_ptr() != address:
            return None
        is_captured = is_cuda and torch.cuda.is_current_stream_capturing()
        if not (tensor._version == mark if type(mark) is int else is_captured or torch.equal(tensor, mark)):
            return None
        if is_captured:  # The graph reads its tables in every replay.
            self._captured[id(value)] = value
        return value

    def put(self, tensor: Tensor, value: T) -> None:
        data = plain(tensor)
        if is_plain(data):
            self.put_own(tensor, value, data._version if is_counted(data) else data.detach().clone())

    def put_own(self, tensor: Tensor, value: T, mark: Any = 0) -> None:
        """For a plain tensor that has just been made outside inference mode."""
        entries, key = self._entries, id(tensor)
        entry = value, mark, tensor.data_ptr(), tensor.is_cuda, weakref.ref(tensor, lambda _: entries.pop(key, None))
        with self._lock:
            entries[key] = entry
            if len(entries) > self._room:
                for oldest in list(entries)[: self._room // 4]:
                    entries.pop(oldest, None)


_EXTREMES = Memo[tuple[int, int]](1024)


def outlier(tensor: Tensor, highest: int) -> int | None:
    """A value that is not from 0 to `highest`. None too if validation is off, or where the host cannot look."""
    if torch.compiler.is_compiling() or not switches.validates:
        return None
    with torch._C.DisableTorchFunctionSubclass():
        extremes = _EXTREMES.get(tensor)
    if extremes is None:
        data = plain(tensor)
        if not is_plain(data) or is_capturing(data.device) or data.numel() == 0:
            return None
        low, high = torch.stack(data.aminmax()).tolist()
        extremes = low, high
        if is_counted(data):  # Comparing with a copy would save nothing.
            _EXTREMES.put(tensor, extremes)
    return extremes[0] if extremes[0] < 0 else extremes[1] if extremes[1] > highest else None
