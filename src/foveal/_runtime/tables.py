"""Constant integer tables, such as a plan's, in device memory that every stream and CUDA graph may read."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from .lifetimes import hold_for_graph, is_capturing

_ALIGNMENT = 4  # In int32.


class Tables:
    """Arrays of int32 in one allocation, each on a multiple of 16 bytes. Their device copies live as long as it."""

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        *self.starts, total = 0, *itertools.accumulate(-(-array.size // _ALIGNMENT) * _ALIGNMENT for array in arrays)
        self.words = np.zeros(total, np.int32)
        self.arrays = [self.words[at : at + a.size].reshape(a.shape) for a, at in zip(arrays, self.starts, strict=True)]
        for target, array in zip(self.arrays, arrays, strict=True):
            target[...] = array
        self._copies: dict[torch.device, Tensor] = {}

    def on(self, device: torch.device) -> Tensor:
        """Return the words on a device, ready for its current stream."""
        copy = self._copies.get(device)
        if is_capturing(device):  # A captured upload happens only when its graph is replayed, and so is not kept.
            return to_device(self.words, device) if copy is None else copy
        if copy is None:
            copy = self._copies.setdefault(device, upload(self.words, device))
        if copy.is_cuda:
            copy.record_stream(torch.cuda.current_stream(device))
        return copy


_made: WeakValueDictionary[Hashable, Tables] = WeakValueDictionary()


def make_tables(make: Callable[..., Sequence[np.ndarray]], *arguments: Hashable) -> Tables:
    """Return `make(*arguments)` as tables. Plans that ask for the same ones share them."""
    tables = _made.get((make, arguments))
    if tables is None:
        tables = _made[make, arguments] = Tables(make(*arguments))
    return tables


_counters: dict[tuple[torch.device, int], Tensor] = {}


def counter_on(device: torch.device, stream: int) -> Tensor:
    """Return the stream's tile counter, or a new one for a captured call, since a graph may replay on any stream."""
    if is_capturing(device):
        return torch.zeros(1, dtype=torch.int32, device=device)
    if (device, stream) not in _counters:
        _counters.setdefault((device, stream), upload(np.zeros(1, np.int32), device))
    return _counters[device, stream]


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array on the current stream, without waiting for it.

    A CUDA graph repeats the copy at every replay, so it gets a pinned source of its own.
    """
    source = torch.from_numpy(array)
    if is_capturing(device):
        source = source.pin_memory()
        hold_for_graph(source)
    return source.to(device, non_blocking=device.type == "cuda")


def _copy_and_wait(array: np.ndarray, device: torch.device) -> Tensor:
    copy = to_device(array, device)
    torch.cuda.current_stream(device).record_event().synchronize()
    return copy


@functools.cache
def _uploader(device: torch.device) -> ThreadPoolExecutor:
    def start() -> None:
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream(device, priority=-1))

    return ThreadPoolExecutor(1, "foveal-upload", start)


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to memory that outlives this call and is ready for every stream.

    A stream of its own spares the wait for queued work. A thread of its own keeps the memory out of the pool that
    `torch.compile`'s CUDA graphs put the calling thread's allocations in, where anything kept is reported as a leak.
    """
    if device.type != "cuda":
        return torch.from_numpy(array)
    try:
        copy = _uploader(device).submit(_copy_and_wait, array, device)
    except RuntimeError:  # The main thread has ended, and Python starts no more work in others.
        return _copy_and_wait(array, device)
    return copy.result()
