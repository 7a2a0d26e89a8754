"""The FlashAttention drop-in's rotary layers and `bert_padding`."""

import pickle

import pytest
import torch

from tests.support import flash_reference as reference
from tests.support.flash_reference import assert_close, assert_same_gradients, offsets, tables
from tests.support.replacing import replaced


@pytest.fixture
def package():
    with replaced("flash_attn") as package:
        yield package


def rotated(x, cos, sin, starts=(0, 0), interleaved=False):
    pairs = zip(x, starts, strict=True)
    return torch.stack([reference.rotated(each, cos, sin, range(n, n + len(each)), interleaved) for each, n in pairs])


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("starts", [(0, 0), (3, 3), (4, 1)], ids=str)
def test_rotating(package, interleaved, starts):
    rotary, (cos, sin), x = package.layers.rotary, tables(9, 3), torch.randn(2, 5, 2, 8, requires_grad=True)
    given, want = (
        starts[0] if starts[0] == starts[1] else torch.tensor(starts),
        rotated(x, cos, sin, starts, interleaved),
    )
    out = rotary.apply_rotary_emb(x, cos.requires_grad_(), sin, interleaved, seqlen_offsets=given)
    assert_close(out, want)
    assert_same_gradients(out, want, [x])
    flat = rotary.apply_rotary_emb_func(x.flatten(0, 1), cos, sin, interleaved, False, given, offsets([5, 5]), 5)
    assert_close(flat, want.flatten(0, 1))
    rows = torch.tensor(starts)[:, None] + torch.arange(5)
    assert_close(rotary.apply_rotary_emb_torch(x, cos[rows], sin[rows], interleaved), want)
    back = package.ops.triton.rotary.apply_rotary(out, cos, sin, given, interleaved=interleaved, conjugate=True)
    assert not back.requires_grad
    assert_close(back, x)


def test_a_strided_view_rotates_in_place(package):
    """As ModernBERT rotates the queries and keys of its packed `qkv`."""
    qkv, (cos, sin) = torch.randn(7, 3, 2, 8), tables(4, 4)
    view, want = qkv[:, :2].view(7, 4, 8), qkv.double()
    want[:, :2] = reference.rotated(view, cos, sin, [0, 1, 2, 0, 1, 2, 3], False).view(7, 2, 2, 8)
    assert package.ops.triton.rotary.apply_rotary(view, cos, sin, 0, offsets([3, 4]), 4, inplace=True) is view
    assert_close(qkv, want)


SOURCES = {
    "result": lambda leaf: leaf * 1,
    "leaf": lambda leaf: leaf,
    "one of several views": lambda leaf: torch.stack([leaf, leaf]).unbind()[0],
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("form", ["x", "kv", "qkv", "heads"])
def test_gradients_flow_through_a_rotation_in_place(package, source, form):
    rotary, (cos, sin), (cos_k, sin_k) = package.layers.rotary, tables(7, 4), tables(7, 4)
    shape = {"x": (2, 8), "kv": (2, 2, 8), "qkv": (3, 2, 8), "heads": (4, 8)}[form]
    leaf = torch.randn(2, 5, *shape, requires_grad=True)
    want, tensor = leaf.double(), SOURCES[source](leaf)
    first, second = {"x": (slice(2), None), "kv": (0, None), "qkv": (0, 1), "heads": (slice(2), slice(2, 3))}[form]
    want[:, :, first] = rotated(leaf.clone()[:, :, first], cos, sin, (2, 2))
    if second is not None:
        want[:, :, second] = rotated(leaf.clone()[:, :, second], cos_k, sin_k, (2, 2))
        out = rotary.apply_rotary_emb_qkv_(tensor, cos, sin, cos_k, sin_k, False, 2, 2)
    elif form == "kv":
        out = rotary.apply_rotary_emb_kv_(tensor, cos, sin, False, 2)
    else:
        out = rotary.apply_rotary_emb(tensor, cos, sin, False, True, 2)
    assert out is tensor or source != "result"
    assert_close(out, want)
    assert_close(tensor, want)
    assert_same_gradients(out, want, [leaf])


def test_views_of_one_tensor_rotate_in_turn_unless_its_old_values_are_needed(package):
    leaf, (cos, sin) = torch.randn(2, 5, 2, 2, 8, requires_grad=True), tables(5, 4)

    def product(whole):
        q, k = (package.layers.rotary.apply_rotary_emb(x, cos, sin, inplace=True) for x in whole.unbind(2))
        return q * k

    assert_same_gradients(
        product(leaf * 1), rotated(leaf[:, :, 0], cos, sin) * rotated(leaf[:, :, 1], cos, sin), [leaf]
    )
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product(leaf.sigmoid()).sum().backward()


@pytest.mark.parametrize("scale_base", [None, 4.0])
def test_the_module(package, scale_base):
    module = pickle.loads(pickle.dumps(package.layers.rotary.RotaryEmbedding(4, 100.0, True, scale_base).bfloat16()))
    positions, fractions = torch.arange(300.0).double()[:, None], torch.tensor([0, 0.5]).double()
    angles = positions * 100**-fractions
    decay = 1 if scale_base is None else ((fractions + 0.4) / 1.4) ** ((positions - 150) / scale_base)
    qkv = torch.randn(2, 5, 3, 2, 8)
    want = qkv.double()
    for part, factor in enumerate([decay, 1 / decay]):
        want[:, :, part] = rotated(qkv[:, :, part], angles.cos() * factor, angles.sin() * factor, (148, 148), True)
    assert_close(module(qkv.clone(), seqlen_offset=148, max_seqlen=300), want)
    q, kv = module(qkv[:, :, 0], qkv[:, :, 1:], torch.tensor([148, 148]))
    assert_close(torch.cat([q[:, :, None], kv], 2), want)
    assert_close(qkv, want)
    assert (module.state_dict(), module._cos_cached.shape) == ({}, (300, 2))


def test_the_module_trains_after_inference_and_compiles(package):
    module, qkv = package.layers.rotary.RotaryEmbedding(8), torch.randn(1, 3, 3, 1, 8, requires_grad=True)
    with torch.inference_mode():
        want = module(qkv.clone())
    out = module(qkv * 1)
    compiled = torch.compile(lambda qkv: module(qkv * 1), fullgraph=True, backend="aot_eager")(qkv)
    torch.testing.assert_close((out, compiled), (want, want))
    torch.testing.assert_close(*(torch.autograd.grad(each, qkv, qkv) for each in (out, compiled)))


def test_short_tables_fail_as_assertions(package):
    rotary, (cos, sin), x = package.layers.rotary, tables(5, 4), torch.zeros(1, 5, 1, 8)
    for call, message in (
        (lambda: rotary.apply_rotary_emb(x, cos, sin, seqlen_offsets=1), "within the 5 rows"),
        (lambda: rotary.apply_rotary_emb(x, cos, sin, seqlen_offsets=torch.tensor([1])), "from 0 to 4, got 5"),
        (lambda: rotary.apply_rotary_emb(x[0], cos, sin, cu_seqlens=offsets([5])), "needs max_seqlen"),
        (lambda: rotary.apply_rotary_emb(x[..., :6], cos, sin), "1 to 3 pairs"),
        (lambda: rotary.RotaryEmbedding(8)(torch.zeros(1, 1, 3, 1, 8), None, torch.tensor([1])), "needs max_seqlen"),
    ):
        with pytest.raises(AssertionError, match=message):
            call()


def test_padding(package):
    padding, x = package.bert_padding, torch.randn(3, 4, 2, requires_grad=True)
    mask, unused = torch.tensor([[0, 1, 1, 0], [0, 0, 0, 0], [1, 1, 0, 1]]), torch.zeros(3, 4, dtype=torch.bool)
    unused[0, 3] = True
    tokens, indices, bounds, longest, used = padding.unpad_input(x, mask, unused)
    assert (indices.tolist(), bounds.tolist(), longest, used.tolist()) == (
        [1, 2, 3, 8, 9, 11],
        [0, 3, 3, 6],
        3,
        [2, 0, 3],
    )
    assert (indices.dtype, bounds.dtype, type(longest), used.dtype) == (torch.int64, torch.int32, int, torch.int32)
    again, want = padding.pad_input(tokens, indices, 3, 4), x.double() * (mask + unused)[..., None]
    assert_close(again, want)
    assert_same_gradients(again, want, [x])

    lengths = torch.tensor([[2, 1, 0, 0], [0, 0, 0, 0], [4, 0, 0, 0]])
    tokens, indices, bounds, longest = padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), bounds.tolist(), longest) == ([0, 1, 2, 8, 9, 10, 11], [0, 2, 3, 7], 4)
    rows, whole = padding.index_first_axis_residual(x.flatten(0, 1), indices)
    assert torch.equal(rows, tokens)
    assert torch.equal(whole, x.flatten(0, 1))
    with pytest.raises(ValueError, match="attention_mask must have hidden_states' batch and tokens"):
        padding.unpad_input(x, mask[:, :3])


def test_older_generations():
    with replaced("flash_attn", "2.6") as package:
        _, indices, _, longest = package.bert_padding.unpad_input(torch.zeros(1, 3), torch.tensor([[0, 1, 1]]))
        assert (indices.tolist(), longest) == ([1, 2], 2)
    with replaced("flash_attn", "2.7") as package:
        assert package.layers.rotary.RotaryEmbedding(8, 1e4, False, None, True, "meta").inv_freq.is_meta
