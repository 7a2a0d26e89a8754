"""The online softmax with its tangent. These functions inline into Triton and Gluon kernels alike.

With `t` a logit's tangent and `c` the weighted mean of a row's, the output's tangent is `(P * (t - c)) @ V + P @ dV`.
Whatever a row's `t` share cancels in that, but would not once the weights are rounded to half precision. So each box is
centered on a recent mean, and the sum moves by a multiple of the output's when that center does. What the values share
cancels too, since both sums are completed from the weights as they were rounded.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from .saving import to_half
from .softmax import Scale, finish

_NEG_INF = tl.constexpr(-math.inf)
_GROWTH = tl.constexpr(4.0)  # Of a row's sum, after which its center moves.


class RowSums(NamedTuple):
    """Each row's numbers, over the boxes so far."""

    row_max: tl.tensor
    row_sum: tl.tensor
    rounded_sum: tl.tensor
    mean: tl.tensor
    """The weighted mean of the logits' tangents."""
    center: tl.tensor
    centered_sum: tl.tensor
    """The mean and the row's sum when the center last moved."""
    deviation: tl.tensor
    """The sum of the rounded `P * (t - center)`, which would be 0 without the rounding."""


@triton.jit
def no_row_sums(zeros: tl.tensor) -> RowSums:
    return RowSums(zeros + _NEG_INF, zeros, zeros, zeros, zeros, zeros, zeros)


@triton.jit
def _rounded(weights: tl.tensor, is_kept: tl.tensor, DTYPE: tl.constexpr, cfg: tl.constexpr) -> tuple:
    """Return the weights as they meet the values, and their row sums. Dropped ones count as they are."""
    used = tl.where(is_kept, weights, 0.0) if cfg.dropout else weights
    if DTYPE.is_fp32():
        counted = weights
    else:
        used, counted = to_half(used, DTYPE, cfg.ptx)
        if cfg.dropout:
            counted = tl.where(is_kept, counted, weights)
    return used, tl.sum(counted, 1)


@triton.jit
def add_tangents(
    sums: RowSums, step: tl.tuple, tangents: tl.tensor, is_kept: tl.tensor, DTYPE: tl.constexpr, cfg: tl.constexpr
) -> tuple:
    """Add a box, given the results of `online_softmax_step` and the logits' tangents.

    Return P and `P * (t - c)` in the values' dtype, the new sums, and a shift. Before it adds their products, the
    caller rescales `acc` and `acc_tangent`, and then adds `acc * shift` to the latter.
    """
    p, row_max, acc_scale = step
    weighted, earlier = p * tangents, sums.row_sum * acc_scale
    row_sum = earlier + tl.sum(p, 1)
    mean = tl.fma(earlier, sums.mean, tl.sum(weighted, 1)) / tl.where(row_sum == 0.0, 1.0, row_sum)
    stays = (acc_scale == 1.0) & (row_sum <= sums.centered_sum * _GROWTH)
    center, centered_sum = tl.where(stays, sums.center, mean), tl.where(stays, sums.centered_sum, row_sum)
    shift, earlier_rounded = sums.center - center, sums.rounded_sum * acc_scale
    deviations, deviation = _rounded(tl.fma(p, (center * -1.0)[:, None], weighted), is_kept, DTYPE, cfg)
    weights, rounded_sum = _rounded(p, is_kept, DTYPE, cfg)
    deviation = tl.fma(sums.deviation, acc_scale, tl.fma(earlier_rounded, shift, deviation))
    sums = RowSums(row_max, row_sum, earlier_rounded + rounded_sum, mean, center, centered_sum, deviation)
    return weights, deviations, sums, shift


@triton.jit
def finish_tangents(sums: RowSums, sink: tl.tensor, sink_tangent: tl.tensor, scale: Scale, cfg: tl.constexpr) -> tuple:
    """Return each row's factor, its shift, its lse and the lse's tangent. Without a sink, both of its numbers are None.

    The output is `acc * factor`, and its tangent is `acc_tangent * factor + output * shift`.
    """
    factor, lse = finish(sums.row_max, sums.row_sum, sink, scale, cfg.explicit)
    of_keys, divisor = factor * sums.row_sum, tl.where(sums.rounded_sum == 0.0, 1.0, sums.rounded_sum)
    shift, lse_tangent = sums.deviation * -1.0 / divisor, sums.mean
    if sink is not None:
        pull = tl.where((lse == _NEG_INF) | (sink == _NEG_INF), 0.0, (1.0 - of_keys) * (sink_tangent - sums.mean))
        shift, lse_tangent = shift - pull, lse_tangent + pull
    return of_keys / divisor, shift, lse, lse_tangent
