"""Compiling a plan's kernels side by side, and ahead of the call that needs them. Most of it runs outside Python."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
from collections.abc import Iterator

import torch

from .kernel import Config, Kernel
from .launch_plan import Launch, LaunchPlan

_PATIENCE = 1.0  # Seconds before the user is told. A kernel in Triton's cache takes less.
_threads: dict[tuple[torch.device, Kernel, Config], threading.Thread] = {}


@functools.cache
def _announce() -> None:
    logging.getLogger("foveal").warning("foveal is compiling its kernels. Later runs take them from Triton's cache.")


def _warm(device: torch.device, launch: Launch) -> None:
    """Fill Triton's caches. A failure recurs when the kernel is loaded."""
    with contextlib.suppress(Exception), torch.cuda.device(device):
        launch.kernel.warm(launch.config, launch.arguments)


def _start(device: torch.device, plan: LaunchPlan) -> Iterator[threading.Thread]:
    for step in plan.steps:
        if isinstance(step, Launch) and not step.kernel.is_loaded(device, step.config):
            key = device, step.kernel, step.config
            if key not in _threads:
                thread = threading.Thread(target=_warm, args=(device, step), name="foveal-compile")
                thread.start()
                _threads[key] = thread
            yield _threads[key]


def compile_together(device: torch.device, plan: LaunchPlan) -> None:
    """Compile a plan's new kernels. Those of its sequel start too, and are not waited for."""
    if not (threads := list(_start(device, plan))):
        return
    timer = threading.Timer(_PATIENCE, _announce)
    timer.start()
    try:
        if plan.sequel is not None:
            with contextlib.suppress(Exception):  # It recurs if that plan is ever needed.
                list(_start(device, plan.sequel()))
        for thread in threads:
            thread.join()
    finally:
        timer.cancel()
