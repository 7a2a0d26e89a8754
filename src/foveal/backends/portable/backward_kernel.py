"""The backward kernel. It runs twice, with keys and then queries as rows, and writes only its rows' gradients.

Each side has a *scorer* (query or key), whose products are the scores, and a *carrier* (output gradient or value),
whose products are the gradients of the probabilities.
"""

import triton
import triton.language as tl

from ..gpu.resident import Walk
from ..gpu.softmax import Scale, exponents
from ..gpu.statistics import load_statistics
from ..gpu.walk import (
    box_offsets,
    locate,
    tile_origin,
    tile_residue,
)
from .boxes import apply_mask, load_columns, load_rows, store_rows, walk_columns


@triton.jit
def _load_numbers(
    stats: tl.tuple, walk: Walk, slab: tl.tuple, origin: tl.tuple, offsets: tl.tuple, extent: tl.tuple, B: tl.constexpr
) -> tuple:
    """The offsets, deltas and normalisers of a box of queries. Only refined statistics have real normalisers."""
    offset, delta = load_statistics(stats[0], walk, slab, origin, offsets, extent)
    normaliser = offset
    if B.refined:
        normaliser, delta = load_statistics(stats[1], walk, slab, origin, offsets, extent)
    return offset, delta, normaliser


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
        numbers = _load_numbers(stats, walk, slab, origin, offsets, walk.columns if MASKED else None, B)
        offset, delta, normaliser = numbers[0][None, :], numbers[1][None, :], numbers[2][None, :]
    else:
        offset, delta, normaliser = stats[0][:, None], stats[1][:, None], stats[2][:, None]
    logs = exponents(tl.dot(rows[0], scorers.T, input_precision=B.precision), offset, scale, B.explicit)
    if MASKED:
        logs = apply_mask(logs, walk, run, B)
    weights = tl.exp2(logs)
    if B.refined:
        weights *= normaliser
    if B.rows_are_keys:
        carrier_grad = tl.dot(weights.to(carriers.dtype), carriers, carrier_grad, input_precision=B.precision)
    weight_grads = tl.dot(rows[1], carriers.T, input_precision=B.precision)
    # Triton would start the product's sum from a delta that is added, and it would then round unlike the refined one.
    score_grads = weights * (tl.fma(weight_grads, 1.0, delta) if B.refined else weight_grads + delta)
    return tl.dot(score_grads.to(scorers.dtype), scorers, scorer_grad, input_precision=B.precision), carrier_grad


@triton.jit
def backward_kernel(
    rows: tl.tuple,
    columns: tl.tuple,
    grads: tl.tuple,
    stats: tl.tuple,
    walk: Walk,
    group: tl.tensor,
    scale: Scale,
    B: tl.constexpr,
) -> None:
    """`rows`, `columns` and `grads` are each a scorer and a carrier. Queries leave the carrier's gradient alone.

    `stats` are the plain statistics and the refined ones.
    """
    tile, batch, head = locate(walk, tl.program_id(0))
    origin, residue = tile_origin(walk, tile), tile_residue(walk, tile)
    slab = (batch, head, residue)
    boxes = (load_rows(rows[0], walk, slab, origin, B, False), load_rows(rows[1], walk, slab, origin, B, True))
    state = (tl.zeros([B.rows, B.width], tl.float32), tl.zeros([B.rows, B.value_width], tl.float32))
    if B.rows_are_keys:
        for member in range(group):
            reader = (batch, head * group + member, residue)
            state = walk_columns(_step, state, (boxes, columns, stats, walk, scale), walk, reader, tile, B)
        store_rows(state[1], grads[1], walk, slab, origin, B, True)
    else:
        numbers = _load_numbers(stats, walk, slab, origin, box_offsets(tl.arange(0, B.rows), B.row_box), walk.rows, B)
        fixed = (boxes, columns, numbers, walk, scale)
        state = walk_columns(_step, state, fixed, walk, (batch, head // group, residue), tile, B)
    store_rows(state[0] * scale.factor, grads[0], walk, slab, origin, B, False)
