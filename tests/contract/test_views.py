"""Any view, of inputs and of incoming gradients."""

import functools
import math

import pytest
import torch

import foveal
from foveal import Causal, Neighborhood
from tests.support.peaks import peak_bytes
from tests.support.reference import compare


def _within_nan(tensor, shape, index):
    view = tensor.new_full(shape, math.nan)[index]
    return view.copy_(tensor)


def _permuted(*order):
    return lambda t: t.permute(order).contiguous().permute([order.index(axis) for axis in range(t.ndim)])


VIEWS = {
    "heads-first": _permuted(0, 3, 1, 2, 4),
    "batch-last": _permuted(1, 2, 3, 0, 4),
    "tokens-swapped": _permuted(0, 2, 1, 3, 4),
    "channels-first": _permuted(0, 3, 4, 1, 2),
    "from-qkv": lambda t: _within_nan(t, (*t.shape[:3], 3, *t.shape[3:]), (..., 1, slice(None), slice(None))),
    "cropped": lambda t: _within_nan(t, [n + 8 for n in t.shape], tuple(slice(n) for n in t.shape)),
    "every-other": lambda t: _within_nan(t, [2 * n for n in t.shape], (slice(None, None, 2),) * 5),
    "misaligned-start": lambda t: t.new_empty(t.numel() + 1)[1:].view(t.shape).copy_(t),
    "misaligned-rows": lambda t: _within_nan(t, (*t.shape[:-1], t.shape[-1] + 1), (..., slice(-1))),
    "overlapping-heads": lambda t: t.as_strided(t.shape, (*t.stride()[:-2], 1, 1)),
    "overlapping-batch": lambda t: t.as_strided(t.shape, (1, *t.stride()[1:])),
    "expanded-batch": lambda t: t[:1].expand(t.shape),
    "expanded-heads": lambda t: t[..., :1, :].expand(t.shape),
    "expanded-rows": lambda t: t[:, :1].expand(t.shape),
    "expanded-tokens": lambda t: t[:, :1, :1].expand(t.shape),
    "expanded-dim": lambda t: t[..., :1].expand(t.shape),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("pattern", [Causal(), Neighborhood(3, dilation=(1, 2))], ids=["causal", "neighborhood"])
def test_views(target, view, pattern):
    tokens = (3, 6) if target.is_interpreted else (13, 14)
    tensors = [target.randn(2, *tokens, 2, 32) for _ in range(4)]
    foveal.attention(*tensors[:3], pattern, backend=target.backend)  # Whatever is cached has seen another layout.
    *inputs, grad = map(VIEWS[view], tensors)
    compare(inputs, pattern, backend=target.backend, grad=grad)


@pytest.mark.parametrize("view", ["overlapping-heads", "overlapping-batch", "expanded-dim"])
def test_a_dense_call_reads_views_in_place(view):
    compare([VIEWS[view](torch.randn(2, 3, 4, 2, 8)) for _ in range(3)])


def test_each_tensor_in_a_layout_of_its_own(target):
    names = "heads-first", "misaligned-start", "cropped", "tokens-swapped"
    *inputs, grad = (VIEWS[name](target.randn(2, 5, 6, 2, 32)) for name in names)
    compare(inputs, Neighborhood(3), backend=target.backend, grad=grad)


def test_gradients_of_a_sum(target):
    """Both incoming gradients have stride 0 throughout."""
    leaves = [tensor.requires_grad_() for tensor in target.inputs((5, 6))]
    out, lse = foveal.attention(*leaves, Neighborhood(3), return_lse=True, backend=target.backend)
    expanded = torch.autograd.grad(out.sum() + lse.sum(), leaves, retain_graph=True)
    full = torch.autograd.grad((out, lse), leaves, (torch.ones_like(out), torch.ones_like(lse)))
    torch.testing.assert_close(expanded, full)


def test_a_gradient_without_memory(target):
    """The derivative of `sgn` is a tensor of zeros that has no storage."""
    leaves = [tensor.requires_grad_() for tensor in target.inputs((9,), heads=1)]
    grads = torch.autograd.grad(foveal.attention(*leaves, backend=target.backend).sgn().sum(), leaves)
    assert all((grad == 0).all() for grad in grads)


def test_inputs_are_left_alone(target):
    inputs = target.inputs((40,), heads=1)
    grad = torch.randn_like(inputs[0])
    copies = [tensor.clone() for tensor in (*inputs, grad)]
    compare(inputs, Causal(), backend=target.backend, grad=grad)
    assert all(map(torch.equal, (*inputs, grad), copies))


@pytest.mark.parametrize("view", ["heads-first", "from-qkv", "cropped", "expanded-batch", "expanded-heads"])
def test_addressable_views_are_not_copied(gpu, view):
    inputs = [VIEWS[view](tensor) for tensor in gpu.inputs((64, 64), heads=8, dim=64)]
    call = functools.partial(foveal.attention, *inputs, Neighborhood(7), return_lse=True, backend=gpu.backend)
    out, lse = call()
    assert peak_bytes(call) <= out.nbytes + lse.nbytes + (2 << 20)
