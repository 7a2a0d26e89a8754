"""Layouts, their builders, and the ways into and out of a `BlockSparse`."""

import copy
import gc
import io
import operator
import pickle
import weakref

import pytest
import torch
from torch.nn import functional
from torch.utils import _pytree as pytree

import foveal
from foveal import sparse
from foveal.sparse import BlockSparse, Layout
from tests.support.paths import STORED
from tests.support.sparse_cases import MASKS, elements

FILE = STORED / "sparse-1.pt"
STORED_MASK = torch.tensor([[[0, 1, 1], [0, 0, 0]], [[1, 0, 0], [1, 0, 1]]], dtype=torch.bool)
STORED_VALUES = (torch.arange(5 * 256) % 251).view(5, 16, 16).bfloat16()


def blocks_holding(dense, block):
    return functional.max_pool2d(dense.float(), block).bool()


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float16])
def test_a_layout_is_a_snapshot_of_its_mask(make_native, dtype):
    mask = STORED_MASK.to(make_native.device, dtype).mT.contiguous().mT
    layout = Layout(mask)
    mask.zero_()
    layout.mask.zero_()
    assert torch.equal(layout, STORED_MASK.to(make_native.device))
    assert torch.equal(layout.mT, STORED_MASK.mT.to(make_native.device))
    assert (layout.shape, layout.count, layout.density, layout.device) == ((2, 2, 3), 5, 5 / 12, mask.device)


def test_derived_layouts_are_made_once_and_hold_no_partner(make_native):
    first, second = make_native.layout(4, 4), make_native.layout(2, 4, 4)
    for derive in operator.or_, operator.and_, operator.matmul:
        assert derive(first, second) is derive(first, second)
    assert first.mT is first.mT
    assert torch.equal(first | second, first.mask | second.mask)
    assert torch.equal(first & second.mask, first.mask & second.mask)
    everything = make_native.layout(4, 4, kind="all")
    assert first | everything is everything
    assert first & everything is first
    gc.disable()
    try:
        references = weakref.ref(second), weakref.ref(everything)
        del second, everything
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_results_for_passing_partners_do_not_pile_up():
    lasting = Layout(torch.eye(8))
    results = [weakref.ref(lasting | Layout(torch.eye(8).roll(1, 0))) for _ in range(20)]
    assert sum(result() is not None for result in results) <= 1


@pytest.mark.parametrize(("block", "new"), [(16, 16), (16, 64), (64, 16)])
def test_layout_of_values(make_native, block, new):
    dense = make_native.dense(2, 128, 192) * (torch.rand(2, 128, 192) < 2e-4).to(make_native.device)
    dense[1, 70, 3] = torch.nan
    x = BlockSparse.from_dense(dense, sparse.full_layout(dense.shape, block, device=dense.device), block)
    assert x.layout.density == 1
    for source in dense, x, BlockSparse.from_dense(dense, None, block):
        assert torch.equal(sparse.layout_of(source, new), blocks_holding(dense != 0, new))
    assert sparse.layout_of(BlockSparse.from_dense(torch.zeros_like(dense), None, block), new).count == 0


def test_product_layouts():
    left, right = torch.tensor([[1, 0], [0, 0]]), torch.tensor([[1, 0, 0], [0, 1, 0]])
    found = {rule: sparse.product_layout(left, right, rule).mask.int().tolist() for rule in ("exact", "both", "either")}
    assert found == {"exact": [[1, 0, 0], [0, 0, 0]], "both": [[1, 1, 0], [0, 0, 0]], "either": [[1, 1, 1], [1, 1, 0]]}


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_reached_layout(make_native, dim):
    shape = 3, 64, 96
    index = make_native.indices(2, 2, 3, low=shape[dim] // 3, high=shape[dim] * 2 // 3)
    ones = index.map(torch.ones_like).to_dense()
    touched = ones.new_zeros(shape).scatter_add_(dim, index.to_dense(), ones)
    assert torch.equal(sparse.reached_layout(index, dim, shape), blocks_holding(touched, 16))


@pytest.mark.parametrize("window", [None, 1, 16, 17, 18, 20, 33, 10**30])
def test_causal_builders_keep_just_the_blocks_needed(window):
    lengths, numbers = [70, 0, 32, 5], torch.arange(80)
    behind = numbers[:, None] - numbers
    visible = (
        (behind >= 0) & (behind < min(window or 80, 80)) & (numbers[:, None] < torch.tensor(lengths)[:, None, None])
    )
    layout = sparse.causal_layout(lengths, 16, window)
    assert (layout.mask >= blocks_holding(visible, 16)).all()
    assert torch.equal(layout.mask[2], blocks_holding(visible, 16)[2])
    for within in layout, sparse.full_layout(visible.shape, 16):
        mask = sparse.causal_mask(lengths, within, 16, window)
        assert torch.equal(elements(within.mask, 16) & ~mask.to_dense(), visible)
        assert mask.values.flatten(1).any(1).all()
    assert sparse.causal_layout([], 16).shape == (0, 0, 0)


def test_row_striped():
    assert Layout(torch.tensor([[1, 1], [0, 0]])).is_row_striped() is True
    assert Layout(torch.tensor([[1, 1], [0, 1]])).is_row_striped() is False


def test_a_layout_as_a_pattern():
    pattern = Layout(STORED_MASK).pattern(32)
    assert isinstance(pattern, foveal.Blocks)
    assert torch.equal(pattern.to_dense(64, 96, heads=2)[0], elements(STORED_MASK, 32))


def test_repr():
    x = BlockSparse(STORED_VALUES.clone(), STORED_MASK).requires_grad_()
    facts = "shape=(2, 32, 48), block_size=16, blocks=5, density=0.417, dtype=torch.bfloat16, device='cpu'"
    assert repr(x) == f"BlockSparse({facts}, requires_grad=True)"
    assert repr(pytree.tree_map(lambda _: 1, x)) == "BlockSparse(1, Layout(shape=(2, 2, 3), count=5, device='cpu'))"


def test_to_and_pytrees(make_native):
    x = make_native.sparse(2, 3)
    assert x.to(x.dtype) is x
    wide = x.to(torch.float64)
    assert (wide.dtype, wide.layout, x.to(wide).dtype) == (torch.float64, x.layout, torch.float64)
    leaves, spec = pytree.tree_flatten({"x": x})
    assert leaves[0] is x.values
    assert pytree.tree_structure({"x": wide}) == spec
    assert torch.equal(pytree.tree_map(torch.neg, x).to_dense(), -x.to_dense())
    for device in "cpu", "meta":
        moved = pytree.tree_map(lambda values, device=device: values.to(device), x)
        assert moved.layout.device.type == device
        assert moved.layout is wide.to(device).layout
    assert (moved.softmax().mT @ moved.to_dense()).shape == (48, 48)
    assert torch.equal(x.to("cpu").to_dense(), x.to_dense().cpu())


@pytest.mark.filterwarnings("ignore:Sparse BSR")
@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize("batch", [(), (3,), (2, 2)])
def test_bsr(make_native, kind, batch):
    x = make_native.sparse(*batch, 3, 4, kind=kind)
    bsr = x.to_bsr()
    torch._validate_sparse_bsr_tensor_args(bsr.crow_indices(), bsr.col_indices(), bsr.values(), bsr.shape)
    assert torch.equal(bsr.to_dense(), x.to_dense())
    assert torch.equal(BlockSparse.from_bsr(bsr).to_dense(), x.to_dense())


@pytest.mark.filterwarnings("ignore:Sparse BSR")
@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("form", ["dense", "alike", "other blocks"])
def test_to_bsr_takes_any_gradient(make_native, deterministic, batch, form):
    mask = STORED_MASK.to(make_native.device)[slice(None) if batch else 1]
    dense, grad = make_native.randn(2, *mask.shape[:-2], *(16 * side for side in mask.shape[-2:]))
    x = BlockSparse.from_dense(dense.requires_grad_(), mask, 16)
    given = {"dense": lambda: grad, "alike": BlockSparse.from_dense(grad, mask, 16).to_bsr}
    (got,) = torch.autograd.grad(x.to_bsr(), dense, given.get(form, lambda: grad.to_sparse_bsr(8))())
    assert torch.equal(got, BlockSparse.from_dense(grad, mask, 16).to_dense())


def test_to_bsr_ignores_the_default_device():
    x = BlockSparse(torch.randn(5, 16, 16), STORED_MASK)
    with torch.device("meta"):
        bsr = x.to_bsr()
    assert torch.equal(bsr.to_dense(), x.to_dense())


def test_a_round_trip_through_bsr_has_second_derivatives_and_its_own_memory():
    values = torch.randn(5, 16, 16, requires_grad=True)
    x, before = BlockSparse(values, STORED_MASK), values.detach().clone()
    (first,) = torch.autograd.grad(BlockSparse.from_bsr(x.to_bsr()).values.pow(3).sum(), values, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), values)[0], 6 * before)
    BlockSparse(values[2:], STORED_MASK[1]).to_bsr().detach().mul_(2)
    assert torch.equal(values, before)


def test_bsr_from_pytorch_with_gradients_and_unsorted_columns():
    x = BlockSparse(torch.randn(5, 16, 16, requires_grad=True), STORED_MASK)
    dense = x.to_dense().detach()[1]
    assert torch.equal(BlockSparse.from_bsr(dense.to_sparse_bsr(16)).layout, STORED_MASK[1])
    BlockSparse.from_bsr(x.to_bsr()).to_dense().square().sum().backward()
    assert torch.equal(x.grad.values, 2 * x.values)
    unsorted = torch.sparse_bsr_tensor([0, 2], [1, 0], x.values.detach()[:2], (16, 32), check_invariants=False)
    assert torch.equal(BlockSparse.from_bsr(unsorted).values, x.values[[1, 0]])


def saved(thing):
    buffer = io.BytesIO()
    torch.save(thing, buffer)
    return io.BytesIO(buffer.getvalue())


def test_saving_keeps_values_and_sharing(make_native):
    x = make_native.sparse(2, 3, 4).requires_grad_()
    pair = [x, x.detach().exp()]
    copies = [torch.load(saved(pair), weights_only=True), pickle.loads(pickle.dumps(pair)), copy.deepcopy(pair)]
    for first, second in copies:
        assert first.requires_grad
        assert first.values.data_ptr() != x.values.data_ptr()
        assert first.layout is second.layout
        assert torch.equal(first.to_dense(), x.to_dense())
    for device in "cpu", "meta":
        assert torch.load(saved(x), weights_only=True, map_location=device).mT.layout.device.type == device


def test_format_1_opens():
    stored = torch.load(FILE, weights_only=True)
    assert torch.equal(stored["tensor"].values, STORED_VALUES)
    assert torch.equal(stored["tensor"].layout, STORED_MASK)
    assert stored["layout"] is stored["tensor"].layout
    assert torch.equal(stored["tensor"].to_dense()[1, 16:, 32:], STORED_VALUES[4])


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        (BlockSparse, {"version": 2}, "format version 2, and this foveal reads 1"),
        (Layout, {"version": 2}, "format version 2, and this foveal reads 1"),
        (Layout, {"count": 9}, "damaged"),
        (Layout, {"mask": None}, "damaged"),
        (BlockSparse, {"layout": None}, "damaged"),
        (BlockSparse, {"values": STORED_VALUES[:4]}, "got 4 and 5"),
    ],
)
def test_files_that_are_newer_or_damaged(monkeypatch, kind, change, message):
    state = kind.__getstate__
    monkeypatch.setattr(kind, "__getstate__", lambda self: state(self) | change)
    with pytest.raises(ValueError, match=message):
        torch.load(saved(BlockSparse(STORED_VALUES, STORED_MASK)), weights_only=True)
