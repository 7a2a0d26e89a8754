"""Inline PTX: pins that keep the compiler from moving work, packed half-precision pairs, and warp votes."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def pinned(values: gl.tensor) -> gl.tensor:
    """Return `values`, computed by this point and opaque to the optimiser after it. It costs no instruction."""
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
def paired(halves: gl.tensor) -> gl.tensor:
    """Do as `pack` for values that are in half precision already. It costs no instruction."""
    even, odd = gl.split(halves.to(gl.int16, bitcast=True).reshape([halves.shape[0], halves.shape[1] // 2, 2]))
    return gl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", [even, odd], gl.int32, is_pure=True, pack=1)


@gluon.jit
def unpack(pairs: gl.tensor, HALF: gl.constexpr, PRODUCT: gl.constexpr) -> gl.tensor:
    """View what `pack` gave as the left operand of a product with layout `PRODUCT`. It costs no instruction."""
    halves = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16)).to(HALF, bitcast=True)
    halves = halves.reshape([pairs.shape[0], 2 * pairs.shape[1]])
    return gl.convert_layout(halves, gl.DotOperandLayout(0, PRODUCT, 2), assert_trivial=True)


@gluon.jit
def keep_packed(pairs: gl.tensor, is_kept: gl.tensor) -> gl.tensor:
    """Return what `pack` gave, with zeros for the values that are not kept."""
    even, odd = gl.split(is_kept.reshape([pairs.shape[0], pairs.shape[1], 2]))
    pairs = gl.where(gl.convert_layout(even, pairs.type.layout, assert_trivial=True), pairs, pairs & -0x10000)
    return gl.where(gl.convert_layout(odd, pairs.type.layout, assert_trivial=True), pairs, pairs & 0xFFFF)


@gluon.jit
def widen(pairs: gl.tensor, HALF: gl.constexpr) -> tuple:
    """Return the even and the odd columns of what `pack` gave, in float32, at one instruction each."""
    BFLOAT16: gl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000;"
    FLOAT16: gl.constexpr = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
    ASSEMBLY: gl.constexpr = BFLOAT16 if HALF.is_bf16() else FLOAT16
    return gl.inline_asm_elementwise(ASSEMBLY, "=&r,=r,r", [pairs], (gl.float32, gl.float32), is_pure=True, pack=1)


@gluon.jit
def half_difference(first: gl.tensor, second: gl.tensor) -> gl.tensor:
    """Return `(first - second) / 2` for half-precision tensors, rounded once, two elements to an instruction."""
    BFLOAT16: gl.constexpr = "{ .reg .b32 half; mov.b32 half, 0x3F003F00; fma.rn.bf16x2 $0, $1, half, $2; }"
    FLOAT16: gl.constexpr = "{ .reg .b32 half; mov.b32 half, 0x38003800; fma.rn.f16x2 $0, $1, half, $2; }"
    arguments = [first, (second * -0.5).to(first.dtype)]
    return gl.inline_asm_elementwise(
        BFLOAT16 if first.dtype.is_bf16() else FLOAT16, "=r,r,r", arguments, first.dtype, True, 2
    )


@gluon.jit
def prepare_votes() -> None:
    """Declare the register that `any_above` uses. Call it once, at the start of a kernel."""
    gl.inline_asm_elementwise(".reg .pred ballot; mov.b32 $0, 0;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def any_above(values: gl.tensor, limits: gl.tensor) -> gl.tensor:
    """Return whether any of this warp's values is NaN or above its limit. A thread must hold two.

    Each warp then branches by itself, so nothing in that branch may need a barrier, which would hang. The vote passes
    through a named register, because Gluon makes a scalar from a tensor only through shared memory, for all warps.
    """
    gl.static_assert(values.numel == 2 * 32 * gl.num_warps())
    gl.inline_asm_elementwise(
        "setp.gtu.f32 ballot, $2, $4; setp.gtu.or.f32 ballot, $3, $5, ballot; mov.b32 $0, 0; mov.b32 $1, 0;",
        "=r,=r,f,f,f,f",
        [values, limits],
        gl.int32,
        is_pure=False,
        pack=2,
    )
    VOTE: gl.constexpr = "vote.sync.any.pred ballot, ballot, -1; selp.b32 $0, 1, 0, ballot;"
    return gl.inline_asm_elementwise(VOTE, "=r", [], gl.int32, is_pure=False, pack=1) != 0
