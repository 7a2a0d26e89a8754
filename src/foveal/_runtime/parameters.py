"""The parameters of a compiled kernel, as NVIDIA's driver takes them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .._errors import UnsupportedError
from .dtypes import DTYPES

POINTER = "pointer"
SCRATCH_POINTERS = 2  # Triton appends one for global scratch memory, and one for a profiler's.
_DRIVER_ELEMENT_TYPES = {8: 10, 9: 8, 10: 9}  # Where the driver numbers them otherwise than the device does.
_SYNONYMS = {"u1": "i1", "f32": "fp32"}
_NEEDS = {
    "global_scratch_size": "scratch memory, as descriptors made on the device do",
    "profile_scratch_size": "a profiler's memory",
    "launch_cooperative_grid": "a cooperative launch",
    "launch_pdl": "a programmatic dependent launch",
}


class TensorMap(NamedTuple):
    """What a kernel was compiled to expect of a TMA descriptor. Codes are the driver's."""

    element_type: int
    element_size: int
    swizzle: int
    box: tuple[int, ...]


class Parameter(NamedTuple):
    type: str | TensorMap
    """A string is a dtype or `POINTER`."""
    multiple: int = 1
    """What the compiler took its value to be a multiple of. Exported launchers check that."""


def _leaves(types: Sequence[Any], path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], str]]:
    """Yield the places and types of the parameters that exist at run time, with tuples flattened."""
    for place, each in enumerate(types):
        if isinstance(each, tuple):
            yield from _leaves(each, (*path, place))
        elif each != "constexpr":
            yield (*path, place), each


def parameter_paths(compiled: Any) -> list[tuple[int, ...]]:
    """Return where each parameter lies among the nested arguments of a call."""
    return [path for path, _ in _leaves(tuple(compiled.src.signature.values()))]


def flatten_arguments(paths: Sequence[tuple[int, ...]], arguments: Sequence[Any]) -> list[Any]:
    flat = []
    for path in paths:
        argument: Any = arguments
        for place in path:
            argument = argument[place]
        flat.append(argument)
    return flat


def _parameters(compiled: Any) -> Iterator[Parameter]:
    maps = iter(getattr(compiled.metadata, "tensordesc_meta", None) or ())
    for path, name in _leaves(tuple(compiled.src.signature.values())):
        multiple = dict(compiled.src.attrs.get(path, ())).get("tt.divisibility", 1)
        if name.startswith("*"):
            yield Parameter(POINTER, multiple)
        elif (dtype := _SYNONYMS.get(name, name)) in DTYPES:
            yield Parameter(dtype, multiple)
        elif name.startswith("tensordesc<") and (meta := next(maps, None)) and not meta["fp4_padded"]:
            element = _DRIVER_ELEMENT_TYPES.get(meta["elem_type"], meta["elem_type"])
            yield Parameter(TensorMap(element, meta["elem_size"], meta["swizzle"], tuple(meta["block_size"])))
        else:
            raise UnsupportedError(f"it takes a parameter of type {name}")


def _sizes(parameter: Parameter) -> list[int]:
    """Return the bytes of a parameter's parts. Triton follows a descriptor with its shape and strides."""
    if isinstance(parameter.type, TensorMap):
        return [128, *[4] * len(parameter.type.box), *[8] * len(parameter.type.box)]
    return [8 if parameter.type == POINTER else DTYPES[parameter.type].size]


def _entry_sizes(ptx: str) -> list[int]:
    entry = ptx.partition(".entry ")[2].partition(")")[0]
    found = re.findall(r"\.param\b[^,]*?\.[bsuf](\d+)\b[^,\[]*(?:\[(\d+)\])?", entry)
    return [-(-int(bits) // 8) * int(count or 1) for bits, count in found]


def parameters_of(compiled: Any) -> tuple[Parameter, ...]:
    """Return the parameters of Triton's `CompiledKernel`, or raise if the driver's plain launch cannot start it."""
    meta = compiled.metadata
    for field, need in _NEEDS.items():
        if getattr(meta, field, None):
            raise UnsupportedError(f"it needs {need}")
    if meta.num_ctas != 1:
        raise UnsupportedError(f"it needs clusters of {meta.num_ctas} programs")
    parameters, sizes = tuple(_parameters(compiled)), _entry_sizes(compiled.asm.get("ptx", ""))
    if sizes != [size for parameter in parameters for size in _sizes(parameter)] + [8] * SCRATCH_POINTERS:
        raise UnsupportedError("this Triton lays out a kernel's parameters in a way that is not known")
    return parameters
