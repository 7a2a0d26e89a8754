"""Apply a call's biases, sink, extra tokens and dropout to each step, and accumulate their gradients.

Extra tokens and the sink are appended to every tile as more columns. The sink is a token whose key and value are 0, and
whose logit comes in as an offset.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...planning import scoring as roles
from ...planning.problem import Problem, lse_dtype
from .. import dropout
from ..contract import Inputs
from .biases import make_bias
from .functions import Modified, new_totals
from .steps import Step, make_steps

_TOKENS = roles.EXTRA_KEY, roles.EXTRA_VALUE


class Terms:
    """A call's auxiliary tensors, and the accumulators of their gradients."""

    def __init__(self, problem: Problem, inputs: Inputs, needs_grad: Sequence[bool]) -> None:
        scoring, terms, self._selection = problem.scoring, inputs.terms, inputs.selection
        self._problem, self._dtype = problem, lse_dtype(problem.dtype)
        self._biases = {at: make_bias(problem, inputs, at, needs_grad[at]) for at in scoring.biases}
        self._singles = {role: terms[at] for role, at in scoring.places.items()}
        self._accumulators = {
            role: terms[at].new_zeros(terms[at].shape, dtype=self._dtype)
            for role, at in scoring.places.items()
            if needs_grad[at]
        }
        self._terms, self.captured_totals = terms, new_totals(problem, terms, needs_grad)
        self._appended = scoring.extras + (roles.SINK in self._singles)
        self.has_extras = scoring.extras > 0
        self.wants_offsets = roles.SINK in self._accumulators or any(needs_grad[at] for at in scoring.biases)

    def group_steps(self, is_forward: bool = False) -> Iterator[list[Step]]:
        """Yield all steps, in lists that have the same offsets, so that those are gathered once per list."""
        is_batched = roles.EXTRA_MASK in self._singles or any(bias.is_batched for bias in self._biases.values())
        for alike in make_steps(self._problem, self._selection, is_forward):
            count = 1 if is_batched else sum(step.heads == alike[0].heads for step in alike)
            yield from (alike[at : at + count] for at in range(0, len(alike), count))

    def count_columns(self, step: Step) -> int:
        """Return the number of logits in each of a step's rows, with those of the extra tokens and the sink."""
        return step.batch.columns.length + self._appended

    def gather_offsets(self, step: Step) -> Tensor | None:
        """Return the sum of biases and masks to add to the capped logits, or None if there are none.

        Its shape is `[entries or 1, tiles or 1, heads or 1, rows, columns]`. A `score_mod` comes before the pattern's
        mask, and so applies that itself.
        """
        batch, singles = step.batch, self._singles
        mask = batch.mask if self._problem.scoring.function is None else None
        biases = [bias.gather(step) for bias in self._biases.values() if batch.columns.length]
        if not biases and mask is None and not singles.keys() & {roles.EXTRA_MASK, roles.SINK}:
            return None
        zero = torch.zeros((1,) * 5, dtype=self._dtype, device=self._problem.device)
        offsets = functools.reduce(torch.add, biases) if biases else zero
        if mask is not None and mask.is_floating_point() and not biases:
            offsets = mask[None]
        elif mask is not None:  # A sum would keep a NaN that a bias holds at a masked pair.
            offsets = torch.where(mask == 0 if mask.is_floating_point() else mask, offsets, -torch.inf)
        parts = [(offsets, batch.columns.length)]
        if roles.EXTRA_KEY in singles:
            mask = singles.get(roles.EXTRA_MASK)
            hiding = zero if mask is None else torch.where(step.take_entries(mask)[:, :, None, None], zero, -torch.inf)
            parts.append((hiding, self._problem.scoring.extras))
        if roles.SINK in singles:
            parts.append((singles[roles.SINK][None, None, step.heads, None, None], 1))
        leading = [max(part.shape[axis] for part, _ in parts) for axis in range(3)]
        expanded = [part.expand(*leading, batch.rows.length, columns) for part, columns in parts]
        return torch.cat(expanded, -1) if self._appended else expanded[0]

    def modify(self, step: Step, logits: Tensor) -> tuple[Tensor, Modified | None]:
        """Apply any `score_mod` to `[entries * tiles, heads, rows, columns]` logits, but not to the appended ones."""
        columns = step.batch.columns.length
        if self._problem.scoring.function is None or not columns:
            return logits, None
        modified = Modified(self._problem, self._terms, step, logits.unflatten(0, step.shape[:2])[..., :columns])
        result = modified.result().flatten(0, 1)
        return torch.cat([result, logits[..., columns:]], -1) if self._appended else result, modified

    def append_extras(self, step: Step, role: str, tokens: Tensor) -> Tensor:
        """Append the extra tokens and the sink's column to gathered keys or values."""
        if not self._appended:
            return tokens
        parts = [tokens.unflatten(0, step.shape[:2])]
        if role in self._singles:
            extra = step.take_entries(self._singles[role][:, :, step.kv_heads]).to(self._dtype).transpose(2, 3)
            parts.append(extra.expand(*step.shape[:2], *extra.shape[2:]))
        if roles.SINK in self._singles:
            parts.append(tokens.new_zeros(*parts[0].shape[:3], 1, tokens.shape[-1]))
        return torch.cat(parts, 3).flatten(0, 1)

    def draw_dropout(self, step: Step) -> Tensor | None:
        """Return `[entries * tiles, heads, rows, columns]` bools for the dropped pairs, or None without dropout."""
        if roles.SEED not in self._singles:
            return None
        problem, device = self._problem, self._problem.device
        heads = torch.arange(step.heads.start, step.heads.stop, device=device)
        appended = torch.arange(problem.keys, problem.keys + self._appended, device=device)
        batch_heads = (step.list_entries(device)[..., None] * problem.heads + heads)[..., None, None]
        rows = step.batch.rows.listed(device)[:, None, :, None]
        columns = torch.cat([step.batch.columns.listed(device), appended.expand(len(rows), -1)], 1)[:, None, None]
        kept = dropout.kept(
            self._singles[roles.SEED], batch_heads.int(), rows.int(), columns.int(), problem.scoring.dropout
        )
        return kept.logical_not_().flatten(0, 1)

    def take_token_gradients(self, step: Step, *grads: Tensor) -> list[Tensor]:
        """Accumulate the extra tokens' part of dk and dv, and return the part for the step's own keys."""
        columns = step.batch.columns.length
        for role, grad in zip(_TOKENS, grads, strict=True):
            if role in self._accumulators:
                extra = grad[:, :, columns : columns + self._problem.scoring.extras]
                target = self._accumulators[role][:, :, step.kv_heads]
                step.add_to_entries(target, extra.unflatten(0, step.shape[:2]).transpose(2, 3))
        return [grad[:, :, :columns] for grad in grads]

    def add_offset_gradients(self, step: Step, grad: Tensor) -> None:
        """Accumulate the biases' and the sink's gradients from `[entries or 1, tiles, heads, rows, columns]`."""
        for bias in self._biases.values():
            if bias.accumulator is not None and step.batch.columns.length:
                bias.add_gradient(bias.accumulator, step, grad[..., : step.batch.columns.length])
        if roles.SINK in self._accumulators:
            self._accumulators[roles.SINK][step.heads] += grad[..., -1].sum((0, 1, 3))

    def gradients(self) -> list[Tensor | None]:
        """Return each term's gradient, or None where it is not needed."""
        return [
            self._biases[at].accumulator
            if at in self._biases
            else self._accumulators.get(term.role, self.captured_totals.get(at))
            for at, term in enumerate(self._problem.scoring.terms)
        ]
