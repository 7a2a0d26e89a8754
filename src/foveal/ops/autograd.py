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

from .. import backends
from ..backends.contract import Incoming, Inputs, Outputs, Wanted
from ..patterns import Pattern, encode
from ..patterns.blocks import unexpanded
from ..patterns.prepared import Prepared
from ..patterns.selection import Selection
from ..planning.problem import Problem
from . import operators
from .prepare import remembered
from .terms import Scored

_Posed = tuple[Problem, Selection | None]
_PLAIN = (Tensor, torch.nn.Parameter)


def attend(
    query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, scale: float | None, backend: str | None
) -> tuple[Tensor, Tensor]:
    """The output and lse of a validated call."""
    if not is_plain(query, key, value, *pattern._tensors()):
        return operators.attention(query, key, value, *encode(pattern), scale, backend)
    if not pattern._has_geometry:
        pattern = remembered(pattern, query, key)
    problem, inputs = operators.posed(Inputs(query, key, value), pattern, scale)
    if torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad):
        return _Direct.apply(query, key, value, (problem, inputs.selection), (pattern, scale, backend))
    return backends.forward(problem, backend, inputs)[:2]


def attend_scored(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern,
    scale: float | None,
    backend: str | None,
    scored: Scored,
) -> tuple[Tensor, Tensor]:
    """The same for a call that changes its scores."""
    roles, terms, softcap, dropout_p = scored
    if not is_plain(query, key, value, *terms, *pattern._tensors()):
        return operators.scored_attention(query, key, value, *encode(pattern), scale, backend, *scored)[:2]
    if not pattern._has_geometry:
        pattern = remembered(pattern, query, key)
    problem, inputs = operators.posed(Inputs(query, key, value, terms), pattern, scale, scored.describe())
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (query, key, value, *terms)):
        options = pattern, scale, backend, roles, softcap, dropout_p
        return _DirectScored.apply((problem, inputs.selection), options, query, key, value, *terms)
    return backends.forward(problem, backend, inputs)[:2]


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
    """`options` are the operators' trailing arguments, in which a pattern may stand for its three.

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
    """One from inference mode has no version by which to refuse a change, so backward gets a copy."""
    if tensor.is_inference() and any(ctx.needs_input_grad):
        return unexpanded(tensor).clone().expand_as(tensor)
    return tensor


def restored(ctx: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The call's own saved tensors, and its options as the operators take them."""
    saved, options = ctx.saved_tensors, ctx.options
    if isinstance(options[0], Pattern):
        return saved, (*encode(options[0]), *options[1:])
    return saved[: ctx.count], (*options[:2], list(saved[ctx.count :]), *options[3:])


def _through_operator(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    wanted, (saved, options) = list(ctx.needs_input_grad[:3]), restored(ctx)
    grad = torch.zeros_like(saved[3]) if grad is None else grad
    grads = operators.attention_backward(*saved, grad, grad_lse, wanted, *options)
    return *(g if want else None for g, want in zip(grads, wanted, strict=True)), None, None


class _Direct(torch.autograd.Function):
    """Has no `setup_context`, which would make `apply` inspect its signature on every call."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, posed: _Posed, options: tuple[Any, ...]
    ) -> tuple[Tensor, Tensor]:
        ctx.problem, ctx.selection = posed
        out, lse, _ = backends.forward(ctx.problem, options[-1], Inputs(query, key, value, (), ctx.selection))
        save(ctx, (query, key, value, out, lse), options)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None or ctx.problem is None or torch.is_grad_enabled() or not is_plain(grad, grad_lse):
            return _through_operator(ctx, grad, grad_lse)
        saved, wanted, incoming = ctx.saved_tensors, Wanted(*ctx.needs_input_grad[:3]), Incoming(grad, grad_lse)
        inputs, outputs = Inputs(saved[0], saved[1], saved[2], (), ctx.selection), Outputs(*saved[3:])
        return *backends.backward(ctx.problem, ctx.options[-1], inputs, outputs, incoming, wanted)[:3], None, None


def _scored_through_operator(
    ctx: Any, grad: Tensor | None, grad_lse: Tensor | None, *_: Tensor | None
) -> tuple[Tensor | None, ...]:
    """Scored functions take their options without the terms, which follow the value as tensors of their own."""
    (query, key, value, out, lse, normaliser, *terms), options = restored(ctx)
    wanted = list(ctx.needs_input_grad[2:])
    saved = query, key, value, out, lse, lse.new_empty(0) if normaliser is None else normaliser
    grad = torch.zeros_like(out) if grad is None else grad
    grads = operators.scored_attention_backward(*saved, grad, grad_lse, wanted, *options[:6], terms, *options[6:])
    return None, None, *(g if want else None for g, want in zip(grads, wanted, strict=True))


class _DirectScored(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, posed: _Posed, options: tuple[Any, ...], *tensors: Any) -> tuple[Tensor, Tensor]:
        query, key, value, *terms = tensors
        ctx.problem, ctx.selection = posed
        outputs = backends.forward(ctx.problem, options[2], Inputs(query, key, value, terms, ctx.selection))
        save(ctx, (query, key, value, *outputs, *terms), options)
        return outputs[:2]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None or ctx.problem is None or torch.is_grad_enabled() or not is_plain(grad, grad_lse):
            return _scored_through_operator(ctx, grad, grad_lse)
        query, key, value, out, lse, normaliser, *terms = ctx.saved_tensors
        inputs, outputs = Inputs(query, key, value, terms, ctx.selection), Outputs(out, lse, normaliser)
        needs = ctx.needs_input_grad
        wanted = Wanted(needs[2], needs[3], needs[4], needs[5:])
        grads = backends.backward(ctx.problem, ctx.options[2], inputs, outputs, Incoming(grad, grad_lse), wanted)
        return None, None, *grads[:3], *grads.terms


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
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, keys: Any, options: tuple[Any, ...]) -> Any:
        outputs = below_autograd(operators.attention, keys, query, key, value, *options)
        save(ctx, (query, key, value, *outputs), options)
        return outputs


class _ScoredAttention(_SingleLevelFunction):
    jvp = staticmethod(no_forward_mode)
    backward = staticmethod(_scored_through_operator)

    @staticmethod
    def forward(ctx: Any, keys: Any, options: tuple[Any, ...], *tensors: Tensor) -> Any:
        inputs, terms = tensors[:3], list(tensors[3:])
        outputs = below_autograd(operators.scored_attention, keys, *inputs, *options[:6], terms, *options[6:])
        save(ctx, (*inputs, *outputs, *terms), options)
        ctx.mark_non_differentiable(outputs[2])
        return outputs


class _AttentionBackward(_SingleLevelFunction):
    jvp = staticmethod(no_forward_mode)

    @staticmethod
    def forward(ctx: Any, operator: Any, keys: Any, arguments: tuple[Any, ...], *_watched: Tensor) -> Any:
        return tuple(below_autograd(operator, keys, *arguments))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise NotImplementedError("foveal's fused attention has no second derivative")


def _attention_kernel(keys: Any, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Any:
    with enable_single_level_autograd_function():
        return _Attention.apply(query, key, value, keys, options)  # type: ignore[attr-defined]


def _scored_attention_kernel(keys: Any, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Any:
    with enable_single_level_autograd_function():
        others = *options[:6], *options[7:]
        return _ScoredAttention.apply(keys, others, query, key, value, *options[6])  # type: ignore[attr-defined]


def backward_kernel(operator: Any, keys: Any, *arguments: Any) -> Any:
    watched = [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, Tensor)]
    with enable_single_level_autograd_function():
        return _AttentionBackward.apply(operator, keys, arguments, *watched)  # type: ignore[attr-defined]


for _name, _kernel in {
    "attention": _attention_kernel,
    "scored_attention": _scored_attention_kernel,
    "attention_backward": functools.partial(backward_kernel, operators.attention_backward),
    "scored_attention_backward": functools.partial(backward_kernel, operators.scored_attention_backward),
}.items():
    operators.implement(getattr(operators, _name), _kernel, "Autograd", with_keyset=True)
