"""Rotary embedding and appending to a KV cache, on both backends."""

import itertools
import random
import subprocess
import sys

import pytest
import torch

from foveal._core.kernels.rotation import AppendInputs, RotaryInputs
from foveal._core.ops import rotary
from tests.support import flash_reference as reference
from tests.support.flash_reference import assert_close, offsets, tables
from tests.support.paths import ROOT
from tests.support.targets import on


@pytest.fixture(
    params=[on("eager", "cpu", "float32"), on("portable", "cpu", "float32"), on("portable", "cuda", "bfloat16")]
)
def target(request, serve_by):
    serve_by(request.param.backend, rotary.KERNELS)
    return request.param


def integers(values, target, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=target.device)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotation_and_its_gradient(target, interleaved):
    for dim, pairs in (32, 16), (40, 8), (7, 3):
        x, (cos, sin) = target.randn(2, 3, 37, dim).transpose(1, 2), tables(50, pairs, target.dtype, target.device)
        starts = [13, 0]
        out = rotary.rotate(RotaryInputs(x.requires_grad_(), cos, sin, integers(starts, target)), interleaved)
        want = torch.stack(
            [reference.rotated(x[b], cos, sin, range(n, n + 37), interleaved) for b, n in enumerate(starts)]
        )
        assert out.is_contiguous()
        assert_close(out, want)
        reference.assert_same_gradients(out, want, [x])


@pytest.mark.parametrize("interleaved", [False, True])
def test_packed_tokens_rotate_in_place_and_nothing_else_changes(target, interleaved):
    lengths, (cos, sin) = [0, 5, 0, 0, 70, 1], tables(70, 8, target.dtype, target.device)
    whole = target.randn(1, 80, 3, 2, 32)
    want, version = whole.double(), whole._version
    places = [place for length in lengths for place in range(length)]
    want[0, :76, 1] = reference.rotated(whole[0, :76, 1], cos, -sin, places, interleaved)
    rotary.rotate_in_place(
        RotaryInputs(whole[:, :, 1], cos, sin, None, offsets(lengths, target.device)), interleaved, True
    )
    assert_close(whole, want)
    assert whole._version > version


def random_append(target, seed):
    """The inputs, the two options, and what the caches, the lengths and the query must become."""
    rng = random.Random(seed)
    is_paged, is_packed, has_tables, has_positions, interleaved, advances = (rng.random() < 0.6 for _ in range(6))
    count, room, value_dim, index = 5, 12, 16, torch.int32 if target.device == "cuda" or seed % 2 else torch.int64
    lengths = [rng.choice([-1, 0, 3, 8, 9]) for _ in range(count)]
    news, asks = ([rng.randrange(4) for _ in range(count)] if is_packed else [size] * count for size in (3, 2))
    size = rng.choice([1, 4]) if is_paged else room
    pages = rng.sample(range(70), count * room // size) if is_paged else list(range(count))
    table = [pages[b * room // size : (b + 1) * room // size] for b in range(count)]
    for row, length, new in zip(table, lengths, news, strict=True):  # Entries that are not written may hold anything.
        row[:] = [page if length >= 0 and at * size < length + new else -1 for at, page in enumerate(row)]
    caches = target.randn(70, size, 2, 32 + value_dim).split([32, value_dim], -1)
    key, value, query = (
        target.randn(*((1, sum(sizes) + 2) if is_packed else (count, sizes[0])), heads, dim)
        for sizes, heads, dim in ((news, 2, 32), (news, 2, value_dim), (asks, 4, 32))
    )
    cos, sin = tables(30, 8, target.dtype, target.device)
    positions = [rng.randrange(20) for _ in range(count)] if has_positions else lengths
    want_keys, want_values, want_query = caches[0].double(), caches[1].double(), query.double()
    for b, length in enumerate(lengths):
        if length < 0:
            continue
        for t in range(news[b]):
            source, slot = (0, sum(news[:b]) + t) if is_packed else (b, t), length + t
            turned = reference.rotated(key[source][None], cos, sin, [positions[b] + t], interleaved)[0]
            want_keys[table[b][slot // size], slot % size] = turned if has_tables else key[source]
            want_values[table[b][slot // size], slot % size] = value[source]
        for t in range(asks[b]):
            source = (0, sum(asks[:b]) + t) if is_packed else (b, t)
            want_query[source] = reference.rotated(
                query[source][None], cos, sin, [positions[b] + t * advances], interleaved
            )[0]
    new_offsets, query_offsets = (
        offsets(each, target.device).to(index) if is_packed else None for each in (news, asks)
    )
    paging = integers(table, target, index) if is_paged else None
    inputs = AppendInputs(*caches, key, value, integers(lengths, target, index), paging, new_offsets)
    if has_tables:
        given = integers(positions, target, index) if has_positions else None
        inputs = inputs._replace(cos=cos, sin=sin, query=query, query_offsets=query_offsets, positions=given)
    totals = [0 if length < 0 else length + new for length, new in zip(lengths, news, strict=True)]
    return inputs, (interleaved, advances), (want_keys, want_values, totals, want_query if has_tables else None)


def test_appending(target):
    for seed in range(60 if target.backend == "eager" else 10):
        inputs, options, (keys, values, totals, query) = random_append(target, seed)
        given = [None if each is None else each.clone() for each in inputs[2:]]
        lengths, rotated = rotary.append(inputs, *options)
        assert_close(inputs.key_cache, keys)
        assert torch.equal(inputs.value_cache.double(), values)
        assert (lengths.tolist(), lengths.dtype) == (totals, torch.int32)
        assert rotated is None if query is None else assert_close(rotated, query) is None
        assert all(old is None or torch.equal(old, new) for old, new in zip(given, inputs[2:], strict=True))


def small_append(target=None, **changes):
    device, dtype = ("cpu", torch.float32) if target is None else target[1:]
    with torch.device(device):
        caches, new = torch.zeros(2, 3, 4, 1, 16, dtype=dtype), torch.ones(3, 2, 1, 1, 16, dtype=dtype)
        indices = torch.tensor([3, 4], dtype=torch.int32), torch.tensor([[0, -1], [1, 2]], dtype=torch.int32)
        return AppendInputs(*caches, *new[:2], *indices, None, *tables(8, 8, dtype, device), new[2])._replace(**changes)


def test_no_new_tokens_or_sequences(target):
    inputs = small_append(target)
    lengths, _ = rotary.append(inputs._replace(key=inputs.key[:, :0], value=inputs.value[:, :0]), False, True)
    assert lengths.tolist() == [3, 4]
    empty = {name: getattr(inputs, name)[:0] for name in ("key", "value", "cache_lengths", "page_table", "query")}
    assert rotary.append(inputs._replace(**empty), False, True)[1].shape == (0, 1, 1, 16)
    assert rotary.rotate(RotaryInputs(inputs.key[:, :0], inputs.cos, inputs.sin), False).shape == (2, 0, 1, 16)
    assert not inputs.key_cache.any()


BAD_VALUES = {
    "a full cache": ({"cache_lengths": torch.tensor([3, 8])}, "8 slots"),
    "a page that does not exist": ({"page_table": torch.tensor([[0, 0], [1, 3]])}, "page_table's entries in use"),
    "a negative page": ({"page_table": torch.tensor([[0, 0], [1, -1]])}, "got -1"),
    "a position past the tables": ({"positions": torch.tensor([0, 8])}, "tables of 8 rows"),
}
BAD_TENSORS = {
    "heads": ({"key": torch.ones(2, 1, 2, 16)}, r"key must have shape \(2, 1, 1, 16\)"),
    "dtype": ({"value": torch.ones(2, 1, 1, 16).half()}, "value must be torch.float32"),
    "lengths": ({"cache_lengths": torch.tensor([3])}, "cache_lengths must be"),
    "float lengths": ({"cache_lengths": torch.ones(2)}, "cache_lengths must be torch.int32"),
    "pairs": ({"cos": torch.ones(8, 9), "sin": torch.ones(8, 9)}, "1 to 8 pairs"),
    "one table": ({"sin": None}, "sin must be a tensor"),
    "expanded": ({"value_cache": torch.zeros(16).expand(3, 4, 1, 16)}, "value_cache is written to"),
    "device": ({"key": torch.ones(2, 1, 1, 16, device="meta")}, "key must be on"),
}


@pytest.mark.parametrize("name", BAD_VALUES | BAD_TENSORS)
def test_bad_input_writes_nothing(name):
    changes, message = (BAD_VALUES | BAD_TENSORS)[name]
    inputs = small_append(**changes)
    with pytest.raises((ValueError, TypeError), match=message):
        rotary.append(inputs, False, True)
    assert not inputs.key_cache.any()


@pytest.mark.interpreter
@pytest.mark.parametrize("name", BAD_VALUES)
def test_the_kernel_asserts_on_bad_values(name, serve_by, monkeypatch):
    """The interpreter skips assertions, so their conditions are collected here."""
    import triton.language as tl

    failed = []
    monkeypatch.setattr(tl, "device_assert", lambda holds, message: failed.append(not holds.handle.data.all()))
    serve_by("portable", rotary.KERNELS)
    rotary.append(small_append(), False, True)
    assert failed
    assert not any(failed)
    rotary.append(small_append(**BAD_VALUES[name][0]), False, True)
    assert any(failed)


@pytest.mark.parametrize("bounds", [[1, 2], [0, 3, 2], [0, 5]])
def test_bad_offsets(bounds):
    with pytest.raises(ValueError, match="offsets must rise from 0 to at most the 4 tokens"):
        rotary.rotate(RotaryInputs(torch.ones(1, 4, 1, 16), *tables(8, 8), None, torch.tensor(bounds)), False)


def test_the_operators():
    inputs = small_append()
    torch.library.opcheck(
        torch.ops.foveal.append_to_cache, (*[x if x is None else x.clone() for x in inputs], False, True)
    )
    x = torch.randn(2, 3, 1, 16, requires_grad=True)
    torch.library.opcheck(torch.ops.foveal.rotary_embedding, (x, inputs.cos, inputs.sin, None, None, True, False))


def test_higher_and_forward_derivatives():
    x, (cos, sin) = torch.randn(1, 2, 1, 4, dtype=torch.float64, requires_grad=True), tables(2, 2, torch.float64)

    def function(x):
        return rotary.rotate(RotaryInputs(x, 2 * cos, 2 * sin), False)

    assert torch.autograd.gradcheck(function, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, x)


@pytest.mark.gpu
def test_a_captured_append_reads_the_lengths_at_each_replay():
    inputs = small_append(on("portable", "cuda", "bfloat16").values[0])
    rotary.append(inputs, False, True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        lengths, _ = rotary.append(inputs, False, True)
    inputs.value_cache.zero_()
    inputs.cache_lengths.copy_(torch.tensor([-1, 6]))
    graph.replay()
    assert (lengths.tolist(), inputs.value_cache[..., 0, 0].nonzero().tolist()) == ([0, 7], [[2, 2]])


_COMPILING = """
import sys, torch
from foveal._core.kernels.rotation import AppendInputs, RotaryInputs
from foveal._core.ops import rotary
from tests.support.pretend import compiling_for

dtype, interleaved = getattr(torch, sys.argv[2]), sys.argv[3] == "True"
x, table, bounds = torch.zeros(1, 8, 2, 128, dtype=dtype), torch.zeros(8, 32).bfloat16(), torch.tensor([0, 8]).int()
with compiling_for(sys.argv[1]) as kernels:
    rotary.rotate_in_place(RotaryInputs(x, table, table, bounds[:1], bounds), interleaved)
    inputs = AppendInputs(x, x, x, x, bounds[:1], bounds[None], bounds, table, table, x, bounds)
    rotary.append(inputs, interleaved, True)
    rotary.append(AppendInputs(x, x, x, x, bounds[:1]), False, True)
for compiled, _ in kernels.values():
    print(compiled.name, "amdgcn" in compiled.asm or "st.global.v" in compiled.asm["ptx"])
"""


@pytest.mark.thorough
@pytest.mark.parametrize(
    "case", ["sm_90 bfloat16 True", "sm_80 float16 False", "sm_90 float8_e4m3fn False", "gfx942 bfloat16 True"]
)
def test_the_kernels_compile_and_store_vectors(case, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    lines = subprocess.check_output([sys.executable, "-c", _COMPILING, *case.split()], cwd=ROOT, text=True)
    assert lines.split() == list(itertools.chain(["rotate_kernel", "True"], ["append_kernel", "True"] * 2))
