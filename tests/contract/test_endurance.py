"""Long runs, and running out of memory."""

import contextlib
import gc
import resource
from pathlib import Path
from random import Random

import pytest
import torch

import foveal
from foveal import Causal, Lengths, Neighborhood, Window
from tests.support.reference import compare

CALLS = 10_000


def _host_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def _held():
    gc.collect()
    return _host_megabytes(), torch.cuda.memory_allocated() / 1e6


@pytest.mark.thorough
@pytest.mark.gpu
def test_changing_shapes_leave_memory_flat():
    """The first half fills the caches. Every hundredth shape comes back."""
    random, held = Random(0), []
    memory = torch.randn(3, 4, 3000, 2, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    for call in range(1, CALLS + 1):
        leaves = memory[:, : random.randint(1, 4), : random.randint(200, 3000)].unbind()
        lengths = torch.full((len(leaves[0]),), random.randint(0, leaves[0].shape[1]), device="cuda")
        pattern = random.choice([None, Causal(), Window(random.randint(500, 2000), 0), Causal() & Lengths(lengths)])
        for _ in range(1 if call % 100 else 20):
            out = foveal.attention(*leaves, pattern)
            torch.autograd.grad(out, leaves, out)
        if call % (CALLS // 2) == 0:
            del out, leaves, lengths, pattern
            held.append(_held())
    print(f"MB of the host's and the GPU's memory after {CALLS // 2} and {CALLS} shapes: {held}")
    (host, device), (later_host, later_device) = held
    assert later_host - host <= 20
    assert later_device - device <= 1


@pytest.mark.parametrize("which", ["forward", "backward"])
@pytest.mark.parametrize("kind", ["geometry", "rule"])
def test_recovery_from_running_out_of_memory(gpu, which, kind):
    """The limit rises until the pass fits, so that its allocations fail in turn."""
    lengths = torch.full((1,), 60_000, device="cuda")
    pattern = Window(300, 0) if kind == "geometry" else Window(300, 0) & Lengths(lengths)
    leaves = [tensor.requires_grad_() for tensor in gpu.inputs((65_536,), batch=1, heads=8)]
    out = foveal.attention(*leaves, pattern, backend=gpu.backend)

    def step():
        if which == "forward":
            return foveal.attention(*leaves, pattern, backend=gpu.backend)
        return torch.autograd.grad(out, leaves, out, retain_graph=True)

    want, got, failures = step(), None, 0
    torch.cuda.empty_cache()
    reserved, total = torch.cuda.memory_reserved(), torch.cuda.get_device_properties(0).total_memory
    try:
        torch.cuda.set_per_process_memory_fraction(reserved / total)
        plugs = []  # Earlier tests can leave room in segments that are partly held.
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                plugs.append(out.new_empty(out.numel() // 4))
        while got is None:
            torch.cuda.set_per_process_memory_fraction((reserved + failures * out.nbytes // 4) / total)
            try:
                got = step()
            except torch.OutOfMemoryError:
                failures += 1
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert failures
    torch.testing.assert_close(got, want, atol=1e-3, rtol=0.016)  # Sums into the query's gradient land in any order.
    compare(gpu.inputs((300,)), Neighborhood(201), backend=gpu.backend)
