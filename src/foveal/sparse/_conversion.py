"""Between dense tensors, layouts and block sizes."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from . import _autograd as ops
from ._checks import Shape, check_dense, check_room, check_same, checked_block_size, fits, grid_of, is_same, reserve
from ._index import transposed
from ._layout import Layout, as_layout, layout_shape
from ._rearranging import expanded
from ._stored import S, Stored


def flat(x: Tensor) -> Tensor:
    """With one batch axis."""
    return x if x.ndim == 3 else x[None] if x.ndim == 2 else x.flatten(0, -3)


def unflat(x: Tensor, batch: Shape) -> Tensor:
    return x if len(batch) == 1 else x.view(*batch, *x.shape[1:])


def full(grid: Shape, device: torch.device) -> Layout:
    check_room(grid)
    return Layout._counted(torch.ones((), dtype=torch.bool, device=device).expand(grid), math.prod(grid))


def full_beside(layout: Layout, grid: Shape) -> Layout:
    """One that `layout` remembers."""
    return layout._recall("full", lambda: full(grid, layout.device), None, grid)


def widened(layout: Layout, batch: Shape) -> Layout:
    """Repeated along the batch axes that it broadcasts on."""
    if is_same(layout._grid[:-2], batch):
        return layout
    copies = math.prod(batch) // max(math.prod(layout._grid[:-2]), 1)
    grid = *batch, *layout._grid[-2:]
    check_room(grid)

    def make() -> Layout:
        reserve(grid, layout.device, layout.count * copies, 16 * 16)  # The smallest values that can follow.
        return Layout._counted(layout.mask.expand(grid), layout.count * copies)

    return layout._recall("wide", make, None, batch)


def layout_for(name: str, given: Any, owner: str, shape: Shape, block: int, device: torch.device) -> Layout:
    """A layout argument, checked against a dense shape and widened to its batch."""
    grid, own = grid_of(owner, shape, block), layout_shape(name, given)
    check_same("device", owner, device, name, given.device)
    if own[-2:] != grid[-2:] or not fits(own[:-2], grid[:-2]):
        raise ValueError(f"{name} must have shape {grid} for {owner} of shape {shape} in blocks of {block}, got {own}")
    return widened(as_layout(name, given), grid[:-2])


def from_dense(kind: type[S], x: Any, given: Any, block_size: Any) -> S:
    check_dense("x", x, 2)
    block = checked_block_size(block_size)
    layout = layout_for("layout", given, "x", tuple(x.shape), block, x.device)
    return kind._of(ops.move(flat(x), (), layout._index, block, block, 0), layout)


def sampled(x: Tensor, layout: Layout, block: int) -> Tensor:
    """The values of a dense tensor whose batch broadcasts to the layout's. Its gradient is never larger than itself."""
    if math.prod(x.shape[:-2]) == math.prod(layout._grid[:-2]):
        return ops.move(flat(x), (), layout._index, block, block, 0)
    grid = *x.shape[:-2], *layout._grid[-2:]
    own = full_beside(layout, grid)
    return expanded(Stored._of(sampled(x, own, block), own), layout)._values


def _checked_fill(fill: Any, dtype: torch.dtype) -> Any:
    if not isinstance(fill, (bool, int, float, torch.SymInt, torch.SymFloat, numbers.Real)):
        raise TypeError(f"fill_value must be a real number, got {type(fill).__name__}")
    if torch.compiler.is_compiling() or (type(fill) is int and fill == 0):
        return int(fill) if isinstance(fill, bool) else fill  # AOTInductor cannot pass a bool as a number.
    fill = int(fill) if isinstance(fill, numbers.Integral) else float(fill)
    try:
        held = torch.empty(2, dtype=dtype, device="cpu").fill_(fill)[0]  # A single one would not be checked.
    except (RuntimeError, OverflowError):
        held = None
    if held is None or not (dtype.is_floating_point or dtype.is_complex or held.item() == fill):
        raise ValueError(f"fill_value {fill} does not fit {dtype}")
    return fill


def to_dense(x: Stored, fill: Any = 0) -> Tensor:
    if torch.compiler.is_exporting() and isinstance(fill, float) and not math.isfinite(fill):
        # An AOTInductor package cannot hold such an argument of an operator.
        absent = to_dense(x._of(torch.zeros_like(x._values, dtype=torch.bool), x._layout), 1)
        return to_dense(x).masked_fill(absent, fill)
    block = x.block_size
    return unflat(ops.move(x._values, x._index, (), block, block, _checked_fill(fill, x.dtype)), x._batch)


def values_at(x: Stored, layout: Layout) -> Tensor:
    """Under a layout with the same block size, to whose batch `x` broadcasts."""
    if layout is x._layout:
        return x._values
    if is_same(layout._grid, x._layout._grid):
        return ops.move(x._values, x._index, layout._index, x.block_size, x.block_size, 0)
    return expanded(x, layout)._values


def transpose(x: S) -> S:
    layout, block = x._layout.mT, x.block_size
    return x._of(ops.move(x._values.mT, transposed(x._index), layout._index, block, block, 0), layout)


def covering(layout: Layout, block: int, new_block: int) -> Layout:
    """The blocks of another size that hold a part of any block."""

    def finer() -> Layout:
        cuts, (*batch, rows, columns) = block // new_block, layout._grid
        reserve((*batch, rows * cuts, columns * cuts), layout.device, layout.count * cuts * cuts)
        mask = layout.mask.repeat_interleave(cuts, -1).repeat_interleave(cuts, -2)
        return Layout._counted(mask, layout.count * cuts * cuts)

    if new_block == block:
        return layout
    if new_block < block:
        return layout._recall("finer", finer, None, (block // new_block,))
    joins = new_block // block
    return layout._recall("coarser", lambda: Layout(any_within(layout.mask, joins)), None, (joins,))


def any_within(mask: Tensor, size: int) -> Tensor:
    """For each square of `size`."""
    *batch, rows, columns = mask.shape
    return mask.reshape(*batch, rows // size, size, columns // size, size).any(-1).any(-2)


def reblock(x: S, block_size: Any, at: Any) -> S:
    block, shape = checked_block_size(block_size), tuple(x.shape)
    grid_of("the tensor", shape, block)
    if at is None:
        layout = covering(x._layout, x.block_size, block)
    else:
        layout = layout_for("at", at, "the tensor", shape, block, x.device)
    if layout is x._layout and block == x.block_size:
        return x
    return x._of(ops.move(x._values, x._index, layout._index, x.block_size, block, 0), layout)
