"""Products of block-sparse tensors in every form, and linear layers."""

import functools

import pytest
import torch

from foveal import sparse
from foveal.sparse import BlockSparse
from tests.support.sparse_cases import MASKS, compare, present

pytestmark = pytest.mark.usefixtures("deterministic")
FORMS = ["sd", "ds", "ss", "ss dense", "sd at", "ds at", "ss at", "dd at"]


def check(make, form, rows, inner, columns, *, block=16, kind="random", batches=((), (), ()), view=lambda x: x):
    """Sizes count blocks. One that no sparse matrix has may be a fraction."""
    operands = []
    for letter, batch, grid in zip(form[:2], batches, ((rows, inner), (inner, columns)), strict=False):
        if letter == "s":
            operands.append(make.sparse(*batch, *grid, block=block, kind=kind).map(view))
        else:
            operands.append(view(make.dense(*batch, *(int(size * block) for size in grid))))
    at, mask = None, None
    if "at" in form:
        at = make.layout(*batches[2], rows, columns, kind=kind)
        mask = at.mask.expand(*torch.broadcast_shapes(*batches), rows, columns)
    elif form == "ss":
        mask = operands[0].layout.mask.float() @ operands[1].layout.mask.float() > 0

    def dense(left, right):
        return left @ right if mask is None else (left @ right).expand(*mask.shape[:-2], -1, -1)

    compare(functools.partial(sparse.matmul, at=at, dense="dense" in form), dense, *operands, layout=mask)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_in_every_dtype(make_any, form):
    check(make_any, form, 3, 2, 3, batches=[(1 if make_any.is_interpreted else 2,)] * 3)


@pytest.mark.parametrize("kind", MASKS[1:])
@pytest.mark.parametrize("form", FORMS)
def test_empty_rows_no_blocks_and_all(make, form, kind):
    check(make, form, 2, 3, 2, kind=kind)


@pytest.mark.parametrize("length", [0, 1, 24, 37, 300])
@pytest.mark.parametrize("form", ["sd", "ds", "dd at"])
def test_the_dense_side_has_any_length(make, form, length):
    free = length / 16
    check(make, form, *{"sd": (2, 2, free), "ds": (free, 2, 2), "dd at": (2, free, 2)}[form])


@pytest.mark.parametrize("block", [32, 64, 128, 256])
@pytest.mark.parametrize("form", ["sd", "ds", "ss"])
def test_block_sizes(make, form, block):
    few = make.is_interpreted and block > 64
    check(make, form, *((1, 1, 1) if few else (2, 3, 2)), block=block, kind="all" if few else "random")


@pytest.mark.parametrize("form", ["sd", "ss dense"])
def test_lines_longer_than_a_chunk(make, form):
    check(make, form, 1, 70, 1)


@pytest.mark.parametrize(
    "batches",
    [((), (2,), ()), ((2,), (), (2,)), ((2, 1), (2,), (1,)), ((1, 2), (2, 2), (2, 1)), ((), (), (2,)), ((0,), (), ())],
)
@pytest.mark.parametrize("form", ["sd", "ds", "ss", "dd at"])
def test_batches_broadcast(make, form, batches):
    check(make, form, 1, 2, 1, batches=batches)


@pytest.mark.parametrize("sizes", [(0, 2, 2), (2, 0, 2), (2, 2, 0)])
@pytest.mark.parametrize("form", FORMS)
def test_empty_axes(make, form, sizes):
    check(make, form, *sizes)


VIEWS = {
    "transposed": lambda x: x.mT.contiguous().mT,
    "misaligned": lambda x: torch.cat([x[..., :1], x], -1)[..., 1:],
    "every other": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "expanded": lambda x: x[..., :1, :].expand_as(x),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("form", ["sd", "ss"])
def test_views(make, form, view):
    check(make, form, 2, 2, 2, view=VIEWS[view])


def test_an_expanded_gradient(make):
    operands = make.sparse(2, 3), make.dense(48, 8)
    compare(torch.matmul, torch.matmul, *operands, grad=lambda out: out.new_ones(()).expand_as(out))


def test_operators_and_vectors(make):
    x = make.sparse(2, 2, 3)
    for left, right in (x, make.dense(48)), (make.dense(32), x), (make.dense(5, 32), x), (x, make.dense(48, 5)):
        compare(lambda a, b: a @ b, torch.matmul, left, right)


def test_absent_blocks_meet_nothing(make):
    """Dense PyTorch would multiply their zeros with the infinities."""
    left = BlockSparse(make.dense(1, 16, 16), torch.tensor([[1, 0]], device=make.device))
    right = make.dense(32, 16)
    want, right[16:] = left @ right, torch.inf
    assert torch.equal(left @ right, want)
    assert torch.equal((left @ BlockSparse.from_dense(right, None, 16)).to_dense(), want)


@pytest.mark.parametrize("form", ["sd", "dd at"])
def test_long_sums_are_float32(make_any, form):
    """A half-precision running sum of ones would stop at 256 or 2048."""
    ones = torch.ones(16, 2560, device=make_any.device, dtype=make_any.dtype)
    left = ones if form == "dd at" else BlockSparse.from_dense(ones, None, 16)
    out = sparse.matmul(left, ones.mT, at=make_any.layout(1, 1, kind="all") if form == "dd at" else None)
    assert ((out.values if form == "dd at" else out) == 2560).all()


@pytest.mark.parametrize("has_bias", [False, True])
def test_linear(make_any, has_bias):
    x = make_any.sparse(2, 2, 3, kind="holes")
    operands = x, make_any.dense(32, 48), make_any.dense(32)
    mask = (x.layout.mask.any(-1, keepdim=True) | has_bias).expand(2, 2, 2)
    compare(sparse.linear, torch.nn.functional.linear, *operands[: 2 + has_bias], layout=mask)


def test_layers_take_it_and_see_their_updates(make_native):
    x, layer = make_native.sparse(2, 3), torch.nn.Linear(48, 16, device=make_native.device, dtype=make_native.dtype)
    for _ in range(2):
        compare(
            layer, lambda dense: layer(dense.to(x.dtype)).to(dense.dtype), x, layout=torch.ones(2, 1).to(present(x))
        )
        with torch.no_grad():
            layer.weight.mul_(2)


def test_a_sparse_weight(make):
    operands = make.dense(2, 5, 48), make.sparse(2, 3), make.dense(32)
    compare(torch.nn.functional.linear, torch.nn.functional.linear, *operands)
