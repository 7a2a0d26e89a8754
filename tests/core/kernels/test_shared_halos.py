"""`hopper`'s form for small windows on a map: its plans, its kernels, and when it is chosen."""

import itertools
from random import Random

import numpy as np
import pytest
import torch

import foveal
from foveal import Neighborhood, _runtime
from foveal._bench.regimes import REGIMES, in_regime
from foveal._core.planning import problem as problems
from foveal._core.planning import shared_halos
from foveal._core.planning.plan import Tile, make_plans
from tests.support.gradient_errors import assert_accurate
from tests.support.random_calls import Kind, check_sizes
from tests.support.reference import compare
from tests.support.score_options import check, make_options
from tests.support.targets import on

halos = pytest.importorskip("foveal._core.kernels.hopper.halos")

WINDOWS = {
    "7": (Neighborhood(7), (27, 20)),
    "3": (Neighborhood(3), (17, 9)),
    "whole": (Neighborhood((5, 7)), (5, 7)),
    "dilated": (Neighborhood(7, dilation=(2, 3)), (29, 22)),
    "causal": (Neighborhood((6, 9), causal=True), (19, 26)),
    "strided": (Neighborhood((8, 6), stride=(4, 2)), (21, 24)),
    "frames": (Neighborhood((1, 5, 5), dilation=(2, 1, 1)), (3, 11, 13)),
    "wide keys": (Neighborhood(9), (24, 24)),
    "cut": (Neighborhood(7, edge="cut"), (27, 20)),
    "partition": (foveal.Partition(4, 1), (27, 20)),
}


@pytest.fixture(params=[on("hopper", "cuda", "bfloat16"), on("hopper", "cuda", "float16")])
def sharing(request, monkeypatch):
    """Whatever it costs. The test must reach the kernel."""
    launch, passes = _runtime.Planner.launch, []

    def watched(planner, kernel, programs, config, *arguments):
        if kernel is halos._kernel:
            passes.append(config.which)
        launch(planner, kernel, programs, config, *arguments)

    monkeypatch.setattr(shared_halos, "tiled_cost", lambda *_: float("inf"))
    monkeypatch.setattr(_runtime.Planner, "launch", watched)
    _runtime.clear()
    yield request.param
    _runtime.clear()
    assert passes


@pytest.mark.parametrize("names", ["", "table"])
@pytest.mark.parametrize("case", WINDOWS)
def test_windows(sharing, case, names):
    pattern, tokens = WINDOWS[case]
    check(sharing, sharing.inputs(tokens, dim=32), pattern, names)


@pytest.mark.parametrize(("queries", "keys"), [((70, 45), (9, 11)), ((27, 20), (24, 22)), ((9, 8), (18, 16))], ids=str)
def test_keys_of_another_shape(sharing, queries, keys):
    """Queries that are fewer than the keys leave some of those unseen."""
    check(sharing, sharing.inputs(queries, keys, dim=32), Neighborhood(1 if queries[0] == 9 else 5))


@pytest.mark.parametrize(("dim", "value_dim"), [(8, 8), (24, 16), (64, 64), (16, 40)])
def test_head_dims(sharing, dim, value_dim):
    check(sharing, sharing.inputs((27, 20), dim=dim, value_dim=value_dim), Neighborhood(7), "table" * (dim < 64))


@pytest.mark.parametrize(("case", "names"), [("7", ""), ("7", "table"), ("dilated", "table"), ("frames", "table")])
@pytest.mark.parametrize("dim", [32, 64])
def test_programs_that_take_several_batch_heads(sharing, monkeypatch, case, names, dim):
    """Their last program has fewer."""
    monkeypatch.setattr(halos, "batch_heads_per_program", lambda *_: halos.FEWEST_SUMMED)
    pattern, tokens = WINDOWS[case]
    check(sharing, sharing.inputs(tokens, batch=11, heads=3, dim=dim), pattern, names)


@pytest.mark.parametrize("wanted", [["dq"], ["dk"], ["dv"], ["dbias"], ["dq", "dbias"]], ids=str)
def test_some_gradients(sharing, monkeypatch, wanted):
    monkeypatch.setattr(halos, "batch_heads_per_program", lambda *_: halos.FEWEST_SUMMED)
    check(sharing, sharing.inputs((27, 20), dim=32), Neighborhood(7), "table", wanted=wanted)


@pytest.mark.parametrize("scale", [0.0, -0.4, 30.0])
def test_scales(sharing, scale):
    check(sharing, sharing.inputs((27, 20), dim=32), Neighborhood(7), scale=scale)


@pytest.mark.parametrize("fill", [-torch.inf, torch.finfo(torch.float32).min])
def test_a_table_that_hides_a_head(sharing, fill):
    table = torch.randn(2, 13, 13, device="cuda").index_fill_(0, torch.tensor(1, device="cuda"), fill)
    check(sharing, sharing.inputs((27, 20), heads=2, dim=32), Neighborhood(7), bias=foveal.RelativeBias(table))


def test_views(sharing):
    """Heads first, a gap of NaN, a start that TMA cannot address, and an expanded gradient."""
    query, key, value = sharing.inputs((27, 21), dim=40)
    key[:, :, 20] = torch.nan
    inputs = query.movedim(-2, 1).contiguous().movedim(1, -2)[..., :32], key[..., :32], value[..., 1:33]
    grad = torch.randn(32).to(query).expand_as(inputs[0])[:, :, :20]
    compare([each[:, :, :20] for each in inputs], Neighborhood(7), backend="hopper", grad=grad)


@pytest.mark.parametrize("names", ["", "table"])
def test_the_lse_without_a_gradient_or_with_a_view_as_one(sharing, names):
    inputs, pattern = sharing.inputs((29, 22), dim=32), Neighborhood(7, dilation=(2, 3))
    options = make_options(sharing, inputs, pattern, names)
    compare(inputs, pattern, backend="hopper", **options)
    query, key, value = (each.requires_grad_() for each in inputs)
    _, lse = foveal.attention(query, key, value, pattern, return_lse=True, backend="hopper", **options)
    spread = torch.randn(lse.shape[-1], 1, 45, device="cuda")[..., 1::2].movedim(0, -1).expand_as(lse)
    got, want = (torch.autograd.grad(lse, key, grad, retain_graph=True)[0] for grad in (spread, spread.contiguous()))
    assert want.any()
    assert torch.equal(got, want)


def test_deltas_do_not_come_from_the_rounded_output(sharing):
    """Two keys tie, with values a step apart. From their rounded mean, the gradients would be 0 and 32 steps."""
    step = torch.finfo(sharing.dtype).eps
    query, key, value = (torch.ones_like(each) for each in sharing.inputs((9, 2), dim=32))
    value[:, :, 1] += step
    key.zero_().requires_grad_()
    for is_query_wanted in True, False:
        query.requires_grad_(is_query_wanted)
        out = foveal.attention(query, key, value, Neighborhood((1, 2)), scale=1.0, backend="hopper")
        (grad,) = torch.autograd.grad(out, key, torch.ones_like(out))
        assert (grad.movedim(2, -1).cpu() / step - torch.tensor([-16, 16])).abs().max() < 0.1


@pytest.mark.parametrize("regime", REGIMES)
@pytest.mark.parametrize("case", ["7", "wide keys"])
def test_gradients_whose_terms_cancel(sharing, case, regime):
    pattern, tokens = WINDOWS[case]
    assert_accurate(in_regime(regime, *sharing.inputs(tokens, dim=32)), pattern, backend="hopper")


def test_a_table_when_keys_and_values_share_a_mean(sharing):
    inputs = in_regime("both means", *sharing.inputs((27, 20), dim=32))
    options = make_options(sharing, inputs, Neighborhood(7), "table")
    assert_accurate(inputs, Neighborhood(7), backend="hopper", through_lse=True, **options)


def test_merged_windows_when_values_share_a_mean(sharing):
    def halves(query, key, value):
        parts = [foveal.attention(query, key, value, Neighborhood(7), return_lse=True, backend="hopper") for _ in "ab"]
        return foveal.merge(*zip(*parts, strict=True))[0]

    assert_accurate(in_regime("value mean", *sharing.inputs((27, 20), dim=32)), Neighborhood(7), call=halves)


@pytest.mark.parametrize("case", ["7", "wide keys"])
def test_the_values_gradient_under_huge_logits(sharing, case):
    pattern, tokens = WINDOWS[case]
    query, key, value = sharing.inputs(tokens, dim=32)
    key[:, :, 1::2] = key[:, :, ::2]
    assert_accurate([query * 1e4, key * 1e4, value], pattern, backend="hopper", wanted=["dv"])


@pytest.mark.parametrize("dim", [32, 64])
def test_a_full_gpu_repeats_its_bits_and_agrees_with_portable(sharing, dim):
    inputs, pattern = sharing.inputs((27, 20), batch=400, heads=3, dim=dim), Neighborhood(7)
    bias, grad = make_options(sharing, inputs, pattern, "table")["bias"], torch.randn_like(inputs[0])
    leaves = [tensor.requires_grad_() for tensor in (*inputs, bias.table)]

    def results(backend):
        out = foveal.attention(*inputs, pattern, bias=bias, backend=backend)
        return out, *torch.autograd.grad(out, leaves, grad)

    first = results("hopper")
    for _ in range(25):
        assert all(map(torch.equal, first, results("hopper")))
    for got, want in zip(first, results("portable"), strict=True):
        assert (got - want).abs().max() <= 2 * torch.finfo(sharing.dtype).eps * want.abs().max()


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(16))
def test_random_windows(sharing, monkeypatch, seed):
    random = Random(f"{seed} {sharing.dtype}")
    kind = Kind("hopper", "", 2, *random.choice([(32, 32), (16, 24), (56, 64)]), random.choice(["", "table"]))
    height, stride, causal = random.randint(1, 9), random.choice([1, 1, 2]), random.random() < 0.2
    for _ in range(6):  # The first axis's window settles most of a kernel, so these share a few.
        sizes, dilation = (height, random.randint(1, 8)), (random.randint(1, 3), random.randint(1, 3))
        strides, causals = (min(stride, height), random.choice([1, sizes[1]])), (causal, random.random() < 0.2)
        tokens = [size * spacing + random.randint(0, 20) for size, spacing in zip(sizes, dilation, strict=True)]
        shape, batch_heads = (random.randint(1, 10), *tokens, random.randint(1, 3)), random.choice([1, 3, 8])
        monkeypatch.setattr(halos, "batch_heads_per_program", lambda *_, batch_heads=batch_heads: batch_heads)
        _runtime.clear()
        pattern = Neighborhood(sizes, stride=strides, dilation=dilation, causal=causals)
        check_sizes(sharing, kind, random, pattern, shape, shape, batch_heads=batch_heads)


@pytest.mark.xdist_group("large")
def test_a_batch_past_65535_and_2_to_the_31_elements(sharing):
    """Inputs repeat, so the last results must equal the first."""
    if torch.cuda.get_device_properties(0).total_memory < 60 << 30:
        pytest.skip("needs 60 GB of GPU memory")
    (*small, grad), shape = (sharing.randn(1, 16, 16, 4, 32) for _ in range(4)), (65_600, 1, 1, 1, 1)
    want = compare(small, Neighborhood(7), backend="hopper", grad=grad)
    leaves = [tensor.repeat(shape).requires_grad_() for tensor in small]
    out = foveal.attention(*leaves, Neighborhood(7), backend="hopper")
    ends = [each.detach()[[0, -2, -1]] for each in (out, *torch.autograd.grad(out, leaves, grad.repeat(shape)))]
    del leaves, out
    torch.cuda.empty_cache()
    for name, end in zip(("out", "dq", "dk", "dv"), ends, strict=True):
        assert torch.equal(end, want[name].expand_as(end))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("size", "stride"), [(1, 1), (2, 2), (3, 1), (6, 4), (7, 1), (7, 3), (8, 8), (9, 1)])
def test_a_warps_lines_hold_all_that_it_sees(size, stride, transposed):
    fitted = 0
    for length, dilation, causal in itertools.product(range(size, size + 18), (1, 2), (False, True)):
        tokens = length * dilation + dilation - 1, 9
        geometry = Neighborhood(
            (size, 3), stride=(stride, 1), dilation=(dilation, 1), causal=(causal, False)
        )._geometry(tokens, tokens)
        geometry = geometry.transposed() if transposed else geometry
        tiling = shared_halos.shared_tiling(geometry)
        for plan in make_plans(tiling) if tiling else ():
            masks, height = plan.masks.take(np.arange(len(plan.masks))), tiling.column_box[1]
            assert (plan.tiles[:, Tile.BOXES] == 1).all()
            used = np.unique(plan.runs[:, -1])
            firsts, ends, words = np.split(halos.encode_masks(masks)[used], [4, 8], 1)
            seen = (words.reshape(-1, height, 64, 1) >> np.arange(16) & 1).transpose(0, 2, 1, 3).astype(bool)
            assert np.array_equal(seen.reshape(len(used), 64, -1), masks[used])
            taken = (firsts[..., None] <= np.arange(height)) & (np.arange(height) < ends[..., None])
            assert not (seen.any(3) & ~taken.repeat(16, 1)).any()
            assert (ends - firsts).max() <= shared_halos.lines_seen(geometry)[1] <= height
            fitted += 1
    assert fitted


@pytest.mark.parametrize(
    ("pattern", "shape", "backend", "is_shared"),
    [
        (Neighborhood(7), (128, 56, 56, 4, 32), "hopper", True),
        (Neighborhood(7), (16, 60, 90, 4, 64), "hopper", True),
        (Neighborhood((1, 7, 7)), (4, 16, 32, 32, 4, 64), "hopper", True),
        (Neighborhood(7), (1, 56, 56, 4, 32), "portable", False),
        (Neighborhood(3), (64, 50, 50, 4, 16), "portable", False),
        (Neighborhood(7), (2048, 9, 9, 4, 32), "portable", False),
        (Neighborhood(13), (128, 56, 56, 4, 32), "portable", False),
        (Neighborhood(16, stride=16), (128, 64, 64, 4, 64), "hopper", False),
    ],
    ids=str,
)
def test_the_choice_on_a_pretended_hopper_gpu(monkeypatch, pattern, shape, backend, is_shared):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(problems.Hardware, "of", lambda _: problems.Hardware("sm_90", 132, 227 << 10))
    x = torch.zeros(shape, dtype=torch.bfloat16, device="meta")
    try:
        explanation = foveal.explain(x, x, x, pattern)
    finally:
        _runtime.clear()
    assert explanation.backend == backend
    assert (backend == "hopper" and explanation.query_box[-2:] == (8, 8)) == is_shared
