"""Reading a box of values one channel at a time."""

import triton
import triton.language as tl

from ..gpu.operands import Operand
from .boxes import Box, Frame, column_pointers, columns_inside, row_pointers, rows_inside


@triton.jit
def row_channels(tensor: Operand, frame: Frame, batch: tl.tensor, head: tl.tensor, B: tl.constexpr) -> tuple:
    """Where the rows start, which of them are to be read, and the step between channels."""
    return tl.reshape(row_pointers(tensor, frame, batch, head, 0, B), [B.rows]), rows_inside(frame), tensor.strides.dim


@triton.jit
def column_channels(tensor: Operand, frame: Frame, box: Box, B: tl.constexpr) -> tuple:
    """The same for columns."""
    starts = tl.reshape(column_pointers(tensor, frame, box, 0, B), box.indices.shape)
    return starts, columns_inside(frame, box, B), tensor.strides.dim


@triton.jit
def load_channel(channels: tl.tuple, channel: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """In float32. Padding reads as 0."""
    starts, wanted, step = channels
    return tl.load(starts + (channel if B.unit > 1 else channel * step), wanted, 0.0).to(tl.float32)
