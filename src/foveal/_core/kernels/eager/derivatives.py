"""The tangent and Hessian passes in PyTorch's operations. A tile holds whole rows, so both recompute the softmax."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...planning import scoring as roles
from ...planning.problem import Problem, lse_dtype
from ..contract import Gradients, GradOutputs, NeedsGrad, Outputs
from ..tangents import Duals, TangentOutputs
from . import cuts_sequences, reads_padding, without_autocast
from .accumulators import Accumulators
from .arithmetic import Softmax, exponentiate, scaled_logits, stack_groups, through_logits
from .functions import Modified
from .results import write_fully_masked, write_results
from .scored import _compute_logits, _drop, _gather, _Tiles
from .steps import Step, flat
from .terms import Terms

__all__ = ["cuts_sequences", "hessian", "reads_padding", "tangent"]


class _Linearized(NamedTuple):
    """A step's softmax and its tangent. Tensors are `[entries * tiles, heads, rows, columns or 1]`."""

    weights: Tensor
    row_max: Tensor
    log_sum: Tensor
    hidden: Tensor
    deviations: Tensor
    """The logits' tangents less the lse's. Times the weights, they are the weights' tangents."""
    lse_tangent: Tensor
    cap_slopes: tuple[Tensor, Tensor] | None
    """The softcap's slope at each pair, and the tangent of that."""
    modified: Modified | None


def _steps(problem: Problem, duals: Duals, terms: Terms) -> Iterator[tuple[Step, tuple[_Tiles, _Tiles] | None]]:
    """Yield each step with the tiles of its inputs and of their tangents, or with None if it has no columns."""
    tangent_terms = Terms(problem, duals.tangents, [False] * len(duals.tangents.terms))
    sources, tangent_sources = ([flat(tensor) for tensor in side[:3]] for side in duals[:2])
    has_offset_tangents = duals.has_bias_tangents or roles.SINK in problem.scoring.places
    for alike in terms.group_steps():
        offsets = terms.gather_offsets(alike[0])
        tangent_offsets = tangent_terms.gather_offsets(alike[0]) if has_offset_tangents else None
        for step in alike:
            if not terms.count_columns(step):
                yield step, None
                continue
            query, key, value = step.gather(tangent_sources, lse_dtype(problem.dtype))
            if not step.batch.columns.length and not terms.has_extras:  # Padding may hold NaN.
                query = torch.zeros_like(query)
            key = tangent_terms.append_extras(step, roles.EXTRA_KEY, key)
            value = tangent_terms.append_extras(step, roles.EXTRA_VALUE, value)
            yield step, (_gather(step, sources, terms, offsets), _Tiles(query, key, value, tangent_offsets, None))


def _through_function(modified: Modified | None, step: Step, values: Tensor, totals: Iterable[Tensor | None]) -> None:
    """Multiply each pair's value by the slope of any `score_mod`, in place, and add to the captured tensors' totals."""
    if modified is not None:
        modified.backward(values.unflatten(0, step.shape[:2])[..., : step.batch.columns.length], list(totals))


def _linearize(problem: Problem, step: Step, terms: Terms, tiles: _Tiles, tangents: _Tiles) -> _Linearized:
    logits, tanh = _compute_logits(problem, step, tiles)
    logits, modified = terms.modify(step, logits)
    hidden, cap_slopes = logits == -torch.inf, None
    logit_tangents = scaled_logits(tangents.query, tiles.key, None, problem.scale)
    logit_tangents += scaled_logits(tiles.query, tangents.key, None, problem.scale)
    if tanh is not None:
        slopes = 1 - tanh.square()
        logit_tangents *= slopes
        cap_slopes = slopes, tanh.mul_(logit_tangents).mul_(-2 / problem.logit_scale)
    if tangents.offsets is not None:
        logit_tangents.unflatten(0, step.shape[:2]).add_(tangents.offsets)
    _through_function(modified, step, logit_tangents.masked_fill_(hidden, 0), [None] * len(problem.scoring.captured))
    weights, row_max, row_sum = exponentiate(logits)
    lse_tangent = _expect(logit_tangents, weights.div_(row_sum))
    deviations = logit_tangents.sub_(lse_tangent)
    return _Linearized(weights, row_max, row_sum.log_(), hidden, deviations, lse_tangent, cap_slopes, modified)


def _expect(values: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted sum of each row."""
    return (values * weights).sum(-1, keepdim=True)


def _multiply(rows: Tensor, matrices: Tensor) -> Tensor:
    """Multiply each query head's rows with the matrix of its key head."""
    return (stack_groups(rows, matrices.shape[1]) @ matrices).view(*rows.shape[:3], matrices.shape[-1])


def tangent(problem: Problem, duals: Duals, outputs: Outputs, tangent_outputs: TangentOutputs) -> None:
    """Fill the outputs and their tangents. If `reads_padding`, the padding must be zeros."""
    terms = Terms(problem, duals.primals, [False] * len(duals.primals.terms))
    targets = flat(tangent_outputs.out), flat(tangent_outputs.lse[..., None])
    with without_autocast(problem.device):
        for step, operands in _steps(problem, duals, terms):
            if operands is None:
                write_fully_masked(step, outputs)
                for target in targets:
                    step.batch.rows.fill(target[step.queries], 0)
                continue
            (tiles, tangents), softmax = operands, _linearize(problem, step, terms, *operands)
            weights, fully_masked = _drop(problem, softmax.weights, tiles.dropped), softmax.row_max == -torch.inf
            out = _multiply(weights, tiles.value).masked_fill_(fully_masked, 0)
            out_tangent = _multiply(softmax.deviations.mul_(weights), tiles.value)
            out_tangent.add_(_multiply(weights, tangents.value)).masked_fill_(fully_masked, 0)
            write_results(problem, step, Softmax(out, softmax.row_max, softmax.log_sum), outputs)
            for target, values in zip(targets, (out_tangent, softmax.lse_tangent), strict=True):
                step.batch.rows.write(target[step.queries], values)


def _differentiate_twice(
    problem: Problem, step: Step, terms: Terms, tiles: _Tiles, tangents: _Tiles, *per_query: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the tangents of the gradients of query, key, value and offsets."""
    (lse, grad, grad_lse), softmax = per_query, _linearize(problem, step, terms, tiles, tangents)
    kv_heads, idle = tiles.key.shape[1], lse == -torch.inf
    if (padding := step.batch.rows.padding()) is not None:
        idle = idle | padding.repeat(step.shape[0], 1)[:, None, :, None]
    weights, hidden, grad = softmax.weights, softmax.hidden | idle, grad.masked_fill(idle, 0)
    dp, dp_tangent = (_drop(problem, _multiply(grad, each.value.mT), tiles.dropped) for each in (tiles, tangents))
    centered = dp.sub_(_expect(dp, weights))
    moments = dp_tangent.addcmul_(softmax.deviations, centered)
    moments.sub_(_expect(moments, weights)).addcmul_(softmax.deviations, grad_lse)
    # Hidden pairs are filled and not weighed, so that a row of NaN reaches no key that it does not see.
    ds = centered.add_(grad_lse).mul_(weights).masked_fill_(hidden, 0)
    ds_tangent = moments.mul_(weights).masked_fill_(hidden, 0)
    weight_tangents = _drop(problem, softmax.deviations.mul_(weights).masked_fill_(hidden, 0), tiles.dropped)
    _through_function(softmax.modified, step, ds, [None] * len(problem.scoring.captured))
    _through_function(softmax.modified, step, ds_tangent, terms.captured_totals.values())
    dz, dz_tangent = ds, ds_tangent
    if softmax.cap_slopes is not None:
        slopes, slope_tangents = softmax.cap_slopes
        dz, dz_tangent = ds * slopes, (ds_tangent * slopes).addcmul_(ds, slope_tangents)
    dq, dk = through_logits(tiles.query, tiles.key, stack_groups(dz_tangent, kv_heads), problem.scale)
    more_dq, more_dk = through_logits(tangents.query, tangents.key, stack_groups(dz, kv_heads), problem.scale)
    dv = stack_groups(weight_tangents, kv_heads).mT @ stack_groups(grad, kv_heads)
    return dq.add_(more_dq), dk.add_(more_dk), dv, ds_tangent.unflatten(0, step.shape[:2])


def hessian(
    problem: Problem, duals: Duals, outputs: Outputs, grad_outputs: GradOutputs, needs_grad: NeedsGrad
) -> Gradients:
    """Return the gradients' tangents. If `reads_padding`, the padding must be zeros."""
    terms, accumulators = Terms(problem, duals.primals, needs_grad.terms), Accumulators(duals.primals, needs_grad)
    grad_lse = torch.zeros_like(outputs.lse) if grad_outputs.lse is None else grad_outputs.lse
    per_query = [flat(tensor) for tensor in (outputs.lse[..., None], grad_outputs.out, grad_lse[..., None])]
    with without_autocast(problem.device):
        for step, operands in _steps(problem, duals, terms):
            if operands is None:
                accumulators.skip(step)
                continue
            rows = [step.batch.rows.gather(tensor[step.queries], outputs.lse.dtype) for tensor in per_query]
            if not step.batch.columns.length and not terms.has_extras:  # The output is 0, whatever the sink is.
                rows[1] = torch.zeros_like(rows[1])
            dq, dk, dv, grad_offsets = _differentiate_twice(problem, step, terms, *operands, *rows)
            accumulators.add(step, dq, *terms.take_token_gradients(step, dk, dv))
            if terms.wants_offsets:
                terms.add_offset_gradients(step, grad_offsets)
    return accumulators.result()._replace(terms=terms.gradients())
