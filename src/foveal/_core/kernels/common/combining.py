"""Combining the partial sums of a forward pass whose keys were split among programs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...._runtime import Buffer, Kernel
from ...._runtime.expressions import maximum
from ...planning.problem import Problem, width_of
from ..contract import Outputs
from .saving import RowOutputs, residual_of, rounding_correction, store_row_stats
from .score_mod import ScoreMod, ScoreModConfig, scale_of, score_mod_fields
from .scores import boosted, sink_of
from .sequence_bounds import ASSERTING, Check, assert_valid
from .softmax import Scale, finish, rescaling

_NEG_INF = tl.constexpr(-math.inf)
_ROW_MAX, _ROW_SUM, _ROUNDED_SUM, _NUMBERS = (tl.constexpr(slot) for slot in (0, 1, 2, 4))
_ELEMENTS = 4096  # That a program reads at a time.


class Partials(NamedTuple):
    """What each split leaves of a row, in float32. Both have the leading axes `[batch, queries, heads, splits]`."""

    sums: Buffer
    """The weighted values, not normalised."""
    numbers: Buffer
    """The row's maximum, the sum of its weights, and for a residual the sum of the weights as they were rounded."""
    splits: int
    heads: int
    queries: int


@dataclass(frozen=True)
class _Config(ScoreModConfig):
    dtype: torch.dtype
    value_dim: int
    value_width: int
    splits: int
    rows: int
    """How many of each a program reads at a time."""
    explicit: bool
    saves: bool
    has_residual: bool
    checks: bool
    is_paged: bool
    aligned: bool = True

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": 4, **(ASSERTING if self.checks else {})}


def empty_partials(problem: Problem, lse: Buffer, splits: int) -> Partials:
    sums, numbers = (lse.new_empty((lse.numel(), splits, size)) for size in (problem.value_dim, _NUMBERS.value))
    return Partials(sums, numbers, splits, problem.heads, problem.queries)


def combine(
    problem: Problem,
    partials: Partials,
    outputs: Outputs[Buffer],
    score_mod: ScoreMod | tuple[()],
    splits: int,
    check: Check | tuple[()],
) -> None:
    """Add the launch that writes the outputs. It reads this many splits at a time, and as many rows as then fit.

    It also makes the call's `check`, which saves a launch.
    """
    width, rows = width_of(problem.value_dim, 16), outputs.lse.numel()
    config = _Config(
        problem.dtype,
        problem.value_dim,
        width,
        splits,
        max(_ELEMENTS // (splits * width), 1),
        not problem.folds_scale,
        outputs.row_stats is not None,
        outputs.residual is not None,
        bool(check),
        bool(check and check.pages),
        **score_mod_fields(problem),
    )
    results = outputs.out, RowOutputs.of(outputs, problem.geometry.row_shape), rows
    programs = maximum(-(-rows // config.rows), check.programs if check else 0)
    outputs.out.planner.launch(_kernel, programs, config, partials, *results, check, score_mod, scale_of(problem))


@triton.jit
def partial_places(
    partials: Partials, batch: tl.tensor, query: tl.tensor, head: tl.tensor, split: tl.tensor
) -> tl.tensor:
    return ((batch.to(tl.int64) * partials.queries + query) * partials.heads + head) * partials.splits + split


@triton.jit
def store_numbers(partials: Partials, places: tl.tensor, numbers: tl.tuple, is_real: tl.tensor) -> None:
    for which in tl.static_range(len(numbers)):
        tl.store(partials.numbers + places * _NUMBERS + which, numbers[which], is_real)


@triton.jit
def combine_kernel(
    partials: Partials,
    out: tl.tensor,
    outputs: RowOutputs,
    rows: tl.tensor,
    check: Check,
    score_mod: tl.tuple,
    scale: Scale,
    cfg: tl.constexpr,
) -> None:
    """Combine the splits of some rows of the contiguous outputs."""
    row, dims = tl.program_id(0).to(tl.int64) * cfg.rows + tl.arange(0, cfg.rows), tl.arange(0, cfg.value_width)
    acc, row_max = tl.zeros([cfg.rows, cfg.value_width], tl.float32), tl.full([cfg.rows], _NEG_INF, tl.float32)
    row_sum, rounded_sum, inside = tl.zeros([cfg.rows], tl.float32), tl.zeros([cfg.rows], tl.float32), row < rows
    for start in range(0, partials.splits, cfg.splits):
        split = start + tl.arange(0, cfg.splits)[None, :]
        places, is_real = row[:, None] * partials.splits + split, inside[:, None] & (split < partials.splits)
        at = partials.sums + places[:, :, None] * cfg.value_dim + dims[None, None, :]
        sums = tl.load(at, is_real[:, :, None] & (dims < cfg.value_dim)[None, None, :], 0.0)
        numbers = partials.numbers + places * _NUMBERS
        maxima, weights = tl.load(numbers + _ROW_MAX, is_real, _NEG_INF), tl.load(numbers + _ROW_SUM, is_real, 0.0)
        top = tl.maximum(row_max, tl.max(maxima, 1))
        p, acc_scale = (
            rescaling(maxima, top[:, None], scale, cfg.explicit),
            rescaling(row_max, top, scale, cfg.explicit),
        )
        acc = acc * acc_scale[:, None] + tl.sum(sums * p[:, :, None], 1)
        row_max, row_sum = top, row_sum * acc_scale + tl.sum(weights * p, 1)
        if cfg.has_residual:
            rounded_sum = rounded_sum * acc_scale + tl.sum(tl.load(numbers + _ROUNDED_SUM, is_real, 0.0) * p, 1)
    sink = sink_of(score_mod, row % partials.heads) if cfg.sink else None
    factor, lse = finish(row_max, row_sum, sink, scale, cfg.explicit)
    result = acc * boosted(factor, score_mod, cfg)[:, None]
    elements, exists = row[:, None] * cfg.value_dim + dims[None, :], inside[:, None] & (dims < cfg.value_dim)[None, :]
    tl.store(out + elements, result, exists)
    tl.store(outputs.lse.data + row, lse, inside)
    if cfg.saves:
        store_row_stats(outputs, row, inside, (row_max, row_sum), scale, cfg.explicit, sink)
    if cfg.has_residual:
        HALF: tl.constexpr = out.dtype.element_ty
        residual = residual_of(result * rounding_correction(row_sum, rounded_sum, HALF)[:, None], HALF)
        tl.store(outputs.residual + elements, residual, exists)
    if cfg.checks:
        assert_valid(check)


_kernel = Kernel(combine_kernel)
