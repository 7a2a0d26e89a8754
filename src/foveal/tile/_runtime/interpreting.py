"""Running a kernel in Triton's interpreter, whatever `TRITON_INTERPRET` says, and leaving Triton as it was found."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from ..._runtime.triton_compat import interpreted_language
from .._triton import lock
from . import libdevice
from .arguments import Arguments
from .loading import Loaded
from .rewriting import counted, interpreted, rewritten
from .trials import distinct
from .variants import Fit, Variants

_tritons_splat = interpreter.InterpreterBuilder.create_splat


def run(variants: Variants, fit: Fit, arguments: Arguments) -> None:
    program = variants.program
    variant = program.variant(fit.values, arguments.types(program))
    loaded = variants.latest = variants[variant]
    if not fit.programs:
        return
    slots, types = _on_cpu(arguments.slots), arguments.types(program)
    given = [*slots, *(offsets.cpu() for offsets in arguments.offsets)]
    with lock, _language(), np.errstate(all="ignore"):
        values = [interpreted(value, type_) for value, type_ in zip(given, types, strict=True)]
        values += [interpreted(fit.values[each.name], variant.type_of(each)) for each in loaded.source.variables]
        _run(loaded, fit.programs, values)
    with torch.inference_mode():
        for at in program.written:
            if slots[at] is not arguments.slots[at]:
                distinct(arguments.slots[at]).copy_(distinct(slots[at]))


def _run(loaded: Loaded, programs: int, values: list[Any]) -> None:
    builder, function = interpreter.interpreter_builder, rewritten(loaded.function)
    builder.set_grid_dim(programs, 1, 1)
    try:
        for program in range(programs):
            builder.set_grid_idx(program, 0, 0)
            function(*values)
    except Exception as error:
        raise loaded.interpreter_error(error) from error


def _on_cpu(slots: list[Any]) -> list[Any]:
    """The interpreter computes wrongly in bfloat16, so such tensors become float32. Views of one storage stay so."""
    copies: dict[tuple[int, torch.dtype], Tensor] = {}

    def moved(slot: Any) -> Any:
        if not isinstance(slot, Tensor) or (slot.is_cpu and slot.dtype != torch.bfloat16):
            return slot
        storage = slot.untyped_storage()
        key = storage.data_ptr(), slot.dtype
        if key not in copies:
            whole = slot.detach().as_strided((storage.nbytes() // slot.element_size(),), (1,), 0)
            copies[key] = whole.to("cpu", torch.float32 if slot.dtype == torch.bfloat16 else slot.dtype)
        return copies[key].as_strided(slot.shape, slot.stride(), slot.storage_offset())

    return [moved(slot) for slot in slots]


@contextlib.contextmanager
def _language() -> Iterator[None]:
    """Replaces the language once for the whole launch. Triton would at every call, and not always put it back."""
    builder = interpreter.interpreter_builder
    with interpreted_language() as assign:

        def call(function: Any, *arguments: Any, **keywords: Any) -> Any:
            return rewritten(function.fn)(*arguments, **keywords)

        for kind in JITFunction, interpreter.InterpretedFunction:
            assign(kind, "__call__", call)
        for name, member in list(vars(tl.tensor).items()):
            if isinstance(member, JITFunction):  # Such as `block.sum`, which only the compiler binds to its block.
                assign(tl.tensor, name, functools.partialmethod(functools.partial(_call_method, member)))
        assign(tl.tensor, "__index__", index)
        assign(tl, "range", counted)
        assign(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        assign(interpreter.InterpreterBuilder, "create_splat", splat)
        libdevice.replace(assign)
        yield


def index(scalar: Any) -> int:
    """A scalar as a Python integer. Triton 3.6 converts a 1-D array for this, which NumPy 2.4 refuses."""
    return int(operator.index(scalar.handle.data.item()))


def splat(builder: Any, block_type: Any, scalar: Any) -> Any:
    """Broadcasts a scalar to a block, and keeps a comparison's result boolean.

    The interpreter labels that result with its operands' type and would convert it. Triton 3.9 refuses such a mask.
    """
    if scalar.data.dtype == np.bool_:
        scalar = interpreter.TensorHandle(scalar.data, tl.int1)
    return _tritons_splat(builder, block_type, scalar)


def _call_method(function: Any, *arguments: Any, **keywords: Any) -> Any:
    return function(*arguments, **keywords)
