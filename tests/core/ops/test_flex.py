"""`foveal.flex_attention` against PyTorch's, and against the rule for a `BlockMask` that compiled code follows."""

import inspect

import pytest
import torch
from torch.nn.attention import flex_attention as theirs
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, and_masks, create_block_mask

import foveal
from foveal._core.ops import block_masks
from tests.support.reference import compare, dense_attention

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def causal(b, h, i, j):
    return j <= i


def _heads_first(target, queries=150, keys=200, heads=4, kv_heads=4, batch=2):
    return [
        each.transpose(1, 2) for each in target.inputs((queries,), (keys,), heads=heads, kv_heads=kv_heads, batch=batch)
    ]


def _assert_sees(target, mask, visible, inputs):
    def call(*heads_last):
        out, aux = foveal.flex_attention(
            *(t.transpose(1, 2) for t in heads_last), None, mask, return_aux=AuxRequest(lse=True)
        )
        return out.transpose(1, 2), aux.lse.mT.contiguous()

    compare(
        [each.transpose(1, 2) for each in inputs], foveal.Mask(visible.to(target.device)), call=call, through_lse=True
    )


def test_the_signature_is_pytorchs():
    ours, their = (
        inspect.signature(each).parameters.values() for each in (foveal.flex_attention, theirs.flex_attention)
    )
    assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in their]


@pytest.mark.parametrize("is_contiguous", [False, True])
def test_it_gives_what_pytorch_does(native, is_contiguous):
    inputs, lengths = _heads_first(native, kv_heads=2), torch.tensor([0, 170], device=native.device)
    inputs = [each.contiguous() if is_contiguous else each for each in inputs]
    mask = create_block_mask(and_masks(causal, lambda b, h, i, j: j < lengths[b]), 2, None, 150, 200, native.device)
    options = {
        "score_mod": lambda s, b, h, i, j: s + (j - i) / (h + 9),
        "block_mask": mask,
        "enable_gqa": True,
        "scale": 0.3,
    }
    out, aux = foveal.flex_attention(
        *inputs, **options, return_aux=AuxRequest(True, True), kernel_options={"BLOCK_M": 1}
    )
    want, their = theirs.flex_attention(*(each.float() for each in inputs), **options, return_aux=AuxRequest(lse=True))
    tolerance = {"atol": 4 * torch.finfo(native.dtype).eps + 1e-5, "rtol": 0, "check_dtype": False}
    torch.testing.assert_close((out, aux.lse), (want, their.lse), **tolerance)
    assert out.stride() == inputs[0].stride()
    visible = foveal.Predicate(mask.mask_mod)
    heads_last = (each.float().transpose(1, 2) for each in inputs)
    largest = dense_attention(*heads_last, visible, 0.3, score_mod=options["score_mod"], only_max=True)
    torch.testing.assert_close(aux.max_scores, largest.mT, **tolerance)
    assert foveal.flex_attention(*inputs, **options, return_aux=AuxRequest())[1] == (None, None)


def _lists(blocks):
    """The unlisted entries are arbitrary."""
    order, counts = blocks.int().argsort(dim=-1, descending=True).int(), blocks.sum(-1).int()
    return counts, order


@pytest.mark.parametrize("mask_mod", [None, lambda b, h, i, j: (i + j + b + h) % 3 > 0], ids=["none", "by head"])
def test_listed_blocks_and_then_the_mask_mod(native, mask_mod):
    kinds = torch.randint(3, (1, 4, 3, 7), device=native.device)
    mask = BlockMask.from_kv_blocks(*_lists(kinds == 1), *_lists(kinds == 2), (64, 32), mask_mod, (150, 200))
    kinds = kinds.repeat_interleave(64, 2).repeat_interleave(32, 3)[..., :150, :200]
    holds = theirs.create_mask(mask.mask_mod, 2, 4, 150, 200, native.device)
    _assert_sees(native, mask, (kinds == 2) | (kinds == 1) & holds, _heads_first(native))


def test_a_slice_for_decoding(native):
    whole, offset = (
        create_block_mask(causal, None, None, 200, 200, native.device),
        torch.tensor(130, device=native.device),
    )
    mask, inputs = whole[:, :, 1], _heads_first(native, queries=1)
    mask.seq_lengths = 1, 200
    with pytest.raises(RuntimeError, match="needs a mask_mod"):
        foveal.flex_attention(*inputs, block_mask=mask)
    mask.mask_mod = lambda b, h, i, j: causal(b, h, i + offset, j)
    for _ in range(2):
        _assert_sees(native, mask, torch.arange(200) <= offset.item(), inputs)
        offset += 1


def test_a_mask_is_converted_again_only_once_it_changes(native, monkeypatch):
    conversions, convert, window = [], block_masks._convert, 500
    monkeypatch.setattr(block_masks, "_convert", lambda *given: conversions.append(None) or convert(*given))
    mask = create_block_mask(lambda b, h, i, j: (j <= i) & (i - j < window), None, None, 100, 100, native.device)
    inputs, visible = _heads_first(native, 100, 100), torch.ones(100, 100, dtype=torch.bool).tril()
    for _ in range(2):
        _assert_sees(native, mask, visible, inputs)
    assert len(conversions) == 1
    window = 5
    _assert_sees(native, mask, visible.triu(-4), inputs)
    mask.kv_num_blocks.zero_()
    _assert_sees(native, mask, visible & False, inputs)
    assert len(conversions) == 3


def test_writes_that_leave_the_version_are_seen():
    x, last = torch.randn(1, 1, 9, 8), torch.tensor(2)
    mask = create_block_mask(lambda b, h, i, j: j <= last, None, None, 9, 9, "cpu")
    for write in int, lambda: last.numpy().fill(4), lambda: setattr(last, "data", torch.tensor(6)):
        write()
        seen = x[:, :, : last + 1]
        torch.testing.assert_close(foveal.flex_attention(x, x, x, None, mask), foveal.flex_attention(x, seen, seen))


def test_a_kept_mask_is_checked_again_and_goes_with_its_owner():
    x, last = torch.randn(1, 1, 9, 8), torch.tensor(2)
    mask = create_block_mask(lambda b, h, i, j: j <= last, None, None, 9, 9, "cpu")
    foveal.flex_attention(x, x, x, None, mask)
    with pytest.raises(ValueError, match="seq_lengths"):
        foveal.flex_attention(x[:, :, :8], x, x, None, mask)
    with torch.inference_mode():
        last = torch.tensor(8)
    torch.testing.assert_close(foveal.flex_attention(x, x, x, None, mask), foveal.flex_attention(x, x, x))
    mask.mask_mod = None
    with pytest.raises(TypeError, match="mask_mod must be a function"):
        foveal.flex_attention(x, x, x, None, mask)
    place = id(mask)
    assert place in block_masks._converted
    del mask
    assert place not in block_masks._converted


def test_one_key_for_the_whole_batch(native):
    query, key, value = _heads_first(native)
    mask = create_block_mask(causal, 2, None, 150, 200, native.device)
    want = foveal.flex_attention(query, key[[0, 0]], value[[0, 0]], block_mask=mask)
    torch.testing.assert_close(foveal.flex_attention(query, key[:1], value[:1].double(), block_mask=mask), want)


def test_it_compiles(native):
    inputs, ids = _heads_first(native), torch.arange(200, device=native.device) // 60
    mask = create_block_mask(lambda b, h, i, j: ids[i] == ids[j], None, None, 150, 200, native.device)
    arguments = *inputs, lambda s, b, h, i, j: s * ids[j], mask
    compiled = torch.compile(foveal.flex_attention, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        *(each(*arguments, return_aux=AuxRequest(True)) for each in (compiled, foveal.flex_attention))
    )


X = torch.zeros(2, 4, 5, 8)


@pytest.mark.parametrize(
    ("inputs", "options", "error", "message"),
    [
        ((X[0], X, X), {}, NotImplementedError, "query must be"),
        ((X, X[:, :2], X[:, :2]), {}, ValueError, "enable_gqa"),
        ((X, X[:, :3], X[:, :3]), {"enable_gqa": True}, ValueError, "heads"),
        ((X, X[..., :4], X), {}, ValueError, "dim"),
        ((X, X[:1], X[:1]), {}, ValueError, "batch of 1"),
        ((X, X, X), {"return_lse": True, "return_aux": AuxRequest()}, ValueError, "return_aux"),
        ((X, X, X), {"kernel_options": {"BACKEND": "CUTE"}}, ValueError, "BACKEND"),
        ((X, X, X), {"kernel_options": [1]}, TypeError, "kernel_options must be a dict"),
        ((X, X, X), {"return_aux": True}, TypeError, "return_aux must be an AuxRequest"),
        ((X, X, X), {"block_mask": create_block_mask(causal, 3, 4, 5, 5, "cpu")}, ValueError, "block_mask's batch"),
        ((X, X, X), {"block_mask": create_block_mask(causal, 2, 2, 5, 5, "cpu")}, ValueError, "block_mask's heads"),
        ((X, X, X), {"block_mask": X}, TypeError, "block_mask must be a BlockMask"),
        ((X, X, X), {"block_mask": create_block_mask(causal, None, None, 5, 6, "cpu")}, RuntimeError, "seq_lengths"),
    ],
)
def test_errors(inputs, options, error, message):
    with pytest.raises(error, match=message):
        foveal.flex_attention(*inputs, **options)
