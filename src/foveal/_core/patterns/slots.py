"""The slots of a neighborhood's windows, in PyTorch operations, so that lengths may be symbolic.

A window's keys take slots 0 to `kernel_size - 1` on each axis, and slots are numbered row-major.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .neighborhood import Neighborhood


def window(pattern: Neighborhood, rank: int) -> list[int]:
    """The kernel size on each axis."""
    return [rule[0] for rule in pattern._per_axis(rank)]


def own_slots(length: int, rule: tuple[Any, ...], device: torch.device) -> Tensor:
    """For each query of one axis, the slot of the key at its own place. On a causal axis, later slots are masked."""
    size, stride, dilation, causal = rule
    place: Tensor = torch.arange(length, device=device)
    last: Any = length - 1
    if dilation > 1:
        place, last = place // dilation, (last - place % dilation) // dilation
    anchor = place
    if stride > 1:
        anchor = (place // stride * stride + (stride - 1 if causal else stride // 2)).clamp(max=last)
    start = anchor - (size - 1) if causal else (anchor - size // 2).clamp(max=last - (size - 1))
    return place - start.clamp(min=0)


def key_steps(pattern: Neighborhood, tokens: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor | None]:
    """`[queries, slots]`: the key's number minus the query's, and where any slots are masked, which."""
    rank, steps, masked = len(tokens), None, None
    for axis, rule in enumerate(pattern._per_axis(rank)):
        size, _, dilation, causal = rule
        ahead = torch.arange(size, device=device) - own_slots(tokens[axis], rule, device)[:, None]
        ahead = ahead.view([ahead.shape[a // rank] if a % rank == axis else 1 for a in range(2 * rank)])
        step = ahead * (dilation * math.prod(tokens[axis + 1 :]))
        steps = step if steps is None else steps + step
        if causal:
            masked = ahead > 0 if masked is None else masked | (ahead > 0)
    assert steps is not None
    shape = math.prod(tokens), math.prod(steps.shape[rank:])
    return steps.reshape(shape), None if masked is None else masked.expand(steps.shape).reshape(shape)
