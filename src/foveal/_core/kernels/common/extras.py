"""The gradients of extra tokens, as a problem of its own.

Every query sees every extra token, so a few tiles would each walk all queries. Several copies of the extra tokens share
that work out instead, and their gradients are added up afterwards.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...._runtime import Buffer
from ...patterns.geometry import Band, Geometry, Part
from ...planning.problem import Problem
from ...planning.scoring import EXTRA_KEY, EXTRA_VALUE
from ..contract import NeedsGrad
from .bwd_preprocess import Statistics, in_token_order
from .score_mod import ScoreMod, steps_of

_TILE = 128  # Extra tokens.
_LEAST_SHARE = 256  # Queries; more than any kernel's box, so that no copy is left without one.
_WAVES = 2


def extra_tensors(problem: Problem, terms: Sequence[Buffer]) -> tuple[Buffer, ...]:
    """Return the extra keys and values, if there are any."""
    places = problem.scoring.places
    return (terms[places[EXTRA_KEY]], terms[places[EXTRA_VALUE]]) if problem.scoring.extras else ()


def are_wanted(problem: Problem, needs_grad: NeedsGrad) -> bool:
    places = problem.scoring.places
    return problem.scoring.extras > 0 and (needs_grad.terms[places[EXTRA_KEY]] or needs_grad.terms[places[EXTRA_VALUE]])


def _over_copies(problem: Problem) -> Problem:
    extras, queries = problem.scoring.extras, problem.queries
    programs = _WAVES * (problem.hardware.multiprocessors if problem.hardware else 2)
    tiles = problem.batch * problem.kv_heads * -(-extras // _TILE)
    copies = max(min(-(-programs // tiles), queries // _LEAST_SHARE), 1)
    part = Part((Band.whole(1, 1), Band.whole(1, 1), Band.whole(queries, extras)), (range(copies), range(1), range(1)))
    geometry = Geometry((1, 1, queries), (copies, 1, extras), (part,), (copies, 1, 1), is_split=True)
    return dataclasses.replace(problem, geometry=geometry, rule=None)


class ExtraPass(NamedTuple):
    """What a pass with keys as rows takes, to have extra tokens as rows."""

    problem: Problem
    score_mod: ScoreMod
    stats: Statistics
    key: Buffer
    value: Buffer
    key_grad: Buffer
    value_grad: Buffer

    @staticmethod
    def of(
        problem: Problem, tensors: Sequence[Buffer], score_mod: ScoreMod | tuple[()], stats: Statistics
    ) -> ExtraPass:
        """Prepare the extra tokens' pass. `stats` must be complete, or their kernels launched."""
        assert isinstance(score_mod, ScoreMod)
        over = _over_copies(problem)
        copies = over.geometry.column_shape[0]
        key, value = (t.apply(lambda t: t[:, None, None].expand(-1, copies, -1, -1, -1, -1)) for t in tensors)
        score_mod = score_mod._replace(biases=(), table_dilation=(), query_steps=steps_of(over.geometry.row_shape))
        grads = key.new_empty(key.shape), value.new_empty(value.shape)
        return ExtraPass(over, score_mod, in_token_order(stats, problem), key, value, *grads)

    def collect(self, grads: list[Buffer | None]) -> None:
        """Put the gradients among those of the terms."""
        for role, copies in ((EXTRA_KEY, self.key_grad), (EXTRA_VALUE, self.value_grad)):
            total = copies[:, 0, 0] if copies.shape[1] == 1 else copies.apply(torch.sum, (1, 2))
            grads[self.problem.scoring.places[role]] = total
