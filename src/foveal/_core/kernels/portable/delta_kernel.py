"""A pass that takes the rounding out of half precision's deltas, before the gradients of captured tensors.

A function's partial derivatives may share a large part along a row, as distances do, and so multiply that rounding.
But the gradients of a row's logits have a known sum. By as much as they miss it, the delta is off.
"""

import triton
import triton.language as tl

from ..common.bwd_preprocess import DELTA, DS_SUM, Statistics, statistics_at
from ..common.device_tables import BlockSchedule
from ..common.softmax import Scale
from .bias_kernels import zero_rows
from .boxes import Box, Frame, rows_inside
from .mainloop import Gather, mainloop
from .pairs import hoist_shift, hold_rows, recompute, result_gradients


@triton.jit
def _step(state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr, KIND: tl.constexpr) -> tuple:
    return (state[0] + tl.sum(result_gradients(fixed[1], recompute(fixed, frame, box, cfg, KIND), frame, cfg), 1),)


@triton.jit
def _finish(
    state: tl.tuple,
    operands: tl.tuple,
    rows: tl.tuple,
    frame: Frame,
    batch: tl.tensor,
    head: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    at = statistics_at(operands[2], frame.schedule, (batch, head, frame.residue), frame.origin, frame.row_offsets)
    tl.store(at + DELTA, rows.numbers[DELTA] - (state[0] - rows.numbers[DS_SUM]), rows_inside(frame))


@triton.jit
def delta_kernel(
    rows: tl.tuple,
    columns: tl.tuple,
    stats: Statistics,
    group: tl.tensor,
    schedule: BlockSchedule,
    gather: Gather,
    score_mod: tl.tuple,
    scale: Scale,
    cfg: tl.constexpr,
) -> None:
    operands = (rows, columns, stats)
    mainloop(
        hoist_shift, zero_rows, hold_rows, _step, _finish, operands, group, schedule, gather, score_mod, scale, cfg
    )
