"""The online softmax with weights in e4m3, in a warpgroup's layout.

A row's weights in a box are relative to its largest logit *in that box*, so that a long tail of light keys keeps its
bits beside one heavy key. Each box's product with the values is then scaled and added up in float32, since the tensor
cores' own sum of 8-bit floats keeps too few bits. All logits here are in base 2.
"""

import math
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..channels import per_row
from ..masks import product_layout
from ..ptx import any_above

_NEG_INF = gl.constexpr(-math.inf)
_TOP_BITS = gl.constexpr(120 - 0.44)
"""An e4m3 number's bits are nearly 8·log2 of it, so weights need no exponential. The largest gets the bits 120. The
others come out 4% too large on average, which the fraction makes up for."""
_TOP_LOG = gl.constexpr(8.0)  # Of the number with those bits.
_ULP = gl.constexpr(2.0**-24)  # A float16 below 2**-14 holds its multiple of this as its bits.
_LEAST_RATE, _MOST_RATE = gl.constexpr(2.0**-80), gl.constexpr(4.0)
"""Below the first, a hidden score might not stay -inf. Above the second, rounding could overflow the largest weight."""
_HEADROOM = gl.constexpr(16.0)  # How far a logit may rise above a row's base.
_TO_BITS = gl.constexpr(
    "{ .reg .b32 a, b; cvt.rn.relu.f16x2.f32 a, $2, $1; cvt.rn.relu.f16x2.f32 b, $4, $3; prmt.b32 $0, a, b, 0x6420; }"
)


class Weights(NamedTuple):
    """Of one box."""

    packed: gl.tensor
    """Four to an int32, the form in which to carry them round a loop."""
    top: gl.tensor
    """Each row's largest logit."""
    value_scale: gl.tensor


class Sums(NamedTuple):
    """Over the boxes so far, with weights relative to `base`."""

    acc: gl.tensor
    totals: gl.tensor
    """`[rows, 4]`: each thread of a row has the sum of its weights."""
    base: gl.tensor


@gluon.constexpr_function
def byte_layout(columns: int) -> gl.NVMMADistributedLayout:
    """Return the register layout of a `[64, columns]` product of 8-bit operands."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32])


@gluon.jit
def as_scores(products: gl.tensor) -> gl.tensor:
    """View integer products in the layout that masks take. It moves nothing."""
    return gl.convert_layout(products, product_layout(products.shape[1]), assert_trivial=True)


@gluon.jit
def _packed_bits(scores: gl.tensor, tops: gl.tensor, rates: gl.tensor) -> gl.tensor:
    """Return the weights in the order of the quantised values' columns."""
    slopes = gl.minimum(gl.maximum(rates, _LEAST_RATE), _MOST_RATE) * (8 * _ULP)
    bits = gl.fma(scores, slopes[:, None], gl.fma(tops, slopes * -1.0, _TOP_BITS * _ULP)[:, None])
    even, odd = gl.split(bits.reshape([64, scores.shape[1] // 16, 2, 4, 2]).permute((0, 1, 3, 2, 4)))
    first, third = gl.split(even)
    second, fourth = gl.split(odd)
    return gl.inline_asm_elementwise(_TO_BITS, "=r,f,f,f,f", [first, second, third, fourth], gl.int32, True, 1)


@gluon.jit
def weigh_all(products: gl.tensor, rates: gl.tensor, value_scale: gl.tensor) -> Weights:
    """Return the weights of a box without a mask. `rates` turn each row's integer products into logits."""
    tops = gl.max(products, 1).to(gl.float32)
    return Weights(_packed_bits(products.to(gl.float32), tops, rates), tops * rates, value_scale + gl.zeros_like(tops))


@gluon.jit
def weigh_some(scores: gl.tensor, rates: gl.tensor, value_scale: gl.tensor) -> Weights:
    """Do as `weigh_all` for products in float32, with -inf where hidden.

    A row that sees none of the box ignores its scales, which may be NaN or another sequence's.
    """
    tops = gl.max(scores, 1)
    sees = tops != _NEG_INF
    packed = _packed_bits(scores, gl.where(sees, tops, 0.0), rates)
    return Weights(packed, gl.where(sees, tops * rates, _NEG_INF), gl.where(sees, value_scale, 0.0))


@gluon.jit
def as_operand(packed: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """View packed weights as the left operand of a product with this many columns. It costs no instruction."""
    pairs = gl.join(packed, packed)
    words = gl.join(pairs, pairs).reshape([64, packed.shape[1] * 16])
    words = gl.convert_layout(words, gl.DotOperandLayout(0, byte_layout(COLUMNS), 4), assert_trivial=True)
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [words], gl.float8e4nv, True, 4)


@gluon.jit
def _of_threads(thin: gl.tensor) -> gl.tensor:
    """Keep one column for each thread, of a product whose eight columns are equal."""
    return gl.split(thin.reshape([64, 4, 2]))[0]


@gluon.jit
def no_sums(like: gl.tensor, WIDTH: gl.constexpr) -> Sums:
    totals = _of_threads(gl.zeros([64, 8], gl.float32, byte_layout(8)))
    return Sums(gl.zeros([64, WIDTH], gl.float32, byte_layout(WIDTH)), totals, gl.full_like(like, _NEG_INF))


@gluon.jit
def rebased(sums: Sums, top: gl.tensor) -> Sums:
    """Move the base of the rows whose `top` is far above it. Other rows keep every bit."""
    acc, totals, base = sums
    if any_above(per_row(top, totals), per_row(base + _HEADROOM, totals)):
        rises = top > base + _HEADROOM
        shrink = gl.where(rises, gl.exp2(base - top), 1.0)
        acc, totals, base = acc * per_row(shrink, acc), totals * per_row(shrink, totals), gl.where(rises, top, base)
    return Sums(acc, totals, base)


@gluon.jit
def factors_of(weights: Weights, base: gl.tensor) -> tuple:
    """Return what `with_box` multiplies a box's products with: those with the values, and those with ones."""
    share = gl.where(weights.top == _NEG_INF, 0.0, gl.exp2(weights.top - base - _TOP_LOG))
    return share * weights.value_scale, share


@gluon.jit
def with_box(sums: Sums, pv: gl.tensor, thin: gl.tensor, factors: gl.tuple) -> Sums:
    """Add a box's products of its weights with its values, and with ones."""
    acc = gl.fma(pv, per_row(factors[0], pv), sums.acc)
    return Sums(acc, gl.fma(_of_threads(thin), per_row(factors[1], sums.totals), sums.totals), sums.base)
