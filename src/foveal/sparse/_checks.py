"""Validation that the package shares. Sizes may be symbolic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.patterns.checks import integer
from ._index import MOST_CELLS

Shape = tuple[int, ...]
FORMAT = 1
"""The version of what `torch.save` stores."""
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_BLOCK_SIZES = tuple([1 << power for power in range(4, 16)])
_CELL_BYTES, _BLOCK_BYTES = 14, 28
"""The peak while tables are made, for each block of the grid and each present one."""


def check_dense(name: str, tensor: Any, least_axes: int = 0) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.is_nested or tensor.layout != torch.strided or tensor.is_quantized:
        kind = "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else tensor.layout
        raise TypeError(f"{name} must be a dense tensor, got a {kind} one")
    if tensor.ndim < least_axes:
        raise ValueError(f"{name} must have {least_axes} or more dimensions, got shape {tuple(tensor.shape)}")


def check_float(name: str, dtype: torch.dtype) -> None:
    if dtype not in _FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {dtype}")


def check_same(what: str, first_name: str, first: Any, second_name: str, second: Any) -> None:
    if first != second:
        raise ValueError(f"{first_name} and {second_name} must have the same {what}, got {first} and {second}")


def check_alike(first_name: str, first: Tensor, second_name: str, second: Tensor) -> None:
    check_same("device", first_name, first.device, second_name, second.device)
    check_same("dtype", first_name, first.dtype, second_name, second.dtype)


def check_room(grid: Shape, block: int = 1) -> None:
    """Whether int32 can number the blocks of a layout, and the elements along its sides."""
    if math.prod(grid[:-2]) * max(grid[-2], 1) * max(grid[-1], 1) > MOST_CELLS:
        raise ValueError(f"a layout has room for at most {MOST_CELLS} blocks, got shape {grid}")
    if max(grid[-2], grid[-1]) * block > MOST_CELLS:
        raise ValueError(f"a side has at most {MOST_CELLS} elements, got a layout of shape {grid} in blocks of {block}")


def reserve(grid: Shape, device: torch.device, blocks: int = 0, block_bytes: int = 0) -> None:
    """Refuses a layout, with `blocks` blocks of values, that memory cannot hold, before any of it is written.

    Its tables are made in many steps, which would fill the host's memory before one failed. One request for all of it
    fails at once, and costs nothing otherwise, since no page is touched. A GPU's allocations fail at once anyway.
    """
    if device.type != "cpu" or torch.compiler.is_compiling():
        return
    size = math.prod(grid) * _CELL_BYTES + blocks * (_BLOCK_BYTES + block_bytes)
    if type(size) is not int or size < 2**26:  # It is symbolic, or too small to matter.
        return
    try:
        torch.UntypedStorage(min(size, 2**62), device=device)
    except RuntimeError:
        raise ValueError(f"a layout of shape {grid} needs {size / 1e9:.1f} GB, which cannot be allocated") from None


def checked_block_size(size: Any, name: str = "block_size") -> int:
    number = size if type(size) is int else integer(name, size, 0)
    for allowed in _BLOCK_SIZES:  # Also settles a symbolic size.
        if number == allowed:
            return allowed
    raise ValueError(f"{name} must be a power of 2, at least 16 and at most {_BLOCK_SIZES[-1]}, got {number}")


def grid_of(name: str, shape: Sequence[int], block: int) -> Shape:
    """The shape of a layout for a dense shape."""
    if shape[-2] % block != 0 or shape[-1] % block != 0:
        raise ValueError(f"the last two sizes of {name} must be divisible by block_size {block}, got {tuple(shape)}")
    grid = *shape[:-2], shape[-2] // block, shape[-1] // block
    check_room(grid, block)
    return grid


def block_size_for(name: str, grid: Shape, rows: int, columns: int, *, what: str = "a result") -> int:
    """The one with which a layout of shape `grid` covers a matrix."""
    for size in _BLOCK_SIZES:
        if grid[-2] * size == rows and grid[-1] * size == columns:
            check_room(grid, size)
            return size
    raise ValueError(
        f"{name} of shape {grid} does not cut {what} of {rows} by {columns} into square blocks "
        "whose size is a power of 2 and at least 16"
    )


def broadcast(first_name: str, first: Shape, second_name: str, second: Shape) -> Shape:
    """Of batch shapes. PyTorch's function takes as long as a launch."""
    if len(first) == len(second) and first == second:
        return first
    length, sizes = max(len(first), len(second)), []
    for one, other in zip(padded(first, length), padded(second, length), strict=True):
        if one != other and one != 1 and other != 1:
            raise ValueError(
                f"the batch shapes of {first_name} and {second_name} must broadcast, got {first} and {second}"
            )
        sizes.append(other if one == 1 else one)
    return tuple(sizes)


def padded(shape: Shape, length: int) -> Shape:
    return (1,) * (length - len(shape)) + shape


def fits(shape: Shape, full: Shape) -> bool:
    """Whether it broadcasts to `full`."""
    return len(shape) <= len(full) and all(n == m or n == 1 for n, m in zip(shape[::-1], full[::-1], strict=False))


def is_same(first: Shape, second: Shape) -> bool:
    return len(first) == len(second) and first == second


def negative_dim(dim: Any, ndim: int) -> int:
    if type(dim) is not int:
        dim = integer("dim", dim, -ndim)
    if not -ndim <= dim < ndim:
        raise ValueError(f"dim must be from {-ndim} to {ndim - 1} for {ndim} dimensions, got {dim}")
    return dim - ndim if dim >= 0 else dim


def check_format(state: Any, kind: str) -> None:
    version = state.get("version") if isinstance(state, dict) else None
    if version != FORMAT:
        raise ValueError(f"a saved {kind} has format version {version}, and this foveal reads {FORMAT}: upgrade it")
