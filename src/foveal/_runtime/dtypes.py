"""The element types of the C interface, under Triton's names."""

from __future__ import annotations

from typing import NamedTuple


class DType(NamedTuple):
    long_name: str
    """PyTorch's."""
    size: int
    held_as: str
    """The C type of a kernel parameter."""
    limits: tuple[int, int] | None = None
    """Of an integer."""

    @property
    def read_as(self) -> str:
        """The C type of a scalar in host memory."""
        return "double" if self.held_as == "float" else self.held_as


_BITS = 8, 16, 32, 64
DTYPES = {
    **{f"i{n}": DType(f"int{n}", n // 8, f"int{n}_t", (-(2 ** (n - 1)), 2 ** (n - 1) - 1)) for n in _BITS},
    **{f"u{n}": DType(f"uint{n}", n // 8, f"uint{n}_t", (0, 2**n - 1)) for n in _BITS},
    "fp16": DType("float16", 2, "uint16_t"),
    "bf16": DType("bfloat16", 2, "uint16_t"),
    "fp32": DType("float32", 4, "float"),
    "fp64": DType("float64", 8, "double"),
    "i1": DType("bool", 1, "uint8_t", (0, 1)),
}
NUMBERED = tuple(name for name in DTYPES if name != "i1")
"""In the order of `enum NineToothedDataType`."""


def check_dtype(dtype: str) -> None:
    if not isinstance(dtype, str) or dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, got {dtype!r}")
