"""Choosing a backend for the unfused halves, and running it. Calls have been validated.

A backend has `scores`, `apply` and `spread`. They take a problem that is not empty and tensors with any strides, and
return new contiguous tensors. A table is contiguous and in the dtype of sums.
"""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from .._errors import CompileError, UnsupportedError
from ..patterns import Neighborhood
from ..patterns.slots import window
from ..planning.problem import Problem, describe, lse_dtype
from . import _is_elsewhere, _warn_once
from .eager import halves as eager
from .eager.tally import tally
from .support import OBJECTIONS

__all__ = ["apply", "backend_name", "scores", "spread", "tally"]

_named: str | None = None
"""Tests set it to a backend's name. `portable` then also takes CPU tensors, and raises where it would give way."""
_failed: WeakSet[Problem] = WeakSet()


def scores(query: Tensor, key: Tensor, table: Tensor | None, pattern: Neighborhood, zero_masked: bool) -> Tensor:
    problem = describe(query.shape, key.shape, query.dtype, query.device, pattern, 1.0)
    if problem.is_empty:
        return query.new_empty((*query.shape[:-1], math.prod(window(pattern, query.ndim - 3))))
    if table is not None:
        table = table.to(lse_dtype(problem.dtype)).contiguous()
    return _serve(problem, "scores", query, key, table, 0.0 if zero_masked else -math.inf)


def apply(weights: Tensor, value: Tensor, pattern: Neighborhood) -> Tensor:
    shape = *weights.shape[:-1], value.shape[-1]
    problem = describe(shape, value.shape, value.dtype, value.device, pattern, 1.0)
    if problem.is_empty or problem.dim == 0:
        return value.new_empty(shape)
    return _serve(problem, "apply", weights, value)


def spread(weights: Tensor, query: Tensor, pattern: Neighborhood, key_shape: Sequence[int]) -> Tensor:
    shape = query.shape[0], *key_shape, query.shape[-1]
    problem = describe(query.shape, shape, query.dtype, query.device, pattern, 1.0)
    if problem.is_empty or problem.dim == 0:
        return query.new_zeros(shape)
    return _serve(problem, "spread", weights, query)


def backend_name(query: Tensor, key: Tensor, pattern: Neighborhood) -> str:
    problem = describe(query.shape, key.shape, query.dtype, query.device, pattern, 1.0)
    return "eager" if _choose(problem, _named) is eager else "portable"


@functools.lru_cache(maxsize=1024)
def _choose(problem: Problem, named: str | None) -> ModuleType:
    if named == "eager" or (named is None and problem.hardware is None) or problem in _failed:
        return eager
    reason = OBJECTIONS["portable"](problem)
    if reason is not None:
        if named is not None and problem.dim > 0:
            raise UnsupportedError(f"backend 'portable' {reason}")
        return eager
    try:
        return importlib.import_module(".portable.halves", __package__)
    except (ImportError, AttributeError) as error:  # No Triton, or one whose names have moved.
        if named is not None:
            raise
        _warn_once("portable", f"cannot be imported ({error})")
        return eager


def _serve(problem: Problem, method: str, *arguments: Any) -> Tensor:
    if _is_elsewhere(problem):
        with torch.cuda.device(problem.device):
            return _serve(problem, method, *arguments)
    try:
        return getattr(_choose(problem, _named), method)(problem, *arguments)
    except CompileError as error:
        if _named is not None:
            raise
        _failed.add(problem)
        _choose.cache_clear()
        _warn_once("portable", str(error))
    return getattr(eager, method)(problem, *arguments)
