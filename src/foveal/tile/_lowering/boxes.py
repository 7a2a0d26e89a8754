"""Finding the parameters whose blocks are plain boxes of their root, which Hopper's copy engine can move."""

from __future__ import annotations

from typing import NamedTuple

from .._algebra.expressions import ONE, ZERO, Atom, Expr, Kind, of
from .._lowering.interface import Parameter
from .._lowering.nodes import Body, Place

_MOST_DIMS = 5


class Box(NamedTuple):
    lanes: tuple[int | None, ...]
    """For each root dimension, the axis of the block that runs along it."""
    starts: tuple[Expr, ...]
    paces: tuple[tuple[Expr, ...], ...]
    """For each root dimension, the factors of its start's terms. What divides them all divides the start."""
    is_stored: bool

    def order(self, contiguous: int) -> list[int]:
        """The descriptor's dimensions. Triton removes axes of size 1 for free only where they lead."""
        return sorted(range(len(self.lanes)), key=lambda dim: (dim == contiguous, self.lanes[dim] is not None))


def box_of(parameter: Parameter, body: Body) -> Box | None:
    """Only kernels with a matrix product gain from it."""
    uses = body.uses.get(parameter, set()) - {"offsets"}
    places = [place for use, place in body.places if place.parameter is parameter and use != "offsets"]
    is_plain = not (parameter.jagged or parameter.root.other) and len(parameter.shape) <= _MOST_DIMS
    if not (body.has_product and is_plain and uses in ({"load"}, {"store"})):
        return None
    if any(place.is_root or place.elements or body.is_indexed_opaquely(place) for place in places):
        return None
    layout = parameter.layout.map(lambda expr: expr.substitute({i: ZERO for i, size in parameter.block if size == ONE}))
    axes = {axis.index: at for at, axis in enumerate(parameter.block) if axis.size != ONE}
    lanes: list[int | None] = []
    starts = []
    for coordinate in layout.coordinates:
        own = list(coordinate.variables & axes.keys())
        start = coordinate - of(own[0]) if own else coordinate
        if start.variables & axes.keys() or start.has(Kind.LENGTH):
            return None
        lanes.append(axes[own[0]] if own else None)
        starts.append(start)
    if len(axes) != 2 or sorted(lane for lane in lanes if lane is not None) != list(axes.values()):
        return None
    edges = {*zip(layout.coordinates, parameter.shape, strict=True), *((each, None) for each in layout.coordinates)}
    if any(guard.index.variables & axes.keys() and guard[:2] not in edges for guard in layout.guards):
        return None
    if uses == {"store"} and not (_is_single(places) and all(start.is_nonnegative for start in starts)):
        return None
    return Box(tuple(lanes), tuple(starts), tuple(map(_paces, starts)), uses == {"store"})


def _is_single(stores: list[Place]) -> bool:
    """The engine's stores land in any order, and cannot start before the tensor, as a guarded index may."""
    return len(stores) == 1 and not stores[0].is_in_loop and not stores[0].guards


def _paces(start: Expr) -> tuple[Expr, ...]:
    def is_fixed(atom: Atom) -> bool:
        return not of(atom).has(Kind.INDEX)

    return tuple(Expr([(tuple(filter(is_fixed, monomial)), coefficient)]) for monomial, coefficient in start.terms)
