"""What forward saves for backward, on the device. These functions inline into Triton and Gluon kernels alike."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...patterns.geometry import Triple
from ..contract import Outputs
from ..residual import SHIFTS
from .operands import Operand, per_row
from .softmax import Scale, row_stats

_BFLOAT16_SHIFT, _FLOAT16_SHIFT = (tl.constexpr(SHIFTS[each]) for each in (torch.bfloat16, torch.float16))
_TO_BFLOAT16 = tl.constexpr("cvt.rn.bf16x2.f32 $0, $4, $3; shl.b32 $1, $0, 16; and.b32 $2, $0, 0xFFFF0000;")
_TO_FLOAT16 = tl.constexpr(
    "{ .reg .b16 a, b; cvt.rn.f16x2.f32 $0, $4, $3; mov.b32 {a, b}, $0; cvt.f32.f16 $1, a; cvt.f32.f16 $2, b; }"
)


class RowOutputs(NamedTuple):
    """A forward kernel's outputs other than `out`. All are contiguous, so a row's place in `lse` serves the others."""

    lse: Operand
    row_stats: Any = ()
    residual: Any = ()
    """Each a tensor, or empty if the kernel does not write it."""

    @staticmethod
    def of(outputs: Outputs, tokens: Triple) -> "RowOutputs":
        return RowOutputs(per_row(outputs.lse, tokens), *[tensor for tensor in outputs[2:] if tensor is not None])


@triton.jit
def store_row_stats(
    outputs: RowOutputs,
    rows: tl.tensor,
    inside: tl.tensor,
    softmax: tl.tuple,
    scale: Scale,
    EXPLICIT: tl.constexpr,
    sink: tl.tensor,
) -> None:
    """Store `Outputs.row_stats`. `rows` are places in the lse, and `softmax` holds their maxima and sums."""
    row_max, log_sum = row_stats(softmax[0], softmax[1], sink, scale, EXPLICIT)
    low, high = row_max.to(tl.uint32, bitcast=True).to(tl.uint64), log_sum.to(tl.uint32, bitcast=True).to(tl.uint64)
    tl.store(outputs.row_stats.to(tl.pointer_type(tl.uint64)) + rows, low | high << 32, inside)


@triton.jit
def to_half(values: tl.tensor, HALF: tl.constexpr, PTX: tl.constexpr) -> tuple:
    """Round to half precision. Return the result in that dtype and in float32.

    The compiler would convert each element by itself, on the unit that the exponentials already keep busy.
    """
    if PTX and HALF.is_bf16():
        result = tl.inline_asm_elementwise(_TO_BFLOAT16, "=r,=r,=r,f,f", [values], (tl.bfloat16, tl.float32), True, 2)
    elif PTX:
        result = tl.inline_asm_elementwise(_TO_FLOAT16, "=r,=r,=r,f,f", [values], (tl.float16, tl.float32), True, 2)
    else:
        result = values.to(HALF), values.to(HALF).to(tl.float32)
    return result


@triton.jit
def rounding_correction(row_sum: tl.tensor, rounded_sum: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Return the factor that gives an output as if it had been divided by the sum of its rounded weights.

    Those are the weights that met the values, so only their sum passes on exactly what all values share. The factor
    is kept within half a unit in the last place, for the residual to hold it.
    """
    MOST: tl.constexpr = 0.98 * (2.0**-9 if HALF.is_bf16() else 2.0**-12)
    is_empty = rounded_sum == 0.0
    change = (row_sum - rounded_sum) / tl.where(is_empty, 1.0, rounded_sum)
    return 1.0 + tl.minimum(tl.maximum(change, -MOST), MOST)


@triton.jit
def residual_bits(precise: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Return int32 numbers whose third byte is the residual."""
    SHIFT: tl.constexpr = _BFLOAT16_SHIFT if HALF.is_bf16() else _FLOAT16_SHIFT
    return (precise.to(tl.int32, bitcast=True) << (16 - SHIFT)) + 0x8000


@triton.jit
def residual_of(precise: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return (residual_bits(precise, HALF) >> 16).to(tl.int8)


@triton.jit
def residual_places(rows: tl.tensor, dims: tl.tensor, DIM: tl.constexpr, UNIT: tl.constexpr) -> tl.tensor:
    """Return the offsets of rows in the residual, or in the output.

    Left to itself, Triton would give each thread 16 channels of the residual and so of all other tensors, whose
    accesses would then use half of each sector.
    """
    return tl.max_contiguous(tl.multiple_of(rows[:, None] * DIM + dims, [1, UNIT]), [1, UNIT])


@triton.jit
def restore(out: tl.tensor, residual: tl.tensor) -> tl.tensor:
    """Return `out` in float32 with the bits of its residual, as `kernels.residual.restore` does."""
    SHIFT: tl.constexpr = _BFLOAT16_SHIFT if out.dtype.is_bf16() else _FLOAT16_SHIFT
    rounded = out.to(tl.float32)
    bits = rounded.to(tl.int32, bitcast=True)
    precise = bits + ((residual.to(tl.int32) - (bits >> SHIFT)) << 24 >> (24 - SHIFT))
    return tl.where(tl.abs(rounded) > 0.0, precise.to(tl.float32, bitcast=True), rounded)
