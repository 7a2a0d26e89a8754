"""To and from PyTorch's block-compressed sparse rows. Both ways wait for the device."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._core.ops.autograd import Derivatives, Direct, Operation
from ._checks import checked_block_size
from ._conversion import values_at
from ._layout import Layout
from ._stored import S, Stored


def _compress(ctx: Any, shape: torch.Size, values: Tensor, starts: Tensor, columns: Tensor) -> Tensor:
    """Build a BSR tensor. PyTorch's derivative makes every gradient dense, and fails on a GPU in deterministic mode."""
    ctx.save_for_backward(starts, columns)
    ctx.set_materialize_grads(True)
    ctx.shape = values.shape
    own = values.clone(memory_format=torch.contiguous_format)  # Autograd would miss writes to shared values.
    return torch.sparse_bsr_tensor(starts, columns, own, shape, device=own.device, check_invariants=False)


def _compress_backward(ctx: Any, _needs_grad: Any, grad: Tensor) -> Derivatives:
    (starts, columns), block = ctx.saved_tensors, ctx.shape[-1]
    is_alike = grad.layout == torch.sparse_bsr and grad.values().shape == ctx.shape
    if is_alike and torch.equal(grad.crow_indices(), starts) and torch.equal(grad.col_indices(), columns):
        return Direct.apply(_VALUES, None, grad), None, None
    rows = torch.repeat_interleave(starts.diff().flatten(), output_size=columns.numel())
    blocks = grad.to_dense().reshape(starts[..., 1:].numel(), block, grad.shape[-1] // block, block)
    return blocks[rows, :, columns.flatten()].view(ctx.shape), None, None


def _copy_values(ctx: Any, _options: None, tensor: Tensor) -> Tensor:
    """Copy a BSR tensor's values. PyTorch's derivative cannot be differentiated, and does not say so."""
    ctx.save_for_backward(tensor.crow_indices(), tensor.col_indices())
    ctx.set_materialize_grads(True)
    ctx.shape = tensor.shape
    return tensor.values().clone()


def _values_backward(ctx: Any, _needs_grad: Any, grad: Tensor) -> Derivatives:
    return (Direct.apply(_COMPRESS, ctx.shape, grad, *ctx.saved_tensors),)


_COMPRESS = Operation("to_bsr", _compress, _compress_backward)
_VALUES = Operation("from_bsr", _copy_values, _values_backward)


def to_bsr(x: Stored) -> Tensor:
    layout, block, mask = x._layout, x.block_size, x._layout.mask
    counts = mask.sum((-2, -1))
    most = int(counts.max()) if counts.numel() else 0
    if most * counts.numel() != layout.count:
        absent = ~mask.flatten(-2)
        mask = mask | (absent & (absent.cumsum(-1) <= most - counts[..., None])).view_as(mask)
        layout = Layout(mask)
    starts = torch.nn.functional.pad(mask.sum(-1).cumsum(-1), (1, 0))
    columns = (layout._index[2][:, 0].long() % max(layout.shape[-1], 1)).view(*x._batch, most)
    values = values_at(x, layout).reshape(*x._batch, most, block, block)
    return Direct.apply(_COMPRESS, x.shape, values, starts, columns)


def from_bsr(kind: type[S], tensor: Any) -> S:
    if not isinstance(tensor, Tensor) or tensor.layout != torch.sparse_bsr:
        found = tensor.layout if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"tensor must have the layout torch.sparse_bsr, got {found}")
    values = Direct.apply(_VALUES, None, tensor)
    starts, columns = tensor.crow_indices().long(), tensor.col_indices().long()
    if tensor.dense_dim() or values.shape[-1] != values.shape[-2]:
        sides = tuple(values.shape[columns.ndim :])
        raise ValueError(f"tensor must have square blocks and no dense dimensions, got blocks of {sides}")
    block, (*batch, height, width) = checked_block_size(values.shape[-1], "the block size"), tensor.shape
    grid, entries, each = (*batch, height // block, width // block), math.prod(batch), columns.shape[-1]
    lengths = starts.diff()
    is_shaped = not (height % block or width % block) and lengths.shape == grid[:-1]
    is_shaped = is_shaped and columns.shape == values.shape[:-2] == (*batch, each)
    if not is_shaped or (lengths < 0).any() or starts[..., 0].any() or (starts[..., -1] != each).any():
        raise ValueError(
            f"tensor's row indices do not describe its {each} blocks of {block} in shape {tuple(tensor.shape)}"
        )
    if ((columns < 0) | (columns >= grid[-1])).any():
        raise ValueError(f"tensor's column indices must be from 0 to {grid[-1] - 1}")
    cells = torch.repeat_interleave(lengths.flatten(), output_size=entries * each) * grid[-1] + columns.flatten()
    mask = torch.zeros(math.prod(grid), dtype=torch.bool, device=values.device).index_fill_(0, cells, True)
    layout, values = Layout(mask.view(grid)), values.reshape(entries * each, block, block)
    if layout.count != len(values):
        raise ValueError(f"tensor lists a block twice: {len(values)} blocks lie in {layout.count} places")
    return kind._of(values[cells.argsort()] if (cells.diff() < 0).any() else values, layout)
