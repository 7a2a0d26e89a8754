"""A traced function as kernels take it: compiled source in their config, and one argument with all that it reads."""

from __future__ import annotations

import functools
import hashlib
import inspect
import linecache
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import triton

from ...._runtime import Buffer
from ...._runtime.kernel import interpreting, may_be_misaligned
from ...planning.problem import Hardware
from ...tracing import Program
from . import function_math
from .function_source import Source, constants_of
from .operands import Bits


class Captured(NamedTuple):
    data: Buffer
    shape: tuple[Bits, ...]
    strides: tuple[Bits, ...]
    """In bytes."""


@may_be_misaligned
class FunctionInputs(NamedTuple):
    tensors: tuple[Captured, ...]
    numbers: tuple[int, ...]
    wide: tuple[Bits, ...]
    """The bits of the constants."""
    is_valid: Buffer
    """An int32 that forward clears if a visible pair has a bad index or divisor. Other passes leave it alone."""


@dataclass(frozen=True)
class Compiled:
    """The functions of a `Source`, as attributes. Triton's cache tells kernels apart by their config's `repr`."""

    digest: str
    may_fail: bool
    functions: dict[str, Any] = field(compare=False, repr=False)

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["functions"][name]
        except KeyError:
            raise AttributeError(name) from None


def has_ptx(hardware: Hardware | None) -> bool:
    """Whether kernels may use NVIDIA's assembly."""
    return not interpreting() and hardware is not None and hardware.architecture.startswith("sm_")


@functools.cache
def compiled(source: Source) -> Compiled:
    """Define a source's functions. Like a kernel, they stay for as long as the process."""
    digest = hashlib.sha256((inspect.getsource(function_math) + source.text).encode()).hexdigest()[:24]
    path, lines = f"<foveal function {digest}>", source.text.splitlines(keepends=True)
    linecache.cache[path] = len(source.text), None, lines, path  # Triton reads a function's source from there.
    names = {name: member for name, member in vars(function_math).items() if not name.startswith("_")}
    scope = names | {"__name__": f"foveal_function_{digest}"}
    exec(compile(source.text, path, "exec", dont_inherit=True), scope)
    own = {name: member for name, member in scope.items() if name not in names and inspect.isfunction(member)}
    return Compiled(digest, source.may_fail, {name: triton.jit(function) for name, function in own.items()})


def types_of(program: Program, tensors: Sequence[Any]) -> str:
    """Return what settles the type of a program's `FunctionInputs`. A tensor need only have a shape and a dtype."""
    counts = "+".join(str(len(each)) for each in constants_of(program))
    return " ".join([counts, *(f"{tensor.dtype}[{len(tensor.shape)}]" for tensor in tensors)])


def function_inputs(program: Program, tensors: Sequence[Buffer], is_valid: Buffer | None = None) -> FunctionInputs:
    """Describe the captured tensors, of which there must be one, and the constants."""
    captured = (
        Captured(each, tuple(map(Bits, each.shape)), tuple(Bits(stride * each.itemsize) for stride in each.strides))
        for each in tensors
    )
    numbers, wide = constants_of(program)
    if is_valid is None:
        is_valid = replace(tensors[0], dtype=torch.int32).as_strided((0,), (1,))
    return FunctionInputs(tuple(captured), numbers, tuple(map(Bits, wide)), is_valid)
