"""A pass over the scores that makes float32 gradients as exact as those of a plain softmax.

Backward works from the saved lse and output. Their rounding hides under that of half-precision inputs, but in float32
it shows when logits are large or a gradient's terms cancel. This pass measures, per query, by how much the
probabilities miss a sum of 1, and takes the delta from the very products that backward subtracts it from.
"""

import triton
import triton.language as tl

from ..gpu.resident import Walk
from ..gpu.softmax import Scale, exponents
from ..gpu.statistics import Statistics, load_statistics, statistics_at
from ..gpu.walk import box_offsets, is_inside, locate, tile_origin, tile_residue
from .boxes import apply_mask, load_columns, load_rows, walk_columns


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
    queries, grads, columns, offset, walk, scale = fixed
    keys = load_columns(columns[0], walk, slab, origin, B, False, MASKED)
    values = load_columns(columns[1], walk, slab, origin, B, True, MASKED)
    logs = exponents(tl.dot(queries, keys.T, input_precision=B.precision), offset[:, None], scale, B.explicit)
    if MASKED:
        logs = apply_mask(logs, walk, run, B)
    weights = tl.exp2(logs)
    weight_grads = tl.dot(grads, values.T, input_precision=B.precision)
    return state[0] + tl.sum(weights, 1), state[1] + tl.sum(weights * weight_grads, 1)


@triton.jit
def refine_kernel(
    rows: tl.tuple,
    columns: tl.tuple,
    stats: Statistics,
    refined: Statistics,
    walk: Walk,
    group: tl.tensor,
    scale: Scale,
    B: tl.constexpr,
) -> None:
    """The deltas of `stats` hold the lse's gradient alone. `refined` gets each query's normaliser and whole delta."""
    tile, batch, head = locate(walk, tl.program_id(0))
    origin, residue = tile_origin(walk, tile), tile_residue(walk, tile)
    slab, offsets = (batch, head, residue), box_offsets(tl.arange(0, B.rows), B.row_box)
    offset, grad_lse = load_statistics(stats, walk, slab, origin, offsets, walk.rows)
    queries, grads = load_rows(rows[0], walk, slab, origin, B, False), load_rows(rows[1], walk, slab, origin, B, True)
    zeros, fixed = tl.zeros([B.rows], tl.float32), (queries, grads, columns, offset, walk, scale)
    mass, moment = walk_columns(_step, (zeros, zeros), fixed, walk, (batch, head // group, residue), tile, B)
    mass = tl.where(mass == 0.0, 1.0, mass)
    at, inside = statistics_at(refined, walk, slab, origin, offsets), is_inside(origin, offsets, walk.rows)
    tl.store(at, tl.div_rn(tl.full([B.rows], 1.0, tl.float32), mass), inside)
    tl.store(at + 1, grad_lse - tl.div_rn(moment, mass), inside)
