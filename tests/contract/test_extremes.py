"""Rows that see nothing, and extreme logits."""

import math

import pytest
import torch

import foveal
from foveal import Causal, Neighborhood, Window
from tests.support.reference import compare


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


def _with_logits(target, levels, dim, heads=1):
    """Every other query's logits are the keys' `levels`, and noise."""
    query, key, value = target.inputs((len(levels),), batch=1, heads=heads, dim=dim)
    query[..., 0], key[0, :, :, 0] = 0, levels[:, None]
    query[:, ::2, :, 0] = dim**0.5
    return [query, key, value]


@pytest.mark.parametrize("dim", [32, 128])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rise", [2, 6, 9, 12, 100, -100])
def test_logits_that_rise_from_box_to_box(gpu, rise, dtype, dim):
    """`hopper` keeps a row's old peak until the weights grow large. From 12 they overflow float16, from 89 float32."""
    compare(_with_logits(gpu._replace(dtype=dtype), torch.arange(1000) // 128 * rise, dim), None, backend=gpu.backend)


@pytest.mark.parametrize("scale", [None, -0.1])
@pytest.mark.parametrize("level", [-200, -5, 200])
def test_rows_whose_first_boxes_are_hidden_find_their_peak(gpu, level, scale):
    inputs = [tensor.unflatten(1, (40, 40)) for tensor in _with_logits(gpu, torch.full((1600,), level), 128)]
    compare(inputs, Neighborhood(25), backend=gpu.backend, scale=scale)


@pytest.mark.parametrize("gap", [20, 200])
def test_a_late_key_that_outweighs_all_others_is_copied_exactly(gpu, gap):
    query, key, value = _with_logits(gpu, (torch.arange(1000) == 700) * gap, 128)
    value[:, 700] += 2 * value[:, 700].sign()
    out = foveal.attention(query, key, value, backend=gpu.backend)[:, ::2]
    assert torch.equal(out, value[:, 700:701].expand_as(out))


@pytest.mark.parametrize("dim", [64, 128])
def test_a_late_key_that_outweighs_its_row_is_weighed_as_exactly_as_a_peak(gpu, dim):
    """Its value is an output's whole numerator, so nothing but the last rounding may show."""
    query, key, value = (torch.zeros_like(each) for each in gpu.inputs((4096,), batch=1, heads=1, dim=dim))
    query[0, :, 0, 0], key[0, 1:, 0, 0], key[0, 700, 0, 0] = torch.linspace(5, 14, 4096), -10, 1
    value[0, 700, 0] = 1 + 0.99 * torch.rand(dim)
    out = foveal.attention(query, key, value, scale=1.0, backend=gpu.backend)[0, :, 0]
    want = (query[0, :, 0].double() @ key[0, :, 0].double().T).softmax(1) @ value[0, :, 0].double()
    assert (out - want).abs().max() <= 0.51 * torch.finfo(gpu.dtype).eps


@pytest.mark.thorough
@pytest.mark.parametrize("gap", [4, 6])
def test_gradients_where_a_late_key_takes_nearly_all_the_weight(any_target, gap):
    """One number decides a head's error, and a ratio of two such is chance. So there are many heads."""
    levels = torch.full((256,), -10.0)
    levels[0], levels[200] = 0, gap
    query, key, value = _with_logits(any_target, levels, 64, heads=20)
    query[..., 1:] *= 0.3
    query[..., 0] = 8
    compare([query, key, value], None, backend=any_target.backend)


def test_later_tokens_leave_every_bit_of_earlier_outputs_alone(gpu):
    for _ in range(50):
        query, key, value = gpu.inputs((1024,), dim=128)
        outs = []
        for _change in range(2):
            for each in query, key, value:
                each[:, 1000:] = gpu.randn(*each[:, 1000:].shape)
            outs.append(foveal.attention(4 * query, key, value, Causal(), backend=gpu.backend)[:, :1000])
        assert torch.equal(*outs)
