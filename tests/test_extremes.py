"""Rows that see nothing, and extreme logits."""

import math

import pytest
import torch
from reference import compare

import foveal
from foveal import Causal, Neighborhood, Window


def test_rows_that_see_nothing(target):
    inputs = target.inputs((300,), (20,), heads=1)
    got = compare(inputs, Causal("end"), backend=target.backend, through_lse=True)
    assert (got["out"][:, :280] == 0).all()
    assert (got["lse"][:, :280] == -math.inf).all()
    assert (got["dq"][:, :280] == 0).all()


def test_keys_that_nobody_sees_get_no_gradient(target):
    got = compare(target.inputs((20,), (300,), heads=1), Window(3, 0, "end"), backend=target.backend)
    assert (got["dk"][:, :277] == 0).all()
    assert (got["dv"][:, :277] == 0).all()


@pytest.mark.parametrize("scale", [0.0, -0.3, 1e-30, 2.0])
def test_scales(any_target, scale):
    compare(
        any_target.inputs((140,), heads=1), Window(70, 0), backend=any_target.backend, scale=scale, through_lse=True
    )


@pytest.mark.parametrize("logit", [1e4, -1e4])
@pytest.mark.parametrize("pattern", [None, Neighborhood(5)], ids=["dense", "neighborhood"])
def test_uniformly_large_logits(any_target, logit, pattern):
    """The boxes are ragged, and their padding, whose logit is 0, must not count."""
    query, key, value = any_target.inputs((7, 11), heads=1)
    query[..., 0], key[..., 0] = 200, logit / 50
    compare([query, key, value], pattern, backend=any_target.backend, scale=0.25)


def test_widely_spread_logits(any_target):
    query, key, value = any_target.inputs((150,), heads=1)
    compare([query * 48, key * 48, value], Causal(), backend=any_target.backend)


@pytest.mark.parametrize("size", [1e3, 1e5, 1e9, 3e17])
@pytest.mark.parametrize("sign", [1, -1])
def test_outputs_for_huge_logits(target, size, sign):
    """Each query's largest logit is far ahead of the rest, so it copies one value."""
    query, key, value = target.inputs((150,), heads=1)
    rank = torch.randperm(150, device=target.device)
    query.zero_()[..., 0] = size
    key.zero_()[..., 0] = (sign * size * (1 + rank / 32))[:, None]
    out, lse = foveal.attention(query, key, value, Causal(), return_lse=True, backend=target.backend)
    best, place = key[0, :, 0, 0].double().cummax(0)
    ties = (key[0, :, 0, 0] == best[:, None]).tril().double()
    want = (ties / ties.sum(1, keepdim=True)) @ value[:, :, 0].double()
    torch.testing.assert_close(out[:, :, 0], want.to(out.dtype))
    torch.testing.assert_close(lse[0, :, 0], (best * query[0, place, 0, 0] * 32**-0.5).float())


def test_nan_stays_in_its_batch_entry_and_head(target):
    inputs = target.inputs((40,), batch=3, heads=2, dim=24)
    clean = foveal.attention(*inputs, backend=target.backend)
    for tensor in inputs:
        tensor[0], tensor[2], tensor[1, :, 1] = math.nan, math.nan, math.nan
    leaves = [tensor.requires_grad_() for tensor in inputs]
    out = foveal.attention(*leaves, backend=target.backend)
    assert torch.equal(out[1, :, 0], clean[1, :, 0])
    for grad in torch.autograd.grad(out, leaves, torch.ones_like(out)):
        assert grad[1, :, 0].isfinite().all()
