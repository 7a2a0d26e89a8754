"""Triton's private names, and those that differ between its versions. Importing this module imports Triton."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import triton.language as tl
from triton._C.libtriton import ir
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma
from triton.runtime import driver, interpreter

barrier = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
copy_to_shared = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@builtin
def _tma_add(descriptor: Any, coordinates: Any, source: Any, _semantic: Any = None) -> None:
    """Add shared memory to a tensor by TMA. Triton 3.6 has this operation in its builder but does not expose it."""
    values = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, values, source.handle)


tma_add = getattr(tma, "async_atomic_add", _tma_add)


@builtin
def reinterpret(buffer: Any, dtype: Any, shape: Any, layout: Any, _semantic: Any = None) -> Any:
    """View shared memory with another dtype, shape and layout."""
    method = getattr(buffer, "reinterpret", None) or buffer._reinterpret
    return method(dtype, shape, layout, _semantic=_semantic)


def numpy_dtype(dtype: Any) -> Any:
    """Return the dtype in which the interpreter holds one of Triton's."""
    return interpreter._get_np_dtype(dtype)


@contextlib.contextmanager
def interpreted_language() -> Iterator[Any]:
    """Meanwhile `triton.language` runs in the interpreter. It gives a function that replaces further attributes."""
    with contextlib.ExitStack() as stack:
        for module in tl.core, tl:
            scope = interpreter._LangPatchScope()
            stack.callback(scope.restore)
            for owner in module, module.tensor, tl.math, tl.core.tensor_descriptor_base:
                interpreter._patch_builtin(owner, interpreter.interpreter_builder, scope)
            interpreter._patch_lang_tensor(module.tensor, scope)
            interpreter._patch_lang_core(module, scope)
        yield scope.set_attr


class _Driver(NamedTuple):
    """As much of a driver as compiling asks for."""

    name: str
    target: Any

    def get_current_device(self) -> str:
        """Return a name for Triton's cache, which keeps these kernels apart from those that run."""
        return self.name

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> Any:
        return self.target


@contextlib.contextmanager
def targeting(name: str, target: Any) -> Iterator[None]:
    """Meanwhile Triton compiles for a GPU that need not be there."""
    previous = driver._active  # `active` would look for a GPU.
    driver.set_active(_Driver(name, target))
    try:
        yield
    finally:
        driver.set_active(previous)
