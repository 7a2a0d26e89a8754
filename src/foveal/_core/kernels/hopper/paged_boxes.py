"""Loading boxes of a paged cache. TMA cannot gather tokens, so two warps copy them, 16 bytes to a thread.

Each thread locates one or two tokens of a box. They exchange the addresses through shared memory, so that eight
neighbouring threads copy 128 consecutive bytes.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ...._runtime.triton_compat import barrier, copy_to_shared
from ..common.device_tables import BlockSchedule
from ..common.operands import Operand
from ..common.pages import Pages, locate_tokens
from ..common.sequence_bounds import sequence_start
from .pipelines import Pipeline, as_matrix, publish, stage_of

_ROWS = gl.constexpr(64)  # That are copied at a time. More would spill their addresses.


class Pool(NamedTuple):
    operand: Operand
    """With strides in vectors of eight channels."""
    vectors: int
    """The head dim."""


class Paged(NamedTuple):
    pages: Pages
    pools: tuple[Pool, ...]
    """Of the keys and of the values."""


@gluon.jit
def table_row(whole: BlockSchedule, sequence: gl.tensor, cfg: gl.constexpr) -> tuple:
    """Return a sequence's row of the table, and the column at which that row starts."""
    origin = sequence * 0
    if cfg.varlen:
        bounds = whole.band.bounds
        origin = sequence_start(bounds.columns, sequence, whole.columns[2]) * bounds.is_packed
        sequence = gl.maximum(gl.minimum(sequence, bounds.total - 1), 0)  # The padding after the last has no row.
    return sequence, origin


@gluon.jit
def locate_box(pages: Pages, row: gl.tuple, start: gl.tensor, end: gl.tensor, cfg: gl.constexpr) -> tuple:
    """Return the pages of a box's tokens, their places in those, and how many lie before `end`."""
    tokens = start + gl.arange(0, cfg.columns, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    page, place = locate_tokens(pages, row[0], tokens - row[1])
    return page, place, end - start


@gluon.jit
def _copy(
    pipeline: Pipeline, stage: gl.tensor, pool: Pool, exchange: gl.shared_memory_descriptor, count: gl.tensor
) -> None:
    """Copy the first `count` tokens whose addresses are in `exchange`, or all of them if that is None."""
    CHUNKS: gl.constexpr = pipeline.buffers.shape[0] // pipeline.full.shape[0]
    WIDTH: gl.constexpr = pipeline.buffers.shape[5]
    LANES: gl.constexpr = min(WIDTH // 8, 8)
    LAYOUT: gl.constexpr = gl.BlockedLayout([2, 8], [32 // LANES, LANES], [gl.num_warps(), 1], [1, 0])
    COLUMNS: gl.constexpr = exchange.shape[0]
    for first in gl.static_range(0, COLUMNS, _ROWS):
        starts = exchange.slice(first, _ROWS).load(gl.SliceLayout(1, LAYOUT)).to(pool.operand.data.dtype)
        starts = gl.multiple_of(starts, 16)[:, None]
        for chunk in gl.static_range(CHUNKS):
            channels = chunk * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
            exists = channels < pool.vectors * 8
            if count is not None:
                exists = exists & (first + gl.arange(0, _ROWS, gl.SliceLayout(1, LAYOUT)) < count)[:, None]
            target = as_matrix(pipeline.buffers.index(stage * CHUNKS + chunk)).slice(first, _ROWS)
            copy_to_shared(target, starts + channels, exists, cache_modifier=".cg")


@gluon.jit
def start_copying(
    pipeline: Pipeline,
    position: gl.tensor,
    pool: Pool,
    head: gl.tensor,
    tokens: gl.tuple,
    exchange: gl.shared_memory_descriptor,
) -> None:
    """Start filling an empty stage with the `tokens` that `locate_box` gives, and zeros for those past the end."""
    strides, stage, count = pool.operand.strides, stage_of(pipeline, position), tokens[2]
    offsets = tokens[0].to(gl.int64) * strides.batch + tokens[1].to(gl.int64) * strides.z + head * strides.head
    exchange.store((pool.operand.data + offsets * 8).to(gl.int64))
    barrier()
    if count >= exchange.shape[0]:
        _copy(pipeline, stage, pool, exchange, None)
    else:
        _copy(pipeline, stage, pool, exchange, count)
    async_copy.mbarrier_arrive(pipeline.full.index(stage))
    publish(pipeline, position)
