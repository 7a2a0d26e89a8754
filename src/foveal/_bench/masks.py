"""The rows' patterns that hold tensors. Each also states its pairs without foveal, for peers and the check."""

from __future__ import annotations

import abc
import itertools
import math
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._core.patterns import Blocks, Causal, Lengths, Mask, Packed, Pattern, Predicate, Window
from .row import Row, RowMask, Rule


def drawn(count: int, least: int, most: int, is_skewed: bool = False) -> tuple[int, ...]:
    """Return random lengths, the same every time. Skewed ones are uniform in their logarithm, so most are short."""
    lengths = range(least, most + 1)
    weights = [1 / length for length in lengths] if is_skewed else None
    return least, *random.Random(0).choices(lengths, weights, k=count - 2), most


def offsets_of(row: Row, lengths: Sequence[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=row.device)


def block_numbers(shape: Sequence[int], block: Sequence[int], device: str) -> Tensor:
    """Return the number of each token's block."""
    tokens = torch.arange(math.prod(shape), device=device)
    numbers = torch.zeros_like(tokens)
    for a, (length, side) in enumerate(zip(shape, block, strict=True)):
        numbers = numbers * -(-length // side) + tokens // math.prod(shape[a + 1 :]) % length // side
    return numbers


@dataclass(frozen=True)
class Sequences(RowMask):
    """Sequences of different lengths. A timed call builds their pattern, as a program does for each batch."""

    lengths: tuple[int, ...]

    @abc.abstractmethod
    def builder(self, row: Row) -> Callable[[], Pattern]: ...

    def pattern(self, row: Row) -> Pattern:
        return self.builder(row)()

    def filled(self, row: Row) -> Tensor:
        return torch.tensor(self.lengths, dtype=torch.int32, device=row.device)

    def _range(self) -> str:
        return " to ".join(map(str, sorted({min(self.lengths), max(self.lengths)})))


@dataclass(frozen=True)
class Documents(Sequences):
    is_causal: bool = True
    window: Window | None = None
    """In place of `Causal`."""
    query_lengths: tuple[int, ...] | None = None
    """Makes the queries the last so many tokens of each causal document, as in a server's step."""

    def builder(self, row: Row) -> Callable[[], Pattern]:
        offsets = offsets_of(row, self.lengths)
        if self.query_lengths:
            query_offsets = offsets_of(row, self.query_lengths)
            return lambda: Packed(query_offsets, offsets) & Causal("end")
        if (window := self.window) is not None:
            return lambda: Packed(offsets) & Window(window.left, window.right)
        return lambda: Packed(offsets) & Causal() if self.is_causal else Packed(offsets)

    def _spans(self) -> tuple[Tensor, Tensor]:
        """Return each query's first key, and the key after its last."""
        keys, queries = torch.tensor(self.lengths), torch.tensor(self.query_lengths or self.lengths)
        stop, length = (each.repeat_interleave(queries) for each in (keys.cumsum(0), keys))
        own = stop + torch.arange(len(stop)) - queries.cumsum(0).repeat_interleave(queries)
        left, right = None, 0 if self.is_causal else None
        if self.window is not None:
            left, right = self.window.left, self.window.right
        return (
            stop - length if left is None else torch.maximum(stop - length, own - left),
            stop if right is None else torch.minimum(stop, own + right + 1),
        )

    def rule(self, row: Row) -> Rule:
        start, stop = (each.to(row.device, torch.int32) for each in self._spans())
        return lambda i, j: (j >= start[i]) & (j < stop[i])

    def pairs(self, row: Row) -> float:
        start, stop = self._spans()
        return int((stop - start).sum())

    def __str__(self) -> str:
        kind = "causal" if self.is_causal else "dense"
        if self.window is not None:
            kind = f"Window({self.window.left}, {self.window.right})"
        return f"{kind} within {len(self.lengths)} packed documents of {self._range()}"


@dataclass(frozen=True)
class Padded(Sequences):
    """A batch whose keys are padded at the end."""

    def is_real(self, row: Row) -> Tensor:
        """`[batch, keys]`."""
        return torch.arange(row.tokens[0], device=row.device) < self.filled(row)[:, None]

    def builder(self, row: Row) -> Callable[[], Pattern]:
        filled = self.filled(row)
        return lambda: Lengths(filled)

    def rule(self, row: Row) -> Rule:
        """Of the last batch entry."""
        return lambda i, j: (i >= 0) & (j < self.lengths[-1])

    def pairs(self, row: Row) -> float:
        return row.queries[0] * statistics.mean(self.lengths)

    def __str__(self) -> str:
        return f"Lengths, with {self._range()} keys filled"


@dataclass(frozen=True)
class Cache(Sequences):
    """The queries are the last tokens of each batch entry's keys."""

    def builder(self, row: Row) -> Callable[[], Pattern]:
        filled = self.filled(row)
        return lambda: Causal("end") & Lengths(filled)

    def rule(self, row: Row) -> Rule:
        """Of the last batch entry."""
        return lambda i, j: j <= i + self.lengths[-1] - row.queries[0]

    def pairs(self, row: Row) -> float:
        return row.queries[0] * (statistics.mean(self.lengths) - (row.queries[0] - 1) / 2)

    def __str__(self) -> str:
        return f'Causal("end") & Lengths, with {self._range()} keys filled'


@dataclass(frozen=True)
class DenseCausal(RowMask):
    def visible(self, row: Row) -> Tensor:
        tokens = torch.arange(math.prod(row.tokens), device=row.device)
        return tokens <= tokens[:, None]

    def pattern(self, row: Row) -> Pattern:
        return Mask(self.visible(row))

    def rule(self, row: Row) -> Rule:
        return lambda i, j: j <= i

    def pairs(self, row: Row) -> float:
        return math.prod(row.tokens) * (math.prod(row.tokens) + 1) // 2

    def __str__(self) -> str:
        return "causal as a dense bool mask"


@dataclass(frozen=True)
class DocumentIds(Documents):
    """Causal documents as a function of each pair. Flex builds its mask in a timed call too."""

    def mask_mod(self, row: Row) -> Callable[..., Tensor]:
        ids = torch.repeat_interleave(torch.tensor(self.lengths)).to(row.device)
        return lambda b, h, i, j: (j <= i) & (ids[i] == ids[j])

    def builder(self, row: Row) -> Callable[[], Pattern]:
        mask_mod = self.mask_mod(row)
        return lambda: Predicate(mask_mod)

    def __str__(self) -> str:
        return f"{super().__str__()}, by a function of their ids"


@dataclass(frozen=True)
class BlockSparse(RowMask):
    """Blocks divide the token axes."""

    shape: tuple[int, ...]

    @abc.abstractmethod
    def layout(self, row: Row) -> Tensor:
        """`[1, heads, query blocks, key blocks]`."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def blocks(self, row: Row) -> Tensor:
        return block_numbers(row.tokens, self.shape, row.device)

    def rule(self, row: Row) -> Rule:
        layout, block = self.layout(row)[0, -1], self.blocks(row)
        return lambda i, j: layout[block[i], block[j]]

    def pairs(self, row: Row) -> float:
        return int(self.layout(row).sum()) * self.size**2 / row.heads

    def _scores(self, row: Row) -> Tensor:
        count = math.prod(row.tokens) // self.size
        return torch.rand(1, row.heads, count, count, generator=torch.Generator().manual_seed(0))


@dataclass(frozen=True)
class RandomBlocks(BlockSparse):
    def layout(self, row: Row) -> Tensor:
        scores = self._scores(row)
        return ((scores < 0.1) | torch.eye(scores.shape[-1], dtype=torch.bool)).to(row.device)

    def pattern(self, row: Row) -> Pattern:
        return Blocks(self.layout(row), self.size)

    def __str__(self) -> str:
        return f"per head a random tenth of the {self.size}-blocks, and the diagonal"


@dataclass(frozen=True)
class TopCubes(BlockSparse):
    def indices(self, row: Row) -> Tensor:
        scores = self._scores(row)
        return scores.topk(max(scores.shape[-1] // 10, 1)).indices.to(row.device)

    def layout(self, row: Row) -> Tensor:
        indices = self.indices(row)
        return indices.new_zeros((*indices.shape[:-1], indices.shape[-2]), dtype=torch.bool).scatter_(-1, indices, True)

    def pattern(self, row: Row) -> Pattern:
        return Blocks.from_indices(self.indices(row), self.shape)

    def __str__(self) -> str:
        return f"per head the top tenth of the {'×'.join(map(str, self.shape))} cubes by random scores, as indices"
