"""Accumulate the gradients of query, key and value over the steps of a backward pass."""

from __future__ import annotations

from torch import Tensor

from ...planning.problem import lse_dtype
from ..contract import Gradients, Inputs, NeedsGrad
from .steps import Step, flat


class Accumulators:
    """The accumulators of dq, dk and dv."""

    def __init__(self, inputs: Inputs, needs_grad: NeedsGrad) -> None:
        self._dtype = inputs.query.dtype
        query_dtype = lse_dtype(self._dtype) if needs_grad.wide_query else self._dtype
        self._query = inputs.query.new_empty(inputs.query.shape, dtype=query_dtype) if needs_grad.query else None
        self._sums = [
            tensor.new_zeros(tensor.shape, dtype=lse_dtype(self._dtype)) if want else None
            for tensor, want in zip(inputs[1:3], needs_grad[1:3], strict=True)
        ]

    def add(self, step: Step, query: Tensor, key: Tensor, value: Tensor) -> None:
        """Take one step's gradients. Each query is in one tile, so dq is written, while dk and dv are added."""
        if self._query is not None:
            step.batch.rows.write(flat(self._query)[step.queries], query)
        for accumulator, part in zip(self._sums, (key, value), strict=True):
            if accumulator is not None and step.batch.columns.length:
                step.batch.columns.add(flat(accumulator)[step.keys], part)

    def skip(self, step: Step) -> None:
        """Take a step whose queries see nothing, and so have a gradient of 0."""
        if self._query is not None:
            step.batch.rows.fill(flat(self._query)[step.queries], 0)

    def result(self) -> Gradients:
        key, value = (None if accumulator is None else accumulator.to(self._dtype) for accumulator in self._sums)
        return Gradients(self._query, key, value)
