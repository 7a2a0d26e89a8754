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
from ..planning.problem import Problem
from . import stored  # noqa: F401  Importing it defines its operators.
from .autograd import Derivatives, Operation, apply_dispatched, apply_plain, is_plain, refuse_derivatives
from .mergeable import remember_residual, widen_query
from .operators import attention_forward, attention_gradients, describe_call, implement
from .prepare import prepare_cached
from .saving import load_direct_call, load_operator_call, save_direct_call, save_operator_call
from .terms import Scored

_NAME = "fused attention"
UNSCORED = "", None, 0.0
"""The roles, softcap and dropout of a call that does nothing to its scores."""


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern,
    scale: float | None,
    backend: str | None,
    scored: Scored | None,
    is_lse_used: bool,
) -> tuple[Tensor, Any]:
    """Return the output and the lse. Unless `is_lse_used`, the lse may be None.

    A call whose lse is used may be merged with others, and saves more for that: see `mergeable`.
    """
    roles, terms, softcap, dropout_p = ("", (), None, 0.0) if scored is None else scored
    options, tensors = (scale, backend, roles, softcap, dropout_p), (query, key, value, *terms)
    if not (is_plain(*tensors) if pattern._has_geometry else is_plain(*tensors, *pattern._tensors())):
        return attention_forward(query, key, value, list(terms), *encode(pattern), *options, is_lse_used, False)[:2]
    if not pattern._has_geometry:
        pattern = prepare_cached(pattern, query, key)
    scoring = () if scored is None else (scored.describe(),)
    problem, inputs = describe_call(Inputs(query, key, value, terms), pattern, scale, *scoring)
    return attend_plain(problem, inputs, pattern, options, is_lse_used)


def attend_plain(
    problem: Problem, inputs: Inputs, pattern: Pattern, options: tuple[Any, ...], is_lse_used: bool
) -> tuple[Tensor, Any]:
    """Run a problem on tensors that passed `is_plain`, and record it for autograd if that is needed.

    `options` are the scale, backend, roles, softcap and dropout, in the order in which the operator takes them.
    """
    tensors = *inputs[:3], *inputs.terms
    if not (any_requires_grad(*tensors) and torch.is_grad_enabled()):
        return passes.forward(problem, options[1], inputs)[:2]
    call = problem, inputs, pattern, options, is_lse_used
    if is_lse_used:
        return apply_plain(_DIRECT, call, widen_query(inputs.query), *tensors)
    return apply_plain(_DIRECT, call, None, *tensors), None


def _forward(ctx: Any, call: tuple[Any, ...], wide_query: Tensor | None, *tensors: Tensor) -> Any:
    """Run the kernel. The lse is an output only if it is used, since autograd spends time on each output."""
    problem, inputs, pattern, options, is_lse_used = call
    outputs = passes.forward(problem, options[1], inputs, Save.FOR_MERGE if is_lse_used else Save.FOR_BACKWARD)
    save_direct_call(ctx, outputs + tensors, pattern, problem, inputs.selection)
    ctx.options, ctx.wide_query, ctx.is_merged = options, wide_query, False
    if not is_lse_used:
        return outputs.out
    remember_residual(outputs.out, outputs.residual)
    return outputs[:2]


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
    out, lse, *saved = apply_dispatched(_DISPATCHED, (keys, *options, is_lse_used, saves), wide_query, *tensors)
    if saves and is_lse_used:
        remember_residual(out, saved[1])
    return out, lse, *(saved if saves == for_backward else [each.new_empty(0) for each in saved])


def _operator_forward(ctx: Any, call: tuple[Any, ...], wide_query: Tensor | None, *tensors: Tensor) -> Any:
    """Run the operator. `call` holds the dispatch keys, and then the operator's arguments that follow the terms."""
    keys, *arguments = call
    outputs = redispatch_below_autograd(attention_forward, keys, *tensors[:3], list(tensors[3:]), *arguments)
    kind, numbers, pattern_tensors, *options, _is_lse_used, _saves = arguments
    save_operator_call(ctx, (*outputs, *tensors), (kind, numbers, pattern_tensors))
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
implement(attention_forward, _autograd_kernel, "Autograd", with_keyset=True)
refuse_derivatives(attention_gradients, _NAME)
