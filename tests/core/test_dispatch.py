"""A Triton that cannot build a kernel costs speed and one warning, never a result."""

import dataclasses
import subprocess
import sys
import warnings

import pytest
import torch

import foveal
from foveal import Causal
from foveal._core import dispatch as backends
from foveal._core.ops import operators
from foveal._core.planning.problem import Hardware
from tests.support.reference import compare

pytest.importorskip("triton")

from foveal._core.kernels import support
from foveal._core.kernels.common import launch


@pytest.fixture(autouse=True)
def _forget_failures(monkeypatch):
    monkeypatch.setattr(backends, "_failures", {})
    monkeypatch.setattr(backends, "_warned", set())
    backends.choose.cache_clear()
    yield
    backends.choose.cache_clear()


def _break(monkeypatch, kernel):
    def fail(*_):
        raise AttributeError("module 'gluon' has no attribute 'warp_specialize'")

    monkeypatch.setattr(kernel, "_loaded", {})
    monkeypatch.setattr(kernel, "_failed", {})
    monkeypatch.setattr(kernel, "compile", fail)


def _falls_back_with_one_warning(inputs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            compare(inputs, Causal())
    (message,) = (str(warning.message) for warning in caught if "foveal" in str(warning.message))
    assert "'hopper' cannot compile" in message
    assert "warp_specialize" in message
    with pytest.raises(foveal.UnsupportedError, match="cannot compile"):
        foveal.attention(*inputs, Causal(), backend="hopper")


def test_a_compile_error_names_its_root_cause(monkeypatch):
    def fail(*_):
        raise RuntimeError("at 3:4:\n    step(x)\n    ^") from AttributeError("no attribute 'warp_specialize'")

    kernel = launch.Kernel(None)
    monkeypatch.setattr(kernel, "compile", fail)
    with pytest.raises(launch.CompileError, match="AttributeError: no attribute 'warp_specialize'"):
        kernel._load(None, None, ())


@pytest.mark.hopper
@pytest.mark.parametrize("kernel", ["_forward", "_backward"])
def test_on_a_hopper_gpu(monkeypatch, kernel):
    from foveal._core.kernels import hopper

    _break(monkeypatch, getattr(hopper, kernel))
    inputs = [torch.randn(2, 200, 2, 32, device="cuda", dtype=torch.bfloat16) for _ in range(3)]
    _falls_back_with_one_warning(inputs)
    assert foveal.explain(*inputs, Causal()).backend == "portable"
    assert foveal.explain(*(tensor.half() for tensor in inputs), Causal()).backend == "hopper"


@pytest.mark.interpreter
def test_on_a_pretended_hopper_gpu(monkeypatch):
    """The interpreter stands in for the GPU on which `portable` takes over."""
    from foveal._core.kernels import hopper

    describe, hardware = operators.describe, Hardware("sm_90", 4, 227 << 10)
    monkeypatch.setattr(operators, "describe", lambda *call: dataclasses.replace(describe(*call), hardware=hardware))
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: None, raising=False)
    monkeypatch.setitem(support.OBJECTIONS, "hopper", lambda problem: None)
    monkeypatch.setattr(
        hopper._forward, "launch", lambda *call: launch.Kernel._load(hopper._forward, None, call[2], ())
    )
    _break(monkeypatch, hopper._forward)
    _falls_back_with_one_warning([torch.randn(1, 20, 1, 32).half() for _ in range(3)])


def test_the_cpu_needs_no_triton():
    code = (
        f"import sys; sys.path = {sys.path}; sys.modules['triton'] = None; import foveal, torch;"
        "x = torch.ones(1, 5, 1, 4, requires_grad=True); "
        "foveal.attention(x, x, x).sum().backward(); print(x.grad.sum())"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "tensor(20." in result.stdout, result.stderr
