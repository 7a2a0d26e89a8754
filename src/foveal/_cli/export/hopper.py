"""The launches of `hopper`'s forward kernel."""

from __future__ import annotations

from typing import Any

import torch

from ... import _export as export
from ..._core.kernels.common.operands import VECTOR_BYTES
from ..._core.kernels.common.saving import RowOutputs
from ..._core.kernels.common.score_mod import scale_of
from ..._core.kernels.hopper.config import forward_for
from ..._core.kernels.hopper.descriptors import Placement, box_fields, describe
from ..._core.kernels.hopper.forward_kernel import forward_kernel
from ..._core.kernels.hopper.masks import encode_masks
from ..._core.kernels.hopper.terms import NOTHING
from ..._core.patterns.geometry import Triple
from ..._core.patterns.selection import Selection
from ..._core.planning.problem import Problem
from ..._export import expressions as ex
from ..._runtime.replay import Address
from .compiling import example, launches_of
from .operands import BATCH, View, lse_operand, views
from .schedules import schedules


def _described(view: View, extent: Triple, dilation: Triple) -> tuple[export.Descriptor, Placement]:
    """As `descriptors.template`. The launcher checks that each field fits the hardware's."""
    counts: Any = BATCH, *dilation, view.shape[-2]
    used = [ex.where(count > 1, stride, 0) for stride, count in zip(view.strides, counts, strict=False)]
    common = ex.gcd(*used)
    stride = ex.where(common, common, VECTOR_BYTES)
    placement: Any = [0 if each == 0 else each // stride for each in used]
    length = 1 + sum(step * (count - 1) for step, count in zip(placement, counts, strict=True) if step != 0)
    steps = [step * spacing for step, spacing in zip(view.strides[1:], dilation, strict=False)]
    return export.Descriptor(view.data, (length, *extent, view.shape[-1]), (stride, *steps, 1)), Placement(*placement)


def variants(
    problem: Problem, selection: Selection | None, architecture: export.Architecture
) -> tuple[str, list[export.Variant]]:
    """With the kernel's name, and without the kinds and checks that all backends share."""
    config, tiling = forward_for(problem)
    operands, lse = views(problem, problem.geometry.row_shape), RowOutputs(lse_operand(problem))
    most, fixed = ex.multiprocessors() * config.programs, (problem.group, scale_of(problem), (), *NOTHING)
    calls, vectors = [], problem.value_dim // 8
    for schedule in schedules(tiling, selection, encode_masks, problem.heads, most):
        sides = zip(operands, (schedule.rows, schedule.columns, schedule.columns, schedule.rows), strict=True)
        descriptors, placements = zip(*(_described(*side, schedule.dilation) for side in sides), strict=True)
        calls.append(
            (ex.minimum(schedule.items, most), (*descriptors, placements, lse, vectors, schedule, ex.counter(), *fixed))
        )

    boxes = config.row_box, config.column_box, config.column_box, config.row_box
    widths = config.width, config.width, config.value_width, config.value_width
    nothing = torch.empty(0, dtype=problem.dtype, device="cpu")
    described = (describe(box_fields(problem.dtype, *each), nothing) for each in zip(boxes, widths, strict=True))
    examples = *described, *example((placements, lse, vectors, schedule), torch.float32), Address(), *fixed
    launches = launches_of(forward_kernel, config, architecture, examples, calls)
    conditions = tuple(ex.all_of(view.is_usable, view.is_aligned(problem.dtype.itemsize)) for view in operands)
    return "hopper", [export.Variant((), launches, conditions)]
