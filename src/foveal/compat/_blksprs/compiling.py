"""What `torch.compile` must be told. Both settings are private to PyTorch, and concern this package's objects alone."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from .tensor import BlksprsTensor


def prepare_compiler(values: Iterable[Any]) -> None:
    frames = importlib.import_module("torch._dynamo.types")  # First, or the import in `_admit_subclass` is circular.
    _admit_subclass()
    # Counting a result's blocks may break the graph. The function then runs eagerly, where its tables are remembered,
    # and is not compiled in dozens of fragments. Callers still trace through it where nothing breaks.
    set_strategy = getattr(importlib.import_module("torch._C._dynamo.eval_frame"), "set_code_exec_strategy", None)
    if set_strategy is not None and hasattr(frames, "FrameExecStrategy"):
        for value in values:
            if isinstance(value, FunctionType):
                set_strategy(value.__code__, frames.FrameExecStrategy(frames.FrameAction.SKIP, frames.FrameAction.SKIP))


def _admit_subclass() -> None:
    """A graph's first run is watched by a mode that fails on an input of any subclass that it does not list."""
    wrappers = importlib.import_module("torch._functorch._aot_autograd.runtime_wrappers")
    handled = getattr(wrappers, "HANDLED_TYPES", None)
    if isinstance(handled, tuple) and BlksprsTensor not in handled:
        vars(wrappers)["HANDLED_TYPES"] = *handled, BlksprsTensor
