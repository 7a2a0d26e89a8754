"""The running softmax in a warpgroup's layout, and its *hopeful* form, which seldom looks for the peaks.

Any score of a row can stand for its peak while no weight overflows. So a box is weighed against the peaks as they are.
Only a warp whose sums come out large does more:

* A weight that outweighs its row is rounded for the product with the values, where a peak's 1 is exact. What that
  rounding adds is noted, and taken out of the output at the end.
* A row whose weights near an overflow takes a new peak, weighs the box again, and shrinks what it has summed.

Both leave every bit of the warp's other rows as it would be, so no query's result depends on another's.
"""

import math
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..gpu.softmax import LOG2_E, Scale, advance_to, folded_rate
from .masks import by_thread
from .pins import pack, pinned, widen
from .votes import any_above

_NOTHING = gl.constexpr(-math.inf)
_TINY = gl.constexpr(2.0**-126)
_MOST = gl.constexpr(2.0**15)
"""Of a thread's weights in a box, within float16."""
_OUTWEIGHS = gl.constexpr(3.0)
"""A thread's weights in a box are large beyond this multiple of its earlier ones and the peak's."""


class Running(NamedTuple):
    sums: gl.tensor
    """Of the boxes before the last."""
    weights: gl.tensor
    """Of the last box, packed."""
    peak: gl.tensor
    totals: gl.tensor
    """`[rows, 4]`: the threads of a row add up their weights only once, at the end."""
    excess: gl.tensor
    """Likewise: what rounding has added to the large weights. The lse does without it."""
    rounding: gl.tensor
    """Likewise, for the residual: what rounding has added to all weights. The hopeful form has no time to measure that
    in every box, and notes it for a tile's first box and for each thread's largest weight where it looks at those."""


@gluon.jit
def thread_sums(weights: gl.tensor) -> gl.tensor:
    return gl.sum(gl.sum(by_thread(weights), 3), 1)


@gluon.jit
def add_rounded(totals: gl.tensor, packed: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    """Add a box's packed weights to their threads' totals."""
    low, high = widen(packed, HALF)
    sums = gl.sum((low + high).reshape([packed.shape[0], packed.shape[1] // 4, 4]), 1)
    return pinned(totals + gl.convert_layout(sums, totals.type.layout, assert_trivial=True))


@gluon.jit
def per_row(values: gl.tensor, like: gl.tensor) -> gl.tensor:
    """It must move nothing: a barrier in a warp's own branch would hang."""
    rows = gl.convert_layout(values, gl.SliceLayout(1, like.type.layout), assert_trivial=True)
    return rows[:, None].broadcast_to(like.shape)


@gluon.jit
def no_peaks(scores: gl.tensor) -> gl.tensor:
    return gl.full([64], _NOTHING, gl.float32, gl.SliceLayout(1, scores.type.layout))


@gluon.jit
def _weights_under(scores: gl.tensor, peak: gl.tensor, scale: Scale, EXPLICIT: gl.constexpr) -> gl.tensor:
    """As `advance` gives them if no peak rises. In a row without a peak, they only show which scores are finite."""
    blind = peak == _NOTHING
    base, rate = gl.where(blind, 0.0, peak), gl.where(blind, _TINY, LOG2_E if EXPLICIT else folded_rate(peak, scale))
    if EXPLICIT:
        weights = gl.exp2((scores - base[:, None]) * rate[:, None])
    else:
        weights = gl.exp2(gl.fma(scores, rate[:, None], (base * rate * -1.0)[:, None]))
    return weights


@gluon.jit
def hopefully(scores: gl.tensor, before: Running, scale: Scale, EXPLICIT: gl.constexpr, HALF: gl.constexpr) -> Running:
    """Take in a box. The sums of `before` must hold all boxes before it."""
    sums, _weights, peak, totals, excess, rounding = before
    weights = _weights_under(scores, peak, scale, EXPLICIT)
    packed, more = pinned(pack(weights, HALF)), thread_sums(weights)
    # Beyond the limit, backward's exact rate would inflate weights that the coarse rate left above 1.
    most = per_row(gl.where(peak != _NOTHING if EXPLICIT else gl.abs(peak) < scale.limit, _MOST, 0.0), more)
    usual = gl.minimum(gl.fma(totals, _OUTWEIGHS, _OUTWEIGHS), most)
    if any_above(more, usual):
        tops, is_large = gl.max(gl.max(by_thread(scores), 3), 1), more > usual
        if any_above(more, most):
            rising = gl.max(gl.where(more <= most, _NOTHING, tops), 1)
            new_peak = gl.maximum(peak, gl.convert_layout(rising, peak.type.layout, assert_trivial=True))
            weights, peak, shrink = advance_to(scores, peak, new_peak, scale, EXPLICIT)
            packed, more = pack(weights, HALF), thread_sums(weights)
            sums *= per_row(shrink, sums)
            totals *= per_row(shrink, totals)
            excess *= per_row(shrink, excess)
            rounding *= per_row(shrink, rounding)
        rows = gl.convert_layout(peak, gl.SliceLayout(1, tops.type.layout), assert_trivial=True)
        largest = _weights_under(tops, rows, scale, EXPLICIT)
        added = largest.to(HALF).to(gl.float32) - largest
        excess, rounding = excess + gl.where(is_large, added, 0.0), rounding + added
    return Running(sums, packed, peak, totals + more, excess, rounding)


@gluon.jit
def row_totals(of_threads: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(gl.sum(of_threads, 1), like.type.layout)


@gluon.jit
def without_excess(factor: gl.tensor, total: gl.tensor, excess: gl.tensor) -> gl.tensor:
    """The factor of the rows' sums, as if their `total` had held the large weights as they were rounded."""
    return gl.fma(factor, excess / gl.maximum(total + excess, _TINY) * -1.0, factor)
