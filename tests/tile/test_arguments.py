"""What a kernel can be called with."""

import functools
import math
import threading
from unittest import mock

import pytest
import torch

from foveal import tile
from foveal.tile import Symbol, Tensor
from foveal.tile import language as ntl
from tests.support.tile_cases import (
    POISON,
    assert_equal,
    blockwise,
    in_blocks,
    interpreted,
    numbers,
    poisoned,
    result,
    rows_of_blocks,
)


def copy(x, out):
    out = x


def add_scalar(x, scalar, out):
    out = x + scalar


@functools.cache
def copier(ndim=1):
    return blockwise(copy, Tensor(ndim), Tensor(ndim), width=256 if ndim == 1 else 16)


def test_scalars_at_run_time_change_their_type(device):
    kernel, x = blockwise(add_scalar, Tensor(1), Tensor(0), Tensor(1)), numbers(6, device=device, dtype=torch.float64)
    for scalar in 1, 16, -3, 0, 2.5, 1.0, -math.inf, True, False, 2**31 - 1, 2**31, -(2**31) - 1, 2**45 + 1, 7:
        assert_equal(result(kernel, x, scalar), x + scalar)


def test_constexpr_scalars_that_compare_equal_stay_apart(device):
    def application(x, scalar, out):
        out = (x + scalar).dtype.primitive_bitwidth + 100 * (x + scalar).dtype.is_floating()

    kernel = blockwise(application, Tensor(1), Tensor(0, constexpr=True), Tensor(1))
    x, out = torch.zeros(3, dtype=torch.bool, device=device), poisoned(3, device=device)
    for scalar, expected in [(1, 32), (1.0, 132), (True, 1)] * 2:
        kernel(x, scalar, out)
        assert_equal(out, [expected] * 3)


@interpreted
def test_unusual_constexpr_values():
    def application(x, scalar, out):
        out = x * scalar

    kernel = blockwise(application, Tensor(1), Tensor(0, constexpr=True), Tensor(1))
    for scalar in math.inf, -math.inf, math.nan, -2, 2**40:
        assert_equal(result(kernel, numbers(3), scalar), numbers(3) * scalar)


@interpreted
def test_a_constexpr_string_is_data():
    def application(x, mode, out):
        if mode == "negate":
            out = -x
        else:
            out = x

    kernel = blockwise(application, Tensor(1), Tensor(0, constexpr=True), Tensor(1))
    assert_equal(result(kernel, numbers(3), "negate"), -numbers(3))
    assert_equal(result(kernel, numbers(3), "'\"\nraise SystemExit"), numbers(3))


@pytest.mark.gpu
def test_each_constexpr_string_is_prepared_once():
    def application(x, mode, out):
        out = -x if mode == "negate" else x

    kernel = blockwise(application, Tensor(1), Tensor(0, constexpr=True), Tensor(1))
    x, out = numbers(3, device="cuda"), poisoned(3, device="cuda")
    with mock.patch.object(kernel, "_prepare", wraps=kernel._prepare) as prepare:
        for mode, expected in [("negate", -x), ("keep", x)] * 3:
            kernel(x, mode, out)
            assert_equal(out, expected)
    assert prepare.call_count == 2


def test_a_constexpr_chooses_between_branches_of_different_shapes(device):
    def application(x, whole, out):
        if whole:
            value = ntl.sum(x)
        else:
            value = x
        out = value

    kernel = blockwise(application, Tensor(1), Tensor(0, constexpr=True, value=True), Tensor(1))
    assert_equal(result(kernel, numbers(6, device=device), True), [10] * 4 + [11] * 2)
    assert_equal(result(kernel, numbers(6, device=device), False), numbers(6))


@interpreted
def test_arguments_by_position_and_keyword():
    width, before = Symbol("width", constexpr=True), Symbol("before", constexpr=True)

    def arrangement(x, scalar, out):
        return in_blocks(x.pad(((before, -before),)), scalar, out, width=width)

    kernel, x = tile.make(arrangement, add_scalar, (Tensor(1), Tensor(0), Tensor(1))), numbers(5)
    outs = poisoned(4, 5)
    kernel(x, 10, outs[0], 1, 2)  # Alphabetically.
    kernel(x, 10, outs[1], 1, width=2)
    kernel(width=2, out=outs[2], scalar=10, before=1, x=x)
    kernel(x, 10, outs[3], before=0, width=3)  # Below the default bound.
    assert_equal(outs, [[10, 11, 12, 13, 14]] * 3 + [[11, 12, 13, 14, 15]])


def test_empty_tensors(device):
    def application(x, out):
        total = ntl.zeros(x.dtype.shape, dtype=ntl.float32)
        for i in range(x.shape[0]):
            total += x[i]
        out = ntl.sum(total) + ntl.sum(x[0])

    kernel = tile.make(lambda x, out: (rows_of_blocks(x), out), application, (Tensor(2), Tensor(1)))
    for rows, columns in (0, 5), (3, 0), (0, 0):
        around = poisoned(4, device=device)
        kernel(torch.empty(rows, columns, device=device), around[:rows])
        assert_equal(around, [0] * rows + [POISON] * (4 - rows))


CASTS = [
    (torch.bool, torch.bool),
    (torch.float32, torch.bool),
    (torch.int8, torch.int16),
    (torch.uint8, torch.float16),
    (torch.int64, torch.int64),
    (torch.float16, torch.float32),
    (torch.float32, torch.bfloat16),
    (torch.bfloat16, torch.float32),
    (torch.float64, torch.float64),
]


@pytest.mark.parametrize(("given", "wanted"), CASTS, ids=str)
def test_one_kernel_takes_every_dtype(device, given, wanted):
    if given.is_floating_point:
        x = torch.cat([torch.randn(296, dtype=torch.float64), torch.tensor([0, 0.25, 256, -math.inf])]).to(given)
    else:
        x = torch.randint(*((0, 2) if given is torch.bool else (-(2**62), 2**62)), (300,)).to(given)
    out = torch.zeros(300, dtype=wanted, device=device)
    copier()(x.to(device), out)
    assert_equal(out, x.to(wanted))


@pytest.mark.parametrize(("other", "padding"), [(None, 0), (-2, -2)])
def test_floats_of_8_bits(device, other, padding):
    def application(x, out, ones):
        out = x.to(ntl.float32)
        ones = 1

    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with 8-bit floats")
    x, ones = numbers(6, device=device, dtype=torch.float8_e5m2), torch.zeros(6, device=device).to(torch.float8_e5m2)
    out = poisoned(8, device=device)
    blockwise(application, Tensor(1, other=other), Tensor(1), Tensor(1))(x, out, ones)
    assert_equal(out, [1, 2, 3, 4, 5, 6, padding, padding])
    assert_equal(ones.float(), [1] * 6)


def test_a_kernel_can_ask_for_its_dtypes(device):
    def application(x, out):
        dtype = x.dtype
        out = 0
        if dtype == ntl.bfloat16:
            out += 1
        if x.dtype is ntl.float32:
            out += 10
        if x.dtype.is_bf16():
            out += 100

    kernel, out = blockwise(application), poisoned(3, device=device)
    for dtype, expected in (torch.float32, 10), (torch.bfloat16, 101), (torch.float16, 0):
        kernel(numbers(3, device=device, dtype=dtype), out)
        assert_equal(out, [expected] * 3)


def test_a_float32_sum_of_float64_blocks_takes_a_scalar(device):
    def application(x, factor, out):
        total = ntl.zeros(x.dtype.shape, dtype=ntl.float32)
        for i in range(x.shape[0]):
            total += factor * x[i].to(ntl.float32)
        out = ntl.sum(total)

    tensors = Tensor(2), Tensor(0), Tensor(1)
    kernel = tile.make(lambda x, factor, out: (rows_of_blocks(x), factor, out), application, tensors)
    x, out = numbers(2, 9, device=device, dtype=torch.float64), poisoned(2, device=device, dtype=torch.float64)
    for factor in 0.5, -2.0:
        kernel(x, factor, out)
        assert_equal(out, x.sum(1) * factor)


def bias_in_a_branch(x, bias, has_bias, out):
    out = x
    if has_bias and ntl.program_id(0) >= 0:
        out += bias


def bias_in_an_expression(x, bias, has_bias, out):
    out = x if not has_bias else x + bias


@pytest.mark.parametrize("application", [bias_in_a_branch, bias_in_an_expression])
def test_any_placeholder_will_do_for_a_tensor_that_is_switched_off(device, application):
    kernel = blockwise(application, Tensor(1), Tensor(shape=(6,)), Tensor(0, constexpr=True), Tensor(1))
    x = numbers(6, device=device)
    for placeholder in [torch.empty(0, device="meta"), torch.empty(50, device="meta"), torch.empty(1)] * 2:
        assert_equal(result(kernel, x, placeholder, False), x)
        with pytest.raises((TypeError, ValueError), match="bias"):
            result(kernel, x, placeholder, True)
    assert_equal(result(kernel, x, x * 10, True), x * 11)


@interpreted
def test_a_switch_excuses_only_the_grids_that_it_turns_off():
    def arrangement(x, bias, has_bias, out):
        return x.tile((4,)), bias.tile((4,)), has_bias, out.tile((4,))

    for has_bias in Tensor(0, constexpr=True), Tensor(0):
        kernel = tile.make(arrangement, bias_in_a_branch, (Tensor(1), Tensor(1), has_bias, Tensor(1)))
        with pytest.raises(ValueError, match="grids disagree"):
            result(kernel, numbers(6), numbers(1), has_bias.constexpr)


def test_bfloat16_arithmetic_in_place_on_a_view(device):
    def application(x, y):
        x += y

    around, y = torch.randn(2, 40, device=device).bfloat16()
    expected = around.clone()
    expected[1::3] += y[:13]
    blockwise(application)(around[1::3], y[:13])
    assert_equal(around, expected)


@interpreted
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_arguments_that_share_memory(dtype):
    def application(left, right, again, broadcast):
        left += broadcast
        right = again * 2

    both, one = numbers(6, 2, dtype=dtype), torch.ones(1, dtype=dtype)
    blockwise(application)(both[:, 0], both[:, 1], both[:, 0], one.expand(6))
    assert_equal(both, [[2 * row, 4 * row] for row in range(1, 7)])


@interpreted
def test_a_declared_dtype_is_for_export_only():
    kernel = blockwise(copy, Tensor(1, dtype=tile.float16), Tensor(1, dtype=tile.int8))
    assert_equal(result(kernel, numbers(5) / 3), numbers(5) / 3)


def test_views_after_a_plain_tensor(device):
    """Nothing that the first call could assume holds for all of the later ones."""
    storage = numbers(64 * 64, device=device)
    for strides, start in ((32, 1), 0), ((32, 1), 1), ((33, 1), 0), ((1, 32), 0), ((0, 1), 0), ((32, 1), 0):
        x = storage.as_strided((32, 32), strides, start)
        around, expected = poisoned(2, 34 * 32, device=device)
        copier(2)(x, around[start:][: 32 * 32].view(32, 32))
        expected[start:][: 32 * 32] = x.flatten()
        assert_equal(around, expected)


@pytest.mark.parametrize(("size", "stride"), [(5, 2**29 + 1), (2, 2**31 + 3)])
def test_offsets_past_32_bits(device, size, stride):
    def application(x, addresses):
        x += 1
        addresses = x.offsets()

    kernel, addresses = blockwise(application), poisoned(size, device=device, dtype=torch.int64)
    kernel(torch.zeros(size, dtype=torch.int8, device=device), addresses)
    x = torch.empty(stride * (size - 1) + 1, dtype=torch.int8, device=device)[::stride]
    x.copy_(numbers(size))
    kernel(x, addresses)
    assert_equal(x, list(range(2, size + 2)))
    assert_equal(addresses, torch.arange(size) * stride)


def test_coordinates_keep_32_bits_where_only_addresses_need_more(device):
    def application(x, out):
        last = ntl.zeros(x.dtype.shape, dtype=ntl.int32)
        for i in range(x.shape[0]):
            last = ntl.where(x[i] > 0, x[i].offsets(1) + i, last)
        out = ntl.max(last) + 100 * last.dtype.primitive_bitwidth

    kernel = tile.make(lambda x, out: (rows_of_blocks(x), out), application, (Tensor(2), Tensor(1)))
    x = torch.empty(2**31 + 16, dtype=torch.int8, device=device).as_strided((3, 6), (2**30 + 1, 1))
    x.copy_(torch.tensor([[1, 0, 0, 0, 0, 0], [0, 0, 1, 0, 0, 0], [0, 0, 0, 0, 0, 1]]))
    out = poisoned(3, device=device, dtype=torch.int32)
    kernel(x, out)
    assert_equal(out, [3200, 3202, 3206])


def test_coordinates_past_32_bits(device):
    def application(x, out):
        out = x.offsets(0) + x

    kernel = tile.make(lambda x, out: in_blocks(x[-3:], out), application, (Tensor(1), Tensor(1)))
    for size in 2**31 - 1, 2**33:
        out = poisoned(4, device=device, dtype=torch.int64)
        kernel(torch.ones(1, dtype=torch.int32, device=device).expand(size), out)
        assert_equal(out, [size - 2, size - 1, size, size])


@pytest.mark.gpu
def test_more_elements_than_32_bits_count():
    def application(x):
        x += 1

    x = torch.zeros(2**31 + 5, dtype=torch.int8, device="cuda")
    blockwise(application, width=8192)(x)
    assert [int(extreme) for extreme in x.aminmax()] == [1, 1]


@interpreted
def test_tensors_that_require_gradients_are_read_without_autograd():
    out = result(copier(), torch.nn.Parameter(numbers(5)))
    assert not out.requires_grad
    assert_equal(out, numbers(5))


def test_first_calls_from_several_threads(device):
    kernel, barrier = blockwise(add_scalar, Tensor(1), Tensor(0), Tensor(1)), threading.Barrier(4)
    x, outs = numbers(63, device=device), poisoned(4, 64, device=device)[:, :63]

    def work(number):
        barrier.wait()
        kernel(x, float(number), outs[number])

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_equal(outs, x + numbers(4, 1, device=device) - 1)
