"""The backward kernel's warps that move memory: the loader, and a writer for each warpgroup's shares."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
)

from ..gpu.statistics import DS_SUM, load_statistics
from ..gpu.walk import (
    box_offsets,
    class_offset,
    member_runs,
    run_length,
    run_origin,
    tile_origin,
    tile_residue,
    tile_runs,
)
from .backward_state import Program, share_buffer
from .names import tma_add, tma_load
from .rings import (
    fetch,
    publish,
    release,
    slot_of,
    stepped,
    wait_free,
    wait_full,
)
from .schedule import announce, draw, receive
from .staging import Where, fetch_bias, fetch_extras


@gluon.jit
def _column_heads(program: Program, head: gl.tensor, B: gl.constexpr) -> tuple:
    """The range of heads that the rows of `head` meet."""
    if B.rows_are_keys:
        first, count = head * program.group, program.group
    else:
        first, count = head // program.group, 1
    return first, first + count


@gluon.jit
def _load_rows(program: Program, turn: gl.tensor, slab: gl.tuple, origin: gl.tuple, B: gl.constexpr) -> None:
    descriptors, placements, rows = program.descriptors, program.placements, program.memory.rows
    full = rows.full.index(0)
    wait_free(rows, turn)
    mbarrier.expect(full, B.row_buffers * descriptors.row_scorer.block_type.nbytes)
    for side in gl.static_range(2 if B.scorer_grad else 1):
        at = class_offset(placements[side], slab[0], slab[1] // program.copies, slab[2])
        for me in gl.static_range(B.warpgroups):
            x, y, z = stepped(origin, B.row_step, me)
            tma_load(descriptors[side], [at, x, y, z, 0], full, rows.buffers.index(B.warpgroups * side + me))


@gluon.jit
def _load_columns(program: Program, position: gl.tensor, slab: gl.tuple, origin: gl.tuple, B: gl.constexpr) -> None:
    descriptors, placements, memory = program.descriptors, program.placements, program.memory
    if B.rows_are_keys:
        offsets = box_offsets(gl.arange(0, B.columns, gl.BlockedLayout([1], [32], [1], [0])), B.column_box)
        numbers = load_statistics(program.stats, program.walk, slab, origin, offsets, program.walk.columns)
    at = class_offset(placements.scorer, slab[0], slab[1], slab[2])
    fetch(memory.scorers, position, descriptors.scorer, at, origin)
    if B.rows_are_keys:
        slot = slot_of(memory.scorers, position)
        for which in gl.static_range(DS_SUM):
            memory.stats.index(DS_SUM * slot + which).store(numbers[which])
        publish(memory.scorers, position)
    at = class_offset(placements.carrier, slab[0], slab[1], slab[2])
    fetch(memory.carriers, position, descriptors.carrier, at, origin)


@gluon.jit
def load(program: Program, counter: gl.tensor, B: gl.constexpr) -> None:
    walk = program.walk
    turn, position = gl.to_tensor(0), gl.to_tensor(0)
    tile, batch, head = announce(program.queue, turn, walk, gl.program_id(0), B)
    while tile >= 0:
        origin, residue = tile_origin(walk, tile), tile_residue(walk, tile)
        runs = tile_runs(walk, tile)
        _load_rows(program, turn, (batch, head, residue), origin, B)
        first_head, end_head = _column_heads(program, head, B)
        for column_head in range(first_head, end_head):
            first, _first_full, end, _boxes = member_runs(walk, tile, runs, column_head - first_head, B)
            for run in range(first, end):
                x, y, z = run_origin(walk, run)
                for _box in range(run_length(walk, run)):
                    _load_columns(program, position, (batch, column_head, residue), (x, y, z), B)
                    if B.streamed >= 0:
                        slab = (batch, column_head if B.rows_are_keys else head, residue)
                        fetch_bias(program.stream, position, Where(slab, origin, (x, y, z)), B)
                    z += B.column_box[2]
                    position += 1
        if B.extras:
            for start in range(0, program.stage.extras, B.columns):
                fetch_extras(program.memory.scorers, position, program.extras, batch, first_head, start, 0)
                fetch_extras(program.memory.carriers, position, program.extras, batch, first_head, start, 1)
                position += 1
        turn += 1
        tile, batch, head = announce(program.queue, turn, walk, draw(counter, walk), B)


@gluon.jit
def write_shares(program: Program, ME: gl.constexpr, B: gl.constexpr) -> None:
    walk, shares = program.walk, program.memory.shares
    FIRST_DIM: gl.constexpr = ME * (B.width - B.share_width)
    turn, position = gl.to_tensor(0), gl.to_tensor(ME)
    tile, batch, head = receive(program.queue, turn)
    while tile >= 0:
        runs = tile_runs(walk, tile)
        first_head, end_head = _column_heads(program, head, B)
        for column_head in range(first_head, end_head):
            first, _first_full, end, _boxes = member_runs(walk, tile, runs, column_head - first_head, B)
            at = class_offset(program.placements.column_grad, batch, column_head, tile_residue(walk, tile))
            for run in range(first, end):
                x, y, z = stepped(run_origin(walk, run), B.share_step, ME)
                for _box in range(run_length(walk, run)):
                    wait_full(shares, position)
                    tma_add(program.descriptors.column_grad, [at, x, y, z, FIRST_DIM], share_buffer(program.memory, ME))
                    tma.store_wait(0)
                    release(shares, position)
                    z += B.column_box[2]
                    position += 2
        turn += 1
        tile, batch, head = receive(program.queue, turn)
