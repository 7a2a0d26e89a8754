"""Bad input raises before any launch, naming the argument, its value and the rule."""

import dataclasses
import math

import pytest
import torch

import foveal
from foveal import Alibi, Causal, Neighborhood, RelativeBias, Window
from foveal._core import passes

X, MAP = torch.zeros(2, 6, 4, 8), torch.zeros(2, 6, 5, 4, 8)
EXTRAS = {"extra_key": X[:, :3], "extra_value": X[:, :3]}
ON_A_MAP = {"query": MAP, "key": MAP, "value": MAP, "pattern": Neighborhood((3, 4))}

CALLS = [
    ({"query": X.numpy()}, TypeError, "query must be a tensor, got ndarray"),
    ({"value": None}, TypeError, "value must be a tensor, got NoneType"),
    ({"key": X.long()}, TypeError, "key must be float16, .* got torch.int64"),
    ({"key": X.to_sparse()}, TypeError, "key must be a dense tensor"),
    ({"value": X.half()}, TypeError, "value must have query's dtype torch.float32, got torch.float16"),
    ({"key": X.to("meta")}, ValueError, "key must be on query's device cpu, got meta"),
    ({"query": X[0]}, ValueError, r"query must be \[batch, .* got shape \(6, 4, 8\)"),
    ({"query": X[:, None, None, None]}, ValueError, "1 to 3 token axes"),
    ({"key": X[:1]}, ValueError, "key must have query's batch size 2"),
    ({"key": X[..., :4]}, ValueError, "key must have query's head dim 8"),
    ({"value": X[:, :5]}, ValueError, r"value must have key's batch, tokens and heads \(2, 6, 4\)"),
    ({"key": X[:, :, :3], "value": X[:, :, :3]}, ValueError, "heads must divide query's heads, got 3 and 4"),
    ({"key": X[:, :, :0], "value": X[:, :, :0]}, ValueError, "heads must divide query's heads, got 0 and 4"),
    ({"pattern": Causal}, TypeError, "pattern must be .* got the class Causal"),
    ({"pattern": torch.ones(6, 6).bool()}, TypeError, "pattern must be .* got Tensor"),
    ({"pattern": foveal.Pattern()}, TypeError, "pattern must be .* got Pattern"),
    ({"query": X[:, :2], "pattern": Causal()}, ValueError, r"align must be given .*2 queries, 6 keys"),
    ({"query": X[:, :2], "pattern": Window(1, 1)}, ValueError, "align must be given"),
    ({"query": MAP, "pattern": Neighborhood(3)}, ValueError, r"many token axes, got \(6, 5\) and \(6,\)"),
    ({"pattern": Neighborhood((3, 3))}, ValueError, r"kernel_size=\(3, 3\) has 2 axes, but the token shape is \(6,\)"),
    ({"pattern": Neighborhood(7)}, ValueError, r"must fit the token axis, got 7 \* 1 on axis 0"),
    ({"pattern": Neighborhood(3, dilation=3)}, ValueError, r"must fit the token axis, got 3 \* 3"),
    ({"scale": "1"}, TypeError, "scale must be a number or None, got str"),
    ({"scale": torch.tensor(1.0)}, TypeError, "scale must be a number or None, got Tensor"),
    *(({"scale": scale}, ValueError, "scale must be finite") for scale in (math.nan, -math.inf, 1e39, 10**400)),
    ({"return_lse": 1}, TypeError, "return_lse must be a bool, got 1"),
    ({"backend": "cuda"}, ValueError, "backend must be None or one of .* got 'cuda'"),
    ({"backend": 1}, TypeError, "backend must be None or one of .* got 1"),
    ({"bias": 1.0}, TypeError, "bias must be a tensor, a RelativeBias, an Alibi or a tuple of these, got float"),
    ({"bias": (torch.zeros(6), None)}, TypeError, "bias must be .* got NoneType"),
    ({"bias": torch.ones(6, 6).bool()}, TypeError, "bias must be float16, .* got torch.bool"),
    ({"bias": torch.zeros(6, 6).to_sparse()}, TypeError, "bias must be a dense tensor"),
    ({"bias": torch.zeros(6, device="meta")}, ValueError, "bias must be on query's device cpu, got meta"),
    ({"bias": torch.zeros(2, 6, 6)}, ValueError, r"bias must broadcast .* \(2, 4, 6, 6\), got shape \(2, 6, 6\)"),
    ({"bias": torch.zeros(1, 1, 1, 6, 6)}, ValueError, "bias must broadcast"),
    (EXTRAS | {"bias": torch.zeros(6, 9)}, ValueError, "bias must broadcast"),
    (
        {"bias": RelativeBias(torch.zeros(4, 5))},
        ValueError,
        "needs a Neighborhood or Partition as the pattern, or exactly one joined to it by &, got None",
    ),
    ({"bias": RelativeBias(torch.zeros(4, 5)), "pattern": Window(1, 1)}, ValueError, "Neighborhood .* got Window"),
    *(
        (ON_A_MAP | {"bias": RelativeBias(torch.zeros(shape))}, ValueError, r"table must be .* \(4, 5, 7\), got shape")
        for shape in [(4, 7, 5), (4, 35), (1, 5, 7), (5, 7), ()]
    ),
    *(
        ({"bias": Alibi(torch.zeros(shape))}, ValueError, r"slopes must be .* \(4,\) or \(2, 4\), got shape")
        for shape in [(), (2,), (3, 4), (2, 4, 1)]
    ),
    ({"query": X[:, :2], "bias": Alibi(torch.zeros(4))}, ValueError, "align must be given"),
    *(({"softcap": cap}, ValueError, "softcap must be positive") for cap in (0, -1.0, math.inf, math.nan)),
    ({"softcap": True}, TypeError, "softcap must be a number or None, got bool"),
    ({"sink": 0.0}, TypeError, "sink must be a tensor, got float"),
    ({"sink": torch.zeros(2, 4)}, ValueError, r"sink must be \[heads\], here \(4,\), got shape \(2, 4\)"),
    ({"extra_key": X[:, :3]}, ValueError, r"extra_key needs extra_value as well, .* here \(2, 3, 4, 8\)"),
    ({"extra_value": X[:, :3]}, ValueError, r"extra_value needs extra_key as well, .* here \(2, 3, 4, 8\)"),
    ({"extra_mask": torch.ones(2, 3).bool()}, ValueError, "extra_mask needs extra_key as well"),
    (EXTRAS | {"extra_key": MAP}, ValueError, r"extra_key must be .* \(2, E, 4, 8\), got shape \(2, 6, 5, 4, 8\)"),
    (EXTRAS | {"extra_key": X[:1, :3]}, ValueError, r"extra_key must be .* \(2, 3, 4, 8\), got shape \(1, 3, 4, 8\)"),
    (EXTRAS | {"extra_value": X}, ValueError, r"extra_value must be .* \(2, 3, 4, 8\), got shape \(2, 6, 4, 8\)"),
    (EXTRAS | {"extra_value": X[:, :3].half()}, TypeError, "extra_value must have query's dtype torch.float32"),
    (EXTRAS | {"extra_mask": torch.ones(2, 3)}, TypeError, "extra_mask must be torch.bool, got torch.float32"),
    (EXTRAS | {"extra_mask": torch.ones(3).bool()}, ValueError, r"extra_mask must be .* \(2, 3\), got shape \(3,\)"),
    *(({"dropout_p": p}, ValueError, "dropout_p must be from 0 to 1") for p in (-0.1, 1.5, math.nan)),
    ({"dropout_p": None}, TypeError, "dropout_p must be a number, got NoneType"),
    ({"dropout_p": False}, TypeError, "dropout_p must be a number, got bool"),
]
PATTERNS = [
    (lambda: RelativeBias([1.0]), TypeError, "table must be a tensor, got list"),
    (lambda: Alibi(torch.arange(4)), TypeError, "slopes must have a floating-point dtype, got torch.int64"),
    (lambda: Alibi(torch.zeros(4), "last"), ValueError, "align must be 'start', 'end' or None, got 'last'"),
    (lambda: Causal("left"), ValueError, "align must be 'start', 'end' or None, got 'left'"),
    (lambda: Causal(True), TypeError, "align must be"),
    (lambda: Window(-1, 0), ValueError, "left must be at least 0, got -1; use None"),
    (lambda: Window(1, 2.0), TypeError, "right must be an integer, got 2.0"),
    (lambda: Neighborhood(0), ValueError, "kernel_size must be at least 1, got 0"),
    (lambda: Neighborhood(True), TypeError, "kernel_size must be an integer, got True"),
    (lambda: Neighborhood(()), ValueError, "kernel_size must be one value, or one for each of 1 to 3 axes"),
    (lambda: Neighborhood(3, stride=4), ValueError, "stride must not exceed kernel_size, got 4 and 3"),
    (lambda: Neighborhood(3, dilation=(1, 0)), ValueError, "dilation must be at least 1, got 0"),
    (lambda: Neighborhood(3, causal=1), TypeError, "causal must be a bool"),
    (lambda: Neighborhood((3, 3), stride=(1, 1, 1)), ValueError, "stride=.* has 3 axes, but kernel_size has 2"),
    (lambda: Causal().to_dense((1, 2, 3, 4)), ValueError, "query_shape must have 1 to 3 token axes"),
    (lambda: Causal().to_dense(4, -1), ValueError, "key_shape must be at least 0, got -1"),
    (lambda: Causal().to_dense(4, 5), ValueError, "align must be given"),
    (lambda: type("Mine", (Causal,), {}), TypeError, "Mine cannot subclass a pattern"),
    (lambda: setattr(Causal(), "align", "end"), dataclasses.FrozenInstanceError, "align"),
]


@pytest.mark.parametrize("function", [foveal.attention, foveal.explain])
@pytest.mark.parametrize(("changes", "error", "message"), CALLS, ids=[str(n) for n in range(len(CALLS))])
def test_calls(function, changes, error, message, monkeypatch):
    foveal.attention(X, X, X)
    monkeypatch.setattr(passes, "forward", lambda *_: pytest.fail("launched"))
    with pytest.raises(error, match=message):
        function(**{"query": X, "key": X, "value": X} | changes)


@pytest.mark.parametrize(("make", "error", "message"), PATTERNS, ids=[message for _, _, message in PATTERNS])
def test_patterns(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize("tokens", [6, 0])
def test_a_named_backend_serves_or_says_why(tokens):
    x = X[:, :tokens]
    with pytest.raises(foveal.UnsupportedError, match=r"'hopper' needs a Hopper GPU \(sm_90\), got cpu"):
        foveal.attention(x, x, x, backend="hopper")
    with pytest.raises(foveal.UnsupportedError, match="'portable' needs"):
        foveal.attention(x.double(), x.double(), x.double(), backend="portable")


def test_the_operator_validates_too():
    with pytest.raises(ValueError, match="value must have key's batch"):
        torch.ops.foveal.attention(X, X, X[:1], "Causal", [0], [], None, None)
    with pytest.raises(ValueError, match="may come from a newer foveal"):
        torch.ops.foveal.attention(X, X, X, "Spiral", [], [], None, None)


@pytest.mark.parametrize(
    ("scored", "message"),
    [
        (("sink", [torch.zeros(3)], None, 0.0), "sink must be"),
        (("rotary", [X], None, 0.0), "may come from a newer foveal"),
        (("sink sink", [torch.zeros(4)] * 2, None, 0.0), "unknown or repeated"),
        (("", [], -1.0, 0.0), "softcap must be positive"),
        (("", [], None, 0.5), "dropout_p and a seed come together"),
        (("seed", [torch.zeros(1).int()], None, 0.5), "seed must be two words"),
    ],
)
def test_the_scored_operator_validates_too(scored, message):
    with pytest.raises(ValueError, match=message):
        torch.ops.foveal.scored_attention(X, X, X, "Causal", [0], [], None, None, *scored)
