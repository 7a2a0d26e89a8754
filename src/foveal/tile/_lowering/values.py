"""What a piece of an application means while it is translated."""

from __future__ import annotations

import ast
import enum
import math
from typing import Any, NamedTuple

import numpy as np

from .._algebra.expressions import Expr, of
from .interface import Parameter
from .nodes import Size


class Code(NamedTuple):
    """Left for Triton."""

    node: ast.expr
    expr: Expr | None = None
    """The same, if it is made of sizes and loop counters."""


class Static(NamedTuple):
    """A Python object: a literal, a global, or what a closure holds."""

    value: Any
    name: str = ""
    """As the user wrote it."""
    route: str | None = None
    """How the generated source reaches it, if it belongs to Triton."""


class Items(NamedTuple):
    values: tuple[Value, ...]


class View(NamedTuple):
    """A parameter, with indices for its first middle axes, and after all of those for axes of its block."""

    parameter: Parameter
    indices: tuple[Expr, ...] = ()
    alias: tuple[Any, ...] | None = None
    """The variable that stands for it, which must hold the block instead if this is ever loaded."""
    elements: tuple[Expr | None, ...] = ()
    """As in `Place`."""


class Level(NamedTuple):
    parameter: Parameter
    depth: int


class Source(NamedTuple):
    parameter: Parameter


class Method(NamedTuple):
    owner: View | Level | Source
    name: str


Value = Code | Static | Items | View | Level | Source | Method
A_SIZE = "a size"


def static(value: Any, name: str = "", route: str | None = None) -> Value:
    if isinstance(value, np.generic):
        value = value.item()
    elif isinstance(value, enum.Enum) and isinstance(value, (int, float, str)):
        value = value.value
    return Static(value, name, route)


def size(expr: Expr) -> Value:
    return Code(Size(expr), expr) if expr.constant is None else Static(expr.constant, A_SIZE)


def expr_of(value: Value) -> Expr | None:
    if isinstance(value, Static):
        return of(value.value) if type(value.value) is int else None
    return value.expr if isinstance(value, Code) else None


def is_literal(value: Any) -> bool:
    return value is None or value is ... or isinstance(value, (bool, int, float, str))


def literal(value: Any) -> ast.expr:
    if isinstance(value, float) and not math.isfinite(value):
        return ast.Call(ast.Name("float"), [ast.Constant(repr(float(value)))], [])
    if isinstance(value, (int, float)) and str(value).startswith("-"):
        return ast.UnaryOp(ast.USub(), ast.Constant(-value))  # `ast.unparse` would not bracket a negative constant.
    return ast.Constant(value)
