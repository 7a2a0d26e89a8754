"""Loads, stores and offsets, through pointers or through descriptors."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from .._algebra.expressions import ONE, ZERO, Expr, Kind, Var, of
from .._algebra.layout import Guard
from .._algebra.printing import call, parsed
from .._lowering.interface import Jagged, Parameter
from .._lowering.nodes import Place
from .._lowering.values import literal
from .indices import Indices

if TYPE_CHECKING:
    from .._program import Program, Variant


class _Resolved(NamedTuple):
    """A place in the kernel's own variables."""

    coordinates: list[Expr]
    guards: list[Guard]
    lanes: list[Expr]
    """The index along each axis of the block."""


def _joined(op: ast.operator, nodes: Iterable[ast.expr]) -> ast.expr | None:
    nodes = list(nodes)
    return functools.reduce(lambda left, right: ast.BinOp(left, op, right), nodes) if nodes else None


class Accesses(Indices):
    def __init__(self, program: Program, variant: Variant) -> None:
        super().__init__(program, variant)
        self.descriptors = {
            program.parameters[at]: (
                self.names.new(f"{program.parameters[at].name}_descriptor"),
                program.boxes[at],
                dim,
            )
            for at, dim in variant.boxes
        }
        for parameter in program.parameters:
            if parameter.jagged:
                self.spellings[parameter.jagged.length] = functools.partial(self._length, parameter, parameter.jagged)

    def load(self, place: Place) -> ast.expr:
        if (box := self._box(place)) is not None:
            return self._load_box(place.parameter, box)
        resolved = self._resolve(place)
        pointers, mask = self._pointers(place, resolved), self._mask(place, resolved.guards)
        at, given = self.program.parameters.index(place.parameter), place.parameter.root.other or 0
        other = literal(_number(dict(self.variant.others).get(at, given), self._has_bytes_of_floats(place.parameter)))
        return call("tl.load", pointers) if mask is None else call("tl.load", pointers, mask=mask, other=other)

    def store(self, place: Place, value: ast.expr) -> ast.expr:
        if (box := self._box(place)) is not None:
            return self._store_box(place.parameter, box, value)
        if self.program.parameters.index(place.parameter) in self.variant.booleans:
            value = ast.Compare(value, [ast.NotEq()], [ast.Constant(0)])
        if self._has_bytes_of_floats(place.parameter):
            value = call("tl.cast", value, parsed("tl.float32"))
        resolved = self._resolve(place)
        pointers, mask = self._pointers(place, resolved), self._mask(place, resolved.guards)
        return call("tl.store", pointers, value) if mask is None else call("tl.store", pointers, value, mask=mask)

    def _has_bytes_of_floats(self, parameter: Parameter) -> bool:
        return self.program.parameters.index(parameter) in self.variant.bytes_of_floats

    def offsets(self, place: Place, dim: int | None) -> ast.expr:
        parameter, name = place.parameter, place.parameter.name
        if dim is None:
            resolved = self._resolve(place)
            total = _joined(ast.Add(), self._terms(parameter, resolved.coordinates, with_start=True))
            return self._as_block(total or ast.Constant(0), place, resolved, is_tensor=False)
        if place.elements:
            return self.named(self._resolve(place).coordinates[dim], f"{name}_offsets_{dim}")
        coordinate, values = parameter.layout.coordinates[dim], self._outer(place)
        own = [(at, axis) for at, axis in enumerate(parameter.block) if axis.index in coordinate.variables]
        own = [each for each in own if each[1].size != ONE] or own[:1]
        values |= {axis.index: ZERO for axis in parameter.block}
        for at, axis in own:
            values[axis.index] = self.lane(axis.size, *((0, 1) if len(own) == 1 else (at, len(parameter.block))))
        return self.named(coordinate.substitute(values), f"{name}_offsets_{dim}")

    def _outer(self, place: Place) -> dict[Var, Expr]:
        """The indices of the grid and the middle levels."""
        pairs = zip(place.parameter.middle, place.indices, strict=True)
        return self.grid_indices(place.parameter) | {axis.index: self._whole(index) for axis, index in pairs}

    def _whole(self, index: Expr) -> Expr:
        """A user's index. A compound one is not multiplied out, lest a part overflow."""
        if index.atom is not None or not index.has(Kind.INDEX):
            return index
        return of(self.stand_in(("index", index), functools.partial(self, index), is_varying=True))

    def _lanes(self, place: Place) -> list[Expr]:
        """The index along each axis of the block. The axes of an index that is a block come before the free ones."""
        block = place.parameter.block
        if not place.elements:
            return [ZERO if axis.size == ONE else self.lane(axis.size, at, len(block)) for at, axis in enumerate(block)]
        free = [at for at, index in enumerate(place.elements) if index is None]

        def leading(index: Expr) -> Expr:
            if not free or index.atom not in self.program.body.opaque:
                return self._whole(index)
            axes = parsed(repr(tuple(range(-len(free), 0))))
            return of(self.stand_in((index, len(free)), lambda: call("tl.expand_dims", self(index), axes), True))

        return [
            self.lane(block[at].size, free.index(at), len(free)) if index is None else leading(index)
            for at, index in enumerate(place.elements)
        ]

    def _resolve(self, place: Place) -> _Resolved:
        parameter, own = place.parameter, [guard for guard in place.guards if guard.slack not in self.settled]
        if place.is_root:
            return _Resolved(list(place.indices), own, [])
        values, lanes = self._outer(place), self._lanes(place)
        values |= {axis.index: lane for axis, lane in zip(parameter.block, lanes, strict=True)}
        coordinates = [coordinate.substitute(values) for coordinate in parameter.layout.coordinates]
        return _Resolved(coordinates, self._guards([*self.program.guards[parameter], *own], values), lanes)

    def _guards(self, guards: Iterable[Guard], values: dict[Var, Expr]) -> list[Guard]:
        kept = (Guard(g.index.substitute(values), g.size, None) for g in guards if g.slack not in self.settled)
        return list(dict.fromkeys(kept))

    def _terms(self, parameter: Parameter, coordinates: Sequence[Expr], with_start: bool) -> list[ast.expr]:
        terms: list[ast.expr] = []
        for dim, (coordinate, stride) in enumerate(zip(coordinates, parameter.strides, strict=True)):
            if parameter.jagged and dim == parameter.jagged.dim and with_start:
                terms.append(self._distance(self._start(parameter, parameter.jagged), stride))
            if coordinate != ZERO and not (parameter.jagged and dim == 0):
                index = self.named(coordinate, f"{parameter.name}_index_{dim}")
                index = index if coordinate.has(Kind.INDEX) else self.widened(index)
                terms.append(self._distance(index, stride))
        return terms

    def _distance(self, index: ast.expr, stride: Var) -> ast.expr:
        if self.variant.is_wide and not self.variant.is_long:
            index = call("tl.cast", index, parsed("tl.int64"))
        return ast.BinOp(index, ast.Mult(), self.variable(stride))

    def _pointers(self, place: Place, resolved: _Resolved) -> ast.expr:
        parameter = place.parameter
        fixed, varying = zip(*map(self.split, resolved.coordinates), strict=True)

        def base() -> ast.expr:
            start = _joined(ast.Add(), [ast.Name(parameter.variable), *self._terms(parameter, fixed, with_start=True)])
            assert start is not None
            return start

        is_moved = parameter.jagged or any(each != ZERO for each in fixed)
        start = self.define((parameter, fixed), f"{parameter.name}_pointers", base) if is_moved else base()
        pointers = _joined(ast.Add(), [start, *self._terms(parameter, varying, with_start=False)])
        assert pointers is not None
        return pointers if place.is_root else self._as_block(pointers, place, resolved, is_tensor=True)

    def _as_block(self, node: ast.expr, place: Place, resolved: _Resolved, is_tensor: bool) -> ast.expr:
        """Broadcast along the axes that no coordinate follows."""
        parameter = place.parameter
        present = {
            each for coordinate in resolved.coordinates[bool(parameter.jagged) :] for each in coordinate.variables
        }
        if place.elements:  # Only Triton knows the shape of an index.
            for lane in resolved.lanes:
                if lane.has(Kind.INDEX) and not lane.variables <= present:
                    node = ast.BinOp(node, ast.Add(), ast.BinOp(self(lane), ast.Mult(), ast.Constant(0)))
            return node
        lanes = [lane.atom for lane in resolved.lanes if lane != ZERO]
        if not parameter.block or (lanes and present.issuperset(lanes)):
            return node
        shape = self.shape([axis.size for axis in parameter.block])
        return (
            call("tl.broadcast_to", node, shape)
            if is_tensor
            else ast.BinOp(call("tl.zeros", shape, parsed("tl.int32")), ast.Add(), node)
        )

    def _test(self, guard: Guard, wish: str) -> ast.expr:
        index = self.named(guard.index, wish)
        if not any(each.kind is not Kind.CONSTEXPR and each.kind is not Kind.META for each in guard.index.variables):
            index = call("tl.cast", index, parsed("tl.int64"))  # A mask must be a tensor.
        if guard.size is None:
            return ast.Compare(index, [ast.GtE()], [ast.Constant(0)])
        return ast.Compare(index, [ast.Lt()], [self(guard.size)])

    def _mask(self, place: Place, guards: Sequence[Guard]) -> ast.expr | None:
        name = place.parameter.name
        fixed = tuple(guard for guard in guards if guard.index.variables.isdisjoint(self.varying))

        def tests(some: Iterable[Guard]) -> list[ast.expr]:
            return [self._test(guard, f"{name}_index") for guard in some]

        def invariant() -> ast.expr:
            mask = _joined(ast.BitAnd(), tests(fixed))
            assert mask is not None
            return mask

        first = [self.define(("mask", fixed), f"{name}_mask", invariant)] if fixed else []
        return _joined(ast.BitAnd(), first + tests(guard for guard in guards if guard not in fixed))

    def _edge(self, parameter: Parameter, jagged: Jagged, step: int) -> ast.expr:
        """An offset of the program's sequence, forced into range, so that no value in the tensor can do harm."""
        batch = self(parameter.layout.coordinates[0].substitute(self.grid_indices(parameter)) + step)
        within = call("min", call("max", batch, ast.Constant(0)), self(parameter.shape[0]))
        loaded = call("tl.load", ast.BinOp(ast.Name(jagged.offsets), ast.Add(), within))
        clamped = call("tl.minimum", call("tl.maximum", loaded, ast.Constant(0)), self.variable(jagged.total))
        return call("tl.cast", clamped, parsed("tl.int64" if self.variant.is_long else "tl.int32"))

    def _start(self, parameter: Parameter, jagged: Jagged) -> ast.expr:
        return self.define((parameter, "start"), f"{parameter.name}_start", lambda: self._edge(parameter, jagged, 0))

    def _length(self, parameter: Parameter, jagged: Jagged) -> ast.expr:
        def make() -> ast.expr:
            length = ast.BinOp(self._edge(parameter, jagged, 1), ast.Sub(), self._start(parameter, jagged))
            return call("tl.minimum", call("tl.maximum", length, ast.Constant(0)), self.variable(jagged.longest))

        return self.define((parameter, "length"), f"{parameter.name}_length", make)

    def _box(self, place: Place) -> ast.expr | None:
        """Where the box starts. The hardware pads what leaves the tensor, so an invalid box is moved out of it."""
        parameter = place.parameter
        if parameter not in self.descriptors:
            return None
        _, box, contiguous = self.descriptors[parameter]
        values, order = self._outer(place), box.order(contiguous)
        starts = [self.named(box.starts[dim].substitute(values), f"{parameter.name}_start_{dim}") for dim in order]
        guards = [guard for guard in self._resolve(place).guards if guard.index.variables.isdisjoint(self.lanes)]
        if (mask := self._mask(place, guards)) is not None:
            starts[0] = call("tl.where", mask, starts[0], self(parameter.shape[order[0]]))
        return ast.List(starts)

    def _box_axes(self, parameter: Parameter) -> tuple[list[Expr], list[int]]:
        """The descriptor's block, and the axes of the parameter's that its last two are."""
        _, box, contiguous = self.descriptors[parameter]
        lanes = [box.lanes[dim] for dim in box.order(contiguous)]
        sizes = [ONE if lane is None else self.program.padded[parameter.block[lane].size] for lane in lanes]
        return sizes, [lane for lane in lanes if lane is not None]

    def _reshaped(self, node: ast.expr, old: Sequence[Expr], new: Sequence[Expr]) -> ast.expr:
        return node if list(old) == list(new) else call("tl.reshape", node, ast.Tuple([self(size) for size in new]))

    def _load_box(self, parameter: Parameter, starts: ast.expr) -> ast.expr:
        (sizes, lanes), name = self._box_axes(parameter), self.descriptors[parameter][0]
        matrix = sizes[-2:]
        node = self._reshaped(call(f"{name}.load", starts), sizes, matrix)
        if lanes[0] > lanes[1]:
            node, matrix = call("tl.trans", node), matrix[::-1]
        return self._reshaped(node, matrix, [self.program.padded[axis.size] for axis in parameter.block])

    def _store_box(self, parameter: Parameter, starts: ast.expr, value: ast.expr) -> ast.expr:
        (sizes, lanes), name = self._box_axes(parameter), self.descriptors[parameter][0]
        block = [axis.size for axis in parameter.block]
        node = call("tl.cast", value, parsed(f"{parameter.variable}.dtype.element_ty"))
        node = call("tl.broadcast_to", node, self.shape(block))
        is_turned = lanes[0] > lanes[1]
        node = self._reshaped(
            node, [self.program.padded[size] for size in block], sizes[-2:][:: -1 if is_turned else 1]
        )
        node = call("tl.trans", node) if is_turned else node
        return call(f"{name}.store", starts, self._reshaped(node, sizes[-2:], sizes))


def _number(value: object, is_float: bool) -> object:
    return value if isinstance(value, (bool, int)) and not is_float else float(value)  # type: ignore[arg-type]
