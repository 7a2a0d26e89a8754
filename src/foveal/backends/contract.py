"""What a backend provides."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from ..patterns.selection import Selection
from ..planning.plan import Tiling
from ..planning.problem import Problem


class Inputs(NamedTuple):
    """Heads-last, with any strides."""

    query: Tensor
    key: Tensor
    value: Tensor
    terms: Sequence[Tensor] = ()
    """Those of the problem's scoring. A backend gets a tensor bias with four axes, and extra tokens as zeros where
    they are hidden. The others are contiguous, and but for a compressed bias in lse's dtype if they are floats. Slopes
    are `[batch or 1, heads]`."""
    selection: Selection | None = None
    """Of the problem's rule. Forward gets its padding as it came, and backward as zeros."""

    def cleared(self) -> Inputs:
        """With zeros for padded keys and values."""
        if self.selection is None or not self.selection.rule.has_padding:
            return self
        key, value = (self.selection.cleared(tensor, of_keys=True) for tensor in (self.key, self.value))
        return self._replace(key=key, value=value)


class Outputs(NamedTuple):
    """Contiguous."""

    out: Tensor
    lse: Tensor
    normaliser: Tensor | None = None
    """With a bias only, and shaped like `lse`: a probability is `exp(logit - lse) * normaliser`. It is 1 but for the
    rounding of `lse`, which under a huge bias swallows the whole log of the sum."""


class Incoming(NamedTuple):
    """The gradients of the outputs, with any strides."""

    out: Tensor
    lse: Tensor | None


class Wanted(NamedTuple):
    query: bool
    key: bool
    value: bool
    terms: Sequence[bool] = ()
    measured: bool = False
    """Whether deltas must be measured over the scores, and not taken from the rounded output."""


class Gradients(NamedTuple):
    """Contiguous. One that is not wanted may be missing."""

    query: Tensor | None
    key: Tensor | None
    value: Tensor | None
    terms: Sequence[Tensor | None] = ()
    """One for each term. A backend may give them in any float dtype."""


class Backend(Protocol):
    """`forward` and `backward` only see problems that the backend supports and that are not empty.

    `lse`, the normaliser and dropout are the same in every backend,
    so any of them can run the backward of another's forward.
    """

    def tiling(self, problem: Problem) -> Tiling:
        """How `forward` cuts the problem."""

    def forward(self, problem: Problem, inputs: Inputs, outputs: Outputs) -> None:
        """Write every element of `outputs`."""

    def backward(
        self, problem: Problem, inputs: Inputs, outputs: Outputs, incoming: Incoming, wanted: Wanted
    ) -> Gradients:
        """Bitwise repeatable while PyTorch's deterministic mode is on."""
