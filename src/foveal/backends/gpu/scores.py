"""The score stage on the device. These functions inline into Triton and Gluon kernels alike.

`B` is a blueprint with the fields of `Staged`, and `stage` a `Stage`.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from .. import dropout
from .softmax import LOG2_E
from .stage import Kind
from .walk import dot3, opaque

_NOTHING = tl.constexpr(-math.inf)
_BY_QUERY, _BY_KEY, _TABLE = (tl.constexpr(int(kind)) for kind in (Kind.BY_QUERY, Kind.BY_KEY, Kind.TABLE))
_BLOCKS = tl.constexpr(int(Kind.BLOCKS))
_FIRST, _SECOND, _SPREAD = (tl.constexpr(word % 2**32) for word in (dropout.FIRST, dropout.SECOND, dropout.SPREAD))


class Pairs(NamedTuple):
    """Which pairs a box holds. Numbers and places broadcast to its shape; padding repeats the last token."""

    batch: tl.tensor
    head: tl.tensor
    """The query's."""
    query: tl.tensor
    key: tl.tensor
    """Token numbers. Extra tokens follow the keys, and their padding follows them."""
    keys_along: tl.tuple
    """The origin and offsets of the keys on the last axis, whose sum is an undilated sequence's unclamped numbers."""
    query_place: tl.tensor
    key_place: tl.tensor
    """Their difference is the pair's distance from the centre of a relative bias's table."""


@triton.jit
def _numbered(
    stage: tl.tuple,
    walk: tl.tuple,
    residue: tl.tuple,
    box: tl.tuple,
    extent: tl.tuple,
    steps: tl.tuple,
    B: tl.constexpr,
) -> tuple:
    origin, offsets = box
    x = tl.minimum(origin[0] + opaque(offsets[0], B.ptx), extent[0] - 1)
    y = tl.minimum(origin[1] + opaque(offsets[1], B.ptx), extent[1] - 1)
    z = tl.minimum(origin[2] + opaque(offsets[2], B.ptx), extent[2] - 1)
    if B.listed:
        z = tl.maximum(z, 0)
    spaced = (steps[0] * walk.dilation[0], steps[1] * walk.dilation[1], steps[2] * walk.dilation[2])
    number = dot3((x, y, z), spaced) + dot3(residue, steps)
    if B.listed:
        x, y, z = x // stage.table_dilation[0], y // stage.table_dilation[1], z // stage.table_dilation[2]
    return number, dot3((x, y, z), stage.table_steps)


@triton.jit
def pairs_of(
    stage: tl.tuple,
    walk: tl.tuple,
    slab: tl.tuple,
    rows: tl.tuple,
    columns: tl.tuple,
    B: tl.constexpr,
    ROWS_ARE_KEYS: tl.constexpr,
    EXTRA_COLUMNS: tl.constexpr,
) -> tuple:
    """`rows` and `columns` are each a box's origin and offsets. `slab` has the query's head."""
    batch, head, residue = slab
    if len(B.biases) > 0 or (B.dropout or (B.extra_rows or EXTRA_COLUMNS)):
        if ROWS_ARE_KEYS:
            query, query_place = _numbered(stage, walk, residue, columns, walk.columns, stage.query_steps, B)
            key, key_place = _numbered(stage, walk, residue, rows, walk.rows, stage.key_steps, B)
            if B.extra_rows:
                key = stage.keys + rows[0][2] + rows[1][2]
            pairs = Pairs(
                batch,
                head,
                query[None, :],
                key[:, None],
                (rows[0][2], rows[1][2][:, None]),
                query_place[None, :],
                key_place[:, None],
            )
        else:
            query, query_place = _numbered(stage, walk, residue, rows, walk.rows, stage.query_steps, B)
            key, key_place = _numbered(stage, walk, residue, columns, walk.columns, stage.key_steps, B)
            if EXTRA_COLUMNS:
                key = stage.keys + columns[0][2] + columns[1][2]
            pairs = Pairs(
                batch,
                head,
                query[:, None],
                key[None, :],
                (columns[0][2], columns[1][2][None, :]),
                query_place[:, None],
                key_place[None, :],
            )
    else:
        pairs = ()
    return pairs


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """To a few units of float32's last place: a series near 0, where the quotient would cancel."""
    square = x * x
    series = tl.fma(tl.fma(tl.fma(square, 62 / 2835, -17 / 315), square, 2 / 15), square, -1 / 3)
    decay = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    quotient = (1.0 - decay) / (1.0 + decay)
    return tl.where(square < 0.08, tl.fma(series * square, x, x), tl.where(x < 0, -quotient, quotient))


@triton.jit
def cap(products: tl.tensor, stage: tl.tuple, B: tl.constexpr) -> tl.tensor:
    """With a softcap, the products' tanh. The kernel's `Scale` is then that of the cap."""
    if B.capped:
        products *= stage.squeeze
        if B.rough:
            products = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [products], tl.float32, True, 1)
        else:
            products = _tanh(products)
    return products


@triton.jit
def through_cap(grads: tl.tensor, capped: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """From gradients of logits to those of products, short of `product_scale`."""
    if B.capped:
        grads *= tl.fma(capped, capped * -1.0, 1.0)
    return grads


@triton.jit
def product_scale(stage: tl.tuple, scale: tl.tuple, B: tl.constexpr) -> tl.tensor:
    return stage.scale if B.capped else scale.factor


@triton.jit
def distances(bias: tl.tuple, pairs: Pairs, B: tl.constexpr) -> tl.tensor:
    if B.listed:
        strides = bias.shift.strides
        shift = tl.load(bias.shift.data + (pairs.batch * strides.batch + pairs.query * strides.query))
    else:
        shift = bias.shift
    return tl.abs(pairs.query + shift - pairs.key).to(tl.float32)


@triton.jit
def along_keys(start: tl.tensor, query_stride: tl.tensor, stage: tl.tuple, pairs: Pairs, B: tl.constexpr) -> tuple:
    """Pointers into a tensor that has `B.pair_unit`, written so that the compiler sees it, and which keys exist."""
    UNIT: tl.constexpr = B.pair_unit
    keys = pairs.keys_along[0] // UNIT * UNIT + pairs.keys_along[1]
    return start + pairs.query * (query_stride // UNIT * UNIT) + keys, keys < stage.keys // UNIT * UNIT


@triton.jit
def _scattered(at: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """Each thread loads what it needs. Triton would choose a layout of its own, and go through shared memory."""
    ELEMENT: tl.constexpr = at.dtype.element_ty
    if B.ptx and ELEMENT.primitive_bitwidth == 32:
        values = tl.inline_asm_elementwise("ld.global.nc.f32 $0, [$1];", "=f,l", [at], tl.float32, True, 1)
    elif B.ptx and ELEMENT.primitive_bitwidth == 16:
        bits = tl.inline_asm_elementwise("ld.global.nc.u16 $0, [$1];", "=r,l", [at], tl.int32, True, 1)
        values = bits.to(tl.int16).to(ELEMENT, bitcast=True)
    else:
        values = tl.load(at)
    return values.to(tl.float32)


@triton.jit
def in_blocks(bias: tl.tuple, pairs: Pairs, B: tl.constexpr) -> tuple:
    """Where the pairs lie among a compressed bias's values, and which have a block. The others lie in the first."""
    strides, blocks = bias.strides, bias.shift
    slots = bias.data + (pairs.batch * strides.batch + pairs.head * strides.head)
    slots = slots + (pairs.query >> blocks.bits) * strides.query + (pairs.key >> blocks.bits)
    if B.ptx:  # As in `_scattered`.
        place = tl.inline_asm_elementwise("ld.global.nc.s32 $0, [$1];", "=r,l", [slots], tl.int32, True, 1)
    else:
        place = tl.load(slots)
    present, last = (place >= 0) & (place < blocks.length), (1 << blocks.bits) - 1
    within = ((pairs.query & last) << blocks.bits) + (pairs.key & last)
    return tl.where(present, place, 0).to(tl.int64) * (1 << 2 * blocks.bits) + within, present


@triton.jit
def _bias(stage: tl.tuple, pairs: Pairs, B: tl.constexpr, WHICH: tl.constexpr) -> tl.tensor:
    KIND: tl.constexpr = B.biases[WHICH]
    bias = stage.biases[WHICH]
    at = bias.data + (pairs.batch * bias.strides.batch + pairs.head * bias.strides.head)
    if KIND == _BY_QUERY + _BY_KEY and B.pair_unit >= B.least_pair_unit:
        if B.pair_unit > 1:
            at = tl.multiple_of(at, 16)
        pointers, exists = along_keys(at, bias.strides.query, stage, pairs, B)
        values = tl.load(pointers, exists, 0.0).to(tl.float32)
    elif KIND == _BY_QUERY + _BY_KEY:
        values = _scattered(at + pairs.query * bias.strides.query + pairs.key * bias.strides.key, B)
    elif KIND < _TABLE:
        if _BY_QUERY & KIND:
            at += pairs.query * bias.strides.query
        if _BY_KEY & KIND:
            at += pairs.key * bias.strides.key
        values = tl.load(at).to(tl.float32)
    elif KIND == _TABLE:
        # A hidden pair may lie outside the table, and reads its last entry.
        entry = (pairs.key_place + stage.table_size // 2 - pairs.query_place).to(tl.uint32)
        values = _scattered(at + tl.minimum(entry, (stage.table_size - 1).to(tl.uint32)).to(tl.int32), B)
    elif KIND == _BLOCKS:
        offsets, present = in_blocks(bias, pairs, B)
        values = tl.where(present, _scattered(bias.shift.data + offsets, B), 0.0)
    else:
        values = distances(bias, pairs, B) * (tl.load(at) * -1.0)
    return values


@triton.jit
def sum_biases(stage: tl.tuple, pairs: Pairs, loaded: tl.tensor, B: tl.constexpr, LOADED: tl.constexpr) -> tl.tensor:
    """There must be a bias. The caller has `loaded` the one numbered `LOADED`, unless that is negative."""
    total = loaded if LOADED == 0 else _bias(stage, pairs, B, 0)
    for which in tl.static_range(1, len(B.biases)):
        total = total + (loaded if which == LOADED else _bias(stage, pairs, B, which))
    return total


@triton.jit
def hide_extras(scores: tl.tensor, stage: tl.tuple, pairs: Pairs, B: tl.constexpr) -> tl.tensor:
    """For a box whose keys are extra tokens."""
    extra = pairs.key - stage.keys
    visible = extra < stage.extras
    if B.extra_mask:
        visible = tl.load(stage.extra_mask + pairs.batch.to(tl.int64) * stage.extras + extra, visible, 0) != 0
    return tl.where(visible, scores, _NOTHING)


@triton.jit
def sink_of(stage: tl.tuple, head: tl.tensor) -> tl.tensor:
    return tl.load(stage.sink + head)


@triton.jit
def _mix(words: tl.tensor) -> tl.tensor:
    words = (words ^ words >> 16) * _FIRST
    words = (words ^ words >> 13) * _SECOND
    return words ^ words >> 16


@triton.jit
def kept(stage: tl.tuple, pairs: Pairs) -> tl.tensor:
    """The hash of `backends.dropout`."""
    first, second = tl.load(stage.seed).to(tl.uint32), tl.load(stage.seed + 1).to(tl.uint32)
    slab = _mix((pairs.batch * stage.heads + pairs.head).to(tl.uint32) + first)
    row = _mix(_mix(pairs.query.to(tl.uint32) ^ slab) + second)
    words = (row ^ _mix(pairs.key.to(tl.uint32) * _SPREAD + _mix(slab + second))) * _FIRST
    return ((words ^ words >> 16) * _SECOND).to(tl.int32) >= stage.threshold


@triton.jit
def boosted(values: tl.tensor, stage: tl.tuple, B: tl.constexpr) -> tl.tensor:
    """Makes up for the weights that were dropped."""
    if B.dropout:
        values *= stage.boost
    return values
