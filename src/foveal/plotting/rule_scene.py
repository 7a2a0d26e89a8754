"""The scene of any other pattern, in batch entry 0 and head 0. Its pairs are tested a box of queries at a time."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..patterns import Call, Lengths, Packed, Pattern
from ..patterns.cells import Cells
from ..patterns.geometry import RANK, Indices, Triple, padded
from ..patterns.joins import Joined
from ..patterns.prepared import Prepared
from ..patterns.selection import Selection, block_of
from ..planning.selected import box_counts, census, has_narrow_blocks, rule_boxes
from .scene import GPU_BOX, Boxes, Scene
from .shares import Shares

_PLANE = slice(0, 1), slice(0, 1)


def _first_plane(pattern: Pattern) -> Pattern:
    if isinstance(pattern, Prepared):
        return _first_plane(pattern.pattern)
    if isinstance(pattern, Joined):
        return replace(pattern, parts=tuple(map(_first_plane, pattern.parts)))
    if isinstance(pattern, Cells):
        return replace(pattern, ids=pattern.ids[_PLANE], batch=0, heads=0)
    if isinstance(pattern, Packed) or not pattern._tensors():
        return pattern
    cut = (t[:1] if isinstance(pattern, Lengths) else t[_PLANE[: max(t.ndim - 2, 0)]] for t in pattern._tensors())
    return pattern._from_numbers(pattern._numbers(), *cut)


def _selection(pattern: Pattern, shape: tuple[int, ...]) -> Selection:
    pattern = _first_plane(pattern)
    call = Call(1, 1, shape, shape, (pattern._tensors() or [torch.empty(0)])[0].device)
    if call.device.type == "meta":
        raise ValueError("plot needs data, but the pattern's tensors are on the meta device")
    pattern._check_tensors(call)
    pattern._check_values(call)
    selection = pattern._evaluated(call)._selection(call)
    if selection.rule.query_shape == selection.rule.key_shape:
        return selection
    # Only one side goes by the token axes. The other's runs of numbers could not be drawn as boxes on them.
    rule = replace(selection.rule, query_shape=padded(shape, 1), key_shape=padded(shape, 1))
    return Selection(rule, selection.tensors, call.device)


class RuleScene(Scene):
    def __init__(self, pattern: Pattern, shape: tuple[int, ...], query: tuple[int, ...]) -> None:
        self._selection = _selection(pattern, shape)
        rule = self._selection.rule
        gpu_box = GPU_BOX // 2 if has_narrow_blocks(rule) else GPU_BOX
        super().__init__(shape, query, rule.query_shape[:-1] == (1, 1), gpu_box)
        self._numbers = torch.arange(self.tokens, device=self._selection.device).view(rule.query_shape)
        self.has_planes = bool(rule.grids) or rule.has_lengths
        self.query_box, self.key_box = rule_boxes(rule, self.box_tokens, self.box_tokens)
        boxes, _, pairs = census(self._selection, 1, 1, self.query_box, self.key_box)
        self.pairs_wanted, self.pairs_computed = int(pairs), int(boxes) * self.box_tokens**2

    def _seen(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        """The numbers of the keys that any of them sees, and `[queries, those keys]` bools."""
        keys, visible = self._selection.seen(_PLANE, queries)
        return keys.cpu(), visible[0, 0].cpu()

    def _in_box(self, corner: Indices, box: Triple) -> Tensor:
        return self._numbers[tuple(map(slice, corner.tolist(), (corner + box).tolist()))].flatten()

    def shares(self, tokens: range, cell: int) -> Shares:
        sizes = np.diff([*tokens[::cell], tokens.stop])
        counts = np.zeros((len(sizes), len(sizes)))
        strips = self._numbers.flatten()[tokens.start : tokens.stop].split(cell)
        for row, queries in zip(counts, strips, strict=True):
            keys, visible = self._seen(queries)
            per_key = np.zeros(self.tokens)
            per_key[keys.numpy()] = visible.numpy().sum(0)
            row[:] = np.add.reduceat(per_key[tokens.start : tokens.stop], sizes.cumsum() - sizes)
        return counts / np.outer(sizes, sizes)

    def keys(self, box: Triple = (1,) * RANK) -> NDArray[np.bool_]:
        visible = np.zeros(self.tokens, bool)
        visible[self._seen(self._in_box(self.corner(box), box))[0].numpy()] = True
        return visible.reshape(self.shape)

    def boxes(self, among: range | None = None) -> Boxes:
        if among is None:
            return self._boxes_of(self.corner(self.query_box))
        size = self.box_tokens
        starts = range(among.start - among.start % size, among.stop, size)
        rows = [self._boxes_of(np.array(padded((start,), 0))) for start in starts]
        every = Boxes(*map(np.concatenate, zip(*rows, strict=True)))
        meets = (among.start - size < every.key_corner[:, -1]) & (every.key_corner[:, -1] < among.stop)
        return Boxes._make(column[meets] for column in every)

    def _boxes_of(self, corner: Indices) -> Boxes:
        shape, (keys, visible) = self._selection.rule.key_shape, self._seen(self._in_box(corner, self.query_box))
        pairs = np.bincount(block_of(keys, shape, (*self.key_box, 0)).numpy(), visible.numpy().sum(0))
        (visited,) = pairs.nonzero()
        corners = np.stack(np.unravel_index(visited, box_counts(shape, self.key_box)), 1) * self.key_box
        return Boxes(np.broadcast_to(corner, corners.shape), corners, pairs[visited] < len(visible) * self.box_tokens)
