"""What an application's body can say."""

import copy
import math

import pytest
import torch

import foveal.tile.language
from foveal import tile
from foveal.tile import Symbol, Tensor
from foveal.tile import language as ntl
from foveal.tile.language import float32, where
from tests.support.tile_cases import POISON, assert_equal, blockwise, in_blocks, interpreted, numbers, poisoned, result
from tests.support.tile_cases import rows_of_blocks as rows

WIDTH = Symbol("width", constexpr=True)


def test_squared_norms(device):
    def arrangement(x, out, width=WIDTH):
        return rows(x, width), out.tile((1,))

    def application(x, out):
        total = ntl.zeros(x.dtype.shape, dtype=ntl.float32)
        for i in range(x.shape[0]):
            total += x[i] * x[i]
        out = ntl.sum(total)

    kernel = tile.make(arrangement, application, (Tensor(2, other=0), Tensor(1)))
    for width in 8, 3:
        x, out = numbers(3, 19, device=device), poisoned(3, device=device)
        kernel(x, out, width=width)
        assert_equal(out, x.square().sum(1))


def test_each_mention_loads_and_each_assignment_stores(device):
    def application(x, out):
        before = x
        x = x + 0.75  # The store casts to the tensor's integers.
        x += 10
        x *= 2
        out = x * 100 + before

    x = numbers(6, device=device, dtype=torch.int32)
    assert_equal(result(blockwise(application, num_warps=1), x), [2201, 2402, 2603, 2804, 3005, 3206])
    assert_equal(x, [22, 24, 26, 28, 30, 32])


def test_all_warps_load_what_one_has_just_stored(device):
    def application(x, peak, out):
        peak = ntl.max(x)
        out = x - peak

    def arrangement(x, peak, out):
        return x.tile((1, 2048)), peak.tile((1, 1)), out.tile((1, 2048))

    x = torch.randn(4096 if device == "cuda" else 2, 2048, device=device)
    kernel = tile.make(arrangement, application, [Tensor(2)] * 3)
    assert_equal(result(kernel, x, poisoned(len(x), 1, device=device)), x - x.amax(1, keepdim=True))


@interpreted
def test_forms_of_assignment():
    def application(x, y, z, w):
        x, y = y, x
        z = w = x - y
        z: ntl.float32 = z + 1

    x, y, z, w = numbers(6), numbers(6) * 3, poisoned(6), poisoned(6)
    blockwise(application)(x, y, z, w)
    assert_equal(torch.stack([x, y, z - 1, w]), numbers(6) * torch.tensor([[3], [1], [2], [2]]))


def test_stores_broadcast(device):
    def application(constant, by_row, by_column):
        constant = 7
        by_row = ntl.arange(0, 4)[:, None]
        by_column = ntl.arange(0, 4)

    constant, by_row, by_column = poisoned(3, 5, 6, device=device)
    blockwise(application, *[Tensor(2)] * 3)(constant, by_row, by_column)
    assert_equal(constant, [[7] * 6] * 5)
    assert_equal(by_row, [[row % 4] * 6 for row in range(5)])
    assert_equal(by_column, [[0, 1, 2, 3, 0, 1]] * 5)


@interpreted
@pytest.mark.parametrize("other", [None, 0, -2.5, math.inf, -math.inf, math.nan])
def test_invalid_elements_load_as_other(other):
    def application(x, out):
        out = x

    out = poisoned(8)
    blockwise(application, Tensor(1, other=other), Tensor(1))(numbers(8)[:6], out)
    assert_equal(out, [1, 2, 3, 4, 5, 6, other or 0, other or 0])


def test_blocks_are_padded_but_shapes_are_not(device):
    def application(x, out):
        lanes = ntl.sum(ntl.full(x.shape, 1, ntl.float32) + ntl.zeros(out.shape, dtype=x.dtype))
        out = ntl.sum(x) + 1000 * x.shape[0] + 10_000 * lanes + 100_000 * x.ndim

    kernel = blockwise(application, Tensor(1, other=100), Tensor(1), width=3)
    assert_equal(result(kernel, numbers(5, device=device)), [143_106] * 3 + [143_209] * 2)


def test_two_middle_dimensions(device):
    def application(x, out):
        for i in range(x.shape[0]):
            for j in range(x.shape[-1]):
                out[j, i] = x[i, j].T
                out[j, i] += x.ndim + x.dtype.shape[1]

    def arrangement(x, out):
        return x.tile((2, 4)).tile((-1, -1)), out.tile((4, 2)).tile((-1, -1))

    x, out = numbers(5, 7, device=device), poisoned(7, 5, device=device)
    tile.make(arrangement, application, (Tensor(2), Tensor(2)))(x, out)
    assert_equal(out, x.T + 6)


@interpreted
def test_two_middle_levels():
    def application(x, out):
        for i in range(x.shape[0]):
            for j in range(x.dtype.shape[0]):
                out[i][j] = (x[i][j] + 100 * i + 1000 * j).to(x.dtype.dtype.dtype)

    def arrangement(*roots):
        return tuple(root.tile((2,)).tile((2,)).tile((-1,)) for root in roots)

    kernel = tile.make(arrangement, application, (Tensor(1), Tensor(1)))
    assert_equal(result(kernel, numbers(7)), [1, 2, 1003, 1004, 105, 106, 1107])


def test_loaded_indices(device):
    def application(x, index, out):
        out[0] = x[index]
        out[-1] = x[-1]
        out[2] = x[0]

    def arrangement(x, index, out):
        return rows(x), index, rows(out)

    x, around = numbers(4, 24, device=device)[:, 8:20], poisoned(4, 12, device=device)
    kernel = tile.make(arrangement, application, (Tensor(2, other=-1), Tensor(1), Tensor(2)))
    kernel(x, torch.tensor([1, 3, -1, 2**32], device=device), around[:, :8])
    expected = poisoned(4, 12)
    expected[:, :4], expected[0, :4], expected[:, 4:8] = -1, x[0, 4:8], x[:, 8:]
    assert_equal(around, expected)


def test_attributes_and_broadcasting_load_first(device):
    def application(a, b, out):
        local = b
        out = a[:, None] * local[None, :] + b.to(ntl.int32)[None, :] // 2

    def arrangement(a, b, out):
        out = out.tile((4, 4))
        a, b = a.tile((4,)).unsqueeze(-1), b.tile((4,)).unsqueeze(0)
        return a.expand((-1, out.shape[1])), b.expand((out.shape[0], -1)), out

    a, b, out = numbers(5, device=device), numbers(7, device=device), poisoned(5, 7, device=device)
    tile.make(arrangement, application, (Tensor(1), Tensor(1), Tensor(2)))(a, b, out)
    assert_equal(out, a.outer(b) + b // 2)


def test_offsets(device):
    def application(x, coordinates, addresses):
        coordinates = x.offsets(0)[:, None] * 100 + x.offsets(-1)[None, :]
        addresses = x.offsets()

    x = numbers(12, 10, device=device).T[::2, ::2]
    coordinates, addresses = poisoned(2, 8, 8, device=device, dtype=torch.int64)
    blockwise(application, *[Tensor(2)] * 3)(x, coordinates, addresses)
    row, column = torch.arange(8)[:, None], torch.arange(8)
    assert_equal(coordinates, row * 100 + column)  # Past the end of `x`, too.
    assert_equal(addresses, row * 2 + column * 20)


@interpreted
def test_offsets_are_the_roots_whatever_the_arrangement():
    def application(x, out):
        for i in range(x.shape[0]):
            out[i] = x[i].offsets(0) + 100 * x[i].offsets(1)

    def arrangement(x, out):
        return rows(x.permute((1, 0)).pad(((0, 0), (2, 0)))), rows(out)

    out = poisoned(2, 8)
    tile.make(arrangement, application, (Tensor(2), Tensor(2)))(numbers(5, 2), out)
    assert_equal(out, [list(range(-2, 6)), list(range(98, 106))])


def test_raw_loads_from_the_source(device):
    def application(out, table):
        at = out.offsets(0)
        start = table.source.data_ptr() + (table.source.shape[0] - 1) * table.source.stride(0)
        out = ntl.load(start + at * table.source.stride(-1), mask=at < table.source.shape[-1], other=-1)

    table, out = numbers(6, 3, device=device).T, poisoned(7, device=device)
    tile.make(lambda out, table: (out.tile((4,)), table), application, (Tensor(1), Tensor(2)))(out, table)
    assert_equal(out, [3, 6, 9, 12, 15, 18, -1])


def test_source_indexing_is_masked(device):
    def application(index, x, out):
        row, column = index, ntl.arange(0, 8) - 1
        out.source[row[:, None], column[None, :]] = x.source[row[:, None] - 1, column[None, :] + 1]

    def arrangement(index, x, out):
        return index.tile((4,)), x, out

    x, around = numbers(8, 8, device=device)[2:6, 2:5], poisoned(8, 8, device=device)
    kernel = tile.make(arrangement, application, (Tensor(1, other=-9), Tensor(2, other=0.5), Tensor(2)))
    kernel(torch.tensor([2, -1, 0, 4, 3], device=device), x, around[2:6, 2:5])
    expected = poisoned(8, 8)
    expected[[2, 4, 5], 2:5] = 0.5
    expected[4:6, 2:4] = x[1:3, 1:].cpu()
    assert_equal(around, expected)


def test_atomics(device):
    def application(x, counts):
        ntl.atomic_add(counts.source.data_ptr() + x * counts.source.stride(0), 1, mask=x >= 0)

    x, counts = torch.randint(5, (203,), device=device), torch.zeros(5, 2, dtype=torch.int32, device=device)
    kernel = tile.make(lambda x, counts: (x.tile((32,)), counts), application, (Tensor(1, other=-1), Tensor(1)))
    kernel(x, counts[:, 1])
    assert_equal(counts, [[0, count] for count in x.bincount().tolist()])


def test_a_single_level_gives_a_program_per_element(device):
    def application(x, out):
        out = x + 100 * ntl.program_id(0) + 10_000 * ntl.num_programs(0)

    x, out = numbers(2, 3, device=device), poisoned(6, device=device)
    tile.make(lambda x, out: (x.permute((1, 0)), out), application, (Tensor(2), Tensor(1)))(x, out)
    assert_equal(out, [60_001, 60_104, 60_202, 60_305, 60_403, 60_506])


def test_control_flow(device):
    def application(x, out):
        """Halves a block's first element until it is odd."""
        value, steps = ntl.min(x), 0
        while value % 2 == 0 and steps < 100:
            value //= 2
            steps += 1
        for i in ntl.static_range(3):
            if i == 1:
                steps += 10
        if value == 1:
            out = steps
        elif value > 8:
            return
        else:
            out = -steps if value == 3 else 0

    x = torch.tensor([8, 8, 12, 12, 18, 18, 5], device=device, dtype=torch.int32)
    kernel = blockwise(application, Tensor(1, other=1000), Tensor(1), width=2)
    assert_equal(result(kernel, x), [13, 13, -12, -12, POISON, POISON, 0])


def test_accesses_first_made_in_a_branch_or_an_empty_loop(device):
    def application(x, count, out):
        total = ntl.zeros(out.shape, dtype=ntl.float32)
        if count > 0:
            total += x
        for _ in range(count):
            out = x
        out = total + x

    kernel, x = blockwise(application, Tensor(1), Tensor(0), Tensor(1)), numbers(6, device=device)
    assert_equal(result(kernel, x, 2), x * 2)
    assert_equal(result(kernel, x, -2), x)


@interpreted
def test_every_way_to_name_the_language():
    import triton.language as tl

    from foveal.tile import language as anything

    def application(x, out):
        ones = anything.full((4,), 1, float32) + tl.zeros((4,), tl.float32)
        out = where(x > 2, foveal.tile.language.maximum(x, 4), tile.language.math.abs(-ones))

    assert_equal(result(blockwise(application), numbers(6)), [1, 1, 4, 4, 5, 6])


def test_random_numbers_depend_on_seed_and_offset_only(device):
    def application(seed, out):
        out = ntl.rand(seed, out.offsets(0))

    first, again, other = poisoned(3, 100, device=device)
    kernel = blockwise(application, Tensor(0), Tensor(1), width=64)
    kernel(5, first)
    kernel(6, other)
    blockwise(application, Tensor(0), Tensor(1), width=32)(5, again)
    assert_equal(first, again)
    assert ((first >= 0) & (first < 1) & (first != other)).all()


@interpreted
def test_jit_reads_annotations():
    @tile.jit
    def bare(x: Tensor(1).tile((WIDTH,)), factor: Tensor(0), out: Tensor(1).tile((WIDTH,))):
        out = x * factor

    @tile.jit(kernel_name="negated", num_warps=2, num_stages=1)
    def called(x: Tensor(1).tile((4,)), out: "Tensor(1).tile((4,))"):
        out = -x

    assert_equal(result(bare, numbers(6), 3, width=4), numbers(6) * 3)
    assert_equal(result(called, numbers(6)), -numbers(6))


@interpreted
def test_make_takes_any_iterable_with_extras_and_a_single_result():
    def application(x):
        x = ntl.cumsum(x, 0)

    x = numbers(6)
    tile.make(lambda x, width: x.tile((width,)), application, iter([Tensor(1), 2]))(x)
    assert_equal(x, [1, 3, 3, 7, 5, 11])


@interpreted
def test_a_root_arranged_in_two_ways():
    def application(left, right, out):
        out = right - left

    def arrangement(x, out):
        return in_blocks(x[:-1], x[1:], out)

    x, out = numbers(7).square(), poisoned(6)
    tile.make(arrangement, application, (Tensor(1), Tensor(1)))(x, x, out)
    assert_equal(out, x.diff())


@interpreted
def test_one_tensor_given_twice_counts_as_two():
    def application(x, out):
        out = x + x.source.shape[0] * 10 + out.source.shape[0] * 100

    vector, out = Tensor(1), poisoned(7)
    blockwise(application, vector, vector)(numbers(5), out)
    assert_equal(out, [751, 752, 753, 754, 755, 750, 750])


@interpreted
def test_pinned_and_constexpr_sizes():
    def application(x, out):
        out = x - ntl.sum(x) + x.shape[1]

    def pinned(*roots):
        for root in roots:
            root.shape = root.shape[0], 3
        return whole_rows(*roots)

    def whole_rows(*roots):
        return tuple(root.tile((1, -1)) for root in roots)

    inferred = tile.make(whole_rows, application, [Tensor(2, shape_options={"constexpr": True, "upper_bound": 4})] * 2)
    for kernel, columns in (tile.make(pinned, application, [Tensor(2)] * 2), 3), (inferred, 3), (inferred, 9):
        x = numbers(2, columns)
        assert_equal(result(kernel, x), x - x.sum(1, keepdim=True) + columns)


def in_a_level_of_one(application):
    return tile.make(lambda *roots: [each.tile((1,)) for each in in_blocks(*roots)], application, [Tensor(1)] * 2)


@interpreted
def test_a_block_in_a_level_of_one_is_loaded_where_it_is_assigned():
    def swap(x, y):
        x, y = y, x

    def keep(x, y):
        both = x, y
        old, row = both[0], y
        x = row[0]
        y = old

    for application in swap, keep:
        x, y = numbers(6), -numbers(6)
        in_a_level_of_one(application)(x, y)
        assert_equal(torch.stack([x, y]), torch.stack([-numbers(6), numbers(6)]))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64])
def test_an_infinite_other_is_the_nearest_integer(device, dtype):
    def application(x, y, out):
        out = ntl.where(out.offsets(0) == 0, ntl.min(x), ntl.max(y))

    kernel = blockwise(application, Tensor(1, other=math.inf), Tensor(1, other=-math.inf), Tensor(1))
    x = numbers(3, device=device, dtype=dtype)
    assert_equal(result(kernel, x, -x), [1, *[(-x).max().item()] * 2])


@pytest.mark.parametrize(("constexpr", "falsy"), [(True, None), (False, 0.0)])
def test_a_scalar_or_a_number_is_one_of_the_two(device, constexpr, falsy):
    def application(x, scale, flag, out):
        out = x * (scale or 2) + (flag and 100)
        if flag and 0.5:
            out += 1000

    scalar = Tensor(0, constexpr=constexpr)
    kernel, x = blockwise(application, Tensor(1), scalar, scalar, Tensor(1)), numbers(3, device=device)
    assert_equal(result(kernel, x, 3.0, 0), 3 * x)
    assert_equal(result(kernel, x, falsy, 7), 2 * x + 1100)


def test_a_tuple_is_true_unless_it_is_empty(device):
    def application(out, *rest):
        out = rest[0] if rest else 0

    out, x = poisoned(2, 3, device=device)[0], numbers(3, device=device)
    blockwise(application, Tensor(1), Tensor(1))(out, x)
    assert_equal(out, x)
    blockwise(application, Tensor(1))(out)
    assert_equal(out, [0, 0, 0])


def test_atomics_run_once_in_a_tuple_and_between_two_comparisons(device):
    def application(count, out):
        [ntl.atomic_add(count.data_ptr(), each) for each in (10, 100)]
        out = 0 < ntl.atomic_add(count.data_ptr(), 1) < 111

    count = torch.zeros(1, dtype=torch.int32, device=device)
    assert_equal(result(blockwise(application), count), [1])
    assert count == 111


def test_a_range_takes_its_bounds_by_keyword(device):
    def application(x, out):
        total = x
        for i in ntl.range(1, arg2=8, step=2):
            total += i
        out = total

    assert_equal(result(blockwise(application), numbers(2, device=device)), [17, 18])


@interpreted
def test_loops_that_a_gpu_would_get_wrong_are_refused():
    def after(x, out):
        for i in range(3):
            out += i
        if ntl.sum(x) < 0:
            i = 0
        out = i

    def anew(x, out):
        for i in range(3):
            out += i
        i = 5
        for j in ntl.static_range(3):
            i += j
        out = i + j

    def next_turn(x, out):
        i = 1
        for _ in range(2):
            out += i
            for i in range(3):
                out += i

    def next_test(x, out):
        i = 1
        while i < 2:
            for i in range(3):
                out += i

    def each_turn(x, out):
        i, out = 100, 0
        for _ in range(2):
            i = 10
            out += i
            for i in range(3):
                out += i

    for application in after, next_turn, next_test:
        with pytest.raises(ValueError, match="i counted a loop"):
            blockwise(application)
    assert_equal(result(blockwise(each_turn), numbers(1)), [26])
    assert_equal(result(blockwise(anew), numbers(1)), [10])


@pytest.mark.parametrize("constexpr", [False, True])
def test_a_step_has_either_sign(device, constexpr):
    def application(x, start, stop, step, out):
        digits, down = 0, -1
        for i in range(start, stop, step):
            digits = 10 * digits + i
        for j in ntl.range(-2, step=down):
            digits += j
        out = digits

    scalar = Tensor(0, constexpr=constexpr)
    kernel, x = blockwise(application, Tensor(1), scalar, scalar, scalar, Tensor(1)), numbers(1, device=device)
    for bounds, digits in ((7, 2, -2), 753), ((2, 7, 2), 246), ((2, 7, -2), 0):
        assert_equal(result(kernel, x, *bounds), [digits - 1])


@interpreted
def test_a_block_is_neither_true_nor_false():
    def branch(x, out):
        if x > 2:
            out = x

    def loop(x, out):
        while x < 0:
            x += 1

    def choice(x, out):
        out = x if x > 2 else 0

    def member(x, out):
        if x in (1, 2):
            out = x

    def largest(x, out):
        out = max((x, 3))

    def check(x, out):
        assert x > 1, "too small"

    for application in branch, choice, member, largest, loop:
        with pytest.raises(ValueError, match="neither true nor false"):
            result(blockwise(application), numbers(4))
    result(blockwise(check), numbers(4) + 1)
    with pytest.raises(ValueError, match="too small"):
        result(blockwise(check), numbers(4))


@interpreted
def test_a_module_that_holds_a_kernel_can_be_copied_but_not_mapped():
    def application(x, out):
        out = 2 * x

    module = torch.nn.Module()
    module.kernel = blockwise(application)
    assert_equal(result(copy.deepcopy(module).kernel, numbers(2)), [2, 4])
    with pytest.raises(TypeError, match="x must hold its own values"):
        torch.vmap(lambda x: result(module.kernel, x))(numbers(2, 2))


def test_a_scalar_comparison_masks_a_block(device):
    """The interpreter would widen the comparison to the type of its operands."""

    def application(x, limit, out):
        ntl.store(out.source.data_ptr() + out.offsets(), x, mask=ntl.program_id(0) < limit)

    kernel = blockwise(application, Tensor(1), Tensor(0), Tensor(1))
    assert_equal(result(kernel, numbers(8, device=device), 1), [1, 2, 3, 4, POISON, POISON, POISON, POISON])
