"""Ring attention, for dense and causal patterns: each rank's keys go round the ring as far as any rank sees them.

At step `t` a rank holds the block of keys of the rank `t` before it. Other ranks' blocks are not saved: backward sends
them round again, each followed by the sum of its gradients so far, which the last rank to see it sends to the owner.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.kernels.contract import GradOutputs, Outputs
from .._core.ops.merge import merge
from .._core.ops.merge_passes import restored
from ._cropping import Cropper, overlap
from ._pieces import Job, Kernels, Piece, Trio, along, make_accumulator
from ._wire import Expected, Transfer, Wire


class _Schedule(NamedTuple):
    hops: list[int]
    """How many ranks each rank's block is sent on to."""
    pieces: list[Piece | None]
    """The piece of each step, if it has one. The first always has, for the sink and the extra tokens."""


@functools.lru_cache(maxsize=256)
def _make_schedule(job: Job, rank: int) -> _Schedule:
    cropper, ranks, rows = Cropper(job.pattern, job.queries, job.keys), len(job.key_slices), job.query_slices[rank]
    reaches = [cropper.reach(each) for each in job.query_slices]
    hops = [
        max((step for step in range(ranks) if overlap(reaches[(owner + step) % ranks], block)), default=0)
        for owner, block in enumerate(job.key_slices)
    ]
    pieces = []
    for step in range(max(hops) + 1):
        columns = overlap(reaches[rank], job.key_slices[(rank - step) % ranks])
        pattern, heads = cropper.crop(rows, rows, columns), (range(job.heads), range(job.kv_heads))
        pieces.append(Piece(pattern, rows, columns, *heads, step, step == 0) if columns or step == 0 else None)
    return _Schedule(hops, pieces)


class _Step(NamedTuple):
    number: int
    owner: int
    piece: Piece | None
    operands: Trio
    """The piece's query, key and value."""


class _Softmax(NamedTuple):
    """Attention over some blocks. Its lse is `row_max * scale + log_sum`, as for `Outputs.row_stats`.

    The two stay apart, or a large maximum would absorb the log and the blocks' weights would not add up to 1.
    """

    out: Tensor
    """It stays in the dtype of sums, also for backward, where the gradients of the blocks' lses must cancel exactly."""
    row_max: Tensor
    """A fully masked row has the lowest finite number here."""
    log_sum: Tensor

    @staticmethod
    def of(outputs: Outputs) -> _Softmax:
        assert outputs.row_stats is not None
        (row_max, log_sum), fully_masked = outputs.row_stats.unbind(-1), outputs.lse == -torch.inf
        out = restored(outputs.out, outputs.residual)
        return _Softmax(
            out,
            row_max.masked_fill(fully_masked, torch.finfo(row_max.dtype).min),
            log_sum.masked_fill(fully_masked, -torch.inf),
        )

    def log_sum_under(self, row_max: Tensor, scale: float) -> Tensor:
        """Return `log_sum` rescaled to a new `row_max`, which is no smaller than the old one."""
        return (self.row_max - row_max).mul_(scale).add_(self.log_sum)


class Ring:
    """The `Exchange` that passes blocks of keys round the ranks, and merges the results by online softmax."""

    def __init__(self, job: Job, wire: Wire) -> None:
        self._wire, self._blocks, (self._hops, self._pieces) = wire, job.key_slices, _make_schedule(job, wire.rank)
        self._before, self._after = (wire.rank - 1) % wire.size, (wire.rank + 1) % wire.size

    def forward(self, kernels: Kernels, inputs: Trio) -> tuple[Tensor, Tensor, Any]:
        merged: Any = None
        for step in self._rotate(inputs):
            if step.piece is not None:
                part = _Softmax.of(kernels.forward(step.piece, step.operands, is_merged=True))
                merged = part if merged is None else _merge_block(merged, part, kernels.score_scale)
        lse = merged.row_max * kernels.score_scale + merged.log_sum
        return merged.out.to(inputs[0].dtype), lse, (list(inputs), merged)

    def backward(self, kernels: Kernels, kept: Any, grad_outputs: GradOutputs) -> Sequence[Tensor | None]:
        inputs, merged = kept
        totals = {at: make_accumulator(tensor) for at, tensor in enumerate(inputs) if kernels.needs_grad[at]}
        own = {at: total for at, total in totals.items() if at > 0}
        pending: Transfer | None = None
        for step in self._rotate(inputs):
            grads: Sequence[Any] = ()
            if step.piece is not None:
                outputs = kernels.forward(step.piece, step.operands, is_merged=True)
                coming = _backward_merge(_Softmax.of(outputs), merged, grad_outputs, kernels.score_scale)
                grads = kernels.backward(step.piece, step.operands, outputs, coming, is_merged=True)
            sums = (
                own if step.number == 0 else self._start_sums(step, self._receive(pending, step.number - 1, own), own)
            )
            if step.piece is not None:
                if 0 in totals:
                    totals[0].add_(grads[0])
                for at, total in sums.items():
                    along(total, 1, step.piece.columns, self._blocks[step.owner].start).add_(grads[at])
            pending = self._pass_on(step, sums, own) if step.number else None
        self._receive(pending, len(self._pieces) - 1, own)
        return [totals.get(at) for at in range(3)]

    def _expect(self, peer: int, owner: int, likes: Sequence[Tensor]) -> list[Expected]:
        return [Expected(peer, (len(t), len(self._blocks[owner]), *t.shape[2:]), t.dtype) for t in likes]

    def _reaches_here(self, step: int) -> bool:
        """Return whether a block arrives at this rank at that step."""
        return step <= self._hops[(self._wire.rank - step) % self._wire.size]

    def _rotate(self, inputs: Trio) -> Iterator[_Step]:
        """Yield the steps of the ring. The next block is in flight while the caller computes the current one."""
        wire, block = self._wire, inputs[1:]
        for number, piece in enumerate(self._pieces):
            owner = (wire.rank - number) % wire.size
            sends = [(self._after, tensor) for tensor in block] if number < self._hops[owner] else []
            receives = self._expect(self._before, owner - 1, inputs[1:]) if self._reaches_here(number + 1) else []
            transfer = wire.swap(sends, receives)
            seen = [] if piece is None else [along(t, 1, piece.columns, self._blocks[owner].start) for t in block]
            yield _Step(number, owner, piece, [inputs[0], *seen])
            block = transfer.wait()

    def _pass_on(self, step: _Step, sums: dict[int, Tensor], own: dict[int, Tensor]) -> Transfer:
        """Start sending a block's gradient sums to the next rank, or to their owner if this rank is the last.

        In the same step a rank may receive both the sums of its next block and, from another rank, those of its own.
        """
        wire, likes = self._wire, list(own.values())
        peer = self._after if step.number < self._hops[step.owner] else step.owner
        receives = self._expect(self._before, step.owner - 1, likes) if self._reaches_here(step.number + 1) else []
        if step.number == self._hops[wire.rank]:
            receives += self._expect((wire.rank + step.number) % wire.size, wire.rank, likes)
        return wire.swap([(peer, total) for total in sums.values()], receives)

    def _receive(self, pending: Transfer | None, step: int, own: dict[int, Tensor]) -> list[Tensor]:
        """Wait for a step's transfer. Add the sums of this rank's own block, and return those of the next block."""
        arrived = [] if pending is None else pending.wait()
        if step == self._hops[self._wire.rank] > 0:
            for total in reversed(own.values()):
                total.add_(arrived.pop())
        return arrived

    def _start_sums(self, step: _Step, arrived: list[Tensor], own: dict[int, Tensor]) -> dict[int, Tensor]:
        """Return the gradient sums of another rank's block before this step adds to them. They start as zeros."""
        if step.number == 1 and self._reaches_here(1):
            shapes = self._expect(step.owner, step.owner, list(own.values()))
            arrived = [like.new_zeros(each.shape) for like, each in zip(own.values(), shapes, strict=True)]
        return dict(zip(own, arrived, strict=False))


def _merge_block(merged: _Softmax, part: _Softmax, scale: float) -> _Softmax:
    """Merge one block's result into the running result."""
    row_max = torch.maximum(merged.row_max, part.row_max)
    out, log_sum = merge([merged.out, part.out], [each.log_sum_under(row_max, scale) for each in (merged, part)])
    return _Softmax(out, row_max, log_sum)


def _backward_merge(part: _Softmax, merged: _Softmax, grad_outputs: GradOutputs, scale: float) -> GradOutputs:
    """Return the gradients of one block's results, from those of the merged ones.

    A backend may take its softmax again in backward, so it must get the block's own results, not the merged ones.
    """
    weight = part.log_sum_under(merged.row_max, scale).sub_(merged.log_sum).exp_()
    grad = grad_outputs.out * weight.masked_fill_(part.log_sum == -torch.inf, 0)[..., None]
    grad_lse = (part.out - merged.out).mul_(grad).sum(-1)
    grad_lse = grad_lse if grad_outputs.lse is None else grad_lse.addcmul_(weight, grad_outputs.lse)
    return GradOutputs(grad.to(grad_outputs.out.dtype), grad_lse)
