"""The pattern base class, and how patterns cross the operator boundary."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch.utils import _pytree as pytree

from .checks import integer, token_shape
from .geometry import Band, Geometry

Shape = tuple[int, ...]
PACKAGE = __name__.rsplit(".", 2)[0]


class Pattern:
    """Says which keys each query sees. Patterns are immutable; subclassing them is private."""

    def __init_subclass__(cls) -> None:
        if not cls.__module__.startswith(f"{PACKAGE}."):
            raise TypeError(f"{cls.__name__} cannot subclass a pattern: only foveal's own patterns can be planned")

    def to_dense(
        self,
        query_shape: int | Sequence[int],
        key_shape: int | Sequence[int] | None = None,
        *,
        batch: int = 1,
        heads: int = 1,
        device: torch.device | str | None = None,
    ) -> torch.Tensor:
        """Return a bool mask that broadcasts to `[batch, heads, queries, keys]`, given the shapes of the token axes."""
        queries = token_shape("query_shape", query_shape)
        keys = queries if key_shape is None else token_shape("key_shape", key_shape)
        integer("batch", batch, 0)
        integer("heads", heads, 0)
        self._check(queries, keys)
        return torch.as_tensor(_dense(self._geometry(queries, keys)), device=device)[None, None]

    def _check(self, queries: Shape, keys: Shape) -> None:
        """Raise if the pattern cannot apply to these token shapes, whose sizes may be symbolic."""

    def _geometry(self, queries: Shape, keys: Shape) -> Geometry:
        raise NotImplementedError

    def _numbers(self) -> list[int]:
        """The pattern's arguments as integers, which may be symbolic."""
        raise NotImplementedError

    @classmethod
    def _from_numbers(cls, numbers: Sequence[int]) -> Pattern:
        raise NotImplementedError


def _dense(geometry: Geometry) -> np.ndarray:
    mask = np.zeros(geometry.row_shape + geometry.column_shape, bool)
    for part in geometry.parts:
        factors = []
        for a, (axis, step) in enumerate(zip(part.axes, geometry.dilation, strict=True)):
            low, high = axis.bounds(np.arange(axis.rows)[:, None])
            factor = np.zeros((geometry.row_shape[a], geometry.column_shape[a]), bool)
            for residue in part.residues[a]:
                factor[residue::step, residue::step] = (low <= np.arange(axis.columns)) & (
                    np.arange(axis.columns) < high
                )
            factors.append(factor)
        mask |= np.einsum("ip,jq,kr->ijkpqr", *factors)
    return mask.reshape(math.prod(geometry.row_shape), math.prod(geometry.column_shape))


_KINDS: dict[str, type[Pattern]] = {}
_P = TypeVar("_P", bound=Pattern)


def encode(pattern: Pattern) -> tuple[str, list[int], list[torch.Tensor]]:
    """A pattern in the types that an operator's schema allows. Exported programs store this form."""
    return type(pattern).__name__, pattern._numbers(), []


def decode(kind: str, numbers: Sequence[int], tensors: Sequence[torch.Tensor] = ()) -> Pattern:
    return _decode(kind, tuple(numbers))


@functools.lru_cache(maxsize=256)
def _decode(kind: str, numbers: tuple[int, ...]) -> Pattern:
    if kind not in _KINDS:
        raise ValueError(f"pattern kind {kind!r} is not one of {sorted(_KINDS)}; it may come from a newer foveal")
    return _KINDS[kind]._from_numbers(numbers)


def register(cls: type[_P]) -> type[_P]:
    """Make a pattern class decodable, and a pytree whose leaves are its tensors."""
    _KINDS[cls.__name__] = cls
    pytree.register_pytree_node(
        cls,
        lambda pattern: ([], tuple(pattern._numbers())),
        lambda _, numbers: cls._from_numbers(numbers),
        serialized_type_name=f"{PACKAGE}.{cls.__name__}",
        to_dumpable_context=json.dumps,
        from_dumpable_context=lambda text: tuple(json.loads(text)),
        flatten_with_keys_fn=lambda pattern: ([], tuple(pattern._numbers())),
    )
    return cls


@register
@dataclass(frozen=True)
class Everything(Pattern):
    """What `pattern=None` means."""

    def _geometry(self, queries: Shape, keys: Shape) -> Geometry:
        return Geometry.sequence(Band.whole(math.prod(queries), math.prod(keys)))

    def _numbers(self) -> list[int]:
        return []

    @classmethod
    def _from_numbers(cls, numbers: Sequence[int]) -> Pattern:
        return cls()
