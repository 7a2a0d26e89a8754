"""`FlopCounterMode` on every operator that multiplies."""

import functools
import math
import operator
import random
import sys

import pytest
import torch
from torch.utils import flop_counter
from torch.utils.flop_counter import FlopCounterMode

import foveal
from foveal import Causal, Lengths, Mask, Neighborhood, Prefix, Window, sparse
from foveal._core.patterns.counting import most_pairs
from tests.support.c_program import run
from tests.support.reference import dense_mask


def counted(call, *arguments, **options):
    """Forward and backward."""
    with FlopCounterMode(display=False) as counter:
        out = call(*arguments, **options)
        forward = counter.get_total_flops()
        (out.values if isinstance(out, sparse.BlockSparse) else out).sum().backward()
    return forward, counter.get_total_flops() - forward


def leaves(*shapes, device="cpu", dtype=None):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


def of_attention(pairs, dim, value_dim):
    return 2 * pairs * (dim + value_dim), 2 * pairs * (3 * dim + 2 * value_dim)


def visible(pattern, queries, keys=None):
    return int(dense_mask(pattern, queries, keys or queries, 1, 1).sum())


def test_tangents_and_hessian_products_count():
    (x,) = leaves((1, 5, 2, 8))
    product = 2 * (2 * 5 * 5) * 8
    got = counted(lambda x: torch.func.jvp(lambda x: foveal.attention(x, x, x), (x,), (x.detach(),))[1], x)
    assert got == (6 * product, 10 * product)


def test_dense_attention_counts_as_pytorchs(native):
    inputs = leaves((2, 9, 4, 16), (2, 7, 2, 16), (2, 7, 2, 8), device=native.device, dtype=native.dtype)
    shapes = (2, 4, 9, 16), (2, 4, 7, 16), (2, 4, 7, 8)
    wanted = flop_counter.sdpa_flop_count(*shapes), flop_counter.sdpa_backward_flop_count((2, 4, 9, 8), *shapes)
    assert counted(foveal.attention, *inputs) == wanted
    with torch.inference_mode(), FlopCounterMode(display=False) as counter:
        foveal.attention(*inputs)
    assert counter.get_total_flops() == wanted[0]


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    "pattern",
    [Causal(), Window(3, 1) | Prefix(4), Neighborhood((3, 2), dilation=(1, 2), causal=(True, False))],
    ids=repr,
)
def test_attention_counts_visible_pairs_and_extra_tokens(pattern, device):
    query, key, value, *extras = leaves(*[(2, 5, 6, 3, 8)] * 3, *[(2, 7, 3, 8)] * 2, device=device)
    pairs, options = 2 * 3 * visible(pattern, (5, 6)), {"extra_key": extras[0], "extra_value": extras[1], "softcap": 2}
    assert counted(foveal.attention, query, key, value, pattern) == of_attention(pairs, 8, 8)
    assert counted(foveal.attention, query, key, value, pattern, **options) == of_attention(pairs + 6 * 30 * 7, 8, 8)


def test_a_patterns_tensors_count_as_hiding_nothing():
    inputs, lengths = leaves(*[(1, 10, 1, 8)] * 3), Lengths(torch.tensor([4]))
    for pattern, pairs in (lengths, 100), (lengths & Causal(), 55), (Mask(torch.eye(10) > 0) | Causal(), 100):
        assert counted(foveal.attention, *inputs, pattern) == of_attention(pairs, 8, 8)


@pytest.mark.parametrize("seed", range(40))
def test_the_pairs_of_random_joins(seed, monkeypatch):
    """Exact without a `Neighborhood`, and with one never too few, nor more than its part allows."""

    def joined(depth):
        if depth:
            return draw.choice([operator.and_, operator.or_])(joined(depth - 1), joined(draw.randrange(depth)))
        align, reaches = draw.choice(["start", "end"]), [draw.choice([None, 0, 2, 5, 40]) for _ in range(2)]
        return draw.choice([Causal(align), Window(*reaches, align), Prefix(draw.randrange(30))])

    monkeypatch.setattr("foveal._core.patterns.counting._ROWS_AT_ONCE", 7)
    draw = random.Random(seed)
    pattern, queries, keys = joined(2), (draw.randint(3, 5), 5), (draw.randint(1, 25),)
    assert most_pairs(pattern, queries, keys) == visible(pattern, queries, keys)
    window, own = 9 * math.prod(queries), visible(pattern, queries)
    for both, most in (pattern & Neighborhood(3), min(own, window)), (pattern | Neighborhood(3), own + window):
        assert visible(both, queries) <= most_pairs(both, queries, queries) <= most


def test_nothing_counts_nothing():
    assert counted(foveal.attention, *leaves((2, 4, 1, 8), (2, 0, 1, 8), (2, 0, 1, 8)), Prefix(2)) == (0, 0)


def test_the_unfused_form_counts_each_product():
    def unfused(query, key, value):
        return foveal.neighborhood_apply(foveal.neighborhood_scores(query, key, pattern).softmax(-1), value, pattern)

    pattern = Neighborhood((3, 2), causal=(True, False))
    forward = of_attention(2 * 4 * visible(pattern, (5, 6)), 8, 3)[0]
    assert counted(unfused, *leaves((2, 5, 6, 4, 8), (2, 5, 6, 2, 8), (2, 5, 6, 2, 3))) == (forward, 2 * forward)


@pytest.mark.parametrize("aggregate", ["softmax", "dilation"])
def test_morphological_attention(aggregate):
    inputs, projections = leaves((3, 10, 6), (6, 8), (2, 4), (2, 4), (6, 6)), 2 * 30 * 6 * (8 + 6)
    forward, backward = of_attention(3 * 2 * 55, 4, 3)
    found = counted(foveal.morphological_attention, *inputs, Causal(), aggregate=aggregate)
    assert found == (forward + projections, backward + 2 * projections)


def test_sparse_products_count_their_blocks():
    def matrix():
        return sparse.BlockSparse(*leaves((4, 16, 16)), layout)

    layout, product = sparse.Layout(torch.tensor([[1, 0, 1], [0, 1, 1]])), 2 * 4 * 16 * 16
    for call, operands, across in (
        (sparse.matmul, (matrix(), *leaves((3, 48, 5))), 3 * 5),
        (sparse.matmul, (*leaves((7, 32)), matrix()), 7),
        (functools.partial(sparse.matmul, at=layout), leaves((32, 9), (9, 48)), 9),
        (functools.partial(sparse.matmul, dense=True), (matrix(), matrix().mT), 32),
    ):
        assert counted(call, *operands) == (product * across, 2 * product * across)


def test_symbolic_sizes_are_counted_without_a_guard():
    def backend(graph, inputs):
        examples = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
        with examples[-1].fake_mode, FlopCounterMode(display=False) as counter:
            graph(*examples)
        counts.append(counter.get_total_flops().node.hint)
        return graph

    def call(x):
        return foveal.attention(x, x, x, Neighborhood(3))

    counts, compiled = [], torch.compile(call, backend=backend, dynamic=True, fullgraph=True)
    for tokens in 10, 13:
        compiled(torch.randn(2, tokens, 4, 8))
    assert counts == [of_attention(2 * 4 * 10 * 3, 8, 8)[0]]


@pytest.mark.parametrize("is_first", [True, pytest.param(False, marks=pytest.mark.thorough)])
def test_either_may_be_imported_first(is_first):
    program = f"""
import sys, torch
{"" if is_first else "import torch.utils.flop_counter"}
import foveal
assert not {is_first} or not {{"triton", "torch.utils.flop_counter"}} & sys.modules.keys()
from torch.utils.flop_counter import FlopCounterMode
x = torch.zeros(1, 5, 1, 3)
with FlopCounterMode(display=False) as counter:
    foveal.attention(x, x, x)
print(counter.get_total_flops())
"""
    assert run(sys.executable, "-c", program) == f"{4 * 25 * 3}\n"
