"""Scaling the float32 sum of the query's gradient, and rounding it to the input's dtype.

Of every 8 channels, the sum holds the even ones first. A warpgroup can store that order without bank conflicts.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..gpu.launch import Kernel
from ..gpu.streams import current_stream

_VECTOR = 8  # Head dims are multiples of this.
_VECTORS = 512  # Per program.


@dataclass(frozen=True)
class _Blueprint:
    dtype: torch.dtype
    vector: int = _VECTOR
    vectors: int = _VECTORS
    aligned: bool = True

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": 8}


def narrow(total: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    result = torch.empty_like(total, dtype=dtype)
    whole, rest = divmod(total.numel() // _VECTOR, _VECTORS)  # Each fits an int32, where their sum may not.
    _kernel.launch(
        current_stream(total.device), whole + (rest > 0), _Blueprint(dtype), total, result, scale, whole, rest
    )
    return result


@triton.jit
def evens_first(values: tl.tensor) -> tl.tensor:
    return values.reshape([values.shape[0], values.shape[1] // 8, 4, 2]).permute((0, 1, 3, 2)).reshape(values.shape)


@triton.jit
def _narrow(
    total: tl.tensor, result: tl.tensor, scale: tl.tensor, whole: tl.tensor, rest: tl.tensor, B: tl.constexpr
) -> None:
    within = tl.arange(0, B.vectors * B.vector)
    inside = within < tl.where(tl.program_id(0) < whole, B.vectors, rest) * B.vector
    at = tl.program_id(0).to(tl.int64) * (B.vectors * B.vector) + within
    values = (tl.load(total + at, inside) * scale).to(result.dtype.element_ty)
    tl.store(result + at, values.reshape([B.vectors, 2, 4]).permute((0, 2, 1)).reshape(values.shape), inside)


_kernel = Kernel(_narrow)
