"""Reading a pattern from the command line. Nothing in it is run."""

from __future__ import annotations

import ast
from typing import Any

from ..._core.ops.checks import checked_pattern
from ..._core.patterns import Causal, Neighborhood, Partition, Pattern, Prefix, Window

_PATTERNS = {each.__name__: each for each in (Causal, Window, Prefix, Neighborhood, Partition)}
_LONGEST = 4000  # Characters. Python's parser recurses, and is not safe with text of any length.


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        raise ValueError(f"a pattern's arguments must be literals, got {ast.unparse(node)}") from None


def _pattern(node: ast.expr) -> Pattern:
    match node:
        case ast.Constant(value=None):
            return checked_pattern(None)
        case ast.BinOp(op=ast.BitAnd()):
            return _pattern(node.left) & _pattern(node.right)
        case ast.BinOp(op=ast.BitOr()):
            return _pattern(node.left) | _pattern(node.right)
        case ast.Name(id=name) if name in _PATTERNS:
            raise ValueError(f"{name} needs its parentheses, as in 'Causal()' or 'Window(128, 0)'")
        case ast.Call(func=ast.Name(id=name)) if name in _PATTERNS:
            keywords = {each.arg: _literal(each.value) for each in node.keywords if each.arg}
            if len(keywords) < len(node.keywords):
                raise ValueError(f"keywords must be given once and by name, got {ast.unparse(node)}")
            return _PATTERNS[name](*map(_literal, node.args), **keywords)
    raise ValueError(
        f"only patterns that follow from shapes can be exported: None, {', '.join(_PATTERNS)}, and their joins by & "
        f"and |; got {ast.unparse(node)}"
    )


def parse_pattern(text: str) -> Pattern:
    if len(text) > _LONGEST:
        raise ValueError(f"--pattern must have at most {_LONGEST} characters, got {len(text)}")
    try:
        return _pattern(ast.parse(text.strip(), mode="eval").body)
    except SyntaxError as error:
        raise ValueError(f"--pattern {text!r} cannot be read: {error.msg}") from None
    except (RecursionError, MemoryError):
        raise ValueError("--pattern is nested too deeply") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"--pattern: {error}") from None
