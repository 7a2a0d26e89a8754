"""Triton kernels for any GPU that Triton supports, in float16, bfloat16 and float32, with any strides.

Each kernel has two forms, chosen by cost: tiled, and gathered for small windows.
"""

from __future__ import annotations

import torch

from ...planning.plan import Tiling
from ...planning.problem import Problem
from ..common.bwd_preprocess import statistics
from ..common.device_plan import can_skip_padding
from ..common.extras import ExtraPass, are_wanted, extra_tensors
from ..common.groups import added_up, repeated, with_smaller_groups
from ..common.key_means import key_means
from ..common.launch import Call, Kernel
from ..common.saving import RowOutputs
from ..common.score_mod import pair_unit, score_mod_for
from ..common.streams import current_stream
from ..contract import Gradients, GradOutputs, Inputs, NeedsGrad, Outputs
from .backward_kernel import backward_kernel
from .config import cut_for, is_decoding
from .decoding import decode
from .forward_kernel import forward_kernel
from .launches import prepare
from .refine_kernel import refine_kernel
from .terms import Backward, table_gives_queries, term_gradients

_forward, _backward, _refine = Kernel(forward_kernel), Kernel(backward_kernel), Kernel(refine_kernel)


def tiling(problem: Problem) -> Tiling:
    return cut_for(problem, "decode" if is_decoding(problem) else "forward").tiling


def reads_residual(problem: Problem) -> bool:
    return True


def forward(problem: Problem, inputs: Inputs, outputs: Outputs) -> None:
    if is_decoding(problem):
        return decode(problem, inputs, outputs)
    query, key, value, terms, selection = inputs if can_skip_padding(problem) else inputs.cleared()
    extras, unit, rows = extra_tensors(problem, terms), pair_unit(problem, terms), (query, outputs.out)
    launches = prepare(problem, "forward", rows, (key, value), extras, unit_of_pairs=unit, selection=selection)
    if outputs.row_stats is not None:
        launches = launches.variant(saves=True)
    arguments = RowOutputs.of(outputs, problem.geometry.row_shape), problem.group
    for programs, config, each in launches.calls(arguments, score_mod_for(problem, terms, selection)):
        _forward.launch(launches.stream, programs, config, *each)


def backward(
    problem: Problem, inputs: Inputs, outputs: Outputs, grad_outputs: GradOutputs, needs_grad: NeedsGrad
) -> Gradients:
    split = with_smaller_groups(problem, True) if needs_grad.key or needs_grad.value else problem
    return added_up(
        _gradients(split, repeated(inputs, split.kv_heads), outputs, grad_outputs, needs_grad), problem.kv_heads
    )


def _gradients(
    problem: Problem, inputs: Inputs, outputs: Outputs, grad_outputs: GradOutputs, needs_grad: NeedsGrad
) -> Gradients:
    query, key, value, terms, selection = inputs
    query_side, key_side, extras = (query, grad_outputs.out), (key, value), extra_tensors(problem, terms)
    dq = (
        query.new_empty(query.shape, dtype=torch.float32 if needs_grad.wide_query else None)
        if needs_grad.query
        else None
    )
    unit, score_mod = pair_unit(problem, terms), score_mod_for(problem, terms, selection)
    stats = statistics(problem, inputs, outputs, grad_outputs, key_means(problem, inputs, needs_grad.query))
    with_table = table_gives_queries(problem, needs_grad)
    if not problem.is_half:
        refining = prepare(problem, "queries", query_side, key_side, extras, unit_of_pairs=unit, selection=selection)
        _refine.launch_all(refining.stream, refining.calls((stats, problem.group), score_mod))
    calls: list[Call] = []
    dk = dv = extra = None
    if needs_grad.key or needs_grad.value:
        dk, dv = key.new_empty(key.shape), value.new_empty(value.shape)
        by_key = prepare(problem, "keys", (*key_side, dk, dv), query_side, unit_of_pairs=unit, selection=selection)
        calls += by_key.calls((stats, problem.group), score_mod)
    if are_wanted(problem, needs_grad):
        extra = ExtraPass.of(problem, extras, score_mod, stats)
        calls += prepare(extra.problem, "keys", extra[3:], query_side).calls(
            (extra.stats, problem.group), extra.score_mod
        )
    if dq is not None and not with_table:
        rows = *query_side, dq
        by_query = prepare(problem, "queries", rows, key_side, extras, unit_of_pairs=unit, selection=selection)
        calls += by_query.variant(wide_query=dq.dtype != query.dtype).calls((stats, problem.group), score_mod)
    _backward.launch_all(current_stream(problem.device), calls)
    done = Backward(problem, inputs, outputs, grad_outputs.out, stats, score_mod)
    grads = term_gradients(done, needs_grad, dq if with_table else None)
    if extra is not None:
        extra.collect(grads)
    return Gradients(dq, dk, dv, grads)
