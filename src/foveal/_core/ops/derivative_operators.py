"""The operators for attention's forward-mode and second derivatives. Their schemas are stored, as in `operators`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import derivatives
from ..kernels.contract import GradOutputs, Inputs, NeedsGrad, Outputs
from .operators import LIBRARY, _fake_forward, _fold_into_batch, checked_problem, define, vmap_by_loop
from .terms import Scored

CALL_LENGTH = 12
"""The number of arguments, from the query on, that all of attention's operators start with."""


def pack_tangents(primals: Sequence[Tensor], tangents: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """Turn the tangents of query, key, value and the terms into the five arguments that operators take for them."""
    cast = [None if each is None else each.to(primal.dtype) for primal, each in zip(primals, tangents, strict=True)]
    return *cast[:3], [each for each in cast[3:] if each is not None], [each is not None for each in cast[3:]]


def unpack_tangents(packed: Sequence[Any]) -> list[Tensor | None]:
    """Undo `pack_tangents`."""
    query, key, value, of_terms, has_tangent = packed
    unused = iter(of_terms)
    return [query, key, value, *[next(unused) if has else None for has in has_tangent]]


def _checked_tangents(inputs: Inputs, *packed: Any) -> list[Tensor | None]:
    """Unpack the tangents, and validate them: kernels read them by their primals' sizes."""
    tangents = unpack_tangents(packed)
    for primal, tangent in zip((*inputs[:3], *inputs.terms), tangents, strict=True):
        if tangent is not None and (got := _outline(tangent)) != _outline(primal):
            raise ValueError(f"a tangent must have its primal's shape, dtype and device {_outline(primal)}, got {got}")
    return tangents


def _outline(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.dtype, tensor.device


@define
def attention_with_tangents(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    terms: Sequence[Tensor],
    kind: str,
    numbers: Sequence[int],
    tensors: Sequence[Tensor],
    scale: float | None,
    backend: str | None,
    roles: str,
    softcap: float | None,
    dropout_p: float,
    query_tangent: Tensor | None,
    key_tangent: Tensor | None,
    value_tangent: Tensor | None,
    term_tangents: Sequence[Tensor],
    has_tangent: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the fields of `Outputs`, as backward needs them, and then the tangents of the output and the lse.

    `term_tangents` belong to the terms that `has_tangent` marks.
    """
    scored, pattern = Scored(roles, terms, softcap, dropout_p), (kind, numbers, tensors)
    problem, inputs = checked_problem(Inputs(query, key, value, terms), pattern, scale, backend, scored)
    tangents = _checked_tangents(inputs, query_tangent, key_tangent, value_tangent, term_tangents, has_tangent)
    (out, lse, row_stats, residual), tangent_outputs = derivatives.tangent(problem, backend, inputs, tangents)
    assert row_stats is not None
    return out, lse, row_stats, out.new_empty(0, dtype=torch.int8) if residual is None else residual, *tangent_outputs


@torch.library.register_fake(attention_with_tangents, lib=LIBRARY)
def _(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Tensor, ...]:
    outputs = _fake_forward(query, key, value, True)
    return *outputs, torch.empty_like(outputs[0]), torch.empty_like(outputs[1])


@define
def attention_hessian(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    terms: Sequence[Tensor],
    kind: str,
    numbers: Sequence[int],
    tensors: Sequence[Tensor],
    scale: float | None,
    backend: str | None,
    roles: str,
    softcap: float | None,
    dropout_p: float,
    query_tangent: Tensor | None,
    key_tangent: Tensor | None,
    value_tangent: Tensor | None,
    term_tangents: Sequence[Tensor],
    has_tangent: Sequence[bool],
    out: Tensor,
    lse: Tensor,
    row_stats: Tensor,
    residual: Tensor | None,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    needs_grad: Sequence[bool],
) -> list[Tensor]:
    """Return the tangents of what `attention_gradients` gives, with `grad_out` and `grad_lse` held fixed."""
    scored, pattern = Scored(roles, terms, softcap, dropout_p), (kind, numbers, tensors)
    problem, inputs = checked_problem(Inputs(query, key, value, terms), pattern, scale, backend, scored)
    tangents = _checked_tangents(inputs, query_tangent, key_tangent, value_tangent, term_tangents, has_tangent)
    outputs = Outputs(out, lse, row_stats, residual if problem.is_half else None)
    needs = NeedsGrad(needs_grad[0], needs_grad[1], needs_grad[2], needs_grad[3:])
    grads = derivatives.hessian(problem, backend, inputs, tangents, outputs, GradOutputs(grad_out, grad_lse), needs)
    listed = zip(grads, (query, key, value, *terms), strict=True)
    return [like.new_empty(0) if grad is None else grad for grad, like in listed]


@torch.library.register_fake(attention_hessian, lib=LIBRARY)
def _(query: Tensor, key: Tensor, value: Tensor, terms: Sequence[Tensor], *others: Any) -> list[Tensor]:
    listed = zip((query, key, value, *terms), others[-1], strict=True)
    return [tensor.new_empty(tensor.shape if is_needed else 0) for tensor, is_needed in listed]


def _vmap_tangents(info: Any, dims: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
    """Map the operator. Where only tangents are mapped, as in `jacfwd`, the primal outputs stay unmapped."""
    if not info.batch_size:
        return vmap_by_loop(attention_with_tangents)(info, dims, *arguments)
    results, out_dims = _fold_into_batch(attention_with_tangents)(info, dims, *arguments)
    if any(dim is not None for dim in (*dims[:3], *dims[3], *dims[6])):
        return results, out_dims
    primals = (each if dim is None else each[0].clone() for each, dim in zip(results[:4], out_dims, strict=False))
    return (*primals, *results[4:]), (None, None, None, None, *out_dims[4:])


torch.library.register_vmap(attention_with_tangents, _vmap_tangents, lib=LIBRARY)
torch.library.register_vmap(attention_hessian, _fold_into_batch(attention_hessian), lib=LIBRARY)
