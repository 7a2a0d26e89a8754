"""The operations of the blksprs stand-in against dense PyTorch, in each generation that has them."""

import io
import math

import pytest
import torch
from torch.nn import functional
from torch.nn.utils import prune

from tests.support import blksprs_cases
from tests.support.blksprs_cases import (
    S,
    any_within,
    assert_close,
    assert_matches,
    blocks,
    full,
    generations,
    indices,
    layout,
    product,
    softmax,
)
from tests.support.sparse_cases import compressed, densified, elements

bs, anywhere = blksprs_cases.bs, blksprs_cases.anywhere
pytestmark = pytest.mark.usefixtures("anywhere")
second = generations("2.5", None)


@second
@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.float32])
def test_conversion(bs, dtype):
    mask, x = layout(2, 3, 2), torch.randn(2, 32, 48).mT.requires_grad_()
    values = bs.ops.to_sparse(x, mask.to(dtype), S)
    dense = bs.ops.to_dense(values, mask.to(dtype), S, fill_value=-2)
    assert (type(values), type(dense)) == (bs.BlksprsTensor, torch.Tensor)
    assert_matches(values, x, mask, x)
    assert_matches(dense, x.where(elements(mask, S), -2), None, x)


def test_blocks_are_in_row_major_order(bs):
    x = elements(torch.tensor([[[1, 2], [3, 4]]]), S)
    assert bs.ops.to_blksprs(x, torch.tensor([[[0, 1], [1, 1]]]), S)[:, 0, 0].tolist() == [2, 3, 4]


def test_row_striped(bs):
    striped, other = torch.tensor([[[1, 1], [0, 0]]]), torch.tensor([[[1, 0], [0, 0]]])
    x = torch.randn(1, 32, 32)
    assert bs.ops.is_row_striped_layout(striped) is True
    assert bs.ops.is_row_striped_layout(other) is False
    values = bs.ops.to_sparse_row_striped(x, striped, S)
    assert_close(bs.ops.to_dense_row_striped(values, striped, S, 3), x.where(elements(striped, S) == 1, 3))
    with pytest.raises(ValueError, match="row-striped"):
        bs.ops.to_sparse_row_striped(x, other, S)
    with pytest.raises(ValueError, match="row-striped"):
        bs.ops.to_dense_row_striped(values[:1], other, S)


@pytest.mark.parametrize(("before", "after"), [(32, 16), (16, 16), (16, 32), (16, 64)])
def test_adapt_layout_goes_by_value_and_rounds_up(bs, before, after):
    mask = layout(2, 3, 5)
    leaf = blocks(mask, before)
    x = leaf * (torch.arange(len(leaf)) % 3 > 0)[:, None, None]
    dense = functional.pad(densified(x, mask), (0, -5 * before % after, 0, -3 * before % after))
    out, made = bs.ops.adapt_layout(x, mask, before, after)
    assert torch.equal(made, any_within(dense, after))
    assert torch.equal(made, bs.layouting.build_sparsity_layout_adaption(x, mask, before, after))
    assert_matches(out, dense, made, leaf)
    given = torch.rand(made.shape) < 0.5
    out, made = bs.ops.adapt_layout(x, mask, before, after, sparsity_layout_to=given)
    assert torch.equal(made, given)
    assert_matches(out, dense, given, leaf)


def test_adapting_to_the_same_layout_copies(bs):
    x, mask = torch.ones(2, S, S), full(1, 1, 2)
    bs.ops.adapt_layout(x, mask, S, S, mask)[0].zero_()
    assert x.all()


@second
def test_matmul(bs):
    left, right, at = layout(2, 3, 2), layout(2, 2, 4), layout(2, 3, 4)
    x, y = blocks(left), blocks(right)
    assert_matches(bs.ops.matmul(x, left, y, right, at, S), densified(x, left) @ densified(y, right), at, x, y)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert bs.ops.matmul(x, left, y.bfloat16(), right, at, S).dtype == torch.bfloat16


def test_softmax(bs):
    mask = layout(2, 3, 3)
    x = blocks(mask)
    for out in bs.ops.softmax(x, mask, S), bs.ops.softmax(x, mask, S, False), bs.ops.softmax_fused(x, mask, S, {}):
        assert_matches(out, softmax(densified(x, mask), elements(mask, S)), mask, x)


def test_transpose(bs):
    mask = layout(2, 3, 2)
    x = blocks(mask)
    out, made = bs.ops.transpose(x, mask.float(), S)
    assert_close(made, mask.mT.float())
    assert_matches(out, densified(x, mask).mT, mask.mT, x)


def test_no_blocks(bs):
    none, x, ops = ~full(1, 2, 2), torch.zeros(0, S, S), bs.ops
    assert ops.to_sparse(torch.ones(1, 32, 32), none, S).shape == ops.softmax(x, none, S).shape == (0, S, S)
    assert not ops.matmul(x, none, x, none, ~none, S).any()
    assert not ops.flash_attention(x, none, x, none, x, none, none, S, sparsity_layout_o=~none).any()
    assert ops.gather(x, none, 2, x.long(), none, S).shape == (0, S, S)
    sums, rows = ops.misc.row_wise_sum(x, none, S)
    assert (sums.shape, rows.any()) == ((0, S, S), False)
    assert ops.misc.row_wise_sub(x, none, sums, S).shape == (0, S, S)


@second
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_gather_and_scatter(bs, dim):
    near, far, shape = layout(2, 2, 2), layout(3, 2, 3), (3, 32, 48)
    x, y, index = blocks(near), blocks(far), indices(near, 0, shape[dim])
    places = densified(index, near)
    assert_matches(bs.ops.gather(y, far, dim, index.int(), near, S), densified(y, far).gather(dim, places), near, y)
    sums = torch.zeros(shape).scatter_add(dim, places, densified(x, near))
    assert_matches(bs.ops.scatter_reduce(x, near, dim, index, far, S), sums, far, x)
    few = index.clamp_max(S // 2 if dim else 1)
    hits = torch.zeros(shape).scatter_add(dim, densified(few, near), elements(near, S).float())
    assert torch.equal(bs.layouting.build_distribution_layout(few, near, dim, shape, S), any_within(hits, S))


@second
def test_scatter_overwrites_and_has_no_gradient(bs):
    mask = full(1, 1, 1)
    x, index = blocks(mask), torch.arange(S).expand(1, S, S) // 2
    for out in bs.ops.scatter(x, mask, 2, index, mask, S), bs.ops.scatter_reduce(x, mask, 2, index, mask, S, "none"):
        assert ((out[..., :8] == x[..., ::2]) | (out[..., :8] == x[..., 1::2])).all()
        assert not out[..., 8:].any()
        with pytest.raises(ValueError, match="no gradient"):
            out.sum().backward()


@generations("2.5")
def test_before_2_6_an_index_out_of_range_reads_zero_and_dim_wraps(bs):
    mask = full(1, 1, 1)
    x, index = blocks(mask), indices(mask, -4, S + 4)
    inside = (index >= 0) & (index < S)
    assert_close(bs.ops.gather(x, mask, 5, index, mask, S), x.gather(2, index % S) * inside)
    assert_close(
        bs.ops.scatter_reduce(x, mask, -4, index, mask, S), torch.zeros_like(x).scatter_add(2, index % S, x * inside)
    )


@generations("2.6", None)
@pytest.mark.parametrize("bad", [-1, S])
def test_from_2_6_an_index_or_dim_out_of_range_raises(bs, bad):
    mask = full(1, 1, 1)
    x, index = blocks(mask), bs.BlksprsTensor.wrap(indices(mask, 0, S))
    calls = [
        lambda dim: bs.ops.gather(x, mask, dim, index, mask, S),
        lambda dim: bs.ops.scatter(x, mask, dim, index, mask, S),
        lambda dim: bs.ops.scatter_reduce(x, mask, dim, index, mask, S),
        lambda dim: bs.layouting.build_distribution_layout(index, mask, dim, x.shape, S),
    ]
    for call in [*calls, lambda dim: bs.ops.split(x, mask, 1, dim, S), lambda dim: bs.ops.merge(x, mask, 1, dim, S)]:
        call(2)
        with pytest.raises(IndexError, match="dim must be"):
            call(5)
    index[0, 3, 3] = bad
    for call in calls:
        with pytest.raises(IndexError, match=f"holds {bad}"):
            call(2)


@second
def test_half_precision_scatters_sum_in_float32(bs):
    wide, x = full(1, 1, 64), torch.ones(64, S, S, dtype=torch.bfloat16)
    out = bs.ops.scatter_reduce(x, wide, 2, torch.zeros_like(x, dtype=torch.int32), full(1, 1, 1), S)
    assert (out.dtype, out[0, 0, 0].item()) == (torch.bfloat16, 1024)


@pytest.mark.parametrize("is_limited", [False, True])
def test_repeats(bs, is_limited):
    mask = layout(2, 2, 3)
    x = blocks(mask)
    for function, repeats, dense in (
        (bs.ops.repeat, (2, 1, 3), lambda x: x.repeat(2, 1, 3)),
        (bs.ops.repeat_interleave, 3, lambda x: x.repeat_interleave(3, 0)),
    ):
        limit = layout(*dense(mask).shape) if is_limited else None
        out, made = function(x, mask, repeats, S, sparsity_layout_output=limit)
        assert torch.equal(made, dense(mask) & limit if is_limited else dense(mask))
        assert_matches(out, dense(densified(x, mask)), made, x)


@generations("2.5", "2.6")
def test_zero_repeats_need_2_6(bs):
    mask = full(1, 1, 1)
    for function, repeats, grid in (bs.ops.repeat, (1, 0, 2), (1, 0, 2)), (bs.ops.repeat_interleave, 0, (0, 1, 1)):
        if bs.__version__ == "2.5.0":
            with pytest.raises(ValueError, match="at least 1"):
                function(blocks(mask), mask, repeats, S)
        else:
            assert [each.shape for each in function(blocks(mask), mask, repeats, S)] == [(0, S, S), grid]


def test_split_and_merge(bs):
    mask = layout(2, 2, 6)
    x = blocks(mask)
    out, made = bs.ops.split(x, mask, 3, -1, S)
    assert torch.equal(made, torch.stack(mask.chunk(3, 2), 1).flatten(0, 1))
    assert_matches(out, torch.stack(densified(x, mask).chunk(3, 2), 1).flatten(0, 1), made, x)
    back, made = bs.ops.merge(out, made, 3, 2, S)
    assert torch.equal(made, mask)
    assert_matches(back, x, None, x)
    for function in bs.ops.split, bs.ops.merge:
        with pytest.raises(NotImplementedError, match="last dimension"):
            function(x, mask, 2, 1, S)


@pytest.mark.parametrize("is_slice", [False, True])
def test_rows(bs, is_slice):
    mask, misc = layout(2, 3, 3), bs.ops.misc
    x = blocks(mask)
    dense, filled = densified(x.detach(), mask), mask.any(-1, keepdim=True)
    peaks = dense.where(elements(mask, S), -math.inf).amax(-1, keepdim=True)
    for function, want, fill in (misc.row_wise_sum, dense.sum(-1, True), 0), (misc.row_wise_max, peaks, -math.inf):
        out, made = function(x, mask, S, flag_slice_only=is_slice)
        assert torch.equal(made, filled)
        assert_close(
            out, compressed(functional.pad(want, (0, S - 1), value=fill), filled, S)[..., : 1 if is_slice else S]
        )
        more, less = misc.row_wise_add(x, mask, out, S), misc.row_wise_sub(x, mask, out, S)
        assert_matches(more, dense + want, mask)
        assert_matches(less, dense - want, mask)
        assert not any(each.requires_grad for each in (out, more, less))


@pytest.mark.parametrize(
    ("bs", "dtype", "fill"),
    [("1.4", torch.float32, -math.inf), ("2.5", torch.float32, -65504), ("2.6", torch.float16, -math.inf)],
    indirect=["bs"],
)
def test_each_generation_pads_maxima_its_own_way(bs, dtype, fill):
    misc, mask = bs.misc if hasattr(bs, "misc") else bs.ops.misc, full(1, 1, 1)
    x = blocks(mask, dtype=torch.float16).detach()
    x[0, 0, 5] = math.nan
    peaks, _ = misc.row_wise_max(x, mask, S)
    assert_close(peaks, functional.pad(x.amax(-1, True).to(dtype), (0, S - 1), value=fill))
    assert_close(misc.row_wise_sub(x, mask, peaks, S), x - x.amax(-1, True))


@second
def test_broadcasts_need_not_be_square(bs):
    mask, x, y = layout(2, 2, 3), torch.randn(2, 32, requires_grad=True), torch.randn(2, 48)
    more, less = bs.ops.misc.broadcast_add(x, y, mask, S), bs.ops.misc.broadcast_sub(x, y, mask, S)
    assert_matches(more, x[:, :, None] + y[:, None], mask)
    assert_matches(less, x[:, :, None] - y[:, None], mask)
    assert not more.requires_grad


def test_broadcasts_of_nothing_keep_the_block_size(bs):
    none, mask = torch.ones(2, 0), full(2, 0, 0)
    for function in bs.ops.misc.broadcast_add, bs.ops.misc.broadcast_sub, bs.misc.broadcast_add:
        assert function(none, none, mask, 32).shape == (0, 32, 32)


def test_integers_sum_exactly(bs):
    x = indices(full(1, 1, 2), 2**40, 2**41)
    sums, _ = bs.ops.misc.row_wise_sum(x, full(1, 1, 2), S, True)
    assert torch.equal(sums, x.sum((0, 2)).view(1, S, 1))


def test_results_of_strided_data_are_contiguous(bs):
    mask = full(1, 1, 2)
    x = blocks(mask).mT
    assert bs.ops.misc.row_wise_add(x, mask, x[:1], S).is_contiguous()
    assert bs.exp(x, S).is_contiguous()


@generations("1.4")
def test_first_generation_multiplies_in_float32_under_autocast(bs):
    mask = layout(2, 2, 2)
    x = blocks(mask)
    with torch.autocast(x.device.type, torch.bfloat16):
        out = bs.matmul(x, mask, x, mask, mask, S)
    assert_matches(out, densified(x, mask) @ densified(x, mask), mask, x)


@second
def test_layout_builders(bs):
    build, x = bs.layouting, torch.zeros(1, 32, 48)
    x[0, 0, 17], x[0, 31, 47] = -1e-30, math.nan
    assert_close(build.build_sparsity_layout(x, S), torch.tensor([[[0, 1, 0], [0, 0, 1]]]).bool())
    assert_close(build.build_sparsity_layout_full(x, S), full(1, 2, 3))
    left, right = torch.rand(2, 5, 3) < 0.3, torch.rand(2, 3, 6) < 0.3
    rows, columns = left.any(2, keepdim=True), right.any(1, keepdim=True)
    assert_close(build.build_sparsity_layout_matmul(left.int(), right), product(left, right))
    assert_close(build.build_sparsity_layout_matmul_fast(left, right), rows & columns)
    assert_close(build.build_sparsity_layout_matmul_outer(left, right), rows | columns)


def test_shapes(bs):
    x = torch.randn(2, 3, 32, 16).mT
    flat, shape = bs.utils.do_shape_blocksparse(x)
    assert flat.is_contiguous()
    assert (flat.shape, shape) == ((6, 16, 32), x.shape)
    assert torch.equal(bs.utils.undo_shape_blocksparse(flat[..., :5], shape), x[..., :5])


@pytest.mark.parametrize("bias", ["none", "own", "given"])
def test_linear(bs, bias):
    mask, linear = layout(2, 3, 2), torch.nn.Linear(32, 48, bias != "none")
    x, given, cache = blocks(mask), torch.randn(48, requires_grad=True) if bias == "given" else None, {}
    used = linear.bias if given is None else given
    for _ in range(2):
        for out, made in (
            bs.utils.apply_torch_linear(x, mask, S, linear, bias=given),
            bs.utils.apply_torch_linear_cached(x, mask, S, linear, given, layout_cache=cache),
        ):
            assert torch.equal(made, mask.any(-1, True).expand(2, 3, 3) | (used is not None))
            want = functional.linear(densified(x, mask), linear.weight, used)
            assert_matches(out, want, made, x, linear.weight, *([] if used is None else [used]))
        linear.weight.data.mul_(2)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("name", ["spectral_norm", "weight_norm", "prune"])
def test_linear_with_a_weight_that_a_hook_computes(bs, name):
    mask, linear = layout(2, 3, 2), torch.nn.Linear(32, 48)
    if name == "prune":
        prune.l1_unstructured(linear, "weight", 0.5)
    else:
        getattr(torch.nn.utils, name)(linear)
    x, parameters = blocks(mask), list(linear.eval().parameters())
    for _ in range(2):
        for parameter in parameters:
            parameter.data.mul_(2)
        out, made = bs.utils.apply_torch_linear(x, mask, S, linear)
        assert_matches(out, linear(densified(x, mask)), made, x, *parameters)


@pytest.mark.parametrize("with_kwargs", [False, True])
def test_linear_with_a_weight_that_the_programs_own_hook_computes(bs, with_kwargs):
    mask, linear, seen = layout(2, 3, 2), torch.nn.Linear(32, 48), []
    x, raw = blocks(mask), linear._parameters.pop("weight")

    def hook(layer, inputs, *keywords):
        layer.weight = raw.tanh()
        seen.append(inputs[0])

    linear.register_forward_pre_hook(hook, with_kwargs=with_kwargs)
    for _ in range(2):
        raw.data.mul_(2)
        out, made = bs.utils.apply_torch_linear(x, mask, S, linear)
        assert_matches(out, linear(densified(x, mask)), made, x, raw)
        assert_close(*seen[-2:])


def test_what_is_saved_loads_as_weights(bs):
    mask, cache, file = layout(2, 3, 2), {}, io.BytesIO()
    x = bs.ops.to_sparse(torch.randn(2, 3 * S, 2 * S), mask, S, layout_cache=cache)
    torch.save((x, cache), file)
    loaded, cache = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert type(loaded) is type(x) is bs.BlksprsTensor
    assert torch.equal(bs.ops.to_dense(loaded, mask, S, layout_cache=cache), bs.ops.to_dense(x, mask, S))


def test_functions_of_rows(bs):
    mask, norm, seen = layout(2, 3, 2), torch.nn.LayerNorm(32), []
    x = blocks(mask)
    out = bs.utils.apply_torch_normalisation(x, mask, S, normalisation=norm)
    assert_matches(out, norm(densified(x, mask)), mask, x, norm.weight)
    bs.utils.apply_function_applicable_row_wise(x, mask, S, function=lambda rows: seen.append(rows) or rows)
    assert torch.equal(seen[0], densified(x, mask)[mask.any(-1).repeat_interleave(S, 1)][None])
    assert set((bs.utils.apply_torch_dropout(x, mask, S, dropout=torch.nn.Dropout(0.5)) / x).unique().tolist()) == {
        0,
        2,
    }


@generations("1.4")
@pytest.mark.parametrize("block", [1, 4, 32])
def test_first_generation(bs, block):
    mask, other, at, hint = layout(2, 3, 2), layout(2, 2, 3), layout(2, 3, 3), {"triton_block_size": block}
    x, y = blocks(mask, block), blocks(other, block)
    dense, seen = densified(x, mask), elements(mask, block)
    assert type(bs.to_sparse(dense, mask, block)) is torch.Tensor
    assert_matches(bs.to_sparse(dense, at[..., :2], block, **hint), dense, at[..., :2], x)
    assert_matches(bs.to_dense(x, mask, block, 7, 1), dense.where(seen, 7), None, x)
    assert_matches(bs.matmul(x, mask, y, other, at, block, **hint), dense @ densified(y, other), at, x, y)
    assert_matches(bs.softmax(x, mask, block, 1), softmax(dense, seen), mask, x)
    assert_matches(bs.exp(x, block, **hint), dense.exp(), mask, x)
    out, made = bs.transpose(x, mask, block, **hint)
    assert_matches(out, dense.mT, made, x)
    assert torch.equal(bs.layout.build_sparsity_layout(dense, block, **hint), mask)

    index = indices(mask, -1, 3 * block + 1, block)
    places = densified(index, mask)
    inside, places, z = (places >= 0) & (places < 3 * block), places % (3 * block), blocks(at, block)
    assert_matches(bs.gather(z, at, index, mask, block, **hint), densified(z, at).gather(2, places) * inside, mask, z)
    zeros = torch.zeros(2, 3 * block, 3 * block)
    assert_matches(
        bs.scatter_reduce(x, mask, index, at, block, **hint), zeros.scatter_add(2, places, dense * inside), at, x
    )
    hits = zeros.scatter_add(2, places, (inside & seen).float()).clamp_max(1)
    assert_matches(bs.scatter(torch.ones_like(x), mask, index, at, block, **hint), hits, at)
    made = bs.layout.build_distribution_layout(index, mask, zeros.shape, block, **hint)
    assert torch.equal(made, any_within(hits, block))


@generations("1.4")
@pytest.mark.parametrize("block", [2, 16])
def test_first_generation_misc(bs, block):
    mask = layout(2, 3, 3)
    x = -blocks(mask, block).abs()
    dense, filled = densified(x, mask), mask.any(-1, keepdim=True)
    peaks = dense.where(elements(mask, block), -math.inf).amax(-1, keepdim=True)
    for function, want, fill in (
        (bs.misc.row_wise_sum, dense.sum(-1, True), 0),
        (bs.misc.row_wise_max, peaks, -math.inf),
    ):
        out, made = function(x, mask, block, False, 2)
        assert torch.equal(made, filled)
        assert_matches(out, functional.pad(want, (0, block - 1), value=fill), filled)
        assert_matches(bs.misc.row_wise_add(x, mask, out, block, 2), dense + want, mask)
        assert_matches(bs.misc.row_wise_sub(x, mask, function(x, mask, block, True)[0], block), dense - want, mask)
    rows, columns = torch.randn(2, 2, 3 * block)
    assert_matches(bs.misc.broadcast_add(rows, columns, mask, block, 2), rows[:, :, None] + columns[:, None], mask)
    assert_matches(bs.misc.broadcast_sub(rows, columns, mask, block), rows[:, :, None] - columns[:, None], mask)
    out, made = bs.misc.repeat_interleave(x, mask, 2, block, 2)
    assert torch.equal(made, mask.repeat_interleave(2, 0))
    assert_matches(out, dense.repeat_interleave(2, 0), made)
    assert not out.requires_grad


@generations("1.4")
@pytest.mark.parametrize(("before", "after"), [(32, 16), (16, 32), (16, 4), (8, 32)])
def test_first_generation_adapts_to_a_tensor_alone(bs, before, after):
    mask = layout(2, 3, 2)
    x = blocks(mask, before)
    dense = functional.pad(densified(x, mask), (0, -2 * before % after, 0, -3 * before % after))
    made = bs.layout.build_sparsity_layout_adaption(x, mask, before, after, 4)
    assert torch.equal(made, any_within(dense, after))
    assert_matches(bs.ops.conversion.adapt_layout(x, mask, before, after), dense, made, x)
    given = {"sparsity_layout_to": full(*made.shape)}
    assert_matches(bs.ops.conversion.adapt_layout(x, mask, before, after, given, 4), dense, full(*made.shape), x)
    with pytest.raises(ValueError, match="triton_block_size must be at most"):
        bs.ops.conversion.adapt_layout(x, mask, before, after, triton_block_size=max(before, after))
