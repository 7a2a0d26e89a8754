"""Translating calls. A Python function is inlined, with its arguments passed by name."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Sequence
from typing import Any

from .._algebra.printing import call
from . import constants, functions, tiles, truths
from .context import Local, Scope, Thunk, assignment
from .expressions import UNKNOWN, Expressions, python
from .functions import Bound
from .nodes import Precision
from .values import Code, Items, Method, Static, Value, expr_of

_DEEPEST = 32
_SHAPED = {"tl.zeros": 0, "tl.full": 0, "tl.broadcast_to": 1}
"""Functions that make a block, and which argument is its shape."""

Argument = Thunk | Value


class Calls(Expressions):
    def run(self, statements: Sequence[ast.stmt], scope: Scope) -> Value | None:
        """Translate statements up to any `return`, and give its value."""
        raise NotImplementedError

    def called(self, node: ast.Call, scope: Scope) -> Value:
        function = self.value(node.func, scope)
        if any(keyword.arg is None for keyword in node.keywords):
            raise self.error("a kernel cannot unpack keyword arguments with **")
        named = {keyword.arg: keyword.value for keyword in node.keywords if keyword.arg}
        if isinstance(function, Static) and not constants.is_tritons(function.value):
            bound = functions.unbound(function.value)
            if bound is not None and not constants.is_tritons(bound.function):
                return self._inlined(bound, node, named, scope)
        values = self.items([*node.args, *named.values()], scope)
        count = len(values) - len(named)
        arguments, keywords = values[:count], dict(zip(named, values[count:], strict=True))
        if isinstance(function, Method):
            return tiles.called(self, function, [*arguments, *keywords.values()])
        if isinstance(function, Static):
            return self._library_call(function, arguments, keywords)
        return Code(self._call(function, arguments, keywords))

    def _call(self, function: Value, arguments: list[Value], keywords: dict[str, Value]) -> ast.expr:
        callee, positional = self.code(function), [self.code(each) for each in arguments]
        return ast.Call(callee, positional, [ast.keyword(name, self.code(each)) for name, each in keywords.items()])

    def _library_call(self, function: Static, arguments: list[Value], keywords: dict[str, Value]) -> Value:
        known, route = [python(each) for each in arguments], constants.route_of(function)
        if constants.can_fold(function.value) and not keywords and all(each is not UNKNOWN for each in known):
            return self.folded(function.value, *known)
        if function.value in (len, tuple, list) and len(arguments) == 1 and isinstance(arguments[0], Items):
            return Static(len(arguments[0].values)) if function.value is len else arguments[0]
        if any(function.value is kind for kind in truths.CONVERSIONS) and len(arguments) == 1 and not keywords:
            return Code(truths.converted(self, self.code(arguments[0]), function.value))
        tuples = [each.values for each in arguments if isinstance(each, Items)]
        if function.value is zip and len(tuples) == len(arguments):
            try:
                return Items(
                    tuple(map(Items, zip(*tuples, strict=python(keywords.get("strict", Static(False))) is True)))
                )
            except ValueError as error:
                raise self.error(str(error)) from None
        if route in _SHAPED:
            arguments = [self.padded(each) if at >= _SHAPED[route] and isinstance(each, Items) else each
                         for at, each in enumerate(arguments)]  # fmt: skip
            keywords = {name: self.padded(each) if name == "shape" else each for name, each in keywords.items()}
        self.body.has_product |= route == "tl.dot"
        if route == "tl.dot" and len(arguments) < 4 and keywords.keys().isdisjoint({"input_precision", "allow_tf32"}):
            keywords = keywords | {"input_precision": Code(Precision())}
        if route == "tl.cdiv" and len(arguments) == 2:
            count, width = map(expr_of, arguments)
            if count and width and count.is_nonnegative and (width - 1).is_nonnegative:
                return Code(call(route, *map(self.code, arguments)), (count + width - 1) // width)
        return Code(self._call(function, arguments, keywords))

    def _inlined(self, bound: Bound, node: ast.Call, named: dict[str, ast.expr], scope: Scope) -> Value:
        function, caller, depth = bound.function, scope, 0
        while caller is not None:
            if caller.function is function:
                raise self.error(f"{function.__name__} calls itself, and calls are inlined: write a loop")
            caller, depth = caller.caller, depth + 1  # type: ignore[assignment]
        if depth > _DEEPEST:
            raise self.error(f"calls are inlined at most {_DEEPEST} deep")
        arguments: list[Argument] = []
        for each in node.args:
            arguments += self.items([each], scope) if isinstance(each, ast.Starred) else [Thunk(each, scope)]
        inner = Scope(function, (*scope.path, (node.lineno, node.col_offset, node.end_col_offset)), scope, self.origin)
        statements = functions.body(functions.definition(function, self.origin))
        self.bind(inner, bound, arguments, {name: Thunk(value, scope) for name, value in named.items()})
        count = len(self.statements)
        with self.having(origin=self.origin, may_return=True):
            result = self.run(statements, inner) or Static(None)
            return (
                result
                if len(self.statements) == count
                else self.kept(result, f"{function.__name__.strip('<>')}_result")
            )

    def kept(self, value: Value, wish: str) -> Value:
        """Evaluated now, so that later statements cannot change it."""
        if isinstance(value, Items):
            return Items(tuple(self.kept(each, wish) for each in value.values))
        if isinstance(value, Code) and value.expr is None:
            return Code(self.temporary(wish, value.node))
        return value

    def bind(self, scope: Scope, bound: Bound, arguments: Sequence[Argument], keywords: dict[str, Argument]) -> None:
        def constant(value: Any, name: str = "a bound argument") -> Value:
            return constants.found(self, value, name)

        signature = inspect.signature(bound.function, follow_wrapped=False)
        earlier = {name: constant(value, name) for name, value in bound.keywords.items()}
        try:
            given = signature.bind(*map(constant, bound.arguments), *arguments, **earlier | keywords).arguments
        except TypeError as error:
            raise self.error(f"{bound.function.__name__}() cannot take these arguments: {error}") from None
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                raise self.error(f"{bound.function.__name__}() takes **{name}, which a kernel cannot")
            if parameter.kind is parameter.VAR_POSITIONAL:
                given[name] = Items(tuple(map(self._forced, given.get(name, ()))))
            binding = given[name] if name in given else constant(parameter.default, name)
            if (*scope.path, name) in self.variables:  # The function assigns to it, and the caller's cannot be.
                local = Local(self.names.new(name))
                self.emit(assignment(local.name, self.code(self._forced(binding))))
                binding = local
            scope.bindings[name] = binding

    def _forced(self, argument: Argument) -> Value:
        return self.value(*argument) if isinstance(argument, Thunk) else argument
