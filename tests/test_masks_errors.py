"""Bad patterns raise by name before any launch. Bad values that only a GPU sees are clamped."""

import functools
import operator
import time

import pytest
import torch
from mask_cases import TOKENS, Data, inputs_for
from score_options import check

import foveal
from foveal import (
    Alibi,
    Blocks,
    Causal,
    Lengths,
    Mask,
    Neighborhood,
    Packed,
    Predicate,
    Prefix,
    RelativeBias,
    Window,
    backends,
)

X, ONE, MAP = torch.zeros(2, 6, 4, 8), torch.zeros(1, 6, 4, 8), torch.zeros(2, 6, 5, 4, 8)
ints = Data("cpu").ints
OFFSETS, LENGTHS, INDICES = ints(0, 2, 6), ints(6, 3), torch.zeros(2, 4, 3, 1, dtype=torch.int64)


def bools(*shape):
    return torch.ones(shape, dtype=torch.bool)


PATTERNS = [
    (lambda: Packed([0, 2, 6]), TypeError, "query_offsets must be a tensor, got list"),
    (lambda: Packed(OFFSETS.float()), TypeError, "query_offsets must .*float32"),
    (lambda: Packed(OFFSETS, OFFSETS.short()), TypeError, "key_offsets must .*int16"),
    (lambda: Packed(OFFSETS[None]), ValueError, r"query_offsets must .*\(1, 3\)"),
    (lambda: Packed(OFFSETS[:0]), ValueError, "query_offsets must .*no elements"),
    (lambda: Packed(OFFSETS, OFFSETS[:2]), ValueError, r"key_offsets must .*\(2,\)"),
    (lambda: Lengths(6), TypeError, "key_lengths must be a tensor, got int"),
    (lambda: Lengths(bools(2)), TypeError, "key_lengths must .*bool"),
    (lambda: Lengths(LENGTHS, LENGTHS.double()), TypeError, "query_lengths must .*float64"),
    (lambda: Lengths(LENGTHS[None]), ValueError, r"key_lengths must .*\(1, 2\)"),
    (lambda: Prefix(-1), ValueError, "n must be at least 0, got -1"),
    (lambda: Prefix(2.0), TypeError, "n must be an integer, got 2.0"),
    (lambda: Prefix(LENGTHS), TypeError, "n must be an integer"),
    (lambda: Mask(None), TypeError, "visible must be a tensor, got NoneType"),
    (lambda: Mask(torch.ones(6, 6)), TypeError, "visible must .*bool.*float32"),
    (lambda: Mask(bools(6, 6).to_sparse()), TypeError, "visible must be a dense tensor"),
    (lambda: Mask(bools(1, 1, 1, 6, 6)), ValueError, r"visible must .*\(1, 1, 1, 6, 6\)"),
    (lambda: Blocks(torch.ones(3, 3, dtype=torch.uint8), 2), TypeError, "layout must .*bool.*uint8"),
    (lambda: Blocks(bools(3, 3), 0), ValueError, "block_shape must be at least 1, got 0"),
    (lambda: Blocks(bools(3, 3), (2, 2.0)), TypeError, "block_shape must be an integer, got 2.0"),
    (lambda: Blocks(bools(3, 3), (1, 1, 1, 1)), ValueError, r"block_shape must .*\(1, 1, 1, 1\)"),
    (lambda: Blocks(bools(3, 3), 2, key_block_shape=-2), ValueError, "key_block_shape must be at least 1, got -2"),
    (lambda: Blocks.from_indices(INDICES.float(), 2), TypeError, "indices must .*float32"),
    (lambda: Blocks.from_indices(INDICES[None], 2), ValueError, r"indices must .*\(1, 2, 4, 3, 1\)"),
    (lambda: Predicate(bools(6, 6)), TypeError, "fn must .*Tensor"),
    (lambda: Causal() & 3, TypeError, "& joins patterns, got int"),
    (lambda: Packed(OFFSETS, OFFSETS) & Causal(), ValueError, "align must be given"),
    (lambda: Packed(OFFSETS, OFFSETS) & (Prefix(1) | Window(1, 1)), ValueError, "align must be given"),
    (lambda: Causal() | bools(6, 6), TypeError, "Tensor"),
    (lambda: Packed(OFFSETS) & Lengths(LENGTHS), ValueError, "Packed.*Lengths"),
    (lambda: Lengths(LENGTHS) & Causal() & Lengths(LENGTHS + 0), ValueError, "Lengths"),
    (lambda: Packed(OFFSETS) & Neighborhood(3), ValueError, "Packed.*Neighborhood|Neighborhood.*Packed"),
    (lambda: (Prefix(1) | Neighborhood(3) & Lengths(LENGTHS)) & Packed(OFFSETS), ValueError, "Neighborhood"),
    (lambda: Lengths(LENGTHS).to_dense(6, batch=3), ValueError, r"key_lengths must .*\(2,\)"),
    (lambda: Mask(bools(6, 5)).to_dense(6), ValueError, r"visible must broadcast .*\(6, 5\)"),
    (lambda: setattr(Mask(bools(6)), "visible", None), AttributeError, "visible"),
    (lambda: type("Mine", (Mask,), {}), TypeError, "Mine cannot subclass a pattern"),
]


@pytest.mark.parametrize(("make", "error", "message"), PATTERNS, ids=[message for _, _, message in PATTERNS])
def test_patterns(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    "pattern",
    [Causal(), Neighborhood(3), Lengths(LENGTHS), Causal() | Prefix(1), Causal() | None, foveal.prepare(None, X, X)],
    ids=repr,
)
def test_a_pattern_has_no_truth_value(pattern):
    for use in lambda: pattern and Window(1, 0), lambda: pattern or Window(1, 0), lambda: not pattern:
        with pytest.raises(TypeError, match=r"no truth value.*& and \|"):
            use()


@pytest.mark.parametrize("inside", [False, True], ids=["passed", "built-inside"])
def test_a_pattern_has_no_truth_value_in_compiled_code(inside):
    @torch.compile(backend="eager")
    def call(x, given):
        return foveal.attention(x, x, x, (Causal() if inside else given) and Window(1, 0))

    with pytest.raises(TypeError, match="no truth value"):
        call(X, Causal())


MISFITS = [
    (X, X, Packed(OFFSETS), "Packed.*batch.*2"),
    (ONE, ONE, Packed(OFFSETS.to("meta")), "query_offsets must be on query's device cpu, got meta"),
    (X[:, :1], X, Lengths(LENGTHS) & Causal(), "align must be given"),
    (X, X, Lengths(LENGTHS[:1]), r"key_lengths must .*\(1,\)"),
    (ONE, ONE, Causal() | Lengths(LENGTHS), r"key_lengths must .*\(2,\)"),
    (X, X, Lengths(LENGTHS.to("meta")), "key_lengths must be on query's device cpu, got meta"),
    (X, X, Mask(bools(2, 6, 6)), r"visible must broadcast .*\(2, 4, 6, 6\).*\(2, 6, 6\)"),
    (X[:, :2], X, Mask(bools(6, 2)), r"visible must broadcast .*\(2, 4, 2, 6\).*\(6, 2\)"),
    (X, X, Mask(bools(6).to("meta")), "visible must be on query's device cpu, got meta"),
    (X, X, Blocks(bools(1, 2), 2), r"layout must broadcast .*\(2, 4, 3, 3\).*\(1, 2\)"),
    (X, X[:, :, :2], Blocks(bools(2, 3, 3), 2), r"layout must broadcast .*\(2, 4, 3, 3\).*\(2, 3, 3\)"),
    (MAP, MAP, Blocks(bools(2, 2), (4, 4)), r"layout must broadcast .*\(2, 4, 4, 4\).*\(2, 2\)"),
    (X, X, Blocks(bools(1, 1), (2, 2)), r"block_shape.*\(2, 2\).*\(6,\)"),
    (MAP, X, Blocks(bools(1, 1), (2, 2)), r"block_shape.*\(2, 2\).*\(6,\)"),
    (X, X, Blocks.from_indices(INDICES, 3), r"indices must .*\(2, 4, 3, 1\)"),
    (X, X, Blocks.from_indices(INDICES.to("meta"), 2), "indices must be on query's device cpu, got meta"),
    (X, X, Prefix(1) | Neighborhood(7), "must fit the token axis"),
]
BAD_VALUES = [
    (ONE, lambda ints: Packed(ints(1, 6)), "query_offsets must"),
    (ONE, lambda ints: Packed(ints(0, 4, 3, 6)), "query_offsets must"),
    (ONE, lambda ints: Packed(ints(0, 7)), "query_offsets must"),
    (ONE, lambda ints: Packed(ints(0, 6), ints(0, -1)), "key_offsets must"),
    (ONE, lambda ints: Prefix(1) | Causal() & Packed(ints(0, 2**32 + 1, dtype=torch.int64)), "query_offsets must"),
    (X, lambda ints: Lengths(ints(6, -1)), "key_lengths must"),
    (X, lambda ints: Lengths(ints(7, 0)) & Causal(), "key_lengths must"),
    (X, lambda ints: Lengths(ints(6, 6), ints(0, 7)), "query_lengths must"),
]


@pytest.fixture
def _no_launch(monkeypatch):
    monkeypatch.setattr(backends, "forward", lambda *_: pytest.fail("launched"))


@pytest.mark.usefixtures("_no_launch")
@pytest.mark.parametrize(("query", "key", "pattern", "message"), MISFITS, ids=[case[3] for case in MISFITS])
def test_patterns_that_do_not_fit(query, key, pattern, message):
    for function in foveal.attention, foveal.explain:
        with pytest.raises(ValueError, match=message):
            function(query, key, key, pattern)
    with pytest.raises(ValueError, match=message):
        foveal.prepare(pattern, query, key)


@pytest.mark.parametrize(("x", "make", "message"), BAD_VALUES, ids=[case[2] for case in BAD_VALUES])
def test_bad_values_raise_on_the_cpu(x, make, message):
    with pytest.raises(ValueError, match=message):
        foveal.attention(x, x, x, make(ints))


@pytest.mark.parametrize(("x", "make", "message"), BAD_VALUES, ids=[case[2] for case in BAD_VALUES])
def test_bad_values_raise_in_prepare(native, x, make, message):
    x, pattern = x.to(native.device), make(Data(native.device).ints)
    with pytest.raises(ValueError, match=message):
        foveal.prepare(pattern, x, x)


def test_values_are_checked_at_every_call():
    lengths = LENGTHS.clone()
    pattern = Lengths(lengths)
    foveal.attention(X, X, X, pattern)
    lengths[1] = 7
    with pytest.raises(ValueError, match="key_lengths must"):
        foveal.attention(X, X, X, pattern)


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda b, h, i, j: i - j, TypeError, "fn must .*bool.*int"),
        (lambda b, h, i, j: None, TypeError, "fn must .*NoneType"),
        (lambda b, h, i, j: bools(5, 7), ValueError, r"fn must .*\(5, 7\)"),
    ],
)
def test_what_a_predicate_returns(fn, error, message):
    with pytest.raises(error, match=message):
        foveal.attention(X, X, X, Predicate(fn))


@pytest.mark.usefixtures("_no_launch")
@pytest.mark.parametrize(
    ("pattern", "bias", "message"),
    [
        (Neighborhood(3) | Prefix(1), RelativeBias(torch.zeros(4, 5)), "Neighborhood"),
        (Neighborhood(3) & Neighborhood(2), RelativeBias(torch.zeros(4, 5)), "Neighborhood"),
        (Causal() & (Neighborhood(3) | Prefix(1)), RelativeBias(torch.zeros(4, 5)), "Neighborhood"),
        (Neighborhood(3) & Causal(), RelativeBias(torch.zeros(4, 7)), r"table must be .* \(4, 5\)"),
        (Packed(OFFSETS, OFFSETS), Alibi(torch.zeros(4)), "align must be given"),
    ],
)
def test_biases_that_do_not_fit(pattern, bias, message):
    with pytest.raises(ValueError, match=message):
        foveal.attention(ONE, ONE, ONE, pattern, bias=bias)


@pytest.mark.parametrize(
    ("query", "key"),
    [
        (X[:, :5], X),
        (X, X[:, :5]),
        (ONE, ONE),
        (X[:, :, :2], X[:, :, :2]),
        (X.view(2, 2, 3, 4, 8), X),
        (X.to("meta"),) * 2,
    ],
    ids=["queries", "keys", "batch", "heads", "token-axes", "device"],
)
def test_a_prepared_pattern_refuses_other_shapes(query, key):
    prepared = foveal.prepare(Predicate(lambda b, h, i, j: j <= i + b + h), X, X)
    with pytest.raises(ValueError, match="prepared"):
        foveal.attention(query, key, key, prepared)


@pytest.mark.parametrize("name", ["batch size", "heads"])
def test_a_predicate_that_was_prepared_for_one_plane_is_not_spread_over_more(name):
    one = X[:1, :, :1]
    more, other = (X[:, :, :1], X[:1])[:: 1 if name == "batch size" else -1]
    pattern = Predicate(lambda b, h, i, j: j <= i + (b if name == "batch size" else h))
    prepared = foveal.prepare(pattern, one, one)
    for each in prepared, prepared & Causal():
        with pytest.raises(ValueError, match=f"prepared for {name} 1"):
            foveal.attention(more, more, more, each)
    assert torch.equal(*(foveal.attention(other, other, other, each) for each in (pattern, prepared)))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((bools(6, 6), X, X), TypeError, "pattern must be .* got Tensor"),
        ((Causal(), (6,), X), TypeError, "query must be a tensor, got tuple"),
        ((Causal(), X, ONE), ValueError, "key must have query's batch size 2"),
    ],
)
def test_the_arguments_of_prepare(arguments, error, message):
    with pytest.raises(error, match=message):
        foveal.prepare(*arguments)


@pytest.mark.parametrize("join", [operator.and_, operator.or_])
def test_too_many_parts(join):
    largest = functools.reduce(join, [Window(n, 0) for n in range(64)])
    assert len(largest.parts) == 64
    with pytest.raises(ValueError, match="64"):
        join(largest, Prefix(1))


def test_a_pattern_that_doubles_is_refused_quickly():
    """Shared parts count each time, or 100 steps would make a tree of 2**100."""
    start = time.process_time()
    with pytest.raises(ValueError, match="64"):
        functools.reduce(lambda tree, n: tree & Window(n, 0) | tree & Prefix(n), range(100), Causal())
    assert time.process_time() - start < 1


def _clamped(target, inputs, bad, meant):
    check(
        target,
        inputs,
        meant,
        call=functools.partial(foveal.attention, pattern=bad, return_lse=True, backend=target.backend),
    )


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_a_gpu_clamps_offsets(gpu, dtype):
    ints, limits = functools.partial(Data(gpu.device).ints, dtype=dtype), torch.iinfo(dtype)
    inputs, far = inputs_for(gpu, batch=1), 2**32 + 5 if dtype == torch.int64 else 400
    for bad, meant in [
        ((0, 200, 100, 250, 0), (0, 200, 200, 250, 250)),
        ((-3, limits.min, 70, limits.max, 90), (0, 0, 70, TOKENS, TOKENS)),
        ((0, -1, 130, far, far), (0, 0, 130, TOKENS, TOKENS)),
    ]:
        _clamped(gpu, inputs, Packed(ints(*bad)) & Causal(), Packed(ints(*meant)) & Causal())
    good = ints(0, 10, 20, 200, 300)
    _clamped(gpu, inputs, Packed(good, ints(*bad)) & Causal("end"), Packed(good, ints(*meant)) & Causal("end"))


def test_a_gpu_survives_offsets_without_a_leading_zero(gpu):
    leaves = [tensor.requires_grad_() for tensor in inputs_for(gpu, batch=1)]
    out = foveal.attention(*leaves, Data(gpu.device).packed(70, 200, TOKENS), backend=gpu.backend)
    assert all(tensor.isfinite().all() for tensor in (out, *torch.autograd.grad(out, leaves, out.detach())))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(203, TOKENS), (3, 1031)], ids=["prefill", "decoding"])
def test_a_gpu_clamps_lengths(gpu, dtype, queries, keys):
    ints, limits = functools.partial(Data(gpu.device).ints, dtype=dtype), torch.iinfo(dtype)
    far = 2**32 + 5 if dtype == torch.int64 else keys + 1
    bad = Lengths(ints(-1, limits.max, limits.min, far, 100), ints(2, limits.max, far, 2, -7))
    meant = Lengths(ints(0, keys, 0, keys, 100), ints(2, queries, queries, 2, 0))
    _clamped(gpu, inputs_for(gpu, (queries,), (keys,), batch=5), bad & Causal("end"), meant & Causal("end"))
