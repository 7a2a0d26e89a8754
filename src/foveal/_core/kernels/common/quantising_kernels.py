"""The kernels that make the 8-bit copies, whose format `quantising` describes."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...._runtime import Buffer
from ...._runtime.kernel import may_be_misaligned
from ...patterns.geometry import Triple
from .band_schedule import sequence_at
from .block_schedule import box_offsets, class_offset
from .key_means import VECTOR, KeyMeans, mean_start
from .operands import Operand
from .sequence_bounds import sequence_span
from .softmax import LOG2_E

QUERIES = tl.constexpr(128)  # For each program.
_STAGES = tl.constexpr(2)
_INT8, _E4M3 = tl.constexpr(127.0), tl.constexpr(448.0)  # Their largest numbers.
_TINY = tl.constexpr(1e-30)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # Adding it leaves the nearest integer in a float32's low bits.


class Slots(NamedTuple):
    """Where each box of a batch-head's keys lies."""

    first: int
    """After those of the extra tokens."""
    counts: Triple
    """Of a residue class's boxes."""
    per_sequence: int
    """1 if the boxes of a packed sequence lie further on, and otherwise 0."""
    total: int


class Boxes(NamedTuple):
    key: Buffer
    """`[batch, kv_heads, slots, columns, dim]`."""
    value: Buffer
    """`[batch, kv_heads, slots, value_dim, columns]`, with the columns in the order of `_value_order`."""
    scales: Buffer
    """`[batch, kv_heads, scale_slots, 2]`: of the keys and of the values."""
    slots: Slots
    scale_slots: int
    heads: int


@may_be_misaligned
class Real(NamedTuple):
    """Which keys are no padding. Either may be empty."""

    bounds: Any = ()
    marks: Buffer | tuple[()] = ()
    """`[batch, keys]` bytes."""


@triton.jit
def first_slot(slots: Slots, sequence: tl.tensor, residue: tl.tuple, dilation: tl.tuple) -> tl.tensor:
    """Return the slot from which `box_slot` counts for a tile."""
    residue_class = (residue[0] * dilation[1] + residue[1]) * dilation[2] + residue[2]
    boxes = slots.counts[0] * slots.counts[1] * slots.counts[2]
    return slots.first + sequence * slots.per_sequence + residue_class * boxes


@triton.jit
def box_slot(slots: Slots, first: tl.tensor, origin: tl.tuple, BOX: tl.constexpr) -> tl.tensor:
    """Return a box's slot. A tile that sees nothing has a box past the last key, for which any slot will do."""
    x, y, z = origin[0].to(tl.uint32) // BOX[0], origin[1].to(tl.uint32) // BOX[1], origin[2].to(tl.uint32) // BOX[2]
    number = (x.to(tl.int32) * slots.counts[1] + y.to(tl.int32)) * slots.counts[2] + z.to(tl.int32)
    return tl.minimum(first + number, slots.total - 1)


@triton.jit
def _vectors(
    tensor: Operand, batch: tl.tensor, head: tl.tensor, place: tl.tuple, wanted: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    starts = tensor.data + class_offset(tensor.strides, batch, head, place) * VECTOR
    return tl.load(starts[:, None] + tl.arange(0, DIM)[None, :], wanted[:, None], 0.0)


@triton.jit
def _load_rotation(rotation: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    channels = tl.arange(0, DIM)
    return tl.load(rotation + channels[:, None] * DIM + channels[None, :])


@triton.jit
def _take_heads(heads: tl.tuple) -> tuple:
    """Return this program's first head, the end of its heads, and the number of its tile among all batch entries."""
    count, share = heads
    first = tl.program_id(0) % tl.cdiv(count, share) * share
    return first, tl.minimum(first + share, count), tl.program_id(0) // tl.cdiv(count, share)


@triton.jit
def _sizes(values: tl.tensor) -> tl.tensor:
    """Return the bits of float32 values without their sign. Their maximum, unlike that of floats, shows a NaN."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _scale_of(largest: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    largest = largest.to(tl.float32, bitcast=True)
    return tl.where(largest < float("inf"), tl.maximum(largest, _TINY) * (1.0 / TOP), float("nan"))


@triton.jit
def _to_int8(values: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """Return words of four int8, with the channels in `_value_order`, so that none changes threads."""
    bits = tl.fma(values, factors, _ROUNDER).to(tl.int32, bitcast=True) & 255
    even, odd = bits.reshape([bits.shape[0], bits.shape[1] // 16, 2, 4, 2]).permute((0, 1, 3, 2, 4)).split()
    low, high = (even | odd << 8).split()
    return (low | high << 16).reshape([bits.shape[0], bits.shape[1] // 4])


@triton.jit
def _store_words(start: tl.tensor, rows: tl.tensor, words: tl.tensor, wanted: tl.tensor) -> None:
    at = start.to(tl.pointer_type(tl.int32)) + rows[:, None] * words.shape[1] + tl.arange(0, words.shape[1])[None, :]
    tl.store(at, words, wanted[:, None])


@triton.jit
def _value_order(columns: tl.tensor) -> tl.tensor:
    """Return the key whose value lies in each column.

    Of 16 keys, thread `t` has the scores of 2t, 2t + 1, 2t + 8 and 2t + 9, but must supply the weights of columns 4t
    to 4t + 3. In this order no weight changes threads.
    """
    return columns & ~14 | (columns & 2) << 2 | (columns & 12) >> 1


@triton.jit
def _product_with_mean(
    queries: tl.tensor, means: KeyMeans, batch: tl.tensor, sequences: tl.tensor, head: tl.tensor
) -> tl.tensor:
    mean = tl.load(mean_start(means, batch, sequences, head // means.group) + tl.arange(0, queries.shape[1])[None, :])
    return tl.sum(queries.to(tl.float32) * mean.to(tl.float32), 1)


@triton.jit
def quantise_queries(
    query: Operand,
    rotation: tl.tensor,
    shape: tl.tuple,
    heads: tl.tuple,
    scale: tl.tensor,
    means: KeyMeans,
    extra_means: KeyMeans,
    narrow: tl.tensor,
    rates: tl.tensor,
    shifts: tl.tensor,
    jumps: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """Quantise some queries of a few heads. Their sign takes that of the scale."""
    queries = shape[0] * shape[1] * shape[2]
    first, end, rest = _take_heads(heads)
    batch = rest // tl.cdiv(queries, QUERIES)
    tokens = rest % tl.cdiv(queries, QUERIES) * QUERIES + tl.arange(0, QUERIES)
    place, exists = (tokens // shape[2] // shape[1], tokens // shape[2] % shape[1], tokens % shape[2]), tokens < queries
    sequences = (
        tl.load(means.query_sequences + tokens, exists & (means.sequences > 1), 0)[:, None] if cfg.is_packed else 0
    )
    matrix = _load_rotation(rotation, cfg.dim)
    for head in tl.range(first, end, num_stages=_STAGES):
        vectors, rows = (
            _vectors(query, batch, head, place, exists, cfg.dim),
            (batch * queries + tokens) * heads[0] + head,
        )
        shift = _product_with_mean(vectors, means, batch, sequences, head) * scale
        if cfg.has_extras:
            own, shift = shift, _product_with_mean(vectors, extra_means, batch, 0, head) * scale
            tl.store(jumps + rows, (own - shift) * LOG2_E, exists)
        tl.store(shifts + rows, shift, exists)

        rotated = tl.dot(vectors, matrix)
        unit = _scale_of(tl.max(_sizes(rotated), 1), _INT8)
        # Two rotations multiply a product by the head dim.
        tl.store(rates + rows, unit * (tl.abs(scale) * (LOG2_E / cfg.dim)), exists)
        words = _to_int8(rotated, (tl.where(scale < 0, -1.0, 1.0) / unit)[:, None])
        _store_words(narrow, rows.to(tl.int64), words, exists)


class _Source(NamedTuple):
    """Where the keys of a slot come from."""

    origin: tl.tuple
    """The first one's coordinates."""
    sequence: tl.tensor
    start: tl.tensor
    end: tl.tensor
    """Of the sequence, on the last axis."""


@triton.jit
def _source_of(
    number: tl.tensor,
    batch: tl.tensor,
    shape: tl.tuple,
    dilation: tl.tuple,
    real: Real,
    slots: Slots,
    cfg: tl.constexpr,
) -> _Source:
    """Invert `box_slot`. `number` counts from `slots.first`."""
    zero = number * 0
    if cfg.has_bounds:
        sequence = zero
        if cfg.is_packed:
            sequence = sequence_at(real.bounds, real.bounds.columns, number, shape[2], cfg.columns)[0]
        start, end, _stop = sequence_span(real.bounds, real.bounds.columns, sequence + batch, shape[2])
        z = (number - sequence) * cfg.columns + (zero if cfg.is_mixed else start % cfg.columns)
        source = _Source((zero, zero, z), sequence, start, end)
    else:
        z, y, x = (
            number % slots.counts[2],
            number // slots.counts[2] % slots.counts[1],
            number // slots.counts[2] // slots.counts[1],
        )
        x, residue = x % slots.counts[0], x // slots.counts[0]
        origin = (
            x * cfg.box[0] * dilation[0] + residue // dilation[2] // dilation[1],
            y * cfg.box[1] * dilation[1] + residue // dilation[2] % dilation[1],
            z * cfg.box[2] * dilation[2] + residue % dilation[2],
        )
        source = _Source(origin, zero, zero, shape[2])
    return source


@triton.jit
def _keys_of(
    columns: tl.tensor,
    source: _Source,
    batch: tl.tensor,
    shape: tl.tuple,
    dilation: tl.tuple,
    real: Real,
    cfg: tl.constexpr,
) -> tuple:
    """Return the coordinates of some of a box's keys, which of them are real, and which this program must write."""
    x, y, z = box_offsets(columns, cfg.box)
    x, y, z = source.origin[0] + x * dilation[0], source.origin[1] + y * dilation[1], source.origin[2] + z * dilation[2]
    is_real = (x < shape[0]) & (y < shape[1]) & (z >= source.start) & (z < source.end)
    if cfg.has_marks:
        at = ((batch.to(tl.int64) * shape[0] + x) * shape[1] + y) * shape[2] + z
        is_real = tl.load(real.marks + at, is_real, 0) != 0
    is_own = columns >= 0
    if cfg.is_mixed:
        is_own = is_real | ((source.sequence == real.bounds.total) & (z >= source.start))
    return (x, y, z), is_real, is_own


@triton.jit
def _slot_of(boxes: Boxes, plane: tl.tensor, slot: tl.tensor, source: _Source, cfg: tl.constexpr) -> tuple:
    """Return where a slot's two scales lie, and the number of its first column."""
    plane = plane.to(tl.int64)
    start = (plane * boxes.slots.total + (slot - source.sequence if cfg.is_mixed else slot)) * cfg.columns
    return boxes.scales + (plane * boxes.scale_slots + slot) * 2, start


@triton.jit
def quantise_boxes(
    tensor: Operand,
    heads: tl.tuple,
    rotation: tl.tensor,
    shape: tl.tuple,
    dilation: tl.tuple,
    real: Real,
    means: KeyMeans,
    boxes: Boxes,
    span: tl.tuple,
    cfg: tl.constexpr,
) -> None:
    """Quantise a few heads' keys or values of one slot. `span` is the launch's first slot, and how many it has."""
    first, end, rest = _take_heads(heads)
    batch, number, columns = rest // span[1], rest % span[1], tl.arange(0, cfg.columns)
    source = _source_of(number, batch, shape, dilation, real, boxes.slots, cfg)
    if not cfg.of_values:
        place, is_real, is_own = _keys_of(columns, source, batch, shape, dilation, real, cfg)
        matrix = _load_rotation(rotation, cfg.dim)
        for head in tl.range(first, end, num_stages=_STAGES):
            scales, start = _slot_of(boxes, batch * boxes.heads + head, span[0] + number, source, cfg)
            keys = _vectors(tensor, batch, head, place, is_real, cfg.dim)
            at = mean_start(means, batch, tl.minimum(source.sequence, means.sequences - 1), head)
            mean = tl.load(at + tl.arange(0, cfg.dim)[None, :]).to(tl.float32)
            halves = tl.fma(keys.to(tl.float32), 0.5, mean * -0.5)  # The whole difference might not fit in float16.
            rotated = tl.dot(tl.where(is_real[:, None], halves, 0.0).to(keys.dtype), matrix)
            unit = _scale_of(tl.max(_sizes(rotated)), _INT8)
            tl.store(scales, unit * 2.0)
            _store_words(boxes.key + start * cfg.dim, columns, _to_int8(rotated, 1.0 / unit), is_own)
    else:
        place, is_real, is_own = _keys_of(_value_order(columns), source, batch, shape, dilation, real, cfg)
        for head in range(first, end):
            scales, start = _slot_of(boxes, batch * boxes.heads + head, span[0] + number, source, cfg)
            values = _vectors(tensor, batch, head, place, is_real, cfg.value_dim).to(tl.float32)
            unit = _scale_of(tl.max(_sizes(values)), _E4M3)
            tl.store(scales + 1, unit)
            narrow = tl.where(unit == unit, values * (1.0 / unit), 0.0).to(tl.float8e4nv)
            within = tl.arange(0, cfg.value_dim)[:, None] * cfg.columns + columns[None, :]
            tl.store(boxes.value + start * cfg.value_dim + within, narrow.T, is_own[None, :] if cfg.is_mixed else None)
