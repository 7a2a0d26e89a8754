"""Streams, CUDA graphs and devices."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import foveal
from foveal import Causal, Neighborhood, Window, _runtime
from tests.support.reference import compare


def _step(leaves, pattern, backend):
    out = foveal.attention(*leaves, pattern, backend=backend)
    return out.detach(), *torch.autograd.grad(out, leaves, out.detach())


def test_work_is_ordered_on_the_current_stream(gpu):
    inputs = gpu.inputs((700,))
    want = foveal.attention(*inputs, Causal(), backend=gpu.backend)
    late = torch.zeros_like(inputs[2])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        got = foveal.attention(*inputs[:2], late.copy_(inputs[2]), Causal(), backend=gpu.backend)
    torch.cuda.synchronize()
    assert torch.equal(got, want)


def test_concurrent_streams(gpu):
    inputs = gpu.inputs((3000,), heads=8)
    want = foveal.attention(*inputs, Causal(), backend=gpu.backend)
    torch.cuda.synchronize()
    results = []
    for stream in [torch.cuda.Stream() for _ in range(4)] * 8:
        with torch.cuda.stream(stream):
            results.append(foveal.attention(*inputs, Causal(), backend=gpu.backend))
    torch.cuda.synchronize()
    assert all(torch.equal(result, want) for result in results)


def test_a_new_length_does_not_wait_for_queued_work(gpu):
    first, second = gpu.inputs((900,)), gpu.inputs((899,))
    foveal.attention(*first, Window(77, 0), backend=gpu.backend)
    torch.cuda._sleep(2_000_000_000)
    foveal.attention(*second, Window(77, 0), backend=gpu.backend)
    assert not torch.cuda.current_stream().query()


@pytest.mark.parametrize("planned", [True, False], ids=["planned-before", "planned-while-capturing"])
def test_a_graph_outlives_the_plan_cache(gpu, planned):
    pattern = Neighborhood(600 + planned)
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        leaves = [tensor.requires_grad_() for tensor in gpu.inputs((2000,), heads=8)]
        _step(leaves, pattern if planned else Causal(), gpu.backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = _step(leaves, pattern, gpu.backend)
    _runtime.clear()
    for length in range(1, 20):
        foveal.attention(*(leaf.detach()[:, : 99 + length] for leaf in leaves), Neighborhood(99), backend=gpu.backend)
    for _ in range(2):
        for leaf in leaves:
            leaf.detach().normal_()
        graph.replay()
        torch.testing.assert_close(results, _step(leaves, pattern, gpu.backend), atol=1e-3, rtol=0.016)


@pytest.mark.gpu
def test_eager_in_a_graph():
    pattern, stream, graph = Neighborhood(5), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        leaves = [torch.randn(2, 9, 13, 2, 8, device="cuda", dtype=torch.float64, requires_grad=True) for _ in range(3)]
        _step(leaves, pattern, "eager")
    with torch.cuda.graph(graph, stream=stream):
        results = _step(leaves, pattern, "eager")
    leaves[0].detach().normal_()
    graph.replay()
    torch.testing.assert_close(results, _step(leaves, pattern, "eager"))


def test_a_new_thread_whose_first_gpu_work_is_attention(gpu):
    """Such a thread has no CUDA context yet, as the allocator serves it from its cache."""
    inputs = gpu.inputs((300,))
    want = [foveal.attention(*inputs, backend=gpu.backend) for _ in range(3)][0]  # noqa: RUF015
    with ThreadPoolExecutor(1) as thread:
        assert torch.equal(thread.submit(foveal.attention, *inputs, backend=gpu.backend).result(), want)


def test_compiled_cuda_graphs(gpu):
    torch.compiler.reset()
    pattern = Neighborhood((5, 6))

    @torch.compile(fullgraph=True, mode="reduce-overhead")
    def call(*tensors):
        return foveal.attention(*tensors, pattern, return_lse=True, backend=gpu.backend)

    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        compare(gpu.inputs((21, 23)), pattern, call=call)


def test_tensors_on_another_device(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for device in ("cuda:0", "cuda:1"):
        compare(gpu._replace(device=device).inputs((300,)), Causal(), backend=gpu.backend)


@pytest.mark.parametrize("has_bias", [False, True], ids=["plain", "bias"])
def test_no_box_is_overwritten_while_it_is_read(gpu, has_bias):
    """Short tiles whose inputs are cached make the next load land soonest. Every batch entry has the same result."""
    inputs = [tensor.expand(64, -1, -1, -1) for tensor in gpu.inputs((640,), batch=1, heads=4, dim=128)]
    bias = gpu.randn(4, 640, 640) if has_bias else None
    want = foveal.attention(*(tensor[:1] for tensor in inputs), Causal(), bias=bias, backend=gpu.backend)
    wrong = sum((foveal.attention(*inputs, Causal(), bias=bias, backend=gpu.backend) != want).sum() for _ in range(500))
    assert wrong == 0


@pytest.mark.parametrize("has_bias", [False, True], ids=["plain", "bias"])
def test_no_box_is_overwritten_while_backward_reads_it(gpu, has_bias):
    query, key, value = (tensor.expand(64, -1, -1, -1) for tensor in gpu.inputs((640,), batch=1, heads=4, dim=128))
    leaves, bias = [key.requires_grad_(), value.requires_grad_()], gpu.randn(4, 640, 640) if has_bias else None
    out = foveal.attention(query.requires_grad_(), *leaves, Causal(), bias=bias, backend=gpu.backend)
    grads = (torch.autograd.grad(out, [query, *leaves], query.detach(), retain_graph=True) for _ in range(100))
    assert sum((grad != grad[:1]).sum() for each in grads for grad in each[1:]) == 0
