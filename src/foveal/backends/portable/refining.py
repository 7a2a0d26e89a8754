"""Launching the pass that measures backward's statistics. `hopper` uses it too."""

from __future__ import annotations

from torch import Tensor

from ...planning.problem import Problem
from ..contract import Inputs
from ..gpu.extras import extra_tensors
from ..gpu.launch import Kernel
from ..gpu.stage import Stage, pair_unit
from ..gpu.statistics import Statistics
from .launches import prepare
from .refine_kernel import refine_kernel

_refine = Kernel(refine_kernel)


def refine(problem: Problem, inputs: Inputs, grad: Tensor, stats: Statistics, stage: Stage | tuple[()]) -> None:
    """Complete statistics whose form is measured."""
    query, key, value, terms, selection = inputs
    extras, unit = extra_tensors(problem, terms), pair_unit(problem, terms)
    launches = prepare(problem, "queries", (query, grad), (key, value), extras, unit_of_pairs=unit, selection=selection)
    _refine.launch_all(launches.stream, launches.calls((stats, problem.group), stage))
