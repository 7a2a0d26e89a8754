"""Preparing launches on one GPU: compiling, autotuning and remembering the winners."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton import knobs
from triton.runtime.errors import OutOfResources

from ..._runtime.replay import this_thread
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
    compiled: Any
    programs: int
    device: int
    templates: tuple[Template, ...]
    integers: tuple[Any, ...]

    def run(self, leading: Sequence[Any], slots: Sequence[Any]) -> None:
        """`leading` are the parameters and their offsets. Triton takes an address sooner than a tensor."""
        _, compiled, programs, device, templates, integers = self
        if not programs:
            return
        if torch._C._cuda_getDevice() != device:
            with torch.cuda.device(device):
                return self.run(leading, slots)
        if templates:
            _have_context(device)
            leading = [*leading, *[template.describe(slots[template.parameter]) for template in templates]]
        if this_thread.recorder is not None:
            tensors = {at: slot for at, slot in enumerate(slots) if isinstance(slot, Tensor)}
            arguments = [tensors.get(at, argument) for at, argument in enumerate(leading)]
            this_thread.recorder.note(compiled, programs, [*arguments, *integers])
        stream = torch._C._cuda_getCurrentRawStream(device)
        if getattr(knobs.runtime.launch_enter_hook, "calls", True):  # A profiler is listening.
            compiled[programs, 1, 1](*leading, *integers, stream=stream)
        else:
            metadata = compiled.function, compiled.packed_metadata, None, None, None
            compiled.run(programs, 1, 1, stream, *metadata, *leading, *integers)


def _have_context(device: int) -> None:
    """A new thread has none until it calls CUDA, and encoding a descriptor needs one."""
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
        runs = [functools.partial(launch.run, leading, arguments.slots) for _, launch in launches]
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
            return [(fits[0].candidate, Launch(self._variants.latest, None, 0, self._device.index, (), ()))]
        jobs = self._built([self._job(fit, arguments, self._describers) for fit in fits])
        # Stores through descriptors take shared memory, and not every use of a box compiles.
        again = [job.fit for job in jobs if job.templates and isinstance(self._binaries[job.specialization], Exception)]
        if len(again) == len(jobs):
            jobs = self._built([self._job(fit, arguments, {}) for fit in again])
        launches = []
        for fit, loaded, specialization, templates in jobs:
            if not isinstance(compiled := self._binaries[specialization], Exception):
                integers = tuple(fit.values[each.name] for each in loaded.source.variables)
                launch = Launch(loaded, compiled, fit.programs, self._device.index, templates, integers)
                launches.append((fit.candidate, launch))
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
