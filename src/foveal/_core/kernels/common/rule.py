"""A rule on the device: its program, run on the corners of boxes or on every pair.

The program is data, so patterns share kernels. Only the kinds of their grids, `cfg.cells`, are compiled in.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...._runtime import Buffer
from ...._runtime.kernel import may_be_misaligned
from ...patterns.rules import CELL
from ...planning.device_plan import ENDLESS, Lookup, Op, Side
from .operands import PairStrides
from .score_mod import Original

_AND, _SPAN, _GRID = (tl.constexpr(int(op)) for op in (Op.AND, Op.SPAN, Op.GRID))
_CELL, _ENDLESS = tl.constexpr(CELL), tl.constexpr(ENDLESS)


class Table(NamedTuple):
    """Of a grid."""

    data: Buffer
    strides: PairStrides
    query: Lookup
    key: Lookup
    bits: Buffer | tuple[()]
    cells: int


@may_be_misaligned
class Tests(NamedTuple):
    program: Buffer
    instructions: int
    spans: Buffer
    span_batch: int
    tables: tuple[Table, ...]
    queries: Side
    keys: Side
    heads: int
    """Planes per batch entry."""
    originals: tuple[Original, ...] = ()
    """Of the queries and of the keys, if they were realigned."""


@triton.jit
def origin_of(side: Side, box: tl.tensor) -> tuple:
    _, wide, deep = side.counts
    return box // (wide * deep) * side.box[0], box // deep % wide * side.box[1], box % deep * side.box[2]


@triton.jit
def coordinates(side: Side, x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tuple:
    """Return the coordinates that the rule tests. Padding repeats the nearest token."""
    x, y = tl.minimum(x, side.shape[0] - 1), tl.minimum(y, side.shape[1] - 1)
    z = tl.maximum(tl.minimum(z, side.shape[2] - 1), 0)
    return x, y, z, (x * side.shape[1] + y) * side.shape[2] + z


@triton.jit
def _corners(side: Side, box: tl.tensor) -> tuple:
    x, y, z = origin_of(side, box)
    return coordinates(side, x, y, z), coordinates(side, x + side.box[0] - 1, y + side.box[1] - 1, z + side.box[2] - 1)


@triton.jit
def _pick(token: tl.tuple, which: tl.tensor) -> tl.tensor:
    return tl.where(which == 0, token[0], tl.where(which == 1, token[1], tl.where(which == 2, token[2], token[3])))


@triton.jit
def _instruction(tests: Tests, number: tl.tensor) -> tuple:
    at = tests.program + 4 * number
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)


@triton.jit
def _joined(stack: tl.tensor, op: tl.tensor) -> tl.tensor:
    return tl.where(op == _AND, (stack >> 1) & (stack | -2), (stack >> 1) | (stack & 1))


@triton.jit
def _ends(tests: Tests, span: tl.tensor, plane: tl.tensor, query: tl.tuple) -> tuple:
    shape, batch = tests.queries.shape, tl.minimum(plane // tests.heads, tests.span_batch - 1)
    queries = shape[0] * shape[1] * shape[2]
    at = tests.spans + (span.to(tl.int64) * tests.span_batch + batch) * 2 * queries + query[3]
    return tl.load(at), tl.load(at + queries)


@triton.jit
def _plane_of(table: Table, tests: Tests, plane: tl.tensor) -> tl.tensor:
    return table.data + (plane // tests.heads * table.strides.batch + plane % tests.heads * table.strides.head)


@triton.jit
def _in_grids(tests: Tests, plane: tl.tensor, token: tl.tuple, IS_KEY: tl.constexpr) -> tuple:
    """Return the coordinates by which grids know a token. A realigned one goes by those that it had before."""
    if len(tests.originals) > 0:
        original = tests.originals[IS_KEY]
        number = tl.load(original.numbers + (plane // tests.heads).to(tl.int64) * original.stride + token[3])
        _, wide, deep = original.shape
        token = number // (wide * deep), number // deep % wide, number % deep, number
    return token


@triton.jit
def _block(lookup: Lookup, token: tl.tuple) -> tl.tensor:
    """Return a token's block. Every thread does this for many tokens, so it is worth branching round the divisions."""
    block = token[3]
    if lookup.sizes[3] == _ENDLESS:
        block = token[0] // lookup.sizes[0] * lookup.steps[0] + token[1] // lookup.sizes[1] * lookup.steps[1]
        block += token[2] // lookup.sizes[2]
    elif lookup.sizes[3] > 1:
        block = token[3] // lookup.sizes[3]
    return block


@triton.jit
def _touched(lookup: Lookup, first: tl.tuple, last: tl.tuple, number: tl.tensor) -> tl.tensor:
    """Return one of the blocks that boxes with these corners touch. As `number` runs, some come more than once."""
    block = tl.zeros_like(first[0])
    for which in tl.static_range(4):
        size = lookup.sizes[which]
        block += (
            tl.minimum(first[which] // size + number % lookup.reach[which], last[which] // size) * lookup.steps[which]
        )
        number = number // lookup.reach[which]
    return block


@triton.jit
def _judge_grid(table: Table, start: tl.tensor, query: tl.tuple, key: tl.tuple, HAS_CELLS: tl.constexpr) -> tuple:
    some = tl.zeros_like(query[0][0]) + tl.where(table.key.touched == 0, 1, 0)
    every = 1 - some
    for row in range(table.query.touched):
        at = start + _touched(table.query, query[0], query[1], row) * table.strides.query
        for column in range(table.key.touched):
            value = tl.load(at + _touched(table.key, key[0], key[1], column) * table.strides.key)
            some |= (value != 0).to(tl.int32)
            every &= (value == 1 if HAS_CELLS else value != 0).to(tl.int32)
    return some, every


@triton.jit
def judge(tests: Tests, plane: tl.tensor, query_box: tl.tensor, key_box: tl.tensor, cfg: tl.constexpr) -> tuple:
    """Return, for vectors of box numbers, whether a pair of them may hold a visible pair, and surely holds no other."""
    query, key = _corners(tests.queries, query_box), _corners(tests.keys, key_box)
    some, every = tl.zeros_like(key_box), tl.zeros_like(key_box)
    for number in range(tests.instructions):
        op, span, which, dilation = _instruction(tests, number)
        if op < _SPAN:
            some, every = _joined(some, op), _joined(every, op)
        if op == _SPAN:
            least_low, least_high = _ends(tests, span, plane, query[0])
            most_low, most_high = _ends(tests, span, plane, query[1])
            first, last, slack = _pick(key[0], which), _pick(key[1], which), tl.where(dilation > 1, 2 * dilation, 0)
            some = 2 * some + ((least_low - slack <= last) & (first - slack < most_high)).to(tl.int32)
            every = 2 * every + ((most_low <= first) & (last < least_high) & (dilation == 1)).to(tl.int32)
        for grid in tl.static_range(len(cfg.cells)):
            if op == _GRID + grid:
                table = tests.tables[grid]
                rows = _in_grids(tests, plane, query[0], 0), _in_grids(tests, plane, query[1], 0)
                columns = _in_grids(tests, plane, key[0], 1), _in_grids(tests, plane, key[1], 1)
                judged = _judge_grid(table, _plane_of(table, tests, plane), rows, columns, cfg.cells[grid])
                some, every = 2 * some + judged[0], 2 * every + judged[1]
    return some != 0, every != 0


@triton.jit
def _look_up(table: Table, start: tl.tensor, query: tl.tuple, key: tl.tuple, HAS_CELLS: tl.constexpr) -> tl.tensor:
    rows, columns = _block(table.query, query) * table.strides.query, _block(table.key, key) * table.strides.key
    value = tl.load(start + rows[:, None] + columns[None, :])
    if HAS_CELLS:
        cell = tl.maximum(tl.minimum(value, table.cells - 1), 0).to(tl.int64)
        within = (query[3] % _CELL * (_CELL // 8))[:, None] + (key[3] % _CELL // 8)[None, :]
        value = tl.load(table.bits + cell * (_CELL * _CELL // 8) + within).to(tl.int32) >> (key[3] % 8)[None, :] & 1
    return (value != 0).to(tl.int32)


@triton.jit
def evaluate(tests: Tests, plane: tl.tensor, query: tl.tuple, key: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    """Return the mask of tokens with these coordinates, as `[queries, keys]` of 0 and 1."""
    stack = query[0][:, None] * 0 + key[0][None, :] * 0
    for number in range(tests.instructions):
        op, span, which, dilation = _instruction(tests, number)
        if op < _SPAN:
            stack = _joined(stack, op)
        if op == _SPAN:
            low, high = _ends(tests, span, plane, query)
            place = _pick(key, which)
            is_within = (low[:, None] <= place[None, :]) & (place[None, :] < high[:, None])
            stack = 2 * stack + is_within.to(tl.int32)
            if dilation > 1:
                stack &= tl.where((low % dilation)[:, None] == (place % dilation)[None, :], -1, -2)
        for grid in tl.static_range(len(cfg.cells)):
            if op == _GRID + grid:
                table = tests.tables[grid]
                rows, columns = _in_grids(tests, plane, query, 0), _in_grids(tests, plane, key, 1)
                stack = 2 * stack + _look_up(table, _plane_of(table, tests, plane), rows, columns, cfg.cells[grid])
    return stack
