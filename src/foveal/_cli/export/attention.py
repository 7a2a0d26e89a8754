"""Attention's forward pass as a launcher: the plan of a normal call, with its batch and strides left open.

Those are `Symbolic` numbers, so the planning function's guards become the conditions of the launcher's variants.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import math
import warnings
from typing import Any

import torch

from ... import _export as export
from ..._core.kernels.contract import Inputs, Outputs
from ..._core.kernels.selection_input import SelectionInput
from ..._core.passes import FORWARD
from ..._core.patterns.selection import Selection
from ..._core.planning.halos import halos_beat_tiles, halos_pay
from ..._core.planning.problem import Problem
from ..._errors import CompileError, UnsupportedError
from ..._runtime import LaunchPlan, Layout, Planner
from ..._runtime import expressions as ex
from ..._runtime.expressions import Integer
from ..._runtime.tables import make_tables
from .request import Request

_DTYPES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
_OUT, _LSE = 3, 4
_BATCH = ex.size(0, 0)
_EXAMPLE_BATCH, _EXAMPLE_MULTIPROCESSORS = 2, 100
_FAR_APART = 2**32  # As a stride between tokens, it rules out the kernels that number them in 32 bits.


def _plan(
    problem: Problem, selection: Selection | None, backend: str, spread: int
) -> tuple[LaunchPlan, tuple[Integer, ...]]:
    """Plan for every call that is like one example. Return the plan, and the conditions that say which those are.

    The example's strides are `spread` times those of contiguous tensors, but for the last.
    """
    assert problem.hardware is not None
    guards: list[Integer] = []
    batch = ex.with_example(_BATCH, _EXAMPLE_BATCH, guards)
    multiprocessors = ex.with_example(ex.multiprocessors(), _EXAMPLE_MULTIPROCESSORS, guards)
    planner, inputs = Planner(torch.device("cpu"), is_exported=True), []
    for parameter, (_, *shape) in enumerate(problem.shapes):
        *outer, last = Layout.contiguous((1, *shape), problem.dtype).strides
        examples = enumerate([*(stride * spread for stride in outer), last])
        strides = tuple(ex.with_example(ex.stride(parameter, axis), example, guards) for axis, example in examples)
        inputs.append(planner.input(Layout((batch, *shape), strides, problem.dtype)))
    rows = batch, *problem.shapes[0][1:-1]
    out = planner.input(Layout.contiguous((*rows, problem.value_dim), problem.dtype))
    lse = planner.input(_lse_layout(rows, ex.with_example(ex.pointer(_LSE), 1, guards)))
    hardware = dataclasses.replace(problem.hardware, multiprocessors=multiprocessors)
    problem = dataclasses.replace(problem, batch=batch, shapes=tuple(each.shape for each in inputs), hardware=hardware)
    listed = None
    if selection is not None:
        host_plan = importlib.import_module(".host_plan", __package__)  # It imports Triton.
        on_host = functools.partial(make_tables, host_plan.listed_tables, selection)
        listed = SelectionInput(selection.rule, out, on_host=on_host)
    kernels = importlib.import_module(f"..._core.kernels.{backend}.forward", __package__)
    kernels.forward(problem, Inputs(inputs[0], inputs[1], inputs[2], (), listed), Outputs(out, lse))
    return planner.finish(None), tuple(guards)


def _lse_layout(rows: tuple[int, ...], address: Integer) -> Layout:
    """Kernels always write an lse. Without the caller's, all batch entries and heads write over one spare copy."""
    given, spare = Layout.contiguous(rows, torch.float32), (0, *Layout.contiguous(rows[1:-1], torch.float32).strides, 0)
    return given._replace(strides=tuple(ex.where(address, *pair) for pair in zip(given.strides, spare, strict=True)))


def _variants(problem: Problem, selection: Selection | None, backend: str, request: Request) -> list[export.Variant]:
    spare = ex.address(ex.Table(b"", 4 * problem.queries))
    addresses = *map(ex.pointer, range(_LSE)), ex.where(ex.pointer(_LSE), ex.pointer(_LSE), spare)
    has_two_forms = backend == "portable" and halos_pay(problem, "portable")
    plans = (_plan(problem, selection, backend, spread) for spread in (1, _FAR_APART)[: 1 + has_two_forms])
    return [export.Variant((), export.launches_of(plan, addresses, request.architecture), when) for plan, when in plans]


def _choose(problem: Problem, selection: Selection | None, request: Request) -> tuple[str, list[export.Variant]]:
    """Return the name and the variants of the kernel that a normal call would run.

    `hopper`'s halo kernel divides its work by the batch and the GPU, so the next best one takes its place.
    """
    choice = FORWARD.choose(problem, None)
    if choice.backend == "eager":
        raise UnsupportedError(f"no kernel serves this: the portable one {choice.declined['portable']}")
    if choice.backend == "hopper" and not halos_beat_tiles(problem):
        try:
            return "hopper", _variants(problem, selection, "hopper", request)
        except CompileError as error:
            warnings.warn(f"foveal: backend 'hopper' {error}; a slower one takes over", RuntimeWarning, stacklevel=2)
    name = "portable small-window" if halos_pay(problem, "portable") else "portable"
    return name, _variants(problem, selection, "portable", request)


def _unless_absent(parameter: int, test: Integer) -> Integer:
    return ex.where(ex.pointer(_LSE), test, 1) if parameter == _LSE else test


def _shape_checks(request: Request) -> tuple[Integer, ...]:
    checks = [request.largest_batch >= _BATCH]
    for parameter, shape in enumerate(request.shapes.values()):
        sizes: list[Integer] = [_BATCH, *shape]
        matches = (ex.equal(ex.size(parameter, axis), size) for axis, size in enumerate(sizes))
        checks.append(_unless_absent(parameter, ex.all_of(*matches)))
    return tuple(checks)


def _stride_checks(request: Request) -> tuple[Integer, ...]:
    """Require that no input's stride is negative, and that the outputs are contiguous. Axes of length 1 are free."""
    checks = []
    for parameter, shape in enumerate(request.shapes.values()):
        sizes: list[Any] = [_BATCH, *shape]
        for axis, size in enumerate(sizes):
            stride = ex.stride(parameter, axis)
            is_right = stride >= 0 if parameter < _OUT else ex.equal(stride, math.prod(shape[axis:]))
            checks.append(_unless_absent(parameter, ex.where(size > 1, is_right, 1)))
    return tuple(checks)


def attention_launcher(name: str, request: Request) -> export.Launcher:
    problem, selection = request.describe()
    kernel, variants = _choose(problem, selection, request)
    rank, checks = len(problem.shapes[0]), _shape_checks(request)
    kinds = *[export.Tensor(_DTYPES[request.dtype], rank)] * 4, export.Tensor("fp32", rank - 1, optional=True)
    empty = export.Variant(kinds, (), (ex.equal(_BATCH, 0),), checks)
    summary = [
        f"Attention under {request.pattern!r} with scale {problem.scale!r}, by the {kernel} kernel.",
        *(f"  {each:5} [batch, {', '.join(map(str, shape))}]" for each, shape in request.shapes.items()),
        f"The batch is at most {request.largest_batch}. out and lse are contiguous.",
    ]
    served = (dataclasses.replace(each, kinds=kinds, checks=checks + _stride_checks(request)) for each in variants)
    return export.Launcher(name, tuple(request.shapes), (empty, *served), summary="\n".join(summary))
