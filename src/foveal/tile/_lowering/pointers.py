"""Telling whether a kernel may write through a pointer that it takes with `data_ptr()`, or only reads through it."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from . import flow, functions
from .constants import is_tritons
from .interface import Parameter
from .nodes import Body

_WRITING = ("store", "scatter", "atomic_", "inline_asm")


def may_write_through(parameter: Parameter, body: Body) -> bool:
    pointers = flow.reached(body.statements, _holds, [parameter.variable])
    return any(
        any(_holds(part, pointers) for part in _addresses(node)) and _may_write(node.func, body.imports, ())
        for node in flow.walk([*body.statements, *body.opaque.values()])
        if isinstance(node, ast.Call)
    )


def _addresses(call: ast.Call) -> list[ast.AST]:
    """The parts of a call that it may take for addresses. The value that a store is given is not among them."""
    match call:
        case ast.Call(ast.Attribute(ast.Name("tl"), name), [pointer, *_]) if name.startswith(("store", "atomic_")):
            return [pointer]
    return list(ast.iter_child_nodes(call))


def _holds(node: ast.AST, pointers: set[str]) -> bool:
    """Whether an expression may be one of these pointers, or be computed from one without reading memory."""
    match node:
        case ast.Name(name):
            return name in pointers
        case ast.Attribute(_, "dtype" | "type" | "shape"):
            return False
        case ast.Call(ast.Attribute(_, name)) if name.startswith(("load", "atomic_")):
            return False
    return any(_holds(part, pointers) for part in ast.iter_child_nodes(node))


def _may_write(callee: ast.expr, namespace: Mapping[str, Any], callers: tuple[FunctionType, ...]) -> bool:
    """Whether a call may write to memory. A user's `@triton.jit` function does if any call inside it does."""
    target = _resolved(callee, namespace)
    function = getattr(target, "fn", None)
    if isinstance(function, FunctionType) and not is_tritons(function):
        if function in callers:
            return False
        try:
            nodes = ast.walk(ast.Module(functions.body(functions.definition(function)), []))
        except functions.KernelError:  # Its source is gone.
            return True
        own = function.__globals__ | functions.closure(function)
        return any(_may_write(node.func, own, (*callers, function)) for node in nodes if isinstance(node, ast.Call))
    if isinstance(callee, ast.Attribute):
        return callee.attr.startswith(_WRITING)
    return target is None or getattr(target, "__name__", "").startswith(_WRITING)


def _resolved(node: ast.expr, namespace: Mapping[str, Any]) -> Any:
    """The object that a dotted name stands for, or None."""
    if isinstance(node, ast.Attribute):
        return getattr(_resolved(node.value, namespace), node.attr, None)
    return namespace.get(node.id, getattr(builtins, node.id, None)) if isinstance(node, ast.Name) else None
