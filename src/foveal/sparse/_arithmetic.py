"""The elementwise methods and operators of a `BlockSparse`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from .._runtime.torch_compat import keep_number_static
from ._checks import check_dense, check_same
from ._elementwise import Binary, binary, is_operand, update
from ._stored import Stored


def _operator(function: Binary, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        return binary(function, self, other, reflected) if is_operand(other) else NotImplemented

    return method


def _comparison(function: Binary) -> Callable[[Any, Any], Any]:
    """Return a comparison's method. With a symbolic number Dynamo would skip it: `<` raises, but `==` gives False."""
    is_equality = function in (operator.eq, operator.ne)

    def method(self: Any, other: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and isinstance(other, (int, float)):
            keep_number_static("other", even_if_computed=is_equality)
        return binary(function, self, other) if is_operand(other) else NotImplemented

    return method


def _augmented(function: Binary, in_place: Binary) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        return update(function, in_place, self, other) if is_operand(other) else NotImplemented

    return method


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[[Any], Any]:
    def method(self: Any) -> Any:
        """Of the stored elements. Absent blocks stay absent."""
        return self._of(function(self._values), self._layout)

    return method


class Arithmetic(Stored):
    __array_ufunc__ = None  # Or a NumPy scalar on the left would make an array of objects.

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """With `function(values)` for its values, which may have another dtype. Absent blocks stay absent."""
        values = function(self._values)
        check_dense("the function's result", values)
        check_same("shape", "values", tuple(self._values.shape), "the function's result", tuple(values.shape))
        check_same("device", "values", self.device, "the function's result", values.device)
        return self._of(values, self._layout)

    abs = __abs__ = _unary(torch.abs)
    exp = _unary(torch.exp)
    log = _unary(torch.log)
    relu = _unary(torch.relu)
    sigmoid = _unary(torch.sigmoid)
    sqrt = _unary(torch.sqrt)
    tanh = _unary(torch.tanh)
    __neg__ = _unary(torch.neg)

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, True)
    __pow__, __rpow__ = _operator(operator.pow), _operator(operator.pow, True)
    __iadd__, __isub__ = _augmented(operator.add, operator.iadd), _augmented(operator.sub, operator.isub)
    __imul__, __ipow__ = _augmented(operator.mul, operator.imul), _augmented(operator.pow, operator.ipow)
    __itruediv__ = _augmented(operator.truediv, operator.itruediv)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __hash__ = object.__hash__

    def __bool__(self) -> NoReturn:
        raise TypeError("a BlockSparse has no truth value; test its values")
