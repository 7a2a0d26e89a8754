"""Head dims that are no power of two, which `hopper` multiplies in two pieces."""

import pytest
import torch

pytest.importorskip("triton")

from foveal import Causal
from foveal._core.kernels.hopper.config import channel_pieces
from tests.support.gradient_errors import assert_accurate
from tests.support.score_options import check
from tests.support.targets import Target

HOPPER = Target("hopper", "cuda", torch.bfloat16)


@pytest.mark.parametrize(
    ("dim", "summed", "kept"),
    [
        (48, (64,), (64,)),
        (72, (64, 16), (64, 32)),
        (96, (64, 32), (64, 32)),
        (104, (128,), (128,)),
        (192, (128, 64), (128, 64)),
    ],
)
def test_pieces_hold_the_dim(dim, summed, kept):
    assert (channel_pieces(dim, 16), channel_pieces(dim, 32)) == (summed, kept)


@pytest.mark.hopper
@pytest.mark.parametrize("dims", [(72, 72), (96, 96), (160, 160), (192, 128), (96, 32), (32, 80)], ids=str)
def test_head_dims(dims):
    query, key, value = HOPPER.inputs((333,), dim=dims[0], value_dim=dims[1], heads=4, kv_heads=2)
    check(HOPPER, [query, key, value], Causal())
    assert_accurate([query, key + 4, value + 4], Causal(), backend="hopper")


@pytest.mark.hopper
def test_a_pass_of_its_own_for_the_query():
    torch.use_deterministic_algorithms(True)
    try:
        query, key, value = HOPPER.inputs((333,), dim=80)
        assert_accurate([query, key + 4, value + 4], Causal(), backend="hopper")
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.hopper
def test_extra_tokens():
    check(HOPPER, HOPPER.inputs((333,), dim=192, value_dim=96), Causal(), "extras")
