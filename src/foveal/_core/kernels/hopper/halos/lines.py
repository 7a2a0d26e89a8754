"""A warp's own lines of the halo, and their scores.

A warp holds two lines of the tile, which see little more than half of the halo's. wgmma would multiply all warps with
the same columns, so these kernels use `mma.sync`, and each warp reads from a place of its own. To the compiler that
place is one scalar for all of them. So nothing that depends on it may need a barrier, or pass between warps.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ....._runtime.triton_compat import reinterpret
from ...common.block_schedule import box_offsets, mask_number
from ...common.scores import Pairs, pairs_of, sum_biases
from ...common.softmax import score
from ..pipelines import as_matrix, stage_of, wait_full
from ..ptx import pack, pinned, unpack
from .state import LINE, LINES, ROW_BOX, STRIP, Program, Work, line_origin

PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
_WARPS, _ROWS = gl.constexpr(4), gl.constexpr(64)


def encode_masks(masks: NDArray[np.bool_]) -> NDArray[np.int32]:
    """Pack each mask as each warp's first line, the ends of their lines, and a word for each line and row."""
    seen = masks.reshape(len(masks), _ROWS.value, -1, LINE.value)
    needed = np.asarray(seen.reshape(len(masks), _WARPS.value, -1, *seen.shape[2:]).any((2, 4)))
    ends = (needed.shape[2] - needed[..., ::-1].argmax(2)) * needed.any(2)
    words = np.packbits(seen, -1, bitorder="little").view(np.uint16)[..., 0].transpose(0, 2, 1)
    return np.concatenate([needed.argmax(2), ends, words.reshape(len(masks), -1)], 1, dtype=np.int32)


class Own(NamedTuple):
    """What is the same for a warp in all of a program's batch-heads."""

    first: gl.tensor
    count: gl.tensor
    """Of its lines. It takes at least the usual number."""
    shifts: gl.tuple
    """For each, the biases and the mask as one thing to add."""
    seen: gl.tuple
    """The masks alone."""


@gluon.jit
def tile_offsets() -> tuple:
    return box_offsets(gl.arange(0, _ROWS, gl.SliceLayout(1, PRODUCT)), ROW_BOX)


@gluon.jit
def line_pairs(program: Program, work: Work, line: gl.tensor, cfg: gl.constexpr) -> Pairs:
    batch_head, rows = (work.first[0], work.first[1], work.residue), (work.origin, tile_offsets())
    columns = line_origin(work, line), box_offsets(gl.arange(0, LINE, gl.SliceLayout(0, PRODUCT)), STRIP)
    return pairs_of(program.score_mod, program.schedule, batch_head, rows, columns, cfg, cfg.rows_are_keys, False)


@gluon.jit
def own_lines(program: Program, work: Work, cfg: gl.constexpr) -> Own:
    HEIGHT: gl.constexpr = cfg.strips * LINES
    schedule, score_mod = program.schedule, program.score_mod
    warp = gl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], gl.int32, is_pure=True, pack=1) // 32
    mask = schedule.masks + mask_number(schedule, work.run).to(gl.int64) * (2 * _WARPS + HEIGHT * _ROWS)
    first = gl.minimum(gl.load(mask + warp), HEIGHT - cfg.usual_lines)
    words = mask + 2 * _WARPS + gl.arange(0, _ROWS, gl.SliceLayout(1, PRODUCT))
    along, shifts, masks = gl.arange(0, LINE, gl.SliceLayout(0, PRODUCT)), (), ()
    for at in gl.static_range(cfg.most_lines):
        line = first + at
        seen = (gl.load(words + line * _ROWS, line < HEIGHT, 0)[:, None] >> pinned(along)[None, :] & 1) != 0
        bias = (
            sum_biases(score_mod, line_pairs(program, work, line, cfg), None, cfg, -1) if len(cfg.biases) > 0 else 0.0
        )
        shifts, masks = shifts + (pinned(gl.where(seen, bias, float("-inf"))),), masks + (seen,)
    return Own(first, gl.load(mask + _WARPS + warp) - first, shifts, masks)


@gluon.jit
def await_batch_head(program: Program, own: Own, turn: gl.tensor, cfg: gl.constexpr) -> tuple:
    """Wait for a batch-head's loads. Return their stage, and the warp's first line among those of all stages.

    Both are pinned, or the compiler would work out each address apart.
    """
    wait_full(program.pipeline, turn)
    stage = pinned(stage_of(program.pipeline, turn))
    return stage, pinned(stage * (cfg.strips * LINES) + own.first)


@gluon.jit
def held_rows(program: Program, SIDE: gl.constexpr, stage: gl.tensor) -> gl.tensor:
    return as_matrix(program.buffers[SIDE].index(stage)).load(gl.DotOperandLayout(0, PRODUCT, 2))


@gluon.jit
def line_of(program: Program, SIDE: gl.constexpr, line: gl.tensor, cfg: gl.constexpr) -> gl.shared_memory_descriptor:
    strips = program.buffers[SIDE]
    SHARED: gl.constexpr = gl.NVMMASharedLayout(strips.layout.swizzle_byte_width, 16)
    lines = reinterpret(strips, strips.dtype, [strips.shape[0] * LINES, LINE, cfg.width], SHARED)
    return lines.index(line)


@gluon.jit
def products(rows: gl.tensor, line: gl.shared_memory_descriptor, start: gl.tensor) -> gl.tensor:
    """Multiply the rows with a line, and add `start` unless that is None."""
    sums = gl.zeros([_ROWS, LINE], gl.float32, PRODUCT) if start is None else start
    return mma_v2(rows, line.permute((1, 0)).load(gl.DotOperandLayout(1, PRODUCT, 2)), sums)


@gluon.jit
def scores_of(
    program: Program, rows: gl.tensor, line: gl.shared_memory_descriptor, shift: gl.tensor, cfg: gl.constexpr
) -> gl.tensor:
    if cfg.explicit:
        scores = score(products(rows, line, None), shift, program.scale, True)
    else:
        scores = products(rows, line, shift)
    return scores


@gluon.jit
def as_operand(weights: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    return unpack(pack(weights, HALF), HALF, PRODUCT)


@gluon.jit
def add_weighted(sums: gl.tensor, weights: gl.tensor, line: gl.shared_memory_descriptor) -> gl.tensor:
    return mma_v2(as_operand(weights, line.dtype), line.load(gl.DotOperandLayout(1, PRODUCT, 2)), sums)


@gluon.jit
def add_rounded(sums: gl.tensor, weights: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    """Add each row's rounded weights to all 8 columns of `sums`, by a product with ones."""
    return mma_v2(as_operand(weights, HALF), gl.full([LINE, 8], 1.0, HALF, gl.DotOperandLayout(1, PRODUCT, 2)), sums)
