"""The gradient of a relative bias table, from that of the scores in a neighborhood's slots."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ...patterns import Neighborhood
from ...planning.problem import lse_dtype

_BUDGET = 1 << 24  # Elements in flight.


def table_gradient(weights: Tensor, pattern: Neighborhood) -> Tensor:
    """Sum the slots' gradients by the key's offset from its query, into `[heads, 2 * kernel_size - 1, ...]`.

    It uses only gathers and plain sums, so it is deterministic and never waits for the device.
    """
    rank, dtype = weights.ndim - 3, lse_dtype(weights.dtype)
    windows = pattern._per_axis(rank)
    sizes = [window.size for window in windows]
    if weights.numel() == 0:
        return weights.new_zeros((weights.shape[-2], *(2 * size - 1 for size in sizes)), dtype=dtype)
    own = [
        window.own_slots(torch.arange(length, device=weights.device), length)
        for window, length in zip(windows, weights.shape[1:-2], strict=True)
    ]
    step = max(_BUDGET // math.prod(weights.shape[2:]), 1)
    strips = (
        _sum_by_offset(strip.sum(0, dtype=dtype).unflatten(-1, sizes), -rank, slots, causal=windows[0].causal)
        for strip, slots in zip(weights.split(step, 1), own[0].split(step), strict=True)
    )
    total = sum(strips, next(strips))
    for axis in range(1, rank):
        total = _sum_by_offset(total, axis - rank, own[axis], causal=windows[axis].causal)
    return total.contiguous()


def _sum_by_offset(weights: Tensor, axis: int, own: Tensor, causal: bool) -> Tensor:
    """Sum over the queries along the first axis, with their slots along `axis` moved to the table's places."""
    size, shape = weights.shape[axis], list(weights.shape)
    shape[axis] = 2 * size - 1
    ahead = torch.arange(1 - size, size, device=own.device).view(-1, *(1,) * (-1 - axis))
    own = own.view(-1, *(1,) * (weights.ndim - 1))
    slots = own + ahead
    nearest = slots.clamp(min=0).clamp(max=own) if causal else slots.clamp(0, size - 1)
    return weights.gather(axis, nearest.expand(shape)).masked_fill_(nearest != slots, 0).sum(0)
