"""An exchange as one node of the autograd graph.

With one node, every rank makes its transfers in the same order whatever pieces it has, and checkpointing recomputes
before any of them starts.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.kernels.contract import GradOutputs, Save
from .._core.kernels.eager import without_autocast
from .._core.ops.autograd import Derivatives, Direct, Operation
from .._core.patterns.prepared import Prepared
from .._runtime.torch_compat import disable_dispatch_modes, pytree
from ._pieces import Exchange, Job, Kernels


@contextlib.contextmanager
def _without_modes(device: torch.device) -> Iterator[None]:
    """Turn off autocast and dispatch modes. A mode would see buffers that transfers and kernels fill unseen."""
    with disable_dispatch_modes(), without_autocast(device):
        yield


def run_exchange(exchange: Exchange, job: Job, rank: int, *tensors: Tensor) -> tuple[Tensor, Tensor]:
    """Return this rank's output and lse. `tensors` are query, key, value and the terms."""
    is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return Direct.apply(_EXCHANGE, (exchange, job, rank, Save.FOR_BACKWARD if is_recorded else Save.NOTHING), *tensors)


def _forward(ctx: Any, call: tuple[Exchange, Job, int, Save], *tensors: Tensor) -> tuple[Tensor, Tensor]:
    exchange, job, rank, save = call
    with _without_modes(tensors[0].device):
        tensors = tuple(tensor.resolve_neg() for tensor in tensors)
        out, lse, kept = exchange.forward(Kernels(job, rank, tensors[3:], save=save), tensors[:3])
    watched = [] if isinstance(job.pattern, Prepared) else job.pattern._tensors()  # For changes in place.
    saved, ctx.layout = pytree.tree_flatten((lse, list(tensors[3:]), kept, watched))
    ctx.save_for_backward(*saved)
    ctx.set_materialize_grads(True)
    ctx.call, ctx.dtypes = (exchange, job, rank), [tensor.dtype for tensor in tensors]
    return out, lse


def _backward(ctx: Any, needs_grad: Sequence[bool], grad: Tensor, grad_lse: Tensor) -> Derivatives:
    """Run the backward exchange as a node too. `lse` ties it to the inputs, so that differentiating it raises."""
    lse, terms, kept, _ = pytree.tree_unflatten(ctx.saved_tensors, ctx.layout)
    return Direct.apply(_GRADIENTS, (*ctx.call, terms, kept, needs_grad, ctx.dtypes), grad, grad_lse, lse)


def _exchange_gradients(_ctx: Any, call: tuple[Any, ...], grad: Tensor, grad_lse: Tensor, _lse: Tensor) -> Derivatives:
    exchange, job, rank, terms, kept, needs_grad, dtypes = call
    with _without_modes(grad.device):
        kernels = Kernels(job, rank, terms, needs_grad)
        grad_outputs = GradOutputs(grad.resolve_neg(), grad_lse.resolve_neg() if job.return_lse else None)
        grads = [*exchange.backward(kernels, kept, grad_outputs), *kernels.totals]
        return tuple(None if g is None else g.to(dtype) for g, dtype in zip(grads, dtypes, strict=True))


_EXCHANGE = Operation("distributed attention", _forward, _backward)
_GRADIENTS = Operation("distributed attention", _exchange_gradients)
