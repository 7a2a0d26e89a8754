"""Integer polynomials in variables and a few other operations, in a normal form, so that equal ones compare equal."""

from __future__ import annotations

import enum
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

serials = itertools.count(1)


class Kind(enum.Enum):
    """Where a variable's value comes from."""

    INDEX = "varies within a launch"
    LENGTH = "is that of one sequence in a jagged tensor"
    SIZE = "is read from an argument"
    CONSTEXPR = "is compiled in"
    META = "is tuned"
    FREE = "is only a name"


@dataclass(frozen=True)
class Var:
    name: str
    kind: Kind
    serial: int = 0
    """Tells apart variables that are made afresh. 0 for those that a user names."""
    least: int | None = field(default=0, compare=False)
    """What proofs may assume."""
    most: int | None = field(default=None, compare=False)
    power_of_two: bool = field(default=False, compare=False)

    @cached_property
    def order(self) -> tuple[Any, ...]:
        return (0 if self.kind is Kind.INDEX else 2, self.name, self.kind.name, self.serial)


@dataclass(frozen=True)
class Op:
    name: str
    """One of `OPERATIONS`."""
    left: Expr
    right: Expr

    @cached_property
    def order(self) -> tuple[Any, ...]:
        return (1, self.name, self.left.order, self.right.order)

    @cached_property
    def least(self) -> int | None:
        left, right = self.left.least, self.right.least
        if self.name == "max":
            return max((bound for bound in (left, right) if bound is not None), default=None)
        if self.name == "//" and right is not None and right >= 0 and (self.left + 1 - self.right).is_nonnegative:
            return 0  # Rounding up.
        signs = {"//": (left, right), "&": (left, right), "%": (right,)}.get(self.name, ())
        return 0 if all(bound is not None and bound >= 0 for bound in signs) else None


Atom = Var | Op
Monomial = tuple[Atom, ...]

OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "//": lambda a, b: a // b if b else a * 0,  # A divisor is 0 only in an empty tensor, where no index is valid.
    "%": lambda a, b: a % b if b else a * 0,
    "<": lambda a, b: (a < b) * 1,
    "&": operator.and_,
    "max": max,
}


def _order(monomial: Monomial) -> tuple[Any, ...]:
    return not monomial, tuple(atom.order for atom in monomial)


class Expr:
    """A sum of products of atoms, with integer coefficients. Immutable."""

    def __init__(self, terms: Iterable[tuple[Monomial, int]]) -> None:
        sums: dict[Monomial, int] = {}
        for monomial, coefficient in terms:
            sums[monomial] = sums.get(monomial, 0) + coefficient
        self.terms = tuple(sorted((term for term in sums.items() if term[1]), key=lambda term: _order(term[0])))
        self._hash = hash(self.terms)

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.terms,)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    @cached_property
    def order(self) -> tuple[Any, ...]:
        return tuple((_order(monomial), coefficient) for monomial, coefficient in self.terms)

    @property
    def constant(self) -> int | None:
        return None if self.terms and self.terms[0][0] else sum(coefficient for _, coefficient in self.terms)

    @property
    def atom(self) -> Atom | None:
        """If that is all there is."""
        is_single = len(self.terms) == 1 and len(self.terms[0][0]) == 1 and self.terms[0][1] == 1
        return self.terms[0][0][0] if is_single else None

    @cached_property
    def variables(self) -> frozenset[Var]:
        nested = (
            {atom} if isinstance(atom, Var) else atom.left.variables | atom.right.variables for atom in self.atoms()
        )
        return frozenset().union(*nested)

    def atoms(self) -> Iterator[Atom]:
        return (atom for monomial, _ in self.terms for atom in monomial)

    def has(self, *kinds: Kind) -> bool:
        return any(variable.kind in kinds for variable in self.variables)

    @cached_property
    def least(self) -> int | None:
        """A lower bound, if signs alone give one."""
        total = 0
        for monomial, term in self.terms:
            if monomial and term < 0:
                return None
            for atom in monomial:
                if atom.least is None or atom.least < 0:
                    return None
                term *= atom.least
            total += term
        return total

    @property
    def is_nonnegative(self) -> bool:
        return self.least is not None and self.least >= 0

    def __add__(self, other: Expr | int) -> Expr:
        return Expr(self.terms + of(other).terms)

    def __mul__(self, other: Expr | int) -> Expr:
        pairs = itertools.product(self.terms, of(other).terms)
        return Expr((tuple(sorted(m + n, key=lambda atom: atom.order)), a * b) for (m, a), (n, b) in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Expr:
        return self * -1

    def __sub__(self, other: Expr | int) -> Expr:
        return self + -other

    def __floordiv__(self, other: Expr | int) -> Expr:
        return apply("//", self, of(other))

    def __mod__(self, other: Expr | int) -> Expr:
        return apply("%", self, of(other))

    def evaluate(self, values: Mapping[Var, Any], operations: Mapping[str, Callable[..., Any]] = OPERATIONS) -> Any:
        """In any arithmetic that has `+` and `*`, such as that of integers or of arrays."""
        total: Any = 0
        for monomial, term in self.terms:
            for atom in monomial:
                if isinstance(atom, Var):
                    term = term * values[atom]
                else:
                    sides = atom.left.evaluate(values, operations), atom.right.evaluate(values, operations)
                    term = term * operations[atom.name](*sides)
            total = total + term
        return total

    def substitute(self, values: Mapping[Var, Expr]) -> Expr:
        if self.variables.isdisjoint(values):
            return self
        return of(self.evaluate({each: values.get(each) or of(each) for each in self.variables}, _SYMBOLIC))


def of(value: Expr | Atom | int) -> Expr:
    if isinstance(value, Expr):
        return value
    return Expr([((), value)] if isinstance(value, int) else [((value,), 1)])


ZERO, ONE = of(0), of(1)


def product(factors: Iterable[Expr]) -> Expr:
    result = ONE
    for factor in factors:
        result *= factor
    return result


def apply(name: str, left: Expr, right: Expr) -> Expr:
    if left.constant is not None and right.constant is not None:
        return of(OPERATIONS[name](left.constant, right.constant))
    if name in ("//", "%"):
        if right == ZERO:
            return ZERO
        if (quotient := _exact_quotient(left, right)) is not None:
            return quotient if name == "//" else ZERO
    if name == "max":
        for larger, smaller in (left, right), (right, left):
            if (larger - smaller).is_nonnegative:
                return larger
    return of(Op(name, left, right))


def _exact_quotient(dividend: Expr, divisor: Expr) -> Expr | None:
    """Only by what is never 0: `n // n` is not 1 for an empty tensor."""
    if divisor.constant is None:
        return ZERO if dividend == ZERO else None
    if any(coefficient % divisor.constant for _, coefficient in dividend.terms):
        return None
    return Expr((monomial, coefficient // divisor.constant) for monomial, coefficient in dividend.terms)


def at_least_zero(value: Expr) -> Expr:
    return apply("max", value, ZERO)


def _symbolic(name: str) -> Callable[[Any, Any], Expr]:
    return lambda left, right: apply(name, of(left), of(right))


_SYMBOLIC = {name: _symbolic(name) for name in OPERATIONS}
