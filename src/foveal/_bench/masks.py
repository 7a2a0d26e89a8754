"""The rows' patterns that hold tensors. Each also states its pairs without foveal, for peers and the check."""

from __future__ import annotations

import abc
import itertools
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._core.patterns import Blocks, Causal, Lengths, Mask, Packed, Pattern
from .row import Row, RowMask, Rule


@dataclass(frozen=True)
class Documents(RowMask):
    lengths: tuple[int, ...]
    is_causal: bool = True

    def offsets(self, row: Row) -> Tensor:
        return torch.tensor([0, *itertools.accumulate(self.lengths)], dtype=torch.int32, device=row.device)

    def builder(self, row: Row) -> Callable[[], Pattern]:
        offsets = self.offsets(row)
        return lambda: Packed(offsets) & Causal() if self.is_causal else Packed(offsets)

    def pattern(self, row: Row) -> Pattern:
        return self.builder(row)()

    def rule(self, row: Row) -> Rule:
        document = torch.repeat_interleave(torch.tensor(self.lengths)).to(row.device, torch.int32)
        if self.is_causal:
            return lambda i, j: (document[i] == document[j]) & (j <= i)
        return lambda i, j: document[i] == document[j]

    def pairs(self, row: Row) -> float:
        return sum(length * (length + 1) // 2 if self.is_causal else length**2 for length in self.lengths)

    def __str__(self) -> str:
        count, lengths = len(self.lengths), f"{min(self.lengths)} to {max(self.lengths)}"
        return f"{'causal' if self.is_causal else 'dense'} within {count} packed documents of {lengths}"


@dataclass(frozen=True)
class Cache(RowMask):
    """The queries are the last tokens of each batch entry's keys."""

    lengths: tuple[int, ...]

    def filled(self, row: Row) -> Tensor:
        return torch.tensor(self.lengths, dtype=torch.int32, device=row.device)

    def builder(self, row: Row) -> Callable[[], Pattern]:
        filled = self.filled(row)
        return lambda: Causal("end") & Lengths(filled)

    def pattern(self, row: Row) -> Pattern:
        return self.builder(row)()

    def rule(self, row: Row) -> Rule:
        """Of the last batch entry."""
        return lambda i, j: j <= i + self.lengths[-1] - row.decoding_queries

    def pairs(self, row: Row) -> float:
        return row.decoding_queries * (statistics.mean(self.lengths) - (row.decoding_queries - 1) / 2)

    def __str__(self) -> str:
        filled = " to ".join(map(str, sorted({min(self.lengths), max(self.lengths)})))
        return f'Causal("end") & Lengths, with {filled} keys filled'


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
        """The number of each token's block."""
        tokens = torch.arange(math.prod(row.tokens), device=row.device)
        block = torch.zeros_like(tokens)
        for a, (length, side) in enumerate(zip(row.tokens, self.shape, strict=True)):
            block = block * (length // side) + tokens // math.prod(row.tokens[a + 1 :]) % length // side
        return block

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
