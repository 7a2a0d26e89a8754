"""Soft dilation and erosion on a GPU, over the plans of attention's passes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._core.kernels.common.operands import per_row
from ...._core.kernels.contract import Inputs
from ...._core.kernels.portable.config import Pass, has_tf32
from ...._core.kernels.portable.launches import prepare
from ...._core.kernels.selection_input import SelectionInput
from ...._core.planning.problem import Problem
from ...._runtime import Buffer, Kernel, run_function
from ...._runtime.torch_compat import fp32_precision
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


def _cut_like(problem: Problem) -> Problem:
    """float16 has too little range for the powers. They are float32, and need float32's boxes."""
    return dataclasses.replace(problem, dtype=torch.float32) if problem.dtype == torch.float16 else problem


def _uses_tf32(problem: Problem) -> bool:
    """Whether the powers are multiplied in TF32. It has float16's digits, so that dtype always may."""
    if problem.dtype == torch.float16:
        return problem.hardware is None or has_tf32(problem)
    return problem.dtype == torch.float32 and has_tf32(problem) and fp32_precision("cuda", "matmul") == "tf32"


class _Call(NamedTuple):
    """What a call's launches depend on beyond their tensors."""

    problem: Problem
    sign: float
    tf32: bool


def _plan_pass(
    call: _Call,
    which: Pass,
    rows: Sequence[Buffer],
    columns: Sequence[Buffer],
    numbers: Sequence[Buffer],
    heads: Sequence[Buffer],
    handle: Buffer | None = None,
) -> None:
    """Add a pass's launches. `numbers` have one for each row, and `heads` are the leading fields of `Heads`."""
    problem = call.problem
    selection = None if problem.rule is None or handle is None else SelectionInput(problem.rule, handle)
    launches = prepare(_cut_like(problem), which, rows, columns, allows_parts=False, selection=selection)
    launches = launches.variant(dtype=problem.dtype, explicit=True, precision="tf32" if call.tf32 else "ieee")
    operands = tuple(per_row(buffer, problem.geometry.row_shape) for buffer in numbers)
    arguments = operands[0] if which == "forward" else operands, Heads._make((*heads, call.sign))
    launches.add(_KERNELS[which], arguments, (), by_head=True)


def _start(problem: Problem, inputs: Inputs, heat: Heat) -> tuple[Tensor, Callable[..., Any]]:
    """Return the values' powers, and a function that runs a pass on its rows, columns and numbers."""
    call = _Call(problem, heat.sign, _uses_tf32(problem))
    powers, reach = powers_of(inputs.value, heat, call.tf32)
    heads = heat.tau, reach, heat.shift.expand(problem.shapes[0][:-1]).contiguous()
    return powers, lambda *tensors: run_function(_plan_pass, call, *tensors, heads, extra=inputs.selection)


def forward(problem: Problem, inputs: Inputs, heat: Heat, outputs: Dilated) -> None:
    (query, key, value), (powers, run_pass) = inputs[:3], _start(problem, inputs, heat)
    run_pass("forward", (query, outputs.out, outputs.rise), (key, powers, value), (outputs.row_max,))


def backward(problem: Problem, inputs: Inputs, heat: Heat, rise: Tensor, row_max: Tensor, grad: Tensor) -> Sums:
    (query, key, value), (powers, run_pass) = inputs[:3], _start(problem, inputs, heat)
    dq, dk, dv, scaled_grads = (tensor.new_empty(tensor.shape) for tensor in (query, key, value, powers))
    rows = row_max.numel()
    terms = row_max.new_empty((3, rows + -rows % 4))[:, :rows].unflatten(1, row_max.shape)  # Each starts on 16 bytes.
    numbers = row_max, *terms
    run_pass("queries", (query, dq, grad, rise, scaled_grads), (key, powers, value), numbers[:3])
    run_pass("keys", (key, powers, value, dk, dv), (query, scaled_grads, grad, rise), numbers[::3])
    return Sums(dq, dk, dv, terms[0], terms[1:].view(2, -1, problem.heads).sum((0, 1)))
