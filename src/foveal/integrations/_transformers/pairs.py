"""The pairs that one of a model's masks keeps, in the parts from which each layer gets its pattern."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..._core.ops.prepare import prepare
from ..._core.patterns import Causal, Lengths, Mask, Packed, Pattern, Predicate, Window
from ..._core.patterns.checks import Align
from .documents import Offsets
from .padding import Unpadded
from .reading import is_readable
from .rules import Rule

Outlined = tuple[Pattern | None, Hashable, list[Tensor]]
"""A pattern, what it is without its tensors, and those."""


class Pairs:
    """The intersection of whichever parts are set. Queries line up with the last keys of their sequence."""

    def __init__(self, left: int | None = None, right: int | None = None, visible: Tensor | None = None) -> None:
        self.left, self.right = left, right
        self.visible = visible
        """Bools that broadcast to `[batch, heads, queries, keys]`."""
        self.unpadded: Unpadded | None = None
        """The same as `visible` and `filled`, if those leave each batch entry one run of keys."""
        self.filled: Tensor | None = None
        """`[batch]`: how much of a static cache is in use."""
        self.offsets: Offsets | None = None
        self.predicate: Callable[..., Tensor] | None = None
        self._prepared: dict[Any, tuple[Pattern, Offsets | None]] = {}
        self._outlined: dict[torch.device, Outlined | None] = {}

    def can_fold(self) -> bool:
        return self.predicate is None and (self.visible is None or tuple(self.visible.shape[1:3]) == (1, 1))

    def pattern(self, query: Tensor, key: Tensor, given: Offsets | None, is_shared: bool) -> Pattern | None:
        """For heads-last tensors, whose batch is folded if there are offsets, whether its own or `given`.

        A pattern that layers share is planned once.
        """
        if not is_shared or (self._is_band() and given is None) or not is_readable(query):
            return self._pattern(query, key, given)
        call = query.shape, key.shape, query.dtype, query.device, given and (id(given[0]), id(given[1]))
        if call not in self._prepared:
            pattern = self._pattern(query, key, given)
            assert pattern is not None
            if not query.is_cuda or any(isinstance(part, (Mask, Predicate)) for part in pattern._conjuncts()):
                # GPU kernels read lengths and offsets themselves.
                pattern = prepare(pattern, query, key)
            self._prepared[call] = pattern, given  # Keeps the ids taken.
        return self._prepared[call][0]

    def outlined(self, query: Tensor, key: Tensor) -> Outlined | None:
        """Return the pattern for the mask's own batch, if kernels need no plan for it."""
        if self._is_band():
            return _outlined_band(self.left, self.right)
        if (device := query.device) not in self._outlined:
            is_masked = self.predicate is not None or (self.visible is not None and self.unpadded is None)
            self._outlined[device] = None
            if not is_masked and (self.offsets is None or (len(query) == 1 and self.visible is None)):
                pattern, held = self._pattern(query, key, None), list[Tensor]()
                if pattern is not None and (outline := pattern._outline(held)) is not None:
                    self._outlined[device] = pattern, outline, held
        return self._outlined[device]

    def _is_band(self) -> bool:
        return self.visible is None and self.filled is None and self.offsets is None and self.predicate is None

    def _band(self, align: Align) -> Pattern | None:
        if self.left is None and self.right is None:
            return None
        return Causal(align) if self.left is None and self.right == 0 else Window(self.left, self.right, align)

    def _pattern(self, query: Tensor, key: Tensor, given: Offsets | None) -> Pattern | None:
        device, offsets = query.device, _joined(self.offsets, given, query.device)
        if self.unpadded is not None and offsets is None and len(self.unpadded.lengths) == len(query):
            return self.unpadded.on(device) & self._band(self.unpadded.align)
        parts: list[Pattern] = []
        if offsets is not None:
            parts.append(Packed(offsets[0], None if offsets[1] is offsets[0] else offsets[1]))
        elif self.filled is not None:
            parts.append(Lengths(self.filled.to(device)))
        if (band := self._band("end")) is not None:
            parts.append(band)
        if self.visible is not None:
            visible = self.visible.to(device)
            is_folded = visible.shape[0] > query.shape[0]
            parts.append(Mask(visible.reshape(1, 1, 1, -1) if is_folded else visible))
        if self.predicate is not None and torch.compiler.is_compiling():
            b, i, j = (torch.arange(n, device=device) for n in (query.shape[0], query.shape[1], key.shape[1]))
            parts.append(Mask(self.predicate(b[:, None, None, None], b.new_zeros(()), i[:, None], j)))
        elif self.predicate is not None:
            parts.append(Predicate(self.predicate))
        return functools.reduce(lambda a, b: a & b, parts) if parts else None


@functools.lru_cache
def _outlined_band(left: int | None, right: int | None) -> Outlined:
    return Pairs(left, right)._band("end"), (left, right), []


def _joined(own: Offsets | None, given: Offsets | None, device: torch.device) -> Offsets | None:
    if own is None or given is None:
        either = given if own is None else own
        return None if either is None else (either[0].to(device), either[1].to(device))
    queries, keys = (torch.cat([a.to(device), b.to(device)]).sort().values for a, b in zip(own, given, strict=True))
    return queries, keys


def from_rule(
    rule: Rule, shape: tuple[int, int, int], q_offset: int | Tensor, kv_offset: int, device: torch.device
) -> Pairs | None:
    """For `[batch, queries, keys]` that start at these positions. None if patterns cannot say it."""
    batch, queries, keys = shape
    pairs = Pairs(rule.left, rule.right)
    if rule.left is None and rule.right is None and rule.chunks is None and rule.documents is None:
        return pairs
    # Reading a static cache's position would sync. It has room for its queries, or its update fails.
    filled = q_offset - kv_offset + queries
    if isinstance(filled, Tensor) or filled != keys:
        if rule.right != 0 or not (isinstance(filled, Tensor) or 0 <= filled < keys):
            return None
        pairs.filled = torch.zeros(batch, dtype=torch.int64, device=device) + filled
    if rule.documents is not None:
        if tuple(rule.documents.shape) != (batch, keys) or isinstance(q_offset, Tensor) or q_offset or kv_offset:
            return None
        pairs.offsets = _document_offsets(rule, rule.documents, queries)
    elif rule.chunks is not None:
        size, first = rule.chunks[0], rule.chunks[1][:, None] - kv_offset
        starts = first % size + torch.arange(-1, keys // size + 2, device=device) * size
        starts = starts.clamp(min=0).clamp(max=filled)  # A cache's unused keys become a sequence without queries.
        among_queries = (starts - (filled - queries)).clamp(min=0)
        rows = torch.arange(batch, device=device)[:, None]
        pairs.offsets = (among_queries + rows * queries).flatten(), (starts + rows * keys).flatten()
    return pairs


def _document_offsets(rule: Rule, documents: Tensor, queries: int) -> Offsets:
    """Documents are cut further where chunks end. In traced code there is an offset per token, most of them repeats.

    The queries are the first keys. The rest are a static cache's unused keys, and become sequences without queries.
    """
    keys = documents.shape[1]
    is_first = torch.constant_pad_nd(documents[:, 1:] != documents[:, :-1], (1, 0), True)
    if rule.chunks is not None:
        size, first = rule.chunks
        places = torch.arange(keys, device=first.device) if rule.positions is None else rule.positions
        is_first = is_first | ((places - first[:, None]) % size == 0)
    if queries != keys:
        is_first = is_first | (torch.arange(keys, device=is_first.device) == queries)
    if is_readable(is_first):
        starts = torch.constant_pad_nd(is_first.flatten(), (0, 1), True).nonzero().flatten()
    else:
        numbers = is_first.flatten().cumsum(0)
        starts = torch.searchsorted(numbers, torch.arange(1, numbers.shape[0] + 2, device=numbers.device))
    return starts if queries == keys else starts // keys * queries + (starts % keys).clamp(max=queries), starts
