"""Compiling kernels, launching them, and the device memory that launches read. It knows nothing of attention.

A *planning function* takes `Buffer`s in place of tensors and tells their `Planner` what to allocate and launch. The
result is a `LaunchPlan`, a value without data. `binding` makes it ready to run, and `_export` prints it as C.

Start at `calls.run`. A repeated call goes from there to `binding.BoundPlan.run` and `launchers.DriverLaunches.start`.
"""

from .buffers import Buffer, Descriptor, Layout
from .cache import clear, memoize
from .calls import planned, run, run_function
from .kernel import Config, Kernel
from .launch_plan import LaunchPlan, Planner

__all__ = [
    "Buffer",
    "Config",
    "Descriptor",
    "Kernel",
    "LaunchPlan",
    "Layout",
    "Planner",
    "clear",
    "memoize",
    "planned",
    "run",
    "run_function",
]
