"""Measuring each query's sum of dS in the single pass, where a softcap's slope keeps it from being known beforehand.

With `dL` the gradient of a capped logit, `dS = dL * slope`. Its sum is that of `dL * (slope - typical)`, which is
measured, plus `typical` times that of `dL`, which is known. With `typical` near the row's slopes, rounding and an error
in the delta nearly drop out of the measured part, so half precision is enough for it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .ptx import pack


@gluon.constexpr_function
def _for_dtype(assembly: str, half: gl.dtype) -> str:
    return assembly.replace("HALVES", "bf16x2" if half.is_bf16() else "f16x2")


_SPLIT = gl.constexpr("mul.rn.HALVES $1, $2, $3; fma.rn.HALVES $0, $2, $4, $1;")
_ADD = gl.constexpr("add.rn.HALVES $0, $1, $2;")
_EXCHANGE = gl.constexpr(
    """{
    .reg .b32 lane, sent, kept; .reg .pred upper;
    mov.u32 lane, %laneid; and.b32 lane, lane, $3; setp.ne.u32 upper, lane, 0;
    selp.b32 sent, $1, $2, upper; selp.b32 kept, $2, $1, upper;
    shfl.sync.bfly.b32 sent, sent, $3, 31, -1;
    add.rn.HALVES $0, kept, sent;
}"""
)
"""Of two lanes, the lower adds up both first values, and the upper both second ones."""


@gluon.jit
def through_slopes(logit_grads: gl.tensor, deviations: gl.tensor, typical: gl.tensor, HALF: gl.constexpr) -> tuple:
    """Return dS and the part of it that is measured. They and the slopes' `deviations` from `typical` are packed."""
    arguments = [pack(logit_grads, HALF), deviations, pack(typical.broadcast_to(logit_grads.shape), HALF)]
    return gl.inline_asm_elementwise(_for_dtype(_SPLIT, HALF), "=r,=&r,r,r,r", arguments, (gl.int32, gl.int32), True, 1)


@gluon.jit
def _halve(pairs: gl.tensor, LANES: gl.constexpr, HALF: gl.constexpr) -> gl.tensor:
    """Add up lanes that lie `LANES` apart, each of which keeps half of the columns.

    `pairs` are `[warps, lanes of a column, columns]`.
    """
    first, second = gl.split(pairs.reshape([4, 8, 2, pairs.shape[2] // 2]).permute((0, 1, 3, 2)))
    return gl.inline_asm_elementwise(
        _for_dtype(_EXCHANGE, HALF), "=r,r,r,r", [first, second, LANES], gl.int32, False, 1
    )


@gluon.jit
def column_sums(pairs: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    """Sum a packed `[64, 64]` product over each warp's rows. Return `[warps, 64]` in float32, two to a thread."""
    upper, lower = gl.split(pairs.reshape([4, 2, 8, 32]).permute((0, 2, 3, 1)))
    sums = gl.inline_asm_elementwise(_for_dtype(_ADD, HALF), "=r,r,r", [upper, lower], gl.int32, True, 1)
    sums = _halve(_halve(_halve(sums, 16, HALF), 8, HALF), 4, HALF).reshape([4, 32])
    return gl.join(sums.to(gl.int16), (sums >> 16).to(gl.int16)).to(HALF, bitcast=True).to(gl.float32).reshape([4, 64])
