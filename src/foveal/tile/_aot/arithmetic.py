"""A program's sizes as the integers of a launcher, and the checks that every launch makes on them."""

from __future__ import annotations

import operator
from collections.abc import Callable

from ..._runtime import expressions as ex
from ..._runtime.expressions import Integer
from .._algebra.expressions import Expr, Var, product
from .design import Design


def _or_zero(divide: Callable[[Integer, Integer], Integer]) -> Callable[[Integer, Integer], Integer]:
    """The algebra's result for a divisor of 0."""
    return lambda left, right: 0 if right == 0 else ex.where(right, divide(left, right), 0)


_OPERATIONS: dict[str, Callable[..., Integer]] = {
    "//": _or_zero(operator.floordiv),
    "%": _or_zero(operator.mod),
    "<": operator.lt,
    "&": ex.bitwise_and,
    "max": ex.maximum,
}


class Arithmetic:
    def __init__(self, design: Design) -> None:
        self._design, self._program = design, design.program
        self._values: dict[Var, Integer] = {}
        for at, dim, size in design.program.interface.read:
            assert isinstance(size.atom, Var)
            self._values[size.atom] = ex.size(at, dim)
        for at, parameter in enumerate(design.program.parameters):
            self._values |= {stride: ex.stride(at, dim) for dim, stride in enumerate(parameter.strides)}

    def __call__(self, expr: Expr) -> Integer:
        return self._design.fixed(expr).evaluate(self._values, _OPERATIONS)

    def is_nonnegative(self, expr: Expr) -> Integer:
        """A plain 1 or 0 if signs alone tell."""
        expr = self._design.fixed(expr)
        if expr.is_nonnegative or (-expr - 1).is_nonnegative:
            return int(expr.is_nonnegative)
        return self(expr) >= 0

    def sizes_match(self) -> list[Integer]:
        """Those that were baked in, pinned or shared."""
        interface = self._program.interface
        pinned = [each for each in interface.read if each.size.atom in self._design.known]
        return [
            ex.equal(ex.size(at, dim), self(size))
            for at, dim, size in (*pinned, *interface.checked)
            if self._program.parameters[at] not in self._design.idle
        ]

    def needs_hold(self) -> list[Integer]:
        margins = (need.value - need.least for each, need in self._program.needs if each not in self._design.idle)
        return list(map(self.is_nonnegative, dict.fromkeys(margins)))

    def grids_agree(self) -> list[Integer]:
        if self._program.grids_may_differ:
            return []
        grids = (grid for each, grid in self._program.grids.items() if each not in self._design.idle)
        counts = dict.fromkeys(map(product, grids))
        return [ex.equal(self(count), self(self._program.programs)) for count in list(counts)[1:]]

    def is_excused(self) -> Integer:
        """Whether a need is broken where there is nothing to write, which launches nothing and is no error."""
        program = self._program
        outputs = [[ex.size(at, dim) for dim in range(len(program.parameters[at].shape))] for at in program.written]
        if not outputs:
            return 0
        is_empty = ex.all_of(*(ex.equal(ex.minimum(*sizes), 0) for sizes in outputs))
        return ex.where(ex.all_of(*self.needs_hold()), 0, is_empty)
