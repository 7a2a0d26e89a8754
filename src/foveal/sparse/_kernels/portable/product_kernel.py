"""The product `left @ right.mT`, in which `left` or the result is sparse. Both operands' columns are the inner axis.

A program owns a tile of the result, so there are no atomics. It reads the entries of a line of `left` a chunk at a time
into registers and picks them out there: loaded in the loop, they would take half of the pipeline's stages.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .addressing import Lines, Strided, entry_at, piece_of, pointers, slot_at

_CHUNK = tl.constexpr(32)


class Tile(NamedTuple):
    """Where a program's operands start."""

    left_batch: tl.tensor
    right_batch: tl.tensor
    row: tl.tensor
    column: tl.tensor


class Sizes(NamedTuple):
    batch: int
    left_batch: int
    right_batch: int
    members: int
    rows: int
    columns: int
    inner: int


@triton.jit
def _below(start: tl.tensor, end: tl.tensor, LENGTH: tl.constexpr, UNIT: tl.constexpr) -> tl.tensor:
    """`end` is a multiple of `UNIT`, written so that the compiler sees it and keeps its vectors whole."""
    return start + tl.arange(0, LENGTH) < end // UNIT * UNIT


@triton.jit
def _add(total: tl.tensor, left: tl.tensor, right: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    if cfg.flipped:
        total = tl.dot(right, left.T, total, input_precision=cfg.precision)
    else:
        total = tl.dot(left, right.T, total, input_precision=cfg.precision)
    return total


@triton.jit
def _over_dense(
    total: tl.tensor, left: Strided, right: Strided, tile: Tile, sizes: Sizes, cfg: tl.constexpr
) -> tl.tensor:
    for step in range(tl.cdiv(sizes.inner, cfg.depth)):
        inner = step * cfg.depth
        first = pointers(left, (tile.left_batch, tile.row, inner), cfg.rows, cfg.depth, cfg.orders[1])
        second = pointers(right, (tile.right_batch, tile.column, inner), cfg.columns, cfg.depth, cfg.orders[2])
        if cfg.ragged:
            inside = _below(inner, sizes.inner, cfg.depth, cfg.ragged)[None, :]
            total = _add(total, tl.load(first, inside, 0.0), tl.load(second, inside, 0.0), cfg)
        else:
            total = _add(total, tl.load(first), tl.load(second), cfg)
    return total


@triton.jit
def _over_line(
    total: tl.tensor,
    operands: tl.tuple,
    lines: Lines,
    slots: tl.tuple,
    tile: Tile,
    sizes: Sizes,
    cfg: tl.constexpr,
) -> tl.tensor:
    STEPS: tl.constexpr = cfg.block // cfg.depth
    left, right = operands
    line = tile.left_batch * (sizes.rows // cfg.block) + tile.row // cfg.block
    end = tl.load(lines.starts + line + 1)
    for start in range(tl.load(lines.starts + line), end, _CHUNK):
        ranks = tl.arange(0, _CHUNK)
        meets, entries = start + ranks < end, entry_at(lines, start + ranks)
        others, places = tl.load(entries, meets, 0) - line * (sizes.inner // cfg.block), tl.load(entries + 1, meets, 0)
        if cfg.sparse[2]:
            others = tl.load(slot_at(slots, tile.right_batch, tile.column // cfg.block, others), meets, -1)
            meets = others >= 0
            ranks, count = tl.where(meets, tl.cumsum(meets.to(tl.int32), 0) - 1, -1), tl.sum(meets.to(tl.int32))
        else:
            count = tl.minimum(end - start, _CHUNK)
        for step in range(count * STEPS):
            is_next, inner = ranks == step // STEPS, step % STEPS * cfg.depth
            place, other = tl.sum(tl.where(is_next, places, 0)), tl.sum(tl.where(is_next, others, 0))
            first = tl.load(pointers(left, (place, tile.row % cfg.block, inner), cfg.rows, cfg.depth, cfg.orders[1]))
            if cfg.sparse[2]:
                at = (other, tile.column % cfg.block, inner)
            else:
                at = (tile.right_batch, tile.column, other * cfg.block + inner)
            second = pointers(right, at, cfg.columns, cfg.depth, cfg.orders[2])
            if cfg.ragged:
                inside = _below(tile.column, sizes.columns, cfg.columns, cfg.ragged)[:, None]
                total = _add(total, first, tl.load(second, inside, 0.0), cfg)
            else:
                total = _add(total, first, tl.load(second), cfg)
    return total


@triton.jit
def product_kernel(
    out: Strided,
    left: Strided,
    right: Strided,
    out_lines: tl.tuple,
    left_lines: tl.tuple,
    right_slots: tl.tuple,
    sizes: Sizes,
    cfg: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    if cfg.sparse[0]:
        grid = (sizes.rows // cfg.block, sizes.columns // cfg.block)
        place, position = piece_of(out_lines, program, grid, cfg.rows, cfg.block)
    else:  # Down the columns, so that programs which run together keep one strip of `right` in the cache.
        down, across = sizes.rows // cfg.rows, tl.cdiv(sizes.columns, cfg.columns)
        place = (program // down // across, program % down * cfg.rows, program // down % across * cfg.columns)
        position = place
    total = tl.zeros([cfg.columns, cfg.rows] if cfg.flipped else [cfg.rows, cfg.columns], tl.float32)
    for member in range(sizes.members):
        entry = member * sizes.batch + position[0]
        tile = Tile(entry % sizes.left_batch, entry % sizes.right_batch, position[1], position[2])
        if cfg.sparse[1]:
            total = _over_line(total, (left, right), left_lines, right_slots, tile, sizes, cfg)
        else:
            total = _over_dense(total, left, right, tile, sizes, cfg)
    result = total.to(out.data.dtype.element_ty)
    if cfg.flipped:
        result = result.T
    at = pointers(out, place, cfg.rows, cfg.columns, cfg.orders[0])
    if cfg.ragged and cfg.sparse[1]:
        tl.store(at, result, _below(position[2], sizes.columns, cfg.columns, cfg.ragged)[None, :])
    else:
        tl.store(at, result)
