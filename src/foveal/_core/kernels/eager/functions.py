"""Apply a call's `score_mod` to each step, and accumulate the gradients of the tensors that it captures."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...planning.problem import Problem, lse_dtype
from ...tracing import Program, Replay
from ...tracing.evaluation import Evaluation, replay_pairs
from ...tracing.symbols import in_isolation
from .steps import Step

_T = TypeVar("_T")


class Modified:
    """The function on one step's `[entries, tiles, heads, rows, columns]` logits."""

    def __init__(self, problem: Problem, terms: Sequence[Tensor], step: Step, logits: Tensor) -> None:
        batch, device = step.batch, problem.device
        self._function, self._tensors = problem.scoring.function, [terms[at] for at in problem.scoring.captured]
        self._arguments = (
            logits,
            step.list_entries(device)[..., None, None, None],
            torch.arange(step.heads.start, step.heads.stop, device=device)[:, None, None],
            batch.rows.listed(device)[:, None, :, None],
            batch.columns.listed(device)[:, None, None],
        )
        self._mask = batch.mask if batch.mask is None or not batch.mask.is_floating_point() else batch.mask == 0
        self._padding = batch.rows.padding()
        if isinstance(self._function, Program):
            self._values = Evaluation(self._function, self._arguments, self._tensors)

    def _visible(self) -> Tensor:
        logits = self._arguments[0]
        visible = logits.new_ones((), dtype=torch.bool) if self._mask is None else self._mask
        return (visible if self._padding is None else visible & ~self._padding[:, None, :, None]).expand(logits.shape)

    def _visible_arguments(self, visible: Tensor) -> list[Tensor]:
        return [each.expand(visible.shape)[visible] for each in self._arguments]

    def result(self) -> Tensor:
        """Return new logits, with -inf for the hidden pairs."""
        logits, function = self._arguments[0], self._function
        if isinstance(function, Replay):
            return _isolated(logits.device, self._replay, function)
        assert function is not None
        result = self._values[function.result].expand(logits.shape)
        self._values.check("score_mod", self._visible)
        if self._mask is None:
            return result.clone(memory_format=torch.contiguous_format)
        return torch.where(self._mask, result, -torch.inf).contiguous()

    def backward(self, grads: Tensor, totals: Sequence[Tensor | None]) -> None:
        """Turn the gradients of the results into those of the logits, in place. Add those of the captured tensors."""
        function = self._function
        if isinstance(function, Replay):
            return _isolated(grads.device, self._replay_backward, function, grads, totals)
        assert function is not None
        is_idle = grads == 0  # A hidden pair's derivatives may be NaN.
        for number, total in enumerate(totals):
            if total is not None:
                self._values.add_gradient(number, total, grads, is_idle)
        if function.slope is not None and function.has_slope:
            grads.mul_(self._values[function.slope]).masked_fill_(is_idle, 0)

    def _replay(self, function: Replay) -> Tensor:
        logits, visible = self._arguments[0], self._visible()
        found = replay_pairs(function, self._visible_arguments(visible), [each.detach() for each in self._tensors])
        return torch.full_like(logits, -torch.inf).masked_scatter_(visible, found.to(logits.dtype))

    def _replay_backward(self, function: Replay, grads: Tensor, totals: Sequence[Tensor | None]) -> None:
        is_used = self._visible() & (grads != 0)
        score, *indices = self._visible_arguments(is_used)
        tensors = [t.detach().requires_grad_(s is not None) for t, s in zip(self._tensors, totals, strict=True)]
        results = replay_pairs(function, [score.requires_grad_(), *indices], tensors).to(grads.dtype)
        if results.requires_grad:
            with torch.autograd.set_multithreading_enabled(False):  # The device's own thread is waiting for this one.
                results.backward(grads[is_used])
        grads.masked_scatter_(is_used, torch.zeros_like(score) if score.grad is None else score.grad)
        for tensor, total in zip(tensors, totals, strict=True):
            if tensor.grad is not None and total is not None:
                total += tensor.grad


def _isolated(device: torch.device, function: Callable[..., _T], *arguments: Any) -> _T:
    """Call a function on this stream, but outside any operator. Inside one, autograd and `vmap` do not work."""
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def run() -> _T:
        with contextlib.nullcontext() if stream is None else torch.cuda.stream(stream):
            return function(*arguments)

    return in_isolation(run)


def new_totals(problem: Problem, terms: Sequence[Tensor], needs_grad: Sequence[bool]) -> dict[int, Tensor | None]:
    """Return zeros for the gradient of each captured tensor that needs one, by its index among the terms."""
    dtype = lse_dtype(problem.dtype)
    return {
        at: terms[at].new_zeros(terms[at].shape, dtype=torch.promote_types(terms[at].dtype, dtype))
        if needs_grad[at]
        else None
        for at in problem.scoring.captured
    }
