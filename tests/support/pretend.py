"""Planning and compiling for a GPU that is not there. Import it in a process without Triton's interpreter."""

import contextlib
import time
from unittest import mock

from triton.backends.compiler import GPUTarget

from foveal import _runtime
from foveal._core.planning.problem import Hardware
from foveal._runtime import Kernel, binding
from foveal._runtime.triton_compat import targeting

SHARED_MEMORY = {"sm_80": 163, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99, "gfx942": 64}  # KB


def target_of(architecture):
    is_nvidia = architecture.startswith("sm_")
    return GPUTarget("cuda", int(architecture[3:]), 32) if is_nvidia else GPUTarget("hip", architecture, 64)


@contextlib.contextmanager
def compiling_for(architecture):
    """Meanwhile CPU tensors count as that GPU's, and their kernels are compiled but not launched.

    It gives a dict with each binary and the seconds that it took, by kernel and config.
    """
    hardware, kernels = Hardware(architecture, 100, SHARED_MEMORY[architecture] << 10), {}

    def load(kernel, device, config, arguments):
        if (kernel, config) not in kernels:
            start = time.perf_counter()
            kernels[kernel, config] = kernel.compile(config, arguments), time.perf_counter() - start
        return kernels[kernel, config][0]

    with (
        targeting(architecture, target_of(architecture)),
        mock.patch.object(Hardware, "of", return_value=hardware),
        mock.patch.object(Kernel, "load", load),
        mock.patch.object(binding, "compile_together"),
        mock.patch.object(binding, "is_packable", return_value=False),
        mock.patch.object(binding, "launch_of", return_value=mock.Mock()),
    ):
        _runtime.clear()
        yield kernels
