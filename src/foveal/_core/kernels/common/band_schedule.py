"""The block schedule of a band, such as dense, causal and sliding-window attention, worked out in the kernel.

It visits the boxes that `planning/cuts.py` would list, and reads no table. So a new length needs no new plan.
Under `Packed` and `Lengths` each sequence is a band of its own, and `enter_tile` narrows the schedule to it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .device_tables import BlockSchedule
from .sequence_bounds import padding_before, sequence_span, sequence_start


class TileBand(NamedTuple):
    """The band as one tile meets it. Positions count from the start of the tensors, and not of the sequence."""

    first: tl.tensor
    end: tl.tensor
    """As in `Diagonals`."""
    top: tl.tensor
    """The tile's first row."""
    rows_end: tl.tensor
    """Rows from here to the end of the schedule's are padding, which is written but not read."""
    columns_start: tl.tensor
    shifts: tl.tuple
    """From a row to the column that it lines up with, if sequences line up at their start and at their end."""


class Span(NamedTuple):
    """The boxes of columns that one tile visits. Its full ones lie between the masked ones."""

    start: tl.tensor
    """The first column."""
    boxes: tl.tensor
    leading: tl.tensor
    """The masked boxes before the full ones."""
    full: tl.tensor
    has_padding: tl.tensor
    """Whether some rows are padding. The full boxes are then masked too, but keep their order and so every bit."""


@triton.jit
def _count_tiles(rows: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    return ((rows + (cfg.tile_rows - 1)).to(tl.uint32) // cfg.tile_rows).to(tl.int32)


@triton.jit
def sequence_at(bounds: tl.tuple, side: tl.tuple, slot: tl.tensor, tokens: tl.tensor, SIZE: tl.constexpr) -> tuple:
    """Return the packed sequence that owns a slot, and its first. Sequence `s` starts at `offset // SIZE + s`."""
    low, high, first_slot = slot * 0, bounds.total * bounds.is_packed, slot * 0
    while low < high:
        middle = (low + high + 1) >> 1
        start = sequence_start(side, middle, tokens)
        its_slot = (start.to(tl.uint32) // SIZE).to(tl.int32) + middle
        is_before = its_slot <= slot
        low, high = tl.where(is_before, middle, low), tl.where(is_before, high, middle - 1)
        first_slot = tl.where(is_before, its_slot, first_slot)
    return low, first_slot


@triton.jit
def find_sequence(schedule: BlockSchedule, slot: tl.tensor, batch: tl.tensor, cfg: tl.constexpr) -> tuple:
    """Return the number of a slot's tile within its sequence, that sequence, and whether it has such a tile.

    The tiles of the padding before a sequence are numbered after its own.
    """
    bounds, tokens = schedule.band.bounds, schedule.rows[2]
    low, first_slot = sequence_at(bounds, bounds.rows, slot, tokens, cfg.tile_rows)
    start, _end, stop = sequence_span(bounds, bounds.rows, low + batch, tokens)
    count = _count_tiles(stop - start, cfg) + _count_tiles(padding_before(bounds, start), cfg)
    return slot - first_slot, low + batch, slot - first_slot < count


@triton.jit
def _with_band(schedule: BlockSchedule, rows: tl.tuple, columns: tl.tuple, band: TileBand) -> BlockSchedule:
    counts = schedule.tile_count, schedule.heads, schedule.items, schedule.tail_batch_heads
    return BlockSchedule(
        (), (), (), rows, columns, schedule.dilation, counts[0], counts[1], counts[2], counts[3], (), band
    )


@triton.jit
def enter_tile(schedule: BlockSchedule, tile: tl.tensor, sequence: tl.tensor, cfg: tl.constexpr) -> tuple:
    """Return the schedule that a tile's work takes, and its batch entry. Without bounds, `sequence` is that already."""
    band, rows, columns = schedule.band, schedule.rows, schedule.columns
    if cfg.varlen:
        start, end, stop = sequence_span(band.bounds, band.bounds.rows, sequence, rows[2])
        column_start, column_end, _stop = sequence_span(band.bounds, band.bounds.columns, sequence, columns[2])
        count = _count_tiles(stop - start, cfg)
        top = start + tl.where(band.is_reversed != 0, count - 1 - tile, tile) * cfg.tile_rows
        shifts = column_start - start, column_end - end
        is_own = tile < count  # Or else it lies in the padding before the sequence, or is unused.
        top, end = tl.where(is_own, top, (tile - count) * cfg.tile_rows), tl.where(is_own, end, 0)
        stop = tl.where(is_own, stop, padding_before(band.bounds, start))
        shift = tl.where(band.to_end != 0, shifts[1], shifts[0])
        own = TileBand(shift - band.left, shift + band.right + 1, top, end, column_start, shifts)
        column_end = tl.where(top < end, column_end, column_start)  # Padding sees nothing.
        entered = _with_band(schedule, (rows[0], rows[1], stop), (columns[0], columns[1], column_end), own)
        sequence = tl.where(band.bounds.is_packed != 0, 0, sequence)
    elif cfg.banded:
        top = tl.where(band.is_reversed != 0, schedule.tile_count - 1 - tile, tile) * cfg.tile_rows
        entered = _with_band(schedule, rows, columns, TileBand(band.first, band.end, top, rows[2], top * 0, ()))
    else:
        entered = schedule
    return entered, sequence


@triton.jit
def with_columns(schedule: BlockSchedule, start: tl.tensor, end: tl.tensor) -> BlockSchedule:
    """Return a tile's schedule with these columns only."""
    band, columns = schedule.band, (schedule.columns[0], schedule.columns[1], end)
    return _with_band(
        schedule, schedule.rows, columns, TileBand(band.first, band.end, band.top, band.rows_end, start, band.shifts)
    )


@triton.jit
def rows_read(schedule: BlockSchedule, cfg: tl.constexpr) -> tuple:
    """Return the extent of the rows that are not padding."""
    return (schedule.rows[0], schedule.rows[1], schedule.band.rows_end) if cfg.varlen else schedule.rows


@triton.jit
def _column(row: tl.tensor, offset: tl.tensor, schedule: BlockSchedule) -> tl.tensor:
    return tl.minimum(tl.maximum(row + offset, schedule.band.columns_start), schedule.columns[2])


@triton.jit
def _whole_boxes(columns: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    return (tl.maximum(columns, 0).to(tl.uint32) // cfg.columns).to(tl.int32)


@triton.jit
def band_span(schedule: BlockSchedule, cfg: tl.constexpr) -> Span:
    band, top = schedule.band, schedule.band.top
    bottom = tl.minimum(top + cfg.tile_rows, band.rows_end) - 1
    start, end = _column(top, band.first, schedule), _column(bottom, band.end, schedule)
    shared_start, shared_end = _column(bottom, band.first, schedule), _column(top, band.end, schedule)
    if cfg.boxes_on_grid:
        start -= tl.where(start < end, (start - band.columns_start) & (cfg.columns - 1), 0)
    if cfg.rows_are_keys:  # Rows past the end see nothing.
        shared_end = tl.where(top + cfg.tile_rows > band.rows_end, 0, shared_end)
    has_padding = False
    if cfg.varlen and not cfg.rows_are_keys:  # Nor does padding, but only those rows that are written matter.
        has_padding = tl.minimum(top + cfg.tile_rows, schedule.rows[2]) > band.rows_end
    boxes = tl.maximum(_whole_boxes(end - start + (cfg.columns - 1), cfg), 1)
    leading = tl.minimum(_whole_boxes(shared_start - start + (cfg.columns - 1), cfg), boxes)
    full = tl.maximum(_whole_boxes(shared_end - start, cfg) - leading, 0)
    # A tile that sees nothing still gets one box, past the last column, so that no kernel has an empty loop.
    beyond = (schedule.columns[2] + 7) & -8 if cfg.varlen else schedule.columns[2]  # TMA reads a bias in vectors.
    return Span(tl.where(start < end, start, beyond), boxes, leading, full, has_padding)


@triton.jit
def masked_boxes(span: Span) -> tl.tensor:
    return tl.where(span.has_padding, span.boxes, span.boxes - span.full)


@triton.jit
def band_column(span: Span, run: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Return a run's first column. Each masked box is a run, and the full boxes are one run after those."""
    edges = span.boxes - span.full
    box = tl.where(run < edges, tl.where(run < span.leading, run, run + span.full), span.leading + (run - edges))
    return span.start + box * cfg.columns


@triton.jit
def band_interval(schedule: BlockSchedule, column: tl.tensor, rows: tl.tensor, cfg: tl.constexpr) -> tuple:
    """Return the half-open interval that each of these rows of a tile sees, of the box that starts at `column`."""
    band = schedule.band
    rows += band.top
    row, limit = tl.minimum(rows, band.rows_end - 1), tl.minimum(schedule.columns[2] - column, cfg.columns)
    low = tl.minimum(tl.maximum(row + (band.first - column), 0), cfg.columns)
    high = tl.maximum(tl.minimum(row + (band.end - column), limit), low)
    return low, tl.where(rows == row, high, low) if cfg.rows_are_keys or cfg.varlen else high
