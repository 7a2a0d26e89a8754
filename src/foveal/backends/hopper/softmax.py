"""The running softmax in a warpgroup's layout, and its *hopeful* form, which seldom looks for the peaks.

Any score of a row can stand for its peak while no weight overflows. So a box is weighed against the peaks as they are,
and only a warp whose sums come out large finds its new peaks, weighs the box again, and shrinks what it has summed.
"""

import math
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..gpu.softmax import LOG2_E, Scale, advance, folded_rate
from .masks import by_thread
from .pins import pack, pinned
from .votes import any_above

_NOTHING = gl.constexpr(-math.inf)
_TINY = gl.constexpr(2.0**-126)
_MOST = gl.constexpr(1024.0)
"""Of a thread's weights in a box. float16 would hold more, but a weight that outweighs all others must be exactly 1."""


class Running(NamedTuple):
    sums: gl.tensor
    """Of the boxes before the last."""
    weights: gl.tensor
    """Of the last box, packed."""
    peak: gl.tensor
    totals: gl.tensor
    """`[rows, 4]`: the threads of a row add up their weights only once, at the end."""


@gluon.jit
def thread_sums(weights: gl.tensor) -> gl.tensor:
    return gl.sum(gl.sum(by_thread(weights), 3), 1)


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
def hopefully(
    scores: gl.tensor,
    sums: gl.tensor,
    peak: gl.tensor,
    totals: gl.tensor,
    scale: Scale,
    B: gl.constexpr,
    HALF: gl.constexpr,
) -> Running:
    """Take in a box. `sums` are those of all boxes before it."""
    weights = _weights_under(scores, peak, scale, B.explicit)
    packed, more = pinned(pack(weights, HALF)), thread_sums(weights)
    if any_above(more, per_row(gl.where(peak == _NOTHING, 0.0, _MOST), more)):
        weights, peak, shrink = advance(scores, peak, scale, B.explicit)
        packed, more = pack(weights, HALF), thread_sums(weights)
        sums *= per_row(shrink, sums)
        totals *= per_row(shrink, totals)
    return Running(sums, packed, peak, totals + more)
