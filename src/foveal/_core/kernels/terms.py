"""A call's terms in the forms that backends take, and their gradients back in the forms that came."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..planning import scoring as roles
from ..planning.problem import Problem, lse_dtype

_LARGEST = torch.finfo(torch.float32).max


def addressable(captured: Tensor) -> Tensor:
    """Return a function's tensor with strides that fit an int32 in bytes. A large one needs that on its last axis."""
    strides = captured.stride()[-1 if captured.nbytes >= 2**31 else 0 :]
    return captured.contiguous() if strides and max(strides) * captured.itemsize >= 2**31 else captured


def prepared(problem: Problem, terms: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """See `contract.Inputs`."""
    places, sums = problem.scoring.places, lse_dtype(problem.dtype)
    result = []
    for (role, _, _), term in zip(problem.scoring.terms, terms, strict=True):
        if role == roles.CAPTURED:
            result.append(addressable(term))
            continue
        if term.dtype == torch.float64 != sums:  # What is finite stays so.
            term = torch.where(term.isinf(), term, term.clamp(-_LARGEST, _LARGEST)).to(sums)
        if role == roles.TENSOR:
            term = term if term.ndim == 4 else term[(None,) * (4 - term.ndim)]
        elif role == roles.BLOCKS:
            term = term.contiguous()
        elif role in (roles.EXTRA_KEY, roles.EXTRA_VALUE):
            if roles.EXTRA_MASK in places:  # Padding may hold anything, and a weight of 0 does not hide a NaN.
                term = torch.where(terms[places[roles.EXTRA_MASK]][:, :, None, None], term, 0)
        else:
            term = (term.to(sums) if term.dtype != sums and term.is_floating_point() else term).contiguous()
            if role in (roles.SLOPES, roles.END_SLOPES) and term.ndim == 1:
                term = term.unsqueeze(0)
        result.append(term)
    return tuple(result)


def restored(
    terms: Sequence[Tensor], grads: Sequence[Tensor | None], needs_grad: Sequence[bool]
) -> list[Tensor | None]:
    """A backend may leave out the gradient of a term that cannot reach the results."""
    return [
        None if not want else term.new_zeros(term.shape) if grad is None else grad.to(term.dtype).view_as(term)
        for term, grad, want in zip(terms, grads, needs_grad, strict=True)
    ]
