"""`merge` and its gradients, each in one pass over memory. Written in the tile language."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .... import tile
from ....tile import language as ntl
from ..residual import SHIFTS, decode_bits, encode_bits

_ROWS = tile.Symbol("rows", constexpr=True)
_ELEMENTS = 2048  # Per program and tensor.


def _arrangement(shift: tile.Tensor, *tensors: tile.Tensor) -> Any:
    """Tile by rows. The first tensor has a vector for each row. The others have that too, or a number."""
    yield shift
    for tensor in tensors:
        if tensor.ndim == tensors[0].ndim:
            yield tensor.flatten(end_dim=-1).tile((_ROWS, -1)).squeeze(1)
        else:
            yield tensor.flatten().tile((_ROWS,))


def _sums(logs: Any) -> Any:
    """Return the lses' maximum and their sum of exponentials, apart: a huge lse would absorb the log of the sum."""
    row_max = logs[0]
    for log in logs[1:]:
        row_max = ntl.maximum(row_max, log)
    row_max = ntl.where(row_max == -math.inf, 0.0, row_max)
    total = ntl.zeros_like(row_max)
    for log in logs:
        total += ntl.exp(log - row_max)
    return row_max, total


def _weighted(value: Any, log: Any, row_max: Any, total: Any) -> Any:
    """Weigh a branch's value by its lse. A branch that saw nothing gives 0, whatever its value."""
    return ntl.where(log == -math.inf, 0.0, ntl.exp(log - row_max) / total * value)


def _widened(part: Any, residual: Any, shift: Any) -> Any:
    """Return a branch's output in float32, as `residual.restore` does. A shift of 0 means that it has no residual."""
    wide = part.to(ntl.float32)
    if shift > 0:
        precise = decode_bits(wide.to(ntl.int32, bitcast=True), residual.to(ntl.int32), shift)
        wide = ntl.where(ntl.abs(wide) > 0.0, precise.to(ntl.float32, bitcast=True), wide)
    return wide


def _merge(shift: Any, out: Any, lse: Any, out_residual: Any, *branches: Any) -> None:
    """Merge branches, each of which is an output, an lse and a residual."""
    row_max, total = _sums(branches[1::3])
    merged = ntl.zeros(out.shape, ntl.float32)
    for part, log, residual in zip(branches[::3], branches[1::3], branches[2::3], strict=True):
        merged += _weighted(_widened(part, residual, shift), log[:, None], row_max[:, None], total[:, None])
    out, lse = merged, row_max + ntl.log(total)
    if shift > 0:
        out_residual = (encode_bits(merged.to(ntl.int32, bitcast=True), shift) >> 16).to(ntl.int8)


def _merge_backward(shift: Any, grad: Any, grad_lse: Any, *branches: Any) -> None:
    """Write the gradients of each branch's output and lse, which follow it among the arguments."""
    row_max, total = _sums(branches[1::5])
    wide, delta = grad.to(ntl.float32), grad_lse
    for part, log, residual in zip(branches[::5], branches[1::5], branches[2::5], strict=True):
        delta -= _weighted(ntl.sum(wide * _widened(part, residual, shift), 1), log, row_max, total)
    for part, log, residual, grad_part, grad_log in zip(
        branches[::5], branches[1::5], branches[2::5], branches[3::5], branches[4::5], strict=True
    ):
        grad_part = _weighted(wide, log[:, None], row_max[:, None], total[:, None])
        grad_log = _weighted(ntl.sum(wide * _widened(part, residual, shift), 1) + delta, log, row_max, total)


def _restore(shift: Any, part: Any, residual: Any, wide: Any) -> None:
    wide = _widened(part, residual, shift)


@functools.cache
def _kernel(application: Callable[..., None], ranks: tuple[int, ...]) -> Callable[..., None]:
    """Make a kernel whose tensors share their sizes, so that a row's coordinates are divided out only once."""
    sizes = [*(tile.Symbol(f"size_{at}") for at in range(ranks[0] - 1)), tile.Symbol("dim", constexpr=True)]
    tensors = tile.Tensor(0, constexpr=True), *(tile.Tensor(shape=sizes[:rank]) for rank in ranks)
    return tile.make(_arrangement, application, tensors, num_warps=4, num_stages=1)


def _launch(application: Callable[..., None], has_residuals: bool, *tensors: Tensor) -> None:
    dim, shift = tensors[0].shape[-1], SHIFTS[tensors[0].dtype] if has_residuals else 0
    rows = max(_ELEMENTS >> (dim - 1).bit_length(), 1)
    _kernel(application, tuple(tensor.ndim for tensor in tensors))(shift, *tensors, dim, rows)


def _interleaved(branches: Sequence[Tensor], residuals: Sequence[Tensor], *more: Sequence[Tensor]) -> list[Tensor]:
    """Order the tensors branch by branch. Without residuals, the outputs stand in for them and are not read."""
    columns = branches[::2], branches[1::2], residuals or branches[::2], *more
    return [tensor for row in zip(*columns, strict=True) for tensor in row]


def _like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def restore(out: Tensor, residual: Tensor) -> Tensor:
    wide = out.new_empty(out.shape, dtype=torch.float32)
    _launch(_restore, True, out, residual, wide)
    return wide


def forward(branches: Sequence[Tensor], residuals: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the merged output, lse and residual. `branches` are outputs and their float32 lses, in turn."""
    out, lse, residual = _like(branches[0]), _like(branches[1]), _like(residuals[0]) if residuals else None
    _launch(
        _merge, bool(residuals), out, lse, out if residual is None else residual, *_interleaved(branches, residuals)
    )
    return out, lse, residual


def backward(branches: Sequence[Tensor], residuals: Sequence[Tensor], grad: Tensor, grad_lse: Tensor) -> list[Tensor]:
    grads = [_like(tensor) for tensor in branches]
    _launch(
        _merge_backward, bool(residuals), grad, grad_lse, *_interleaved(branches, residuals, grads[::2], grads[1::2])
    )
    return grads
