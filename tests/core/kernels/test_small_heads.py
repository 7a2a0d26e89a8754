"""The forms of `hopper`'s forward for sequences with head dims up to 64."""

import dataclasses

import pytest
import torch

from foveal import Causal, Window
from foveal._core.ops.checks import checked_pattern
from foveal._core.planning.problem import describe
from tests.support.score_options import check
from tests.support.targets import Target

pytest.importorskip("triton")

from foveal._core.kernels.hopper.config import forward_for

CASES = pytest.mark.parametrize(
    ("tokens", "pattern", "warpgroups"),
    [(200, Causal(), 1), (3000, Window(127, 0), 1), (577, None, 2), (380, None, 3), (4001, Causal(), 3)],
    ids=str,
)


@CASES
def test_the_choice_follows_the_boxes(tokens, pattern, warpgroups):
    shape = 1, tokens, 2, 64
    problem = describe(shape, shape, torch.bfloat16, torch.device("cpu"), checked_pattern(pattern), None)
    assert forward_for(problem)[0].warpgroups == warpgroups
    assert forward_for(dataclasses.replace(problem, dim=128))[0].warpgroups == 2


@CASES
@pytest.mark.hopper
@pytest.mark.parametrize(("dim", "names"), [(64, ""), (24, "softcap sink extras")])
def test_every_program_takes_several_tiles(tokens, pattern, warpgroups, dim, names):
    target = Target("hopper", "cuda", torch.bfloat16)
    batch_heads = -(-400 * 64 * max(warpgroups, 2) // tokens)
    check(target, target.inputs((tokens,), batch=1, heads=batch_heads, dim=dim), pattern, names, backward=False)


def test_a_ring_of_three_is_not_for_launches_that_could_overflow_its_count():
    def stages(tokens):
        shape = 1, tokens, 32, 128
        problem = describe(shape, shape, torch.bfloat16, torch.device("cpu"), checked_pattern(None), None)
        return forward_for(problem)[0].value_stages

    assert [stages(2**20), stages(2**24)] == [3, 2]
