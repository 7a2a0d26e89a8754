"""`merge` and its gradients, each in one pass over memory. Written in the tile language."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import tile
from ...tile import language as ntl

_ROWS = tile.Symbol("rows", constexpr=True)
_ELEMENTS = 2048  # Per program and tensor.


def _arrangement(*pairs: tile.Tensor) -> Any:
    """Vectors and their lses, in turn."""
    for vectors, logs in zip(pairs[::2], pairs[1::2], strict=True):
        yield vectors.flatten(end_dim=-1).tile((_ROWS, -1)).squeeze(1)
        yield logs.flatten().tile((_ROWS,))


def _sums(logs: Any) -> Any:
    """The peak and the sum are kept apart: a huge lse would absorb the log of the sum."""
    peak = logs[0]
    for log in logs[1:]:
        peak = ntl.maximum(peak, log)
    peak = ntl.where(peak == -math.inf, 0.0, peak)
    total = ntl.zeros_like(peak)
    for log in logs:
        total += ntl.exp(log - peak)
    return peak, total


def _weighted(value: Any, log: Any, peak: Any, total: Any) -> Any:
    """A branch that saw nothing gives 0, whatever its value."""
    return ntl.where(log == -math.inf, 0.0, ntl.exp(log - peak) / total * value)


def _merge(out: Any, lse: Any, *branches: Any) -> None:
    peak, total = _sums(branches[1::2])
    merged = ntl.zeros(out.shape, ntl.float32)
    for part, log in zip(branches[::2], branches[1::2], strict=True):
        merged += _weighted(part, log[:, None], peak[:, None], total[:, None])
    out, lse = merged, peak + ntl.log(total)


def _merge_backward(grad: Any, grad_lse: Any, *branches: Any) -> None:
    """Each branch's output and lse are followed by their gradients."""
    peak, total = _sums(branches[1::4])
    wide, delta = grad.to(ntl.float32), grad_lse
    for part, log in zip(branches[::4], branches[1::4], strict=True):
        delta -= _weighted(ntl.sum(wide * part, 1), log, peak, total)
    for part, log, grad_part, grad_log in zip(
        branches[::4], branches[1::4], branches[2::4], branches[3::4], strict=True
    ):
        grad_part = _weighted(wide, log[:, None], peak[:, None], total[:, None])
        grad_log = _weighted(ntl.sum(wide * part, 1) + delta, log, peak, total)


@functools.cache
def _kernel(application: Callable[..., None], pairs: int, ndim: int) -> Callable[..., None]:
    """The tensors share their sizes, so that a row's coordinates are divided out once and not for each of them."""
    sizes = [tile.Symbol(f"size_{at}") for at in range(ndim - 1)]
    pair = tile.Tensor(shape=(*sizes, tile.Symbol("dim", constexpr=True))), tile.Tensor(shape=sizes)
    return tile.make(_arrangement, application, pair * pairs, num_warps=4, num_stages=1)


def _launch(application: Callable[..., None], *tensors: Tensor) -> None:
    dim = tensors[0].shape[-1]
    rows = max(_ELEMENTS >> (dim - 1).bit_length(), 1)
    _kernel(application, len(tensors) // 2, tensors[0].ndim)(*tensors, dim, rows)


def _like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def forward(branches: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """`branches` are outputs and their float32 lses, in turn."""
    out, lse = _like(branches[0]), _like(branches[1])
    _launch(_merge, out, lse, *branches)
    return out, lse


def backward(branches: Sequence[Tensor], grad: Tensor, grad_lse: Tensor) -> list[Tensor]:
    grads = [_like(tensor) for tensor in branches]
    pairs = ((*branches[at : at + 2], *grads[at : at + 2]) for at in range(0, len(branches), 2))
    _launch(_merge_backward, grad, grad_lse, *(tensor for pair in pairs for tensor in pair))
    return grads
