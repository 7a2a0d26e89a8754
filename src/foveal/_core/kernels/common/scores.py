"""The score mod on the device. These functions inline into Triton and Gluon kernels alike.

`cfg` is a config with the fields of `ScoreModConfig`, and `score_mod` a `ScoreMod`.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from .. import dropout
from .block_schedule import dot3, opaque
from .score_mod import Kind
from .softmax import LOG2_E

_NEG_INF = tl.constexpr(-math.inf)
_BY_QUERY, _BY_KEY, _TABLE = (tl.constexpr(int(kind)) for kind in (Kind.BY_QUERY, Kind.BY_KEY, Kind.TABLE))
_BLOCKS = tl.constexpr(int(Kind.BLOCKS))
_FAILED = tl.constexpr(0x7FC0F0EA)  # A NaN that no arithmetic gives.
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
    band: tl.tuple
    """The schedule's."""


@triton.jit
def _numbered(
    score_mod: tl.tuple,
    schedule: tl.tuple,
    batch_head: tl.tuple,
    box: tl.tuple,
    extent: tl.tuple,
    cfg: tl.constexpr,
    IS_KEY: tl.constexpr,
) -> tuple:
    origin, offsets = box
    steps, residue = score_mod.key_steps if IS_KEY else score_mod.query_steps, batch_head[2]
    if len(score_mod.originals) > 0:  # A realigned box holds a run of the tokens that there were before.
        original = score_mod.originals[IS_KEY]
        first = original.numbers + batch_head[0].to(tl.int64) * original.stride + tl.minimum(origin[2], extent[2] - 1)
        origin = origin[0], origin[1], tl.load(first)
        extent = extent[0], extent[1], original.shape[0] * original.shape[1] * original.shape[2]
    x = tl.minimum(origin[0] + opaque(offsets[0], cfg.ptx), extent[0] - 1)
    y = tl.minimum(origin[1] + opaque(offsets[1], cfg.ptx), extent[1] - 1)
    z = tl.minimum(origin[2] + opaque(offsets[2], cfg.ptx), extent[2] - 1)
    if cfg.has_rule:
        z = tl.maximum(z, 0)
    spaced = (steps[0] * schedule.dilation[0], steps[1] * schedule.dilation[1], steps[2] * schedule.dilation[2])
    number = dot3((x, y, z), spaced) + dot3(residue, steps)
    if cfg.has_rule:
        x, y, z = x // score_mod.table_dilation[0], y // score_mod.table_dilation[1], z // score_mod.table_dilation[2]
    return number, dot3((x, y, z), score_mod.table_steps)


@triton.jit
def pairs_of(
    score_mod: tl.tuple,
    schedule: tl.tuple,
    batch_head: tl.tuple,
    rows: tl.tuple,
    columns: tl.tuple,
    cfg: tl.constexpr,
    ROWS_ARE_KEYS: tl.constexpr,
    EXTRA_COLUMNS: tl.constexpr,
) -> tuple:
    """Return the indices of a box's pairs.

    `rows` and `columns` are each a box's origin and offsets. `batch_head` has the query's head.
    """
    batch, head, _residue = batch_head
    if cfg.is_biased or (cfg.dropout or (cfg.extra_rows or EXTRA_COLUMNS)):
        if ROWS_ARE_KEYS:
            query, query_place = _numbered(score_mod, schedule, batch_head, columns, schedule.columns, cfg, 0)
            key, key_place = _numbered(score_mod, schedule, batch_head, rows, schedule.rows, cfg, 1)
            if cfg.extra_rows:
                key = score_mod.keys + rows[0][2] + rows[1][2]
            pairs = Pairs(
                batch,
                head,
                query[None, :],
                key[:, None],
                (rows[0][2], rows[1][2][:, None]),
                query_place[None, :],
                key_place[:, None],
                schedule.band,
            )
        else:
            query, query_place = _numbered(score_mod, schedule, batch_head, rows, schedule.rows, cfg, 0)
            key, key_place = _numbered(score_mod, schedule, batch_head, columns, schedule.columns, cfg, 1)
            if EXTRA_COLUMNS:
                key = score_mod.keys + columns[0][2] + columns[1][2]
            pairs = Pairs(
                batch,
                head,
                query[:, None],
                key[None, :],
                (columns[0][2], columns[1][2][None, :]),
                query_place[:, None],
                key_place[None, :],
                schedule.band,
            )
    else:
        pairs = ()
    return pairs


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Return tanh to a few units of float32's last place, by a series near 0, where the quotient would cancel."""
    square = x * x
    series = tl.fma(tl.fma(tl.fma(square, 62 / 2835, -17 / 315), square, 2 / 15), square, -1 / 3)
    decay = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    quotient = (1.0 - decay) / (1.0 + decay)
    return tl.where(square < 0.08, tl.fma(series * square, x, x), tl.where(x < 0, -quotient, quotient))


@triton.jit
def cap(products: tl.tensor, score_mod: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    """Return the products, or with a softcap their tanh. The kernel's `Scale` is then that of the cap."""
    if cfg.capped:
        products *= score_mod.squeeze
        if cfg.rough:
            products = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [products], tl.float32, True, 1)
        else:
            products = _tanh(products)
    return products


@triton.jit
def through_cap(grads: tl.tensor, capped: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Turn gradients of logits into those of products, short of `product_scale`."""
    if cfg.capped:
        grads *= tl.fma(capped, capped * -1.0, 1.0)
    return grads


@triton.jit
def product_scale(score_mod: tl.tuple, scale: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    return score_mod.scale if cfg.capped else scale.factor


@triton.jit
def distances(bias: tl.tuple, pairs: Pairs, cfg: tl.constexpr) -> tl.tensor:
    if cfg.aligns_slopes:
        shift = tl.where(bias.shift != 0, pairs.band.shifts[1], pairs.band.shifts[0]) * (-1 if cfg.rows_are_keys else 1)
    elif cfg.has_rule:
        strides = bias.shift.strides
        shift = tl.load(bias.shift.data + (pairs.batch * strides.batch + pairs.query * strides.query))
    else:
        shift = bias.shift
    return tl.abs(pairs.query + shift - pairs.key).to(tl.float32)


@triton.jit
def along_keys(
    start: tl.tensor, query_stride: tl.tensor, score_mod: tl.tuple, pairs: Pairs, cfg: tl.constexpr
) -> tuple:
    """Return pointers into a tensor that has `cfg.pair_unit`, so that the compiler sees it, and which keys exist."""
    UNIT: tl.constexpr = cfg.pair_unit
    keys = pairs.keys_along[0] // UNIT * UNIT + pairs.keys_along[1]
    return start + pairs.query * (query_stride // UNIT * UNIT) + keys, keys < score_mod.keys // UNIT * UNIT


@triton.jit
def _scattered(at: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Have each thread load what it needs. Triton would choose a layout of its own, and go through shared memory."""
    ELEMENT: tl.constexpr = at.dtype.element_ty
    if cfg.ptx and ELEMENT.primitive_bitwidth == 32:
        values = tl.inline_asm_elementwise("ld.global.nc.f32 $0, [$1];", "=f,l", [at], tl.float32, True, 1)
    elif cfg.ptx and ELEMENT.primitive_bitwidth == 16:
        bits = tl.inline_asm_elementwise("ld.global.nc.u16 $0, [$1];", "=r,l", [at], tl.int32, True, 1)
        values = bits.to(tl.int16).to(ELEMENT, bitcast=True)
    else:
        values = tl.load(at)
    return values.to(tl.float32)


@triton.jit
def in_blocks(bias: tl.tuple, pairs: Pairs, cfg: tl.constexpr) -> tuple:
    """Return where the pairs lie among a compressed bias's values, and which have a block.

    The others lie in the first block.
    """
    strides, blocks = bias.strides, bias.shift
    slots = bias.data + (pairs.batch * strides.batch + pairs.head * strides.head)
    slots = slots + (pairs.query >> blocks.bits) * strides.query + (pairs.key >> blocks.bits)
    if cfg.ptx:  # As in `_scattered`.
        place = tl.inline_asm_elementwise("ld.global.nc.s32 $0, [$1];", "=r,l", [slots], tl.int32, True, 1)
    else:
        place = tl.load(slots)
    present, last = (place >= 0) & (place < blocks.length), (1 << blocks.bits) - 1
    within = ((pairs.query & last) << blocks.bits) + (pairs.key & last)
    return tl.where(present, place, 0).to(tl.int64) * (1 << 2 * blocks.bits) + within, present


@triton.jit
def _bias(score_mod: tl.tuple, pairs: Pairs, cfg: tl.constexpr, WHICH: tl.constexpr) -> tl.tensor:
    KIND: tl.constexpr = cfg.biases[WHICH]
    bias = score_mod.biases[WHICH]
    at = bias.data + (pairs.batch * bias.strides.batch + pairs.head * bias.strides.head)
    if KIND == _BY_QUERY + _BY_KEY and cfg.pair_unit >= cfg.least_pair_unit:
        if cfg.pair_unit > 1:
            at = tl.multiple_of(at, 16)
        pointers, exists = along_keys(at, bias.strides.query, score_mod, pairs, cfg)
        values = tl.load(pointers, exists, 0.0).to(tl.float32)
    elif KIND == _BY_QUERY + _BY_KEY:
        values = _scattered(at + pairs.query * bias.strides.query + pairs.key * bias.strides.key, cfg)
    elif KIND < _TABLE:
        if _BY_QUERY & KIND:
            at += pairs.query * bias.strides.query
        if _BY_KEY & KIND:
            at += pairs.key * bias.strides.key
        values = tl.load(at).to(tl.float32)
    elif KIND == _TABLE:
        # A hidden pair may lie outside the table, and reads its last entry.
        entry = (pairs.key_place + score_mod.table_size // 2 - pairs.query_place).to(tl.uint32)
        values = _scattered(at + tl.minimum(entry, (score_mod.table_size - 1).to(tl.uint32)).to(tl.int32), cfg)
    elif KIND == _BLOCKS:
        offsets, present = in_blocks(bias, pairs, cfg)
        values = tl.where(present, _scattered(bias.shift.data + offsets, cfg), 0.0)
    else:
        values = distances(bias, pairs, cfg) * (tl.load(at) * -1.0)
    return values


@triton.jit
def sum_biases(
    score_mod: tl.tuple, pairs: Pairs, loaded: tl.tensor, cfg: tl.constexpr, LOADED: tl.constexpr
) -> tl.tensor:
    """Add up the biases, of which there must be one.

    The caller has `loaded` the one numbered `LOADED`, unless that is negative.
    """
    total = loaded if LOADED == 0 else _bias(score_mod, pairs, cfg, 0)
    for which in tl.static_range(1, len(cfg.biases)):
        total = total + (loaded if which == LOADED else _bias(score_mod, pairs, cfg, which))
    return total


@triton.jit
def column_values(score_mod: tl.tuple, pairs: Pairs, cfg: tl.constexpr) -> tuple:
    """Return the costly parts of the user's function that depend on a box's columns alone."""
    return cfg.function.of_columns(score_mod.function, pairs.batch, pairs.head, pairs.query, pairs.key)[0]


@triton.jit
def modify(
    scores: tl.tensor, score_mod: tl.tuple, pairs: Pairs, columns: tl.tuple, cfg: tl.constexpr, MARKS: tl.constexpr
) -> tuple:
    """Apply the user's function, given its `column_values`. Return the scores, and a tuple with any slope but 1.

    If it `MARKS`, a pair with a bad index or divisor gets a NaN for `report_failures`, which a mask may yet replace.
    """
    results, slope, fails = cfg.function.modify(
        scores, score_mod.function, pairs.batch, pairs.head, pairs.query, pairs.key, columns
    )
    result = tl.broadcast(results[0], scores)[0]
    if MARKS and cfg.may_fail:
        result = tl.where(fails[0], _FAILED, result.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    return result, slope


@triton.jit
def report_failures(scores: tl.tensor, score_mod: tl.tuple, is_real: tl.tensor) -> None:
    """Note whether masked scores still hold a mark of `modify`, in a row that `is_real`."""
    marked = tl.max((scores.to(tl.int32, bitcast=True) == _FAILED).to(tl.int32), 1)
    tl.store(score_mod.function.is_valid + 0 * marked, 0, is_real & (marked != 0))


@triton.jit
def through_slope(weights: tl.tensor, slope: tl.tuple) -> tl.tensor:
    """Multiply by the slope that `modify` gave. That of a hidden pair may be NaN."""
    if len(slope) > 0:
        weights = tl.where(weights == 0.0, 0.0, weights * slope[0])
    return weights


@triton.jit
def hide_extras(scores: tl.tensor, score_mod: tl.tuple, pairs: Pairs, cfg: tl.constexpr) -> tl.tensor:
    """Apply `extra_mask` and the end of the extra tokens to a box whose keys are such tokens."""
    extra = pairs.key - score_mod.keys
    visible = extra < score_mod.extras
    if cfg.extra_mask:
        visible = tl.load(score_mod.extra_mask + pairs.batch.to(tl.int64) * score_mod.extras + extra, visible, 0) != 0
    return tl.where(visible, scores, _NEG_INF)


@triton.jit
def sink_of(score_mod: tl.tuple, head: tl.tensor) -> tl.tensor:
    return tl.load(score_mod.sink + head)


@triton.jit
def _mix(words: tl.tensor) -> tl.tensor:
    words = (words ^ words >> 16) * _FIRST
    words = (words ^ words >> 13) * _SECOND
    return words ^ words >> 16


@triton.jit
def token_words(score_mod: tl.tuple, pairs: Pairs) -> tuple:
    """Return the words of the queries and of the keys, in the hash of `kernels.dropout`."""
    first, second = tl.load(score_mod.seed).to(tl.uint32), tl.load(score_mod.seed + 1).to(tl.uint32)
    batch_head = _mix((pairs.batch * score_mod.heads + pairs.head).to(tl.uint32) + first)
    of_queries = _mix(_mix(pairs.query.to(tl.uint32) ^ batch_head) + second)
    return of_queries, _mix(pairs.key.to(tl.uint32) * _SPREAD + _mix(batch_head + second))


@triton.jit
def are_kept(score_mod: tl.tuple, words: tl.tuple) -> tl.tensor:
    mixed = (words[0] ^ words[1]) * _FIRST
    return ((mixed ^ mixed >> 16) * _SECOND).to(tl.int32) >= score_mod.threshold


@triton.jit
def kept(score_mod: tl.tuple, pairs: Pairs) -> tl.tensor:
    """Return which pairs dropout keeps."""
    return are_kept(score_mod, token_words(score_mod, pairs))


@triton.jit
def boosted(values: tl.tensor, score_mod: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    """Scale values up for the weights that dropout removed."""
    if cfg.dropout:
        values *= score_mod.boost
    return values
