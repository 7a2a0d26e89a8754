"""Where PyTorch's switch forbids rounded sums, half-precision backward does not depend on the rounded output."""

import pytest
import torch
from score_options import EVERYTHING, check
from targets import on

import foveal
from foveal import Causal, Lengths, Neighborhood


@pytest.fixture(
    params=[on("portable", "cpu", "float16"), on("portable", "cuda", "float16"), on("hopper", "cuda", "bfloat16")]
)
def half(request):
    return request.param


@pytest.mark.parametrize(
    ("queries", "keys", "pattern", "names", "scale"),
    [
        ((150,), (90,), Causal("end"), "", None),
        ((150,), (90,), Causal("end"), "sink extras", None),
        ((150,), (90,), Causal("end"), "sink", -0.3),
        ((9, 11), (9, 11), Neighborhood(3, dilation=2), EVERYTHING, None),
    ],
    ids=["plain", "folded sink", "negative scale", "everything"],
)
def test_gradients_are_right(half, forbid_rounded_sums, queries, keys, pattern, names, scale):
    forbid_rounded_sums()
    check(half, half.inputs(queries, keys, kv_heads=1), pattern, names, scale=scale)


def test_the_extreme_sinks(half, forbid_rounded_sums):
    forbid_rounded_sums()
    sink = torch.tensor([torch.finfo(torch.float32).max, -torch.inf], device=half.device)
    check(half, half.inputs((150,), (90,), kv_heads=1), Causal("end"), "extras", sink=sink, wanted=["dq", "dk", "dv"])


def test_padding_has_no_effect(half, forbid_rounded_sums):
    forbid_rounded_sums()
    query, key, value = half.inputs((70,), batch=1)
    pattern = Lengths(torch.tensor([41], device=half.device))
    got = check(half, [query, key, value], pattern)
    key[:, 41:] = value[:, 41:] = torch.nan
    query.requires_grad_()
    out = foveal.attention(query, key, value, pattern, backend=half.backend)
    assert torch.equal(out, got["out"])
    assert torch.autograd.grad(out, query, out)[0].isfinite().all()


def test_each_dtype_follows_its_own_switch(half, forbid_rounded_sums):
    """Two keys tie, with values a step apart. Their mean is rounded to the first, whose key then loses its gradient."""
    step = torch.finfo(half.dtype).eps
    query, key, value = (torch.ones_like(each) for each in half.inputs((1,), (2,), batch=1, heads=1))
    value[:, 1] += step
    key.zero_().requires_grad_()
    out = foveal.attention(query, key, value, scale=1.0, backend=half.backend)
    exact = [-8 * step, 8 * step]
    other, own = ("fp16", "bf16") if half.dtype == torch.bfloat16 else ("bf16", "fp16")
    for name, want in (other, [0, 16 * step]), (own, exact):
        forbid_rounded_sums([name])
        (grad,) = torch.autograd.grad(out, key, torch.ones_like(out), retain_graph=True)
        assert grad[0, :, 0, 0].tolist() == want
