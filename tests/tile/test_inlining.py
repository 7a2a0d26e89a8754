"""Calls to other functions, and the names that an application can see."""

import functools
import linecache
import math
import types

import pytest
import torch

from foveal import tile
from foveal.tile import Symbol, Tensor
from foveal.tile import language as ntl
from tests.support import tile_helpers
from tests.support.tile_cases import (
    assert_equal,
    blockwise,
    interpreted,
    numbers,
    poisoned,
    result,
    rows_of_blocks,
    source,
)

triton = pytest.importorskip("triton")
tl = triton.language

FACTOR, IS_ON, SHAPE, DTYPE = 10, False, (4,), ntl.float32
SETTINGS = types.SimpleNamespace(shift=-2.5)
WIDTH, BLOCK = Symbol("width", constexpr=True), tile.block_size(8, 8)
CASES = {}


def gives(expected):
    """Registers an application of `x` and `out`, with the same function in PyTorch."""

    def register(application):
        CASES[application.__name__] = application, expected
        return application

    return register


def affine(x, factor=2, *, shift=FACTOR):
    """A docstring is no statement."""
    product = x * factor
    return product + shift


def assign(target, value):
    target = value


def bump(value):
    value += 1
    return value


def pair(x):
    return x + 1, x * 2


@gives(lambda x: (x + 1) * 2 + 10)
def arguments_keep_their_precedence(x, out):
    out = affine(x + 1)


@gives(lambda x: (x * 3 + 10) + (x * 2 + 1) * (x * 5 + 7))
def keywords_and_defaults(x, out):
    out = affine(x, 3) + affine(x, shift=1) * affine(shift=7, factor=5, x=x)


@gives(lambda x: (x * 2 + 10) * 2 + 10)
def nested_calls(x, out):
    out = affine(affine(x))


@gives(lambda x: x * 3)
def a_callee_stores(x, out):
    assign(out, x * 3)


@gives(lambda x: x + 2)
def a_callee_assigns_to_a_local(x, out):
    local = x
    bump(local)
    assign(local, local + 1)
    out = local


@gives(lambda x: (x * 2 + 1) + x + 11 + 10)
def an_argument_that_cannot_be_assigned_to_is_copied(x, out):
    doubled, eleven = bump(x * 2), bump(FACTOR)
    out = doubled + x + eleven + FACTOR


def twice_around_a_store(value, target):
    first = value
    target = first + 1
    return value


@gives(lambda x: (x * 2 + 1) * 2)
def arguments_are_evaluated_at_each_mention(x, out):
    out = x
    out = twice_around_a_store(out * 2, out)


@gives(lambda x: x * 100 + (x + 1) * 10 + (x + 1))
def operands_are_evaluated_from_left_to_right(x, out):
    local = x
    out = local * 100 + bump(local) * 10 + local


def unchanged(value):
    return value


@gives(lambda x: x * 10 + (x + 1))
def a_load_comes_before_a_later_callees_store(x, out):
    out = x
    out = unchanged(out) * 10 + bump(out)


@gives(lambda x: x)
def an_unchosen_call_has_no_effect(x, out):
    local = x
    unused = bump(local) if IS_ON else local
    out = local


@gives(lambda x: x + (x > 4))
def a_call_runs_only_in_its_own_branch(x, out):
    local = x
    unused = bump(local) if ntl.program_id(0) == 1 else local
    out = local


def counted(pointers, mask):
    before = ntl.atomic_add(pointers, 1, mask=mask)
    return before


@gives(lambda x: x + (x > 4))
def an_atomic_runs_only_in_its_own_branch(x, out):
    out, at = x, out.offsets(0)
    unused = counted(out.source.data_ptr() + at, at < 6) if ntl.program_id(0) == 1 else x


@gives(lambda x: x * 11)
def a_load_comes_before_a_later_callees_atomic(x, out):
    out, at = x, out.offsets(0)
    out = out * 10 + counted(out.source.data_ptr() + at, at < 6)


def doubled(value):
    local = value
    return local * 2


@gives(lambda x: x + (x + 1) * 2)
def an_atomic_comes_before_a_later_callees_load(x, out):
    out, at = x, out.offsets(0)
    out = ntl.atomic_add(out.source.data_ptr() + at, 1, mask=at < 6) + doubled(out)


@gives(lambda x: x)
def keywords_are_evaluated_from_left_to_right(x, out):
    local = x
    out = ntl.minimum(x=local, y=bump(local))


@gives(lambda x: x * 3)
def a_tuple_is_evaluated_before_its_loop(x, out):
    total = x
    for each in (total, total):
        total += each
    out = total


@gives(lambda x: x / 4 + 6)
def sizes_can_be_cast(x, out):
    width = x.shape[0]
    out = x / width.to(ntl.float32) + x.source.shape[0].to(x.dtype)


@gives(lambda x: x + 2)
def sizes_stay_constants(x, out):
    for each in (x, out):
        half = each.shape[0] // 2
    out = x + ntl.sum(ntl.full((half,), 1, ntl.float32))


@gives(lambda x: x + 1 - x * 2)
def several_results(x, out):
    first, second = pair(x)
    out = first - second


def is_below(count, limit):
    margin = limit - count
    return margin > 0


@gives(lambda x: x + 3)
def a_call_in_a_loops_condition(x, out):
    count = 0
    while is_below(count, 3):
        count += 1
    out = x + count


@gives(lambda x: x * 10 + x * 3)
def a_modules_function_has_its_own_globals(x, out):
    out = x * FACTOR + tile_helpers.scaled(-x)


@gives(lambda x: x * 3 + 1)
def another_application(x, out):
    tile_helpers.application(x, out)


@gives(lambda x: x * 5 + (x * 7 + 1) + 7)
def locals_are_private(x, out):
    product, factor, shift = x * 5, 1, 7
    out = affine(x, shift, shift=factor) + product + shift


@gives(lambda x: x * 3 + x * 2 + 5)
def locals_do_not_capture_a_callees_globals(x, out):
    FACTOR, lang = 2, 5
    out = tile_helpers.scaled(x) + x * FACTOR + lang


@gives(lambda x: x + 66)
def names_that_generated_code_might_use(x, out):
    tl, triton, pid, program, mask, x_ptr, x_pointer, x_size_0, x_stride_0, x_mask = 1, 2, 3, 4, 5, 6, 7, 8, 9, 10
    x_offsets = tl + triton + pid + program + mask + x_ptr + x_pointer + x_size_0 + x_stride_0 + x_mask
    names_that_generated_code_might_use, _not, _logical = 11, False, True
    out = x + x_offsets + names_that_generated_code_might_use * (not _not and _logical)


@gives(lambda x: x * 5)
def names_outside_ascii(x, out):
    größe, 幅 = x * 2, x * 3
    out = größe + 幅


@gives(lambda x: (x * 10 - 2.5).clamp(min=20))
def global_constants(x, out):
    lowest = ntl.full(SHAPE, -math.inf, DTYPE)
    out = ntl.maximum(ntl.maximum(lowest, x * FACTOR + SETTINGS.shift), SHAPE[0] * 5 + float("0"))


@gives(lambda x: x)
def a_branch_on_a_global_is_folded(x, out):
    if IS_ON:
        out = not_defined_anywhere(x)  # noqa: F821
    else:
        out = x


tripled = functools.partial(affine, factor=3, shift=0)
from_two = functools.partial(affine, 2)


@gives(lambda x: x * 3 + (x * 3 + 1) + (2 * x + 10))
def partials(x, out):
    out = tripled(x) + tripled(x, shift=1) + from_two(x)


def mapped(function, x):
    return function(x)


@gives(lambda x: x * 2 + 10 + x)
def functions_as_arguments(x, out):
    out = mapped(affine, x) + mapped(ntl.abs, -x)


class Steps:
    @staticmethod
    def negated(x):
        return -x

    @staticmethod
    @gives(lambda x: -x)
    def static_methods(x, out):
        text = """Indentation that a string spoils
must not matter."""
        out = Steps.negated(x)


@triton.jit
def jitted(x, amount: tl.constexpr = 4):
    return tl.maximum(x, amount)


@triton.jit
def larger(a, b):
    return jitted(a, 0) * (a > b) + b * (a <= b)


@gives(lambda x: x.clamp(min=4) + x.clamp(min=2) + x)
def triton_functions(x, out):
    out = jitted(x) + jitted(x, amount=2) + ntl.associative_scan(x, 0, larger)


@interpreted
@pytest.mark.parametrize(("application", "expected"), CASES.values(), ids=CASES)
def test_calls_and_names(application, expected):
    assert_equal(result(blockwise(application), numbers(6)), expected(numbers(6)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "application",
    [
        keywords_and_defaults,
        a_call_in_a_loops_condition,
        an_atomic_runs_only_in_its_own_branch,
        sizes_can_be_cast,
        sizes_stay_constants,
        global_constants,
        names_outside_ascii,
        triton_functions,
    ],
)
def test_calls_and_names_compile(application):
    x = numbers(6, device="cuda")
    assert_equal(result(blockwise(application), x), CASES[application.__name__][1](x))


def accumulate(blocks, total):
    for i in range(blocks.shape[0]):
        total += blocks[i]


def test_a_callee_indexes_tiles_inside_the_callers_loop(device):
    def application(x, out):
        for i in range(out.shape[0]):
            total = ntl.zeros(x.dtype.shape, dtype=x.dtype.dtype)
            accumulate(x, total)
            assign(out[i], total + x[i])

    kernel = tile.make(lambda *roots: tuple(map(rows_of_blocks, roots)), application, (Tensor(2), Tensor(2)))
    x = numbers(2, 12, device=device)
    assert_equal(result(kernel, x), x + x.view(2, 3, 4).sum(1).repeat(1, 3))


@interpreted
def test_closures_of_one_function_stay_apart():
    def scaling(factor):
        def helper(value):
            return value * factor

        def application(x, out):
            out = helper(x) + factor

        return blockwise(application)

    for factor, kernel in [(factor, scaling(factor)) for factor in (2, -3, 0.5)]:
        assert_equal(result(kernel, numbers(6)), numbers(6) * factor + factor)


@interpreted
def test_a_negative_constant_keeps_its_sign_under_an_operator():
    base = -2

    def application(x, out):
        out = x * base**2

    assert_equal(result(blockwise(application), numbers(6)), numbers(6) * 4)


def test_global_symbols(device):
    def application(x, out):
        out = x + ntl.arange(0, BLOCK) * WIDTH

    kernel = blockwise(application, width=BLOCK)
    assert_equal(result(kernel, numbers(3, device=device), width=100), [1, 102, 203])


@interpreted
def test_parameters_with_names_that_generated_code_might_use():
    def application(tl, tl_size_0, range, grid, num_warps):
        num_warps = tl + tl_size_0 * range + grid

    x, out = numbers(6), poisoned(6)
    blockwise(application, Tensor(1), Tensor(0), Tensor(1), Tensor(0), Tensor(1))(x, 2, x, 100, out)
    assert_equal(out, x * 3 + 100)


@interpreted
def test_a_local_named_like_a_symbol():
    def application(x, out):
        width = x * 2
        out = width + x.shape[0]

    assert_equal(result(blockwise(application, width=WIDTH), numbers(6), width=4), numbers(6) * 2 + 4)


def test_libdevice(device):
    from foveal.tile.language import libdevice

    def application(x, out):
        out = libdevice.tanh(x) + ntl.libdevice.pow(x, 2.0)

    x = numbers(6, device=device) / 4
    torch.testing.assert_close(result(blockwise(application), x), x.tanh() + x**2)


@interpreted
def test_a_notebook_cell(monkeypatch):
    """Notebooks keep a cell's text in `linecache`, and nowhere on disk."""
    for factor in 2, 3:
        text, name, scope = f"def application(x, out):\n    out = x * {factor}\n", "<cell>", {}
        monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(keepends=True), name))
        exec(compile(text, name, "exec"), scope)
        assert_equal(result(blockwise(scope["application"]), numbers(6)), numbers(6) * factor)


@interpreted
def test_the_source_keeps_the_users_names():
    for options, name in ({}, "locals_are_private"), ({"kernel_name": "chosen"}, "chosen"):
        kernel = blockwise(locals_are_private, **options)
        result(kernel, numbers(6))
        assert f"def {name}(" in source(kernel)
        assert "product" in source(kernel)
