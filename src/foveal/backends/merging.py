"""Running `merge`'s kernels. Where one gives None, PyTorch's operations take over."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..tile._lowering.functions import KernelError
from . import _warn_once

_DEVICE = "cuda"
"""Tests set it to `cpu`, for the interpreter."""
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_MOST_BRANCHES, _WIDEST = 8, 2048  # Each count is a kernel of its own, and a program holds whole vectors.
_failures: set[tuple[torch.device, torch.dtype]] = set()


def can_serve(branches: Sequence[Tensor]) -> bool:
    """`branches` are outputs and their lses, in turn."""
    out = branches[0]
    if out.device.type != _DEVICE or out.dtype not in _DTYPES or (out.device, out.dtype) in _failures:
        return False
    is_small = len(branches) <= 2 * _MOST_BRANCHES and out.shape[-1] <= _WIDEST
    return is_small and out.numel() > 0 and all(lse.dtype == torch.float32 for lse in branches[1::2])


def forward(branches: Sequence[Tensor]) -> tuple[Tensor, Tensor] | None:
    return _run("forward", branches)


def backward(branches: Sequence[Tensor], *incoming: Tensor) -> list[Tensor] | None:
    return _run("backward", branches, *incoming)


@functools.cache
def _kernels() -> Any:
    return importlib.import_module(".gpu.merging", __package__)


def _run(name: str, branches: Sequence[Tensor], *incoming: Tensor) -> Any:
    try:
        return getattr(_kernels(), name)(branches, *incoming)
    except (ImportError, KernelError) as error:
        _failures.add((branches[0].device, branches[0].dtype))
        _warn_once("tile", f"cannot run merge ({str(error).partition(chr(10))[0]})")
        return None
