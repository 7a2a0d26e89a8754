"""Soft dilation and erosion over gathered tiles, `[tiles, heads, tokens, dim]`.

A tile holds whole rows, so backward takes its weights anew and needs nothing that forward saved.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.kernels.contract import Inputs, NeedsGrad
from ..._core.kernels.eager import without_autocast
from ..._core.kernels.eager.accumulators import Accumulators
from ..._core.kernels.eager.arithmetic import scaled_logits, through_logits
from ..._core.kernels.eager.plain import masked_steps
from ..._core.kernels.eager.steps import Step, flat
from ..._core.planning.problem import Problem
from ..heat import WARM, Dilated, Heat, Sums


class _Tiles(NamedTuple):
    step: Step
    query: Tensor
    key: Tensor
    value: Tensor
    """With its sign."""
    tau: Tensor
    row_max: Tensor
    gaps: Tensor
    """The scores less their maximum. A row that sees nothing has zeros."""

    @property
    def is_warm(self) -> bool:
        """Asking would make any device but the CPU wait."""
        return self.value.is_cpu and bool((self.value.abs() <= self.tau * (WARM * math.log(2))).all())

    def factors(self) -> tuple[Tensor, Tensor]:
        return (self.gaps / self.tau).exp_(), (self.value / self.tau).exp_()

    def channels(self) -> Iterator[tuple[Tensor, Tensor]]:
        """For each, the rows' largest term, and all terms less that."""
        for channel in self.value.mT.contiguous().split(1, -2):
            terms = self.gaps + channel
            top = terms.amax(-1, keepdim=True).nan_to_num_(0, 0, 0)
            yield top, terms.sub_(top)


def _tiles(problem: Problem, inputs: Inputs, heat: Heat) -> Iterator[_Tiles]:
    sources = [flat(tensor) for tensor in inputs[:3]]
    for step, mask, _ in masked_steps(problem, inputs):
        query, key, value = step.gather(sources, heat.tau.dtype)
        if not step.batch.columns.length:  # Queries that see nothing get one masked key, for a maximum to run over.
            key, value = (torch.nn.functional.pad(tensor, (0, 0, 0, 1)) for tensor in (key, value))
            query, mask = torch.zeros_like(query), query.new_full((), -torch.inf)
        scores = scaled_logits(query, key, mask, problem.scale)
        row_max = scores.amax(-1, keepdim=True)
        gaps = scores.sub_(row_max).masked_fill_(row_max == -torch.inf, 0)
        tau = heat.tau[step.heads, None, None]
        yield _Tiles(step, query, key, value * heat.sign, tau.where(tau > 0, torch.nan), row_max, gaps)


def _rise(tiles: _Tiles) -> Tensor:
    if tiles.is_warm:
        return torch.matmul(*tiles.factors()).log_().mul_(tiles.tau)
    tops, totals = zip(*((top, terms.div_(tiles.tau).exp_().sum(-1)) for top, terms in tiles.channels()), strict=True)
    return torch.stack(totals, -1).log_().mul_(tiles.tau).add_(torch.cat(tops, -1))


def forward(problem: Problem, inputs: Inputs, heat: Heat, outputs: Dilated) -> None:
    targets = flat(outputs.out), flat(outputs.rise), flat(outputs.row_max[..., None])
    shifts = flat(heat.shift.expand_as(outputs.row_max)[..., None])
    with without_autocast(problem.device):
        for tiles in _tiles(problem, inputs, heat):
            step, fully_masked = tiles.step, tiles.row_max == -torch.inf
            rise = _rise(tiles).masked_fill_(fully_masked, 0)
            shift = step.batch.rows.gather(shifts[step.queries], rise.dtype)
            out = (rise + (tiles.row_max + shift)).mul_(heat.sign).masked_fill_(fully_masked, 0)
            for target, values in zip(targets, (out, rise, tiles.row_max), strict=True):
                step.batch.rows.write(target[step.queries], values)


def _per_head(terms: Tensor) -> Tensor:
    return terms.sum((0, 2, 3))


def _finite(gaps: Tensor) -> Tensor:
    """For products with a weight, which is 0 where they are -inf."""
    return gaps.clamp_min_(torch.finfo(gaps.dtype).min)


def _warm_gradients(tiles: _Tiles, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Those of the scores and the signed values, and `Sums.moment`."""
    weights, powers = tiles.factors()
    totals = weights @ powers
    scaled_grads = grad / totals
    by_score, by_value = (scaled_grads @ powers.mT).mul_(weights), (weights.mT @ scaled_grads).mul_(powers)
    moment = _per_head(by_score * _finite(tiles.gaps)) + _per_head(by_value * tiles.value)
    return by_score, by_value, moment - _per_head(totals.log_().mul_(grad).mul_(tiles.tau))


def _cold_gradients(tiles: _Tiles, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    by_score, by_value, moment = torch.zeros_like(tiles.gaps), [], tiles.tau.new_zeros(len(tiles.tau))
    for (_, terms), grad_outputs in zip(tiles.channels(), grad.split(1, -1), strict=True):
        weights = (terms / tiles.tau).exp_()
        total = weights.sum(-1, keepdim=True)
        by_score += weights.mul_(grad_outputs / total)
        by_value.append(weights.sum(-2))
        moment += _per_head(weights.mul_(_finite(terms))) - _per_head(total.log_().mul_(grad_outputs).mul_(tiles.tau))
    return by_score, torch.stack(by_value, -1), moment


def backward(problem: Problem, inputs: Inputs, heat: Heat, rise: Tensor, row_max: Tensor, grad: Tensor) -> Sums:
    accumulators, moments = Accumulators(inputs, NeedsGrad(True, True, True)), heat.tau.new_zeros(problem.heads)
    grads = flat(grad)
    with without_autocast(problem.device):
        for tiles in _tiles(problem, inputs, heat):
            step = tiles.step
            grad_outputs = step.gather_gradient(grads, rise.dtype).masked_fill(tiles.row_max == -torch.inf, 0)
            by_score, by_value, moment = (_warm_gradients if tiles.is_warm else _cold_gradients)(tiles, grad_outputs)
            accumulators.add(
                step, *through_logits(tiles.query, tiles.key, by_score, problem.scale * heat.sign), by_value
            )
            moments[step.heads] += moment
    by_shift = grad.sum(-1, dtype=row_max.dtype).masked_fill_(row_max == -torch.inf, 0).contiguous()
    return Sums(*accumulators.result()[:3], by_shift, moments)  # type: ignore[arg-type]
