"""Operations that take whole blocks. Each is what a function of PyTorch's does to the grid of their places."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._core.patterns.checks import integer
from . import _autograd as ops
from ._checks import Shape, check_room, check_same, is_same, negative_dim, padded, reserve
from ._layout import Layout, as_layout, layout_shape
from ._operators import sparse_route
from ._stored import S

Arrange = Callable[[Tensor], Tensor]


def _route(layout: Layout, arrange: Arrange, target: Layout) -> tuple[Tensor, ...]:
    return tuple(sparse_route(arrange(layout._slots).flatten()[target._index[2][:, 0]], layout.count))


def _rearranged(x: S, key: str, arrange: Arrange, grid: Shape, copies: int, at: Any = None) -> S:
    """`arrange` gives a grid of shape `grid` that holds every place `copies` times. `key` and `grid` settle it."""
    check_room(grid, x.block_size)
    if at is not None:
        if not is_same(own := layout_shape("at", at), grid):
            raise ValueError(f"at must have the shape of the result's layout, {grid}, got {own}")
        check_same("device", "the tensor", x.device, "at", at.device)
    layout, limit = x._layout, None if at is None else as_layout("at", at)

    def make() -> tuple[Layout, tuple[Tensor, ...]]:
        reserve(grid, x.device, layout.count * copies if limit is None else 0, x.block_size**2 * x.dtype.itemsize)
        mask = arrange(layout._slots) >= 0
        target = Layout._counted(mask, layout.count * copies) if limit is None else Layout(mask & limit.mask)
        return target, _route(layout, arrange, target)

    target, route = layout._recall(key, make, limit, grid)
    return x._of(ops.collect(x._values, route, False), target)


def expanded(x: S, target: Layout) -> S:
    """Under a layout to whose batch `x` broadcasts, with zeros where it has no block."""
    layout, grid = x._layout, target._grid
    route = layout._recall("at", lambda: _route(layout, lambda slots: slots.expand(grid), target), target)
    return x._of(ops.collect(x._values, route, False), target)


def _sizes(name: str, given: tuple[Any, ...], least: int) -> Shape:
    """From separate arguments, or from one sequence."""
    listed = given[0] if len(given) == 1 and isinstance(given[0], (tuple, list)) else given
    return tuple([integer(name, size, least) for size in listed])


def repeat(x: S, given: tuple[Any, ...], at: Any) -> S:
    repeats = _sizes("repeats", given, 0)
    if len(repeats) < x.ndim:
        raise ValueError(f"repeats must have an entry for each axis of shape {tuple(x.shape)}, got {repeats}")
    grid = tuple([size * times for size, times in zip(padded(x._layout._grid, len(repeats)), repeats, strict=True)])
    return _rearranged(x, "repeat", lambda slots: slots.repeat(repeats), grid, math.prod(repeats), at)


def repeat_interleave(x: S, repeats: Any, dim: Any, at: Any) -> S:
    times, axis, grid = integer("repeats", repeats, 0), negative_dim(dim, x.ndim), x._layout._grid
    if axis >= -2:
        raise ValueError(f"dim must be a batch axis of shape {tuple(x.shape)}, got {dim}")
    grid = *grid[:axis], grid[axis] * times, *grid[axis + 1 :]
    return _rearranged(x, "interleave", lambda s: s.repeat_interleave(times, axis), grid, times, at)


def split(x: S, partitions: Any) -> S:
    parts, (*batch, last, rows, columns) = integer("partitions", partitions, 1), padded(x._layout._grid, 3)
    if columns % parts != 0:
        raise ValueError(f"the {columns} block columns must be divisible by partitions, got {parts}")
    cut, grid = (*batch, last, rows, parts, columns // parts), (*batch, last * parts, rows, columns // parts)
    return _rearranged(x, "split", lambda s: s.reshape(cut).transpose(-3, -2).reshape(grid), grid, 1)


def merge(x: S, partitions: Any) -> S:
    parts, (*batch, last, rows, columns) = integer("partitions", partitions, 1), padded(x._layout._grid, 3)
    if last % parts != 0:
        raise ValueError(f"the last batch size of shape {tuple(x.shape)} must be divisible by partitions, got {parts}")
    cut, grid = (*batch, last // parts, parts, rows, columns), (*batch, last // parts, rows, columns * parts)
    return _rearranged(x, "merge", lambda s: s.reshape(cut).transpose(-3, -2).reshape(grid), grid, 1)


def reshape(x: S, given: tuple[Any, ...]) -> S:
    shape, layout, entries = _sizes("shape", given, -1), x._layout, math.prod(x._batch)
    known = math.prod([size for size in shape[:-2] if size != -1])
    batch = tuple([entries // max(known, 1) if size == -1 else size for size in shape[:-2]])
    is_clear = len([size for size in shape if size == -1]) <= (1 if known else 0)
    if not (is_clear and is_same(shape[-2:], tuple(x.shape[-2:])) and math.prod(batch) == entries):
        raise ValueError(f"reshape changes only the batch axes, so {tuple(x.shape)} cannot become {shape}")
    if is_same(batch, x._batch):
        return x
    grid = *batch, *layout._grid[-2:]
    made = layout._recall("reshape", lambda: Layout._counted(layout.mask.reshape(grid), layout.count), None, grid)
    return x._of(x._values, made)
