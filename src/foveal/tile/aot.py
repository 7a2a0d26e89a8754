"""Export of an application whose parameters are annotated with arranged tensors."""

from __future__ import annotations

import os as _os
import sys as _sys
from collections.abc import Callable as _Callable
from typing import Any as _Any

from . import _front, _make

__all__ = ["aot"]


def aot(
    func: _Callable[..., _Any],
    caller: str = "cuda",
    kernel_name: str | None = None,
    output_dir: str | _os.PathLike[str] | None = None,
    num_warps: int | None = None,
    num_stages: int | None = None,
    *,
    arch: str | None = None,
) -> _Callable[..., None]:
    """Like `make` with `caller="cuda"`, but it reads the arranged tensors from annotations, as `jit` does."""
    if caller != "cuda":
        raise ValueError(f'aot\'s caller must be "cuda", got {caller!r}')
    arranged = _front.annotated(_front.bound(func), dict(_sys._getframe(1).f_locals))
    return _make.make(lambda: arranged, func, (), caller, kernel_name, output_dir, num_warps, num_stages, arch=arch)
