"""Compiling a backend's kernel as a normal call would, for a GPU that need not be there."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from triton.runtime import driver

from ... import _export as export
from ..._core.kernels.common.device_tables import BlockSchedule
from ..._core.kernels.common.launch import Config, Kernel
from ..._core.kernels.common.operands import Operand
from ..._errors import CompileError
from ..._export.expressions import Expression, Integer
from ..._runtime.replay import Address


class _Driver(NamedTuple):
    """As much of one as compiling asks for."""

    architecture: export.Architecture

    def get_current_device(self) -> str:
        """Triton keeps compiled kernels by device, so these stay apart from those that run."""
        return self.architecture.name

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> Any:
        return self.architecture.target


@contextlib.contextmanager
def targeting(architecture: export.Architecture) -> Iterator[None]:
    previous = driver._active  # `active` would look for a GPU.
    driver.set_active(_Driver(architecture))
    try:
        with export.without_paths():
            yield
    finally:
        driver.set_active(previous)


def launches_of(
    function: Any,
    config: Config,
    architecture: export.Architecture,
    examples: tuple[Any, ...],
    calls: Sequence[tuple[Integer, tuple[Any, ...]]],
) -> tuple[export.Launch, ...]:
    """`calls` are programs and arguments, with expressions in them. `examples` have the types of a normal call's."""
    try:
        with targeting(architecture):
            compiled = Kernel(function).compile(config, examples)
    except Exception as error:  # Triton has no common base class for what can go wrong here.
        cause = f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"
        raise CompileError(f"this Triton cannot compile the kernel for {architecture.name} ({cause})") from error
    kernel = export.embed(compiled, architecture)
    return tuple(export.Launch(kernel, count, export.run_time_arguments(compiled, each)) for count, each in calls)


def example(argument: Any, dtype: torch.dtype = torch.int32) -> Any:
    """With plain values in place of expressions. `dtype` is that of the operands in it."""
    if isinstance(argument, Operand):
        return Operand(torch.empty(0, dtype=dtype, device="cpu"), example(argument.strides))
    if isinstance(argument, BlockSchedule):
        return BlockSchedule._make((*[Address()] * 3, *example(argument[3:])))
    if isinstance(argument, tuple):
        items = [example(item, dtype) for item in argument]
        return type(argument)(*items) if hasattr(argument, "_fields") else tuple(items)
    return 0 if isinstance(argument, Expression) else argument
