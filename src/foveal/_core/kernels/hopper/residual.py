"""Storing an output's residual straight from a product's registers, as shared memory has no room for it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.saving import residual_bits

_TRANSPOSE = gl.constexpr(
    """{
    .reg .b32 a, b, low, high, lane, sent, got, kept, order;
    .reg .pred upper, odd;
    prmt.b32 a, $1, $2, 0x62; prmt.b32 b, $3, $4, 0x62; prmt.b32 low, a, b, 0x5410;
    prmt.b32 a, $5, $6, 0x62; prmt.b32 b, $7, $8, 0x62; prmt.b32 high, a, b, 0x5410;
    and.b32 lane, $9, 2; setp.ne.u32 upper, lane, 0;
    and.b32 lane, $9, 1; setp.ne.u32 odd, lane, 0;
    selp.b32 sent, low, high, upper;
    shfl.sync.bfly.b32 got, sent, 2, 31, -1;
    selp.b32 a, got, low, upper; selp.b32 b, high, got, upper;
    selp.b32 order, 0x7632, 0x5410, odd; prmt.b32 kept, a, b, order;
    selp.b32 order, 0x5410, 0x7632, odd; prmt.b32 sent, a, b, order;
    shfl.sync.bfly.b32 got, sent, 1, 31, -1;
    selp.b32 order, 0x1054, 0x5410, odd; prmt.b32 low, kept, got, order;
    selp.b32 order, 0x3276, 0x7632, odd; prmt.b32 high, kept, got, order;
    mov.b64 $0, {low, high};
}"""
)
"""Each of a row's four threads has two channels of four groups of eight, and ends with one whole group."""


@gluon.jit
def store_residual(
    residual: gl.tensor,
    precise: gl.tensor,
    rows: gl.tensor,
    vectors: gl.tensor,
    HALF: gl.constexpr,
    FIRST: gl.constexpr = 0,
) -> None:
    """Store the residual of the float32 output `precise`, whose channels start at `FIRST`.

    `rows` are places in the lse, or -1 for padding. A row has `vectors` groups of eight channels.
    """
    ROWS: gl.constexpr = precise.shape[0]
    SPANS: gl.constexpr = precise.shape[1] // 32
    bits = residual_bits(precise, HALF).reshape([ROWS, SPANS, 2, 2, 4, 2]).permute((0, 1, 4, 5, 3, 2))
    lower, upper = gl.split(bits)
    first, second, third, fourth = gl.split(lower) + gl.split(upper)
    pairs = gl.split(first) + gl.split(second) + gl.split(third) + gl.split(fourth)
    LAYOUT: gl.constexpr = pairs[0].type.layout
    thread = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    span = gl.arange(0, SPANS, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    arguments = [pairs[0], pairs[1], pairs[2], pairs[3], pairs[4], pairs[5], pairs[6], pairs[7], thread]
    words = gl.inline_asm_elementwise(_TRANSPOSE, "=l,r,r,r,r,r,r,r,r,r", arguments, gl.int64, is_pure=False, pack=1)
    rows = gl.convert_layout(rows, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)), assert_trivial=True)
    rows, vector = rows.to(gl.int64)[:, None][:, :, None], FIRST // 8 + 4 * span + thread
    gl.store(residual.to(gl.pointer_type(gl.int64)) + rows * vectors + vector, words, (rows >= 0) & (vector < vectors))
