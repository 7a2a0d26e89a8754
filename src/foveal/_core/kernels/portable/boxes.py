"""Reading and writing boxes of tokens, and their masks, through pointers."""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from ...planning.device_plan import FIXED_MASKS
from ..common.band_schedule import band_interval, rows_read
from ..common.block_schedule import class_offset, class_steps, dot3, is_inside, opaque, row_places, run_mask
from ..common.device_tables import BlockSchedule
from ..common.operands import Operand
from ..common.softmax import Scale
from .paged_columns import paged_offsets

_FIXED_MASKS = tl.constexpr(FIXED_MASKS)

# The kinds of box. A lone one is masked and its tile's only box; its mask and biases are worked out once per program.
FULL, MASKED, LONE, EXTRA = (tl.constexpr(kind) for kind in range(4))
# The parts of a token: a Q/K input's first channels, a dO/V input, and the rest of a wide Q/K input.
QK, VALUE, TAIL = (tl.constexpr(part) for part in range(3))


class Frame(NamedTuple):
    """What stays the same while a program works on one tile."""

    schedule: BlockSchedule
    score_mod: tl.tuple
    scale: Scale
    origin: tl.tuple
    residue: tl.tuple
    row_offsets: tl.tuple
    row_numbers: tl.tensor
    """Relative to the first row's, if the config is flat."""
    runs: tl.tuple
    """As `tile_runs` gives them."""
    numberings: tl.tuple
    """Of the rows and of the columns, if the config is flat."""


class Box(NamedTuple):
    """Of columns, or a piece of one."""

    batch: tl.tensor
    head: tl.tensor
    query_head: tl.tensor
    run: tl.tensor
    origin: tl.tuple
    indices: tl.tensor
    """Of the piece's columns within the box."""
    offsets: tl.tuple
    numbers: tl.tensor
    """Relative to that of the box's first column, if the config is flat."""


def encode_masks(masks: NDArray[np.bool_]) -> NDArray[np.int32]:
    """Pack masks into `[masks, words, rows]`, where bit `b` of word `w` is column `32w + b`."""
    count, rows, columns = masks.shape
    packed = np.zeros((count, rows, max(columns, 32) // 8), np.uint8)
    packed[:, :, : columns // 8] = np.packbits(masks, -1, bitorder="little")
    return np.ascontiguousarray(packed.view(np.int32).transpose(0, 2, 1))


@triton.jit
def visible(frame: Frame, run: tl.tensor, indices: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Return a masked box's `[rows, indices]` bools."""
    mask = tl.cast(run, tl.int32) + _FIXED_MASKS if cfg.enveloped else run_mask(frame.schedule, run, cfg)
    rows, columns = frame.row_offsets[2] if cfg.decodes else tl.arange(0, cfg.rows), indices[None, :]
    if cfg.banded:
        low, high = band_interval(frame.schedule, mask, rows, cfg)
        seen = (columns - low[:, None]).to(tl.uint32) < (high - low).to(tl.uint32)[:, None]
    else:
        WORDS: tl.constexpr = (cfg.columns + 31) // 32
        at = frame.schedule.masks + mask.to(tl.int64) * (WORDS * cfg.rows) + rows
        words = tl.load(at)[:, None]
        for word in tl.static_range(1, WORDS):
            words = tl.where(columns < 32 * word, words, tl.load(at + word * cfg.rows)[:, None])
        seen = (words & (1 << opaque(indices % 32, cfg.ptx and cfg.gathered)[None, :])) != 0
    return seen


@triton.jit
def _pointers(
    tensor: Operand,
    schedule: BlockSchedule,
    batch_head: tl.tuple,
    origin: tl.tuple,
    offsets: tl.tuple,
    dims: tl.tensor,
    cfg: tl.constexpr,
) -> tl.tensor:
    steps = class_steps(tensor.strides, schedule)
    start = (class_offset(tensor.strides, batch_head[0], batch_head[1], batch_head[2]) + dot3(origin, steps)) * cfg.unit
    within = (dot3(offsets, steps) * cfg.unit)[:, None] + (dims if cfg.unit > 1 else dims * tensor.strides.dim)
    return tensor.data + start + within


@triton.jit
def unhoisted(values: tl.tensor, batch: tl.tensor) -> tl.tensor:
    """Return `values`, but seemingly depending on the batch, which is never negative.

    The compiler then does not fill the registers with all that follows from them before the loop over batch-heads.
    """
    return values + (batch >> 31)


@triton.jit
def _numbered_pointers(
    tensor: Operand,
    numbering: tl.tuple,
    batch_head: tl.tuple,
    origin: tl.tuple,
    within: tl.tensor,
    dims: tl.tensor,
    cfg: tl.constexpr,
) -> tl.tensor:
    """Return pointers to tokens that one stride steps through.

    Padding reads some other token, and so needs no predicate. All tensors share the tokens' numbers, and an address is
    two multiply-adds away from them.
    """
    steps, first, last = numbering
    numbers = tl.minimum(within + unhoisted(first + dot3(origin, steps), batch_head[0]), last)
    start = tensor.data + (batch_head[0] * tensor.strides.batch + batch_head[1] * tensor.strides.head) * cfg.unit
    along = tl.cast(tensor.strides.z, tl.int32) * cfg.unit
    return start + (
        (numbers * along)[:, None] + (dims if cfg.unit > 1 else dims * tl.cast(tensor.strides.dim, tl.int32))
    )


@triton.jit
def rows_inside(frame: Frame) -> tl.tensor:
    return is_inside(frame.origin, frame.row_offsets, frame.schedule.rows)


@triton.jit
def row_pointers(
    tensor: Operand, frame: Frame, batch: tl.tensor, head: tl.tensor, dims: tl.tensor, cfg: tl.constexpr
) -> tl.tensor:
    batch_head = (batch, head, frame.residue)
    if cfg.flat:
        pointers = _numbered_pointers(
            tensor, frame.numberings[0], batch_head, frame.origin, frame.row_numbers, dims, cfg
        )
    else:
        pointers = _pointers(tensor, frame.schedule, batch_head, frame.origin, frame.row_offsets, dims, cfg)
    return pointers


@triton.jit
def channels_in(cfg: tl.constexpr, PART: tl.constexpr, EACH: tl.constexpr = 1) -> tl.tensor:
    """Number a part's elements, which hold `EACH` channels."""
    WIDTH: tl.constexpr = (cfg.value_width if PART == VALUE else cfg.width) // EACH
    if PART == TAIL:
        channels = tl.arange(WIDTH, WIDTH + cfg.tail // EACH)
    elif PART == VALUE and cfg.value_slices > 1:
        channels = tl.program_id(0) % cfg.value_slices * WIDTH + tl.arange(0, WIDTH)
    else:
        channels = tl.arange(0, WIDTH)
    return channels


@triton.jit
def _rows(
    tensor: Operand,
    frame: Frame,
    batch_head: tl.tuple,
    extent: tl.tuple,
    cfg: tl.constexpr,
    PART: tl.constexpr,
) -> tuple:
    dims = channels_in(cfg, PART)[None, :]
    inside = is_inside(frame.origin, frame.row_offsets, extent)
    wanted = inside[:, None] & (dims < (cfg.value_dim if PART == VALUE else cfg.dim))
    return row_pointers(tensor, frame, batch_head[0], batch_head[1], dims, cfg), wanted


@triton.jit
def load_rows(
    tensor: Operand, frame: Frame, batch: tl.tensor, head: tl.tensor, cfg: tl.constexpr, PART: tl.constexpr
) -> tl.tensor:
    """Load a tile's rows of a tensor. Padding reads as 0."""
    pointers, wanted = _rows(tensor, frame, (batch, head), rows_read(frame.schedule, cfg), cfg, PART)
    return tl.load(pointers, wanted, 0.0)


@triton.jit
def load_qk_rows(tensor: Operand, frame: Frame, batch: tl.tensor, head: tl.tensor, cfg: tl.constexpr) -> tuple:
    """Load each part of a tile's Q/K input."""
    parts: tl.tuple = (load_rows(tensor, frame, batch, head, cfg, QK),)
    if cfg.tail > 0:
        parts = parts + (load_rows(tensor, frame, batch, head, cfg, TAIL),)
    return parts


@triton.jit
def store_rows(
    values: tl.tensor,
    tensor: Operand,
    frame: Frame,
    batch: tl.tensor,
    head: tl.tensor,
    cfg: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    pointers, wanted = _rows(tensor, frame, (batch, head), frame.schedule.rows, cfg, PART)
    tl.store(pointers, values, wanted)


@triton.jit
def store_per_row(values: tl.tensor, tensor: Operand, frame: Frame, batch: tl.tensor, head: tl.tensor) -> None:
    at = row_places(tensor, frame.schedule, (batch, head, frame.residue), frame.origin, frame.row_offsets)
    tl.store(tensor.data + at, values, rows_inside(frame))


@triton.jit
def load_per_row(tensor: Operand, frame: Frame, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    at = row_places(tensor, frame.schedule, (batch, head, frame.residue), frame.origin, frame.row_offsets)
    return tl.load(tensor.data + at, rows_inside(frame), 0.0)


@triton.jit
def columns_inside(frame: Frame, box: Box, cfg: tl.constexpr) -> tl.tensor:
    inside = is_inside(box.origin, box.offsets, frame.schedule.columns)
    if cfg.has_rule:  # A box that ends with its batch entry's keys may start before them.
        inside &= box.origin[2] + box.offsets[2] >= 0
    return inside


@triton.jit
def load_per_column(tensor: Operand, frame: Frame, box: Box, cfg: tl.constexpr) -> tl.tensor:
    at = row_places(tensor, frame.schedule, (box.batch, box.head, frame.residue), box.origin, box.offsets)
    return tl.load(tensor.data + at, columns_inside(frame, box, cfg), 0.0)


@triton.jit
def column_pointers(tensor: Operand, frame: Frame, box: Box, dims: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    batch_head = (box.batch, box.head, frame.residue)
    if cfg.flat:
        pointers = _numbered_pointers(tensor, frame.numberings[1], batch_head, box.origin, box.numbers, dims, cfg)
    else:
        pointers = _pointers(tensor, frame.schedule, batch_head, box.origin, box.offsets, dims, cfg)
    return pointers


@triton.jit
def load_columns(
    tensors: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr, PART: tl.constexpr, KIND: tl.constexpr
) -> tl.tensor:
    """Load a box's columns of one of the `tensors`: a Q/K input, a dO/V input, and then those of any extra tokens.

    If they are paged, they come from `enter_pages`. Only a full box cannot hold padding. float8 comes as its bits.
    """
    EACH: tl.constexpr = max(cfg.planes, 1)
    DIM: tl.constexpr = (cfg.value_dim if PART == VALUE else cfg.dim) // EACH
    END: tl.constexpr = (
        cfg.value_width * cfg.value_slices if PART == VALUE else cfg.width + (cfg.tail if PART == TAIL else 0)
    ) // EACH
    tensor = tensors[(1 if PART == VALUE else 0) + (2 if KIND == EXTRA else 0)]
    dims = channels_in(cfg, PART, EACH)[None, :]
    if KIND == EXTRA:
        extra = box.origin[2] + box.offsets[2]
        starts = (
            box.batch * tensor.strides.batch + box.head * tensor.strides.head + extra * tensor.strides.z
        ) * cfg.unit
        pointers = tensor.data + starts[:, None] + (dims if cfg.unit > 1 else dims * tensor.strides.dim)
        values = tl.load(pointers, (extra < frame.score_mod.extras)[:, None] & (dims < DIM), 0.0)
    elif cfg.is_paged:
        strides, shared = tensor.strides, tensors[0] if cfg.has_near_pages else tensor
        starts = paged_offsets(tensors, shared.strides, box.origin[2], cfg) * cfg.unit
        within = box.head * strides.head * cfg.unit + (dims if cfg.unit > 1 else dims * strides.dim)
        pointers = tensor.data + within + starts
    else:
        pointers = column_pointers(tensor, frame, box, dims, cfg)
    if KIND != EXTRA:
        if KIND != FULL and not cfg.flat:
            values = tl.load(pointers, columns_inside(frame, box, cfg)[:, None] & (dims < DIM), 0.0)
        elif DIM < END:
            values = tl.load(pointers, dims < DIM, 0.0)
        else:
            values = tl.load(pointers)
    return values


@triton.jit
def load_qk_columns(tensors: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr, KIND: tl.constexpr) -> tuple:
    """Load each part of a box's Q/K input."""
    parts: tl.tuple = (load_columns(tensors, frame, box, cfg, QK, KIND),)
    if cfg.tail > 0:
        parts = parts + (load_columns(tensors, frame, box, cfg, TAIL, KIND),)
    return parts
