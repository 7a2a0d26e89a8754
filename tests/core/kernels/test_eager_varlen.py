"""`Packed` and `Lengths` on `eager`: right results however tiles are batched, isolated sequences, and linear work."""

import itertools
import math
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import foveal
from foveal import Alibi, Blocks, Causal, Lengths, Mask, Neighborhood, Packed, Prefix, Window
from foveal._core.kernels import eager
from foveal._core.kernels.eager import steps
from tests.support import morphology_reference
from tests.support.reference import compare
from tests.support.score_options import EVERYTHING, check, make_options
from tests.support.sequences import Shifted, make_sequences, offsets_of, results
from tests.support.targets import Target, on

CPU = Target("eager", "cpu", torch.float32)
JOINS = {
    "alone": lambda mask: None,
    "causal": lambda mask: Causal("end"),
    "window": lambda mask: Window(5, 2, "start"),
    "prefix": lambda mask: Causal("end") | Prefix(2),
    "mask": Mask,
}
OPTIONS = ["", "alibi", "tensor", "softcap", "sink", "extras", "dropout", EVERYTHING]
QUERIES, KEYS = [7, 1, 0, 20, 3, 9, 70], [9, 4, 5, 18, 0, 9, 75]


def join(name, sequences, inputs):
    query, key, _ = inputs
    mask = torch.rand(len(query), query.shape[2], query.shape[1], key.shape[1], device=query.device) < 0.8
    return sequences & JOINS[name](mask)


@pytest.mark.parametrize("seed", range(60))
def test_random_sequences(seed, monkeypatch):
    draw = random.Random(seed)
    budget = draw.choice([300, 20_000, 1 << 20])
    monkeypatch.setattr(steps, "_budget", lambda device: budget)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1 + seed % 2)
    count, longest = draw.choice([1, 3, 9]), draw.choice([2, 20, 20, 90])
    queries, keys = ([draw.randint(0, longest) for _ in range(count)] for _ in range(2))
    heads, kv_heads = draw.choice([(1, 1), (4, 2), (3, 1), (2, 2)])
    dim, value_dim = draw.choice([(16, 16), (16, 16), (6, 6), (16, 5)])
    target = CPU._replace(dtype=draw.choice([torch.float32, torch.float32, torch.bfloat16, torch.float64]))
    sizes = {"heads": heads, "kv_heads": kv_heads, "dim": dim, "value_dim": value_dim}
    inputs, sequences, _ = make_sequences(target, draw.choice([Packed, Lengths, Shifted]), queries, keys, **sizes)
    if draw.random() < 0.4:
        inputs = [tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in inputs]
    check(target, inputs, join(draw.choice(list(JOINS)), sequences, inputs), draw.choice(["", "", *OPTIONS]))


@pytest.mark.parametrize("budget", [3000, 1 << 20])
@pytest.mark.parametrize("axes", ["bhqk", "b1qk", "bh1k", "b11k", "bhq1", "bh11", "1h1k", "slopes"])
def test_biases_that_differ_between_batch_entries(axes, budget, monkeypatch):
    monkeypatch.setattr(steps, "_budget", lambda device: budget)
    inputs, sequences, _ = make_sequences(CPU, Lengths, [5, 2, 4, 5], [3, 7, 0, 6], heads=4, kv_heads=2, dim=4)
    sizes = {"1": 1, "b": 4, "h": 4, "q": 8, "k": 10}
    bias = Alibi(torch.rand(4, 4), "end") if axes == "slopes" else torch.randn([sizes[axis] for axis in axes])
    check(CPU, inputs, sequences, bias=bias)


@pytest.mark.parametrize("kind", [Packed, Lengths, Shifted])
def test_bands_that_span_several_tiles(kind):
    inputs, sequences, _ = make_sequences(CPU, kind, [700, 150, 260], [650, 150, 100], heads=1, dim=8)
    for band in Causal("end"), Window(40, 3, "start"):
        compare(inputs, sequences & band)


@pytest.mark.parametrize("kind", [Packed, Lengths])
def test_dilation_takes_padded_tiles_and_those_without_keys(kind):
    counts = torch.tensor([5, 0, 3, 9, 4])
    pattern = Packed(offsets_of(counts.tolist())) if kind is Packed else Lengths(counts, counts + 1)
    tensors = morphology_reference.operands(CPU, (24,), batch=1 if kind is Packed else 5)
    morphology_reference.compare(tensors, pattern, aggregate="dilation")


@pytest.fixture(params=[on("eager", "cpu", "float32"), "all keys", on("eager", "cuda", "float32")])
def place(request, monkeypatch):
    """With "all keys", a CPU cuts its tiles as a GPU does."""
    if request.param != "all keys":
        return request.param
    monkeypatch.setattr(steps, "skips_keys", lambda device: False)
    return CPU


CASES = [(name, "") for name in JOINS] + [("causal", names) for names in OPTIONS[1:]] + [("alone", EVERYTHING)]


@pytest.mark.parametrize(("name", "names"), CASES)
@pytest.mark.parametrize("kind", [Packed, Lengths])
def test_a_sequence_keeps_what_is_not_finite_to_itself(place, kind, name, names):
    inputs, sequences, (rows, columns) = make_sequences(place, kind, QUERIES, KEYS, heads=4, kv_heads=2, dim=8)
    pattern = join(name, sequences, inputs)
    options = make_options(place, inputs, pattern, names)
    tensors = [*inputs, place.randn(*inputs[0].shape), place.randn(*inputs[0].shape[:-1])]
    clean = results(inputs, pattern, options, tensors[3:])
    owners = {"out": rows, "lse": rows, "dq": rows, "dk": columns, "dv": columns}
    for at, number in zip(range(5), itertools.cycle([math.nan, math.inf, -math.inf])):
        spoiled, owner = [tensor.clone() for tensor in tensors], columns if at in (1, 2) else rows
        spoiled[at][(owner == 0) | (owner == 4) | (owner == 5)] = number
        got = results(spoiled[:3], pattern, options, spoiled[3:])
        for result, owner in owners.items():
            others = (owner != 0) & (owner != 4) & (owner != 5) & ((owner >= 0) | (kind is Packed))
            assert torch.equal(got[result][others], clean[result][others]), (at, result)
        assert not got["dk"][columns == 5].isfinite().all(), at
        assert at > 2 or not got["out"][rows == 5].isfinite().all(), at


@pytest.mark.parametrize(("name", "names"), CASES)
@pytest.mark.parametrize("kind", [Packed, Lengths, Shifted])
def test_padding_may_hold_anything(place, kind, name, names):
    inputs, sequences, (rows, columns) = make_sequences(place, kind, QUERIES, KEYS, heads=4, kv_heads=2, dim=8)
    pattern = join(name, sequences, inputs)
    options = make_options(place, inputs, pattern, names)
    grads = [place.randn(*inputs[0].shape), place.randn(*inputs[0].shape[:-1])]
    clean = results(inputs, pattern, options, grads)
    for number in math.nan, math.inf:
        for tensor, owner in zip([*inputs, grads[0]], (rows, columns, columns, rows), strict=True):
            tensor[owner < 0] = number
        got = results(inputs, pattern, options, grads)
        torch.testing.assert_close(
            got, clean, rtol=1e-5 * (place.device == "cuda"), atol=1e-5 * (place.device == "cuda")
        )


@pytest.mark.parametrize("number", [math.nan, math.inf])
def test_a_bias_that_is_not_finite_stays_in_its_sequence(place, number):
    inputs, pattern, (rows, columns) = make_sequences(place, Packed, QUERIES, KEYS, heads=2, kv_heads=1, dim=8)
    bias, grads = (
        place.randn(rows.shape[1], columns.shape[1]),
        [torch.ones_like(inputs[0]), place.randn(*rows.shape, 2)],
    )
    clean = results(inputs, pattern, {"bias": bias}, grads)
    got = results(inputs, pattern, {"bias": bias.masked_fill((columns != rows.T) | (rows.T == 3), number)}, grads)
    for name, owner in {"out": rows, "dq": rows, "dk": columns, "dv": columns}.items():
        assert torch.equal(got[name][owner != 3], clean[name][owner != 3]), name
        assert got[name][owner == 3].isnan().all(), name


@pytest.mark.parametrize("softcap", [None, 5.0])
@pytest.mark.parametrize(
    ("kind", "name"), [*itertools.product([Packed, Lengths, Shifted], ["alone", "causal"]), (Packed, "prefix")]
)
def test_in_deterministic_mode_other_sequences_change_no_bit(kind, name, softcap, deterministic):
    counts = [37, 5, 300, 32, 1, 40, 90, 33, 7, 7, 2, 7, 2]
    inputs, sequences, (rows, columns) = make_sequences(CPU, kind, counts, counts, heads=2, dim=32)
    inputs[0].requires_grad_().data[rows == 5] *= 1000  # Its lse is too large for the fused kernel's statistics.
    together = foveal.attention(*inputs, join(name, sequences, inputs), softcap=softcap)
    for n, count in enumerate(counts):
        own = [tensor[owner == n][None] for tensor, owner in zip(inputs, (rows, columns, columns), strict=True)]
        alone = Packed(offsets_of([count])) if kind is Packed else Lengths(torch.tensor([count]))
        out = foveal.attention(*own, join(name, alone, own), softcap=softcap)
        assert torch.equal(out[0], together[rows == n]), count


@pytest.mark.parametrize("names", ["", "softcap", EVERYTHING])
def test_entries_that_share_a_step_never_read_the_keys_that_their_masks_hide(names):
    inputs, is_real = CPU.inputs((11,), batch=5, dim=8), torch.arange(11) >= torch.tensor([3, 0, 11, 10, 6])[:, None]
    pattern, grads = Mask(is_real[:, None, None]) & Causal(), [CPU.randn(5, 11, 2, 8), CPU.randn(5, 11, 2)]
    check(CPU, inputs, pattern, names)
    options = make_options(CPU, inputs, pattern, names)
    clean = results(inputs, pattern, options, grads)
    inputs[1][~is_real], inputs[2][~is_real] = math.nan, math.nan
    torch.testing.assert_close(results(inputs, pattern, options, grads), clean, rtol=0, atol=0)


class Work(TorchDispatchMode):
    """Counts PyTorch's operations, and the elements of those results that are no views."""

    operations = elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.operations += 1
        if not func.is_view and not func._schema.is_mutable:
            self.elements += sum(t.numel() for t in torch.utils._pytree.tree_leaves(result) if torch.is_tensor(t))
        return result


def count_work(monkeypatch, inputs, pattern):
    """The work inside `eager`, forward and backward. A mode around the whole call would only see the operator."""
    work = Work()

    def counted(function):
        def run(*arguments):
            with work:
                return function(*arguments)

        return run

    with monkeypatch.context() as patch:
        for name in "forward", "backward":
            patch.setattr(eager, name, counted(getattr(eager, name)))
        foveal.attention(*(tensor.requires_grad_() for tensor in inputs), pattern).sum().backward()
    return work


@pytest.mark.parametrize("name", ["alone", "causal", "prefix", "blocks"])
def test_packed_work_is_linear_in_the_tokens(name, monkeypatch):
    elements = []
    for repeats in 2, 16:
        counts = [3, 40, 17, 600, 64, 1] * repeats
        other = Blocks(torch.ones(1, 1, dtype=torch.bool), 64) if name == "blocks" else JOINS[name](None)
        inputs = CPU.inputs((sum(counts),), batch=1, heads=1, dim=8)
        elements.append(count_work(monkeypatch, inputs, Packed(offsets_of(counts)) & other).elements)
    assert 4 * elements[0] < elements[1] < 9 * elements[0]


UNIONS = {
    "prefix": lambda packed: packed | Prefix(3),
    "window": lambda packed: packed & Causal() | Window(9, 0) | Prefix(1),
    "within": lambda packed: (packed | Prefix(40)) & Window(300, 0),
}


@pytest.mark.parametrize("name", UNIONS)
def test_work_is_linear_in_the_tokens_where_packed_is_in_a_union(name, monkeypatch):
    monkeypatch.setattr(steps, "_MANY_KEYS", 0)
    elements = []
    for repeats in 16, 128:
        counts = [3, 40, 17, 64, 4] * repeats
        inputs = CPU.inputs((sum(counts),), batch=1, heads=1, dim=1)
        elements.append(count_work(monkeypatch, inputs, UNIONS[name](Packed(offsets_of(counts)))).elements)
    assert 4 * elements[0] < elements[1] < 8.3 * elements[0]


@pytest.mark.parametrize("name", [*UNIONS, "lengths", "mask", "neighborhood", "nothing"])
def test_tiles_that_test_only_some_keys(name, monkeypatch):
    monkeypatch.setattr(steps, "_MANY_KEYS", 0)
    monkeypatch.setattr(steps, "_budget", lambda device: 20_000)
    packed = Packed(offsets_of([130, 0, 5, 200, 1]))
    others = {
        "lengths": Lengths(torch.tensor([0, 300, 9])) & Causal() | Window(4, 4),
        "mask": packed & Mask(torch.rand(2, 400, 400) < 0.5) | Prefix(2),
        "neighborhood": Neighborhood((3, 5)) & Causal() | Prefix(2),
        "nothing": packed & Causal() | packed & Window(0, 3),
    }
    tokens, batch = (20, 20) if name == "neighborhood" else (400,), 3 if name == "lengths" else 1
    compare(CPU.inputs(tokens, batch=batch, dim=4), others[name] if name in others else UNIONS[name](packed))


@pytest.mark.parametrize("name", ["alone", "causal", "prefix"])
@pytest.mark.parametrize("kind", [Packed, Lengths])
def test_short_sequences_share_their_operations(kind, name, monkeypatch):
    """A step of its own would take each sequence more than fifty."""
    counts = torch.randint(0, 13, (2000,)).tolist()
    inputs, sequences, _ = make_sequences(CPU, kind, counts, counts, heads=1, dim=8)
    assert 0 < count_work(monkeypatch, inputs, sequences & JOINS[name](None)).operations < 5 * len(counts)
