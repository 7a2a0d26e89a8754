"""Documents, padding, prefixes, blocks, masks and predicates, alone and combined."""

import math

import pytest
import torch

import foveal
from foveal import Blocks, Causal, Lengths, Mask, Neighborhood, Packed, Predicate, Prefix, Window
from tests.support.mask_cases import CUBE, TOKENS, VIDEO, Data, inputs_for
from tests.support.reference import unpadded
from tests.support.score_options import EVERYTHING, check, skip_the_interpreter

N = TOKENS
DOCUMENTS = 0, 1, 64, 64, 200, 301
"""One token, an end on a box's edge, an empty document, one that spans boxes, and padding."""
NEAR = Neighborhood((3, 5, 4))
DILATED = Neighborhood((3, 4, 3), stride=(1, 2, 1), dilation=(2, 1, 3), causal=(True, False, False))


@pytest.fixture
def data(target):
    return Data(target.device)


def _poisoned(inputs, pattern):
    """With NaN in the padding of a `Lengths`."""
    rows, columns = unpadded(pattern, *inputs[:2])
    for tensor, real in zip(inputs, (rows, columns, columns), strict=True):
        tensor.flatten(1, -3)[~real] = math.nan
    return inputs


def _same_group(data):
    groups = torch.randint(3, (2, N)).to(data.device)
    return Predicate(lambda b, h, i, j: groups[b, i] == groups[b, j])


SEQUENCES = {
    "prefix": lambda d: Prefix(70),
    "prefix-of-nothing": lambda d: Prefix(0),
    "prefix-past-the-end": lambda d: Prefix(2**40),
    "prefix-lm": lambda d: Causal() | Prefix(150),
    "sinks-and-window": lambda d: Causal() & (Window(40, None) | Prefix(4)),
    "overlapping-windows": lambda d: Window(140, 3) | Window(5, 140),
    "window-and-causal": lambda d: Window(50, 50) & Causal(),
    "dilated-or-window": lambda d: Neighborhood(9, dilation=7) | Window(3, 3),
    "lengths": lambda d: d.lengths(N, 130),
    "lengths-of-0-and-1": lambda d: d.lengths(0, 1),
    "query-lengths": lambda d: Lengths(d.ints(128, 257), d.ints(300, 65)),
    "lengths-and-causal": lambda d: Lengths(d.ints(200, N, dtype=torch.int64)) & Causal(),
    "lengths-and-prefix-lm": lambda d: Lengths(d.ints(90, 300), d.ints(250, 70)) & (Causal("end") | Prefix(20)),
    "strided-lengths": lambda d: Lengths(d.ints(77, -1, 290, -1)[::2], d.ints(200).expand(2)),
    "lengths-in-a-union": lambda d: d.lengths(10, 200) | Window(30, 0, "end"),
    "innermost-numbering": lambda d: d.lengths(300, 250) & (Window(9, 0, "end") | d.lengths(100, 40) & Causal("end")),
    "blocks-and-causal": lambda d: Blocks(d.bools(2, 2, 6, 6), 64) & Causal(),
    "blocks-or-window": lambda d: Blocks.from_indices(d.top(2, 2, 2, 6, 6), 64) | Window(20, 20),
    "blocks-of-two-sizes": lambda d: Blocks(d.bools(3, 3, share=0.7), 128) & Blocks(d.bools(2, 21, 21), 16),
    "mask-and-lengths": lambda d: Mask(d.bools(N, N)) & d.lengths(129, 320),
    "two-masks": lambda d: Mask(d.bools(2, 1, 1, N, share=0.1)) | Mask(d.bools(2, N, 1, share=0.1)),
    "predicate": lambda d: Predicate(lambda b, h, i, j: (j <= i + 100 * b) & (j > i - 60 * (h + 1))),
    "predicate-of-keys": lambda d: Predicate(lambda b, h, i, j: j % 3 == 0),
    "predicate-of-heads": lambda d: Predicate(lambda b, h, i, j: h != b),
    "predicate-with-a-tensor": lambda d: _same_group(d) & Causal(),
    "two-predicates": lambda d: _same_group(d) & Window(99, 0) | Predicate(lambda b, h, i, j: i + j == N - h),
}
PACKED = {
    "alone": lambda d: d.packed(*DOCUMENTS),
    "int64": lambda d: Packed(d.ints(0, 128, 256, N, dtype=torch.int64)),
    "strided": lambda d: Packed(d.ints(0, -1, 100, -1, N)[::2]),
    "one-document": lambda d: d.packed(0, N) & Causal(),
    "only-padding": lambda d: d.packed(0, 0),
    "many-documents": lambda d: d.packed(*sorted([0, *range(0, N, 2), *range(0, N, 3)])) & Causal(),
    "causal": lambda d: d.packed(*DOCUMENTS) & Causal(),
    "window": lambda d: Window(20, 3) & d.packed(*DOCUMENTS),
    "prefix": lambda d: d.packed(*DOCUMENTS) & Prefix(10),
    "prefix-lm": lambda d: d.packed(*DOCUMENTS) & (Causal() | Prefix(30)),
    "nested": lambda d: d.packed(*DOCUMENTS) & (Prefix(2) | Causal() & (Window(9, 9) | Prefix(40))),
    "global-prefix": lambda d: d.packed(*DOCUMENTS) & Causal() | Prefix(30),
    "two-packings": lambda d: d.packed(*DOCUMENTS) & Causal() | d.packed(0, 150, N) & Prefix(5),
    "innermost-numbering": lambda d: d.packed(0, 150, N) & (Prefix(3) | d.packed(*DOCUMENTS) & Prefix(7)),
    "blocks-keep-their-numbers": lambda d: d.packed(*DOCUMENTS) & Blocks(d.bools(2, 21, 21), 16),
    "masks-keep-their-numbers": lambda d: d.packed(*DOCUMENTS) & Mask(d.bools(N, N)),
    "predicates-keep-their-numbers": lambda d: d.packed(*DOCUMENTS) & Predicate(lambda b, h, i, j: (i + 2 * j) % 7 > 2),
}
VIDEOS = {
    "cubes": lambda d: Blocks(d.bools(2, 2, 18, 18, share=0.3), CUBE),
    "top-cubes": lambda d: Blocks.from_indices(d.top(3, 2, 2, 18, 18), CUBE),
    "cubes-and-lengths": lambda d: Blocks(d.bools(18, 18), CUBE) & d.lengths(540, 271),
    "cubes-and-causal": lambda d: Blocks(d.bools(18, 18), CUBE) & Causal(),
    "cubes-or-neighborhood": lambda d: Blocks.from_indices(d.top(1, 1, 2, 18, 18), CUBE) | NEAR,
    "cubes-see-frames": lambda d: Blocks(d.bools(18, 6), CUBE, key_block_shape=90),
    "runs": lambda d: Blocks(d.bools(9, 9), 64),
    "neighborhood-and-lengths": lambda d: NEAR & d.lengths(540, 271),
    "neighborhood-or-prefix": lambda d: NEAR | Prefix(90),
    "neighborhood-and-mask": lambda d: NEAR & Mask(d.bools(2, 1, 1, 540)),
    "dilated-and-lengths": lambda d: DILATED & Lengths(d.ints(400, 540), d.ints(540, 333)),
    "dilated-or-prefix": lambda d: DILATED | Prefix(7),
    "two-neighborhoods": lambda d: NEAR | DILATED,
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_sequences(target, data, name):
    skip_the_interpreter(target)
    check(target, inputs_for(target, heads=2, kv_heads=1), SEQUENCES[name](data))


@pytest.mark.parametrize("name", PACKED)
def test_documents(target, data, name):
    skip_the_interpreter(target)
    check(target, inputs_for(target, batch=1, heads=2, kv_heads=1), PACKED[name](data))


@pytest.mark.parametrize("name", VIDEOS)
def test_videos(target, data, name):
    skip_the_interpreter(target)
    heads = 2 if "cubes" in name else 1
    check(target, inputs_for(target, VIDEO, heads=heads, kv_heads=1), VIDEOS[name](data))


def test_blocks_and_padding_in_less_than_a_box(target, data):
    """Small enough for the interpreter, as is the next."""
    pattern = Blocks.from_indices(data.ints([1, -1], [0, 1])[None, None], 16) & Lengths(data.ints(19), data.ints(18))
    check(target, _poisoned(inputs_for(target, (21,), batch=1, heads=1, kv_heads=1), pattern), pattern)


def test_documents_and_a_predicate_in_less_than_a_box(target, data):
    pattern = data.packed(0, 9, 9, 20) & (Predicate(lambda b, h, i, j: (i + j) % 3 == 0) | Prefix(2))
    check(target, inputs_for(target, (21,), batch=1, heads=1, kv_heads=1), pattern)


@pytest.mark.parametrize("inner", [None, Causal("start"), Causal("end"), Window(30, 2, "end") | Prefix(2)], ids=str)
def test_documents_with_keys_of_their_own(target, data, inner):
    """Some have no queries, some no keys, some more queries than keys, and both sides are padded."""
    skip_the_interpreter(target)
    packed = Packed(data.ints(0, 5, 5, 40, 180, 180, 199), data.ints(0, 140, 170, 170, 200, 200, 330))
    check(target, inputs_for(target, (203,), (N,), batch=1), packed if inner is None else packed & inner)


@pytest.mark.parametrize("inner", [Causal("end"), Causal("start"), Window(64, 0, "end")], ids=str)
@pytest.mark.parametrize("query_lengths", [None, (40, 1, 0, 33)], ids=["whole", "ragged"])
def test_a_cache_takes_a_chunk_of_queries(target, data, inner, query_lengths):
    skip_the_interpreter(target)
    lengths = Lengths(data.ints(N, 129, 40, 17), query_lengths and data.ints(*query_lengths))
    check(target, inputs_for(target, (40,), (N,), batch=4), inner & lengths)


@pytest.mark.parametrize("listed", [False, True], ids=["layout", "indices"])
@pytest.mark.parametrize(
    ("rows", "columns"), [(16, None), (64, None), (128, None), (100, None), (128, 64), (64, 256), (1, 64), (48, 16)]
)
def test_block_sizes(target, data, rows, columns, listed):
    """Each query head of a group has a layout of its own."""
    skip_the_interpreter(target)
    shape = 1, 4, math.ceil(203 / rows), math.ceil(N / (columns or rows))
    if listed:
        pattern = Blocks.from_indices(data.top(shape[-1] // 2, *shape), rows, key_block_shape=columns)
    else:
        pattern = Blocks(data.bools(*shape), rows, key_block_shape=columns)
    check(target, inputs_for(target, (203,), (N,), batch=1), pattern)


def _shape(axes, rows, columns):
    return [{"1": 1, "b": 2, "h": 4, "q": rows, "k": columns}[axis] for axis in axes]


@pytest.mark.parametrize("axes", ["1hqk", "b1qk", "hqk", "qk", "bh1k", "bhq1", "k"])
def test_broadcast_layouts(target, data, axes):
    skip_the_interpreter(target)
    check(target, inputs_for(target, (141,), (203,)), Blocks(data.bools(*_shape(axes, 3, 4)), 64))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_repeated_indices_count_once_and_minus_one_pads(target, data, dtype):
    skip_the_interpreter(target)
    rows = [2, 2, 2, 2], [5, 0, 5, 0], [-1, -1, -1, -1], [-1, 3, -1, 3], [4, 3, 2, 1], [-1, -1, -1, 5]
    indices = data.ints(*rows, dtype=dtype)[None, None]
    got = check(target, inputs_for(target, heads=1, kv_heads=1), Blocks.from_indices(indices, 64))
    assert (got["lse"][:, 128:192] == -math.inf).all()


def test_views_of_layouts_and_indices(target, data):
    skip_the_interpreter(target)
    inputs = inputs_for(target, (141,), (203,))
    check(target, inputs, Blocks(data.bools(4, 6, 4, 2).permute(3, 2, 1, 0)[:, :, ::2], 64))
    check(target, inputs, Blocks.from_indices(data.top(4, 1, 4, 3, 4)[..., 1::2].expand(2, -1, -1, -1), 64))


@pytest.mark.parametrize(
    "axes", [b + h + q + k for b in "b1" for h in "h1" for q in "q1" for k in "k1"] + ["hqk", "qk", "k", ""]
)
def test_broadcast_masks(target, data, axes):
    skip_the_interpreter(target)
    visible = data.bools(*_shape(axes, 70, 141))
    visible.view(-1)[0] = True
    check(target, inputs_for(target, (70,), (141,)), Mask(visible))


VIEWS = {
    "transposed": lambda bools, n: bools(4, n, n).mT,
    "heads-last": lambda bools, n: bools(n, n, 4).permute(2, 0, 1),
    "strided": lambda bools, n: bools(4, 2 * n, 3 * n)[:, ::2, ::3],
    "misaligned": lambda bools, n: bools(n * n + 1)[1:].view(n, n),
    "expanded": lambda bools, n: bools(2, 1, 1, n).expand(2, 4, n, n),
    "overlapping": lambda bools, n: bools(4, 2 * n - 1).unfold(1, n, 1),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views_of_a_mask(target, data, view):
    skip_the_interpreter(target)
    check(target, inputs_for(target, (144,)), Mask(VIEWS[view](data.bools, 144)))


@pytest.mark.parametrize("kind", ["blocks", "mask"])
def test_rows_that_see_nothing_and_keys_that_nobody_sees(target, data, kind):
    """Also rows whose first boxes are hidden, or all but one key."""
    skip_the_interpreter(target)
    layout = data.bools(6, 6, share=0.8)
    layout[2:4], layout[:, :2], layout[:, 4] = False, False, False
    visible = layout.repeat_interleave(64, 0).repeat_interleave(64, 1)[:N, :N].clone()
    visible[5] = torch.arange(N, device=target.device) == N - 1
    got = check(
        target, inputs_for(target, heads=1, kv_heads=1), Blocks(layout, 64) if kind == "blocks" else Mask(visible)
    )
    assert (got["lse"][:, 128:256] == -math.inf).all()
    assert not any(got[name][:, 128:256].any() for name in ("out", "dq"))
    assert not any(got[name][:, :128].any() or got[name][:, 256:320].any() for name in ("dk", "dv"))


@pytest.mark.parametrize(("queries", "keys", "batch"), [(0, 9, 1), (9, 0, 1), (9, 9, 0), (1, 1, 1)])
def test_empty_axes_and_one_token(target, data, queries, keys, batch):
    skip_the_interpreter(target)
    patterns = [
        Lengths(data.ints(*[keys] * batch)) & Causal("end"),
        Mask(data.bools(batch, 4, queries, keys, share=1)),
        Blocks(data.bools(math.ceil(queries / 64), math.ceil(keys / 64), share=1), 64),
        Predicate(lambda b, h, i, j: i >= j),
        *[Packed(data.ints(0, queries), data.ints(0, keys))] * batch,
    ]
    for pattern in patterns:
        check(target, inputs_for(target, (queries,), (keys,), batch=batch), pattern)


def test_no_documents_and_no_listed_blocks(target, data):
    skip_the_interpreter(target)
    for pattern in data.packed(0), Blocks.from_indices(data.top(0, 1, 4, 2, 2), 64):
        assert not check(target, inputs_for(target, (70,), batch=1), pattern)["out"].any()


@pytest.mark.parametrize("name", ["alone", "causal", "union", "blocks", "mask", "options"])
def test_padding_may_hold_nan(target, data, name):
    skip_the_interpreter(target)
    pattern = lengths = Lengths(data.ints(131, 0, 256, 5), data.ints(203, 70, 1, 0))
    others = {
        "causal": Causal("end"),
        "union": Window(9, 0, "end") | Prefix(300),
        "blocks": Blocks(data.bools(4, 6, share=0.8), 64),
        "mask": Mask(data.bools(203, N)),
    }
    if name in others:
        pattern = lengths & others[name]
    inputs = _poisoned(inputs_for(target, (203,), (N,), batch=4, heads=2, kv_heads=1), pattern)
    got = check(target, inputs, pattern, EVERYTHING if name == "options" else "")
    assert not any(result.isnan().any() for result in got.values())


@pytest.mark.parametrize("name", ["cubes-and-lengths", "dilated-and-lengths"])
def test_a_videos_padding_may_hold_nan(target, data, name):
    skip_the_interpreter(target)
    pattern = VIDEOS[name](data)
    check(target, _poisoned(inputs_for(target, VIDEO, heads=1, kv_heads=1), pattern), pattern)


@pytest.mark.parametrize(
    "name", ["prefix-lm", "lengths-and-prefix-lm", "lengths-in-a-union", "blocks-or-window", "mask-and-lengths"]
)
def test_score_options(target, data, name):
    skip_the_interpreter(target)
    check(target, inputs_for(target, heads=2, kv_heads=1), SEQUENCES[name](data), EVERYTHING)


@pytest.mark.parametrize("inner", [None, Causal("end")], ids=str)
def test_score_options_within_documents(target, data, inner):
    """Alibi counts within each, and queries past the last see no extra tokens, unlike those without keys."""
    skip_the_interpreter(target)
    packed = Packed(data.ints(0, 5, 40, 180, 190), data.ints(0, 140, 140, 200, 330))
    inputs = inputs_for(target, (203,), (N,), batch=1)
    got = check(target, inputs, packed if inner is None else packed & inner, EVERYTHING)
    assert not got["out"][:, 190:].any()


def test_score_options_in_less_than_a_box(target, data):
    pattern = Packed(data.ints(0, 4, 17), data.ints(0, 11, 19)) & Causal("end")
    check(target, inputs_for(target, (21,), batch=1, heads=1, kv_heads=1), pattern, EVERYTHING)


@pytest.mark.parametrize("name", ["neighborhood-and-mask", "dilated-and-lengths"])
def test_a_table_under_an_intersection(target, data, name):
    skip_the_interpreter(target)
    got = check(target, inputs_for(target, VIDEO, heads=2, kv_heads=1), VIDEOS[name](data), "table")
    assert got["dbias"].any()


@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize("name", ["lengths-and-prefix-lm", "blocks-and-causal"])
def test_wide_heads(target, data, name, dim):
    skip_the_interpreter(target)
    check(target, inputs_for(target, heads=2, kv_heads=1, dim=dim), SEQUENCES[name](data))


@pytest.mark.parametrize("name", ["mask-and-lengths", "blocks-and-causal"])
def test_float16(gpu, name):
    target = gpu._replace(dtype=torch.float16)
    check(target, inputs_for(target, heads=2, kv_heads=1), SEQUENCES[name](Data(target.device)))


def test_float32(portable):
    skip_the_interpreter(portable)
    target = portable._replace(dtype=torch.float32)
    check(target, inputs_for(target, batch=1, heads=2, kv_heads=1), PACKED["prefix-lm"](Data(target.device)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_eager_in_other_dtypes(native, dtype):
    target = native._replace(backend="eager", dtype=dtype)
    pattern = SEQUENCES["blocks-or-window"](Data(target.device)) & Data(target.device).lengths(N, 130)
    check(target, _poisoned(inputs_for(target, heads=2), pattern), pattern)


def test_more_tiles_than_multiprocessors(target, data):
    """Tiles differ in length, and some are empty."""
    skip_the_interpreter(target)
    blocks, heads = (17, 16) if target.device == "cuda" else (3, 4)
    tokens = 64 * blocks - 9
    pattern = Blocks(data.bools(2, heads, blocks, blocks, share=0.2), 64) & data.lengths(tokens, tokens // 2)
    check(target, inputs_for(target, (tokens,), heads=heads), pattern)


@pytest.mark.usefixtures("deterministic")
def test_every_element_is_written_and_backward_repeats(native):
    data = Data(native.device)
    pattern = Blocks(data.bools(2, 4, 6, 6, share=0.4), 64) & Lengths(data.ints(N, 100), data.ints(70, N))
    leaves = [tensor.requires_grad_() for tensor in inputs_for(native)]
    grad = torch.randn_like(leaves[0])
    out, lse = foveal.attention(*leaves, pattern, return_lse=True)
    first, second = (torch.autograd.grad(out, leaves, grad, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert not any(tensor.isnan().any() for tensor in (out, lse, *first))
