"""Running memory-bound kernels in the tile language, for which PyTorch's operations can stand in."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from .._runtime.replay import replayed
from ..tile._lowering.functions import KernelError
from .dispatch import _warn_once

_DEVICE = "cuda"
"""Tests set it to `cpu`, for the interpreter."""
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_failures: set[tuple[str, torch.device, torch.dtype]] = set()


def can_serve(module: str, first: Tensor) -> bool:
    """Whether this module of `gpu` takes tensors like the `first` of a call."""
    is_known = first.device.type == _DEVICE and first.dtype in _DTYPES
    return is_known and first.numel() > 0 and (module, first.device, first.dtype) not in _failures


@functools.cache
def _kernels(module: str) -> Any:
    return importlib.import_module(
        {"merging": ".kernels.common.merging", "embedding": ".._morphology.kernels.embedding"}[module], __package__
    )


def run(module: str, function: str, first: Tensor, *arguments: Any) -> Any:
    """`function(*arguments)`, or None if its kernel does not compile."""
    try:
        return replayed(getattr(_kernels(module), function), *arguments)
    except (ImportError, KernelError) as error:
        _failures.add((module, first.device, first.dtype))
        _warn_once("tile", f"cannot run the kernels for {module} ({str(error).partition(chr(10))[0]})")
        return None
