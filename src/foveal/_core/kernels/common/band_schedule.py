"""The block schedule of a band, such as dense, causal and sliding-window attention, worked out in the kernel.

It visits the boxes that `planning/cuts.py` would list, and reads no table. So a new length needs no new plan.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Span(NamedTuple):
    """The boxes of columns that one tile visits. Its full ones lie between the masked ones."""

    start: tl.tensor
    """The first column."""
    boxes: tl.tensor
    leading: tl.tensor
    """The masked boxes before the full ones."""
    full: tl.tensor


@triton.jit
def band_row(schedule: tl.tuple, tile: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Return a tile's first row."""
    return tl.where(schedule.band.is_reversed != 0, schedule.tile_count - 1 - tile, tile) * cfg.tile_rows


@triton.jit
def _column(row: tl.tensor, offset: tl.tensor, schedule: tl.tuple) -> tl.tensor:
    return tl.minimum(tl.maximum(row + offset, 0), schedule.columns[2])


@triton.jit
def _whole_boxes(columns: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    return (tl.maximum(columns, 0).to(tl.uint32) // cfg.columns).to(tl.int32)


@triton.jit
def band_span(schedule: tl.tuple, tile: tl.tensor, cfg: tl.constexpr) -> Span:
    band, top = schedule.band, band_row(schedule, tile, cfg)
    bottom = tl.minimum(top + cfg.tile_rows, schedule.rows[2]) - 1
    start, end = _column(top, band.first, schedule), _column(bottom, band.end, schedule)
    shared_start, shared_end = _column(bottom, band.first, schedule), _column(top, band.end, schedule)
    if cfg.rows_are_keys:  # Rows past the end see nothing.
        shared_end = tl.where(top + cfg.tile_rows > schedule.rows[2], 0, shared_end)
    boxes = tl.maximum(_whole_boxes(end - start + (cfg.columns - 1), cfg), 1)
    leading = tl.minimum(_whole_boxes(shared_start - start + (cfg.columns - 1), cfg), boxes)
    full = tl.maximum(_whole_boxes(shared_end - start, cfg) - leading, 0)
    # A tile that sees nothing still gets one box, past the last column, so that no kernel has an empty loop.
    return Span(tl.where(start < end, start, schedule.columns[2]), boxes, leading, full)


@triton.jit
def band_column(span: Span, run: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Return a run's first column. Each masked box is a run, and the full boxes are one run after those."""
    box = tl.where(run < span.boxes - span.full, tl.where(run < span.leading, run, run + span.full), span.leading)
    return span.start + box * cfg.columns


@triton.jit
def band_interval(schedule: tl.tuple, origin: tl.tuple, rows: tl.tensor, cfg: tl.constexpr) -> tuple:
    """Return the half-open interval of a box's columns that each of these rows of its tile sees.

    `origin` is the box's first row and column.
    """
    rows += origin[0]
    row, limit = tl.minimum(rows, schedule.rows[2] - 1), tl.minimum(schedule.columns[2] - origin[1], cfg.columns)
    low = tl.minimum(tl.maximum(row + (schedule.band.first - origin[1]), 0), cfg.columns)
    high = tl.maximum(tl.minimum(row + (schedule.band.end - origin[1]), limit), low)
    return low, tl.where(rows == row, high, low) if cfg.rows_are_keys else high
