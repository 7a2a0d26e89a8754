"""Head dims from 257 to 576, which only `portable` takes, and values that are a view of the key."""

import pytest
import torch

pytest.importorskip("triton")

import foveal
from foveal import Causal, Lengths, Mask, Neighborhood, Packed, Prefix
from foveal._core.kernels.portable import config, launches
from tests.support.gradient_errors import assert_accurate
from tests.support.pages import paged
from tests.support.reference import compare
from tests.support.score_options import EVERYTHING, check
from tests.support.sequences import make_sequences
from tests.support.targets import on

thorough = pytest.mark.thorough
HALF = on("portable", "cpu", "float16"), on("portable", "cuda", "bfloat16")
SINGLE = on("portable", "cpu", "float32"), on("portable", "cuda", "float32")
in_half = pytest.mark.parametrize("target", HALF)


def _tokens(target):
    return (20,) if target.is_interpreted else (333,)


def _latent(query, key, value):
    return query, key, key[..., : value.shape[-1]]


def _infer(target, inputs, pattern=None):
    """Compare forward alone, on these very views."""
    out, lse = foveal.attention(*inputs, pattern, return_lse=True, backend=target.backend)
    compare(inputs, pattern, backward=False, got={"out": out, "lse": lse})


@in_half
@pytest.mark.parametrize("dims", [(576, 512), (512, 512)], ids=str)
def test_forward_and_backward(target, dims):
    tokens = (70,) if target.is_interpreted else (333,)
    check(target, target.inputs(tokens, heads=2, kv_heads=1, dim=dims[0], value_dim=dims[1]), Causal())


@thorough
@in_half
@pytest.mark.parametrize("dims", [(257, 3), (320, 256), (384, 384), (400, 72), (520, 600)], ids=str)
def test_other_dims(target, dims):
    check(target, target.inputs(_tokens(target), heads=1, dim=dims[0], value_dim=dims[1]), Causal())


@pytest.mark.parametrize("target", SINGLE)
def test_float32(target):
    check(target, target.inputs(_tokens(target), heads=1, dim=576, value_dim=512), Causal())


@thorough
@pytest.mark.parametrize("target", SINGLE)
def test_the_boxes_of_a_gpu_with_little_shared_memory(target, monkeypatch):
    monkeypatch.setattr(config, "_WIDE", config._WIDE_SINGLE_TIGHT)
    inputs = target.inputs((11,), (19,), heads=1, dim=576, value_dim=512)
    check(target, inputs, Mask(torch.rand(11, 19, device=target.device) < 0.5))


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [576, 512])
def test_a_mean_stays_out_of_both_parts_of_the_gradient(dim):
    """At dim 512 each half of the residual comes from another program."""
    query, key, value = HALF[1].values[0].inputs((333,), dim=dim, value_dim=512)
    assert_accurate([query, key + 4, value + 4], Causal())


@thorough
@in_half
def test_every_option_on_a_map(target):
    inputs = target.inputs((5, 6), heads=1, dim=576, value_dim=512)
    check(target, inputs, Neighborhood((3, 3)), EVERYTHING)


@thorough
@in_half
@pytest.mark.parametrize("kind", [Packed, Lengths])
@pytest.mark.parametrize("pattern", [Causal("end"), Causal("end") | Prefix(2)], ids=["band", "planned"])
def test_sequences(target, kind, pattern):
    inputs, sequences, _ = make_sequences(target, kind, [7, 0, 9], [13, 4, 21], heads=1, dim=576, value_dim=512)
    check(target, inputs, sequences & pattern)
    _infer(target, _latent(*inputs), sequences & pattern)


@thorough
@in_half
def test_decoding_under_a_mask(target):
    inputs = target.inputs((3,), (520,), heads=2, kv_heads=1, dim=576, value_dim=512)
    _infer(target, _latent(*inputs), Mask(torch.rand(3, 520, device=target.device) < 0.3))


@in_half
def test_only_a_view_of_the_first_channels_is_latent(target, monkeypatch):
    """All three values have the same strides, and so would share a plan."""
    configs, config_for = [], launches.config_for
    monkeypatch.setattr(launches, "config_for", lambda *given: configs.append(config_for(*given)) or configs[-1])
    query, key, other = target.inputs((9,), (67,), heads=1, dim=576)
    for value in (key[..., :512], other[..., :512], key[..., 64:], key[..., :512]):
        _infer(target, (query, key, value))
    assert configs[0].is_latent
    assert not configs[-1].is_latent


@in_half
def test_latent_gradients_add_up_in_the_key(target):
    query, key, _ = target.inputs(_tokens(target), heads=1, dim=576)
    grad, grads = target.randn(*query.shape[:-1], 512), []
    for dtype, backend in ((target.dtype, target.backend), (torch.float64, "eager")):
        leaf = key.detach().to(dtype).requires_grad_()
        foveal.attention(query.to(dtype), leaf, leaf[..., :512], Causal(), backend=backend).backward(grad.to(dtype))
        grads.append(leaf.grad.double())
    assert (grads[0] - grads[1]).norm() < torch.finfo(target.dtype).eps * grads[1].norm()


@in_half
@pytest.mark.parametrize("page_size", [0, 64])
def test_latent_decoding(target, page_size):
    heads, keys = (2, [520, 7, 0]) if target.is_interpreted else (128, [4096, 7, 0, 1000])
    sizes = {"heads": heads, "kv_heads": 1, "dim": 576, "value_dim": 512}
    inputs, sequences, _ = make_sequences(target, Lengths, [1] * len(keys), keys, **sizes)
    inputs, pattern = _latent(*inputs), sequences & Causal("end")
    if not page_size:
        return _infer(target, inputs, pattern)
    pool, _, table, *whole = paged(*inputs[1:], pattern, page_size)
    options = {"page_table": table, "return_lse": True, "backend": target.backend}
    out, lse = foveal.attention(inputs[0], pool, pool[..., :512], pattern, **options)
    compare((inputs[0], *whole), pattern, backward=False, got={"out": out, "lse": lse})


@pytest.mark.parametrize("target", HALF[:1])
def test_past_the_limit(target):
    with pytest.raises(foveal.UnsupportedError, match="from 1 to 576, got 577"):
        foveal.attention(*target.inputs((4,), dim=577), backend="portable")
