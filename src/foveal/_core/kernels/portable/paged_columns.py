"""Finding a box's columns in their pages, for the decoding kernel and the tiled forward."""

import triton
import triton.language as tl

from ..common.device_tables import BlockSchedule
from ..common.operands import Strides
from ..common.pages import locate_tokens
from ..common.sequence_bounds import padding_before


@triton.jit
def enter_pages(
    columns: tl.tuple, whole: BlockSchedule, entered: BlockSchedule, sequence: tl.tensor, cfg: tl.constexpr
) -> tuple:
    """Return the columns' operands, which end with `Pages`, and then a tile's row of the table and its first column."""
    origin = entered.band.columns_start
    if cfg.varlen:
        origin -= padding_before(whole.band.bounds, origin)
        sequence = tl.minimum(sequence, whole.band.bounds.total - 1)
    return columns + (sequence, origin)


@triton.jit
def paged_offsets(columns: tl.tuple, strides: Strides, first: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Return the offsets in a pool of the box that starts at column `first`, in the units of `strides`.

    Triton would repeat the lookup in the layout of its use, where each thread has 8 or 16 tokens. It never repeats a
    gather, so through one that moves nothing each thread looks up a single token, and they exchange the results.
    """
    tokens = (first - columns[-1]) + tl.arange(0, cfg.columns)[:, None]
    page, place = locate_tokens(columns[-3], columns[-2], tokens)
    OFFSET: tl.constexpr = tl.uint32 if cfg.has_near_pages else tl.int64
    offsets = page.to(OFFSET) * tl.cast(strides.batch, OFFSET) + place.to(OFFSET) * tl.cast(strides.z, OFFSET)
    return tl.gather(offsets, tl.zeros([cfg.columns, 1], tl.int32), 1).to(tl.int64)
