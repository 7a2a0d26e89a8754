"""Giving 64 bits to the integer variables that meet the result of `int()` in a loop or a branch.

Triton's compiler wants a variable to keep its type there, and makes `n = 0` an int32.
"""

from __future__ import annotations

import ast

from .._algebra.printing import parsed
from . import flow
from .context import assignment
from .nodes import Body

_PROMOTING = {"abs", "max", "maximum", "min", "minimum", "range", "sum", "where"}
"""Functions and methods whose result has 64 bits if an operand has."""
_BLOCKS = (ast.For, ast.While, ast.If)


def widen(body: Body) -> None:
    def is_wide(node: ast.AST, names: set[str]) -> bool:
        match node:
            case ast.Name(name):
                return name in names
            case _ if node in body.conversions:
                return True
            case ast.BinOp(_, ast.Div()) | ast.UnaryOp(ast.Not()):
                return False
            case ast.IfExp(_, first, second):
                return is_wide(first, names) or is_wide(second, names)
            case ast.Call(ast.Name(name) | ast.Attribute(_, name)) if name not in _PROMOTING:
                return False
            case ast.Attribute(_, name) if name not in _PROMOTING:
                return False
        is_arithmetic = isinstance(node, (ast.BinOp, ast.UnaryOp, ast.Subscript, ast.Call, ast.Attribute))
        return is_arithmetic and any(is_wide(part, names) for part in ast.iter_child_nodes(node))

    wide = flow.reached(body.statements, is_wide)
    nested = filter(None, map(flow.assigned, flow.walk(each for each in body.statements if isinstance(each, _BLOCKS))))
    _cast_after_assignments(
        body, body.statements, {name for names, value in nested if is_wide(value, wide) for name in names}
    )


def _cast_after_assignments(body: Body, statements: list[ast.stmt], names: set[str]) -> None:
    """Only Triton knows which values are int32, so the cast depends on that."""
    for at, statement in reversed(list(enumerate(statements))):
        if isinstance(statement, _BLOCKS):
            _cast_after_assignments(body, statement.body, names)
            _cast_after_assignments(body, statement.orelse, names)
        elif isinstance(statement, ast.Assign) and (found := flow.assigned(statement)):
            for name in sorted(names.intersection(found[0])):
                is_narrow = f"isinstance({name}, tl.tensor) and {name}.dtype == tl.int32"
                cast = assignment(name, parsed(f"{name}.to(tl.int64) if {is_narrow} else {name}"))
                statements.insert(at + 1, cast)
                body.origins[cast] = body.origins[statement]
