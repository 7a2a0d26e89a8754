"""Planning the launches of the tiled backward: a preprocess, the kernel's passes, and a postprocess."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ...._runtime import Buffer, Kernel
from ...planning.problem import Problem
from ...planning.scoring import SINK
from ..common.bwd_preprocess import Accumulators, Statistics, statistics
from ..common.extras import ExtraPass, are_wanted, extra_tensors
from ..common.groups import added_up, with_smaller_groups
from ..common.key_means import count_sequences, key_means
from ..common.operands import Operand, per_row
from ..common.score_mod import ScoreMod, scale_of, score_mod_for
from ..common.splits import count_splits
from ..contract import Gradients, GradOutputs, Inputs, NeedsGrad, Outputs
from ..portable.terms import Backward, term_gradients
from ..selection_input import SelectionInput
from .backward_kernel import backward_kernel
from .bwd_postprocess import bwd_postprocess
from .config import (
    NOT_STREAMED,
    QUERY_PASSES,
    Pass,
    Streaming,
    backward_for,
    backward_width,
    holds_both_gradients,
    is_narrow,
)
from .descriptors import all_addressable, describe
from .schedules import schedules_for
from .terms import described, streaming

_kernel = Kernel(backward_kernel)
_LEAST_SOFTCAP = 20


def _can_center_keys(problem: Problem) -> bool:
    """Whether the single pass can subtract the keys' mean and make up for it afterwards.

    Extra tokens would meet the means of all sequences, and their pass does not measure the sums that a softcap needs.
    Under a low softcap, a row's slopes lie too far from that at its maximum for `ds_sums` to be accurate, and
    under a sink the maximum may be no key's at all. A `score_mod`'s slopes may be anything.
    """
    if problem.scoring.has_slope:
        return False
    softcap, has_extras = problem.scoring.softcap, problem.scoring.extras > 0
    if softcap is not None:
        return softcap >= _LEAST_SOFTCAP and not has_extras and SINK not in problem.scoring.places
    return not has_extras or bool(count_sequences(problem) == 1)


def _passes(problem: Problem, needs_grad: NeedsGrad, is_deterministic: bool) -> list[Pass]:
    """Choose backward's passes: a single one where possible.

    That one adds up dQ in any order, so deterministic mode cannot use it.
    """
    query: list[Pass] = ["wide query" if needs_grad.wide_query else "query"] if needs_grad.query else []
    if not holds_both_gradients(problem):
        singles: list[tuple[Pass, bool]] = [("key", needs_grad.key), ("value", needs_grad.value)]
        return query + [which for which, want in singles if want]
    if not (needs_grad.key or needs_grad.value):
        return query
    # Partial dQs take two warpgroups, and room.
    is_apart = is_narrow(problem, True) or is_deterministic or backward_width(problem) == 256
    return ["all"] if query and not is_apart and _can_center_keys(problem) else [*query, "key and value"]


class _Shared(NamedTuple):
    """What the passes over one problem share."""

    problem: Problem
    terms: Sequence[Buffer]
    streamed: Streaming
    score_mod: ScoreMod | tuple[()]
    stats: Statistics
    selection: SelectionInput | None = None
    ds_sums: Operand | tuple[()] = ()
    splits: int = 1


def backward(
    problem: Problem,
    inputs: Inputs[Buffer],
    outputs: Outputs[Buffer],
    grad_outputs: GradOutputs[Buffer],
    needs_grad: NeedsGrad,
) -> Gradients[Buffer]:
    terms, selection, planner = inputs.terms, inputs.selection, inputs.query.planner
    query, key, value, grad = all_addressable(problem.geometry, *inputs[:3], grad_outputs.out)
    passes = _passes(problem, needs_grad, planner.is_deterministic)
    means = key_means(problem, inputs, needs_grad.query)
    sums = _accumulators(problem, outputs.lse) if "all" in passes else None
    stats = statistics(problem, inputs, outputs, GradOutputs(grad, grad_outputs.lse), means, sums)
    dq_accum, ds_sums = sums or (None, ())
    score_mod = score_mod_for(problem, terms, selection)
    shared = _Shared(problem, terms, streaming(problem, terms), score_mod, stats, selection, ds_sums)
    dq = query.new_empty(query.shape) if needs_grad.query and dq_accum is None else None
    remainder = query.new_empty(query.shape) if "wide query" in passes else None
    split = with_smaller_groups(problem, False)
    form = backward_for(problem, "key", shared.streamed)[0]
    splits = count_splits(split, form.tile_rows, split.kv_heads, form.programs, rows_are_keys=True)
    leading = *problem.shapes[1][:-2], split.kv_heads * splits
    dk = key.new_empty((*leading, problem.dim)) if {"all", "key and value", "key"} & set(passes) else None
    dv = value.new_empty((*leading, problem.value_dim)) if {"all", "key and value", "value"} & set(passes) else None
    for which in passes:
        if which in QUERY_PASSES:
            _add_pass(shared, which, (query, grad, key, value), (dq, remainder, None))
        else:
            _add_pass(
                shared._replace(problem=split, splits=splits), which, (key, value, query, grad), (dk, dv, dq_accum)
            )
    extra = None
    if are_wanted(problem, needs_grad) or (problem.scoring.extras and dq_accum is not None):
        extra = ExtraPass.of(problem, extra_tensors(problem, terms), score_mod, stats)
        _add_extra_passes(extra, query, grad, dq_accum)
    grads = term_gradients(Backward(problem, inputs, outputs, grad, stats, score_mod), needs_grad)
    if extra is not None:
        extra.collect(grads)
    if sums is not None:
        scoring, dtype = problem.scoring, torch.float32 if needs_grad.wide_query else problem.dtype
        has_ds_sums = grad_outputs.lse is not None or SINK in scoring.places or scoring.softcap is not None
        dq = bwd_postprocess(problem, sums, means, has_ds_sums, dtype)
    elif dq is not None and remainder is not None:
        dq = planner.compute_new(dq.shape, torch.float32, _add_wide, dq, remainder)
    return added_up(Gradients(dq, dk, dv, grads), problem.kv_heads)


def _add_wide(dq: torch.Tensor, remainder: torch.Tensor) -> torch.Tensor:
    return dq.float().add_(remainder)


def _accumulators(problem: Problem, lse: Buffer) -> Accumulators:
    """Allocate the single pass's float32 sums. Those of dS lie head by head, so that a box's are side by side."""
    tokens = problem.geometry.row_shape
    ds_sums = lse.new_empty((problem.batch, problem.heads, *tokens)).permute(0, 2, 3, 4, 1)
    return Accumulators(lse.new_empty(problem.shapes[0]), per_row(ds_sums, tokens))


def _add_extra_passes(extra: ExtraPass, query: Buffer, grad: Buffer, dq_accum: Buffer | None) -> None:
    problem, shared = extra.problem, _Shared(extra.problem, (), NOT_STREAMED, extra.score_mod, extra.stats)
    query, key, value, grad = all_addressable(problem.geometry, query, extra.key, extra.value, grad)
    passes: list[Pass] = _passes(problem, NeedsGrad(False, True, True), False) if dq_accum is None else ["all"]
    for which in passes:
        _add_pass(shared, which, (key, value, query, grad), (extra.key_grad, extra.value_grad, dq_accum))


def _add_pass(shared: _Shared, which: Pass, inputs: tuple[Buffer, ...], grads: tuple[Buffer | None, ...]) -> None:
    """Add a pass's launch for each part of the geometry.

    `inputs` are the Q/K and dO/V inputs of the rows and then of the columns. Each stands in for an unused gradient.
    """
    (problem, terms, streamed, score_mod, stats, selection, ds_sums, splits), planner = shared, inputs[0].planner
    config, tiling = backward_for(problem, which, streamed)
    geometry, width, config = tiling.geometry, config.width, replace(config, is_split=splits > 1)
    buffers = *inputs, *(buffer if grad is None else grad for buffer, grad in zip(inputs, grads, strict=False))
    partial_dq = (config.partial_dq_box, config.partial_dq_width) if config.column_grad else (config.column_box, width)
    copies = problem.kv_heads // inputs[0].shape[-2] if config.rows_are_keys else 1
    scoring = problem.group, (copies, splits), scale_of(problem), score_mod, *described(problem, terms, config)
    heads = problem.kv_heads * splits if config.rows_are_keys else problem.heads
    for schedule, programs in schedules_for(planner, problem, selection, tiling, config, heads):
        rows = geometry.row_shape, schedule.rows, geometry.dilation, config.row_box, width
        columns = geometry.column_shape, schedule.columns, geometry.dilation, config.column_box, width
        sides = rows, rows, columns, (*columns[:4], config.value_width), rows, rows, (*columns[:3], *partial_dq)
        descriptors, placements = zip(
            *(describe(b, *side, config.varlen) for b, side in zip(buffers, sides, strict=True)), strict=True
        )
        work = stats, ds_sums if config.measures_ds else (), schedule, planner.counter()
        planner.launch(_kernel, programs, config, *descriptors, placements, *work, *scoring)
