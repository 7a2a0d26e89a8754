"""Reading float8 as its bits, so that GPUs without that type can convert it too."""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from ...._runtime import Buffer
from ...planning.problem import Hardware
from .functions import has_ptx

_WORDS = tl.constexpr(
    "{ .reg .b32 t; .reg .b16 a, b; prmt.b32 t, $2, 0, 0x3120; mov.b32 {a, b}, t;"
    " cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }"
)


def has_conversion(hardware: Hardware | None) -> bool:
    """Whether one instruction turns two float8 numbers into float16."""
    return hardware is not None and has_ptx(hardware) and int(hardware.architecture[3:]) >= 89


def as_bytes(buffer: Buffer) -> Buffer:
    return replace(buffer, dtype=torch.uint8).as_strided(buffer.shape, buffer.strides)


def as_words(buffer: Buffer) -> Buffer:
    """Return a view with two channels in each int16. The channels must be contiguous, and all else even."""
    shape, strides = (*buffer.shape[:-1], buffer.shape[-1] // 2), (*(each // 2 for each in buffer.strides[:-1]), 1)
    return replace(buffer, dtype=torch.int16).as_strided(shape, strides)


@triton.jit
def _by_shifts(bits: tl.tensor) -> tl.tensor:
    """Convert an int16's low byte. Its fields move into float16's, whose exponent has a bias that is larger by 8.

    Only NaN has a magnitude of all ones. Adding 1 to that carries into the exponent's last bit, which completes a NaN.
    """
    magnitude = bits & 0x7F
    moved = ((bits & 0x80) << 8) | ((magnitude | ((magnitude + 1) & 0x80)) << 7)
    return moved.to(tl.float16, bitcast=True) * 256.0


@triton.jit
def from_bytes(bits: tl.tensor, CONVERTS: tl.constexpr) -> tl.tensor:
    """Return the float16 numbers of uint8 bits."""
    if CONVERTS:
        numbers = bits.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        numbers = _by_shifts(bits.to(tl.int16))
    return numbers


@triton.jit
def from_words(bits: tl.tensor, CONVERTS: tl.constexpr) -> tuple:
    """Return the float16 numbers of the low bytes and of the high bytes of int16 bits."""
    if CONVERTS:
        numbers = tl.inline_asm_elementwise(_WORDS, "=r,=r,r", [bits], (tl.float16, tl.float16), True, 2)
    else:
        numbers = _by_shifts(bits), _by_shifts(bits >> 8)
    return numbers
