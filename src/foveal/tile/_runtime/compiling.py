"""Compiling a variant for the types, alignments and constants of a launch."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton import knobs
from triton.compiler import ASTSource
from triton.compiler.errors import CompilationError
from triton.runtime.jit import JITFunction

from ..._runtime.assembler import repaired
from ..._runtime.kernel import compiler_knobs
from .. import _cache
from .._algebra.expressions import Kind
from .._program import Program, Values, Variant
from .._triton import lock
from .loading import Loaded

VECTOR_BYTES = 16
_BYTES_PER_STAGE = 32768
_MOST_THREADS = 16


class Constant(NamedTuple):
    """Keeps 1, 1.0 and True apart, and 0.0 and -0.0."""

    spelling: str
    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self.spelling == other.spelling

    def __hash__(self) -> int:
        return hash(self.spelling)


class Specialization(NamedTuple):
    """All that a binary is compiled for."""

    variant: Variant
    types: tuple[str, ...]
    """Of the parameters, their offsets and their descriptors."""
    constants: tuple[tuple[str, Constant], ...]
    multiples: tuple[tuple[str, int], ...]
    """What integers are known to be multiples of, and the addresses of pointers."""
    warps: int
    stages: int | None
    """None for as many as fit."""


class DoesNotFit(Exception):
    """A binary needs more of a multiprocessor than there is."""


def itemsize(type_: str) -> int:
    return 1 if "fp8" in type_ else max(int("".join(filter(str.isdigit, type_))) // 8, 1)


def facts(
    program: Program,
    loaded: Loaded,
    types: Sequence[str],
    values: Values,
    scalars: Sequence[Any],
    aligned: Sequence[bool],
) -> tuple[tuple[tuple[str, Constant], ...], tuple[tuple[str, int], ...]]:
    """The constants and multiples of a launch: only those that let accesses be vectors, so that binaries stay few."""
    constants = {each.name: values[each.name] for each in loaded.source.variables if each.kind is not Kind.SIZE}
    multiples: dict[str, int] = {}
    needed = {each.name for each in loaded.source.variables if each.kind is Kind.SIZE}
    for parameter, type_, scalar, is_aligned in zip(program.parameters, types, scalars, aligned, strict=False):
        if parameter.root.constexpr:
            constants[parameter.variable] = scalar
        if parameter.is_scalar:
            continue
        vector = VECTOR_BYTES // itemsize(type_)
        multiples |= {parameter.variable: VECTOR_BYTES} if is_aligned else {}
        for stride, size in zip(parameter.strides, parameter.shape, strict=True):
            is_unit = values[stride.name] == 1
            constants |= {stride.name: 1} if is_unit and stride.name in needed else {}
            for name in {each.name for each in size.variables} if is_unit else {stride.name}:
                if name in needed and values[name] % vector == 0:
                    multiples[name] = max(vector, multiples.get(name, 1))
    named = ((name, Constant(repr(value), value)) for name, value in constants.items())
    return tuple(named), tuple(sorted(multiples.items()))


def signature(program: Program, loaded: Loaded, specialization: Specialization) -> dict[str, str]:
    """Triton's type for each of the generated kernel's arguments."""
    source, constants = loaded.source, dict(specialization.constants)
    names = [*(each.variable for each in program.parameters), *source.offsets, *source.descriptors]
    type_of = specialization.variant.type_of
    integers = {each.name: "constexpr" if each.name in constants else type_of(each) for each in source.variables}
    return dict(zip(names, specialization.types, strict=True)) | integers


class Compiler:
    """For one target. `target` is Triton's, and None for the current GPU's."""

    def __init__(self, program: Program, shared_memory: int, target: Any = None) -> None:
        self._program, self._shared_memory = program, shared_memory
        _keep_tritons_cache_writable()
        self._target = target or triton.runtime.driver.active.get_current_target()

    def compile_all(self, jobs: Sequence[tuple[Loaded, Specialization]]) -> list[Any]:
        """Side by side, as most of the time is spent outside Python. A job that fails gives its error."""

        def attempt(job: tuple[Loaded, Specialization]) -> Any:
            try:
                return self._fitted(*job)
            except (DoesNotFit, ValueError) as error:
                return error

        with lock:
            if len(jobs) < 2:
                return list(map(attempt, jobs))
            with ThreadPoolExecutor(min(len(jobs), os.cpu_count() or 1, _MOST_THREADS)) as pool:
                return list(pool.map(attempt, jobs))

    def _fitted(self, loaded: Loaded, specialization: Specialization) -> Any:
        stages = specialization.stages or max(self._shared_memory // _BYTES_PER_STAGE, 1)
        while True:
            compiled = self._compiled(loaded, specialization, stages)
            needed = compiled.metadata.shared
            if needed <= self._shared_memory:
                return compiled
            if specialization.stages or stages == 1:
                raise DoesNotFit(f"it needs {needed} bytes of shared memory, and the GPU has {self._shared_memory}")
            stages = max(min(stages - 1, -(-stages * self._shared_memory // needed)), 1)

    def _compiled(self, loaded: Loaded, specialization: Specialization, stages: int) -> Any:
        types = signature(self._program, loaded, specialization)
        places = {name: (at,) for at, name in enumerate(types)}
        constants = {name: constant.value for name, constant in specialization.constants}
        attributes = {places[name]: [["tt.divisibility", unit]] for name, unit in specialization.multiples}
        options = {"num_warps": specialization.warps, "num_stages": stages, "enable_fp_fusion": True}
        options["debug"] = knobs.runtime.debug
        try:
            source = ASTSource(JITFunction(loaded.function), types, constants, attributes)
            try:
                return _whole(repaired(triton.compile(source, self._target, options)))
            except (OSError, ValueError, LookupError, TypeError, AttributeError):  # What a corrupt entry raises.
                with compiler_knobs(always_compile=True):
                    return repaired(triton.compile(source, self._target, options))
        except CompilationError as error:
            raise loaded.compiler_error(error) from error
        except (RuntimeError, AssertionError, triton.TritonError) as error:
            raise loaded.error_at(None, error) from error


def _whole(compiled: Any) -> Any:
    """Raises for a binary that was cut short: an ELF file's header says where its tables end."""
    binary = compiled.kernel

    def field(start: int, length: int) -> int:
        return int.from_bytes(binary[start : start + length], "little")

    ends = field(32, 8) + field(54, 2) * field(56, 2), field(40, 8) + field(58, 2) * field(60, 2)
    if binary[:4] != b"\x7fELF" or len(binary) < max(64, *ends):
        raise ValueError("the cached binary is corrupt")
    return compiled


def _keep_tritons_cache_writable() -> None:
    if not _cache.is_writable(Path(knobs.cache.dir)):
        knobs.cache.dir = str(_cache.folder() / "triton")
