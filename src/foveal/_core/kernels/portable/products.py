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
def _unchained(product: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Return `product` through a branch that is never taken, and which LLVM removes.

    Triton lays all warps along the rows of a product that it sees feeding another. With 64 rows, two warpgroups would
    then both compute all of it. It does not look through a branch, and so gives each one half of the columns.
    """
    if cfg.splits_columns:  # noqa: SIM102
        if tl.program_id(0) < 0:
            product += 1.0
    return product


@triton.jit
def _by_parts(left: tl.tuple, right: tl.tuple, cfg: tl.constexpr, SWAPS: tl.constexpr) -> tl.tensor:
    """Multiply two matrices of parts. With `SWAPS` the result has the bits of the transposed product without it."""
    FIRST: tl.constexpr = 1 if SWAPS else 0
    small = _unchained(tl.dot(left[2 * FIRST], right[2 - 2 * FIRST]), cfg)
    small = _unchained(tl.dot(left[2 - 2 * FIRST], right[2 * FIRST], small), cfg)
    small = _unchained(tl.dot(left[1], right[1], small), cfg)
    small = _unchained(tl.dot(left[FIRST], right[1 - FIRST], small), cfg)
    small = _unchained(tl.dot(left[1 - FIRST], right[FIRST], small), cfg)
    # The lesser parts of an infinity are NaN.
    return _unchained(tl.dot(left[0], right[0], tl.where(small == small, small, 0.0)), cfg)


@triton.jit
def facing(columns: tl.tuple, cfg: tl.constexpr) -> tuple:
    """Return the parts of a box's columns as `over_channels` takes them.

    If a step `loads_first`, they are transposed here. Within its branch that would cost a further buffer.
    """
    result: tl.tuple = ()
    for which in tl.static_range(len(columns)):
        result = result + (columns[which].T if cfg.loads_first else columns[which],)
    return result


@triton.jit
def over_channels(rows: tl.tuple, columns: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    """Return `rows @ columns.T`, summed over their parts. `columns` come from `facing`.

    A pair's result has the same bits whether keys or queries are the rows.
    """
    if cfg.precision == "parts":
        result = _by_parts(_parts(rows[0], False), _parts(columns[0], True), cfg, cfg.rows_are_keys)
    else:
        result = None
        for which in tl.static_range(len(rows)):
            transposed = columns[which] if cfg.loads_first else columns[which].T
            result = _unchained(tl.dot(rows[which], transposed, result, input_precision=cfg.precision), cfg)
    return result


@triton.jit
def over_tokens(weights: tl.tensor, columns: tl.tensor, sums: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Return `sums + weights @ columns`."""
    if cfg.precision == "parts":  # Tensor cores round towards zero, which would add up over a long sum.
        result = sums + _by_parts(_parts(weights, False), _parts(columns, False), cfg, False)
    else:
        result = tl.dot(weights, columns, sums, input_precision=cfg.precision)
    return result
