"""Calls with too few tiles to fill a GPU, whose columns `hopper` splits among programs."""

import math

import pytest
import torch

pytest.importorskip("triton")

from foveal import Causal, Lengths, Packed, Window
from foveal._core.kernels.common.splits import count_splits
from foveal._core.ops.checks import checked_pattern
from foveal._core.planning.problem import Hardware, describe
from foveal._runtime import clear
from tests.support.gradient_errors import assert_accurate
from tests.support.mask_cases import Data, inputs_for
from tests.support.score_options import check
from tests.support.targets import Target

HOPPER = Target("hopper", "cuda", torch.bfloat16)
KEYS = 4999


def _splits(batch, queries, keys, heads, pattern=None, rows_are_keys=False):
    pattern = checked_pattern(pattern)
    problem = describe(
        (batch, queries, heads, 128), (batch, keys, heads, 128), torch.bfloat16, torch.device("meta"), pattern, None
    )
    return count_splits(problem, 128, heads, 1, rows_are_keys)


def test_only_few_long_tiles_are_split(monkeypatch):
    monkeypatch.setattr(Hardware, "of", lambda _: Hardware("sm_90", 132, 227 << 10))
    assert _splits(1, 128, 65536, 16, Causal("end")) == 8
    assert _splits(1, 30000, 512, 12, rows_are_keys=True) > 4
    assert _splits(1, 30000, 512, 12) == _splits(1, 128, 1000, 16) == _splits(4, 8192, 8192, 16, Causal()) == 1
    clear()


PATTERNS = {
    "everything": lambda d: None,
    "causal": lambda d: Causal("end"),
    "causal-from-the-start": lambda d: Causal("start"),
    "window": lambda d: Window(2500, 3, "end"),
    "ragged": lambda d: Causal("end") & d.lengths(KEYS - 1, 130),
    "nothing": lambda d: d.lengths(0, 0),
    "padded-queries": lambda d: Causal("end") & Lengths(d.ints(3000, 7), d.ints(20, 0)),
    "left-padding": lambda d: Lengths(
        d.ints(3000, 7), d.ints(20, 3), key_starts=d.ints(1001, 0), query_starts=d.ints(9, 1)
    ),
}


@pytest.mark.hopper
@pytest.mark.parametrize("queries", [50, 200])
@pytest.mark.parametrize("name", PATTERNS)
def test_few_queries(name, queries):
    inputs, pattern = inputs_for(HOPPER, (queries,), (KEYS,), heads=8, dim=128), PATTERNS[name](Data("cuda"))
    if name == "ragged":
        inputs[1][1, 130:], inputs[2][1, 130:] = math.nan, math.nan
    check(HOPPER, inputs, pattern)


@pytest.mark.hopper
@pytest.mark.parametrize("name", ["everything", "causal", "causal-from-the-start", "window"])
def test_few_keys(name):
    check(HOPPER, inputs_for(HOPPER, (KEYS,), (200,), dim=128), PATTERNS[name](None))


@pytest.mark.hopper
@pytest.mark.parametrize("shapes", [((200,), (KEYS,)), ((KEYS,), (200,))], ids=["few-queries", "few-keys"])
def test_score_options(shapes):
    """The sink counts once, and backward drops the pairs that forward did."""
    check(HOPPER, inputs_for(HOPPER, *shapes, batch=1, dim=96), Causal("end"), "tensor softcap sink dropout")


@pytest.mark.hopper
def test_packed_chunks():
    data = Data("cuda")
    pattern = Packed(data.ints(0, 100, 100, 290), data.ints(0, 9000, 9050, 12000)) & Causal("end")
    check(HOPPER, inputs_for(HOPPER, (300,), (12100,), batch=1, dim=128), pattern)


@pytest.mark.hopper
@pytest.mark.parametrize("logit", [1e4, -1e4])
def test_splits_whose_logits_lie_far_apart(logit):
    query, key, value = inputs_for(HOPPER, (50,), (KEYS,), heads=8, dim=128)
    query[..., 0], key[..., 0] = 200, 0
    key[:, 3000:, :, 0] = logit / 17
    check(HOPPER, [query, key, value], backward=False)


@pytest.mark.hopper
@pytest.mark.parametrize("shapes", [((200,), (KEYS,)), ((KEYS,), (200,))], ids=["few-queries", "few-keys"])
def test_gradients_where_keys_and_values_have_a_mean(shapes):
    query, key, value = inputs_for(HOPPER, *shapes, dim=128)
    assert_accurate([query, key + 4, value + 4], backend="hopper")
