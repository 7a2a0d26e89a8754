"""ninetoothed's rule for grids that differ, which only its drop-in follows: the first tensor sets the grid."""

import itertools
import math

import pytest
import torch

from foveal import tile
from foveal.tile import language as ntl
from tests.support.replacing import replaced
from tests.support.tile_cases import POISON, assert_equal, blockwise, interpreted, numbers, poisoned, result, source

OTHER = -5


@pytest.fixture(scope="module")
def nt():
    with replaced("ninetoothed") as package:
        yield package


def copy(x, out):
    out = x


def gather_and_mark(gathered, x, marked):
    gathered = x
    marked = ntl.program_id(0)


@pytest.mark.parametrize("constexpr", [False, True])
def test_each_tensor_unravels_the_program_by_its_own_grid_and_ends_with_it(nt, device, constexpr):
    matrices = [nt.Tensor(2, other=OTHER, shape_options={"constexpr": constexpr}) for _ in range(2)]
    kernel = nt.make(lambda *tensors: tensors, gather_and_mark, (nt.Tensor(1), *matrices))
    for shape in (2, 3), (1, 1), (2, 2), (3, 4), (2, 0), (0, 3):
        gathered, around, count = poisoned(6, device=device), poisoned(6, 6, device=device), math.prod(shape)
        kernel(gathered, numbers(*shape, device=device), around[: shape[0], : shape[1]])
        assert_equal(gathered, [at + 1 if at < count else OTHER for at in range(6)])
        expected = poisoned(6, 6)
        for at, place in zip(range(6), itertools.product(*map(range, shape)), strict=False):
            expected[place] = at
        assert_equal(around, expected)


def test_a_cache_update_beside_more_blocks_of_queries(nt, device):
    def application(query, new_key, slot, out):
        slot = new_key
        out = 2 * query

    kernel = nt.make(lambda *tensors: [each.tile((1, 4)) for each in tensors], application, [nt.Tensor(2)] * 4)
    query, cache, out = numbers(2, 12, device=device), poisoned(4, 6, device=device), poisoned(2, 12, device=device)
    kernel(query, numbers(2, 1, device=device), cache[:2, 5:], out)
    expected = poisoned(4, 6)
    expected[:2, 5:] = numbers(2, 1)
    assert_equal(cache, expected)
    assert_equal(out, 2 * query)


def test_a_constant_grid_of_one_program_is_not_broadcast(nt, device):
    @nt.jit
    def kernel(out: nt.Tensor(shape=(8,)).tile((4,)), x: nt.Tensor(shape=(4,), other=OTHER).tile((4,))):
        out = x

    out = poisoned(8, device=device)
    kernel(out, numbers(4, device=device))
    assert_equal(out, [1, 2, 3, 4, *[OTHER] * 4])


def products(a, b, out):
    out = ntl.dot(a, b)


def test_products_past_a_grid_store_nothing(nt, device):
    """On Hopper, these blocks go through descriptors."""
    kernel = blockwise(products, *[nt.Tensor(2)] * 3, width=16)
    a, b = (torch.randint(4, shape, device=device).half() for shape in [(48, 16), (16, 16)])
    around = poisoned(48, 16, device=device, dtype=torch.float16)
    kernel(a, b, around[:32])
    assert_equal(around, torch.cat([a[:16].float() @ b.float(), 0 * a[:16], torch.full_like(b, POISON)]).half())


@interpreted
def test_grids_that_agree_cost_no_mask(nt):
    kernel = blockwise(copy, nt.Tensor(1), nt.Tensor(1))
    assert_equal(result(kernel, numbers(8)), numbers(8))
    assert "mask" not in source(kernel)


@interpreted
def test_foveals_own_tensors_must_agree_beside_the_drop_in(nt):
    assert isinstance(nt.Tensor(1).tile((4,)).dtype, nt.Tensor)
    with pytest.raises(ValueError, match="grids disagree"):
        blockwise(copy, tile.Tensor(1), tile.Tensor(1))(numbers(8), poisoned(4))
