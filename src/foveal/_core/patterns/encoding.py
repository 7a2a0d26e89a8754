"""Encode patterns as a string, integers and tensors, which is what an operator's schema allows.

Exported programs store this encoding, so it may not change.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from .base import JOINS, Pattern
from .joins import MOST_PARTS, Joined
from .on_grid import Wrapper
from .prepared import Prepared
from .registry import KINDS


def encode(pattern: Pattern) -> tuple[str, list[int], list[Tensor]]:
    """Return a pattern's kind, numbers and tensors.

    A single pattern's kind is its class name. A joined pattern's kind is in prefix notation, and each part says how
    many numbers and tensors it takes: `&/2 Packed/0/1 Causal/1/0`. A `Wrapper` is followed by what it wraps.
    """
    if isinstance(pattern, Prepared):
        return encode(pattern.pattern)
    if isinstance(pattern, Joined):
        word, numbers, parts = f"{pattern._sign}/{len(pattern.parts)}", [], pattern.parts
    elif isinstance(pattern, Wrapper):
        numbers, parts = pattern._numbers(), (pattern.pattern,)
        word = f"{type(pattern).__name__}/{len(numbers)}"
    else:
        return type(pattern).__name__, pattern._numbers(), pattern._tensors()
    words, tensors = [word], []
    for part in parts:
        kind, more_numbers, more_tensors = encode(part)
        words.append(kind if "/" in kind else f"{kind}/{len(more_numbers)}/{len(more_tensors)}")
        numbers += more_numbers
        tensors += more_tensors
    return " ".join(words), numbers, tensors


def decode(kind: str, numbers: Sequence[int], tensors: Sequence[Tensor] = ()) -> Pattern:
    """Rebuild the pattern that `encode` was given. Patterns without tensors are cached."""
    return _decode(kind, numbers, tensors) if tensors else _decode_cached(kind, tuple(numbers), ())


def _decode(kind: str, numbers: Sequence[int], tensors: Sequence[Tensor]) -> Pattern:
    if "/" not in kind:
        return _decode_single(kind, numbers, tensors)
    words = kind.split()
    if len(words) >= 2 * MOST_PARTS:
        raise ValueError(f"a pattern has at most {MOST_PARTS} parts")
    return _decode_next(iter(words), iter(numbers), iter(tensors))


_decode_cached = functools.lru_cache(maxsize=256)(_decode)


def _decode_single(name: str, numbers: Sequence[int], held: Sequence[Any]) -> Pattern:
    if name not in KINDS:
        raise ValueError(f"pattern kind {name!r} is not one of {sorted(KINDS)}; it may come from a newer foveal")
    return KINDS[name]._from_numbers(numbers, *held)


def _decode_next(words: Iterator[str], numbers: Iterator[int], tensors: Iterator[Tensor]) -> Pattern:
    """Decode one part from the front of the three iterators."""
    name, *counts = next(words).split("/")
    if name in JOINS:
        return JOINS[name]._of(*[_decode_next(words, numbers, tensors) for _ in range(int(counts[0]))])
    own = [next(numbers) for _ in range(int(counts[0]))]
    if len(counts) == 1:
        return _decode_single(name, own, [_decode_next(words, numbers, tensors)])
    return _decode_single(name, own, [next(tensors) for _ in range(int(counts[-1]))])
