"""The score mod in a warpgroup's layout, and the loads that it and extra tokens need.

One tensor bias can be *streamed*: TMA brings its boxes through a pipeline with a stage for each box and warpgroup. Any
other bias is read where it lies.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from ...._runtime.triton_compat import reinterpret, tma_load
from ..common.block_schedule import box_offsets, is_inside
from ..common.device_tables import BlockSchedule
from ..common.scores import Pairs, are_kept, column_values, modify, pairs_of, report_failures, sum_biases, token_words
from ..common.softmax import Scale, score
from .masks import product_layout
from .pipelines import Pipeline, boxes_for, make_pipeline, matrix_at, release, stage_of, wait_empty, wait_full
from .ptx import pinned

_BY_COLUMN = gl.constexpr(gl.BlockedLayout([1, 1], [1, 32], [1, 4], [1, 0]))
"""One column for each thread. In a product's layout a thread holds many columns, and only two rows."""


class Stream(NamedTuple):
    descriptor: gl.base_value
    placement: gl.tuple
    pipeline: Pipeline


class Extras(NamedTuple):
    descriptors: gl.tuple
    placements: gl.tuple
    """Each of a key and a value."""


class Where(NamedTuple):
    """Of a warpgroup's rows, and of the columns that they meet."""

    batch_head: gl.tuple
    """With the query's head."""
    rows: gl.tuple
    columns: gl.tuple


@gluon.jit
def make_stream(descriptor: gl.base_value, placement: gl.tuple, cfg: gl.constexpr) -> Stream:
    return Stream(descriptor, placement, make_pipeline(boxes_for(descriptor, cfg.bias_stages * cfg.warpgroups), 1, 1))


@gluon.jit
def fetch_bias(stream: Stream, position: gl.tensor, where: Where, cfg: gl.constexpr) -> None:
    """Start loading each warpgroup's box of the streamed bias. `where.rows` are the first warpgroup's."""
    pipeline, batch_head = (
        stream.pipeline,
        where.batch_head[0] * stream.placement.batch + where.batch_head[1] * stream.placement.head,
    )
    for me in gl.static_range(cfg.warpgroups):
        own, row, column = position * cfg.warpgroups + me, where.rows[2] + 64 * me, where.columns[2]
        wait_empty(pipeline, own)
        full, buffer = pipeline.full.index(stage_of(pipeline, own)), pipeline.buffers.index(stage_of(pipeline, own))
        mbarrier.expect(full, stream.descriptor.block_type.nbytes)
        if cfg.rows_are_keys:
            tma_load(stream.descriptor, [batch_head, 0, 0, column, row], full, buffer)
        else:
            tma_load(stream.descriptor, [batch_head, 0, 0, row, column], full, buffer)


@gluon.jit
def fetch_extras(
    pipeline: Pipeline,
    position: gl.tensor,
    extras: Extras,
    batch: gl.tensor,
    head: gl.tensor,
    start: gl.tensor,
    WHICH: gl.constexpr,
) -> None:
    """Start loading a run of extra keys or values, into a buffer that is shaped for a box."""
    descriptor, placement, stage = extras.descriptors[WHICH], extras.placements[WHICH], stage_of(pipeline, position)
    wait_empty(pipeline, position)
    buffer = reinterpret(pipeline.buffers.index(stage), descriptor.dtype, descriptor.block_shape, descriptor.layout)
    mbarrier.expect(pipeline.full.index(stage), descriptor.block_type.nbytes)
    tma_load(
        descriptor,
        [batch * placement.batch + head * placement.head, 0, 0, start, 0],
        pipeline.full.index(stage),
        buffer,
    )


@gluon.jit
def _pairs_in(
    score_mod: gl.tuple,
    schedule: BlockSchedule,
    where: Where,
    cfg: gl.constexpr,
    EXTRA: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> Pairs:
    rows = box_offsets(gl.arange(0, 64, gl.SliceLayout(1, LAYOUT)), cfg.row_box)
    along = gl.arange(0, cfg.columns, gl.SliceLayout(0, LAYOUT))
    columns = (along, along, along) if EXTRA else box_offsets(along, cfg.column_box)
    return pairs_of(
        score_mod,
        schedule,
        where.batch_head,
        (where.rows, rows),
        (where.columns, columns),
        cfg,
        cfg.rows_are_keys,
        EXTRA,
    )


@gluon.jit
def box_pairs(
    score_mod: gl.tuple, schedule: BlockSchedule, where: Where, cfg: gl.constexpr, EXTRA: gl.constexpr
) -> Pairs:
    """Return the token indices of a box's pairs, in the layout of its scores."""
    return _pairs_in(score_mod, schedule, where, cfg, EXTRA, product_layout(cfg.columns))


@gluon.jit
def box_words(
    score_mod: gl.tuple, schedule: BlockSchedule, where: Where, cfg: gl.constexpr, EXTRA: gl.constexpr
) -> gl.tensor:
    """Return dropout's words for a box's rows and columns. Each thread hashes one column, and they exchange them."""
    ROWS: gl.constexpr = 1 if cfg.rows_are_keys else 0
    rows = token_words(score_mod, box_pairs(score_mod, schedule, where, cfg, EXTRA))[ROWS]
    columns = token_words(score_mod, _pairs_in(score_mod, schedule, where, cfg, EXTRA, _BY_COLUMN))[1 - ROWS]
    return rows, gl.convert_layout(pinned(columns), rows.type.layout)


@gluon.jit
def box_survivors(
    score_mod: gl.tuple, schedule: BlockSchedule, where: Where, cfg: gl.constexpr, EXTRA: gl.constexpr
) -> gl.tensor:
    """Return which of a box's pairs dropout keeps."""
    return are_kept(score_mod, box_words(score_mod, schedule, where, cfg, EXTRA))


@gluon.jit
def box_scores(
    capped: gl.tensor,
    score_mod: gl.tuple,
    scale: Scale,
    pairs: Pairs,
    stream: Stream,
    position: gl.tensor,
    ME: gl.constexpr,
    cfg: gl.constexpr,
    EXTRA: gl.constexpr,
) -> gl.tensor:
    """Scale a box's capped products and add their biases."""
    if EXTRA or len(cfg.biases) == 0:
        scores = score(capped, None, scale, cfg.explicit)
    elif cfg.streamed < 0:
        scores = score(capped, sum_biases(score_mod, pairs, None, cfg, -1), scale, cfg.explicit)
    else:
        own = position * cfg.warpgroups + ME
        wait_full(stream.pipeline, own)
        box = matrix_at(stream.pipeline, own)
        loaded = (box.permute((1, 0)) if cfg.rows_are_keys else box).load(capped.type.layout)
        scores = score(
            capped, sum_biases(score_mod, pairs, loaded.to(gl.float32), cfg, cfg.streamed), scale, cfg.explicit
        )
    return scores


@gluon.jit
def box_columns(
    score_mod: gl.tuple, schedule: BlockSchedule, where: Where, cfg: gl.constexpr, EXTRA: gl.constexpr
) -> tuple:
    """Start what the user's function needs of a box's columns, with one column for each thread.

    Call it before the wait for the scores, which then hides its loads.
    """
    if cfg.has_function and not EXTRA:
        columns = column_values(score_mod, _pairs_in(score_mod, schedule, where, cfg, False, _BY_COLUMN), cfg)
    else:
        columns = ()
    return columns


@gluon.jit
def box_modified(
    scores: gl.tensor,
    score_mod: gl.tuple,
    pairs: Pairs,
    columns: gl.tuple,
    cfg: gl.constexpr,
    EXTRA: gl.constexpr,
    MARKS: gl.constexpr,
) -> tuple:
    """Apply any function of the user's, as `modify` does. The threads first exchange the `box_columns`."""
    if cfg.has_function and not EXTRA:
        held: gl.tuple = ()
        for which in gl.static_range(len(columns)):
            held = held + (gl.convert_layout(columns[which], scores.type.layout),)
        result = modify(scores, score_mod, pairs, held, cfg, MARKS)
    else:
        result = scores, ()
    return result


@gluon.jit
def check_box(scores: gl.tensor, score_mod: gl.tuple, schedule: BlockSchedule, where: Where, cfg: gl.constexpr) -> None:
    """Report the failures of the user's function among a box's masked scores."""
    if cfg.may_fail:
        offsets = box_offsets(gl.arange(0, 64, gl.SliceLayout(1, scores.type.layout)), cfg.row_box)
        report_failures(scores, score_mod, is_inside(where.rows, offsets, schedule.rows))


@gluon.jit
def release_bias(stream: Stream, position: gl.tensor, ME: gl.constexpr, cfg: gl.constexpr) -> None:
    if cfg.streamed >= 0:
        fence_async_shared()
        release(stream.pipeline, position * cfg.warpgroups + ME)
