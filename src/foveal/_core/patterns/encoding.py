"""How patterns cross the operator boundary, and the form of patterns and biases as pytrees.

Exported programs store both.
"""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from .base import PACKAGE, Everything, Pattern
from .biases import Alibi, RelativeBias
from .blocks import Blocks, Mask
from .cells import Cells
from .joins import MOST_PARTS, Intersection, Joined, Union
from .neighborhood import Neighborhood
from .prepared import Prepared
from .sequence import Causal, Prefix, Window
from .varlen import Lengths, Packed

_OF_NUMBERS = Everything, Causal, Window, Prefix, Neighborhood
_KINDS: dict[str, type[Pattern]] = {cls.__name__: cls for cls in (*_OF_NUMBERS, Packed, Lengths, Blocks, Mask, Cells)}
_JOINS: dict[str, type[Joined]] = {"&": Intersection, "|": Union}


def encode(pattern: Pattern) -> tuple[str, list[int], list[Tensor]]:
    """A pattern in the types that an operator's schema allows.

    A single pattern's kind is its name. That of a joined one is in prefix notation, where a part says how many numbers
    and tensors it takes: `&/2 Packed/0/1 Causal/1/0`.
    """
    if isinstance(pattern, Prepared):
        return encode(pattern.pattern)
    if not isinstance(pattern, Joined):
        return type(pattern).__name__, pattern._numbers(), pattern._tensors()
    words, numbers, tensors = [f"{pattern._sign}/{len(pattern.parts)}"], [], []
    for part in pattern.parts:
        kind, more_numbers, more_tensors = encode(part)
        words.append(kind if isinstance(part, Joined) else f"{kind}/{len(more_numbers)}/{len(more_tensors)}")
        numbers += more_numbers
        tensors += more_tensors
    return " ".join(words), numbers, tensors


def decode(kind: str, numbers: Sequence[int], tensors: Sequence[Tensor] = ()) -> Pattern:
    return _decode(kind, numbers, tensors) if tensors else _decode_known(kind, tuple(numbers), ())


def _decode(kind: str, numbers: Sequence[int], tensors: Sequence[Tensor]) -> Pattern:
    if "/" not in kind:
        return _single(kind, numbers, tensors)
    words = kind.split()
    if len(words) >= 2 * MOST_PARTS:
        raise ValueError(f"a pattern has at most {MOST_PARTS} parts")
    return _next_part(iter(words), iter(numbers), iter(tensors))


_decode_known = functools.lru_cache(maxsize=256)(_decode)


def _single(name: str, numbers: Sequence[int], tensors: Sequence[Tensor]) -> Pattern:
    if name not in _KINDS:
        raise ValueError(f"pattern kind {name!r} is not one of {sorted(_KINDS)}; it may come from a newer foveal")
    return _KINDS[name]._from_numbers(numbers, *tensors)


def _next_part(words: Iterator[str], numbers: Iterator[int], tensors: Iterator[Tensor]) -> Pattern:
    name, *counts = next(words).split("/")
    if name in _JOINS:
        return _JOINS[name]._of(*[_next_part(words, numbers, tensors) for _ in range(int(counts[0]))])
    own = [next(numbers) for _ in range(int(counts[0]))]
    return _single(name, own, [next(tensors) for _ in range(int(counts[-1]))])


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _register(cls: type, flatten: Any, unflatten: Any) -> None:
    """`flatten` gives named children and a context."""

    def without_keys(pattern: Any) -> tuple[list[Any], Any]:
        children, context = flatten(pattern)
        return [child for _, child in children], context

    def with_keys(pattern: Any) -> tuple[list[Any], Any]:
        children, context = flatten(pattern)
        return [(pytree.GetAttrKey(name), child) for name, child in children], context

    pytree.register_pytree_node(
        cls,
        without_keys,
        unflatten,
        serialized_type_name=f"{PACKAGE}.{cls.__name__}",
        to_dumpable_context=json.dumps,
        from_dumpable_context=lambda text: _tuples(json.loads(text)),
        flatten_with_keys_fn=with_keys,
    )


def _register_by_numbers(cls: type[Pattern]) -> None:
    _register(cls, lambda pattern: ([], tuple(pattern._numbers())), lambda _, numbers: cls._from_numbers(numbers))


def _register_by_fields(cls: type, *branches: str) -> None:
    """Those of the fields named in `branches` that are not None are children."""
    names = [field.name for field in dataclasses.fields(cls)]

    def flatten(pattern: Any) -> tuple[list[Any], Any]:
        fields = [(name, getattr(pattern, name)) for name in names]
        children = [(name, value) for name, value in fields if name in branches and value is not None]
        held = tuple([name for name, _ in children])
        return children, (held, tuple([(name, value) for name, value in fields if name not in held]))

    def unflatten(children: Any, context: Any) -> Any:
        pattern: Any = object.__new__(cls)  # PyTorch also fills a tree with leaves that are not tensors.
        for name, value in (*zip(context[0], children, strict=True), *context[1]):
            object.__setattr__(pattern, name, value)
        return pattern

    _register(cls, flatten, unflatten)


for _class in _OF_NUMBERS:
    _register_by_numbers(_class)
_register_by_fields(Packed, "query_offsets", "key_offsets")
_register_by_fields(Lengths, "key_lengths", "query_lengths")
_register_by_fields(Blocks, "layout", "indices")
_register_by_fields(Mask, "visible")
_register_by_fields(Cells, "ids", "bits")
_register_by_fields(Intersection, "parts")
_register_by_fields(Union, "parts")
_register_by_fields(Prepared, "pattern")
_register_by_fields(RelativeBias, "table")
_register_by_fields(Alibi, "slopes")
