"""Pairing an arrangement's results with an application's parameters."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ._lowering import functions
from ._lowering.functions import Bound, Origin
from ._names import checked
from ._program import Program
from ._tensor import Tensor
from ._triton import imported


def arrange(arrangement: Any, tensors: Iterable[Any]) -> list[Any]:
    """A tensor that is given twice stands for two arguments, each with sizes of its own."""
    if not callable(arrangement):
        raise TypeError(f"arrangement must be a function, got {type(arrangement).__name__}")
    if not isinstance(tensors, Iterable) or isinstance(tensors, Tensor):
        raise TypeError(f"tensors must be an iterable, such as (Tensor(1), Tensor(1)), got {tensors!r}")
    given: list[Any] = []
    for each in tensors:
        is_repeat = isinstance(each, Tensor) and any(each is other for other in given)
        given.append(each._renewed() if is_repeat else each)
    result = arrangement(*given)
    if result is None:
        raise ValueError("the arrangement must return the arranged tensors, got None")
    return list(result) if isinstance(result, Iterable) and not isinstance(result, Tensor) else [result]


def bound(application: Any) -> Bound:
    result = functions.unbound(application)
    if result is None:
        raise TypeError(f"application must be a Python function, got {type(application).__name__}")
    return result


def name_of(application: Bound, kernel_name: str | None) -> str:
    name = application.function.__code__.co_name
    return checked("kernel_name", name.strip("<>") + "_" * (name == "<lambda>") if kernel_name is None else kernel_name)


def _parameters(application: Bound) -> tuple[Origin, list[tuple[ast.arg, Origin]]]:
    node, file = functions.definition(application.function), application.function.__code__.co_filename
    own = [*node.args.posonlyargs, *node.args.args][len(application.arguments) :]
    return Origin(file, node.lineno), [
        (each, Origin(file, each.lineno)) for each in own if each.arg not in application.keywords
    ]


def annotated(application: Bound, caller: Mapping[str, Any]) -> list[Any]:
    """`caller` holds the local names that an annotation may use when it is kept as a string."""
    function, found = application.function, []
    given = inspect.get_annotations(function)
    for parameter, origin in _parameters(application)[1]:
        annotation = given.get(parameter.arg)
        if isinstance(annotation, str):
            try:
                annotation = eval(annotation, function.__globals__, functions.closure(function) | dict(caller))
            except NameError as error:
                raise origin.error(f"the annotation of {parameter.arg} cannot be evaluated: {error}") from None
        if not isinstance(annotation, Tensor):
            if inspect.signature(function).parameters[parameter.arg].default is not inspect.Parameter.empty:
                break
            raise origin.error(f"{parameter.arg} must be annotated with an arranged Tensor, got {annotation!r}")
        is_repeat = any(annotation is given.get(other) for other in list(given)[: list(given).index(parameter.arg)])
        found.append(annotation._renewed() if is_repeat else annotation)
    return found


def program_of(name: str, application: Bound, arranged: Sequence[Any], arrangement: Any = None) -> Program:
    imported("triton")
    origin, parameters = _parameters(application)
    defaults = len(application.function.__defaults__ or ())
    if rest := functions.definition(application.function).args.vararg:
        parameters += [(ast.arg(f"{rest.arg}_{at}"), origin) for at in range(len(arranged) - len(parameters))]
    if not len(parameters) - defaults <= len(arranged) <= len(parameters):
        names = ", ".join(each.arg for each, _ in parameters)
        raise origin.error(
            f"the application takes {len(parameters)} parameters ({names}), but {len(arranged)} are arranged"
        )
    paired = []
    for (parameter, where), tensor in zip(parameters, arranged, strict=False):
        if not isinstance(tensor, Tensor):
            raise where.error(f"the arrangement must return a Tensor for {parameter.arg}, got {tensor!r}")
        paired.append((parameter.arg, where, tensor))
    return Program(name, application, origin, paired, _names_of(arrangement) | application.function.__globals__)


def _names_of(arrangement: Any) -> dict[str, Any]:
    """Where the user may have named a block size."""
    if not inspect.isfunction(arrangement):
        return {}
    defaults = {name.upper(): each.default for name, each in inspect.signature(arrangement).parameters.items()}
    return defaults | arrangement.__globals__
