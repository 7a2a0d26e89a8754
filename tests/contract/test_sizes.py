"""From no tokens to offsets past 2**31."""

import math

import pytest
import torch

import foveal
from foveal import Causal, Neighborhood, Window
from tests.support.reference import compare


@pytest.mark.parametrize(
    "shapes",
    [
        {"queries": (0,), "keys": (5,)},
        {"queries": (5,), "keys": (0,)},
        {"queries": (3, 0)},
        {"queries": (5,), "batch": 0},
        {"queries": (5,), "heads": 0},
    ],
    ids=str,
)
@pytest.mark.usefixtures("deterministic")
def test_empty_axes(target, shapes):
    leaves = [tensor.requires_grad_() for tensor in target.inputs(**shapes)]
    out, lse = foveal.attention(*leaves, Causal("end"), return_lse=True, backend=target.backend)
    assert torch.equal(out, torch.zeros_like(leaves[0]))
    assert torch.equal(lse, torch.full(out.shape[:-1], -math.inf, device=out.device))
    for leaf, grad in zip(leaves, torch.autograd.grad(out.sum(), leaves), strict=True):
        assert torch.equal(grad, torch.zeros_like(leaf))


@pytest.mark.parametrize(("dim", "value_dim"), [(0, 8), (8, 0), (0, 0)])
def test_empty_head_dims(native, dim, value_dim):
    compare(native.inputs((9,), dim=dim, value_dim=value_dim), Causal(), through_lse=True)


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 129), (129, 1), (64, 64), (65, 65), (128, 128), (193, 193)])
@pytest.mark.parametrize("pattern", [None, Causal("end")], ids=["dense", "causal"])
@pytest.mark.usefixtures("deterministic")
def test_around_the_size_of_a_box(target, queries, keys, pattern):
    compare(target.inputs((queries,), (keys,), heads=1), pattern, backend=target.backend)


def test_one_key_takes_no_gradient(any_target):
    """The terms of the query's and the key's gradients cancel."""
    compare(any_target.inputs((129,), (1,), heads=1), backend=any_target.backend)


@pytest.mark.parametrize("pattern", [Window(3, 0, "end"), Window(0, 3, "start")], ids=str)
def test_dirty_memory_has_no_effect(gpu, pattern):
    for queries, keys in [(20, 500), (500, 20)]:
        inputs = gpu.inputs((queries,), (keys,))
        dirt = [torch.full((size,), math.nan, device="cuda") for size in [1 << 10, 1 << 14, 1 << 17] * 32]
        del dirt
        compare(inputs, pattern, backend=gpu.backend)


def test_a_batch_past_65535(gpu):
    compare(gpu.inputs((5,), batch=66_000, heads=1), Causal(), backend=gpu.backend)


@pytest.mark.xdist_group("large")
def test_strides_past_32_bits(gpu):
    memory = torch.empty(2**32 + 2**20, device="cuda", dtype=gpu.dtype)
    for strides in [(2**32, 64, 32, 1), (64, 2**25, 32, 1), (2**16, 64, 2**32, 1)]:
        views = [memory.as_strided((2, 128, 2, 32), strides, n * 2**17) for n in range(4)]
        *inputs, grad = (view.copy_(gpu.randn(*view.shape)) for view in views)
        compare(inputs, Causal(), backend=gpu.backend, grad=grad)


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("layout", ["batch", "tokens"])
def test_tensors_past_2_to_the_31_elements(gpu, layout):
    """Inputs repeat, so the last results must equal the first."""
    if torch.cuda.get_device_properties(0).total_memory < 60 << 30:
        pytest.skip("needs 60 GB of GPU memory")
    *small, grad = (gpu.randn(1, 256, 8, 128) for _ in range(4))
    pattern, repeats = Neighborhood(256, stride=256), 2**31 // grad.numel() + 1
    want = compare(small, pattern, backend=gpu.backend, grad=grad)
    shape = (repeats, 1, 1, 1) if layout == "batch" else (1, repeats, 1, 1)
    leaves = [tensor.repeat(shape).requires_grad_() for tensor in small]
    out = foveal.attention(*leaves, pattern, backend=gpu.backend)
    results = out, *torch.autograd.grad(out, leaves, grad.repeat(shape))
    ends = [result.detach().view(-1, 256, 8, 128)[[0, -2, -1]] for result in results]
    del leaves, out, results
    torch.cuda.empty_cache()
    for name, end in zip(("out", "dq", "dk", "dv"), ends, strict=True):
        torch.testing.assert_close(end, want[name].expand_as(end))
