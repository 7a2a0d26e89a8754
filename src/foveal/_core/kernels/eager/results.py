"""Write the results of a step into a call's outputs."""

from __future__ import annotations

import torch

from ...planning.problem import Problem
from ..contract import Outputs
from ..residual import residual_of
from .arithmetic import Softmax
from .steps import Step, flat


def write_results(problem: Problem, step: Step, result: Softmax, outputs: Outputs) -> None:
    """Scatter a step's output and lse to its queries, with the row statistics and residual if they are wanted."""
    out, row_max, log_sum = result
    pairs = [(outputs.out, out), (outputs.lse[..., None], row_max if log_sum is None else row_max + log_sum)]
    if outputs.row_stats is not None:
        stats = row_max / problem.score_scale, torch.zeros_like(row_max) if log_sum is None else log_sum
        pairs.append((outputs.row_stats, torch.cat(stats, -1).masked_fill_(row_max == -torch.inf, 0)))
    if outputs.residual is not None:
        pairs.append((outputs.residual, residual_of(out, problem.dtype)))
    for target, values in pairs:
        step.batch.rows.write(flat(target)[step.queries], values)


def write_fully_masked(step: Step, outputs: Outputs) -> None:
    """Give a step's queries the results of those that see nothing."""
    step.batch.rows.fill(flat(outputs.lse[..., None])[step.queries], -torch.inf)
    for target in outputs.out, outputs.row_stats, outputs.residual:
        if target is not None:
            step.batch.rows.fill(flat(target)[step.queries], 0)
