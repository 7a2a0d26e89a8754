"""What `torch.compile` must be told about this package's own functions and tensor class."""

from __future__ import annotations

from collections.abc import Iterable
from types import FunctionType
from typing import Any

from ..._runtime.torch_compat import admit_graph_input, never_compile_alone
from .tensor import BlksprsTensor


def prepare_compiler(values: Iterable[Any]) -> None:
    """Let graphs take a `BlksprsTensor`, and keep the functions among `values` from being compiled in fragments.

    Counting a result's blocks may break the graph. The function then runs eagerly, where its tables are remembered.
    """
    admit_graph_input(BlksprsTensor)
    for value in values:
        if isinstance(value, FunctionType):
            never_compile_alone(value)
