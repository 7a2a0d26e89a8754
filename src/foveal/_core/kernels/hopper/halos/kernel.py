"""The kernel of all passes: a producer warp, and four warps that take one tile through several batch-heads."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ...common.device_tables import BlockSchedule
from ...common.softmax import Scale
from ..pipelines import Pipeline, barriers, boxes_for
from .forward import attend
from .keys import differentiate_keys
from .producer import load
from .queries import differentiate_queries
from .slots import apply_weights, write_scores
from .state import LINE, LINES, Assignment, Program, Sides


@gluon.jit
def _compute(program: Program, cfg: gl.constexpr) -> None:
    if cfg.which == "scores":
        write_scores(program, cfg)
    elif cfg.which == "apply":
        apply_weights(program, cfg)
    elif cfg.rows_are_keys:
        differentiate_keys(program, cfg)
    elif cfg.statistics > 0:
        differentiate_queries(program, cfg)
    else:
        attend(program, cfg)


@gluon.jit
def halo_kernel(
    row_qk: gl.base_value,
    row_dov: gl.base_value,
    qk_input: gl.base_value,
    dov_input: gl.base_value,
    result: gl.base_value,
    second_result: gl.base_value,
    placements: Sides,
    numbers: gl.tuple,
    by_part: gl.tuple,
    schedule: BlockSchedule,
    assignment: Assignment,
    scale: Scale,
    score_mod: gl.tuple,
    cfg: gl.constexpr,
) -> None:
    """Allocate shared memory and start the warps. A descriptor that the pass does not use is None."""
    rows, results = boxes_for(row_qk, cfg.stages), boxes_for(result, 1)
    columns = boxes_for(qk_input, cfg.stages * cfg.strips)
    buffers = Sides(
        rows,
        rows if row_dov is None else boxes_for(row_dov, cfg.stages),
        columns,
        columns if dov_input is None else boxes_for(dov_input, cfg.stages * cfg.strips),
        results,
        results if second_result is None else boxes_for(second_result, 1),
    )
    descriptors = Sides(
        row_qk,
        row_qk if row_dov is None else row_dov,
        qk_input,
        qk_input if dov_input is None else dov_input,
        result,
        result if second_result is None else second_result,
    )
    if cfg.statistics > 0:
        SHAPE: gl.constexpr = [
            cfg.stages * cfg.query_strips * cfg.statistics,
            LINES * LINE if cfg.rows_are_keys else 64,
        ]
        stats = gl.allocate_shared_memory(gl.float32, SHAPE, gl.SwizzledSharedLayout(1, 1, 1, [0]))
    else:
        stats = rows
    WRITERS: gl.constexpr = 1 + 32 * (cfg.statistics > 0)  # Each lane of the producer arrives for its statistics.
    pipeline = Pipeline(stats, barriers(cfg.stages, WRITERS), barriers(cfg.stages, 1))
    program = Program(
        descriptors, placements, buffers, pipeline, numbers, by_part, schedule, assignment, scale, score_mod
    )
    fence_async_shared()
    gl.warp_specialize([(_compute, (program, cfg)), (load, (program, cfg))], [1], [cfg.producer_registers])
