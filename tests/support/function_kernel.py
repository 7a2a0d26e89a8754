"""A kernel that only applies a traced function, as attention's kernels do to a box."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from foveal._core.kernels.common.function_math import libdevice
from foveal._core.kernels.common.function_source import Setting, score_source
from foveal._core.kernels.common.functions import Compiled, compiled, function_inputs, has_ptx, types_of
from foveal._core.kernels.common.mask_source import mask_source
from foveal._core.planning.problem import Hardware
from foveal._runtime import Kernel, run_function


@dataclass(frozen=True)
class _Config:
    function: Compiled
    types: str
    queries: int
    keys: int
    aligned: bool = True

    @property
    def options(self):
        return {"num_warps": 1}


@triton.jit
def _apply(inputs, scores, results, slopes, heads, cfg: tl.constexpr):
    b, h = tl.program_id(0) // heads, tl.program_id(0) % heads
    i, j = tl.arange(0, cfg.queries)[:, None], tl.arange(0, cfg.keys)[None, :]
    at = (tl.program_id(0) * cfg.queries + i) * cfg.keys + j
    columns = cfg.function.of_columns(inputs, b, h, i, j)[0]
    result, slope, fails = cfg.function.modify(tl.load(scores + at), inputs, b, h, i, j, columns)
    tl.store(results + at, tl.where(fails[0], float("nan"), result[0]) if len(fails) > 0 else result[0])
    tl.store(slopes + at, slope[0] if len(slope) > 0 else 1.0)


_kernel = Kernel(_apply)


@triton.jit
def exact_in_place_of_approximate(x, NAME: tl.constexpr):
    """For the interpreter, which runs no assembly."""
    return 1.0 / x if NAME == "rcp" else getattr(libdevice, {"ex2": "exp2", "lg2": "log2"}.get(NAME, NAME))(x)


def _plan(program, scores, tensors, rough):
    ptx, (batch, heads, queries, keys) = has_ptx(Hardware.of(scores.planner.device)), scores.shape
    source = score_source(program, Setting(scores.shape, tuple(t.shape for t in tensors), ptx, rough), True)
    config = _Config(compiled(source), types_of(program, tensors), queries, keys)
    results = scores.new_empty(scores.shape), scores.new_empty(scores.shape)
    scores.planner.launch(_kernel, batch * heads, config, function_inputs(program, tensors), scores, *results, heads)
    return results


@triton.jit
def _judge(inputs, verdicts, cfg: tl.constexpr):
    box = tl.program_id(0)
    i, j = box // 8 * 2 + tl.arange(0, 2), box % 8 * 2 + tl.arange(0, 2)
    every, some = cfg.function.judge(inputs, box * 0 + 1, box * 0 + 2, i, j)[0]
    tl.store(verdicts + 2 * box, every)
    tl.store(verdicts + 2 * box + 1, some)


_judging = Kernel(_judge)


def _plan_verdicts(program, tensors):
    planner = tensors[0].planner
    setting = Setting((2, 3, 8, 16), tuple(t.shape for t in tensors), has_ptx(Hardware.of(planner.device)), False)
    config, verdicts = (
        _Config(compiled(mask_source(program, setting)), types_of(program, tensors), 2, 2),
        planner.empty((4, 8, 2), torch.int64),
    )
    planner.launch(_judging, 32, config, function_inputs(program, tensors), verdicts)
    return verdicts


def judge_boxes(program, tensors):
    """Return a predicate's verdicts on boxes of 2 by 2, over 8 queries and 16 keys in batch entry 1 and head 2."""
    return run_function(_plan_verdicts, program, tensors).unbind(-1)


def run_source(program, scores, tensors, rough=False):
    """Return the results and slopes for `[batch, heads, queries, keys]` scores."""
    return run_function(_plan, program, scores, tensors or [scores], rough)
