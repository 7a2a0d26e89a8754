"""Checks of the arguments that several patterns take."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch

from ..._runtime.lifetimes import is_capturing
from ..._runtime.torch_compat import FakeTensor, is_batched_by_vmap, is_transform_wrapper, unwrap_transform
from .geometry import RANK

Align = Literal["start", "end"] | None
ALIGNS: tuple[Align, ...] = (None, "start", "end")
"""A pattern's `_numbers` store `align` as its index here."""


def integer(name: str, value: Any, least: int, hint: str = "") -> int:
    """Return `value` as an int or a symbolic int. Raise if it is no integer, or is less than `least`."""
    if isinstance(value, (bool, torch.Tensor)) or not (isinstance(value, (int, torch.SymInt)) or _is_index(value)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    number: Any = value if isinstance(value, (int, torch.SymInt)) else operator.index(value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}{hint}")
    return number


def _is_index(value: Any) -> bool:
    """Return whether `value` is an integer scalar of another type, such as NumPy's."""
    if isinstance(value, np.ndarray):
        return value.ndim == 0 and value.dtype.kind in "iu"
    return hasattr(value, "__index__") and not isinstance(value, np.bool_)


def token_shape(name: str, shape: int | Sequence[int]) -> tuple[int, ...]:
    """Check the sizes of one to three token axes, and return them as a tuple."""
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if not 1 <= len(sizes) <= RANK:
        raise ValueError(f"{name} must have 1 to {RANK} token axes, got {shape!r}")
    return tuple(integer(name, size, 0) for size in sizes)


def check_held(name: str, tensor: Any, dtypes: tuple[torch.dtype, ...], hint: str = "") -> None:
    """Raise unless a pattern's argument is a dense tensor with one of these dtypes."""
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
    """Raise unless `shape` broadcasts to `full`, whose axes `meaning` names for the message."""
    if len(shape) > len(full) or any(n != size and n != 1 for n, size in zip(shape[::-1], full[::-1], strict=False)):
        raise ValueError(f"{name} must broadcast to {meaning}, here {full}, got shape {shape}")


def can_read(tensor: torch.Tensor) -> bool:
    """Return whether the host may read the tensor: it has data, `vmap` does not map it, and no graph is captured."""
    while is_transform_wrapper(tensor):
        if is_batched_by_vmap(tensor):
            return False
        tensor = unwrap_transform(tensor)
    return not (tensor.is_meta or isinstance(tensor, FakeTensor) or is_capturing(tensor.device))


def check_align(align: Align) -> None:
    if align is not None and not isinstance(align, str):
        raise TypeError(f"align must be 'start', 'end' or None, got {align!r}")
    if align not in ALIGNS:
        raise ValueError(f"align must be 'start', 'end' or None, got {align!r}")


def check_lengths(align: Align, queries: tuple[int, ...], keys: tuple[int, ...]) -> None:
    """Raise if there are not as many queries as keys, and `align` does not say how they line up."""
    if align is None and math.prod(queries) != math.prod(keys):
        raise ValueError(
            f"align must be given when the lengths differ ({math.prod(queries)} queries, {math.prod(keys)} keys): "
            "'start' lines up the first tokens, 'end' the last ones, as a KV cache needs"
        )
