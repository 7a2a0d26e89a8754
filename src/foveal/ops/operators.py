"""The `torch.library` operators, which compiled and exported programs call.

Exported programs store these schemas: new arguments go last and have defaults.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..backends.contract import Incoming, Inputs, Outputs, Wanted
from ..patterns import Pattern, decode
from ..planning import scoring
from ..planning.problem import Problem, describe, lse_dtype
from ..planning.scoring import Scoring
from .checks import call_of, check_options, check_tensor, check_together, checked_scale
from .terms import Scored, check_terms, checked_dropout, checked_softcap

NAMESPACE = re.sub(r"\W", "_", __name__.rsplit(".", 2)[0])
"""The package's own name, so that a copy loaded under another name does not clash with this one."""

LIBRARY = torch.library.Library(NAMESPACE, "DEF")


def define(function: Callable[..., Any]) -> Any:
    """Define an operator for every device, with the function's name and signature. `autograd` adds its derivative."""
    name = function.__name__
    LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()), tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(getattr(torch.ops, NAMESPACE), name).default
    implement(operator, torch._disable_dynamo(function), "CompositeExplicitAutograd")
    return operator


def implement(operator: Any, kernel: Callable[..., Any], key: str, with_keyset: bool = False) -> None:
    """Register the operator's kernel for a dispatch key.

    An AOTInductor package passes None in place of an empty list, so the kernel gets those turned back.
    """
    types = [None] * with_keyset + [argument.type for argument in operator._schema.arguments]
    lists = {place for place, kind in enumerate(types) if isinstance(kind, torch.ListType)}

    def with_lists(*arguments: Any) -> Any:
        return kernel(*[[] if each is None and place in lists else each for place, each in enumerate(arguments)])

    LIBRARY.impl(operator, with_lists, key, with_keyset=with_keyset)


def posed(inputs: Inputs, pattern: Pattern, scale: float | None, *scoring: Scoring) -> tuple[Problem, Inputs]:
    """The problem of a validated call, and its inputs with their selection if they need one."""
    query, value = inputs.query, inputs.value
    if pattern._has_geometry:
        return describe(query.shape, value.shape, query.dtype, query.device, pattern, scale, *scoring), inputs
    selection = pattern._selection(call_of(query, value))
    problem = describe(query.shape, value.shape, query.dtype, query.device, selection.rule, scale, *scoring)
    return problem, inputs._replace(selection=selection)


def checked_problem(
    inputs: Inputs, pattern: tuple[Any, ...], scale: float | None, backend: str | None, scored: Scored | None = None
) -> tuple[Problem, Inputs]:
    """Validates again, since an exported program reaches the operator without the public function."""
    query, key, value = inputs[:3]
    for name, tensor in zip(inputs._fields, (query, key, value), strict=False):
        check_tensor(name, tensor)
    decoded = decode(*pattern)
    check_together(query, key, value, decoded)
    check_options(False, backend)
    call = inputs, decoded, checked_scale(scale)
    if scored is None:
        return posed(*call)
    roles = scored.roles.split()
    check_terms(list(zip(roles, scored.terms, strict=True)), query, key, value, decoded)
    checked_softcap(scored.softcap)
    if (checked_dropout(scored.dropout_p) > 0) != (scoring.SEED in roles):
        raise ValueError(f"dropout_p and a seed come together, got {scored.dropout_p} and roles {scored.roles!r}")
    return posed(*call, scored.describe())


@define
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kind: str,
    numbers: Sequence[int],
    tensors: Sequence[Tensor],
    scale: float | None,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    problem, inputs = checked_problem(Inputs(query, key, value), (kind, numbers, tensors), scale, backend)
    return backends.forward(problem, backend, inputs)[:2]


@torch.library.register_fake(attention, lib=LIBRARY)
def _(query: Tensor, key: Tensor, value: Tensor, *_options: Any) -> tuple[Tensor, ...]:
    rows = query.shape[:-1]
    return query.new_empty((*rows, value.shape[-1])), query.new_empty(rows, dtype=lse_dtype(query.dtype))


@define
def attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    wanted: Sequence[bool],
    kind: str,
    numbers: Sequence[int],
    tensors: Sequence[Tensor],
    scale: float | None,
    backend: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """A gradient that is not wanted comes back without elements."""
    problem, inputs = checked_problem(Inputs(query, key, value), (kind, numbers, tensors), scale, backend)
    grads = backends.backward(
        problem,
        backend,
        inputs,
        Outputs(out, lse),
        Incoming(grad_out, grad_lse),
        Wanted(wanted[0], wanted[1], wanted[2]),
    )
    dq, dk, dv = _or_empty(grads[:3], inputs[:3], wanted)
    return dq, dk, dv


def _or_empty(grads: Sequence[Tensor | None], inputs: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor]:
    return [g if want and g is not None else t.new_empty(0) for g, t, want in zip(grads, inputs, wanted, strict=True)]


@torch.library.register_fake(attention_backward, lib=LIBRARY)
def _(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, wanted = arguments[:3], arguments[7]
    return tuple(t.new_empty(t.shape if want else 0) for t, want in zip(inputs, wanted, strict=True))


@define
def scored_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kind: str,
    numbers: Sequence[int],
    tensors: Sequence[Tensor],
    scale: float | None,
    backend: str | None,
    roles: str,
    terms: Sequence[Tensor],
    softcap: float | None,
    dropout_p: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Also returns the normaliser, which has no elements unless there is a bias."""
    scored = Scored(roles, terms, softcap, dropout_p)
    problem, inputs = checked_problem(
        Inputs(query, key, value, terms), (kind, numbers, tensors), scale, backend, scored
    )
    out, lse, normaliser = backends.forward(problem, backend, inputs)
    return out, lse, lse.new_empty(0) if normaliser is None else normaliser


@torch.library.register_fake(scored_attention, lib=LIBRARY)
def _(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> tuple[Tensor, ...]:
    lse = query.new_empty(query.shape[:-1], dtype=lse_dtype(query.dtype))
    biased = any(role in scoring.BIASES for role in options[5].split())
    return query.new_empty((*lse.shape, value.shape[-1])), lse, lse.new_empty(lse.shape if biased else 0)


@define
def scored_attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    normaliser: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    wanted: Sequence[bool],
    kind: str,
    numbers: Sequence[int],
    tensors: Sequence[Tensor],
    scale: float | None,
    backend: str | None,
    roles: str,
    terms: Sequence[Tensor],
    softcap: float | None,
    dropout_p: float,
) -> list[Tensor]:
    """`wanted` and the result list query, key, value and then the terms."""
    scored = Scored(roles, terms, softcap, dropout_p)
    problem, inputs = checked_problem(
        Inputs(query, key, value, terms), (kind, numbers, tensors), scale, backend, scored
    )
    outputs, incoming = Outputs(out, lse, normaliser if problem.scoring.biases else None), Incoming(grad_out, grad_lse)
    grads = backends.backward(
        problem, backend, inputs, outputs, incoming, Wanted(wanted[0], wanted[1], wanted[2], wanted[3:])
    )
    return _or_empty([*grads[:3], *grads.terms], [query, key, value, *terms], wanted)


@torch.library.register_fake(scored_attention_backward, lib=LIBRARY)
def _(*arguments: Any) -> list[Tensor]:
    inputs, wanted = (*arguments[:3], *arguments[15]), arguments[8]
    return [t.new_empty(t.shape if want else 0) for t, want in zip(inputs, wanted, strict=True)]


def one_by_one(operator: Callable[..., Sequence[Tensor]]) -> Callable[..., Any]:
    """A `vmap` rule that calls the operator for each entry: terms have gradients and dropout masks of their own."""

    def rule(info: Any, dims: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
        def entry(argument: Any, dim: Any, index: int) -> Any:
            if isinstance(dim, (list, tuple)):
                return [entry(item, each, index) for item, each in zip(argument, dim, strict=True)]
            if dim is None:
                return argument
            # Without entries, a call on zeros gives the shapes of the results.
            return argument.select(dim, index) if info.batch_size else argument.sum(dim, dtype=argument.dtype)

        calls = [operator(*entry(arguments, dims, index)) for index in range(max(info.batch_size, 1))]
        kind = type(calls[0])
        stacked = kind(torch.stack(each)[: info.batch_size] for each in zip(*calls, strict=True))  # type: ignore[call-arg]
        return stacked, kind(0 for _ in stacked)  # type: ignore[call-arg]

    return rule


def _fold_into_batch(operator: Callable[..., tuple[Tensor, ...]]) -> Callable[..., Any]:
    """A `vmap` rule for an operator whose tensors all start with the batch axis, unless the pattern holds some."""

    def rule(info: Any, dims: tuple[Any, ...], *arguments: Any) -> tuple[tuple[Tensor, ...], tuple[int | None, ...]]:
        if arguments[-3]:
            return one_by_one(operator)(info, dims, *arguments)

        def in_front(tensor: Tensor, dim: int | None) -> Tensor:
            return tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

        mapped = [in_front(a, dim) if isinstance(a, Tensor) else a for a, dim in zip(arguments, dims, strict=True)]
        results = operator(*(a.flatten(0, 1) if isinstance(a, Tensor) else a for a in mapped))
        unfolded = tuple(r.unflatten(0, mapped[0].shape[:2]) if r.ndim > 1 else r for r in results)
        return unfolded, tuple(0 if r.ndim > 1 else None for r in results)

    return rule


torch.library.register_vmap(attention, _fold_into_batch(attention), lib=LIBRARY)
torch.library.register_vmap(attention_backward, _fold_into_batch(attention_backward), lib=LIBRARY)
torch.library.register_vmap(scored_attention, one_by_one(scored_attention), lib=LIBRARY)
torch.library.register_vmap(scored_attention_backward, one_by_one(scored_attention_backward), lib=LIBRARY)
