"""The backward kernel. It runs twice, with keys and then queries as rows, and writes only its rows' gradients.

Each side has a *scorer* (query or key), whose products are the scores, and a *carrier* (output gradient or value),
whose products are the gradients of the probabilities.
"""

import triton
import triton.language as tl

from ..gpu.resident import Walk
from ..gpu.softmax import Scale, exponents
from ..gpu.statistics import Statistics, load_statistics
from ..gpu.walk import (
    box_offsets,
    locate,
    run_length,
    run_origin,
    tile_origin,
    tile_residue,
    tile_runs,
)
from .boxes import apply_mask, load_columns, load_rows, store_rows


@triton.jit
def _step(
    state: tl.tuple,
    fixed: tl.tuple,
    slab: tl.tuple,
    run: tl.tensor,
    origin: tl.tuple,
    B: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple:
    scorer_grad, carrier_grad = state
    rows, columns, stats, walk, scale = fixed
    scorers = load_columns(columns[0], walk, slab, origin, B, False, MASKED)
    carriers = load_columns(columns[1], walk, slab, origin, B, True, MASKED)
    if B.rows_are_keys:
        offsets = box_offsets(tl.arange(0, B.columns), B.column_box)
        offset, delta = load_statistics(stats, walk, slab, origin, offsets, walk.columns if MASKED else None)
        offset, delta = offset[None, :], delta[None, :]
    else:
        offset, delta = stats[0][:, None], stats[1][:, None]
    logs = exponents(tl.dot(rows[0], scorers.T, input_precision=B.precision), offset, scale, B.explicit)
    if MASKED:
        logs = apply_mask(logs, walk, run, B)
    weights = tl.exp2(logs)
    if B.rows_are_keys:
        carrier_grad = tl.dot(weights.to(carriers.dtype), carriers, carrier_grad, input_precision=B.precision)
    score_grads = weights * (tl.dot(rows[1], carriers.T, input_precision=B.precision) + delta)
    return tl.dot(score_grads.to(scorers.dtype), scorers, scorer_grad, input_precision=B.precision), carrier_grad


@triton.jit
def _walk_columns(state: tl.tuple, fixed: tl.tuple, slab: tl.tuple, tile: tl.tensor, B: tl.constexpr) -> tuple:
    walk = fixed[3]
    first, first_full, end, _boxes = tile_runs(walk, tile)
    for run in range(first, first_full):
        state = _step(state, fixed, slab, run, run_origin(walk, run), B, True)
    for run in range(first_full, end):
        x, y, z = run_origin(walk, run)
        for box in range(run_length(walk, run)):
            state = _step(state, fixed, slab, run, (x, y, z + box * B.column_box[2]), B, False)
    return state


@triton.jit
def backward_kernel(
    rows: tl.tuple,
    columns: tl.tuple,
    grads: tl.tuple,
    stats: Statistics,
    walk: Walk,
    group: tl.tensor,
    scale: Scale,
    B: tl.constexpr,
) -> None:
    """`rows`, `columns` and `grads` are each a scorer and a carrier. Queries leave the carrier's gradient alone."""
    tile, batch, head = locate(walk, tl.program_id(0))
    origin, residue = tile_origin(walk, tile), tile_residue(walk, tile)
    slab = (batch, head, residue)
    boxes = (load_rows(rows[0], walk, slab, origin, B, False), load_rows(rows[1], walk, slab, origin, B, True))
    state = (tl.zeros([B.rows, B.width], tl.float32), tl.zeros([B.rows, B.value_width], tl.float32))
    if B.rows_are_keys:
        for member in range(group):
            reader = (batch, head * group + member, residue)
            state = _walk_columns(state, (boxes, columns, stats, walk, scale), reader, tile, B)
        store_rows(state[1], grads[1], walk, slab, origin, B, True)
    else:
        row_stats = load_statistics(stats, walk, slab, origin, box_offsets(tl.arange(0, B.rows), B.row_box), walk.rows)
        state = _walk_columns(state, (boxes, columns, row_stats, walk, scale), (batch, head // group, residue), tile, B)
    store_rows(state[0] * scale.factor, grads[0], walk, slab, origin, B, False)
