"""The slots of a neighborhood's windows, which are the last axis of the unfused operations' scores.

A window's keys take slots 0 to `kernel_size - 1` on each axis, and slots are numbered row-major.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .axis_window import on_keys
from .neighborhood import Neighborhood
from .windowed import on_each_axis


def window(pattern: Neighborhood, rank: int) -> list[int]:
    """Return the kernel size on each axis."""
    return list(on_each_axis(pattern.kernel_size, rank))


def slot_keys(
    pattern: Neighborhood, queries: Sequence[int], keys: Sequence[int], device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """Return `[queries, slots]` with each key's number, and which slots are masked, if any are. Those name some key.

    It uses only PyTorch operations, so the token shapes may be symbolic.
    """
    rank, numbers, masked = len(keys), None, None
    for axis, axis_window in enumerate(pattern._windows(rank)):
        length = keys[axis]
        low, high = axis_window.ends(on_keys(torch.arange(queries[axis], device=device), queries[axis], length), length)
        places = low[:, None] + torch.arange(axis_window.size, device=device) * axis_window.dilation
        shape = [places.shape[a // rank] if a % rank == axis else 1 for a in range(2 * rank)]
        if axis_window.causal or axis_window.edge == "cut":
            outside = ((places < 0) | (places >= high[:, None].clamp(max=length))).view(shape)
            masked = outside if masked is None else masked | outside
        step = (places if axis_window.edge == "shift" else places % length).view(shape) * math.prod(keys[axis + 1 :])
        numbers = step if numbers is None else numbers + step
    assert numbers is not None
    flat = math.prod(queries), math.prod(numbers.shape[rank:])
    return numbers.reshape(flat), None if masked is None else masked.expand(numbers.shape).reshape(flat)
