"""`Adaptive`: its choice, the plan that follows from it, and its place in PyTorch."""

import functools
import io
import itertools
import pickle

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import foveal
from foveal import Adaptive, Causal, Lengths, Neighborhood, OnGrid, Packed, Partition, Prefix, Window
from foveal._core.ops import adaptive
from foveal._runtime import Planner
from tests.support.adaptive import as_blocks, chosen_layout
from tests.support.reference import compare
from tests.support.targets import on

CHOOSERS = [on("eager", "cpu", "float32"), on("portable", "cpu", "float16"), on("portable", "cuda", "bfloat16")]
SHARES = [pytest.param({"keep": 0.3}, id="keep"), pytest.param({"mass": 0.6}, id="mass")]


@pytest.fixture(params=CHOOSERS)
def chooser(request, serve_by):
    serve_by(request.param.backend, adaptive.KERNELS)
    return request.param


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels in the plans that are made."""
    names, launch = [], Planner.launch

    def noting(planner, kernel, *arguments):
        names.append(kernel.function.__name__)
        launch(planner, kernel, *arguments)

    monkeypatch.setattr(Planner, "launch", noting)
    return names


def layout_of(pattern, query, key, within=None, scale=None):
    chosen = adaptive.with_blocks_chosen(pattern & within, query, key, scale)
    return chosen._conjuncts()[0].layout


def results(pattern, inputs, **options):
    inputs = [each.detach().requires_grad_() for each in inputs]
    out = foveal.attention(*inputs, pattern, **options)
    return out, *torch.autograd.grad(out, inputs, torch.ones_like(out).cumsum(-1).sin())


# The choice


@pytest.mark.parametrize("share", SHARES)
@pytest.mark.parametrize(
    ("queries", "keys", "block", "dim", "scale"),
    [
        pytest.param((3, 5, 9), (3, 7, 9), (2, 4, 4), 32, 4.0, id="cut-boxes"),
        pytest.param((2, 20), (50,), 7, 20, -3.0, id="runs"),
        pytest.param((200,), (700,), (150,), 136, None, id="large"),
    ],
)
def test_the_choice_follows_its_definition(chooser, share, queries, keys, block, dim, scale):
    query, key, _ = chooser.inputs(queries, keys, heads=4 - 2 * chooser.is_interpreted, kv_heads=2, dim=dim)
    pattern = Adaptive(block, **share)
    assert torch.equal(layout_of(pattern, query, key, None, scale), chosen_layout(pattern, query, key, None, scale))


def test_more_blocks_than_a_tile_of_products(chooser):
    rows = 2 if chooser.is_interpreted else 70
    query, key, _ = chooser.inputs((rows,), (70,), heads=2, kv_heads=1)
    pattern = Adaptive(1, keep=0.1)  # As floats, a tenth of 70 is more than 7.
    layout = layout_of(pattern, query, key)
    assert torch.equal(layout, chosen_layout(pattern, query, key))
    assert (layout.sum(-1) == 7).all()


def test_views_are_read_in_place(chooser):
    query = chooser.randn(1, 33, 2, 6, 8).permute(0, 4, 3, 2, 1)[..., 1:]
    key, pattern = chooser.randn(1, 8, 12, 1, 32)[:, :, ::2], Adaptive((4, 4), keep=0.5)
    assert torch.equal(layout_of(pattern, query, key), chosen_layout(pattern, query, key))


@pytest.mark.parametrize("share", [{"keep": 0.5}, {"mass": 0.5}], ids=["keep", "mass"])
def test_ties_go_to_the_first_and_what_is_not_finite_before_those(chooser, share):
    query, key = torch.zeros(2, 1, 24, 1, 32, dtype=chooser.dtype, device=chooser.device)
    key[:, 4:8], query[:, 4:8] = -1, torch.nan
    assert layout_of(Adaptive(4, **share), query[:, :8], key).tolist() == [[[[True] * 3 + [False] * 3] * 2]]
    key[:, 17], key[:, 21] = torch.nan, -torch.inf
    expected = [True, False, False, False, True, True] if "keep" in share else [False] * 4 + [True, False]
    assert layout_of(Adaptive(4, **share), query[:, :4] + 1, key).flatten().tolist() == expected


def test_the_ends_of_both_shares():
    query, key = 100 * torch.randn(2, 1, 40, 1, 8)
    for name in "keep", "mass":
        assert layout_of(Adaptive(4, **{name: 1}), query, key).all()
        assert (layout_of(Adaptive(4, **{name: 1e-30}), query, key).sum(-1) == 1).all()


def sequences(kind, device):
    def listed(*numbers):
        return torch.tensor(numbers, device=device)

    if kind == "packed":
        return 1, Packed(listed(0, 13, 13, 14, 38), listed(0, 18, 18, 20, 37))
    return 2, Lengths(listed(21, 0), listed(30, 9), key_starts=listed(6, 3), query_starts=listed(2, 0))


@pytest.mark.parametrize("share", SHARES)
@pytest.mark.parametrize("kind", ["packed", "padded"])
def test_each_sequence_chooses_among_its_own_blocks(chooser, kind, share):
    (batch, within), pattern = sequences(kind, chooser.device), Adaptive(4, **share)
    query, key = chooser.randn(2, batch, 41, 1, 32)
    expected = chosen_layout(pattern, query, key, within, 2.0)
    query[:, 38:], key[:, 37:] = torch.nan, torch.inf
    assert torch.equal(layout_of(pattern, query, key, within, 2.0), expected)


def test_a_sequence_is_isolated_and_as_it_is_alone(native):
    inputs, pattern = native.inputs((200,), batch=1), Adaptive(16, keep=0.4)
    offsets = torch.tensor([0, 32, 128, 135, 190], device=native.device)
    clean = results(pattern & Packed(offsets), inputs)
    alone = results(pattern, [each[:, 32:128] for each in inputs])
    for each in inputs:
        each[:, :32], each[:, 128:135], each[:, 190:] = torch.nan, torch.inf, torch.nan
    rounding = 8 * torch.finfo(native.dtype).eps
    for ours, before, single in zip(results(pattern & Packed(offsets), inputs), clean, alone, strict=True):
        for part in slice(32, 128), slice(135, 190):
            torch.testing.assert_close(ours[:, part], before[:, part], atol=rounding, rtol=rounding)
        torch.testing.assert_close(ours[:, 32:128], single, atol=rounding, rtol=rounding)


# The plan

PLANS = {
    "alone": ((3, 12, 15), (2, 8, 8), None),
    "window": ((3, 12, 15), (2, 8, 8), Neighborhood((1, 3, 5))),
    "several": ((20, 30), (16, 16), Neighborhood(3, dilation=(1, 3), edge=("cut", "wrap")) | Partition(7, 3)),
    "sequence": ((500,), 128, Neighborhood(131)),
}


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.sample("portable-cpu-float32-alone")
def test_one_launch_plans_the_blocks_and_windows(target, name, launched):
    tokens, block, window = PLANS[name]
    inputs, pattern = target.inputs(tokens, kv_heads=1), Adaptive(block, keep=0.3)
    blocks = as_blocks(pattern, *inputs[:2])
    pattern, blocks = (each if window is None else each | window for each in (pattern, blocks))
    compare(inputs, blocks, call=lambda *qkv: foveal.attention(*qkv, pattern, return_lse=True, backend=target.backend))
    assert ("overlay_kernel" in launched) == (target.backend != "eager")
    assert "mask_kernel" not in launched


def test_deterministic_mode_keeps_the_order_of_boxes(portable, deterministic):
    inputs, pattern = portable.inputs((300,), heads=1), Adaptive(128, keep=0.6)
    blocks, window = as_blocks(pattern, *inputs[:2]), Neighborhood(5)
    ours, expected = (foveal.attention(*inputs, each | window, backend="portable") for each in (pattern, blocks))
    assert torch.equal(ours, expected)


@pytest.mark.parametrize("join", [lambda p: p, lambda p: p | Prefix(3), lambda p: (p | Neighborhood(3)) & Window(9, 9)])
def test_small_blocks_and_other_joins(native, join):
    inputs, pattern = native.inputs((9, 10)), Adaptive((3, 4), mass=0.5)
    expected = results(join(as_blocks(pattern, *inputs[:2])), inputs)
    torch.testing.assert_close(results(join(pattern), inputs), expected)


@pytest.mark.parametrize("is_padded", [False, True])
def test_on_a_grid_beside_text(native, is_padded):
    inputs, pattern = native.inputs((2 + 8 * 12 + 7,)), Adaptive((4, 4), keep=0.4)
    blocks = as_blocks(pattern, *(each[:, 2:98].unflatten(1, (8, 12)) for each in inputs[:2]))
    lengths = Lengths(torch.tensor([105, 99], device=native.device)) if is_padded else None
    chosen, given = (OnGrid(each | Neighborhood(3), (8, 12), 2) & lengths for each in (pattern, blocks))
    expected = results(given, inputs)
    torch.testing.assert_close(results(chosen, inputs), expected)
    torch.testing.assert_close(results(foveal.prepare(chosen, *inputs[:2]), inputs), expected)
    with pytest.raises(ValueError, match="depends on its later tokens"):
        foveal.attention(*inputs, chosen & Causal())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["alone", "window", "padded", "packed"])
def test_nothing_waits_for_the_gpu(gpu, name):
    tokens, block, window = PLANS.get(name, PLANS["sequence"])
    inputs, pattern = gpu.inputs(tokens, batch=1, kv_heads=1), Adaptive(block, mass=0.6)
    offsets = torch.tensor([0, 200, 450], device="cuda")
    joined = {"alone": pattern, "padded": pattern & Lengths(offsets[2:]), "packed": pattern & Packed(offsets)}
    pattern = joined.get(name, pattern | window)
    expected = results(pattern, inputs, backend=gpu.backend)
    torch.cuda.set_sync_debug_mode("error")
    try:
        ours = results(pattern, inputs, backend=gpu.backend)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(ours[0], expected[0])


# In PyTorch


def _save_attention(_context, operator, *_arguments, **_options):
    return CheckpointPolicy.MUST_SAVE if "attention_forward" in str(operator) else CheckpointPolicy.PREFER_RECOMPUTE


_SELECTIVE = functools.partial(create_selective_checkpoint_contexts, _save_attention)
CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "plain": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": _SELECTIVE},
}


@pytest.mark.parametrize("compiled", ["", "inside"])
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_checkpoint_uses_the_choice_of_forward(kind, compiled, monkeypatch):
    inputs, pattern = [each.requires_grad_() for each in torch.randn(3, 1, 32, 2, 8)], Adaptive(4, keep=0.4)
    expected = torch.autograd.grad(foveal.attention(*inputs, pattern).square().sum(), inputs)
    calls, choose = itertools.count(), adaptive._choose
    monkeypatch.setattr(adaptive, "_choose", lambda *arguments: choose(*arguments).roll(next(calls), -1))

    def compile_if(where, function):
        return torch.compile(function, backend="aot_eager", fullgraph=True) if compiled == where else function

    torch.compiler.reset()
    layer = compile_if("inside", lambda *qkv: foveal.attention(*qkv, pattern).square())
    compile_if("outside", lambda *qkv: checkpoint(layer, *qkv, **CHECKPOINTS[kind]))(*inputs).sum().backward()
    torch.testing.assert_close([each.grad for each in inputs], list(expected))


def test_higher_derivatives_take_the_choice_as_constant():
    inputs, pattern = torch.randn(3, 1, 12, 1, 4, dtype=torch.float64).unbind(), Adaptive(3, mass=0.5)
    inputs = [each.requires_grad_() for each in inputs]
    assert torch.autograd.gradgradcheck(lambda *qkv: foveal.attention(*qkv, pattern), inputs, fast_mode=True)


def test_prepare_freezes_the_choice():
    (query, key, value), pattern = torch.randn(3, 2, 6, 7, 2, 8), Adaptive((2, 4), mass=0.7)
    frozen = foveal.prepare(pattern | Neighborhood(3), query, key, scale=5.0)
    expected = as_blocks(pattern, query, key, None, 5.0) | Neighborhood(3)
    assert torch.equal(frozen.to_dense((6, 7), batch=2, heads=2), expected.to_dense((6, 7), batch=2, heads=2))
    assert torch.equal(foveal.attention(key, query, value, frozen), foveal.attention(key, query, value, expected))
    assert foveal.explain(query, key, value, pattern | Neighborhood(3), scale=5.0) == foveal.explain(
        query, key, value, expected
    )
    pytest.importorskip("matplotlib")
    assert foveal.plot(frozen, (6, 7)).axes


def test_it_is_a_value_that_is_stored():
    pattern = Adaptive([2, 4], keep=0.25)
    assert {pattern} == {Adaptive((2, 4), keep=0.25), pickle.loads(pickle.dumps(pattern))}
    torch.save(pattern | Neighborhood(3), file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())) == pattern | Neighborhood(3)


def test_an_exported_program_takes_it_as_an_argument():
    class Layer(torch.nn.Module):
        def forward(self, query, pattern):
            return foveal.attention(query, query, query, pattern)

    pattern, tokens = Adaptive(4, mass=0.5), {1: torch.export.Dim("tokens", min=9, max=999)}
    program = torch.export.export(Layer(), (torch.randn(1, 20, 2, 8), pattern), dynamic_shapes=(tokens, []))
    torch.export.save(program, file := io.BytesIO())
    query = torch.randn(1, 50, 2, 8)
    assert torch.equal(torch.export.load(file).module()(query, pattern), Layer()(query, pattern))


def test_compiled_code_may_build_it_from_a_changing_share():
    def layer(query, keep):
        return foveal.attention(query, query, query, Adaptive(4, keep=keep))

    compiled, query = torch.compile(layer, backend="aot_eager", fullgraph=True), torch.randn(1, 40, 2, 8)
    for keep in 0.2, 0.5, 0.7:
        assert torch.equal(compiled(query, keep), layer(query, keep))


# Bad input


@pytest.mark.parametrize(
    ("block", "options", "error", "message"),
    [
        (4, {}, ValueError, "exactly one of keep and mass"),
        (4, {"keep": 0.5, "mass": 0.5}, ValueError, "exactly one of keep and mass"),
        (4, {"keep": 0}, ValueError, "keep must be a share .* got 0"),
        (4, {"keep": 3}, ValueError, "keep must be a share .* got 3"),
        (4, {"mass": float("nan")}, ValueError, "mass must be a share .* got nan"),
        (4, {"mass": True}, TypeError, "mass must be a number, got bool"),
        (4, {"keep": torch.tensor(0.5)}, TypeError, "keep must be a number, got Tensor"),
        ((4, 0), {"keep": 0.5}, ValueError, "block_shape must be at least 1"),
    ],
)
def test_bad_arguments(block, options, error, message):
    with pytest.raises(error, match=message):
        Adaptive(block, **options)


@pytest.mark.parametrize("causal", [Causal(), Window(3, 0), Neighborhood(3, causal=(True, False))], ids=repr)
def test_anything_causal_is_refused(causal):
    query, pattern = torch.randn(1, 4, 4, 1, 8), Adaptive(4, keep=0.5)
    for join in lambda: pattern & causal, lambda: causal | pattern, lambda: (pattern | Prefix(2)) & causal:
        with pytest.raises(ValueError, match="depends on its later tokens"):
            foveal.attention(query, query, query, join())
        with pytest.raises(ValueError, match="depends on its later tokens"):
            foveal.prepare(join(), query, query)


def test_calls_that_cannot_choose():
    query, pattern, lengths = torch.randn(1, 16, 1, 8), Adaptive(4, keep=0.5), Lengths(torch.tensor([9]))
    with pytest.raises(ValueError, match=r"block_shape=\(2, 2\) has 2 axes"):
        foveal.attention(query, query, query, Adaptive((2, 2), keep=0.5))
    with pytest.raises(ValueError, match="no page_table"):
        foveal.attention(query, query, query, pattern, page_table=torch.tensor([[0]]))
    with pytest.raises(ValueError, match="at most one Packed or Lengths"):
        foveal.attention(query, query, query, lengths & (lengths & pattern | Prefix(1)))
    with pytest.raises(ValueError, match=r"take foveal\.prepare"):
        pattern.to_dense(16)
    huge = query[:, :1].expand(1, 2**20, 1, 8)
    with pytest.raises(ValueError, match="use larger blocks"):
        foveal.attention(huge, huge, huge, Adaptive(1, keep=0.5))


@pytest.mark.parametrize("is_prepared", [False, True])
@pytest.mark.parametrize(("first", "shape"), [(0, (32,)), (0, (8, 4)), (12, (8, 4))])
def test_padding_within_a_grid_is_neither_chosen_nor_counted(native, first, shape, is_prepared):
    """Of four tokens beside the grid and 32 on it, the sequence has 20 from `first` on."""
    inputs, adaptive = native.inputs((36,), batch=1), foveal.Adaptive(4 if len(shape) == 1 else (1, 4), keep=0.25)
    count, start = (torch.tensor([each], device=native.device) for each in (20, first))
    pattern = foveal.OnGrid(adaptive, shape, 4) & foveal.Lengths(count, count, key_starts=start, query_starts=start)
    pattern = foveal.prepare(pattern, *inputs[:2]) if is_prepared else pattern
    beside = max(4 - first, 0)
    alone = foveal.OnGrid(foveal.Adaptive(4, keep=0.25), 20 - beside, beside)
    want = foveal.attention(*(each[:, first : first + 20] for each in inputs), alone)
    tolerance = {} if native.dtype == torch.float32 else {"atol": 2 * torch.finfo(native.dtype).eps, "rtol": 0.02}
    torch.testing.assert_close(foveal.attention(*inputs, pattern)[:, first : first + 20], want, **tolerance)
