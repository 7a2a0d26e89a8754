"""What a backend provides."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from torch import Tensor

from ..planning.plan import Tiling
from ..planning.problem import Problem


class Inputs(NamedTuple):
    """Heads-last, with any strides."""

    query: Tensor
    key: Tensor
    value: Tensor


class Outputs(NamedTuple):
    """Contiguous."""

    out: Tensor
    lse: Tensor


class Incoming(NamedTuple):
    """The gradients of the outputs, with any strides."""

    out: Tensor
    lse: Tensor | None


class Wanted(NamedTuple):
    query: bool
    key: bool
    value: bool


class Gradients(NamedTuple):
    """Contiguous. One that is not wanted may be missing."""

    query: Tensor | None
    key: Tensor | None
    value: Tensor | None


class Backend(Protocol):
    """`forward` and `backward` only see problems that the backend supports and that are not empty.

    `lse` means the same in every backend, so any of them can run the backward of another's forward.
    """

    def tiling(self, problem: Problem) -> Tiling:
        """How `forward` cuts the problem."""

    def forward(self, problem: Problem, inputs: Inputs, outputs: Outputs) -> None:
        """Write every element of `outputs`."""

    def backward(
        self, problem: Problem, inputs: Inputs, outputs: Outputs, incoming: Incoming, wanted: Wanted
    ) -> Gradients:
        """Bitwise repeatable while PyTorch's deterministic mode is on."""
