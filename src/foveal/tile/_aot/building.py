"""Exporting several designs behind one launcher, unless an earlier build has done so."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ... import _export as export
from .._lowering.functions import KernelError
from . import library
from .configs import Choice, Configs, Selection


class _Lazy:
    """Builds at the first call. If that fails, the next one tries again."""

    def __init__(self, make: Callable[[], Callable[..., None]]) -> None:
        self._make, self._lock = make, threading.Lock()
        self._function: Callable[..., None] | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> _Lazy:
        return self

    def __call__(self, *arguments: Any) -> None:
        if self._function is None:
            with self._lock:
                self._function = self._function or self._make()
        self._function(*arguments)


def build(configs: Configs, name: str | None, folder: Path, arch: str | None, is_lazy: bool) -> Callable[..., None]:
    if name is not None:
        export.check_name(name)
    if arch is not None:
        export.architecture_of(arch)
    make = functools.partial(_built, configs, name, folder, arch)
    return _Lazy(make) if is_lazy else make()


def _built(configs: Configs, kernel_name: str | None, folder: Path, arch: str | None) -> Callable[..., None]:
    name, choices = configs.choices(kernel_name)

    from . import tuning
    from .fingerprint import fingerprint_of
    from .variants import check_compiler

    suffixes = (*library.SUFFIXES, ".fingerprint", *[".csv"] * configs.is_tuned)
    export.check_writable(folder, name, suffixes)
    architecture = export.architecture_of(arch)
    device = tuning.device_for(architecture) if configs.is_tuned else None
    digest = fingerprint_of(name, configs, choices, architecture)
    # What was tuned on a GPU serves everywhere. What was not is built again where it can be.
    on_gpu = f"{digest} tuned\n".encode()
    mark = f"{digest}\n".encode() if device is None else on_gpu
    designs = {selection: [choice.design for choice in group] for selection, group in choices.items()}
    with library.turn(folder, name):
        if export.is_intact(folder, name, suffixes) and (folder / f"{name}.fingerprint").read_bytes() in (mark, on_gpu):
            return library.loaded(folder, name, designs)
        for group in choices.values():
            check_compiler(group[0].design)
        rows, winners, variants = tuning.recorded(folder, name, configs), {}, []
        for selection, group in choices.items():
            if device is None:
                group = tuning.as_recorded(group, rows, architecture, selection)
            else:
                group = tuning.timed(group, device)
            winners[selection], own = _first_that_fits(group, architecture, selection)
            variants += own
        others = {".fingerprint": mark}
        if configs.is_tuned:
            others[".csv"] = tuning.table_of(configs, architecture, winners)
        parameters = next(iter(winners.values())).design.parameters
        launcher = export.Launcher(name, parameters, tuple(variants), configs.selectors, library.SUMMARY)
        return library.written(launcher, folder, others, designs)


def _first_that_fits(
    choices: list[Choice], architecture: export.Architecture, selection: Selection
) -> tuple[Choice, list[export.Variant]]:
    from .variants import variants_of

    errors = []
    for choice in choices:
        try:
            return choice, variants_of(choice.design, architecture, selection)
        except KernelError as error:
            errors.append(error)
    raise errors[0]
