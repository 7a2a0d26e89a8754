"""A digest of all that decides what `build` writes."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import triton
from triton import knobs
from triton.compiler.compiler import get_cache_invalidating_env_vars

from ... import _export as export
from .._algebra.printing import text
from .._program import Variant
from .._source.writer import write
from .configs import Choice, Configs, Selection
from .design import Design


def fingerprint_of(
    name: str, configs: Configs, choices: Mapping[Selection, list[Choice]], architecture: export.Architecture
) -> str:
    designs = [(key, each.settings, _described(each.design)) for key, group in choices.items() for each in group]
    options = sorted(get_cache_invalidating_env_vars().items()), knobs.runtime.debug, knobs.language.fp32_default
    tools = _own_code(), triton.__version__, options
    parts = name, configs.selectors, configs.is_tuned, configs.tuned, designs, architecture.name, tools
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _described(design: Design) -> tuple[Any, ...]:
    """The source with every mask, and what the launcher works out, which that source need not mention."""
    program, interface = design.program, design.program.interface
    sizes = [(at, dim, text(size)) for at, dim, size in (*interface.read, *interface.checked)]
    needs = [(each.name, text(need.value), need.least) for each, need in program.needs]
    others = [list(map(text, each)) for each in (*program.grids.values(), program.doubts, program.reaches)]
    helpers = [(name, _helper(each)) for name, each in program.body.imports.items()]
    source = write(program, Variant(precision=program.precision(design.types, is_nvidia=True))).text
    return source, helpers, design.parameters, design.kinds, design.constants, sizes, needs, others


def _helper(value: Any) -> str:
    """The key of a Triton function covers those that it calls, but in some releases not the constants it reads."""
    if isinstance(value, triton.JITFunction):
        key = value.cache_key
        return repr((key, sorted((name, repr(each)) for (name, _), (each, _) in value.used_global_vals.items())))
    return value.__name__ if isinstance(value, ModuleType) else repr(value)


@functools.cache
def _own_code() -> str:
    """In place of a version, which a checkout keeps as it changes."""
    digest = hashlib.sha256()
    for package in Path(__file__).parents[1], Path(export.__file__).parent, Path(__file__).parents[2] / "_runtime":
        for path in sorted([*package.rglob("*.py"), *package.glob("*.h")]):
            digest.update(path.read_bytes())
    return digest.hexdigest()
