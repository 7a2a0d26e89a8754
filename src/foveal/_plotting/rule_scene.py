"""The scene of a pattern that becomes a rule, in batch entry 0 and head 0.

Pairs are tested for one box of queries at a time. Where they are many, the mask and the totals come from a sample of
the queries.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._core.patterns import Call, Lengths, Packed, Pattern
from .._core.patterns.base import Lowering
from .._core.patterns.cells import Cells
from .._core.patterns.geometry import RANK, Indices, Triple, padded
from .._core.patterns.joins import Joined
from .._core.patterns.on_grid import OnGrid
from .._core.patterns.prepared import Prepared
from .._core.patterns.rules import Grid, Node, Sequences
from .._core.patterns.selection import Selection, block_of
from .._core.planning.selected import box_counts, census, has_narrow_blocks, rule_boxes
from .density import Density, sample_places
from .scene import GPU_BOX, Boxes, Scene

_PLANE = slice(0, 1), slice(0, 1)
_MOST_COUNTED = 1 << 30  # Pairs.
_SAMPLED_PAIRS = 1 << 28
_FEWEST_TILES = 8


@dataclass(frozen=True, init=False)
class _Tested(OnGrid):
    """An `OnGrid` that tests only the pairs which are drawn, and compresses no mask."""

    def _node(self, lowering: Lowering, sequences: Sequences | None) -> Node:
        test, token = self._tester(lowering.call), (*(0,) * RANK, 1)
        return Grid(lowering.add(lambda rows, columns, _: test(rows, columns)), (1, 1), token, token, is_computed=True)


def _slice_first_plane(pattern: Pattern) -> Pattern:
    """Return the pattern with its tensors cut down to batch entry 0 and head 0."""
    if isinstance(pattern, Prepared):
        return _slice_first_plane(pattern.pattern)
    if isinstance(pattern, Joined):
        return replace(pattern, parts=tuple(map(_slice_first_plane, pattern.parts)))
    if isinstance(pattern, OnGrid):
        return _Tested(_slice_first_plane(pattern.pattern), pattern.shape, pattern.start)
    if isinstance(pattern, Cells):
        return replace(pattern, ids=pattern.ids[_PLANE], batch=0, heads=0)
    if isinstance(pattern, Packed) or not pattern._tensors():
        return pattern
    cut = (t[:1] if isinstance(pattern, Lengths) else t[_PLANE[: max(t.ndim - 2, 0)]] for t in pattern._tensors())
    return pattern._from_numbers(pattern._numbers(), *cut)


def _make_selection(pattern: Pattern, shape: tuple[int, ...]) -> Selection:
    """Check the pattern's first plane, and lower it to a rule whose two sides have the same token shape."""
    pattern = _slice_first_plane(pattern)
    call = Call(1, 1, shape, shape, (pattern._tensors() or [torch.empty(0)])[0].device)
    if call.device.type == "meta":
        raise ValueError("plot needs data, but the pattern's tensors are on the meta device")
    pattern._check_tensors(call)
    pattern._check_values(call)
    selection = pattern._selection(call)
    if selection.rule.query_shape == selection.rule.key_shape:
        return selection
    # Only one side goes by the token axes. The other's runs of numbers could not be drawn as boxes on them.
    rule = replace(selection.rule, query_shape=padded(shape, 1), key_shape=padded(shape, 1))
    return Selection(rule, selection.tensors, call.device)


class RuleScene(Scene):
    def __init__(self, pattern: Pattern, shape: tuple[int, ...], query: tuple[int, ...]) -> None:
        self._selection = _make_selection(pattern, shape)
        rule = self._selection.rule
        gpu_box = GPU_BOX // 2 if has_narrow_blocks(rule) else GPU_BOX
        super().__init__(shape, query, rule.query_shape[:-1] == (1, 1), gpu_box)
        self._numbers = torch.arange(self.tokens, device=self._selection.device).view(rule.query_shape)
        self.has_planes = bool(rule.grids) or rule.has_lengths
        self.query_box, self.key_box = rule_boxes(rule, self.box_tokens, self.box_tokens)
        self.is_estimated = self.tokens**2 > _MOST_COUNTED
        counts = box_counts(rule.query_shape, self.query_box)
        numbers = np.arange(math.prod(counts))
        if self.is_estimated:
            numbers = sample_places(max(_SAMPLED_PAIRS // (self.tokens * self.box_tokens), _FEWEST_TILES), len(numbers))
        corners = np.stack(np.unravel_index(numbers, counts), 1) * self.query_box
        tiles = [self._tokens_in_box(corner, self.query_box) for corner in corners]
        boxes, _, pairs = census(self._selection, [_PLANE], tiles, self.key_box)
        self.pairs_wanted = round(pairs * self.tokens / sum(map(len, tiles)))
        self.pairs_computed = round(boxes * math.prod(counts) / len(tiles)) * self.box_tokens**2

    def _count_viewers(self, queries: Tensor, keys: slice = slice(None)) -> Indices:
        """Count the queries that see each key."""
        return self._selection.viewers(_PLANE, queries, self._numbers.flatten()[keys]).cpu().numpy()

    def _tokens_in_box(self, corner: Indices, box: Triple) -> Tensor:
        return self._numbers[tuple(map(slice, corner.tolist(), (corner + box).tolist()))].flatten()

    def density(self, tokens: range, cell: int) -> Density:
        sizes = np.diff([*tokens[::cell], tokens.stop])
        among, density = slice(tokens.start, tokens.stop), np.zeros((len(sizes), len(sizes)))
        most = cell if len(tokens) ** 2 <= _MOST_COUNTED else max(_SAMPLED_PAIRS // (len(sizes) * len(tokens)), 1)
        for number, strip in enumerate(self._numbers.flatten()[among].split(cell)):
            queries = strip if len(strip) <= most else strip[sample_places(most, len(strip), number).tolist()]
            counts = np.add.reduceat(self._count_viewers(queries, among), sizes.cumsum() - sizes)
            density[number] = counts / (len(queries) * sizes)
        return density

    def keys(self, box: Triple = (1,) * RANK) -> NDArray[np.bool_]:
        return (self._count_viewers(self._tokens_in_box(self.corner(box), box)) > 0).reshape(self.shape)

    def boxes(self, among: range | None = None) -> Boxes:
        if among is None:
            return self._list_boxes(self.corner(self.query_box))
        size = self.box_tokens
        starts = range(among.start - among.start % size, among.stop, size)
        rows = [self._list_boxes(np.array(padded((at,), 0)), slice(starts[0], starts[-1] + size)) for at in starts]
        return Boxes(*map(np.concatenate, zip(*rows, strict=True)))

    def _list_boxes(self, corner: Indices, keys: slice = slice(None)) -> Boxes:
        """Return the key boxes among `keys` that the query box at `corner` visits."""
        shape, queries = self._selection.rule.key_shape, self._tokens_in_box(corner, self.query_box)
        owners = block_of(self._numbers.flatten()[keys].cpu(), shape, (*self.key_box, 0))
        pairs = np.bincount(owners.numpy(), self._count_viewers(queries, keys))
        (visited,) = pairs.nonzero()
        corners = np.stack(np.unravel_index(visited, box_counts(shape, self.key_box)), 1) * self.key_box
        return Boxes(np.broadcast_to(corner, corners.shape), corners, pairs[visited] < len(queries) * self.box_tokens)
