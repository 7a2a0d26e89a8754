"""The three kernels that choose an `Adaptive`'s blocks.

`means` reads queries and keys once, `products` multiplies their blocks' means, and `choose` takes each row's highest.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...._runtime import Buffer, Kernel, planned
from ...patterns.geometry import Triple
from ...planning import choice as numbers
from ...planning.choice import BlockChoice, Blocking
from ...planning.problem import Hardware, width_of
from .block_schedule import dot3, is_inside, opaque
from .functions import has_ptx
from .operands import Bits, Operand, operand

_EMPTY, _SHARED = tl.constexpr(numbers.EMPTY), tl.constexpr(numbers.SHARED)
_LARGEST, _SHARE_UNIT = tl.constexpr(numbers.LARGEST_PRODUCT), tl.constexpr(2.0**-numbers.SHARE_BITS)
_HEAVIEST = tl.constexpr(2.0**numbers.WEIGHT_BITS)
_LOWEST, _HIGHEST = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)
_VECTOR = 8  # Elements, which are 16 bytes or more.
_ELEMENTS_AT_ONCE = 16384  # Of a program of `means`: 16 loads of each thread are in flight.
_PARTS = tl.constexpr(8)  # Tokens that threads load side by side, whose sums meet only at the end.
_TILE, _DEPTH = tl.constexpr(64), tl.constexpr(32)  # Of a product.


class Side(NamedTuple):
    """The queries or the keys, and what `means` finds for their blocks."""

    vectors: Operand
    sequences: Buffer | tuple[()]
    """`[batch, tokens]`: each token's sequence, or `EMPTY` for padding."""
    tokens: Triple
    counts: Triple
    heads: int
    means: Buffer
    """`[batch, heads, blocks, dim]`, with the dim padded to whole programs."""
    facts: Buffer
    """`[batch, blocks, 2]`: a block's owner, and its number of tokens."""


@dataclass(frozen=True)
class _Means:
    dtypes: tuple[torch.dtype, torch.dtype]
    query_block: Triple
    key_block: Triple
    dim: int
    unit: int
    has_sequences: bool
    ptx: bool

    @property
    def width(self) -> int:
        """The channels of one program."""
        return min(width_of(self.dim, _DEPTH.value), 128)

    @property
    def pieces(self) -> int:
        return -(-self.dim // self.width)

    @property
    def rows(self) -> int:
        """The tokens that are loaded at a time."""
        size = max(math.prod(self.query_block), math.prod(self.key_block))
        return min(_ELEMENTS_AT_ONCE // self.width, width_of(size, 16))

    @property
    def aligned(self) -> bool:
        return self.unit > 1

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": 4, "num_stages": 1}


@dataclass(frozen=True)
class _Products:
    dim: int
    precision: str
    aligned: bool = True

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": 4, "num_stages": 2}


@dataclass(frozen=True)
class _Choose:
    width: int
    by_mass: bool
    aligned: bool = True

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": max(self.width // 1024, 1), "num_stages": 1}


@triton.jit
def _pool(side: Side, program: tl.tensor, BLOCK: tl.constexpr, cfg: tl.constexpr) -> None:
    """Store some channels of a block's mean. Heads go fastest, since they are usually adjacent in memory."""
    blocks, strides = side.counts[0] * side.counts[1] * side.counts[2], side.vectors.strides
    piece, head = program % cfg.pieces, program // cfg.pieces % side.heads
    batch_block = program // cfg.pieces // side.heads
    batch, block = (batch_block // blocks).to(tl.int64), batch_block % blocks
    layer = block // side.counts[2]
    origin = layer // side.counts[1] * BLOCK[0], layer % side.counts[1] * BLOCK[1], block % side.counts[2] * BLOCK[2]
    channels = piece * cfg.width + tl.arange(0, cfg.width)
    start = side.vectors.data + (batch * strides.batch + head * strides.head) * cfg.unit
    start += channels if cfg.aligned else channels * strides.dim
    sums, size, first, last = (
        tl.zeros([_PARTS, cfg.width], tl.float32),
        0 * block,
        0 * block + _HIGHEST,
        0 * block + _EMPTY,
    )
    for done in range(0, BLOCK[0] * BLOCK[1] * BLOCK[2], cfg.rows):
        within = opaque(done + tl.arange(0, cfg.rows), cfg.ptx)
        offsets = within // (BLOCK[1] * BLOCK[2]), within // BLOCK[2] % BLOCK[1], within % BLOCK[2]
        is_real = is_inside(origin, offsets, side.tokens) & (offsets[0] < BLOCK[0])
        place = origin[0] + offsets[0], origin[1] + offsets[1], origin[2] + offsets[2]
        if cfg.has_sequences:
            token = ((batch * side.tokens[0] + place[0]) * side.tokens[1] + place[1]) * side.tokens[2] + place[2]
            ids = tl.load(side.sequences + token, is_real, _EMPTY)
            is_real = ids != _EMPTY
            first, last = tl.minimum(first, tl.min(tl.where(is_real, ids, _HIGHEST))), tl.maximum(last, tl.max(ids))
            size += tl.sum(is_real.to(tl.int32))
        at = start[None, :] + (dot3(place, (strides.x, strides.y, strides.z)) * cfg.unit)[:, None]
        vectors = tl.load(at, is_real[:, None] & (channels < cfg.dim)[None, :], 0.0).to(tl.float32)
        sums += tl.sum(vectors.reshape([cfg.rows // _PARTS, _PARTS, cfg.width]), 0)
    if not cfg.has_sequences:
        size, last = size + 1, 0 * block
        for axis in tl.static_range(3):
            size *= tl.minimum(side.tokens[axis] - origin[axis], BLOCK[axis])
    row = (batch * side.heads + head) * blocks + block
    tl.store(
        side.means + row * (cfg.pieces * cfg.width) + channels, tl.sum(sums, 0) / tl.maximum(size, 1).to(tl.float32)
    )
    if (head == 0) & (piece == 0):
        facts = side.facts + 2 * batch_block.to(tl.int64)
        tl.store(facts, tl.where(first >= last, last, _SHARED))
        tl.store(facts + 1, size)


@triton.jit
def means_kernel(queries: Side, keys: Side, query_programs: tl.tensor, cfg: tl.constexpr) -> None:
    if tl.program_id(0) < query_programs:
        _pool(queries, tl.program_id(0), cfg.query_block, cfg)
    else:
        _pool(keys, tl.program_id(0) - query_programs, cfg.key_block, cfg)


@triton.jit
def products_kernel(
    queries: tl.tensor, keys: tl.tensor, products: tl.tensor, shape: tl.tuple, group: tl.tensor, cfg: tl.constexpr
) -> None:
    """Multiply one tile of the means. `shape` is the numbers of query blocks and of key blocks."""
    down, across = tl.cdiv(shape[0], _TILE), tl.cdiv(shape[1], _TILE)
    plane = (tl.program_id(0) // across // down).to(tl.int64)
    rows = tl.program_id(0) // across % down * _TILE + tl.arange(0, _TILE)
    columns = tl.program_id(0) % across * _TILE + tl.arange(0, _TILE)
    left = queries + (plane * shape[0] + tl.minimum(rows, shape[0] - 1))[:, None] * cfg.dim
    right = keys + (plane // group * shape[1] + tl.minimum(columns, shape[1] - 1))[:, None] * cfg.dim
    sums = tl.zeros([_TILE, _TILE], tl.float32)
    for start in range(0, cfg.dim, _DEPTH):
        channels = start + tl.arange(0, _DEPTH)[None, :]
        sums = tl.dot(tl.load(left + channels), tl.load(right + channels).T, sums, input_precision=cfg.precision)
    at = products + (plane * shape[0] + rows)[:, None] * shape[1] + columns[None, :]
    tl.store(at, sums, (rows < shape[0])[:, None] & (columns < shape[1])[None, :])


@triton.jit
def _as_ordered(values: tl.tensor) -> tl.tensor:
    """Return int32 numbers in the order of these floats. Both zeros give 0."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, 0 - (bits & _HIGHEST), bits)


@triton.jit
def choose_kernel(
    products: tl.tensor,
    facts: tl.tuple,
    layout: tl.tensor,
    shape: tl.tuple,
    share: Bits,
    scale: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """Write one row of the layout. `shape` is its heads, rows and columns.

    Nothing is sorted. The lowest product that is taken is found bit by bit, from the weight of those at or above it.
    """
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, cfg.width)
    batch, exists = row // shape[1] // shape[0], columns < shape[2]
    own = tl.load(facts[0] + 2 * (batch * shape[1] + row % shape[1]))
    key_facts = facts[1] + 2 * (batch * shape[2] + columns)
    other, values = tl.load(key_facts, exists, _EMPTY), tl.load(products + row * shape[2] + columns, exists, 0.0)
    values = tl.where(tl.abs(values) <= _LARGEST, tl.where(scale < 0, -values, values), _LARGEST)
    is_candidate = (other == own) & (own >= 0)
    values = tl.where(is_candidate, values, -2 * _LARGEST)
    ranks, weights = _as_ordered(values), is_candidate.to(tl.int32)
    if cfg.by_mass:
        each = tl.exp((values - tl.max(values)) * tl.abs(scale)) * _HEAVIEST
        weights = each.to(tl.int64) * tl.load(key_facts + 1, is_candidate, 0)
    wanted = tl.sum(weights).to(tl.float64) * (tl.cast(share.value, tl.float64) * _SHARE_UNIT)
    needed = tl.maximum(tl.ceil(wanted), 1).to(weights.dtype)
    least = tl.where(tl.sum(tl.where(ranks >= 0, weights, 0)) >= needed, 0, _LOWEST)
    bit = tl.full([], 1 << 30, tl.int32)
    for _ in range(31):
        least += tl.where(tl.sum(tl.where(ranks >= least + bit, weights, 0)) >= needed, bit, 0)
        bit >>= 1
    tied = tl.where(ranks == least, weights, 0)
    before = tl.sum(tl.where(ranks > least, weights, 0)) + tl.cumsum(tied, 0) - tied
    is_taken = is_candidate & ((ranks > least) | ((ranks == least) & (before < needed)))
    is_taken |= (own == _SHARED) | (other == _SHARED)
    tl.store(layout + row * shape[2] + columns, is_taken.to(tl.uint8), exists)


_means, _products, _choose = Kernel(means_kernel), Kernel(products_kernel), Kernel(choose_kernel)


def _side(vectors: Operand, sequences: Sequence[Buffer], blocking: Blocking, config: _Means) -> Side:
    data, heads = vectors.data, vectors.data.shape[-2]
    means = data.new_empty((len(data), heads, blocking.blocks, config.pieces * config.width), torch.float32)
    facts = data.new_empty((len(data), blocking.blocks, 2), torch.int32)
    ids = sequences[0] if sequences else ()
    return Side(vectors.in_units(config.unit), ids, blocking.tokens, blocking.counts, heads, means, facts)


@planned
def choose(choice: BlockChoice, query: Buffer, key: Buffer, sequences: Sequence[Buffer]) -> Buffer:
    """Return the layout. `sequences` is empty, or has each side's `[batch, tokens]` sequence numbers."""
    planner, (batch, *_, heads, dim), blockings = query.planner, query.shape, choice[:2]
    operands = operand(query, choice.queries.tokens), operand(key, choice.keys.tokens)
    unit = _VECTOR if all(each.is_aligned and math.gcd(*each.strides[:-1]) % _VECTOR == 0 for each in operands) else 1
    blocks, ptx = (choice.queries.block, choice.keys.block), has_ptx(Hardware.of(planner.device))
    config = _Means((query.dtype, key.dtype), *blocks, dim, unit, bool(sequences), ptx)
    queries, keys = (_side(operands[n], sequences[n : n + 1], blockings[n], config) for n in range(2))
    programs = [side.means.numel() // config.width for side in (queries, keys)]
    planner.launch(_means, sum(programs), config, queries, keys, programs[0])

    shape = choice.queries.blocks, choice.keys.blocks
    products, layout = (planner.empty((batch, heads, *shape), dtype) for dtype in (torch.float32, torch.bool))
    tiles = batch * heads * math.prod(-(-size // _TILE.value) for size in shape)
    multiplying = _Products(keys.means.shape[-1], "tf32x3" if ptx else "ieee")
    planner.launch(_products, tiles, multiplying, queries.means, keys.means, products, shape, heads // keys.heads)

    choosing = _Choose(width_of(shape[1], 256), choice.by_mass)
    arguments = products, (queries.facts, keys.facts), layout.view(torch.uint8), (heads, *shape), Bits(choice.share)
    planner.launch(_choose, batch * heads * shape[0], choosing, *arguments, choice.scale)
    return layout
