"""Choose the box shapes for a geometry by a cost model."""

from __future__ import annotations

import functools
import itertools
import math

import numpy as np

from ..patterns.geometry import RANK, Geometry, Triple
from .cuts import Reach

# Costs of a GPU kernel, in full boxes.
_MASK_COST = 0.12
_TILE_COST = 1.5
# A box shape is a kernel variant. Leaving the usual one must gain this much, so that similar maps share a kernel.
_WORTH_A_VARIANT = 1.03

GATHER_COST = 24  # Copying one key costs as much as multiplying it with this many queries.


@functools.cache
def box_shapes(tokens: int) -> list[Triple]:
    """List all boxes of this many tokens, a power of two. Those that are long on the later axes come first."""
    powers = [1 << n for n in range(tokens.bit_length())]
    return [box for box in itertools.product(powers, repeat=RANK) if math.prod(box) == tokens]


def _default_box(tokens: int, geometry: Geometry) -> Triple:
    """Return the squarest box over the axes that the geometry uses."""
    unused = [a for a in range(RANK - 1) if geometry.row_shape[a] == 1]
    return min((box for box in box_shapes(tokens) if all(box[a] == 1 for a in unused)), key=max)


@functools.lru_cache(maxsize=256)
def fixed_boxes(geometry: Geometry, rows: int, columns: int, on_grid: bool = False) -> tuple[Triple, Triple]:
    """Return the cheapest row box and column box for a kernel whose step is `rows` by `columns` tokens."""
    if geometry.is_sequence:
        return (1, 1, rows), (1, 1, columns)
    row_boxes, column_boxes = box_shapes(rows), box_shapes(columns)
    visited, full = np.ones((2, len(row_boxes), len(column_boxes)))
    tiles = np.ones((len(row_boxes), 1))
    for a, axis in enumerate(geometry.parts[0].axes):
        widths = np.array(column_boxes)[:, a, None]
        for height in {box[a] for box in row_boxes}:
            reach, weight = Reach.sampled(axis, height, hide_padding=False)
            count, _, unmasked = (reach.on_grid(widths) if on_grid else reach).boxes(widths)
            chosen = np.array(row_boxes)[:, a] == height
            visited[chosen] *= count.sum(1) * weight
            full[chosen] *= unmasked.sum(1) * weight
            tiles[chosen] *= count.shape[1] * weight
    cost = visited + _MASK_COST * (visited - full) + _TILE_COST * tiles
    cost[row_boxes.index(_default_box(rows, geometry)), column_boxes.index(_default_box(columns, geometry))] /= (
        _WORTH_A_VARIANT
    )
    row, column = divmod(int(cost.argmin()), len(column_boxes))
    return row_boxes[row], column_boxes[column]


@functools.lru_cache(maxsize=256)
def gathered_boxes(geometry: Geometry, most_pairs: int) -> tuple[Triple, Triple]:
    """Return the cheapest boxes for a backend that gathers each tile's keys, and so takes boxes of any size.

    A tile stays within `most_pairs` pairs if any shape allows that.
    """
    options = []
    for axis in geometry.parts[0].axes:
        choices = []
        for height in sorted({min(1 << n, axis.rows) for n in range(11)}):
            reach, weight = Reach.sampled(axis, height, hide_padding=True)
            span = max(int((reach.some[1] - reach.some[0]).max()), 1)
            # One box holds a whole short window. Long ones are cut, as they may differ in length from tile to tile.
            width = span if span <= 256 else 128
            counts = reach.boxes(width)[0]
            choices.append((height, width, int(counts.sum() * weight) * width, span))
        options.append(choices)

    def cost(choice: tuple[tuple[int, int, int, int], ...]) -> tuple[int, int]:
        rows, _, keys, span = (math.prod(values) for values in zip(*choice, strict=True))
        return max(rows * span, most_pairs), keys * (rows + GATHER_COST)

    row_box, column_box, _, _ = zip(*min(itertools.product(*options), key=cost), strict=True)
    return row_box, column_box
