"""In deterministic mode, a sequence's output has the same bits in any batch and under any paging."""

import itertools

import pytest
import torch
from torch.nn.functional import pad

import foveal
from foveal import Alibi, Blocks, Causal, Lengths, Mask, Neighborhood, Packed, Predicate, Prefix, Window
from tests.support.pages import paged
from tests.support.reference import compare
from tests.support.score_options import check, slow_in_the_interpreter
from tests.support.targets import on

pytestmark = pytest.mark.usefixtures("deterministic")
GPUS = on("portable", "cuda", "bfloat16"), on("hopper", "cuda", "bfloat16")


def _ints(target, numbers):
    return torch.tensor(list(numbers), device=target.device)


def _padded(tensors, length):
    return torch.cat([pad(each, (0, 0, 0, 0, 0, length - each.shape[1])) for each in tensors])


PATTERNS = {"causal": Causal("end"), "window": Window(150, 0, "end"), "planned": Window(150, 0, "end") | Prefix(70)}


@pytest.mark.parametrize("band", PATTERNS.values(), ids=PATTERNS)
@pytest.mark.parametrize(("queries", "keys"), [(1, 600), (70, 270), (300, 4000)])
@pytest.mark.parametrize("target", [on("portable", "cpu", "float16"), *GPUS])
def test_a_sequence_alone_padded_packed_and_paged(target, queries, keys, band, request):
    if target.is_interpreted and queries > 100:
        pytest.skip("too slow in Triton's interpreter")
    slow_in_the_interpreter(target, request, band is PATTERNS["planned"])
    sizes = [(3, 5), (queries, keys), *[(1, 2)] * (0 if target.is_interpreted else 50), (queries + 9, keys + 1)]
    heads = 2 if target.is_interpreted else 8
    batch = [target.inputs((q,), (k,), batch=1, heads=heads, kv_heads=heads // 2, dim=64) for q, k in sizes]
    (query_lengths, key_lengths), (qs, ks, vs) = zip(*sizes, strict=True), zip(*batch, strict=True)

    def attend(*arguments, **options):
        return foveal.attention(*arguments, backend=target.backend, **options)

    alone = attend(*batch[1], band)[0]
    lengths = Lengths(_ints(target, key_lengths), _ints(target, query_lengths))
    query, key, value = _padded(qs, queries + 9), _padded(ks, keys + 1), _padded(vs, keys + 1)
    assert torch.equal(attend(query, key, value, lengths & band)[1, :queries], alone)
    offsets = (_ints(target, itertools.accumulate(each, initial=0)) for each in (query_lengths, key_lengths))
    packed = attend(*(torch.cat(each, 1) for each in (qs, ks, vs)), Packed(*offsets) & band)
    assert torch.equal(packed[0, 3 : 3 + queries], alone)
    starts = _ints(target, [7 * (n % 3) for n in range(len(sizes))])
    shifted = Lengths(lengths.key_lengths, lengths.query_lengths, key_starts=starts, query_starts=starts)
    moved = (
        _padded([pad(t, (0, 0, 0, 0, n, 0)) for t, n in zip(each, starts.tolist(), strict=True)], queries + keys + 30)
        for each in (qs, ks, vs)
    )
    assert torch.equal(attend(*moved, shifted & band)[1, 7 : 7 + queries], alone)
    for page_size in 3, 256:
        key_pool, value_pool, table, *_ = paged(key, value, lengths, page_size)
        assert torch.equal(attend(query, key_pool, value_pool, lengths & band, page_table=table)[1, :queries], alone)


@pytest.mark.thorough
@pytest.mark.parametrize("target", [on("portable", "cpu", "float16"), *GPUS])
def test_a_padded_sequence_under_a_predicate(target):
    """Alone, its first box of keys is full and the later ones masked. Beside padded queries, all are masked."""
    inputs, pattern = target.inputs((50,), (400,), batch=1, heads=1, dim=64), Predicate(lambda b, h, i, j: j < 300 + i)
    query, key, value = (_padded([t, t[:, :7]], n) for t, n in zip(inputs, (200, 450, 450), strict=True))
    lengths = Lengths(_ints(target, [400, 7]), _ints(target, [50, 7]))
    padded = foveal.attention(query, key, value, lengths & pattern, backend=target.backend)
    assert torch.equal(padded[:1, :50], foveal.attention(*inputs, pattern, backend=target.backend))


def _numbered(name, target, sizes, firsts, shape):
    """Options that read tokens' numbers, and mean the same to the sequence of `sizes` wherever its `firsts` lie."""
    generator, (row, column) = torch.Generator().manual_seed(0), firsts
    own = torch.randn(2, *sizes, generator=generator).to(target.device)
    table = torch.randn(2, *shape, device=target.device)
    table[:, row : row + sizes[0], column : column + sizes[1]] = own
    planned = Window(150, 0, "end") | Prefix(70)
    if name == "Blocks":  # Blocks of 5 by 3 tokens, so the sequence must start on one.
        layout = torch.rand(2, -(-shape[0] // 5), -(-shape[1] // 3), device=target.device) < 0.5
        layout[:, row // 5 :, column // 3 :][:, : sizes[0] // 5, : sizes[1] // 3] = own[:, ::5, ::3] > 0
        return Blocks(layout, 5, key_block_shape=3), {}
    firsts = _ints(target, firsts)
    return {
        "Mask": (Mask(table > 0), {}),
        "Predicate": (Predicate(lambda b, h, i, j: j - firsts[1] < 3 * (i - firsts[0]) + 40), {}),
        "bias": (
            planned,
            {"bias": (table.to(target.dtype), Alibi(torch.full((2,), 0.02, device=target.device), "end"))},
        ),
        "score_mod": (planned, {"score_mod": lambda s, b, h, i, j: s * table[h, i, j]}),
    }[name]


@pytest.mark.parametrize("name", ["Mask", "Blocks", "Predicate", "bias", "score_mod"])
@pytest.mark.parametrize("kind", ["Packed", "Lengths"])
@pytest.mark.parametrize("target", [on("eager", "cpu", "float32"), on("portable", "cpu", "float16"), *GPUS])
def test_a_moved_sequence_with_options_that_read_token_numbers(target, kind, name, request):
    slow_in_the_interpreter(target, request, (kind, name) != ("Packed", "score_mod"))
    sizes, results = (70, 270), []
    sequence = target.inputs(sizes[:1], sizes[1:], batch=1, dim=64)
    for firsts in (0, 0), (15, 39):
        ends = [first + size for first, size in zip(firsts, sizes, strict=True)]
        shape = [end + first for end, first in zip(ends, firsts, strict=True)]
        inputs = target.inputs(shape[:1], shape[1:], batch=1, dim=64)
        for tensor, own, side in zip(inputs, sequence, (0, 1, 1), strict=True):
            tensor[:, firsts[side] : ends[side]] = own
        if kind == "Packed":
            sequences = Packed(*(_ints(target, [0, *each]) for each in zip(firsts, ends, shape, strict=True)))
        else:
            lengths, starts = _ints(target, sizes)[:, None], _ints(target, firsts)[:, None]
            sequences = Lengths(lengths[1], lengths[0], query_starts=starts[0], key_starts=starts[1])
        pattern, options = _numbered(name, target, sizes, firsts, shape)
        out = foveal.attention(*inputs, sequences & pattern, backend=target.backend, **options)
        if any(firsts):
            compare(inputs, sequences & pattern, backend=target.backend, **options)
        results.append(out[0, firsts[0] : ends[0]])
    assert torch.equal(*results)


@pytest.mark.parametrize("case", ["listed", "boxes", "bias", "predicate"])
@pytest.mark.parametrize("target", [on("portable", "cpu", "float16"), *GPUS])
def test_realigned_sequences_read_grids_and_biases_by_their_old_numbers(target, case, request):
    """Against float64, with gradients. Blocks are large enough to settle boxes, and several sequences share one."""
    slow_in_the_interpreter(target, request, case != "listed")
    tokens, packed = ((18, 20) if case == "boxes" else (360,)), Packed(_ints(target, [0, 3, 3, 50, 355]))
    pattern = {
        "listed": lambda: Blocks.from_indices(_ints(target, [0, 1, 2])[:, None], 160),
        "boxes": lambda: Blocks(torch.rand(6, 6, device=target.device) < 0.6, (8, 16)),
        "bias": lambda: Window(150, 0) | Prefix(2),
        "predicate": lambda: Predicate(lambda b, h, i, j: i // 128 >= j // 128),
    }[case]()
    inputs = target.inputs(tokens, batch=1, heads=1 if target.is_interpreted else 2, dim=64)
    check(target, inputs, packed & pattern, "tensor alibi extras" * (case == "bias"))


@pytest.mark.parametrize("kind", ["Packed", pytest.param("Lengths", marks=pytest.mark.thorough)])
def test_realigned_sequences_with_other_options(portable, kind):
    """Some are empty on one side, and the last tokens are padding."""
    queries, keys = _ints(portable, [0, 5, 5, 5, 27]), _ints(portable, [0, 3, 9, 9, 40])
    sequences = (
        Packed(queries, keys) if kind == "Packed" else Lengths(keys[-1:] - 9, queries[-1:], key_starts=keys[1:2])
    )
    inputs = portable.inputs((30,), (44,), batch=1, heads=1)
    check(portable, inputs, sequences & (Window(4, 0, "end") | Prefix(2)), "softcap sink extras")


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["decoding", "small-window"])
def test_the_first_of_a_large_batch(case):
    shapes = {"decoding": [(32, 1, 32, 128), *[(32, 4096, 8, 128)] * 2], "small-window": [(64, 56, 56, 4, 32)] * 3}
    inputs = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes[case]]
    pattern = Neighborhood(7) if case == "small-window" else None
    assert torch.equal(foveal.attention(*inputs, pattern)[:1], foveal.attention(*(t[:1] for t in inputs), pattern))
