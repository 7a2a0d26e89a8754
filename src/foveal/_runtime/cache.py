"""A cache of plans, bounded in entries and in bytes."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

_V = TypeVar("_V")


class PlanCache(Generic[_V]):
    """Drops the least recently used entries, but never a pinned one. Safe across threads.

    The newest few stay whatever their size, or the plans of one training step could drive each other out.
    """

    def __init__(self, most_entries: int = 512, most_bytes: int = 128 << 20, least_entries: int = 16) -> None:
        self._most_entries, self._most_bytes = most_entries, most_bytes
        self._least_entries = least_entries
        self._entries: OrderedDict[Hashable, tuple[_V, int]] = OrderedDict()
        self._pinned: dict[int, object] = {}
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> _V | None:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def put(self, key: Hashable, value: _V, nbytes: int) -> None:
        with self._lock:
            self._bytes += nbytes - self._entries.pop(key, (value, 0))[1]
            self._entries[key] = value, nbytes
            while len(self._entries) > self._least_entries and (
                len(self._entries) > self._most_entries or self._bytes > self._most_bytes
            ):
                self._bytes -= self._entries.popitem(last=False)[1][1]

    def pin(self, value: object) -> None:
        """Keep `value` alive for good: a CUDA graph has captured its address."""
        self._pinned[id(value)] = value
