"""Accumulate the gradients of query, key and value over the steps of a backward pass."""

from __future__ import annotations

import torch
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
        self._tokens = [tensor if want else None for tensor, want in zip(inputs[1:3], needs_grad[1:3], strict=True)]
        self._sums: list[Tensor | None] = []
        # Without a rule all entries and heads have the same tiles, so one with this many keys fills dk and dv.
        self._all_keys = flat(inputs.key).shape[1] if inputs.selection is None else None

    def _get_sums(self, dtype: torch.dtype, is_overwritten: bool = False) -> list[Tensor | None]:
        """Return the accumulators of dk and dv, which the first use makes."""
        if not self._sums:
            new = Tensor.new_empty if is_overwritten else Tensor.new_zeros
            self._sums = [None if each is None else new(each, each.shape, dtype=dtype) for each in self._tokens]
        return self._sums

    def add(self, step: Step, query: Tensor, key: Tensor, value: Tensor) -> None:
        """Take one step's gradients. Each query is in one tile, so dq is written, while dk and dv are added."""
        if self._query is not None:
            step.batch.rows.write(flat(self._query)[step.queries], query)
        columns, owns_keys = step.batch.columns, step.batch.owns_keys
        if not columns.length:
            return
        dtype = self._dtype if owns_keys else lse_dtype(self._dtype)  # One term needs no wider sum.
        is_whole = owns_keys and columns.length == self._all_keys
        for accumulator, part in zip(self._get_sums(dtype, is_whole), (key, value), strict=True):
            if accumulator is not None and is_whole:
                columns.write(flat(accumulator)[step.keys], part)
            elif accumulator is not None:
                columns.add(flat(accumulator)[step.keys], part.to(dtype))

    def skip(self, step: Step) -> None:
        """Take a step whose queries see nothing, and so have a gradient of 0."""
        if self._query is not None:
            step.batch.rows.fill(flat(self._query)[step.queries], 0)

    def result(self) -> Gradients:
        sums = self._get_sums(self._dtype)
        key, value = (None if accumulator is None else accumulator.to(self._dtype) for accumulator in sums)
        return Gradients(self._query, key, value)
