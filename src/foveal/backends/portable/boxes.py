"""Reading and writing boxes of tokens, and their masks, through pointers."""

import math

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from ..gpu.operands import Operand
from ..gpu.resident import Walk
from ..gpu.walk import (
    box_offsets,
    class_offset,
    class_steps,
    dot3,
    is_inside,
    run_length,
    run_mask,
    run_origin,
    tile_runs,
)

_NOTHING = tl.constexpr(-math.inf)


def encode_masks(masks: NDArray[np.bool_]) -> NDArray[np.int32]:
    """`[masks, words, rows]`, where bit `b` of word `w` is column `32w + b`."""
    count, rows, columns = masks.shape
    packed = np.zeros((count, rows, max(columns, 32) // 8), np.uint8)
    packed[:, :, : columns // 8] = np.packbits(masks, -1, bitorder="little")
    return np.ascontiguousarray(packed.view(np.int32).transpose(0, 2, 1))


@triton.jit
def apply_mask(scores: tl.tensor, walk: Walk, run: tl.tensor, B: tl.constexpr) -> tl.tensor:
    WORDS: tl.constexpr = (B.columns + 31) // 32
    at = walk.masks + run_mask(walk, run).to(tl.int64) * (WORDS * B.rows) + tl.arange(0, B.rows)
    columns = tl.arange(0, B.columns)[None, :]
    words = tl.load(at)[:, None]
    for word in tl.static_range(1, WORDS):
        words = tl.where(columns < 32 * word, words, tl.load(at + word * B.rows)[:, None])
    return tl.where((words & (1 << columns % 32)) != 0, scores, _NOTHING)


@triton.jit
def _pointers(
    tensor: Operand, walk: Walk, slab: tl.tuple, origin: tl.tuple, offsets: tl.tuple, dims: tl.tensor, B: tl.constexpr
) -> tl.tensor:
    steps = class_steps(tensor.strides, walk)
    start = (class_offset(tensor.strides, slab[0], slab[1], slab[2]) + dot3(origin, steps)) * B.unit
    within = (dot3(offsets, steps) * B.unit)[:, None] + (dims if B.unit > 1 else dims * tensor.strides.dim)
    return tensor.data + start + within


@triton.jit
def load_rows(
    tensor: Operand, walk: Walk, slab: tl.tuple, origin: tl.tuple, B: tl.constexpr, IS_VALUE: tl.constexpr
) -> tl.tensor:
    """Padding reads as 0."""
    offsets = box_offsets(tl.arange(0, B.rows), B.row_box)
    dims = tl.arange(0, B.value_width if IS_VALUE else B.width)[None, :]
    wanted = is_inside(origin, offsets, walk.rows)[:, None] & (dims < (B.value_dim if IS_VALUE else B.dim))
    return tl.load(_pointers(tensor, walk, slab, origin, offsets, dims, B), wanted, 0.0)


@triton.jit
def store_rows(
    values: tl.tensor,
    tensor: Operand,
    walk: Walk,
    slab: tl.tuple,
    origin: tl.tuple,
    B: tl.constexpr,
    IS_VALUE: tl.constexpr,
) -> None:
    offsets = box_offsets(tl.arange(0, B.rows), B.row_box)
    dims = tl.arange(0, B.value_width if IS_VALUE else B.width)[None, :]
    wanted = is_inside(origin, offsets, walk.rows)[:, None] & (dims < (B.value_dim if IS_VALUE else B.dim))
    tl.store(_pointers(tensor, walk, slab, origin, offsets, dims, B), values, wanted)


@triton.jit
def load_columns(
    tensor: Operand,
    walk: Walk,
    slab: tl.tuple,
    origin: tl.tuple,
    B: tl.constexpr,
    IS_VALUE: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tensor:
    """Only a masked box can reach past the end of an axis."""
    DIM: tl.constexpr = B.value_dim if IS_VALUE else B.dim
    WIDTH: tl.constexpr = B.value_width if IS_VALUE else B.width
    offsets = box_offsets(tl.arange(0, B.columns), B.column_box)
    dims = tl.arange(0, WIDTH)[None, :]
    pointers = _pointers(tensor, walk, slab, origin, offsets, dims, B)
    if MASKED:
        box = tl.load(pointers, is_inside(origin, offsets, walk.columns)[:, None] & (dims < DIM), 0.0)
    elif DIM < WIDTH:
        box = tl.load(pointers, dims < DIM, 0.0)
    else:
        box = tl.load(pointers)
    return box


@triton.jit
def walk_columns(
    STEP: tl.constexpr, state: tl.tuple, fixed: tl.tuple, walk: Walk, slab: tl.tuple, tile: tl.tensor, B: tl.constexpr
) -> tuple:
    """Fold `STEP` over a tile's boxes of columns."""
    first, first_full, end, _boxes = tile_runs(walk, tile)
    for run in range(first, first_full):
        state = STEP(state, fixed, slab, run, run_origin(walk, run), B, True)
    for run in range(first_full, end):
        x, y, z = run_origin(walk, run)
        for box in range(run_length(walk, run)):
            state = STEP(state, fixed, slab, run, (x, y, z + box * B.column_box[2]), B, False)
    return state
