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

_BY_QUERY = gl.constexpr(gl.BlockedLayout([16, 1], [1, 32], [4, 1], [1, 0]))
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
def _offsets(program: Program, work: Work, line: gl.tensor, cfg: gl.constexpr) -> tuple:
    """Return what the queries and the keys add to the address of a line's slots, shaped to broadcast."""
    x, y, z = box_offsets(gl.arange(0, LINE, gl.SliceLayout(0, PRODUCT)), STRIP)
    rows, columns = (work.origin, tile_offsets()), (work.corner, (x, y + line, z))
    queries, keys = slot_offsets(program.by_part[0], program.schedule, rows, columns, cfg, True)
    return (queries[None, :], keys[:, None]) if cfg.rows_are_keys else (queries[:, None], keys[None, :])


@gluon.jit
def _first_slot(program: Program, work: Work, batch: gl.tensor, head: gl.tensor, cfg: gl.constexpr) -> gl.tensor:
    origin = work.corner if cfg.rows_are_keys else work.origin
    return first_slot(program.by_part[0], program.schedule, (batch, head, work.residue), origin)


@gluon.jit
def _by_query(lines: gl.tuple) -> tuple:
    """Lay folded lines out for their stores. The last group is filled up with -1."""
    groups: gl.tuple = ()
    filled = lines + (gl.full(lines[0].shape, -1, lines[0].dtype, PRODUCT),) * 3
    for at in gl.static_range(0, len(lines), 4):
        group = _side_by_side(_side_by_side(filled[at], filled[at + 1]), _side_by_side(filled[at + 2], filled[at + 3]))
        groups = groups + (gl.convert_layout(group, _BY_QUERY),)
    return groups


@gluon.jit
def write_scores(program: Program, cfg: gl.constexpr) -> None:
    work = work_of(program, cfg)
    own = own_lines(program, work, cfg)
    places: gl.tuple = ()
    biases: gl.tuple = ()
    is_high = _is_high(own)
    for at in gl.static_range(cfg.most_lines):
        of_queries, of_keys = _offsets(program, work, own.first + at, cfg)
        places = places + (_folded(gl.where(own.seen[at], of_queries + of_keys, -1), is_high),)
        biases = biases + (_folded(own.shifts[at], is_high),)
    groups = _by_query(places)
    batch, head = work.first
    for turn in range(work.count):
        stage, first = await_batch_head(program, own, turn, cfg)
        queries = held_rows(program, ROW_QK, stage)
        lines: gl.tuple = ()
        for at in gl.static_range(cfg.most_lines):
            scores = _folded(products(queries, line_of(program, QK_INPUT, first + at, cfg), None), is_high)
            lines = lines + ((scores + biases[at] if len(cfg.biases) > 0 else scores).to(queries.dtype),)
        start, results = _first_slot(program, work, batch, head, cfg), _by_query(lines)
        for at in gl.static_range(len(groups)):
            gl.store(moved(start, groups[at], True), results[at], groups[at] >= 0)
        release(program.pipeline, turn)
        batch, head = next_batch_head(program, batch, head)


@gluon.jit
def _places(program: Program, work: Work, own: Own, is_high: gl.tensor, cfg: gl.constexpr) -> tuple:
    """Return for each line two offsets, whose sum finds its slots, and which of those count.

    Keys near an edge are seen by more than eight queries of a line, so their lines are not folded.
    """
    places: gl.tuple = ()
    for at in gl.static_range(cfg.most_lines):
        of_queries, of_keys = _offsets(program, work, own.first + at, cfg)
        if cfg.rows_are_keys:
            places = places + ((of_keys, of_queries, own.seen[at]),)
        else:
            places = places + ((0, _folded(of_queries + of_keys, is_high), _folded(own.seen[at], is_high)),)
    return places


@gluon.jit
def _load(start: gl.tensor, place: gl.tuple) -> gl.tensor:
    return gl.load(moved(start + place[0], place[1], True), place[2], 0.0)


@gluon.jit
def _load_usual(start: gl.tensor, places: gl.tuple, cfg: gl.constexpr) -> tuple:
    lines: gl.tuple = ()
    for at in gl.static_range(cfg.usual_lines):
        lines = lines + (_load(start, places[at]),)
    return lines


@gluon.jit
def _add_line(
    sums: gl.tensor, weights: gl.tensor, is_high: gl.tensor, program: Program, line: gl.tensor, cfg: gl.constexpr
) -> gl.tensor:
    if not cfg.rows_are_keys:
        zeros = gl.zeros_like(weights)
        weights = _side_by_side(gl.where(is_high, zeros, weights), gl.where(is_high, weights, zeros))
    operand = gl.convert_layout(weights, gl.DotOperandLayout(0, PRODUCT, 2), assert_trivial=True)
    return mma_v2(operand, line_of(program, QK_INPUT, line, cfg).load(gl.DotOperandLayout(1, PRODUCT, 2)), sums)


@gluon.jit
def weigh_columns(program: Program, cfg: gl.constexpr) -> None:
    """Sum the columns, weighted by the slots. Those are loaded a batch-head ahead."""
    work = work_of(program, cfg)
    own = own_lines(program, work, cfg)
    is_high = _is_high(own)
    places = _places(program, work, own, is_high, cfg)
    batch, head = work.first
    start = _first_slot(program, work, batch, head, cfg)
    weights = _load_usual(start, places, cfg)
    for turn in range(work.count):
        next_batch, next_head = next_batch_head(program, batch, head)
        next_start = _first_slot(program, work, next_batch, next_head, cfg) if turn + 1 < work.count else start
        coming = _load_usual(next_start, places, cfg)
        first, sums = await_batch_head(program, own, turn, cfg)[1], gl.zeros([64, cfg.width], gl.float32, PRODUCT)
        for at in gl.static_range(cfg.usual_lines):
            sums = _add_line(sums, weights[at], is_high, program, first + at, cfg)
        for at in gl.static_range(cfg.usual_lines, cfg.most_lines):
            if at < own.count:
                sums = _add_line(sums, _load(start, places[at]), is_high, program, first + at, cfg)
        end_batch_head((sums,), program, work, turn, (batch, head), False)
        batch, head, start, weights = next_batch, next_head, next_start, coming
    tma.store_wait(0)
