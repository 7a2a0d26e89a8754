"""What the source of a traced function calls, besides Triton's own functions. It follows PyTorch's arithmetic."""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ...._runtime.kernel import interpreting

if interpreting():
    from ....tile._runtime import libdevice as _interpreted

    class _Functions:
        """Stands for libdevice, which the interpreter lacks."""

    libdevice: Any = _Functions()  # type: ignore[no-redef]
    _interpreted.replace(lambda _, name, function: setattr(libdevice, name, function))


@triton.constexpr_function
def _load_instruction(bits: int, is_signed: bool, is_indexed: bool) -> str:
    # ptxas makes one instruction of this sum, and three of `mad.wide`.
    add = "mov.b64 {l, h}, $1; mad.lo.cc.s32 l, $2, $3, l; madc.hi.s32 h, $2, $3, h; mov.b64 a, {l, h};"
    load = f"ld.global.nc.{'s' if is_signed else 'u'}{bits} $0"
    return f"{{ .reg .b64 a; .reg .b32 l, h; {add} {load}, [a]; }}" if is_indexed else f"{load}, [$1];"


@triton.constexpr_function
def _integers(bits: int, is_signed: bool) -> tl.dtype:
    return tl.dtype(f"{'' if is_signed else 'u'}int{bits}")


@triton.constexpr_function
def _approximation(name: str) -> str:
    return f"{name}.approx{'' if name == 'tanh' else '.ftz'}.f32 $0, $1;"


@triton.jit
def load_bits(
    address: tl.tensor, step: tl.tuple, BITS: tl.constexpr, SIGNED: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """Load integers into an int32 or int64. `step` may hold an index and a stride, whose product joins the address.

    In PTX each thread loads what it needs. Triton would choose a layout of its own, and go through shared memory.
    """
    if PTX:
        ASSEMBLY: tl.constexpr = _load_instruction(BITS, SIGNED, len(step) > 0)
        operands = (address,) + step
        if BITS == 64:
            bits = tl.inline_asm_elementwise(ASSEMBLY, "=l,l,r,r" if len(step) else "=l,l", operands, tl.int64, True, 1)
        else:
            bits = tl.inline_asm_elementwise(ASSEMBLY, "=r,l,r,r" if len(step) else "=r,l", operands, tl.int32, True, 1)
    else:
        if len(step) > 0:
            address = address + step[0].to(tl.int64) * step[1].to(tl.int64)
        bits = tl.load(address.to(tl.pointer_type(_integers(BITS, SIGNED)))).to(tl.int64 if BITS == 64 else tl.int32)
    return bits


@triton.jit
def approximate(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """Apply one of NVIDIA's special function units."""
    return tl.inline_asm_elementwise(_approximation(NAME), "=f,f", [x], tl.float32, True, 1)


@triton.jit
def approximate_erf(x: tl.tensor) -> tl.tensor:
    """Compute erf to within 2e-6, and 5e-5 of its value. libdevice's spends most of its time choosing coefficients.

    The polynomial is a minimax fit of `log2(erfc(a)) / a`. It keeps falling, so large arguments give exactly 1.
    """
    a = tl.abs(x)
    fit = tl.fma(tl.fma(tl.fma(tl.fma(a, -0.0027904366, 0.02907427), a, -0.14810814), a, -0.9187276), a, -1.6278656)
    size = 1.0 - approximate(fit * a, "ex2")
    size = tl.where(a < 0.0078125, a * 1.1283792, size)  # Near 0 that difference cancels, and the tangent is closer.
    sign = x.to(tl.uint32, bitcast=True) & 0x80000000
    return (size.to(tl.uint32, bitcast=True) | sign).to(tl.float32, bitcast=True)


@triton.jit
def _has_other_sign(rest: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


@triton.jit
def floor_divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x // y - _has_other_sign(x % y, y).to(x.dtype)


@triton.jit
def remainder(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    rest = x % y
    return tl.where(_has_other_sign(rest, y), rest + y, rest)


@triton.jit
def _divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x / y if x.dtype == tl.float64 else tl.div_rn(x, y)


@triton.jit
def remainder_of_floats(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    rest = libdevice.fmod(x, y)
    return tl.where(_has_other_sign(rest, y), rest + y, rest)


@triton.jit
def floor_divide_floats(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Take the remainder off first, since the quotient itself may round up to a whole number."""
    rest = libdevice.fmod(x, y)
    quotient = _divide(x - rest, y) - _has_other_sign(rest, y).to(x.dtype)
    return tl.where(y == 0, _divide(x, y), libdevice.nearbyint(quotient))


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Raise integers by squaring. An exponent that is not negative has at most `BITS` bits."""
    result, square = tl.where(exponent & 1 != 0, base, 1), base
    for bit in tl.static_range(1, BITS):
        square = square * square
        result = tl.where(exponent >> bit & 1 != 0, result * square, result)
    return tl.where((exponent < 0) & (base != 1) & (base != -1), 0, result)


@triton.jit
def least(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where((x < y) | (x != x), x, y) if x.dtype == tl.float64 else tl.minimum(x, y, tl.PropagateNan.ALL)


@triton.jit
def greatest(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where((x > y) | (x != x), x, y) if x.dtype == tl.float64 else tl.maximum(x, y, tl.PropagateNan.ALL)
