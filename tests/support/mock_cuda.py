"""Running exported launchers against `c/mock_cuda.c`."""

import ctypes
import functools
import importlib.util
import json
import shutil
import tempfile
from ctypes import byref, c_void_p
from pathlib import Path

import pytest
import torch

from foveal import _export as export
from foveal._export.calling import CTensor
from tests.support.c_program import SOURCES, run

pytestmark = [
    pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton, and its cuda.h"),
    pytest.mark.xdist_group("export"),
]
needs_cpp = pytest.mark.skipif(shutil.which("c++") is None, reason="needs a C++ compiler")


def cuda_include():
    return Path(importlib.util.find_spec("triton").origin).with_name("backends") / "nvidia" / "include"


@functools.cache
def _folder():
    """The library has no soname, so loading it does not hide a real driver."""
    folder = tempfile.TemporaryDirectory()
    library = Path(folder.name, "libcuda.so.1")
    flags = "-shared", "-fPIC", "-Wl,-Bsymbolic", "-Wall", "-Werror"
    run("cc", *flags, "-I", cuda_include(), SOURCES / "mock_cuda.c", "-o", library, "-lpthread")
    return folder


def library_path():
    return Path(_folder().name, "libcuda.so.1")


def build(folder, name, driver=None):
    """`N.c` as a library that opens the mock."""
    with tempfile.TemporaryDirectory() as built:
        choice = f'-DFOVEAL_CUDA_DRIVER="{driver or library_path()}"'
        run("cc", "-shared", "-fPIC", choice, Path(folder, f"{name}.c"), "-o", Path(built, f"{name}.so"), "-ldl")
        return export.load(built, name)


def launch(exported, *arguments, stream=None):
    """The C function's result, without the checks of the Python callable."""
    converted = (CTensor.of(a.data_ptr(), a.shape, a.stride()) if torch.is_tensor(a) else a for a in arguments)
    return exported.function(stream, *(CTensor() if each is None else each for each in converted))


class Driver:
    """Device 0 is like an H200; 1 has 20 multiprocessors, 2 has little shared memory, and 3 is sm_86."""

    def __init__(self, log):
        self.library, self._log = ctypes.CDLL(str(library_path())), log
        self.environment = {"MOCK_CUDA_LOG": str(log), "LD_LIBRARY_PATH": str(library_path().parent)}

    def new_context(self, device=0):
        context = c_void_p()
        self.library.cuDevicePrimaryCtxRetain(byref(context), device)
        self.library.cuCtxSetCurrent(context)
        return context

    def current_context(self):
        context = c_void_p()
        self.library.cuCtxGetCurrent(byref(context))
        return context.value

    def new_stream(self):
        stream = c_void_p()
        assert self.library.cuStreamCreate(byref(stream), 1) == 0
        return stream

    def fail(self, function, code):
        self.library.mock_fail(function.encode(), code)

    def take(self, *calls):
        """What it has logged since the last time, of these calls or else of all."""
        events = [json.loads(line) for line in self._log.read_text().splitlines()]
        self._log.write_text("")
        for event in events:
            if "parameters" in event:
                event["parameters"] = [bytes.fromhex(each) for each in event["parameters"].split()]
        return [event for event in events if not calls or event["call"] in calls]


@pytest.fixture(name="driver")
def driver_fixture(tmp_path_factory, monkeypatch):
    """With a new context as the current one."""
    log = tmp_path_factory.mktemp("driver") / "log"
    log.touch()
    monkeypatch.setenv("MOCK_CUDA_LOG", str(log))
    mock = Driver(log)
    mock.fail("", 0)
    mock.new_context()
    return mock
