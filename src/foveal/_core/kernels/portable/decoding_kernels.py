"""Split-KV forward, for a few queries over many keys.

A program's rows are the queries of all the heads that read one key head, so that keys are read once. Its columns are
one split of the tile's boxes. It leaves `acc` unnormalised, and a second kernel combines the splits.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ..common.band_schedule import enter_tile
from ..common.block_schedule import in_plane, run_length, run_origin, tile_runs
from ..common.device_tables import BlockSchedule
from ..common.saving import RowOutputs, residual_of, rounding_correction, store_row_stats
from ..common.scores import boosted, sink_of
from ..common.softmax import Scale, finish, rescaling
from .boxes import FULL, MASKED, Frame
from .forward_kernel import attend_box, initial_softmax
from .mainloop import box_at, whole_box

_NEG_INF = tl.constexpr(-math.inf)


class SplitKV(NamedTuple):
    partials: tl.tensor
    """`[batch, queries, heads, splits, value_width + 4]` float32: the four parts of `initial_softmax`."""
    splits: int
    packed: int
    """Query heads per program."""
    heads: int
    queries: int


@triton.jit
def _split_range(count: tl.tensor, split: tl.tensor, split_kv: SplitKV) -> tuple:
    each = tl.cdiv(count, split_kv.splits)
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
    packs = split_kv.heads // split_kv.packed
    first_head = tl.program_id(0) % packs * split_kv.packed
    split, sequence = tl.program_id(0) // packs % split_kv.splits, tl.program_id(0) // packs // split_kv.splits
    zero = 0 * sequence
    schedule, batch = enter_tile(whole_schedule, zero, sequence, cfg)
    row, dims, top = tl.arange(0, cfg.rows), tl.arange(0, cfg.width)[None, :], schedule.band.top if cfg.varlen else zero
    offsets, head = row % split_kv.queries, first_head + tl.minimum(row // split_kv.queries, split_kv.packed - 1)
    query, strides = top + offsets, rows[0].strides
    starts = rows[0].data + ((batch * strides.batch + head * strides.head + query * strides.z) * cfg.unit)[:, None]
    is_read = (dims < cfg.dim) & (query < schedule.band.rows_end)[:, None] if cfg.varlen else dims < cfg.dim
    queries = tl.load(starts + (dims if cfg.unit > 1 else dims * strides.dim), is_read, 0.0)

    runs = tile_runs(schedule, in_plane(schedule, zero, batch, first_head, cfg), cfg)
    origin, residue = (zero, zero, top), (zero, zero, zero)
    frame = Frame(schedule, score_mod, scale, origin, residue, (0 * row, 0 * row, offsets), (), runs, ())
    fixed, whole, state = ((rows, columns), queries, ()), whole_box(frame, cfg), initial_softmax(cfg)
    first, first_full, end, boxes = runs
    masked, key_head, heads = first_full - first, first_head // group, head[:, None]
    low, high = _split_range(boxes, split, split_kv)
    for run in range(first + low, first + tl.minimum(high, masked)):
        box = box_at((batch, key_head, heads, run, run_origin(schedule, run, cfg)), whole)
        state = attend_box(state, fixed, frame, box, cfg, MASKED)
    if cfg.alone:
        for run in range(first + tl.maximum(low, masked), first + high):
            box = box_at((batch, key_head, heads, run, run_origin(schedule, run, cfg)), whole)
            state = attend_box(state, fixed, frame, box, cfg, FULL)
    else:
        before = masked
        for run in range(first_full, end):
            x, y, z = run_origin(schedule, run, cfg)
            length = run_length(schedule, run, cfg)
            for step in range(tl.maximum(low - before, 0), tl.minimum(high - before, length)):
                box = box_at((batch, key_head, heads, run, (x, y, z + step * cfg.columns)), whole)
                state = attend_box(state, fixed, frame, box, cfg, FULL)
            before += length

    number = ((batch.to(tl.int64) * split_kv.queries + query) * split_kv.heads + head) * split_kv.splits + split
    at, is_real = split_kv.partials + number * (cfg.value_width + 4), row < split_kv.packed * split_kv.queries
    if cfg.varlen:
        is_real &= query < schedule.rows[2]
    tl.store(at[:, None] + tl.arange(0, cfg.value_width)[None, :], state[0], is_real[:, None])
    tl.store(at + cfg.value_width, state[1], is_real)
    tl.store(at + cfg.value_width + 1, state[2], is_real)
    if cfg.has_residual:
        tl.store(at + cfg.value_width + 2, tl.sum(state[3], 1), is_real)


@triton.jit
def combine_kernel(
    split_kv: SplitKV, out: tl.tensor, outputs: RowOutputs, score_mod: tl.tuple, scale: Scale, cfg: tl.constexpr
) -> None:
    """Combine the splits of one row of the contiguous outputs."""
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, cfg.value_width)
    acc, row_max = tl.zeros([cfg.value_width], tl.float32), tl.full([], _NEG_INF, tl.float32)
    row_sum, rounded_sum = tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    for start in range(0, split_kv.splits, cfg.combined):
        split = start + tl.arange(0, cfg.combined)
        at, is_real = (
            split_kv.partials + (row * split_kv.splits + split) * (cfg.value_width + 4),
            split < split_kv.splits,
        )
        row_maxima = tl.load(at + cfg.value_width, is_real, _NEG_INF)
        top = tl.maximum(row_max, tl.max(row_maxima, 0))
        p, acc_scale = rescaling(row_maxima, top, scale, cfg.explicit), rescaling(row_max, top, scale, cfg.explicit)
        acc = acc * acc_scale + tl.sum(tl.load(at[:, None] + dims[None, :], is_real[:, None], 0.0) * p[:, None], 0)
        row_max, row_sum = top, row_sum * acc_scale + tl.sum(tl.load(at + cfg.value_width + 1, is_real, 0.0) * p, 0)
        if cfg.has_residual:
            rounded_sum = rounded_sum * acc_scale + tl.sum(tl.load(at + cfg.value_width + 2, is_real, 0.0) * p, 0)
    sink = sink_of(score_mod, row % split_kv.heads) if cfg.sink else None
    factor, lse = finish(row_max, row_sum, sink, scale, cfg.explicit)
    result, elements = acc * boosted(factor, score_mod, cfg), row * cfg.value_dim + dims
    tl.store(out + elements, result, dims < cfg.value_dim)
    tl.store(outputs.lse.data + row, lse)
    if cfg.saves:
        store_row_stats(outputs, row, None, (row_max, row_sum), scale, cfg.explicit, sink)
    if cfg.has_residual:
        HALF: tl.constexpr = out.dtype.element_ty
        residual = residual_of(result * rounding_correction(row_sum, rounded_sum, HALF), HALF)
        tl.store(outputs.residual + elements, residual, dims < cfg.value_dim)
