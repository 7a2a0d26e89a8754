"""Putting a variant's source together, and remembering where each line came from."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .._algebra.expressions import Kind, Var
from .._algebra.printing import text
from .._lowering.context import assignment
from .._lowering.functions import Origin
from .._lowering.nodes import Load, Offsets, Place, Precision, Size, Store
from .._program import Program, Variant
from .accesses import Accesses

_INDENT = "    "


class Source(NamedTuple):
    """The kernel's arguments are one for each parameter, and then `offsets`, `descriptors` and `variables`."""

    name: str
    text: str
    origins: list[Origin]
    """For each line."""
    offsets: list[str]
    descriptors: list[str]
    variables: list[Var]
    imports: dict[str, Any]


def write(program: Program, variant: Variant) -> Source:
    writer = _Writer(program, variant)
    body = list(writer.lines(program.body.statements, 1, is_last=True))
    prologue = [(_INDENT + ast.unparse(statement), program.origin) for statement in writer.prologue]
    offsets = [each.jagged.offsets for each in program.parameters if each.jagged]
    descriptors = [name for name, _, _ in writer.descriptors.values()]
    variables = sorted(writer.mentioned, key=lambda each: (each.kind is not Kind.SIZE, each.name))
    arguments = [f"{each.variable}{': tl.constexpr' * each.root.constexpr}," for each in program.parameters]
    arguments += [f"{name}," for name in (*offsets, *descriptors)]
    for each in variables:
        note = f"  # {text(program.derived[each])}, as a power of two" if each in program.derived else ""
        arguments.append(f"{each.name}," if each.kind is Kind.SIZE else f"{each.name}: tl.constexpr,{note}")
    header = [*_preamble(program, "\n".join(line for line, _ in body)), "@triton.jit", f"def {program.interface.name}("]
    header += [*(_INDENT + argument for argument in arguments), "):"]
    gap = [("", program.origin)] if prologue else []
    lines = [*((line, program.origin) for line in header), *prologue, *gap, *body]
    source = "".join(f"{line}\n" for line, _ in lines)
    origins = [origin for _, origin in lines]
    return Source(program.interface.name, source, origins, offsets, descriptors, variables, program.body.imports)


def _preamble(program: Program, body: str) -> list[str]:
    lines = [f"# Written by foveal.tile from {os.path.basename(program.origin.file)!a}.", ""]
    lines += ["import triton", "import triton.language as tl"]
    lines += ["from triton.language.extra import libdevice"] if "libdevice" in body else []
    if program.body.imports:
        lines += ["", f"# From the application's own module: {', '.join(program.body.imports)}."]
    return [*lines, "", ""]


def _is_precision(node: Any) -> bool:
    return isinstance(node, ast.keyword) and isinstance(node.value, Precision)


class _Writer(Accesses):
    def __init__(self, program: Program, variant: Variant) -> None:
        super().__init__(program, variant)
        self._loads: dict[str, str] | None = None
        """Those of the current statement, which get lines of their own before it, and their names."""
        for variable, node in program.body.opaque.items():
            self.spellings[variable] = lambda node=node: self.rebuilt(node)  # type: ignore[misc]

    def rebuilt(self, node: Any) -> Any:
        """A copy in plain Python syntax."""
        match node:
            case list() if self.variant.precision is None and any(map(_is_precision, node)):
                return [self.rebuilt(each) for each in node if not _is_precision(each)]
            case Precision():
                return ast.Constant(self.variant.precision)
            case list():
                return [self.rebuilt(each) for each in node]
            case Size(value=value, is_padded=is_padded):
                return self(self.program.padded[value] if is_padded else value)
            case Load(place=place):
                return self._hoisted(place)
            case ast.IfExp() | ast.BoolOp() | ast.ListComp() if self._loads is not None:
                loads, self._loads = self._loads, None
                result, self._loads = self.rebuilt(node), loads
                return result
            case Offsets(place=place, dim=dim):
                return self.offsets(place, dim)
            case ast.AST():
                return type(node)(**{name: self.rebuilt(value) for name, value in vars(node).items()})
        return node

    def _hoisted(self, place: Place) -> ast.expr:
        node = self.load(place)
        if self._loads is None or self.program.body.used(place.parameter, "pointer"):
            return node
        if (code := ast.unparse(node)) not in self._loads:
            self._loads[code] = self.names.new(place.parameter.name)
        return ast.Name(self._loads[code])

    def _with_loads(self, node: ast.AST) -> tuple[list[str], Any]:
        if isinstance(node, ast.Assign) and isinstance(node.value, Load):
            return [], self.rebuilt(node)
        self._loads = {}
        result, loads, self._loads = self.rebuilt(node), self._loads, None
        return [f"{name} = {code}" for code, name in loads.items()], result

    def lines(self, statements: Sequence[ast.stmt], depth: int, is_last: bool = False) -> Iterator[tuple[str, Origin]]:
        if not statements:
            yield _INDENT * depth + "pass", self.program.origin
        for statement in statements:
            origin = self.program.body.origins[statement]
            for part in self._parts(statement, is_last and statement is statements[-1]):
                if isinstance(part, str):
                    yield _INDENT * depth + part, origin
                else:
                    yield from self.lines(part, depth + 1)

    def _parts(self, statement: ast.stmt, is_last: bool) -> Iterator[str | list[ast.stmt]]:
        """Lines, and the blocks between them."""
        match statement:
            case ast.For(target, over, body):
                yield from (f"for {ast.unparse(target)} in {ast.unparse(self.rebuilt(over))}:", body)
            case ast.While(test, body):
                yield from (f"while {ast.unparse(self.rebuilt(test))}:", body)
            case ast.If(test, body, orelse):
                yield from (f"if {ast.unparse(self.rebuilt(test))}:", body)
                yield from ("else:", orelse) if orelse else ()
            case Store():
                yield from self._store(statement, is_last)
            case _:
                loads, plain = self._with_loads(statement)
                yield from (*loads, ast.unparse(plain))

    def _store(self, statement: Store, is_last: bool) -> Iterator[str]:
        """Other threads of the program may hold the same elements in another access, so barriers keep the order."""
        place, (loads, value), body = statement.place, self._with_loads(statement.value), self.program.body
        yield from loads
        others = [use for use, other in body.places if other.parameter is place.parameter and use != "offsets"]
        may_revisit = place.is_in_loop and body.is_indexed_opaquely(place) and bool(place.is_root or place.elements)
        if len(others) == 1 and not body.used(place.parameter, "pointer") and not may_revisit:
            yield ast.unparse(self.store(place, value))
            return
        if not isinstance(value, (ast.Name, ast.Constant)):
            name = self.names.new(f"{place.parameter.name}_value")
            yield ast.unparse(assignment(name, value))
            value = ast.Name(name)
        yield "tl.debug_barrier()"
        yield ast.unparse(self.store(place, value))
        yield from () if is_last else ("tl.debug_barrier()",)
