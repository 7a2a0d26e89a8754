"""Running `merge`'s kernels. Where one gives None, PyTorch's operations take over."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import helpers
from ..kernels.residual import restore

_MOST_BRANCHES, _WIDEST = 8, 2048  # Each count is a kernel of its own, and a program holds whole vectors.


def can_serve(branches: Sequence[Tensor]) -> bool:
    """`branches` are outputs and their lses, in turn."""
    out = branches[0]
    is_small = len(branches) <= 2 * _MOST_BRANCHES and out.shape[-1] <= _WIDEST
    return helpers.can_serve("merging", out) and is_small and all(lse.dtype == torch.float32 for lse in branches[1::2])


def restored(out: Tensor, residual: Tensor | None) -> Tensor:
    """Return `restore(out, residual)`, in one pass over memory where a kernel can serve."""
    is_served = residual is not None and can_serve([out])
    wide = helpers.run("merging", "restore", out, out, residual) if is_served else None
    return restore(out, residual) if wide is None else wide


def forward(branches: Sequence[Tensor], residuals: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """`residuals` has one for every output, or none."""
    return helpers.run("merging", "forward", branches[0], branches, residuals)


def backward(branches: Sequence[Tensor], residuals: Sequence[Tensor], *grad_outputs: Tensor) -> list[Tensor] | None:
    return helpers.run("merging", "backward", branches[0], branches, residuals, *grad_outputs)
