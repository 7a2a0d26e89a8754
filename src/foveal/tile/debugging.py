"""What each program of an arrangement gets, as tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from . import _inspection

__all__ = ["simulate_arrangement"]


def simulate_arrangement(
    arrangement: Callable[..., Any], tensors: Iterable[Any], device: torch.device | str | int | None = None
) -> tuple[tuple[torch.Tensor, ...], tuple[torch.Tensor, ...]]:
    """Arrange tensors whose elements are their own row-major positions. No kernel is compiled.

    Args:
        arrangement, tensors: as for `make`, but with integers for all sizes, block sizes included.
        device: where the results go. Defaults to the GPU if there is one, and otherwise to the CPU.

    Returns:
        `(sources, targets)`, each with an int64 tensor per result of the arrangement. A source is the root tensor,
        counting from 0. `target[p]` is what program `p` gets of it, with -1 for invalid elements. Both are `tensor(0)`
        for a scalar.

    Raises:
        ValueError: a result depends on a symbol.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    sources, targets = [], []
    for tensor in _inspection.arrange(arrangement, tensors):
        shape = _inspection.concrete_shape(tensor.source)
        sources.append(torch.arange(math.prod(shape), device=device).reshape(shape))
        positions = 0 if _inspection.is_scalar(tensor) else _inspection.by_program(tensor)
        targets.append(torch.as_tensor(positions, device=device))
    return tuple(sources), tuple(targets)
