"""Planning the launches of backward: the statistics, and then passes with keys and with queries as rows."""

from __future__ import annotations

import torch

from ...._runtime import Kernel
from ...planning.problem import Problem
from ..common.bwd_preprocess import statistics
from ..common.extras import ExtraPass, are_wanted, extra_tensors
from ..common.groups import added_up, repeated, with_smaller_groups
from ..common.key_means import key_means
from ..common.score_mod import pair_unit, score_mod_for
from ..contract import Gradients, GradOutputs, Inputs, NeedsGrad, Outputs
from .backward_kernel import backward_kernel
from .config import Pass, is_wide
from .launches import prepare
from .refine_kernel import refine_kernel
from .terms import Backward, table_gives_queries, term_gradients

_kernel, _refine = Kernel(backward_kernel), Kernel(refine_kernel)


def backward(
    problem: Problem, inputs: Inputs, outputs: Outputs, grad_outputs: GradOutputs, needs_grad: NeedsGrad
) -> Gradients:
    split = with_smaller_groups(problem, True) if needs_grad.key or needs_grad.value else problem
    grads = _gradients(split, repeated(inputs, split.kv_heads), outputs, grad_outputs, needs_grad)
    return added_up(grads, problem.kv_heads)


def _gradients(
    problem: Problem, inputs: Inputs, outputs: Outputs, grad_outputs: GradOutputs, needs_grad: NeedsGrad
) -> Gradients:
    query, key, value, terms, selection, _ = inputs
    query_side, key_side, extras = (query, grad_outputs.out), (key, value), extra_tensors(problem, terms)
    dq = query.new_empty(query.shape, torch.float32 if needs_grad.wide_query else None) if needs_grad.query else None
    unit, score_mod = pair_unit(problem, terms), score_mod_for(problem, terms, selection)
    stats = statistics(problem, inputs, outputs, grad_outputs, key_means(problem, inputs, needs_grad.query))
    with_table = table_gives_queries(problem, needs_grad)
    if not problem.is_half:
        refining = prepare(problem, "queries", query_side, key_side, extras, unit_of_pairs=unit, selection=selection)
        refining.add(_refine, (stats, problem.group), score_mod)
    dk = dv = extra = None
    key_passes: tuple[Pass, ...] = ("keys", "values") if is_wide(problem) else ("keys",)
    if needs_grad.key or needs_grad.value:
        dk, dv = key.new_empty(key.shape), value.new_empty(value.shape)
        for which in key_passes:
            by_key = prepare(problem, which, (*key_side, dk, dv), query_side, unit_of_pairs=unit, selection=selection)
            by_key.add(_kernel, (stats, problem.group), score_mod)
    if are_wanted(problem, needs_grad):
        extra = ExtraPass.of(problem, extras, score_mod, stats)
        for which in key_passes:
            by_extra = prepare(extra.problem, which, extra[3:], query_side)
            by_extra.add(_kernel, (extra.stats, problem.group), extra.score_mod)
    if dq is not None and not with_table:
        rows = *query_side, dq
        by_query = prepare(problem, "queries", rows, key_side, extras, unit_of_pairs=unit, selection=selection)
        by_query.variant(wide_query=dq.dtype != query.dtype).add(_kernel, (stats, problem.group), score_mod)
    done = Backward(problem, inputs, outputs, grad_outputs.out, stats, score_mod)
    grads = term_gradients(done, needs_grad, dq if with_table else None)
    if extra is not None:
        extra.collect(grads)
    return Gradients(dq, dk, dv, grads)
