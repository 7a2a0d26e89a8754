"""Running a validated call of attention, and its backward pass, directly or through the operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.torch_compat import any_requires_grad, redispatch_below_autograd
from .. import passes
from ..kernels.contract import GradOutputs, Inputs, NeedsGrad, Outputs, Save
from ..patterns import Pattern, encode
from ..planning.problem import Problem, varied
from ..planning.scoring import Scoring
from . import stored  # noqa: F401  Importing it defines its operators.
from .autograd import Derivatives, Operation, apply_dispatched, apply_plain, is_plain, refuse_derivatives
from .mergeable import remember_residual, widen_query
from .operators import (
    attention_forward,
    attention_gradients,
    attention_with_max,
    describe_call,
    implement,
    paged_attention,
)
from .pages import refuse_gradients, unpaged_inputs, without_pages
from .prepare import prepare_cached
from .saving import load_direct_call, load_operator_call, save_direct_call, save_operator_call
from .terms import Scored

_NAME = "fused attention"


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern,
    scale: float | None,
    backend: str | None,
    scored: Scored | None,
    is_lse_used: bool,
    page_table: Tensor | None = None,
    return_max: bool = False,
) -> tuple[Any, ...]:
    """Return the output, the lse, and with `return_max` the largest logits. An lse that is not used may be None.

    A call whose lse is used may be merged with others, and saves more for that: see `mergeable`.
    """
    terms = () if scored is None else scored.terms
    if not is_plain(query, key, value, page_table, *terms, *pattern._tensors()):
        call = query, key, value, list(terms), *encode(pattern), *_options(scale, backend, scored)
        if page_table is not None:
            return tuple(paged_attention(*call, page_table, return_max))
        if not return_max:
            return attention_forward(*call, is_lse_used, False)[:2]
        out, lse, _, _, largest = attention_with_max(*call)
        return out, lse, largest
    if not pattern._has_geometry:
        pattern = prepare_cached(pattern, query, without_pages(key, pattern, page_table))
    inputs = Inputs(query, key, value, terms, None, page_table)
    scoring = () if scored is None else (scored.describe(),)
    problem, inputs = describe_plain(inputs, pattern, scale, return_max, *scoring)
    return attend_plain(problem, inputs, pattern, scale, backend, scored, is_lse_used)


def _options(scale: float | None, backend: str | None, scored: Scored | None) -> tuple[Any, ...]:
    """Return the scale, backend, roles, softcap and dropout, in the order in which the operators take them."""
    if scored is None:
        return scale, backend, "", None, 0.0
    return scale, backend, scored.roles, scored.softcap, scored.dropout_p


def describe_plain(
    inputs: Inputs, pattern: Pattern, scale: float | None, return_max: bool, *scoring: Scoring
) -> tuple[Problem, Inputs]:
    """Do as `describe_call` for a call that may have a page table or `return_max`."""
    if inputs.page_table is None and not return_max:
        return describe_call(inputs, pattern, scale, *scoring)
    problem, unpaged = describe_call(unpaged_inputs(inputs, pattern), pattern, scale, *scoring)
    page_size = 0 if inputs.page_table is None else inputs.key.shape[1]
    return varied(problem, page_size, return_max), inputs._replace(selection=unpaged.selection)


def attend_plain(
    problem: Problem,
    inputs: Inputs,
    pattern: Pattern,
    scale: float | None,
    backend: str | None,
    scored: Scored | None,
    is_lse_used: bool,
) -> tuple[Any, ...]:
    """Run a problem on tensors that passed `is_plain`, and record it for autograd if that is needed."""
    query, key, value, terms, _, _ = inputs
    needs_grad = (
        query.requires_grad or key.requires_grad or value.requires_grad or (terms and any_requires_grad(*terms))
    )
    if not (needs_grad and torch.is_grad_enabled()):
        return passes.infer(problem, backend, inputs)
    if problem.page_size:
        refuse_gradients()
    is_lse_used = is_lse_used or problem.needs_max
    call = problem, inputs, pattern, _options(scale, backend, scored), is_lse_used
    if is_lse_used:
        return apply_plain(_DIRECT, call, widen_query(query), query, key, value, *terms)
    return apply_plain(_DIRECT, call, None, query, key, value, *terms), None


def _forward(ctx: Any, call: tuple[Any, ...], wide_query: Tensor | None, *tensors: Tensor) -> Any:
    """Run the kernel. The lse is an output only if it is used, since autograd spends time on each output."""
    problem, inputs, pattern, options, is_lse_used = call
    outputs = passes.forward(problem, options[1], inputs, Save.FOR_MERGE if is_lse_used else Save.FOR_BACKWARD)
    save_direct_call(ctx, outputs + tensors, pattern, problem, inputs.selection)
    ctx.options, ctx.wide_query, ctx.is_merged = options, wide_query, False
    if not is_lse_used:
        return outputs.out
    remember_residual(outputs.out, outputs.residual)
    if not problem.needs_max:
        return outputs[:2]
    largest = passes.largest_logits(problem, outputs)
    ctx.mark_non_differentiable(largest)
    return outputs.out, outputs.lse, largest


def _backward(
    ctx: Any, needs_grad: Sequence[bool], grad: Tensor | None, grad_lse: Tensor | None = None, *_: None
) -> Derivatives:
    """Return the gradients of the wide query, query, key, value and the terms. Only one of the first two gets one."""
    is_wide = ctx.is_merged and ctx.wide_query is not None
    if grad is None or ctx.problem is None or torch.is_grad_enabled() or not is_plain(grad, grad_lse):
        dq, dk, dv, *term_grads = _operator_backward(ctx, list(needs_grad[1:]), grad, grad_lse, is_wide)
    else:
        (out, lse, row_stats, residual, query, key, value, *terms), selection = load_direct_call(ctx)
        dq, dk, dv, term_grads = passes.backward(  # type: ignore[assignment]
            ctx.problem,
            ctx.options[1],
            Inputs(query, key, value, terms, selection),
            Outputs(out, lse, row_stats, residual),
            GradOutputs(grad, grad_lse),
            NeedsGrad(needs_grad[1], needs_grad[2], needs_grad[3], needs_grad[4:], is_wide),
        )
    return (dq, None, dk, dv, *term_grads) if is_wide else (None, dq, dk, dv, *term_grads)


def _autograd_kernel(keys: Any, query: Tensor, key: Tensor, value: Tensor, terms: list[Tensor], *rest: Any) -> Any:
    """Record a call of the operator. It saves for backward whenever autograd needs that, whatever the caller asked."""
    *options, is_lse_used, for_backward = rest
    tensors = query, key, value, *terms
    saves = for_backward or (torch.is_grad_enabled() and any_requires_grad(*tensors))
    wide_query = widen_query(query) if is_lse_used and torch.is_grad_enabled() else None
    out, lse, *saved = apply_dispatched(
        _DISPATCHED, (attention_forward, keys, *options, is_lse_used, saves), wide_query, *tensors
    )
    if saves and is_lse_used:
        remember_residual(out, saved[1])
    return out, lse, *(saved if saves == for_backward else [each.new_empty(0) for each in saved])


def _autograd_kernel_with_max(
    keys: Any, query: Tensor, key: Tensor, value: Tensor, terms: list[Tensor], *options: Any
) -> Any:
    wide_query = widen_query(query) if torch.is_grad_enabled() else None
    outputs = apply_dispatched(_DISPATCHED, (attention_with_max, keys, *options), wide_query, query, key, value, *terms)
    remember_residual(outputs[0], outputs[3])
    return outputs


def _paged_autograd_kernel(keys: Any, *arguments: Any) -> Any:
    """Refuse a call that needs gradients. It is recorded only so that forward mode raises too."""
    tensors = *arguments[:3], *arguments[3]
    if any_requires_grad(*tensors) and torch.is_grad_enabled():
        refuse_gradients()
    return list(apply_dispatched(_PAGED, (keys, *arguments), *tensors))


def _operator_forward(ctx: Any, call: tuple[Any, ...], wide_query: Tensor | None, *tensors: Tensor) -> Any:
    """Run an operator. `call` holds that, the dispatch keys, and then its arguments that follow the terms."""
    operator, keys, *arguments = call
    outputs = redispatch_below_autograd(operator, keys, *tensors[:3], list(tensors[3:]), *arguments)
    kind, numbers, pattern_tensors, *options = arguments[:8]
    save_operator_call(ctx, (*outputs[:4], *tensors), (kind, numbers, pattern_tensors))
    ctx.options, ctx.wide_query, ctx.is_merged = options, wide_query, False
    ctx.mark_non_differentiable(*outputs[2:])
    return outputs


def _operator_backward(
    ctx: Any, needs_grad: list[bool], grad: Tensor | None, grad_lse: Tensor | None, is_wide: bool
) -> list[Tensor | None]:
    """Return the gradients of query, key, value and the terms from the backward operator."""
    (out, lse, row_stats, residual, query, key, value, *terms), pattern = load_operator_call(ctx)
    call = query, key, value, terms, *pattern, *ctx.options, out, lse, row_stats, residual
    grads = attention_gradients(*call, torch.zeros_like(out) if grad is None else grad, grad_lse, is_wide, needs_grad)
    return [each if is_needed else None for each, is_needed in zip(grads, needs_grad, strict=True)]


_DIRECT = Operation(_NAME, _forward, _backward)
_DISPATCHED = Operation(_NAME, _operator_forward, _backward)
_PAGED = Operation("paged attention", lambda _ctx, call, *_: tuple(redispatch_below_autograd(paged_attention, *call)))
implement(attention_forward, _autograd_kernel, "Autograd", with_keyset=True)
implement(attention_with_max, _autograd_kernel_with_max, "Autograd", with_keyset=True)
implement(paged_attention, _paged_autograd_kernel, "Autograd", with_keyset=True)
refuse_derivatives(attention_gradients, _NAME)
