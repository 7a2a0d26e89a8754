"""Preparing launches on one GPU: compiling, autotuning and remembering the winners."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.runtime.errors import OutOfResources

from ..._runtime import Descriptor, torch_compat
from ..._runtime.launchers import View, launch_of
from .. import _cache
from .._lowering.functions import KernelError, TooLarge
from .._program import padded
from .arguments import Arguments
from .candidates import Candidate
from .compiling import VECTOR_BYTES, Compiler, DoesNotFit, Specialization, facts
from .descriptors import Describer, Template
from .loading import Loaded
from .trials import race
from .variants import Fit, Variants

_thread = threading.local()


class Launch(NamedTuple):
    """Good for all arguments with the same shapes, strides, types and alignments."""

    loaded: Loaded
    device: int
    start: Callable[..., None] | None
    """None if there are no programs."""

    def run(self, tensors: Sequence[Any], addresses: Sequence[Any]) -> None:
        """Launch on the parameters and their offsets. `addresses` are the same, with an address for each tensor."""
        _, device, start = self
        if start is None:
            return
        if torch_compat.current_device() != device:
            with torch.cuda.device(device):
                return self.run(tensors, addresses)
        _have_context(device)
        start(tensors, addresses, torch_compat.current_raw_stream(device))


def _bind(compiled: Any, programs: int, values: int, templates: Sequence[Template], integers: Sequence[Any]) -> Any:
    """Pack a launch whose first `values` arguments come with each call."""
    forms = (Descriptor(View(each.parameter), each.form.shape, each.form.strides, each.form) for each in templates)
    return launch_of(compiled, programs, (*map(View, range(values)), *forms, *integers)).bind()


def addresses_of(values: Sequence[Any]) -> list[Any]:
    return [value.data_ptr() if isinstance(value, Tensor) else value for value in values]


def _have_context(device: int) -> None:
    """A new thread has none until it calls CUDA, and the driver needs one."""
    if not hasattr(_thread, "has_context"):
        torch.cuda.set_device(device)
        _thread.has_context = True


class _Job(NamedTuple):
    fit: Fit
    loaded: Loaded
    specialization: Specialization
    templates: tuple[Template, ...]


class Gpu:
    def __init__(self, variants: Variants, device: torch.device) -> None:
        self._variants, self._program, self._device = variants, variants.program, device
        properties = torch.cuda.get_device_properties(device)
        shared = getattr(properties, "shared_memory_per_block_optin", None) or properties.shared_memory_per_block
        self._compiler = Compiler(self._program, shared)
        has_engine = properties.major == 9 and not torch.version.hip
        self._describers = {
            at: Describer(self._program, at, box) for at, box in self._program.boxes.items() if has_engine
        }
        self._binaries: dict[Specialization, Any] = {}
        self._winners: dict[Any, Candidate] = {}
        general = variants.general.source
        helpers = [getattr(each, "cache_key", None) for each in general.imports.values()]
        self._identity = _cache.digest(general.text, helpers, variants.candidates, properties.name, triton.__version__)

    def prepare(self, arguments: Arguments) -> tuple[Launch, bool]:
        """Also whether it is final: nothing can be timed while a CUDA graph is captured."""
        _have_context(self._device.index)
        key = self._class_of(arguments)
        if (winner := self._winner(key)) is not None:
            with contextlib.suppress(KernelError):  # Its grids may disagree at these sizes.
                return self._launches([self._variants.fit(winner, arguments)], arguments)[0][1], True
        fits = self._variants.fits(arguments)
        if len(fits) == 1 or not fits[0].programs or torch.cuda.is_current_stream_capturing():
            return self._first(fits, arguments), len(fits) == 1 or not fits[0].programs
        launches = self._launches(fits, arguments)
        leading = [*arguments.slots, *arguments.offsets]
        runs = [functools.partial(launch.run, leading, addresses_of(leading)) for _, launch in launches]
        written = [arguments.slots[at] for at in self._program.written]
        try:
            times = race(runs, written, self._device) if len(runs) > 1 else [0.0]
        except torch.OutOfMemoryError:  # There is no room for copies of the outputs.
            return launches[0][1], True
        winner, launch = launches[times.index(min(times))]
        self._winners[key] = winner
        _cache.remember(
            _cache.digest(self._identity, key), {"kernel": self._program.interface.name, "winner": str(winner)}
        )
        return launch, True

    def _class_of(self, arguments: Arguments) -> tuple[Any, ...]:
        """Launches that share a winner: sizes within a factor of two, and the same layouts, types and constants."""
        slots: list[Any] = []
        for parameter, slot in zip(self._program.parameters, arguments.slots, strict=True):
            if isinstance(slot, Tensor):
                strides = tuple(stride if stride < 2 else 2 + (stride % 8 > 0) for stride in slot.stride())
                slots.append((tuple(map(padded, slot.shape)), strides, slot.data_ptr() % VECTOR_BYTES == 0))
            elif parameter.root.constexpr:
                slots.append(repr(slot))
        constants = (arguments.values[each.name] for each in self._program.interface.constexprs.values())
        return *slots, *constants, *arguments.types(self._program), self._precision(arguments)

    def _winner(self, key: tuple[Any, ...]) -> Candidate | None:
        candidates = self._variants.candidates
        if len(candidates) > 1 and key not in self._winners:
            entry = _cache.recall(_cache.digest(self._identity, key))
            name = entry.get("winner") if isinstance(entry, dict) else None
            for candidate in candidates:
                if str(candidate) == name:
                    self._winners[key] = candidate
        return self._winners.get(key)

    def _first(self, fits: list[Fit], arguments: Arguments) -> Launch:
        for fit in fits[:-1]:
            with contextlib.suppress(KernelError):
                return self._launches([fit], arguments)[0][1]
        return self._launches(fits[-1:], arguments)[0][1]

    def _launches(self, fits: list[Fit], arguments: Arguments) -> list[tuple[Candidate, Launch]]:
        """Of those that compile and fit the GPU. Raises if none does."""
        if not fits[0].programs:
            return [(fits[0].candidate, Launch(self._variants.latest, self._device.index, None))]
        jobs = self._built([self._job(fit, arguments, self._describers) for fit in fits])
        # Stores through descriptors take shared memory, and not every use of a box compiles.
        again = [job.fit for job in jobs if job.templates and isinstance(self._binaries[job.specialization], Exception)]
        if len(again) == len(jobs):
            jobs = self._built([self._job(fit, arguments, {}) for fit in again])
        launches = []
        for fit, loaded, specialization, templates in jobs:
            if not isinstance(compiled := self._binaries[specialization], Exception):
                integers = tuple(fit.values[each.name] for each in loaded.source.variables)
                start = _bind(
                    compiled, fit.programs, len(arguments.slots) + len(arguments.offsets), templates, integers
                )
                launches.append((fit.candidate, Launch(loaded, self._device.index, start)))
        if launches:
            return launches
        error = self._binaries[jobs[0].specialization]
        if isinstance(error, KernelError):
            raise KernelError(*error.args) from error.__cause__
        message = f"no configuration fits this GPU. With {jobs[0].fit.candidate}, {error}"
        raise self._program.origin.error(message, TooLarge)

    def _precision(self, arguments: Arguments) -> str | None:
        return self._program.precision(arguments.types(self._program), is_nvidia=not torch.version.hip)

    def _job(self, fit: Fit, arguments: Arguments, describers: dict[int, Describer]) -> _Job:
        program, slots = self._program, arguments.slots
        variant = program.variant(fit.values, arguments.types(program))
        found = (each.template(slots[at], fit.values) for at, each in describers.items() if not variant.is_wide)
        templates = tuple(filter(None, found))
        boxes = tuple((each.parameter, each.contiguous) for each in templates)
        variant = variant._replace(boxes=boxes, precision=self._precision(arguments))
        loaded, types = self._variants[variant], (*arguments.types(program), *(each.type for each in templates))
        aligned = [isinstance(slot, Tensor) and slot.data_ptr() % VECTOR_BYTES == 0 for slot in slots]
        known = facts(program, loaded, types, fit.values, slots, aligned)
        return _Job(
            fit, loaded, Specialization(variant, types, *known, fit.candidate.warps, fit.candidate.stages), templates
        )

    def _built(self, jobs: list[_Job]) -> list[_Job]:
        new = {job.specialization: job.loaded for job in jobs if job.specialization not in self._binaries}
        results = self._compiler.compile_all([(loaded, specialization) for specialization, loaded in new.items()])
        for specialization, compiled in zip(new, results, strict=True):
            try:
                if not isinstance(compiled, Exception):
                    compiled[1, 1, 1]  # Loads it, without a launch.
            except OutOfResources as error:
                compiled = DoesNotFit(f"it needs {error.required} of {error.name}, and the GPU has {error.limit}")
            self._binaries[specialization] = compiled
        return jobs
