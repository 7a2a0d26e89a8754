"""Spares Triton's interpreter work that changes no result and takes most of its time."""

import dataclasses
import functools


def quicken(patch):
    from triton.runtime import interpreter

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
