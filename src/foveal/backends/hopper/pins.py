"""Keeping the compiler from moving work to where it costs registers or overlap."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def pinned(values: gl.tensor) -> gl.tensor:
    """`values` itself, complete by this point, and unknown to the optimiser after it. It costs no instruction."""
    PACK: gl.constexpr = 32 // values.dtype.primitive_bitwidth
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], values.dtype, is_pure=False, pack=PACK)


@gluon.jit
def pack(values: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    """Round neighbouring columns into one int32 each, the form in which to carry them round a loop.

    Carried as halves, they would be split and repacked every step. Carried as float32, they take twice the registers.
    """
    even, odd = gl.split(values.reshape([values.shape[0], values.shape[1] // 2, 2]))
    ASSEMBLY: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if HALF.is_bf16() else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(ASSEMBLY, "=r,f,f", [even, odd], gl.int32, is_pure=True, pack=1)


@gluon.jit
def unpack(pairs: gl.tensor, HALF: gl.constexpr, PRODUCT: gl.constexpr) -> gl.tensor:
    """What `pack` took, as the left operand of a product with layout `PRODUCT`. It costs no instruction."""
    halves = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16)).to(HALF, bitcast=True)
    halves = halves.reshape([pairs.shape[0], 2 * pairs.shape[1]])
    return gl.convert_layout(halves, gl.DotOperandLayout(0, PRODUCT, 2), assert_trivial=True)
