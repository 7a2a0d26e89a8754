"""Reading a box of values one channel at a time."""

import triton
import triton.language as tl

from ..common.operands import Operand
from .boxes import Box, Frame, column_pointers, columns_inside, row_pointers, rows_inside


@triton.jit
def row_channels(tensor: Operand, frame: Frame, batch: tl.tensor, head: tl.tensor, cfg: tl.constexpr) -> tuple:
    """Return where the rows start, which of them are to be read, and the step between channels."""
    return (
        tl.reshape(row_pointers(tensor, frame, batch, head, 0, cfg), [cfg.rows]),
        rows_inside(frame),
        tensor.strides.dim,
    )


@triton.jit
def column_channels(tensor: Operand, frame: Frame, box: Box, cfg: tl.constexpr) -> tuple:
    """Return what `row_channels` does, for a box's columns."""
    starts = tl.reshape(column_pointers(tensor, frame, box, 0, cfg), box.indices.shape)
    return starts, columns_inside(frame, box, cfg), tensor.strides.dim


@triton.jit
def load_channel(channels: tl.tuple, channel: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Load one channel in float32. Padding reads as 0."""
    starts, needs_grad, step = channels
    return tl.load(starts + (channel if cfg.unit > 1 else channel * step), needs_grad, 0.0).to(tl.float32)
