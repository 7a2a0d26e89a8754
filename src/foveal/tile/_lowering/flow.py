"""Following values through a lowered body's variables, whatever the order of its statements."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator

from .nodes import Store

Test = Callable[[ast.AST, set[str]], bool]
"""Whether an expression has some property, given the variables that may have it."""


def walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Like `ast.walk`, which does not look into a `Store`."""
    for node in nodes:
        yield node
        yield from walk([node.value] if isinstance(node, Store) else ast.iter_child_nodes(node))


def assigned(node: ast.AST) -> tuple[list[str], ast.expr] | None:
    """The variables that a node assigns to, and the expression that their values come from."""
    match node:
        case (
            ast.Assign([target], value)
            | ast.AugAssign(target, _, value)
            | ast.AnnAssign(target, _, ast.expr() as value)
            | ast.For(target, value)
            | ast.comprehension(target, value)
        ):
            return [each.id for each in ast.walk(target) if isinstance(each, ast.Name)], value
    return None


def reached(statements: Iterable[ast.stmt], test: Test, names: Iterable[str] = ()) -> set[str]:
    """`names`, and every variable that is ever assigned an expression that passes the test."""
    found, assignments = set(names), list(filter(None, map(assigned, walk(statements))))
    while new := {name for targets, value in assignments if test(value, found) for name in targets} - found:
        found |= new
    return found
