"""Turning the single pass's float32 sums into the query's gradient.

Of every 8 channels, the sum holds the even ones first. A warpgroup can store that order without bank conflicts.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from ...._runtime import Buffer, Kernel
from ...planning.problem import Problem
from ..common.bwd_preprocess import Accumulators
from ..common.key_means import VECTOR, KeyMeans, mean_start

_VECTORS = tl.constexpr(512)  # Per program.


@dataclass(frozen=True)
class _Config:
    dtype: torch.dtype
    result: torch.dtype
    vectors: int
    """Of a row, if the mean's part must be added; otherwise 0."""
    aligned: bool = True

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": 8}


def bwd_postprocess(
    problem: Problem, sums: Accumulators, means: KeyMeans, has_ds_sums: bool, dtype: torch.dtype
) -> Buffer:
    result, config = sums.dq.new_empty(sums.dq.shape, dtype), _Config(problem.dtype, dtype, means.vectors * has_ds_sums)
    vectors = result.numel() // VECTOR.value
    whole, rest = vectors // _VECTORS.value, vectors % _VECTORS.value  # Each fits an int32, where their sum may not.
    sizes = whole, rest, problem.heads, problem.queries
    result.planner.launch(_kernel, whole + (rest > 0), config, sums, means, result, problem.scale, *sizes)
    return result


@triton.jit
def evens_first(values: tl.tensor) -> tl.tensor:
    return values.reshape([values.shape[0], values.shape[1] // 8, 4, 2]).permute((0, 1, 3, 2)).reshape(values.shape)


@triton.jit
def _bwd_postprocess(
    sums: Accumulators,
    means: KeyMeans,
    result: tl.tensor,
    scale: tl.tensor,
    whole: tl.tensor,
    rest: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    within, count = tl.arange(0, _VECTORS * VECTOR), tl.where(tl.program_id(0) < whole, _VECTORS, rest)
    first = tl.program_id(0).to(tl.int64) * _VECTORS
    at, inside = first * VECTOR + within, within < count * VECTOR
    values = (
        (tl.load(sums.dq + at, inside) * 2.0).reshape([_VECTORS, 2, 4]).permute((0, 2, 1)).reshape([_VECTORS, VECTOR])
    )
    if cfg.vectors > 0:
        vector, exists = first + tl.arange(0, _VECTORS), tl.arange(0, _VECTORS) < count
        row = (vector // cfg.vectors).to(tl.int32)
        batch, token, head = row // heads // queries, row // heads % queries, row % heads
        sequence = tl.load(means.query_sequences + token, exists & (means.sequences > 1), 0)
        mean = mean_start(means, batch, tl.minimum(tl.maximum(sequence, 0), means.sequences - 1), head // means.group)
        mean = tl.load((mean + vector % cfg.vectors * VECTOR)[:, None] + tl.arange(0, VECTOR)[None, :], exists[:, None])
        ds_sum = tl.load(sums.ds_sums.data + ((batch * heads + head) * queries + token), exists)
        values = tl.fma(ds_sum[:, None], mean.to(tl.float32), values)
    tl.store(result + at, (values * scale).to(result.dtype.element_ty).reshape(at.shape), inside)


_kernel = Kernel(_bwd_postprocess)
