"""Repeating a call without gradients by launching what an earlier one with the same layouts launched.

A model's layers and a drop-in's decoding steps wait for the host, and translating and checking take most of its time.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.buffers import VECTOR_BYTES
from ..._runtime.cache import PlanCache
from ..._runtime.calls import switches
from ..._runtime.recording import Recording, record
from ..._runtime.torch_compat import any_requires_grad, is_any_autocast_enabled
from .autograd import are_plain_tensors, is_intercepted

_BOUNDS_CHECK = "check_bounds_kernel"
_NO_RECORDING = Recording((), 0)
_recordings: PlanCache[Recording] = PlanCache(most_entries=1024)


def _is_on_gpu(tensor: Tensor) -> bool:
    """Elsewhere the host checks the tensors' values, which a repeat would skip."""
    return tensor.is_cuda


def can_repeat(tensors: Sequence[Any]) -> bool:
    """Whether these are a GPU's plain tensors, and neither autograd nor a tracer needs to see a call on them."""
    if is_intercepted() or not are_plain_tensors(tensors) or not _is_on_gpu(tensors[0]):
        return False
    return not (torch.is_grad_enabled() and any_requires_grad(*tensors))


def repeat(
    call: Callable[[], Tensor], options: Hashable, tensors: Sequence[Tensor], has_valid_bounds: bool = False
) -> Tensor:
    """Return `call()`, whose tensors passed `can_repeat`. Their layouts and `options` must settle all that it does.

    Only its kernels may have an effect. `has_valid_bounds` spares repeats the launch that checks offsets or lengths.
    """
    key: list[Any] = [options, switches(), is_any_autocast_enabled() and _autocast()]
    addresses = []
    for tensor in tensors:
        address = 0 if tensor.is_nested else tensor.data_ptr()
        if address % VECTOR_BYTES or not address:
            return call()
        addresses.append(address)
        key += tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device()
    recording = _recordings.get(signature := tuple(key))
    if recording is not None and recording is not _NO_RECORDING:
        return recording.play(tensors, addresses)
    if recording is _NO_RECORDING or len(set(addresses)) < len(addresses):
        return call()
    result, recording = record(call, tensors)
    if recording is not None and has_valid_bounds:
        recording = recording.without(_BOUNDS_CHECK)
    _recordings.put(signature, _NO_RECORDING if recording is None else recording)
    return result


def _autocast() -> torch.dtype | None:
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None
