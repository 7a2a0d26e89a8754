"""Planning the launches of the tangent and Hessian passes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from ...._runtime import Buffer, Kernel, memoize
from ...planning import scoring as roles
from ...planning.halos import problem_width
from ...planning.problem import Problem, width_of
from ..common.bwd_preprocess import Statistics, empty_statistics, statistics
from ..common.extras import ExtraPass, are_wanted, extra_tensors
from ..common.key_means import key_means
from ..common.operands import per_row
from ..common.saving import RowOutputs
from ..common.score_mod import checking_function, pair_unit, score_mod_for
from ..contract import Gradients, GradOutputs, NeedsGrad, Outputs
from ..tangents import Duals, TangentOutputs
from .config import Config, Pass, is_wide
from .hessian_kernel import hessian_kernel
from .launches import Launches, prepare
from .refine_kernel import refine_kernel
from .tangent_kernel import tangent_kernel

_tangent, _hessian, _refine = Kernel(tangent_kernel), Kernel(hessian_kernel), Kernel(refine_kernel)


@dataclass(frozen=True)
class _Config(Config):
    bias_tangents: bool = False
    measures: bool = False
    """Whether the Hessian kernel runs its first pass, for the statistics' tangents."""
    summed_biases: tuple[str | None, ...] = ()
    """If the pass adds up `dS'` for some biases: the dtype of each one's sums, or None."""


class _Side(NamedTuple):
    """The primals or the tangents of a pass."""

    rows: Sequence[Buffer]
    columns: Sequence[Buffer]
    extras: Sequence[Buffer] = ()


@memoize
def _doubled(problem: Problem) -> Problem:
    """Return the problem that boxes are chosen for. A token and its tangent take the room of a head twice as wide."""
    width, example = 2 * problem_width(problem), problem.example
    return replace(problem, dim=width, value_dim=width, example=example and (_doubled(example[0]), example[1]))


def _prepare(problem: Problem, which: Pass, primals: _Side, tangents: _Side, duals: Duals | None) -> Launches:
    """Prepare a pass whose rows and columns are each a pair of operand lists. Extra tokens as rows have no `duals`."""
    unit, selection = 0, None
    if duals is not None:
        sides = duals[:2] if duals.has_bias_tangents else duals[:1]
        unit, selection = min(pair_unit(problem, side.terms) for side in sides), duals.primals.selection
    joined = ([*first, *second] for first, second in zip(primals, tangents, strict=True))
    launches = prepare(_doubled(problem), which, *joined, unit_of_pairs=unit, selection=selection)
    slices = launches.config.value_slices if width_of(problem.value_dim) == problem_width(problem) else 1
    dims: dict[str, Any] = {"dim": problem.dim, "value_dim": problem.value_dim, "tail": 0, "value_slices": slices}
    dims |= {"width": width_of(problem.dim, 16), "value_width": width_of(problem.value_dim, 16) // slices}
    config = _Config(**vars(launches.config) | dims, bias_tangents=bool(duals and duals.has_bias_tangents))
    (rows, columns), split, extras = launches.operands, len(primals.rows), len(primals.extras)
    own, extra = columns[:4], columns[4:]
    operands: Any = (rows[:split], rows[split:]), (own[:2] + extra[:extras], own[2:] + extra[extras:])
    return launches._replace(config=config, operands=operands)


def tangent(problem: Problem, duals: Duals, outputs: Outputs, tangent_outputs: TangentOutputs) -> None:
    primals, tangents = (
        _Side((side.query, out), side[1:3], extra_tensors(problem, side.terms))
        for side, out in zip(duals[:2], (outputs.out, tangent_outputs.out), strict=True)
    )
    selection, launches = duals.primals.selection, _prepare(problem, "forward", primals, tangents, duals)
    tangent_mod = score_mod_for(problem, duals.tangents.terms, selection)
    arguments = RowOutputs.of(outputs, problem.geometry.row_shape), tangent_outputs.lse, tangent_mod, problem.group
    with checking_function(problem, duals.primals) as checked:
        launches.variant(saves=True).add(_tangent, arguments, score_mod_for(problem, checked.terms, selection))


class _Hessian(NamedTuple):
    """What the Hessian's passes share. Each pair has the primals' and then the tangents'."""

    problem: Problem
    duals: Duals
    grad: Buffer
    stats: Sequence[Statistics]
    score_mods: Sequence[Any]

    def by_query(self, *written: Buffer) -> Launches:
        primals, tangents = (
            _Side((side.query, self.grad), side[1:3], extra_tensors(self.problem, side.terms))
            for side in self.duals[:2]
        )
        return _prepare(
            self.problem, "queries", primals, tangents._replace(rows=(*tangents.rows, *written)), self.duals
        )

    def add(self, launches: Launches, sums: Any = ()) -> None:
        arguments = *self.stats, self.score_mods[1], sums, self.problem.group
        launches.add(_hessian, arguments, self.score_mods[0])

    def add_key_passes(self, rows: Sequence[Buffer], tangent_rows: Sequence[Buffer]) -> None:
        """Add the launches whose rows are keys or extra tokens. Their results follow the rows' tangents."""
        primals, tangents = (
            _Side(own, (side.query, self.grad)) for own, side in zip((rows, tangent_rows), self.duals[:2], strict=True)
        )
        duals = None if self.problem.geometry.is_split else self.duals
        passes: tuple[Pass, ...] = ("keys", "values") if is_wide(_doubled(self.problem)) else ("keys",)
        for which in passes:
            launches = _prepare(self.problem, which, primals, tangents, duals)
            if self.problem.is_half and problem_width(self.problem) == 128:  # The sums are not doubled.
                launches = launches.variant(warps=min(launches.config.warps, 4))
            self.add(launches)


def _measure(call: _Hessian, lse: Buffer) -> Buffer | None:
    """Complete the statistics and their tangents. With a sink, return each query's part of its result."""
    problem, launches = call.problem, call.by_query()
    if not problem.is_half:  # In these boxes, its products are the very ones that the other passes compute.
        operands: Any = tuple(side[0] for side in launches.operands)
        launches._replace(operands=operands).add(_refine, (call.stats[0], problem.group), call.score_mods[0])
    of_sink = lse.new_empty(lse.shape) if roles.SINK in problem.scoring.places else None
    call.add(launches.variant(measures=True), () if of_sink is None else per_row(of_sink, problem.geometry.row_shape))
    return of_sink


def _bias_sums(problem: Problem, bias: Buffer) -> Buffer:
    """Return zeros for atomics to add to. They are float64 where many pairs share an element, as the sums grow long."""
    is_shared = bias.ndim != 4 or math.prod(bias.shape[2:]) != problem.queries * problem.keys
    return bias.new_full(bias.shape, 0, torch.float64 if is_shared else torch.float32)


def _add_query_pass(call: _Hessian, needs_grad: NeedsGrad, grads: list[Buffer | None]) -> Buffer | None:
    """Add the launches for the query and the biases. Return the query's result, and put the others among `grads`."""
    problem, (query, _, _, terms, selection, _) = call.problem, call.duals.primals
    sums = {at: _bias_sums(problem, terms[at]) for at in problem.scoring.biases if needs_grad.terms[at]}
    if not sums and not needs_grad.query:
        return None
    dq = query.new_empty(query.shape)
    if not sums:
        call.add(call.by_query(dq))
        return dq
    dtypes = tuple(str(sums[at].dtype) if at in sums else None for at in problem.scoring.biases)
    targets = score_mod_for(problem, [sums.get(at, term) for at, term in enumerate(terms)], selection)
    call.add(call.by_query(dq).variant(summed_biases=dtypes), targets)
    for at, total in sums.items():
        grads[at] = total
    return dq


def hessian(
    problem: Problem, duals: Duals, outputs: Outputs, grad_outputs: GradOutputs, needs_grad: NeedsGrad
) -> Gradients:
    primals, tangents, _ = duals
    means, tangent_means = (key_means(problem, side, needs_grad.query) for side in (primals, tangents))
    stats = (
        statistics(problem, primals, outputs, grad_outputs, means),
        empty_statistics(problem, outputs.lse, tangent_means),
    )
    score_mods = [score_mod_for(problem, side.terms, side.selection) for side in (primals, tangents)]
    call = _Hessian(problem, duals, grad_outputs.out, stats, score_mods)
    grads: list[Buffer | None] = [None] * len(primals.terms)
    if (of_sink := _measure(call, outputs.lse)) is not None and needs_grad.terms[
        at := problem.scoring.places[roles.SINK]
    ]:
        grads[at] = of_sink.apply(torch.sum, tuple(range(of_sink.ndim - 1)))
    dk = dv = None
    if needs_grad.key or needs_grad.value:
        dk, dv = (tensor.new_empty(tensor.shape) for tensor in primals[1:3])
        call.add_key_passes(primals[1:3], (*tangents[1:3], dk, dv))
    if are_wanted(problem, needs_grad):
        extra, extra_tangents = (
            ExtraPass.of(problem, extra_tensors(problem, side.terms), score_mod, own)
            for side, score_mod, own in zip((primals, tangents), score_mods, stats, strict=True)
        )
        both = (extra.stats, extra_tangents.stats), (extra.score_mod, extra_tangents.score_mod)
        _Hessian(extra.problem, duals, call.grad, *both).add_key_passes(extra[3:5], extra_tangents[3:])
        extra_tangents.collect(grads)
    return Gradients(_add_query_pass(call, needs_grad, grads), dk, dv, grads)
