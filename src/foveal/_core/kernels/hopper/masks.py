"""Masks as one word per row and thread, matching how a thread holds a wgmma result."""

import numpy as np
from numpy.typing import NDArray
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.band_schedule import band_interval
from ..common.device_tables import BlockSchedule


def encode_masks(masks: NDArray[np.bool_]) -> NDArray[np.int32]:
    """Pack masks into `[masks, rows, 4]` words, where bit `2g + e` of word `t` is column `8g + 2t + e`."""
    count, rows, columns = masks.shape
    pairs = np.ascontiguousarray(masks).view(np.uint16).reshape(count, rows, columns // 8, 4)
    bits = np.zeros((count, rows, 4, 16), np.uint16)
    bits[..., : columns // 8] = pairs.transpose(0, 1, 3, 2)
    return np.packbits(bits.view(np.uint8).ravel(), bitorder="little").view(np.int32).reshape(count, rows, 4)


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    """Return the register layout of one warpgroup's `[64, columns]` product."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def by_thread(scores: gl.tensor) -> gl.tensor:
    """View scores as `[rows, groups, threads of a row, 2]`. It moves nothing."""
    return scores.reshape([scores.shape[0], scores.shape[1] // 8, 4, 2])


@gluon.jit
def _bits_before(columns: gl.tensor, threads: gl.tensor) -> gl.tensor:
    """Count each thread's columns that lie before each row's given one."""
    past = gl.maximum(columns[:, None] - 2 * threads[None, :], 0)
    return 2 * (past >> 3) + gl.minimum(past & 7, 2)


@gluon.jit
def load_mask(schedule: BlockSchedule, mask: gl.tensor, ME: gl.constexpr, cfg: gl.constexpr) -> gl.tensor:
    """Return a mask's words for the rows of warpgroup `ME`. `mask` is what `run_mask` gives."""
    THREADS: gl.constexpr = by_thread(gl.zeros([64, cfg.columns], gl.float32, product_layout(cfg.columns))).type.layout
    WORDS: gl.constexpr = gl.SliceLayout(1, gl.SliceLayout(3, THREADS))
    rows, threads = gl.arange(0, 64, gl.SliceLayout(1, WORDS)), gl.arange(0, 4, gl.SliceLayout(0, WORDS))
    if cfg.banded:
        low, high = band_interval(schedule, mask, cfg.row_box[2] * ME + rows % cfg.row_box[2], cfg)
        first = _bits_before(low, threads)
        field = [first, _bits_before(high, threads) - first]
        words = gl.inline_asm_elementwise("bmsk.clamp.b32 $0, $1, $2;", "=r,r,r", field, gl.int32, is_pure=True, pack=1)
    else:
        start = schedule.masks + (mask.to(gl.int64) * cfg.warpgroups + ME) * 256
        words = gl.load(start + (rows[:, None] * 4 + threads[None, :]))
    return words


@gluon.jit
def apply_mask(scores: gl.tensor, words: gl.tensor) -> gl.tensor:
    held = by_thread(scores)
    BITS: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(2, held.type.layout))
    group, pair = gl.arange(0, held.shape[1], gl.SliceLayout(1, BITS)), gl.arange(0, 2, gl.SliceLayout(0, BITS))
    bit = (1 << (2 * group[:, None] + pair[None, :]))[None, :, :][:, :, None, :]
    # In PTX, so that ptxas turns the bit tests into R2P; gl.where takes five times as many instructions.
    kept = gl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .b32 t; and.b32 t, $2, $3; setp.ne.u32 p, t, 0; selp.f32 $0, $1, 0fFF800000, p; }",
        "=f,f,r,r",
        [held, words[:, None, :][:, :, :, None], bit],
        gl.float32,
        is_pure=True,
        pack=1,
    )
    return gl.convert_layout(kept.reshape(scores.shape), scores.type.layout, assert_trivial=True)
