"""Plans: for each box of rows, the boxes of columns to visit and their masks.

A box is a block of tokens with an extent on each axis, so on a sequence it is FlashAttention's block. Rows are queries
and columns are keys, unless the geometry was transposed. Each axis is cut into boxes by itself (`cuts.py`), and a plan
is the product of the axes.
"""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..patterns.geometry import RANK, Geometry, Indices, Part, Triple
from .cuts import UNUSED, Cut, Reach, check_entries, cut, ragged
from .order import in_bands


class Tile(IntEnum):
    """Columns of the table of tiles. A tile is one box of rows in one residue class."""

    ORIGIN = 0  # Three columns: positions within the class.
    RESIDUE = 3  # Three columns.
    FIRST_RUN = 6
    MASKED_RUNS = 7  # They come first, and each is one box long.
    RUNS = 8
    BOXES = 9  # At least 1.
    WIDTH = 10


class Run(IntEnum):
    """Columns of the table of runs. A run is consecutive boxes of columns along the last axis."""

    ORIGIN = 0  # Three columns.
    LENGTH = 3
    MASK = 4
    WIDTH = 5


@dataclass(frozen=True)
class Tiling:
    """A geometry and the box shapes to cut it into. It determines the plans, and is their cache key."""

    geometry: Geometry
    row_box: Triple
    column_box: Triple
    hide_padding: bool = False
    """Whether rows past an axis's end see nothing. Otherwise they repeat the last row, which needs fewer masks."""
    shortest_run: int = 1
    """The fewest full boxes that are kept as a run.

    Shorter runs are listed with the masked boxes, for kernels in which starting a loop costs more than a mask.
    """
    step: tuple[int, int] | None = None
    """The rows and columns that a kernel computes for a pair of boxes, if the boxes may not fill them."""
    cached: int | None = None
    """How many columns fit in the L2 cache. If it is given, the tiles of a 2-D or 3-D map are ordered to reuse them."""
    size: Size | None = None
    """What `size_of` gives, for a kernel that makes a plan of its own."""
    on_grid: bool = False
    """Whether boxes of columns start on multiples of their size, counted within a sequence or a residue class."""

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        options = self.hide_padding, self.shortest_run, self.step, self.cached, self.on_grid
        return hash((self.geometry, *self.boxes, *options))

    @property
    def boxes(self) -> tuple[Triple, Triple]:
        return self.row_box, self.column_box

    @property
    def pairs_per_step(self) -> int:
        """The number of pairs that a kernel computes for one box of rows and one box of columns."""
        return math.prod(self.step or (*self.row_box, *self.column_box))


EACH_ALONE = 2**31 - 1
"""The `shortest_run` that lists every box by itself."""


@functools.lru_cache(maxsize=64)
def _before(size: int) -> NDArray[np.bool_]:
    """Return a `[size + 1, size]` table whose row `n` is true in its first `n` columns."""
    return np.tri(size + 1, size, -1, bool)


@dataclass(frozen=True)
class Masks:
    """The distinct masks of a plan, each a product of one mask per axis. Mask 0 hides nothing."""

    factors: tuple[Indices, ...]
    column_box: Triple

    def __len__(self) -> int:
        return math.prod(len(factor) for factor in self.factors)

    def take(self, ids: Indices) -> NDArray[np.bool_]:
        """Return the masks with these ids as `[ids, rows, columns]` bools. A box's tokens are numbered row-major."""
        mask: NDArray[np.bool_] | None = None
        places = np.unravel_index(ids, [len(factor) for factor in self.factors])
        for factor, place, size in reversed(list(zip(self.factors, places, self.column_box, strict=True))):
            if factor is UNUSED.masks and mask is not None:
                continue
            bounds, before = factor[place], _before(size)
            visible = before[bounds[:, 1]] > before[bounds[:, 0]]
            if mask is not None:
                shape = len(ids), visible.shape[1] * mask.shape[1], size * mask.shape[2]
                visible = (visible[:, :, None, :, None] & mask[:, None, :, None, :]).reshape(shape)
            mask = visible
        assert mask is not None
        return mask


@dataclass(frozen=True)
class Plan:
    """The tables of tiles and runs for one part of a geometry. All residue classes of the part use the same runs."""

    part: Part
    tiles: Indices
    runs: Indices
    masks: Masks

    @property
    def nbytes(self) -> int:
        return self.tiles.nbytes + self.runs.nbytes + sum(factor.nbytes for factor in self.masks.factors)

    def total(self, column: Tile) -> int:
        """Sum one column of the table of tiles."""
        return int(self.tiles[:, column].sum(dtype=np.int64))


def make_plans(tiling: Tiling) -> tuple[Plan, ...]:
    """Return one plan for each part of the tiling's geometry."""
    return tuple(_plan(part, tiling) for part in tiling.geometry.parts)


class Size(NamedTuple):
    """How many boxes the plans of a tiling visit, how many of those are masked, and the bytes of their tables."""

    boxes: int
    masked_boxes: int
    nbytes: int


def size_of(tiling: Tiling) -> Size:
    """Return the size of the plans that `make_plans` would give, without making them."""
    if tiling.size is not None:
        return tiling.size
    sizes = [_size(part, _cuts(part, tiling), tiling)[0] for part in tiling.geometry.parts]
    return Size(*map(sum, zip(*sizes, strict=True)))


def _cuts(part: Part, tiling: Tiling) -> list[Cut]:
    """Cut each axis of a part into boxes. Only the last axis joins full boxes into runs."""
    options = {"hide_padding": tiling.hide_padding, "on_grid": tiling.on_grid}
    return [
        cut(axis, tiling.row_box[a], tiling.column_box[a], join=a == RANK - 1, **options)
        for a, axis in enumerate(part.axes)
    ]


def _size(part: Part, cuts: list[Cut], tiling: Tiling) -> tuple[Size, int]:
    """Return a part's size, and its number of tiles plus runs. Each count is a product over the axes."""
    *others, last = cuts
    is_split, classes = tiling.geometry.is_split, math.prod(map(len, part.residues))
    lines = 0 if is_split else math.prod(int((c.run_mask == 0).sum()) for c in others)
    full = last.run_length[(last.run_mask == 0) & (last.run_length >= tiling.shortest_run)]
    boxes = math.prod(int(c.run_length.sum()) for c in cuts)
    masked = boxes - lines * int(full.sum())
    tiles, runs = classes * math.prod(len(c.origins) for c in cuts), masked + lines * len(full)
    nbytes = 4 * (tiles * Tile.WIDTH + runs * Run.WIDTH) + sum(c.masks.nbytes for c in cuts)
    copies = 1 if is_split else classes
    return Size(boxes * copies, masked * copies, nbytes), tiles + runs


def _plan(part: Part, tiling: Tiling) -> Plan:
    """Build one part's plan from the cuts of its axes, with the tiles in the order in which they should run."""
    cuts = _cuts(part, tiling)
    check_entries(_size(part, cuts, tiling)[1])
    shape = [len(c.origins) for c in cuts]
    row_boxes = np.unravel_index(np.arange(math.prod(shape)), shape)
    owner, runs = _product(cuts, row_boxes)
    owner, runs, masked = _masked_first(owner, runs, tiling)

    tiles = np.zeros((math.prod(shape), Tile.WIDTH), np.int32)
    for a, c in enumerate(cuts):
        tiles[:, Tile.ORIGIN + a] = c.origins[row_boxes[a]]
    tiles[:, Tile.RUNS] = counts = np.bincount(owner)
    tiles[:, Tile.FIRST_RUN] = counts.cumsum() - counts
    tiles[:, Tile.MASKED_RUNS] = np.bincount(owner, masked)
    tiles[:, Tile.BOXES] = np.bincount(owner, runs[:, Run.LENGTH])
    if tiling.geometry.is_sequence:
        # Longest tile first, to balance the load. In a map that would separate tiles that share cached keys.
        tiles = tiles[(-tiles[:, Tile.BOXES]).argsort(kind="stable")]
    elif tiling.cached is not None:
        reaches = [Reach.of(axis, box, False) for axis, box in zip(part.axes, tiling.row_box, strict=True)]
        tiles = tiles[in_bands(reaches, tiling.cached)]

    residues = np.array(list(itertools.product(*part.residues)), np.int32)
    every_class = tiles[None].repeat(len(residues), 0)
    every_class[:, :, Tile.RESIDUE : Tile.RESIDUE + RANK] = residues[:, None]
    if tiling.geometry.is_split:
        _split_boxes(every_class)
    masks = Masks(tuple(c.masks for c in cuts), tiling.column_box)
    return Plan(part, every_class.reshape(-1, Tile.WIDTH), runs, masks)


def _split_boxes(copies: Indices) -> None:
    """Divide each tile's boxes evenly among its copies, in place, as split-KV does. Every run must be one box long."""
    cuts = np.arange(len(copies) + 1)[:, None] * copies[0, :, Tile.RUNS].astype(np.int64) // len(copies)
    copies[:, :, Tile.FIRST_RUN] += cuts[:-1]
    copies[:, :, [Tile.MASKED_RUNS, Tile.RUNS, Tile.BOXES]] = np.diff(cuts, axis=0)[:, :, None]


def _product(cuts: list[Cut], row_boxes: tuple[Indices, ...]) -> tuple[Indices, Indices]:
    """Form every combination of one run per axis. Return the tile of each combination, and the table of runs."""
    counts = [c.runs_per_row_box[boxes] for c, boxes in zip(cuts, row_boxes, strict=True)]
    owner, place = ragged(counts[0] * counts[1] * counts[2])
    runs = np.zeros((len(owner), Run.WIDTH), np.int32)
    runs[:, Run.LENGTH] = 1
    masks_after = 1
    for a, c in reversed(list(enumerate(cuts))):
        if c is UNUSED:
            continue
        place, digit = np.divmod(place, counts[a][owner])
        run = (c.runs_per_row_box.cumsum() - c.runs_per_row_box)[row_boxes[a]][owner] + digit
        runs[:, Run.ORIGIN + a] = c.run_origin[run]
        runs[:, Run.LENGTH] *= c.run_length[run]
        runs[:, Run.MASK] += c.run_mask[run] * masks_after
        masks_after *= len(c.masks)
    return owner, runs


def _masked_first(owner: Indices, runs: Indices, tiling: Tiling) -> tuple[Indices, Indices, NDArray[np.bool_]]:
    """Split masked runs into single boxes, and move them to the front of their tile.

    Return each run's tile, the runs, and which of them are masked. A kernel then needs one masked loop and one
    mask-free loop.
    """
    masked = (runs[:, Run.MASK] != 0) | (runs[:, Run.LENGTH] < tiling.shortest_run) | tiling.geometry.is_split
    order = (2 * owner + ~masked).argsort(kind="stable")
    source, place = ragged(np.where(masked, runs[:, Run.LENGTH], 1)[order])
    source = order[source]
    runs, masked = runs[source], masked[source]
    runs[:, Run.ORIGIN + RANK - 1] += place * tiling.column_box[-1]
    runs[masked, Run.LENGTH] = 1
    return owner[source], runs, masked
