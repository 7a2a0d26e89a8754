"""`Packed` and `Lengths` in the GPU kernels, which read the offsets and lengths themselves."""

import dataclasses
import itertools
import math
import random

import pytest
import torch

import foveal
from foveal import Causal, Lengths, Packed, Prefix, Window
from foveal._runtime import calls
from foveal._runtime.launch_plan import Launch
from tests.support.score_options import check, make_options, skip_the_interpreter, slow_in_the_interpreter
from tests.support.sequences import Shifted, make_sequences, results
from tests.support.targets import on

KERNELS = on("portable", "cpu", "float16"), on("portable", "cuda", "bfloat16"), on("hopper", "cuda", "bfloat16")
BANDS = None, Causal("end"), Causal("start"), Window(5, 2, "start"), Window(150, 70, "end"), Window(3, None, "end")
each_kind = pytest.mark.parametrize("kind", [Packed, Lengths, Shifted])


@pytest.fixture(params=KERNELS)
def kernels(request):
    return request.param


@pytest.mark.parametrize("seed", range(30))
def test_random_sequences(kernels, seed):
    draw = random.Random(seed)
    count = draw.choice([1, 3, 3] if kernels.is_interpreted else [1, 3, 9, 70])
    longest = draw.choice([3, 20, 150] if kernels.is_interpreted else [3, 20, 150, 700 if count < 70 else 60])
    lengths = [0, 1, 64, 128, *[None] * 8] if longest > 128 else [0, None, None]
    queries, keys = ([draw.choice(lengths) or draw.randint(0, longest) for _ in range(count)] for _ in range(2))
    keys[0] = max(keys[0] * (seed % 3 > 0), int(count == 1))
    sizes = {"heads": 2, "kv_heads": draw.choice([1, 2]), "dim": 16 if kernels.is_interpreted else 64 << seed % 2}
    kind = Shifted if seed >= 24 else (Packed, Lengths)[seed // 2 % 2]
    inputs, sequences, _ = make_sequences(kernels, kind, queries, keys, **sizes)
    check(kernels, inputs, sequences & draw.choice(BANDS))


@pytest.mark.parametrize("dim", [64, 128])
@each_kind
def test_long_sequences(kernels, kind, dim):
    """On Hopper these get programs of several warpgroups."""
    skip_the_interpreter(kernels)
    inputs, sequences, _ = make_sequences(kernels, kind, [1500, 3, 1100], [1700, 130, 1100], kv_heads=1, dim=dim)
    for band in None, Causal("end"):
        check(kernels, inputs, sequences & band)


@pytest.mark.parametrize("names", ["alibi softcap sink dropout", "tensor alibi", "extras"])
@each_kind
def test_score_options(kernels, kind, names, request):
    slow_in_the_interpreter(kernels, request, when=kind is Shifted)
    inputs, sequences, _ = make_sequences(kernels, kind, [70, 0, 9, 21], [133, 4, 0, 21], dim=64)
    check(kernels, inputs, sequences & Causal("end"), names)


def test_a_bias_for_every_pair_beside_an_entry_without_keys(kernels):
    inputs = kernels.inputs((136,), batch=3, dim=64)
    lengths = torch.tensor([77, 0, 136], device=kernels.device)
    check(kernels, inputs, Lengths(lengths) & Causal("end"), "tensor")


@pytest.mark.parametrize("left_out", ["query_lengths", "key_starts", "query_starts", "query_lengths query_starts"])
def test_any_of_the_starts_and_lengths_may_be_left_out(kernels, left_out):
    inputs, sequences, _ = make_sequences(kernels, Shifted, [9, 70, 4], [75, 6, 20], heads=1, dim=64)
    sequences = dataclasses.replace(sequences, **dict.fromkeys(left_out.split()))
    check(kernels, inputs, sequences & Window(30, 2, "start"))


@pytest.mark.parametrize("align", ["start", "end"])
def test_alibi_counts_from_the_starts_under_a_plan(kernels, align, request):
    slow_in_the_interpreter(kernels, request, when=align == "end")
    inputs, sequences, _ = make_sequences(kernels, Shifted, [9, 20, 4], [25, 6, 20], heads=1, dim=64)
    slopes = torch.full((1,), 0.25, device=kernels.device)
    check(kernels, inputs, sequences & (Causal("end") | Prefix(3)), bias=foveal.Alibi(slopes, align))


def test_a_few_queries_after_padding_meet_many_keys(kernels):
    inputs, sequences, _ = make_sequences(kernels, Shifted, [1, 4, 2], [530, 90, 7], heads=1, dim=64)
    check(kernels, inputs, sequences & Causal("end"), backward=False)


@each_kind
def test_decoding(kernels, kind):
    inputs, sequences, (rows, columns) = make_sequences(
        kernels, kind, [1, 0, 3, 2], [530, 7, 0, 90], heads=4, kv_heads=1
    )
    if kind is Shifted:  # Padding before the queries takes the tiled kernels.
        sequences, rows = dataclasses.replace(sequences, query_starts=None), rows.sort(descending=True).values
    pattern = sequences & Causal("end")
    assert foveal.explain(*inputs, pattern, backend=kernels.backend).kernel == "portable decoding"
    check(kernels, inputs, pattern, "alibi", backward=False)
    clean = foveal.attention(*inputs, pattern, backend=kernels.backend)
    for tensor, owner in zip(inputs, (rows, columns, columns), strict=True):
        tensor[(owner < 0) | (owner == 1)] = math.nan
    assert torch.equal(foveal.attention(*inputs, pattern, backend=kernels.backend), clean)


@pytest.mark.parametrize("queries", [17, 64])
def test_a_chunk_of_queries_splits_its_keys(kernels, queries):
    inputs = kernels.inputs((queries,), (2100,), batch=1, kv_heads=1, dim=64)
    pattern = Causal("end") & Lengths(torch.tensor([1900], device=kernels.device))
    is_packed = kernels.backend == "hopper" and queries == 64  # Its tiled kernel splits keys too.
    wanted = "hopper tiled" if is_packed else "portable decoding"
    assert foveal.explain(*inputs, pattern, backend=kernels.backend).kernel == wanted
    check(kernels, inputs, pattern, backward=False)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@each_kind
def test_bounds_are_read_in_place_from_any_view(kernels, kind, dtype):
    inputs, sequences, _ = make_sequences(kernels, kind, [7, 30, 1], [20, 2, 5], dim=64)
    spread = [torch.full((3 * len(each) + 1,), -1, dtype=dtype, device=kernels.device) for each in sequences._tensors()]
    views = [memory[1::3].copy_(each) for memory, each in zip(spread, sequences._tensors(), strict=True)]
    got, want = (foveal.attention(*inputs, each, backend=kernels.backend) for each in (kind(*views), sequences))
    assert torch.equal(got, want)


@each_kind
def test_nothing_is_planned_or_copied(kernels, kind, monkeypatch):
    inputs, sequences, _ = make_sequences(kernels, kind, [11, 33, 2], [23, 5, 9], dim=64)
    plans, lower = [], calls.lower
    monkeypatch.setattr(calls, "lower", lambda plan, device: plans.append(plan) or lower(plan, device))
    foveal._runtime.clear()
    leaves = [tensor.requires_grad_() for tensor in inputs]
    out = foveal.attention(*leaves, sequences & Causal("end"), backend=kernels.backend)
    torch.autograd.grad(out, leaves, torch.ones_like(out))
    assert len(plans) == 2
    assert all(isinstance(step, Launch) for plan in plans for step in plan.steps)
    assert foveal.explain(*inputs, sequences, backend=kernels.backend).plan_bytes == 0


@pytest.mark.parametrize("band", [None, Causal("end"), Causal("end") | Prefix(3)], ids=["alone", "causal", "planned"])
@each_kind
def test_what_is_not_finite_stays_in_its_sequence(kernels, kind, band, request):
    slow_in_the_interpreter(kernels, request, when=kind is Shifted and band != Causal("end"))
    queries, keys = ([7, 20, 70], [9, 18, 75]) if kernels.is_interpreted else ([7, 200, 0, 130, 70], [9, 180, 5, 0, 75])
    inputs, sequences, (rows, columns) = make_sequences(kernels, kind, queries, keys, heads=2, kv_heads=1, dim=64)
    pattern = sequences & band
    options = make_options(kernels, inputs, pattern, "")
    tensors = [*inputs, kernels.randn(*inputs[0].shape), kernels.randn(*inputs[0].shape[:-1]).float()]
    clean = results(inputs, pattern, options, tensors[3:], kernels.backend)
    owners = {"out": rows, "lse": rows, "dq": rows, "dk": columns, "dv": columns}
    for at, number in zip(range(4), itertools.cycle([math.nan, math.inf])):
        spoiled, owner = [tensor.clone() for tensor in tensors], columns if at in (1, 2) else rows
        spoiled[at][(owner == 1) | (owner < 0)] = number
        got = results(spoiled[:3], pattern, options, spoiled[3:], kernels.backend)
        for name, owner in owners.items():
            others = owner != 1
            if kind is not Packed:  # The spoiled entry's padding may follow it.
                others[1] = False
            # A large maximum anywhere makes backward round in another order, and dQ is summed in any order.
            tolerance = 0 if name in ("out", "lse") else 2**-6
            torch.testing.assert_close(got[name][others], clean[name][others], rtol=tolerance, atol=tolerance / 8)
        assert not got["dk"][columns == 1].isfinite().all(), at
