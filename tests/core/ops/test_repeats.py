"""A repeated call gives what the call itself would, on other tensors and values."""

from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import foveal
from foveal._core.ops import repeats
from foveal._runtime.recording import Recording
from foveal.compat._flash_attn import three, two
from tests.integrations import test_transformers as models
from tests.support.flash_reference import tables
from tests.support.targets import on

with_transformers = models.pytestmark[-1]


@pytest.fixture(params=[on("portable", "cpu", "float32"), on("hopper", "cuda", "bfloat16")], ids=["interpreted", "gpu"])
def place(request, serve_by, monkeypatch):
    """The device and dtype. In the interpreter, the CPU counts as a GPU."""
    if request.param.device == "cpu":
        serve_by("portable")
        monkeypatch.setattr(repeats, "_is_on_gpu", lambda _: True)
    return {"device": request.param.device, "dtype": request.param.dtype}


@pytest.fixture
def plays():
    with mock.patch.object(Recording, "play", autospec=True, side_effect=Recording.play) as play:
        yield play


def without_repeats():
    return mock.patch.object(repeats, "_is_on_gpu", return_value=False)


def attend(q, k, v, before=lambda x: x, after=lambda x: x):
    return repeats.repeat(lambda: after(foveal.attention(before(q), k, v)), "test", (q, k, v))


def test_what_pytorch_computes_is_not_repeated(place, plays):
    for steps in {"before": torch.neg}, {"after": torch.neg}:
        repeats._recordings.clear()
        for _ in range(2):
            q, k, v = torch.randn(3, 1, 4, 1, 64, **place)
            want = -foveal.attention(q, k, v) if "after" in steps else foveal.attention(-q, k, v)
            assert torch.equal(attend(q, k, v, **steps), want)
    assert not plays.called


def test_aliases_strides_and_alignment_are_told_apart(place, plays):
    q, k, v = torch.randn(3, 1, 4, 1, 64, **place)
    spread, shifted = torch.randn(1, 8, 1, 64, **place)[:, ::2], torch.randn(257, **place)[1:].view(q.shape)
    for tensors in (q, k, k), (q, k, v), (spread, k, v), (shifted, k, v), (v, q, k), (q, q, q):
        assert torch.equal(attend(*tensors), foveal.attention(*tensors))
    assert plays.call_count == 2


def test_gradients_and_tracers_are_left_to_the_call(place):
    x = torch.randn(1, 4, 1, 64, **place)
    assert repeats.can_repeat([x])
    assert not repeats.can_repeat([x, x.clone().requires_grad_()])
    assert not repeats.can_repeat([x, 3])
    with FlopCounterMode(display=False):
        assert not repeats.can_repeat([x])


CACHE_STEPS = {
    "reading": lambda new, lengths, _: {"cache_seqlens": lengths - 2},
    "appending": lambda new, lengths, _: {"k": new[0], "v": new[1], "cache_seqlens": lengths},
    "one length": lambda new, lengths, _: {"k": new[0], "v": new[1], "cache_seqlens": int(lengths[0])},
    "rotary pages": lambda new, lengths, rotary: {
        **CACHE_STEPS["appending"](new, lengths, rotary),
        **dict(zip(("rotary_cos", "rotary_sin"), rotary, strict=True)),
        "cache_batch_idx": lengths.argsort().int(),
    },
}


@pytest.mark.parametrize(
    ("module", "name"),
    [(two, "reading"), (two, "appending"), (three, "one length"), (three, "rotary pages")],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_steps_on_a_cache(place, plays, module, name):
    caches, rotary = torch.randn(2, 2, 16, 1, 64, **place), tables(16, 16, place["dtype"], place["device"])
    plain = caches.clone()
    for filled in [3, 9], [10, 1]:
        q, *new = torch.randn(3, 2, 1, 1, 64, **place)
        lengths, version = torch.tensor(filled, dtype=torch.int32, device=place["device"]), caches._version
        options = CACHE_STEPS[name](new, lengths, rotary) | {"causal": True}
        got = module.flash_attn_with_kvcache(q, *caches, **options)
        with without_repeats():
            assert torch.equal(got, module.flash_attn_with_kvcache(q, *plain, **options))
        assert torch.equal(caches, plain)
        assert (caches._version > version) == (name != "reading")
    assert plays.call_count == 1


@with_transformers
@pytest.mark.xdist_group("drop-ins")
@pytest.mark.parametrize("inputs", ["whole", "padded", pytest.param("packed", marks=pytest.mark.thorough)])
def test_layers_repeat_the_first(place, plays, inputs):
    sizes = {"head_dim": 64, "num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 3}
    model, ids = models.twins("llama", **sizes)[0].to(**place), torch.randint(1, 50, (1, 12), device=place["device"])
    places = torch.arange(12, device=ids.device)[None]
    options = {"whole": {}, "padded": {"attention_mask": places > 2}, "packed": {"position_ids": places % 7}}[inputs]
    with torch.no_grad():
        got = model(ids, **options).logits
        assert plays.call_count == 2
        with without_repeats():
            torch.testing.assert_close(got, model(ids, **options).logits, atol=1e-5, rtol=1e-5)


@with_transformers
@pytest.mark.xdist_group("drop-ins")
def test_layers_with_other_windows_do_not_repeat_each_other(place):
    sizes = {"head_dim": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
    model, ids = models.twins("gemma2", **sizes)[0].to(**place), torch.randint(1, 50, (1, 12), device=place["device"])
    with torch.no_grad():
        model(ids)
        got = model(ids).logits
        with without_repeats():
            assert torch.equal(got, model(ids).logits)


@pytest.mark.hopper
def test_valid_bounds_are_checked_only_once():
    q, k, v = torch.randn(3, 2, 100, 2, 64, device="cuda").bfloat16()
    lengths = torch.tensor([100, 7], device="cuda")

    def call():
        return foveal.attention(q, k, v, foveal.Lengths(lengths))

    first, second = (repeats.repeat(call, "test", (q, k, v, lengths), has_valid_bounds=True) for _ in range(2))
    (entry,) = repeats._recordings._entries.values()
    ((plan, _),) = entry.value.steps
    assert [step.compiled.name for step in plan._lowered.steps] == ["forward_kernel"]
    assert torch.equal(first, second)
