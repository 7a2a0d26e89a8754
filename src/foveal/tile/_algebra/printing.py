"""Expressions as Python syntax."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any

from .expressions import OPERATIONS, Atom, Expr, Op, Var

_BINARY = {"//": ast.FloorDiv, "%": ast.Mod, "&": ast.BitAnd}


def parsed(code: str) -> ast.expr:
    return ast.parse(code, mode="eval").body


def call(function: str, *arguments: ast.expr, **keywords: ast.expr) -> ast.expr:
    named = [ast.keyword(name, value) for name, value in keywords.items()]
    return ast.Call(parsed(function), list(arguments), named)


class Printer:
    """With Python's meaning of each operation. Subclasses spell atoms in their own way."""

    def __call__(self, expr: Expr) -> ast.expr:
        result: ast.expr | None = None
        for monomial, coefficient in sorted(expr.terms, key=lambda term: term[1] < 0):
            factors = [self.atom(atom) for atom in monomial]
            if abs(coefficient) != 1 or not factors:
                factors.append(ast.Constant(abs(coefficient)))
            term = functools.reduce(lambda left, right: ast.BinOp(left, ast.Mult(), right), factors)
            if result is None:
                result = term if coefficient > 0 else ast.UnaryOp(ast.USub(), term)
            else:
                result = ast.BinOp(result, ast.Add() if coefficient > 0 else ast.Sub(), term)
        return result or ast.Constant(0)

    def atom(self, atom: Atom) -> ast.expr:
        return self.variable(atom) if isinstance(atom, Var) else self.operation(atom)

    def variable(self, variable: Var) -> ast.expr:
        return ast.Name(variable.name)

    def operation(self, op: Op) -> ast.expr:
        left, right = self(op.left), self(op.right)
        if op.name == "<":
            return ast.Compare(left, [ast.Lt()], [right])
        return call("max", left, right) if op.name == "max" else ast.BinOp(left, _BINARY[op.name](), right)


def text(expr: Expr) -> str:
    return ast.unparse(Printer()(expr))


class _HostPrinter(Printer):
    def variable(self, variable: Var) -> ast.expr:
        return ast.Subscript(ast.Name("values"), ast.Constant(variable.name))

    def operation(self, op: Op) -> ast.expr:
        return call(f"operations[{op.name!r}]", self(op.left), self(op.right))


def evaluator(exprs: Sequence[Expr]) -> Callable[[dict[str, Any]], list[int]]:
    """Evaluates them all from values by name, many times faster than `Expr.evaluate`."""
    body = ast.unparse(ast.List([_HostPrinter()(expr) for expr in exprs]))
    return eval(f"lambda values: {body}", {"operations": OPERATIONS})
