"""Changes to Triton's interpreter."""

import dataclasses
import functools

import numpy as np
import torch


def _mend(patch):
    """Applies the two corrections that tile kernels get at every launch."""
    from triton.runtime import interpreter

    from foveal.tile._runtime.interpreting import index, splat

    def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", index)

    patch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
    patch.setattr(interpreter.InterpreterBuilder, "create_splat", splat)


def quicken(patch):
    """Spares it work that changes no result and takes most of its time, after `_mend`."""
    from triton.runtime import interpreter

    _mend(patch)

    # It tests every integer sum and product for overflow, and then ignores the answer outside debug mode.
    builder = interpreter.interpreter_builder
    patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))

    # It replaces the language's functions again at every call inside a kernel.
    replace, launch, replaced = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def once_per_module(function):
        if function.__module__ not in replaced:
            replaced[function.__module__] = replace(function)
        return replaced[function.__module__]

    @functools.wraps(launch)
    def afresh(*arguments, **options):
        replaced.clear()
        return launch(*arguments, **options)

    patch.setattr(interpreter, "_patch_lang", once_per_module)
    patch.setattr(interpreter.GridExecutor, "__call__", afresh)


def teach_bfloat16(patch):
    """Enough for kernels that only load, store, cast and multiply it. The interpreter holds its bits as integers."""
    from triton.runtime import interpreter

    builder, tl = interpreter.InterpreterBuilder, interpreter.tl
    cast, dot = builder.cast_impl, builder.create_dot

    def widened(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounding_cast(self, source, to):
        if to.scalar != tl.bfloat16:
            return cast(self, widened(source), to)
        bits = torch.tensor(widened(source).data).bfloat16().view(torch.uint16).numpy()
        return interpreter.TensorHandle(bits, tl.bfloat16)

    patch.setattr(builder, "cast_impl", rounding_cast)
    patch.setattr(builder, "create_dot", lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest))
