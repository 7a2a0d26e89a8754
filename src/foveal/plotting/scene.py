"""What a figure shows: a geometry's plan, and one query in it."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..patterns.geometry import RANK, Geometry, Indices, Triple
from ..planning.boxes import fixed_boxes
from ..planning.cuts import ragged
from ..planning.plan import Run, Tile, Tiling, make_plans
from .shares import key_ranges

GPU_BOX = 128
_FEWEST_BOXES = 8, 16  # That a sequence and a map are cut into, if need be by boxes smaller than a GPU's.


class Boxes(NamedTuple):
    """Pairs of a query box and a key box. Corners are `[pairs, axes]`, in the geometry's token coordinates."""

    query_corner: Indices
    key_corner: Indices
    is_masked: NDArray[np.bool_]


class Scene:
    def __init__(self, geometry: Geometry, shape: tuple[int, ...], query: tuple[int, ...]) -> None:
        self.geometry, self.shape, self.query = geometry, shape, query
        self.tokens = math.prod(shape)
        self.number = int(np.ravel_multi_index(query, shape))
        most = max(self.tokens // _FEWEST_BOXES[not geometry.is_sequence], 2)
        self.box_tokens = min(1 << most.bit_length() - 1, GPU_BOX)
        self.query_box, self.key_box = fixed_boxes(geometry, self.box_tokens, self.box_tokens)
        self.plans = make_plans(Tiling(geometry, self.query_box, self.key_box))
        self.pairs_wanted = geometry.pairs()
        self.pairs_computed = sum(plan.total(Tile.BOXES) for plan in self.plans) * self.box_tokens**2

    def keys(self, box: Triple = (1,) * RANK) -> NDArray[np.bool_]:
        """In the tokens' shape, whether the query sees each, or any query of its box of this shape does."""
        step, shape = np.array(self.geometry.dilation), np.array(self.geometry.row_shape)
        position, residue = np.divmod(np.unravel_index(self.number, self.geometry.row_shape), step)
        low = position - position % box
        high = np.minimum(low + box - 1, (shape - 1 - residue) // step)
        corners = np.ravel_multi_index(tuple((np.array([low, high]) * step + residue).T), self.geometry.row_shape)
        first, count = key_ranges(self.geometry, np.asarray(corners))
        visible = np.zeros(self.geometry.column_shape, bool)
        visible[tuple(map(slice, first[:, 0], first[:, 1] + count[:, 1] * step, step))] = True
        return visible.reshape(self.shape)

    def boxes(self, among: range | None = None) -> Boxes:
        """Those of the query's own box, or in a sequence all of its dilation class that meet `among` squared."""
        dilation = np.array(self.geometry.dilation)
        position, residue = np.divmod(np.unravel_index(self.number, self.geometry.row_shape), dilation)
        (plan,) = (p for p in self.plans if all(int(r) in rs for r, rs in zip(residue, p.part.residues, strict=True)))
        tiles = plan.tiles[(plan.tiles[:, Tile.RESIDUE : Tile.RESIDUE + RANK] == residue).all(1)]
        origins = tiles[:, Tile.ORIGIN : Tile.ORIGIN + RANK]
        if among is None:
            low, high = 0, self.tokens
            tiles = tiles[(origins == position - position % self.query_box).all(1)]
        else:
            low, high = among.start // dilation[-1], -(-among.stop // dilation[-1])
            tiles = tiles[(origins[:, -1] + self.query_box[-1] > low) & (origins[:, -1] < high)]

        tile, place = ragged(tiles[:, Tile.RUNS])
        runs, width = plan.runs[tiles[tile, Tile.FIRST_RUN] + place], self.key_box[-1]
        start = runs[:, Run.ORIGIN + RANK - 1]
        first, end = (
            edge.clip(0, runs[:, Run.LENGTH]) for edge in ((low - start) // width, -((start - high) // width))
        )
        run, place = ragged(end - first)
        keys = runs[run, Run.ORIGIN : Run.ORIGIN + RANK]
        keys[:, -1] += (first[run] + place) * width
        queries = tiles[tile[run], Tile.ORIGIN : Tile.ORIGIN + RANK]
        return Boxes(queries * dilation + residue, keys * dilation + residue, runs[run, Run.MASK] != 0)
