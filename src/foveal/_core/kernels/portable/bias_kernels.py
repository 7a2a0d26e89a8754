"""The gradients of biases. Each program owns what it writes, so there are no atomics and results repeat."""

import triton
import triton.language as tl

from ..common.block_schedule import in_plane, is_inside, run_origin
from ..common.bwd_preprocess import Statistics
from ..common.device_tables import BlockSchedule
from ..common.operands import Operand
from ..common.scores import along_keys, in_blocks
from ..common.softmax import Scale
from .boxes import EXTRA, LONE, MASKED, Box, Frame, rows_inside, store_per_row
from .mainloop import Gather, batch_head_range, box_at, frame_of, hoist_all, last_seen, mainloop, pieces_of
from .pairs import (
    add_qk_gradient,
    hoist_shift,
    hold_rows,
    logit_gradients,
    no_qk_gradient,
    pairs_in,
    recompute,
    store_qk_gradient,
)

JOB_WIDTH = tl.constexpr(5)
"""A job is its first visit, how many it has, and how far their columns' origin lies from their rows'."""
VISIT_WIDTH = tl.constexpr(2)
"""A visit is a tile and one of its runs."""


@triton.jit
def zero_rows(cfg: tl.constexpr) -> tuple:
    return (tl.zeros([cfg.rows], tl.float32),)


@triton.jit
def _row_step(state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr, KIND: tl.constexpr) -> tuple:
    return (state[0] + tl.sum(logit_gradients(fixed[1], recompute(fixed, frame, box, cfg, KIND), frame, cfg), 1),)


@triton.jit
def _finish(
    state: tl.tuple,
    operands: tl.tuple,
    rows: tl.tuple,
    frame: Frame,
    batch: tl.tensor,
    head: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    store_per_row(state[0], operands[3], frame, batch, head)


@triton.jit
def row_sums_kernel(
    rows: tl.tuple,
    columns: tl.tuple,
    stats: Statistics,
    group: tl.tensor,
    sums: Operand,
    schedule: BlockSchedule,
    gather: Gather,
    score_mod: tl.tuple,
    scale: Scale,
    cfg: tl.constexpr,
) -> None:
    """Sum the logits' gradients along each row, for every query head."""
    operands = (rows, columns, stats, sums)
    mainloop(
        hoist_shift, zero_rows, hold_rows, _row_step, _finish, operands, group, schedule, gather, score_mod, scale, cfg
    )


@triton.jit
def _block_step(
    state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr, KIND: tl.constexpr
) -> tuple:
    if KIND != EXTRA:
        recomputed, copies = recompute(fixed, frame, box, cfg, KIND), fixed[0][3]
        grads, pairs = logit_gradients(fixed[1], recomputed, frame, cfg), recomputed.pairs
        offsets, present = in_blocks(frame.score_mod.biases[cfg.bias], pairs, cfg)
        at = copies.data + (pairs.batch * copies.strides.batch + pairs.head * copies.strides.head)
        # Padding repeats a pair with a gradient of 0, which must not replace the pair's own.
        tl.store(at + offsets, grads, present & (grads != 0) & rows_inside(frame)[:, None])
    return state


@triton.jit
def no_finish(
    state: tl.tuple,
    operands: tl.tuple,
    rows: tl.tuple,
    frame: Frame,
    batch: tl.tensor,
    head: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    pass


@triton.jit
def block_gradients_kernel(
    rows: tl.tuple,
    columns: tl.tuple,
    stats: Statistics,
    group: tl.tensor,
    copies: tl.tuple,
    schedule: BlockSchedule,
    gather: Gather,
    score_mod: tl.tuple,
    scale: Scale,
    cfg: tl.constexpr,
) -> None:
    """Write the logits' gradients at a compressed bias's blocks, into zeros.

    Batch-heads that share a block have a copy each.
    """
    operands = (rows, columns, stats, copies)
    mainloop(
        hoist_shift,
        zero_rows,
        hold_rows,
        _block_step,
        no_finish,
        operands,
        group,
        schedule,
        gather,
        score_mod,
        scale,
        cfg,
    )


@triton.jit
def _visited(
    visit: tl.tensor,
    batch_head: tl.tensor,
    schedule: BlockSchedule,
    gather: Gather,
    score_mod: tl.tuple,
    scale: Scale,
    cfg: tl.constexpr,
) -> tuple:
    frame, run, head = (
        frame_of(tl.load(visit), schedule, gather, score_mod, scale, cfg),
        tl.load(visit + 1),
        batch_head % schedule.heads,
    )
    pieces = pieces_of(frame, gather, last_seen(frame, run, cfg) if cfg.flat else None, cfg, len(cfg.pieces) - 1)
    return frame, (batch_head // schedule.heads, head, head, run, run_origin(schedule, run, cfg)), pieces


@triton.jit
def _store_sums(total: tl.tensor, sums: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr) -> None:
    if cfg.for_table:
        within = tl.arange(0, cfg.rows)[:, None] * cfg.columns + box.indices[None, :]
        tl.store(sums[0] + tl.program_id(0).to(tl.int64) * (cfg.rows * cfg.columns) + within, total)
    else:
        grad, overlaps = sums
        pairs, strides = pairs_in(frame, box, cfg, MASKED), grad.strides
        at = grad.data + (pairs.batch * strides.batch + pairs.head * strides.head)
        if cfg.pair_unit > 1:
            at = tl.multiple_of(at, 16)
        if cfg.pair_unit > 0:
            at, inside = along_keys(at, strides.query, frame.score_mod, pairs, cfg)
        else:
            at += pairs.query * strides.query + pairs.key
            inside = is_inside(box.origin, box.offsets, frame.schedule.columns)[None, :]
        if overlaps != 0:  # The zeros of masked pairs would overwrite what another box has stored there.
            tl.store(at, total, rows_inside(frame)[:, None] & inside & (total != 0.0))
        else:
            tl.store(at, total, rows_inside(frame)[:, None] & inside)


@triton.jit
def box_sums_kernel(
    rows: tl.tuple,
    columns: tl.tuple,
    stats: Statistics,
    group: tl.tensor,
    jobs: tl.tuple,
    sums: tl.tuple,
    schedule: BlockSchedule,
    gather: Gather,
    score_mod: tl.tuple,
    scale: Scale,
    cfg: tl.constexpr,
) -> None:
    """Write the logits' gradients of a box, summed over a job's visits and over the batch-heads that share a bias.

    For a table, `sums` is `[chunks of batch_heads, jobs, heads, rows, columns]`; otherwise it is the bias's gradient
    and whether boxes overlap. Lone boxes can give the query's gradient too, as a third operand of the rows.
    """
    table, visits, job_count = jobs
    program, operands = tl.program_id(0), (rows, columns, stats)
    if cfg.for_table:  # Neighbouring heads share lines of the cache; the tiles of a dense pattern share whole keys.
        lane, number = program % gather.step, program // gather.step % job_count
    else:
        lane, number = program // job_count % gather.step, program % job_count
    job = table + number.to(tl.int64) * JOB_WIDTH
    first, count = batch_head_range(schedule, gather, lane, program // job_count // gather.step)
    visits += tl.load(job).to(tl.int64) * VISIT_WIDTH
    totals = ()
    for which in tl.static_range(len(cfg.pieces) - 1):
        totals = totals + (tl.zeros([cfg.rows, cfg.pieces[which + 1] - cfg.pieces[which]], tl.float32),)
    KIND: tl.constexpr = LONE if len(cfg.biases) == 1 and not (cfg.has_rule or cfg.has_function) else MASKED
    for visit in range(tl.load(job + 1) if cfg.for_table else 1):
        frame, place, pieces = _visited(visits + visit * VISIT_WIDTH, first, schedule, gather, score_mod, scale, cfg)
        shifts = hoist_all(hoist_shift, operands, frame, place, pieces, cfg) if KIND == LONE else pieces
        for member in range(count):
            batch_head = first + member * gather.step
            batch, head = batch_head // schedule.heads, batch_head % schedule.heads
            held, added = hold_rows(operands, frame, batch, head, cfg), ()
            query_grad = no_qk_gradient(cfg)
            for which in tl.static_range(len(pieces)):
                box = box_at(
                    (batch, head // group, head, in_plane(schedule, place[3], batch, head, cfg), place[4]),
                    pieces[which],
                )
                pairs = recompute((operands, held, shifts[which]), frame, box, cfg, KIND)
                if cfg.with_queries:
                    query_grad, grads = add_qk_gradient(query_grad, held, pairs, frame, cfg)
                else:
                    grads = logit_gradients(held, pairs, frame, cfg)
                added = added + (totals[which] + grads,)
            if cfg.with_queries:
                store_qk_gradient(query_grad, operands, held, frame, batch, head, cfg)
            totals = added

    frame, place, pieces = _visited(visits, first, schedule, gather, score_mod, scale, cfg)
    for which in tl.static_range(len(pieces)):
        _store_sums(totals[which], sums, frame, box_at(place, pieces[which]), cfg)


@triton.jit
def table_kernel(
    sums: tl.tensor,
    grad: tl.tensor,
    jobs: tl.tensor,
    job_count: tl.tensor,
    chunks: tl.tensor,
    heads: tl.tensor,
    part: tl.tensor,
    shape: tl.tuple,
    spacing: tl.tuple,
    gather: Gather,
    cfg: tl.constexpr,
) -> None:
    """Add up one entry of a table's gradient: the diagonal that it has in each of the boxes' sums. Later parts add to
    it.

    `spacing` is the table's dilation, in the plan's positions.
    """
    size = shape[0] * shape[1] * shape[2]
    head, entry = tl.program_id(0) // size, tl.program_id(0) % size
    rows, row_box, column_box = tl.arange(0, cfg.rows)[None, :], gather.row_box, gather.column_box
    x = rows // (row_box[1] * row_box[2]) + (entry // (shape[1] * shape[2]) - shape[0] // 2) * spacing[0]
    y = rows // row_box[2] % row_box[1] + (entry // shape[2] % shape[1] - shape[1] // 2) * spacing[1]
    z = rows % row_box[2] + (entry % shape[2] - shape[2] // 2) * spacing[2]
    total = tl.zeros([cfg.jobs, cfg.rows], tl.float32)
    for start in range(0, job_count, cfg.jobs):
        job = start + tl.arange(0, cfg.jobs)[:, None]
        at, real = jobs + job.to(tl.int64) * JOB_WIDTH, job < job_count
        cx, cy, cz = x - tl.load(at + 2, real, 0), y - tl.load(at + 3, real, 0), z - tl.load(at + 4, real, 0)
        inside = (cx >= 0) & (cx < column_box[0]) & (cy >= 0) & (cy < column_box[1]) & (cz >= 0) & (cz < column_box[2])
        inside &= real & (rows < row_box[0] * row_box[1] * row_box[2])
        within = ((job.to(tl.int64) * heads + head) * cfg.rows + rows) * cfg.columns
        within += (cx * column_box[1] + cy) * column_box[2] + cz
        for chunk in range(chunks):
            total += tl.load(
                sums + (chunk * job_count).to(tl.int64) * heads * (cfg.rows * cfg.columns) + within, inside, 0.0
            )
    tl.store(grad + tl.program_id(0), tl.load(grad + tl.program_id(0), part != 0, 0.0) + tl.sum(total))
