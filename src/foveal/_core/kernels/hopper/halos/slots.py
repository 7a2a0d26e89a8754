"""The computing warps' work in the unfused operations.

A query sees at most eight neighbours in a line of 16 keys, which all differ modulo 8. So a line of its pairs is
*folded* to eight columns, which halves the loads and stores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import tma

from ...common.block_schedule import box_offsets
from ...common.slots import first_slot, moved, slot_offsets
from ..pipelines import release
from .lines import PRODUCT, Own, await_batch_head, held_rows, line_of, own_lines, products, tile_offsets
from .state import LINE, QK_INPUT, ROW_QK, STRIP, Program, Work, end_batch_head, next_batch_head, work_of

_FOR_STORES = gl.constexpr(gl.BlockedLayout([16, 1], [1, 32], [4, 1], [1, 0]))
"""A warp stores four folded lines of one query at a time."""


@gluon.jit
def _halves(line: gl.tensor) -> tuple:
    low, high = gl.split(line.reshape([line.shape[0], 2, LINE // 2]).permute((0, 2, 1)))
    return gl.convert_layout(low, PRODUCT, assert_trivial=True), gl.convert_layout(high, PRODUCT, assert_trivial=True)


@gluon.jit
def _side_by_side(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    return gl.join(left, right).permute((0, 2, 1)).reshape([left.shape[0], 2 * left.shape[1]])


@gluon.jit
def _is_high(own: Own) -> gl.tensor:
    """Return which columns of a folded line stand for one in its second half."""
    seen = own.seen[0]
    for at in gl.static_range(1, len(own.seen)):
        seen |= own.seen[at]
    return _halves(seen)[1]


@gluon.jit
def _folded(line: gl.tensor, is_high: gl.tensor) -> gl.tensor:
    low, high = _halves(line)
    return gl.where(is_high, high, low)


@gluon.jit
def _offsets(program: Program, work: Work, line: gl.tensor, cfg: gl.constexpr) -> gl.tensor:
    """Return how far the slots of a line's pairs lie from the tile's first."""
    x, y, z = box_offsets(gl.arange(0, LINE, gl.SliceLayout(0, PRODUCT)), STRIP)
    rows, columns = (work.origin, tile_offsets()), (work.corner, (x, y + line, z))
    queries, keys = slot_offsets(program.by_part[0], program.schedule, rows, columns, cfg, True)
    return queries[:, None] + keys[None, :]


@gluon.jit
def _places(program: Program, work: Work, own: Own, is_high: gl.tensor, cfg: gl.constexpr) -> tuple:
    """Return the offsets of a warp's folded lines, with -1 for a hidden pair."""
    places: gl.tuple = ()
    for at in gl.static_range(cfg.most_lines):
        places = places + (_folded(gl.where(own.seen[at], _offsets(program, work, own.first + at, cfg), -1), is_high),)
    return places


@gluon.jit
def _first_slot(program: Program, work: Work, batch: gl.tensor, head: gl.tensor) -> gl.tensor:
    return first_slot(program.by_part[0], program.schedule, (batch, head, work.residue), work.origin)


@gluon.jit
def _by_query(lines: gl.tuple) -> tuple:
    """Lay folded lines out for their stores. The last group is filled up with -1."""
    groups: gl.tuple = ()
    filled = lines + (gl.full(lines[0].shape, -1, lines[0].dtype, PRODUCT),) * 3
    for at in gl.static_range(0, len(lines), 4):
        group = _side_by_side(_side_by_side(filled[at], filled[at + 1]), _side_by_side(filled[at + 2], filled[at + 3]))
        groups = groups + (gl.convert_layout(group, _FOR_STORES),)
    return groups


@gluon.jit
def write_scores(program: Program, cfg: gl.constexpr) -> None:
    work = work_of(program, cfg)
    own = own_lines(program, work, cfg)
    is_high = _is_high(own)
    groups = _by_query(_places(program, work, own, is_high, cfg))
    batch, head = work.first
    for turn in range(work.count):
        stage, first = await_batch_head(program, own, turn, cfg)
        queries = held_rows(program, ROW_QK, stage)
        lines: gl.tuple = ()
        for at in gl.static_range(cfg.most_lines):
            scores = _folded(products(queries, line_of(program, QK_INPUT, first + at, cfg), None), is_high)
            lines = lines + (
                (scores + _folded(own.shifts[at], is_high) if len(cfg.biases) > 0 else scores).to(queries.dtype),
            )
        start, results = _first_slot(program, work, batch, head), _by_query(lines)
        for at in gl.static_range(len(groups)):
            gl.store(moved(start, groups[at], True), results[at], groups[at] >= 0)
        release(program.pipeline, turn)
        batch, head = next_batch_head(program, batch, head)


@gluon.jit
def _load(start: gl.tensor, places: gl.tuple) -> tuple:
    lines: gl.tuple = ()
    for at in gl.static_range(len(places)):
        lines = lines + (gl.load(moved(start, places[at], True), places[at] >= 0, 0.0),)
    return lines


@gluon.jit
def _unfolded(weights: gl.tensor, is_high: gl.tensor) -> gl.tensor:
    zeros = gl.zeros_like(weights)
    line = _side_by_side(gl.where(is_high, zeros, weights), gl.where(is_high, weights, zeros))
    return gl.convert_layout(line, gl.DotOperandLayout(0, PRODUCT, 2), assert_trivial=True)


@gluon.jit
def apply_weights(program: Program, cfg: gl.constexpr) -> None:
    """Sum the values, whose weights are loaded a batch-head ahead."""
    work = work_of(program, cfg)
    own = own_lines(program, work, cfg)
    is_high = _is_high(own)
    places = _places(program, work, own, is_high, cfg)
    batch, head = work.first
    start = _first_slot(program, work, batch, head)
    weights = _load(start, places)
    for turn in range(work.count):
        next_batch, next_head = next_batch_head(program, batch, head)
        start = _first_slot(program, work, next_batch, next_head) if turn + 1 < work.count else start
        coming = _load(start, places)
        first, sums = await_batch_head(program, own, turn, cfg)[1], gl.zeros([64, cfg.width], gl.float32, PRODUCT)
        for at in gl.static_range(cfg.most_lines):
            values = line_of(program, QK_INPUT, first + at, cfg).load(gl.DotOperandLayout(1, PRODUCT, 2))
            sums = mma_v2(_unfolded(weights[at], is_high), values, sums)
        end_batch_head((sums,), program, work, turn, (batch, head), False)
        batch, head, weights = next_batch, next_head, coming
    tma.store_wait(0)
