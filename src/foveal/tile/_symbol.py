"""`Symbol` and `block_size`."""

from __future__ import annotations

import ast
import dataclasses
import operator
from collections.abc import Callable
from typing import Any, SupportsIndex

from ._algebra.expressions import ZERO, Expr, Kind, Op, Var, apply, of, serials
from ._algebra.printing import text

_Operation = Callable[[Expr, Expr], Expr]


def _dividing(operation: _Operation) -> _Operation:
    def divide(left: Expr, right: Expr) -> Expr:
        if right == ZERO:
            raise ZeroDivisionError(f"{text(left)} is divided by zero")
        return operation(left, right)

    return divide


_OPERATIONS: dict[type, _Operation] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: _dividing(operator.floordiv),
    ast.Mod: _dividing(operator.mod),
    ast.BitAnd: lambda left, right: apply("&", left, right),
    ast.Lt: lambda left, right: apply("<", left, right),
    ast.LtE: lambda left, right: apply("<", left, right + 1),
    ast.Gt: lambda left, right: apply("<", right, left),
    ast.GtE: lambda left, right: apply("<", right, left + 1),
}


def _method(kind: type, reflected: bool = False) -> Callable[[Symbol, Any], Symbol]:
    def method(self: Symbol, other: Any) -> Symbol:
        if not isinstance(other, (Symbol, SupportsIndex)):
            return NotImplemented
        sides = self._expr, expression("an operand", other)
        return symbol(_OPERATIONS[kind](*(reversed(sides) if reflected else sides)))

    return method


class Symbol:
    """An integer that is not known yet, or an expression in such integers.

    Args:
        expr: a name, an integer, an expression such as `"2 * n + 1"`, or a `Symbol`.
        constexpr: the kernel takes the value as an argument of this name, and is compiled for it.
        meta: autotuning chooses the value.
        lower_bound, upper_bound: inclusive. They default to 32 and 1024 for a meta symbol. For a constexpr symbol they
            default to 1 and 2**20, and only serve to rule out candidates with too large a block.
        power_of_two: whether autotuning tries only powers of two, as it does by default.
    """

    _expr: Expr

    def __init__(
        self,
        expr: str | int | Symbol,
        constexpr: bool | None = None,
        meta: bool | None = None,
        lower_bound: int | None = None,
        upper_bound: int | None = None,
        power_of_two: bool | None = None,
    ) -> None:
        self._expr = _parsed(expr) if isinstance(expr, str) else expression("expr", expr)
        if meta and constexpr is not None and not constexpr:
            raise ValueError(f"a meta symbol is also constexpr, but {self} has constexpr=False")
        if constexpr or meta:
            name = self._expr.atom
            if not isinstance(name, Var):
                raise ValueError(f"only a name can be constexpr or meta, got {self}")
            self._expr = of(_bounded(name, bool(meta), lower_bound, upper_bound, power_of_two))

    __add__, __radd__ = _method(ast.Add), _method(ast.Add, True)
    __sub__, __rsub__ = _method(ast.Sub), _method(ast.Sub, True)
    __mul__, __rmul__ = _method(ast.Mult), _method(ast.Mult, True)
    __floordiv__, __rfloordiv__ = _method(ast.FloorDiv), _method(ast.FloorDiv, True)
    __mod__, __rmod__ = _method(ast.Mod), _method(ast.Mod, True)
    __and__, __rand__ = _method(ast.BitAnd), _method(ast.BitAnd, True)
    __lt__, __le__, __gt__, __ge__ = _method(ast.Lt), _method(ast.LtE), _method(ast.Gt), _method(ast.GtE)

    def __neg__(self) -> Symbol:
        return symbol(-self._expr)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Symbol):
            return self._expr == other._expr
        return self._expr.constant == other if isinstance(other, int) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._expr if self._expr.constant is None else self._expr.constant)

    def __bool__(self) -> bool:
        if isinstance(self._expr.atom, Op) and self._expr.atom.name == "<":
            raise TypeError(f"whether {self} holds is not known until the kernel is called")
        return self._expr != ZERO

    def __repr__(self) -> str:
        return text(self._expr)


def block_size(lower_bound: int | None = None, upper_bound: int | None = None) -> Symbol:
    """A meta symbol that differs from every other: a power of two, from 32 to 1024 by default."""
    serial = next(serials)
    return symbol(of(_bounded(Var(f"BLOCK_SIZE_{serial}", Kind.META, serial), True, lower_bound, upper_bound, None)))


def symbol(expr: Expr) -> Symbol:
    result = object.__new__(Symbol)
    result._expr = expr
    return result


def shown(expr: Expr) -> int | Symbol:
    return symbol(expr) if expr.constant is None else expr.constant


def integer(what: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{what} must be an integer, got {value!r}")
    return operator.index(value)


def expression(what: str, value: Any) -> Expr:
    if isinstance(value, Symbol):
        return value._expr
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{what} must be an integer or a Symbol, got {value!r}")
    return of(operator.index(value))


def _bounded(name: Var, is_meta: bool, lower: int | None, upper: int | None, power_of_two: bool | None) -> Var:
    least, most = (32, 1024) if is_meta else (1, 2**20)
    most = max(most, lower or 0) if upper is None else integer("upper_bound", upper)
    least = min(least, most) if lower is None else integer("lower_bound", lower)
    if least > most:
        raise ValueError(f"{name.name} has lower_bound {least} above upper_bound {most}")
    if not is_meta:  # Empty tensors and a padding of 0 are allowed whatever the bounds say.
        return dataclasses.replace(name, kind=Kind.CONSTEXPR, least=min(least, 0), most=most)
    power_of_two = power_of_two is None or bool(power_of_two)
    return dataclasses.replace(name, kind=Kind.META, least=least, most=most, power_of_two=power_of_two)


def _parsed(source: str) -> Expr:
    def convert(node: ast.expr) -> Expr:
        match node:
            case ast.Name(name):
                return of(Var(name, Kind.FREE))
            case ast.Constant(int(number)) if not isinstance(number, bool):
                return of(number)
            case ast.UnaryOp(ast.USub(), operand):
                return -convert(operand)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATIONS:
                return _OPERATIONS[type(op)](convert(left), convert(right))
        raise ValueError

    try:
        return convert(ast.parse(source.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError):
        rule = "an identifier, or identifiers and integers joined by + - * // % < <= > >= &"
        raise ValueError(f"a Symbol's expr must be {rule}, got {source!r}") from None
