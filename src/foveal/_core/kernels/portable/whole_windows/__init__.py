"""Planning the one launch of forward or of backward for whole windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from ....._runtime import Buffer, Kernel
from ....._runtime.buffers import VECTOR_BYTES
from ....._runtime.tables import make_tables
from ....planning.plan import Tiling
from ....planning.problem import Problem, width_of
from ....planning.whole_windows import MOST_WINDOWS, count_slots, count_windows, window_tables, window_tiling
from ...common.operands import Operand, operand, per_row
from ...common.saving import RowOutputs
from ...common.score_mod import scale_of
from ...contract import Gradients, GradOutputs, Inputs, NeedsGrad, Outputs
from ..config import INTERPRETER, has_tf32
from .kernels import Schedule, backward_kernel, forward_kernel

_forward, _backward = Kernel(forward_kernel), Kernel(backward_kernel)
_WARPS = 48  # Per multiprocessor, that a launch should have before its programs take more batch entries.
_MOST_STEPS = 64  # Of a program.
_STAGED_BYTES = 48 << 10  # Of shared memory, for the tokens that a program loads ahead.


@dataclass(frozen=True)
class _Config:
    dtype: torch.dtype
    slots: int
    dims: tuple[int, int]
    """Of the keys and of the values."""
    unit: int
    is_near: bool
    """Whether an int32 holds every offset within a batch entry and head."""
    has_table: bool
    explicit: bool
    precision: str
    ptx: bool
    stages: int
    saves: bool = False
    has_residual: bool = False
    has_grad_lse: bool = False
    sums_table: bool = False
    wide_query: bool = False

    # How `products` multiplies.
    loads_first: ClassVar[bool] = False
    splits_columns: ClassVar[bool] = False
    rows_are_keys: ClassVar[bool] = False

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(width_of(dim, 16) for dim in self.dims)

    @property
    def aligned(self) -> bool:
        return self.unit > 1

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.slots // 16, "num_stages": self.stages}


def tiling(problem: Problem) -> Tiling:
    return window_tiling(problem.geometry)


def reads_residual(problem: Problem) -> bool:
    return False


def _extent(buffer: Buffer) -> int:
    return sum(size * stride for size, stride in zip(buffer.shape[1:], buffer.strides[1:], strict=True))


def _configure(problem: Problem, buffers: Sequence[Buffer], **fields: bool) -> tuple[_Config, list[Operand]]:
    """Choose the config for a pass's tensors, and return those as operands."""
    operands = [operand(buffer, problem.geometry.row_shape) for buffer in buffers]
    vector, dims = VECTOR_BYTES // problem.dtype.itemsize, (problem.dim, problem.value_dim)
    unit = vector if math.gcd(*dims) % vector == 0 and all(each.is_aligned for each in operands) else 1
    slots, architecture = count_slots(problem.geometry), (problem.hardware or INTERPRETER).architecture
    precision = "ieee"
    if not problem.is_half and has_tf32(problem):
        precision = "tf32" if buffers[0].planner.allows_tf32 else "parts"
    step_bytes = 2 * slots * sum(width_of(dim, 16) for dim in dims) * problem.dtype.itemsize
    config = _Config(
        problem.dtype,
        slots,
        dims,
        unit,
        is_near=all(_extent(each.data) < 2**31 for each in operands),
        has_table=bool(problem.scoring.terms),
        explicit=not problem.folds_scale,
        precision=precision,
        ptx=architecture.startswith("sm_"),
        stages=min(_STAGED_BYTES // step_bytes + 1, 3),
        **fields,
    )
    return config, [each.in_units(unit) for each in operands]


def _schedule(problem: Problem, inputs: Inputs[Buffer], slots: int) -> tuple[int, Schedule]:
    """Return the number of programs, and their schedule."""
    geometry, table_window = problem.geometry, problem.geometry.table_window if inputs.terms else None
    jobs, tokens, entries, partners = inputs.query.planner.read(make_tables(window_tables, geometry, table_window))
    windows, lanes = count_windows(geometry), len(jobs) * problem.heads
    wanted = (problem.hardware or INTERPRETER).multiprocessors * _WARPS * 16 // slots
    most = _MOST_STEPS // min(windows, MOST_WINDOWS)
    share = min(max(lanes * problem.batch // wanted, 1), most)
    counts = len(jobs), problem.heads, problem.batch, share, partners.shape[-1]
    return lanes * -(-problem.batch // share), Schedule(jobs, tokens, entries, partners, *counts)


def forward(problem: Problem, inputs: Inputs[Buffer], outputs: Outputs[Buffer]) -> None:
    saved = {"saves": outputs.row_stats is not None, "has_residual": outputs.residual is not None}
    config, tensors = _configure(problem, (*inputs[:3], outputs.out), **saved)
    programs, schedule = _schedule(problem, inputs, config.slots)
    rows, table = RowOutputs.of(outputs, problem.geometry.row_shape), (*inputs.terms, ())[0]
    inputs.query.planner.launch(_forward, programs, config, tuple(tensors), rows, table, schedule, scale_of(problem))


def backward(
    problem: Problem, inputs: Inputs[Buffer], outputs: Outputs, grad_outputs: GradOutputs[Buffer], needs_grad: NeedsGrad
) -> Gradients:
    query, key, value = inputs[:3]
    dq = query.new_empty(query.shape, torch.float32 if needs_grad.wide_query else None)
    grads, sums_table = (dq, key.new_empty(key.shape), value.new_empty(value.shape)), any(needs_grad.terms)
    fields = {
        "has_grad_lse": grad_outputs.lse is not None,
        "sums_table": sums_table,
        "wide_query": needs_grad.wide_query,
    }
    config, tensors = _configure(problem, (query, key, value, grad_outputs.out, *grads), **fields)
    programs, schedule = _schedule(problem, inputs, config.slots)
    grad_lse = () if grad_outputs.lse is None else per_row(grad_outputs.lse, problem.geometry.row_shape)
    table: Any = (*inputs.terms, ())[0]
    partials: Any = table.new_empty((programs // problem.heads, *table.shape)) if sums_table else ()
    arguments = tuple(tensors[:4]), tuple(tensors[4:]), grad_lse, (table, partials), schedule, scale_of(problem)
    query.planner.launch(_backward, programs, config, *arguments)
    return Gradients(*grads, [partials.apply(torch.sum, 0) if sums_table else None for _ in inputs.terms])
