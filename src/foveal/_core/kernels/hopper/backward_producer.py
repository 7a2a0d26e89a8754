"""The backward kernel's warps that move memory: the producer, and a writer for each warpgroup's partial dQ."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
)

from ...._runtime.triton_compat import tma_add, tma_load
from ..common.band_schedule import rows_read
from ..common.block_schedule import (
    box_offsets,
    class_offset,
    member_runs,
    run_length,
    run_origin,
    tile_origin,
    tile_residue,
    tile_runs,
)
from ..common.bwd_preprocess import DS_SUM, load_statistics
from ..common.device_tables import BlockSchedule
from .backward_state import Program, enter, has_steps, partial_dq_buffer, with_schedule
from .descriptors import box_coordinates
from .pipelines import fetch, publish, release, stage_of, stepped, wait_empty, wait_full
from .score_mod import Where, fetch_bias, fetch_extras
from .tile_scheduler import announce, next_work_tile, receive


@gluon.jit
def _column_heads(program: Program, schedule: BlockSchedule, head: gl.tensor, cfg: gl.constexpr) -> tuple:
    """Return the range of heads that the rows of `head` meet."""
    if cfg.rows_are_keys:
        first, count = head * program.group, program.group
    else:
        first, count = head // program.group, 1
    return first, first + (count if not cfg.skips_padding else gl.where(has_steps(schedule, cfg), count, 0))


@gluon.jit
def _load_rows(program: Program, turn: gl.tensor, batch_head: gl.tuple, origin: gl.tuple, cfg: gl.constexpr) -> None:
    descriptors, placements, rows = program.descriptors, program.placements, program.memory.rows
    full = rows.full.index(0)
    wait_empty(rows, turn)
    mbarrier.expect(full, cfg.row_buffers * descriptors.row_qk.block_type.nbytes)
    for side in gl.static_range(2 if cfg.qk_grad else 1):
        at = class_offset(placements[side], batch_head[0], batch_head[1] // program.copies[0], batch_head[2])
        for me in gl.static_range(cfg.warpgroups):
            x, y, z = box_coordinates(stepped(origin, cfg.row_step, me), rows_read(program.schedule, cfg)[2], cfg)
            tma_load(descriptors[side], [at, x, y, z, 0], full, rows.buffers.index(cfg.warpgroups * side + me))


@gluon.jit
def _load_columns(
    program: Program, position: gl.tensor, batch_head: gl.tuple, origin: gl.tuple, cfg: gl.constexpr
) -> None:
    descriptors, placements, memory = program.descriptors, program.placements, program.memory
    if cfg.rows_are_keys:
        offsets = box_offsets(gl.arange(0, cfg.columns, gl.BlockedLayout([1], [32], [1], [0])), cfg.column_box)
        numbers = load_statistics(
            program.stats, program.schedule, batch_head, origin, offsets, program.schedule.columns
        )
    box = box_coordinates(origin, program.schedule.columns[2], cfg)
    at = class_offset(placements.qk_input, batch_head[0], batch_head[1], batch_head[2])
    fetch(memory.qk_inputs, position, descriptors.qk_input, at, box)
    if cfg.rows_are_keys:
        stage = stage_of(memory.qk_inputs, position)
        for which in gl.static_range(DS_SUM):
            memory.stats.index(DS_SUM * stage + which).store(numbers[which])
        publish(memory.qk_inputs, position)
    at = class_offset(placements.dov_input, batch_head[0], batch_head[1], batch_head[2])
    fetch(memory.dov_inputs, position, descriptors.dov_input, at, box)


@gluon.jit
def load(whole: Program, counter: gl.tensor, cfg: gl.constexpr) -> None:
    """Run the producer warp: schedule tiles, and load their rows and then each box of columns."""
    turn, summed, position = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    tile, sequence, head = announce(whole.queue, turn, whole.schedule, gl.program_id(0), counter, cfg)
    while tile >= 0:
        schedule, batch, head = enter(whole, tile, sequence, head, cfg)
        program = with_schedule(whole, schedule)
        origin, residue = tile_origin(schedule, tile, cfg), tile_residue(schedule, tile, cfg)
        runs = tile_runs(schedule, tile, cfg)
        if has_steps(schedule, cfg):
            _load_rows(program, summed if cfg.skips_padding else turn, (batch, head, residue), origin, cfg)
            summed += 1
        first_head, end_head = _column_heads(program, schedule, head, cfg)
        for column_head in range(first_head, end_head):
            first, _first_full, end, _boxes = member_runs(schedule, tile, runs, column_head - first_head, cfg)
            for run in range(first, end):
                x, y, z = run_origin(schedule, run, cfg)
                for _box in range(run_length(schedule, run, cfg)):
                    _load_columns(program, position, (batch, column_head, residue), (x, y, z), cfg)
                    if cfg.streamed >= 0:
                        batch_head = (batch, column_head if cfg.rows_are_keys else head, residue)
                        fetch_bias(program.stream, position, Where(batch_head, origin, (x, y, z)), cfg)
                    z += cfg.column_box[2]
                    position += 1
        if cfg.extras:
            for start in range(0, program.score_mod.extras, cfg.columns):
                fetch_extras(program.memory.qk_inputs, position, program.extras, batch, first_head, start, 0)
                fetch_extras(program.memory.dov_inputs, position, program.extras, batch, first_head, start, 1)
                position += 1
        turn += 1
        item = next_work_tile(counter, whole.schedule)
        tile, sequence, head = announce(whole.queue, turn, whole.schedule, item, counter, cfg)


@gluon.jit
def write_partial_dqs(program: Program, ME: gl.constexpr, cfg: gl.constexpr) -> None:
    """Run a writer warp: add each of warpgroup `ME`'s partial dQs to the float32 sum, by a TMA reduction."""
    partial_dqs = program.memory.partial_dqs
    FIRST_DIM: gl.constexpr = ME * (cfg.width - cfg.partial_dq_width)
    turn, position = gl.to_tensor(0), gl.to_tensor(ME)
    tile, sequence, head = receive(program.queue, turn)
    while tile >= 0:
        schedule, batch, head = enter(program, tile, sequence, head, cfg)
        runs = tile_runs(schedule, tile, cfg)
        first_head, end_head = _column_heads(program, schedule, head, cfg)
        for column_head in range(first_head, end_head):
            first, _first_full, end, _boxes = member_runs(schedule, tile, runs, column_head - first_head, cfg)
            at = class_offset(program.placements.column_grad, batch, column_head, tile_residue(schedule, tile, cfg))
            for run in range(first, end):
                origin = stepped(run_origin(schedule, run, cfg), cfg.partial_dq_step, ME)
                x, y, z = box_coordinates(origin, schedule.columns[2], cfg)
                for _box in range(run_length(schedule, run, cfg)):
                    wait_full(partial_dqs, position)
                    tma_add(
                        program.descriptors.column_grad, [at, x, y, z, FIRST_DIM], partial_dq_buffer(program.memory, ME)
                    )
                    tma.store_wait(0)
                    release(partial_dqs, position)
                    z += cfg.column_box[2]
                    position += 2
        turn += 1
        tile, sequence, head = receive(program.queue, turn)
