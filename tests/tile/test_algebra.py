"""Symbols, tensors and meta-operations, seen through `eval` and `subs`."""

import math
import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from foveal import tile
from foveal.tile import Symbol, Tensor
from tests.support.tile_model import Model, arranged, draw_chain, level_shapes, seeded, with_symbols


@st.composite
def arrangements(draw):
    shape = draw(st.lists(st.sampled_from([4, 5, 6, 7, 8, 3, 2, 1, 0]), min_size=1, max_size=3))
    return tuple(shape), draw_chain(draw, [len(shape)], draw(st.sampled_from([3, 4, 5, 6, 2, 1])))


@seeded(300)
@given(arrangements())
def test_chains_match_numpy(case):
    shape, chain = case
    model, values = Model(shape, chain), {}

    def new_symbol(value):
        symbol = Symbol(f"n{len(values)}", constexpr=True, lower_bound=0)
        values[symbol] = value
        return symbol

    concrete = arranged(Tensor(shape=shape), chain)
    assert level_shapes(concrete) == model.shapes
    np.testing.assert_array_equal(concrete.eval(), model.positions, strict=True)

    root = Tensor(len(shape))
    np.testing.assert_array_equal(arranged(root, chain).eval({root: {"shape": shape}}), model.positions, strict=True)

    substituted = arranged(root, with_symbols(chain, new_symbol)).subs({root: Tensor(shape=shape), **values})
    assert level_shapes(substituted) == model.shapes
    np.testing.assert_array_equal(substituted.eval(), model.positions, strict=True)


EIGHT, MATRIX = Tensor(shape=(8,)), Tensor(shape=(2, 3))
KNOWN = {
    "ragged tiles": (EIGHT.tile((3,)), [[0, 1, 2], [3, 4, 5], [6, 7, -1]]),
    "strides": (EIGHT.tile((3,), strides=(2,)), [[0, 1, 2], [2, 3, 4], [4, 5, 6], [6, 7, -1]]),
    "floor_mode": (EIGHT.tile((3,), strides=(2,), floor_mode=True), [[0, 1, 2], [2, 3, 4], [4, 5, 6]]),
    "dilation": (EIGHT.tile((2,), dilation=(3,)), [[0, 3], [2, 5], [4, 7]]),
    "whole tiles": (MATRIX.tile((1, -1)), [[[[0, 1, 2]]], [[[3, 4, 5]]]]),
    "tiles of tiles": (EIGHT.tile((3,)).tile((2,)), [[[0, 1, 2], [3, 4, 5]], [[6, 7, -1], [-1, -1, -1]]]),
    "expand takes index 0": (MATRIX.expand((-1, 2)), [[0, 0], [3, 3]]),
    "squeeze takes index 0": (MATRIX.squeeze(1), [0, 3]),
    "squeeze from the end": (MATRIX.squeeze(-2), [0, 1, 2]),
    "squeeze all": (MATRIX.squeeze((0, -1)), 0),
    "unsqueeze from the end": (MATRIX.unsqueeze(-1), [[[0], [1], [2]], [[3], [4], [5]]]),
    "permute": (MATRIX.permute((1, 0)), [[0, 3], [1, 4], [2, 5]]),
    "flatten": (MATRIX.permute((1, 0)).flatten(), [0, 3, 1, 4, 2, 5]),
    "flatten excludes its end": (Tensor(shape=(2, 1, 2)).flatten(end_dim=-1), [[0, 1], [2, 3]]),
    "ravel": (EIGHT.tile((3,)).ravel().flatten(), [0, 1, 2, 3, 4, 5, 6, 7, -1]),
    "pad starts at the first dimension": (MATRIX.pad(((1, 0), (0, 1))), [[-1] * 4, [0, 1, 2, -1], [3, 4, 5, -1]]),
    "pad hides what a slice cut": (EIGHT[2:4].pad(((1, 1),)), [-1, 2, 3, -1]),
    "last index": (MATRIX[-1], [3, 4, 5]),
    "ellipsis and None": (MATRIX[None, ..., -1], [[2, 5]]),
    "backwards": (EIGHT[-2:0:-2], [6, 4, 2]),
    "slices are not clamped": (EIGHT[6:10], [6, 7, -1, -1]),
    "a row does not run into the next": (MATRIX[:, 2:4], [[2, -1], [5, -1]]),
}


@pytest.mark.parametrize(("tensor", "expected"), KNOWN.values(), ids=KNOWN)
def test_known_arrangements(tensor, expected):
    positions = tile.eval(tensor)
    assert isinstance(positions, np.ndarray)
    assert positions.dtype.kind == "i"
    assert positions.tolist() == expected


def test_attributes():
    root = Tensor(shape=(4, None), dtype=tile.float16, other=-math.inf)
    assert (root.ndim, root.size(0), root.size(), root.size(-1)) == (2, 4, root.shape, root.shape[1])
    assert isinstance(root.shape[1], Symbol)
    assert root.source is root
    assert root.innermost() is root

    nested = root.tile((2, 8)).tile((1, 3))
    assert nested.source is root
    assert nested.dtype.shape == (1, 3)
    assert nested.innermost() is nested.dtype.dtype
    assert (nested.innermost().shape, nested.innermost().dtype) == ((2, 8), "fp16")


def test_dtype_constants():
    expected = {f"{kind}{bits}": f"{kind[0]}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
    expected |= {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}
    assert {name: getattr(tile, name) for name in expected} == expected


def test_editing_a_level_changes_no_other_arrangement():
    root = Tensor(shape=(4, 6))
    tiles = root.tile((1, 3))
    before, turned = tiles.eval(), tiles.permute((1, 0))
    turned.dtype = turned.dtype.squeeze(0)
    assert level_shapes(turned) == [(2, 4), (3,)]
    assert level_shapes(root) == [(4, 6)]
    np.testing.assert_array_equal(tiles.eval(), before, strict=True)


def test_a_size_can_be_pinned():
    root = Tensor(2)
    root.shape = root.shape[0], 2
    rows = root.tile((1, -1))
    assert rows.dtype.shape == (1, 2)
    assert rows.eval({root: {"shape": (2, 2)}}).tolist() == [[[[0, 1]]], [[[2, 3]]]]


def test_subs_in_stages_leaves_the_original_symbolic():
    root, width = Tensor(1), tile.block_size()
    tiles = root.tile((width,))
    partly = tile.subs(tiles, {width: 2})
    assert partly.dtype.shape == (2,)
    assert tile.eval(partly, {root: {"shape": (3,)}}).tolist() == [[0, 1], [2, -1]]
    assert tiles.dtype.shape == (width,)


def test_sizes_of_one_tensor_arrange_another():
    x, window = Tensor(1), Tensor(1)
    windows = x.tile(window.shape, strides=(1,))
    assert windows.eval({x: {"shape": (4,)}, window: {"shape": (3,)}}).tolist() == [[0, 1, 2], [1, 2, 3]]


def test_tensors_of_one_name_keep_their_own_sizes():
    a, b = Tensor(1, name="x"), Tensor(1, name="x")
    assert a.expand(b.shape).eval({a: {"shape": (2,)}, b: {"shape": (3,)}}).tolist() == [0, 0, 0]


OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}
OPERATORS |= {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "&": operator.and_}
trees = st.recursive(
    st.sampled_from("abc") | st.integers(-4, 8),
    lambda inner: st.tuples(st.sampled_from([*OPERATORS, "//", "%", "*", "+"]), inner, inner),
    max_leaves=8,
)


def computed(tree, names):
    if not isinstance(tree, tuple):
        return names.get(tree, tree)
    name, left, right = tree[0], computed(tree[1], names), computed(tree[2], names)
    result = OPERATORS[name](left, right * right + 1 if name in ("//", "%") and isinstance(tree[2], tuple) else right)
    return int(result) if isinstance(result, bool) else result


def value_of(expression, values):
    """A size cannot be negative, so it carries the value with a large offset."""
    return Tensor(shape=(1,)).expand((expression + 2**60,)).subs(values).shape[0] - 2**60


@seeded(200)
@given(trees, st.tuples(*[st.integers(1, 9)] * 3))
def test_expressions_follow_python(tree, numbers):
    symbols = {name: Symbol(name, constexpr=True) for name in "abc"}
    try:
        expected = computed(tree, dict(zip("abc", numbers, strict=True)))
    except ZeroDivisionError:
        with pytest.raises(ZeroDivisionError):
            computed(tree, symbols)
    else:
        assert value_of(computed(tree, symbols), dict(zip(symbols.values(), numbers, strict=True))) == expected


def test_symbols_from_text_numbers_and_symbols():
    values = {Symbol("n"): 7, Symbol("m"): 2}
    assert value_of(Symbol("(2 * n + 1) // m - n % 4"), values) == 4
    assert value_of(Symbol(Symbol("n")) + Symbol(3), values) == 10


def test_a_name_and_kind_denote_one_symbol():
    first, second = Symbol("n", constexpr=True), Symbol("n", constexpr=True)
    assert {first: 1}[second] == 1
    assert len({first, second, Symbol("n", meta=True), Symbol("m", constexpr=True)}) == 3
    assert len({tile.block_size(), tile.block_size()}) == 2


REFUSED = {
    "constexpr expression": (ValueError, "name", lambda: Symbol("a + b", constexpr=True)),
    "meta number": (ValueError, "name", lambda: Symbol(4, meta=True)),
    "meta but not constexpr": (ValueError, "constexpr", lambda: Symbol("a", meta=True, constexpr=False)),
    "crossed bounds": (ValueError, "bound", lambda: tile.block_size(64, 32)),
    "call in a symbol": (ValueError, "identifier", lambda: Symbol("print(1)")),
    "statement in a symbol": (ValueError, "identifier", lambda: Symbol("a; b", constexpr=True)),
    "keyword as a symbol": (ValueError, "identifier", lambda: Symbol("lambda", constexpr=True)),
    "name with a space": (ValueError, "identifier", lambda: Tensor(1, name="a b")),
    "no rank": (ValueError, "ndim", Tensor),
    "rank against shape": (ValueError, "shape", lambda: Tensor(2, shape=(1,))),
    "negative size": (ValueError, "size", lambda: Tensor(shape=(-2,))),
    "constexpr vector": (ValueError, "constexpr", lambda: Tensor(1, constexpr=True)),
    "value at run time": (ValueError, "constexpr", lambda: Tensor(0, value=0)),
    "ragged batch": (ValueError, "jagged_dim", lambda: Tensor(2, jagged_dim=0)),
    "too few options": (ValueError, "shape_options", lambda: Tensor(2, shape_options=(None,))),
    "tile of another rank": (ValueError, "tile_shape", lambda: MATRIX.tile((2,))),
    "empty tile": (ValueError, "tile", lambda: EIGHT.tile((0,))),
    "fractional tile": (TypeError, "tile_shape", lambda: EIGHT.tile((2.0,))),
    "stride 0": (ValueError, "stride", lambda: EIGHT.tile((2,), strides=(0,))),
    "dilation 0": (ValueError, "dilation", lambda: EIGHT.tile((2,), dilation=(0,))),
    "expand to another rank": (ValueError, "shape", lambda: EIGHT.expand((2, 8))),
    "squeeze outside": (IndexError, "dim", lambda: MATRIX.squeeze(-3)),
    "squeeze twice": (ValueError, "once", lambda: MATRIX.squeeze((0, -2))),
    "unsqueeze outside": (IndexError, "dim", lambda: MATRIX.unsqueeze(3)),
    "no permutation": (ValueError, "once", lambda: MATRIX.permute((0, 0))),
    "pad without pairs": (ValueError, "pair", lambda: MATRIX.pad((1, 1))),
    "too many indices": (IndexError, "too many", lambda: MATRIX[0, 0, 0]),
    "two ellipses": (ValueError, "ellipsis", lambda: MATRIX[..., ...]),
    "list index": (TypeError, "index", lambda: MATRIX[[0, 1]]),
    "float index": (TypeError, "index", lambda: MATRIX[0.5]),
    "step 0": (ValueError, "step", lambda: EIGHT[::0]),
    "eval without a value": (ValueError, "width", lambda: EIGHT.tile((Symbol("width"),)).eval()),
    "eval of an array": (TypeError, "Tensor", lambda: tile.eval(np.zeros(3))),
    "subs against a fixed size": (ValueError, "8", lambda: EIGHT.subs({EIGHT: {"shape": (9,)}})),
    "subs of an empty tile": (ValueError, "tile", lambda: EIGHT.tile((Symbol("w"),)).subs({Symbol("w"): 0})),
}


@pytest.mark.parametrize(("error", "words", "action"), REFUSED.values(), ids=REFUSED)
def test_refusals(error, words, action):
    with pytest.raises(error, match=words):
        action()
