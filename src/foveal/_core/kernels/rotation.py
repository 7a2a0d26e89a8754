"""The operands of rotary embedding and of appending to a KV cache. Both backends' modules take these.

A pair of channels `(x, y)` becomes `(x·cos - y·sin, x·sin + y·cos)`, in at least float32. Tables are
`[positions, pairs]`. Pair `m` is channels `(m, m + pairs)`, or `(2m, 2m + 1)` if interleaved, and later channels stay.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from .support import cannot_run_portable

_T = TypeVar("_T")
"""A tensor, or a buffer."""
_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn


class RotaryInputs(NamedTuple, Generic[_T]):
    x: _T
    """`[batch, tokens, heads, dim]`"""
    cos: _T
    sin: _T
    positions: _T | None = None
    """The position of each sequence's first token. Left out, it is 0."""
    offsets: _T | None = None
    """Those of `Packed`, for a batch of 1. Tokens past the last stay as they are."""


class AppendInputs(NamedTuple, Generic[_T]):
    """Sequence `b`'s new token `t` goes to slot `cache_lengths[b] + t`."""

    key_cache: _T
    value_cache: _T
    """`[sequences, slots, kv_heads, dim]`, or with a page table `[pages, page_size, kv_heads, dim]`."""
    key: _T
    value: _T
    cache_lengths: _T
    """A negative one marks an idle sequence, for which nothing is written or rotated."""
    page_table: _T | None = None
    new_offsets: _T | None = None
    """They divide `key` and `value`, which then have a batch of 1, as `Packed` does."""
    cos: _T | None = None
    sin: _T | None = None
    query: _T | None = None
    """It comes with the tables."""
    query_offsets: _T | None = None
    positions: _T | None = None
    """The position of each sequence's first new token. Left out, it is its slot."""


@dataclass(frozen=True, eq=False)
class Rotation:
    """The options of a validated call. It compares by identity, and stands for its tensors' layouts too."""

    interleaved: bool
    inverse: bool = False
    in_place: bool = False
    advances_queries: bool = True
    """If not, all queries of a sequence take the position of its first new key."""


def cannot_rotate(site: Any) -> str | None:
    """Return why the portable kernels do not serve this device and dtype, if they do not."""
    wrong_dtype = None if site.dtype in _DTYPES else f"needs at most 32 bits, got {site.dtype}"
    return cannot_run_portable(site.device, site.hardware) or wrong_dtype
