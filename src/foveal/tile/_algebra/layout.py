"""From the steps of an arrangement to root coordinates, and the bounds that they can break."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from .expressions import ONE, ZERO, Expr, Kind, Op, Var, of

PROGRAM = Var("program", Kind.INDEX)
"""A program's number, in the guard of a tensor whose grid may end before the launch does."""


class Axis(NamedTuple):
    index: Var  # type: ignore[assignment]
    size: Expr


class Step(NamedTuple):
    """An axis that a meta-operation replaced, and its index in terms of newer ones."""

    axis: Axis
    value: Expr
    is_exact: bool = False
    """Whether the index is valid whenever the newer ones are."""


class Need(NamedTuple):
    """What an arrangement assumes: `value >= least`."""

    value: Expr
    least: int
    subject: str

    def complaint(self, value: int) -> str:
        return f"{self.subject} must be at least {self.least}, got {value}"


class Guard(NamedTuple):
    """`index < size`, or `index >= 0` where there is no size. An element is valid if all its guards hold."""

    index: Expr  # type: ignore[assignment]
    size: Expr | None
    slack: Expr | None
    """If this is not negative, the other guards imply this one. It holds no indices."""


class Layout(NamedTuple):
    levels: tuple[tuple[Axis, ...], ...]
    """Outermost first. Coordinates and guards take their indices to be valid."""
    coordinates: tuple[Expr, ...]
    guards: tuple[Guard, ...]
    needs: tuple[Need, ...]

    def map(self, change: Callable[[Expr], Expr]) -> Layout:
        return Layout(
            tuple(tuple(Axis(index, change(size)) for index, size in level) for level in self.levels),
            tuple(map(change, self.coordinates)),
            tuple(Guard(change(i), size and change(size), slack and change(slack)) for i, size, slack in self.guards),
            tuple(need._replace(value=change(need.value)) for need in self.needs),
        )

    def expressions(self) -> Iterator[Expr]:
        yield from (axis.size for level in self.levels for axis in level)
        yield from self.coordinates
        yield from (expr for guard in self.guards for expr in guard if expr)
        yield from (need.value for need in self.needs)


def resolve(
    root: Sequence[Var], levels: Sequence[tuple[Axis, ...]], steps: Sequence[Step], needs: Sequence[Need]
) -> Layout:
    leaves = [axis for level in levels for axis in level]
    axes = [*leaves, *(step.axis for step in steps)]
    sizes, defined = dict(axes), {step.axis.index: step.value for step in steps}
    used = {each for value in defined.values() for each in value.variables if each.kind is Kind.INDEX}
    if len(sizes) != len(axes) or not {*root, *used} <= sizes.keys():
        raise ValueError("a tensor's levels must be all those of one arrangement, from the outermost inwards")
    values = {index: of(index) for index, _ in leaves}
    for index in sorted(defined, key=lambda index: -index.serial):  # A step refers to newer indices only.
        values[index] = defined[index].substitute(values)
    guards = [
        guard._replace(index=values[step.axis.index])
        for step in steps
        if not step.is_exact
        for guard in guards_of(step.value, step.axis.size, sizes)
    ]
    return Layout(tuple(levels), tuple(values[index] for index in root), tuple(guards), tuple(needs))


def guards_of(index: Expr, size: Expr, sizes: Mapping[Var, Expr]) -> Iterator[Guard]:
    """Those of `0 <= index < size` that may fail, given that each variable in `sizes` lies in `[0, size)`."""
    lowest, highest = _extreme(index, sizes, -1), _extreme(index, sizes, 1)
    for guard in Guard(index, None, lowest), Guard(index, size, highest and size - 1 - highest):
        if guard.slack is None or not guard.slack.is_nonnegative:
            yield guard


def _extreme(index: Expr, sizes: Mapping[Var, Expr], direction: int) -> Expr | None:
    """A bound from above (1) or below (-1) that holds no indices, term by term."""
    total = ZERO
    for monomial, coefficient in index.terms:
        term = Expr([(monomial, coefficient)])
        moving = [each for each in term.variables if each.kind is Kind.INDEX]
        if moving:
            if any(atom.least is None or atom.least < 0 for atom in monomial):
                return None
            if any(isinstance(atom, Op) and of(atom).has(Kind.INDEX) for atom in monomial):
                return None
            if coefficient * direction < 0:
                continue
            if not all(each in sizes for each in moving):
                return None
            term = term.substitute({each: sizes[each] - 1 for each in moving})
        total += term
    return total


def magnitudes(expr: Expr, most: Mapping[Var, Expr]) -> list[Expr]:
    """Bounds on the absolute value of `expr` and all its partial sums, and then of the operands inside it.

    `most` bounds those variables that are not their own bound.
    """
    total, inner = ZERO, []
    for monomial, coefficient in expr.terms:
        term = of(abs(coefficient))
        for atom in monomial:
            if isinstance(atom, Var):
                term *= most.get(atom) or _absolute(of(atom))
            elif of(atom).variables.isdisjoint(most):
                inner += magnitudes(atom.left, most) + magnitudes(atom.right, most)
                term *= _absolute(of(atom))
            else:
                left, right = magnitudes(atom.left, most), magnitudes(atom.right, most)
                inner += left + right
                term *= _operation_magnitude(atom, left[0], right[0], atom.right.variables.isdisjoint(most))
        total += term
    return [total, *inner]


def _operation_magnitude(op: Op, left: Expr, right: Expr, is_right_fixed: bool) -> Expr:
    if op.name == "//":
        return left // _absolute(op.right) + 1 if is_right_fixed else left
    return {"%": right, "<": ONE}.get(op.name) or left + right


def _absolute(value: Expr) -> Expr:
    return value if value.is_nonnegative else of(Op("max", value, -value))
