"""Python objects that an application refers to: globals, closure variables and their attributes."""

from __future__ import annotations

import ast
import builtins
import math
import sys
from types import ModuleType
from typing import Any

import torch

from .. import language
from .._algebra.printing import parsed
from .._symbol import Symbol
from .._triton import TYPES, imported
from .context import Context, Scope
from .functions import closure
from .values import Items, Static, Value, is_literal, literal, size, static

_IN_TRITON = ("range", "min", "max", "len", "list", "float", "int", "isinstance", "getattr", "hasattr", "print")
_FOLDED = (abs, bool, float, int, max, min, pow, round)


def found(context: Context, value: Any, name: str, route: str | None = None) -> Value:
    tl = imported("triton.language")
    if value is language or value is tl:
        return Static(language, name, "tl")
    if value is language.libdevice:
        return Static(value, name, "libdevice")
    if isinstance(value, Symbol):
        return size(context.interface.adopt(value._expr, context.origin))
    if isinstance(value, tl.constexpr):
        return found(context, value.value, name)
    if type(value) in (tuple, list, torch.Size):
        context.spend()
        return Items(tuple(found(context, item, name) for item in value))
    return static(value, name, route)


def outside(scope: Scope, name: str) -> list[Any]:
    """The object of that name in the function's closure, globals or builtins, if there is one."""
    namespaces = closure(scope.function), scope.function.__globals__, vars(builtins)
    return [namespace[name] for namespace in namespaces if name in namespace][:1]


def attribute(context: Context, owner: Static, name: str) -> Value:
    try:
        value = getattr(owner.value, name)
    except AttributeError:
        raise context.error(f"{owner.name or repr(owner.value)} has no attribute {name!r}") from None
    return found(context, value, f"{owner.name}.{name}", owner.route and f"{owner.route}.{name}")


def is_tritons(value: Any) -> bool:
    modules = getattr(value, "__module__", None), type(value).__module__
    return any(isinstance(module, str) and module.partition(".")[0] == "triton" for module in modules)


def can_fold(function: Any) -> bool:
    """Whether a call on constants is made at once."""
    return any(function is each for each in _FOLDED) or getattr(function, "__self__", None) is math


def route_of(constant: Static) -> str | None:
    if constant.route or not is_tritons(constant.value):
        return constant.route
    for prefix, module in ("tl", imported("triton.language")), ("libdevice", language.libdevice):
        for name, member in vars(module).items():
            if member is constant.value and not name.startswith("_"):
                return f"{prefix}.{name}"
    return None


def spelled(context: Context, constant: Static) -> ast.expr:
    value = constant.value
    if is_literal(value):
        return literal(value)
    if isinstance(value, torch.dtype) and value in TYPES:
        constant = Static(language.str_to_ty(TYPES[value], None))
    if route := route_of(constant):
        context.body.may_read_program_id |= route.endswith(("program_id", "inline_asm_elementwise"))
        return parsed(route)
    if any(value is getattr(builtins, name) for name in _IN_TRITON):
        return ast.Name(value.__name__)
    if value is abs:
        return parsed("tl.abs")
    if getattr(value, "__self__", None) is math:
        return ast.Attribute(_imported(context, sys.modules["math"], "math"), value.__name__)
    if is_tritons(value) or isinstance(value, ModuleType):
        context.body.may_read_program_id = True
        return _imported(context, value, constant.name.rpartition(".")[2] or "constant")
    raise context.error(f"{constant.name or 'this'} is a {type(value).__name__}, which a kernel cannot use as a value")


def _imported(context: Context, value: Any, wish: str) -> ast.expr:
    imports = context.body.imports
    name = next((name for name, other in imports.items() if other is value), None) or context.names.new(wish)
    imports[name] = value
    return ast.Name(name)
