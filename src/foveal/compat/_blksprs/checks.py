"""Checks that no switch turns off. blksprs raises `ValueError` for them, and callers match parts of its words."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core.patterns import checks
from ..._runtime import torch_compat
from ...sparse._checks import Shape, check_dense, checked_block_size
from .switches import generation

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)
INTEGERS = (torch.int8, torch.uint8, torch.int16, *INDICES)
SUPPORTED = frozenset([*FLOATS, *INTEGERS, torch.bool])
"""The dtypes that 2.6 takes at all."""
SMALLEST = 16
"""The smallest block size of `foveal.sparse`, and of blksprs 2."""


class WrongType(TypeError, ValueError):
    """2.6 raises `TypeError` for an argument of the wrong type, and the older generations `ValueError` if anything."""


def integer(name: str, value: Any, least: int = -(2**63)) -> int:
    if type(value) is int and value >= least:
        return value
    try:
        return checks.integer(name, value, least)
    except TypeError as error:
        raise WrongType(str(error)) from None


def integers(name: str, values: Any, length: int, least: int) -> Shape:
    if not isinstance(values, (tuple, list)) or len(values) != length:
        raise ValueError(f"{name} must be {length} integers, got {values!r}")
    return tuple([integer(name, value, least) for value in values])


def power_of_two(name: str, value: Any) -> int:
    number = integer(name, value)
    if number < 1 or number & (number - 1):
        raise ValueError(f"{name} must be a power of 2, got {number}")
    return number


def block_size(size: Any, name: str = "sparsity_block_size") -> int:
    return checked_block_size(size if type(size) is int else integer(name, size), name)


def check_flag(name: str, flag: Any) -> None:
    if flag not in (False, True):
        raise ValueError(f"{name} must be a bool, got {flag!r}")


def check_axes(name: str, tensor: Any, count: int = 3) -> None:
    if not isinstance(tensor, Tensor):
        check_dense(name, tensor)
    if tensor.ndim != count:
        raise ValueError(f"{name} must have {count} dimensions, got shape {tuple(tensor.shape)}")


def check_supported(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in SUPPORTED and generation.is_newest:
        raise ValueError(
            f"{name}'s dtype is not supported: it must be bool, uint8, a signed integer or a float of 16 to 64 bits, "
            f"got {tensor.dtype}"
        )


def check_float(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in FLOATS:
        raise ValueError(f"{name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}")


def check_index(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in INDICES:
        raise ValueError(f"{name} must be int32 or int64, got {tensor.dtype}")


def check_whole(name: str, tensor: Tensor) -> None:
    if tensor.dtype.is_floating_point or tensor.dtype.is_complex or tensor.dtype == torch.bool:
        raise WrongType(f"{name} must hold integers, got {tensor.dtype}")


def check_shape(name: str, shape: Any, expected: Shape) -> None:
    if shape != expected:
        raise ValueError(f"{name} must have shape {tuple(expected)}, got {tuple(shape)}")


def check_output(name: str, shape: Any, expected: Shape) -> None:
    if shape != expected:
        raise ValueError(f"Output sparsity layout shape must be {tuple(expected)}, but {name} has {tuple(shape)}")


def check_blocks(name: str, values: Any, count: int, block: int) -> None:
    check_axes(name, values)
    if torch.compiler.is_compiling():  # Either count may be one that only the device knows.
        torch_compat.check_symbolic(values.shape[0] == count)
    if values.shape != (count, block, block):
        raise ValueError(
            f"{name} must hold its layout's {count} blocks of {block} by {block}, got shape {tuple(values.shape)}"
        )


def grid_of(name: str, shape: Any, block: int) -> Shape:
    """Of a dense `[batch, rows, columns]`."""
    batch, rows, columns = shape
    if rows % block != 0 or columns % block != 0:
        raise ValueError(
            f"the last two sizes of {name} must be divisible by the block size {block}, got shape {tuple(shape)}"
        )
    return batch, rows // block, columns // block


def axis_of(dim: Any, dimensions: int = 3) -> int:
    """From 0. Before 2.6, any `dim` wraps around."""
    axis = integer("dim", dim)
    if generation.is_newest and not -dimensions <= axis < dimensions:
        raise IndexError(f"dim must be from {-dimensions} to {dimensions - 1}, got {axis}, which is out of range")
    return axis % dimensions
