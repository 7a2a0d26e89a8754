"""Ranking the choices for a selection: by timing them, or by the winners that an earlier build recorded."""

from __future__ import annotations

import csv
import functools
import io
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ... import _export as export
from ..._runtime.dtypes import DTYPES
from .._lowering.functions import KernelError
from .._runtime.kernel import Kernel
from .._runtime.trials import race
from .configs import Choice, Configs, Selection
from .design import Design

UNKNOWN_SIZE = 256


def device_for(architecture: export.Architecture) -> torch.device | None:
    """The current GPU, if it is of that architecture."""
    if torch.version.hip or not torch.cuda.is_available():
        return None
    is_same = export.architecture_of().capability == architecture.capability
    return torch.device("cuda", torch.cuda.current_device()) if is_same else None


def timed(choices: list[Choice], device: torch.device) -> list[Choice]:
    """Fastest first, and then those that cannot run on trial arguments."""
    if len(choices) < 2:
        return choices
    runs, failure = {}, ""
    written: dict[int, torch.Tensor] = {}
    tensors: dict[tuple[Any, ...], torch.Tensor] = {}
    try:
        for at, (design, _) in enumerate(choices):
            program, arguments = design.program, _arguments(design, device, tensors)
            symbols = {key: design.known[each].constant for key, each in program.interface.constexprs.items()}
            kernel = Kernel(program.interface.name, None, program, [design.candidate])
            try:
                kernel(*arguments, **symbols)
            except KernelError as error:
                failure = failure or str(error)
                continue
            runs[at] = functools.partial(kernel, *arguments, **symbols)
            written |= {id(arguments[place]): arguments[place] for place in program.written}
        times = dict(zip(runs, race(list(runs.values()), list(written.values()), device), strict=True)) if runs else {}
    except torch.OutOfMemoryError as error:
        times, failure = {}, str(error)
    if not times:
        message = f"nothing can be timed with unknown sizes of {UNKNOWN_SIZE}, so the first config that fits is taken"
        warnings.warn(f"{message}: {failure}", stacklevel=1)
    return [choices[at] for at in sorted(range(len(choices)), key=lambda at: times.get(at, float("inf")))]


def _arguments(design: Design, device: torch.device, tensors: dict[tuple[Any, ...], torch.Tensor]) -> list[Any]:
    """Rivals share `tensors`. Integers in them are 0, as they may be indices. The user's generator is left alone."""
    arguments = []
    for at, (parameter, kind) in enumerate(zip(design.program.parameters, design.kinds, strict=True)):
        if isinstance(kind, export.Ignored):
            arguments.append(design.constants[parameter.variable])
            continue
        dtype = getattr(torch, DTYPES[kind.dtype].long_name)
        if isinstance(kind, export.Scalar):
            arguments.append(1.0 if dtype.is_floating_point else True if dtype is torch.bool else 1)
            continue
        shape = tuple(max(design.at_size(size, UNKNOWN_SIZE), 0) for size in parameter.shape)
        if (key := (at, shape, dtype)) not in tensors:
            tensors[key] = torch.zeros(shape, dtype=dtype, device=device)
            if dtype.is_floating_point:
                tensors[key].normal_(generator=torch.Generator(device).manual_seed(at))
        arguments.append(tensors[key])
    return arguments


def _heading(configs: Configs) -> list[str]:
    return ["arch", *configs.selectors, *configs.tuned]


def table_of(configs: Configs, architecture: export.Architecture, winners: Mapping[Selection, Choice]) -> bytes:
    """The contents of `N.csv`."""
    rows = [[architecture.name, *selection, *choice.settings] for selection, choice in winners.items()]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([_heading(configs), *rows])
    return text.getvalue().encode()


def recorded(folder: Path, name: str, configs: Configs) -> list[list[str]]:
    """The rows of `N.csv`, if an earlier build left it so, with these columns."""
    if not export.is_intact(folder, name, [".csv"]):
        return []
    heading, *rows = csv.reader(io.StringIO(Path(folder, f"{name}.csv").read_text("utf-8")))
    return rows if heading == _heading(configs) else []


def as_recorded(
    choices: list[Choice], rows: list[list[str]], architecture: export.Architecture, selection: Selection
) -> list[Choice]:
    """The recorded winner first, if it is among them."""
    return sorted(choices, key=lambda each: [architecture.name, *map(str, selection), *each.settings] not in rows)
