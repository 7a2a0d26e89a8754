"""The integer arithmetic of a generated kernel. What stays the same within a program gets a name in its prologue."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

from .._algebra.expressions import ONE, ZERO, Expr, Kind, Op, Var, apply, of
from .._algebra.layout import PROGRAM
from .._algebra.printing import Printer, call, parsed
from .._lowering.context import assignment
from .._lowering.interface import Parameter
from .._names import Names
from .._operations import unravel

if TYPE_CHECKING:
    from .._program import Program, Variant


_BAND = 16


class Indices(Printer):
    def __init__(self, program: Program, variant: Variant) -> None:
        self.program, self.variant, self.names = program, variant, Names(program.names.taken)
        self.settled = {program.doubts[at] for at in variant.settled}
        self.prologue: list[ast.stmt] = []
        self.mentioned: set[Var] = set()
        """The sizes, strides and symbols that the kernel needs as arguments."""
        self.spellings: dict[Var, Callable[[], ast.expr]] = {}
        """Of variables that are no arguments. Each is defined when it is first printed."""
        self.lanes: set[Var] = set()
        self.varying: set[Var] = {*program.body.counters, *program.body.opaque}
        self._variables: dict[Hashable, Var] = {}
        self._definitions: dict[Hashable, str] = {}

    def define(self, key: Hashable, wish: str, make: Callable[[], ast.expr]) -> ast.expr:
        if key not in self._definitions:
            node = make()
            self._definitions[key] = self.names.new(wish)
            self.prologue.append(assignment(self._definitions[key], node))
        return ast.Name(self._definitions[key])

    def stand_in(self, key: Hashable, spell: Callable[[], ast.expr], is_varying: bool = False) -> Var:
        if key not in self._variables:
            variable = self._variables[key] = Var(f"{len(self._variables):06}", Kind.INDEX, -1)
            self.spellings[variable] = spell
            self.varying |= {variable} if is_varying else set()
        return self._variables[key]

    def widened(self, node: ast.expr) -> ast.expr:
        return call("tl.cast", node, parsed("tl.int64")) if self.variant.is_long else node

    def variable(self, variable: Var) -> ast.expr:
        if variable in self.spellings:
            return self.spellings[variable]()
        if variable in self.program.body.counters:
            return self.widened(ast.Name(variable.name))
        self.mentioned.add(variable)
        return ast.Name(variable.name)

    def operation(self, op: Op) -> ast.expr:
        """Triton rounds towards zero. An index is negative only where it is masked, but a size's parts may be."""
        is_plain = op.right.is_nonnegative and (op.left.is_nonnegative or (op.left + 1 - op.right).is_nonnegative)
        if op.name not in ("//", "%") or op.left.has(Kind.INDEX) or is_plain:
            return super().operation(op)
        left, right = self(op.left), self(op.right)
        remainder = ast.BinOp(ast.BinOp(ast.BinOp(left, ast.Mod(), right), ast.Add(), right), ast.Mod(), right)
        return remainder if op.name == "%" else ast.BinOp(ast.BinOp(left, ast.Sub(), remainder), ast.FloorDiv(), right)

    def grid_indices(self, parameter: Parameter) -> dict[Var, Expr]:
        is_like_first = self.program.likeness[parameter] in self.settled
        sizes = self.program.grid if is_like_first else self.program.grids[parameter]
        shape = tuple(size for size in sizes if size != ONE)
        end = self.program.end_of(parameter)
        if end is not None and end.slack not in self.settled:  # Its grid may be empty, and must not divide by 0.
            shape = tuple(apply("max", size, ONE) if size.constant is None else size for size in shape)

        def program_id() -> ast.expr:
            return self.define("program", "program", lambda: self.widened(call("tl.program_id", ast.Constant(0))))

        def index(at: int, value: Expr) -> Expr:
            if len(shape) == 1:
                return value
            return of(
                self.stand_in((shape, at), lambda: self.define((shape, at), f"program_{at}", lambda: self(value)))
            )

        number = of(self.stand_in("program", lambda: self._banded(program_id())))
        indices = iter([index(at, value) for at, value in enumerate(unravel(number, shape))])
        return {PROGRAM: number} | {
            axis.index: ZERO if size == ONE else next(indices) for axis, size in zip(parameter.grid, sizes, strict=True)
        }

    def _banded(self, program: ast.expr) -> ast.expr:
        """A matrix of products is worked through in bands of rows, so that programs that run together share inputs."""
        shape, body = [size for size in self.program.grid if size != ONE], self.program.body
        if len(shape) != 2 or not body.has_product or body.may_read_program_id:
            return program

        def count(at: int) -> str:
            return ast.unparse(self.define(("count", at), f"programs_{at}", lambda: self(shape[at])))

        number, rows, columns = ast.unparse(program), count(0), count(1)
        swizzle = f"tl.swizzle2d({number} // {columns}, {number} % {columns}, {rows}, {columns}, {_BAND})"
        place = ast.unparse(self.define("place", "place", lambda: parsed(swizzle)))
        return self.define("banded", "banded", lambda: parsed(f"{place}[0] * {columns} + {place}[1]"))

    def lane(self, size: Expr, at: int, rank: int) -> Expr:
        """The indices along one axis of a block."""

        def arange() -> ast.expr:
            return self.widened(call("tl.arange", ast.Constant(0), self(self.program.padded[size])))

        def spell() -> ast.expr:
            vector = self.define(("lanes", self.program.padded[size]), "lanes", arange)
            key: list[ast.expr] = [ast.Slice() if axis == at else ast.Constant(None) for axis in range(rank)]
            return vector if rank == 1 else ast.Subscript(vector, ast.Tuple(key))

        variable = self.stand_in(("lane", size, at, rank), spell)
        self.lanes.add(variable)
        return of(variable)

    def split(self, expr: Expr) -> tuple[Expr, Expr]:
        """Into what stays the same within a program, and the rest."""
        fixed = Expr(term for term in expr.terms if Expr([term]).variables.isdisjoint(self.varying))
        return fixed, expr - fixed

    def named(self, expr: Expr, wish: str) -> ast.expr:
        fixed, rest = self.split(expr)
        if isinstance(fixed.atom, Var) or not fixed.has(Kind.INDEX):
            return self(expr)
        name = of(self.stand_in(("named", fixed), lambda: self.define(fixed, wish, lambda: self(fixed))))
        return self(name + rest)

    def shape(self, sizes: Sequence[Expr]) -> ast.expr:
        return ast.Tuple([self(self.program.padded[size]) for size in sizes])
