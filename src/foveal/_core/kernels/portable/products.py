"""Matrix products, which in float32 can run on the tensor cores without a loss of accuracy.

A float32 number is the exact sum of three bfloat16 *parts*. Of the nine products of two numbers' parts, three lie below
float32's last bit. The other six are added up from the smallest.
"""

import triton
import triton.language as tl


@triton.jit
def _leading_part(values: tl.tensor) -> tl.tensor:
    """Keep the first eight bits. Rounding them could overflow."""
    return (values.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _parts(values: tl.tensor, TRANSPOSES: tl.constexpr) -> tuple:
    high = _leading_part(values)
    middle = _leading_part(values - high)
    parts = high.to(tl.bfloat16), middle.to(tl.bfloat16), (values - high - middle).to(tl.bfloat16)
    return (parts[0].T, parts[1].T, parts[2].T) if TRANSPOSES else parts


@triton.jit
def _by_parts(left: tl.tuple, right: tl.tuple, SWAPS: tl.constexpr) -> tl.tensor:
    """Multiply two matrices of parts. With `SWAPS` the result has the bits of the transposed product without it."""
    FIRST: tl.constexpr = 1 if SWAPS else 0
    small = tl.dot(left[2 * FIRST], right[2 - 2 * FIRST])
    small = tl.dot(left[2 - 2 * FIRST], right[2 * FIRST], small)
    small = tl.dot(left[1], right[1], small)
    small = tl.dot(left[FIRST], right[1 - FIRST], small)
    small = tl.dot(left[1 - FIRST], right[FIRST], small)
    return tl.dot(left[0], right[0], tl.where(small == small, small, 0.0))  # The lesser parts of an infinity are NaN.


@triton.jit
def over_channels(rows: tl.tensor, columns: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Return `rows @ columns.T`. A pair's result has the same bits whether keys or queries are the rows."""
    if cfg.precision == "parts":
        result = _by_parts(_parts(rows, False), _parts(columns, True), cfg.rows_are_keys)
    else:
        result = tl.dot(rows, columns.T, input_precision=cfg.precision)
    return result


@triton.jit
def over_tokens(weights: tl.tensor, columns: tl.tensor, sums: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Return `sums + weights @ columns`."""
    if cfg.precision == "parts":  # Tensor cores round towards zero, which would add up over a long sum.
        result = sums + _by_parts(_parts(weights, False), _parts(columns, False), False)
    else:
        result = tl.dot(weights, columns, sums, input_precision=cfg.precision)
    return result
