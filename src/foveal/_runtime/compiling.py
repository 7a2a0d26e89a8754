"""Compiling a plan's kernels side by side, and ahead of the call that needs them. Most of it runs outside Python."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import os
import threading
import warnings
from collections.abc import Iterator

import torch

from .kernel import Config, Kernel, swaps_warning_filters
from .launch_plan import Launch, LaunchPlan

_PATIENCE = 1.0  # Seconds before the user is told. A kernel in Triton's cache takes less.
_RARELY = 1_000_003  # New objects between collections. No program would choose this very number.
_threads: dict[tuple[torch.device, Kernel, Config], _Compilation] = {}


@functools.cache
def _announce() -> None:
    logging.getLogger("foveal").warning("foveal is compiling its kernels. Later runs take them from Triton's cache.")


class _Compilation(threading.Thread):
    """Compiles a kernel, once the one before it is traced.

    Tracing holds Python's lock, so side by side all kernels would finish it last. In turns, one kernel's tracing
    overlaps the later stages of those before it.
    """

    def __init__(self, device: torch.device, launch: Launch, turn: threading.Event | None) -> None:
        # Started from a daemon thread, as autograd's are, it would be one too, and be killed at exit inside LLVM.
        super().__init__(name="foveal-compile", daemon=False)
        self._job: tuple[torch.device, Launch] | None = device, launch
        self._turn, self.traced = turn, threading.Event()

    def run(self) -> None:
        job, self._job = self._job, None
        assert job is not None
        try:
            if self._turn is not None:
                self._turn.wait()
            _warm(*job)
        finally:
            self.traced.set()


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """Hold back the collector of cycles, which would take a third of a trace's time, and then pass the turn on."""
    thread = threading.current_thread()
    with contextlib.ExitStack() as stack:
        if isinstance(thread, _Compilation):
            stack.callback(thread.traced.set)
            stack.enter_context(_collecting_rarely())
        yield


@contextlib.contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Raise the collector's threshold. The program runs on meanwhile, and whatever it sets itself stays."""
    usual = gc.get_threshold()[0]
    if not 0 < usual < _RARELY:
        yield
        return
    gc.set_threshold(_RARELY)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == _RARELY:
            gc.set_threshold(usual)


def _warm(device: torch.device, launch: Launch) -> None:
    """Fill Triton's caches. A failure recurs when the kernel is loaded."""
    with contextlib.suppress(Exception), torch.cuda.device(device):
        launch.kernel.warm(launch.config, launch.arguments, _tracing)


def _new_launches(device: torch.device, plan: LaunchPlan) -> list[Launch]:
    return [step for step in plan.steps if isinstance(step, Launch) and not step.kernel.is_loaded(device, step.config)]


def _start(device: torch.device, plan: LaunchPlan) -> list[_Compilation]:
    threads = []
    for launch in _new_launches(device, plan):
        if (key := (device, launch.kernel, launch.config)) not in _threads:
            earlier = list(_threads.values())
            thread = _Compilation(device, launch, earlier[-1].traced if earlier else None)
            thread.start()
            _threads[key] = thread
        threads.append(_threads[key])
    return threads


def compile_together(device: torch.device, plan: LaunchPlan) -> None:
    """Compile a plan's new kernels. Those of its sequel start too, and go on after the call where that is safe."""
    if not _new_launches(device, plan):
        return
    timer, waits_for_all = threading.Timer(_PATIENCE, _announce), swaps_warning_filters()
    with contextlib.ExitStack() as stack:
        timer.start()
        stack.callback(timer.cancel)
        if waits_for_all:
            stack.enter_context(warnings.catch_warnings())
            stack.callback(finish_compiling)
        threads = _start(device, plan)
        if plan.sequel is not None:
            with contextlib.suppress(Exception):  # It recurs if that plan is ever needed.
                _start(device, plan.sequel())
        for thread in threads:
            thread.join()


def finish_compiling() -> None:
    """Wait for the kernels that are being compiled ahead."""
    for thread in list(_threads.values()):
        thread.join()


# A child would inherit a thread's pipe to the assembler, and the thread would wait for as long as the child lives.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=finish_compiling)
