"""Bounds on the integers that a kernel computes, from which a launch tells whether 32 bits hold them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ._algebra.expressions import ONE, Expr, Var, of
from ._algebra.layout import magnitudes
from ._lowering.interface import Parameter

if TYPE_CHECKING:
    from ._program import Program


def of_indices(program: Program) -> Iterator[Expr]:
    """Sizes, coordinates, and the body's indices and loop bounds."""
    body, host = program.body, program.interface.on_host
    for parameter in program.parameters:
        yield from _spans(program, parameter)
        if parameter in program.guards:
            layout, most = parameter.layout, _most(program, parameter)
            limits = (expr for guard in layout.guards for expr in (guard.index, guard.size) if expr)
            count = [end.size] if (end := program.end_of(parameter)) and end.size else []
            for expr in (*layout.coordinates, *limits, *most.values(), *count):
                yield from magnitudes(host(expr), most)
    # A counter without a bound only ever stands alone, and an opaque index has 64 bits.
    most = {each: host(bound or ONE) for each, bound in body.counters.items()} | dict.fromkeys(body.opaque, ONE)
    indices = (index for _, place in body.places for index in place.all_indices if not isinstance(index.atom, Var))
    for expr in (*body.limits, *indices):
        yield from magnitudes(host(expr), most)


def of_addresses(program: Program) -> Iterator[Expr]:
    """Strides, and distances from a tensor's first element."""
    for parameter in program.parameters:
        strides, spans = [magnitudes(of(stride), {})[0] for stride in parameter.strides], _spans(program, parameter)
        yield from (*strides, sum((span * stride for span, stride in zip(spans, strides, strict=True)), ONE))
        if parameter in program.guards:
            most, host = _most(program, parameter), program.interface.on_host
            bounds = [magnitudes(host(coordinate), most)[0] for coordinate in parameter.layout.coordinates]
            start = spans[parameter.jagged.dim] * strides[parameter.jagged.dim] if parameter.jagged else ONE
            yield sum((bound * stride for bound, stride in zip(bounds, strides, strict=True)), start)


def _most(program: Program, parameter: Parameter) -> dict[Var, Expr]:
    most = {index: program.interface.on_host(size) for level in parameter.layout.levels for index, size in level}
    return most | {index: program.padded[size] for index, size in parameter.block if size in program.padded}


def _spans(program: Program, parameter: Parameter) -> list[Expr]:
    spans = [program.interface.on_host(size) for size in parameter.shape]
    if parameter.jagged:
        spans[parameter.jagged.dim] = of(parameter.jagged.total) * 2
    return spans
