"""Compiling a design's plans into the variants of a launcher."""

from __future__ import annotations

import warnings
from typing import Any

from triton.runtime.interpreter import InterpretedFunction

from ... import _export as export
from ..._errors import UnsupportedError
from .._lowering.functions import KernelError
from .._runtime.compiling import Compiler
from .design import Design
from .plans import Plan, Planner

_Results = dict[tuple[Any, ...], export.Kernel | Exception]


def check_compiler(design: Design) -> None:
    helpers = design.program.body.imports.values()
    export.check_compiler(*(each for each in helpers if isinstance(each, InterpretedFunction)))


def variants_of(
    design: Design, architecture: export.Architecture, selection: tuple[int, ...] = ()
) -> list[export.Variant]:
    """Raises a `KernelError` if the design does not compile, or does not fit the architecture."""
    check_compiler(design)
    planner = Planner(design, architecture)
    arithmetic, variants = planner.arithmetic, []
    sizes = tuple(arithmetic.sizes_match())
    if (is_excused := arithmetic.is_excused()) != 0:
        variants.append(export.Variant(design.kinds, (), (is_excused,), sizes, selection))
    checks, programs = (
        (*sizes, *arithmetic.needs_hold(), *arithmetic.grids_agree()),
        arithmetic(design.program.programs),
    )
    for plan, kernel in _kernels(design, planner, architecture):
        launch = export.Launch(kernel, programs, plan.arguments)
        variants.append(export.Variant(design.kinds, (launch,), plan.conditions, checks, selection))
    return variants


def _kernels(design: Design, planner: Planner, architecture: export.Architecture) -> list[tuple[Plan, export.Kernel]]:
    results: _Results = {}
    plans = planner.plans()
    _compile(design, plans, architecture, results)
    # Stores through descriptors take shared memory, and not every use of a box compiles.
    if any(plan.specialization.variant.boxes and isinstance(results[plan.identity], Exception) for plan in plans):
        plans = planner.plans(has_boxes=False)
        _compile(design, plans, architecture, results)
    kernels = []
    for plan in plans:
        result = results[plan.identity]
        if isinstance(result, export.Kernel):
            kernels.append((plan, result))
        elif plan.tier.is_wide and kernels:  # An application may count on its indices being int32.
            message = f"{design.program.interface.name} does not compile with 64-bit indices, so its launcher refuses"
            warnings.warn(f"{message} tensors that need them: {result}", stacklevel=1)
        elif isinstance(result, KernelError):
            raise result
        else:
            raise design.program.origin.error(f"the kernel does not fit {architecture.name}: {result}")
    return kernels


def _compile(design: Design, plans: list[Plan], architecture: export.Architecture, results: _Results) -> None:
    new = [plan for plan in plans if plan.identity not in results]
    compiler = Compiler(design.program, architecture.shared_memory, architecture.target)
    with export.without_paths():
        binaries = compiler.compile_all([(plan.loaded, plan.specialization) for plan in new])
    for plan, binary in zip(new, binaries, strict=True):
        try:
            results[plan.identity] = binary if isinstance(binary, Exception) else export.embed(binary, architecture)
        except UnsupportedError as error:
            results[plan.identity] = error
