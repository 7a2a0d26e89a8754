"""Keeping foveal's own device memory alive for as long as a stream or a CUDA graph may read it."""

from __future__ import annotations

import ctypes
import gc
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import cuda
from .torch_compat import current_raw_stream, view_base

_NO_DESTRUCTOR_SYNC = _MOVE_REFERENCE = 1


class _Held(NamedTuple):
    """What one graph reads."""

    destroyed: ctypes.c_int64
    """The driver writes to it once the graph is deleted and its last replay has ended."""
    objects: dict[int, tuple[object, Callable[[], None] | None]]


_graphs: dict[int, _Held] = {}
"""By the number of the capture."""
_streams_of: dict[int, set[int]] = {}
"""By the `id` of each live tensor that foveal owns, the streams that the allocator knows it to be read on."""


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded, so that nothing may wait for the device."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def hold_for_graph(held: object, on_release: Callable[[], None] | None = None) -> None:
    """Keep an object alive until the graph that the current stream is capturing is gone. On AMD that is for good."""
    number, graph = (0, None) if torch.version.hip else cuda.current_capture(torch.cuda.current_stream().cuda_stream)
    if number not in _graphs:
        release_finished()
        _graphs[number] = _Held(ctypes.c_int64(), {})
        if graph is not None:
            _watch(graph, _graphs[number].destroyed)
    _graphs[number].objects[id(held)] = held, on_release


def _watch(graph: ctypes.c_void_p, destroyed: ctypes.c_int64) -> None:
    """Give the graph a user object whose destructor marks `destroyed`.

    The driver calls it on a thread of its own, where neither Python nor CUDA may run. libc's `time` writes a number
    that is not 0 through its one argument. The flag is never freed, as graphs outlive the interpreter's modules.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(destroyed))
    user_object, mark = ctypes.c_void_p(), ctypes.CDLL(None).time
    cuda.call("cuUserObjectCreate", ctypes.byref(user_object), ctypes.byref(destroyed), mark, 1, _NO_DESTRUCTOR_SYNC)
    cuda.call("cuGraphRetainUserObject", graph, user_object, 1, _MOVE_REFERENCE)
    if _after_collection not in gc.callbacks:
        gc.callbacks.append(_after_collection)


def release_finished() -> None:
    """Let go of what deleted graphs held."""
    for number, held in list(_graphs.items()):
        if held.destroyed.value and _graphs.pop(number, None) is held:
            for _, on_release in held.objects.values():
                if on_release is not None:
                    on_release()


def _after_collection(phase: str, info: dict[str, Any]) -> None:
    if phase == "stop" and info["generation"] > 0:
        release_finished()


def own(tensors: Iterable[object]) -> None:
    """Declare that users cannot see these tensors, and so cannot keep them alive for other streams and for graphs."""
    for tensor in tensors:
        if isinstance(tensor, Tensor) and tensor.is_cuda and not is_capturing(tensor.device):  # Or its graph owns it.
            if id(tensor) not in _streams_of:
                _streams_of[id(tensor)] = set()
                weakref.finalize(tensor, _streams_of.pop, id(tensor), None).atexit = False
            if current_raw_stream(tensor.get_device()):  # So that a caller on the default stream may skip `use`.
                tensor.record_stream(torch.cuda.default_stream(tensor.device))


def use(tensors: Iterable[object]) -> None:
    """Declare that the current stream is about to read these tensors. Those that foveal does not own are left alone."""
    for view in tensors:
        if not (isinstance(view, Tensor) and view.is_cuda):
            continue
        tensor = view if id(view) in _streams_of or (base := view_base(view)) is None else base
        if (streams := _streams_of.get(id(tensor))) is not None:
            if is_capturing(tensor.device):
                hold_for_graph(tensor)
            elif (stream := current_raw_stream(tensor.get_device())) not in streams:
                tensor.record_stream(torch.cuda.current_stream(tensor.device))
                streams.add(stream)
