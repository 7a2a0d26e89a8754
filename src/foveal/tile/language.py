"""What an application calls: all of `triton.language`, and `libdevice`. Triton is imported on first use."""

from __future__ import annotations

from typing import Any as _Any

from ._triton import imported as _imported


def __getattr__(name: str) -> _Any:
    if name.startswith("__") and name != "__all__":
        raise AttributeError(name)
    return (
        _imported("triton.language.extra.libdevice")
        if name == "libdevice"
        else getattr(_imported("triton.language"), name)
    )
