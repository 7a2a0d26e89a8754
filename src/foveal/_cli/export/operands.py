"""The launcher's tensors as kernels address them: `backends.gpu.operands`, for strides that come with the call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._core.kernels.common.operands import VECTOR_BYTES, Operand, Strides, strides_of
from ..._core.patterns.geometry import Triple, padded
from ..._core.planning.problem import Problem
from ..._export import expressions as ex
from ..._export.expressions import Integer

QUERY, KEY, VALUE, OUT, LSE = range(5)
BATCH = ex.size(QUERY, 0)


def _stride(parameter: int, axis: int, shape: Sequence[int]) -> Integer:
    """0 on an axis of length 1. `shape` is that of a batch of 1."""
    if axis == 0:
        return ex.where(BATCH > 1, ex.stride(parameter, 0), 0)
    return ex.stride(parameter, axis) if shape[axis] > 1 else 0


def contiguous(shape: Sequence[int]) -> list[Integer]:
    steps = [math.prod(shape[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(shape)]
    return [ex.where(BATCH > 1, math.prod(shape[1:]), 0), *steps[1:]]


def is_contiguous(parameter: int, shape: Sequence[int]) -> Integer:
    return ex.all_of(*(ex.equal(_stride(parameter, axis, shape), step) for axis, step in enumerate(contiguous(shape))))


class View(NamedTuple):
    data: Integer
    shape: tuple[int, ...]
    strides: Any
    """`Strides` of expressions."""
    is_usable: Integer
    """Whether those strides describe it."""

    def is_aligned(self, itemsize: int) -> Integer:
        outer = (ex.is_multiple(stride * itemsize, VECTOR_BYTES) for stride in self.strides[:-1])
        return ex.all_of(ex.is_multiple(self.data, VECTOR_BYTES), ex.equal(self.strides.dim, 1), *outer)

    def in_units(self, unit: int) -> Operand:
        fields: Any = self.data, Strides._make([*(step // unit for step in self.strides[:-1]), self.strides.dim])
        return Operand(*fields)


def _view(parameter: int, shape: tuple[int, ...], strides: Sequence[Integer], tokens: Triple) -> View:
    batch, *steps, head, dim = strides
    sizes, tests = shape[1:-2], [stride >= 0 for stride in strides]
    if padded(sizes, 1) != tokens:
        step = next((step for size, step in zip(sizes[::-1], steps[::-1], strict=True) if size > 1), 0)
        tests += [ex.equal(steps[a], step * math.prod(sizes[a + 1 :])) for a, size in enumerate(sizes) if size > 1]
        steps = [step]
    fields: Any = batch, *[0] * (len(tokens) - len(steps)), *steps, head, dim
    return View(ex.pointer(parameter), shape, Strides(*fields), ex.all_of(*tests))


def views(problem: Problem, tokens: Triple) -> list[View]:
    """Of query, key, value and out, with their tokens taken in this shape."""
    out = problem.output_layouts[0][0]
    inputs = (
        _view(parameter, shape, [_stride(parameter, axis, shape) for axis in range(len(shape))], tokens)
        for parameter, shape in enumerate(problem.shapes)
    )
    return [*inputs, _view(OUT, out, contiguous(out), tokens)]


def lse_operand(problem: Problem) -> Operand:
    """Kernels always write it. Without one from the caller, all batch entries and heads write over one spare copy."""
    tokens, (shape, _) = problem.geometry.row_shape, problem.output_layouts[1]
    given = _view(LSE, (*shape, 1), contiguous((*shape, 1)), tokens)
    spare = strides_of((1, *tokens, 1, 1), (0, tokens[1] * tokens[2], tokens[2], 1, 0, 0), tokens)
    assert spare is not None
    data = ex.where(given.data, given.data, ex.address(ex.Table(b"", 4 * problem.queries)))
    fields: Any = data, Strides._make(ex.where(given.data, *pair) for pair in zip(given.strides, spare, strict=True))
    return Operand(*fields)
