"""Checks that read a tensor's values, and so wait for a GPU as blksprs does. `disable_validation` skips them."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._core.ops.autograd import is_plain
from ..._core.patterns.checks import is_capturing
from .switches import switches


def is_read(tensor: Tensor) -> bool:
    """Whether validation is on and the host can look at the tensor, which has elements."""
    if torch.compiler.is_compiling() or not switches.validates:
        return False
    return is_plain(tensor) and not is_capturing(tensor.device) and tensor.numel() > 0


def outlier(tensor: Tensor, highest: int) -> int | None:
    """A value that is not from 0 to `highest`, if there is one and the tensor is read."""
    if not is_read(tensor):
        return None
    low, high = torch.stack(tensor.aminmax()).tolist()
    return low if low < 0 else high if high > highest else None


def check_indices(name: str, indices: Tensor, axis: int, size: int) -> None:
    if (found := outlier(indices, size - 1)) is not None:
        raise IndexError(f"{name} holds {found}, which is out of bounds for dimension {axis} with size {size}")


def check_binary(name: str, tensor: Tensor) -> None:
    if tensor.dtype != torch.bool and is_read(tensor):
        is_other = (tensor != 0) & (tensor != 1)
        if is_other.any():
            raise ValueError(f"{name} must hold only 0 or 1, got {tensor[is_other][0].item()}")
