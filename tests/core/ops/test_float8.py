"""Keys and values in float8. Half precision holds them exactly, so results are held to the usual accuracy."""

import functools
import io
import math

import pytest
import torch

import foveal
from foveal import Adaptive, Alibi, Causal, Lengths, Mask, Neighborhood, OnGrid, Packed
from tests.support.pages import paged
from tests.support.reference import compare
from tests.support.targets import on

FLOAT8 = torch.float8_e4m3fn
TARGETS = [on("eager", "cpu", "bfloat16"), on("portable", "cpu", "float16"), on("portable", "cuda", "float16")]


@pytest.fixture(params=[*TARGETS, on("hopper", "cuda", "bfloat16")])
def half(request):
    return request.param


def _check(target, inputs, pattern=None, page_size=None, view=lambda key, value: (key, value), **options):
    query, key, value = inputs[0], *(each.to(FLOAT8).to(target.dtype) for each in inputs[1:])
    given, table = (key, value), None
    if page_size:
        *given, table, key, value = paged(key, value, pattern, page_size)
    attend = functools.partial(foveal.attention, pattern=pattern, page_table=table, backend=target.backend)
    got = attend(query, *view(*(each.to(FLOAT8) for each in given)), return_lse=True, **options)
    compare((query, key, value), pattern, backward=False, got=dict(zip(("out", "lse"), got, strict=True)), **options)


def _cache(target, *lengths):
    return Causal("end") & Lengths(torch.tensor(lengths, device=target.device))


@pytest.mark.parametrize("page_size", [None, 1, 16])
@pytest.mark.parametrize(("queries", "dim"), [(1, 128), (3, 64), (1, 24), (70, 32)])
def test_caches(half, queries, dim, page_size):
    inputs = half.inputs((queries,), (528,), batch=3, heads=2, kv_heads=1, dim=dim)
    for tensor in inputs[1:]:
        tensor[0, 130:], tensor[1] = math.nan, math.nan
    _check(half, inputs, _cache(half, 130, 0, 200 if half.is_interpreted else 528), page_size)


@pytest.mark.parametrize("page_size", [None, 16])
def test_a_mixed_step_with_options(half, page_size):
    offsets = (torch.tensor(each, device=half.device) for each in ([0, 1, 20, 21], [0, 150, 180, 300]))
    slopes, sink = torch.tensor([[0.01, 0.1], [1.0, -1.0]], device=half.device)
    inputs, pattern = half.inputs((21,), (300,), batch=1, kv_heads=1), Packed(*offsets) & Causal("end")
    _check(half, inputs, pattern, page_size, bias=Alibi(slopes, "end"), sink=sink, softcap=5.0)


@pytest.mark.parametrize("page_size", [None, 16])
def test_a_latent_cache(half, page_size):
    half = half._replace(backend=half.backend.replace("hopper", "portable"))  # Only that takes wide heads.
    query, key, _ = half.inputs((1,), (528,), batch=1, heads=16, kv_heads=1, dim=576)
    _check(half, (query, key, key[..., :512]), _cache(half, 70), page_size, lambda key, _: (key, key[..., :512]))


@pytest.mark.parametrize("name", ["map", "mask", "extras", "on a grid", "no keys", "deterministic"])
def test_other_calls(half, name, request):
    queries, keys = {"map": [(6, 7)] * 2, "on a grid": [(45,)] * 2, "no keys": [(3,), (0,)]}.get(name, [(5,), (90,)])
    inputs, options = half.inputs(queries, keys, batch=1), {}
    patterns = {
        "map": Neighborhood(5),
        "mask": Mask(torch.rand(5, 90, device=half.device) < 0.5) & _cache(half, 77),
        "on a grid": OnGrid(Neighborhood(3), (6, 7), 1) & Lengths(torch.tensor([44], device=half.device)),
    }
    if name == "extras":
        options = {"extra_key": half.randn(1, 3, 2, 32), "extra_value": half.randn(1, 3, 2, 32)}
    if name == "deterministic":
        request.getfixturevalue("deterministic")
    _check(half, inputs, patterns.get(name), **options)


def test_every_number_and_any_view(half):
    """With one key in sight, the output is its value."""
    numbers = torch.arange(256, dtype=torch.uint8, device=half.device)
    for skip in 0, 1:
        bits = torch.zeros(2, 1, 600, 1, 256 + skip, dtype=torch.uint8, device=half.device)[..., skip:]
        bits[1, :, 0] = numbers
        out = foveal.attention(half.randn(1, 1, 1, 256), *bits.view(FLOAT8), _cache(half, 1), backend=half.backend)
        torch.testing.assert_close(out.flatten(), numbers.view(FLOAT8).to(half.dtype), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("size", [1e-30, 1e20])
def test_queries_beyond_float16(gpu, size):
    query, key, value = gpu.inputs((1,), (600,))
    _check(gpu, (query * size, key, value), scale=0.2 / size)


def test_adaptive_and_prepare():
    query, key, value = torch.randn(3, 1, 32, 2, 8).bfloat16()
    narrow, pattern = (key.to(FLOAT8), value.to(FLOAT8)), Adaptive(4, keep=0.5)
    want = foveal.attention(query, *(each.bfloat16() for each in narrow), pattern)
    for each in pattern, foveal.prepare(pattern, query, narrow[0]):
        assert torch.equal(foveal.attention(query, *narrow, each), want)


class _Layer(torch.nn.Module):
    def forward(self, query, key, value):
        return foveal.attention(query, key, value, Causal("end"))


def test_compiled_exported_and_under_autocast():
    inputs = torch.randn(1, 2, 2, 8).bfloat16(), *torch.randn(2, 1, 9, 2, 8).to(FLOAT8)
    want = _Layer()(*inputs)
    assert torch.equal(torch.compile(_Layer(), fullgraph=True, backend="aot_eager")(*inputs), want)
    torch.export.save(torch.export.export(_Layer(), inputs), file := io.BytesIO())
    assert torch.equal(torch.export.load(file).module()(*inputs), want)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(_Layer()(inputs[0].float(), *inputs[1:]), want)


def test_bad_calls():
    query = torch.randn(1, 2, 2, 8).half()
    key = query.to(FLOAT8)
    for inputs, message in (
        ((query.float(), key, key), "query must be float16 or bfloat16 when key and value are"),
        ((query, key, query), "must both be torch.float8_e4m3fn"),
        ((query, *[query.to(torch.float8_e5m2)] * 2), "must both be torch.float8_e4m3fn"),
        ((key, key, key), "query must be float16, bfloat16"),
    ):
        with pytest.raises(TypeError, match=message):
            foveal.attention(*inputs)
    attend = functools.partial(foveal.attention, key=key, value=key)
    for call in lambda: attend(query.clone().requires_grad_()), lambda: torch.func.jvp(attend, (query,), (query,)):
        with pytest.raises(NotImplementedError, match="float8 keys and values has no derivatives"):
            call()


@pytest.mark.parametrize("bias", [None, torch.zeros(24, 24)], ids=["plain", "merged"])
def test_tokens_on_both_sides_of_a_grid_under_autocast(bias):
    query, pattern = torch.randn(2, 24, 2, 8).bfloat16(), foveal.OnGrid(foveal.Neighborhood(3), (4, 5), 2)
    key = query.to(FLOAT8)
    with torch.autocast("cpu"):
        got = foveal.attention(query, key, key, pattern, bias=bias)
    assert torch.equal(got, foveal.attention(query, key.bfloat16(), key.bfloat16(), pattern, bias=bias))
