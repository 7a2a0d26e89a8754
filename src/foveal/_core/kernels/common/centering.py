"""Keeping the keys' mean out of the query's gradient. These functions inline into Triton and Gluon kernels alike.

A kernel whose rows are queries sums each row of dS as it was rounded. By as much as that misses the exact sum, which
the statistics hold, it has added the mean to the gradient, and it takes that out again. `hopper`'s single pass has
keys as rows, and subtracts the mean from them instead.
"""

import triton
import triton.language as tl

from .block_schedule import dot3, is_inside
from .key_means import VECTOR, KeyMeans, mean_start
from .softmax import Scale


@triton.jit
def load_means(
    means: KeyMeans, ids: tl.tensor, batch_head: tl.tuple, rows: tl.tuple, dims: tl.tensor, cfg: tl.constexpr
) -> tl.tensor:
    """Return the means for a box of rows, `[rows or 1, dims]`.

    `ids` numbers their side's sequences, `batch_head` has the query's head, and `rows` are an origin, offsets and an
    extent.
    """
    origin, offsets, extent = rows
    if cfg.has_rule:
        steps = (extent[1] * extent[2], extent[2], 1)
        is_numbered = is_inside(origin, offsets, extent) & (means.sequences > 1)
        sequence = tl.load(ids + (dot3(origin, steps) + dot3(offsets, steps)), is_numbered, 0)
        sequence = tl.minimum(tl.maximum(sequence, 0), means.sequences - 1)[:, None]
    else:
        sequence = 0
    at = mean_start(means, batch_head[0], sequence, batch_head[1] // means.group)
    return tl.load(at + dims[None, :], dims[None, :] < means.vectors * VECTOR, 0.0)


@triton.jit
def no_ds_sums(zeros: tl.tensor, cfg: tl.constexpr) -> tuple:
    return (zeros, zeros, zeros) if cfg.has_slope else (zeros,)


@triton.jit
def add_ds_sums(
    sums: tl.tuple, rounded: tl.tensor, weights: tl.tensor, factors: tl.tensor, grads: tl.tensor, cfg: tl.constexpr
) -> tuple:
    """Add a box to the rows' sums. `rounded` is `factors * grads` rounded to half precision, in float32.

    `factors` are the probabilities `weights`, times the slope of any softcap or `score_mod`. The exact sum is then
    not known beforehand, so the errors of the rounding and of the delta are measured apart.
    """
    if cfg.has_slope:
        rounding = tl.sum(rounded - factors * grads, 1)
        result = (sums[0] + rounding, sums[1] + tl.sum(weights * grads, 1), sums[2] + tl.sum(factors, 1))
    else:
        result = (sums[0] + tl.sum(rounded, 1),)
    return result


@triton.jit
def ds_error(sums: tl.tuple, exact_sum: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Return by how much each row of the rounded dS sums to more than it should."""
    return tl.fma(sums[1] - exact_sum, sums[2], sums[0]) if cfg.has_slope else sums[0] - exact_sum


@triton.jit
def without_mean(dq: tl.tensor, error: tl.tensor, means: tl.tensor) -> tl.tensor:
    """Take out of `dq` what that error has added of the mean."""
    return tl.fma((error * -1.0)[:, None], means.to(tl.float32), dq)


@triton.jit
def typical_square(row_max: tl.tensor, scale: Scale, EXPLICIT: tl.constexpr) -> tl.tensor:
    """Return the square of a softcap's tanh at a row's maximum. 1 less this is a typical slope of the row."""
    if EXPLICIT:  # A bias can take the maximum past the cap.
        row_max = tl.minimum(tl.abs(row_max) * (1.0 / scale.factor), 1.0)
    return row_max * row_max
