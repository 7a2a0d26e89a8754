"""Scaling and the running softmax. These functions inline into Triton and Gluon kernels alike.

Scores take one of two forms, chosen at compile time:

* Folded: scores stay raw products, and the scale joins the exponent's FMA. It needs a positive scale.
* Explicit: scores become logits first, rounded alike in forward and backward. It costs two more instructions a pair,
  takes any scale and biases, and keeps float32 gradients as exact as PyTorch's.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
_LN_2 = tl.constexpr(math.log(2))
_LARGEST = tl.constexpr(3.4e38)
_NOTHING = tl.constexpr(-math.inf)


class Scale(NamedTuple):
    factor: float
    rate: float
    """`factor` in base 2."""
    limit: float
    coarse_rate: float
    """The rate of rows whose peak is beyond `limit`: a power of two.

    The folded form computes `score * rate - round(peak * rate)`. That rounding is common to a row and cancels, but
    past 2**24 it grows until the exponential overflows. Neighbouring float32 scores are then over a unit of the
    exponent apart, so the exact rate no longer matters, and a power of two leaves nothing to round.
    """


def can_fold(scale: float) -> bool:
    return 1e-20 < scale < 1e20


def scale_argument(scale: float) -> Scale:
    rate = scale * math.log2(math.e)
    if not can_fold(scale):
        return Scale(scale, rate, 0.0, 0.0)
    return Scale(scale, rate, 2.0**24 / rate, 2.0 ** (math.frexp(scale)[1] - 1))


@triton.jit
def score(products: tl.tensor, bias: tl.tensor, scale: tl.tuple, EXPLICIT: tl.constexpr) -> tl.tensor:
    """Comes before the mask. `bias` may be None; in the folded form it holds only 0 and -inf."""
    if bias is None:
        scores = products * scale.factor if EXPLICIT else products
    else:
        scores = tl.fma(products, scale.factor, bias) if EXPLICIT else products + bias
    return scores


@triton.jit
def folded_rate(peak: tl.tensor, scale: tl.tuple) -> tl.tensor:
    return tl.where(tl.abs(peak) < scale.limit, scale.rate, scale.coarse_rate)


@triton.jit
def advance(scores: tl.tensor, peak: tl.tensor, scale: tl.tuple, EXPLICIT: tl.constexpr) -> tuple:
    """A box's weights, the rows' new peaks, and the factor by which everything summed so far shrinks."""
    return advance_to(scores, peak, tl.maximum(peak, tl.max(scores, 1)), scale, EXPLICIT)


@triton.jit
def advance_to(
    scores: tl.tensor, peak: tl.tensor, new_peak: tl.tensor, scale: tl.tuple, EXPLICIT: tl.constexpr
) -> tuple:
    """A finite peak that stays has the factor 1 exactly, as long as the compiler fuses no operations."""
    base = tl.where(new_peak == _NOTHING, 0.0, new_peak)
    if EXPLICIT:
        weights = tl.exp2((scores - base[:, None]) * LOG2_E)
        shrink = tl.exp2((peak - base) * LOG2_E)
    else:
        rate = folded_rate(new_peak, scale)
        shift = base * rate
        weights = tl.exp2(tl.fma(scores, rate[:, None], (shift * -1.0)[:, None]))
        shrink = tl.exp2(peak * rate - shift)
    return weights, new_peak, shrink


@triton.jit
def finish(peak: tl.tensor, total: tl.tensor, sink: tl.tensor, scale: tl.tuple, EXPLICIT: tl.constexpr) -> tuple:
    """The factor of each row's sums, its lse and its normaliser: 0, -inf and 1 for a row that saw nothing."""
    if EXPLICIT:
        base = peak
    else:
        base = tl.where(tl.abs(peak) < scale.limit, peak * scale.rate * _LN_2, peak * scale.factor)
    share = 1.0
    if sink is not None:
        top = tl.maximum(base, sink)
        finite = tl.where(top == _NOTHING, 0.0, top)
        share = tl.exp(base - finite)
        base, total = top, tl.fma(total, share, tl.exp(sink - finite))
    blind = total == 0.0
    total = tl.where(blind, 1.0, total)
    lse = base + tl.log(total)
    rounded_total = tl.exp(tl.where(blind, 0.0, lse) - tl.where(blind, 0.0, base))
    return tl.where(blind, 0.0, share / total), lse, rounded_total / total


@triton.jit
def exponent_offset(lse: tl.tensor, EXPLICIT: tl.constexpr) -> tl.tensor:
    """What `exponents` takes for a row. It is finite even if the row's only logit is a sink of `finfo.min`."""
    return lse * -1.0 if EXPLICIT else tl.minimum(lse * -LOG2_E, _LARGEST, tl.PropagateNan.ALL)


@triton.jit
def exponents(
    scores: tl.tensor, offsets: tl.tensor, rest: tl.tensor, scale: tl.tuple, EXPLICIT: tl.constexpr
) -> tl.tensor:
    """The base-2 logs of the probabilities, for backward. If the mask comes after, both forms take any scale.

    `rest` is None, or in the explicit form the base-2 log of the normaliser.
    """
    if not EXPLICIT:
        result = tl.fma(scores, scale.rate, offsets)
    elif rest is None:
        result = (scores + offsets) * LOG2_E
    else:
        result = tl.fma(scores + offsets, LOG2_E, rest)
    return result
