"""What the kernels for forward-mode and second derivatives take and give, beyond `contract`.

Both passes follow a *tangent*, a direction in which query, key, value and the terms move. The tangent pass gives the
outputs and their tangents. The Hessian pass gives the tangents of backward's gradients, with the outputs' gradients
held fixed. That is a Hessian-vector product, and every other second derivative is a sum of these and first ones.
"""

from __future__ import annotations

from typing import Generic, NamedTuple, Protocol, TypeVar

from ..planning.problem import Problem
from .contract import Gradients, GradOutputs, Inputs, NeedsGrad, Outputs

_T = TypeVar("_T")


class Duals(NamedTuple, Generic[_T]):
    """A call's inputs and their tangents."""

    primals: Inputs[_T]
    tangents: Inputs[_T]
    """In the same shapes and dtypes. They are zeros where a tensor has none. Terms that cannot have one repeat: those
    that are no floats, and those that a `score_mod` captures."""
    has_bias_tangents: bool
    """If not, kernels need not read those zeros."""


class TangentOutputs(NamedTuple, Generic[_T]):
    """The tangents of the output and the lse. They are contiguous, and 0 for a query that sees nothing."""

    out: _T
    lse: _T


class DerivativeKernels(Protocol):
    """As for `Kernels`, these see only problems that the backend supports and that are not empty."""

    def tangent(self, problem: Problem, duals: Duals, outputs: Outputs, tangent_outputs: TangentOutputs) -> None:
        """Write every element of both, with all that backward needs."""

    def hessian(
        self, problem: Problem, duals: Duals, outputs: Outputs, grad_outputs: GradOutputs, needs_grad: NeedsGrad
    ) -> Gradients:
        """Return the tangents of the gradients that `needs_grad` asks for."""
