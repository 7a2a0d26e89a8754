"""What the exchanges send, compute and keep, and that the docs say the same."""

import itertools
import math
import re

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

import foveal
from foveal import Causal, Neighborhood, Window
from foveal._core import passes
from tests.support.distributed_cases import Batch, batches, check, randn, spread
from tests.support.distributed_pool import MARKS, Pool, run
from tests.support.reference import visible_pairs
from tests.support.snippets import read

pytestmark = MARKS
PAGE = read("distributed.md") + read("benchmarks/README.md")


def table(header):
    lines = re.search(rf"^\| {re.escape(header)}.*\n\|[-|]+\n((?:\|.*\n)+)", PAGE, re.MULTILINE)[1].splitlines()
    return [[cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines]


def modelled(exchange, **symbols):
    """The page's bytes for forward and backward."""
    (formulas,) = (row[1:] for row in table("Exchange | Forward") if row[0] == exchange)
    return [eval(formula, {}, symbols) for formula in formulas]


def reaches(pattern, length, lengths):
    """The first key that each slice sees on the first axis, and the one past the last."""
    slices = list(itertools.pairwise(itertools.accumulate(lengths, initial=0)))
    if isinstance(pattern, Window):
        return slices, [(max(start - pattern.left, 0), min(stop + pattern.right, length)) for start, stop in slices]
    size, stride, dilation, causal = pattern._per_axis(len(pattern.kernel_size))[0]
    visible = visible_pairs(Neighborhood(size, stride=stride, dilation=dilation, causal=causal), (length,), (length,))
    seen = [visible[start:stop].any(0).nonzero() for start, stop in slices]
    return slices, [(int(keys[0]), int(keys[-1]) + 1) for keys in seen]


def shared(one, other):
    return max(min(one[1], other[1]) - max(one[0], other[0]), 0)


def symbols_of(pattern, tokens, ranks, heads, kv_heads):
    symbols = {"P": ranks, "n": math.prod(tokens) // ranks, "H": heads, "K": kv_heads}
    if isinstance(pattern, (Window, Neighborhood)):
        slices, seen = reaches(pattern, tokens[0], [tokens[0] // ranks] * ranks)
        outside = sum(
            stop - start - shared((start, stop), own) for own, (start, stop) in zip(slices, seen, strict=True)
        )
        symbols["h"] = outside * math.prod(tokens[1:]) / ranks
    return symbols


def assert_sends_as_modelled(exchange, pattern, tokens, ranks, heads, kv_heads, dtype, run=run):
    inputs = randn(tokens, heads=heads, kv_heads=kv_heads, dtype=dtype)
    outcome = spread(inputs, pattern, [tokens[0] // ranks] * ranks, run=run)
    counted = [sum(sum(outcome.sent(rank, backward=back)) for rank in range(ranks)) / ranks for back in (False, True)]
    symbols = symbols_of(pattern, tokens, ranks, heads, kv_heads)
    assert counted == pytest.approx(modelled(exchange, b=2, d=8, e=dtype.itemsize, **symbols), rel=1e-12)
    assert outcome.kinds == {"all" if exchange == "All-to-all" else "points"}
    for log in outcome.logs:
        assert [batch.sends[0][1] for batch in batches(log, "gather")] == [32]


CASES = [
    ("Halos", Neighborhood((9, 2)), (24, 3), 4, 2),
    ("All-to-all", None, (24,), 24, 24),
    ("Ring", None, (24,), 5, 5),
    ("Causal ring", Causal(), (24,), 7, 1),
]
MORE_CASES = [("Halos", Window(15, 0), (24,), 2, 1), ("All-to-all", Causal(), (24, 2), 24, 1)]


@pytest.mark.parametrize(("ranks", "dtype"), [(2, torch.float64), (3, torch.float32), (4, torch.bfloat16)], ids=str)
@pytest.mark.parametrize(
    ("exchange", "pattern", "tokens", "heads", "kv_heads"),
    [*CASES, *(pytest.param(*case, marks=pytest.mark.thorough) for case in MORE_CASES)],
    ids=str,
)
def test_the_formulas_give_the_bytes_sent(exchange, pattern, tokens, heads, kv_heads, ranks, dtype):
    assert_sends_as_modelled(exchange, pattern, tokens, ranks, heads, kv_heads, dtype)


def test_the_table_follows_the_formulas():
    rows = table("Tokens")
    assert {row[4] for row in rows} == {"8", "64"}
    for tokens, heads, kv_heads, pattern, ranks, exchange, *figures in rows:
        tokens = [int(size.replace(",", "")) for size in tokens.split("×")]
        pattern, (heads, kv_heads, ranks) = eval(pattern, dict(vars(foveal))), map(int, (heads, kv_heads, ranks))
        ring = "Ring" if pattern is None else "Causal ring"
        is_local = isinstance(pattern, (Window, Neighborhood))
        assert exchange == ("Halos" if is_local else ring if heads % ranks else "All-to-all")
        sent = modelled(exchange, b=1, d=128, e=2, **symbols_of(pattern, tokens, ranks, heads, kv_heads))
        assert figures == [f"{size / 1e6:,.0f}" for size in sent]


@pytest.mark.thorough
def test_eight_ranks():
    pool = Pool(8)
    try:
        for exchange, pattern, tokens, heads, kv_heads in CASES + MORE_CASES:
            assert_sends_as_modelled(exchange, pattern, tokens, 8, heads, kv_heads, torch.bfloat16, pool.run)
            inputs = randn(tokens, heads=heads, kv_heads=kv_heads)
            check(inputs, pattern, (5, 0, 1, 7, 2, 0, 6, 3), run=pool.run)
        assert pool.run(8, held_by_the_ring) == [run(4, held_by_the_ring)[0]] * 8
    finally:
        pool.stop()


@pytest.mark.parametrize(
    "pattern",
    [
        Neighborhood((13,)),
        Window(9, 1),
        pytest.param(Neighborhood((3,)), marks=pytest.mark.thorough),
        pytest.param(Neighborhood((6,), stride=4, causal=True), marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_each_rank_gets_its_halo_from_those_that_hold_it(pattern):
    lengths = 9, 2, 3, 10
    outcome, (slices, seen) = spread(randn((24,)), pattern, lengths), reaches(pattern, 24, lengths)
    token = 2 * 2 * 2 * 8 * 8  # Key and value, batch, heads, dim, bytes.
    for rank in range(4):
        assert outcome.sent(rank) == [shared(seen[peer], slices[rank]) * token * (peer != rank) for peer in range(4)]
        assert outcome.sent(rank, backward=True) == [outcome.sent(peer)[rank] for peer in range(4)]


@pytest.mark.parametrize(("pattern", "seen"), [(Window(3, 3, "end"), [0, 5]), (Window(3, 3, "start"), [5, 0])], ids=str)
def test_a_window_that_reaches_past_few_queries_still_sends_only_its_halo(pattern, seen):
    """Both queries lie with the keys that they do not see."""
    outcome = check(randn((2,), (40,)), pattern, [0 if count else 2 for count in seen], keys=(20, 20))
    assert [sum(outcome.sent(rank)) for rank in range(2)] == [count * 2 * 2 * 2 * 8 * 8 for count in seen]


def test_the_rings_blocks_go_to_the_next_rank_only():
    outcome = spread(randn((12,), heads=3), None, (3,) * 4)
    for rank in range(4):
        assert [peer for peer, size in enumerate(outcome.sent(rank)) if size] == [(rank + 1) % 4]


EXCHANGES = {
    "halos": (Neighborhood(5), 2, 1),
    "wide halos": (Neighborhood(25), 2, 2),
    "heads": (Causal(), 8, 8),
    "grouped heads": (Causal(), 8, 1),
    "ring": (None, 3, 3),
}


@pytest.mark.parametrize("name", EXCHANGES)
def test_each_pair_is_computed_once_and_while_messages_travel(name):
    pattern, heads, kv_heads = EXCHANGES[name]
    outcome = spread(randn((32,), heads=heads, kv_heads=kv_heads), pattern, (8,) * 4)
    pairs = 0
    for log, middle in zip(outcome.logs, outcome.middles, strict=True):
        pairs += sum(event[1] for event in log[:middle] if event[0] == "compute")
        started = [at for at, event in enumerate(log) if isinstance(event, Batch) and event.kind != "gather"]
        hidden = [at for at in started if any(e[0] == "compute" for e in log[at : log.index(("wait", at))])]
        assert min(hidden) < middle <= max(hidden)
        if name in ("halos", "ring"):  # All but the ring's last gradients, which nothing is left to hide.
            assert hidden == started[: len(started) - (name == "ring")]
    assert pairs == visible_pairs(pattern, (32,), (32,)).sum() * heads


@pytest.mark.parametrize("name", ["halos", "heads", "ring"])
@pytest.mark.thorough
def test_only_wanted_gradients_are_sent(name):
    pattern, heads, kv_heads = EXCHANGES[name]
    inputs = randn((16,), heads=heads, kv_heads=kv_heads)
    query, key, both = (
        sum(spread(inputs, pattern, (4,) * 4, wanted=wanted).sent(1, backward=True))
        for wanted in (["dq"], ["dq", "dk"], ["dq", "dk", "dv"])
    )
    assert both - key == key - query > 0
    assert (query == 0) == (name == "halos")


def held_by_the_ring(group):
    """In units of one slice: what is saved for backward, and the most of what came or went that is alive at once."""
    leaves, saved, buffers, alive = [torch.randn(1, 16, 3, 64, requires_grad=True) for _ in range(3)], {}, {}, []
    swap, own = dist.batch_isend_irecv, {StorageWeakRef(leaf.untyped_storage()) for leaf in leaves}

    def watched(operations):
        buffers.update({StorageWeakRef(each.tensor.untyped_storage()): each.tensor.nbytes for each in operations})
        return swap(operations)

    def measured(real):
        def compute(*arguments):
            alive.append(sum(size for buffer, size in buffers.items() if buffer not in own and not buffer.expired()))
            return real(*arguments)

        return compute

    def pack(tensor):
        saved[tensor.data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with pytest.MonkeyPatch.context() as patch, torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        patch.setattr(dist, "batch_isend_irecv", watched)
        for name in "forward", "backward":
            patch.setattr(passes, name, measured(getattr(passes, name)))
        out = foveal.distributed.attention(*leaves, group=group)
        assert all(buffer in own or buffer.expired() for buffer in buffers)
        forward = max(alive)
        out.sum().backward()
    return [size / leaves[0].nbytes for size in (sum(saved.values()), forward, max(alive))]


def test_the_rings_memory_does_not_grow_with_the_sequence():
    """Saved are query, key, value, output and three lses. A block is a key and a value, and so are its gradients."""
    for saved, forward, backward in run(4, held_by_the_ring):
        assert (saved, forward, backward) == (4 + 3 / 64, 2 * 2, 4 * 2)
