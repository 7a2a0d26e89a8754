"""Biases, softcap and sinks, alone and with every other option."""

import math
import subprocess
import sys

import pytest
import torch

import foveal
from foveal import Alibi, Causal, Neighborhood, RelativeBias, Window
from foveal._core.kernels.eager import steps
from foveal._core.patterns import encode
from tests.support.peaks import peak_bytes
from tests.support.reference import compare, differentiable, substituted
from tests.support.score_options import EVERYTHING, check, make_options, skip_the_interpreter
from tests.support.targets import Target

RAGGED = Neighborhood((3, 4), stride=(1, 2), dilation=(2, 1), causal=(True, False))


def _size(target, usual, interpreted):
    return interpreted if target.is_interpreted else usual


@pytest.mark.parametrize("name", ["tensor", "alibi", "softcap", "sink"])
@pytest.mark.parametrize("pattern", [None, Causal("end"), Window(70, 9, "start")], ids=["dense", "causal", "window"])
def test_each_alone(target, name, pattern):
    skip_the_interpreter(target)
    check(target, target.inputs((261,), (333,), heads=4, kv_heads=2), pattern, name)


@pytest.mark.parametrize("pattern", [None, Causal("end"), Window(70, 9, "end")], ids=["dense", "causal", "window"])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 131), (21, 13), (301, 141)])
@pytest.mark.usefixtures("deterministic")
def test_all_together_on_sequences(target, pattern, queries, keys):
    skip_the_interpreter(target, (pattern, queries) != (Causal("end"), 21))
    kv_heads = _size(target, 2, 1)
    check(target, target.inputs((queries,), (keys,), heads=2 * kv_heads, kv_heads=kv_heads), pattern, EVERYTHING)


def test_all_together_on_a_map(any_target):
    skip_the_interpreter(any_target, any_target.dtype != torch.float32)
    tokens, heads = _size(any_target, ((13, 11), 4), ((7, 5), 1))
    check(any_target, any_target.inputs(tokens, heads=heads, kv_heads=1), RAGGED, EVERYTHING)


@pytest.mark.parametrize(("dim", "value_dim"), [(64, 64), (128, 128), (256, 256), (32, 288)])
def test_head_dims(target, dim, value_dim):
    """The last runs in slices, which must drop the same pairs."""
    skip_the_interpreter(target)
    check(target, target.inputs((203,), heads=4, kv_heads=2, dim=dim, value_dim=value_dim), Causal(), EVERYTHING)


@pytest.mark.parametrize("budget", [1, 20_000, 150_000])
@pytest.mark.parametrize("names", ["table sink dropout", "tensor", EVERYTHING])
def test_however_eager_cuts_the_work(budget, names, monkeypatch):
    monkeypatch.setattr(steps, "_budget", lambda device: budget)
    target = Target("eager", "cpu", torch.float32)
    check(target, target.inputs((7, 9), batch=5, heads=6, kv_heads=3, dim=8), RAGGED, names)


@pytest.mark.parametrize("axes", ["bhqk", "1hqk", "b1qk", "qk", "bh1k", "b11k", "k", "bhq1", "q1", "bh11", "h11", ""])
@pytest.mark.parametrize("pattern", [None, Window(40, 3, "end")], ids=["dense", "window"])
def test_broadcast_biases(target, axes, pattern):
    skip_the_interpreter(target, pattern is None or axes not in ("b11k", "q1"))
    sizes = dict(zip("1bhqk", _size(target, (1, 3, 4, 141, 203), (1, 2, 2, 9, 21)), strict=True))
    inputs = target.inputs((sizes["q"],), (sizes["k"],), batch=3, heads=sizes["h"], kv_heads=sizes["h"] // 2)
    inputs = [tensor[: sizes["b"]] for tensor in inputs]
    check(target, inputs, pattern, bias=target.randn(*(sizes[axis] for axis in axes)))


@pytest.mark.parametrize(("queries", "keys"), [(256, 384), (136, 200), (133, 256), (8, 8)])
@pytest.mark.parametrize("pattern", [None, Causal("end"), Window(100, 3, "end")], ids=["dense", "causal", "window"])
@pytest.mark.parametrize("leading", [(2, 2), (2,)], ids=["own", "shared"])
def test_biases_with_aligned_rows(target, queries, keys, pattern, leading):
    skip_the_interpreter(target)
    check(target, target.inputs((queries,), (keys,)), pattern, bias=target.randn(*leading, queries, keys))


@pytest.mark.parametrize("dim", [64, 128])
def test_a_wide_bias_over_more_tiles_than_multiprocessors(gpu, dim):
    """At dim 128 gradients leave `hopper` through buffers that it also reads, and a race there strikes rarely."""
    inputs = gpu.inputs((1024,), batch=3, heads=16, dim=dim)
    for _ in range(3):
        check(gpu, inputs, None, "tensor")


@pytest.mark.parametrize("keys", [256, 131])
def test_float32_terms_whatever_the_query(target, keys):
    skip_the_interpreter(target)
    inputs = target._replace(dtype=torch.bfloat16).inputs((136,), (keys,), heads=4)
    wide = target._replace(dtype=torch.float32)
    for name in ("tensor", "alibi", "sink"):
        check(target, inputs, Causal("end"), **make_options(wide, inputs, None, name))


VIEWS = {
    "transposed": lambda randn, n: randn(2, n, n).mT,
    "heads-last": lambda randn, n: randn(n, n, 2).permute(2, 0, 1),
    "strided": lambda randn, n: randn(2, 2 * n, 3 * n)[:, ::2, ::3],
    "padded": lambda randn, n: randn(2, n, n + 8)[..., :n],
    "misaligned": lambda randn, n: randn(2 * n * n + 1)[1:].view(2, n, n),
    "expanded-heads": lambda randn, n: randn(n, n).expand(2, n, n),
    "expanded-queries": lambda randn, n: randn(2, 1, n).expand(2, n, n),
    "expanded-keys": lambda randn, n: randn(2, n, 1).expand(2, n, n),
    "overlapping": lambda randn, n: randn(2, 2 * n - 1).unfold(1, n, 1),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views_of_a_bias(target, view):
    skip_the_interpreter(target, view != "transposed")
    tokens = _size(target, 136, 16)
    inputs, bias = target.inputs((tokens,)), VIEWS[view](target.randn, tokens)
    check(target, inputs, bias=bias)
    if not target.is_interpreted:
        check(target, inputs, Window(20, 3), bias=bias)


def test_views_of_the_other_terms(target):
    skip_the_interpreter(target)
    inputs = target.inputs((13, 11), heads=4, kv_heads=1)
    options = make_options(target, inputs, RAGGED, EVERYTHING)

    def scattered(tensor):
        backwards = tuple(reversed(range(tensor.ndim)))
        return torch.stack([tensor.permute(backwards)] * 2, -1)[..., 1].permute(backwards)

    inputs, options = substituted(options, {n: scattered(t) for n, t in differentiable(inputs, options).items()})
    check(target, inputs, RAGGED, **options | {"extra_mask": scattered(options["extra_mask"])})


@pytest.mark.parametrize(
    ("tokens", "pattern"),
    [
        ((23,), Neighborhood(5, dilation=2)),
        ((7, 9), Neighborhood((3, 5))),
        ((3, 4, 5), Neighborhood((2, 3, 3), causal=(True, False, False))),
        ((301,), Neighborhood(6, stride=3, dilation=4, causal=True)),
        ((411,), Neighborhood(301)),
        ((19, 23), Neighborhood(7)),
        ((19, 23), Neighborhood(7, dilation=(2, 3))),
        ((19, 23), Neighborhood((4, 6), stride=(4, 5))),
        ((19, 23), Neighborhood((1, 7))),
        ((7, 7), Neighborhood(7)),
        ((1, 23), Neighborhood((1, 7))),
        ((24, 27), Neighborhood((21, 19))),
        ((5, 9, 11), Neighborhood((3, 4, 5), stride=(1, 2, 1), dilation=(1, 2, 2))),
    ],
    ids=lambda value: "x".join(map(str, value)) if isinstance(value, tuple) else "",
)
def test_relative_bias(target, tokens, pattern):
    skip_the_interpreter(target, tokens != (23,))
    check(target, target.inputs(tokens, kv_heads=1), pattern, "table")


def test_a_table_is_indexed_by_key_minus_query(target):
    """One offset outweighs all others, so a query copies the value there."""
    query, key, value = target.inputs((7, 9), heads=1)
    table = torch.zeros(1, 5, 9).to(query)
    table[0, 2 + 1, 4 - 2] = 100
    out = foveal.attention(query, key, value, Neighborhood((3, 5)), bias=RelativeBias(table), backend=target.backend)
    torch.testing.assert_close(out[:, :-1, 2:], value[:, 1:, :-2])


@pytest.mark.parametrize("shape", [(2, 2, 437, 437), (2, 1, 1, 437), (437, 1)], ids=str)
def test_a_tensor_bias_on_a_map(target, shape):
    skip_the_interpreter(target)
    check(target, target.inputs((19, 23)), Neighborhood(7, dilation=(2, 3)), bias=target.randn(*shape))


@pytest.mark.parametrize("align", ["start", "end"])
@pytest.mark.parametrize("leading", [(), (1,), (3,)], ids=str)
def test_alibi_numbers_tokens_of_any_shape(target, align, leading):
    skip_the_interpreter(target)
    inputs = target.inputs((3, 2, 5), (19,), batch=3, heads=4)
    check(target, inputs, bias=Alibi(target.randn(*leading, inputs[0].shape[-2]) / 8, align))


def test_distances_do_not_magnify_the_outputs_rounding_in_the_slopes_gradient(target):
    """A lone key 300 tokens away gives none. Dropout's factor makes the output inexact."""
    half = target._replace(dtype=torch.float16)
    bias = Alibi(half.randn(2) / 1000, "end")
    inputs = half.inputs((20,), (320,), batch=1)
    got = compare(inputs, foveal.Prefix(1), backend=half.backend, wanted=["dbias"], bias=bias, dropout_p=0.25)
    assert got["dbias"].abs().max() <= 1e-3


@pytest.mark.hopper
@pytest.mark.parametrize("pattern", [None, Causal("end"), Window(96, 5, "start")], ids=str)
@pytest.mark.parametrize("leading", [(), (2, 2)], ids=str)
def test_a_bias_whose_rows_are_copied_to_align_them(monkeypatch, leading, pattern):
    monkeypatch.setattr("foveal._core.kernels.hopper.terms._MANY_PAIRS", 0)
    target = Target("hopper", "cuda", torch.bfloat16)
    check(target, target.inputs((203,), (277,)), pattern, bias=target.randn(*leading, 203, 277))


def test_biases_of_one_kind_add_up(target):
    skip_the_interpreter(target)
    tables = [RelativeBias(target.randn(2, 13, 13)) for _ in range(2)]
    check(target, target.inputs((9, 10)), Neighborhood(7), bias=(*tables, target.randn(90, 90), target.randn(2, 1, 90)))


def test_tensor_biases_of_two_dtypes(target):
    skip_the_interpreter(target)
    check(target, target.inputs((72,)), bias=(target.randn(72, 72), target.randn(2, 72, 72).float()))


@pytest.mark.parametrize(
    "wanted", ["dq", "dk", "dv", "dbias", "dbias1", "dbias2", "dsink", "dextra_key", "dextra_value", "dv dbias1 dsink"]
)
def test_any_subset_of_gradients(target, wanted):
    skip_the_interpreter(target)
    check(target, target.inputs((13, 11), heads=4, kv_heads=1), RAGGED, EVERYTHING, wanted=wanted.split())


@pytest.mark.parametrize("through", ["out", "lse"])
def test_gradients_through_one_output(target, through):
    skip_the_interpreter(target)
    inputs = target.inputs((13, 11), heads=4, kv_heads=1)
    options = make_options(target, inputs, RAGGED, EVERYTHING)
    if through == "out":
        compare(inputs, RAGGED, backend=target.backend, **options)
        return

    def call(*inputs, **options):
        out, lse = foveal.attention(*inputs, RAGGED, return_lse=True, backend=target.backend, **options)
        return out.detach(), lse

    check(target, inputs, RAGGED, call=call, grad=torch.zeros_like(inputs[0]), **options)


@pytest.mark.parametrize("keys", [256, 203])
@pytest.mark.parametrize("low", ["min", "-inf"])
@pytest.mark.usefixtures("deterministic")
def test_a_bias_that_hides(target, keys, low):
    """It hides scattered pairs, a row's first or last boxes, and whole rows, which `finfo.min` leaves uniform."""
    skip_the_interpreter(target, (keys, low) != (203, "min"))
    inputs = target.inputs((_size(target, 136, 16),), (keys,), heads=1)
    bias = target.randn(len(inputs[0]), 1, inputs[0].shape[1], keys)
    hidden = torch.rand(bias.shape, device=target.device) < 0.3
    hidden[:, :, :3], hidden[:, :, 3:6, :150], hidden[:, :, 6:9, 50:] = True, True, True
    got = check(
        target, inputs, bias=bias.masked_fill(hidden, torch.finfo(bias.dtype).min if low == "min" else -math.inf)
    )
    if low == "-inf":
        assert (got["lse"][:, :3] == -math.inf).all()
        assert not any(result.any() for result in (got["out"][:, :3], got["dq"][:, :3], got["dbias"][hidden]))


@pytest.mark.parametrize("low", [torch.finfo(torch.float32).min, -math.inf])
def test_padding_by_a_float32_bias(target, low):
    """Padding on the left leaves the first causal rows nothing else to see."""
    skip_the_interpreter(target)
    bias = torch.zeros(2, 1, 203, 203, device=target.device)
    bias[0, ..., :140] = low
    check(target, target.inputs((203,)), Causal(), bias=bias)


@pytest.mark.parametrize("low", ["min", "-inf"])
def test_a_table_that_hides(target, low):
    skip_the_interpreter(target)
    table = target.randn(2, 13, 13)
    table[0] = table[1, :7] = torch.finfo(table.dtype).min if low == "min" else -math.inf
    check(target, target.inputs((19, 23)), Neighborhood(7), bias=RelativeBias(table))


@pytest.mark.parametrize("tokens", [136, 21])
def test_a_bias_at_hidden_pairs_has_no_effect(target, tokens):
    skip_the_interpreter(target, tokens > 64)
    inputs, bias = target.inputs((tokens,), heads=1), target.randn(tokens, tokens)
    junk = torch.tensor([math.nan, math.inf]).to(bias).repeat(tokens)[:tokens].expand_as(bias)
    got = check(target, inputs, Causal(), bias=bias.tril() + junk.triu(1))
    assert not got["dbias"].triu(1).any()


@pytest.mark.parametrize("offset", [1e4, -1e4])
def test_large_biases(target, offset):
    skip_the_interpreter(target)
    check(target, target.inputs((141,)), Causal(), bias=target.randn(141, 141) + offset)


@pytest.mark.parametrize("scale", [0.0, -0.3])
@pytest.mark.parametrize("names", ["tensor", "softcap", "sink", EVERYTHING])
def test_scales(target, scale, names):
    skip_the_interpreter(target)
    check(target, target.inputs((141,), heads=4, kv_heads=2), Window(70, 0), names, scale=scale)


@pytest.mark.parametrize(("softcap", "spread"), [(1e-18, 1), (0.01, 1), (50, 1), (50, 48), (1e4, 1), (1e18, 1)])
def test_softcaps(target, softcap, spread):
    skip_the_interpreter(target, softcap != 1e4)
    query, key, value = target.inputs((_size(target, 141, 21),), heads=1)
    check(target, [query * spread, key * spread, value], Causal(), softcap=softcap)


def test_extreme_sinks(target):
    """Most rows see no key."""
    queries, keys = _size(target, (300, 20), (12, 5))
    inputs = target.inputs((queries,), (keys,), heads=4)
    sink = torch.tensor([-math.inf, -1e4, 0.5, 1e4]).to(inputs[0])
    got = check(target, inputs, Causal("end"), sink=sink)
    assert not got["out"][:, :-keys].any()
    torch.testing.assert_close(got["lse"][:, :-keys], sink.float().expand_as(got["lse"][:, :-keys]))
    assert got["dsink"][0] == 0


@pytest.mark.parametrize("pattern", [Causal("end"), Window(2, 0, "end")], ids=str)
def test_a_sink_of_the_least_float32(any_target, pattern):
    """It is the whole lse of the first rows."""
    sink = torch.full((1,), torch.finfo(torch.float32).min, device=any_target.device)
    check(any_target, any_target.inputs((24,), (16,), heads=1), pattern, sink=sink)


def test_a_finite_float64_bias_stays_finite(target):
    query, key, value = target.inputs((9,), heads=1)
    bias = torch.full((9, 9), torch.finfo(torch.float64).min, dtype=torch.float64, device=target.device)
    out = foveal.attention(query, key, value, bias=bias, backend=target.backend)
    torch.testing.assert_close(out, value.mean(1, keepdim=True).expand_as(out))


@pytest.mark.parametrize("shapes", [{"queries": (0,), "keys": (5,)}, {"batch": 0}, {"heads": 0}], ids=str)
@pytest.mark.usefixtures("deterministic")
def test_empty_axes(target, shapes):
    inputs = target.inputs(**{"queries": (5,)} | shapes)
    got = check(target, inputs, Causal("end"), EVERYTHING)
    assert not any(result.any() for result in got.values())


@pytest.mark.parametrize(("dim", "value_dim"), [(0, 8), (8, 0)])
def test_empty_head_dims(native, dim, value_dim):
    inputs = native.inputs((9,), heads=4, dim=dim, value_dim=value_dim)
    check(native._replace(backend=None), inputs, Causal(), EVERYTHING)


@pytest.mark.parametrize("size", [1, 1e3, 1e9])
def test_the_row_statistics_hold_what_lse_rounds_away(target, size):
    """Any backend may run the backward of this forward, and some rely on it."""
    query, key, value = target.inputs((21,), heads=1)
    bias = target.randn(21, 21) - size
    bias[0] = -math.inf
    options = *encode(Causal()), 0.0, target.backend, "bias", None, 0.0, False, True
    row_stats = torch.ops.foveal.attention_forward(query, key, value, [bias], *options)[2].double()
    total = (bias.double() - row_stats[..., 0] - row_stats[..., 1]).exp().tril().sum(-1)
    torch.testing.assert_close(total[:, 1:].float(), torch.ones_like(total[:, 1:]).float())
    assert not row_stats[:, 0].any()


@pytest.mark.parametrize("case", ["sequence", "map", "shared-bias"])
@pytest.mark.usefixtures("deterministic")
def test_deterministic_backward(target, case):
    skip_the_interpreter(target)
    on_gpu = target.device == "cuda"
    tokens, pattern = ((41, 43) if on_gpu else (13, 11), RAGGED) if case == "map" else ((1501 if on_gpu else 99,), None)
    inputs = target.inputs(tokens, batch=5, heads=4, kv_heads=2)
    shared = case == "shared-bias"
    options = {"bias": target.randn(*tokens)} if shared else make_options(target, inputs, pattern, EVERYTHING)
    leaves = [tensor.requires_grad_() for tensor in differentiable(inputs, options).values()]
    outputs = foveal.attention(*inputs, pattern, return_lse=True, backend=target.backend, **options)
    grads = [torch.randn_like(output) for output in outputs]
    first, *others = (torch.autograd.grad(outputs, leaves, grads, retain_graph=True) for _ in range(3))
    for other in others:
        assert all(map(torch.equal, first, other))


@pytest.mark.parametrize(("tokens", "pattern"), [((5,), Causal()), ((4, 3), Neighborhood(2, dilation=(2, 1)))])
def test_gradcheck(tokens, pattern):
    target = Target("eager", "cpu", torch.float64)
    inputs = target.inputs(tokens, kv_heads=1, dim=3, value_dim=2)
    options = make_options(target, inputs, pattern, EVERYTHING, extras=2)
    leaves = {name: tensor.requires_grad_() for name, tensor in differentiable(inputs, options).items()}

    def call(*tensors):
        torch.default_generator.manual_seed(1)
        inputs, changed = substituted(options, dict(zip(leaves, tensors, strict=True)))
        return foveal.attention(*inputs, pattern, return_lse=True, **changed)

    assert torch.autograd.gradcheck(call, tuple(leaves.values()), fast_mode=len(tokens) > 1)


@pytest.mark.parametrize("shape", [(2048, 2048), (8, 1, 1, 2048), (4, 2048, 1)], ids=str)
def test_the_memory_of_a_bias_gradient(gpu, shape):
    """Beyond a plain backward: the gradient and its float32 sum. That of all logits would take 512 MB."""
    inputs, bias = gpu.inputs((2048,), batch=8, heads=4), gpu.randn(*shape)
    leaves = [tensor.requires_grad_() for tensor in (*inputs, bias)]
    out = foveal.attention(*inputs, bias=bias, backend=gpu.backend)
    grad, plans = torch.randn_like(out), 4 << 20
    peak = peak_bytes(lambda: torch.autograd.grad(out, leaves, grad, retain_graph=True))
    assert peak <= 6 * out.nbytes + bias.nbytes + 4 * bias.numel() + plans


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_cpu_memory():
    """Of the whole process, PyTorch's libraries aside. One number for every pair would take 2.6 GB."""
    code = f"""
import re, sys
sys.path = {sys.path}
import torch
from foveal import *
torch.set_num_threads(1)
kilobytes = lambda field: int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
before = kilobytes("VmRSS")
new = lambda *shape: torch.randn(shape, requires_grad=True)
x, extra = new(1, 160, 160, 1, 16), new(1, 77, 1, 16)
bias = new(160 * 160), RelativeBias(new(1, 13, 13)), Alibi(new(1))
options = dict(bias=bias, softcap=5, sink=new(1), extra_key=extra, extra_value=extra, dropout_p=0.1)
attention(x, x, x, Neighborhood(7), **options).sum().backward()
print(kilobytes("VmHWM") - before)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert int(result.stdout) < 200 << 10
