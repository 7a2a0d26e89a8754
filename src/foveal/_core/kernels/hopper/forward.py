"""Planning the launches of the tiled forward kernel."""

from __future__ import annotations

from dataclasses import replace

from ...._runtime import Buffer, Kernel
from ...planning.plan import Tiling
from ...planning.problem import Problem
from ..common import paging
from ..common.combining import combine, empty_partials
from ..common.operands import operand
from ..common.pages import pages_of, pools_of
from ..common.saving import RowOutputs
from ..common.score_mod import scale_of, score_mod_for
from ..common.sequence_bounds import add_check, check_of
from ..common.splits import count_splits
from ..contract import Inputs, Outputs
from ..support import heads_per_tile
from .config import forward_for
from .descriptors import addressable, all_addressable, describe, has_adjacent_heads
from .forward_kernel import forward_kernel
from .paged_boxes import Paged, Pool
from .schedules import schedules_for
from .terms import described, streaming_in_forward

READS_PAGES = True
_kernel = Kernel(forward_kernel)
_COPY_PER_QUERY = 2  # Bounds such a copy, as a multiple of the query's and the output's bytes.
_COMBINED = 4  # Splits at a time.


def tiling(problem: Problem) -> Tiling:
    return forward_for(problem)[1]


def reads_residual(problem: Problem) -> bool:
    return True


def _is_worth_gathering(problem: Problem) -> bool:
    """Whether a copy of the pages is small beside the queries. TMA reads it, which saves a sixth of the time."""
    return bool(problem.keys * problem.kv_heads <= _COPY_PER_QUERY * problem.queries * problem.heads)


def _pools(problem: Problem, inputs: Inputs[Buffer]) -> tuple[Buffer, Buffer, Paged]:
    page = 1, 1, problem.page_size
    key, value = (addressable(pool, page, (1, 1, 1)) for pool in pools_of(inputs))
    pools = tuple(Pool(operand(pool, page).in_units(8), pool.shape[-1] // 8) for pool in (key, value))
    return key, value, Paged(pages_of(problem, inputs), pools)


def forward(problem: Problem, inputs: Inputs[Buffer], outputs: Outputs[Buffer]) -> None:
    """Add one launch for each part of the geometry."""
    if inputs.page_table is not None and _is_worth_gathering(problem):
        problem, inputs = problem.unpaged, paging.gathered(problem, inputs)
    geometry, planner = problem.geometry, inputs.query.planner
    streaming, terms = streaming_in_forward(problem, inputs.terms)
    paged: Paged | tuple[()] = ()
    if inputs.page_table is None:
        query, key, value = all_addressable(geometry, *inputs[:3])
    else:
        (query,), (key, value, paged) = all_addressable(geometry, inputs.query), _pools(problem, inputs)
    if problem.is_invariant and heads_per_tile(problem) > 1 and not has_adjacent_heads(query):
        query = query.clone()  # Packing changes the order of a row's boxes, so the batch's stride must not decide it.
    may_pack = problem.group > 1 and not planner.is_exported and has_adjacent_heads(query)
    config, tiling = forward_for(problem, streaming, outputs.row_stats is not None, may_pack)
    row_outputs, score_mod = RowOutputs.of(outputs, geometry.row_shape), score_mod_for(problem, terms, inputs.selection)
    scoring = problem.group, scale_of(problem), score_mod, *described(problem, terms, config)
    heads, splits = problem.heads // config.packed_heads, 1
    if not (planner.is_exported or problem.is_invariant):
        splits = count_splits(problem, config.tile_rows, heads, config.programs)
    partials = empty_partials(problem, outputs.lse, splits) if splits > 1 else ()
    config, check = replace(config, is_split=splits > 1), check_of(problem, inputs)
    if not partials:  # Or else combining them makes the check.
        add_check(check)
    for schedule, programs in schedules_for(planner, problem, inputs.selection, tiling, config, heads * splits):
        rows = geometry.row_shape, schedule.rows, geometry.dilation, config.row_box
        columns = geometry.column_shape, schedule.columns, geometry.dilation, config.column_box
        if paged:  # Their descriptors only give the buffers' form.
            columns = (page := (1, 1, key.shape[1])), page, *columns[2:]
        descriptors, placements = zip(
            describe(query, *rows, config.chunk_width, config.varlen, config.packed_heads),
            describe(key, *columns, config.chunk_width, config.varlen),
            describe(value, *columns, config.value_width, config.varlen),
            describe(outputs.out, *rows, config.value_width, config.varlen, config.packed_heads),
            strict=True,
        )
        work = partials or row_outputs, problem.value_dim // 8, schedule, planner.counter(), paged
        planner.launch(_kernel, programs, config, *descriptors, placements, *work, *scoring)
    if partials:
        combine(problem, partials, outputs, score_mod, _COMBINED, check)
