"""The forward kernel: one program per box of queries, batch entry and head."""

import math

import triton
import triton.language as tl

from ..gpu.operands import Operand
from ..gpu.resident import Walk
from ..gpu.softmax import Scale, advance, finish, score
from ..gpu.walk import (
    box_offsets,
    is_inside,
    locate,
    row_places,
    tile_origin,
    tile_residue,
)
from .boxes import apply_mask, load_columns, load_rows, store_rows, walk_columns

_NOTHING = tl.constexpr(-math.inf)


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
    sums, peak, total = state
    queries, key, value, walk, scale = fixed
    keys = load_columns(key, walk, slab, origin, B, False, MASKED)
    scores = score(tl.dot(queries, keys.T, input_precision=B.precision), scale, B.explicit)
    if MASKED:
        scores = apply_mask(scores, walk, run, B)
    weights, peak, shrink = advance(scores, peak, scale, B.explicit)
    values = load_columns(value, walk, slab, origin, B, True, MASKED)
    sums = tl.dot(weights.to(values.dtype), values, sums * shrink[:, None], input_precision=B.precision)
    return sums, peak, tl.fma(total, shrink, tl.sum(weights, 1))


@triton.jit
def forward_kernel(
    query: Operand,
    key: Operand,
    value: Operand,
    out: Operand,
    lse: Operand,
    walk: Walk,
    group: tl.tensor,
    scale: Scale,
    B: tl.constexpr,
) -> None:
    tile, batch, head = locate(walk, tl.program_id(0))
    origin, residue = tile_origin(walk, tile), tile_residue(walk, tile)
    slab = (batch, head, residue)
    fixed = (load_rows(query, walk, slab, origin, B, False), key, value, walk, scale)
    state = (
        tl.zeros([B.rows, B.value_width], tl.float32),
        tl.full([B.rows], _NOTHING, tl.float32),
        tl.zeros([B.rows], tl.float32),
    )
    sums, peak, total = walk_columns(_step, state, fixed, walk, (batch, head // group, residue), tile, B)
    normaliser, row_lse = finish(peak, total, scale, B.explicit)
    store_rows(sums * normaliser[:, None], out, walk, slab, origin, B, True)
    offsets = box_offsets(tl.arange(0, B.rows), B.row_box)
    tl.store(lse.data + row_places(lse, walk, slab, origin, offsets), row_lse, is_inside(origin, offsets, walk.rows))
