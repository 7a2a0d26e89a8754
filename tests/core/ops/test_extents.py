"""`Lengths` with an extent for each axis: images and clips of several sizes in one batch."""

import io
import math
import random

import pytest
import torch

import foveal
from foveal import Alibi, Blocks, Causal, Lengths, Neighborhood, OnGrid, Partition, Prefix, RelativeBias, Window
from tests.support.reference import compare, dense_mask, unpadded
from tests.support.targets import Target

SHAPE, EXTENTS = (13, 19), [[9, 17], [2, 19], [13, 4], [0, 5]]
ON_CPU = Target("eager", "cpu", torch.float64)
PATTERNS = {
    "alone": None,
    "window": Neighborhood((5, 7)),
    "strided": Neighborhood((4, 5), stride=(2, 3), dilation=(2, 1), causal=(False, True)),
    "edges": Neighborhood(5, edge=("cut", "wrap")),
    "swin": Partition(4, 2),
    "causal": Causal(),
    "union": Neighborhood(3) | Blocks(torch.eye(4, dtype=torch.bool), (8, 10)),
}


def _lengths(target, *extents):
    return Lengths(*(torch.tensor(each, device=target.device) for each in extents))


def _with_nan(inputs, pattern):
    rows, columns = unpadded(pattern, *inputs[:2])
    for tensor, is_real in zip(inputs, (rows, columns, columns), strict=True):
        tensor.flatten(1, -3)[~is_real] = math.nan
    return inputs


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.sample
def test_each_image_is_attended_as_if_alone(target, name):
    extents, joined = EXTENTS[: 2 if target.is_interpreted else None], PATTERNS[name]
    if name == "union":
        joined = Neighborhood(3) | Blocks(joined.parts[1].layout.to(target.device), (8, 10))
    pattern, inputs = _lengths(target, extents) & joined, target.inputs(SHAPE, batch=4, kv_heads=1)
    compare(_with_nan([each[: len(extents)] for each in inputs], pattern), pattern, backend=target.backend)


def test_a_cropped_image_gives_the_same():
    inputs, window = ON_CPU.inputs(SHAPE, batch=1), Neighborhood(5, dilation=(1, 2))
    out = foveal.attention(*inputs, window & _lengths(ON_CPU, [[9, 17]]))
    torch.testing.assert_close(out[:, :9, :17], foveal.attention(*(each[:, :9, :17] for each in inputs), window))
    assert not out[:, 9:].any()
    assert not out[:, :, 17:].any()


@pytest.mark.parametrize("name", ["window", "strided", "swin"])
@pytest.mark.sample
def test_a_table_and_extra_tokens(target, name):
    shape, extents = ((9, 10), [[7, 6]]) if target.is_interpreted else ((37, 50), [[33, 18], [3, 50], [17, 35]])
    pattern, sizes = PATTERNS[name] & _lengths(target, extents), {"window": (9, 13), "strided": (7, 9), "swin": (7, 7)}
    extras = dict(zip(("extra_key", "extra_value"), target.randn(2, len(extents), 3, 2, 32), strict=True))
    inputs = _with_nan(target.inputs(shape, batch=len(extents)), pattern)
    compare(inputs, pattern, backend=target.backend, bias=RelativeBias(target.randn(2, *sizes[name])), **extras)


def test_queries_of_another_shape(native):
    keys = [[5, 3], [2, 6]]
    for queries, pattern in (
        ((7,), _lengths(native, keys)),
        ((7,), _lengths(native, keys, [[7], [3]])),
        ((20, 24), _lengths(native, keys, [[20, 12], [7, 24]]) & Neighborhood(3)),
        ((20, 24), _lengths(native, keys) & Neighborhood(2, dilation=2)),
    ):
        compare(_with_nan(native.inputs(queries, (5, 6)), pattern), pattern, backend=native.backend)


def test_random_masks():
    draw = random.Random(0)
    for _ in range(60):
        shape = [draw.randint(6, 9) for _ in range(draw.randint(1, 3))]
        size, edge = draw.randint(1, 3), draw.choice(["shift", "cut", "wrap"])
        options = {} if edge == "wrap" else {"dilation": draw.randint(1, 2), "causal": draw.random() < 0.3}
        pattern = Neighborhood(size, stride=draw.randint(1, size), edge=edge, **options)
        pattern &= _lengths(ON_CPU, [[draw.randint(0, each) for each in shape] for _ in range(2)])
        assert torch.equal(pattern.to_dense(shape, batch=2), dense_mask(pattern, shape, shape, 2, 1)), pattern


def test_one_axis_counts_as_sequences_do():
    inputs, lengths = ON_CPU.inputs((25,)), torch.tensor([25, 22])
    for joined in Window(3, 1), OnGrid(Neighborhood(3), (4, 5), 1):
        want = foveal.attention(*inputs, Lengths(lengths, lengths) & joined)
        torch.testing.assert_close(foveal.attention(*inputs, Lengths(lengths[:, None]) & joined), want)


def test_modules_prepare_explain_plot_and_tracing():
    module = foveal.nn.Attention(8, 2, Neighborhood((5, 7)), relative_bias=True).double()
    x, lengths = torch.randn(2, *SHAPE, 8, dtype=torch.float64), _lengths(ON_CPU, EXTENTS[:2])
    x[0, 9:] = math.nan
    want = module(x, lengths)
    torch.testing.assert_close(want[:1, :9, :17], module(x[:1, :9, :17]))
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(want.sum(), list(module.parameters())))
    torch.testing.assert_close(torch.compile(module, fullgraph=True, dynamic=True, backend="eager")(x, lengths), want)
    torch.export.save(torch.export.export(module, (x, lengths)), file := io.BytesIO())
    torch.testing.assert_close(torch.export.load(file).module()(x, lengths), want)
    inputs, pattern = ON_CPU.inputs(SHAPE), lengths & Neighborhood((5, 7))
    prepared = foveal.prepare(pattern, *inputs[:2])
    assert torch.equal(foveal.attention(*inputs, prepared), foveal.attention(*inputs, pattern))
    assert foveal.explain(*inputs, pattern).pairs_wanted == round((9 * 17 * 35 + 2 * 19 * 14) / 2)
    pytest.importorskip("matplotlib")
    assert "It sees 35 of 247 keys" in [text.get_text() for text in foveal.plot(pattern, SHAPE).texts]


def _call(*extents, joined=None, **options):
    return foveal.attention(*ON_CPU.inputs((5, 6), batch=1), _lengths(ON_CPU, *extents) & joined, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: _call([[5]]), r"key_lengths must be \[batch, token axes\], here \(1, 2\)"),
        (lambda: _call([[5, 7]]), "key_lengths must be from 0 to the 6 tokens of axis 1, got 7"),
        (lambda: _call([[5, 6]], [[-1, 2]]), "query_lengths must be from 0"),
        (lambda: _call([[5, 6]], [4]), r"query_lengths must be \[batch, axes\] too"),
        (lambda: _call([4], [[5, 6]]), "query_lengths must have one axis"),
        (lambda: Lengths(torch.ones(1, 2).int(), key_starts=torch.ones(1).int()), "there are no starts"),
        (lambda: _call([[5, 6]], [[4, 6]], joined=Neighborhood(3)), "needs the same extent .* got 4 and 5"),
        (lambda: _call([[5, 6]], joined=Window(1, 1)), "& Window is undefined"),
        (lambda: _call([[5, 6]], joined=Causal() | Prefix(1)), "& Prefix is undefined"),
        (lambda: _call([[5, 6]], bias=Alibi(torch.ones(2))), "& Alibi is undefined"),
        (lambda: _call([[5, 6]], joined=Neighborhood(2, dilation=(1, 2), edge="wrap")), "no dilation where a window"),
        (lambda: _call([[5, 6]], joined=Neighborhood(3, edge="wrap"), bias=RelativeBias(torch.ones(2, 5, 5))), "wraps"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()
