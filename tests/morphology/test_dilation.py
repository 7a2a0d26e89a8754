"""Dilation's backends, given queries, keys and values. Here nothing before them hides their errors."""

import functools
import math

import pytest
import torch

from foveal import Blocks, Causal, Lengths, Mask, Neighborhood, Prefix, Window
from foveal._core.ops.checks import checked_pattern
from foveal._morphology import dilation_passes as dilation
from foveal._morphology.dilation import dilate
from foveal._morphology.heat import WARM
from tests.support.interpreter import teach_bfloat16
from tests.support.mask_cases import Data
from tests.support.morphology_reference import aggregated, held
from tests.support.reference import dense_mask
from tests.support.score_options import slow_in_the_interpreter
from tests.support.targets import Target
from tests.support.unfused_reference import results

BOTH = (1.0, 0.01)
"""A warm head and a cold one."""


def _plain(query, key, value, shift, tau, *, pattern, erodes, scale):
    tokens = tuple(query.shape[1:-2])
    visible = dense_mask(pattern, tokens, tokens, len(query), len(tau), query.device)
    products = torch.einsum("bihd,bjhd->bhij", query.flatten(1, -3), key.flatten(1, -3))
    scores = products * scale + shift.to(query.dtype).expand(query.shape[:-1]).flatten(1, -2).mT[..., None]
    return aggregated(scores, value.flatten(1, -3), visible, "erosion" if erodes else "dilation", tau).view(value.shape)


def _calls(pattern, erodes=False, scale=0.25):
    options = {"erodes": erodes, "scale": scale}
    return (
        functools.partial(dilate, pattern=checked_pattern(pattern), **options),
        functools.partial(_plain, pattern=pattern, **options),
    )


def _inputs(target, tokens, taus=BOTH, *, batch=1, dim=8, value_dim=3):
    shapes = [(batch, *tokens, len(taus), size) for size in (dim, dim, value_dim)]
    sums = {"device": target.device, "dtype": torch.promote_types(target.dtype, torch.float32)}
    tensors = [torch.randn(shape).to(target.device, target.dtype) for shape in shapes]
    return [*tensors, torch.randn(len(taus)).to(**sums), torch.tensor(taus, **sums)]


def _grad(inputs):
    return torch.randn(inputs[2].shape).to(inputs[2])


def _compare(inputs, pattern=None, grad=None, **options):
    return held(*_calls(pattern, **options), inputs, [_grad(inputs) if grad is None else grad])


@pytest.mark.parametrize("erodes", [False, True])
def test_every_dtype(any_dilating, erodes, deterministic):
    _compare(_inputs(any_dilating, (70,)), Causal() if erodes else None, erodes=erodes)


PATTERNS = {
    "window": ((100,), lambda data: Window(5, 40)),
    "lone halos": ((7, 9), lambda data: Neighborhood((3, 3))),
    "looped halos": ((9, 10), lambda data: Neighborhood((7, 7))),
    "dilated": ((9, 7), lambda data: Neighborhood((3, 2), dilation=(2, 3), causal=(False, True))),
    "video": ((3, 4, 5), lambda data: Neighborhood((2, 3, 3), stride=(1, 2, 1))),
    "packed": ((90,), lambda data: data.packed(0, 7, 7, 80) & Causal()),
    "blocks": ((80,), lambda data: Blocks(data.bools(1, 2, 5, 5, share=0.3), 16)),
    "mask": ((50,), lambda data: Mask(data.bools(50, 50, share=0.03))),
    "union": ((70,), lambda data: Prefix(3) | Window(2, 2)),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_patterns(dilating, name, deterministic):
    tokens, make = PATTERNS[name]
    _compare(_inputs(dilating, tokens), make(Data(dilating.device)), erodes=len(name) % 2 == 0)


@pytest.mark.parametrize("pattern", [Causal(), Neighborhood((3, 2), dilation=(1, 2))], ids=["tiled", "gathered"])
def test_a_shift_for_each_query(dilating, pattern):
    inputs = _inputs(dilating, (5, 6), batch=2)
    inputs[3] = torch.randn(2, 6, 5, 3).to(inputs[3]).transpose(1, 2)[..., 1:]
    _compare(inputs, pattern, erodes=True)


def test_a_program_with_several_batch_heads_keeps_to_one_head(dilating, monkeypatch):
    if dilating.backend == "portable":
        monkeypatch.setattr("foveal._core.kernels.portable.launches.maximum", lambda wanted, least: 2)
    _compare(_inputs(dilating, (4, 5), (1.0, 0.01, 3.0), batch=3, value_dim=2), Neighborhood((3, 3)))


@pytest.mark.parametrize("erodes", [False, True])
def test_from_cold_to_hot_with_spread_values(dilating, erodes):
    """The inputs are multiples of 1/16, so scores are exact, and each head can be held to a bound of its own."""
    taus = 1e-3, 0.03, 10 / (WARM * math.log(2)) * 0.99, 10 / (WARM * math.log(2)) * 1.01, 10
    inputs = _inputs(dilating._replace(dtype=torch.float32), (40,), taus)
    inputs[2] = torch.rand_like(inputs[2]) * 20 - 10
    inputs[2][:, 0], inputs[2][:, 1] = 10, -10
    inputs[:3] = [(tensor * 16).round() / 16 for tensor in inputs[:3]]
    (call, plain), grads = _calls(Window(9, 9), erodes, 2.0), [_grad(inputs)]
    wanted = results(plain, [tensor.double() for tensor in inputs], grads)
    for got, want in zip(held(call, plain, inputs, grads)[:5], wanted, strict=False):
        for head, tau in enumerate(taus):
            got_here, want_here = (each[head] if each.ndim == 1 else each[:, :, head] for each in (got, want))
            # A rise, below 64, is rounded to 2**-19, and the weights' logs to that over tau.
            assert (got_here - want_here).abs().max() <= (2**-19 / tau + 1e-5) * max(want_here.abs().max(), 1), tau


def test_the_best_score_and_the_best_value_lie_apart(dilating):
    """Each factor's maximum then meets an underflow of the other."""
    query, key, value, shift, tau = _inputs(dilating, (2,), (0.05, 0.2, 0.4), dim=1, value_dim=1)
    query[:], key[:, 0], key[:, 1], value[:, 0], value[:, 1], shift[:] = 1, 10, -10, -10, 10, 0
    call = _calls(None, scale=1.0)[0]
    out, _, _, by_value, _, by_tau = results(call, [query, key, value, shift, tau], [torch.ones_like(value)])
    torch.testing.assert_close(
        by_tau, torch.full_like(tau, 2 * math.log(2)), atol=100 * torch.finfo(out.dtype).eps + 1e-4, rtol=0
    )
    torch.testing.assert_close(out[0, :, :, 0], (tau * math.log(2)).to(out).expand(2, -1), atol=2e-3, rtol=0)
    torch.testing.assert_close(by_value, torch.ones_like(value), atol=1e-2, rtol=0)


@pytest.mark.parametrize("scale", [0.0, -3.0, 1e3])
def test_any_scale(dilating, scale):
    _compare(_inputs(dilating, (20,)), Causal(), scale=scale)


def test_scores_that_the_shift_cancels_cost_no_digits(dilating):
    query, key, value, shift, tau = _inputs(dilating._replace(dtype=torch.float32), (16,), (1e-3,))
    query[:], key[:], shift[:] = 1, 1, -3200
    inputs, grads = [query, key, 0.5 + 1e-3 * value, shift, tau], [_grad([query, key, value])]
    call, plain = _calls(None, scale=400.0)
    got, want = results(call, inputs, grads)[3], results(plain, [tensor.double() for tensor in inputs], grads)[3]
    assert (got - want).abs().max() <= 2**-24 / 1e-3 * want.abs().max()


def test_huge_scores_give_the_maximum(dilating):
    inputs = _inputs(dilating, (20,))
    call, plain = _calls(Causal(), scale=1e36)
    torch.testing.assert_close(call(*inputs), plain(*(tensor.double() for tensor in inputs)).to(inputs[0]))


def test_padding_may_hold_anything(dilating, deterministic, request):
    slow_in_the_interpreter(dilating, request)
    data, inputs = Data(dilating.device), _inputs(dilating, (40,), batch=3)
    pattern, grad = Lengths(data.ints(33, 0, 9), data.ints(20, 40, 40)), _grad(inputs)
    wanted = _compare(inputs, pattern, grad)
    assert not wanted[0][0, 20:].any()
    assert not wanted[0][1].any()
    inputs[0][0, 20:] = grad[0, 20:] = grad[1] = torch.nan
    for tensor in inputs[1:3]:
        tensor[0, 33:] = tensor[1] = tensor[2, 9:] = torch.nan
    for got, want in zip(results(_calls(pattern)[0], inputs, [grad]), wanted, strict=True):
        assert torch.equal(got, want)


@pytest.mark.parametrize("place", range(3))
def test_nan_is_not_taken_for_nothing(dilating, place):
    inputs = _inputs(dilating, (5,), batch=2)
    inputs[place][0] = torch.nan
    out = _calls(None)[0](*inputs)
    assert out[0].isnan().all()
    assert out[1].isfinite().all()


def test_values_of_minus_infinity_never_win(dilating):
    inputs = _inputs(dilating, (6,))
    inputs[2][:, :3] = -torch.inf
    call, plain = _calls(Causal())
    torch.testing.assert_close(call(*inputs), plain(*(tensor.double() for tensor in inputs)).to(inputs[0]))


def test_a_tau_that_the_host_cannot_see_gives_nan(dilating):
    out = _calls(None)[0](*_inputs(dilating, (5,), (1.0, 0.0, -1.0, -0.01)))
    assert out[:, :, 0].isfinite().all()
    assert out[:, :, 1:].isnan().all()


@pytest.mark.parametrize("pattern", [Causal(), Neighborhood(3)], ids=["tiled", "gathered"])
def test_views(dilating, pattern):
    query, key, value, shift, tau = _inputs(dilating, (5, 6), batch=2, dim=9, value_dim=8)
    views = [
        query[..., 1:],
        key[:1, ..., :8].expand(2, -1, -1, -1, -1),
        value.transpose(1, 2).contiguous().transpose(1, 2),
    ]
    views[2] = views[2][..., ::4]
    grad = _grad(views)[..., :1].expand(views[2].shape)
    _compare([*views, shift[:1].expand(2), tau.repeat_interleave(2)[1::2]], pattern, grad)


@pytest.mark.parametrize(("dim", "value_dim"), [(1, 1), (40, 20), (0, 2)])
def test_widths(dilating, dim, value_dim, deterministic):
    _compare(_inputs(dilating, (19,), dim=dim, value_dim=value_dim))


@pytest.mark.parametrize(("dim", "value_dim"), [(256, 300), (300, 4)])
def test_beyond_what_a_kernel_holds(native, dim, value_dim):
    _compare(_inputs(native, (19,), dim=dim, value_dim=value_dim), scale=0.05)


@pytest.mark.interpreter
@pytest.mark.parametrize("pattern", [Causal(), Neighborhood((7, 7))], ids=["tiled", "gathered"])
def test_the_boxes_of_bfloat16(monkeypatch, pattern, serve_by):
    teach_bfloat16(monkeypatch)
    serve_by("portable", dilation.KERNELS)
    monkeypatch.setattr(dilation.KERNELS, "_objection", lambda *_, **__: None)
    _compare(_inputs(Target("portable", "cpu", torch.bfloat16), (9, 10), value_dim=2), pattern)


def _portable_in_bfloat16(monkeypatch, serve_by, device):
    if device == "cpu":
        teach_bfloat16(monkeypatch)
        monkeypatch.setattr(dilation.KERNELS, "_objection", lambda *_, **__: None)
    serve_by("portable", dilation.KERNELS)
    return Target("portable", device, torch.bfloat16)


@pytest.mark.parametrize(("key_mean", "value_mean"), [(8, 0), (0, 4), (8, 4), (8, 30)])
def test_keys_and_values_that_share_a_mean(monkeypatch, device, key_mean, value_mean, serve_by):
    inputs = _inputs(_portable_in_bfloat16(monkeypatch, serve_by, device), (64,), taus=(1.0,), dim=16, value_dim=4)
    for place, mean in (1, key_mean), (2, value_mean):
        inputs[place] += mean * torch.randn_like(inputs[place][0, 0])
    (call, plain), grads = _calls(Causal()), [_grad(inputs)]
    wanted = results(plain, [tensor.double() for tensor in inputs], grads)
    for got, want in zip(held(call, plain, inputs, grads)[:4], wanted, strict=False):
        assert (got - want).norm() <= 0.006 * want.norm()


def test_a_lone_key_gives_tau_no_gradient_in_bfloat16(monkeypatch, device, serve_by):
    """It is a difference of sums of rounded terms, which must cancel."""
    inputs = _inputs(_portable_in_bfloat16(monkeypatch, serve_by, device), (20,), taus=(1.0,))
    by_tau = results(_calls(Window(0, 0))[0], inputs, [_grad(inputs)])[-1]
    assert by_tau.abs().max() <= 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("dim", [32, 64, 128, 256])
@pytest.mark.parametrize("pattern", [Causal(), Neighborhood((7, 7))], ids=["tiled", "gathered"])
def test_aligned_widths(dtype, dim, pattern, serve_by):
    serve_by("portable", dilation.KERNELS)
    inputs = _inputs(Target("portable", "cuda", dtype), (17, 19), batch=2, dim=dim, value_dim=dim)
    _compare(inputs, pattern, scale=dim**-0.5)


@pytest.mark.gpu
def test_past_2_to_the_31_elements():
    inputs = _inputs(Target("portable", "cuda", torch.bfloat16), (64, 64), dim=16, value_dim=256)
    call = _calls(Neighborhood((3, 3)))[0]
    many = [tensor.expand(1025, -1, -1, -1, -1) for tensor in inputs[:3]]
    assert torch.equal(call(*many, *inputs[3:])[-1:], call(*inputs))
