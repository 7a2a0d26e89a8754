"""The gradients of the tensors that a `score_mod` captures. A box's pairs are summed before they meet an atomic.

Programs add to one of several copies of a gradient, so that few wait for the same element. Floats add up differently in
each order, so deterministic mode runs twice: to find each element's largest term, and to add integers on that scale.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...._runtime import Buffer
from ..common.bwd_preprocess import Statistics
from ..common.device_tables import BlockSchedule
from ..common.operands import Bits
from ..common.softmax import Scale
from .bias_kernels import no_finish, zero_rows
from .boxes import EXTRA, Box, Frame, rows_inside
from .mainloop import Gather, mainloop
from .pairs import hoist_shift, hold_rows, recompute, result_gradients

FLOATS, PEAKS, INTEGERS = (tl.constexpr(way) for way in range(3))
"""What a launch adds up."""


class Sums(NamedTuple):
    """Of one gradient. Both buffers are `[copies, size]` and start as zeros."""

    totals: Buffer
    """float32, or in deterministic mode int64."""
    peaks: Buffer
    """The bits of each element's largest term. Only deterministic mode has any."""
    size: Bits
    copies: int
    bits: int
    """A peak becomes an integer of this many bits."""


@triton.jit
def _add(sums: Sums, offsets: tl.tensor, values: tl.tensor, cfg: tl.constexpr) -> None:
    at, is_used = (tl.program_id(0) % sums.copies).to(tl.int64) * sums.size.value + offsets, values != 0.0
    if cfg.summing == FLOATS:
        tl.atomic_add(sums.totals + at, values, is_used, sem="relaxed")
    elif cfg.summing == PEAKS:
        tl.atomic_max(sums.peaks + at, values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, is_used, sem="relaxed")
    else:
        exponent = (tl.load(sums.peaks + at, is_used, 0) >> 23) - 126
        scaled = values.to(tl.float64) * ((1023 + sums.bits - exponent).to(tl.int64) << 52).to(tl.float64, bitcast=True)
        tl.atomic_add(sums.totals + at, tl.floor(scaled + 0.5).to(tl.int64), is_used, sem="relaxed")


@triton.jit
def _add_by_pair(sums: Sums, offsets: tl.tensor, values: tl.tensor, cfg: tl.constexpr) -> None:
    """Add values that each have an offset of their own.

    Far from the diagonal, a table by distance has one entry for a whole box. Near it, each diagonal has one. Turning
    every row by its number makes columns of the diagonals, two to each.
    """
    top = tl.max(tl.where(values != 0.0, offsets, 0))
    if tl.max(((values != 0.0) & (offsets != top)).to(tl.int32)) == 0:
        _add(sums, top, tl.sum(values), cfg)
    else:
        turned = (tl.arange(0, values.shape[0])[:, None] + tl.arange(0, values.shape[1])[None, :]) % values.shape[1]
        places, rest = tl.gather(offsets, turned, 1), tl.gather(values, turned, 1)
        for _diagonal in tl.static_range(2):
            common = tl.max(tl.where(rest != 0.0, places, 0), 0)
            is_common = places == common[None, :]
            _add(sums, common, tl.sum(tl.where(is_common, rest, 0.0), 0), cfg)
            rest = tl.where(is_common, 0.0, rest)
        _add(sums, places, rest, cfg)


@triton.jit
def _add_box(sums: Sums, offsets: tl.tensor, values: tl.tensor, cfg: tl.constexpr) -> None:
    """Sum a box along each side that its offsets do not depend on, and add the rest."""
    offsets = offsets + tl.zeros([1, 1], tl.int32)
    if offsets.shape[0] > 1 and offsets.shape[1] > 1:
        _add_by_pair(sums, offsets, values, cfg)
    else:
        if offsets.shape[1] == 1:
            values = tl.sum(values, 1, keep_dims=True)
        if offsets.shape[0] == 1:
            values = tl.sum(values, 0, keep_dims=True)
        _add(sums, offsets, values, cfg)


@triton.jit
def _step(state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr, KIND: tl.constexpr) -> tuple:
    if KIND != EXTRA:
        recomputed = recompute(fixed, frame, box, cfg, KIND)
        grads, pairs = result_gradients(fixed[1], recomputed, frame, cfg), recomputed.pairs
        counts = (recomputed.weights != 0.0) & rows_inside(frame)[:, None]  # A hidden pair's derivatives may be NaN.
        partials = cfg.partials.partials(
            recomputed.unmodified, frame.score_mod.function, pairs.batch, pairs.head, pairs.query, pairs.key
        )
        for which in tl.static_range(len(cfg.targets)):
            values = tl.where(counts, grads * partials[which][1], 0.0)
            _add_box(fixed[0][3][cfg.targets[which]], partials[which][0], values, cfg)
    return state


@triton.jit
def captured_kernel(
    rows: tl.tuple,
    columns: tl.tuple,
    stats: Statistics,
    group: tl.tensor,
    sums: tl.tuple,
    schedule: BlockSchedule,
    gather: Gather,
    score_mod: tl.tuple,
    scale: Scale,
    cfg: tl.constexpr,
) -> None:
    """Add to the `Sums` of each tensor that needs a gradient."""
    operands = (rows, columns, stats, sums)
    mainloop(
        hoist_shift, zero_rows, hold_rows, _step, no_finish, operands, group, schedule, gather, score_mod, scale, cfg
    )
