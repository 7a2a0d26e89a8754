"""Forward and backward for calls with a bias, a softcap, a `score_mod`, a sink, extra tokens or dropout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...planning import scoring as roles
from ...planning.problem import Problem, lse_dtype
from ..contract import Gradients, GradOutputs, Inputs, NeedsGrad, Outputs
from ..dropout import boost
from .accumulators import Accumulators
from .arithmetic import (
    Softmax,
    attend_fused,
    exponentiate,
    scaled_logits,
    should_fuse,
    softmax,
    stack_groups,
    through_logits,
    through_softmax,
    weigh_values,
)
from .results import write_fully_masked, write_results
from .steps import Step, flat
from .terms import Terms


class _Tiles(NamedTuple):
    """A step's operands, each `[entries * tiles, heads, tokens, ·]` except for the offsets."""

    query: Tensor
    key: Tensor
    value: Tensor
    offsets: Tensor | None
    dropped: Tensor | None


def _gather(step: Step, sources: Sequence[Tensor], terms: Terms, offsets: Tensor | None) -> _Tiles:
    """Gather a step's operands, with the extra tokens and the sink appended."""
    query, key, value = step.gather(sources, lse_dtype(sources[0].dtype))
    if not step.batch.columns.length and not terms.has_extras:  # Padding may hold NaN, and meets the sink's key of 0.
        query = torch.zeros_like(query)
    key, value = terms.append_extras(step, roles.EXTRA_KEY, key), terms.append_extras(step, roles.EXTRA_VALUE, value)
    return _Tiles(query, key, value, offsets, terms.draw_dropout(step))


def _compute_logits(problem: Problem, step: Step, tiles: _Tiles) -> tuple[Tensor, Tensor | None]:
    """Return a step's logits, and under a softcap the tanh that backward needs."""
    logits, tanh = scaled_logits(tiles.query, tiles.key, None, problem.scale), None
    if (softcap := problem.scoring.softcap) is not None:
        tanh = logits.div_(softcap).tanh_()
        logits = tanh * softcap
    if tiles.offsets is not None:
        logits.unflatten(0, step.shape[:2]).add_(tiles.offsets)
    return logits, tanh


def _zero_rows(rows: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Zero these rows of each tensor. A CPU skips it if there are none, which a GPU cannot tell without waiting."""
    if rows.device.type == "cpu" and not rows.any():
        return list(tensors)
    return [tensor.masked_fill(rows, 0) for tensor in tensors]


def _drop(problem: Problem, weights: Tensor, dropped: Tensor | None) -> Tensor:
    """Apply dropout to `weights` in place."""
    if dropped is None:
        return weights
    return weights.masked_fill_(dropped.view(weights.shape), 0).mul_(boost(problem.scoring.dropout))


def _find_fully_masked(offsets: Tensor | None) -> Tensor | None:
    """Mark the rows that these offsets hide altogether, or return None if there are none. It waits for the device."""
    rows = None if offsets is None else offsets.amax(-1, keepdim=True) == -torch.inf
    return rows if rows is not None and rows.any() else None


def _attend_fused(problem: Problem, step: Step, tiles: _Tiles, fully_masked: Tensor | None) -> Softmax:
    """Run a step through PyTorch's fused CPU kernel."""
    query, key, value, offsets, _ = tiles
    mask = None
    if offsets is not None:
        mask = offsets if offsets.stride(-1) == 1 else offsets.contiguous()
        mask = mask.expand(*step.shape[:2], -1, -1, -1).flatten(0, 1)
    result = attend_fused(query, key, value, mask, problem.scale)
    return result if fully_masked is None else result.hide(fully_masked.expand(*step.shape, -1, -1).flatten(0, 1))


def _attend_unfused(problem: Problem, step: Step, tiles: _Tiles, terms: Terms) -> Softmax:
    """Run a step with plain operations."""
    logits, _ = terms.modify(step, _compute_logits(problem, step, tiles)[0])
    weights, row_max, row_sum = exponentiate(logits)
    result = weigh_values(_drop(problem, weights, tiles.dropped), row_max, row_sum, tiles.value)
    return result._replace(out=_zero_rows(row_max == -torch.inf, result.out)[0])


def forward(problem: Problem, inputs: Inputs, outputs: Outputs) -> None:
    sources, terms = [flat(tensor) for tensor in inputs[:3]], Terms(problem, inputs, [False] * len(inputs.terms))
    for alike in terms.group_steps(is_forward=True):
        if not (columns := terms.count_columns(alike[0])):
            for step in alike:
                write_fully_masked(step, outputs)
            continue
        offsets, is_fused = terms.gather_offsets(alike[0]), should_fuse(problem, columns)
        fully_masked = _find_fully_masked(offsets) if is_fused else None
        for step in alike:
            tiles = _gather(step, sources, terms, offsets)
            if is_fused:
                result = _attend_fused(problem, step, tiles, fully_masked)
            else:
                result = _attend_unfused(problem, step, tiles, terms)
            write_results(problem, step, result, outputs)


def _differentiate(
    problem: Problem, step: Step, tiles: _Tiles, terms: Terms, lse: Tensor, *grad_outputs: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of query, key, value and offsets. The softmax is recomputed, as for plain calls."""
    idle = lse == -torch.inf
    if (padding := step.batch.rows.padding()) is not None:
        idle = idle | padding.repeat(step.shape[0], 1)[:, None, :, None]
    logits, tanh = _compute_logits(problem, step, tiles)
    (logits, modified), kv_heads = terms.modify(step, logits), tiles.key.shape[1]
    weights, grad, *grad_lse = (stack_groups(t, kv_heads) for t in _zero_rows(idle, softmax(logits), *grad_outputs))
    grad_weights = _drop(problem, grad @ tiles.value.mT, tiles.dropped)
    grad_offsets = through_softmax(grad_weights, weights)
    if grad_lse:
        grad_offsets.addcmul_(weights, grad_lse[0])
    if modified is not None:
        of_keys = grad_offsets.view(*step.shape, *logits.shape[2:])[..., : step.batch.columns.length]
        modified.backward(of_keys, list(terms.captured_totals.values()))
    grad_logits = (
        grad_offsets if tanh is None else torch.ops.aten.tanh_backward(grad_offsets, stack_groups(tanh, kv_heads))
    )
    return (
        *through_logits(tiles.query, tiles.key, grad_logits, problem.scale),
        _drop(problem, weights, tiles.dropped).mT @ grad,
        grad_offsets.view(*step.shape, *logits.shape[2:]),
    )


def backward(
    problem: Problem, inputs: Inputs, outputs: Outputs, grad_outputs: GradOutputs, needs_grad: NeedsGrad
) -> Gradients:
    sources, terms = [flat(tensor) for tensor in inputs[:3]], Terms(problem, inputs, needs_grad.terms)
    per_query = [
        outputs.lse[..., None],
        grad_outputs.out,
        *([] if grad_outputs.lse is None else [grad_outputs.lse[..., None]]),
    ]
    per_query, accumulators = [flat(tensor) for tensor in per_query], Accumulators(inputs, needs_grad)
    for alike in terms.group_steps():
        offsets, shared = terms.gather_offsets(alike[0]), None
        for step in alike:
            if not terms.count_columns(step):
                accumulators.skip(step)
                continue
            rows = [step.batch.rows.gather(tensor[step.queries], outputs.lse.dtype) for tensor in per_query]
            if not step.batch.columns.length and not terms.has_extras:  # The output is 0, whatever the sink is.
                rows[1] = torch.zeros_like(rows[1])
            dq, dk, dv, grad_offsets = _differentiate(
                problem, step, _gather(step, sources, terms, offsets), terms, *rows
            )
            accumulators.add(step, dq, *terms.take_token_gradients(step, dk, dv))
            if not terms.wants_offsets:
                continue
            if shared is None:
                shared = grad_offsets
            else:  # Summing over batch entries is much cheaper than scattering for each.
                shared[: len(grad_offsets)] += grad_offsets
        if shared is not None:
            terms.add_offset_gradients(alike[0], shared)
    return accumulators.result()._replace(terms=terms.gradients())
