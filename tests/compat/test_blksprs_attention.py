"""Attention through the blksprs stand-in, and programs as its callers write them."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support import blksprs_cases
from tests.support.blksprs_cases import (
    S,
    assert_close,
    assert_matches,
    attention,
    blocks,
    full,
    generations,
    layout,
    product,
    softmax,
)
from tests.support.sparse_cases import compressed, densified, elements

bs, anywhere = blksprs_cases.bs, blksprs_cases.anywhere
pytestmark = pytest.mark.usefixtures("anywhere")


def operands(rows=3, columns=3, value_blocks=2):
    """The first eight arguments."""
    masks = layout(2, rows, 2), layout(2, columns, 2), layout(2, columns, value_blocks)
    return (*[each for mask in masks for each in (blocks(mask), mask)], layout(2, rows, columns), S)


def causally_hidden(lengths, tokens, window=None):
    query, key = torch.arange(tokens)[:, None], torch.arange(tokens)
    return (key > query) | (query >= torch.as_tensor(lengths)[:, None, None]) | (query - key >= (window or tokens))


@generations("2.5", "2.6", None)
def test_the_default_output_layout_is_the_generations(bs):
    given, cache = operands(3, 4), {}
    of_q, of_v, pairs = given[1], given[5], given[6]
    assert not torch.equal(of_q, product(pairs, of_v))
    want = of_q if bs.__version__ == "2.5.0" else product(pairs, of_v)
    assert_matches(bs.ops.flash_attention(*given, layout_cache=cache), attention(*given), want, *given[:6:2])
    assert torch.equal(cache["sparsity_layout_o"], want)
    built = bs.ops.flash_attention_build_layout_cache(pairs, *given[1:6:2], 3, 4, 2, n_head_blocks_v=2)
    assert torch.equal(built["sparsity_layout_o"], want)
    assert_matches(bs.ops.flash_attention(*given, layout_cache=built), attention(*given), want)


@generations("2.5")
def test_before_2_6_a_wider_value_needs_an_output_layout(bs):
    given, at = operands(value_blocks=3), layout(2, 3, 3)
    with pytest.raises(ValueError, match="sparsity_layout_o is required"):
        bs.ops.flash_attention(*given)
    assert_matches(bs.ops.flash_attention(*given, 0.3, sparsity_layout_o=at), attention(*given, 0.3), at)


@generations("2.5", None)
def test_a_nonzero_mask_hides_whatever_the_bias(bs):
    given, of_mask, of_bias, at = operands(), layout(2, 3, 3), layout(2, 3, 3), full(2, 3, 2)
    hidden = (torch.rand(2, 48, 48) < 0.4) & elements(of_mask, S)
    hidden[1, 40] = of_mask[1, 2] = True
    leaf = blocks(of_bias)
    bias = leaf.masked_fill(compressed(hidden, of_bias, S), torch.nan)
    mask = compressed(hidden * (-2.0 if bs.__version__ == "2.5.0" else 1.0), of_mask, S)
    out = bs.ops.flash_attention(*given, None, mask, of_mask, bias, of_bias, None, at)
    assert_matches(out, attention(*given, None, hidden, densified(leaf, of_bias)), at, *given[:6:2], leaf)


@pytest.mark.parametrize("lengths", [(48, 0), (5, 37)])
def test_causal_lengths(bs, lengths):
    given, other, at = operands(), layout(2, 3, 3), full(2, 3, 2)
    mask, bias = blocks(other) > 1, blocks(other)
    out = bs.ops.flash_attention(*given, None, mask, other, bias, other, {}, at, torch.tensor(lengths).short())
    hidden = causally_hidden(lengths, 48) | densified(mask, other)
    assert_matches(out, attention(*given, None, hidden, densified(bias, other)), at, *given[:6:2], bias)


def test_large_blocks_and_autocast(bs):
    mask = full(1, 1, 1)
    given = *(blocks(mask, 128), mask) * 3, mask, 128
    assert_matches(bs.ops.flash_attention(*given), attention(*given), mask)
    with torch.autocast(mask.device.type, torch.bfloat16):
        assert bs.ops.flash_attention(*given).dtype == torch.bfloat16


@pytest.mark.parametrize("window", [None, 1, 2, 16, 17, 20, 32, 33, 1000])
def test_causal_layouts_and_masks_leak_no_key(bs, window):
    lengths, build = [80, 37, 32, 0], bs.layouting
    if window is None:
        pairs = build.build_causal_self_attention_layout(torch.tensor(lengths), S)
        mask, of_mask = build.build_causal_self_attention_mask(lengths, pairs, S)
    else:
        pairs = build.build_causal_window_self_attention_layout(lengths, S, window_size=window)
        mask, of_mask = build.build_causal_window_self_attention_mask(torch.tensor(lengths), pairs, S, window)
    behind, reach = torch.arange(5)[:, None] - torch.arange(5), -(-((window or 80) - 1) // S)
    assert_close(
        pairs,
        (behind >= 0) & (behind <= reach) & (torch.arange(5)[:, None] < torch.tensor([5, 3, 2, 0])[:, None, None]),
    )
    hidden = causally_hidden(lengths, 80, window)
    assert torch.equal(elements(pairs, S) & ~bs.ops.to_dense(mask, of_mask, S), ~hidden)
    assert mask.flatten(1).any(1).all()
    assert not (of_mask & ~pairs).any()


def test_a_causal_mask_stores_only_its_edges(bs):
    _, of_mask = bs.layouting.build_causal_self_attention_mask([40], full(1, 3, 3), S)
    assert of_mask.int().tolist() == [[[1, 0, 0], [0, 1, 0], [1, 1, 1]]]


def relative_bias(query, tables, bounds, of_queries, of_keys, valid=None):
    bias = 0
    for relation, table in enumerate(tables.split([high - low + 1 for low, high in bounds], 1)):
        low, high = bounds[relation]
        index = (of_queries[relation, :, :, None].long() - of_keys[relation, :, None].long()).clamp(low, high) - low
        counts = 1 if valid is None else valid[0][relation, :, :, None] & valid[1][relation, :, None]
        bias = bias + (query @ table.mT).gather(2, index) * counts
    return bias


@pytest.mark.parametrize("has_validity", [False, True])
def test_relative_embeddings(bs, has_validity):
    given, bounds = operands(3, 2), [(-3, 4), (0, 0), (-150, 150)]
    tables = (torch.randn(2, 310, 32) / 4).requires_grad_()
    places = [torch.randint(0, 200, (3, 2, tokens), dtype=torch.uint8) for tokens in (48, 32)]
    valid = [torch.rand(3, 2, tokens) < 0.7 for tokens in (48, 32)] if has_validity else None
    options = {"query_relation_validity": valid[0], "key_relation_validity": valid[1]} if valid else {}
    out = bs.ops.flash_attention_relative_embeddings(
        *given, *places, tables, bounds, key_relations_are_unique=(True, False, False), scale=0.1, **options
    )
    bias = relative_bias(densified(*given[:2]), tables, bounds, *places, valid)
    assert_matches(out, attention(*given, 0.1, None, bias), product(given[6], given[5]), *given[:6:2], tables)


def test_one_relative_embedding(bs):
    given, table, at = operands(), (torch.randn(2, 9, 32) / 4).requires_grad_(), layout(2, 3, 2)
    places, lengths, mask = torch.arange(48).expand(2, 48), torch.tensor([20, 45]), blocks(given[6]) > 1
    options = {"causal_lengths": lengths, "attention_mask": mask, "sparsity_layout_mask": given[6]}
    out = bs.ops.flash_attention_relative_embedding(
        *given, places, places, table, -2, 6, sparsity_layout_o=at, **options
    )
    bias = relative_bias(densified(*given[:2]), table, [(-2, 6)], places[None], places[None])
    hidden = causally_hidden(lengths, 48) | densified(mask, given[6])
    assert_matches(out, attention(*given, None, hidden, bias), at, given[0], table)


def test_relative_terms_keep_float32_under_autocast(bs):
    """Half precision would round these terms to multiples of 8."""
    mask, places = full(1, 1, 1), torch.arange(S)[None]
    query, table = torch.ones(1, S, S), torch.full((1, 31, S), 100.0)
    table[0, :, 0] = torch.arange(31) % 3
    given = query, mask, torch.zeros(1, S, S), mask, torch.eye(S)[None], mask, mask, S
    with torch.autocast(mask.device.type, torch.bfloat16):
        out = bs.ops.flash_attention_relative_embedding(*given, places, places, table, -15, 15)
    want = relative_bias(query, table, [(-15, 15)], places[None], places[None]).softmax(-1)
    torch.testing.assert_close(out.as_subclass(torch.Tensor), want.bfloat16())


def test_relative_embeddings_take_memory_by_the_blocks(bs):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
            self.elements = max([self.elements, *sizes])
            return result

    tokens, mask, pairs = 2048, full(1, 128, 1), torch.eye(128, dtype=torch.bool)[None]
    places, table = torch.arange(tokens)[None], torch.randn(1, 2 * tokens - 1, S, requires_grad=True)
    given = *(blocks(mask), mask) * 3, pairs, S
    with Largest() as largest:
        bs.ops.flash_attention_relative_embedding(
            *given, places, places, table, 1 - tokens, tokens - 1
        ).sum().backward()
    assert table.grad[0, tokens - S : tokens + S - 1].any(-1).all()
    assert 0 < largest.elements < tokens * tokens / 16


class Block(nn.Module):
    """A transformer block that stays compressed, with the heads split off and attention in its three steps."""

    def __init__(self):
        super().__init__()
        self.norm, self.caches = nn.LayerNorm(32), {name: {} for name in ("scores", "mix")}
        self.query, self.key, self.value, self.out = (nn.Linear(32, 32, bias=False) for _ in range(4))

    def forward(self, x, tokens, pairs):
        import blksprs

        ops, utils = blksprs.ops, blksprs.utils
        x = ops.to_sparse(x, tokens, S)
        normed = utils.apply_torch_normalisation(x, tokens, S, self.norm)
        layers = self.query, self.key, self.value
        q, k, v = (ops.split(*utils.apply_torch_linear(normed, tokens, S, layer), 2, 2, S) for layer in layers)
        scores = ops.matmul(*q, *ops.transpose(*k, S), pairs, S, layout_cache=self.caches["scores"])
        mixed = ops.matmul(ops.softmax(scores / 4, pairs, S), pairs, *v, q[1], S, self.caches["mix"])
        out, _ = utils.apply_torch_linear(*ops.merge(mixed, q[1], 2, 2, S), S, self.out)
        return ops.to_dense(x + torch.relu(out), tokens, S)

    def dense(self, x, tokens, pairs):
        kept = elements(tokens, S)
        normed = self.norm(x) * kept
        q, k, v = (layer(normed).unflatten(2, (2, S)).transpose(1, 2) for layer in (self.query, self.key, self.value))
        mixed = softmax(q @ k.mT / 4, elements(pairs, S).unflatten(0, (-1, 2))) @ v
        return (x + torch.relu(self.out(mixed.transpose(1, 2).flatten(2)))) * kept


@generations("2.5", None)
def test_a_model_trains_while_its_layouts_change(bs):
    model, tokens = Block(), full(2, 3, 2)
    optimizer, pairs = torch.optim.SGD(model.parameters(), 0.1), full(4, 3, 3)
    for step in range(2):
        tokens[step, 2] = False
        pairs &= layout(4, 3, 3)
        x = torch.randn(2, 48, 32, requires_grad=True)
        out = model(x, tokens, pairs)
        assert_matches(out, model.dense(x, tokens, pairs), None, x, *model.parameters())
        out.square().mean().backward()
        optimizer.step()
    assert all(model.caches.values())


@generations("2.5")
def test_a_checkpoint_with_compressed_tensors_loads(bs):
    model, other, file = nn.Module(), nn.Module(), io.BytesIO()
    for each in model, other:
        each.weight = nn.Parameter(bs.ops.to_sparse(torch.randn(1, 32, 32), full(1, 2, 2), S))
    torch.save(model.state_dict(), file)
    assert b"blksprs.utils.blksprs_tensor\nBlksprsTensor" in file.getvalue()
    file.seek(0)
    with torch.serialization.safe_globals([bs.BlksprsTensor]):
        other.load_state_dict(torch.load(file))
    other = copy.deepcopy(other)
    assert isinstance(other.weight, bs.BlksprsTensor)
    assert torch.equal(other.weight, model.weight)
    bs.ops.to_dense(other.weight, full(1, 2, 2), S).sum().backward()
    assert (other.weight.grad == 1).all()


@generations("1.4", None)
def test_a_program_for_the_first_generation(bs):
    from blksprs.layouting.sparsity_layout import build_sparsity_layout
    from blksprs.ops.conversion import to_dense, to_sparse
    from blksprs.ops.exp import exp
    from blksprs.ops.matmul import matmul

    dense, pairs = torch.randn(2, 1, 32, 32), full(2, 2, 2).tril()
    x, shape = bs.util.do_shape_blocksparse(dense)
    mask = build_sparsity_layout(x, S, triton_block_size=8)
    values = to_sparse(x, mask, S, 8)
    scores = matmul(values, mask, *bs.transpose(values, mask, S, 8), pairs, S, 8)
    scores = exp(bs.misc.row_wise_sub(scores, pairs, bs.misc.row_wise_max(scores, pairs, S)[0], S), S, 8)
    weights = to_dense(scores, pairs, S, 0, 8)
    want = softmax(x @ x.mT, elements(pairs, S)).view(shape)
    assert_close(bs.util.undo_shape_blocksparse(weights / weights.sum(-1, True), shape), want)
