"""A pattern as tiles of queries with the keys that cover them, and its test of those pairs. Sizes may be symbolic."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..patterns import Causal, Everything, Mask, Partition, Pattern, Prefix, Window
from ..patterns.axis_window import AxisWindow, on_keys
from ..patterns.cells import CELL, Cells
from ..patterns.joins import Intersection, Joined, Union
from ..patterns.on_grid import Cropped, Span
from ..patterns.prepared import Prepared
from ..patterns.windowed import Windowed

_MOST_ROWS = {1: 128, 2: 16, 3: 8}  # Of a tile along one axis, by the number of axes.
_ENDLESS = 2**31


def _modulo(numbers: Tensor, size: int) -> Tensor:
    """The exporter cannot translate `%` by a symbolic size."""
    return numbers - numbers // size * size


class Tiles(NamedTuple):
    rows: Tensor
    """`[tiles, rows]` query numbers. Padding repeats a query."""
    columns: Tensor
    exists: Tensor
    """`[tiles, columns]` key numbers, and whether each is a key that its tile does not have already."""
    places: Tensor
    """Where each query lies among all tiles' rows."""


class Pairs(NamedTuple):
    """`[tiles, rows, 1]` query numbers and `[tiles, 1, columns]` key numbers, and the two token shapes."""

    rows: Tensor
    columns: Tensor
    queries: Sequence[int]
    keys: Sequence[int]

    def places(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the queries' and the keys' coordinates on each axis."""
        for axis in range(len(self.keys)):
            sides = (self.rows, self.queries), (self.columns, self.keys)
            query, key = (_modulo(numbers // math.prod(shape[axis + 1 :]), shape[axis]) for numbers, shape in sides)
            yield query, key

    def lined_up(self, to_end: bool) -> Tensor:
        """Return the number of the key that each query lines up with."""
        return self.rows + (math.prod(self.keys) - math.prod(self.queries)) if to_end else self.rows

    def ahead(self, to_end: bool) -> Tensor:
        return self.columns - self.lined_up(to_end)

    def look_up(self, tensor: Tensor) -> Tensor:
        """Return these pairs of a tensor that broadcasts to `[..., queries, keys]`."""
        tensor = tensor[(None,) * (4 - tensor.ndim)]
        rows, columns = _modulo(self.rows, tensor.shape[2]), _modulo(self.columns, tensor.shape[3])
        return tensor.flatten(2)[:, :, rows * tensor.shape[3] + columns]


def _is_bounded(pattern: Pattern) -> bool:
    is_band = isinstance(pattern, Window) and pattern.left is not None and pattern.right is not None
    return is_band or isinstance(pattern, (Windowed, Prefix))


def covering_parts(pattern: Pattern) -> list[Pattern]:
    """Return windows and prefixes that hold all of a pattern's pairs between them, or else just `Everything`."""
    if isinstance(pattern, Prepared):
        return covering_parts(pattern.pattern)
    if isinstance(pattern, Cropped) and isinstance(pattern.pattern, Prefix):  # Cropping only lowers the keys' numbers.
        return [pattern.pattern]
    if not isinstance(pattern, Joined):
        return [pattern if _is_bounded(pattern) else Everything()]
    covers = [covering_parts(_within(part, pattern)) for part in pattern.parts]
    bounded = [cover for cover in covers if _is_bounded(cover[0])]
    if isinstance(pattern, Union):
        return [part for cover in covers for part in cover] if len(bounded) == len(covers) else [Everything()]
    return (bounded or covers)[0]


def _within(part: Pattern, join: Joined) -> Pattern:
    """Return a window that is open ahead as far as a `Causal` beside it leaves it."""
    is_open = isinstance(join, Intersection) and isinstance(part, Window) and part.right is None
    if isinstance(part, Window) and is_open and Causal(part.align) in join.parts:
        return Window(part.left, 0, part.align)
    return part


def _cut(
    sizes: tuple[int, int], step: AxisWindow, reach: int, starts: Callable[[Tensor], Tensor], device: torch.device
) -> Tiles:
    """Cut one axis of this many queries and keys into tiles of `step.stride` queries, each with `reach` keys.

    Tiles lie in the residue classes of `step.dilation`, from `step.origin` on. `starts` gives queries' first keys.
    """
    (queries, keys), rows, dilation = sizes, step.stride, step.dilation
    arange, lead = functools.partial(torch.arange, device=device), -step.origin % rows
    tiles = arange(((queries + lead * dilation - 1) // (rows * dilation) + 1) * dilation)[:, None]
    own = ((tiles // dilation * rows + arange(rows) - lead) * dilation + tiles % dilation).clamp(0, queries - 1)
    steps = arange(torch.sym_min(reach, (keys + dilation - 1) // dilation)) * dilation
    columns, numbers = starts(own[:, :1]) + steps, arange(queries)
    columns = _modulo(columns, keys) if step.edge == "wrap" else columns
    position = numbers // dilation + lead
    places = (position // rows * dilation + numbers % dilation) * rows + position % rows
    return Tiles(own, columns.clamp(max=keys - 1), columns < keys, places)


def _cut_window(window: AxisWindow, sizes: tuple[int, int], most: int, device: torch.device) -> Tiles:
    queries, keys = sizes
    rows = window.stride * max(min(window.size, most) // window.stride, 1)
    reach, ends = window.size + rows - window.stride, window.ends if window.edge == "wrap" else window.bounds
    if queries != keys:  # Under a dilation, neighbours then see different classes.
        rows = most if window.dilation == 1 else 1
        reach = window.size + ((rows - 1) * keys + queries - 1) // queries
    return _cut(sizes, window._replace(stride=rows), reach, lambda own: ends(on_keys(own, *sizes), keys)[0], device)


def _combined(outer: Tiles, inner: Tiles, sizes: tuple[int, int]) -> Tiles:
    """Return the tiles of the earlier axes and one more, which has this many queries and keys."""

    def product(first: Tensor, second: Tensor, join: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        return join(first[:, None, :, None], second[None, :, None]).flatten(2).flatten(0, 1)

    (tiles, rows), above = inner.rows.shape, outer.rows.shape[1]
    tile = (outer.places // above * tiles)[:, None] + inner.places // rows
    return Tiles(
        product(outer.rows * sizes[0], inner.rows, operator.add),
        product(outer.columns * sizes[1], inner.columns, operator.add),
        product(outer.exists, inner.exists, operator.and_),
        ((tile * above + _modulo(outer.places, above)[:, None]) * rows + inner.places % rows).flatten(),
    )


def tiles_for(part: Pattern, queries: Sequence[int], keys: Sequence[int], device: torch.device) -> Tiles:
    """Return tiles that hold the pairs of one of the `covering_parts`."""
    sizes = math.prod(queries), math.prod(keys)
    if isinstance(part, Windowed) and not (isinstance(part, Partition) and len(keys) == 1):
        axes = list(zip(queries, keys, strict=True))
        tiles, *more = (
            _cut_window(*each, _MOST_ROWS[len(keys)], device)
            for each in zip(part._windows(len(keys)), axes, strict=True)
        )
        for inner, own in zip(more, axes[1:], strict=True):
            tiles = _combined(tiles, inner, own)
        return tiles
    if not isinstance(part, (Window, Partition)):
        rows, columns = torch.arange(sizes[0], device=device), torch.arange(sizes[1], device=device)[None]
        columns = columns[:, : max(part.n, 1)] if isinstance(part, Prefix) else columns
        return Tiles(rows[None], columns, columns >= 0, rows)
    shift = sizes[1] - sizes[0] if part.align == "end" else 0
    if isinstance(part, Partition):
        (window,) = part._windows(1)
        step, reach, low = window._replace(origin=window.origin - shift), window.size, lambda own: part._bounds(own)[0]
    else:
        left, right = min(part.left or 0, _ENDLESS), min(part.right or 0, _ENDLESS)
        step = AxisWindow(1, min(left + right + 1, _MOST_ROWS[1]), 1, False)
        reach, low = left + right + step.stride, lambda own: own - left
    return _cut(sizes, step, reach, lambda own: low(own + shift).clamp_min(0), device)


def _in_window(window: AxisWindow, query: Tensor, key: Tensor, sizes: tuple[int, int]) -> Tensor:
    low, high = window.ends(on_keys(query, *sizes), sizes[1])
    ahead = _modulo(key - low, sizes[1]) if window.edge == "wrap" else key - low
    is_within = (ahead >= 0) & (ahead < high - low)
    return is_within if window.dilation == 1 else is_within & (ahead % window.dilation == 0)


def sees(pattern: Pattern, pairs: Pairs) -> Tensor:
    """Return bools that broadcast to `[batch, heads, tiles, rows, columns]`."""
    tests: Any
    if isinstance(pattern, Prepared):
        return sees(pattern.pattern, pairs)
    if isinstance(pattern, Joined):
        tests = (sees(part, pairs) for part in pattern.parts)
        return functools.reduce(operator.or_ if isinstance(pattern, Union) else operator.and_, tests)
    if isinstance(pattern, Cropped):
        rows, columns = Span(*pattern.rows).numbers(pairs.rows), Span(*pattern.columns).numbers(pairs.columns)
        return sees(pattern.pattern, Pairs(rows, columns, (pattern.queries,), (pattern.keys,)))
    if isinstance(pattern, Mask):
        return pairs.look_up(pattern.visible)
    if isinstance(pattern, Cells):
        cells = pairs._replace(rows=pairs.rows // CELL, columns=pairs.columns // CELL).look_up(pattern.ids).long()
        byte = pattern.bits.flatten().long()[((cells * CELL + pairs.rows % CELL) * CELL + pairs.columns % CELL) // 8]
        return byte // byte.new_tensor([1 << bit for bit in range(8)])[pairs.columns % 8] % 2 == 1
    if isinstance(pattern, (Everything, Prefix)):
        return pairs.columns < min(getattr(pattern, "n", _ENDLESS), _ENDLESS)
    if isinstance(pattern, (Causal, Window)):
        ends = (None, 0) if isinstance(pattern, Causal) else (pattern.left, pattern.right)
        left, right = (_ENDLESS if each is None else min(each, _ENDLESS) for each in ends)
        ahead = pairs.ahead(pattern.align == "end")
        return (ahead >= -left) & (ahead <= right)
    if isinstance(pattern, Partition) and len(pairs.keys) == 1:
        low, high = pattern._bounds(pairs.lined_up(pattern.align == "end"))
        return (low <= pairs.columns) & (pairs.columns < high)
    if not isinstance(pattern, Windowed):
        raise NotImplementedError(
            f"ONNX export takes Mask and the patterns that hold no tensor or function, got {type(pattern).__name__}"
        )
    axes = zip(
        pattern._windows(len(pairs.keys)), pairs.places(), zip(pairs.queries, pairs.keys, strict=True), strict=True
    )
    return functools.reduce(operator.and_, (_in_window(window, *places, sizes) for window, places, sizes in axes))
