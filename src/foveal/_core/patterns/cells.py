"""`Cells`: the compressed mask that a predicate or a prepared `Mask` becomes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .base import Call, Lowering, Pattern, Shape
from .checks import can_read, check_broadcast, check_device, check_held
from .geometry import RANK
from .limits import check_pairs, check_room
from .registry import register_pattern
from .rules import CELL, Grid, Node, Sequences
from .selection import pairs_at_once

_MOST_UNCOMPRESSED = 1 << 28  # Bytes.


def packed(cells: Tensor) -> Tensor:
    """Pack bools along the last axis into bytes, with key `j` in bit `j % 8`."""
    shifts = torch.arange(8, dtype=torch.uint8, device=cells.device)  # AOTInductor gets `2 ** shifts` wrong.
    return (cells.unflatten(-1, (cells.shape[-1] // 8, 8)).to(torch.uint8) << shifts).sum(-1, dtype=torch.uint8)


def check_cells(planes: Shape, queries: int, keys: int, device: torch.device) -> None:
    """Refuse a mask whose pairs would take hours to test, or whose smallest piece does not fit."""
    what = f"a Predicate or prepared Mask of shape {(*planes, queries, keys)}"
    pairs_in_a_cell = math.prod(planes) * CELL * CELL
    pairs = pairs_in_a_cell * -(-queries // CELL) * -(-keys // CELL)
    check_pairs(what, pairs, device, "use Blocks or a pattern without tensors")
    check_room(what, 16 * pairs_in_a_cell, device)  # Two int64 for each pair of the smallest piece.


def keeps_all_bits(cells: int, like: Tensor, may_wait: bool) -> bool:
    """Whether every cell keeps its bits. Finding the mixed ones waits for a GPU, which is worth it only for many."""
    is_small = cells * CELL * CELL // 8 <= _MOST_UNCOMPRESSED
    return not can_read(like) or (like.is_cuda and is_small and not may_wait)


@register_pattern("ids", "bits")
@dataclass(frozen=True, eq=False, repr=False)
class Cells(Pattern):
    """A mask in cells of `CELL` by `CELL` pairs, which keeps bits only for cells that are neither empty nor full."""

    ids: Tensor
    """`[batch or 1, heads or 1, query cells, key cells]`: each cell's index in `bits`.

    In compiled code it has a spare row and column, since PyTorch would compile again once a size of 1 grew.
    """
    bits: Tensor
    """`[cells, CELL, CELL // 8]`, with key `j` in bit `j % 8`. The first cell is empty, and the second full."""
    queries: int
    keys: int
    batch: int = 0
    heads: int = 0
    """With `batch`, the size that a predicate was evaluated for if it reads that index, and otherwise 0."""

    def __repr__(self) -> str:
        return f"<mask of {self.queries} by {self.keys} tokens>"

    @classmethod
    def _of(
        cls, piece: Callable[[Tensor, Tensor], Tensor], call: Call, may_wait: bool = True, keeps_all: bool = False
    ) -> Cells:
        """Compress a mask piece by piece. `piece` returns the 4-D mask of some query and key numbers."""
        queries, keys, device = math.prod(call.queries), math.prod(call.keys), call.device
        first = torch.arange(min(queries, keys, 1), device=device)
        corner = piece(first, first)
        planes = tuple(corner.shape[:2])
        check_cells(planes, queries, keys, device)
        pairs_in_a_cell = math.prod(planes) * CELL * CELL
        ids = corner.new_zeros((*planes, -(-queries // CELL), -(-keys // CELL)), dtype=torch.int32)
        keeps_all = keeps_all or keeps_all_bits(ids.numel(), ids, may_wait)
        empty_and_full = torch.arange(2, dtype=torch.uint8, device=device).mul_(255)[:, None, None]
        found, count = [empty_and_full.expand(2, CELL, CELL // 8)], 2
        at_once = max(pairs_at_once(device) // max(pairs_in_a_cell, 1), 1)
        width = max(min(at_once, ids.shape[3]), 1)
        for row in range(0, ids.shape[2] if ids.numel() else 0, at_once // width):
            for column in range(0, ids.shape[3], width):
                target = ids[:, :, row : row + at_once // width, column : column + width]
                rows, columns = (  # Padding repeats the last token.
                    torch.arange(start * CELL, (start + cells) * CELL, device=device).clamp_max_(end - 1)
                    for start, cells, end in zip((row, column), target.shape[2:], (queries, keys), strict=True)
                )
                mask = piece(rows, columns).expand(*planes, len(rows), len(columns)).to(torch.uint8)
                cells = mask.unflatten(3, (-1, CELL)).unflatten(2, (-1, CELL)).transpose(3, 4)
                every = cells.amin(-1).amin(-1)
                is_mixed = cells.amax(-1).amax(-1) != every
                kept = torch.ones_like(is_mixed) if keeps_all else is_mixed
                found.append(packed(cells).flatten(0, 3) if keeps_all else packed(cells[kept]))
                target.copy_(torch.where(is_mixed, kept.flatten().cumsum(0).view_as(kept) + (count - 1), every))
                count += len(found[-1])
        return cls(ids, torch.cat(found), queries, keys)

    def _check(self, queries: Shape, keys: Shape) -> None:
        if math.prod(queries) != self.queries or math.prod(keys) != self.keys:
            raise ValueError(
                f"pattern was prepared for {self.queries} queries and {self.keys} keys, got {queries} and {keys}"
            )

    def _check_tensors(self, call: Call) -> None:
        for tensor, dtype in ((self.ids, torch.int32), (self.bits, torch.uint8)):
            check_held("a prepared pattern's tensor", tensor, (dtype,))
            check_device("the prepared pattern", tensor, call.device)
        for name, own, given in (("batch size", self.batch, call.batch), ("heads", self.heads, call.heads)):
            if own != 0 and own != given:
                raise ValueError(f"pattern was prepared for {name} {own}, which its Predicate reads; got {given}")
        cells = (self.queries + CELL - 1) // CELL, (self.keys + CELL - 1) // CELL
        check_broadcast("the prepared pattern", tuple(self.ids.shape[:2]), "[batch, heads]", (call.batch, call.heads))
        counts = tuple(self.ids.shape[2:])
        is_shaped = counts == (cells[0] + 1, cells[1] + 1) or counts == cells
        is_shaped = is_shaped and tuple(self.bits.shape[1:]) == (CELL, CELL // 8)
        if not is_shaped or self.bits.shape[0] < 2:  # `len` would ask a traced count for its value.
            raise ValueError("the prepared pattern's tensors do not have the shapes that prepare gave them")

    def _node(self, lowering: Lowering, sequences: Sequences | None) -> Node:
        place, block = lowering.add(self.ids), (*(0,) * RANK, CELL)
        lowering.add(self.bits.contiguous())
        return Grid(place, (self.ids.shape[0], self.ids.shape[1]), block, block, cells=self.bits.shape[0])

    def _tensors(self) -> list[Tensor]:
        return [self.ids, self.bits]

    def _numbers(self) -> list[int]:
        return [self.queries, self.keys, self.batch, self.heads]
