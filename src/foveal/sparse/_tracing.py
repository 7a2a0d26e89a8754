"""`@` under `torch.compile`.

In PyTorch 2.11, Dynamo has no rule for `@` between two objects, and it hands `object @ tensor` to `__torch_function__`
as `tensor.matmul(object)`, with the operands swapped. This module sends `@` to the methods of the classes that ask for
it, and leaves all other operands alone. Should that stop working, `BlockSparse` refuses the ambiguous call.
"""

from __future__ import annotations

import functools
import operator
from typing import Any


class Multiplies:
    """A class with `__matmul__`."""


def teach_dynamo() -> None:
    """Called for every new layout, since importing Dynamo takes too long for `import foveal`."""
    _wrap_builtins()


teach_dynamo._dynamo_marked_constant = True  # type: ignore[attr-defined]  # Dynamo then runs it, and does not trace it.


@functools.cache
def _wrap_builtins() -> None:
    from torch._dynamo import variables

    original = variables.BuiltinVariable.call_function

    def is_ours(variable: Any) -> bool:
        return isinstance(variable, variables.UserDefinedObjectVariable) and isinstance(variable.value, Multiplies)

    @functools.wraps(original)
    def call_function(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if self.fn in (operator.matmul, operator.imatmul) and len(args) == 2:
            left, right = (argument.realize() for argument in args)
            if is_ours(left):
                return left.call_method(tx, "__matmul__", [right], {})
            if is_ours(right) and hasattr(right.value, "__rmatmul__"):
                return right.call_method(tx, "__rmatmul__", [left], {})
        return original(self, tx, args, kwargs)

    variables.BuiltinVariable.call_function = call_function  # type: ignore[method-assign]
