"""Kernels for rotary embedding and for appending to a KV cache, each one launch.

A *row* is one head of one token, and a program moves a block of consecutive rows. Bad indices fail an assertion, and
their rows are masked.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...._runtime import Buffer, Kernel, run
from ...._runtime.kernel import may_be_misaligned
from ...planning.problem import width_of
from ..rotation import AppendInputs, RotaryInputs, Rotation
from .operands import VECTOR_BYTES, Operand, operand

_ELEMENTS = 4096  # Per program.
_ENTRIES = tl.constexpr(128)  # Of a vector with one for each sequence, per program.


@may_be_misaligned
class _Indices(NamedTuple):
    """Integers with an entry or a row for each sequence."""

    data: Buffer
    step: int
    column_step: int


class _Rows(NamedTuple):
    """A `[batch, tokens, heads, dim]` tensor, and how it divides into sequences."""

    source: Operand
    tokens: int
    heads: int
    total: int
    offsets: Any
    """`_Indices`, or empty if each batch entry is a sequence."""
    sequences: int
    search_steps: int


class _Tables(NamedTuple):
    cos: Operand
    sin: Operand
    length: int
    positions: Any
    """`_Indices`, or empty for 0."""
    advance: int
    """How far the position moves from one query to the next."""
    sign: float


class _Cache(NamedTuple):
    key_cache: Operand
    value_cache: Operand
    pages: int
    page_size: int
    room: int
    """The slots of one sequence."""
    lengths: _Indices
    table: Any
    """`_Indices`, or empty if sequence `b` has page `b`."""


@dataclass(frozen=True)
class _Config:
    dtypes: tuple[torch.dtype | None, ...]
    """Of the inputs, with None for those that are left out."""
    dim: int
    value_dim: int
    pairs: int
    rows: int
    unit: int
    interleaved: bool
    in_place: bool

    @property
    def pair_width(self) -> int:
        return width_of(self.pairs)

    @property
    def rest_width(self) -> int:
        return width_of(self.dim - 2 * self.pairs)

    @property
    def value_width(self) -> int:
        return width_of(self.value_dim)

    @property
    def aligned(self) -> bool:
        return self.unit > 1

    @property
    def options(self) -> dict[str, int]:
        """Triton drops assertions outside its debug mode, which would also check every integer for overflow."""
        return {"num_warps": 4, "debug": True, "sanitize_overflow": False}


def rotate(rotation: Rotation, inputs: RotaryInputs[torch.Tensor]) -> torch.Tensor:
    return run(rotation, [each for each in inputs if each is not None], _plan_rotate, inputs, rotation)


def append(rotation: Rotation, inputs: AppendInputs[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor | None]:
    return run(rotation, [each for each in inputs if each is not None], _plan_append, inputs, rotation)


def _with_buffers(inputs: Any, buffers: list[Buffer]) -> Any:
    unused = iter(buffers)
    return inputs._make(None if each is None else next(unused) for each in inputs)


def _operand(buffer: Buffer) -> Operand:
    """Describe tokens, a cache or a table. A table is one batch entry and head."""
    if buffer.ndim == 2:
        buffer = buffer[None, :, None]
    return operand(buffer, (1, 1, buffer.shape[1]))


def _configure(inputs: Any, value_dim: int, rotation: Rotation) -> _Config:
    """Accesses are vectors of 16 bytes if every tensor allows it."""
    dim, pairs = inputs[0].shape[-1], 0 if inputs.cos is None else inputs.cos.shape[1]
    floats = [each for each in inputs if each is not None and each.dtype.is_floating_point]
    unit = VECTOR_BYTES // min(each.itemsize for each in floats)
    steps = [step for each in floats for step in (each.shape[-1], *_operand(each).strides[:-1])]
    is_aligned = all(_operand(each).is_aligned for each in floats) and not any(step % unit for step in steps)
    dtypes = tuple(None if each is None else each.dtype for each in inputs)
    rows = max(_ELEMENTS // width_of(max(dim, value_dim), 16), 1)
    unit = unit if is_aligned else 1
    return _Config(dtypes, dim, value_dim, pairs, rows, unit, rotation.interleaved and pairs > 0, rotation.in_place)


def _indices(buffer: Buffer | None) -> Any:
    return () if buffer is None else _Indices(buffer, buffer.strides[0], buffer.strides[-1])


def _rows(x: Buffer, offsets: Buffer | None, config: _Config) -> tuple[_Rows, int]:
    """Describe a tensor's rows, and count their programs."""
    (batch, tokens, heads, _), sequences = x.shape, len(x) if offsets is None else len(offsets) - 1
    total, source = batch * tokens * heads, _operand(x).in_units(config.unit)
    rows = _Rows(source, tokens, heads, total, _indices(offsets), sequences, sequences.bit_length())
    return rows, triton.cdiv(total, config.rows)


def _tables(inputs: Any, positions: Buffer | None, config: _Config, rotation: Rotation) -> _Tables:
    cos, sin = (_operand(table).in_units(config.unit) for table in (inputs.cos, inputs.sin))
    advance, sign = int(rotation.advances_queries), -1.0 if rotation.inverse else 1.0
    return _Tables(cos, sin, len(inputs.cos), _indices(positions), advance, sign)


def _plan_rotate(buffers: list[Buffer], inputs: Any, rotation: Rotation) -> Buffer:
    inputs = _with_buffers(inputs, buffers)
    x, config = inputs.x, _configure(inputs, 0, rotation)
    out, (rows, programs) = x if rotation.in_place else x.new_empty(x.shape), _rows(x, inputs.offsets, config)
    if inputs.offsets is not None:
        programs = max(programs, triton.cdiv(len(inputs.offsets), _ENTRIES.value))
    if programs:
        tables = _tables(inputs, inputs.positions, config, rotation)
        x.planner.launch(_rotate, programs, config, rows, _operand(out).in_units(config.unit), tables)
    return out


def _plan_append(buffers: list[Buffer], inputs: Any, rotation: Rotation) -> tuple[Buffer, Buffer | None]:
    inputs = _with_buffers(inputs, buffers)
    config, lengths, table = (
        _configure(inputs, inputs.value.shape[-1], rotation),
        inputs.cache_lengths,
        inputs.page_table,
    )
    pages, page_size = inputs.key_cache.shape[:2]
    targets = (_operand(each).in_units(config.unit) for each in inputs[:2])
    room = page_size * (1 if table is None else table.shape[1])
    cache = _Cache(*targets, pages, max(page_size, 1), room, _indices(lengths), _indices(table))  # type: ignore[call-arg,arg-type]
    (keys, key_programs), values = _rows(inputs.key, inputs.new_offsets, config), _operand(inputs.value)
    totals, query, rotary, query_programs = lengths.new_empty(lengths.shape, torch.int32), None, (), 0
    if inputs.query is not None:
        query = inputs.query.new_empty(inputs.query.shape)
        queries, query_programs = _rows(inputs.query, inputs.query_offsets, config)
        tables = _tables(inputs, lengths if inputs.positions is None else inputs.positions, config, rotation)
        rotary = tables, queries, _operand(query).in_units(config.unit)  # type: ignore[assignment]
    programs = key_programs + query_programs + triton.cdiv(len(lengths) + 1, _ENTRIES.value)
    new = keys, values.in_units(config.unit)
    totals.planner.launch(_append, programs, config, cache, new, rotary, totals, key_programs, query_programs)
    return totals, query


@triton.jit
def _load_index(indices: _Indices, entry: tl.tensor, is_wanted: tl.tensor) -> tl.tensor:
    return tl.load(indices.data + entry.to(tl.int64) * indices.step, is_wanted, 0).to(tl.int64)


@triton.jit
def _locate(rows: _Rows, block: tl.tensor, cfg: tl.constexpr) -> tuple:
    """Return where a block's rows lie: in the tensor, whether they exist, and in which sequence and place, if any."""
    row = block * cfg.rows + tl.arange(0, cfg.rows)
    exists, heads, tokens = row < rows.total, tl.maximum(rows.heads, 1), tl.maximum(rows.tokens, 1)
    batch, token, head = row // heads // tokens, row // heads % tokens, row % heads
    if len(rows.offsets) > 0:  # By bisection, the last sequence that starts at or before the token.
        sequence = tl.zeros([cfg.rows], tl.int32)
        for step in range(rows.search_steps):
            further = sequence + (1 << (rows.search_steps - 1 - step))
            is_listed = further <= rows.sequences
            sequence = tl.where(is_listed & (_load_index(rows.offsets, further, is_listed) <= token), further, sequence)
        place = token - _load_index(rows.offsets, sequence, exists)
    else:
        sequence, place = batch, token.to(tl.int64)
    return (batch, token, head), exists, sequence, place, exists & (sequence < rows.sequences) & (place >= 0)


@triton.jit
def _check_offsets(rows: _Rows, block: tl.tensor) -> None:
    if len(rows.offsets) > 0:
        entry = block.to(tl.int64) * _ENTRIES + tl.arange(0, _ENTRIES)
        exists = entry <= rows.sequences
        offset, before = (
            _load_index(rows.offsets, entry, exists),
            _load_index(rows.offsets, entry - 1, exists & (entry > 0)),
        )
        is_right = (offset >= before) & (offset <= tl.where(entry > 0, rows.tokens, 0))
        tl.device_assert(is_right, "offsets must rise from 0 to at most the number of tokens")


@triton.jit
def _starts(tensor: Operand, at: tl.tuple, cfg: tl.constexpr) -> tuple:
    """Return the `[rows, 1]` addresses of some rows, and the stride of their channels."""
    strides = tensor.strides
    offsets = at[0].to(tl.int64) * strides.batch + at[1].to(tl.int64) * strides.z + at[2].to(tl.int64) * strides.head
    return tensor.data + (offsets * cfg.unit)[:, None], strides.dim


@triton.jit
def _channels(starts: tl.tuple, channels: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    return starts[0] + (channels if cfg.unit > 1 else channels * starts[1])


@triton.jit
def _copy_channels(
    source: tl.tuple,
    target: tl.tuple,
    is_moved: tl.tensor,
    FIRST: tl.constexpr,
    END: tl.constexpr,
    WIDTH: tl.constexpr,
    cfg: tl.constexpr,
) -> None:
    if FIRST < END:
        channels = FIRST + tl.arange(0, WIDTH)[None, :]
        mask = is_moved[:, None] & (channels < END)
        tl.store(_channels(target, channels, cfg), tl.load(_channels(source, channels, cfg), mask), mask)


@triton.jit
def _rotate_pairs(
    source: tl.tuple,
    target: tl.tuple,
    is_moved: tl.tensor,
    tables: _Tables,
    tokens: tl.tuple,
    cfg: tl.constexpr,
) -> None:
    """Move the rotary channels. `tokens` holds the rows' sequences, their places, and which of them are rotated."""
    sequence, position, is_rotated = tokens
    if len(tables.positions) > 0:
        position += _load_index(tables.positions, sequence, is_rotated)
    is_listed = (position >= 0) & (position < tables.length)
    tl.device_assert(is_listed | ~is_rotated, "positions must be from 0 to below the rotary tables' length")
    pairs, at = tl.arange(0, cfg.pair_width)[None, :], (sequence * 0, position, sequence * 0)
    is_read = (is_rotated & is_listed)[:, None] & (pairs < cfg.pairs)
    cos = tl.load(_channels(_starts(tables.cos, at, cfg), pairs, cfg), is_read, 0.0).to(tl.float32)
    sin = tl.load(_channels(_starts(tables.sin, at, cfg), pairs, cfg), is_read, 0.0).to(tl.float32) * tables.sign
    if cfg.interleaved:
        channels = tl.arange(0, 2 * cfg.pair_width)[None, :]
        mask = is_moved[:, None] & (channels < 2 * cfg.pairs)
        both = tl.load(_channels(source, channels, cfg), mask).to(tl.float32)
        x, y = tl.split(tl.reshape(both, [cfg.rows, cfg.pair_width, 2]))
    else:
        mask = is_moved[:, None] & (pairs < cfg.pairs)
        x = tl.load(_channels(source, pairs, cfg), mask).to(tl.float32)
        y = tl.load(_channels(source, pairs + cfg.pairs, cfg), mask).to(tl.float32)
    x, y = tl.where(is_read, x * cos - y * sin, x), tl.where(is_read, x * sin + y * cos, y)
    if cfg.in_place:  # Another thread may have yet to read what this one overwrites.
        tl.debug_barrier()
    if cfg.interleaved:
        tl.store(_channels(target, channels, cfg), tl.reshape(tl.join(x, y), [cfg.rows, 2 * cfg.pair_width]), mask)
    else:
        tl.store(_channels(target, pairs, cfg), x, mask)
        tl.store(_channels(target, pairs + cfg.pairs, cfg), y, mask)


@triton.jit
def rotate_kernel(rows: _Rows, out: Operand, tables: _Tables, cfg: tl.constexpr) -> None:
    _check_offsets(rows, tl.program_id(0))
    at, exists, sequence, place, is_inside = _locate(rows, tl.program_id(0), cfg)
    source, target = _starts(rows.source, at, cfg), _starts(out, at, cfg)
    _rotate_pairs(source, target, exists, tables, (sequence, place, is_inside), cfg)
    if not cfg.in_place:
        _copy_channels(source, target, exists, 2 * cfg.pairs, cfg.dim, cfg.rest_width, cfg)


@triton.jit
def _store_new_tokens(cache: _Cache, new: tl.tuple, rotary: tl.tuple, block: tl.tensor, cfg: tl.constexpr) -> None:
    at, _exists, sequence, place, is_inside = _locate(new[0], block, cfg)
    length = _load_index(cache.lengths, sequence, is_inside)
    is_stored = is_inside & (length >= 0) & (place < cache.room - length)
    page, slot = sequence.to(tl.int64), tl.where(is_stored, length + place, 0).to(tl.int32)
    if len(cache.table) > 0:
        entries = (
            cache.table.data
            + page * cache.table.step
            + (slot // cache.page_size).to(tl.int64) * cache.table.column_step
        )
        page, slot = tl.load(entries, is_stored, 0).to(tl.int64), slot % cache.page_size
        is_known = (page >= 0) & (page < cache.pages)
        tl.device_assert(is_known | ~is_stored, "page_table: entries in use must be pages of the cache")
        is_stored = is_stored & is_known
    to = page, slot, at[2]
    source, target = _starts(new[0].source, at, cfg), _starts(cache.key_cache, to, cfg)
    if len(rotary) > 0:
        _rotate_pairs(source, target, is_stored, rotary[0], (sequence, place, is_stored), cfg)
    _copy_channels(source, target, is_stored, 2 * cfg.pairs, cfg.dim, cfg.rest_width, cfg)
    _copy_channels(
        _starts(new[1], at, cfg), _starts(cache.value_cache, to, cfg), is_stored, 0, cfg.value_dim, cfg.value_width, cfg
    )


@triton.jit
def _rotate_queries(cache: _Cache, rotary: tl.tuple, block: tl.tensor, cfg: tl.constexpr) -> None:
    tables, rows, out = rotary
    at, exists, sequence, place, is_inside = _locate(rows, block, cfg)
    is_rotated = is_inside & (_load_index(cache.lengths, sequence, is_inside) >= 0)
    source, target = _starts(rows.source, at, cfg), _starts(out, at, cfg)
    _rotate_pairs(source, target, exists, tables, (sequence, place * tables.advance, is_rotated), cfg)
    _copy_channels(source, target, exists, 2 * cfg.pairs, cfg.dim, cfg.rest_width, cfg)


@triton.jit
def _store_totals(cache: _Cache, keys: _Rows, totals: tl.tensor, block: tl.tensor) -> None:
    sequence = block * _ENTRIES + tl.arange(0, _ENTRIES)
    exists = sequence < keys.sequences
    _check_offsets(keys, block)
    if len(keys.offsets) > 0:
        count = _load_index(keys.offsets, sequence + 1, exists) - _load_index(keys.offsets, sequence, exists)
    else:
        count = keys.tokens
    length = _load_index(cache.lengths, sequence, exists)
    is_busy = exists & (length >= 0)
    tl.device_assert((length <= cache.room - count) | ~is_busy, "the new tokens must fit into the cache")
    tl.store(totals + sequence, tl.where(is_busy, length + count, 0).to(tl.int32), exists)


@triton.jit
def append_kernel(
    cache: _Cache,
    new: tl.tuple,
    rotary: tl.tuple,
    totals: tl.tensor,
    key_programs: tl.tensor,
    query_programs: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """The first programs store keys and values, the next rotate queries, and the last write the new lengths.

    `new` holds the keys' rows and the values. `rotary` is empty, or holds the tables, the queries and their target.
    """
    block = tl.program_id(0)
    if block < key_programs:
        _store_new_tokens(cache, new, rotary, block, cfg)
    elif block >= key_programs + query_programs:
        _store_totals(cache, new[0], totals, block - key_programs - query_programs)
    elif len(rotary) > 0:
        _rotate_queries(cache, rotary, block - key_programs, cfg)


_rotate, _append = Kernel(rotate_kernel), Kernel(append_kernel)
