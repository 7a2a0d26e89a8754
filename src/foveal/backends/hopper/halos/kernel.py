"""The kernel of all passes: a loader warp, and four warps that take one tile through several slabs."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ...gpu.resident import Walk
from ...gpu.softmax import Scale
from ..rings import Ring, barriers, boxes_for
from .forward import attend
from .keys import differentiate_keys
from .loader import load
from .queries import differentiate_queries
from .state import LINE, LINES, Deal, Program, Sides


@gluon.jit
def _compute(program: Program, B: gl.constexpr) -> None:
    if B.rows_are_keys:
        differentiate_keys(program, B)
    elif B.statistics > 0:
        differentiate_queries(program, B)
    else:
        attend(program, B)


@gluon.jit
def halo_kernel(
    row_scorer: gl.base_value,
    row_carrier: gl.base_value,
    scorer: gl.base_value,
    carrier: gl.base_value,
    result: gl.base_value,
    second_result: gl.base_value,
    placements: Sides,
    numbers: gl.tuple,
    sums: gl.tuple,
    walk: Walk,
    deal: Deal,
    scale: Scale,
    stage: gl.tuple,
    B: gl.constexpr,
) -> None:
    """A descriptor that the pass does not use is None."""
    rows, results = boxes_for(row_scorer, B.stages), boxes_for(result, 1)
    buffers = Sides(
        rows,
        rows if row_carrier is None else boxes_for(row_carrier, B.stages),
        boxes_for(scorer, B.stages * B.strips),
        boxes_for(carrier, B.stages * B.strips),
        results,
        results if second_result is None else boxes_for(second_result, 1),
    )
    descriptors = Sides(
        row_scorer,
        row_scorer if row_carrier is None else row_carrier,
        scorer,
        carrier,
        result,
        result if second_result is None else second_result,
    )
    if B.statistics > 0:
        SHAPE: gl.constexpr = [B.stages * B.query_strips * B.statistics, LINES * LINE if B.rows_are_keys else 64]
        stats = gl.allocate_shared_memory(gl.float32, SHAPE, gl.SwizzledSharedLayout(1, 1, 1, [0]))
    else:
        stats = rows
    WRITERS: gl.constexpr = 1 + 32 * (B.statistics > 0)  # Each lane of the loader arrives for its statistics.
    ring = Ring(stats, barriers(B.stages, WRITERS), barriers(B.stages, 1))
    program = Program(descriptors, placements, buffers, ring, numbers, sums, walk, deal, scale, stage)
    fence_async_shared()
    gl.warp_specialize([(_compute, (program, B)), (load, (program, B))], [1], [B.loader_registers])
