"""Validation of the arguments that patterns share."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .geometry import RANK


def integer(name: str, value: Any, least: int, hint: str = "") -> int:
    if isinstance(value, (bool, torch.Tensor)) or not (isinstance(value, (int, torch.SymInt)) or _indexes(value)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    number: Any = value if isinstance(value, (int, torch.SymInt)) else operator.index(value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}{hint}")
    return number


def _indexes(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 0 and value.dtype.kind in "iu"
    return hasattr(value, "__index__") and not isinstance(value, np.bool_)


def token_shape(name: str, shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if not 1 <= len(sizes) <= RANK:
        raise ValueError(f"{name} must have 1 to {RANK} token axes, got {shape!r}")
    return tuple(integer(name, size, 0) for size in sizes)
