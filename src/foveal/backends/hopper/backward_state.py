"""What the warps of the backward kernel share."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..gpu.operands import Operand
from ..gpu.resident import Walk
from ..gpu.softmax import Scale
from ..gpu.statistics import DS_SUM, Statistics
from .rings import (
    Ring,
    barriers,
    boxes_for,
    make_ring,
)


class Tensors(NamedTuple):
    """One thing for each tensor."""

    row_scorer: gl.base_value
    row_carrier: gl.base_value
    scorer: gl.base_value
    carrier: gl.base_value
    scorer_grad: gl.base_value
    carrier_grad: gl.base_value
    column_grad: gl.base_value


class Memory(NamedTuple):
    """Shared memory. What a pass does not use stands for another field."""

    rows: Ring
    """One slot, whose buffers are the warpgroups' scorers and then their carriers."""
    scorers: Ring
    carriers: Ring
    stats: gl.shared_memory_descriptor
    """The statistics but the last, which travel with the scorers."""
    out: gl.shared_memory_descriptor
    centered: Ring
    """One slot: the tile's keys less their mean, for the shares. They lie in `out` until the gradients leave."""
    score_grads: Ring
    """Two slots of a buffer per warpgroup. A slot is free again once both have filled the other slot, which each
    does after reading this one."""
    shares: Ring
    """A slot per warpgroup. Where room is tight, they take turns in one buffer."""


class Program(NamedTuple):
    descriptors: Tensors
    placements: Tensors
    memory: Memory
    queue: Ring
    walk: Walk
    stats: Statistics
    ds_sums: Operand
    """Of the `Accumulators`, if the pass measures them."""
    group: gl.tensor
    copies: gl.tensor
    """How many heads of the rows' gradients each head of the rows has."""
    scale: Scale
    stage: gl.tuple
    extras: gl.tuple
    stream: gl.tuple
    """An `Extras` and a `Stream`, each empty if the pass has none."""


@gluon.jit
def allocate(descriptors: Tensors, B: gl.constexpr) -> Memory:
    rows = Ring(boxes_for(descriptors.row_scorer, B.row_buffers), barriers(1, 1), barriers(1, B.warpgroups))
    scorers = make_ring(boxes_for(descriptors.scorer, B.scorer_stages), 2 if B.rows_are_keys else 1, B.warpgroups)
    carriers = make_ring(boxes_for(descriptors.carrier, B.carrier_stages), 1, B.warpgroups)
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    stats = gl.allocate_shared_memory(gl.float32, [DS_SUM * B.scorer_stages, B.columns], FLAT)
    out = rows.buffers if B.out_over_rows else boxes_for(descriptors.scorer_grad, B.warpgroups)
    if B.column_grad:
        filled = barriers(2, 2)
        halves = gl.allocate_shared_memory(out.dtype, [4, 64, B.columns], gl.NVMMASharedLayout(128, 16))
        shares = Ring(boxes_for(descriptors.column_grad, 1 if B.is_tight else 2), barriers(2, 1), barriers(2, 1))
        done = barriers(1, 2)
        centered, score_grads = Ring(out, done, done), Ring(halves, filled, filled)
    else:
        centered, score_grads, shares = rows, rows, rows
    return Memory(rows, scorers, carriers, stats, out, centered, score_grads, shares)


@gluon.jit
def share_buffer(memory: Memory, ME: gl.constexpr) -> gl.shared_memory_descriptor:
    return memory.shares.buffers.index(ME % memory.shares.buffers.shape[0])
