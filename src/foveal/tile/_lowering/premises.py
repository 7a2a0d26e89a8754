"""Tests of constexpr scalars, which tell a launch that some of a kernel's tensors go unused."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .interface import Interface

_PLAIN = (ast.Name, ast.Constant, ast.Compare, ast.cmpop, ast.BoolOp, ast.boolop, ast.UnaryOp, ast.unaryop)


def premises_of(interface: Interface, test: ast.expr, holds: bool) -> Iterator[ast.expr]:
    """What is known at compile time in a branch that is taken if `test` is true, or if it is false."""
    constants = {each.variable for each in interface.parameters if each.root.constexpr}
    nodes = list(ast.walk(test))
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    if all(isinstance(node, _PLAIN) for node in nodes) and names <= constants:
        yield test if holds else ast.UnaryOp(ast.Not(), test)
    elif isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) == holds:
        for operand in test.values:
            yield from premises_of(interface, operand, holds)


def may_hold(premises: Sequence[ast.expr], constants: Mapping[str, Any]) -> bool:
    try:
        return all(eval(ast.unparse(premise), {}, dict(constants)) for premise in premises)
    except TypeError:  # Triton reports it, with the user's line.
        return True
