"""The slots of a neighborhood's windows, which are the last axis of the unfused operations' scores.

A window's keys take slots 0 to `kernel_size - 1` on each axis, and slots are numbered row-major.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .neighborhood import Neighborhood, on_each_axis


def window(pattern: Neighborhood, rank: int) -> list[int]:
    """Return the kernel size on each axis."""
    return list(on_each_axis(pattern.kernel_size, rank))


def key_steps(pattern: Neighborhood, tokens: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor | None]:
    """Return `[queries, slots]` with each key's number minus its query's, and which slots are masked, if any are.

    It uses only PyTorch operations, so the token shape may be symbolic.
    """
    rank, steps, masked = len(tokens), None, None
    for axis, axis_window in enumerate(pattern._per_axis(rank)):
        own = axis_window.own_slots(torch.arange(tokens[axis], device=device), tokens[axis])
        ahead = torch.arange(axis_window.size, device=device) - own[:, None]
        ahead = ahead.view([ahead.shape[a // rank] if a % rank == axis else 1 for a in range(2 * rank)])
        step = ahead * (axis_window.dilation * math.prod(tokens[axis + 1 :]))
        steps = step if steps is None else steps + step
        if axis_window.causal:
            masked = ahead > 0 if masked is None else masked | (ahead > 0)
    assert steps is not None
    shape = math.prod(tokens), math.prod(steps.shape[rank:])
    return steps.reshape(shape), None if masked is None else masked.expand(steps.shape).reshape(shape)
