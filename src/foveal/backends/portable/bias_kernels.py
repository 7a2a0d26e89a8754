"""The gradients of biases. Each program owns what it writes, so there are no atomics and results repeat."""

import triton
import triton.language as tl

from ..gpu.operands import Operand
from ..gpu.resident import Walk
from ..gpu.scores import distances
from ..gpu.softmax import Scale
from ..gpu.statistics import Statistics
from ..gpu.walk import is_inside, run_origin
from .boxes import LONE, MASKED, Box, Frame, rows_inside, store_per_row
from .pairs import hoist_shift, hold_rows, logit_gradients, pairs_in, recompute
from .walking import Gather, frame_of, slab_range, walk_columns, walk_slabs

JOB_WIDTH = tl.constexpr(5)
"""A job is its first visit, how many it has, and how far their columns' origin lies from their rows'."""
VISIT_WIDTH = tl.constexpr(2)
"""A visit is a tile and one of its runs."""


@triton.jit
def _row_step(state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, B: tl.constexpr, KIND: tl.constexpr) -> tuple:
    rows, columns, shift = fixed
    pairs = recompute(rows, columns, shift, frame, box, B, KIND)
    grads = logit_gradients(rows, pairs, frame, B)
    if B.slopes >= 0:
        grads *= distances(frame.stage.biases[B.slopes], pairs.pairs) * -1.0
    return (state[0] + tl.sum(grads, 1),)


@triton.jit
def _sum_rows(
    operands: tl.tuple, frame: Frame, batch: tl.tensor, head: tl.tensor, shift: tl.tensor, B: tl.constexpr
) -> None:
    tensors, columns, stats, group, sums = operands
    rows = hold_rows(tensors, stats, frame, batch, head // group if B.rows_are_keys else head, B)
    state, column_head = (tl.zeros([B.rows], tl.float32),), head if B.rows_are_keys else head // group
    state = walk_columns(_row_step, state, (rows, columns, shift), frame, batch, column_head, head, B)
    store_per_row(state[0], sums, frame, batch, head)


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
    """The logits' gradients summed along each row, for every query head: for slopes, times minus the distance."""
    walk_slabs(_sum_rows, hoist_shift, (rows, columns, stats, group, sums), walk, gather, stage, scale, B)


@triton.jit
def _visited(
    visit: tl.tensor, slab: tl.tensor, walk: Walk, gather: Gather, stage: tl.tuple, scale: Scale, B: tl.constexpr
) -> tuple:
    frame, run, head = frame_of(tl.load(visit), walk, gather, stage, scale, B), tl.load(visit + 1), slab % walk.heads
    return frame, Box(slab // walk.heads, head, head, run, run_origin(walk, run), frame.column_offsets)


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

    For a table, `sums` is `[chunks of slabs, heads, jobs, rows, columns]`; otherwise it is the bias's gradient.
    """
    table, visits, job_count = jobs
    program = tl.program_id(0)
    job = table + (program % job_count).to(tl.int64) * JOB_WIDTH
    first, count = slab_range(walk, gather, program // job_count % gather.step, program // job_count // gather.step)
    visits += tl.load(job).to(tl.int64) * VISIT_WIDTH
    total = tl.zeros([B.rows, B.columns], tl.float32)
    KIND: tl.constexpr = LONE if len(B.biases) == 1 else MASKED
    for visit in range(tl.load(job + 1) if B.for_table else 1):
        frame, place = _visited(visits + visit * VISIT_WIDTH, first, walk, gather, stage, scale, B)
        shift = hoist_shift((), frame, place, B) if KIND == LONE else ()
        for member in range(count):
            slab = first + member * gather.step
            batch, head = slab // walk.heads, slab % walk.heads
            held = hold_rows(rows, stats, frame, batch, head, B)
            box = Box(batch, head // group, head, place.run, place.origin, place.offsets)
            total += logit_gradients(held, recompute(held, columns, shift, frame, box, B, KIND), frame, B)

    if B.for_table:
        within = tl.arange(0, B.rows)[:, None] * B.columns + tl.arange(0, B.columns)[None, :]
        tl.store(sums.data + program.to(tl.int64) * (B.rows * B.columns) + within, total)
    else:
        frame, place = _visited(visits, first, walk, gather, stage, scale, B)
        pairs, strides = pairs_in(frame, place, B, MASKED), sums.strides
        at = sums.data + (pairs.batch * strides.batch + pairs.head * strides.head)
        inside = rows_inside(frame)[:, None] & is_inside(place.origin, place.offsets, walk.columns)[None, :]
        tl.store(at + pairs.query * strides.query + pairs.key * strides.key, total, inside)


@triton.jit
def table_kernel(
    sums: tl.tensor,
    grad: tl.tensor,
    jobs: tl.tensor,
    job_count: tl.tensor,
    chunks: tl.tensor,
    heads: tl.tensor,
    shape: tl.tuple,
    gather: Gather,
    B: tl.constexpr,
) -> None:
    """Add to one entry of a table's gradient the diagonal that it has in each of the boxes' sums."""
    size = shape[0] * shape[1] * shape[2]
    head, entry = tl.program_id(0) // size, tl.program_id(0) % size
    rows, row_box, column_box = tl.arange(0, B.rows)[None, :], gather.row_box, gather.column_box
    x = rows // (row_box[1] * row_box[2]) + (entry // (shape[1] * shape[2]) - shape[0] // 2)
    y = rows // row_box[2] % row_box[1] + (entry // shape[2] % shape[1] - shape[1] // 2)
    z = rows % row_box[2] + (entry % shape[2] - shape[2] // 2)
    total = tl.zeros([B.jobs, B.rows], tl.float32)
    for start in range(0, job_count, B.jobs):
        job = start + tl.arange(0, B.jobs)[:, None]
        at, real = jobs + job.to(tl.int64) * JOB_WIDTH, job < job_count
        cx, cy, cz = x - tl.load(at + 2, real, 0), y - tl.load(at + 3, real, 0), z - tl.load(at + 4, real, 0)
        inside = (cx >= 0) & (cx < column_box[0]) & (cy >= 0) & (cy < column_box[1]) & (cz >= 0) & (cz < column_box[2])
        inside &= real & (rows < row_box[0] * row_box[1] * row_box[2])
        within = (job.to(tl.int64) * B.rows + rows) * B.columns + (cx * column_box[1] + cy) * column_box[2] + cz
        for chunk in range(chunks):
            total += tl.load(
                sums + (chunk * heads + head).to(tl.int64) * job_count * (B.rows * B.columns) + within, inside, 0.0
            )
    tl.store(grad + tl.program_id(0), tl.load(grad + tl.program_id(0)) + tl.sum(total))
