"""Choosing between `portable` and `eager` for an operation that walks a plan but is not softmax attention."""

from __future__ import annotations

import functools
import importlib
from types import ModuleType
from typing import Any
from weakref import WeakSet

import torch

from .._errors import CompileError, UnsupportedError
from .dispatch import _is_elsewhere, _warn_once
from .kernels.support import OBJECTIONS
from .planning.problem import Problem


class Family:
    """Both backends have a module of this name, with the same functions. Each takes a problem first."""

    def __init__(self, package: str, eager: str, portable: str) -> None:
        self.named: str | None = None
        """Tests set it to a backend's name. `portable` then takes CPU tensors, and raises where it would give way."""
        self._portable = portable, package
        self._eager = importlib.import_module(eager, package)
        self._failed: WeakSet[Problem] = WeakSet()
        self._choose = functools.lru_cache(maxsize=1024)(self._choose_anew)

    def backend_name(self, problem: Problem) -> str:
        return "eager" if self._choose(problem, self.named) is self._eager else "portable"

    def serve(self, problem: Problem, method: str, *arguments: Any) -> Any:
        if _is_elsewhere(problem):
            with torch.cuda.device(problem.device):
                return self.serve(problem, method, *arguments)
        try:
            return getattr(self._choose(problem, self.named), method)(problem, *arguments)
        except CompileError as error:
            if self.named is not None:
                raise
            self._failed.add(problem)
            self._choose.cache_clear()
            _warn_once("portable", str(error))
        return getattr(self._eager, method)(problem, *arguments)

    def _choose_anew(self, problem: Problem, named: str | None) -> ModuleType:
        if named == "eager" or (named is None and problem.hardware is None) or problem in self._failed:
            return self._eager
        reason = OBJECTIONS["portable"](problem)
        if reason is not None:
            if named is not None and problem.dim > 0:
                raise UnsupportedError(f"backend 'portable' {reason}")
            return self._eager
        try:
            return importlib.import_module(*self._portable)
        except (ImportError, AttributeError) as error:  # No Triton, or one whose names have moved.
            if named is not None:
                raise
            _warn_once("portable", f"cannot be imported ({error})")
            return self._eager
