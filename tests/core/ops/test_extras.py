"""Extra tokens, which every query sees."""

import math

import pytest
import torch

import foveal
from foveal import Causal, Neighborhood, Window
from tests.support.score_options import EVERYTHING, check, make_options, skip_the_interpreter


@pytest.mark.parametrize("extras", [1, 77, 300])
@pytest.mark.parametrize(
    ("tokens", "pattern"),
    [
        ((21,), Causal()),
        ((261,), None),
        ((261,), Window(9, 2)),
        ((19, 23), Neighborhood(7, dilation=(2, 3))),
        ((5, 9, 11), Neighborhood((4, 8, 8), stride=(2, 4, 4))),
    ],
    ids=["causal", "dense", "window", "image", "video"],
)
@pytest.mark.usefixtures("deterministic")
def test_hidden_tokens_may_hold_anything(target, tokens, pattern, extras):
    """One batch entry hides some, one its first boxes, and one all."""
    skip_the_interpreter(target, (tokens, extras) != ((21,), 77))
    inputs = target.inputs(
        tokens, batch=3, heads=1 if target.is_interpreted else 4, kv_heads=1 if target.is_interpreted else 2
    )
    options = make_options(target, inputs, pattern, "extras", extras=extras)
    mask = options["extra_mask"]
    mask[1, :-1], mask[1, -1], mask[2] = False, True, False
    options["extra_key"][~mask], options["extra_value"][~mask] = math.nan, math.inf
    got = check(target, inputs, pattern, **options)
    assert not got["dextra_key"][~mask].any()
    assert not got["dextra_value"][~mask].any()


@pytest.mark.parametrize("extras", [0, 1, 77, 256])
def test_without_a_mask(target, extras):
    skip_the_interpreter(target, extras > 1)
    inputs = target.inputs((21 if target.is_interpreted else 261,), kv_heads=1)
    options = make_options(target, inputs, None, "extras", extras=extras)
    check(target, inputs, Causal(), **options | {"extra_mask": None})


def test_a_mask_of_no_tokens(target):
    inputs = target.inputs((21,), heads=1)
    check(target, inputs, Causal(), **make_options(target, inputs, None, "extras", extras=0))


def test_rows_that_see_no_key(target):
    skip_the_interpreter(target)
    inputs = target.inputs((300,), (20,))
    options = make_options(target, inputs, None, "extras")
    options["extra_mask"][0], options["extra_mask"][1] = False, True
    got = check(target, inputs, Causal("end"), **options)
    assert (got["lse"][0, :280] == -math.inf).all()
    assert not got["out"][0, :280].any()
    assert got["lse"][1].isfinite().all()


@pytest.mark.parametrize("names", ["extras", "sink", EVERYTHING, "tensor"])
@pytest.mark.usefixtures("deterministic")
def test_no_keys_at_all(target, names):
    skip_the_interpreter(target, names != "extras")
    check(target, target.inputs((21,), (0,), heads=1 if target.is_interpreted else 4), Causal("end"), names)


@pytest.mark.parametrize("logit", [1e4, -1e4])
def test_uniformly_large_logits(target, logit):
    """The last box of extra tokens is ragged, and its padding, whose logit is 0, must not count."""
    skip_the_interpreter(target)
    inputs = target.inputs((77,), heads=1)
    options = make_options(target, inputs, None, "extras")
    inputs[0][..., 0], inputs[1][..., 0], options["extra_key"][..., 0] = 200, logit / 50, logit / 50
    check(target, inputs, Causal(), scale=0.25, **options)


def test_slices_of_one_sequence(target):
    """Text and image tokens usually come out of one projection."""
    skip_the_interpreter(target)
    query, key, value = target.randn(2, 7 + 90, 3, 2, 32).unbind(2)
    inputs = [tensor[:, 7:] for tensor in (query, key, value)]
    got = check(target, inputs, extra_key=key[:, :7], extra_value=value[:, :7])
    if target.dtype == torch.float32:
        torch.testing.assert_close(got["out"], foveal.attention(inputs[0], key, value, backend=target.backend))


def test_tokens_that_the_batch_shares(target):
    skip_the_interpreter(target)
    key, value = target.randn(2, 1, 4, 2, 32).expand(-1, 2, -1, -1, -1)
    check(target, target.inputs((90,)), Window(5, 5), extra_key=key, extra_value=value)


def test_an_exported_program_without_keys():
    class Model(torch.nn.Module):
        def forward(self, query, key, extra):
            return foveal.attention(query, key, key, extra_key=extra, extra_value=extra)

    query, key, extra = (torch.randn(2, tokens, 2, 8) for tokens in (5, 7, 3))
    program = torch.export.export(
        Model(), (query, key, extra), dynamic_shapes=({}, {1: torch.export.Dim("keys", min=0)}, {})
    )
    torch.testing.assert_close(program.module()(query, key[:, :0], extra), foveal.attention(query, extra, extra))
