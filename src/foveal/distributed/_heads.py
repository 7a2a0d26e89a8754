"""The exchange for any pattern, as in Ulysses: an all-to-all gives each rank all tokens of some heads, and back.

A rank's heads are cut into chunks, so that one chunk is sent while another is computed.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.kernels.contract import GradOutputs, Outputs
from .._core.patterns import Blocks, Mask, Pattern
from .._core.patterns.cells import Cells
from .._core.patterns.joins import Joined
from .._core.patterns.on_grid import OnGrid
from .._core.patterns.prepared import Prepared
from .._core.planning.problem import lse_dtype
from ._pieces import Job, Kernels, Piece, Trio, along
from ._wire import Transfer, Wire


class _Chunk(NamedTuple):
    """The query heads and key heads that a rank computes in one round."""

    heads: range = range(0)
    kv_heads: range = range(0)
    fresh: range = range(0)
    """The key heads that must be sent. It is empty if the previous chunk has the same ones."""


def _split_heads(heads: range, group: int) -> list[_Chunk]:
    """Split a rank's heads into chunks. Each is made of whole groups of heads, or lies within one group."""
    inner = [cut for cut in range(0, heads.stop, group) if cut > heads.start]
    cuts = {heads.start, heads.stop}
    if inner and heads.start % group:
        cuts.add(inner[0])
    if inner and heads.stop % group:
        cuts.add(inner[-1])
    if len(cuts) == 2:
        cuts.add(inner[len(inner) // 2] if inner else heads.start + len(heads) // 2)
    chunks: list[_Chunk] = []
    for start, stop in itertools.pairwise(sorted(cuts)):
        kv_heads = range(start // group, (stop - 1) // group + 1)
        is_repeat = bool(chunks) and chunks[-1].kv_heads == kv_heads
        chunks.append(_Chunk(range(start, stop), kv_heads, range(0) if is_repeat else kv_heads))
    return chunks


@functools.lru_cache(maxsize=256)
def _plan_rounds(heads: int, kv_heads: int, ranks: int) -> list[tuple[_Chunk, ...]]:
    """Return the rounds of the exchange, each with one chunk for every rank."""
    cuts = [heads * rank // ranks for rank in range(ranks + 1)]
    by_rank = [_split_heads(range(*ends), heads // kv_heads if heads else 1) for ends in itertools.pairwise(cuts)]
    return list(itertools.zip_longest(*by_rank, fillvalue=_Chunk()))


def _slice_heads(pattern: Pattern, heads: range) -> Pattern:
    """Return the pattern for these heads.

    A pattern that is the same for all heads is returned itself, so that a prepared one keeps its plans.
    """
    if isinstance(pattern, Prepared):
        own = _slice_heads(pattern.pattern, heads)
        return pattern if own is pattern.pattern else own
    if isinstance(pattern, OnGrid):
        return pattern._around(_slice_heads(pattern.pattern, heads))
    if isinstance(pattern, Joined):
        parts = tuple(_slice_heads(part, heads) for part in pattern.parts)
        return pattern if all(a is b for a, b in zip(parts, pattern.parts, strict=True)) else type(pattern)(parts)
    if isinstance(pattern, (Blocks, Mask, Cells)) and (table := pattern._tensors()[0]).shape[-3:-2] > (1,):
        if isinstance(pattern, Cells):
            return dataclasses.replace(pattern, ids=along(table, -3, heads), heads=0)
        return pattern._from_numbers(pattern._numbers(), along(table, -3, heads))
    return pattern


class _Arriving(NamedTuple):
    """An all-to-all in flight. Tokens are its first axis, so all ranks' messages form one tensor without a copy."""

    transfer: Transfer
    shapes: Sequence[tuple[int, ...]]

    def whole(self) -> Tensor:
        """Wait, and return the messages as one tensor."""
        (flat,) = self.transfer.wait()
        return flat.view(sum(shape[0] for shape in self.shapes), *self.shapes[0][1:]).transpose(0, 1)

    def parts(self) -> list[Tensor]:
        """Wait, and return each rank's message."""
        return _split_messages(self.transfer.wait()[0], self.shapes)


def _split_messages(flat: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    parts = flat.split([math.prod(shape) for shape in shapes])
    return [part.view(shape).transpose(0, 1) for part, shape in zip(parts, shapes, strict=True)]


class _Side(NamedTuple):
    """The tokens that each rank holds of one tensor, and the heads that it computes in one round."""

    wire: Wire
    slices: Sequence[range]
    heads: Sequence[range]

    def _shapes(self, like: Tensor) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
        """Return the shapes of the messages that hold this rank's tokens, and of those that hold its heads."""

        def shape(tokens: range, heads: range) -> tuple[int, ...]:
            return len(tokens), len(like), *like.shape[2:-2], len(heads), like.shape[-1]

        tokens, heads = self.slices[self.wire.rank], self.heads[self.wire.rank]
        return [shape(tokens, each) for each in self.heads], [shape(each, heads) for each in self.slices]

    def scatter(self, tensor: Tensor) -> _Arriving:
        """Start exchanging this rank's tokens of all heads for all tokens of its own heads."""
        sent, received = self._shapes(tensor)
        flat = tensor.new_empty(sum(map(math.prod, sent)))
        for part, heads in zip(_split_messages(flat, sent), self.heads, strict=True):
            part.copy_(along(tensor, -2, heads))
        return _Arriving(self.wire.all_to_all(flat, sent, received), received)

    def gather(self, tensor: Tensor | None, like: Tensor) -> _Arriving:
        """Start the reverse of `scatter`. A rank without heads passes None."""
        received, sent = self._shapes(like)
        flat = like.new_empty(0) if tensor is None else tensor.transpose(0, 1).contiguous().view(-1)
        return _Arriving(self.wire.all_to_all(flat, sent, received), received)


class Heads:
    """The `Exchange` that splits the work by heads."""

    def __init__(self, job: Job, wire: Wire) -> None:
        self._job, rounds = job, _plan_rounds(job.heads, job.kv_heads, wire.size)
        self._chunks = [each[wire.rank] for each in rounds]
        self._queries = [_Side(wire, job.query_slices, [chunk.heads for chunk in each]) for each in rounds]
        self._keys = [_Side(wire, job.key_slices, [chunk.fresh for chunk in each]) for each in rounds]
        self._has_copies = sum(len(chunk.fresh) for each in rounds for chunk in each) > job.kv_heads
        self._shapes: list[torch.Size] = []  # The shapes of forward's inputs, which backward does not keep.

    def _make_piece(self, number: int) -> Piece:
        job, chunk = self._job, self._chunks[number]
        pattern = _slice_heads(job.pattern, chunk.heads)
        return Piece(pattern, range(job.queries[0]), range(job.keys[0]), chunk.heads, chunk.kv_heads, number)

    def forward(self, kernels: Kernels, inputs: Trio) -> tuple[Tensor, Tensor, Any]:
        query, key, value = inputs
        scattered = [
            [queries.scatter(query), *(keys.scatter(tensor) for tensor in (key, value) if any(keys.heads))]
            for queries, keys in zip(self._queries, self._keys, strict=True)
        ]
        out = query.new_empty((*query.shape[:-1], value.shape[-1]))
        lse = query.new_empty(query.shape[:-1] if self._job.return_lse else 0, dtype=lse_dtype(query.dtype))
        targets = [out, lse[..., None]] if self._job.return_lse else [out]
        kept: list[Any] = []
        returning = []
        for number, (chunk, side) in enumerate(zip(self._chunks, self._queries, strict=True)):
            operands = [each.whole() for each in scattered[number]]
            results: Sequence[Tensor | None] = None, None
            if chunk.heads:
                operands = operands if chunk.fresh else [operands[0], *kept[-1][0][1:]]
                outputs = kernels.forward(self._make_piece(number), operands)
                kept.append((operands, tuple(outputs)))
                results = outputs.out, outputs.lse[..., None]
            returning += [(like, side, side.gather(each, like)) for each, like in zip(results, targets, strict=False)]
        for target, side, arriving in returning:
            for heads, part in zip(side.heads, arriving.parts(), strict=True):
                along(target, -2, heads).copy_(part)
        self._shapes = [tensor.shape for tensor in inputs]
        return out, lse, kept

    def backward(self, kernels: Kernels, kept: Any, grad_outputs: GradOutputs) -> Sequence[Tensor | None]:
        numbers = range(len(self._chunks))[
            ::-1
        ]  # A chunk that reused the previous one's keys passes it their gradients.
        sources = [grad_outputs.out] if grad_outputs.lse is None else [grad_outputs.out, grad_outputs.lse[..., None]]
        scattered = [[self._queries[number].scatter(tensor) for tensor in sources] for number in numbers]
        likes = [grad_outputs.out.new_empty(()).expand(shape) for shape in self._shapes]
        owed: dict[int, Tensor] = {}
        returning = []
        for number, arriving in zip(numbers, scattered, strict=True):
            chunk, (grad, *grad_lse) = self._chunks[number], [each.whole() for each in arriving]
            grads: list[Any] = [None] * 3
            if chunk.heads:
                operands, outputs = kept[number]
                coming = GradOutputs(grad, grad_lse[0][..., 0] if grad_lse else None)
                grads[:] = kernels.backward(self._make_piece(number), operands, Outputs(*outputs), coming)
                for at in 1, 2:
                    if at in owed:
                        grads[at].add_(owed.pop(at))
                    if kernels.needs_grad[at] and not chunk.fresh:
                        owed[at], grads[at] = grads[at], None
            for at, side in enumerate((self._queries[number], self._keys[number], self._keys[number])):
                if kernels.needs_grad[at] and any(side.heads):
                    returning.append((at, side, side.gather(grads[at], likes[at])))
        totals = {
            at: like.new_zeros(like.shape, dtype=lse_dtype(like.dtype) if at and self._has_copies else like.dtype)
            for at, like in enumerate(likes)
            if kernels.needs_grad[at]
        }
        for at, side, returned in returning:
            for heads, part in zip(side.heads, returned.parts(), strict=True):
                along(totals[at], -2, heads).add_(part)
        return [totals.get(at) for at in range(3)]
