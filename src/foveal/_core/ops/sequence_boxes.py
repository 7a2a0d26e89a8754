"""Count the boxes of `Packed` and `Lengths` for `explain`. Their tiles start with a sequence, and not on a grid."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..kernels.contract import Inputs
from ..kernels.eager import short, steps
from ..patterns.geometry import Indices
from ..patterns.selection import Selection
from ..planning.cuts import ragged
from ..planning.plan import Tiling
from ..planning.problem import PLAIN, Problem

_SKIPPED = 512  # PyTorch's fused kernel skips the future by so many keys.


class Boxes(NamedTuple):
    """What a forward pass computes, on average per batch entry and head."""

    boxes: float
    masked: float
    pairs: float
    rows: int
    """Of the tallest tile."""


def visible_pairs(selection: Selection) -> float:
    """Count the pairs that the first span keeps, on average per batch entry. It is the span of the sequences."""
    low, high = selection.spans[0].unbind(1)
    return int((high - low).clamp_min_(0).sum()) / len(low)


def _list_sequences(problem: Problem, selection: Selection) -> tuple[Indices, Indices, Indices, Indices]:
    """Return each sequence's batch entry, where its queries start and end, and where the padding after them ends."""
    sequences = problem.sequences

    def read(place: int | None, otherwise: int) -> Indices:
        return np.full(problem.batch, otherwise) if place is None else selection.tensors[place].long().cpu().numpy()

    if sequences.is_packed:  # The tokens past the last offset are the padding of one more, empty sequence.
        start = read(sequences.key if sequences.query is None else sequences.query, 0)
        return np.zeros_like(start), start, np.append(start[1:], start[-1]), np.append(start[1:], problem.queries)
    start, stop = read(sequences.query_starts, 0), np.full(problem.batch, problem.queries)
    return np.arange(problem.batch), start, np.minimum(start + read(sequences.query, problem.queries), stop), stop


def in_kernels(problem: Problem, selection: Selection, tiling: Tiling) -> Boxes:
    """Count the boxes that `band_schedule` gives the GPU kernels. A tile that sees nothing still gets a masked one."""
    rows, columns = tiling.row_box[-1], tiling.column_box[-1]
    entry, start, end, stop = _list_sequences(problem, selection)
    tiles = -((start - stop) // rows) + (0 if problem.sequences.is_packed else -(-start // rows))
    own, place = ragged(-((start - end) // rows))
    top = start[own] + place * rows
    bottom = np.minimum(top + rows, end[own]) - 1
    spans = selection.spans[0].cpu().numpy()
    (first, shared_end), (shared_start, last) = (spans[entry[own], :, row].T.astype(np.int64) for row in (top, bottom))
    if tiling.on_grid:
        key_starts = selection.sequence_ends()[1][0].flatten().cpu().numpy()
        first = np.where(first < last, first - (first - key_starts[own]) % columns, first)
    boxes = np.maximum(-((first - last) // columns), 1)
    full = np.maximum((shared_end - first) // columns + (first - shared_start) // columns, 0)
    has_padding = np.minimum(top + rows, stop[own]) > end[own]
    count = int(tiles.sum() + (boxes - 1).sum()) / problem.batch
    return Boxes(count, count - int(full[~has_padding].sum()) / problem.batch, count * tiling.pairs_per_step, rows)


def _list_eager_tiles(problem: Problem, inputs: Inputs) -> Iterator[tuple[int, int, int, bool]]:
    """Yield each step's number of tiles over all heads, their rows and columns, and whether they are masked."""
    if problem.scoring is PLAIN and short.serves(problem, inputs):
        for each in short.make_steps(problem, inputs):
            yield each.tiles * problem.group, problem.queries, each.mask.shape[2], True
        return
    for alike in steps.make_steps(problem, inputs.selection, is_forward=True):
        for step in alike:
            batch, (entries, tiles, heads) = step.batch, step.shape
            count, rows, columns = entries * tiles * heads, batch.rows.length, batch.columns.length
            if not batch.is_causal:
                yield count, rows, columns, batch.mask is not None
            for top in range(0, rows * batch.is_causal, _SKIPPED):
                yield count, min(rows - top, _SKIPPED), min(top + _SKIPPED, columns), True


def in_eager(problem: Problem, inputs: Inputs) -> Boxes:
    """Count the steps that `eager` would take, with their padding. A box is one tile and one key."""
    boxes = masked = pairs = tallest = 0
    for tiles, rows, columns, is_masked in _list_eager_tiles(problem, inputs):
        boxes, masked, pairs = (
            boxes + tiles * columns,
            masked + tiles * columns * is_masked,
            pairs + tiles * columns * rows,
        )
        tallest = max(tallest, rows * (columns > 0))
    planes = problem.batch * problem.heads
    return Boxes(boxes / planes, masked / planes, pairs / planes, tallest)
