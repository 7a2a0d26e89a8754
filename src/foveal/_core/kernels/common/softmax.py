"""Scaling and the online softmax. These functions inline into Triton and Gluon kernels alike.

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
PARTIALS = tl.constexpr(8)
_LN_2 = tl.constexpr(math.log(2))
_LARGEST = tl.constexpr(3.4e38)
_NEG_INF = tl.constexpr(-math.inf)
_MODEST = tl.constexpr(256.0)  # Up to here, rounding an exponent changes no probability by more than 2**-17 of itself.


class Scale(NamedTuple):
    factor: float
    rate: float
    """`factor` in base 2."""
    limit: float
    coarse_rate: float
    """The rate of rows whose maximum is beyond `limit`: a power of two.

    The folded form computes `score * rate - round(row_max * rate)`. That rounding is common to a row and cancels, but
    past 2**24 it grows until the exponential overflows. Neighbouring float32 scores are then over a unit of the
    exponent apart, so the exact rate no longer matters, and a power of two leaves nothing to round.
    """


def scale_argument(scale: float, is_folded: bool) -> Scale:
    rate = scale * math.log2(math.e)
    if not is_folded:
        return Scale(scale, rate, 0.0, 0.0)
    return Scale(scale, rate, 2.0**24 / rate, 2.0 ** (math.frexp(scale)[1] - 1))


@triton.jit
def score(qk: tl.tensor, bias: tl.tensor, scale: tl.tuple, EXPLICIT: tl.constexpr) -> tl.tensor:
    """Turn `qk` into scores, before the mask. `bias` may be None; in the folded form it holds only 0 and -inf."""
    if bias is None:
        scores = qk * scale.factor if EXPLICIT else qk
    else:
        scores = tl.fma(qk, scale.factor, bias) if EXPLICIT else qk + bias
    return scores


@triton.jit
def folded_rate(row_max: tl.tensor, scale: tl.tuple) -> tl.tensor:
    return tl.where(tl.abs(row_max) < scale.limit, scale.rate, scale.coarse_rate)


@triton.jit
def folding_error(row_max: tl.tensor, scale: tl.tuple) -> tl.tensor:
    """Return the base-2 log of the maximum's own weight in the folded form, which would be 0 but for rounding."""
    rate = folded_rate(row_max, scale)
    return tl.fma(row_max, rate, row_max * rate * -1.0)


@triton.jit
def online_softmax_step(scores: tl.tensor, row_max: tl.tensor, scale: tl.tuple, EXPLICIT: tl.constexpr) -> tuple:
    """Return `(p, new_max, acc_scale)` for a box. The caller rescales `acc` and `row_sum`."""
    return online_softmax_step_to(scores, row_max, tl.maximum(row_max, tl.max(scores, 1)), scale, EXPLICIT)


@triton.jit
def online_softmax_step_to(
    scores: tl.tensor, row_max: tl.tensor, new_max: tl.tensor, scale: tl.tuple, EXPLICIT: tl.constexpr
) -> tuple:
    """Return `(p, new_max, acc_scale)` for a given `new_max`.

    It needs `enable_fp_fusion=False`, so that `acc_scale` is exactly 1 where a finite maximum stays.
    """
    base = tl.where(new_max == _NEG_INF, 0.0, new_max)
    if EXPLICIT:
        p = tl.exp2((scores - base[:, None]) * LOG2_E)
    else:
        rate = folded_rate(new_max, scale)
        p = tl.exp2(tl.fma(scores, rate[:, None], (base * rate * -1.0)[:, None]))
    return p, new_max, rescaling(row_max, new_max, scale, EXPLICIT)


@triton.jit
def rescaling(row_max: tl.tensor, new_max: tl.tensor, scale: tl.tuple, EXPLICIT: tl.constexpr) -> tl.tensor:
    """Return the factor that turns weights under `row_max` into weights under `new_max`."""
    base = tl.where(new_max == _NEG_INF, 0.0, new_max)
    if EXPLICIT:
        factor = tl.exp2((row_max - base) * LOG2_E)
    else:
        rate = folded_rate(new_max, scale)
        factor = tl.exp2(row_max * rate - base * rate)
    return factor


@triton.jit
def finish(row_max: tl.tensor, row_sum: tl.tensor, sink: tl.tensor, scale: tl.tuple, EXPLICIT: tl.constexpr) -> tuple:
    """Return the factor that normalises each row of `acc`, and its lse: 0 and -inf for a fully masked row."""
    if EXPLICIT:
        base = row_max
    else:
        base = tl.where(tl.abs(row_max) < scale.limit, row_max * scale.rate * _LN_2, row_max * scale.factor)
    share = 1.0
    if sink is not None:
        top = tl.maximum(base, sink)
        finite = tl.where(top == _NEG_INF, 0.0, top)
        share = tl.exp(base - finite)
        base, row_sum = top, tl.fma(row_sum, share, tl.exp(sink - finite))
    fully_masked = row_sum == 0.0
    row_sum = tl.where(fully_masked, 1.0, row_sum)
    return tl.where(fully_masked, 0.0, share / row_sum), base + tl.log(row_sum)


@triton.jit
def score_scale(scale: tl.tuple, EXPLICIT: tl.constexpr) -> tl.tensor:
    """Return the factor that turns scores into logits, as `Problem.score_scale` does."""
    return 1.0 if EXPLICIT else scale.factor


@triton.jit
def _bounded(x: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, -_LARGEST), _LARGEST)


@triton.jit
def row_stats(
    row_max: tl.tensor, row_sum: tl.tensor, sink: tl.tensor, scale: tl.tuple, EXPLICIT: tl.constexpr
) -> tuple:
    """Return the two numbers of `Outputs.row_stats`, from the arguments of `finish`."""
    fully_masked = row_sum == 0.0
    saved_max, log_sum = tl.where(fully_masked, 0.0, row_max), tl.log(tl.where(fully_masked, 1.0, row_sum))
    if not EXPLICIT:
        log_sum -= folding_error(saved_max, scale) * _LN_2
    if sink is not None:
        unit = score_scale(scale, EXPLICIT)
        top = tl.maximum(row_max, _bounded(_bounded(sink) / unit))  # Finite, also when times the unit.
        of_keys, of_sink = (row_max - top) * unit + log_sum, sink - top * unit
        fully_masked &= sink == _NEG_INF
        larger = tl.where(fully_masked, 0.0, tl.maximum(of_keys, of_sink))
        saved_max = tl.where(fully_masked, 0.0, top)
        log_sum = larger + tl.log(tl.where(fully_masked, 1.0, tl.exp(of_keys - larger) + tl.exp(of_sink - larger)))
    return saved_max, log_sum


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


@triton.jit
def partial_row_sums(values: tl.tensor) -> tl.tensor:
    """Sum each row into `PARTIALS` columns, as far as a thread holds a product's result. It needs no shuffle."""
    return tl.sum(values.reshape([values.shape[0], values.shape[1] // PARTIALS, PARTIALS]), 1)
