"""The residual of a half-precision output: one byte per element that restores seven more bits of it.

Backward subtracts `out · grad_out` from numbers that are nearly equal to it wherever values share a mean or one key
dominates, so the output's rounding would swamp the difference. The byte is taken from the float32 value: the lowest bit
that the output keeps, and the seven below. That finds the value again if it is within one unit in the last place of the
output. The formulas take the bits of float32 numbers as int32, so PyTorch and tile kernels can share them.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

SHIFTS = {torch.bfloat16: 9, torch.float16: 6}
"""How many low bits of a float32 lie below the byte."""


def encode_bits(precise: Any, shift: Any) -> Any:
    """Return the residual of `precise`, rounded to nearest, in bits 16 to 23."""
    return (precise << (16 - shift)) + 0x8000


def decode_bits(rounded: Any, residual: Any, shift: Any) -> Any:
    """Return the number nearest to `rounded` that has this residual. `rounded` must be neither 0 nor NaN."""
    return rounded + ((residual - (rounded >> shift)) << 24 >> (24 - shift))


def residual_of(precise: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the residual of a float32 tensor that is about to be rounded to `dtype`."""
    return (encode_bits(precise.view(torch.int32), SHIFTS[dtype]) >> 16).to(torch.int8)


def restore(out: Tensor, residual: Tensor | None) -> Tensor:
    """Return `out` in float32 with the bits of its residual, or `out` itself if there is none."""
    if residual is None:
        return out
    rounded = out.float()
    precise = decode_bits(rounded.view(torch.int32), residual, SHIFTS[out.dtype]).view(torch.float32)
    return torch.where(rounded.abs() > 0, precise, rounded)
