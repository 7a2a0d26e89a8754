"""From Triton's kernels to the form that a launcher embeds."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from .._errors import UnsupportedError
from .architecture import Architecture
from .dtypes import DTYPES
from .model import POINTER, Kernel, Slot, TensorMap

SCRATCH_POINTERS = 2  # Global and profiling.
_TENSOR_MEMORY_COLUMNS = 512
_DRIVER_ELEMENT_TYPES = {8: 10, 9: 8, 10: 9}  # Where the driver numbers them otherwise than the device does.
_SYNONYMS = {"u1": "i1", "f32": "fp32"}
_NEEDS = {
    "global_scratch_size": "scratch memory, as descriptors made on the device do",
    "profile_scratch_size": "a profiler's memory",
    "launch_cooperative_grid": "a cooperative launch",
    "launch_pdl": "a programmatic dependent launch",
}
_knobs = threading.RLock()


@contextlib.contextmanager
def without_paths() -> Iterator[None]:
    """Meanwhile Triton compiles without line information, which holds the paths of sources."""
    from triton import knobs

    with _knobs, knobs.compilation.scope():
        knobs.compilation.disable_line_info = True
        yield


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
        return embed(triton.compile(source, target=architecture.target, options=options), architecture)


def _leaves(types: Sequence[Any], path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], str]]:
    """The places and types of the parameters that exist at run time, with tuples flattened."""
    for place, each in enumerate(types):
        if isinstance(each, tuple):
            yield from _leaves(each, (*path, place))
        elif each != "constexpr":
            yield (*path, place), each


def run_time_arguments(compiled: Any, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """One for each slot, given the arguments as a call of the kernel would nest them."""
    flat = []
    for path, _ in _leaves(tuple(compiled.src.signature.values())):
        argument: Any = arguments
        for place in path:
            argument = argument[place]
        flat.append(argument)
    return tuple(flat)


def _slots(compiled: Any) -> Iterator[Slot]:
    maps = iter(getattr(compiled.metadata, "tensordesc_meta", None) or ())
    for path, name in _leaves(tuple(compiled.src.signature.values())):
        multiple = dict(compiled.src.attrs.get(path, ())).get("tt.divisibility", 1)
        if name.startswith("*"):
            yield Slot(POINTER, multiple)
        elif (dtype := _SYNONYMS.get(name, name)) in DTYPES:
            yield Slot(dtype, multiple)
        elif name.startswith("tensordesc<") and (meta := next(maps, None)) and not meta["fp4_padded"]:
            element = _DRIVER_ELEMENT_TYPES.get(meta["elem_type"], meta["elem_type"])
            yield Slot(TensorMap(element, meta["elem_size"], meta["swizzle"], tuple(meta["block_size"])))
        else:
            raise UnsupportedError(f"{compiled.name} cannot be exported: it takes a parameter of type {name}")


def _sizes(slot: Slot) -> list[int]:
    """In bytes. Triton follows a descriptor with its shape and strides."""
    if isinstance(slot.type, TensorMap):
        return [128, *[4] * len(slot.type.box), *[8] * len(slot.type.box)]
    return [8 if slot.type == POINTER else DTYPES[slot.type].size]


def _entry_sizes(ptx: str) -> list[int]:
    entry = ptx.partition(".entry ")[2].partition(")")[0]
    found = re.findall(r"\.param\b[^,]*?\.[bsuf](\d+)\b[^,\[]*(?:\[(\d+)\])?", entry)
    return [-(-int(bits) // 8) * int(count or 1) for bits, count in found]


def slots_of(compiled: Any) -> tuple[Slot, ...]:
    """Of Triton's `CompiledKernel`, if the driver's plain launch can start it."""
    meta, refusal = compiled.metadata, f"{compiled.name} cannot be exported"
    for field, need in _NEEDS.items():
        if getattr(meta, field, None):
            raise UnsupportedError(f"{refusal}: it needs {need}")
    if meta.num_ctas != 1:
        raise UnsupportedError(f"{refusal}: it needs clusters of {meta.num_ctas} programs")
    slots, sizes = tuple(_slots(compiled)), _entry_sizes(compiled.asm.get("ptx", ""))
    if sizes != [size for slot in slots for size in _sizes(slot)] + [8] * SCRATCH_POINTERS:
        raise UnsupportedError(f"{refusal}: this Triton lays out a kernel's parameters in a way that is not known")
    return slots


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
    slots, cubin, threads = slots_of(compiled), compiled.asm["cubin"], 32 * meta.num_warps
    return Kernel(compiled.name, architecture.capability, cubin, threads, meta.shared, slots, SCRATCH_POINTERS)
