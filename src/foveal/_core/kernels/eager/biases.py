"""Gather each kind of bias at the pairs of a step, and scatter its gradient back."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from ...patterns.selection import slice_leading
from ...planning import scoring as roles
from ...planning.problem import Problem, lse_dtype
from ..contract import Inputs
from .steps import Step

_SMALL_TABLE = 1 << 14  # Entries for each head, of which every tile of a step can have a copy.


class Bias(ABC):
    """One bias of a call, and the accumulator of its gradient if that is needed."""

    def __init__(self, problem: Problem, inputs: Inputs, place: int, needs_grad: bool) -> None:
        term, self.selection = inputs.terms[place], inputs.selection
        self.problem, self.role, self.term = problem, problem.scoring.terms[place].role, term
        self.dtype = lse_dtype(problem.dtype)
        self.accumulator = term.new_zeros(term.shape, dtype=self.dtype) if needs_grad else None
        """The gradient so far."""

    @property
    def is_batched(self) -> bool:
        """Whether it differs between batch entries."""
        return len(self.term) > 1

    @abstractmethod
    def gather(self, step: Step) -> Tensor:
        """Return the bias at a step's pairs, broadcasting to `[entries, tiles, heads, rows, columns]`.

        The result may be a view of the term, and may hold anything at masked pairs.
        """

    @abstractmethod
    def add_gradient(self, accumulator: Tensor, step: Step, grad: Tensor) -> None:
        """Accumulate the logits' gradient. It is 0 at masked pairs, and may be summed over entries already."""

    def _token_numbers(self, step: Step) -> tuple[Tensor, Tensor]:
        """Return a step's query numbers as `[tiles, rows, 1]` and key numbers as `[tiles, 1, columns]`."""
        device = self.term.device
        return step.batch.rows.listed(device)[:, :, None], step.batch.columns.listed(device)[:, None]

    def _index_pairs(self, tensor: Tensor, step: Step, rows: Tensor, columns: Tensor) -> Tensor:
        """Index the last two axes of a `[batch or 1, heads or 1, ·, ·]` tensor. The result is laid out as a bias."""
        tensor, entries = slice_leading(tensor, step.entries, step.heads), step.batch.rows.entries
        if entries is None or len(tensor) == 1:
            return tensor[:, :, rows, columns].transpose(1, 2)
        return tensor.transpose(0, 1)[:, entries[:, None, None], rows, columns].transpose(0, 1)[None]


class _Dense(Bias):
    """A tensor that broadcasts to `[batch, heads, queries, keys]`."""

    def _view_rectangle(self, tensor: Tensor, step: Step) -> Tensor | None:
        """Return a view of the step's pairs if they form one rectangle, and otherwise None."""
        rows, columns = step.batch.rows, step.batch.columns
        is_whole = rows.tiles == 1 and rows.entries is None
        if not is_whole or not isinstance(rows.numbers, slice) or not isinstance(columns.numbers, slice):
            return None
        return slice_leading(tensor, step.entries, step.heads, rows.numbers, columns.numbers)[:, None]

    def _compute_indices(self, step: Step) -> list[Tensor]:
        axes = zip(self._token_numbers(step), self.term.shape[2:], strict=True)
        return [numbers if size > 1 else numbers.new_zeros(1, 1, 1) for numbers, size in axes]

    def gather(self, step: Step) -> Tensor:
        values = self._view_rectangle(self.term, step)
        if values is None:
            values = self._index_pairs(self.term, step, *self._compute_indices(step))
        return values.to(self.dtype)

    def add_gradient(self, accumulator: Tensor, step: Step, grad: Tensor) -> None:
        if (target := self._view_rectangle(accumulator, step)) is not None:
            target += grad.sum_to_size(target.shape)
            return
        rows, columns = self._compute_indices(step)
        places, entries = rows * accumulator.shape[3] + columns, step.batch.rows.entries
        target = slice_leading(accumulator.flatten(2), step.entries, step.heads)
        if entries is not None and len(target) > 1:
            places = places[:, None] + torch.arange(target.shape[1], device=grad.device)[:, None, None] * target.stride(
                1
            )
            places = places + (entries * target.stride(0) + target.storage_offset())[:, None, None, None]
            accumulator.view(-1).index_add_(0, places.flatten(), grad.sum_to_size(places.shape).flatten())
        else:
            grad = grad.transpose(1, 2).sum_to_size(*target.shape[:2], *places.shape).flatten(2)
            target.scatter_add_(2, places.flatten().expand_as(grad), grad)


class _Table(Bias):
    """A `RelativeBias`."""

    @property
    def is_batched(self) -> bool:
        return False

    def _compute_indices(self, step: Step) -> Tensor:
        """Return `[tiles, heads, pairs]` indices into a head's flattened table."""
        geometry, (window, dilations) = self.problem.geometry, self.problem.neighborhood
        sizes = [2 * size - 1 for size in window]

        def offset(numbers: Tensor) -> Tensor:
            result = torch.zeros_like(numbers)
            for axis, (length, dilation) in enumerate(zip(geometry.row_shape, dilations, strict=True)):
                if length > 1:
                    position = numbers // math.prod(geometry.row_shape[axis + 1 :]) % length // dilation
                    result.add_(position, alpha=math.prod(sizes[axis + 1 :]))
            return result

        rows, columns = map(offset, self._token_numbers(step))
        slots = math.prod(sizes)
        places = (columns + slots // 2 - rows).clamp_(0, slots - 1)  # Only hidden pairs lie outside the table.
        return places.flatten(1)[:, None].expand(*step.shape[1:], -1)

    def gather(self, step: Step) -> Tensor:
        table = self.term.flatten(1)[step.heads].expand(*step.shape[1:], -1)
        return table.gather(2, self._compute_indices(step)).view(1, *step.shape[1:], step.batch.rows.length, -1)

    def add_gradient(self, accumulator: Tensor, step: Step, grad: Tensor) -> None:
        target = accumulator.flatten(1)[step.heads]
        grad = (grad.sum(0) if len(grad) > 1 else grad[0]).flatten(2)
        if target.shape[-1] > max(grad.shape[-1], _SMALL_TABLE):  # As around a long axis that wraps.
            indices = self._compute_indices(step).transpose(0, 1).flatten(1)
            target += torch.zeros_like(target).scatter_add_(1, indices, grad.transpose(0, 1).flatten(1))
            return
        # Tile by tile: one running sum over all queries would lose digits.
        target += target.new_zeros(len(grad), *target.shape).scatter_add_(2, self._compute_indices(step), grad).sum(0)


class _Slopes(Bias):
    """An `Alibi`."""

    @functools.cached_property
    def _shifts(self) -> Tensor | None:
        """`[batch or 1, queries]`: under a rule, each query's distance to the key that it lines up with."""
        if self.selection is None:
            return None
        return self.selection.shifts(self.role == roles.END_SLOPES).expand(-1, self.problem.queries)

    def _compute_distances(self, step: Step) -> Tensor:
        rows, columns = self._token_numbers(step)
        if self._shifts is None:
            shifted = rows + (self.problem.keys - self.problem.queries if self.role == roles.END_SLOPES else 0)
        else:  # They differ only between batch entries that have tiles of their own.
            entries = step.list_entries(rows.device)[0, :, None, None] if len(self._shifts) > 1 else 0
            shifted = rows + self._shifts[entries, rows]
        return (shifted - columns).abs_().to(self.dtype)[:, None]

    def gather(self, step: Step) -> Tensor:
        slopes = step.take_entries(slice_leading(self.term, slice(None), step.heads))
        return -slopes[..., None, None] * self._compute_distances(step)

    def add_gradient(self, accumulator: Tensor, step: Step, grad: Tensor) -> None:
        target = slice_leading(accumulator, slice(None), step.heads)
        step.add_to_entries(target, (grad * self._compute_distances(step)).sum((3, 4)).neg_())


class _Blocks(Bias):
    """A block-sparse bias."""

    def __init__(self, problem: Problem, inputs: Inputs, place: int, needs_grad: bool) -> None:
        super().__init__(problem, inputs, place, needs_grad)
        self.slots = inputs.terms[problem.scoring.places[roles.BLOCK_SLOTS]]

    @property
    def is_batched(self) -> bool:
        return len(self.slots) > 1

    def _compute_indices(self, step: Step) -> tuple[Tensor, Tensor]:
        """Return each pair's index into the flattened blocks, and which pairs have no block."""
        (rows, columns), size = self._token_numbers(step), self.term.shape[-1]
        blocks = self._index_pairs(self.slots, step, rows // size, columns // size).long()
        absent = (blocks < 0) | (blocks >= len(self.term))
        return blocks.masked_fill_(absent, 0) * size**2 + (rows % size * size + columns % size)[:, None], absent

    def gather(self, step: Step) -> Tensor:
        places, absent = self._compute_indices(step)
        return self.term.flatten()[places].to(self.dtype).masked_fill_(absent, 0)

    def add_gradient(self, accumulator: Tensor, step: Step, grad: Tensor) -> None:
        places, absent = self._compute_indices(step)
        accumulator.view(-1).index_add_(
            0, places.flatten(), grad.sum_to_size(places.shape).masked_fill(absent, 0).flatten()
        )


_KINDS: dict[str, type[Bias]] = {roles.TENSOR: _Dense, roles.TABLE: _Table, roles.BLOCKS: _Blocks}


def make_bias(problem: Problem, inputs: Inputs, place: int, needs_grad: bool) -> Bias:
    """Return the `Bias` for the term at index `place`."""
    return _KINDS.get(problem.scoring.terms[place].role, _Slopes)(problem, inputs, place, needs_grad)
