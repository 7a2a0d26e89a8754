"""What the warps of the backward kernel share."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.band_schedule import enter_tile
from ..common.bwd_preprocess import DS_SUM, Statistics
from ..common.device_tables import BlockSchedule
from ..common.operands import Operand
from ..common.softmax import Scale
from ..common.splits import enter_split
from .pipelines import Pipeline, barriers, boxes_for, make_pipeline


class Tensors(NamedTuple):
    """One thing for each tensor."""

    row_qk: gl.base_value
    row_dov: gl.base_value
    qk_input: gl.base_value
    dov_input: gl.base_value
    qk_grad: gl.base_value
    dov_grad: gl.base_value
    column_grad: gl.base_value


class Memory(NamedTuple):
    """Shared memory. What a pass does not use stands for another field."""

    rows: Pipeline
    """One stage, whose buffers are the warpgroups' `qk_inputs` and then their `dov_inputs`."""
    qk_inputs: Pipeline
    dov_inputs: Pipeline
    """Where a step needs them to its end, they are released with the `qk_inputs`."""
    stats: gl.shared_memory_descriptor
    """The statistics but the last, which travel with the `qk_inputs`."""
    out: gl.shared_memory_descriptor
    centered: Pipeline
    """One stage: the tile's keys less their mean, for dQ. They lie in `out` until the gradients leave."""
    ds: Pipeline
    """Two stages for each warpgroup. A stage is empty again once both have filled the other stage, which each
    does after reading this one. dK leaves through them."""
    partial_dqs: Pipeline
    """A stage per warpgroup. Where room is tight, they take turns in one buffer."""


class Program(NamedTuple):
    descriptors: Tensors
    placements: Tensors
    memory: Memory
    queue: Pipeline
    schedule: BlockSchedule
    stats: Statistics
    ds_sums: Operand
    """Of the `Accumulators`, if the pass measures them."""
    group: gl.tensor
    copies: gl.tuple
    """How many copies each head of the rows has, and how many splits each copy. The gradients have a head for each."""
    scale: Scale
    score_mod: gl.tuple
    extras: gl.tuple
    stream: gl.tuple
    """An `Extras` and a `Stream`, each empty if the pass has none."""


@gluon.jit
def allocate(descriptors: Tensors, cfg: gl.constexpr) -> Memory:
    rows = Pipeline(boxes_for(descriptors.row_qk, cfg.row_buffers), barriers(1, 1), barriers(1, cfg.warpgroups))
    qk_inputs = make_pipeline(
        boxes_for(descriptors.qk_input, cfg.qk_stages), 2 if cfg.rows_are_keys else 1, cfg.warpgroups
    )
    empty = qk_inputs.empty if cfg.dov_grad else barriers(cfg.dov_stages, cfg.warpgroups)
    dov_inputs = Pipeline(boxes_for(descriptors.dov_input, cfg.dov_stages), barriers(cfg.dov_stages, 1), empty)
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    stats = gl.allocate_shared_memory(gl.float32, [DS_SUM * cfg.qk_stages, cfg.columns], FLAT)
    out = rows.buffers if cfg.out_over_rows else boxes_for(descriptors.qk_grad, cfg.warpgroups)
    if cfg.column_grad:
        halves = gl.allocate_shared_memory(out.dtype, [4, 64, cfg.columns], gl.NVMMASharedLayout(128, 16))
        partial_dqs = Pipeline(
            boxes_for(descriptors.column_grad, 1 if cfg.is_tight else 2), barriers(2, 1), barriers(2, 1)
        )
        done, filled = barriers(1, 2), barriers(2, 2)
        centered, ds = Pipeline(out, done, done), Pipeline(halves, filled, filled)
    else:
        centered, ds, partial_dqs = rows, rows, rows
    return Memory(rows, qk_inputs, dov_inputs, stats, out, centered, ds, partial_dqs)


@gluon.jit
def partial_dq_buffer(memory: Memory, ME: gl.constexpr) -> gl.shared_memory_descriptor:
    return memory.partial_dqs.buffers.index(ME % memory.partial_dqs.buffers.shape[0])


@gluon.jit
def enter(program: Program, tile: gl.tensor, sequence: gl.tensor, head: gl.tensor, cfg: gl.constexpr) -> tuple:
    """Return a work item's schedule, its batch entry, and the head that it is a split of."""
    schedule, batch = enter_tile(program.schedule, tile, sequence, cfg)
    schedule, head = enter_split(schedule, head, program.copies[1], cfg)
    return schedule, batch, head


@gluon.jit
def has_steps(schedule: BlockSchedule, cfg: gl.constexpr) -> gl.tensor:
    """Whether the tile that `enter` gave goes through the pipelines. If not, its gradients are 0."""
    return schedule.band.top < schedule.band.rows_end if cfg.skips_padding else True


@gluon.jit
def with_schedule(program: Program, schedule: BlockSchedule) -> Program:
    descriptors, places, memory, queue, _whole, stats, sums, group, copies, scale, score_mod, extras, stream = program
    return Program(
        descriptors, places, memory, queue, schedule, stats, sums, group, copies, scale, score_mod, extras, stream
    )
