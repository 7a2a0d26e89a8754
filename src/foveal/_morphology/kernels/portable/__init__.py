"""Soft dilation and erosion on a GPU, over the plans of attention's passes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...._core.kernels.common.launch import Kernel
from ...._core.kernels.common.operands import per_row
from ...._core.kernels.common.score_mod import score_mod_for
from ...._core.kernels.contract import Inputs
from ...._core.kernels.portable.config import Config, Pass, allows_tf32
from ...._core.kernels.portable.launches import prepare
from ...._core.planning.problem import Problem
from ...heat import Dilated, Heat, Sums
from .common import Heads
from .forward_kernel import dilation_kernel
from .key_kernel import dilation_key_kernel
from .powers import powers_of
from .query_kernel import dilation_query_kernel

_KERNELS = {
    "forward": Kernel(dilation_kernel),
    "queries": Kernel(dilation_query_kernel),
    "keys": Kernel(dilation_key_kernel),
}


@functools.lru_cache(maxsize=1024)
def _cut_like(problem: Problem) -> Problem:
    """float16 has too little range for the powers. They are float32, and need float32's boxes."""
    return dataclasses.replace(problem, dtype=torch.float32) if problem.dtype == torch.float16 else problem


def _uses_tf32(problem: Problem) -> bool:
    """It has float16's digits."""
    has_tf32 = problem.hardware is None or problem.hardware.architecture.startswith("sm_")
    return (problem.dtype == torch.float16 and has_tf32) or allows_tf32(problem)


@functools.lru_cache(maxsize=1024)
def _adapted(config: Config, dtype: torch.dtype, tf32: bool) -> Config:
    return dataclasses.replace(config, dtype=dtype, explicit=True, precision="tf32" if tf32 else "ieee")


def _run(
    problem: Problem, inputs: Inputs, which: Pass, rows: Sequence[Tensor], columns: Sequence[Tensor], *others: Any
) -> None:
    launches = prepare(_cut_like(problem), which, rows, columns, selection=inputs.selection)
    launches = launches._replace(config=_adapted(launches.config, problem.dtype, _uses_tf32(problem)))
    calls = launches.calls(others, score_mod_for(problem, (), inputs.selection), by_head=True)
    _KERNELS[which].launch_all(launches.stream, calls)


def _heads(problem: Problem, heat: Heat, reach: Tensor) -> Heads:
    shifts = heat.shift.expand(problem.shapes[0][:-1]).contiguous()
    return Heads(heat.tau, reach, shifts, heat.sign)  # type: ignore[call-arg]


def forward(problem: Problem, inputs: Inputs, heat: Heat, outputs: Dilated) -> None:
    query, key, value = inputs[:3]
    powers, reach = powers_of(value, heat, _uses_tf32(problem))
    row_maxima, heads = per_row(outputs.row_max, problem.geometry.row_shape), _heads(problem, heat, reach)
    _run(problem, inputs, "forward", (query, outputs.out, outputs.rise), (key, powers, value), row_maxima, heads)


def backward(problem: Problem, inputs: Inputs, heat: Heat, rise: Tensor, row_max: Tensor, grad: Tensor) -> Sums:
    query, key, value = inputs[:3]
    powers, reach = powers_of(value, heat, _uses_tf32(problem))
    dq, dk, dv, shares = (tensor.new_empty(tensor.shape) for tensor in (query, key, value, powers))
    rows, heads = row_max.numel(), _heads(problem, heat, reach)
    terms = row_max.new_empty((3, rows + -rows % 4))[:, :rows].unflatten(1, row_max.shape)  # Each starts on 16 bytes.
    numbers = tuple(per_row(tensor, problem.geometry.row_shape) for tensor in (row_max, *terms))
    _run(problem, inputs, "queries", (query, dq, grad, rise, shares), (key, powers, value), numbers[:3], heads)
    _run(problem, inputs, "keys", (key, powers, value, dk, dv), (query, shares, grad, rise), numbers[::3], heads)
    return Sums(dq, dk, dv, terms[0], terms[1:].view(2, -1, problem.heads).sum((0, 1)))
