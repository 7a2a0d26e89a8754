"""The text of `N.c`."""

from __future__ import annotations

import struct
import textwrap
from importlib import resources

from .._runtime.expressions import Table
from . import signature
from .body import statements_of
from .header import FORMAT, header_of
from .model import Kernel, Launcher

_RUNTIME = "arithmetic.h", "driver.h", "contexts.h"
_WORDS_PER_LINE = 6


def _array(name: str, contents: bytes) -> str:
    """As little-endian words, which aligns it and compiles sooner than bytes. At least one zero byte follows."""
    padded = contents + bytes(8 - len(contents) % 8)
    words = [f"{word:#x}" if word else "0" for (word,) in struct.iter_unpack("<Q", padded)]
    lines = (",".join(words[at : at + _WORDS_PER_LINE]) for at in range(0, len(words), _WORDS_PER_LINE))
    return f"static const uint64_t {name}[] = {{\n" + ",\n".join(lines) + "\n};"


def _embedded(thing: Kernel | Table, name: str, data: str) -> str:
    if isinstance(thing, Kernel):
        fields = f'"{thing.name}", {data}, {thing.capability}, {thing.threads}, {thing.shared_memory}'
        return f"{_array(data, thing.cubin)}\nstatic const foveal_kernel {name} = {{{fields}}};"
    fields = f"{data}, {len(thing.contents)}, {max(thing.zeros, not thing.contents):d}"  # No allocation is empty.
    return f"{_array(data, thing.contents)}\nstatic const foveal_table {name} = {{{fields}}};"


def _function(name: str, statements: list[str]) -> str:
    head = f"static int {name}(foveal_call *call, const NineToothedTensor *arguments, const int *selectors) {{"
    lines = ["(void)call, (void)arguments, (void)selectors;", *statements]
    wrapped = (textwrap.fill(line, 120, initial_indent=" " * 4, subsequent_indent=" " * 8) for line in lines)
    return "\n".join([head, *wrapped, "}"])


def _entry(launcher: Launcher, variants: list[str], things: int) -> str:
    tensors = [f"argument{number}" for number in range(len(launcher.parameters))]
    selectors = [f"selector{number}" for number in range(len(launcher.selectors))]
    parameters = ["NineToothedStream stream", *(f"NineToothedTensor {t}" for t in tensors)]
    parameters += [f"int {selector}" for selector in selectors]
    lines = [
        f"static foveal_launcher launcher = {{PTHREAD_MUTEX_INITIALIZER, NULL, {things}}};",
        f"const NineToothedTensor arguments[] = {{{', '.join(tensors) or '{NULL, NULL, NULL}'}}};",
        f"const int selectors[] = {{{', '.join(selectors) or '0'}}};",
        "foveal_call call = {&launcher, stream, NULL, 0};",
        "int result = FOVEAL_NEXT_VARIANT;",
        *(f"if (result == FOVEAL_NEXT_VARIANT) result = {name}(&call, arguments, selectors);" for name in variants),
        "return foveal_leave(&call, result);",
    ]
    head = f"NineToothedResult launch_{launcher.name}(\n    " + ",\n    ".join(parameters) + ") {"
    return "\n".join([head, *(f"    {line}" for line in lines), "}"])


def _signature(launcher: Launcher) -> str:
    name, data = signature.symbol_of(launcher.name), f"foveal_json_{launcher.name}"
    return f"""\
/* The parameters, as JSON, for callers that load this at run time. */
{_array(data, signature.encode(launcher))}

#ifdef __cplusplus
extern "C"
#endif
const char *{name}(void);

const char *{name}(void) {{
    return (const char *){data};
}}"""


def source_of(launcher: Launcher) -> str:
    """It repeats the header, and so compiles by itself."""
    things: dict[Kernel | Table, int] = {}

    def register(thing: Kernel | Table) -> tuple[int, str]:
        number = things.setdefault(thing, len(things))
        return number, f"foveal_embedded{number}_{launcher.name}"

    names = [f"foveal_variant{number}_{launcher.name}" for number in range(len(launcher.variants))]
    bodies = [statements_of(variant, register) for variant in launcher.variants]
    parts = [
        header_of(launcher).rstrip(),
        f"#ifndef FOVEAL_RUNTIME_{FORMAT}\n#define FOVEAL_RUNTIME_{FORMAT}",
        *(resources.files(__package__).joinpath(name).read_text("ascii").rstrip() for name in _RUNTIME),
        "#endif",
        *(_embedded(each, register(each)[1], f"foveal_bytes{n}_{launcher.name}") for each, n in things.items()),
        *map(_function, names, bodies),
        _entry(launcher, names, len(things)),
        _signature(launcher),
    ]
    return "\n\n".join(parts) + "\n"
