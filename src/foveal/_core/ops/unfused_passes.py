"""Running the unfused operations. Calls have been validated.

A backend has `scores`, `apply` and `spread`. They take a problem that is not empty and tensors with any strides, and
return new contiguous tensors. A table is contiguous and in the dtype of sums.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from ..dispatch import Backend, Candidate, KernelTable
from ..kernels.eager.table_gradient import table_gradient
from ..kernels.support import hopper_cannot_serve, narrow_cannot_serve
from ..patterns import Neighborhood
from ..patterns.slots import window
from ..planning.problem import Problem, describe, lse_dtype
from ..planning.shared_halos import can_run_unfused, halo_kernel_pays

__all__ = ["apply", "backend_name", "scores", "spread", "table_gradient"]


def _hopper_cannot_serve(problem: Problem) -> str | None:
    return hopper_cannot_serve(problem) or (None if can_run_unfused(problem) else "takes only small windows on a map")


def _hopper_is_slower(problem: Problem) -> str | None:
    return None if halo_kernel_pays(problem) else "is slower than portable's kernel"


KERNELS = KernelTable(
    {
        "hopper": Backend(
            [Candidate("hopper halo", "_core.kernels.hopper.halos.unfused")], _hopper_cannot_serve, _hopper_is_slower
        ),
        "portable": Backend([Candidate("portable", "_core.kernels.portable.unfused")], narrow_cannot_serve),
        "eager": Backend([Candidate("eager", "_core.kernels.eager.unfused")]),
    },
    name="unfused",
)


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
