"""Python's rules for an operator between a tensor and a sparse operand, under `torch.compile`.

Dynamo skips the operand's operator methods. It calls `__torch_function__` with the tensor first, so that `x @ t` looks
like `t @ x`, and `x *= t` like `t * x`. `__torch_function__` therefore asks which operator was written.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.torch_compat import traced_operator

_ARITHMETIC = ("matmul", "add", "sub", "mul", "truediv", "pow", "and", "or")
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_METHODS = {  # Those that Python tries on the left operand, and on the right.
    **{name: ((f"__{name}__",), (f"__r{name}__",)) for name in _ARITHMETIC},
    **{f"i{name}": ((f"__i{name}__", f"__{name}__"), ()) for name in _ARITHMETIC},
    "imatmul": (("__matmul__",), ("__rmatmul__",)),  # A tensor has no such operation in place.
    **{name: ((f"__{name}__",), (f"__{mirrored}__",)) for name, mirrored in _MIRRORED.items()},
}


def call_operator_method(args: Sequence[Any], methods: Container[str]) -> Any:
    """Call the sparse operand's method for the operator being traced, as Python would, and return its result.

    `args` are those of `__torch_function__`, and `methods` names the ones that the operand has. The result is None
    outside compiled code, for a call of a function, and for an operator without a method.
    """
    if not torch.compiler.is_dynamo_compiling() or len(args) != 2:
        return None
    is_tensor_first = isinstance(args[0], Tensor)
    if is_tensor_first == isinstance(args[1], Tensor):
        return None
    tensor, operand = args if is_tensor_first else (args[1], args[0])
    name, is_swapped = traced_operator()
    on_the_left, on_the_right = _METHODS.get(name, ((), ()))
    for method in on_the_right if is_tensor_first and not is_swapped else on_the_left:
        if method in methods:
            return getattr(operand, method)(tensor)
    return None
