"""The state of a translation: scopes, the statements so far, and where in the user's source it stands."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

from .._algebra.expressions import Expr, Var
from .._names import Names
from .functions import KernelError, Origin
from .interface import Interface, Parameter
from .nodes import Body, Use
from .values import Value

Key = tuple[Any, ...]
"""Names a variable of one inlined call."""


@dataclass
class Local:
    name: str
    known: Value | None = None
    """What it stands for, as long as nothing assigns to it again."""
    is_spent: bool = False
    """Whether it may last have counted a loop, after which Triton's compiler leaves it undefined."""


class Thunk(NamedTuple):
    """An argument that is passed by name."""

    node: ast.expr
    scope: Scope


@dataclass(eq=False)
class Scope:
    function: FunctionType
    path: Key
    """The calls that lead here."""
    caller: Scope | None = None
    called_from: Origin | None = None
    bindings: dict[str, Local | Thunk | Value] = field(default_factory=dict)

    def origin(self, node: ast.expr | ast.stmt) -> Origin:
        return Origin(self.function.__code__.co_filename, node.lineno, self.called_from)


class Demoted(Exception):
    """A name that was taken for a constant or for an alias is assigned to. Translation starts again, knowing that."""

    def __init__(self, key: Key) -> None:
        self.key = key


class Context:
    def __init__(self, interface: Interface, variables: frozenset[Key], origin: Origin, fuel: int) -> None:
        self.interface, self.variables, self.origin, self.fuel = interface, variables, origin, fuel
        self.names, self.body = Names(interface.names.taken), Body()
        self.statements = self.body.statements
        self.ranges: dict[Var, Expr] = {}
        """What each loop counter stays below."""
        self.effects = 0
        """How many statements have changed what an expression that was evaluated before them may read."""
        self.may_return = True
        self.repeated = False
        """In an expression that runs several times, so that no statement can be put before it."""
        self.is_in_loop = False
        self.premises: tuple[ast.expr, ...] = ()
        """Tests of constexpr scalars that hold here."""

    def error(self, message: str) -> KernelError:
        return self.origin.error(message)

    def spend(self) -> None:
        self.fuel -= 1
        if self.fuel < 0:
            raise self.error("the application is too large once its calls are inlined")

    def emit(self, statement: ast.stmt) -> None:
        if self.repeated:
            raise self.error("a function called in a comprehension must be a single `return`")
        self.statements.append(statement)
        self.body.origins[statement] = self.origin

    def use(self, parameter: Parameter, use: Use) -> None:
        self.body.uses.setdefault(parameter, set()).add(use)
        self.body.premises.setdefault(parameter, []).append((use, self.premises))

    def temporary(self, wish: str, node: ast.expr) -> ast.expr:
        if self.repeated:
            return node
        name = self.names.new(wish)
        self.emit(assignment(name, node))
        return ast.Name(name)

    @contextlib.contextmanager
    def having(self, **state: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in state}
        vars(self).update(state)
        yield
        vars(self).update(before)


def assignment(name: str, node: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name)], node, lineno=0)
