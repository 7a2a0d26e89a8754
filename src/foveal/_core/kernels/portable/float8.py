"""Forward's products with float8 keys and values. They run in float16, whatever the query's dtype.

Two numbers reach float16 in one instruction, and bfloat16 in four. Powers of two keep the queries and the weights
within float16's range.

ldmatrix transposes only 16-bit elements, so aligned boxes are read as words of two channels. The even and the odd
channels are then two *planes* with a product each, and no thread needs another's numbers. Bytes are one plane.
"""

import triton
import triton.language as tl

from ..common.float8 import from_bytes, from_words
from .products import facing, over_channels, over_tokens

_WEIGHT_SCALE = tl.constexpr(2.0**15)  # So that many light keys beside a heavy one do not round to 0.


@triton.jit
def _planes(bits: tl.tensor, cfg: tl.constexpr) -> tuple:
    return from_words(bits, cfg.converts_float8) if cfg.planes == 2 else (from_bytes(bits, cfg.converts_float8),)


@triton.jit
def _power_of_two(biased: tl.tensor) -> tl.tensor:
    return (biased << 23).to(tl.float32, bitcast=True)


@triton.jit
def scaled_queries(parts: tl.tuple, cfg: tl.constexpr) -> tuple:
    """Return the parts' planes in float16, with each row's largest number below 2**15, and the factors that undo it."""
    largest = tl.max(tl.abs(parts[0].to(tl.float32)), 1)
    if len(parts) > 1:
        largest = tl.maximum(largest, tl.max(tl.abs(parts[1].to(tl.float32)), 1))
    exponent = tl.minimum(tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 15), 254)
    planes: tl.tuple = ()
    for which in tl.static_range(len(parts)):
        scaled = (parts[which].to(tl.float32) * _power_of_two(268 - exponent)[:, None]).to(tl.float16)
        if cfg.planes == 2:
            even, odd = scaled.reshape([cfg.rows, scaled.shape[1] // 2, 2]).split()
            planes = planes + (even, odd)
        else:
            planes = planes + (scaled,)
    return planes, _power_of_two(exponent - 14)


@triton.jit
def with_keys(queries: tl.tuple, keys: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    """Return `q·k`, from the result of `scaled_queries` and the bits of the keys' parts."""
    planes: tl.tuple = ()
    for which in tl.static_range(len(keys)):
        planes = planes + _planes(keys[which], cfg)
    return over_channels(queries[0], facing(planes, cfg), cfg) * queries[1][:, None]


@triton.jit
def empty_sums(cfg: tl.constexpr) -> tuple:
    zeros = tl.zeros([cfg.rows, cfg.value_width // cfg.planes], tl.float32)
    return (zeros, zeros) if cfg.planes == 2 else (zeros,)


@triton.jit
def with_values(
    sums: tl.tuple, acc_scale: tl.tensor, weights: tl.tensor, values: tl.tensor, cfg: tl.constexpr
) -> tuple:
    """Rescale each plane's sum, and add the weighted values, which come as bits."""
    half, planes = (weights * _WEIGHT_SCALE).to(tl.float16), _planes(values, cfg)
    result: tl.tuple = ()
    for which in tl.static_range(cfg.planes):
        result = result + (over_tokens(half, planes[which], sums[which] * acc_scale[:, None], cfg),)
    return result


@triton.jit
def joined(sums: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    """Return the weighted values of all channels, at their true size."""
    return (tl.interleave(sums[0], sums[1]) if cfg.planes == 2 else sums[0]) * (1 / _WEIGHT_SCALE)
