"""A few queries over a long cache. GPU backends split the keys and pack head groups up to 16 queries, from 512 keys."""

import math

import pytest
import torch

import foveal
from foveal import Blocks, Causal, Lengths, Mask, Packed, Predicate, Prefix, Window
from tests.support.mask_cases import Data, inputs_for
from tests.support.score_options import EVERYTHING, check, make_options, skip_the_interpreter

KEYS = 1031
OPTIONS = "tensor alibi softcap sink dropout"
"""All that decoding serves."""


@pytest.fixture
def data(target):
    return Data(target.device)


def _cache(target, queries, keys=KEYS, *, batch=3, group=4, kv_heads=2, dim=None):
    return inputs_for(target, (queries,), (keys,), batch=batch, heads=group * kv_heads, kv_heads=kv_heads, dim=dim)


def _pad_with_nan(inputs, lengths):
    for entry, length in enumerate(lengths.key_lengths.tolist()):
        inputs[1][entry, length:], inputs[2][entry, length:] = math.nan, math.nan
    for entry, length in enumerate([] if lengths.query_lengths is None else lengths.query_lengths.tolist()):
        inputs[0][entry, length:] = math.nan


@pytest.mark.parametrize(("group", "queries"), [(1, 1), (3, 1), (4, 1), (8, 1), (4, 2), (3, 5), (1, 16), (8, 16)])
def test_groups_and_ragged_lengths(target, data, group, queries):
    skip_the_interpreter(target)
    inputs, lengths = _cache(target, queries, batch=5, group=group), data.lengths(KEYS, 0, 1, 512, 700)
    _pad_with_nan(inputs, lengths)
    got = check(target, inputs, Causal("end") & lengths)
    assert (got["lse"][1] == -math.inf).all()
    assert not any(got[name][1].any() for name in ("out", "dq", "dk", "dv"))


@pytest.mark.parametrize(("queries", "keys"), [(1, 511), (1, 512), (1, 513), (16, 512), (17, 512)])
def test_either_side_of_the_limits(target, data, queries, keys):
    skip_the_interpreter(target)
    check(target, _cache(target, queries, keys, batch=2, group=1), Causal("end") & data.lengths(keys, 300))


PATTERNS = {
    "everything": lambda d: None,
    "causal": lambda d: Causal("end"),
    "causal-from-the-start": lambda d: Causal("start"),
    "window": lambda d: Window(200, 0, "end"),
    "sinks-and-window": lambda d: Window(200, 0, "end") | Prefix(4),
    "lengths": lambda d: d.lengths(KEYS, 64, 577),
    "nothing": lambda d: d.lengths(0, 0, 0),
    "query-lengths": lambda d: Causal("end") & Lengths(d.ints(900, 2, 513), d.ints(1, 3, 0)),
    "ragged-window": lambda d: Window(130, 0, "end") & d.lengths(KEYS, 64, 577),
    "ragged-sinks-and-window": lambda d: (Window(130, 0, "end") | Prefix(4)) & d.lengths(KEYS, 2, 577),
    "left-padding": lambda d: Mask(torch.arange(KEYS, device=d.device) >= d.ints(0, 1030, 600).view(3, 1, 1, 1)),
    "mask-per-head": lambda d: Mask(d.bools(3, 8, 3, KEYS, share=0.01)) & Causal("end"),
    "hidden-heads": lambda d: Mask(d.bools(3, 8, 1, 1)),
    "blocks-per-head": lambda d: Blocks(d.bools(3, 8, 1, 17, share=0.2), 64),
    "top-blocks-per-query": lambda d: Blocks.from_indices(d.top(3, 3, 8, 3, 65), 1, key_block_shape=16),
    "predicate": lambda d: Predicate(lambda b, h, i, j: (j >= 100 * h) & (j < 700 + 100 * b + i)),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_patterns(target, data, name):
    skip_the_interpreter(target)
    check(target, _cache(target, 3), PATTERNS[name](data))


@pytest.mark.parametrize("names", ["", OPTIONS], ids=["plain", "options"])
def test_packed_caches(target, data, names):
    skip_the_interpreter(target)
    pattern = Packed(data.ints(0, 1, 1, 2, 3), data.ints(0, 600, 650, 650, 1000)) & Causal("end")
    check(target, _cache(target, 4, batch=1), pattern, names)


@pytest.mark.parametrize("name", ["causal", "nothing", "query-lengths", "ragged-window", "mask-per-head"])
def test_score_options(target, data, name):
    """The sink counts once however the keys are split, and backward drops the pairs that forward did."""
    skip_the_interpreter(target)
    check(target, _cache(target, 3), PATTERNS[name](data), OPTIONS)


def test_extra_tokens(target, data):
    skip_the_interpreter(target)
    check(target, _cache(target, 3), PATTERNS["query-lengths"](data), EVERYTHING)


@pytest.mark.parametrize("names", ["", OPTIONS], ids=["plain", "options"])
def test_the_shortest_cache(target, data, names):
    """Small enough for the interpreter."""
    inputs, lengths = _cache(target, 2, 513, batch=1, group=3, kv_heads=1), data.lengths(300)
    _pad_with_nan(inputs, lengths)
    check(target, inputs, Window(150, 0, "end") & lengths, names, backward=not target.is_interpreted)


def test_a_long_cache_with_wide_heads(target, data):
    skip_the_interpreter(target)
    keys = 40_001 if target.device == "cuda" else 2_001
    check(target, _cache(target, 1, keys, batch=2, kv_heads=1, dim=128), Causal("end") & data.lengths(keys - 7, 900))


def test_views_of_a_cache(target, data):
    """Heads-first storage with room to spare, and queries that are a slice of a projection."""
    skip_the_interpreter(target)
    key, value = target.randn(2, 3, 2, 1200, 64).transpose(2, 3)[:, :, :KEYS]
    check(target, [target.randn(3, 1, 12, 64)[:, :, :8], key, value], Causal("end") & data.lengths(KEYS, 64, 577))


@pytest.mark.parametrize("logit", [1e4, -1e4])
def test_splits_whose_logits_lie_far_apart(target, data, logit):
    skip_the_interpreter(target)
    query, key, value = _cache(target, 1)
    query[..., 0], key[..., 0] = 200, 0
    key[:, 600:, :, 0] = logit / 25
    check(target, [query, key, value], data.lengths(KEYS, 601, 577), backward=False)


def test_splits_that_a_bias_hides(target, data):
    skip_the_interpreter(target)
    inputs, pattern = _cache(target, 3), PATTERNS["lengths"](data)
    options = make_options(target, inputs, pattern, OPTIONS)
    options["bias"][0][0], options["bias"][0][1:, :, :600] = -math.inf, -math.inf
    check(target, inputs, pattern, **options)


def test_a_prepared_pattern(target, data):
    skip_the_interpreter(target)
    inputs, pattern = _cache(target, 3), PATTERNS["predicate"](data) & PATTERNS["ragged-window"](data)
    prepared = foveal.prepare(pattern, *inputs[:2])
    check(
        target, inputs, pattern, call=lambda *t: foveal.attention(*t, prepared, return_lse=True, backend=target.backend)
    )
