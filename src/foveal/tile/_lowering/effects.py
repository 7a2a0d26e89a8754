"""Telling which lowered code reaches memory, so that it is neither reordered nor run when it should not be."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterable

from .nodes import Body, Load
from .values import Code, Items, Value, View

_RAW = ("load", "store", "atomic_", "inline_asm")


def has_raw_access(nodes: Iterable[ast.AST], body: Body) -> bool:
    """Through a pointer, or by a Triton function that may do anything."""
    for call in (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Call)):
        callee = call.func
        if isinstance(callee, ast.Attribute) and callee.attr.startswith(_RAW):
            return True
        while isinstance(callee, ast.Attribute):
            callee = callee.value
        if isinstance(callee, ast.Name) and not _is_pure(body.imports.get(callee.id, math)):
            return True
    return False


def _is_pure(imported: object) -> bool:
    """`triton.cdiv` and `next_power_of_2` are such functions too, which run at compile time."""
    return imported is math or type(imported).__name__ == "ConstexprFunction"


def is_raw(value: Value, body: Body) -> bool:
    if isinstance(value, Items):
        return any(is_raw(each, body) for each in value.values)
    return isinstance(value, Code) and has_raw_access([value.node], body)


def is_loading(value: Value) -> bool:
    if isinstance(value, Items):
        return any(map(is_loading, value.values))
    if isinstance(value, Code):
        return any(isinstance(node, Load) for node in ast.walk(value.node))
    return isinstance(value, View)
