"""Backward with copies of the key heads."""

import dataclasses

import pytest
import torch
from mask_cases import Data
from score_options import check, slow_in_the_interpreter

from foveal import Blocks, Causal, Lengths, Neighborhood, Window
from foveal.planning.problem import Hardware, describe

pytest.importorskip("triton")
from foveal.backends.gpu import groups, regrouping

H200 = Hardware("sm_90", 132, 227 << 10)


def _copies(batch, tokens, heads, kv_heads, pattern):
    shapes = ((batch, tokens, count, 128) for count in (heads, kv_heads))
    problem = describe(*shapes, torch.bfloat16, torch.device("cpu"), pattern, None)
    return groups.with_smaller_groups(dataclasses.replace(problem, hardware=H200)).kv_heads // kv_heads


def test_heads_are_copied_only_for_few_long_tiles():
    assert _copies(1, 8192, 32, 1, Causal()) == 8
    assert _copies(16, 8192, 32, 1, Causal()) == 1
    assert _copies(1, 128, 4, 1, Causal()) == 1
    assert _copies(1, 132 * 128, 32, 1, Window(255, 0)) == 1
    assert [_copies(1, tokens, 71, 1, Causal()) for tokens in (2048, 20_000)] == [71, 1]  # The second for its memory.


@pytest.mark.parametrize(("dim", "skip"), [(32, 0), (5, 1)])
def test_heads_are_repeated_and_added_up_in_any_view(portable, dim, skip):
    whole = torch.randint(-8, 8, (2, 6, 3, 7, 5, dim + skip)).to(portable.device, portable.dtype)
    heads = whole[..., skip:].movedim(1, -2)
    assert torch.equal(regrouping.regrouped(heads, 18), heads.repeat_interleave(3, -2))
    assert torch.equal(regrouping.regrouped(heads, 2), heads.unflatten(-2, (2, 3)).sum(-2))


CASES = {
    "one head": ((150,), 1, "", lambda data: Causal()),
    "by head": ((150,), 2, "", lambda data: Blocks(data.bools(1, 8, 2, 2), 128) & Lengths(data.ints(140))),
    "scored": ((9, 8), 2, "table sink dropout", lambda data: Neighborhood((5, 3), dilation=(1, 2))),
}


@pytest.mark.parametrize("name", CASES)
def test_the_copies_gradients_add_up(target, monkeypatch, request, name):
    slow_in_the_interpreter(target, request)

    def in_two(problem):
        made.append(with_smaller_groups(dataclasses.replace(problem, hardware=H200)))
        return dataclasses.replace(made[-1], hardware=problem.hardware)

    (tokens, kv_heads, options, pattern), made, with_smaller_groups = CASES[name], [], groups.with_smaller_groups
    monkeypatch.setattr(groups, "_seconds", lambda problem, copies, *_: abs(copies - 2))
    monkeypatch.setattr(groups, "with_smaller_groups", in_two)
    check(target, target.inputs(tokens, batch=1, heads=8, kv_heads=kv_heads), pattern(Data(target.device)), options)
    assert {problem.kv_heads for problem in made} == (set() if target.backend == "eager" else {2 * kv_heads})
