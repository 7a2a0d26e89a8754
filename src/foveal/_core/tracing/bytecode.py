"""Finding in a function's bytecode all that it can read from outside itself.

Only the instructions listed here are understood, so a new release of Python can at worst have functions traced again.
"""

from __future__ import annotations

import dis
import re
from dataclasses import dataclass
from types import CodeType
from typing import NamedTuple

_ATTRIBUTE_LOADS = "LOAD_ATTR", "LOAD_METHOD"
_LOCAL_INSTRUCTIONS = re.compile(
    r"""
    RESUME | NOP | NOT_TAKEN | EXTENDED_ARG | COPY | SWAP | POP_TOP | PUSH_NULL
    | LOAD_(CONST | SMALL_INT | COMMON_CONSTANT | ASSERTION_ERROR) | (LOAD | STORE)_FAST\w*
    | (LOAD | STORE)_DEREF | LOAD_CLOSURE | COPY_FREE_VARS | MAKE_(CELL | FUNCTION) | SET_FUNCTION_ATTRIBUTE
    | BINARY_(OP | SUBSCR | SLICE) | UNARY_(POSITIVE | NEGATIVE | NOT | INVERT) | (COMPARE | IS | CONTAINS)_OP | TO_BOOL
    | BUILD_(TUPLE | LIST | SLICE) | LIST_(APPEND | EXTEND | TO_TUPLE) | UNPACK_(SEQUENCE | EX)
    | (POP_)?JUMP_\w+ | (GET | FOR | POP)_ITER | END_FOR | RAISE_VARARGS | RERAISE
    | PRECALL | KW_NAMES | CALL(_KW | _FUNCTION_EX | _INTRINSIC_1)? | RETURN_(VALUE | CONST | GENERATOR) | YIELD_VALUE
    """,
    re.VERBOSE,
)
"""These touch only the frame's own variables, and the objects that it already has."""


class Opaque(Exception):
    """A function may read or write something that cannot be checked without running it."""


class Read(NamedTuple):
    """A variable from outside, with the attributes that are taken of it at once, as in `torch.nn.functional.gelu`."""

    cell: int | None
    """Its place in the function's closure. A global or builtin has none."""
    name: str
    attributes: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Reads:
    variables: tuple[Read, ...]
    attributes: frozenset[str]
    """Those that are taken of anything else, such as an argument or a result."""


def reads_of(code: CodeType) -> Reads:
    """Return what some code reads, with the functions that it defines. Raise `Opaque` if it does more than read."""
    variables: list[Read] = []
    attributes: set[str] = set()

    def scan(code: CodeType, cells: dict[str, int]) -> None:
        if not cells.keys().isdisjoint(code.co_cellvars):  # An inlined comprehension has reused the name.
            raise Opaque
        follows_variable = False
        for instruction in dis.get_instructions(code):
            op, name = instruction.opname, instruction.argval
            if op == "LOAD_GLOBAL" or (op == "LOAD_DEREF" and name in cells):
                variables.append(Read(None if op == "LOAD_GLOBAL" else cells[name], name, ()))
                follows_variable = True
                continue
            follows_variable &= op in _ATTRIBUTE_LOADS and not instruction.is_jump_target
            if follows_variable:
                variables[-1] = variables[-1]._replace(attributes=(*variables[-1].attributes, name))
            elif op in _ATTRIBUTE_LOADS:
                attributes.add(name)
            elif not _LOCAL_INSTRUCTIONS.fullmatch(op) or (op == "STORE_DEREF" and name in cells):
                raise Opaque
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                scan(inner, {name: cells[name] for name in inner.co_freevars if name in cells})

    scan(code, {name: place for place, name in enumerate(code.co_freevars)})
    return Reads(tuple(dict.fromkeys(variables)), frozenset(attributes))
