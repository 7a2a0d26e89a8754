"""The text of `N.h`. Programs are compiled against it, so what it declares keeps its meaning."""

from __future__ import annotations

import re

from .._runtime.dtypes import DTYPES, NUMBERED
from .model import Kind, Launcher, Scalar, Tensor

FORMAT = 1
"""Rises when callers of an exported launcher would have to change."""

_ENUMERATORS = ",\n".join(f"    NINETOOTHED_{DTYPES[name].long_name.upper()}" for name in NUMBERED)
SHARED_HEADER = f"""\
#ifndef NINETOOTHED_H
#define NINETOOTHED_H

#include <stdint.h>

#define NINETOOTHED_TRUE 1
#define NINETOOTHED_FALSE 0
#define NINETOOTHED_NONE 0

enum NineToothedDataType {{
{_ENUMERATORS}
}};

/* `shape` and `strides` are host arrays, and strides count elements. `data` is device memory, except for a scalar. */
typedef struct {{
    void *data;
    uint64_t *shape;
    int64_t *strides;
}} NineToothedTensor;

/* A CUstream or cudaStream_t. */
typedef void *NineToothedStream;

/* A CUresult: 0 for success, and 1 for arguments that the launcher cannot serve. */
typedef int NineToothedResult;

#endif
"""
"""The text of `ninetoothed.h`. Every exported header repeats it, under the same guard."""


def _described(kind: Kind) -> str:
    if isinstance(kind, Tensor):
        return f"{DTYPES[kind.dtype].long_name}, rank {kind.rank}" + ", or null data" * kind.optional
    if isinstance(kind, Scalar):
        return f"{DTYPES[kind.dtype].long_name} scalar, read from the host as {DTYPES[kind.dtype].read_as}"
    return "ignored"


def _comment(launcher: Launcher) -> str:
    lines = [*launcher.summary.splitlines(), ""] if launcher.summary else []
    for selection, kinds in launcher.forms.items():
        if selection:
            lines.append(
                f"With {', '.join(f'{n} = {v:d}' for n, v in zip(launcher.selectors, selection, strict=True))}:"
            )
        lines += [f"  {name}: {_described(kind)}" for name, kind in zip(launcher.parameters, kinds, strict=True)]
    # Nothing may end the comment, start another, or splice lines.
    harmless = (re.sub(r"[^ -~]|\\|(?<=\*)/|(?<=/)\*|(?<=\?)\?", " ", line) for line in lines)
    return "\n".join(["/*", *(f" * {line}".rstrip() for line in harmless), " */"])


def header_of(launcher: Launcher) -> str:
    name = launcher.name
    architectures = ", ".join(sorted({f"sm_{kernel.capability}" for kernel in launcher.kernels})) or "any GPU"
    parameters = ",\n    ".join(
        [
            "NineToothedStream /* stream */",
            *(f"NineToothedTensor /* {each} */" for each in launcher.parameters),
            *(f"int /* {each} */" for each in launcher.selectors),
        ]
    )
    return f"""\
/* Exported by foveal for {architectures}. Compile {name}.c as C or C++, and link with -ldl -lpthread. */

{SHARED_HEADER}
#ifndef FOVEAL_FORMAT_{name}
#define FOVEAL_FORMAT_{name} {FORMAT}

#ifdef __cplusplus
extern "C" {{
#endif

{_comment(launcher)}
NineToothedResult launch_{name}(
    {parameters});

#ifdef __cplusplus
}}
#endif

#endif
"""
