"""Cut a `Mask` or `Blocks` into tiles on a CPU. They are read off its table, so no pair is looked up."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...patterns.rules import Grid
from ...patterns.selection import Planes, Selection, slice_leading
from ...planning.problem import Problem
from .arithmetic import can_fuse
from .batches import (
    LONE_SHARE,
    Batch,
    count_elements,
    count_lone_elements,
    make_entry_batches,
    make_tokens,
    most_rows,
)
from .tokens import Tokens

_HEIGHT = 128
_LOWEST_BLOCK = 32  # Queries. Lower blocks make too many tiles.


class Table(NamedTuple):
    """A rule that is one table of bools, whose rows and columns stand for runs of tokens."""

    visible: Tensor
    """`[batch or 1, heads or 1, rows, columns]`."""
    has_pairs: bool
    """Whether each query has a row. If not, all queries of a tile share one, and the tile needs no mask."""
    per_column: int
    """Keys."""
    height: int
    """The queries of a tile, before any are joined."""
    tallest: int


def find_table(problem: Problem, selection: Selection, is_forward: bool) -> Table | None:
    """Return the table of a CPU's rule, if it has pairs, or blocks of consecutive tokens that are fit to be tiles."""
    root = selection.rule.root
    if problem.device.type != "cpu" or not isinstance(root, Grid) or root.is_computed or root.cells is not None:
        return None
    (*query_box, per_row), (*key_box, per_column) = root.query_block, root.key_block
    tallest = int(most_rows(problem, problem.keys, is_forward and can_fuse(problem)))
    is_fit = per_column <= 1 if per_row == 1 else not per_row or _LOWEST_BLOCK <= per_row <= tallest
    if any(query_box) or any(key_box) or not is_fit:  # A size of 0 stands for all tokens.
        return None
    height = min({0: problem.queries, 1: _HEIGHT}.get(per_row, per_row), tallest, problem.queries)
    return Table(selection.tables[0], per_row == 1, per_column or problem.keys, height, tallest)


def make_table_batches(problem: Problem, table: Table, budget: int, is_forward: bool) -> Iterator[tuple[Planes, Batch]]:
    """Yield a table's batches, each with the planes that it is for. A tile takes only the keys that it sees."""
    bools, everyone = table.visible.numpy(), slice(0, problem.batch)
    cost = count_elements(problem, table.height, problem.keys)
    # In deterministic mode, how an entry is computed must not depend on how many there are.
    may_share = len(bools) > 1 and not torch.are_deterministic_algorithms_enabled()
    step = budget // (cost * problem.heads) if may_share and cost * problem.heads <= LONE_SHARE * budget else 1
    for first in range(0, len(bools), step):
        entries = slice(first, min(first + step, len(bools)))
        seen = bools[entries]
        if table.has_pairs:
            starts = range(0, problem.queries, table.height)
            seen = np.stack([seen[:, :, at : at + table.height].any(2) for at in starts], 2)
        for heads in _group_heads(problem, seen, budget // (cost * step)):
            rows = seen[:, heads.start if seen.shape[1] > 1 else 0]
            for queries, is_seen in _join_tiles(problem, table, rows, may_join=step == 1):
                visible = None
                if table.has_pairs:
                    visible = slice_leading(table.visible, entries, heads, queries).expand(-1, -1, -1, problem.keys)
                if step == 1:
                    planes = entries if len(bools) > 1 else everyone, heads
                    yield planes, _make_batch(problem, queries, is_seen[0], visible, is_forward)
                    continue
                visible = torch.from_numpy(is_seen[:, None, None]) if visible is None else visible
                numbers = torch.arange(queries.start, queries.stop, device=problem.device)
                for batch in make_entry_batches(problem, entries, numbers, visible):
                    yield (everyone, heads), batch


def _group_heads(problem: Problem, seen: np.ndarray, most: int) -> list[slice]:
    """Split the heads into slices that share tiles, given the `[entries, heads or 1, tiles, columns]` that they see.

    Heads with masks of their own share tiles if they all see the same keys, in whole groups of up to `most` heads.
    """
    if seen.shape[1] == 1:
        return [slice(0, problem.heads)]
    size = max(most // problem.group * problem.group, 1) if (seen == seen[:, :1]).all() else 1
    return [slice(at, min(at + size, problem.heads)) for at in range(0, problem.heads, size)]


def _join_tiles(problem: Problem, table: Table, seen: np.ndarray, may_join: bool) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield each tile's queries and the `[entries, keys]` that it sees, from `[entries, tiles or 1, columns]`.

    Consecutive tiles that see the same keys become one.
    """
    start, height, last = 0, table.height, seen.shape[1] - 1
    for tile, end in enumerate(range(height, problem.queries + height, height)):
        own, following = seen[:, min(tile, last)], seen[:, min(tile + 1, last)]
        if end >= problem.queries or not may_join or end + height - start > table.tallest or (own != following).any():
            yield slice(start, min(end, problem.queries)), own.repeat(table.per_column, 1)[:, : problem.keys]
            start = end


def _make_batch(
    problem: Problem, queries: slice, is_seen: np.ndarray, visible: Tensor | None, is_forward: bool
) -> Batch:
    """Return the batch of one tile. Its mask is `[1, heads or 1, queries, keys]`, or None if all its rows are alike."""
    numbers, rows = np.flatnonzero(is_seen), queries.stop - queries.start
    columns = make_tokens(numbers[None], None, problem.device) if len(numbers) else Tokens(1, slice(0, 0))
    if visible is not None:
        visible = visible[..., columns.numbers]
        visible = None if visible.numpy().all() else visible
    cost = count_lone_elements(problem, rows, columns.length, is_forward, isinstance(columns.numbers, Tensor))
    return Batch(Tokens(1, queries), columns, visible, cost)
