"""Triton kernels for any GPU that Triton supports, in float16, bfloat16 and float32, with any strides."""

from __future__ import annotations

import torch
from torch import Tensor

from ...patterns.geometry import Triple
from ...planning.plan import Tiling
from ...planning.problem import Problem
from ..contract import Gradients, Incoming, Inputs, Outputs, Wanted
from ..gpu.launch import Call, Kernel
from ..gpu.operands import VECTOR_BYTES, Operand, operand, per_row
from ..gpu.resident import Walk, walks
from ..gpu.softmax import scale_argument
from ..gpu.statistics import statistics
from ..gpu.streams import current_stream
from .backward_kernel import backward_kernel
from .blueprint import INTERPRETER, Blueprint, Pass, blueprint_for, tiling_for
from .boxes import encode_masks
from .forward_kernel import forward_kernel
from .refine_kernel import refine_kernel

_forward, _refine, _backward = Kernel(forward_kernel), Kernel(refine_kernel), Kernel(backward_kernel)


def tiling(problem: Problem) -> Tiling:
    return tiling_for(problem, "forward")


def _prepare(
    problem: Problem, which: Pass, *tensors: tuple[Tensor, Triple]
) -> tuple[Blueprint, list[Walk], list[Operand]]:
    operands = [operand(*tensor) for tensor in tensors]
    vector = VECTOR_BYTES // problem.dtype.itemsize
    aligned = problem.dim % vector == problem.value_dim % vector == 0 and all(each.is_aligned for each in operands)
    tf32 = problem.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    hardware = problem.hardware or INTERPRETER
    blueprint = blueprint_for(
        problem, which, vector if aligned else 1, tf32 and hardware.architecture.startswith("sm_")
    )
    heads = problem.kv_heads if which == "keys" else problem.heads
    parts = walks(
        tiling_for(problem, which),
        encode_masks,
        current_stream(problem.device),
        problem.batch,
        heads,
        hardware.multiprocessors,
    )
    return blueprint, parts, [each.in_units(blueprint.unit) for each in operands]


def forward(problem: Problem, inputs: Inputs, outputs: Outputs) -> None:
    queries, keys = problem.geometry.row_shape, problem.geometry.column_shape
    blueprint, parts, operands = _prepare(
        problem, "forward", (inputs.query, queries), (inputs.key, keys), (inputs.value, keys), (outputs.out, queries)
    )
    lse, scale = per_row(outputs.lse, queries), scale_argument(problem.scale)
    for walk in parts:
        _forward.launch(
            current_stream(problem.device), walk.items, blueprint, *operands, lse, walk, problem.group, scale
        )


def backward(problem: Problem, inputs: Inputs, outputs: Outputs, incoming: Incoming, wanted: Wanted) -> Gradients:
    queries, keys = problem.geometry.row_shape, problem.geometry.column_shape
    query_side = (inputs.query, queries), (incoming.out, queries)
    key_side = (inputs.key, keys), (inputs.value, keys)
    blueprint, parts, operands = _prepare(problem, "queries", *query_side, *key_side)
    stats = refined = statistics(
        problem, outputs, incoming, explicit=blueprint.explicit, uses_out=not blueprint.refined
    )
    stream, rest = current_stream(problem.device), (problem.group, scale_argument(problem.scale))
    if blueprint.refined:
        refined = stats._replace(data=torch.empty_like(stats.data))
        for walk in parts:
            sides = tuple(operands[:2]), tuple(operands[2:])
            _refine.launch(stream, walk.items, blueprint, *sides, stats, refined, walk, *rest)

    calls: list[Call] = []

    def add_pass(which: Pass, *tensors: tuple[Tensor, Triple]) -> None:
        blueprint, parts, operands = _prepare(problem, which, *tensors)
        pairs = tuple(operands[:2]), tuple(operands[2:4]), tuple(operands[4:])
        calls.extend(Call(walk.items, blueprint, (*pairs, (stats, refined), walk, *rest)) for walk in parts)

    dq = dk = dv = None
    if wanted.key or wanted.value:
        dk, dv = inputs.key.new_empty(inputs.key.shape), inputs.value.new_empty(inputs.value.shape)
        add_pass("keys", *key_side, *query_side, (dk, keys), (dv, keys))
    if wanted.query:
        dq = inputs.query.new_empty(inputs.query.shape)
        add_pass("queries", *query_side, *key_side, (dq, queries), (dq, queries))
    _backward.launch_all(stream, calls)
    return Gradients(dq, dk, dv)
