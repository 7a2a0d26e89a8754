"""Running `merge`'s kernels. Where one gives None, PyTorch's operations take over."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..dispatch import Site, portable_or_eager
from ..kernels.residual import restore
from ..kernels.support import cannot_sum

_MOST_BRANCHES, _WIDEST = 8, 2048  # Each count is a kernel of its own, and a program holds whole vectors.
KERNELS = portable_or_eager("_core.kernels.common.merging", None, cannot_sum)


def _site(out: Tensor) -> Site:
    return Site(out.device, out.dtype)


def can_serve(branches: Sequence[Tensor]) -> bool:
    """Whether the kernels take these branches, which are outputs and their lses in turn."""
    out = branches[0]
    is_small = len(branches) <= 2 * _MOST_BRANCHES and out.shape[-1] <= _WIDEST
    has_kernel = out.numel() > 0 and KERNELS.choose(_site(out), None).backend != "eager"
    return has_kernel and is_small and all(lse.dtype == torch.float32 for lse in branches[1::2])


def restored(out: Tensor, residual: Tensor | None) -> Tensor:
    """Return `restore(out, residual)`, in one pass over memory where a kernel can serve."""
    is_served = residual is not None and can_serve([out])
    wide = KERNELS.call(_site(out), "restore", out, residual) if is_served else None
    return restore(out, residual) if wide is None else wide


def forward(branches: Sequence[Tensor], residuals: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """`residuals` has one for every output, or none."""
    return KERNELS.call(_site(branches[0]), "forward", branches, residuals)


def backward(branches: Sequence[Tensor], residuals: Sequence[Tensor], *grad_outputs: Tensor) -> list[Tensor] | None:
    return KERNELS.call(_site(branches[0]), "backward", branches, residuals, *grad_outputs)
