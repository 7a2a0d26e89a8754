"""The functions of PyTorch's that take a `BlockSparse`, so that its layers do too."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ._elementwise import Binary, binary
from ._products import linear, linear_by_sparse, matmul
from ._stored import Stored

_ELEMENTWISE = """abs ceil clamp clip cos cosh erf exp exp2 expm1 floor isfinite isinf isnan log log10 log1p log2
    logical_not nan_to_num neg reciprocal relu round rsqrt sigmoid sign sin sinh sqrt square tan tanh trunc clone detach
    ones_like zeros_like acos acosh asin asinh atan atanh digamma erfc erfinv frac lgamma logit sinc"""
_ACTIVATIONS = """celu dropout elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6
    selu silu softplus softshrink softsign tanhshrink threshold"""
_BINARY: dict[str, Binary] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "eq": operator.eq,
    "ne": operator.ne,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
}
_SPECIAL = {"div": "__truediv__"}


def _of_values(function: Callable[..., Tensor]) -> Callable[..., Any]:
    def call(input: Any, *args: Any, **kwargs: Any) -> Any:
        others = [other for other in (*args, *kwargs.values()) if isinstance(other, (Tensor, Stored))]
        if others:
            raise TypeError(
                f"{function.__name__} takes a BlockSparse only with numbers, got a {type(others[0]).__name__}"
            )
        return input.map(lambda values: function(values, *args, **kwargs))

    return call


def _of_rows(function: Callable[..., Tensor]) -> Callable[..., Any]:
    def call(input: Any, normalized_shape: Any, *args: Any, **kwargs: Any) -> Any:
        if tuple(normalized_shape) != (input.shape[-1],):
            raise ValueError(
                f"normalized_shape must be the last size of shape {tuple(input.shape)}, got {tuple(normalized_shape)}"
            )
        return input.map_rows(lambda rows: function(rows, normalized_shape, *args, **kwargs))

    return call


def _of_two(function: Binary, reflected: bool = False) -> Callable[..., Any]:
    def call(input: Any, other: Any = None, **options: Any) -> Any:
        if options or other is None:
            raise TypeError(f"{function.__name__} takes a BlockSparse with one other operand alone, got {[*options]}")
        if isinstance(input, Stored):
            return binary(function, input, other, reflected)
        return binary(function, other, input, not reflected)

    return call


def _matmul(input: Any, other: Any) -> Any:
    return matmul(type(input if isinstance(input, Stored) else other), input, other, None)


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    return (linear_by_sparse if isinstance(weight, Stored) else linear)(input, weight, bias)


def _in_place(*operands: Any, **options: Any) -> Any:
    """After a `TypeError`, Python would turn `dense += x` into `dense = x + dense`, and lose the other elements."""
    raise ValueError("a tensor cannot be changed in place by a BlockSparse; pass its to_dense()")


def _softmax(input: Any, dim: int | None = None, dtype: torch.dtype | None = None, _stacklevel: int = 0) -> Any:
    return (input if dtype is None else input.to(dtype)).softmax(dim)


def _method(name: str) -> Callable[..., Any]:
    return lambda input, *args, **kwargs: getattr(input, name)(*args, **kwargs)


def _table() -> dict[Any, Callable[..., Any]]:
    unary = [getattr(torch, name) for name in _ELEMENTWISE.split()]
    unary += [getattr(functional, name) for name in _ACTIVATIONS.split()]
    table: dict[Any, Callable[..., Any]] = {function: _of_values(function) for function in unary}
    table |= {function: _of_rows(function) for function in (functional.layer_norm, functional.rms_norm)}
    table |= {getattr(torch, name): _method(name) for name in ("amax", "gather", "sum", "transpose")}
    table |= dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul)
    table |= {Tensor.__rmatmul__: lambda input, other: _matmul(other, input)}
    table |= {functional.linear: _linear, functional.softmax: _softmax, torch.softmax: _softmax}
    for name, function in _BINARY.items():
        special = getattr(Tensor, _SPECIAL.get(name, f"__{name}__"), getattr(Tensor, name))
        table |= dict.fromkeys((getattr(torch, name), getattr(Tensor, name), special), _of_two(function))
    for name, function in (("__rsub__", operator.sub), ("__rdiv__", operator.truediv), ("__rpow__", operator.pow)):
        table[getattr(Tensor, name)] = _of_two(function, True)
    for name in "add", "sub", "mul", "div", "pow":
        special = f"__i{_SPECIAL.get(name, name).strip('_')}__"
        table |= dict.fromkeys((getattr(Tensor, f"{name}_"), getattr(Tensor, special)), _in_place)
    return table


OVERRIDES = _table()
