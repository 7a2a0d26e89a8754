"""Every block-sparse operation but products and attention, against dense PyTorch."""

import operator

import pytest
import torch
from torch.nn import functional

from foveal import sparse
from foveal.sparse import BlockSparse
from foveal.sparse import _autograd as sparse_autograd
from tests.sparse.test_products import VIEWS
from tests.support.sparse_cases import MASKS, compare, compressed, dense_softmax, densified, elements, present

pytestmark = pytest.mark.usefixtures("deterministic")
kinds = pytest.mark.parametrize("kind", MASKS)


def test_values_are_in_row_major_order(make):
    x = torch.arange(4.0).view(1, 2, 2).to(make.device, make.dtype)
    stored = BlockSparse.from_dense(elements(x, 16), torch.tensor([[[0, 1], [1, 1]]], device=make.device), 16)
    assert stored.values[:, 0, 0].tolist() == [1, 2, 3]


@kinds
def test_conversions_and_transpose(make_any, kind):
    x = make_any.sparse(2, 3, 5, kind=kind)
    mask = x.layout.mask
    compare(BlockSparse.to_dense, lambda d: d, x, exact=True)
    compare(lambda s: s.to_dense(-torch.inf), lambda d: d.masked_fill(~present(x), -torch.inf), x, exact=True)
    dense = make_any.dense(*x.shape)
    compare(lambda d: BlockSparse.from_dense(d, x.layout, 16), lambda d: d, dense, layout=mask, exact=True)
    compare(lambda s: s.mT, lambda d: d.mT, x, layout=mask.mT, exact=True)


@pytest.mark.parametrize("block", [32, 64, 128])
@pytest.mark.parametrize("batch", [(), (2, 1)])
def test_moves_of_larger_blocks(make, block, batch):
    x = make.sparse(*batch, 2, 3, block=block)
    compare(lambda s: s.transpose(-1, -2).to_dense(), lambda d: d.mT, x, exact=True)
    dense, mask = make.dense(2, 2, *x.shape[-2:]), x.layout.mask.expand(2, 2, 2, 3)
    compare(lambda d: BlockSparse.from_dense(d, x.layout, block), lambda d: d, dense, layout=mask, exact=True)


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        (torch.bool, True),
        (torch.uint8, 200),
        (torch.int64, 2**60 + 1),
        (torch.float64, 0.1),
        (torch.bfloat16, -0.0),
        (torch.complex64, 2),
    ],
)
def test_any_dtype_moves_exactly(make, dtype, fill):
    layout = make.layout(2, 3)
    dense = torch.randint(0, 100, (32, 48), device=make.device).to(dtype)
    x = BlockSparse.from_dense(dense, layout, 16)
    got, want = x.mT.repeat(1, 1).to_dense(fill), dense.masked_fill(~present(x), fill).mT.contiguous()
    assert torch.equal(got.view(torch.uint8), want.view(torch.uint8))


@pytest.mark.parametrize("view", VIEWS)
def test_views(make, view):
    x, index = make.sparse(2, 3).map(VIEWS[view]), make.indices(2, 2, high=48).map(VIEWS[view])
    mask, visible, grad = x.layout.mask, present(x), lambda out: VIEWS[view](torch.randn_like(out))
    compare(lambda s: s.mT.to_dense(), lambda d: d.mT, x, exact=True, grad=grad)
    dense = VIEWS[view](make.dense(32, 48))
    compare(lambda d: BlockSparse.from_dense(d, x.layout, 16), lambda d: d, dense, layout=mask, exact=True, grad=grad)
    compare(BlockSparse.softmax, lambda d: dense_softmax(d, visible), x, layout=mask, grad=grad)
    compare(lambda s: s.sum(-1, True), lambda d: d.sum(-1, True), x, grad=grad)
    compare(lambda s: s.repeat(2, 1), lambda d: d.repeat(2, 1), x, layout=mask.repeat(2, 1), grad=grad)
    compare(lambda s, i: s.gather(1, i), lambda d, i: d.gather(1, i), x, index, layout=index.layout.mask, grad=grad)


@pytest.mark.parametrize(("block", "new"), [(16, 32), (32, 16), (16, 128), (128, 32), (32, 32)])
@pytest.mark.parametrize("kind", ["holes", "none"])
def test_reblock(make, block, new, kind):
    side = 2 * max(block, new)
    x = make.sparse(side // block, side // block, block=block, kind=kind)
    covering = functional.max_pool2d(present(x)[None].float(), new)[0].bool()
    compare(lambda s: s.reblock(new), lambda d: d, x, layout=covering, exact=True)
    at = make.layout(side // new, side // new)
    compare(lambda s: s.reblock(new, at=at), lambda d: d, x, layout=at.mask, exact=True)


@kinds
@pytest.mark.parametrize("dim", [-1, 1])
def test_softmax(make_any, kind, dim):
    x = make_any.sparse(1 if make_any.is_interpreted else 2, 3, 5, kind=kind)
    compare(lambda s: s.softmax(dim), lambda d: dense_softmax(d, present(x), dim), x, layout=x.layout.mask)


@pytest.mark.parametrize(("block", "columns"), [(16, 37), (16, 600), (64, 11), (256, 2)])
def test_one_row_far_longer_than_the_others(make, block, columns):
    mask = torch.zeros(1 if block > 64 or columns > 100 else 4, columns, dtype=torch.bool, device=make.device)
    mask[0] = mask[-1, 1] = True
    x = make.under(sparse.Layout(mask), block).map(lambda values: values * 4)
    compare(BlockSparse.softmax, lambda d: dense_softmax(d, present(x)), x, layout=mask)
    compare(lambda s: s.sum(-1), lambda d: d.sum(-1), x)
    compare(lambda s: s.amax(-1), lambda d: d.masked_fill(~present(x), -torch.inf).amax(-1), x)


def test_softmax_of_extreme_rows(make_any):
    mask = torch.zeros(8, 6, dtype=torch.bool, device=make_any.device)
    mask[0] = True  # So its first row has several chunks.
    dense, limits = make_any.dense(128, 96), torch.finfo(make_any.dtype)
    dense[0], dense[1, :80], dense[2], dense[3, ::2], dense[3, 1::2] = (
        -torch.inf,
        -torch.inf,
        limits.min,
        limits.min,
        limits.max,
    )
    dense[4, 16:], dense[5, :80], dense[6, 90] = -torch.inf, limits.min, torch.nan
    x = BlockSparse.from_dense(dense, mask, 16)
    visible = present(x) & (dense != -torch.inf)
    compare(BlockSparse.softmax, lambda d: dense_softmax(d.masked_fill(~visible, 0), visible), x, layout=mask)


@kinds
@pytest.mark.parametrize("dim", [-1, -2])
def test_sums_and_maxima(make_any, kind, dim):
    x = make_any.sparse(2, 2, 3, kind=kind).map(lambda values: values - 5)
    compare(lambda s: s.sum(dim), lambda d: d.sum(dim), x)
    compare(lambda s: s.amax(dim, True), lambda d: d.masked_fill(~present(x), -torch.inf).amax(dim, True), x)


def test_maxima_share_ties_and_keep_nan(make):
    x = make.sparse(1, 3, kind="all").map(torch.round)
    compare(lambda s: s.amax(-1), lambda d: d.amax(-1), x)
    x.values[1, 2, 3], x.values[0, 5, 0] = torch.nan, torch.inf
    torch.testing.assert_close(x.amax(-1), x.to_dense().amax(-1), equal_nan=True, rtol=0, atol=0)


def test_sums_are_float32_in_backward_too(make_any):
    """A half-precision running sum of ones would stop at 256 or 2048."""
    count = 64 if make_any.is_interpreted else 2560
    x = make_any.sparse(1, 1, kind="all").requires_grad_()
    many = x.repeat(1, count)
    many.values.backward(torch.ones_like(many.values))
    assert (x.grad.values == count).all()
    ones = many.detach().map(torch.ones_like)
    rows = make_any.dense(16, 1).requires_grad_()
    (ones + rows).values.backward(ones.values)
    assert (rows.grad == 16 * count).all()
    firsts = ones.map(lambda values: torch.zeros_like(values, dtype=torch.int32))
    assert (ones.scatter_sum(-1, firsts, x.layout).values[0, :, 0] == 16 * count).all()


@pytest.mark.parametrize("name", ["exp", "tanh", "abs", "relu", "sigmoid", "__neg__"])
def test_elementwise_methods(make_native, name):
    x, call = make_native.sparse(2, 3), operator.methodcaller(name)
    compare(call, call, x, layout=x.layout.mask)


@pytest.mark.parametrize(
    "function",
    [
        torch.erf,
        functional.gelu,
        torch.nn.SiLU(),
        lambda x: torch.clamp(x, max=0.5),
        lambda x: torch.rsqrt(x * x + 2).log().abs().sqrt(),
        lambda x: (2 - x) * 3 / 4 + 1,
        lambda x: 1 / (x**2 + 1) - 2**x,
        lambda x: torch.tensor(2.0) * x,
    ],
)
def test_functions_and_numbers(make_native, function):
    x = make_native.sparse(2, 3)
    compare(function, function, x, layout=x.layout.mask)


@pytest.mark.parametrize("batches", [((2,), (2,)), ((), (2,)), ((2, 1), (3,))])
@pytest.mark.parametrize("kind", ["random", "none"])
def test_arithmetic_between_layouts(make, batches, kind):
    x, y = make.sparse(*batches[0], 2, 3), make.sparse(*batches[1], 2, 3, kind=kind)
    first, second = x.layout.mask, y.layout.mask
    for function in operator.add, operator.sub:
        compare(function, function, x, y, layout=first | second)
    compare(operator.mul, operator.mul, x, y, layout=first & second)


def test_arithmetic_under_one_layout(make_any):
    x = make_any.sparse(2, 3)
    y = make_any.under(sparse.Layout(x.layout.mask)).abs() + 1
    for function in operator.add, operator.mul, torch.maximum:
        assert compare(function, function, x, y, layout=x.layout.mask).layout is x.layout
    compare(operator.truediv, lambda a, b: a / b.masked_fill(~present(x), 1), x, y, layout=x.layout.mask)
    assert torch.equal((x < y).values, x.values < y.values)
    assert torch.equal((x == 0).values, x.values == 0)


@pytest.mark.parametrize("shape", [(2, 32, 1), (32, 1), (48,), (2, 1, 48), (2, 1, 1), (1,), (2, 32, 48), (32, 48)])
@pytest.mark.parametrize("function", [operator.add, operator.sub, operator.mul])
def test_arithmetic_with_dense_rows_columns_and_matrices(make, shape, function):
    x, dense = make.sparse(2, 2, 3, kind="holes" if len(shape) == 2 else "random"), make.dense(*shape)
    compare(function, function, x, dense, layout=x.layout.mask)
    compare(function, function, dense, x, layout=x.layout.mask)


def test_softmax_from_its_parts(make_any):
    def parts(x):
        weights = (x - x.amax(-1, keepdim=True)).exp()
        return weights / weights.sum(-1, keepdim=True)

    x = make_any.sparse(2, 3, kind="all")
    compare(parts, parts, x, layout=x.layout.mask)


@kinds
def test_broadcast_add_and_sub(make_any, kind):
    layout = make_any.layout(2, 2, 3, kind=kind)
    for function, sign in (sparse.broadcast_add, 1), (sparse.broadcast_sub, -1):
        compare(
            lambda r, c, function=function: function(r, c, layout),
            lambda r, c, sign=sign: r[..., None] + sign * c[..., None, :],
            make_any.dense(2, 64),
            make_any.dense(96),
            layout=layout.mask,
        )


@pytest.mark.parametrize("dim", [0, 1, 2, -1])
@pytest.mark.parametrize("repeats", [True, False])
def test_gather_and_scatter_sum(make_any, dim, repeats):
    torch.use_deterministic_algorithms(repeats)
    far, grid = make_any.sparse(3, 3, 2, 3), [2, 2, 2, 2]
    grid[dim] = 4
    dtype = torch.int32 if repeats else torch.int64
    index = make_any.indices(*grid, high=far.shape[dim], dtype=dtype)
    compare(lambda s, i: s.gather(dim, i), lambda d, i: d.gather(dim, i.long()), far, index, layout=index.layout.mask)
    compare(
        lambda s, i: s.scatter_sum(dim, i, far.layout),
        lambda d, i: d.new_zeros(far.shape).scatter_add(dim, i.long(), d * present(index)),
        make_any.sparse(*grid),
        index,
        layout=far.layout.mask,
    )


@pytest.mark.parametrize(("own", "other"), [("none", "all"), ("all", "none"), ("all", "all")])
def test_gather_and_scatter_of_large_or_no_blocks(make, own, other):
    torch.use_deterministic_algorithms(False)
    far, index = make.sparse(1, 2, block=64, kind=other), make.indices(1, 1, high=128, block=64, kind=own)
    compare(lambda s, i: s.gather(-1, i), lambda d, i: d.gather(-1, i), far, index, layout=index.layout.mask)


@pytest.mark.parametrize("wild", [2**31, 2**32, 2**32 + 1, -(2**32), 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("dim", [-3, -2, -1])
def test_wild_indices_reach_nothing_in_operators_that_do_not_check(make, wild, dim):
    torch.use_deterministic_algorithms(False)
    x = make.sparse(1, 1, 1, kind="all")
    index = torch.full_like(x.values, wild, dtype=torch.int64)
    for primitive in sparse_autograd.gather, sparse_autograd.scatter_sum:
        assert not primitive(x.values, index, x._index, x._index, dim).any()
    assert not sparse_autograd.reached(index, x._index, x.layout.shape, dim).any()


def test_scatter_keeps_the_last_element_and_only_its_gradient(make):
    source, target = make.sparse(1, 2, kind="all").requires_grad_(), make.layout(1, 1, kind="all")
    index = BlockSparse.from_dense((torch.arange(32, device=make.device) % 8).expand(16, 32), source.layout, 16)
    out = source.scatter(-1, index, target).to_dense()
    assert torch.equal(out, functional.pad(source.to_dense()[:, 24:], (0, 8)))
    out.sum().backward()
    assert source.grad.to_dense().tolist() == [[0] * 24 + [1] * 8] * 16
    assert torch.equal(index.scatter(-1, index, target).to_dense()[:, :8], index.to_dense()[:, :8])


@kinds
@pytest.mark.parametrize("repeats", [(2, 1, 3), (2, 1, 2, 1), (1, 0, 1)])
def test_repeat(make, kind, repeats):
    x = make.sparse(2, 2, 2, kind=kind)
    mask = x.layout.mask.repeat(repeats)
    compare(lambda s: s.repeat(*repeats), lambda d: d.repeat(repeats), x, layout=mask)
    at = make.layout(*mask.shape)
    compare(lambda s: s.repeat(repeats, at=at), lambda d: d.repeat(repeats), x, layout=mask & at.mask)


@pytest.mark.parametrize("dim", [0, 1])
def test_repeat_interleave(make_any, dim):
    x, call = make_any.sparse(2, 2, 1, 2), operator.methodcaller("repeat_interleave", 3, dim)
    mask = call(x.layout.mask)
    compare(call, call, x, layout=mask)
    at = make_any.layout(*mask.shape)
    compare(lambda s: s.repeat_interleave(3, dim, at=at), call, x, layout=mask & at.mask)


@pytest.mark.parametrize("batch", [(), (2,), (2, 2)])
@pytest.mark.parametrize("block", [16, 128])
def test_split_and_merge(make, batch, block):
    def split(dense):
        return torch.stack((dense if batch else dense[None]).chunk(3, -1), -3).flatten(-4, -3)

    x = make.sparse(*batch, 2 if block == 16 else 1, 6 if block == 16 else 3, block=block)
    parts = compare(lambda s: s.split(3), split, x, layout=split(x.layout.mask), exact=True)
    merged = parts.merge(3).reshape(x.shape)
    assert torch.equal(merged.values, x.values)
    assert torch.equal(merged.layout.mask, x.layout.mask)


def test_reshape_keeps_the_values(make_native):
    x = make_native.sparse(2, 3, 1, 2)
    flat = x.reshape(-1, 16, 32)
    assert flat.values is x.values
    assert torch.equal(flat.to_dense(), x.to_dense().flatten(0, 1))


@kinds
@pytest.mark.parametrize("function", [functional.layer_norm, functional.rms_norm])
def test_normalisation(make, kind, function):
    x = make.sparse(2, 2, 3, kind=kind)

    def call(rows, weight):
        return function(rows, (48,), weight, eps=1e-3)

    compare(call, call, x, make.dense(48), layout=x.layout.mask)


def test_a_function_of_rows_gets_only_those_with_blocks(make_native):
    x, seen = make_native.sparse(2, 3, 3, kind="holes"), []
    x.map_rows(lambda rows: seen.append(rows) or rows)
    assert torch.equal(seen[0], x.to_dense()[present(x).any(-1)])


def test_dropout(make_native):
    x, layer = make_native.sparse(4, 4, kind="all").requires_grad_(), torch.nn.Dropout(0.5)
    out = layer(x)
    kept = out.values != 0
    assert 0.45 < kept.float().mean() < 0.55
    assert torch.equal(out.values, 2 * x.values * kept)
    out.values.sum().backward()
    assert torch.equal(x.grad.values, 2.0 * kept.to(x.dtype))
    assert torch.equal(layer.eval()(x).values, x.values)


def test_the_references_invert_each_other():
    mask, values = torch.tensor([[True, False], [True, True]]), torch.randn(3, 16, 16)
    assert torch.equal(densified(values, mask)[16:, :16], values[1])
    assert torch.equal(compressed(densified(values, mask), mask, 16), values)
