"""Compiling ahead makes the right kernels, and leaves the rest of the process alone."""

import os
import subprocess
import sys
import threading
import time
import warnings

import pytest
import torch

from foveal._runtime import Kernel, Planner, compiling

pytest.importorskip("triton")


def test_sequels_and_configs_on_a_pretended_gpu():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tests.support.pretended_plans"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-4000:]


def compile_with_a_sequel(monkeypatch, compile_sequel, swaps_filters):
    def warm(device, launch):
        if launch.config == "backward":
            compile_sequel()

    monkeypatch.setattr(compiling, "_threads", {})
    monkeypatch.setattr(compiling, "_warm", warm)
    monkeypatch.setattr(compiling, "swaps_warning_filters", lambda: swaps_filters)
    kernel, planner = Kernel(None), Planner(torch.device("cpu"))
    planner.launch(kernel, 1, "forward")
    planner.expect(lambda buffers: buffers[0].planner.launch(kernel, 1, "backward"), [planner.empty((1,), torch.int32)])
    compiling.compile_together(planner.device, planner.finish(None))


def test_a_compiler_that_swaps_warning_filters_does_not_outlive_the_call(monkeypatch):
    def compile_as_triton_3_6():
        with warnings.catch_warnings():
            time.sleep(0.1)

    before = list(warnings.filters)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compile_with_a_sequel(monkeypatch, compile_as_triton_3_6, swaps_filters=True)
    compiling.finish_compiling()
    assert warnings.filters == before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_fork_waits_for_the_sequel_and_the_call_does_not(monkeypatch):
    returned, compiled = threading.Event(), threading.Event()

    def compile_slowly():
        if returned.wait(10):
            time.sleep(0.1)
            compiled.set()

    compile_with_a_sequel(monkeypatch, compile_slowly, swaps_filters=False)
    returned.set()
    if (child := os.fork()) == 0:
        os._exit(int(not compiled.is_set()))
    assert os.waitpid(child, 0)[1] == 0
