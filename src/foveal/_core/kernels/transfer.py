"""Copying a plan's arrays to a device."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ..patterns.checks import is_capturing

_captured: list[Tensor] = []


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """On the current stream. A CUDA graph repeats the copy at every replay, so its source is pinned and kept."""
    source = torch.from_numpy(array)
    if not is_capturing(device):
        return source.to(device)
    _captured.append(staged := source.pin_memory())
    return staged.to(device, non_blocking=True)
