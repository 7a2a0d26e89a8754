"""Elementwise operations. They are evaluated at the blocks of the result's layout, where absent blocks read as 0."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _autograd as ops
from ._checks import broadcast, check_alike, check_dense, check_same, fits
from ._conversion import sampled, values_at, widened
from ._rows import per_entry
from ._stored import S, Stored

Binary = Callable[[Any, Any], Tensor]
_OPERANDS: Any = (Stored, Tensor, int, float, torch.SymInt, torch.SymFloat, numbers.Number)


def is_operand(other: Any) -> bool:
    return isinstance(other, _OPERANDS)


def _of_two(function: Binary, left: S, right: Stored) -> S:
    check_alike("the left operand", left._values, "the right", right._values)
    check_same("block size", "the left operand", left.block_size, "the right", right.block_size)
    check_same("rows and columns", "the left operand", tuple(left.shape[-2:]), "the right", tuple(right.shape[-2:]))
    batch = broadcast("the left operand", left._batch, "the right", right._batch)
    if function is operator.mul:
        layout = left._layout & right._layout
    elif function is operator.truediv or function is operator.pow:
        layout = widened(left._layout, batch)
    else:
        layout = left._layout | right._layout
    return left._of(function(values_at(left, layout), values_at(right, layout)), layout)


def _lines(x: Stored, dense: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """A dense operand as a number for each row, or for each column. Neither, if it varies along both."""
    *_, height, width = 1, 1, *dense.shape
    if width == 1:
        return per_entry(dense[..., 0], x._layout, x.shape[-2]), None
    if height == 1:
        return None, per_entry(dense[..., 0, :] if dense.ndim > 1 else dense, x._layout, x.shape[-1])
    return None, None


def binary(function: Binary, x: S, other: Any, reflected: bool = False) -> S:
    """`function(x, other)`, or if `reflected`, `function(other, x)`."""
    if isinstance(other, Stored):
        return _of_two(function, other, x) if reflected else _of_two(function, x, other)  # type: ignore[return-value]
    if isinstance(other, Tensor):
        check_dense("the dense operand", other)
        if other.ndim == 0 and other.device.type != "cpu":
            check_same("device", "the sparse operand", x.device, "the dense one", other.device)
    if isinstance(other, Tensor) and other.ndim > 0:
        check_alike("the sparse operand", x._values, "the dense one", other)
        if not fits(tuple(other.shape), tuple(x.shape)):
            raise ValueError(
                f"the dense operand must broadcast to the sparse one's shape {tuple(x.shape)}, got {tuple(other.shape)}"
            )
        is_subtracted = function is operator.sub and not reflected and x.dtype.is_floating_point
        rows, columns = _lines(x, -other if is_subtracted and 1 in (*other.shape[-2:], other.ndim) else other)
        if rows is None and columns is None:
            other = sampled(other, x._layout, x.block_size)
        elif function is operator.add or is_subtracted:
            return x._of(ops.outer(x._values, rows, columns, x._index, x.block_size), x._layout)
        else:
            other = ops.outer(None, rows, columns, x._index, x.block_size)
    return x._of(function(other, x._values) if reflected else function(x._values, other), x._layout)
