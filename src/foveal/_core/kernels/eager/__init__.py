"""The `eager` backend: it runs a plan as batched PyTorch calls, on any device and in any float dtype."""

from __future__ import annotations

import contextlib

import torch

from ...planning.problem import PLAIN, Problem
from ..contract import Gradients, GradOutputs, Inputs, NeedsGrad, Outputs
from . import plain, scored, steps
from .steps import cuts_sequences, tiling

__all__ = ["backward", "cuts_sequences", "forward", "reads_padding", "reads_residual", "tiling"]


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Return a context that turns autocast off, so that products keep the dtype they are given."""
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def reads_residual(problem: Problem) -> bool:
    """Return False: backward recomputes the softmax, and never reads the output or its residual."""
    return False


def reads_padding(problem: Problem) -> bool:
    """Return whether tiles may hold the padding of `Lengths`. Extra tokens are shown to padded queries too."""
    has_padding = problem.rule is not None and problem.rule.has_padding
    return has_padding and (problem.scoring.extras > 0 or not cuts_sequences(problem))


def forward(problem: Problem, inputs: Inputs, outputs: Outputs) -> None:
    """Fill `outputs`. Padding may hold NaN, so it is zeroed first unless no tile would read it."""
    if reads_padding(problem):
        inputs = inputs._replace(query=inputs.selection.cleared(inputs.query, of_keys=False))
        if not steps.skips_keys(problem.device):
            inputs = inputs.cleared()
    run = (plain if problem.scoring is PLAIN else scored).forward
    with without_autocast(problem.device):
        run(problem, inputs, outputs)


def backward(
    problem: Problem, inputs: Inputs, outputs: Outputs, grad_outputs: GradOutputs, needs_grad: NeedsGrad
) -> Gradients:
    """Return the gradients that `needs_grad` asks for. If `reads_padding`, the padding must be zeros."""
    run = (plain if problem.scoring is PLAIN else scored).backward
    with without_autocast(problem.device):
        return run(problem, inputs, outputs, grad_outputs, needs_grad)
