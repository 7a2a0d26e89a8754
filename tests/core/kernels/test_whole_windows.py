"""The kernel for patterns that fall apart into small windows: its plans, its results, and when it is chosen."""

import math
from random import Random

import numpy as np
import pytest
import torch

import foveal
from foveal import Causal, Neighborhood, Partition, _runtime
from foveal._bench.regimes import REGIMES, in_regime
from foveal._core.planning import whole_windows
from tests.support.gradient_errors import assert_accurate
from tests.support.reference import compare
from tests.support.score_options import check, make_options
from tests.support.targets import on

kernels = pytest.importorskip("foveal._core.kernels.portable.whole_windows")

WINDOWS = {
    "swin": (Partition(7, 3), (14, 21)),
    "ragged": (Partition((3, 5), (1, 4)), (8, 13)),
    "last stage": (Neighborhood(7), (7, 7)),
    "small map": (Neighborhood((3, 5), edge="cut", causal=(True, False)), (5, 6)),
    "dilated": (Neighborhood(5, dilation=(2, 3)), (13, 16)),
    "strided": (Neighborhood((4, 4), stride=(4, 4), dilation=(1, 2)), (8, 16)),
    "video": (Partition((2, 4, 4), (1, 2, 2)), (3, 5, 9)),
    "chunks": (Partition(12, 5), (140,)),
}
SWIN = WINDOWS["swin"]
GPUS = [on("portable", "cuda", dtype) for dtype in ("bfloat16", "float16", "float32")]


@pytest.fixture(params=[on("portable", "cpu", "float16"), *GPUS])
def whole(request, monkeypatch):
    """The test must reach the kernel."""
    launch, reached = _runtime.Planner.launch, []

    def watched(planner, kernel, *arguments):
        reached.append(kernel is kernels._forward)
        launch(planner, kernel, *arguments)

    monkeypatch.setattr(_runtime.Planner, "launch", watched)
    _runtime.clear()
    yield request.param
    _runtime.clear()
    assert any(reached)


def _pairs_in_plan(geometry):
    """How often the plan holds each pair."""
    jobs, tokens, entries, _ = whole_windows.window_tables(geometry, None)
    counts = np.zeros([math.prod(geometry.row_shape)] * 2, int)
    for kind, *origin, step, windows in jobs.tolist():
        offsets, (queries, keys) = tokens[kind][:, tokens[kind, 0] >= 0], np.nonzero(entries[kind] >= 0)
        for window in range(windows):
            start = np.add(origin, (0, 0, window * step))
            numbers = np.ravel_multi_index(tuple(offsets + start[:, None]), geometry.row_shape)
            counts[numbers[queries], numbers[keys]] += 1
    return counts


def test_random_plans_hold_each_visible_pair_once():
    random, planned = Random(0), 0
    for _ in range(300):
        sizes = tuple(random.randint(2, 7) for _ in range(random.randint(1, 3)))
        if random.random() < 0.5:
            pattern = Partition(sizes, tuple(random.randrange(size) for size in sizes))
            tokens = tuple(random.randint(1, 90 // len(sizes) ** 2) for _ in sizes)
        else:
            dilation, strides = zip(*((random.randint(1, 3), random.choice([1, size])) for size in sizes), strict=True)
            edge, causal = random.choice(["shift", "cut"]), random.random() < 0.3
            pattern = Neighborhood(sizes, stride=strides, dilation=dilation, edge=edge, causal=causal)
            tokens = tuple(size * spacing + random.randint(0, 8) for size, spacing in zip(sizes, dilation, strict=True))
        geometry = pattern._geometry(tokens, tokens)
        if math.prod(tokens) <= 700 and whole_windows._kinds(geometry):
            planned += 1
            assert np.array_equal(_pairs_in_plan(geometry), pattern.to_dense(tokens, tokens).squeeze()), (
                pattern,
                tokens,
            )
    assert planned > 60


def test_a_shift_costs_no_further_windows():
    assert whole_windows.count_windows(Partition(7, 3)._geometry((56, 56), (56, 56))) == 64


@pytest.mark.parametrize("case", WINDOWS)
def test_windows(whole, case):
    pattern, tokens = WINDOWS[case]
    check(whole, whole.inputs(tokens, heads=1 if whole.is_interpreted else 3), pattern, "table")


@pytest.mark.parametrize("pattern", [None, Causal()], ids=str)
def test_many_short_sequences(whole, monkeypatch, pattern):
    monkeypatch.setattr(whole_windows, "_MANY_SEQUENCES", 2)
    check(whole, whole.inputs((13,)), pattern)


@pytest.mark.parametrize(("dim", "value_dim"), [(5, 3), (24, 16), (64, 64)])
def test_head_dims(whole, dim, value_dim):
    compare(whole.inputs((7, 7), dim=dim, value_dim=value_dim), Partition(7), backend="portable")


def test_programs_that_take_several_batch_entries(whole, monkeypatch):
    """The last has fewer."""
    monkeypatch.setattr(kernels, "_WARPS", 1)
    check(whole, whole.inputs((7, 14), batch=5 if whole.is_interpreted else 301), Partition(7), "table")


@pytest.mark.parametrize("scale", [0.0, -0.4, 30.0])
def test_scales(whole, scale):
    check(whole, whole.inputs((7, 7)), Partition(7, 3), scale=scale)


@pytest.mark.parametrize("fill", [-torch.inf, torch.finfo(torch.float32).min])
def test_a_table_that_hides_a_head(whole, fill):
    table = torch.randn(2, 13, 13).index_fill_(0, torch.tensor(1), fill).to(whole.device)
    check(whole, whole.inputs((7, 7)), Partition(7), bias=foveal.RelativeBias(table))


def test_views(whole):
    """Heads first, a gap of NaN, a misaligned start, and an expanded gradient."""
    query, key, value = whole.inputs((7, 9), dim=40)
    key[:, :, 8] = torch.nan
    inputs = query.movedim(-2, 1).contiguous().movedim(1, -2)[..., :32], key[..., :32], value[..., 1:33]
    grad = torch.randn(32).to(query).expand_as(inputs[0])[:, :, :8]
    compare([each[:, :, :8] for each in inputs], Partition(7), backend="portable", grad=grad)


@pytest.mark.parametrize("regime", REGIMES)
@pytest.mark.parametrize("whole", [on("portable", "cpu", "float16"), GPUS[0]], indirect=True)
def test_gradients_whose_terms_cancel(whole, regime):
    inputs = in_regime(regime, *whole.inputs((7, 7)))
    assert_accurate(inputs, Partition(7), backend="portable", **make_options(whole, inputs, Partition(7), "table"))


@pytest.mark.parametrize("whole", [on("portable", "cpu", "float16"), GPUS[0]], indirect=True)
def test_merged_windows_when_values_share_a_mean(whole):
    def halves(query, key, value):
        parts = [foveal.attention(query, key, value, Partition(7), return_lse=True, backend="portable") for _ in "ab"]
        return foveal.merge(*zip(*parts, strict=True))[0]

    assert_accurate(in_regime("value mean", *whole.inputs((7, 7))), Partition(7), call=halves)


@pytest.mark.parametrize("whole", GPUS[:1], indirect=True)
def test_a_full_gpu_repeats_its_bits(whole):
    inputs, pattern = whole.inputs(SWIN[1], batch=400, heads=3), SWIN[0]
    bias, grad = make_options(whole, inputs, pattern, "table")["bias"], torch.randn_like(inputs[0])
    leaves = [tensor.requires_grad_() for tensor in (*inputs, bias.table)]

    def results():
        out = foveal.attention(*inputs, pattern, bias=bias)
        return out, *torch.autograd.grad(out, leaves, grad)

    first = results()
    assert all(all(map(torch.equal, first, results())) for _ in range(10))


@pytest.mark.parametrize("whole", [on("portable", "cpu", "float16")], indirect=True)
def test_explain(whole):
    inputs = whole.inputs(SWIN[1], heads=1)
    foveal.attention(*inputs, SWIN[0], backend="portable")
    report = foveal.explain(*inputs, SWIN[0], backend="portable")
    assert (report.kernel, report.boxes, report.query_box) == ("portable whole-window", 6, (7, 7))
    assert report.pairs_computed == 6 * 64 * 64
    assert foveal.explain(*inputs, Neighborhood(7), backend="portable").kernel != report.kernel
