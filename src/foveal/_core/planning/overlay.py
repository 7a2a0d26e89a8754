"""The host's part of planning an `Adaptive`'s blocks, alone or laid over windows by `|`.

Where each box lies within one block, a pair of boxes is either chosen, or shows what the windows show. Both cases are
the same in every call and head, so the host makes their masks once, and the device only picks one for each pair.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..patterns.adaptive import ChosenGrid
from ..patterns.axis_window import on_keys
from ..patterns.geometry import RANK, Indices
from ..patterns.rules import Join, Neighbors, Node, Rule, leaves
from .device_plan import Layout, Lookup, Side, layout_for, sides_of
from .plan import Run, Tiling
from .problem import Problem

HIDDEN, SKIPPED, FULL = 0, -1, -2
"""The fully masked mask, and the two codes of a pair of boxes that are no mask's number."""
_MOST_KINDS, _MOST_ALONG = 1 << 13, 1 << 22  # Of pairs of boxes: in all, and on one axis.
_SMALL_PLAN = 1 << 30  # Bytes.


class _Kind(NamedTuple):
    """How a box of queries and a box of keys meet on one axis."""

    queries: int
    keys: int
    """How many of each lie before the axis's end."""
    ends: bytes
    """`[windows on the axis, 2, queries]` int16: the first key that a query sees in the box, and the end of those."""


@functools.lru_cache(maxsize=256)
def _classify(spans: tuple[Neighbors, ...], queries: Side, keys: Side, axis: int) -> tuple[Indices, list[_Kind]]:
    """Return the number of each pair of boxes' kind on one axis, and the kinds."""
    (length, height), (key_length, width) = ((side.shape[axis], side.box[axis]) for side in (queries, keys))
    places = on_keys(np.minimum(np.arange(queries.counts[axis] * height), length - 1), length, key_length)
    bounds = np.array([span.window.bounds(places, key_length) for span in spans], np.int64).reshape(-1, 2, len(places))
    dilation, starts = np.array([span.dilation for span in spans], np.int64)[:, None], np.arange(0, key_length, width)
    numbers, kinds = np.zeros((queries.counts[axis], keys.counts[axis]), np.int32), dict[_Kind, int]()
    for tile, row in enumerate(numbers):
        low, high = bounds[..., tile * height : (tile + 1) * height].swapaxes(0, 1)
        rows, nothing = min(length - tile * height, height), np.zeros((len(spans), 2, height), np.int16).tobytes()
        row[:] = kinds.setdefault(_Kind(rows, width, nothing), len(kinds))
        is_met = ((starts[:, None] < high.max(1)) & (low.min(1) < starts[:, None] + width)).any(1)
        for box in np.flatnonzero(is_met | (starts + width > key_length)):
            first, end = low - starts[box], np.minimum(high - starts[box], width)
            first = np.maximum(first, first % dilation)
            ends = (np.stack([first, end], 1) * (first < end)[:, None]).astype(np.int16)
            row[box] = kinds.setdefault(_Kind(rows, min(key_length - starts[box], width), ends.tobytes()), len(kinds))
    return numbers, list(kinds)


def _spans_on(rule: Rule, axis: int) -> tuple[Neighbors, ...]:
    return tuple(span for span in rule.spans if isinstance(span, Neighbors) and span.coordinate == axis)


def _axes(rule: Rule, queries: Side, keys: Side) -> list[tuple[Indices, list[_Kind]]]:
    return [_classify(_spans_on(rule, axis), queries, keys, axis) for axis in range(RANK)]


def _parts(rule: Rule) -> tuple[Node, ...]:
    return rule.root.parts if isinstance(rule.root, Join) and rule.root.is_union else (rule.root,)


def plan_bytes(layout: Layout) -> int:
    """Return the bytes of an overlay's runs. Each tile has room for all boxes."""
    return 4 * Run.WIDTH * math.prod((*layout.planes, *layout.queries.counts, *layout.keys.counts))


def is_overlay(problem: Problem, tiling: Tiling, rows_are_keys: bool) -> bool:
    """Whether the problem's rule can be planned this way, in no more memory than a gigabyte or its inputs take."""
    rule = problem.rule
    if rule is None or len(rule.grids) != 1 or type(rule.grids[0]) is not ChosenGrid:
        return False
    others = [leaf for part in _parts(rule) if part != rule.grids[0] for leaf in leaves(part)]
    if not all(isinstance(leaf, Neighbors) for leaf in others):
        return False
    layout = layout_for(problem, tiling, rows_are_keys)
    queries, keys, ((query_lookup, key_lookup),) = layout[:3]
    most = max(_SMALL_PLAN, sum(map(math.prod, problem.shapes)) * problem.dtype.itemsize)
    return (
        query_lookup.touched == key_lookup.touched == 1
        and plan_bytes(layout) <= min(most, Run.WIDTH << 32)
        and all(a * b <= _MOST_ALONG for a, b in zip(queries.counts, keys.counts, strict=True))
        and math.prod(len(kinds) for _, kinds in _axes(rule, queries, keys)) <= _MOST_KINDS
    )


def _on_axis(mask: np.ndarray, axis: int) -> np.ndarray:
    """View one axis's `[queries, keys]` mask with three axes for each."""
    return mask.reshape([size if a == axis else 1 for size in mask.shape for a in range(RANK)])


def _evaluate(node: Node, shown: dict[Node, np.ndarray]) -> np.ndarray:
    if not isinstance(node, Join):
        return shown[node]
    join = np.logical_or if node.is_union else np.logical_and
    return functools.reduce(join, (_evaluate(part, shown) for part in node.parts))


def _masks_of(rule: Rule, kinds: tuple[_Kind, ...], tiling: Tiling, rows_are_keys: bool) -> list[np.ndarray]:
    """Return the `[rows, columns]` masks of a pair of boxes of these kinds: if it is not chosen, and if it is."""
    (queries, keys), shown = sides_of(tiling, rows_are_keys), dict[Node, np.ndarray]()
    inside = np.ones(queries.box + keys.box, bool)
    for axis, kind in enumerate(kinds):
        rows, columns = np.arange(queries.box[axis])[:, None], np.arange(keys.box[axis])
        ends = np.frombuffer(kind.ends, np.int16).reshape(-1, 2, len(rows), 1)
        for span, (first, end) in zip(_spans_on(rule, axis), ends, strict=True):
            shown[span] = _on_axis(
                (first <= columns) & (columns < end) & ((columns - first) % span.dilation == 0), axis
            )
        hides_queries, hides_keys = tiling.hide_padding or rows_are_keys, tiling.hide_padding or not rows_are_keys
        is_inside = ((rows < kind.queries) | (not hides_queries)) & ((columns < kind.keys) | (not hides_keys))
        inside &= _on_axis(is_inside, axis)
    masks = [inside & _evaluate(rule.root, shown | {rule.grids[0]: np.array(is_chosen)}) for is_chosen in (False, True)]
    masks = [mask.reshape(math.prod(queries.box), -1) for mask in masks]
    return [mask.T for mask in masks] if rows_are_keys else masks


def _list_boxes(side: Side, lookup: Lookup) -> Indices:
    """Return `[4, boxes]`: each box's number along each axis, and the block that it lies in."""
    places = np.indices(side.counts).reshape(RANK, -1)
    origins = places * np.array(side.box)[:, None]
    coordinates = [*origins, np.ravel_multi_index(tuple(origins), side.shape)]
    block = sum(at // size * step for at, size, step in zip(coordinates, lookup.sizes, lookup.steps, strict=True))
    return np.vstack([places, block])


def overlay_tables(
    rule: Rule,
    tiling: Tiling,
    rows_are_keys: bool,
    lookups: tuple[Lookup, Lookup],
    in_order: bool,
    encode: Callable[[Any], np.ndarray],
) -> list[np.ndarray]:
    """Return the masks, the codes, the boxes of the rows and of the columns, and then a table for each axis.

    The sum of a pair's entries in the last three is the place of its code, plus 1 if the pair is chosen. With
    `in_order` full boxes count as masked, so that all come in the order of their columns.
    """
    sides = sides_of(tiling, rows_are_keys)
    axes, shape = _axes(rule, *sides), tuple(map(math.prod, tiling.boxes))
    masks, codes = {np.zeros(shape, bool).tobytes(): HIDDEN}, []
    for kinds in itertools.product(*(kinds for _, kinds in axes)):
        for mask in _masks_of(rule, kinds, tiling, rows_are_keys):
            is_full = mask.all() and not in_order
            codes.append(FULL if is_full else masks.setdefault(mask.tobytes(), len(masks)) if mask.any() else SKIPPED)
    words = np.concatenate([encode(np.frombuffer(mask, bool).reshape(1, *shape)) for mask in masks])
    places = [numbers * 2 * math.prod(len(kinds) for _, kinds in axes[a + 1 :]) for a, (numbers, _) in enumerate(axes)]
    boxes = list(map(_list_boxes, sides, lookups))
    if rows_are_keys:
        boxes, places = boxes[::-1], [each.T for each in places]
    return [words, np.array(codes), *boxes, *places]
