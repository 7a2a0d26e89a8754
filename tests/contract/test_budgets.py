"""What planning, compiling and memory may cost."""

import functools
import subprocess
import sys
import tracemalloc

import pytest
import torch

import foveal
from foveal import Causal, Neighborhood, Window
from foveal._core.planning.plan import Tiling, make_plans
from tests.support.peaks import peak_bytes


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("pattern", [Causal(), Neighborhood(255)], ids=["causal", "neighborhood"])
def test_a_million_tokens_plan_in_little_memory(transposed, pattern):
    geometry = pattern._geometry((2**20,), (2**20,))
    tracemalloc.start()
    make_plans(Tiling(geometry.transposed() if transposed else geometry, (1, 1, 128), (1, 1, 64), transposed))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6


@pytest.mark.parametrize("pattern", [None, Causal(), Window(4095, 0)], ids=str)
def test_a_new_length_compiles_nothing(gpu, pattern, monkeypatch):
    from foveal._runtime import Kernel

    *inputs, grad = gpu.randn(4, 1, 32768, 1, 128)
    for length in [32768, 1, 16, 17, *range(32700, 32703)]:
        leaves = [tensor[:, :length].requires_grad_() for tensor in inputs]
        out = foveal.attention(*leaves, pattern, backend=gpu.backend)
        out.backward(grad[:, :length])
        monkeypatch.setattr(Kernel, "compile", lambda *_: pytest.fail("compiled again"))
        assert out.isfinite().all()


@pytest.mark.parametrize(("window", "dim"), [(21, 128), (7, 64)])
def test_gpu_memory(gpu, window, dim):
    """Training saves a byte an element and two numbers a query. Backward adds four more, and a float32 sum of dQ."""
    *leaves, grad = (gpu.randn(2, 64, 64, 1024 // dim, dim).requires_grad_() for _ in range(4))
    forward = functools.partial(foveal.attention, *leaves, Neighborhood(window), return_lse=True, backend=gpu.backend)
    forward_peak, step_peak = peak_bytes(forward), peak_bytes(lambda: torch.autograd.grad(forward()[0], leaves, grad))
    (out, lse), plan = forward(), 1 << 20
    saved = out.numel() + 2 * lse.nbytes
    assert peak_bytes(torch.no_grad()(forward)) <= out.nbytes + lse.nbytes + plan
    assert forward_peak <= out.nbytes + lse.nbytes + saved + plan
    assert step_peak <= 6 * out.nbytes + 5 * lse.nbytes + saved + 4 * plan


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("query", "kv_heads", "pattern", "megabytes"),
    [
        pytest.param((1, 384, 384, 4, 32), 4, Neighborhood(13), 900, marks=pytest.mark.thorough),
        ((1, 2048, 64, 16), 1, None, 300),
    ],
    ids=["large-map", "grouped-heads"],
)
def test_cpu_memory(query, kv_heads, pattern, megabytes):
    """Of the whole process, PyTorch's libraries aside. The logits of all pairs would take 348 GB and 1 GB."""
    key = (*query[:-2], kv_heads, query[-1])
    code = f"""
import re, sys
sys.path = {sys.path}
import torch
from foveal import *
torch.set_num_threads(2)
kilobytes = lambda field: int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
before = kilobytes("VmRSS")
leaves = [torch.randn(shape, requires_grad=True) for shape in {query, key, key}]
attention(*leaves, {pattern}).sum().backward()
print(kilobytes("VmHWM") - before)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert int(result.stdout) < megabytes << 10
