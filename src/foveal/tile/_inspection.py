"""Arrangements of concrete sizes, for simulation and pictures."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _front
from ._algebra.expressions import Kind
from ._tensor import Tensor

_ADVICE = {
    Kind.META: "is left to autotuning: give the arrangement an integer in its place",
    Kind.CONSTEXPR: "is only known at launch: give an integer in its place",
    Kind.SIZE: "is read from an argument: declare the tensor as Tensor(shape=...), with integers",
    Kind.LENGTH: "is the length of a jagged tensor's sequence: declare a dense tensor in its place",
    Kind.FREE: "has no value: give an integer in its place",
}


def arrange(arrangement: Callable[..., Any], tensors: Iterable[Any]) -> tuple[Tensor, ...]:
    """The arrangement's results, none of which depends on a symbol."""
    if isinstance(tensors, Iterable):
        tensors = itertools.starmap(_twin, enumerate(tensors))
    results = tuple(_front.arrange(arrangement, tensors))
    for place, result in enumerate(results):
        if not isinstance(result, Tensor):
            raise TypeError(f"the arrangement must return Tensors, but its result {place} is {result!r}")
        expressions = *(axis.size for axis in result.source._axes), *result._layout().expressions()
        unknown = {each for expr in expressions for each in expr.variables if each.kind is not Kind.INDEX}
        if unknown:
            causes = sorted({f"{each.name} {_ADVICE[each.kind]}" for each in unknown})
            raise ValueError(f"result {place} of the arrangement must have concrete sizes, but {'; '.join(causes)}")
    return results


def _twin(place: int, argument: Any) -> Any:
    """An arrangement may assign to its arguments."""
    if hasattr(argument, "__dlpack__") and argument.ndim:
        raise TypeError(f"tensors[{place}] holds data; give Tensor(shape={tuple(argument.shape)}) in its place")
    return argument._renewed() if isinstance(argument, Tensor) else argument


def concrete_shape(level: Tensor) -> tuple[int, ...]:
    sizes = tuple(size for size in level.shape if isinstance(size, int))
    if len(sizes) != level.ndim:
        raise ValueError(f"sizes must be integers, got a level of shape {level.shape}; `subs` gives symbols values")
    return sizes


def is_scalar(tensor: Tensor) -> bool:
    return tensor.source.ndim == tensor.ravel().ndim == 0


def by_program(tensor: Tensor) -> NDArray[np.int64]:
    """`eval`, with the outermost level as one dimension."""
    positions = tensor.eval()
    return positions.reshape(math.prod(positions.shape[: tensor.ndim]), *positions.shape[tensor.ndim :])
