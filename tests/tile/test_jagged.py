"""Nested tensors of layout `torch.jagged` as arguments."""

import functools

import pytest
import torch

from foveal import tile
from foveal.tile import Tensor
from foveal.tile import language as ntl
from tests.support.tile_cases import POISON, assert_equal, interpreted, numbers, poisoned


def jagged(values, offsets, dim=1, dtype=torch.int64, **options):
    offsets = torch.tensor(offsets, dtype=dtype, device=values.device)
    return torch.nested.nested_tensor_from_jagged(values, offsets, jagged_dim=dim, **options)


def copy(x, out):
    out = x


@functools.cache
def copier(x_dim, out_dim):
    tensors = Tensor(3, jagged_dim=x_dim, other=-1), Tensor(3, jagged_dim=out_dim)
    return tile.make(lambda x, out: (x.tile((1, 4, 4)), out.tile((1, 4, 4))), copy, tensors)


@pytest.mark.parametrize("dim", [1, 2])
def test_to_a_padded_tensor(device, dim):
    for offsets in [0, 4, 8, 12], [0, 8, 9, 12], [0, 3, 3, 12]:
        values, lengths = numbers(12, 3, device=device), torch.tensor(offsets).diff().tolist()
        expected = torch.nn.utils.rnn.pad_sequence(values.split(lengths), batch_first=True, padding_value=-1)
        out = torch.full_like(expected, POISON)
        copier(dim, None)(jagged(values.transpose(0, dim - 1), offsets, dim), out.transpose(1, dim))
        assert_equal(out, expected)


def test_from_a_padded_tensor(device):
    padded, around = numbers(3, 5, 3, device=device), poisoned(11, 5, device=device)
    copier(None, 1)(padded, jagged(around[2:9, 1:4], [0, 2, 2, 7], dtype=torch.int32))
    expected = poisoned(11, 5)
    expected[2:9, 1:4] = torch.cat([padded[0, :2], padded[2]])
    assert_equal(around, expected)


@interpreted
def test_each_tensor_has_its_own_offsets():
    out = poisoned(7, 1)
    copier(1, 1)(jagged(numbers(6, 1), [0, 5, 6]), jagged(out, [0, 2, 7]))
    assert_equal(out[:, 0], [1, 2, 6, -1, -1, -1, -1])


@interpreted
def test_offsets_changed_in_place_are_read_again():
    x, out = jagged(numbers(8, 1), [0, 4, 8]), poisoned(8, 1)
    y = torch.nested.nested_tensor_from_jagged(out, x.offsets())
    copier(1, 1)(x, y)
    x.offsets()[1] = 7
    out.fill_(POISON)
    copier(1, 1)(x, y)
    assert_equal(out, numbers(8, 1))


@interpreted
def test_only_empty_sequences():
    around = poisoned(2, 3)
    copier(1, 1)(jagged(numbers(0, 3), [0, 0, 0]), jagged(around[1:1], [0, 0, 0]))
    assert_equal(around, poisoned(2, 3))


def test_the_ragged_size_expands_another_tensor(device):
    def arrangement(x, out):
        return x.expand((-1, out.shape[1], -1)).tile((1, 4, 4)), out.tile((1, 4, 4))

    x, out = numbers(3, 1, 2, device=device), poisoned(9, 2, device=device)
    tile.make(arrangement, copy, (Tensor(3), Tensor(3, jagged_dim=1)))(x, jagged(out, [0, 6, 6, 9]))
    assert_equal(out, x[[0] * 6 + [2] * 3, 0])


def test_a_loop_over_a_sequence(device):
    def arrangement(x, sums, lengths):
        x = x.tile((1, 4)).tile((1, -1))
        x.dtype = x.dtype.squeeze(0)
        return x, sums, lengths

    def application(x, sums, lengths):
        total = ntl.zeros(x.dtype.shape, dtype=ntl.float32)
        for i in range(x.shape[0]):
            total += x[i] * (x[i].offsets(1) + 1)
        sums = ntl.sum(total)
        lengths = x.source.shape[1]

    values, (sums, lengths) = numbers(14, device=device), poisoned(2, 4, device=device)
    kernel = tile.make(arrangement, application, (Tensor(2, jagged_dim=1), Tensor(1), Tensor(1)))
    kernel(jagged(values, [0, 1, 10, 10, 14]), sums, lengths)
    assert_equal(lengths, [1, 9, 0, 4])
    assert_equal(sums, torch.stack([part @ numbers(len(part)) for part in values.cpu().split([1, 9, 0, 4])]))


@pytest.mark.parametrize("offsets", [[0, 4, 12], [-5, 2, 8], [0, 8, 3], [9, 11, 13], [-9, -5, -1]], ids=str)
def test_bad_offsets_touch_no_other_memory(device, offsets):
    """Such a call may be refused or leave any result in the values."""
    x, out = torch.full((40, 3), 666.0, device=device), poisoned(40, 3, device=device)
    x[16:24] = 1
    try:
        copier(1, 1)(jagged(x[16:24], offsets), jagged(out[16:24], offsets))
    except ValueError as error:
        assert "offsets" in str(error)  # noqa: PT017
    assert not (out == 666).any()
    assert_equal(torch.cat([out[:16], out[24:]]), poisoned(32, 3))


@interpreted
def test_a_stale_longest_length_touches_no_other_memory():
    around = poisoned(16, 1)
    copier(1, 1)(jagged(numbers(8, 1), [0, 2, 8], max_seqlen=12), jagged(around[4:12], [0, 2, 8], max_seqlen=12))
    assert_equal(around[:, 0], [POISON] * 4 + list(range(1, 9)) + [POISON] * 4)


@interpreted
def test_the_argument_must_be_ragged_as_declared():
    dense, ragged = numbers(2, 4, 4), jagged(numbers(8, 4), [0, 4, 8])
    for kernel, x in (copier(1, None), dense), (copier(None, None), ragged), (copier(2, None), ragged):
        with pytest.raises((TypeError, ValueError), match=r"jagged|ragged|nested"):
            kernel(x, torch.empty_like(dense))


@interpreted
def test_the_batch_must_stay_outermost():
    def arrangement(x, out):
        return x.tile((2, 4)), out.tile((2, 4))

    with pytest.raises(ValueError, match="batch"):
        tile.make(arrangement, copy, (Tensor(2, jagged_dim=1), Tensor(2)))(jagged(numbers(6), [0, 2, 6]), numbers(2, 4))
