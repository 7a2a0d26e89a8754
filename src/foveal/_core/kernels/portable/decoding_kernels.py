"""Split-KV forward, for a few queries over many keys.

A program's rows are the queries of all the heads that read one key head, so that keys are read once. Its columns are
one split of the tile's boxes. It leaves `acc` unnormalised, and a second kernel combines the splits.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.band_schedule import enter_tile
from ..common.block_schedule import in_plane, run_length, run_origin, tile_runs
from ..common.combining import Partials, partial_places, store_numbers
from ..common.device_tables import BlockSchedule
from ..common.softmax import Scale
from .boxes import FULL, MASKED, QK, TAIL, VALUE, Frame, channels_in
from .float8 import scaled_queries
from .forward_kernel import acc_of, attend_box, initial_softmax, row_sum_of
from .mainloop import box_at, whole_box
from .paged_columns import enter_pages


class SplitKV(NamedTuple):
    partials: Partials
    packed: int
    """Query heads per program."""
    least: int
    """Boxes of a split. A short sequence leaves its last splits empty."""


@triton.jit
def _split_range(count: tl.tensor, split: tl.tensor, split_kv: SplitKV) -> tuple:
    each = tl.maximum(tl.cdiv(count, split_kv.partials.splits), split_kv.least)
    return tl.minimum(split * each, count), tl.minimum(split * each + each, count)


@triton.jit
def split_kv_kernel(
    rows: tl.tuple,
    columns: tl.tuple,
    split_kv: SplitKV,
    group: tl.tensor,
    whole_schedule: BlockSchedule,
    score_mod: tl.tuple,
    scale: Scale,
    cfg: tl.constexpr,
) -> None:
    """Attend over one split. `rows` has the query alone.

    Neighbouring programs take neighbouring heads, which lie together in memory.
    """
    partials = split_kv.partials
    packs = partials.heads // split_kv.packed
    first_head = tl.program_id(0) % packs * split_kv.packed
    split, sequence = tl.program_id(0) // packs % partials.splits, tl.program_id(0) // packs // partials.splits
    zero = 0 * sequence
    schedule, batch = enter_tile(whole_schedule, zero, sequence, cfg)
    row, top = tl.arange(0, cfg.rows), schedule.band.top if cfg.varlen else zero
    offsets, head = row % partials.queries, first_head + tl.minimum(row // partials.queries, split_kv.packed - 1)
    query, strides = top + offsets, rows[0].strides
    starts = rows[0].data + ((batch * strides.batch + head * strides.head + query * strides.z) * cfg.unit)[:, None]
    queries: tl.tuple = ()
    for which in tl.static_range(2 if cfg.tail > 0 else 1):
        dims = channels_in(cfg, TAIL if which else QK)[None, :]
        is_read = (dims < cfg.dim) & (query < schedule.band.rows_end)[:, None] if cfg.varlen else dims < cfg.dim
        queries = queries + (tl.load(starts + (dims if cfg.unit > 1 else dims * strides.dim), is_read, 0.0),)

    runs = tile_runs(schedule, in_plane(schedule, zero, batch, first_head, cfg), cfg)
    origin, residue = (zero, zero, top), (zero, zero, zero)
    frame = Frame(schedule, score_mod, scale, origin, residue, (0 * row, 0 * row, offsets), (), runs, ())
    if cfg.is_paged:
        columns = enter_pages(columns, whole_schedule, schedule, sequence, cfg)
    held = scaled_queries(queries, cfg) if cfg.is_float8 else queries
    fixed, whole, state = ((rows, columns), held, ()), whole_box(frame, cfg), initial_softmax(cfg)
    first, first_full, end, boxes = runs
    masked, key_head, heads = first_full - first, first_head // group, head[:, None]
    low, high = _split_range(boxes, split, split_kv)
    for run in tl.range(
        first + low, first + tl.minimum(high, masked), num_stages=cfg.loop_stages, disable_licm=cfg.is_crowded
    ):
        box = box_at((batch, key_head, heads, run, run_origin(schedule, run, cfg)), whole)
        state = attend_box(state, fixed, frame, box, cfg, MASKED)
    if cfg.alone:
        for run in tl.range(
            first + tl.maximum(low, masked), first + high, num_stages=cfg.loop_stages, disable_licm=cfg.is_crowded
        ):
            box = box_at((batch, key_head, heads, run, run_origin(schedule, run, cfg)), whole)
            state = attend_box(state, fixed, frame, box, cfg, FULL)
    else:
        before = masked
        for run in range(first_full, end):
            x, y, z = run_origin(schedule, run, cfg)
            length = run_length(schedule, run, cfg)
            steps = tl.maximum(low - before, 0), tl.minimum(high - before, length)
            for step in tl.range(steps[0], steps[1], num_stages=cfg.loop_stages, disable_licm=cfg.is_crowded):
                box = box_at((batch, key_head, heads, run, (x, y, z + step * cfg.columns)), whole)
                state = attend_box(state, fixed, frame, box, cfg, FULL)
            before += length

    places, is_real = partial_places(partials, batch, query, head, split), row < split_kv.packed * partials.queries
    if cfg.varlen:
        is_real &= query < schedule.rows[2]
    channels = channels_in(cfg, VALUE)[None, :]
    at = partials.sums + places[:, None] * cfg.value_dim + channels
    tl.store(at, acc_of(state, cfg), is_real[:, None] & (channels < cfg.value_dim))
    store_numbers(partials, places, (state[1], row_sum_of(state, cfg), tl.sum(state[3], 1)), is_real)
