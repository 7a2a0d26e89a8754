"""Reaching Triton, which arrangements do not need, and its names for types."""

from __future__ import annotations

import importlib
import threading
from typing import Any

import torch

from .._runtime import torch_compat

TYPES = {
    torch.bool: "u1",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.uint32: "u32",
    torch.uint64: "u64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
}

lock = threading.RLock()
"""Held to compile or to interpret, because the interpreter replaces the language's functions while it runs."""


def allows_tf32() -> bool:
    """Whether PyTorch's switch lets float32 products on a GPU use TF32."""
    return torch_compat.fp32_precision("cuda", "matmul") == "tf32"


def imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise ModuleNotFoundError("foveal.tile's kernels need Triton, on a CPU too: pip install triton") from error
