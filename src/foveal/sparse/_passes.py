"""Choosing a backend for an operation on block-sparse matrices, and running it. Calls have been validated.

A backend has a function for each operation, whose first argument is the result: a `Matrix` with new memory and at
least one element, all of which it writes. `portable` leaves out those that are one broadcasting call of PyTorch's.
"""

from __future__ import annotations

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch._subclasses import FakeTensor

from .._core.dispatch import _warn_once
from .._core.kernels.support import cannot_run_portable
from .._core.planning.problem import Hardware
from .._errors import CompileError
from ._index import Matrix, check_blocks, check_range
from ._kernels import eager

_named: str | None = None
"""Tests set it to a backend's name. `portable` then also takes CPU tensors, and raises where it would give way."""
_SUMMED = (torch.float16, torch.bfloat16, torch.float32)


@functools.lru_cache(maxsize=1024)
def choose(operation: str, device: torch.device, dtype: torch.dtype, named: str | None) -> ModuleType:
    hardware = Hardware.of(device)
    if named == "eager" or (named is None and hardware is None) or cannot_run_portable(device, hardware):
        return eager
    if dtype.is_complex or (dtype not in _SUMMED and operation != "move"):
        return eager
    try:
        portable = importlib.import_module("._kernels.portable", __package__)
    except (ImportError, AttributeError) as error:  # No Triton, or one whose names have moved.
        if named is not None:
            raise
        _warn_once("portable", f"cannot be imported ({error})")
        return eager
    return portable if operation in portable.__all__ else eager


def _check(operation: str, out: Matrix, *arguments: Any) -> None:
    """For what gets past the public functions: values that came through a pytree, and tangents of another dtype."""
    if operation in ("take", "pool"):
        source, route = arguments
        check_blocks(source.data, len(route.sources) if operation == "pool" else len(route.starts) - 1)
    elif operation == "outer" and arguments[0] is not None:
        Matrix(arguments[0], out.index).check()
    for matrix in arguments:
        if isinstance(matrix, Matrix):
            matrix.check()
            if matrix.data.dtype != out.data.dtype and operation in ("product", "softmax_backward"):
                raise ValueError(f"operands must have one dtype, got {out.data.dtype} and {matrix.data.dtype}")


def run(operation: str, out: Matrix, *arguments: Any) -> torch.Tensor:
    """Fill `out`, unless it is fake, and return its data."""
    data = out.data
    if type(data) is FakeTensor or data.is_meta:
        return data
    _check(operation, out, *arguments)
    if data.numel() == 0:
        if operation == "scatter_sum" and arguments[2].checks:  # It has indices even so.
            check_range(arguments[1].data, arguments[2].size)
        return data
    device = data.device
    if data.is_cuda and device.index != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return run(operation, out, *arguments)
    must_repeat = operation == "scatter_sum" and torch.are_deterministic_algorithms_enabled()
    try:
        getattr(eager if must_repeat else choose(operation, device, data.dtype, _named), operation)(out, *arguments)
    except CompileError as error:
        if _named is not None:
            raise
        _warn_once("portable", str(error))
        getattr(eager, operation)(out, *arguments)
    return data
