"""Splitting each tile's columns among several programs, where a band's tiles are too few to fill the GPU.

A split counts as a head of its own: the schedule's head `h` is split `h % splits` of head `h // splits`. Forward
combines the splits' partial sums. Backward adds up their gradients as it does those of a key head's copies.
"""

from __future__ import annotations

import math

import triton
import triton.language as tl

from ...._runtime import memoize
from ...patterns.geometry import Band
from ...planning.problem import Problem
from .band_schedule import band_span, with_columns
from .device_tables import BlockSchedule

_LEAST_COLUMNS, _LEAST_SPLIT = 2048, 512  # Of a tile that is split, and of one of its splits.
_MOST_WAVES = 8
_OVERHEAD = 256  # What a work item costs besides its columns, in columns.
_COMBINING = 384  # Likewise, the further launch.
_WORTH_A_KERNEL = 1.15


@memoize
def _cheapest(band: Band, height: int, batch_heads: int, members: int, programs: int) -> int:
    items = batch_heads * -(-band.rows // height)
    longest = max(band.span(0, height), band.span(band.rows - height, height))
    mean = band.pairs() / band.rows
    most = min(longest // _LEAST_SPLIT, _MOST_WAVES * programs // items) if longest >= _LEAST_COLUMNS else 1

    def cost(splits: int) -> float:
        waves = items * splits / programs
        waves = waves if longest > 1.5 * mean else math.ceil(waves)  # Uneven tiles pack well.
        each, slowest = (members * columns / splits + _OVERHEAD for columns in (mean, longest))
        return max(waves * each, slowest) + _COMBINING * (splits > 1)

    best = min(range(1, max(most, 1) + 1), key=cost)
    return best if cost(best) * _WORTH_A_KERNEL <= cost(1) else 1


def count_splits(problem: Problem, height: int, heads: int, programs: int, rows_are_keys: bool = False) -> int:
    """Return how many programs should share a tile of `height` rows, in a launch over this many heads.

    `programs` is how many run on one multiprocessor.
    """
    if (problem.band or problem.reach) is None or problem.scoring.extras or problem.hardware is None:
        return 1
    programs *= problem.hardware.multiprocessors

    def model(each: Problem) -> int:
        typical, members = each.rounded, each.heads // heads if rows_are_keys else 1
        band = (typical.geometry.transposed() if rows_are_keys else typical.geometry).parts[0].axes[-1]
        assert isinstance(band, Band)
        sequences = max(each.sequences.total, 1) if each.reach is not None else each.batch
        return _cheapest(band, height, sequences * heads, members, programs)

    return problem.decide(model)


@triton.jit
def enter_split(schedule: BlockSchedule, head: tl.tensor, splits: tl.tensor, cfg: tl.constexpr) -> tuple:
    """Narrow a tile's schedule to the columns of its split. Also return the head that it is a split of."""
    if cfg.is_split:
        span = band_span(schedule, cfg)
        each, whole_head = tl.cdiv(span.boxes, splits) * cfg.columns, head // splits
        start = span.start + (head - whole_head * splits) * each
        end = tl.minimum(start + each, schedule.columns[2])
        result = with_columns(schedule, tl.minimum(start, end), end), whole_head
    else:
        result = schedule, head
    return result
