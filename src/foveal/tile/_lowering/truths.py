"""Python's truth and conversions, spelled so that Triton's compiler takes them as its interpreter does.

The compiler wants bools for `while`, `not`, `and` and `or`, and applies `int`, `float` and `bool` to constants only.
"""

from __future__ import annotations

import ast
import functools

from .._algebra.expressions import Kind
from .._algebra.printing import call, parsed
from .context import Context
from .effects import has_raw_access
from .nodes import Size

CONVERSIONS = {int: "tl.int64", float: "tl.float32", bool: "tl.int1"}


def is_fixed(context: Context, node: ast.expr) -> bool:
    """Whether it is plainly known at compile time."""
    match node:
        case ast.Name(name):
            return any(each.variable == name and each.root.constexpr for each in context.interface.parameters)
        case Size():
            return not node.value.has(Kind.INDEX, Kind.SIZE, Kind.LENGTH)
        case ast.BoolOp() | ast.UnaryOp() | ast.BinOp() | ast.Compare():
            return all(is_fixed(context, each) for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr))
    return isinstance(node, ast.Constant)


def converted(context: Context, node: ast.expr, kind: type) -> ast.expr:
    """`kind(node)`, element by element. A constant stays one."""
    of_tensor = call("tl.cast", node, parsed(CONVERSIONS[kind]))
    of_constant = _negated(_negated(node)) if kind is bool else call(kind.__name__, node)
    if is_fixed(context, node):
        return of_constant
    if kind is int:
        context.body.conversions.add(of_tensor)
    if has_raw_access([node], context.body):  # It must run once.
        return of_tensor
    return ast.IfExp(_is_tensor(node), of_tensor, of_constant)


def opposite(context: Context, node: ast.expr) -> ast.expr:
    return _negated(node if is_fixed(context, node) else _truth(context, node))


def joined(context: Context, op: ast.boolop, operands: list[ast.expr], is_test: bool) -> ast.expr:
    """As in Python up to the first tensor, from which on only truths count."""
    if all(is_fixed(context, each) for each in operands[:-1]):
        return ast.BoolOp(op, operands)
    first, *others = operands
    if is_test or all(map(_is_bool, operands)) or has_raw_access([first], context.body):
        return ast.BoolOp(op, [_truth(context, each) for each in operands])
    rest = joined(context, op, others, is_test) if len(others) > 1 else others[0]
    of_tensor = ast.BoolOp(op, [call("tl.cast", first, parsed("tl.int1")), *[_truth(context, each) for each in others]])
    return ast.IfExp(_is_tensor(first), of_tensor, ast.BoolOp(op, [first, rest]))


def membership(context: Context, node: ast.expr, op: ast.In | ast.NotIn, items: list[ast.expr]) -> ast.expr:
    is_in = isinstance(op, ast.In)
    tests: list[ast.expr] = [ast.Compare(node, [ast.Eq() if is_in else ast.NotEq()], [item]) for item in items]
    if len(tests) < 2:
        return tests[0] if tests else ast.Constant(not is_in)
    if all(is_fixed(context, test) for test in tests):
        return ast.BoolOp(ast.Or() if is_in else ast.And(), tests)
    return functools.reduce(lambda a, b: ast.BinOp(a, ast.BitOr() if is_in else ast.BitAnd(), b), tests)


def loop_test(node: ast.expr) -> ast.expr:
    """A tensor, even for a constant."""
    is_marked = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "condition"
    return node if is_marked else call("tl.cast", node, parsed("tl.int1"))


def _truth(context: Context, node: ast.expr) -> ast.expr:
    return node if _is_bool(node) else converted(context, node, bool)


def _is_tensor(node: ast.expr) -> ast.expr:
    return call("isinstance", node, parsed("tl.tensor"))


def _negated(node: ast.expr) -> ast.expr:
    return ast.UnaryOp(ast.Not(), node)


def _is_bool(node: ast.expr) -> bool:
    match node:
        case ast.Compare() | ast.UnaryOp(ast.Not()) | ast.Constant(bool()):
            return True
        case ast.BoolOp(_, operands):
            return all(map(_is_bool, operands))
        case ast.IfExp(_, body, orelse):
            return _is_bool(body) and _is_bool(orelse)
        case ast.Call(ast.Attribute(_, "cast"), [_, ast.Attribute(_, "int1")]):
            return True
    return False
