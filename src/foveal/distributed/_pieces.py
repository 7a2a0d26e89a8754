"""Run the pieces of a call that a rank computes between transfers. Each piece is one call of a backend."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._core import passes
from .._core.kernels.contract import GradOutputs, Inputs, NeedsGrad, Outputs, Save
from .._core.kernels.dropout import SPREAD
from .._core.kernels.support import WIDEST
from .._core.ops.adaptive import with_blocks_chosen
from .._core.ops.checks import call_of
from .._core.ops.operators import describe_call
from .._core.ops.prepare import prepare_cached
from .._core.ops.terms import Scored
from .._core.patterns import Pattern
from .._core.patterns.adaptive import is_adaptive
from .._core.patterns.base import Shape
from .._core.planning import scoring as roles
from .._core.planning.problem import Problem, lse_dtype

Trio = Sequence[Tensor]
"""Query, key and value."""
_ONCE_PER_QUERY = roles.SINK, roles.EXTRA_KEY, roles.EXTRA_VALUE, roles.EXTRA_MASK


@dataclass(frozen=True)
class Job:
    """The call that the ranks agreed on, without its operands."""

    pattern: Pattern
    queries: Shape
    keys: Shape
    """The token shapes of the whole tensors."""
    query_slices: tuple[range, ...]
    key_slices: tuple[range, ...]
    """Each rank's slice of the keys' first token axis, as `query_slices` has for the queries."""
    heads: int
    kv_heads: int
    scale: float | None
    backend: str | None
    roles: tuple[str, ...]
    softcap: float | None
    dropout_p: float
    return_lse: bool
    chosen: dict[int, Pattern] = field(default_factory=dict, compare=False)
    """By a piece's number, the pattern with the blocks that an `Adaptive` chose in forward."""


class Piece(NamedTuple):
    """One call of a backend: its pattern, and where its operands lie in the whole tensors."""

    pattern: Pattern
    rows: range
    columns: range
    heads: range
    kv_heads: range
    number: int
    """Its index among the rank's pieces, which gives it a dropout seed of its own."""
    is_first: bool = True
    """Whether it takes the sink and the extra tokens, which a query must meet once."""


class Exchange(Protocol):
    """A way to move tokens between ranks around the pieces that each computes."""

    def forward(self, kernels: Kernels, inputs: Trio) -> tuple[Tensor, Tensor, Any]:
        """Return the rank's output and lse, and the tensors that backward needs, in nested lists and tuples."""

    def backward(self, kernels: Kernels, kept: Any, grad_outputs: GradOutputs) -> Sequence[Tensor | None]:
        """Return the gradients of the rank's query, key and value that `kernels` needs, in any float dtype."""


def along(tensor: Tensor, axis: int, part: range, start: int = 0) -> Tensor:
    """Narrow `tensor` to the range `part` on an axis, where the tensor's first element has the index `start`."""
    return tensor.narrow(axis, part.start - start if part else 0, len(part))


def make_accumulator(tensor: Tensor) -> Tensor:
    """Return zeros in the tensor's shape, in the dtype that sums are kept in."""
    return tensor.new_zeros(tensor.shape, dtype=lse_dtype(tensor.dtype))


class Kernels:
    """Runs a rank's pieces, and sums their gradients of the terms."""

    def __init__(
        self, job: Job, rank: int, terms: Sequence[Tensor], needs_grad: Sequence[bool] = (), save: Save = Save.NOTHING
    ) -> None:
        """Allocate the terms' accumulators. In backward, `needs_grad` covers query, key, value and each term."""
        self._job, self._rank, self._terms, self.needs_grad = job, rank, terms, needs_grad[:3]
        self._save = save
        self.score_scale = 1.0
        """The factor that turns the row maxima of `forward` into logits. It is the same for all pieces."""
        self.totals = [
            make_accumulator(term) if want else None for term, want in zip(terms, needs_grad[3:], strict=False)
        ]

    def forward(self, piece: Piece, inputs: Trio, *, is_merged: bool = False) -> Outputs:
        """Run a piece forward. With `is_merged`, the outputs hold what a merge with other pieces needs."""
        results, save = [], Save.FOR_MERGE if is_merged else self._save
        for channels in _split_channels(inputs[2]):
            problem, piece_inputs = self._make_problem(piece, inputs, channels)
            results.append(passes.forward(problem, self._job.backend, piece_inputs, save))
            self.score_scale = problem.score_scale
        if len(results) == 1:
            return results[0]
        residuals = [each.residual for each in results if each.residual is not None]
        residual = _concatenate(residuals) if len(residuals) == len(results) else None
        return results[0]._replace(out=_concatenate([each.out for each in results]), residual=residual)

    def backward(
        self, piece: Piece, inputs: Trio, outputs: Outputs, grad_outputs: GradOutputs, *, is_merged: bool = False
    ) -> list[Tensor | None]:
        """Return a piece's dq, dk and dv, and add its gradients of the terms to `totals`."""
        places, (query, key, value) = self._select_terms(piece), self.needs_grad
        needs_grad = NeedsGrad(query, key, value, [self.totals[at] is not None for at in places], is_merged)
        results = []
        for channels in _split_channels(inputs[2]):
            problem, piece_inputs = self._make_problem(piece, inputs, channels)
            residual = None if outputs.residual is None else along(outputs.residual, -1, channels)
            own = outputs._replace(out=along(outputs.out, -1, channels), residual=residual)
            coming = GradOutputs(along(grad_outputs.out, -1, channels), None if channels.start else grad_outputs.lse)
            grads = passes.backward(problem, self._job.backend, piece_inputs, own, coming, needs_grad)
            for at, grad in zip(places, grads.terms, strict=False):
                if (total := self.totals[at]) is not None and grad is not None:
                    self._slice_term(self._job.roles[at], total, piece, channels).add_(grad)
            results.append(grads[:3])
        slices: list[Any] = list(zip(*results, strict=True))
        return [
            None if not want else parts[0] if len(parts) == 1 else join(parts)
            for want, parts, join in zip(self.needs_grad, slices, (_sum_parts, _sum_parts, _concatenate), strict=True)
        ]

    def _select_terms(self, piece: Piece) -> list[int]:
        """Return the indices of the terms that a piece takes."""
        return [at for at, role in enumerate(self._job.roles) if piece.is_first or role not in _ONCE_PER_QUERY]

    def _make_problem(self, piece: Piece, inputs: Trio, channels: range) -> tuple[Problem, Inputs]:
        job, (query, key, value), places = self._job, inputs, self._select_terms(piece)
        terms = [self._slice_term(job.roles[at], self._terms[at], piece, channels) for at in places]
        scored = Scored(" ".join([job.roles[at] for at in places]), terms, job.softcap, job.dropout_p)
        scoring = [scored.describe()] if terms or job.softcap is not None else []
        if piece.number not in job.chosen and is_adaptive(piece.pattern):  # The piece holds all tokens of its heads.
            job.chosen[piece.number] = with_blocks_chosen(piece.pattern, query, key, job.scale)
        pattern = job.chosen.get(piece.number, piece.pattern)
        pattern = pattern if pattern._has_geometry else prepare_cached(pattern, call_of(query, key))
        return describe_call(Inputs(query, key, along(value, -1, channels), terms), pattern, job.scale, *scoring)

    def _slice_term(self, role: str, term: Tensor, piece: Piece, channels: range) -> Tensor:
        """Return the view of a term, or of its gradient, that a piece reads. A seed becomes the piece's own."""
        if role == roles.TENSOR:
            term = term[(None,) * (4 - term.ndim)]
            numbers = _token_numbers(piece.rows, self._job.queries), _token_numbers(piece.columns, self._job.keys)
            for axis, part in enumerate((piece.heads, *numbers), 1):
                term = term if term.shape[axis] == 1 else along(term, axis, part)
            return term
        if role in (roles.TABLE, roles.SINK):
            return along(term, 0, piece.heads)
        if role in (roles.SLOPES, roles.END_SLOPES):
            return along(term, -1, piece.heads)
        if role in (roles.EXTRA_KEY, roles.EXTRA_VALUE):
            term = along(term, 2, piece.kv_heads)
            return along(term, -1, channels) if role == roles.EXTRA_VALUE else term
        if role == roles.SEED:  # Pieces number their pairs from 0, and ranks may well seed their generators alike.
            salt = (piece.number * len(self._job.query_slices) + self._rank) * SPREAD
            return term ^ ((salt + 2**31) % 2**32 - 2**31)
        return term


def _token_numbers(part: range, shape: Shape) -> range:
    """Return the row-major numbers of the tokens in this part of the first axis."""
    inner = math.prod(shape[1:])
    return range(part.start * inner, part.stop * inner)


def _split_channels(value: Tensor) -> list[range]:
    """Split the value's channels into slices that a kernel can take."""
    width = value.shape[-1]
    return [range(start, min(start + WIDEST, width)) for start in range(0, max(width, 1), WIDEST)]


def _sum_parts(parts: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(parts)).sum(0)


def _concatenate(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts), -1)
