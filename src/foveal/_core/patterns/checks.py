"""Validation of the arguments that patterns share."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch._subclasses import FakeTensor

from .geometry import RANK

Align = Literal["start", "end"] | None
ALIGNS: tuple[Align, ...] = (None, "start", "end")
"""A pattern's `_numbers` store `align` as its index here."""


def integer(name: str, value: Any, least: int, hint: str = "") -> int:
    if isinstance(value, (bool, torch.Tensor)) or not (isinstance(value, (int, torch.SymInt)) or _is_index(value)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    number: Any = value if isinstance(value, (int, torch.SymInt)) else operator.index(value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}{hint}")
    return number


def _is_index(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 0 and value.dtype.kind in "iu"
    return hasattr(value, "__index__") and not isinstance(value, np.bool_)


def token_shape(name: str, shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if not 1 <= len(sizes) <= RANK:
        raise ValueError(f"{name} must have 1 to {RANK} token axes, got {shape!r}")
    return tuple(integer(name, size, 0) for size in sizes)


def check_held(name: str, tensor: Any, dtypes: tuple[torch.dtype, ...], hint: str = "") -> None:
    """Of a tensor in a pattern."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got a {'nested' if tensor.is_nested else tensor.layout} one")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join([str(dtype) for dtype in dtypes])}, got {tensor.dtype}{hint}")


def check_device(name: str, tensor: torch.Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} must be on query's device {device}, got {tensor.device}")


def check_broadcast(name: str, shape: tuple[int, ...], meaning: str, full: tuple[int, ...]) -> None:
    if len(shape) > len(full) or any(n != size and n != 1 for n, size in zip(shape[::-1], full[::-1], strict=False)):
        raise ValueError(f"{name} must broadcast to {meaning}, here {full}, got shape {shape}")


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded, so that nothing may wait for the device."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def can_read(tensor: torch.Tensor) -> bool:
    """Whether the host may look at its values: it has some, `vmap` does not map it, and no CUDA graph is recorded."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        if torch._C._functorch.is_batchedtensor(tensor):
            return False
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return not (tensor.is_meta or isinstance(tensor, FakeTensor) or is_capturing(tensor.device))


def check_align(align: Align) -> None:
    if align is not None and not isinstance(align, str):
        raise TypeError(f"align must be 'start', 'end' or None, got {align!r}")
    if align not in ALIGNS:
        raise ValueError(f"align must be 'start', 'end' or None, got {align!r}")


def check_lengths(align: Align, queries: tuple[int, ...], keys: tuple[int, ...]) -> None:
    if align is None and math.prod(queries) != math.prod(keys):
        raise ValueError(
            f"align must be given when the lengths differ ({math.prod(queries)} queries, {math.prod(keys)} keys): "
            "'start' lines up the first tokens, 'end' the last ones, as a KV cache needs"
        )
