"""The forward kernel's warps that load. One takes tiles and loads their queries, and the other loads keys and values.

Taking a tile and fetching its queries lasts as long as a few boxes do. So the second warp signals the first when a
tile is *ending*. Any earlier, a program that has just begun a long tile would hold one that others could take.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..common.band_schedule import enter_tile, rows_read
from ..common.block_schedule import class_offset, run_length, run_origin, tile_origin, tile_residue, tile_runs
from ..common.splits import enter_split
from .descriptors import box_coordinates
from .forward_steps import Four, Program
from .paged_boxes import Paged, locate_box, start_copying, table_row
from .pipelines import fetch, start_loading, stepped, wait_empty
from .score_mod import Where, fetch_bias, fetch_extras
from .tile_scheduler import announce, next_work_tile, receive

LEAD = gl.constexpr(4)  # The boxes that are still to be loaded when a tile is ending.


@gluon.jit
def enter(whole: Program, work: gl.tuple, cfg: gl.constexpr) -> tuple:
    """Return a work item's schedule, its batch entry, and its first head."""
    schedule, batch = enter_tile(whole.schedule, work[0], work[1], cfg)
    schedule, head = enter_split(schedule, work[2], whole.outputs.splits if cfg.is_split else 1, cfg)
    return schedule, batch, head * cfg.packed_heads


@gluon.jit
def schedule_tiles(
    program: Program, ending: gl.shared_memory_descriptor, counter: gl.tensor, cfg: gl.constexpr
) -> None:
    """Run the warp that takes tiles, announces them, and loads their queries."""
    queue, whole, turn = program.queue, program.schedule, gl.to_tensor(0)
    work = announce(queue, turn, whole, gl.program_id(0), counter, cfg)
    while work[0] >= 0:
        schedule, batch, head = enter(program, work, cfg)
        origin, residue = tile_origin(schedule, work[0], cfg), tile_residue(schedule, work[0], cfg)
        batch_head = class_offset(program.placements.query, batch, head, residue)
        for me in gl.static_range(cfg.warpgroups):
            rows = box_coordinates(stepped(origin, cfg.row_step, me), rows_read(schedule, cfg)[2], cfg)
            fetch(program.pipelines.query, turn * cfg.warpgroups + me, program.descriptors.query, batch_head, rows)
        mbarrier.wait(ending, turn & 1)
        turn += 1
        work = announce(queue, turn, whole, next_work_tile(counter, whole), counter, cfg)


@gluon.jit
def _wait_for_room(pipelines: Four, position: gl.tensor, cfg: gl.constexpr) -> None:
    """Wait for a stage of values, having waited for the keys'.

    Where one barrier can free both, a box's values go with the next box's keys.
    """
    if not cfg.frees_together:
        wait_empty(pipelines.value, position)
    elif cfg.value_stages <= cfg.stages:
        wait_empty(pipelines.key, position + (cfg.stages + 1 - cfg.value_stages))


@gluon.jit
def load_keys(
    program: Program, ending: gl.shared_memory_descriptor, group: gl.tensor, paged: Paged, cfg: gl.constexpr
) -> None:
    """Run the warp that loads each box of keys and values, or the two that copy them from pages."""
    descriptors, placements, pipelines, queue, _whole, _outputs, _vectors, _scale, score_mod, extras, stream = program
    turn, position = gl.to_tensor(0), gl.to_tensor(0)
    if cfg.is_paged:
        exchange = gl.allocate_shared_memory(gl.int64, [cfg.columns], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    work = receive(queue, turn)
    while work[0] >= 0:
        schedule, batch, head = enter(program, work, cfg)
        origin, residue = tile_origin(schedule, work[0], cfg), tile_residue(schedule, work[0], cfg)
        first, _first_full, end, boxes = tile_runs(schedule, work[0], cfg)
        key_batch_head = class_offset(placements.key, batch, head // group, residue)
        value_batch_head = class_offset(placements.value, batch, head // group, residue)
        row = table_row(program.schedule, work[1], cfg) if cfg.is_paged else ()
        signal_at = position + gl.maximum(boxes - LEAD, 0)
        for run in range(first, end):
            x, y, z = run_origin(schedule, run, cfg)
            for _box in range(run_length(schedule, run, cfg)):
                mbarrier.arrive(ending, pred=position == signal_at)
                if cfg.is_paged:
                    tokens = locate_box(paged.pages, row, z, schedule.columns[2], cfg)
                    wait_empty(pipelines.key, position)
                    start_copying(pipelines.key, position, paged.pools[0], head // group, tokens, exchange)
                else:
                    columns = box_coordinates((x, y, z), schedule.columns[2], cfg)
                    fetch(pipelines.key, position, descriptors.key, key_batch_head, columns)
                if cfg.streamed >= 0:
                    fetch_bias(stream, position, Where((batch, head, residue), origin, (x, y, z)), cfg)
                _wait_for_room(pipelines, position, cfg)
                if cfg.is_paged:
                    start_copying(pipelines.value, position, paged.pools[1], head // group, tokens, exchange)
                else:
                    start_loading(pipelines.value, position, descriptors.value, value_batch_head, columns)
                z += cfg.column_box[2]
                position += 1
        if cfg.extras:
            for start in range(0, score_mod.extras, cfg.columns):
                fetch_extras(pipelines.key, position, extras, batch, head // group, start, 0)
                fetch_extras(pipelines.value, position, extras, batch, head // group, start, 1)
                position += 1
        turn += 1
        work = receive(queue, turn)
