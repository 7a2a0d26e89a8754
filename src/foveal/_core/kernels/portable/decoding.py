"""Planning split-KV, the forward for a few queries over many keys. Bytes set its speed, so all GPUs share it."""

from __future__ import annotations

from dataclasses import replace

from ...._runtime import Kernel
from ...._runtime.expressions import maximum, minimum
from ...planning.plan import Tiling
from ...planning.problem import Problem
from ..common.combining import combine, empty_partials
from ..common.score_mod import scale_of, score_mod_for
from ..common.sequence_bounds import as_checked, check_of
from ..contract import Inputs, Outputs
from .config import INTERPRETER, cut_for, is_wide, packed_heads
from .decoding_kernels import SplitKV, split_kv_kernel
from .launches import prepare_forward

READS_PAGES = True
_split_kv = Kernel(split_kv_kernel)
_SMALL_PROGRAMS, _LARGE_PROGRAMS = 6, 4
"""Per multiprocessor, so that the last wave is full. At dim 128 it holds two or three small ones, or two of 64 rows."""
_WIDE_PROGRAMS = 1  # Likewise. One fills the shared memory, and its partial sums are large.
_LEAST_BOXES, _EVEN_BOXES = 2, 16  # Of a split: the fewest, and as many as make sequences' lengths even out.
_MOST_WAVES = 8
_NARROW_SPLITS, _WIDE_SPLITS = (8, 32), (2, 4)  # That are combined at a time, if there are few and if there are more.


def _count_splits(problem: Problem) -> tuple[int, int, int]:
    """Return the number of KV splits of a tile, the fewest boxes of one, and the number of programs.

    Equal sequences get whole waves of programs. Where only the device knows the lengths, long sequences get more splits
    than short ones, so that programs are about equal.
    """
    is_packed = problem.reach is not None and problem.sequences.is_packed
    batch_heads = (problem.sequences.total + 1 if is_packed else problem.batch) * problem.heads // packed_heads(problem)
    step = cut_for(problem, "decode").step
    boxes = minimum(problem.pairs, problem.keys) // step.columns
    each = _SMALL_PROGRAMS if step.rows < 64 else _WIDE_PROGRAMS if is_wide(problem) else _LARGE_PROGRAMS
    room = each * (problem.hardware or INTERPRETER).multiprocessors
    splits, least = minimum(room // batch_heads, boxes // (2 * _LEAST_BOXES)), _LEAST_BOXES
    if problem.rule is not None:
        splits = maximum(splits, minimum(_MOST_WAVES * room // batch_heads, boxes // _EVEN_BOXES))
        least = maximum(minimum(_EVEN_BOXES * 2 * batch_heads // room, _EVEN_BOXES), least)
    splits = maximum(splits, 1)
    return splits, least, splits * batch_heads


def tiling(problem: Problem) -> Tiling:
    return cut_for(problem, "decode").tiling


def reads_residual(problem: Problem) -> bool:
    return True


def forward(problem: Problem, inputs: Inputs, outputs: Outputs) -> None:
    check, inputs = check_of(problem, inputs), as_checked(inputs)
    launches = prepare_forward(problem, "decode", (inputs.query,), inputs)
    planner, config = launches.planner, replace(launches.config, saves=outputs.row_stats is not None)
    splits, least, programs = _count_splits(problem)
    score_mod = score_mod_for(problem, inputs.terms, inputs.selection)
    partials = empty_partials(problem, outputs.lse, splits)
    arguments = SplitKV(partials, packed_heads(problem), least), problem.group, *launches.schedules, score_mod
    planner.launch(_split_kv, programs, config, *launches.operands, *arguments, scale_of(problem))
    few, many = _WIDE_SPLITS if is_wide(problem) else _NARROW_SPLITS
    combine(problem, partials, outputs, score_mod, few if splits <= few else many, check)
