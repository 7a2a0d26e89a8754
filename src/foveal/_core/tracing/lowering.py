"""Lowering PyTorch's operators to scalars.

A traced tensor is a function from a position to the scalar that lies there, as in Inductor. So a view or an index costs
nothing, and a sum over a short axis unrolls. Operators that have no entry here go through PyTorch's decompositions.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .program import BINARY, COMPARISONS, MOST_STEPS, ROUNDINGS, UNARY, Scalar, TooLong
from .scalars import Index, apply, cast, checked_index, on_indices, where

Position = tuple[Index, ...]
Elements = Callable[[Position], Scalar]


class Value:
    """A tensor in a traced function."""

    def __init__(self, like: torch.Tensor, elements: Elements, sizes: Sequence[Index] | None = None) -> None:
        self.shape, self.dtype, self.at = tuple(like.shape), like.dtype, functools.cache(elements)
        self.sizes = tuple(sizes or self.shape)
        """The shape, with a scalar for each axis of a captured tensor. Indexing holds for any length of those."""


def _element(operand: Any, position: Position) -> Any:
    """Return what an operand, which may be a Python number, broadcasts to a position."""
    if not isinstance(operand, Value):
        return operand
    own = position[len(position) - len(operand.shape) :]
    return operand.at(tuple(0 if size == 1 else index for size, index in zip(operand.shape, own, strict=True)))


def _pointwise(function: Callable[..., Scalar]) -> Callable[..., Elements]:
    """Make a lowering from `function(dtype, *scalars)`, where the dtype is the result's."""

    def lower(out: torch.Tensor, *operands: Any, **options: Any) -> Elements:
        return lambda position: function(out.dtype, *(_element(each, position) for each in operands), **options)

    return lower


def _compare(op: str, out: torch.Tensor, *operands: Any) -> Elements:
    metas = (torch.empty(o.shape, dtype=o.dtype, device="meta") if isinstance(o, Value) else o for o in operands)
    dtype = torch.result_type(*metas)
    return lambda position: apply(op, dtype, *(cast(_element(each, position), dtype) for each in operands))


def _add(op: str, dtype: torch.dtype, first: Any, second: Any, alpha: Any = 1) -> Scalar:
    return apply(op, dtype, first, second if alpha == 1 else apply("mul", dtype, second, alpha))


def _divide(dtype: torch.dtype, first: Any, second: Any, rounding_mode: str | None = None) -> Scalar:
    if rounding_mode == "floor":
        return apply("floor_divide", dtype, first, second)
    if not dtype.is_floating_point:
        return apply("trunc_divide", dtype, first, second)
    quotient = apply("div", dtype, first, second)
    return apply("trunc", dtype, quotient) if rounding_mode else quotient


def _power(dtype: torch.dtype, base: Any, exponent: Any) -> Scalar:
    """Multiply for the exponents for which PyTorch does."""
    if isinstance(exponent, Scalar):
        return apply("pow", dtype, base, exponent)
    if exponent in (0.5, -0.5):
        return apply("sqrt" if exponent > 0 else "rsqrt", dtype, base)
    if exponent in (-1, -2):
        return apply("div", dtype, 1, _power(dtype, base, -exponent))
    if exponent in (0, 1, 2, 3):
        return functools.reduce(functools.partial(apply, "mul", dtype), [base] * int(exponent), cast(1, dtype))
    return apply("pow", dtype, base, exponent)


def _clamp(dtype: torch.dtype, value: Scalar, min: Any = None, max: Any = None) -> Scalar:
    value = value if min is None else apply("maximum", dtype, value, min)
    return value if max is None else apply("minimum", dtype, value, max)


def _round(op: str, dtype: torch.dtype, value: Scalar, decimals: int = 0) -> Scalar:
    if decimals:
        raise NotImplementedError("torch.round with decimals")
    return apply(op, dtype, value) if dtype.is_floating_point else value


def _same(out: torch.Tensor, source: Value, *_: Any, **__: Any) -> Elements:
    return source.at


def _filled(number: Any) -> Elements:
    return lambda position: _element(number, position)


def _axis(axis: int, rank: int) -> int:
    return axis % max(rank, 1)


def _select(out: torch.Tensor, source: Value, axis: int, index: int) -> tuple[Elements, Sequence[Index]]:
    axis = _axis(axis, len(source.shape))
    size, others = source.sizes[axis], source.sizes[:axis] + source.sizes[axis + 1 :]
    place = index % size if isinstance(size, int) else checked_index(index, size)
    return lambda position: source.at((*position[:axis], place, *position[axis:])), others


def _index(out: torch.Tensor, source: Value, indices: Sequence[Value | None]) -> tuple[Elements, Sequence[Index]]:
    """Index by tensors. Their common shape takes the place of their axes, or comes first if those lie apart."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    kept = [axis for axis in range(len(source.shape)) if axis not in given]
    start = min(given) if max(given) - min(given) + 1 == len(given) else 0
    end = start + out.ndim - len(kept)

    def elements(position: Position) -> Scalar:
        own = dict(zip(kept, position[:start] + position[end:], strict=True))
        for axis, index in given.items():
            own[axis] = checked_index(_element(index, position[start:end]), source.sizes[axis])
        return source.at(tuple(own[axis] for axis in range(len(source.shape))))

    sizes = [source.sizes[axis] for axis in kept]
    return elements, [*sizes[:start], *out.shape[start:end], *sizes[start:]]


def _gather(out: torch.Tensor, source: Value, axis: int, indices: Value, **_: Any) -> Elements:
    axis = _axis(axis, len(source.shape))
    return lambda at: source.at((*at[:axis], checked_index(indices.at(at), source.sizes[axis]), *at[axis + 1 :]))


def _moved(source: Value, axis: int, move: Callable[[Index], Index]) -> Elements:
    axis = _axis(axis, len(source.shape))
    return lambda at: source.at((*at[:axis], move(at[axis]), *at[axis + 1 :]))


def _slice(out: torch.Tensor, source: Value, axis: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    first = slice(start, end).indices(source.shape[axis])[0]
    return _moved(source, axis, lambda index: on_indices("add", on_indices("mul", index, step), first))


def _flip(out: torch.Tensor, source: Value, axes: Sequence[int]) -> Elements:
    flipped = {_axis(axis, out.ndim) for axis in axes}

    def mirrored(axis: int, index: Index) -> Index:
        return on_indices("add", on_indices("mul", index, -1), out.shape[axis] - 1) if axis in flipped else index

    return lambda position: source.at(tuple(itertools.starmap(mirrored, enumerate(position))))


def _permute(out: torch.Tensor, source: Value, axes: Sequence[int]) -> Elements:
    order = [_axis(axis, out.ndim) for axis in axes]
    return lambda position: source.at(tuple(position[order.index(axis)] for axis in range(out.ndim)))


def _broadcast(out: torch.Tensor, source: Value, shape: Any, axes: Sequence[int]) -> Elements:
    return lambda position: _element(source, tuple(position[axis] for axis in axes))


def _reshape(out: torch.Tensor, source: Value, *_: Any) -> Elements:
    long = [axis for axis, size in enumerate(out.shape) if size != 1]
    keeps_axes = [out.shape[axis] for axis in long] == [size for size in source.shape if size != 1]

    def elements(position: Position) -> Scalar:
        if keeps_axes:
            unused = (position[axis] for axis in long)
            return source.at(tuple(0 if size == 1 else next(unused) for size in source.shape))
        number: Index = 0
        for axis in long:
            number = on_indices("add", on_indices("mul", number, out.shape[axis]), position[axis])
        steps = ((math.prod(source.shape[axis + 1 :]), size) for axis, size in enumerate(source.shape))
        return source.at(tuple(on_indices("remainder", on_indices("floor_divide", number, a), b) for a, b in steps))

    return elements


def _concatenate(out: torch.Tensor, parts: Sequence[Value], axis: int = 0) -> Elements:
    axis, parts = _axis(axis, out.ndim), [part for part in parts if math.prod(part.shape)]

    def elements(position: Position) -> Scalar:
        index, start, result = position[axis], 0, None
        for part in parts:
            own, last = on_indices("add", index, -start), part.shape[axis] - 1
            if isinstance(own, Scalar) or 0 <= own <= last:
                own = _clamp(torch.int64, own, 0, last) if isinstance(own, Scalar) else own
                found = part.at((*position[:axis], own, *position[axis + 1 :]))
                is_reached = None if result is None else apply("ge", torch.int64, index, start)
                result = found if is_reached is None else where(is_reached, out.dtype, found, result)
            start += last + 1
        assert result is not None
        return result

    return elements


def _select_scatter(out: torch.Tensor, target: Value, source: Value, axis: int, index: int) -> Elements:
    axis, index = _axis(axis, out.ndim), index % out.shape[axis]

    def elements(at: Position) -> Scalar:
        inside = source.at(at[:axis] + at[axis + 1 :])
        if isinstance(at[axis], int):
            return inside if at[axis] == index else target.at(at)
        return where(apply("eq", torch.int64, at[axis], index), out.dtype, inside, target.at(at))

    return elements


def _index_put(out: torch.Tensor, target: Value, indices: Sequence[Any], values: Value, adds: bool = False) -> Elements:
    """Serve the derivative of an index that has no axes."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.shape for index in given.values()):
        raise NotImplementedError

    def elements(at: Position) -> Scalar:
        new = _element(values, tuple(index for axis, index in enumerate(at) if axis not in given))
        new = apply("add", out.dtype, target.at(at), new) if adds else new
        for axis, index in given.items():
            is_here = apply("eq", torch.int64, checked_index(index.at(()), out.shape[axis]), at[axis])
            new = where(is_here, out.dtype, new, target.at(at))
        return new

    return elements


def _arange(out: torch.Tensor, *bounds: Any, start: Any = 0, step: Any = 1, **_: Any) -> Elements:
    start, step = bounds[0] if len(bounds) > 1 else start, bounds[2] if len(bounds) > 2 else step
    return lambda position: apply("add", out.dtype, apply("mul", out.dtype, position[0], step), start)


def _reduce(
    op: str, empty: int | None, out: torch.Tensor, source: Value, axes: Any = None, *_: Any, **__: Any
) -> Elements:
    rank = len(source.shape)
    axes = sorted({a % rank for a in ([axes] if isinstance(axes, int) else axes or range(rank))} if rank else ())
    if math.prod(source.shape[axis] for axis in axes) > MOST_STEPS:
        raise TooLong

    def elements(position: Position) -> Scalar:
        kept = [axis for axis in range(rank) if out.ndim == rank or axis not in axes]
        own, result = dict(zip(kept, position, strict=True)), empty
        for summed in itertools.product(*(range(source.shape[axis]) for axis in axes)):
            own.update(zip(axes, summed, strict=True))
            term = source.at(tuple(own[axis] for axis in range(rank)))
            result = term if result is None else apply(op, out.dtype, result, term)  # type: ignore[assignment]
        return cast(result, out.dtype) if not isinstance(result, Scalar) else result

    return elements


def _multiply_matrices(out: torch.Tensor, left: Value, right: Value) -> Elements:
    """Serve `dot`, `mv`, `mm` and `bmm`."""
    if left.shape[-1] > MOST_STEPS:
        raise TooLong

    def elements(position: Position) -> Scalar:
        rows, total = position[: len(left.shape) - 1], cast(0, out.dtype)
        for inner in range(left.shape[-1]):
            column = (*position[: len(right.shape) - 2], inner, position[-1]) if len(right.shape) > 1 else (inner,)
            total = apply("add", out.dtype, total, apply("mul", out.dtype, left.at((*rows, inner)), right.at(column)))
        return total

    return elements


def _logical(op: str) -> Callable[..., Elements]:
    return _pointwise(lambda _, *operands: apply(op, torch.bool, *operands))


_POINTWISE: dict[str, Callable[..., Scalar]] = {
    **{op: functools.partial(apply, op) for op in UNARY | BINARY},
    **{op: functools.partial(_round, op) for op in ROUNDINGS},
    **{op: functools.partial(_add, op) for op in ("add", "sub")},
    **dict.fromkeys(("__lshift__", "shift_left"), functools.partial(apply, "bitwise_left_shift")),
    **dict.fromkeys(("__rshift__", "shift_right_arithmetic"), functools.partial(apply, "bitwise_right_shift")),
    **{f"__{op}__": functools.partial(apply, f"bitwise_{op}") for op in ("and", "or", "xor")},
    "div": _divide,
    "reciprocal": lambda dtype, value: apply("div", dtype, 1, value),
    "pow": _power,
    "clamp": _clamp,
    "where": lambda dtype, condition, *values: where(condition, dtype, *values),
    "sign": lambda dtype, x: apply("sub", dtype, apply("gt", dtype, x, 0), apply("lt", dtype, x, 0)),
}
_UNCHANGED = "alias detach clone lift_fresh _to_copy convert_element_type view_of"
_RESHAPES = "view _unsafe_view reshape squeeze unsqueeze split_dim collapse_view"
_REDUCTIONS = {"sum": ("add", 0), "prod": ("mul", 1), "any": ("bitwise_or", 0), "all": ("bitwise_and", 1)}
_REDUCTIONS_OF_SOME = {"amax": "maximum", "max": "maximum", "amin": "minimum", "min": "minimum"}

LOWERINGS: dict[str, Callable[..., Any]] = {
    **{name: _pointwise(function) for name, function in _POINTWISE.items()},
    **{op: functools.partial(_compare, op) for op in COMPARISONS},
    **{f"logical_{op}": _logical(f"bitwise_{op}") for op in ("and", "or", "xor", "not")},
    **dict.fromkeys(_UNCHANGED.split(), _same),
    **dict.fromkeys(_RESHAPES.split(), _reshape),
    **{name: functools.partial(_reduce, *how) for name, how in _REDUCTIONS.items()},
    **{name: functools.partial(_reduce, op, None) for name, op in _REDUCTIONS_OF_SOME.items()},
    **dict.fromkeys(("dot", "mv", "mm", "bmm"), _multiply_matrices),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "_efficientzerotensor"), lambda *_, **__: _filled(0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda *_, **__: _filled(1)),
    **dict.fromkeys(("full", "full_like", "new_full", "scalar_tensor"), lambda *given, **_: _filled(given[-1])),
    **dict.fromkeys(("expand",), lambda out, source, *_, **__: _filled(source)),
    **dict.fromkeys(("arange", "iota"), _arange),
    **dict.fromkeys(("flip", "rev"), _flip),
    "broadcast_in_dim": _broadcast,
    "cat": _concatenate,
    "embedding": lambda out, table, index, *_, **__: _index(out, table, [index]),
    "gather": _gather,
    "index": _index,
    "index_put": _index_put,
    "index_select": lambda out, source, axis, index: _gather_along(source, axis, index),
    "permute": _permute,
    "select": _select,
    "select_scatter": _select_scatter,
    "slice": _slice,
}
"""By the name of an operator of `aten` or `prims`. Each takes a meta tensor like the result, and the arguments. It
returns the result's elements, which the caller casts to its dtype, and may add its `Value.sizes`."""

KEEP_SIZES = frozenset({"index", "select", "embedding", *_UNCHANGED.split()})
"""The operators whose lowering holds for captured tensors of any size."""


def _gather_along(source: Value, axis: int, indices: Value) -> Elements:
    return _moved(source, axis, lambda index: checked_index(_element(indices, (index,)), source.sizes[axis]))
