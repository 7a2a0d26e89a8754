"""Forward for a few queries over many keys. `hopper` uses it too: bytes set its speed, not arithmetic."""

from __future__ import annotations

import functools

import torch

from ...planning.problem import Problem
from ..contract import Inputs, Outputs
from ..gpu.launch import Kernel
from ..gpu.listing import can_skirt
from ..gpu.saving import RowOutputs
from ..gpu.stage import stage_for
from .blueprint import INTERPRETER, cut_for, packed_heads
from .decoding_kernels import Split, join_kernel, shares_kernel
from .launches import prepare

_shares, _join = Kernel(shares_kernel), Kernel(join_kernel)
_PROGRAMS = 4  # Per multiprocessor.
_LEAST_BOXES = 4  # Of a share.


@functools.lru_cache(maxsize=1024)
def _split(problem: Problem) -> tuple[int, int]:
    """The shares of a tile, and the programs that take one each."""
    slabs = problem.batch * problem.heads // packed_heads(problem)
    boxes = min(problem.pairs, problem.keys) // cut_for(problem, "decode").step.columns
    room = _PROGRAMS * (problem.hardware or INTERPRETER).multiprocessors
    shares = max(min(room // slabs, boxes // _LEAST_BOXES), 1)
    return shares, shares * slabs


def decode(problem: Problem, inputs: Inputs, outputs: Outputs) -> None:
    query, key, value, terms, selection = inputs if can_skirt(problem) else inputs.cleared()
    launches, (shares, programs) = (
        prepare(problem, "decode", (query,), (key, value), selection=selection),
        _split(problem),
    )
    if outputs.row_stats is not None:
        launches = launches.variant(saves=True)
    blueprint, stream, rows = launches.blueprint, launches.stream, outputs.lse.numel()
    partials = torch.empty((rows, shares, blueprint.value_width + 4), dtype=torch.float32, device=problem.device)
    split = Split(partials, shares, packed_heads(problem), problem.heads, problem.queries)
    stage = stage_for(problem, terms, selection), launches.settled.scale
    _shares.launch(stream, programs, blueprint, *launches.operands, split, problem.group, *launches.walks, *stage)
    _join.launch(
        stream, rows, blueprint, split, outputs.out, RowOutputs.of(outputs, problem.geometry.row_shape), *stage
    )
