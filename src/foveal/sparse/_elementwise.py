"""Elementwise operations. They are evaluated at the blocks of the result's layout, where absent blocks read as 0."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._runtime.torch_compat import assert_async
from . import _autograd as ops
from ._checks import broadcast, check_alike, check_dense, check_same, fits
from ._conversion import sampled, values_at, widened
from ._layout import Layout
from ._rows import per_entry
from ._stored import S, Stored

Binary = Callable[[Any, Any], Tensor]
_OPERANDS: Any = (Stored, Tensor, int, float, torch.SymInt, torch.SymFloat, numbers.Number)
_KEEPS_BLOCKS = "a BlockSparse that is changed in place must keep its blocks, or write x = x + y for x += y and so on"


def is_operand(other: Any) -> bool:
    return isinstance(other, _OPERANDS)


def _result_layout(function: Binary, left: Stored, right: Stored) -> Layout:
    """Check two sparse operands, and return the layout of `function(left, right)`."""
    check_alike("the left operand", left._values, "the right", right._values)
    check_same("block size", "the left operand", left.block_size, "the right", right.block_size)
    check_same("rows and columns", "the left operand", tuple(left.shape[-2:]), "the right", tuple(right.shape[-2:]))
    batch = broadcast("the left operand", left._batch, "the right", right._batch)
    if function is operator.mul:
        return left._layout & right._layout
    if function is operator.truediv or function is operator.pow:
        return widened(left._layout, batch)
    return left._layout | right._layout


def _of_two(function: Binary, left: S, right: Stored) -> S:
    layout = _result_layout(function, left, right)
    return left._of(function(values_at(left, layout), values_at(right, layout)), layout)


def _lines(x: Stored, dense: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """A dense operand as a number for each row, or for each column. Neither, if it varies along both."""
    *_, height, width = 1, 1, *dense.shape
    if width == 1:
        return per_entry(dense[..., 0], x._layout, x.shape[-2]), None
    if height == 1:
        return None, per_entry(dense[..., 0, :] if dense.ndim > 1 else dense, x._layout, x.shape[-1])
    return None, None


def _check_dense_operand(x: Stored, dense: Tensor) -> None:
    check_dense("the dense operand", dense)
    if dense.ndim > 0:
        check_alike("the sparse operand", x._values, "the dense one", dense)
        if not fits(tuple(dense.shape), tuple(x.shape)):
            raise ValueError(
                f"the dense operand must broadcast to the sparse one's shape {tuple(x.shape)}, got {tuple(dense.shape)}"
            )
    elif dense.device.type != "cpu":
        check_same("device", "the sparse operand", x.device, "the dense one", dense.device)


def _at_blocks(x: Stored, dense: Tensor) -> Tensor:
    """Return the elements of a dense operand that meet the values of `x`."""
    rows, columns = _lines(x, dense)
    if rows is None and columns is None:
        return sampled(dense, x._layout, x.block_size)
    return ops.outer(None, rows, columns, x._index, x.block_size)


def binary(function: Binary, x: S, other: Any, reflected: bool = False) -> S:
    """`function(x, other)`, or if `reflected`, `function(other, x)`."""
    if isinstance(other, Stored):
        return _of_two(function, other, x) if reflected else _of_two(function, x, other)  # type: ignore[return-value]
    if isinstance(other, Tensor):
        _check_dense_operand(x, other)
    if isinstance(other, Tensor) and other.ndim > 0:
        is_subtracted = function is operator.sub and not reflected and x.dtype.is_floating_point
        if (function is operator.add or is_subtracted) and 1 in (*other.shape[-2:], other.ndim):
            rows, columns = _lines(x, -other if is_subtracted else other)
            return x._of(ops.outer(x._values, rows, columns, x._index, x.block_size), x._layout)
        other = _at_blocks(x, other)
    return x._of(function(other, x._values) if reflected else function(x._values, other), x._layout)


def update(function: Binary, in_place: Binary, x: S, other: Any) -> S:
    """Write `function(x, other)` into the values of `x` by `in_place`, and return `x`.

    A result with other blocks is refused. It would need new values, which the holders of the old ones would not see.
    """
    if isinstance(other, Stored):
        layout = _result_layout(function, x, other)
        check_same("batch shape", "a tensor that is changed in place", x._batch, "the result", layout._grid[:-2])
        if torch.compiler.is_compiling():
            if layout is not x._layout:
                assert_async((layout.mask == x._layout.mask).all(), _KEEPS_BLOCKS)
        elif layout.count != x._layout.count:  # One layout contains the other, so equal counts mean equal blocks.
            raise ValueError(f"{_KEEPS_BLOCKS}: it has {x._layout.count}, and the result {layout.count}")
        other = values_at(other, x._layout)
    elif isinstance(other, Tensor):
        _check_dense_operand(x, other)
        other = _at_blocks(x, other) if other.ndim > 0 else other
    in_place(x._values, other)
    return x
