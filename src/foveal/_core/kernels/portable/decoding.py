"""Planning split-KV, the forward for a few queries over many keys. Bytes set its speed, so all GPUs share it."""

from __future__ import annotations

import torch

from ...._runtime import Kernel
from ...._runtime.expressions import maximum, minimum
from ...planning.plan import Tiling
from ...planning.problem import Problem
from ..common.saving import RowOutputs
from ..common.score_mod import scale_of, score_mod_for
from ..contract import Inputs, Outputs
from .config import INTERPRETER, cut_for, packed_heads
from .decoding_kernels import SplitKV, combine_kernel, split_kv_kernel
from .launches import prepare

_split_kv, _combine = Kernel(split_kv_kernel), Kernel(combine_kernel)
_SMALL_PROGRAMS, _LARGE_PROGRAMS = 6, 4
"""Per multiprocessor, so that the last wave is full. At dim 128 it holds two or three small ones, or two of 64 rows."""
_LEAST_BOXES = 4  # Of a split.


def _count_splits(problem: Problem) -> tuple[int, int]:
    """Return the number of KV splits of a tile, and that of programs, which take one split each."""
    is_packed = problem.reach is not None and problem.sequences.is_packed
    batch_heads = (problem.sequences.total + 1 if is_packed else problem.batch) * problem.heads // packed_heads(problem)
    step = cut_for(problem, "decode").step
    boxes = minimum(problem.pairs, problem.keys) // step.columns
    room = (_LARGE_PROGRAMS if step.rows >= 64 else _SMALL_PROGRAMS) * (problem.hardware or INTERPRETER).multiprocessors
    splits = maximum(minimum(room // batch_heads, boxes // _LEAST_BOXES), 1)
    return splits, splits * batch_heads


def tiling(problem: Problem) -> Tiling:
    return cut_for(problem, "decode").tiling


def reads_residual(problem: Problem) -> bool:
    return True


def forward(problem: Problem, inputs: Inputs, outputs: Outputs) -> None:
    query, key, value, terms, selection, _ = inputs
    launches = prepare(problem, "decode", (query,), (key, value), selection=selection)
    planner, config = launches.planner, launches.variant(saves=outputs.row_stats is not None).config
    (splits, programs), rows = _count_splits(problem), outputs.lse.numel()
    partials = planner.empty((rows, splits, config.value_width + 4), torch.float32)
    split_kv = SplitKV(partials, splits, packed_heads(problem), problem.heads, problem.queries)
    scoring = score_mod_for(problem, terms, selection), scale_of(problem)
    planner.launch(
        _split_kv, programs, config, *launches.operands, split_kv, problem.group, *launches.schedules, *scoring
    )
    row_outputs = RowOutputs.of(outputs, problem.geometry.row_shape)
    planner.launch(_combine, rows, config, split_kv, outputs.out, row_outputs, *scoring)
