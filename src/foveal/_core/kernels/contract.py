"""What a backend provides."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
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


class Save(IntEnum):
    """What forward writes beyond the output and the lse."""

    NOTHING = 0
    FOR_BACKWARD = 1
    """The row statistics, and the residual if the backend's backward reads it."""
    FOR_MERGE = 2
    """Both."""


class Outputs(NamedTuple):
    """Contiguous. `Save` says when there are the last two."""

    out: Tensor
    lse: Tensor
    row_stats: Tensor | None = None
    """`[*lse.shape, 2]`: a row's maximum score and the log of its sum. They stay apart because a large maximum would
    absorb the log. A probability is `exp((score - row_max) * problem.score_scale - log_sum)`. The maximum may be
    approximate, and both are 0 for a row that sees nothing."""
    residual: Tensor | None = None
    """In half precision, a further byte of each element of `out`: see `backends.residual`."""


class GradOutputs(NamedTuple):
    """The gradients of the outputs, with any strides."""

    out: Tensor
    lse: Tensor | None


class NeedsGrad(NamedTuple):
    query: bool
    key: bool
    value: bool
    terms: Sequence[bool] = ()
    wide_query: bool = False
    """Asks for the query's gradient in float32, because it is one term of a sum whose terms cancel. The
    kernel for shared halos does not follow it."""


class Gradients(NamedTuple):
    """Contiguous. One that is not wanted may be missing."""

    query: Tensor | None
    key: Tensor | None
    value: Tensor | None
    terms: Sequence[Tensor | None] = ()
    """One for each term. A backend may give them in any float dtype."""


class Backend(Protocol):
    """`forward` and `backward` only see problems that the backend supports and that are not empty.

    The outputs and dropout mean the same in every backend, so any of them can run the backward of another's forward.
    """

    def tiling(self, problem: Problem) -> Tiling:
        """How `forward` cuts the problem."""

    def reads_residual(self, problem: Problem) -> bool:
        """Whether its half-precision backward takes `out · grad_out` from the saved output."""

    def forward(self, problem: Problem, inputs: Inputs, outputs: Outputs) -> None:
        """Write every element of `outputs`."""

    def backward(
        self, problem: Problem, inputs: Inputs, outputs: Outputs, grad_outputs: GradOutputs, needs_grad: NeedsGrad
    ) -> Gradients:
        """Bitwise repeatable while PyTorch's deterministic mode is on."""
