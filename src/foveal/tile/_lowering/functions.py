"""A user's function as syntax, and errors that point into it."""

from __future__ import annotations

import ast
import functools
import linecache
import os
from types import FunctionType, MethodType
from typing import Any, NamedTuple

Definition = ast.FunctionDef | ast.Lambda


class KernelError(ValueError):
    """A kernel cannot be made or launched as it is written."""


class TooLarge(KernelError):
    """No configuration of a kernel fits the GPU."""


class Origin(NamedTuple):
    file: str
    line: int
    caller: Origin | None = None
    """Where the function was inlined."""

    def error(self, message: str, kind: type[KernelError] = KernelError) -> KernelError:
        lines = [f"{os.fspath(self.file)}:{self.line}: {message}"]
        lines += [f"    {code}" for code in [linecache.getline(self.file, self.line).strip()] if code]
        caller = self.caller
        while caller is not None:
            lines.append(f"called from {caller.file}:{caller.line}")
            caller = caller.caller
        return kind("\n".join(lines))


class Bound(NamedTuple):
    """A Python function, and the arguments that were bound to it beforehand."""

    function: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


def unbound(target: Any) -> Bound | None:
    """None unless there is a Python function underneath."""
    if isinstance(target, FunctionType):
        return Bound(target, (), {})
    if isinstance(target, functools.partial) and (inner := unbound(target.func)):
        return Bound(inner.function, inner.arguments + target.args, inner.keywords | target.keywords)
    if isinstance(target, MethodType) and (inner := unbound(target.__func__)):
        return inner._replace(arguments=(*inner.arguments, target.__self__))
    if isinstance(target, staticmethod):
        return unbound(target.__func__)
    application = vars(target).get("_application") if hasattr(target, "__dict__") else None  # That of a kernel.
    return None if application is None else unbound(application)


def definition(function: FunctionType, caller: Origin | None = None) -> Definition:
    code = function.__code__
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    names = code.co_varnames[: code.co_argcount]
    found = [
        node for node in _definitions(source).get((code.co_name, code.co_firstlineno), ()) if _names(node) == names
    ]
    if len(found) != 1:
        cause = "shares its line with another" if found else "is not in a file or notebook cell, or has changed since"
        origin = Origin(code.co_filename, code.co_firstlineno, caller)
        raise origin.error(f"the source of {code.co_name} is needed to translate it, but {cause}")
    return found[0]


def _names(node: Definition) -> tuple[str, ...]:
    return tuple(argument.arg for argument in (*node.args.posonlyargs, *node.args.args))


@functools.lru_cache(maxsize=32)
def _definitions(source: str) -> dict[tuple[str, int], list[Definition]]:
    found: dict[tuple[str, int], list[Definition]] = {}
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return found
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            found.setdefault(
                (node.name, min([node.lineno, *(each.lineno for each in node.decorator_list)])), []
            ).append(node)
        elif isinstance(node, ast.Lambda):
            found.setdefault(("<lambda>", node.lineno), []).append(node)
    return found


def body(node: Definition) -> list[ast.stmt]:
    return node.body if isinstance(node, ast.FunctionDef) else [ast.copy_location(ast.Return(node.body), node)]


def closure(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # Not assigned yet.
            continue
    return values
