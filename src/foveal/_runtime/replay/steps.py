"""What a recording leaves."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

allocate = None if torch.version.hip else getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
"""Inductor's way to the current GPU's allocator, at a fraction of the host time of `torch.empty`. No mode sees it."""


class Address(int):
    """Of int32 memory, which it keeps alive. Triton launches with it sooner than with a tensor, which it looks up.

    It serves every call with the same options on its stream, so a replay may keep it.
    """

    memory: Tensor


class _Thread(threading.local):
    recorder: Any = None
    """If there is one, every launch must be passed to its `note`."""


this_thread = _Thread()


class Layout(NamedTuple):
    """A tensor without its data."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> Layout:
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)  # `allocate` refuses a `torch.Size`.


class Replay(NamedTuple):
    """Its *buffers* are numbered: first the call's tensors, and then what it allocates."""

    allocations: tuple[Layout, ...]
    launches: tuple[Callable[[Sequence[int]], None], ...]
    """Each takes the buffers' addresses."""
    results: int | tuple[int | None, ...]
    """By their places among the allocations."""
    twins: tuple[tuple[int, int], ...]
    """Buffers that were one tensor, so that a launch cannot tell which it was given."""
    residents: tuple[weakref.ref[Tensor], ...]
    """The memory behind each `Address`. The cache of plans decides how long it lives."""
    is_watched: Callable[[], Any]
    """Whether a profiler listens to Triton's launches."""
    lock: threading.Lock
    """Launches write the addresses into their parameters."""

    def run(self, addresses: list[int]) -> Any:
        """None if it does not hold for this call. Nothing has been launched then."""
        allocations, launches, results, twins, residents, is_watched, lock = self
        for first, second in twins:
            if addresses[first] != addresses[second]:
                return None
        held = []
        for resident in residents:
            if (memory := resident()) is None:
                return None
            held.append(memory)
        if is_watched():
            return None
        made = []
        for layout in allocations:
            made.append(tensor := allocate(*layout))  # type: ignore[misc]
            addresses.append(tensor.data_ptr())
        with lock:
            for launch in launches:
                launch(addresses)
        if isinstance(results, int):
            return made[results]
        return tuple([None if place is None else made[place] for place in results])
