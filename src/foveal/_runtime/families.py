"""Plans for calls that differ only in their sizes, so that a new length is not planned from the start.

A family's first call is planned as any other. Once its sizes vary, the planning function runs again on `Symbolic`
numbers. That gives a *template*: a Python function from a call's numbers to its lowered plan, or to None if one of the
guards fails.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import is_dataclass
from typing import Any, Protocol

import torch

from .binding import Lowered, lower
from .buffers import Buffer
from .expressions import Expression, Guard, to_python, with_example
from .launch_plan import LaunchPlan

_MOST_TEMPLATES = 16
"""Of one family. A plan that depends on a size's exact value would otherwise get one for each."""

Template = Callable[[Sequence[int], Any], Lowered | None]


class Resizable(Protocol):
    """A planning function's subject, which `family` and `sizes` settle between them."""

    @property
    def family(self) -> Hashable | None:
        """None if its plans serve no other sizes."""

    @property
    def sizes(self) -> Sequence[int]: ...

    def resized(self, sizes: Sequence[int], guards: list[Guard]) -> Any:
        """Return the subject with `Symbolic` sizes. It may add guards that are functions of a concrete subject."""


class Family:
    """The templates of calls that differ only in their *numbers*: the tensors' shapes and strides, and the sizes."""

    def __init__(self, numbers: Sequence[int]) -> None:
        self._first, self._varying = numbers, frozenset[int]()
        self._templates: list[Template] = []

    def find(self, numbers: Sequence[int], subject: Resizable) -> Lowered | None:
        """Return the plan that one of the templates gives for a call."""
        return next((plan for template in self._templates if (plan := template(numbers, subject))), None)

    def learn(
        self, numbers: Sequence[int], plan_for: Callable[[list[int], list[Guard]], LaunchPlan], device: torch.device
    ) -> None:
        """Add a template for calls like this one. Only the numbers that have varied so far are left open."""
        varying = self._varying | {place for place, number in enumerate(numbers) if number != self._first[place]}
        templates = self._templates if varying == self._varying else []
        if varying and len(templates) < _MOST_TEMPLATES:
            guards: list[Guard] = []
            symbols = list(numbers)
            for place in varying:
                symbols[place] = with_example(Expression("number", (place,)), numbers[place], guards)
            plan = plan_for(symbols, guards)
            _check_objects(plan.steps)
            template = _Writer(symbols).write(guards, lower(plan, device))
            self._varying, self._templates = varying, [template, *templates]


class _Writer:
    """Writes one template. Its source holds only integers and names: every other object is one of its globals."""

    def __init__(self, symbols: Sequence[Any]) -> None:
        self._lines = [f"{''.join(f'n{place}, ' for place in range(len(symbols)))}= numbers"]
        fixed = {f"n{place}": each for place, each in enumerate(symbols) if isinstance(each, int)}
        self._lines.append(f"if [{', '.join(fixed)}] != {list(fixed.values())}: return None")
        self._globals: dict[str, Any] = {"new": tuple.__new__}
        self._names: dict[Any, str] = {}
        """By an expression's identity, and by its source."""
        self._counter = itertools.count()

    def write(self, guards: Sequence[Guard], lowered: Lowered) -> Template:
        checked = set()
        for guard in guards:  # In the order in which they arose, since one may rule out a later division by zero.
            test = f"{self._global(guard)}(subject)" if callable(guard) else self._value(guard)
            if test not in checked:
                checked.add(test)
                self._lines.append(f"if not {test}: return None")
        self._lines.append(f"return {self._value(lowered)}")
        exec("from math import gcd\ndef template(numbers, subject):\n " + "\n ".join(self._lines), self._globals)
        return self._globals["template"]

    def _global(self, value: object) -> str:
        name = f"c{next(self._counter)}"
        self._globals[name] = value
        return name

    def _value(self, value: Any) -> str:
        if isinstance(value, Expression):
            return self._expression(value)
        if not _has_expressions(value):
            return f"({value})" if type(value) is int else self._global(value)
        items = f"({''.join(f'{self._value(item)}, ' for item in value)})"
        return items if type(value) is tuple else f"new({self._global(type(value))}, {items})"

    def _expression(self, expression: Expression) -> str:
        if expression.operation == "number":
            return f"n{expression.operands[0]}"
        if id(expression) not in self._names:
            source = to_python(expression.operation, [self._value(each) for each in expression.operands])
            if source not in self._names:
                self._names[source] = f"v{next(self._counter)}"
                self._lines.append(f"{self._names[source]} = {source}")
            self._names[id(expression)] = self._names[source]
        return self._names[id(expression)]


def _has_expressions(value: Any) -> bool:
    return any(map(_has_expressions, value)) if isinstance(value, tuple) else isinstance(value, Expression)


def _check_objects(value: Any) -> None:
    """Raise if a config or a problem holds an expression. A template fills in only those in tuples."""
    if isinstance(value, tuple):
        for item in value:
            _check_objects(item)
    elif is_dataclass(value) and not isinstance(value, (Buffer, Expression)):
        fields = tuple(vars(value).values())
        if _has_expressions(fields):
            raise TypeError(f"a plan for many sizes cannot keep one of them in a {type(value).__name__}")
