"""The stream that a call runs on, and uploads that do not wait for it."""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Stream(NamedTuple):
    device: torch.device
    handle: int | None
    """None in Triton's interpreter."""
    is_capturing: bool


def current_stream(device: torch.device) -> Stream:
    """`device` must be the current device."""
    if device.index is None:
        return Stream(device, None, False)
    return Stream(device, torch._C._cuda_getCurrentRawStream(device.index), torch._C._cuda_isCurrentStreamCapturing())


@functools.cache
def _upload_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


def upload(words: NDArray[np.int32], device: torch.device) -> Tensor:
    """Copy to memory that outlives this call and is ready for every stream.

    A stream of its own spares the wait for queued work. A thread of its own keeps the memory out of the pool that
    `torch.compile`'s CUDA graphs put the calling thread's allocations in, where anything kept is reported as a leak.
    """
    if device.type != "cuda":
        return torch.from_numpy(words)

    def copy() -> Tensor:
        with torch.cuda.device(device), torch.cuda.stream(_upload_stream(device)):
            return torch.from_numpy(words).to(device)

    with ThreadPoolExecutor(1, "foveal-upload") as thread:
        return thread.submit(copy).result()
