"""NVIDIA's driver library."""

from __future__ import annotations

import ctypes
import functools
from typing import Any


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def error(code: int) -> RuntimeError:
    text = ctypes.c_char_p()
    library().cuGetErrorString(code, ctypes.byref(text))
    return RuntimeError(f"CUDA error {code} in a call of foveal's: {(text.value or b'unknown').decode()}")


def call(function: str, *arguments: Any) -> None:
    if code := getattr(library(), function)(*arguments):
        raise error(code)


def current_capture(stream: int) -> tuple[int, ctypes.c_void_p]:
    """Return the number of a stream's capture, and the graph that it records into."""
    status, number, graph = ctypes.c_int(), ctypes.c_uint64(), ctypes.c_void_p()
    results = map(ctypes.byref, (status, number, graph))
    call("cuStreamGetCaptureInfo_v2", ctypes.c_void_p(stream), *results, None, None)
    return number.value, graph
