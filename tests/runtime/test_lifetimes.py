"""Device memory lives for as long as a graph or a stream may read it, and no longer."""

import gc
import os
import subprocess
import sys
import time
import weakref

import pytest
import torch

import foveal
from foveal import Causal, Lengths, Neighborhood, _runtime

pytestmark = pytest.mark.gpu
MAP = Neighborhood(17)


def _randn(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _capture(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, call()


def _settle():
    """The driver reports a graph's end on a thread of its own."""
    gc.collect()
    torch.cuda.synchronize()
    time.sleep(0.02)
    gc.collect()


def _reuse_free_memory():
    """Put other tables where freed ones were, and zeros in the current stream's free blocks."""
    _runtime.clear()
    gc.collect()
    for side in range(20, 30):
        foveal.attention(*[_randn(1, side, 40, 2, 64)] * 3, MAP)
    return [torch.zeros(size, dtype=torch.uint8, device="cuda") for size in (512, 4096, 65536) for _ in range(200)]


ASYNCHRONOUS = """
import torch, foveal
x = torch.randn(1, 24, 20, 2, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
offsets = torch.tensor([0, 100, 480], device="cuda")

def step(pattern):
    out = foveal.attention(x, x, x, pattern)
    return out.detach(), *torch.autograd.grad(out, x, out)

torch.cuda.set_stream(stream := torch.cuda.Stream())
torch.cuda.synchronize()
step(foveal.Neighborhood(17))
for pattern in foveal.Causal(), foveal.Neighborhood(17), foveal.Neighborhood(18), foveal.Packed(offsets):
    want = None if pattern == foveal.Neighborhood(18) else step(pattern)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        got = step(pattern)
    graph.replay()
    graph.replay()
    torch.testing.assert_close(got, want or step(pattern), atol=0.02, rtol=0.02)
    del got, graph
"""


def test_capture_under_the_asynchronous_allocator():
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    done = subprocess.run([sys.executable, "-c", ASYNCHRONOUS], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


@pytest.mark.parametrize("is_warm", [True, False], ids=["planned-before", "planned-while-capturing"])
def test_deleted_graphs_leave_nothing_behind(is_warm):
    def capture_and_drop(sides):
        for side in sides:
            call = lambda x=_randn(1, side, 64, 2, 64): foveal.attention(x, x, x, MAP)  # noqa: B008, E731
            if is_warm or side == 64:
                call()
            _capture(call)[0].replay()
        del call
        _settle()
        return torch.cuda.memory_allocated()

    assert capture_and_drop(range(64, 66)) >= capture_and_drop(range(66, 96))
    assert not _runtime.lifetimes._graphs


def test_a_new_shape_does_not_wait_for_the_device():
    first, second = _randn(1, 40, 40, 2, 64), _randn(1, 41, 43, 2, 64)
    foveal.attention(first, first, first, MAP)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            assert foveal.attention(second, second, second, MAP).shape == second.shape
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_reduce_overhead_outlives_the_plan_cache():
    torch.compiler.reset()
    call, x = torch.compile(lambda x: foveal.attention(x, x, x, MAP), mode="reduce-overhead"), _randn(1, 40, 40, 2, 64)
    want = [call(x).clone() for _ in range(3)][-1]
    others = _reuse_free_memory()
    assert torch.equal(call(x), want)
    assert not any(other.any() for other in others[::50])


def _prepared(x):
    return foveal.prepare(Causal() & Lengths(torch.tensor([700, 300], device="cuda")), x, x)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_graph_keeps_a_prepared_pattern_that_was_dropped(is_compiled):
    torch.compiler.reset()
    x, attend = (
        _randn(2, 1000, 2, 64),
        torch.compile(foveal.attention, backend="eager") if is_compiled else foveal.attention,
    )
    held = [_prepared(x)]
    want, lengths = attend(x, x, x, held[0]), weakref.ref(held[0]._tensors()[0])
    graph, got = _capture(lambda: attend(x, x, x, held.pop()))
    torch.compiler.reset()
    others = _reuse_free_memory()
    graph.replay()
    assert torch.equal(got, want)
    del graph, others
    _settle()
    assert lengths() is None


def test_a_stream_keeps_a_prepared_pattern_that_was_dropped():
    x = _randn(2, 1000, 2, 64)
    pattern = _prepared(x)
    want = foveal.attention(x, x, x, pattern)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1_000_000_000)
        got = foveal.attention(x, x, x, pattern)
    del pattern
    others = [torch.zeros(size, dtype=torch.uint8, device="cuda") for size in (512, 16000) for _ in range(500)]
    torch.cuda.synchronize()
    assert torch.equal(got, want)
    assert not others[0].any()


def test_a_graph_keeps_a_sparse_layout_that_was_dropped():
    held = [foveal.sparse.Layout(torch.ones(4, 4, device="cuda").tril())]
    values, dense = _randn(10, 64, 64), _randn(256, 64)
    want = foveal.sparse.BlockSparse(values, held[0]) @ dense
    graph, got = _capture(lambda: foveal.sparse.BlockSparse(values, held.pop()) @ dense)
    others = _reuse_free_memory()
    graph.replay()
    assert torch.equal(got, want)
    assert not others[0].any()
