"""Attention's forward pass as a launcher."""

from __future__ import annotations

import dataclasses
import importlib
import warnings

import torch

from ... import _export as export
from ..._core import dispatch as backends
from ..._core.patterns.selection import Selection
from ..._core.planning.halos import halos_beat_tiles
from ..._core.planning.problem import Problem
from ..._errors import CompileError, UnsupportedError
from ..._export import expressions as ex
from ..._export.expressions import Integer
from .operands import BATCH, LSE, OUT, is_contiguous
from .request import Request

_DTYPES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}


def _variants(problem: Problem, selection: Selection | None, request: Request) -> tuple[str, list[export.Variant]]:
    """Of the backend that a normal call would run, but that `hopper`'s form for small windows is not exported."""
    name, _, declined = backends.choose(problem, None)
    if name == "eager":
        raise UnsupportedError(f"no kernel serves this: the portable one {declined['portable']}")
    if name == "hopper" and not halos_beat_tiles(problem):
        try:
            return importlib.import_module(".hopper", __package__).variants(problem, selection, request.architecture)
        except CompileError as error:
            warnings.warn(f"foveal: backend 'hopper': {error}; a slower one takes over", RuntimeWarning, stacklevel=2)
    return importlib.import_module(".portable", __package__).variants(problem, selection, request.architecture)


def _unless_absent(parameter: int, test: Integer) -> Integer:
    return ex.where(ex.pointer(LSE), test, 1) if parameter == LSE else test


def _shape_checks(request: Request) -> tuple[Integer, ...]:
    checks = [request.largest_batch >= BATCH]
    for parameter, shape in enumerate(request.shapes.values()):
        sizes: list[Integer] = [BATCH, *shape]
        matches = (ex.equal(ex.size(parameter, axis), size) for axis, size in enumerate(sizes))
        checks.append(_unless_absent(parameter, ex.all_of(*matches)))
    return tuple(checks)


def attention_launcher(name: str, request: Request) -> export.Launcher:
    problem, selection = request.posed()
    kernel, variants = _variants(problem, selection, request)
    rank, checks = len(problem.shapes[0]), _shape_checks(request)
    kinds = *[export.Tensor(_DTYPES[request.dtype], rank)] * 4, export.Tensor("fp32", rank - 1, optional=True)
    outputs = zip((OUT, LSE), problem.output_layouts, strict=True)
    layouts = (_unless_absent(parameter, is_contiguous(parameter, shape)) for parameter, (shape, _) in outputs)
    shared = *checks, *layouts
    empty = export.Variant(kinds, (), (ex.equal(BATCH, 0),), checks)
    summary = [
        f"Attention under {request.pattern!r} with scale {problem.scale!r}, by the {kernel} kernel.",
        *(f"  {each:5} [batch, {', '.join(map(str, shape))}]" for each, shape in request.shapes.items()),
        f"The batch is at most {request.largest_batch}. out and lse are contiguous.",
    ]
    served = (dataclasses.replace(variant, kinds=kinds, checks=shared) for variant in variants)
    return export.Launcher(name, tuple(request.shapes), (empty, *served), summary="\n".join(summary))
