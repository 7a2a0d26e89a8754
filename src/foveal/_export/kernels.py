"""From Triton's kernels to the form that a launcher embeds."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any

from .._errors import UnsupportedError
from .._runtime.assembler import repaired
from .._runtime.kernel import compiler_knobs
from .._runtime.parameters import SCRATCH_POINTERS, parameters_of
from .architecture import Architecture
from .model import Kernel

_TENSOR_MEMORY_COLUMNS = 512


def without_paths() -> AbstractContextManager[None]:
    """Meanwhile Triton compiles without line information, which holds the paths of sources."""
    return compiler_knobs(disable_line_info=True)


def check_compiler(*functions: Any) -> None:
    """Raise if Triton's own functions, or these of a user's, were made for its interpreter."""
    import triton

    if not all(isinstance(each, triton.JITFunction) for each in (triton.language.zeros, *functions)):
        raise UnsupportedError(
            "Triton cannot compile in a process that imported it with TRITON_INTERPRET set; export in one without"
        )


def compile_kernel(
    function: Any,
    architecture: Architecture,
    types: Mapping[str, str],
    constants: Mapping[str, Any],
    multiples_of_16: Collection[str] = (),
    **options: Any,
) -> Kernel:
    """Compile a function under `triton.jit`, with or without a GPU.

    Each of its parameters is in `constants`, or in `types` as Triton spells them (`"*fp16"`, `"i64"`). The kernel's
    slots are the latter, in the function's order. Triton must have been imported without `TRITON_INTERPRET`.
    """
    import triton
    from triton.compiler import ASTSource

    check_compiler(function)
    names = function.arg_names
    signature = {name: "constexpr" if name in constants else types[name] for name in names}
    hints = {(names.index(name),): [["tt.divisibility", 16]] for name in multiples_of_16 if name not in constants}
    with without_paths():
        source = ASTSource(function, signature, dict(constants), hints)
        return embed(repaired(triton.compile(source, target=architecture.target, options=options)), architecture)


def embed(compiled: Any, architecture: Architecture) -> Kernel:
    """Take what a launcher needs from Triton's `CompiledKernel`, or say why it cannot start that kernel."""
    meta, refusal = compiled.metadata, f"{compiled.name} cannot be exported"
    if (meta.target.backend, meta.target.arch) != ("cuda", architecture.capability):
        raise UnsupportedError(f"{refusal} for {architecture.name}: it was compiled for {meta.target.arch}")
    if meta.shared > architecture.shared_memory:
        room = f"{architecture.name} has {architecture.shared_memory}"
        raise UnsupportedError(f"{refusal}: it needs {meta.shared} bytes of shared memory, and {room}")
    if (getattr(meta, "tmem_size", None) or 0) > _TENSOR_MEMORY_COLUMNS:
        raise UnsupportedError(f"{refusal}: it needs {meta.tmem_size} columns of tensor memory")
    try:
        slots = parameters_of(compiled)
    except UnsupportedError as error:
        raise UnsupportedError(f"{refusal}: {error}") from None
    cubin, threads = compiled.asm["cubin"], 32 * meta.num_warps
    return Kernel(compiled.name, architecture.capability, cubin, threads, meta.shared, slots, SCRATCH_POINTERS)
