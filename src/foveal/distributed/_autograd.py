"""An exchange as one node of the autograd graph.

With one node, every rank makes its transfers in the same order whatever pieces it has, and checkpointing recomputes
before any of them starts.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from .._core.kernels.contract import GradOutputs, Save
from .._core.kernels.eager import without_autocast
from .._core.patterns.prepared import Prepared
from ._pieces import Exchange, Job, Kernels


@contextlib.contextmanager
def _as_written(device: torch.device) -> Iterator[None]:
    """Dispatch modes would see buffers that transfers and kernels fill behind their back."""
    with _disable_current_modes(), without_autocast(device):
        yield


class Exchanged(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, exchange: Exchange, job: Job, own: tuple[int, bool], *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`own` is the rank and whether backward may follow. `tensors` are query, key, value and the terms."""
        rank, save = own[0], Save.FOR_BACKWARD if own[1] else Save.NOTHING
        with _as_written(tensors[0].device):
            tensors = tuple(tensor.resolve_neg() for tensor in tensors)
            out, lse, kept = exchange.forward(Kernels(job, rank, tensors[3:], save=save), tensors[:3])
        watched = [] if isinstance(job.pattern, Prepared) else job.pattern._tensors()  # For changes in place.
        saved, ctx.layout = pytree.tree_flatten((lse, list(tensors[3:]), kept, watched))
        ctx.save_for_backward(*saved)
        ctx.call, ctx.needs_grad, ctx.dtypes = (
            (exchange, job, rank),
            ctx.needs_input_grad[3:],
            [t.dtype for t in tensors],
        )
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        lse, terms, kept, _ = pytree.tree_unflatten(ctx.saved_tensors, ctx.layout)
        return None, None, None, *_Backward.apply((ctx, terms, kept), grad, grad_lse, lse)


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, call: Any, grad: Tensor, grad_lse: Tensor, lse: Tensor) -> tuple[Tensor | None, ...]:
        """`lse` ties the gradients to the inputs, so that differentiating them raises."""
        ctx, terms, kept = call
        exchange, job, rank = ctx.call
        with _as_written(grad.device):
            kernels = Kernels(job, rank, terms, ctx.needs_grad)
            grad_outputs = GradOutputs(grad.resolve_neg(), grad_lse.resolve_neg() if job.return_lse else None)
            grads = [*exchange.backward(kernels, kept, grad_outputs), *kernels.totals]
            return tuple(None if g is None else g.to(dtype) for g, dtype in zip(grads, ctx.dtypes, strict=True))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise NotImplementedError("foveal's distributed attention has no second derivative")
