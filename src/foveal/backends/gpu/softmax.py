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
_MODEST = tl.constexpr(256.0)  # Up to here, rounding an exponent changes no probability by more than 2**-17 of itself.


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


def scale_argument(scale: float, is_folded: bool) -> Scale:
    rate = scale * math.log2(math.e)
    if not is_folded:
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
def folding_error(peak: tl.tensor, scale: tl.tuple) -> tl.tensor:
    """Return the base-2 log of the peak's own weight in the folded form, which would be 0 but for rounding."""
    rate = folded_rate(peak, scale)
    return tl.fma(peak, rate, peak * rate * -1.0)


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
    else:
        rate = folded_rate(new_peak, scale)
        weights = tl.exp2(tl.fma(scores, rate[:, None], (base * rate * -1.0)[:, None]))
    return weights, new_peak, rescaling(peak, new_peak, scale, EXPLICIT)


@triton.jit
def rescaling(peak: tl.tensor, new_peak: tl.tensor, scale: tl.tuple, EXPLICIT: tl.constexpr) -> tl.tensor:
    """Return the factor that turns weights under `peak` into weights under `new_peak`."""
    base = tl.where(new_peak == _NOTHING, 0.0, new_peak)
    if EXPLICIT:
        factor = tl.exp2((peak - base) * LOG2_E)
    else:
        rate = folded_rate(new_peak, scale)
        factor = tl.exp2(peak * rate - base * rate)
    return factor


@triton.jit
def finish(peak: tl.tensor, total: tl.tensor, sink: tl.tensor, scale: tl.tuple, EXPLICIT: tl.constexpr) -> tuple:
    """Return the factor of each row's sums, and its lse: 0 and -inf for a row that saw nothing."""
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
    return tl.where(blind, 0.0, share / total), base + tl.log(total)


@triton.jit
def score_scale(scale: tl.tuple, EXPLICIT: tl.constexpr) -> tl.tensor:
    """As `Problem.score_scale`."""
    return 1.0 if EXPLICIT else scale.factor


@triton.jit
def _bounded(x: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, -_LARGEST), _LARGEST)


@triton.jit
def row_stats(peak: tl.tensor, total: tl.tensor, sink: tl.tensor, scale: tl.tuple, EXPLICIT: tl.constexpr) -> tuple:
    """Return the two numbers of `Outputs.row_stats`, from the arguments of `finish`."""
    blind = total == 0.0
    row_max, log_sum = tl.where(blind, 0.0, peak), tl.log(tl.where(blind, 1.0, total))
    if not EXPLICIT:
        log_sum -= folding_error(row_max, scale) * _LN_2
    if sink is not None:
        unit = score_scale(scale, EXPLICIT)
        top = tl.maximum(peak, _bounded(_bounded(sink) / unit))  # Finite, also when times the unit.
        of_keys, of_sink = (peak - top) * unit + log_sum, sink - top * unit
        blind &= sink == _NOTHING
        larger = tl.where(blind, 0.0, tl.maximum(of_keys, of_sink))
        row_max = tl.where(blind, 0.0, top)
        log_sum = larger + tl.log(tl.where(blind, 1.0, tl.exp(of_keys - larger) + tl.exp(of_sink - larger)))
    return row_max, log_sum


@triton.jit
def exponent_terms(
    row_max: tl.tensor, log_sum: tl.tensor, scale: tl.tuple, EXPLICIT: tl.constexpr, may_join: tl.tensor
) -> tuple:
    """Turn a row's statistics into the maximum and the offset that `exponents` takes.

    Where it may, a modest maximum joins the offset and leaves 0, so that kernels can skip subtracting it. The offset is
    finite even if the row's only logit is a sink of `finfo.min`.
    """
    offset = tl.minimum(log_sum * -LOG2_E, _LARGEST, tl.PropagateNan.ALL)
    rate = LOG2_E if EXPLICIT else scale.rate
    is_modest = (tl.abs(row_max) * rate < _MODEST) & may_join
    return tl.where(is_modest, 0.0, row_max), tl.where(is_modest, tl.fma(row_max * -1.0, rate, offset), offset)


@triton.jit
def exponents(
    scores: tl.tensor, row_max: tl.tensor, offset: tl.tensor, scale: tl.tuple, EXPLICIT: tl.constexpr
) -> tl.tensor:
    """Return the base-2 logs of the probabilities, for backward. `row_max` may be None where it is known to be 0."""
    if row_max is not None:
        scores -= row_max
    return tl.fma(scores, LOG2_E if EXPLICIT else scale.rate, offset)
