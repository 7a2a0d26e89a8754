"""The gradient of a relative bias table, from that of the scores in a neighborhood's slots."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ...patterns import Neighborhood
from ...patterns.axis_window import AxisWindow
from ...planning.problem import lse_dtype

_BUDGET = 1 << 24  # Elements in flight.


def table_gradient(weights: Tensor, pattern: Neighborhood) -> Tensor:
    """Sum the slots' gradients by the key's offset from its query, into `[heads, 2 * kernel_size - 1, ...]`.

    It uses only gathers and plain sums, so it is deterministic and never waits for the device.
    """
    rank, dtype = weights.ndim - 3, lse_dtype(weights.dtype)
    windows = pattern._windows(rank)
    sizes = [window.size for window in windows]
    if weights.numel() == 0:
        return weights.new_zeros((weights.shape[-2], *(2 * size - 1 for size in sizes)), dtype=dtype)
    slots = [_slots(window, n, weights.device) for window, n in zip(windows, weights.shape[1:-2], strict=True)]
    step = max(_BUDGET // math.prod(weights.shape[2:]), 1)
    strips = (
        _sum_by_offset(strip.sum(0, dtype=dtype).unflatten(-1, sizes), -rank, own)
        for strip, own in zip(weights.split(step, 1), slots[0].split(step, 1), strict=True)
    )
    total = sum(strips, next(strips))
    for axis in range(1, rank):
        total = _sum_by_offset(total, axis - rank, slots[axis])
    return total.contiguous()


def _slots(window: AxisWindow, length: int, device: torch.device) -> Tensor:
    """Return `[3, queries]`: each query's own slot, and its first and last slot that are not masked."""
    places = torch.arange(length, device=device)
    own, (low, high) = window.own_slots(places, length), window.bounds(places, length)
    return own + torch.stack([places, low, high - 1]).sub_(places) // window.dilation


def _sum_by_offset(weights: Tensor, axis: int, places: Tensor) -> Tensor:
    """Sum over the queries along the first axis, with their slots along `axis` moved to the table's places."""
    size, shape = weights.shape[axis], list(weights.shape)
    shape[axis] = 2 * size - 1
    ahead = torch.arange(1 - size, size, device=places.device).view(-1, *(1,) * (-1 - axis))
    own, first, last = places.reshape(3, -1, *(1,) * (weights.ndim - 1))
    slots = own + ahead
    nearest = slots.clamp(first, last)
    return weights.gather(axis, nearest.expand(shape)).masked_fill_(nearest != slots, 0).sum(0)
