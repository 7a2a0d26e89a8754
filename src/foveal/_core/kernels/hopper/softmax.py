"""The online softmax in a warpgroup's layout, with lazy rescaling.

Any score of a row can stand for its maximum while no P overflows. So a box is exponentiated against the maxima as they
are, and only a warp whose sums come out large does more:

* A P that outweighs its row is rounded for the product with V, where a true maximum's 1 is exact. What that rounding
  adds is noted, and taken out of the output at the end.
* A row whose P nears an overflow takes a new maximum, exponentiates the box again, and rescales `acc`.

Both leave every bit of the warp's other rows as it would be, so no query's result depends on another's.
"""

import math
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.softmax import LOG2_E, Scale, folded_rate, online_softmax_step_to
from .channels import per_row, scaled
from .masks import by_thread
from .ptx import any_above, pack, pinned, widen

_NEG_INF = gl.constexpr(-math.inf)
_TINY = gl.constexpr(2.0**-126)
_MOST = gl.constexpr(2.0**15)
"""Of a thread's weights in a box, within float16."""
_OUTWEIGHS = gl.constexpr(3.0)
"""A thread's weights in a box are large beyond this multiple of its earlier ones and the maximum's."""


class SoftmaxState(NamedTuple):
    acc: gl.tuple
    """Of the boxes before the last, in pieces."""
    p: gl.tensor
    """Of the last box, packed."""
    row_max: gl.tensor
    row_sums: gl.tensor
    """`[rows, 4]`: the threads of a row add up their weights only once, at the end."""
    excess: gl.tensor
    """Likewise: what rounding has added to the large weights. The lse does without it."""
    rounding: gl.tensor
    """Likewise, for the residual: what rounding has added to all weights. Lazy rescaling has no time to measure that
    in every box, and notes it for a tile's first box and for each thread's largest weight where it looks at those."""


@gluon.jit
def thread_sums(p: gl.tensor) -> gl.tensor:
    """Sum each thread's part of each row, to `[rows, 4]`."""
    return gl.sum(gl.sum(by_thread(p), 3), 1)


@gluon.jit
def add_rounded(row_sums: gl.tensor, packed: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    """Add a box's packed P to each thread's row sums."""
    low, high = widen(packed, HALF)
    acc = gl.sum((low + high).reshape([packed.shape[0], packed.shape[1] // 4, 4]), 1)
    return pinned(row_sums + gl.convert_layout(acc, row_sums.type.layout, assert_trivial=True))


@gluon.jit
def initial_row_max(scores: gl.tensor) -> gl.tensor:
    return gl.full([64], _NEG_INF, gl.float32, gl.SliceLayout(1, scores.type.layout))


@gluon.jit
def _p_under(scores: gl.tensor, row_max: gl.tensor, scale: Scale, EXPLICIT: gl.constexpr) -> gl.tensor:
    """Return P as `online_softmax_step` gives it if no maximum rises.

    In a row without a maximum, it only shows which scores are finite.
    """
    fully_masked = row_max == _NEG_INF
    base, rate = (
        gl.where(fully_masked, 0.0, row_max),
        gl.where(fully_masked, _TINY, LOG2_E if EXPLICIT else folded_rate(row_max, scale)),
    )
    if EXPLICIT:
        p = gl.exp2((scores - base[:, None]) * rate[:, None])
    else:
        p = gl.exp2(gl.fma(scores, rate[:, None], (base * rate * -1.0)[:, None]))
    return p


@gluon.jit
def halves_of(box: gl.tensor) -> tuple:
    """Split a box's columns. It moves nothing."""
    return gl.split(box.reshape([box.shape[0], 2, box.shape[1] // 2]).permute((0, 2, 1)))


@gluon.jit
def weigh_half(
    scores: gl.tensor,
    WHICH: gl.constexpr,
    before: SoftmaxState,
    scale: Scale,
    EXPLICIT: gl.constexpr,
    HALF: gl.constexpr,
) -> tuple:
    """Return one half of a box's P under the maxima as they are: packed, and each thread's sums."""
    half = halves_of(scores)[WHICH]
    row_max = gl.convert_layout(before.row_max, gl.SliceLayout(1, half.type.layout), assert_trivial=True)
    return _packed(_p_under(half, row_max, scale, EXPLICIT), before.row_sums, HALF)


@gluon.jit
def _packed(p: gl.tensor, like: gl.tensor, HALF: gl.constexpr) -> tuple:
    return pinned(pack(p, HALF)), gl.convert_layout(thread_sums(p), like.type.layout, assert_trivial=True)


@gluon.jit
def _joined(first: gl.tuple, second: gl.tuple, like: gl.tensor) -> tuple:
    """Return a box's packed P and each thread's sums, from those of its halves."""
    packed = gl.join(first[0], second[0]).permute((0, 2, 1)).reshape(like.shape)
    return gl.convert_layout(packed, like.type.layout, assert_trivial=True), first[1] + second[1]


@gluon.jit
def lazy_softmax_step(
    scores: gl.tensor, first: gl.tuple, before: SoftmaxState, scale: Scale, EXPLICIT: gl.constexpr, HALF: gl.constexpr
) -> SoftmaxState:
    """Add a box to the softmax, rescaling only where P would overflow.

    `first` is what `weigh_half` gives for its first half. `before.acc` must hold all earlier boxes.
    """
    acc, _p, row_max, row_sums, excess, rounding = before
    packed, more = _joined(first, weigh_half(scores, 1, before, scale, EXPLICIT, HALF), before.p)
    # Beyond the limit, backward's exact rate would inflate weights that the coarse rate left above 1.
    most = per_row(gl.where(row_max != _NEG_INF if EXPLICIT else gl.abs(row_max) < scale.limit, _MOST, 0.0), more)
    usual = gl.minimum(gl.fma(row_sums, _OUTWEIGHS, _OUTWEIGHS), most)
    if any_above(more, usual):
        tops, is_large = gl.max(gl.max(by_thread(scores), 3), 1), more > usual
        if any_above(more, most):
            rising = gl.max(gl.where(more <= most, _NEG_INF, tops), 1)
            new_max = gl.maximum(row_max, gl.convert_layout(rising, row_max.type.layout, assert_trivial=True))
            p, row_max, acc_scale = online_softmax_step_to(scores, row_max, new_max, scale, EXPLICIT)
            halves = halves_of(p)
            packed, more = _joined(_packed(halves[0], more, HALF), _packed(halves[1], more, HALF), packed)
            acc = scaled(acc, acc_scale)
            row_sums *= per_row(acc_scale, row_sums)
            excess *= per_row(acc_scale, excess)
            rounding *= per_row(acc_scale, rounding)
        rows = gl.convert_layout(row_max, gl.SliceLayout(1, tops.type.layout), assert_trivial=True)
        largest = _p_under(tops, rows, scale, EXPLICIT)
        added = largest.to(HALF).to(gl.float32) - largest
        excess, rounding = excess + gl.where(is_large, added, 0.0), rounding + added
    return SoftmaxState(acc, packed, row_max, row_sums + more, excess, rounding)


@gluon.jit
def sum_over_threads(of_threads: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(gl.sum(of_threads, 1), like.type.layout)


@gluon.jit
def without_excess(factor: gl.tensor, row_sum: gl.tensor, excess: gl.tensor) -> gl.tensor:
    """Correct the factor that normalises `acc`, as if `row_sum` had held the large P as they were rounded."""
    return gl.fma(factor, excess / gl.maximum(row_sum + excess, _TINY) * -1.0, factor)
