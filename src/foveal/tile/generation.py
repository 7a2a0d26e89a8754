"""`CACHE_DIR`, the folder of generated sources, tuning results and `ninetoothed.h`. It is made on first use."""

from __future__ import annotations

from pathlib import Path as _Path

from .._export import SHARED_HEADER as _SHARED_HEADER
from . import _cache

__all__ = ["CACHE_DIR"]  # noqa: F822


def __getattr__(name: str) -> _Path:
    if name != "CACHE_DIR":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _cache.write("ninetoothed.h", _SHARED_HEADER).parent
