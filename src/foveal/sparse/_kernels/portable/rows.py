"""Kernels along the rows of a sparse matrix.

A program takes a few rows of one line, in *chunks* of `[pieces, rows, width]`, where a piece is as wide as a block or
a part of one. The softmax keeps its first chunk, about as long as the mean line, in registers. What lies beyond is read
twice, in shorter chunks. A chunk has as few warps as can hold it, since sums across warps cost more than they save.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from ...._core.planning.problem import width_of
from ...._runtime import Buffer, Kernel
from ..._index import Matrix
from .addressing import BY_COLUMNS, Lines, SparseConfig, Strided, entry_at, lines_of, pointers, strided

_NEG_INF = tl.constexpr(-math.inf)
_WIDEST, _USUAL, _MOST = 128, 1024, 8192  # Elements of a piece's row, and of a chunk.
_MOST_IN_A_WARP = 2048
_ROOM = 0.75  # A chunk's length over the mean line's, before it is rounded up to a power of two.


@dataclass(frozen=True)
class _Config(SparseConfig):
    block: int
    pieces: int
    later_pieces: int
    """In the softmax's chunks after the first."""
    rows: int
    width: int
    is_max: bool


def _config(
    dtype: torch.dtype, orders: tuple[int, ...], aligned: bool, block: int, blocks: int, is_max: bool
) -> _Config:
    """`blocks` is how many a chunk should hold."""
    width, least_rows = min(block, _WIDEST), 16 if BY_COLUMNS in orders else 1
    pieces = min(blocks * block, _MOST // least_rows) // width
    rows = min(max(_USUAL // (pieces * width), least_rows), block)
    warps = max(pieces * rows * width // _MOST_IN_A_WARP, 1)
    return _Config(dtype, orders, aligned, warps, block, pieces, max(pieces // 4, 1), rows, width, is_max)


@triton.jit
def _span(lines: Lines, cfg: tl.constexpr) -> tl.tuple:
    """This program's first entry, its number of pieces, and its first row in the blocks."""
    line, first_row = tl.program_id(0) // (cfg.block // cfg.rows), tl.program_id(0) % (cfg.block // cfg.rows) * cfg.rows
    first = tl.load(lines.starts + line)
    return first, (tl.load(lines.starts + line + 1) - first) * (cfg.block // cfg.width), first_row


@triton.jit
def _chunk(lines: Lines, span: tl.tuple, start: tl.tensor, PIECES: tl.constexpr, cfg: tl.constexpr) -> tl.tuple:
    """The places of its pieces, and which exist."""
    CUTS: tl.constexpr = cfg.block // cfg.width
    pieces = start + tl.arange(0, PIECES)[:, None, None]
    exists = pieces < span[1]
    return (
        tl.load(entry_at(lines, span[0] + pieces // CUTS) + 1, exists, 0),
        span[2],
        pieces % CUTS * cfg.width,
    ), exists


@triton.jit
def _read(matrix: Strided, chunk: tl.tuple, other: tl.constexpr, cfg: tl.constexpr, WHICH: tl.constexpr) -> tl.tensor:
    values = tl.load(pointers(matrix, chunk[0], cfg.rows, cfg.width, cfg.orders[WHICH]), chunk[1])
    return tl.where(chunk[1], values.to(tl.float32), other)


@triton.jit
def _write(out: Strided, chunk: tl.tuple, values: tl.tensor, cfg: tl.constexpr) -> None:
    tl.store(pointers(out, chunk[0], cfg.rows, cfg.width, cfg.orders[0]), values, chunk[1])


@triton.jit
def _sums(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(values, 0), 1)[:, None]


@triton.jit
def _maxima(values: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(values, 0), 1)[:, None]


@triton.jit
def _finite(row_maxima: tl.tensor) -> tl.tensor:
    return tl.where(row_maxima == _NEG_INF, 0.0, row_maxima)


@triton.jit
def softmax_kernel(out: Strided, source: Strided, lines: Lines, cfg: tl.constexpr) -> None:
    span = _span(lines, cfg)
    first = _chunk(lines, span, 0, cfg.pieces, cfg)
    held = _read(source, first, _NEG_INF, cfg, 1)
    own = _maxima(held)
    held = tl.exp(held - _finite(own))
    row_maxima, sums = own, _sums(held)
    for start in range(cfg.pieces, span[1], cfg.later_pieces):
        logits = _read(source, _chunk(lines, span, start, cfg.later_pieces, cfg), _NEG_INF, cfg, 1)
        higher = tl.maximum(row_maxima, _maxima(logits))
        sums = sums * tl.exp(row_maxima - _finite(higher)) + _sums(tl.exp(logits - _finite(higher)))
        row_maxima = higher
    shift, share = _finite(row_maxima), 1.0 / tl.where(sums == 0, 1.0, sums)
    _write(out, first, held * (tl.exp(own - shift) * share), cfg)
    for start in range(cfg.pieces, span[1], cfg.later_pieces):
        chunk = _chunk(lines, span, start, cfg.later_pieces, cfg)
        _write(out, chunk, tl.exp(_read(source, chunk, _NEG_INF, cfg, 1) - shift) * share, cfg)


@triton.jit
def softmax_backward_kernel(out: Strided, grad: Strided, weights: Strided, lines: Lines, cfg: tl.constexpr) -> None:
    span = _span(lines, cfg)
    first = _chunk(lines, span, 0, cfg.pieces, cfg)
    held_grad, held_weights = _read(grad, first, 0.0, cfg, 1), _read(weights, first, 0.0, cfg, 2)
    means = _sums(held_grad * held_weights)
    for start in range(cfg.pieces, span[1], cfg.later_pieces):
        chunk = _chunk(lines, span, start, cfg.later_pieces, cfg)
        means += _sums(_read(grad, chunk, 0.0, cfg, 1) * _read(weights, chunk, 0.0, cfg, 2))
    _write(out, first, held_weights * (held_grad - means), cfg)
    for start in range(cfg.pieces, span[1], cfg.later_pieces):
        chunk = _chunk(lines, span, start, cfg.later_pieces, cfg)
        _write(out, chunk, _read(weights, chunk, 0.0, cfg, 2) * (_read(grad, chunk, 0.0, cfg, 1) - means), cfg)


@triton.jit
def reduce_kernel(out: tl.tensor, source: Strided, lines: Lines, cfg: tl.constexpr) -> None:
    NEUTRAL: tl.constexpr = _NEG_INF if cfg.is_max else 0.0
    span, total = _span(lines, cfg), tl.full([cfg.pieces, cfg.rows, cfg.width], NEUTRAL, tl.float32)
    for start in range(0, span[1], cfg.pieces):
        values = _read(source, _chunk(lines, span, start, cfg.pieces, cfg), NEUTRAL, cfg, 0)
        total = tl.maximum(total, values, tl.PropagateNan.ALL) if cfg.is_max else total + values
    if cfg.is_max:  # `tl.max` passes over NaN.
        result = _maxima(total) + _sums(tl.where(total != total, total, 0.0))
    else:
        result = _sums(total)
    tl.store(out + tl.program_id(0).to(tl.int64) * cfg.rows + tl.arange(0, cfg.rows)[:, None], result)


_softmax, _softmax_backward, _reduce = Kernel(softmax_kernel), Kernel(softmax_backward_kernel), Kernel(reduce_kernel)


def _launch(kernel: Kernel, *matrices: Matrix, leading: tuple[Buffer, ...] = (), is_max: bool = False) -> None:
    data, block, starts = matrices[0].data, matrices[0].block, matrices[0].tables.starts
    operands, orders, aligned = strided(*[matrix.data for matrix in matrices])
    lines = starts.shape[0] - 1
    blocks = min(width_of(math.ceil(_ROOM * data.shape[0] / lines)), width_of(matrices[0].tables.slots.shape[-1]))
    config = _config(data.dtype, orders, aligned, block, min(blocks, _MOST), is_max)
    programs = lines * (block // config.rows)
    data.planner.launch(kernel, programs, config, *leading, *operands, lines_of(matrices[0]))


def _along_rows(matrix: Matrix) -> Matrix:
    """Transposing a chunk in the kernel shows the sign of the compiler fault that `schedule.opaque` describes."""
    return matrix._replace(data=matrix.data.contiguous()) if matrix.data.strides[1] == 1 else matrix


def softmax(out: Matrix, source: Matrix) -> None:
    _launch(_softmax, out, _along_rows(source))


def softmax_backward(out: Matrix, grad: Matrix, weights: Matrix) -> None:
    _launch(_softmax_backward, out, _along_rows(grad), _along_rows(weights))


def _reduced(out: Matrix, source: Matrix, is_max: bool) -> None:
    if source.data.numel() == 0:
        out.data.fill_(-math.inf if is_max else 0)
    else:
        _launch(_reduce, source, leading=(out.data,), is_max=is_max)


def row_sum(out: Matrix, source: Matrix) -> None:
    _reduced(out, source, False)


def row_max(out: Matrix, source: Matrix) -> None:
    _reduced(out, source, True)
