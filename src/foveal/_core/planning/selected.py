"""Choose box shapes for a rule, and count its boxes. Unlike a geometry's boxes, a rule's lie on a fixed grid."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..patterns.geometry import RANK, Triple
from ..patterns.rules import NUMBER, Block, Neighbors, Rule
from ..patterns.selection import Planes, Selection, block_of
from .boxes import box_shapes, fixed_boxes
from .plan import Tiling
from .problem import Problem

_SMALLEST_BLOCK = 16  # Smaller blocks, such as a mask's single tokens, say nothing about which boxes are empty.
_WORTH_NARROW_BOXES = 1.5


def box_counts(shape: Triple, box: Triple) -> Triple:
    """Return how many boxes cover `shape` along each axis."""
    return tuple(-(-extent // size) for extent, size in zip(shape, box, strict=True))


def _as_box(block: Block, shape: Triple) -> Triple | None:
    """Return a grid's block as a box on the token axes, or None if it is no box or is too small to matter."""
    if block[NUMBER] and shape[:-1] != (1, 1):
        return None
    box = tuple(size or extent for size, extent in zip((*block[:2], block[2] or block[NUMBER]), shape, strict=True))
    return box if any(block) and math.prod(box) >= _SMALLEST_BLOCK else None


def _count_overlaps(shape: Triple, box: Triple, block: Triple) -> int:
    """Count the pairs of a box and a block that share tokens."""
    both = tuple(map(math.lcm, box, block))
    return math.prod(
        a + b - c for a, b, c in zip(*(box_counts(shape, each) for each in (box, block, both)), strict=True)
    )


def _choose_box(rule: Rule, tokens: int, of_keys: bool) -> Triple:
    """Choose the box of `tokens` tokens for one side that meets the fewest blocks and has the smallest halo."""
    shape = rule.key_shape if of_keys else rule.query_shape
    if shape[:-1] == (1, 1):
        return 1, 1, tokens
    blocks = [_as_box(grid.key_block if of_keys else grid.query_block, shape) for grid in rule.grids]
    spans = [span for span in rule.spans if isinstance(span, Neighbors)]

    def cost(box: Triple) -> tuple[float, ...]:
        halo = math.prod(1 + box[span.coordinate] / (span.size * span.dilation) for span in spans)
        met = sum(_count_overlaps(shape, box, block) for block in blocks if block) or math.prod(box_counts(shape, box))
        return sum(box[a] > 1 == shape[a] for a in range(RANK - 1)), met * halo, max(box)

    return min(box_shapes(tokens), key=cost)


@functools.lru_cache(maxsize=256)
def rule_boxes(rule: Rule, queries: int, keys: int) -> tuple[Triple, Triple]:
    """Return the query box and the key box with these numbers of tokens that straddle the fewest blocks."""
    return _choose_box(rule, queries, False), _choose_box(rule, keys, True)


def fitted_boxes(
    problem: Problem, rows: int, columns: int, *, rows_are_keys: bool = False, on_grid: bool = False
) -> tuple[Triple, Triple]:
    """Return the row box and column box for a kernel whose step is `rows` by `columns`, for any problem."""
    if problem.rule is None:
        return fixed_boxes(problem.geometry.transposed() if rows_are_keys else problem.geometry, rows, columns, on_grid)
    if not rows_are_keys:
        return rule_boxes(problem.rule, rows, columns)
    query_box, key_box = rule_boxes(problem.rule, columns, rows)
    return key_box, query_box


def follows_formula(problem: Problem, tiling: Tiling) -> bool:
    """Whether a GPU kernel works out its own boxes, and needs no plan."""
    return (problem.band or problem.reach) is not None and tiling.shortest_run == 1 and tiling.step is None


@functools.lru_cache(maxsize=256)
def has_narrow_blocks(rule: Rule) -> bool:
    """Return whether boxes of 64 tokens would skip enough more pairs than boxes of 128 to be worth using."""
    for grid in rule.grids:
        gain, shapes = 1.0, (rule.query_shape, rule.key_shape)
        for side, (block, shape) in enumerate(zip((grid.query_block, grid.key_block), shapes, strict=True)):
            if grid.cells is None and (box := _as_box(block, shape)):
                wide, narrow = (n * _count_overlaps(shape, rule_boxes(rule, n, n)[side], box) for n in (128, 64))
                gain *= wide / narrow
        if gain >= _WORTH_NARROW_BOXES:
            return True
    return False


def planes_of(rule: Rule, batch: int, heads: int) -> list[Planes]:
    """List the slices of batch entries and heads that share one mask."""
    axes = (batch, rule.by_batch), (heads, rule.by_head)
    return list(itertools.product(*([slice(n, n + 1) for n in range(s)] if by else [slice(0, s)] for s, by in axes)))  # type: ignore[arg-type]


def tiles_of(shape: Triple, box: Triple, device: torch.device) -> Iterator[Tensor]:
    """Yield the token numbers of each box, in ascending order."""
    numbers = torch.arange(math.prod(shape), device=device).view(shape)
    for corner in itertools.product(*map(range, (0,) * RANK, shape, box)):
        yield numbers[tuple(slice(at, at + size) for at, size in zip(corner, box, strict=True))].flatten()


class Census(NamedTuple):
    """How many boxes a rule's plan visits, how many of those are masked, and how many pairs are visible."""

    boxes: float
    masked_boxes: float
    pairs: float


def census(selection: Selection, planes: list[Planes], tiles: Iterable[Tensor], key_box: Triple) -> Census:
    """Count what a plan holds for these tiles of queries, on average over these planes. It waits for the device."""
    shape, totals = selection.rule.key_shape, torch.zeros(3, dtype=torch.int64, device=selection.device)
    keys = torch.arange(selection.keys, device=selection.device)
    owners, count = block_of(keys, shape, (*key_box, 0)), math.prod(box_counts(shape, key_box))
    for queries in tiles:
        for plane in planes:
            viewers = selection.viewers(plane, queries, keys)
            pairs = viewers.new_zeros(count).index_add_(0, owners, viewers)
            boxes, full = pairs.count_nonzero().clamp_min(1), (pairs == len(queries) * math.prod(key_box)).sum()
            totals += torch.stack([boxes, boxes - full, pairs.sum()])
    return Census(*(total / len(planes) for total in totals.tolist()))
