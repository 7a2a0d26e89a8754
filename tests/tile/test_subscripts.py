"""Subscripts that pick elements of a block."""

import itertools
import random

import pytest
import torch

from foveal import tile
from foveal.tile import Tensor
from foveal.tile import language as ntl
from tests.support.tile_cases import (
    POISON,
    assert_equal,
    blockwise,
    interpreted,
    numbers,
    poisoned,
    result,
    rows_of_blocks,
    source,
)

OTHER = -5


def test_a_store_to_one_element(device):
    def application(x, out):
        out[0] = ntl.sum(x, 0)
        out[-1] += x[0]

    kernel = tile.make(lambda x, out: (x.tile((4,)), out.tile((2,))), application, (Tensor(1), Tensor(1)))
    around = torch.zeros(7, device=device)
    kernel(numbers(10, device=device), around[:5])
    assert_equal(around, [10, 1, 26, 5, 19, 0, 0])


def test_a_store_to_a_vector_of_places_is_masked_past_the_end(device):
    def application(x, out):
        out[3 - ntl.arange(0, 4)] = x

    around = poisoned(8, device=device)
    blockwise(application)(numbers(8, device=device), around[:6])
    assert_equal(around, [4, 3, 2, 1, 8, 7, POISON, POISON])


@pytest.mark.parametrize("width", [3, 4])
def test_places_outside_the_block_do_not_reach_its_neighbours(device, width):
    def application(x, shift, loaded, stored):
        places = ntl.arange(0, 4) + shift
        loaded = x[places]
        stored[places] = 9

    kernel = blockwise(application, Tensor(1, other=OTHER), Tensor(0), Tensor(1), Tensor(1), width=width)
    x = numbers(2 * width + 1, device=device)
    for shift in -2, 1, 2**32, -(2**63):
        loaded, stored = poisoned(2, len(x), device=device)
        kernel(x, shift, loaded, stored)
        is_valid = [0 <= at % width + shift < width and at + shift < len(x) for at in range(len(x))]
        assert_equal(loaded, [at + shift + 1 if valid else OTHER for at, valid in enumerate(is_valid)])
        assert_equal(stored, [9 if 0 <= at % width - shift < 4 else POISON for at in range(len(x))])


def test_a_block_that_is_only_indexed_may_have_any_size(device):
    def arrangement(x, column, out):
        rows = x.tile((1, -1)).squeeze(1)
        rows.dtype = rows.dtype.squeeze(0)
        return rows, column, out

    def application(x, column, out):
        total = 100 * x[column]
        for i in range(x.shape[0]):
            total += x[i]
        out = total + 1000 * x[-1]

    kernel = tile.make(arrangement, application, (Tensor(2), Tensor(0), Tensor(1)))
    for columns in 5, 3:
        x, out = numbers(columns, 3, device=device).T, poisoned(3, device=device)
        kernel(x, 2, out)
        assert_equal(out, 100 * x[:, 2] + x.sum(1) + 1000 * x[:, -1])


def a_row(x, k, out):
    out[0] = x[k]


def a_column(x, k, out):
    out[:, 1] = x[:, k]


def a_row_as_a_column(x, k, out):
    out[:, -1] = x[k, :]


def one_by_one(x, k, out):
    for i in range(x.shape[0]):
        for j in range(x[i].shape[0]):
            out[j, i] = x[i][j]


def rows_at_places(x, k, out):
    out = x[(ntl.arange(0, 4) + k) % 4]


def a_diagonal(x, k, out):
    places = ntl.arange(0, 4)
    out[k] = x[places, places]


def a_block_for_each_axis(x, k, out):
    places = ntl.arange(0, 4)
    out[places[None, :], places[:, None]] = x


def assign(target, value):
    target = value


def by_name(x, k, out):
    assign(out[k, 0], x[0, k])


def swapped_in_place(x, k, out):
    out[:] = x
    out[0], out[k] = out[k], out[0]


def located(x, k, out):
    out[k] = x[k].offsets() + 100 * x[k].offsets(0) + 1000 * x[:, k].offsets(0)


def _expected(application, x, k):
    out, places = torch.full_like(x, POISON), torch.arange(4, device=x.device)
    where, value = {
        a_row: (0, x[k]),
        a_column: ((..., 1), x[:, k]),
        a_row_as_a_column: ((..., -1), x[k]),
        one_by_one: (..., x.T),
        rows_at_places: (..., x.roll(-k, 0)),
        a_diagonal: (k, x.diagonal()),
        a_block_for_each_axis: (..., x.T),
        by_name: ((k, 0), x[0, k]),
        swapped_in_place: (..., x[[k, 1, 0, 3]]),
        located: (k, 4 * k + places + 100 * k + 1000 * places),
    }[application]
    out[where] = value
    return out


MATRICES = a_row, a_column, a_row_as_a_column, one_by_one, rows_at_places, a_diagonal, a_block_for_each_axis
MATRICES += by_name, swapped_in_place, located


@pytest.mark.parametrize("application", MATRICES)
def test_a_matrix_is_indexed_as_in_pytorch(application, device):
    x = numbers(4, 4, device=device)
    kernel = blockwise(application, Tensor(2), Tensor(0), Tensor(2))
    assert_equal(result(kernel, x, 2), _expected(application, x, 2))


def test_indices_go_through_the_middle_levels_into_the_block(device):
    def application(x, places, out):
        out = x[1, places] + 100 * x[0][places]

    def arrangement(x, places, out):
        return rows_of_blocks(x), places.tile((2,)), out.tile((2,))

    x, out = numbers(2, 7, device=device), poisoned(4, device=device)
    kernel = tile.make(arrangement, application, (Tensor(2), Tensor(1), Tensor(1)))
    kernel(x, torch.tensor([2, 0, 3, 1], dtype=torch.uint8, device=device), out)
    assert_equal(out, [307, 105, 1100, 913])


def test_an_element_indexes_another_tensors_blocks(device):
    def arrangement(tokens, table, out):
        tokens = tokens.tile((2,))
        table, out = table.tile((1, 4)).squeeze(1).tile((-1,)), out.tile((1, 4)).squeeze(1).tile((2,))
        return tokens, table.expand(tokens.shape), out

    def application(tokens, table, out):
        for i in range(out.shape[0]):
            out[i] = table[tokens[i]]

    tokens, table = torch.tensor([4, 0, 2], device=device), numbers(5, 3, device=device)
    out = poisoned(3, 3, device=device)
    tile.make(arrangement, application, (Tensor(1), Tensor(2), Tensor(2)))(tokens, table, out)
    assert_equal(out, table[tokens])


def test_places_in_an_expanded_block_keep_their_shape(device):
    def arrangement(x, out):
        repeated = x.tile((1,))
        repeated.dtype = repeated.dtype.expand((3,))
        return repeated, out.tile((4,))

    def application(x, out):
        out = x[ntl.arange(0, 4)]

    out = poisoned(8, device=device)
    tile.make(arrangement, application, (Tensor(1, other=OTHER), Tensor(1)))(numbers(2, device=device), out)
    assert_equal(out, [1, 1, 1, OTHER, 2, 2, 2, OTHER])


def test_an_element_of_a_jagged_block(device):
    def arrangement(x, out):
        sequences = x.tile((1, -1)).squeeze(1)
        sequences.dtype = sequences.dtype.squeeze(0)
        return sequences, out

    def application(x, out):
        out = x[-1] + 100 * x[2]

    offsets, out = torch.tensor([0, 2, 5], device=device), poisoned(2, device=device)
    x = torch.nested.nested_tensor_from_jagged(numbers(5, device=device), offsets)
    tile.make(arrangement, application, (Tensor(2, jagged_dim=1), Tensor(1)))(x, out)
    assert_equal(out, [2, 505])


def test_later_turns_of_a_loop_overwrite_earlier_ones(device):
    def application(x, out):
        for turn in range(3):
            out[(ntl.arange(0, 256) + 77 * turn) % 256] = x

    kernel, x = blockwise(application, width=256), numbers(256, device=device)
    assert_equal(result(kernel, x), x.roll(154))
    assert "debug_barrier" in source(kernel)


@interpreted
def test_an_index_that_is_known_to_be_inside_needs_no_mask():
    def application(x, out):
        for i in range(x.shape[0]):
            out[i] = x[3 - i]

    kernel = blockwise(application)
    assert_equal(result(kernel, numbers(8)), [4, 3, 2, 1, 8, 7, 6, 5])
    assert "mask" not in source(kernel)


def picked(x, i, j, out):
    out = x[i, j]


@interpreted
@pytest.mark.parametrize("seed", range(6))
def test_elements_of_random_arrangements_are_those_of_eval(seed):
    draw = random.Random(seed).randint
    shape, window = (draw(4, 7), draw(4, 7)), (draw(1, 3), draw(1, 3))
    pad, strides = ((draw(0, 1), draw(0, 2)), (0, draw(0, 1))), (draw(1, 3), draw(2, 3))
    arranged = (
        Tensor(shape=shape, other=-1).pad(pad)[::-1].tile(window, strides, (1, draw(1, 2) if window[1] < 3 else 1))
    )
    positions = torch.from_numpy(arranged.eval())
    tensors = arranged, Tensor(0), Tensor(0), Tensor(2)
    kernel = tile.make(lambda: tensors, picked, ())
    for i, j in itertools.product(range(-1, window[0] + 1), range(-1, window[1] + 1)):
        out = poisoned(*positions.shape[:2])
        kernel(numbers(*shape) - 1, i, j, out)
        is_inside = 0 <= i < window[0] and 0 <= j < window[1]
        assert_equal(out, positions[:, :, i, j].float() if is_inside else torch.full_like(out, -1))


def too_many(x, k, out):
    out = x[0, 0, 0]


def a_float(x, k, out):
    out = x[k * 0.5]


def a_mask(x, k, out):
    out[x > 2] = 0


def a_range(x, k, out):
    out[1:3] = 0


def places_after_a_slice(x, k, out):
    out = x[:, ntl.arange(0, 4)]


def an_unknown_shape(x, k, out):
    out = x[k].shape[0]


def a_variable(x, k, out):
    block = x
    block[0] = 1


REFUSALS = {
    too_many: "x takes at most 2 indices here, got 3",
    a_float: "an index must be an integer",
    a_mask: "not a bool",
    a_range: "must have an integer for each dimension",
    places_after_a_slice: "must be a single integer",
    an_unknown_shape: "depends on their index",
    a_variable: "only a parameter's elements can be stored",
}


@pytest.mark.parametrize("application", REFUSALS)
def test_refusals(application, device):
    with pytest.raises(ValueError, match=rf"test_subscripts.py:\d+: .*{REFUSALS[application]}"):
        result(blockwise(application, Tensor(2), Tensor(0), Tensor(2)), numbers(4, 4, device=device), 2)
