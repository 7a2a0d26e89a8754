"""The launches of `portable`'s forward kernel."""

from __future__ import annotations

from typing import Any

import torch

from ... import _export as export
from ..._core.kernels.common.device_tables import BlockSchedule
from ..._core.kernels.common.saving import RowOutputs
from ..._core.kernels.portable.boxes import encode_masks
from ..._core.kernels.portable.forward_kernel import forward_kernel
from ..._core.kernels.portable.launches import MOST_BATCH_HEADS, WARPS, Settled, settle
from ..._core.patterns.selection import Selection
from ..._core.planning.problem import Problem
from ..._export import expressions as ex
from ..._export.expressions import Integer
from .compiling import example, launches_of
from .operands import lse_operand, views
from .schedules import schedules


def _settled(problem: Problem, allow_flat: bool) -> Settled:
    """For contiguous tensors, and without TF32."""
    query, key, value = ((shape, torch.empty(shape, device="meta").stride()) for shape in problem.shapes)
    settled = settle(
        problem, "forward", (query, problem.output_layouts[0], key, value), (2, 2), True, allow_flat, 0, False
    )
    assert isinstance(settled, Settled)
    return settled


def _spread(settled: Settled, schedule: BlockSchedule) -> tuple[Integer, Any]:
    """As `Launches.calls`: the programs, and how they gather batch-heads."""
    if not settled.config.gathered:
        return schedule.items, ()
    wanted = schedule.items * settled.config.warps // (ex.multiprocessors() * WARPS)
    batch_heads: Any = ex.minimum(ex.maximum(wanted, 1), MOST_BATCH_HEADS)
    gather = settled.gathers[0]._replace(batch_heads=batch_heads)
    lanes = schedule.tile_count * gather.step
    return lanes * ex.ceil_div(schedule.items // lanes, batch_heads), gather


def _variant(
    problem: Problem, settled: Settled, parts: list[BlockSchedule], lse: Any, architecture: export.Architecture
) -> export.Variant:
    config = settled.config
    tensors = views(problem, (1, 1, problem.queries) if config.flat else problem.geometry.row_shape)
    conditions = [view.is_usable for view in tensors]
    if config.aligned:
        conditions += [view.is_aligned(problem.dtype.itemsize) for view in tensors]
    if config.flat:
        conditions += [v.strides.z * problem.queries + v.strides.dim * v.shape[-1] < 2**31 for v in tensors]
    query, key, value, out = (view.in_units(config.unit) for view in tensors)
    calls = []
    for schedule in parts:
        programs, gather = _spread(settled, schedule)
        calls.append(
            (
                programs,
                ((query, out), (key, value), RowOutputs(lse), problem.group, schedule, gather, (), settled.scale),
            )
        )
    first = calls[0][1]
    examples = *example(first[:2], problem.dtype), *example(first[2:], torch.float32)
    return export.Variant((), launches_of(forward_kernel, config, architecture, examples, calls), tuple(conditions))


def variants(
    problem: Problem, selection: Selection | None, architecture: export.Architecture
) -> tuple[str, list[export.Variant]]:
    """With the kernel's name, and without the kinds and checks that all backends share."""
    best = _settled(problem, True)
    forms = [best, _settled(problem, False)] if best.config.flat else [best]
    parts = list(schedules(best.tiling, selection, encode_masks, problem.heads, ex.multiprocessors()))
    name, lse = "portable small-window" if best.config.gathered else "portable", lse_operand(problem)
    return name, [_variant(problem, settled, parts, lse, architecture) for settled in forms]
