"""Building a program's scalars, with the conversions that make the operands of each step agree."""

from __future__ import annotations

import operator
from typing import Any

import torch

from ..._runtime.torch_compat import disable_dispatch
from .program import COMPARISONS, DTYPES, Scalar

Index = int | Scalar
"""A position on an axis. An int is known while tracing."""

_OF_BOOLS = {"add": "bitwise_or", "maximum": "bitwise_or", "mul": "bitwise_and", "minimum": "bitwise_and"}
_ON_INDICES = {"add": operator.add, "mul": operator.mul, "floor_divide": operator.floordiv, "remainder": operator.mod}


def _checked(dtype: torch.dtype) -> torch.dtype:
    if dtype not in DTYPES.values():
        raise NotImplementedError(str(dtype))
    return dtype


def widened(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype that PyTorch computes in, for operands of this one."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def constant(number: Any, dtype: torch.dtype) -> Scalar:
    """Return a Python number, rounded or wrapped to the dtype."""
    if dtype == torch.bool:
        number = bool(number)
    elif _checked(dtype).is_floating_point:
        number = float(number) if dtype == torch.float64 else _rounded(float(number), dtype)
    else:
        limits = torch.iinfo(dtype)
        number = (int(number) - limits.min) % (limits.max - limits.min + 1) + limits.min
    return Scalar("constant", widened(dtype), (), (number,))


def _rounded(number: float, dtype: torch.dtype) -> float:
    with disable_dispatch():  # The tracer is listening.
        return torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()


def cast(value: Any, dtype: torch.dtype) -> Scalar:
    """Convert a scalar or a Python number."""
    if not isinstance(value, Scalar):
        return constant(value, dtype)
    if value.op == "constant" and (dtype.is_floating_point or not value.dtype.is_floating_point):
        return constant(value.literals[0], dtype)
    return value if value.dtype == dtype else Scalar("cast", _checked(dtype), (value,))


def is_constant(scalar: Scalar, number: float) -> bool:
    return scalar.op == "constant" and scalar.literals[0] == number


def apply(op: str, dtype: torch.dtype, *values: Any) -> Scalar:
    """Apply an operation to scalars or Python numbers, in `dtype` or else, for half precision, in float32."""
    dtype = widened(dtype)
    operands = tuple(cast(value, dtype) for value in values)
    op = _OF_BOOLS.get(op, op) if dtype == torch.bool else op
    if op in ("mul", "bitwise_and") and (op == "mul" or dtype == torch.bool):
        neutral: Any = 1
    else:
        neutral = 0 if op in ("add", "bitwise_or") else None
    for this, other in (operands, operands[::-1]) if neutral is not None else ():
        if is_constant(this, neutral):
            return other
    return Scalar(op, torch.bool if op in COMPARISONS else dtype, operands)


def where(condition: Scalar, dtype: torch.dtype, *values: Any) -> Scalar:
    first, second = (cast(value, widened(dtype)) for value in values)
    if condition.op == "constant":
        return first if condition.literals[0] else second
    if first.op == second.op == "constant" and repr(first.literals) == repr(second.literals):
        return first
    return Scalar("where", first.dtype, (cast(condition, torch.bool), first, second))


def on_indices(op: str, first: Index, second: Index) -> Index:
    """Do arithmetic on positions, at once if both are known."""
    if isinstance(first, int) and isinstance(second, int):
        return _ON_INDICES[op](first, second)
    return apply(op, torch.int64, first, second)


def checked_index(index: Index, size: Index) -> Scalar:
    return Scalar("index", torch.int64, (cast(index, torch.int64), cast(size, torch.int64)))
