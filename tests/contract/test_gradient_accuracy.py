"""Half-precision gradients stay accurate where their terms cancel, and under any finite logits."""

import dataclasses
import functools
import importlib
import types

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import foveal
from foveal import Blocks, Causal, Lengths, Mask, Neighborhood, Packed, Window
from foveal._bench.regimes import REGIMES, in_regime
from foveal._core import passes
from foveal._core.kernels.contract import Inputs, Save
from foveal._core.kernels.residual import residual_of, restore
from foveal._core.ops import merge_passes
from foveal._core.ops.operators import describe_call
from foveal._core.planning.problem import Hardware
from tests.support.gradient_errors import MOST_ERROR, assert_accurate, gradient_errors
from tests.support.reference import compare, dense_attention
from tests.support.score_options import make_options, skip_the_interpreter
from tests.support.targets import on

_KERNELS = [
    on("portable", "cpu", "float16"),
    on("portable", "cuda", "bfloat16"),
    on("hopper", "cuda", "bfloat16"),
]
_MORE = [on("eager", "cpu", "bfloat16"), on("portable", "cuda", "float16"), on("hopper", "cuda", "float16")]


@pytest.fixture(params=_KERNELS)
def half(request):
    return request.param


@pytest.fixture(params=_KERNELS + _MORE)
def any_half(request):
    return request.param


def _tokens(target):
    return 128 if target.device == "cpu" else 1024


def _with_means(target, tokens, **sizes):
    return in_regime("both means", *target.inputs(tokens, **sizes))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_residual_restores_seven_bits(dtype):
    precise = torch.cat(
        [torch.randn(4096) * 50, 1 + torch.arange(-16, 17) * torch.finfo(dtype).eps / 4, torch.zeros(1)]
    )
    precise = precise[(precise.abs() > 1e-3) | (precise == 0)]
    restored = restore(precise.to(dtype), residual_of(precise, dtype))
    assert ((restored - precise).abs() <= precise.abs() * torch.finfo(dtype).eps / 256).all()


@pytest.mark.parametrize("regime", REGIMES)
def test_regimes(any_half, regime):
    inputs = any_half.inputs((2 * _tokens(any_half),), heads=1 if any_half.is_interpreted else 2, dim=128)
    assert_accurate(in_regime(regime, *inputs), Causal(), backend=any_half.backend)


@pytest.mark.parametrize("regime", REGIMES)
def test_regimes_in_small_windows(half, regime):
    inputs = in_regime(regime, *half.inputs((12, 12) if half.is_interpreted else (28, 28)))
    assert_accurate(inputs, Neighborhood(7), backend=half.backend)


@pytest.mark.parametrize(("dim", "value_dim"), [(32, 32), (64, 64), (72, 40), (256, 256)])
def test_head_dims_and_groups(half, dim, value_dim):
    inputs = _with_means(half, (_tokens(half),), heads=4, kv_heads=2, dim=dim, value_dim=value_dim)
    assert_accurate(inputs, backend=half.backend, through_lse=dim == 72)


@pytest.mark.parametrize("names", ["sink", "tensor", "alibi", "extras", "dropout", "softcap"])
def test_score_options(half, names):
    inputs = _with_means(half, (_tokens(half),), dim=64 if half.is_interpreted else 128)
    options = make_options(half, inputs, Causal(), names)
    if "extra_key" in options:  # They share the means.
        options |= {"extra_key": inputs[1][:, :5].flip(1), "extra_value": inputs[2][:, 5:10]}
    if "softcap" in options:
        options["softcap"] = 50.0
    assert_accurate(inputs, Causal(), backend=half.backend, **options)


@pytest.mark.parametrize("softcap", [2.0, 10.0, 20.0, 50.0])
def test_a_softcap_over_many_keys(half, softcap):
    inputs = _with_means(half, (2 * _tokens(half) + 7,), heads=2, kv_heads=1, dim=128)
    assert_accurate(inputs, backend=half.backend, softcap=softcap)


def test_a_table(half):
    inputs, pattern = _with_means(half, (12, 12) if half.is_interpreted else (28, 28)), Neighborhood(7)
    assert_accurate(inputs, pattern, backend=half.backend, **make_options(half, inputs, pattern, "table"))


@pytest.mark.parametrize("name", ["window", "lengths", "mask", "blocks", "map"])
def test_patterns(half, name):
    count, device = _tokens(half), half.device
    inputs = _with_means(half, (count // 32, 32) if name == "map" else (count,), batch=3, dim=64)
    pattern = {
        "window": Window(100, 3),
        "lengths": Lengths(torch.tensor([count, 70, 0], device=device)),
        "mask": Mask(torch.rand(count, count, device=device) < 0.3),
        "blocks": Blocks(torch.ones(count // 64, count // 64, device=device).tril().bool(), 64),
        "map": Neighborhood((min(count // 32, 24), 24)),
    }[name]
    if name == "lengths":
        inputs[1][1, 70:] = inputs[1][2] = torch.nan
    assert_accurate(inputs, pattern, backend=half.backend)


@pytest.mark.parametrize("names", ["", "lse", "extras", "softcap"])
def test_each_document_has_its_own_means(half, names):
    lengths = [_tokens(half) // 2 + 5, 0, 1, 37, _tokens(half) // 2]
    documents = [_with_means(half, (length,), batch=1, heads=4, kv_heads=2, dim=64) for length in lengths]
    inputs = [torch.cat(parts, 1) for parts in zip(*documents, strict=True)]
    pattern = Packed(torch.tensor([0, *lengths], device=half.device).cumsum(0)) & Causal()
    options = {"softcap": 30.0} if names == "softcap" else make_options(half, inputs, pattern, names)
    assert_accurate(inputs, pattern, backend=half.backend, through_lse=names == "lse", **options)


def test_deterministic_mode(half, deterministic):
    assert_accurate(_with_means(half, (_tokens(half),), dim=128), Causal(), backend=half.backend)


def test_a_few_queries_over_many_keys(half):
    assert_accurate(in_regime("both means", *half.inputs((16,), (600,), dim=64)), backend=half.backend)


def test_long_sequences(gpu):
    """The tensor cores truncate forward's sums, which shows in the delta as they grow."""
    assert_accurate(in_regime("both means", *gpu.inputs((256,), (8192,), batch=1, dim=128)), backend=gpu.backend)
    inputs = in_regime("both means", *gpu.inputs((256,), (65536,), batch=1, dim=128))
    ours, plain = gradient_errors(inputs, backend=gpu.backend), gradient_errors(inputs, call=dense_attention)
    print(ours, plain)
    assert all(ours[name] <= plain[name] / 2 for name in ours)


@pytest.mark.parametrize("spread", [2, 3, 8])
def test_logits_that_are_spread_widely(half, spread):
    query, key, value = _with_means(half, (_tokens(half),), dim=64)
    assert_accurate([spread * query, key, value], backend=half.backend)


def test_compiled_code(half):
    call = functools.partial(foveal.attention, pattern=Causal(), backend=half.backend)
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    assert_accurate(_with_means(half, (_tokens(half),), dim=128), Causal(), call=compiled)


def test_the_output_is_the_same_without_a_gradient(any_half):
    inputs = _with_means(any_half, (2 * _tokens(any_half),), heads=1, dim=128)
    without = foveal.attention(*inputs, Causal(), backend=any_half.backend)
    inputs[0].requires_grad_()
    assert torch.equal(foveal.attention(*inputs, Causal(), backend=any_half.backend), without)


@pytest.mark.parametrize("how", ["mask", "bias", "future"])
def test_huge_keys_that_nothing_sees_do_no_harm(half, how):
    """They are nearly all the keys, so their mean must not be taken for that of the others."""
    count = _tokens(half)
    query, key, value = half.inputs((count,), dim=64)
    seen = torch.arange(count, device=half.device) < 3
    seen = seen if how == "future" else seen.roll(41)
    key[:, ~seen] += 3000
    query = query[:, :3] if how == "future" else query
    bias = torch.zeros_like(seen, dtype=half.dtype).masked_fill(~seen, -torch.inf)
    options = {"mask": {"pattern": Mask(seen[None])}, "bias": {"bias": bias}, "future": {"pattern": Causal("start")}}
    assert_accurate([query, key, value], backend=half.backend, wanted=["dq", "dk"], **options[how])


@pytest.mark.parametrize("how", ["mask", "future"])
def test_padding_of_zeros(half, how):
    count = _tokens(half)
    query, key, value = _with_means(half, (count,), dim=64)
    seen = torch.arange(count, device=half.device) < count // 2
    key[:, ~seen] = 0
    query, pattern = (query, Mask(seen[None])) if how == "mask" else (query[:, : count // 2], Causal("start"))
    assert_accurate([query, key, value], pattern, backend=half.backend)


@pytest.mark.parametrize("shape", [(0, 9, 2, 32), (2, 0, 2, 32), (2, 9, 0, 32), (2, 8, 8, 0, 32)], ids=str)
def test_what_a_hopper_gpu_saves_of_an_empty_call(shape):
    """It needs no GPU, as no kernel runs."""
    pytest.importorskip("triton")
    tensor = torch.zeros(shape, dtype=torch.bfloat16)
    problem = dataclasses.replace(
        describe_call(Inputs(*[tensor] * 3), Causal(), None)[0], hardware=Hardware("sm_90", 132, 0)
    )
    choice = types.SimpleNamespace(module=importlib.import_module("foveal._core.kernels.hopper.halos"))
    outputs = passes.empty_outputs(choice.module, problem, tensor, Save.FOR_BACKWARD)
    assert outputs.residual.shape == shape


def test_two_keys_that_tie_with_values_a_step_apart(any_half):
    """Their mean is rounded to the first value, whose key would lose its gradient."""
    step = torch.finfo(any_half.dtype).eps
    query, key, value = (torch.ones_like(each) for each in any_half.inputs((1,), (2,), batch=1, heads=1))
    value[:, 1] += step
    out = foveal.attention(query, key.zero_().requires_grad_(), value, scale=1.0, backend=any_half.backend)
    assert torch.autograd.grad(out, key, torch.ones_like(out))[0][0, :, 0, 0].tolist() == [-8 * step, 8 * step]


@pytest.mark.parametrize("name", ["dense", "small window", "decoding"])
@pytest.mark.parametrize("size", [1e3, 1e4, 1e9, 1e17])
def test_the_values_gradient_under_huge_logits(any_half, name, size):
    """Every key has a twin, so the log of each row's sum is lost in its lse."""
    skip_the_interpreter(any_half, size == 1e3)
    if size > torch.finfo(any_half.dtype).max:
        pytest.skip("the inputs would overflow")
    queries, keys = {"dense": ((128,), (256,)), "small window": ((12, 12),) * 2, "decoding": ((4,), (512,))}[name]
    query, key, value = any_half.inputs(queries, keys, dim=64)
    key[..., 1::2, :, :] = key[..., ::2, :, :]
    inputs, pattern = [query * size, key * size, value], Neighborhood(7) if name == "small window" else None
    errors = gradient_errors(inputs, pattern, backend=any_half.backend)
    assert errors["dv"] <= MOST_ERROR[any_half.dtype]
    leaves = [tensor.requires_grad_() for tensor in inputs]
    out = foveal.attention(*leaves, pattern, backend=any_half.backend)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out, leaves, torch.randn_like(out) / 64))


@pytest.mark.parametrize(
    "sink", [torch.finfo(torch.float32).max, torch.finfo(torch.float32).min, -torch.inf, 1e30, 9.0]
)
@pytest.mark.parametrize("softcap", [None, 50.0])
def test_extreme_sinks(half, sink, softcap):
    skip_the_interpreter(half, softcap is None or abs(sink) > 1e38)
    inputs, sinks = half.inputs((150,), (90,)), torch.tensor([sink, 0.0], device=half.device)
    compare(inputs, Causal("end"), backend=half.backend, sink=sinks, softcap=softcap, through_lse=True)


def _merged(query, key, value, *, backend, cuts):
    """From the left, so that merged results are merged again. Each passes through a view."""
    merged = None
    for keys, values in zip(key.tensor_split(cuts, 1), value.tensor_split(cuts, 1), strict=True):
        part = [each.unsqueeze(1) for each in foveal.attention(query, keys, values, return_lse=True, backend=backend)]
        merged = part if merged is None else foveal.merge([merged[0], part[0]], [merged[1], part[1]])
    return merged[0].squeeze(1)


@pytest.mark.parametrize("how", ["plain", "compiled", "checkpointed"])
def test_merged_parts_whose_keys_and_values_share_means(any_half, how):
    """The parts' keys also have means of their own, which multiply errors in the differences of their outputs."""
    count = _tokens(any_half)
    query, key, value = in_regime("both means", *any_half.inputs((count,), heads=1, dim=64))
    key[:, count // 2 :] += any_half.randn(64)
    call = functools.partial(_merged, backend=any_half.backend, cuts=[count // 4, count // 2])
    if how == "compiled":
        call = torch.compile(call, backend="aot_eager", fullgraph=True)
    elif how == "checkpointed":
        call = functools.partial(checkpoint, call, use_reentrant=False)
    assert_accurate([query, key, value], call=call)


@pytest.mark.parametrize("regime", REGIMES)
def test_regimes_through_merge(any_half, regime):
    skip_the_interpreter(any_half)
    inputs = in_regime(regime, *any_half.inputs((512,), dim=64))
    assert_accurate(inputs, call=functools.partial(_merged, backend=any_half.backend, cuts=2))


def _halves(query, key, value, each=lambda tensor: tensor):
    halves = zip(key.chunk(2, 1), value.chunk(2, 1), strict=True)
    outs, lses = zip(*(foveal.attention(each(query), *half, return_lse=True) for half in halves), strict=True)
    return foveal.merge([each(out) for out in outs], lses)[0]


@pytest.mark.parametrize("regime", REGIMES)
def test_merged_copies_keep_the_promise(native, regime):
    inputs = in_regime(regime, *(each.bfloat16() for each in native.inputs((512,), dim=64)))
    ours = gradient_errors(inputs, call=functools.partial(_halves, each=torch.clone))
    plain = gradient_errors(inputs, call=dense_attention)
    print(ours, plain)
    assert all(ours[name] <= 2 * plain[name] for name in ours)


def test_merge_under_vmap_of_grad():
    inputs = torch.randn(3, 2, 1, 32, 2, 16).bfloat16()
    grad = torch.func.grad(lambda *tensors: _halves(*tensors).square().sum())
    looped = torch.stack([grad(*each) for each in inputs.unbind(1)])
    torch.testing.assert_close(torch.vmap(grad)(*inputs), looped, atol=0.02, rtol=0.02)


def test_merge_of_an_output_that_was_changed_in_place():
    query, key, value = torch.randn(3, 1, 32, 2, 16).bfloat16()
    out, lse = foveal.merge(*zip(foveal.attention(query.requires_grad_(), key, value, return_lse=True)))
    assert torch.equal(foveal.merge([out.mul_(0.7)], [lse])[0], out)


def test_a_query_that_is_a_view_made_without_gradients():
    query, key, value = (torch.randn(1, 32, 2, 16).bfloat16().requires_grad_() for _ in range(3))
    with torch.no_grad():
        view = query[:, :]
    got, want = (torch.autograd.grad(_halves(each, key, value).sum(), key) for each in (view, query.detach()))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_kernel_that_restores_an_output(device, dtype, serve_by):
    serve_by("portable")
    precise = torch.randn(2, 37, 3, 24, device=device)
    out, residual = precise.to(dtype), residual_of(precise, dtype)
    assert merge_passes.can_serve([out])
    assert torch.equal(merge_passes.restored(out, residual), restore(out, residual))


def test_tf32_when_keys_and_values_share_a_mean(gpu, matmul):
    matmul.fp32_precision = "tf32"
    errors = gradient_errors([each.float() for each in _with_means(gpu, (512,), dim=64)], Causal())
    print(errors)
    assert max(errors.values()) <= MOST_ERROR[torch.bfloat16]


def test_sparse_attention(gpu):
    inputs = _with_means(gpu, (512,), batch=1, heads=1, dim=64)
    full, lower = foveal.sparse.full_layout((1, 512, 64), 64, device="cuda"), torch.ones(8, 8).tril().bool().cuda()

    def call(*tensors):
        operands = (foveal.sparse.BlockSparse.from_dense(tensor[:, :, 0], full, 64) for tensor in tensors)
        out = foveal.sparse.attention(*operands, foveal.sparse.Layout(lower[None]))
        return (out if isinstance(out, torch.Tensor) else out.to_dense())[:, :, None]

    assert_accurate(inputs, Blocks(lower, 64), call=call)
