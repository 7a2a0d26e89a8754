"""Decorators by which a pattern or bias becomes known to the operators and to PyTorch's pytrees.

Exported programs store a pattern's class name, its `_numbers` and its pytree context, so none of those may change.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from typing import Any, TypeVar

from ..._runtime.torch_compat import pytree
from .base import PACKAGE, Everything, Pattern

_Class = TypeVar("_Class", bound=type)

KINDS: dict[str, type[Pattern]] = {}
"""The patterns that `decode` can make, by class name."""


def register_pattern(*tensors: str) -> Callable[[_Class], _Class]:
    """Let a pattern's dataclass pass through operators, `torch.compile` and `torch.export`.

    `tensors` names the fields that hold its tensors. A pattern without any is stored as its `_numbers`.
    """

    def register(cls: Any) -> Any:
        KINDS[cls.__name__] = cls
        if tensors:
            return register_pytree(*tensors)(cls)
        _register(cls, lambda pattern: ([], tuple(pattern._numbers())), lambda _, numbers: cls._from_numbers(numbers))
        return cls

    return register


def register_pytree(*branches: str) -> Callable[[_Class], _Class]:
    """Make a dataclass a pytree node. The fields in `branches` are its children, unless they are None.

    A keyword-only field that is None is left out of the context. So a class can gain such a field, with that default,
    and still match the inputs of the programs that were exported before.
    """

    def register(cls: Any) -> Any:
        names = [field.name for field in dataclasses.fields(cls)]
        optional = [field.name for field in dataclasses.fields(cls) if field.kw_only]

        def flatten(node: Any) -> tuple[list[Any], Any]:
            fields = [(name, getattr(node, name)) for name in names]
            fields = [(name, value) for name, value in fields if value is not None or name not in optional]
            children = [(name, value) for name, value in fields if name in branches and value is not None]
            held = tuple([name for name, _ in children])
            return children, (held, tuple([(name, value) for name, value in fields if name not in held]))

        def unflatten(children: Any, context: Any) -> Any:
            node = object.__new__(cls)  # Skip validation: PyTorch also fills a tree with leaves that are not tensors.
            for name, value in (*zip(context[0], children, strict=True), *context[1]):
                object.__setattr__(node, name, value)
            return node

        _register(cls, flatten, unflatten)
        return cls

    return register


def _register(cls: type, flatten: Any, unflatten: Any) -> None:
    """Register a serializable pytree node. `flatten` returns (name, child) pairs and a context."""

    def without_keys(node: Any) -> tuple[list[Any], Any]:
        children, context = flatten(node)
        return [child for _, child in children], context

    def with_keys(node: Any) -> tuple[list[Any], Any]:
        children, context = flatten(node)
        return [(pytree.GetAttrKey(name), child) for name, child in children], context

    pytree.register_pytree_node(
        cls,
        without_keys,
        unflatten,
        serialized_type_name=f"{PACKAGE}.{cls.__name__}",
        to_dumpable_context=json.dumps,
        from_dumpable_context=lambda text: _lists_to_tuples(json.loads(text)),
        flatten_with_keys_fn=with_keys,
    )


def _lists_to_tuples(value: Any) -> Any:
    return tuple(map(_lists_to_tuples, value)) if isinstance(value, list) else value


register_pattern()(Everything)
