"""`utils.validation`: checks for the caller's own code. They pass anything while validation is disabled."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...sparse._checks import check_same
from . import checks
from .operands import Pair, layout_from
from .switches import switches
from .tensor import plain
from .values import check_binary, check_indices


def _switched(check: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(check)
    def switched(*args: Any, **kwargs: Any) -> None:
        if switches.validates:
            check(*args, **kwargs)

    return switched


def ensure_contiguous(*tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
    """One tensor for one, and otherwise a tuple."""
    results = tuple([tensor.contiguous() for tensor in tensors]) if switches.makes_contiguous else tensors
    return results[0] if len(results) == 1 else results


def validate_dimensions(*tensors: Tensor, dims: int = 3) -> None:
    for tensor in tensors:
        checks.check_axes("a tensor", tensor, dims)


def validate_contiguous(*tensors: Tensor) -> None:
    for tensor in tensors:
        if not tensor.is_contiguous():
            raise ValueError(f"a tensor must be contiguous, got shape {tuple(tensor.shape)}, strides {tensor.stride()}")


def validate_dtype_float(*tensors: Tensor) -> None:
    for tensor in tensors:
        checks.check_float("a tensor", tensor)
    validate_same_dtype(*tensors)


def validate_dtype_int(*tensors: Tensor) -> None:
    for tensor in tensors:
        checks.check_index("a tensor", tensor)


def validate_dtype_float_32(*tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.dtype != torch.float32:
            raise ValueError(f"a tensor must be float32, got {tensor.dtype}")


def validate_dtype_integral(*tensors: Tensor) -> None:
    for tensor in tensors:
        checks.check_whole("a tensor", tensor)


def validate_dtype_supported(*tensors: Tensor) -> None:
    for tensor in tensors:
        checks.check_supported("a tensor", tensor)


def validate_same_dtype(*tensors: Tensor) -> None:
    for tensor in tensors:
        check_same("dtype", "one tensor", tensors[0].dtype, "another", tensor.dtype)


def validate_binary(*tensors: Tensor) -> None:
    for tensor in tensors:
        check_binary("a tensor", plain(tensor))


def validate_indices(indices: Tensor, dim: int, target_size: Sequence[int]) -> None:
    check_indices("indices", plain(indices), dim, target_size[dim])


def validate_dimension(dim: int, dimensions: int = 3) -> int:
    """`dim`, counted from 0."""
    return checks.axis_of(dim, dimensions) if switches.validates else dim % dimensions


def validate_device(*tensors: Tensor) -> None:
    """They must share a device, which may be the CPU."""
    for tensor in tensors:
        check_same("device", "one tensor", tensors[0].device, "another", tensor.device)


def validate_sparsity_layout(*sparsity_layouts: Tensor) -> None:
    for layout in sparsity_layouts:
        layout_from("a sparsity layout", layout)


def validate_sparsity(sparsity_block_size: int, *pairs: Pair) -> None:
    """Of compressed tensors, each with its layout."""
    for values, layout in pairs:
        checks.check_blocks("a tensor", values, layout_from("a sparsity layout", layout).count, sparsity_block_size)


def validate_sparsity_dense(sparsity_block_size: int, *pairs: Pair) -> None:
    """Of dense tensors, each with its layout."""
    block = checks.integer("sparsity_block_size", sparsity_block_size, 1)
    for tensor, layout in pairs:
        checks.check_axes("a tensor", tensor)
        grid = checks.grid_of("a tensor", tensor.shape, block)
        checks.check_shape("its sparsity layout", layout_from("a sparsity layout", layout).shape, grid)


def validate_shape(tensor: Tensor, expected_shape: Sequence[int], name: str = "Tensor") -> None:
    checks.check_shape(name, tensor.shape, tuple(expected_shape))


def validate_positive_integer(value: int, name: str) -> None:
    checks.integer(name, value, 1)


def validate_positive_integer_tuple(values: Sequence[int], length: int, name: str) -> None:
    checks.integers(name, values, length, 1)


def validate_non_negative_integer(value: int, name: str) -> None:
    checks.integer(name, value, 0)


def validate_non_negative_integer_tuple(values: Sequence[int], length: int, name: str) -> None:
    checks.integers(name, values, length, 0)


def validate_divisible(value: int, divisor: int, value_name: str, divisor_name: str) -> None:
    if divisor == 0 or value % divisor != 0:
        raise ValueError(f"{value_name} must be divisible by {divisor_name}, got {value} and {divisor}")


def validators(allows_small_blocks: bool) -> dict[str, Callable[..., Any]]:
    def validate_sparsity_block_size(sparsity_block_size: int, *tensors_or_shapes: Any) -> None:
        if not allows_small_blocks:
            checks.block_size(sparsity_block_size)
        block = checks.power_of_two("sparsity_block_size", sparsity_block_size)
        for each in tensors_or_shapes:
            for size in (each.shape if isinstance(each, Tensor) else each)[-2:]:
                validate_divisible(size, block, "each of the last two sizes", "sparsity_block_size")

    every: list[Callable[..., None]] = [
        validate_binary,
        validate_contiguous,
        validate_device,
        validate_dimensions,
        validate_divisible,
        validate_dtype_float,
        validate_dtype_float_32,
        validate_dtype_int,
        validate_dtype_integral,
        validate_dtype_supported,
        validate_indices,
        validate_non_negative_integer,
        validate_non_negative_integer_tuple,
        validate_positive_integer,
        validate_positive_integer_tuple,
        validate_same_dtype,
        validate_shape,
        validate_sparsity,
        validate_sparsity_block_size,
        validate_sparsity_dense,
        validate_sparsity_layout,
    ]
    return {
        "ensure_contiguous": ensure_contiguous,
        "validate_dimension": validate_dimension,
        **{check.__name__: _switched(check) for check in every},
    }
