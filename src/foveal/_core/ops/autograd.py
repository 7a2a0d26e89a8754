"""Derivatives of attention, and the two ways into it.

Plain eager calls skip the dispatcher, which costs more host time than a launch. Everything else (compiled and exported
code, `torch.func`, modes, subclasses) calls the operator. Its autograd kernels are written out here, because those that
`torch.library` generates answer `jvp` with silent zeros and refuse `torch.func.grad`.
"""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.utils import _pytree as pytree

from .. import dispatch as backends
from ..kernels.contract import GradOutputs, Inputs, NeedsGrad, Outputs, Save
from ..patterns import Pattern, encode
from ..patterns.blocks import unexpanded
from ..patterns.edits import is_saved_unchecked
from ..patterns.prepared import Prepared
from ..patterns.selection import Selection
from ..planning.problem import Problem
from . import operators, stored  # noqa: F401  Importing `stored` defines its operators.
from .mergeable import remember_residual, wide_query
from .prepare import remembered
from .terms import Scored

_Posed = tuple[Problem, Selection | None, Save]
_PLAIN = (Tensor, torch.nn.Parameter)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern,
    scale: float | None,
    backend: str | None,
    scored: Scored | None,
    is_lse_used: bool,
) -> tuple[Tensor, Tensor]:
    """Return the output and lse of a validated call. One whose lse is used may be merged, and keeps more for that."""
    roles, terms, softcap, dropout_p = ("", (), None, 0.0) if scored is None else scored
    options = scale, backend, roles, softcap, dropout_p
    if not is_plain(query, key, value, *terms, *pattern._tensors()):
        call = query, key, value, list(terms), *encode(pattern), *options
        return operators.attention_forward(*call, is_lse_used, False)[:2]
    if not pattern._has_geometry:
        pattern = remembered(pattern, query, key)
    scoring = () if scored is None else (scored.describe(),)
    problem, inputs = operators.posed(Inputs(query, key, value, terms), pattern, scale, *scoring)
    if not _needs_grad(query, key, value, *terms):
        return backends.forward(problem, backend, inputs)[:2]
    kept, wide = (Save.FOR_MERGE, wide_query(query)) if is_lse_used else (Save.FOR_BACKWARD, None)
    return _Direct.apply((problem, inputs.selection, kept), (pattern, *options), wide, query, key, value, *terms)


def _needs_grad(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether these tensors hold real data and nothing is watching or transforming PyTorch's calls."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    ):
        return False
    for t in tensors:
        if t is not None and (
            type(t) not in _PLAIN or t.is_meta or t.is_neg() or t._is_zerotensor() or not torch._C._has_storage(t)
        ):
            return False
    return True


def save(ctx: Any, tensors: tuple[Tensor | None, ...], options: tuple[Any, ...]) -> None:
    """`options` are arguments of the operators that start with a pattern's, and a pattern may stand for its three.

    Unless it is a snapshot, a pattern's tensors are kept only as saved tensors, which hooks may move and copy, and
    which refuse a change in place. Backward then goes through the operator, which takes them anew.
    """
    first, held = options[0], []
    if isinstance(first, Pattern) and not isinstance(first, Prepared) and first._tensors():
        options, ctx.problem, ctx.selection = (*encode(first), *options[1:]), None, None
    if not isinstance(options[0], Pattern):
        held = [_saveable(ctx, tensor) for tensor in options[2]]
        options = *options[:2], None, *options[3:]
    ctx.save_for_backward(*tensors, *held)
    ctx.set_materialize_grads(False)
    ctx.options, ctx.count = options, len(tensors)


def _saveable(ctx: Any, tensor: Tensor) -> Tensor:
    """Return a copy where no version would refuse a change: from inference mode, or under a saved-tensor hook."""
    if any(ctx.needs_input_grad) and (tensor.is_inference() or is_saved_unchecked()):
        return unexpanded(tensor).clone().expand_as(tensor)
    return tensor


def restored(ctx: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The call's own saved tensors, and its options as the operators take them."""
    saved, options = ctx.saved_tensors, ctx.options
    if isinstance(options[0], Pattern):
        return saved, (*encode(options[0]), *options[1:])
    return saved[: ctx.count], (*options[:2], list(saved[ctx.count :]), *options[3:])


def _keep_wide_query(ctx: Any, wide: Tensor | None) -> None:
    """Keep it alive for later calls with the same query. It gets this call's gradient if `merge` sets the flag."""
    ctx.wide, ctx.is_merged = wide, False


def _is_wide(ctx: Any) -> bool:
    return ctx.is_merged and ctx.wide is not None


def _in_order(ctx: Any, query: Tensor | None, *others: Tensor | None) -> tuple[Tensor | None, ...]:
    """Both functions take two arguments without gradients, the wide query, and query, key, value and the terms."""
    return (None, None, query, None, *others) if _is_wide(ctx) else (None, None, None, query, *others)


def _through_operator(
    ctx: Any, grad: Tensor | None, grad_lse: Tensor | None, *_: Tensor | None
) -> tuple[Tensor | None, ...]:
    (out, lse, row_stats, residual, query, key, value, *terms), options = restored(ctx)
    needs_grad, grad = list(ctx.needs_input_grad[3:]), torch.zeros_like(out) if grad is None else grad
    call = query, key, value, terms, *options, out, lse, row_stats, residual
    grads = operators.attention_gradients(*call, grad, grad_lse, _is_wide(ctx), needs_grad)
    return _in_order(ctx, *(g if want else None for g, want in zip(grads, needs_grad, strict=True)))


class _Direct(torch.autograd.Function):
    """Has no `setup_context`, which would make `apply` inspect its signature on every call."""

    @staticmethod
    def forward(
        ctx: Any, posed: _Posed, options: tuple[Any, ...], wide: Tensor | None, *tensors: Any
    ) -> tuple[Tensor, Tensor]:
        query, key, value, *terms = tensors
        ctx.problem, ctx.selection, kept = posed
        outputs = backends.forward(ctx.problem, options[2], Inputs(query, key, value, terms, ctx.selection), kept)
        save(ctx, (*outputs, *tensors), options)
        _keep_wide_query(ctx, wide)
        if kept == Save.FOR_MERGE:
            remember_residual(outputs.out, outputs.residual)
        return outputs[:2]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None or ctx.problem is None or torch.is_grad_enabled() or not is_plain(grad, grad_lse):
            return _through_operator(ctx, grad, grad_lse)
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad
        inputs, outputs = Inputs(saved[4], saved[5], saved[6], saved[7:], ctx.selection), Outputs(*saved[:4])
        needs_grad = NeedsGrad(needs[3], needs[4], needs[5], needs[6:], _is_wide(ctx))
        grads = backends.backward(ctx.problem, ctx.options[2], inputs, outputs, GradOutputs(grad, grad_lse), needs_grad)
        return _in_order(ctx, *grads[:3], *grads.terms)


def below_autograd(operator: Any, keys: Any, *arguments: Any) -> Any:
    # An autograd function turns both modes off, but the outer levels of `torch.func` have yet to see the call.
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True), torch._C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)  # type: ignore[attr-defined]


def no_forward_mode(ctx: Any, *tangents: Tensor) -> NoReturn:
    raise NotImplementedError("foveal's fused attention has no forward-mode derivative")


class _Attention(_SingleLevelFunction):
    jvp = staticmethod(no_forward_mode)
    backward = staticmethod(_through_operator)

    @staticmethod
    def forward(ctx: Any, keys: Any, options: tuple[Any, ...], wide: Tensor | None, *tensors: Tensor) -> Any:
        """`options` are the operator's arguments after the terms."""
        outputs = below_autograd(operators.attention_forward, keys, *tensors[:3], list(tensors[3:]), *options)
        save(ctx, (*outputs, *tensors), options[:-2])
        _keep_wide_query(ctx, wide)
        ctx.mark_non_differentiable(*outputs[2:])
        return outputs


class _AttentionBackward(_SingleLevelFunction):
    jvp = staticmethod(no_forward_mode)

    @staticmethod
    def forward(ctx: Any, operator: Any, keys: Any, arguments: tuple[Any, ...], *_watched: Tensor) -> Any:
        return tuple(below_autograd(operator, keys, *arguments))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise NotImplementedError("foveal's fused attention has no second derivative")


def _attention_kernel(keys: Any, query: Tensor, key: Tensor, value: Tensor, terms: list[Tensor], *rest: Any) -> Any:
    *options, is_lse_used, is_asked = rest
    tensors = query, key, value, *terms
    saves = is_asked or _needs_grad(*tensors)
    wide = wide_query(query) if is_lse_used and torch.is_grad_enabled() else None
    with enable_single_level_autograd_function():
        out, lse, *saved = _Attention.apply(keys, (*options, is_lse_used, saves), wide, *tensors)  # type: ignore[attr-defined]
    if saves and is_lse_used:
        remember_residual(out, saved[1])
    return out, lse, *(saved if saves == is_asked else [each.new_empty(0) for each in saved])


def backward_kernel(operator: Any, keys: Any, *arguments: Any) -> Any:
    watched = [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, Tensor)]
    with enable_single_level_autograd_function():
        return _AttentionBackward.apply(operator, keys, arguments, *watched)  # type: ignore[attr-defined]


operators.implement(operators.attention_forward, _attention_kernel, "Autograd", with_keyset=True)
operators.implement(
    operators.attention_gradients,
    functools.partial(backward_kernel, operators.attention_gradients),
    "Autograd",
    with_keyset=True,
)
