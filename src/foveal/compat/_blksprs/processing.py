"""`utils`: PyTorch's layers on compressed tensors, and the batch axes of dense ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from ... import sparse
from ..._runtime import torch_compat
from ...sparse import _autograd as ops
from ...sparse._checks import check_dense, check_same
from ...sparse._conversion import flat
from ...sparse._rows import _stacked
from .checks import block_size, check_axes, check_float, check_shape
from .operands import Cache, Pair, compressed, dense, published
from .switches import generation
from .tensor import plain, wrap

Function = Callable[[Tensor], Tensor]
_IGNORING_INPUT = SpectralNorm, WeightNorm, BasePruningMethod
"""PyTorch's hooks that compute a layer's weight or bias when it is called."""


def do_shape_blocksparse(x: Tensor) -> tuple[Tensor, torch.Size]:
    """Contiguous and with one batch axis, and the shape that it had."""
    check_dense("x", x, 2)
    return flat(x.contiguous()), x.shape


def undo_shape_blocksparse(x: Tensor, shape: Sequence[int]) -> Tensor:
    """With the batch axes of `shape`."""
    check_dense("x", x, 2)
    if len(shape) < 2:
        raise ValueError(f"shape must have at least 2 dimensions, got {tuple(shape)}")
    if generation.is_newest:
        check_axes("x", x)
        check_same("batch dimension", "x", x.shape[0], f"shape {tuple(shape)}", math.prod(shape[:-2]))
    return x.reshape(*shape[:-2], *x.shape[-2:])


def _run_pre_hooks(linear: nn.Module, x: sparse.BlockSparse) -> None:
    """Runs the hooks that precede a call of the layer, since any of them may compute its weight.

    They get `x` as a dense tensor, unless none looks at it. What they return is ignored.
    """
    hooks = torch_compat.forward_pre_hooks(linear)
    inputs = () if all([isinstance(hook, _IGNORING_INPUT) for hook, _ in hooks]) else (x.to_dense(),)  # noqa: C419
    for hook, takes_keywords in hooks:
        hook(linear, inputs, *[{}] if takes_keywords else [])


def apply_torch_linear(
    x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, linear: nn.Linear, bias: Tensor | None = None
) -> Pair:
    """With a bias the result has every block, and without one the whole block rows in which `x` has any."""
    return apply_torch_linear_cached(x, sparsity_layout, sparsity_block_size, linear, bias)


def apply_torch_linear_cached(
    x: Tensor,
    sparsity_layout: Tensor,
    sparsity_block_size: int,
    linear: nn.Linear,
    bias: Tensor | None = None,
    layout_cache: Cache = None,
) -> Pair:
    """`apply_torch_linear`. The parameters are read in place, so no copy of them can go stale."""
    source = compressed("x", x, "sparsity_layout", sparsity_layout, block_size(sparsity_block_size), layout_cache)
    check_float("x", source.values)
    _run_pre_hooks(linear, source)
    result = sparse.linear(source, linear.weight, linear.bias if bias is None else plain(bias))
    return wrap(result.values), published(result.layout)


def apply_function_applicable_row_wise(
    x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, function: Function
) -> Tensor:
    """Call `function` on the block rows that hold any block, as one `[1, rows, columns]` tensor. The layout stays."""
    block = block_size(sparsity_block_size)
    source = compressed("x", x, "sparsity_layout", sparsity_layout, block)
    index = source.layout._recall("stacked", lambda: _stacked(source.layout))._index
    rows = ops.move(source.values, index, (), block, block, 0)
    result = dense("the function's result", function(rows))
    check_shape("the function's result", result.shape, rows.shape)
    check_same("device", "x", rows.device, "the function's result", result.device)
    return wrap(ops.move(result, (), index, block, block, 0))


def apply_torch_normalisation(
    x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, normalisation: Function
) -> Tensor:
    """Its statistics count the zeros of absent blocks."""
    return apply_function_applicable_row_wise(x, sparsity_layout, sparsity_block_size, normalisation)


def apply_torch_dropout(x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, dropout: Function) -> Tensor:
    """`apply_function_applicable_row_wise` with this layer."""
    return apply_function_applicable_row_wise(x, sparsity_layout, sparsity_block_size, dropout)
