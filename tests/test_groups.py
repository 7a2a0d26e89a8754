"""Backward with copies of the key heads."""

import dataclasses

import pytest
import torch
from mask_cases import Data
from score_options import check, slow_in_the_interpreter
from torch._subclasses import FakeTensorMode

from foveal import Blocks, Causal, Lengths, Neighborhood, Window, backends
from foveal.backends import groups
from foveal.backends.contract import Gradients
from foveal.planning.problem import Hardware, describe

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


def test_the_sum_keeps_its_dtype_under_a_gpus_autocast():
    """A compiled backward relies on it."""
    with FakeTensorMode():
        grad = torch.empty(1, 5, 4, 8, dtype=torch.bfloat16, device="cuda")
        torch.set_autocast_enabled("cuda", True)
        try:
            assert grad.sum(-2).dtype == torch.float32
            assert groups.added_up(Gradients(None, grad, grad), 2).key.dtype == torch.bfloat16
        finally:
            torch.set_autocast_enabled("cuda", False)


CASES = {
    "one head": ((150,), 1, "", lambda data: Causal()),
    "by head": ((150,), 2, "", lambda data: Blocks(data.bools(1, 8, 2, 2), 128) & Lengths(data.ints(140))),
    "scored": ((9, 8), 2, "table sink dropout", lambda data: Neighborhood((5, 3), dilation=(1, 2))),
}


@pytest.mark.parametrize("name", CASES)
def test_the_copies_gradients_add_up(target, monkeypatch, request, name):
    slow_in_the_interpreter(target, request)

    def in_two(problem):
        made.append(groups.with_smaller_groups(dataclasses.replace(problem, hardware=H200)))
        return dataclasses.replace(made[-1], hardware=problem.hardware)

    (tokens, kv_heads, options, pattern), made = CASES[name], []
    monkeypatch.setattr(groups, "_seconds", lambda problem, copies, *_: abs(copies - 2))
    monkeypatch.setattr(backends, "with_smaller_groups", in_two)
    check(target, target.inputs(tokens, batch=1, heads=8, kv_heads=kv_heads), pattern(Data(target.device)), options)
    assert {problem.kv_heads for problem in made} == {2 * kv_heads}
