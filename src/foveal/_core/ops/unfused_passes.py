"""Running the unfused operations. Calls have been validated.

A backend has `scores`, `apply` and `spread`. They take a problem that is not empty and tensors with any strides, and
return new contiguous tensors. A table is contiguous and in the dtype of sums.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from ..dispatch import portable_or_eager
from ..kernels.eager.table_gradient import table_gradient
from ..kernels.support import narrow_cannot_serve
from ..patterns import Neighborhood
from ..patterns.slots import window
from ..planning.problem import describe, lse_dtype

__all__ = ["apply", "backend_name", "scores", "spread", "table_gradient"]

KERNELS = portable_or_eager("_core.kernels.portable.unfused", "_core.kernels.eager.unfused", narrow_cannot_serve)


def scores(query: Tensor, key: Tensor, table: Tensor | None, pattern: Neighborhood, zero_masked: bool) -> Tensor:
    problem = describe(query.shape, key.shape, query.dtype, query.device, pattern, 1.0)
    hidden = 0.0 if zero_masked else -math.inf
    if problem.is_empty:
        return query.new_full((*query.shape[:-1], math.prod(window(pattern, query.ndim - 3))), hidden)
    if table is not None:
        table = table.to(lse_dtype(problem.dtype)).contiguous()
    return KERNELS.call(problem, "scores", problem, query, key, table, hidden)


def apply(weights: Tensor, value: Tensor, pattern: Neighborhood) -> Tensor:
    shape = *weights.shape[:-1], value.shape[-1]
    problem = describe(shape, value.shape, value.dtype, value.device, pattern, 1.0)
    if problem.is_empty or problem.dim == 0:
        return value.new_zeros(shape)
    return KERNELS.call(problem, "apply", problem, weights, value)


def spread(weights: Tensor, query: Tensor, pattern: Neighborhood, key_shape: Sequence[int]) -> Tensor:
    shape = query.shape[0], *key_shape, query.shape[-1]
    problem = describe(query.shape, shape, query.dtype, query.device, pattern, 1.0)
    if problem.is_empty or problem.dim == 0:
        return query.new_zeros(shape)
    return KERNELS.call(problem, "spread", problem, weights, query)


def backend_name(query: Tensor, key: Tensor, pattern: Neighborhood) -> str:
    problem = describe(query.shape, key.shape, query.dtype, query.device, pattern, 1.0)
    return KERNELS.choose(problem, None).backend
