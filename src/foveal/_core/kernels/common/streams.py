"""The stream that a call runs on, and uploads that do not wait for it."""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...._runtime.replay import Address


class Stream(NamedTuple):
    device: torch.device
    handle: int | None
    """None in Triton's interpreter."""
    is_capturing: bool


def current_stream(device: torch.device) -> Stream:
    """Return the stream that launches go to. `device` must be the current device."""
    if device.index is None:
        return Stream(device, None, False)
    return Stream(device, torch._C._cuda_getCurrentRawStream(device.index), torch._C._cuda_isCurrentStreamCapturing())


def address(memory: Tensor, start: int = 0) -> Address | Tensor:
    if not memory.is_cuda:  # Triton's interpreter takes only tensors.
        return memory[start:]
    result = Address(memory.data_ptr() + 4 * start)
    result.memory = memory
    return result


@functools.cache
def _uploader(device: torch.device) -> ThreadPoolExecutor:
    def settle() -> None:
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream(device, priority=-1))

    return ThreadPoolExecutor(1, "foveal-upload", settle)


def upload(words: NDArray[np.int32], device: torch.device) -> Tensor:
    """Copy to memory that outlives this call and is ready for every stream.

    A stream of its own spares the wait for queued work. A thread of its own keeps the memory out of the pool that
    `torch.compile`'s CUDA graphs put the calling thread's allocations in, where anything kept is reported as a leak.
    """
    source = torch.from_numpy(words)
    if device.type != "cuda":
        return source
    try:
        copy = _uploader(device).submit(source.to, device)
    except RuntimeError:  # The main thread has ended, and Python starts no more work in others.
        return source.to(device)
    return copy.result()
