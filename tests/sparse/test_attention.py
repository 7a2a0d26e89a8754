"""Attention on compressed operands, in each of the engine's backends."""

import functools

import pytest
import torch

import foveal
from foveal import sparse
from tests.support.score_options import slow_in_the_interpreter
from tests.support.sparse_cases import Maker, compare, dense_softmax, elements, present

pytestmark = pytest.mark.usefixtures("deterministic")


def dense_attention(query, key, value, bias=None, *, visible, scale=None):
    logits = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if bias is not None:
        visible = visible & (bias != -torch.inf)
        logits = logits + bias.masked_fill(~visible, 0).to(logits.dtype)
    return dense_softmax(logits, visible.expand_as(logits)) @ value


def check(target, operands, layout, *, block=16, visible=True, scale=None, result=None, **options):
    """`operands` are query, key, value and perhaps a bias."""

    def fused(query, key, value, bias=None):
        return sparse.attention(query, key, value, layout, bias=bias, scale=scale, backend=target.backend, **options)

    visible = elements(layout.mask, block) & visible
    if options.get("mask") is not None:
        visible = visible & (options["mask"].to_dense() == 0)
    compare(fused, functools.partial(dense_attention, visible=visible, scale=scale), *operands, layout=result)


def tokens(make, *batch, queries=48, keys=80, dim=32):
    return [make.dense(*batch, length, dim) for length in (queries, keys, keys)]


@pytest.mark.parametrize("kind", ["holes", "none"])
def test_compressed_operands_mask_and_bias(any_target, kind):
    make = Maker(*any_target)
    layout = make.layout(2, 3, 5, kind=kind)
    operands = make.sparse(2, 3, 2), make.sparse(2, 5, 2), make.sparse(2, 5, 3), make.sparse(2, 3, 5)
    result = layout.mask.float() @ operands[2].layout.mask.float() > 0
    check(any_target, operands, layout, mask=make.sparse(2, 3, 5) > 0, result=result)


def test_dense_operands_give_a_tensor_or_the_blocks_asked_for(target, request):
    slow_in_the_interpreter(target, request)
    make = Maker(*target)
    operands, layout, at = tokens(make, 2), make.layout(3, 5), make.layout(2, 3, 2)
    check(target, operands, layout, scale=-0.3)
    check(target, operands, layout, at=at, result=at.mask)


@pytest.mark.parametrize(
    ("batch", "shared"),
    [
        ((), ()),
        ((2, 2), ()),
        ((2, 2), (2,)),
        ((2, 2), (2, 1)),
        ((2, 2, 1), (2, 1, 1)),
        ((2, 2, 2), (2, 2)),
        ((0,), (0,)),
    ],
)
def test_batches_share_layouts_masks_and_biases(target, batch, shared, request):
    slow_in_the_interpreter(target, request)
    make = Maker(*target)
    query, key, value = tokens(make, *batch, queries=16, keys=32)
    operands = query, key[..., :1, :, :] if len(batch) > 1 else key, value, make.sparse(*shared, 1, 2, kind="all")
    check(target, operands, make.layout(*shared, 1, 2, kind="all"), mask=make.sparse(*shared, 1, 2) > 1)


@pytest.mark.parametrize(("block", "mask_block", "bias_block"), [(64, 16, 32), (32, 256, 128), (128, 64, 256)])
def test_each_has_its_own_block_size(target, request, block, mask_block, bias_block):
    slow_in_the_interpreter(target, request)
    make, length = Maker(*target), 256 if target.is_interpreted else 512
    operands = (
        *tokens(make, queries=256, keys=length),
        make.sparse(256 // bias_block, length // bias_block, block=bias_block),
    )
    mask = make.sparse(256 // mask_block, length // mask_block, block=mask_block).relu()
    check(target, operands, make.layout(256 // block, length // block), block=block, mask=mask)


def test_masks_past_one_cell_and_without_blocks(target, request):
    slow_in_the_interpreter(target, request)
    make = Maker(*target)
    operands, layout = tokens(make, queries=144, keys=272), make.layout(9, 17)
    check(target, operands, layout, mask=make.sparse(9, 17) > 0)
    check(target, [*operands, make.sparse(9, 17, kind="none")], layout, mask=make.sparse(9, 17, kind="none"))


def test_a_mask_overrides_a_bias_that_is_not_finite(target, request):
    slow_in_the_interpreter(target, request)
    make = Maker(*target)
    bias = make.sparse(3, 5, kind="all")
    mask = bias > 1
    bias.values[mask.values] = torch.nan
    bias.values[:5, 0], bias.values[:5, 1] = -torch.inf, torch.finfo(bias.dtype).min
    bias.values[:5, 1, 7] = 0
    mask.values[:5, 1, 7] = False
    check(target, [*tokens(make), bias], make.layout(3, 5, kind="all"), mask=mask)


def test_a_bias_in_another_dtype_and_strides(target, request):
    slow_in_the_interpreter(target, request)
    make = Maker(*target)
    bias = make.sparse(3, 5).to(torch.float32).map(lambda values: values.mT)
    query, key, value = tokens(make)
    layout, bias = make.layout(3, 5), bias.detach().requires_grad_()
    out = sparse.attention(query, key, value, layout, bias=bias, backend=target.backend)
    dense = bias.to_dense().detach().requires_grad_()
    heads_last = [tensor[None, :, None] for tensor in (query, key, value)]
    want = foveal.attention(*heads_last, layout.pattern(16), bias=dense, backend=target.backend)[0, :, 0]
    torch.testing.assert_close(out, want)
    (out.sum() + want.sum()).backward()
    torch.testing.assert_close(bias.grad.to_dense(), dense.grad * present(bias))


@pytest.mark.parametrize("window", [None, 20])
def test_causal_builders_and_patterns_agree(target, request, window):
    slow_in_the_interpreter(target, request, window is None)
    make, lengths = Maker(*target), torch.tensor([50, 0, 33], device=target.device)
    layout, operands = sparse.causal_layout(lengths, 16, window), tokens(make, 3, queries=64, keys=64)
    numbers = torch.arange(64, device=target.device)
    behind = numbers[:, None] - numbers
    visible = (behind >= 0) & (behind < (window or 64)) & (numbers[:, None] < lengths[:, None, None])
    mask = sparse.causal_mask(lengths, layout, 16, window)
    assert torch.equal(elements(layout.mask, 16) & ~mask.to_dense(), visible)
    check(target, operands, layout, mask=mask)
    pattern = foveal.Window(window and window - 1, 0) & foveal.Lengths(lengths, lengths)
    check(
        target,
        [x[:, None] for x in operands],
        sparse.Layout(layout.mask[:, None]),
        pattern=pattern,
        visible=visible[:, None],
    )


def test_wide_values_and_no_keys(native):
    make = Maker(*native)
    query, key, _ = tokens(make)
    check(native, [query, key, make.dense(80, 288), make.sparse(3, 5)], make.layout(3, 5))
    assert not sparse.attention(query, key[:0], key[:0], make.layout(3, 0), bias=make.sparse(3, 0)).any()


def test_it_is_the_composed_operations(make):
    layout, (query, key, value) = make.layout(2, 3, 5, kind="holes"), tokens(make, 2)

    def composed(query, key, value):
        return (sparse.matmul(query, key.mT, at=layout) * 32**-0.5).softmax() @ value

    compare(composed, functools.partial(dense_attention, visible=elements(layout.mask, 16)), query, key, value)


def test_only_the_bias_may_want_a_gradient(target):
    make = Maker(*target)
    operands, layout, bias = tokens(make), make.layout(3, 5), make.sparse(3, 5)
    visible = elements(layout.mask, 16)
    compare(
        lambda bias: sparse.attention(*operands, layout, bias=bias, backend=target.backend),
        lambda bias: dense_attention(*(x.to(bias.dtype) for x in operands), bias, visible=visible),
        bias,
    )
