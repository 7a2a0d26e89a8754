"""The compile-time choices of the portable kernels."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from ...patterns.geometry import Triple
from ...planning.boxes import fixed_boxes
from ...planning.plan import Tiling
from ...planning.problem import Hardware, Problem
from ..gpu.softmax import can_fold
from ..gpu.statistics import width_of

Pass = Literal["forward", "keys", "queries"]
"""Backward is two passes, named after their rows, so that neither needs atomics."""

INTERPRETER = Hardware("interpreter", 4, 228 << 10)
_ROOMY = 160 << 10  # Bytes of shared memory: data-centre NVIDIA GPUs have more, others 64 to 100 KB.
_SHORTEST_RUN = 4  # Each run starts a pipelined loop of its own.


class _Step(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


# By pass and the widest head dim served.
_HALF_ROOMY: dict[Pass, dict[int, _Step]] = {
    "forward": {64: _Step(64, 64, 4, 3), 128: _Step(64, 64, 4, 3), 256: _Step(128, 32, 8, 3)},
    "keys": {64: _Step(64, 64, 4, 3), 128: _Step(64, 32, 4, 3), 256: _Step(64, 32, 8, 2)},
    "queries": {64: _Step(64, 64, 4, 3), 128: _Step(64, 64, 4, 2), 256: _Step(64, 32, 4, 2)},
}
_HALF_TIGHT: dict[Pass, dict[int, _Step]] = {
    "forward": {64: _Step(128, 64, 4, 2), 128: _Step(64, 32, 4, 2), 256: _Step(64, 16, 4, 2)},
    "keys": {64: _Step(64, 64, 4, 2), 128: _Step(64, 32, 4, 2), 256: _Step(32, 16, 4, 1)},
    "queries": {64: _Step(64, 64, 4, 2), 128: _Step(64, 32, 4, 2), 256: _Step(32, 16, 4, 1)},
}
_SINGLE: dict[Pass, dict[int, _Step]] = {
    "forward": {64: _Step(64, 32, 4, 2), 128: _Step(32, 32, 4, 1), 256: _Step(16, 16, 4, 1)},
    "keys": {64: _Step(32, 32, 4, 1), 128: _Step(32, 16, 4, 1), 256: _Step(16, 16, 8, 1)},
    "queries": {64: _Step(32, 32, 4, 1), 128: _Step(32, 16, 4, 1), 256: _Step(16, 16, 8, 1)},
}


@dataclass(frozen=True)
class Blueprint:
    dtype: torch.dtype
    rows_are_keys: bool
    row_box: Triple
    column_box: Triple
    rows: int
    columns: int
    dim: int
    value_dim: int
    width: int
    value_width: int
    unit: int
    """Elements in 16 bytes if every operand is aligned to that and contiguous in `dim`; otherwise 1."""
    explicit: bool
    refined: bool
    """Whether backward starts with the pass of `refine_kernel`."""
    precision: str
    warps: int
    stages: int

    @property
    def aligned(self) -> bool:
        return self.unit > 1

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


def _step(problem: Problem, which: Pass) -> _Step:
    roomy = (problem.hardware or INTERPRETER).shared_memory >= _ROOMY
    table = _SINGLE if problem.dtype == torch.float32 else _HALF_ROOMY if roomy else _HALF_TIGHT
    return table[which][width_of(max(problem.dim, problem.value_dim), 64)]


@functools.lru_cache(maxsize=1024)
def tiling_for(problem: Problem, which: Pass) -> Tiling:
    step = _step(problem, which)
    geometry = problem.geometry.transposed() if which == "keys" else problem.geometry
    return Tiling(
        geometry,
        *fixed_boxes(geometry, step.rows, step.columns),
        hide_padding=which == "keys",
        shortest_run=1 if geometry.is_sequence else _SHORTEST_RUN,
    )


@functools.lru_cache(maxsize=1024)
def blueprint_for(problem: Problem, which: Pass, unit: int, tf32: bool) -> Blueprint:
    step, tiling = _step(problem, which), tiling_for(problem, which)
    return Blueprint(
        dtype=problem.dtype,
        rows_are_keys=which == "keys",
        row_box=tiling.row_box,
        column_box=tiling.column_box,
        rows=step.rows,
        columns=step.columns,
        dim=problem.dim,
        value_dim=problem.value_dim,
        width=width_of(problem.dim, 16),
        value_width=width_of(problem.value_dim, 16),
        unit=unit,
        explicit=problem.dtype == torch.float32 or not can_fold(problem.scale),
        refined=problem.dtype == torch.float32 and not tf32,
        precision="tf32" if tf32 else "ieee",
        warps=step.warps,
        stages=step.stages,
    )
