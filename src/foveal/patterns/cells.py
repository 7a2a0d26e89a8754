"""Predicates, and the compressed masks that they become."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .base import Call, Lowering, Pattern, Shape
from .checks import can_read, check_broadcast, check_device, check_held
from .geometry import RANK
from .pairwise import Function, Watch, mapped
from .rules import CELL, Grid, Node, Sequences

_PAIRS_AT_ONCE = {"cpu": 1 << 21, "cuda": 1 << 25}
_MOST_BLIND = 1 << 28  # Bytes.


def packed(cells: Tensor) -> Tensor:
    """Eight keys to a byte."""
    weights = 2 ** torch.arange(8, dtype=torch.uint8, device=cells.device)
    return (cells.unflatten(-1, (cells.shape[-1] // 8, 8)) * weights).sum(-1, dtype=torch.uint8)


@dataclass(frozen=True, eq=False, repr=False)
class Cells(Pattern):
    """A mask that keeps bits only for the cells which are neither empty nor full."""

    ids: Tensor
    """`[batch or 1, heads or 1, query cells, key cells]`"""
    bits: Tensor
    """`[cells, CELL, CELL // 8]`, with key `j` in bit `j % 8`. The first cell is empty, and the second full."""
    queries: int
    keys: int
    batch: int = 0
    heads: int = 0
    """What a predicate that reads them was evaluated for, and otherwise 0."""

    def __repr__(self) -> str:
        return f"<mask of {self.queries} by {self.keys} tokens>"

    @classmethod
    def _of(cls, piece: Callable[[Tensor, Tensor], Tensor], call: Call, may_wait: bool = True) -> Cells:
        """`piece` gives the mask of some query and key numbers, with four axes.

        Finding the mixed cells waits for a GPU. Otherwise all keep their bits, unless those would be too many.
        """
        queries, keys, device = math.prod(call.queries), math.prod(call.keys), call.device
        first = torch.arange(min(queries, keys, 1), device=device)
        corner = piece(first, first)
        planes = tuple(corner.shape[:2])
        ids = corner.new_zeros((*planes, -(-queries // CELL), -(-keys // CELL)), dtype=torch.int32)
        is_small = ids.numel() * CELL * CELL // 8 <= _MOST_BLIND
        keeps_all = not can_read(ids) or (device.type == "cuda" and is_small and not may_wait)
        empty_and_full = torch.arange(2, dtype=torch.uint8, device=device).mul_(255)[:, None, None]
        found, count = [empty_and_full.expand(2, CELL, CELL // 8)], 2
        at_once = max(_PAIRS_AT_ONCE.get(device.type, 1 << 23) // (CELL * CELL * max(math.prod(planes), 1)), 1)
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
        is_shaped = tuple(self.ids.shape[2:]) == cells and tuple(self.bits.shape[1:]) == (CELL, CELL // 8)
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

    @classmethod
    def _from_numbers(cls, numbers: Sequence[int], *tensors: Tensor) -> Pattern:
        return cls(tensors[0], tensors[1], *numbers)


@dataclass(frozen=True, eq=False)
class Predicate(Pattern):
    """Query `i` sees key `j` in batch entry `b` and head `h` where `fn(b, h, i, j)` is true.

    `fn` is as FlexAttention's `mask_mod`. It gets int64 tensors that broadcast against each other, a piece of all pairs
    at a time, and runs on every call unless the pattern is prepared. Compiled code needs it prepared.
    """

    fn: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"fn must be a function of (b, h, i, j), got {type(self.fn).__name__}")

    def _evaluated(self, call: Call) -> Pattern:
        return self._cells(call, may_wait=False)

    def _snapshot(self, call: Call) -> Pattern:
        return self._cells(call, may_wait=True)

    def _cells(self, call: Call, *, may_wait: bool) -> Cells:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            raise ValueError("compiled or traced code needs a Predicate prepared: call foveal.prepare outside it")
        batches = torch.arange(call.batch, device=call.device)[:, None, None, None]
        heads = torch.arange(call.heads, device=call.device)[None, :, None, None]
        fn, reads = self.fn, (1, 1)
        if 0 not in (call.batch, call.heads, *call.queries, *call.keys):
            fn, reads = _tried(fn, call.device)
        cells = Cells._of(functools.partial(_result, fn, batches, heads), call, may_wait)
        return dataclasses.replace(cells, batch=call.batch * (reads[0] > 1), heads=call.heads * (reads[1] > 1))


def _tried(fn: Function, device: torch.device) -> tuple[Function, tuple[int, int]]:
    """The function for pieces, and its result's sizes for two batch entries and heads, which show which it reads."""
    zeros, has_mixed = torch.zeros(2, dtype=torch.int64, device=device), False

    def watched(*indices: Tensor) -> Tensor:
        nonlocal has_mixed
        with Watch(list(indices)) as watch:
            result = fn(*indices)
        has_mixed = watch.has_mixed(result)
        return result

    def reads(function: Function) -> tuple[int, int]:
        shape = _result(function, zeros.view(2, 1, 1, 1), zeros.view(1, 2, 1, 1), zeros[:1], zeros[:1]).shape
        return shape[0], shape[1]

    over_pairs = mapped(fn)
    try:
        sizes = reads(watched)
    except (IndexError, RuntimeError, ValueError):
        with contextlib.suppress(Exception):
            return over_pairs, reads(over_pairs)
        raise
    if has_mixed:
        with contextlib.suppress(Exception):  # Then it is written for pieces.
            return over_pairs, reads(over_pairs)
    return fn, sizes


def _result(fn: Function, batches: Tensor, heads: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    indices = batches, heads, rows[None, None, :, None], columns[None, None, None]
    result = fn(*[index.clone() for index in indices])  # It may change them, as in `h //= group`.
    if isinstance(result, bool):
        result = torch.full((), result, device=rows.device)
    check_held("the result of Predicate's fn", result, (torch.bool,))
    full = len(batches), heads.shape[1], len(rows), len(columns)
    check_broadcast("the result of Predicate's fn", tuple(result.shape), "the shapes of (b, h, i, j)", full)
    return result.to(rows.device)[(None,) * (4 - result.ndim)]
