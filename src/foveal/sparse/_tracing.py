"""Binary operators under `torch.compile`.

Dynamo does not follow Python's rules for an operator between a tensor and an object. PyTorch 2.11 has no rule for `@`
between two objects, and hands `object @ tensor` to `__torch_function__` as `tensor.matmul(object)`, with the operands
swapped. PyTorch 2.14 turns `object - tensor` into a private function of its own. This module sends operators to the
methods of the classes that ask for it, and leaves all other operands alone. Should that stop working, `BlockSparse`
refuses the ambiguous call.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

_ARITHMETIC = ("matmul", "add", "sub", "mul", "truediv", "pow")
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_METHODS = {  # The method of the left operand, and that of the right.
    **{getattr(operator, name): (f"__{name}__", f"__r{name}__") for name in _ARITHMETIC},
    **{getattr(operator, f"i{name}"): (f"__{name}__", "") for name in _ARITHMETIC},
    operator.imatmul: ("__matmul__", "__rmatmul__"),  # A tensor has no such operation in place.
    **{getattr(operator, name): (f"__{name}__", f"__{mirrored}__") for name, mirrored in _MIRRORED.items()},
}


class Operand:
    """A class whose operators are traced through its methods."""


def teach_dynamo() -> None:
    """Called for every new layout, since importing Dynamo takes too long for `import foveal`."""
    _wrap_builtins()


teach_dynamo._dynamo_marked_constant = True  # type: ignore[attr-defined]  # Dynamo then runs it, and does not trace it.


@functools.cache
def _wrap_builtins() -> None:
    from torch._dynamo import variables

    original = variables.BuiltinVariable.call_function

    def defines(variable: Any, method: str) -> bool:
        if not (isinstance(variable, variables.UserDefinedObjectVariable) and isinstance(variable.value, Operand)):
            return False
        return getattr(type(variable.value), method, None) is not getattr(object, method, None)

    @functools.wraps(original)
    def call_function(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if self.fn in _METHODS and len(args) == 2:
            left, right = args
            for one, method, other in zip((left, right), _METHODS[self.fn], (right, left), strict=True):
                if defines(one, method):
                    result = one.call_method(tx, method, [other], {})
                    if not (isinstance(result, variables.ConstantVariable) and result.value is NotImplemented):
                        return result
        return original(self, tx, args, kwargs)

    variables.BuiltinVariable.call_function = call_function  # type: ignore[method-assign]
