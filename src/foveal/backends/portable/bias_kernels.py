"""The gradients of biases. Each program owns what it writes, so there are no atomics and results repeat."""

import triton
import triton.language as tl

from ..gpu.operands import Operand
from ..gpu.resident import Walk
from ..gpu.scores import along_keys, in_blocks
from ..gpu.softmax import Scale
from ..gpu.statistics import Statistics
from ..gpu.walk import in_plane, is_inside, run_origin
from .boxes import EXTRA, LONE, MASKED, Box, Frame, rows_inside, store_per_row
from .pairs import (
    add_scorer_gradient,
    hoist_shift,
    hold_rows,
    logit_gradients,
    no_scorer_gradient,
    pairs_in,
    recompute,
    store_scorer_gradient,
)
from .walking import Gather, box_at, frame_of, hoist_all, last_seen, pieces_of, slab_range, walk_tiles

JOB_WIDTH = tl.constexpr(5)
"""A job is its first visit, how many it has, and how far their columns' origin lies from their rows'."""
VISIT_WIDTH = tl.constexpr(2)
"""A visit is a tile and one of its runs."""


@triton.jit
def _zero(B: tl.constexpr) -> tuple:
    return (tl.zeros([B.rows], tl.float32),)


@triton.jit
def _row_step(state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, B: tl.constexpr, KIND: tl.constexpr) -> tuple:
    return (state[0] + tl.sum(logit_gradients(fixed[1], recompute(fixed, frame, box, B, KIND), frame, B), 1),)


@triton.jit
def _finish(
    state: tl.tuple,
    operands: tl.tuple,
    rows: tl.tuple,
    frame: Frame,
    batch: tl.tensor,
    head: tl.tensor,
    B: tl.constexpr,
) -> None:
    store_per_row(state[0], operands[3], frame, batch, head)


@triton.jit
def row_sums_kernel(
    rows: tl.tuple,
    columns: tl.tuple,
    stats: Statistics,
    group: tl.tensor,
    sums: Operand,
    walk: Walk,
    gather: Gather,
    stage: tl.tuple,
    scale: Scale,
    B: tl.constexpr,
) -> None:
    """The logits' gradients summed along each row, for every query head."""
    operands = (rows, columns, stats, sums)
    walk_tiles(hoist_shift, _zero, hold_rows, _row_step, _finish, operands, group, walk, gather, stage, scale, B)


@triton.jit
def _block_step(state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, B: tl.constexpr, KIND: tl.constexpr) -> tuple:
    if KIND != EXTRA:
        recomputed, copies = recompute(fixed, frame, box, B, KIND), fixed[0][3]
        grads, pairs = logit_gradients(fixed[1], recomputed, frame, B), recomputed.pairs
        offsets, present = in_blocks(frame.stage.biases[B.bias], pairs, B)
        at = copies.data + (pairs.batch * copies.strides.batch + pairs.head * copies.strides.head)
        # Padding repeats a pair with a gradient of 0, which must not replace the pair's own.
        tl.store(at + offsets, grads, present & (grads != 0) & rows_inside(frame)[:, None])
    return state


@triton.jit
def _no_finish(
    state: tl.tuple,
    operands: tl.tuple,
    rows: tl.tuple,
    frame: Frame,
    batch: tl.tensor,
    head: tl.tensor,
    B: tl.constexpr,
) -> None:
    pass


@triton.jit
def block_gradients_kernel(
    rows: tl.tuple,
    columns: tl.tuple,
    stats: Statistics,
    group: tl.tensor,
    copies: tl.tuple,
    walk: Walk,
    gather: Gather,
    stage: tl.tuple,
    scale: Scale,
    B: tl.constexpr,
) -> None:
    """The logits' gradients at a compressed bias's blocks, into zeros. Slabs that share a block have a copy each."""
    operands = (rows, columns, stats, copies)
    walk_tiles(hoist_shift, _zero, hold_rows, _block_step, _no_finish, operands, group, walk, gather, stage, scale, B)


@triton.jit
def _visited(
    visit: tl.tensor, slab: tl.tensor, walk: Walk, gather: Gather, stage: tl.tuple, scale: Scale, B: tl.constexpr
) -> tuple:
    frame, run, head = frame_of(tl.load(visit), walk, gather, stage, scale, B), tl.load(visit + 1), slab % walk.heads
    pieces = pieces_of(frame, gather, last_seen(frame, run, B) if B.flat else None, B, len(B.pieces) - 1)
    return frame, (slab // walk.heads, head, head, run, run_origin(walk, run)), pieces


@triton.jit
def _store_sums(total: tl.tensor, sums: tl.tuple, frame: Frame, box: Box, B: tl.constexpr) -> None:
    if B.for_table:
        within = tl.arange(0, B.rows)[:, None] * B.columns + box.indices[None, :]
        tl.store(sums[0] + tl.program_id(0).to(tl.int64) * (B.rows * B.columns) + within, total)
    else:
        pairs, strides = pairs_in(frame, box, B, MASKED), sums.strides
        at = sums.data + (pairs.batch * strides.batch + pairs.head * strides.head)
        if B.pair_unit > 1:
            at = tl.multiple_of(at, 16)
        if B.pair_unit > 0:
            at, inside = along_keys(at, strides.query, frame.stage, pairs, B)
        else:
            at += pairs.query * strides.query + pairs.key
            inside = is_inside(box.origin, box.offsets, frame.walk.columns)[None, :]
        tl.store(at, total, rows_inside(frame)[:, None] & inside)


@triton.jit
def box_sums_kernel(
    rows: tl.tuple,
    columns: tl.tuple,
    stats: Statistics,
    group: tl.tensor,
    jobs: tl.tuple,
    sums: tl.tuple,
    walk: Walk,
    gather: Gather,
    stage: tl.tuple,
    scale: Scale,
    B: tl.constexpr,
) -> None:
    """The logits' gradients of a box, summed over a job's visits and over the slabs that share a bias.

    For a table, `sums` is `[chunks of slabs, jobs, heads, rows, columns]`; otherwise it is the bias's gradient.
    Lone boxes can give the query's gradient too, as a third operand of the rows.
    """
    table, visits, job_count = jobs
    program, operands = tl.program_id(0), (rows, columns, stats)
    if B.for_table:  # Neighbouring heads share lines of the cache; the tiles of a dense pattern share whole keys.
        lane, number = program % gather.step, program // gather.step % job_count
    else:
        lane, number = program // job_count % gather.step, program % job_count
    job = table + number.to(tl.int64) * JOB_WIDTH
    first, count = slab_range(walk, gather, lane, program // job_count // gather.step)
    visits += tl.load(job).to(tl.int64) * VISIT_WIDTH
    totals = ()
    for which in tl.static_range(len(B.pieces) - 1):
        totals = totals + (tl.zeros([B.rows, B.pieces[which + 1] - B.pieces[which]], tl.float32),)
    KIND: tl.constexpr = LONE if len(B.biases) == 1 and not B.listed else MASKED
    for visit in range(tl.load(job + 1) if B.for_table else 1):
        frame, place, pieces = _visited(visits + visit * VISIT_WIDTH, first, walk, gather, stage, scale, B)
        shifts = hoist_all(hoist_shift, operands, frame, place, pieces, B) if KIND == LONE else pieces
        for member in range(count):
            slab = first + member * gather.step
            batch, head = slab // walk.heads, slab % walk.heads
            held, added = hold_rows(operands, frame, batch, head, B), ()
            query_grad = no_scorer_gradient(B)
            for which in tl.static_range(len(pieces)):
                box = box_at(
                    (batch, head // group, head, in_plane(walk, place[3], batch, head, B), place[4]), pieces[which]
                )
                pairs = recompute((operands, held, shifts[which]), frame, box, B, KIND)
                if B.with_queries:
                    query_grad, grads = add_scorer_gradient(query_grad, held, pairs, frame, B)
                else:
                    grads = logit_gradients(held, pairs, frame, B)
                added = added + (totals[which] + grads,)
            if B.with_queries:
                store_scorer_gradient(query_grad, operands, held, frame, batch, head, B)
            totals = added

    frame, place, pieces = _visited(visits, first, walk, gather, stage, scale, B)
    for which in tl.static_range(len(pieces)):
        _store_sums(totals[which], sums, frame, box_at(place, pieces[which]), B)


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
    B: tl.constexpr,
) -> None:
    """One entry of a table's gradient: the diagonal that it has in each of the boxes' sums. Later parts add to it.

    `spacing` is the table's dilation, in the plan's positions.
    """
    size = shape[0] * shape[1] * shape[2]
    head, entry = tl.program_id(0) // size, tl.program_id(0) % size
    rows, row_box, column_box = tl.arange(0, B.rows)[None, :], gather.row_box, gather.column_box
    x = rows // (row_box[1] * row_box[2]) + (entry // (shape[1] * shape[2]) - shape[0] // 2) * spacing[0]
    y = rows // row_box[2] % row_box[1] + (entry // shape[2] % shape[1] - shape[1] // 2) * spacing[1]
    z = rows % row_box[2] + (entry % shape[2] - shape[2] // 2) * spacing[2]
    total = tl.zeros([B.jobs, B.rows], tl.float32)
    for start in range(0, job_count, B.jobs):
        job = start + tl.arange(0, B.jobs)[:, None]
        at, real = jobs + job.to(tl.int64) * JOB_WIDTH, job < job_count
        cx, cy, cz = x - tl.load(at + 2, real, 0), y - tl.load(at + 3, real, 0), z - tl.load(at + 4, real, 0)
        inside = (cx >= 0) & (cx < column_box[0]) & (cy >= 0) & (cy < column_box[1]) & (cz >= 0) & (cz < column_box[2])
        inside &= real & (rows < row_box[0] * row_box[1] * row_box[2])
        within = ((job.to(tl.int64) * heads + head) * B.rows + rows) * B.columns
        within += (cx * column_box[1] + cy) * column_box[2] + cz
        for chunk in range(chunks):
            total += tl.load(
                sums + (chunk * job_count).to(tl.int64) * heads * (B.rows * B.columns) + within, inside, 0.0
            )
    tl.store(grad + tl.program_id(0), tl.load(grad + tl.program_id(0), part != 0, 0.0) + tl.sum(total))
