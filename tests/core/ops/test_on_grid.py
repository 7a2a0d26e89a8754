"""`OnGrid`: a pattern over a grid that lies among class, register or text tokens."""

import copy
import io
import math
import pickle
import random

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import foveal
from foveal import (
    Alibi,
    Blocks,
    Causal,
    Lengths,
    Mask,
    Neighborhood,
    OnGrid,
    Packed,
    Partition,
    Predicate,
    Prefix,
    RelativeBias,
    Window,
)
from foveal._core.patterns import decode, encode
from tests.support.reference import ScoreMod, compare, dense_attention, dense_mask
from tests.support.targets import Target

SHAPE, START, TOKENS = (4, 5), 2, 25
WINDOWED = OnGrid(Neighborhood(3), SHAPE, START)
ON_CPU = Target("eager", "cpu", torch.float64)


def _bools(device, *shape):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(1)) < 0.7).to(device)


def _lengths(device, **named):
    return Lengths(**{name: torch.tensor(values, device=device) for name, values in named.items()})


PATTERNS = {
    "alone": lambda device: WINDOWED,
    "dense": lambda device: OnGrid(None, SHAPE, START),
    "after": lambda device: OnGrid(Partition(2, 1), (2, 2, 5)),
    "before": lambda device: OnGrid(Window(2, 1), 20, 5),
    "whole": lambda device: OnGrid(Neighborhood(3, edge="wrap"), (5, 5)),
    "lengths": lambda device: WINDOWED & _lengths(device, key_lengths=[23, 11], query_lengths=[24, 11]),
    "starts": lambda device: WINDOWED & _lengths(device, key_lengths=[23, 0], key_starts=[1, 3]) & Causal("end"),
    "key mask": lambda device: WINDOWED & Mask(_bools(device, 2, 1, 1, TOKENS)),
    "mask": lambda device: Mask(_bools(device, 2, 2, TOKENS, TOKENS)) & WINDOWED,
    "causal": lambda device: WINDOWED & Causal(),
    "predicate": lambda device: WINDOWED & Predicate(lambda b, h, i, j: (i + 2 * j + h) % 3 > 0),
    "union": lambda device: WINDOWED | Prefix(6) | Blocks(_bools(device, 7, 7) ^ True, 4),
    "two grids": lambda device: WINDOWED & OnGrid(Neighborhood(2), (3, 3), 12),
    "nested": lambda device: OnGrid(OnGrid(Neighborhood(3), (3, 6), 1), 20, START),
    "inner blocks": lambda device: OnGrid(Blocks(_bools(device, 2, 2, 6, 6), (2, 2)), SHAPE, START),
    "inner lengths": lambda device: OnGrid(_lengths(device, key_lengths=[9, 3], query_lengths=[9, 3]), 20, START),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_joins(native, name):
    pattern, inputs = PATTERNS[name](native.device), native.inputs((TOKENS,), kv_heads=1)
    expected = dense_mask(pattern, (TOKENS,), (TOKENS,), 2, 2).expand(2, 2, -1, -1)
    assert torch.equal(pattern.to_dense(TOKENS, batch=2, heads=2).cpu().expand_as(expected), expected)
    compare(inputs, pattern, backend=native.backend, through_lse=True)


@pytest.mark.parametrize("name", PATTERNS)
def test_prepared_stored_and_explained(name):
    pattern, inputs = PATTERNS[name]("cpu"), ON_CPU.inputs((TOKENS,))
    expected = dense_attention(*inputs, pattern)[0]
    prepared = foveal.prepare(pattern, *inputs[:2])
    for each in prepared, pickle.loads(pickle.dumps(prepared)), decode(*encode(prepared)), prepared & Prefix(99):
        torch.testing.assert_close(foveal.attention(*inputs, each), expected)
    pairs = dense_mask(pattern, (TOKENS,), (TOKENS,), 2, 2).float().mean((0, 1)).sum()
    if name != "lengths":  # Its padded queries are computed, and hidden afterwards.
        assert foveal.explain(*inputs, pattern).pairs_wanted == pytest.approx(pairs, abs=1.5)


def test_a_snapshot_does_not_follow_its_tensors():
    pattern, inputs = PATTERNS["lengths"]("cpu") & PATTERNS["inner blocks"]("cpu"), ON_CPU.inputs((TOKENS,))
    expected, prepared = foveal.attention(*inputs, pattern), foveal.prepare(pattern, *inputs[:2])
    for tensor in pattern._tensors():
        tensor.zero_()
    torch.testing.assert_close(foveal.attention(*inputs, prepared), expected)


def _options(target, names, tokens=(TOKENS, TOKENS)):
    def table(score, b, h, i, j, by_query, by_key):
        return score * by_query[i] + by_key[b, j]

    biases = {
        "table": RelativeBias(target.randn(2, 5, 5)),
        "tensor": target.randn(2, *tokens),
        "by key": target.randn(tokens[1]),
        "alibi": Alibi(torch.tensor([0.25, 0.125], device=target.device), "end"),
    }
    others = {
        "softcap": {"softcap": 2.0},
        "sink": {"sink": target.randn(2)},
        "function": {"score_mod": ScoreMod(table, (target.randn(tokens[0]), target.randn(2, tokens[1])))},
        "extras": {"extra_key": target.randn(2, 3, 1, 32), "extra_value": target.randn(2, 3, 1, 32)},
        "extra mask": {"extra_mask": _bools(target.device, 2, 3)},
    }
    options = {key: value for name in names if name in others for key, value in others[name].items()}
    return options | ({"bias": bias} if (bias := tuple(biases[name] for name in names if name in biases)) else {})


@pytest.mark.parametrize("name", ["alone", "lengths", "starts"])
@pytest.mark.parametrize(
    "names",
    [
        ("table", "sink", "softcap"),
        ("extras",),
        ("extras", "extra mask", "sink"),
        ("tensor", "table", "by key", "sink", "extras"),
        ("function", "alibi", "softcap"),
    ],
    ids="+".join,
)
def test_options(native, name, names):
    pattern, inputs = PATTERNS[name](native.device), native.inputs((TOKENS,), kv_heads=1)
    options = _options(native, names)
    compare(inputs, pattern, backend=native.backend, through_lse=True, **options)
    if native.dtype == torch.float32:
        largest = foveal.attention(*inputs, pattern, return_max=True, **options)[1]
        torch.testing.assert_close(largest, dense_attention(*inputs, pattern, only_max=True, **options))


@pytest.mark.parametrize(("start", "after"), [(5, 0), (0, 7), (1, 2)])
def test_every_backend(target, start, after):
    shape = SHAPE if target.is_interpreted else (19, 23)
    if target.is_interpreted and start != 1:
        pytest.skip("one placement is enough for the interpreter")
    inputs = target.inputs((start + math.prod(shape) + after,), batch=3 - target.is_interpreted * 2, kv_heads=1)
    compare(inputs, OnGrid(Neighborhood(3), shape, start), backend=target.backend)


def test_random_calls():
    """Queries and keys may have different numbers of other tokens."""
    draw = random.Random(0)
    for _ in range(12):
        start = draw.randrange(3)
        tokens = [start + 20 + draw.randrange(3) for _ in range(2)]
        pattern = OnGrid(Neighborhood(3), SHAPE, start) & draw.choice(
            [None, Causal("end"), Mask(_bools("cpu", tokens[1])), Mask(_bools("cpu", tokens[0], 1))]
        )
        names = draw.sample(["table", "tensor", "alibi", "sink", "extras", "function"], 2)
        compare(ON_CPU.inputs(tokens[:1], tokens[1:], kv_heads=1), pattern, **_options(ON_CPU, names, tokens))


def test_padding_may_hold_anything(native):
    inputs, pattern = native.inputs((TOKENS,), kv_heads=1), PATTERNS["lengths"](native.device)
    for tensor in inputs:
        tensor[0, 24:], tensor[1, 11:] = math.nan, math.inf
    compare(inputs, pattern, backend=native.backend)


@pytest.mark.parametrize("bias", [None, torch.zeros(TOKENS)], ids=["as extra tokens", "merged"])
def test_dropout_drops_each_visible_pair_alone(bias):
    """One-hot values show the weights."""
    query, value = torch.zeros(400, TOKENS, 1, 8), torch.eye(TOKENS)[None, :, None].expand(400, -1, -1, -1)
    weights = foveal.attention(query, query, value, WINDOWED, dropout_p=0.25, bias=bias)[:, :, 0]
    visible = WINDOWED.to_dense(TOKENS)[0, 0]
    torch.testing.assert_close(weights.amax(0), visible / visible.sum(1, keepdim=True) / 0.75)
    kept = (weights != 0)[:, visible].float()
    assert kept.mean().item() == pytest.approx(0.75, abs=0.01)
    assert (kept.T.corrcoef() - torch.eye(kept.shape[1])).abs().max() < 0.3


def test_pages():
    query, key, value = ON_CPU.inputs((TOKENS,))
    pattern, table = WINDOWED & Lengths(torch.tensor([25, 23])), torch.arange(10).view(2, 5)
    pools = (tensor.view(10, 5, 2, 32) for tensor in (key, value))
    expected = dense_attention(query, key, value, pattern)[0]
    torch.testing.assert_close(foveal.attention(query, *pools, pattern, page_table=table), expected)


def test_flops_follow_the_pairs():
    with FlopCounterMode(display=False) as counter:
        foveal.attention(*ON_CPU.inputs((TOKENS,)), WINDOWED)
    assert counter.get_total_flops() == 2 * 2 * 4 * 32 * WINDOWED.to_dense(TOKENS).sum()


class _Layer(torch.nn.Module):
    def forward(self, query, key, value, pattern):
        return foveal.attention(query, key, value, pattern, score_mod=lambda s, b, h, i, j: s + (i - j) % 3)


@pytest.mark.parametrize(
    "name", ["starts", *(pytest.param(each, marks=pytest.mark.thorough) for each in ("mask", "two grids", "nested"))]
)
def test_compiled_and_exported(name):
    pattern, inputs = PATTERNS[name]("cpu"), ON_CPU.inputs((TOKENS,))
    expected, stored = _Layer()(*inputs, pattern), io.BytesIO()
    compiled = torch.compile(_Layer(), fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs, pattern), expected)
    torch.export.save(torch.export.export(_Layer(), (*inputs, pattern)), stored)
    stored.seek(0)
    torch.testing.assert_close(torch.export.load(stored).module()(*inputs, pattern), expected)


def test_a_module_learns_the_grids_table():
    module = foveal.nn.Attention(16, 2, WINDOWED, relative_bias=True).double()
    x, lengths = torch.randn(2, TOKENS, 16, dtype=torch.float64), Lengths(torch.tensor([25, 23]))
    assert module.rpb.shape == (2, 5, 5)
    heads = module.qkv(x).unflatten(-1, (3, 2, 8)).unbind(2)
    expected = dense_attention(*heads, WINDOWED & lengths, bias=RelativeBias(module.rpb))[0]
    torch.testing.assert_close(copy.deepcopy(module)(x, lengths), module.proj(expected.flatten(2)))


def test_torch_load_takes_it():
    torch.save(WINDOWED, stored := io.BytesIO())
    stored.seek(0)
    assert torch.load(stored, weights_only=True) == WINDOWED


@pytest.mark.parametrize("query", [None, 0, 9])
def test_plot(query):
    pytest.importorskip("matplotlib")
    figure = foveal.plot(WINDOWED, TOKENS, query)
    texts = [text.get_text() for text in figure.texts]
    assert texts[0].startswith("OnGrid(Neighborhood(3), (4, 5), start=2) on 25 tokens")
    assert ("It sees 25 of 25 keys" if query == 0 else "It sees 9 of 20 keys, and 5 others") in texts
    assert f"{100 * WINDOWED.to_dense(TOKENS).float().mean():.3g}% of all pairs are visible" in texts


def _call(pattern, tokens=(TOKENS,), **options):
    return foveal.attention(*ON_CPU.inputs(tokens), pattern, **options)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: OnGrid(Neighborhood, SHAPE), TypeError, "pattern must be None or a pattern"),
        (lambda: OnGrid(None, (4, 0)), ValueError, "shape must be at least 1, got 0"),
        (lambda: OnGrid(None, (2, 2, 2, 2)), ValueError, "shape must have 1 to 3 token axes"),
        (lambda: OnGrid(None, 4.0), TypeError, "shape must be an integer"),
        (lambda: OnGrid(None, 4, -1), ValueError, "start must be at least 0"),
        (lambda: OnGrid(Neighborhood(5), SHAPE), ValueError, "must fit the token axis"),
        (lambda: WINDOWED & Packed(torch.tensor([0, 25])), ValueError, "Packed & OnGrid is undefined"),
        (lambda: _call(WINDOWED, (21,)), ValueError, r"shape=\(4, 5\) from start=2 needs 22 tokens, but query has 21"),
        (lambda: _call(WINDOWED, (5, 5)), ValueError, "OnGrid needs one token axis"),
        (lambda: _call(WINDOWED, bias=torch.zeros(20, 20)), ValueError, "bias must broadcast"),
        (lambda: _call(WINDOWED, bias=RelativeBias(torch.zeros(2, 5))), ValueError, r"here \(2, 5, 5\)"),
        (lambda: _call(WINDOWED, score_mod=1), TypeError, "score_mod must be a function"),
        (lambda: _call(WINDOWED & Mask(torch.ones(20, dtype=torch.bool))), ValueError, "visible must broadcast"),
        (lambda: _call(WINDOWED & Lengths(torch.tensor([26, 1]))), ValueError, "key_lengths must be from 0 to the 25"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()
