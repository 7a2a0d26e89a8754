"""What planning, compiling and memory may cost."""

import subprocess
import sys
import tracemalloc

import pytest
import torch

import foveal
from foveal import Causal, Neighborhood, Window
from foveal.planning.plan import Tiling, make_plans


@pytest.mark.parametrize("transposed", [False, True])
def test_the_plan_of_a_million_causal_tokens_is_small(transposed):
    geometry = Causal()._geometry((2**20,), (2**20,))
    tracemalloc.start()
    make_plans(Tiling(geometry.transposed() if transposed else geometry, (1, 1, 128), (1, 1, 64), transposed))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6


@pytest.mark.parametrize("pattern", [None, Causal(), Window(4095, 0)], ids=str)
def test_a_new_length_compiles_nothing(gpu, pattern, monkeypatch):
    from foveal.backends.gpu.launch import Kernel

    *inputs, grad = gpu.randn(4, 1, 32768, 1, 128)
    for length in [32768, 1, 16, 17, *range(32700, 32703)]:
        leaves = [tensor[:, :length].requires_grad_() for tensor in inputs]
        out = foveal.attention(*leaves, pattern, backend=gpu.backend)
        out.backward(grad[:, :length])
        monkeypatch.setattr(Kernel, "compile", lambda *_: pytest.fail("compiled again"))
        assert out.isfinite().all()


def test_gpu_memory(gpu):
    """Beyond results: `lse`, two numbers a query, the plan, and one float32 sum of the query's gradient."""
    *leaves, grad = (gpu.randn(2, 64, 64, 8, 128).requires_grad_() for _ in range(4))
    torch.cuda.reset_peak_memory_stats()
    before, plan = torch.cuda.memory_allocated(), 1 << 20
    out, lse = foveal.attention(*leaves, Neighborhood(21), return_lse=True, backend=gpu.backend)
    assert torch.cuda.max_memory_allocated() - before <= out.nbytes + lse.nbytes + plan
    torch.autograd.grad(out, leaves, grad)
    assert torch.cuda.max_memory_allocated() - before <= 6 * out.nbytes + 3 * lse.nbytes + 4 * plan


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_cpu_memory_of_a_large_map():
    """The whole process, PyTorch's libraries aside. A dense mask alone would take 21 GB."""
    code = f"""
import re, sys
sys.path = {sys.path}
import foveal, torch
kilobytes = lambda field: int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
before = kilobytes("VmRSS")
leaves = [torch.randn(1, 384, 384, 4, 32, requires_grad=True) for _ in range(3)]
foveal.attention(*leaves, foveal.Neighborhood(13)).sum().backward()
print(kilobytes("VmHWM") - before)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert int(result.stdout) < 900 << 10
