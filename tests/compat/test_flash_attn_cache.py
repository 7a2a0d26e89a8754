"""The FlashAttention drop-in's calls on a KV cache."""

import math
import random

import pytest
import torch

from tests.compat.test_flash_attn import as_two, assert_same_lse, parameters, random_options, spelled, three, two
from tests.support import flash_reference as reference
from tests.support.flash_reference import assert_close, offsets, rotated, tables

__all__ = ["three", "two"]  # Fixtures.
ROOM, COUNT, DIM = 24, 3, 64


class Cache:
    """Each sequence's slots, scattered over a cache in one of FlashAttention's ways. All else is NaN."""

    def __init__(self, target, rng, lengths, is_paged, is_indexed):
        size = rng.choice([1, 4]) if is_paged else ROOM
        per_row, rows = ROOM // size, rng.sample(range(5), COUNT) if is_indexed else list(range(COUNT))
        table = torch.tensor(rng.sample(range(5 * per_row), 5 * per_row) if is_paged else range(5)).view(5, -1)
        self.where = [(table[row].repeat_interleave(size), torch.arange(ROOM) % size) for row in rows]
        self.keys, self.values = torch.full((2, 5 * per_row, size, 2, DIM), math.nan).to(target.device, target.dtype)
        for b, length in enumerate(lengths):
            self.write(b, 0, *target.randn(2, length, 2, DIM))
        self.table = (table if is_indexed else table[:COUNT]).int().to(target.device) if is_paged else None
        self.index = torch.tensor(rows).int().to(target.device) if is_indexed else None

    def slots(self, b, start, end):
        return tuple(each[start:end] for each in self.where[b])

    def write(self, b, start, keys, values):
        at = self.slots(b, start, start + len(keys))
        self.keys[at], self.values[at] = keys.to(self.keys.dtype), values


def check_a_random_call(generation, target, seed, is_three, is_paged):
    rng, device = random.Random(seed), target.device
    appends, rotates, is_padded, is_indexed, interleaved = (rng.random() < p for p in (0.75, 0.6, 0.3, 0.3, 0.5))
    is_packed, packs_new, has_positions = (is_paged and is_three and rng.random() < 0.4 for _ in range(3))
    is_indexed, is_paged = is_indexed and is_paged, is_paged and not (is_indexed and rng.random() < 0.5)
    lengths, options = [rng.randrange(20) for _ in range(COUNT)], random_options(rng, device)
    options |= {"chunk": rng.choice([0, 0, 0, 5])} if is_three and device == "cpu" else {}
    rows = [rng.randrange(4) for _ in range(COUNT)] if is_packed else [rng.choice([1, 3])] * COUNT
    news = [rng.randrange(4) for _ in range(COUNT)] if packs_new else [rng.choice([1, 2])] * COUNT
    padding = [rng.randint(0, length) * is_padded for length in lengths]
    positions = [rng.randrange(20) for _ in range(COUNT)] if has_positions else lengths
    cache, (cos, sin) = Cache(target, rng, lengths, is_paged, is_indexed), tables(ROOM, 16, target.dtype, device)
    q, (k, v) = target.randn(sum(rows), 4, DIM), target.randn(2, sum(news), 2, DIM)

    def integers(values):
        return offsets(values, device).diff()

    call = spelled(options) | {"cache_seqlens": integers(lengths), "cache_batch_idx": cache.index}
    call |= {
        "page_table" if is_three else "block_table": cache.table,
        "cache_leftpad": integers(padding) if is_padded else None,
    }
    call |= {"cu_seqlens_q": offsets(rows, device), "max_seqlen_q": 3} if is_packed else {}
    if appends:
        call |= {"k": k, "v": v, "cu_seqlens_k_new": offsets(news, device)} if packs_new else {}
        call |= {} if packs_new else {"k": k.unflatten(0, (COUNT, -1)), "v": v.unflatten(0, (COUNT, -1))}
        call |= {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved} if rotates else {}
        call |= {"rotary_seqlens": integers(positions)} if has_positions else {}
    caches, given = (cache.keys.clone(), cache.values.clone()), q if is_packed else q.unflatten(0, (COUNT, -1))
    out, lse, *scratch = generation.flash_attn_with_kvcache(given, *caches, **call, return_softmax_lse=True)

    queries, seen = list(q.split(rows)), []
    advances = options["causal"] or options["window"] != (-1, -1) or bool(options.get("chunk"))
    for b, (keys, values) in enumerate(zip(k.split(news), v.split(news), strict=True)):
        if appends and rotates:
            keys = rotated(keys, cos, sin, range(positions[b], positions[b] + news[b]), interleaved)
            places = [positions[b] + i * advances for i in range(rows[b])]
            queries[b] = rotated(queries[b], cos, sin, places, interleaved).to(q.dtype)
        if appends:
            cache.write(b, lengths[b], keys, values)
        seen.append(cache.slots(b, padding[b], lengths[b] + news[b] * appends))
    for got, want in zip(caches, (cache.keys, cache.values), strict=True):
        assert_close(got.nan_to_num(9), want.nan_to_num(9))
    want, want_lse = reference.packed(queries, *([each[at] for at in seen] for each in caches), **options)
    want_lse = want_lse if is_packed else want_lse.unflatten(1, (COUNT, -1)).transpose(0, 1)
    assert_close(out.view(want.shape), want)
    assert_same_lse(lse, want_lse if is_three else as_two(want_lse))
    assert len(scratch) == 2 * is_three


@pytest.mark.parametrize("is_paged", [False, True], ids=["rows", "pages"])
@pytest.mark.parametrize("generation", ["two", "three"])
def test_random_calls(request, native, generation, is_paged):
    for seed in range(40 if native.device == "cpu" else 5):
        check_a_random_call(request.getfixturevalue(generation), native, seed, generation == "three", is_paged)


def test_signatures(two, three):
    start = "q k_cache v_cache k=None v=None"
    cache = "rotary_cos=None rotary_sin=None cache_seqlens=None cache_batch_idx=None cache_leftpad=None"
    band = "softmax_scale=None causal=False window_size=(-1, -1)"
    assert parameters(two.flash_attn_with_kvcache) == (
        f"{start} {cache} block_table=None {band} softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0 "
        "return_softmax_lse=False"
    )
    assert parameters(three.flash_attn_with_kvcache) == (
        f"{start} qv=None {cache} page_table=None cu_seqlens_q=None cu_seqlens_k_new=None max_seqlen_q=None "
        f"rotary_seqlens=None q_descale=None k_descale=None v_descale=None {band} attention_chunk=0 softcap=0.0 "
        "rotary_interleaved=True scheduler_metadata=None num_splits=0 pack_gqa=None sm_margin=0 "
        "return_softmax_lse=False"
    )


def test_a_length_for_all_or_none_and_slopes(two):
    (q, k, v), (keys, values) = torch.randn(3, 2, 2, 2, 8, requires_grad=True), torch.randn(2, 3, 7, 2, 8)
    assert_close(two.flash_attn_with_kvcache(q, keys, values), reference.batched(q, keys, values)[0])
    options = {"cache_seqlens": 3, "causal": True, "alibi_slopes": (slopes := torch.rand(2, 2))}
    out, lse = two.flash_attn_with_kvcache(q, keys, values, k, v, **options, return_softmax_lse=True)
    want, want_lse = reference.batched(q, keys[:, :5], values[:, :5], causal=True, slopes=slopes)
    assert torch.equal(keys[:2, 3:5], k)
    assert not out.requires_grad
    assert not keys.requires_grad
    assert_close(out, want)
    assert_same_lse(lse, want_lse + slopes[..., None] * torch.tensor([3, 4]))


def test_pages_under_packed_queries(two, native):
    rows, columns, rng = [3, 0, 1], [9, 4, 17], random.Random(0)
    cache, q = Cache(native, rng, columns, True, False), native.randn(4, 4, DIM)
    seen = [[each[cache.slots(b, 0, n)] for b, n in enumerate(columns)] for each in (cache.keys, cache.values)]
    arguments = q, cache.keys, cache.values, offsets(rows, native.device), offsets(columns, native.device), 3, 17
    for slopes in None, torch.rand(3, 4, device=native.device):
        out = two.flash_attn_varlen_func(*arguments, causal=True, alibi_slopes=slopes, block_table=cache.table)
        assert_close(out, reference.packed(q.split(rows), *seen, causal=True, slopes=slopes)[0])

    q, bounds = native.randn(30, 4, DIM).requires_grad_(), arguments[4]
    out = two.flash_attn_varlen_func(q, *arguments[1:3], bounds, bounds, 17, 17, causal=True, block_table=cache.table)
    assert_close(out, reference.packed(q.split(columns), *seen, causal=True)[0])
    with pytest.raises(NotImplementedError, match="no backward with a block_table"):
        out.sum().backward()


def decoding_step(target):
    """As continuous batching pads it: overlapping caches, and an idle row whose table is -1."""
    pool, (q, k, v) = target.randn(7, 4, 2, DIM), target.randn(3, 2, 1, 2, DIM)
    indices = torch.tensor([5, -1]), torch.tensor([[4, 0, -1], [-1, -1, -1]])
    return pool, (q, pool[:-1], pool[1:], k, v), *(each.int().to(target.device) for each in indices)


def test_an_idle_row_writes_nothing(two, native):
    pool, inputs, lengths, table = decoding_step(native)
    want = pool.clone()
    want[0, 1], want[1, 1] = inputs[3][0, 0], inputs[4][0, 0]
    out = two.flash_attn_with_kvcache(*inputs, cache_seqlens=lengths, block_table=table)
    assert torch.equal(pool, want)
    assert_close(out[0], reference.attend(inputs[0][0], *(each[[4, 0]].flatten(0, 1)[:6] for each in inputs[1:3]))[0])
    assert not out[1].any()
    assert not two.flash_attn_with_kvcache(*inputs[:3], cache_seqlens=lengths, block_table=table)[1].any()


@pytest.mark.gpu
def test_a_captured_step(two, gpu):
    pool, inputs, lengths, table = decoding_step(gpu)
    cos, sin = tables(12, 16, gpu.dtype, "cuda")

    def step():
        return two.flash_attn_with_kvcache(*inputs, cos, sin, lengths, block_table=table, causal=True)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step()
    lengths.copy_(torch.tensor([-1, 2]))
    table[1, 0], before = 2, pool.clone()
    want, after = step(), pool.clone()
    pool.copy_(before)
    graph.replay()
    assert torch.equal(out, want)
    assert torch.equal(pool, after)


def test_a_compiled_step(two):
    def step(caches, x, lengths):
        return two.flash_attn_with_kvcache(x, *caches, x, x, *rotary, lengths, causal=True)

    rotary, x, lengths = tables(8, 4), torch.randn(2, 1, 2, 8), offsets([3, 7]).diff()
    ours = [torch.randn(2, 8, 2, 8) for _ in range(2)]
    theirs = [each.clone() for each in ours]
    out = torch.compile(step, fullgraph=True, backend="aot_eager")(ours, x, lengths)
    torch.testing.assert_close((out, ours), (step(theirs, x, lengths), theirs))


def test_the_private_forward_of_three_appends(three):
    (q, k, v), (keys, values) = torch.randn(3, 1, 2, 2, 8), torch.randn(2, 3, 7, 2, 8)
    rows = {"seqused_k": offsets([4]).diff(), "kv_batch_idx": offsets([2]).diff()}
    out = three._flash_attn_forward(q, keys, values, k, v, **rows)[0]
    assert torch.equal(values[2:, 4:6], v)
    assert_close(out, reference.batched(q, keys[2:, :6], values[2:, :6])[0])


def test_a_latent_cache_and_a_float8_one(three):
    q, qv, latent = torch.randn(2, 1, 4, 16), torch.randn(2, 1, 4, 32), torch.randn(2, 9, 1, 48)
    lengths, (v, k) = offsets([8, 2]).diff(), torch.randn(2, 1, 1, 48).split([32, 16], -1)
    values, keys = latent.split([32, 16], -1)
    metadata = three.get_scheduler_metadata(2, 1, 9, 4, 1, 16, lengths)
    out = three.flash_attn_with_kvcache(q, keys, values, k, v, qv, cache_seqlens=lengths, scheduler_metadata=metadata)
    assert torch.equal(keys[1, 2], k[1, 0])
    assert_close(out, reference.batched(q, [keys[0], keys[1, :3]], [values[0], values[1, :3]], qv=qv)[0])

    q, keys, values, k, v = (x.to(torch.float8_e4m3fn) for x in (q, keys, values, -k, -v))
    out = three.flash_attn_with_kvcache(q, keys, values, k, v, cache_seqlens=lengths, v_descale=torch.full((2, 1), 0.5))
    assert torch.equal(values[1, 2].float(), v[1, 0].float())
    assert_close(out, reference.batched(q, [keys[0], keys[1, :3]], [values[0], values[1, :3]])[0] / 2)


NEW = torch.ones(2, 1, 2, 8)
BAD = {
    "all of k, v and cache_seqlens": {"k": NEW, "v": NEW},
    "one of them is None": {"k": NEW, "cache_seqlens": 0},
    "need k and v": {"rotary_cos": torch.ones(4, 4), "rotary_sin": torch.ones(4, 4)},
    "cache_seqlens plus the new tokens, in a cache of 4 slots": {"k": NEW, "v": NEW, "cache_seqlens": 4},
    "cache_seqlens or seqused_k. must be .batch": {"cache_seqlens": torch.zeros(3).int()},
    "cache_batch_idx must have shape": {"cache_batch_idx": torch.zeros(1).int()},
    "k must have shape": {"k": NEW[..., :4], "v": NEW, "cache_seqlens": 0},
    "rotary_sin must be a tensor": {"k": NEW, "v": NEW, "cache_seqlens": 0, "rotary_cos": torch.ones(4, 4)},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_writes_nothing(two, message):
    caches = torch.zeros(2, 2, 4, 2, 8)
    with pytest.raises(RuntimeError, match=message):
        two.flash_attn_with_kvcache(NEW, *caches, **BAD[message])
    assert not caches.any()
