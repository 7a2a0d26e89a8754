"""Random trees of patterns, what their plans visit, and `prepare`."""

import functools

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import foveal
from foveal import Blocks, Causal, Lengths, Mask, Neighborhood, Packed, Predicate, Prefix, Window
from tests.support.mask_cases import CUBE, TOKENS, VIDEO, WHOLE_VIDEO, Data, inputs_for, random_tree, randoms
from tests.support.reference import compare, dense_mask
from tests.support.score_options import EVERYTHING, check, skip_the_interpreter


def seeded(examples):
    return settings(
        max_examples=examples,
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.differing_executors],
    )


@pytest.fixture
def data(target):
    return Data(target.device)


def _picture(*rows):
    return torch.tensor([[mark == "#" for mark in row] for row in rows])


CPU = Data("cpu")
PICTURES = [
    (CPU.packed(0, 1, 1, 4) & (Causal() | Prefix(2)), 5, 5, "#.... .##.. .##.. .###. ....."),
    (Packed(CPU.ints(0, 1, 4), CPU.ints(0, 3, 5)) & Causal("end"), 4, 5, "###.. ..... ...#. ...##"),
    (Packed(CPU.ints(0, 1, 4), CPU.ints(0, 3, 5)) & Causal("start"), 4, 5, "#.... ...#. ...## ...##"),
    (Causal("end") & CPU.lengths(4), 2, 6, "###... ####.."),
    (Causal("end") & Lengths(CPU.ints(4), CPU.ints(1)), 2, 6, "####.. ......"),
    (Window(0, 0, "end") | CPU.lengths(1), 2, 6, "#...#. #....#"),
    (Blocks(_picture(".#", "#."), (2, 2), key_block_shape=3), (2, 3), 4, "...# ...# ###. ...# ...# ###."),
    (Blocks.from_indices(CPU.ints([1, 1], [-1, -1])[None, None], 2), 3, 5, "..##. ..##. ....."),
]


@pytest.mark.parametrize(("pattern", "queries", "keys", "picture"), PICTURES, ids=[case[3] for case in PICTURES])
def test_the_definitions(pattern, queries, keys, picture):
    """Holds the reference to them too."""
    shapes = [shape if isinstance(shape, tuple) else (shape,) for shape in (queries, keys)]
    want = _picture(*picture.split())[None, None]
    assert torch.equal(dense_mask(pattern, *shapes, 1, 1), want)
    assert torch.equal(pattern.to_dense(queries, keys).expand_as(want), want)


@seeded(120)
@given(randoms)
def test_to_dense_of_random_trees(random):
    pattern, (queries, keys, batch, heads, _) = random_tree(random)
    got, want = (
        pattern.to_dense(queries, keys, batch=batch, heads=heads),
        dense_mask(pattern, queries, keys, batch, heads),
    )
    assert got.dtype == torch.bool
    assert torch.equal(*torch.broadcast_tensors(got, want)), pattern


def test_to_dense_in_many_pieces(monkeypatch):
    monkeypatch.setattr("foveal._core.patterns.base._MOST_PAIRS_IN_ONE_PIECE", 0)
    for at_once in 20, 400:
        monkeypatch.setattr("foveal._core.patterns.dense.pairs_at_once", lambda _, at_once=at_once: at_once)
        for pattern in Neighborhood((3, 2), dilation=(1, 2)), Predicate(lambda b, h, i, j: (i + 2 * j + h) % 3 == 0):
            got, want = pattern.to_dense((5, 7), heads=2), dense_mask(pattern, (5, 7), (5, 7), 1, 2)
            assert torch.equal(*torch.broadcast_tensors(got, want))


def test_attention_over_random_trees(target):
    """A GPU gets sequences only, as other shapes would each compile kernels."""
    skip_the_interpreter(target)
    on_cpu = target.device == "cpu"

    @seeded(50 if on_cpu else 20)
    @given(randoms)
    def run(random):
        torch.manual_seed(0)
        pattern, sizes = random_tree(random, target.device, (1, 1, 2, 3) if on_cpu else (1,))
        shape = {"batch": sizes.batch, "heads": sizes.heads, "kv_heads": 1}
        check(target, inputs_for(target, sizes.queries, sizes.keys, **shape), pattern)

    run()


def test_joins_are_flat():
    a, b, c = Causal(), Prefix(3), Window(4, 1)
    assert ((a & b) & c).parts == (a & (b & c)).parts == (a, b, c)
    assert ((a | b) | c).parts == (a | (b | c)).parts == (a, b, c)
    assert (a & (b | c)).parts[1].parts == (b, c)


@pytest.mark.parametrize("shape", ["wide", "left-deep", "right-deep"])
def test_the_largest_patterns(target, shape):
    """Each of the 64 parts makes a step of one staircase."""
    skip_the_interpreter(target)
    pattern = Prefix(32) & Window(0, 0)
    for n in range(1, 32):
        prefix, window = Prefix(32 - n), Window(n, n)
        if shape == "wide":
            pattern |= prefix & window
        else:
            pattern = (pattern | prefix) & window if shape == "left-deep" else window & (prefix | pattern)
    check(target, inputs_for(target, (70,), batch=1, heads=1, kv_heads=1), pattern)


def _explain(target, tokens, pattern):
    x = target.randn(1, *tokens, 1, 64)
    explanation = foveal.explain(x, x, x, pattern, backend=target.backend)
    assert explanation.pairs_wanted == dense_mask(pattern, tokens, tokens, 1, 1, target.device).sum()
    return explanation


SIDE = 768
"""Whole boxes, whatever their size."""
DIAGONAL = {
    "packed": lambda d: d.packed(0, SIDE, 2 * SIDE),
    "blocks": lambda d: Blocks(torch.eye(2, dtype=torch.bool, device=d.device), SIDE),
    "indices": lambda d: Blocks.from_indices(d.ints([0, 0], [1, -1])[None, None], SIDE),
    "mask": lambda d: Mask(torch.block_diag(*torch.ones(2, SIDE, SIDE)).bool().to(d.device)),
    "predicate": lambda d: Predicate(lambda b, h, i, j: i // SIDE == j // SIDE),
    "lengths": lambda d: d.lengths(SIDE),
    "prefix": lambda d: Prefix(SIDE),
    "union": lambda d: Prefix(SIDE) | d.lengths(SIDE // 2 + 1),
}


@pytest.mark.parametrize("name", DIAGONAL)
def test_empty_boxes_are_skipped_and_full_ones_run_unmasked(target, data, name):
    skip_the_interpreter(target)
    explanation = _explain(target, (2 * SIDE,), DIAGONAL[name](data))
    assert (explanation.computed_per_wanted, explanation.masked_boxes) == (1, 0)


def test_a_causal_mask_is_masked_along_the_diagonal_only(target):
    skip_the_interpreter(target)
    visible = torch.ones(2 * SIDE, 2 * SIDE, dtype=torch.bool, device=target.device).tril()
    explanation = _explain(target, (2 * SIDE,), Mask(visible))
    assert 0 < explanation.masked_boxes < explanation.boxes / 2
    assert 1 < explanation.computed_per_wanted < 1.3


@pytest.mark.hopper
@pytest.mark.parametrize("listed", [False, True], ids=["layout", "indices"])
@pytest.mark.parametrize(("tokens", "block"), [((768,), 64), (WHOLE_VIDEO, CUBE)], ids=["runs", "cubes"])
def test_hopper_computes_no_neighbours_of_a_block(tokens, block, listed):
    indices = Data("cuda").top(4, 1, 1, 12, 12)
    layout = (indices[..., None] == torch.arange(12, device="cuda")).any(-2)
    pattern = Blocks.from_indices(indices, block) if listed else Blocks(layout, block)
    x = torch.zeros(1, *tokens, 1, 64, device="cuda", dtype=torch.bfloat16)
    explanation = foveal.explain(x, x, x, pattern)
    assert (explanation.backend, explanation.pairs_wanted) == ("hopper", 12 * 4 * 64 * 64)
    assert explanation.computed_per_wanted == 1


def _call(target, pattern):
    return functools.partial(foveal.attention, pattern=pattern, return_lse=True, backend=target.backend)


PREPARED = {
    "causal": lambda d: Causal(),
    "prefix-lm": lambda d: Causal() | Prefix(70),
    "documents": lambda d: d.packed(0, 100, 100, 301) & Causal(),
    "blocks": lambda d: Blocks.from_indices(d.top(2, 1, 4, 6, 6), 64),
    "predicate": lambda d: Predicate(lambda b, h, i, j: (i - j).abs() < 30 * h + 1) & d.lengths(300),
}


@pytest.mark.parametrize("name", PREPARED)
def test_a_prepared_pattern_serves_many_calls(target, data, name):
    skip_the_interpreter(target)
    pattern = PREPARED[name](data)
    prepared = foveal.prepare(pattern, *inputs_for(target, batch=1)[:2])
    assert isinstance(prepared, foveal.Pattern)
    for _ in range(2):
        check(target, inputs_for(target, batch=1), pattern, call=_call(target, prepared))


def test_prepared_cubes(target, data):
    skip_the_interpreter(target)
    inputs, pattern = inputs_for(target, VIDEO, batch=1, heads=2), Blocks(data.bools(2, 18, 18, share=0.3), CUBE)
    check(target, inputs, pattern, call=_call(target, foveal.prepare(pattern, *inputs[:2])))


def test_preparing_keeps_what_score_options_need(target, data):
    """The sequences, for Alibi and extra tokens, and the neighborhood, for a table."""
    skip_the_interpreter(target)
    documents = Packed(data.ints(0, 5, 190), data.ints(0, 140, 330)) & Causal("end")
    padded = Neighborhood((3, 5, 4)) & Mask(data.bools(540))
    for inputs, pattern, names in [
        (inputs_for(target, (203,), (TOKENS,), batch=1), documents, EVERYTHING),
        (inputs_for(target, VIDEO, batch=1, heads=1, kv_heads=1), padded, "table"),
    ]:
        check(target, inputs, pattern, names, call=_call(target, foveal.prepare(pattern, *inputs[:2])))


@pytest.mark.parametrize("kind", ["mask", "predicate"])
def test_prepare_takes_a_snapshot(native, kind):
    def build(offsets, layout, indices, visible):
        pairs = Mask(visible) if kind == "mask" else Predicate(lambda b, h, i, j: visible[i, j])
        return Packed(offsets) & (Blocks(layout, 64) | Blocks.from_indices(indices, 64)) & pairs

    data, inputs = Data(native.device), inputs_for(native, (141,), batch=1)
    tensors = data.ints(0, 90, 141), data.bools(4, 3, 3), data.top(1, 1, 4, 3, 3), data.bools(141, 141)
    before = build(*(tensor.clone() for tensor in tensors))
    prepared = foveal.prepare(build(*tensors), *inputs[:2])
    for tensor in tensors:
        tensor.zero_()
    check(native, inputs, before, call=_call(native, prepared))


def test_a_predicate_is_evaluated_at_every_call_unless_prepared(native):
    inputs, calls = inputs_for(native, (70,)), []
    pattern = Predicate(lambda b, h, i, j: calls.append(None) or j <= i)
    prepared = foveal.prepare(pattern, *inputs[:2])
    for each, is_evaluated in (prepared, False), (pattern, True), (pattern, True):
        calls.clear()
        check(native, inputs, Causal(), call=_call(native, each))
        assert bool(calls) == is_evaluated


class _Memory(TorchDispatchMode):
    """The most bytes that the results of PyTorch's operations held at one time."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **(kwargs or {}))
        self.live = {storage: size for storage, size in self.live.items() if not storage.expired()}
        for tensor in pytree.tree_leaves(results):
            if isinstance(tensor, torch.Tensor):
                self.live[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.live.values()))
        return results


def test_a_long_predicate_is_prepared_in_little_memory(native):
    """At full size, less than half a bit for each pair."""
    tokens = 131_072 if native.device == "cuda" else 16_384
    query, key, value = inputs_for(native, (tokens,), batch=1, heads=1, kv_heads=1)
    pattern = Predicate(lambda b, h, i, j: (j <= i) & (j >= i - 300))
    if native.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        prepared = foveal.prepare(pattern, query, key)
        assert torch.cuda.max_memory_allocated() - before < tokens**2 / 16
    else:
        with _Memory() as memory:
            prepared = foveal.prepare(pattern, query, key)
        assert 0 < memory.peak < tokens**2 / 4
    out, lse = foveal.attention(query, key, value, prepared, return_lse=True)
    for end in 500, tokens // 2 + 77, tokens:
        rows, columns = slice(end - 200, end), slice(end - 500, end)
        got = {"out": out[:, rows], "lse": lse[:, rows]}
        compare([query[:, rows], key[:, columns], value[:, columns]], Window(300, 0, "end"), backward=False, got=got)
