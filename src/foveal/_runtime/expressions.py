"""Integers that are worked out at each call, from its sizes and strides.

Arithmetic is Python's, in 64 bits. A result that does not fit, or a division by zero, is *undefined*, and so is all
that is computed from it: as a condition it does not hold, and as an argument it is an error. Only `where` and `all_of`
can ignore an undefined operand, as `if` and `and` would. Operations on plain ints give plain ints.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

LARGEST = 2**63 - 1

Integer: TypeAlias = "Expression | int"
Guard: TypeAlias = "Integer | Callable[[Any], bool]"


def _binary(name: str, swapped: bool = False) -> Callable[[Expression, Integer], Integer]:
    return lambda own, other: _apply(name, other, own) if swapped else _apply(name, own, other)


@dataclass(frozen=True, eq=False)
class Expression:
    """`==` is identity: use `equal`. Comparisons give 0 or 1."""

    operation: str
    operands: tuple[Any, ...] = ()

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __floordiv__, __rfloordiv__ = _binary("divide"), _binary("divide", True)
    __mod__, __rmod__ = _binary("modulo"), _binary("modulo", True)
    __lt__, __gt__ = _binary("less"), _binary("less", True)
    __le__, __ge__ = _binary("at_most"), _binary("at_most", True)

    def __neg__(self) -> Integer:
        return 0 - self

    def __bool__(self) -> bool:
        raise TypeError("an expression has no value until the launch; use where, all_of, minimum or maximum")


@dataclass(frozen=True, eq=False)
class Symbolic(Expression):
    """An expression that a planning function can use as an int, because it has the value of one example.

    Whatever the function decides from that value becomes a *guard*: its plan serves the calls for which all hold.
    `where`, `minimum` and the like decide nothing, and so let a plan serve more calls.
    """

    example: int = 0
    guards: list[Any] = field(default_factory=list, repr=False)
    """Shared by all expressions of one plan."""

    __hash__ = Expression.__hash__

    def __eq__(self, other: object) -> Any:
        return equal(self, other) if isinstance(other, (int, Expression)) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return equal(equal(self, other), 0) if isinstance(other, (int, Expression)) else NotImplemented

    def __bool__(self) -> bool:
        self.guards.append(self if self.example else equal(self, 0))
        return bool(self.example)

    def __index__(self) -> int:
        self.guards.append(equal(self, self.example))
        return self.example

    def bit_length(self) -> int:
        """Return the example's, with guards that admit every number of that length."""
        bits, magnitude = self.example.bit_length(), maximum(self, -self)
        self.guards.extend([magnitude >= (1 << bits) // 2, magnitude < 1 << bits])
        return bits


def with_example(expression: Expression, example: int, guards: list[Any]) -> Any:
    """Return an expression that can stand for an int."""
    return Symbolic(expression.operation, expression.operands, example, guards)


def _combine(name: str, fold: Callable[..., int], *operands: Integer) -> Expression:
    symbolic = [operand for operand in operands if isinstance(operand, Symbolic)]
    if not symbolic or any(type(operand) is Expression for operand in operands):
        return Expression(name, operands)
    examples = (operand.example if isinstance(operand, Symbolic) else operand for operand in operands)
    return Symbolic(name, operands, int(fold(*examples)), symbolic[0].guards)


def is_constant(value: Integer, number: int | None) -> bool:
    """Whether it is this very int. Unlike `==`, it adds no guard."""
    return isinstance(value, int) and value == number


@dataclass(frozen=True, repr=False)
class Table:
    """Device memory that an exported launcher sets up once per context, and shares among all launches there."""

    contents: bytes
    zeros: int = 0
    """Bytes that follow the contents."""


_FOLDS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.floordiv,
    "modulo": operator.mod,
    "less": operator.lt,
    "at_most": operator.le,
    "equal": operator.eq,
    "minimum": min,
    "maximum": max,
    "gcd": math.gcd,
    "bitwise_and": operator.and_,
}
_IN_PYTHON = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} // {1}",
    "modulo": "{0} % {1}",
    "less": "1 if {0} < {1} else 0",
    "at_most": "1 if {0} <= {1} else 0",
    "equal": "1 if {0} == {1} else 0",
    "minimum": "{0} if {0} < {1} else {1}",
    "maximum": "{0} if {0} > {1} else {1}",
    "gcd": "gcd({0}, {1})",
    "bitwise_and": "{0} & {1}",
    "where": "{1} if {0} else {2}",
}
_NEUTRAL_RIGHT = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1}
_NEUTRAL_LEFT = {"add": 0, "multiply": 1}


def to_python(operation: str, operands: list[str]) -> str:
    """Return the source of one operation, given the names of its operands."""
    return _IN_PYTHON[operation].format(*operands)


def checked(value: Integer) -> Integer:
    if isinstance(value, Expression):
        return value
    if not isinstance(value, int):
        raise TypeError(f"a launcher computes with integers, got {value!r}")
    if abs(value) > LARGEST:
        raise ValueError(f"a launcher computes in 64 bits, got {value}")
    return int(value)


def _apply(name: str, left: Integer, right: Integer) -> Integer:
    left, right = checked(left), checked(right)
    if isinstance(left, int) and isinstance(right, int):
        return checked(_FOLDS[name](left, right))
    if is_constant(right, _NEUTRAL_RIGHT.get(name)):
        return left
    if is_constant(left, _NEUTRAL_LEFT.get(name)):
        return right
    return _combine(name, _FOLDS[name], left, right)


def equal(left: Integer, right: Integer) -> Any:
    return _apply("equal", left, right)


def bitwise_and(left: Integer, right: Integer) -> Any:
    return _apply("bitwise_and", left, right)


def minimum(*values: Integer) -> Any:
    return functools.reduce(functools.partial(_apply, "minimum"), values)


def maximum(*values: Integer) -> Any:
    return functools.reduce(functools.partial(_apply, "maximum"), values)


def gcd(*values: Integer) -> Any:
    start: Integer = 0
    return functools.reduce(
        functools.partial(_apply, "gcd"), (value for value in values if not is_constant(value, 0)), start
    )


def ceil_div(value: Integer, divisor: Integer) -> Any:
    return -(-value // divisor)


def is_multiple(value: Integer, divisor: Integer) -> Any:
    return equal(value % divisor, 0)


def where(condition: Integer, chosen: Integer, otherwise: Integer) -> Any:
    condition, chosen, otherwise = checked(condition), checked(chosen), checked(otherwise)
    if isinstance(condition, int):
        return chosen if condition else otherwise
    return _combine("where", lambda test, yes, no: yes if test else no, condition, chosen, otherwise)


def all_of(*conditions: Integer) -> Any:
    result: Integer = 1
    for condition in reversed(conditions):
        result = where(condition, result, 0)
    return result


def pointer(parameter: int) -> Expression:
    """The address of a tensor's data. Parameters are numbered from 0, without the stream."""
    return Expression("pointer", (parameter,))


def size(parameter: int, axis: int) -> Expression:
    return Expression("size", (parameter, axis))


def stride(parameter: int, axis: int) -> Expression:
    """In elements."""
    return Expression("stride", (parameter, axis))


def multiprocessors() -> Expression:
    """Of the device that the launch runs on."""
    return Expression("multiprocessors")


def address(table: Table) -> Expression:
    """A multiple of 256."""
    return Expression("table", (table,))


def counter() -> Expression:
    """The address of an int32 zero that no concurrent launch uses. Each kernel must leave it at zero."""
    return Expression("counter")
