"""From an application's Python source to a body in which calls are inlined and accesses are explicit."""

from __future__ import annotations

import ast

from .._names import Names
from . import functions
from .context import Demoted, Key, Scope
from .functions import Bound, Origin
from .interface import Interface
from .nodes import Body
from .statements import Statements
from .values import Code, Value, View
from .widening import widen

_FUEL = 100_000  # Nodes to visit. Passing by name can double them with every call.


def lower(application: Bound, interface: Interface, origin: Origin) -> tuple[Body, Names]:
    statements = functions.body(functions.definition(application.function))
    arguments: list[Value] = [
        Code(ast.Name(each.variable)) if each.is_scalar else View(each) for each in interface.parameters
    ]
    variables, fuel = frozenset[Key](), _FUEL
    while True:
        translator, scope = Statements(interface, variables, origin, fuel), Scope(application.function, ())
        known = len(interface.names.taken)
        try:
            translator.bind(scope, application, arguments, {})
            translator.run(statements, scope)
        except Demoted as demoted:
            variables, fuel = variables | {demoted.key}, translator.fuel
        except RecursionError:
            raise translator.error("this expression is nested too deeply") from None
        else:
            if len(interface.names.taken) == known:  # Otherwise a symbol that only the body uses has taken a name.
                widen(translator.body)
                return translator.body, translator.names
