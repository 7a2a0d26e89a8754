"""Deciding which boxes of a launch go through Hopper's copy engine."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..._runtime.buffers import NoData
from .._algebra.printing import evaluator
from .._lowering.boxes import Box
from .._program import Program, Values
from .._triton import TYPES
from .compiling import VECTOR_BYTES

BOX_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
BOX_SIDES = range(16, 257)


class Template(NamedTuple):
    parameter: int
    contiguous: int
    type: str
    form: Any
    """Triton's descriptor, without a tensor."""


class Describer:
    """For one parameter."""

    def __init__(self, program: Program, at: int, box: Box) -> None:
        block = program.parameters[at].block
        self._at, self._box = at, box
        self._sides = evaluator([axis.size for axis in block])
        self._padded = evaluator([program.padded[axis.size] for axis in block])
        self._paces = [evaluator(paces) for paces in box.paces]

    def template(self, tensor: Tensor, values: Values) -> Template | None:
        box, shape, strides = self._box, tensor.shape, tensor.stride()
        vector = VECTOR_BYTES // tensor.element_size()
        lanes = {dim: lane for dim, lane in enumerate(box.lanes) if lane is not None}
        contiguous = next((dim for dim in reversed(lanes) if strides[dim] == 1), None)
        if (
            contiguous is None
            or tensor.dtype not in BOX_DTYPES
            or tensor.data_ptr() % VECTOR_BYTES
            or not tensor.numel()
        ):
            return None
        sides, padded = self._sides(values), self._padded(values)
        for dim, lane in lanes.items():  # A box's own padding is valid only where the tensor ends too.
            is_whole = sides[lane] == padded[lane] or (sides[lane] >= shape[dim] and not box.paces[dim])
            if not is_whole or padded[lane] not in BOX_SIDES:
                return None
        order = box.order(contiguous)
        steps = [strides[dim] if shape[dim] > 1 else vector for dim in order[:-1]]
        aligned = *steps, *self._paces[contiguous](values), shape[contiguous] * box.is_stored
        if any(each % vector for each in aligned) or not all(steps):
            return None
        block = [padded[lanes[dim]] if dim in lanes else 1 for dim in order]
        descriptor = TensorDescriptor(NoData(tensor.dtype), [shape[dim] for dim in order], [*steps, 1], block)
        return Template(self._at, contiguous, f"tensordesc<{TYPES[tensor.dtype]}{block}>", descriptor)
