"""Bounds on the integers that a kernel computes, from which a launch tells whether 32 bits hold them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ._algebra.expressions import ONE, Expr, Var, of
from ._algebra.layout import Guard, magnitudes
from ._lowering.interface import Interface, Parameter
from ._lowering.nodes import Body


class Indexing(NamedTuple):
    """The parts of a `Program` that the bounds follow from."""

    interface: Interface
    body: Body
    padded: Mapping[Expr, Expr]
    ends: Mapping[Parameter, Guard | None]
    """For each parameter that has guards, the one at the end of its grid, if there is one."""


def of_indices(indexing: Indexing) -> Iterator[Expr]:
    """Sizes, coordinates, and the body's indices and loop bounds."""
    body, host = indexing.body, indexing.interface.on_host
    for parameter in indexing.interface.parameters:
        yield from _spans(indexing, parameter)
        if parameter in indexing.ends:
            layout, most = parameter.layout, _most(indexing, parameter)
            limits = (expr for guard in layout.guards for expr in (guard.index, guard.size) if expr)
            count = [end.size] if (end := indexing.ends[parameter]) and end.size else []
            for expr in (*layout.coordinates, *limits, *most.values(), *count):
                yield from magnitudes(host(expr), most)
    # A counter without a bound only ever stands alone, and an opaque index has 64 bits.
    most = {each: host(bound or ONE) for each, bound in body.counters.items()} | dict.fromkeys(body.opaque, ONE)
    indices = (index for _, place in body.places for index in place.all_indices if not isinstance(index.atom, Var))
    for expr in (*body.limits, *indices):
        yield from magnitudes(host(expr), most)


def of_addresses(indexing: Indexing) -> Iterator[Expr]:
    """Strides, and distances from a tensor's first element."""
    for parameter in indexing.interface.parameters:
        strides, spans = [magnitudes(of(stride), {})[0] for stride in parameter.strides], _spans(indexing, parameter)
        yield from (*strides, sum((span * stride for span, stride in zip(spans, strides, strict=True)), ONE))
        if parameter in indexing.ends:
            most, host = _most(indexing, parameter), indexing.interface.on_host
            bounds = [magnitudes(host(coordinate), most)[0] for coordinate in parameter.layout.coordinates]
            start = spans[parameter.jagged.dim] * strides[parameter.jagged.dim] if parameter.jagged else ONE
            yield sum((bound * stride for bound, stride in zip(bounds, strides, strict=True)), start)


def _most(indexing: Indexing, parameter: Parameter) -> dict[Var, Expr]:
    most = {index: indexing.interface.on_host(size) for level in parameter.layout.levels for index, size in level}
    return most | {index: indexing.padded[size] for index, size in parameter.block if size in indexing.padded}


def _spans(indexing: Indexing, parameter: Parameter) -> list[Expr]:
    spans = [indexing.interface.on_host(size) for size in parameter.shape]
    if parameter.jagged:
        spans[parameter.jagged.dim] = of(parameter.jagged.total) * 2
    return spans
