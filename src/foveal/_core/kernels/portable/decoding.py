"""Forward for a few queries over many keys. `hopper` uses it too: bytes set its speed, not arithmetic."""

from __future__ import annotations

import functools

import torch

from ...planning.problem import Problem
from ..common.device_plan import can_skip_padding
from ..common.launch import Kernel
from ..common.saving import RowOutputs
from ..common.score_mod import score_mod_for
from ..contract import Inputs, Outputs
from .config import INTERPRETER, cut_for, packed_heads
from .decoding_kernels import SplitKV, combine_kernel, split_kv_kernel
from .launches import prepare

_split_kv, _combine = Kernel(split_kv_kernel), Kernel(combine_kernel)
_PROGRAMS = 4  # Per multiprocessor.
_LEAST_BOXES = 4  # Of a split.


@functools.lru_cache(maxsize=1024)
def _count_splits(problem: Problem) -> tuple[int, int]:
    """Return the number of KV splits of a tile, and that of programs, which take one split each."""
    batch_heads = problem.batch * problem.heads // packed_heads(problem)
    boxes = min(problem.pairs, problem.keys) // cut_for(problem, "decode").step.columns
    room = _PROGRAMS * (problem.hardware or INTERPRETER).multiprocessors
    splits = max(min(room // batch_heads, boxes // _LEAST_BOXES), 1)
    return splits, splits * batch_heads


def decode(problem: Problem, inputs: Inputs, outputs: Outputs) -> None:
    query, key, value, terms, selection = inputs if can_skip_padding(problem) else inputs.cleared()
    launches, (splits, programs) = (
        prepare(problem, "decode", (query,), (key, value), selection=selection),
        _count_splits(problem),
    )
    if outputs.row_stats is not None:
        launches = launches.variant(saves=True)
    config, stream, rows = launches.config, launches.stream, outputs.lse.numel()
    partials = torch.empty((rows, splits, config.value_width + 4), dtype=torch.float32, device=problem.device)
    split_kv = SplitKV(partials, splits, packed_heads(problem), problem.heads, problem.queries)
    score_mod = score_mod_for(problem, terms, selection), launches.settled.scale
    _split_kv.launch(
        stream, programs, config, *launches.operands, split_kv, problem.group, *launches.schedules, *score_mod
    )
    _combine.launch(
        stream, rows, config, split_kv, outputs.out, RowOutputs.of(outputs, problem.geometry.row_shape), *score_mod
    )
