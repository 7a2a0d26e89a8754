"""Kernels touch exactly the valid elements, and carry a mask only where they need one."""

import ast
import math

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from foveal import tile
from foveal.tile import Symbol, Tensor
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
from tests.support.tile_model import IN_PLACE, Call, Model, arranged, draw_chain, seeded, with_symbols


def move_blocks(x, gathered, values, y):
    gathered = x
    y = values


def move_rows(x, gathered, values, y):
    for i in range(x.shape[0]):
        gathered[i] = x[i]
        y[i] = values[i]


def dense(depth, block):
    """`[programs, steps, *block]`, arranged in `depth` levels."""
    tiles = Tensor(2 + len(block)).tile((1, 1, *block)).squeeze(tuple(range(2, 2 + len(block))))
    tiles.dtype = tiles.dtype.squeeze((0, 1))
    if depth == 3:
        tiles = tiles.tile((1, -1))
        tiles.dtype = tiles.dtype.squeeze(0)
    return tiles


class Mover:
    """Gathers from one tensor and scatters into another, both arranged by one chain."""

    def __init__(self, chain, root, has_symbols=False):
        self.chain, self.constants = chain, {}
        symbolic = with_symbols(chain, self._symbol) if has_symbols else chain
        x, y = arranged(root(), symbolic), arranged(root(), symbolic)
        depth = 1 + isinstance(x.dtype, Tensor) + isinstance(getattr(x.dtype, "dtype", None), Tensor)
        block = x.innermost().shape if depth > 1 else ()
        tensors = x, dense(depth, block), dense(depth, block), y
        roots = [tensor.source for tensor in tensors]
        self.kernel = tile.make(lambda *_: tensors, move_rows if depth == 3 else move_blocks, roots)

    def _symbol(self, value):
        if value == 0:
            return 0
        self.constants[f"n{value}"] = value
        return Symbol(f"n{value}", constexpr=True)

    def check(self, model, shape, device, spacing=2):
        grid, *inner = model.shapes
        steps, block = (inner[0] if len(inner) == 2 else (1,)), (inner[-1] if inner else ())
        positions = torch.from_numpy(model.positions.copy()).reshape(math.prod(grid), *steps, *block).int().to(device)
        everything = numbers(*shape, device=device, dtype=torch.int32) - 1
        (x, _), (y, around_y), (expected, around_expected) = (surrounded(shape, device, spacing) for _ in range(3))
        x.copy_(everything)
        gathered = torch.full_like(positions, POISON)
        self.kernel(x, gathered, positions, y, **self.constants)
        assert_equal(gathered, positions)
        expected.copy_(everything.where(torch.isin(everything, positions), POISON))
        assert_equal(around_y, around_expected)


def surrounded(shape, device, spacing):
    """A view with poison on all sides, and the tensor around it. With gaps, its strides are also in reverse order."""
    around = poisoned(*((size + 8) * spacing for size in shape), device=device, dtype=torch.int32)
    if spacing > 1:
        around = around.permute(*reversed(range(len(shape)))).contiguous().permute(*reversed(range(len(shape))))
    return around[tuple(slice(4 * spacing, (4 + size) * spacing, spacing) for size in shape)], around


@st.composite
def programs(draw):
    """A chain that ends in two or three levels, with blocks of a fixed size, and shapes to run it on."""
    ndim = draw(st.sampled_from([2, 1, 3]))
    ranks = [ndim]
    chain = draw_chain(draw, ranks, draw(st.sampled_from([2, 1, 3, 0])))
    if len(ranks) > 2:
        chain.append(Call(1, "ravel", ()))
        ranks[1:] = [sum(ranks[1:])]
    if ranks[-1] > 2:
        chain.append(Call(len(ranks) - 1, "flatten", (1, None)))
        ranks[-1] = 2
    block = draw(st.tuples(*[st.sampled_from([4, 2, 3, 8])] * ranks[-1]))
    chain.append(Call(len(ranks) - 1, "tile", (block, None, None, False)))
    ranks.append(ranks[-1])
    chain += draw_chain(draw, ranks, draw(st.sampled_from([1, 0, 2])), IN_PLACE)
    if len(ranks) == 3:
        chain.append(Call(1, "flatten", (None, None)))
    even, ragged = (st.tuples(*[st.sampled_from(sizes)] * ndim) for sizes in ([4, 8, 6, 16], [5, 3, 7, 1, 4]))
    return chain, [draw(even), draw(ragged), draw(even | ragged)]


def is_small(model):
    *outer, block = model.shapes
    return 0 < math.prod(block) <= 256 and math.prod(map(math.prod, outer)) <= 24


@pytest.mark.parametrize("sizes", [pytest.param("read", marks=pytest.mark.thorough), "fixed", "constexpr"])
def test_random_chains(device, sizes):
    @seeded({"read": 50, "fixed": 25, "constexpr": 20}[sizes] if device == "cpu" else 3)
    @given(programs())
    def check(program):
        chain, shapes = program
        shapes = shapes[1:2] if sizes == "fixed" else shapes[: 3 if device == "cpu" else 2]
        models = [(model, shape) for shape in shapes if is_small(model := Model(shape, chain))]
        assume(any(np.any(model.positions >= 0) for model, _ in models))
        declared = {"shape": shapes[0]} if sizes == "fixed" else {"ndim": len(shapes[0])}
        options = {"constexpr": True} if sizes == "constexpr" else None
        mover = Mover(chain, lambda: Tensor(**declared, other=-1, shape_options=options), sizes == "constexpr")
        for at, (model, shape) in enumerate(models):
            mover.check(model, shape, device, spacing=1 + (at + len(chain)) % 2)

    check()


def tiles(*widths, level=0, strides=None, dilation=None, floor_mode=False):
    return Call(level, "tile", (widths, strides, dilation, floor_mode))


CHAINS = {
    "blocks": [tiles(4)],
    "blocks that are no power of two": [tiles(6)],
    "overlapping": [tiles(4, strides=(2,))],
    "floored": [tiles(4, strides=(3,), floor_mode=True)],
    "dilated": [tiles(2, dilation=(3,))],
    "tiles of tiles": [tiles(4), tiles(2)],
    "tiles in tiles": [tiles(6), tiles(4, level=1)],
    "padded to a multiple": [Call(0, "pad", (((1, 3),),)), tiles(4)],
    "sliced": [Call(0, "__getitem__", ((slice(1, 9),),)), tiles(4)],
    "from the end": [Call(0, "__getitem__", ((slice(-8, None),),)), tiles(4)],
    "reversed": [Call(0, "__getitem__", ((slice(None, None, -1),),)), tiles(4)],
    "first of perhaps none": [Call(0, "expand", ((4,),)), tiles(4)],
    "a program per element": [Call(0, "pad", (((1, 1),),))],
}


@interpreted
@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
def test_one_kernel_on_sizes_that_divide_and_do_not(chain):
    mover = Mover(chain, lambda: Tensor(1, other=-1))
    for size in 16, 12, 13, 1, 0, 8, 7:
        mover.check(Model((size,), chain), (size,), "cpu")


def double(x, out):
    out = x * 2


def masked_accesses(kernel):
    calls = [node for node in ast.walk(ast.parse(source(kernel))) if isinstance(node, ast.Call)]
    accesses = [call for call in calls if getattr(call.func, "attr", None) in ("load", "store")]
    assert accesses
    unmasked_arguments = {"load": 1, "store": 2}
    return sum(
        len(call.args) > unmasked_arguments[call.func.attr] or any(word.arg == "mask" for word in call.keywords)
        for call in accesses
    )


def test_masks_come_and_go_with_the_sizes(device):
    kernel = blockwise(double, width=32)
    for size, masks in (64, 0), (48, 2), (96, 0), (70, 2):
        x = numbers(size, device=device)
        assert_equal(result(kernel, x), x * 2)
        assert masked_accesses(kernel) == masks, size


@interpreted
def test_a_loop_over_whole_blocks_needs_no_mask():
    def application(x, out):
        for i in range(x.shape[0]):
            out[i] = x[i] * 2

    kernel = tile.make(lambda *roots: tuple(map(rows_of_blocks, roots)), application, (Tensor(2), Tensor(2)))
    for columns, masks in (8, 0), (7, 2):
        x = numbers(3, columns)
        assert_equal(result(kernel, x), x * 2)
        assert masked_accesses(kernel) == masks


@interpreted
def test_a_loop_over_another_tensors_blocks_keeps_its_mask():
    def application(x, out):
        for i in range(out.shape[0]):
            out[i] = x[i]

    kernel = tile.make(lambda *roots: tuple(map(rows_of_blocks, roots)), application, (Tensor(2), Tensor(2)))
    for columns in 12, 8, 4, 12:
        x, out = numbers(2, 12)[:, :columns], poisoned(2, 12)
        kernel(x, out)
        assert_equal(out, torch.nn.functional.pad(x, (0, 12 - columns)))


def shifted(x, out):
    for i in range(x.shape[0]):
        out[i] = x[i + 1]


def reassigned(x, out):
    for i in range(x.shape[0]):
        i += 1
        out[i - 1] = x[i]


def from_below_zero(x, out):
    for i in range(-1, x.shape[0]):
        out[i] = x[i + 1]


def past_the_end(x, out):
    for i in range(1, x.shape[0] + 2):
        out[i - 1] = x[i]


def counting_down(x, out):
    for i in range(x.shape[0], -1, -1):
        out[i - 1] = x[i]


def advance(index):
    index = index + 1


def reassigned_by_a_callee(x, out):
    for i in range(x.shape[0]):
        advance(i)
        out[i - 1] = x[i]


@interpreted
@pytest.mark.parametrize(
    "application", [shifted, reassigned, from_below_zero, past_the_end, counting_down, reassigned_by_a_callee]
)
def test_indices_that_leave_the_row_are_masked(application):
    kernel = tile.make(lambda *roots: tuple(map(rows_of_blocks, roots)), application, (Tensor(2), Tensor(2)))
    x, around = numbers(2, 24)[:, 8:16], poisoned(2, 24)
    kernel(x, around[:, 8:16])
    expected = poisoned(2, 24)
    expected[:, 8:12], expected[:, 12:16] = x[:, 4:], 0
    assert_equal(around, expected)


def far_apart(x, count, out):
    for i in range(5):
        out += x.source[i * 2**30]


def far_apart_without_a_bound(x, count, out):
    for i in range(count):
        out += x.source[i * 2**30]


def blocks_far_apart(x, count, out):
    for i in range(x.source.shape[0]):
        out += ntl.sum(x[i * x.shape[0] * 2**29]) / 10


def from_a_far_start(x, count, out):
    for i in range(5):
        for j in range(i * 2**30, i * 2**30 + 1):
            out += x.source[j]


@pytest.mark.parametrize("application", [far_apart, far_apart_without_a_bound, blocks_far_apart, from_a_far_start])
def test_indices_past_32_bits_do_not_wrap_into_the_tensor(device, application):
    def arrangement(x, count, out):
        return x.tile((4,)).tile((-1,)), count, out

    out = torch.zeros(1, device=device)
    tile.make(arrangement, application, (Tensor(1), Tensor(0), Tensor(1)))(numbers(8, device=device), 5, out)
    assert_equal(out, [1])


@interpreted
def test_only_a_negative_number_in_the_subscript_counts_from_the_end():
    def application(x, out):
        total = x.source[-2] * 1000
        for step in (-1, 0, 1):
            total += x.source[step]
        out = total + x.source[x.source.shape[0] - 9]

    for root in Tensor(1), Tensor(shape=(8,)):
        out = poisoned(1)
        tile.make(lambda out, x: (x[:1], out), application, (Tensor(1), root))(numbers(8), out)
        assert_equal(out, [7003])


@interpreted
@pytest.mark.parametrize("arrange", [lambda x: x.flatten(), lambda x: x.squeeze(0), lambda x: x.permute((1, 0))[:, 0]])
def test_an_assigned_shape_reaches_nothing_new(arrange):
    def arrangement(x, out):
        x = arrange(x)
        x.shape = (8,)
        return x.tile((4,)), out.tile((4,))

    out = poisoned(8)
    tile.make(arrangement, double, (Tensor(2), Tensor(1)))(numbers(4, 5)[:1], out)
    assert_equal(out, [2, 4, 6, 8, 10, 0, 0, 0])
