"""The 8-bit copies of queries, keys and values that `precision="8bit"` multiplies.

Queries and keys become int8, with a scale for each query and for each box of keys. The keys first lose their
sequence's mean, which changes no weight. Both are rotated, which changes no product but spreads an
outlier channel over all channels. Values become e4m3, with a scale for each box.

Keys and values are stored box by box, in *slots*, so a plan's boxes of keys must lie on a grid. The slots hold any
extra tokens, and then the boxes of each residue class in row-major order. Where each sequence is a band, the grid
starts with the sequence. Packed sequence `s` then lies `s` slots further on, so that no two share one. Under a plan,
packed sequences do share boxes. They are *mixed*: only their scales lie `s` slots further on.

Padding and numbers that are not finite are stored as zeros. The latter make their box's scale NaN.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from ...._runtime import Buffer, Kernel
from ...._runtime.expressions import ceil_div
from ...._runtime.kernel import may_be_misaligned
from ...._runtime.tables import make_tables
from ...patterns.geometry import Band, Geometry, Triple
from ...patterns.selection import Selection
from ...planning.problem import PLAIN, Problem
from ...planning.scoring import EXTRA_MASK
from ..contract import Inputs
from .band_schedule import sequence_at
from .block_schedule import box_offsets, class_offset
from .extras import extra_tensors
from .key_means import VECTOR, KeyMeans, key_means, mean_start
from .operands import Operand, operand
from .sequence_bounds import bounds_of, sequence_span
from .softmax import LOG2_E

_QUERIES = tl.constexpr(128)  # For each program.
_INT8, _E4M3 = tl.constexpr(127.0), tl.constexpr(448.0)  # Their largest numbers.
_STRETCH, _GOLDEN = 1.12, (5**0.5 - 1) / 2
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


class Rows(NamedTuple):
    """What goes with the int8 queries. The first three are laid out as the lse."""

    rates: Buffer
    """With a box's scale, they turn integer products into logits in base 2."""
    shifts: Buffer
    """What the logits lack because the last keys have lost their mean. Those are the extra keys, if there are any."""
    jumps: Buffer | tuple[()]
    """Then: how much more the other keys' logits lack, in base 2."""
    sequences: Buffer | tuple[()]
    """If sequences are mixed, each query's."""


@may_be_misaligned
class _Real(NamedTuple):
    """Which keys are no padding. Either may be empty."""

    bounds: Any = ()
    marks: Buffer | tuple[()] = ()
    """`[batch, keys]` bytes."""


@dataclass(frozen=True)
class _Config:
    dtype: torch.dtype
    dim: int
    is_packed: bool
    value_dim: int = 0
    box: Triple = (1, 1, 1)
    has_extras: bool = False
    has_bounds: bool = False
    has_marks: bool = False
    is_mixed: bool = False
    aligned: bool = True

    @property
    def columns(self) -> int:
        return math.prod(self.box)

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": 4 if self.columns == 64 else 8, "maxnreg": 128}


def _is_packed(problem: Problem) -> bool:
    return problem.rule is not None and problem.rule.sequences is not None and problem.rule.sequences.is_packed


def is_mixed(problem: Problem) -> bool:
    """Whether a box of keys may hold several packed sequences."""
    return _is_packed(problem) and problem.reach is None


def _in_vectors(tensor: Buffer, tokens: Triple) -> Operand:
    given = operand(tensor, tokens)
    return (given if given.is_aligned else operand(tensor.clone(), tokens)).in_units(VECTOR.value)


def _rotation_table(dim: int, dtype: torch.dtype, of_keys: bool) -> list[np.ndarray]:
    """Return a Hadamard matrix as words, with its columns stretched for keys and shrunk alike for queries.

    Without that, a key with one large channel would have one size in all, and their rounding errors would add up.
    """
    signs = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (dim.bit_length() - 1))
    stretch = torch.from_numpy(_STRETCH ** (np.arange(dim) * _GOLDEN % 1 * 2 - 1)).to(dtype).double()
    return [(torch.from_numpy(signs) * stretch ** (1 if of_keys else -1)).to(dtype).view(torch.int32).numpy()]


def _rotation(problem: Problem, like: Buffer, of_keys: bool) -> Buffer:
    (words,) = like.planner.read(make_tables(_rotation_table, problem.dim, problem.dtype, of_keys))
    return replace(words, dtype=problem.dtype).as_strided((problem.dim, problem.dim), (problem.dim, 1))


def _mark_real_keys(selection: Selection, shape: tuple[int, ...]) -> torch.Tensor:
    return selection.cleared(torch.ones(shape, dtype=torch.uint8, device=selection.device), of_keys=True)


def _real_keys(problem: Problem, inputs: Inputs) -> _Real:
    if problem.reach is not None or _is_packed(problem):
        return _Real(bounds=bounds_of(problem, inputs.selection))
    if problem.rule is None or not problem.rule.has_padding:
        return _Real()
    shape, planner = (*problem.shapes[1][:-2], 1, 1), inputs.key.planner
    return _Real(marks=planner.compute_new(shape, torch.uint8, _mark_real_keys, inputs.selection.handle, shape))


def _empty_boxes(problem: Problem, like: Buffer, box: Triple) -> Boxes:
    geometry, columns = problem.geometry, math.prod(box)
    counts = tuple(
        ceil_div(n, size * d) for n, size, d in zip(geometry.column_shape, box, geometry.dilation, strict=True)
    )
    first, further = ceil_div(problem.scoring.extras, columns), 0
    if _is_packed(problem):
        counts, further = (1, 1, problem.keys // columns + 1), problem.sequences.total
    scale_slots = first + math.prod(counts) * math.prod(geometry.dilation) + further
    total = scale_slots - further if is_mixed(problem) else scale_slots
    slots, outer = Slots(first, counts, int(_is_packed(problem) and not is_mixed(problem)), total), problem.batch
    return Boxes(
        like.new_empty((outer, problem.kv_heads, total, columns, problem.dim), torch.int8),
        like.new_empty((outer, problem.kv_heads, total, problem.value_dim, columns), torch.float8_e4m3fn),
        like.new_empty((outer, problem.kv_heads, scale_slots, 2), torch.float32),
        slots,
        scale_slots,
        problem.kv_heads,
    )


def _add_boxes(
    problem: Problem, inputs: Inputs, box: Triple, real: _Real, boxes: Boxes, span: tuple[int, int]
) -> KeyMeans:
    """Plan the launches that fill some slots, given the first and their number. Return the means that the keys lose."""
    means, shape = key_means(problem, inputs, is_wanted=True), problem.geometry.column_shape
    kinds = {
        "has_bounds": bool(real.bounds),
        "has_marks": isinstance(real.marks, Buffer),
        "is_mixed": is_mixed(problem),
    }
    config = _Config(problem.dtype, problem.dim, _is_packed(problem), problem.value_dim, box, **kinds)
    tensors, programs = (_in_vectors(each, shape) for each in inputs[1:3]), problem.batch * problem.kv_heads * span[1]
    arguments = _rotation(problem, inputs.key, of_keys=True), shape, problem.geometry.dilation, real, means, boxes, span
    inputs.key.planner.launch(_boxes, 2 * programs, config, *tensors, *arguments)
    return means


def _add_extras(problem: Problem, inputs: Inputs, boxes: Boxes) -> KeyMeans:
    """Do as `_add_boxes` for the extra tokens. All sequences share those, so they have a mean of their own."""
    key, value = extra_tensors(problem, inputs.terms)
    geometry, places = Geometry.sequence(Band.whole(problem.queries, key.shape[1])), problem.scoring.places
    alone = replace(
        problem, shapes=(problem.shapes[0], key.shape, value.shape), geometry=geometry, rule=None, scoring=PLAIN
    )
    real = _Real(marks=inputs.terms[places[EXTRA_MASK]].view(torch.uint8)) if EXTRA_MASK in places else _Real()
    box, count = (1, 1, boxes.key.shape[3]), boxes.slots.first
    own = boxes._replace(slots=boxes.slots._replace(counts=(1, 1, count)))
    return _add_boxes(alone, Inputs(inputs.query, key, value), box, real, own, (0, count))


def quantise(problem: Problem, inputs: Inputs, box: Triple) -> tuple[Buffer, Rows, Boxes]:
    """Plan the launches that make the copies, for boxes of keys with this shape. The first result is the query."""
    query, has_extras, boxes = inputs.query, bool(problem.scoring.extras), _empty_boxes(problem, inputs.key, box)
    span = boxes.slots.first, boxes.scale_slots - boxes.slots.first
    means = _add_boxes(problem, inputs, box, _real_keys(problem, inputs), boxes, span)
    extra_means = _add_extras(problem, inputs, boxes) if has_extras else ()
    rates, shifts, *jumps = (query.new_empty(query.shape[:-1], torch.float32) for _ in range(2 + has_extras))
    has_numbers = is_mixed(problem)
    rows = Rows(rates, shifts, jumps[0] if has_extras else (), means.query_sequences if has_numbers else ())
    narrow, shape = query.new_empty(query.shape, torch.int8), problem.geometry.row_shape
    config = _Config(problem.dtype, problem.dim, _is_packed(problem), has_extras=has_extras)
    programs = problem.batch * problem.heads * ceil_div(problem.queries, _QUERIES.value)
    tensors = _in_vectors(query, shape), _rotation(problem, query, of_keys=False)
    arguments = *tensors, shape, problem.heads, problem.scale, means, extra_means, narrow, *rows[:3]
    query.planner.launch(_queries, programs, config, *arguments)
    return narrow, rows, boxes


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
def _rotated(vectors: tl.tensor, rotation: tl.tensor) -> tl.tensor:
    channels = tl.arange(0, vectors.shape[1])
    return tl.dot(vectors, tl.load(rotation + channels[:, None] * vectors.shape[1] + channels[None, :]))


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
    heads: tl.tensor,
    scale: tl.tensor,
    means: KeyMeans,
    extra_means: KeyMeans,
    narrow: tl.tensor,
    rates: tl.tensor,
    shifts: tl.tensor,
    jumps: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """Quantise some queries of one head. Their sign takes that of the scale."""
    queries, head, rest = shape[0] * shape[1] * shape[2], tl.program_id(0) % heads, tl.program_id(0) // heads
    batch, tokens = (
        rest // tl.cdiv(queries, _QUERIES),
        rest % tl.cdiv(queries, _QUERIES) * _QUERIES + tl.arange(0, _QUERIES),
    )
    place, exists = (tokens // shape[2] // shape[1], tokens // shape[2] % shape[1], tokens % shape[2]), tokens < queries
    vectors, rows = _vectors(query, batch, head, place, exists, cfg.dim), (batch * queries + tokens) * heads + head

    sequences = (
        tl.load(means.query_sequences + tokens, exists & (means.sequences > 1), 0)[:, None] if cfg.is_packed else 0
    )
    shift = _product_with_mean(vectors, means, batch, sequences, head) * scale
    if cfg.has_extras:
        own, shift = shift, _product_with_mean(vectors, extra_means, batch, 0, head) * scale
        tl.store(jumps + rows, (own - shift) * LOG2_E, exists)
    tl.store(shifts + rows, shift, exists)

    rotated = _rotated(vectors, rotation)
    unit = _scale_of(tl.max(_sizes(rotated), 1), _INT8)
    # Two rotations multiply a product by the head dim.
    tl.store(rates + rows, unit * (tl.abs(scale) * (LOG2_E / cfg.dim)), exists)
    _store_words(narrow, rows.to(tl.int64), _to_int8(rotated, (tl.where(scale < 0, -1.0, 1.0) / unit)[:, None]), exists)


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
    real: _Real,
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
    real: _Real,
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
def quantise_boxes(
    key: Operand,
    value: Operand,
    rotation: tl.tensor,
    shape: tl.tuple,
    dilation: tl.tuple,
    real: _Real,
    means: KeyMeans,
    boxes: Boxes,
    span: tl.tuple,
    cfg: tl.constexpr,
) -> None:
    """Quantise the keys or the values of one slot. `span` is the launch's first slot, and how many it has."""
    head, rest = tl.program_id(0) // 2 % boxes.heads, tl.program_id(0) // 2 // boxes.heads
    batch, number, columns = rest // span[1], rest % span[1], tl.arange(0, cfg.columns)
    source = _source_of(number, batch, shape, dilation, real, boxes.slots, cfg)
    plane, slot = (batch * boxes.heads + head).to(tl.int64), span[0] + number
    scales = boxes.scales + (plane * boxes.scale_slots + slot) * 2
    start = (plane * boxes.slots.total + (slot - source.sequence if cfg.is_mixed else slot)) * cfg.columns
    if tl.program_id(0) % 2 == 0:
        place, is_real, is_own = _keys_of(columns, source, batch, shape, dilation, real, cfg)
        keys = _vectors(key, batch, head, place, is_real, cfg.dim)
        at = mean_start(means, batch, tl.minimum(source.sequence, means.sequences - 1), head)
        mean = tl.load(at + tl.arange(0, cfg.dim)[None, :]).to(tl.float32)
        halves = tl.fma(keys.to(tl.float32), 0.5, mean * -0.5)  # The whole difference might not fit in float16.
        rotated = _rotated(tl.where(is_real[:, None], halves, 0.0).to(keys.dtype), rotation)
        unit = _scale_of(tl.max(_sizes(rotated)), _INT8)
        tl.store(scales, unit * 2.0)
        _store_words(boxes.key + start * cfg.dim, columns, _to_int8(rotated, 1.0 / unit), is_own)
    else:
        place, is_real, is_own = _keys_of(_value_order(columns), source, batch, shape, dilation, real, cfg)
        values = _vectors(value, batch, head, place, is_real, cfg.value_dim).to(tl.float32)
        unit = _scale_of(tl.max(_sizes(values)), _E4M3)
        tl.store(scales + 1, unit)
        narrow = tl.where(unit == unit, values * (1.0 / unit), 0.0).to(tl.float8e4nv)
        within = tl.arange(0, cfg.value_dim)[:, None] * cfg.columns + columns[None, :]
        tl.store(boxes.value + start * cfg.value_dim + within, narrow.T, is_own[None, :] if cfg.is_mixed else None)


_queries, _boxes = Kernel(quantise_queries), Kernel(quantise_boxes)
