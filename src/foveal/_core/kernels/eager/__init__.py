"""The `eager` backend: it runs a plan as batched PyTorch calls, on any device and in any float dtype."""

from __future__ import annotations

import contextlib

import torch

from ...planning.problem import PLAIN, Problem
from ..contract import Gradients, GradOutputs, Inputs, NeedsGrad, Outputs
from . import plain, scored
from .steps import skips_keys, tiling

__all__ = ["backward", "forward", "reads_residual", "tiling"]


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Return a context that turns autocast off, so that products keep the dtype they are given."""
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def reads_residual(problem: Problem) -> bool:
    """Return False: backward recomputes the softmax, and never reads the output or its residual."""
    return False


def forward(problem: Problem, inputs: Inputs, outputs: Outputs) -> None:
    """Fill `outputs`. Padding may hold NaN, so it is zeroed first unless no tile would read it."""
    selection = inputs.selection
    if selection is not None and selection.rule.has_padding:
        inputs = inputs._replace(query=selection.cleared(inputs.query, of_keys=False))
        if not (skips_keys(problem.device) and selection.key_lengths.all()):
            inputs = inputs.cleared()
    with without_autocast(problem.device):
        (plain if problem.scoring is PLAIN else scored).forward(problem, inputs, outputs)


def backward(
    problem: Problem, inputs: Inputs, outputs: Outputs, grad_outputs: GradOutputs, needs_grad: NeedsGrad
) -> Gradients:
    """Return the gradients that `needs_grad` asks for."""
    with without_autocast(problem.device):
        return (plain if problem.scoring is PLAIN else scored).backward(
            problem, inputs, outputs, grad_outputs, needs_grad
        )
