"""Running the unfused halves. Calls have been validated.

A backend has `scores`, `apply` and `spread`. They take a problem that is not empty and tensors with any strides, and
return new contiguous tensors. A table is contiguous and in the dtype of sums.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from ..._runtime.replay import replayed
from ..family import Family
from ..kernels.eager.tally import tally
from ..patterns import Neighborhood
from ..patterns.slots import window
from ..planning.problem import describe, lse_dtype

__all__ = ["apply", "backend_name", "scores", "spread", "tally"]

family = Family(__package__, "..kernels.eager.unfused", "..kernels.portable.unfused")


def scores(query: Tensor, key: Tensor, table: Tensor | None, pattern: Neighborhood, zero_masked: bool) -> Tensor:
    problem = describe(query.shape, key.shape, query.dtype, query.device, pattern, 1.0)
    if problem.is_empty:
        return query.new_empty((*query.shape[:-1], math.prod(window(pattern, query.ndim - 3))))
    if table is not None:
        table = table.to(lse_dtype(problem.dtype)).contiguous()
    return replayed(family.serve, problem, "scores", query, key, table, 0.0 if zero_masked else -math.inf)


def apply(weights: Tensor, value: Tensor, pattern: Neighborhood) -> Tensor:
    shape = *weights.shape[:-1], value.shape[-1]
    problem = describe(shape, value.shape, value.dtype, value.device, pattern, 1.0)
    if problem.is_empty or problem.dim == 0:
        return value.new_empty(shape)
    return replayed(family.serve, problem, "apply", weights, value)


def spread(weights: Tensor, query: Tensor, pattern: Neighborhood, key_shape: Sequence[int]) -> Tensor:
    shape = query.shape[0], *key_shape, query.shape[-1]
    problem = describe(query.shape, shape, query.dtype, query.device, pattern, 1.0)
    if problem.is_empty or problem.dim == 0:
        return query.new_zeros(shape)
    return replayed(family.serve, problem, "spread", weights, query)


def backend_name(query: Tensor, key: Tensor, pattern: Neighborhood) -> str:
    problem = describe(query.shape, key.shape, query.dtype, query.device, pattern, 1.0)
    return family.backend_name(problem)
