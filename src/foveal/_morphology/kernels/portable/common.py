"""What the kernels of dilation share.

A program's batch-heads have one head, so it decides once whether to walk its tiles warm or cold.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ...._core.kernels.common.block_schedule import locate
from ...._core.kernels.common.device_tables import BlockSchedule
from ...._core.kernels.common.operands import Operand
from ...._core.kernels.common.softmax import LOG2_E
from ...._core.kernels.portable.boxes import QK, Box, Frame, load_columns
from ...._core.kernels.portable.mainloop import Gather
from ...._core.kernels.portable.pairs import box_scores
from ...._runtime.kernel import may_be_misaligned
from ... import heat as dilation

NEG_INF = tl.constexpr(-math.inf)
_WARM, _LOWEST, _LN_2 = tl.constexpr(dilation.WARM), tl.constexpr(-3.4e38), tl.constexpr(math.log(2))


@may_be_misaligned
class Heads(NamedTuple):
    """Vectors with a number for each, and the queries' shifts, which lie as their maxima do."""

    tau: tl.tensor
    reach: tl.tensor
    shifts: tl.tensor
    sign: float


class Head(NamedTuple):
    tau: tl.tensor
    """NaN if it is not positive, which the host cannot check without waiting."""
    rate: tl.tensor
    """Its reciprocal, in base 2."""
    shifts: tl.tensor
    """A cold head adds them before the values. Scores that they bring near 0 then round none of their digits away."""
    sign: tl.tensor
    is_warm: tl.tensor


@triton.jit
def own_head(heads: Heads, schedule: BlockSchedule, gather: Gather, cfg: tl.constexpr) -> Head:
    head = tl.program_id(0) % gather.step if cfg.gathered else locate(schedule, tl.program_id(0))[2]
    tau = tl.load(heads.tau + head)
    tau = tl.where(tau > 0, tau, float("nan"))  # As a global, Triton would find it changed at every launch.
    return Head(tau, LOG2_E / tau, heads.shifts, heads.sign, tl.load(heads.reach + head) <= _WARM)


@triton.jit
def shifts_of(own: Head, row_maxima: Operand) -> Operand:
    """With the maxima's own strides, so that the two share the registers of their offsets."""
    return Operand(own.shifts, row_maxima.strides)


@triton.jit
def scored(fixed: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr, KIND: tl.constexpr) -> tuple:
    """A box's masked scores, and its columns' Q or K. Both the rows and the columns start with their Q or K."""
    operands, rows, mask = fixed
    qk_inputs = load_columns(operands[1], frame, box, cfg, QK, KIND)
    return box_scores(
        tl.dot(rows[0], qk_inputs.T, input_precision=cfg.precision), frame, box, (), mask, cfg, KIND
    ), qk_inputs


@triton.jit
def base_of(row_max: tl.tensor) -> tl.tensor:
    return tl.where(row_max == NEG_INF, 0.0, row_max)


@triton.jit
def finite(gaps: tl.tensor) -> tl.tensor:
    """For products with a weight, which is 0 where they are -inf."""
    return tl.maximum(gaps, _LOWEST)


@triton.jit
def to_tf32(values: tl.tensor) -> tl.tensor:
    """Rounded, since a matrix product would cut the last bits off, and all its terms would err the same way."""
    bits = (values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(values == values, bits.to(tl.float32, bitcast=True), values)


@triton.jit
def as_factor(values: tl.tensor, powers: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    """For a product with the operand `powers`."""
    return to_tf32(values) if cfg.precision == "tf32" else values.to(powers.data.dtype.element_ty)


@triton.jit
def scaled_log(values: tl.tensor, own: Head, cfg: tl.constexpr) -> tl.tensor:
    """`tau * log(values)`, with the log within 2**-22.

    The exact form takes some 25 instructions, which for a small window is a quarter of all.
    """
    if cfg.ptx:
        logs = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [values], tl.float32, True, 1)
    else:
        logs = tl.log2(values)
    return logs * (own.tau * _LN_2)
