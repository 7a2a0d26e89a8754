"""The rows' patterns that hold tensors. Each also states its pairs without foveal, for peers and the check."""

from __future__ import annotations

import abc
import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._core.patterns import Blocks, Causal, Lengths, Mask, Packed, Pattern
from .row import Row, RowMask, Rule


@dataclass(frozen=True)
class Documents(RowMask):
    lengths: tuple[int, ...]

    def pattern(self, row: Row) -> Pattern:
        offsets = [0, *itertools.accumulate(self.lengths)]
        return Packed(torch.tensor(offsets, dtype=torch.int32, device=row.device)) & Causal()

    def rule(self, row: Row) -> Rule:
        document = torch.repeat_interleave(torch.tensor(self.lengths)).to(row.device, torch.int32)
        return lambda i, j: (document[i] == document[j]) & (j <= i)

    def pairs(self, row: Row) -> float:
        return sum(length * (length + 1) // 2 for length in self.lengths)

    def __str__(self) -> str:
        return f"causal within {len(self.lengths)} packed documents of {min(self.lengths)} to {max(self.lengths)}"


@dataclass(frozen=True)
class FullCache(RowMask):
    """For a single query."""

    def pattern(self, row: Row) -> Pattern:
        lengths = torch.full((row.batch,), math.prod(row.tokens), dtype=torch.int32, device=row.device)
        return Causal("end") & Lengths(lengths)

    def rule(self, row: Row) -> Rule:
        return lambda i, j: (i >= 0) & (j >= 0)

    def pairs(self, row: Row) -> float:
        return math.prod(row.tokens)

    def __str__(self) -> str:
        return 'Causal("end") & Lengths, with full lengths'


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
