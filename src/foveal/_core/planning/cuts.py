"""Cut one axis into boxes, and find which column boxes each row box visits and which of those need a mask."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..patterns.geometry import Axis, Band, Indices, clamp

_BOUNDS_AT_ONCE = 1 << 16  # Keeps the planner's own memory flat on long axes.
_MOST_SAMPLES = 1 << 14
_MOST_ROW_BOXES = 1 << 23
_MOST_ENTRIES = 1 << 26


def check_entries(count: int) -> None:
    """Raise if a plan would have too many tiles and runs. The planner needs about 100 bytes for each."""
    if count > _MOST_ENTRIES:
        raise ValueError(f"pattern's plan for these tokens must have at most 2**26 entries, got {count:,} or more")


def ragged(counts: Indices) -> tuple[Indices, Indices]:
    """Lay groups of these sizes end to end, and return each item's group and its index within that group."""
    group = np.arange(len(counts)).repeat(counts)
    return group, np.arange(len(group)) - (counts.cumsum() - counts)[group]


class Reach(NamedTuple):
    """For each row box, its first row and two half-open intervals of columns.

    `some` covers the columns that any of its rows sees, and gives the loop's bounds. `every` holds those that all of
    its rows see, which need no mask.
    """

    origin: Indices
    some: tuple[Indices, Indices]
    every: tuple[Indices, Indices]

    @staticmethod
    def of(axis: Axis, row_box: int, hide_padding: bool) -> Reach:
        """Return the reach of every row box on the axis."""
        return Reach._at(axis, np.arange(0, axis.rows, row_box), row_box, hide_padding)

    @staticmethod
    def sampled(axis: Axis, row_box: int, hide_padding: bool) -> tuple[Reach, float]:
        """Return the reach of evenly spaced row boxes, and how many boxes each one stands for.

        This bounds the time that estimating a long axis takes. A short axis gives all its boxes.
        """
        count = -(-axis.rows // row_box)
        taken = min(count, _MOST_SAMPLES)
        origin = np.arange(taken) * (count - 1) // max(taken - 1, 1) * row_box
        return Reach._at(axis, origin, row_box, hide_padding), count / max(taken, 1)

    @staticmethod
    def _at(axis: Axis, origin: Indices, row_box: int, hide_padding: bool) -> Reach:
        """Return the reach of the row boxes that start at `origin`. Bounds never fall, so two rows of each suffice."""
        low, high = axis.bounds(np.array([origin, np.minimum(origin + row_box, axis.rows) - 1]))
        shared_end = np.where(origin + row_box > axis.rows, 0, high[0]) if hide_padding else high[0]
        return Reach(origin, (low[0], high[1]), (low[1], shared_end))

    def on_grid(self, column_box: int | Indices) -> Reach:
        """Return the reach with each first column moved back to a multiple of `column_box`."""
        start, end = self.some
        return self._replace(some=(np.where(start < end, start - start % column_box, start), end))

    def boxes(self, column_box: int | Indices) -> tuple[Indices, Indices, Indices]:
        """Return for each row box how many column boxes it visits, the first full one, and how many are full."""
        start, end = self.some
        count = np.maximum(-((start - end) // column_box), 1)
        first_full = np.minimum(-((start - self.every[0]) // column_box), count)
        return count, first_full, np.maximum((self.every[1] - start) // column_box - first_full, 0)


@dataclass(frozen=True)
class Cut:
    """One axis as runs of column boxes, grouped by row box."""

    origins: Indices
    """The first row of each row box."""
    runs_per_row_box: Indices
    run_origin: Indices
    run_length: Indices
    run_mask: Indices
    masks: Indices
    """`[distinct masks, 2, rows]`: the interval that each row sees within the box. Mask 0 hides nothing."""


_ZERO, _ONE = np.zeros(1, np.int64), np.ones(1, np.int64)
UNUSED = Cut(_ZERO, _ONE, _ZERO, _ONE, _ZERO, np.array([[[0], [1]]], np.int32))
"""The cut of an axis of length 1 that only pads the rank."""


def cut(axis: Axis, row_box: int, column_box: int, *, hide_padding: bool, join: bool, on_grid: bool = False) -> Cut:
    """Cut an axis into row boxes, and list the column boxes that each one visits.

    Column boxes start at the first column that the row box sees, so fewer are needed, unless they must lie `on_grid`.
    With `join`, consecutive full boxes form one run.
    """
    if row_box == column_box == 1 and axis == Band.whole(1, 1):
        return UNUSED
    if axis.wraps:
        options = {"hide_padding": hide_padding, "join": join, "on_grid": on_grid}
        laps = [cut(lap, row_box, column_box, **options) for lap in axis.laps()]
        return _join_laps(laps, axis.columns)
    if axis.rows > _MOST_ROW_BOXES * row_box:
        raise ValueError(f"a plan has at most 2**23 boxes on an axis, got {axis.rows:,} tokens in boxes of {row_box}")
    reach = Reach.of(axis, row_box, hide_padding)
    reach = reach.on_grid(column_box) if on_grid else reach
    count, first_full, full = reach.boxes(column_box)
    saved = np.maximum(full - 1, 0) * join
    check_entries(int((count - saved).sum()))
    owner, place = ragged(count - saved)
    box = place + saved[owner] * (place > first_full[owner])
    is_full = (box >= first_full[owner]) & (box < (first_full + full)[owner])
    start, end = reach.some
    # A row box that sees nothing still gets one box, past the last column, so that no kernel has an empty loop.
    origin = np.where(start < end, start, axis.columns)[owner] + box * column_box

    mask, (partial,) = np.zeros(len(origin), np.int64), (~is_full).nonzero()
    mask[partial], masks = _masks(
        axis, reach.origin[owner[partial]], origin[partial], row_box, column_box, hide_padding
    )
    return Cut(reach.origin, count - saved, origin, 1 + saved[owner] * is_full, mask, masks)


def _join_laps(laps: list[Cut], columns: int) -> Cut:
    """Give each row box the runs of all laps. It keeps a box past the last column only if it sees nothing in any."""
    owner = np.concatenate([ragged(lap.runs_per_row_box)[0] for lap in laps])
    origin, length = (np.concatenate(each) for each in zip(*((c.run_origin, c.run_length) for c in laps), strict=True))
    firsts = np.cumsum([0, *(len(lap.masks) for lap in laps[:-1])])
    mask = np.concatenate([lap.run_mask + first * (lap.run_mask != 0) for lap, first in zip(laps, firsts, strict=True)])
    is_kept = origin < columns
    is_blind = np.bincount(owner, is_kept) == 0
    is_kept[: len(laps[0].run_origin)] |= is_blind.repeat(laps[0].runs_per_row_box)
    (kept,) = is_kept.nonzero()
    kept = kept[owner[kept].argsort(kind="stable")]
    used, ids = np.unique(np.append(0, mask[kept]), return_inverse=True)
    masks = np.concatenate([lap.masks for lap in laps])[used]
    return Cut(laps[0].origins, np.bincount(owner[kept]), origin[kept], length[kept], ids[1:], masks)


def _masks(
    axis: Axis, row_origin: Indices, column_origin: Indices, row_box: int, column_box: int, hide_padding: bool
) -> tuple[Indices, Indices]:
    """Return the mask id of each pair of boxes, and the distinct masks.

    Pairs of boxes with the same `Axis.likeness` and the same distance from the diagonal share a mask, so only one of
    them is computed.
    """
    is_cut_off = (row_origin + row_box > axis.rows) | (column_origin + column_box > axis.columns)
    kind = np.where(is_cut_off, axis.rows + row_origin, axis.likeness(row_origin, row_box))
    kind = kind << 32 | (column_origin - row_origin) & 0xFFFFFFFF
    sample_of = dict(zip(kind.tolist(), range(len(kind)), strict=True))
    kinds = sorted(sample_of)
    samples = np.array([sample_of[each] for each in kinds], np.int64)
    ids = np.zeros(len(samples), np.int64)
    rows: Indices = np.arange(row_box, dtype=np.int32 if axis.rows + axis.columns < 2**30 else np.int64)
    distinct = {np.array([0, column_box], np.int32).repeat(row_box).tobytes(): 0}
    step = max(_BOUNDS_AT_ONCE // row_box, 1)
    for at in range(0, len(samples), step):
        chosen = samples[at : at + step]
        row = row_origin[chosen, None].astype(rows.dtype) + rows
        bounds = np.array(axis.bounds(np.minimum(row, axis.rows - 1))).swapaxes(0, 1)
        bounds = clamp(bounds - column_origin[chosen, None, None].astype(rows.dtype), 0, column_box).astype(np.int32)
        if hide_padding:
            bounds *= (row < axis.rows)[:, None]
        ids[at : at + step] = [distinct.setdefault(item.tobytes(), len(distinct)) for item in bounds]
    return ids[np.array(kinds, np.int64).searchsorted(kind)], np.frombuffer(b"".join(distinct), np.int32).reshape(
        -1, 2, row_box
    )
