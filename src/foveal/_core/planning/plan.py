"""Plans: for each box of rows, the boxes of columns to visit and their masks."""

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
    """How a backend wants a geometry cut."""

    geometry: Geometry
    row_box: Triple
    column_box: Triple
    hide_padding: bool = False
    """Whether rows past an axis's end see nothing. Otherwise they repeat the last row, which needs fewer masks."""
    shortest_run: int = 1
    """Full boxes in shorter runs are listed with the masked ones, for kernels that pay for starting a loop."""
    step: tuple[int, int] | None = None
    """The rows and columns that a kernel computes for a pair of boxes, if the boxes may not fill them."""
    cached: int | None = None
    """How many columns the device's cache holds, if a map's tiles are to be ordered for it."""

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.geometry, *self.boxes, self.hide_padding, self.shortest_run, self.step, self.cached))

    @property
    def boxes(self) -> tuple[Triple, Triple]:
        return self.row_box, self.column_box

    @property
    def pairs_per_step(self) -> int:
        return math.prod(self.step or (*self.row_box, *self.column_box))


EACH_ALONE = 2**31 - 1
"""As the shortest run, it lists every box by itself."""


@functools.lru_cache(maxsize=64)
def _before(size: int) -> NDArray[np.bool_]:
    """Row `n` is true in its first `n` columns."""
    return np.tri(size + 1, size, -1, bool)


@dataclass(frozen=True)
class Masks:
    """The distinct masks of a plan, each a product of one mask per axis. Mask 0 hides nothing."""

    factors: tuple[Indices, ...]
    column_box: Triple

    def __len__(self) -> int:
        return math.prod(len(factor) for factor in self.factors)

    def take(self, ids: Indices) -> NDArray[np.bool_]:
        """`[ids, rows, columns]`, with a box's tokens numbered row-major."""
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
    """The plan of one part of a geometry. Its residue classes share their runs."""

    part: Part
    tiles: Indices
    runs: Indices
    masks: Masks

    @property
    def nbytes(self) -> int:
        return self.tiles.nbytes + self.runs.nbytes + sum(factor.nbytes for factor in self.masks.factors)

    def total(self, column: Tile) -> int:
        return int(self.tiles[:, column].sum(dtype=np.int64))


def make_plans(tiling: Tiling) -> tuple[Plan, ...]:
    return tuple(_plan(part, tiling) for part in tiling.geometry.parts)


class Size(NamedTuple):
    """What the plans of a tiling hold."""

    boxes: int
    masked_boxes: int
    nbytes: int


def size_of(tiling: Tiling) -> Size:
    """Count what `make_plans` would give, without making it."""
    sizes = [_size(part, _cuts(part, tiling), tiling)[0] for part in tiling.geometry.parts]
    return Size(*map(sum, zip(*sizes, strict=True)))


def _cuts(part: Part, tiling: Tiling) -> list[Cut]:
    return [
        cut(axis, tiling.row_box[a], tiling.column_box[a], hide_padding=tiling.hide_padding, join=a == RANK - 1)
        for a, axis in enumerate(part.axes)
    ]


def _size(part: Part, cuts: list[Cut], tiling: Tiling) -> tuple[Size, int]:
    """Return a part's size, and its number of tiles and runs. Each count is a product over the axes."""
    *others, last = cuts
    is_dealt, classes = tiling.geometry.is_dealt, math.prod(map(len, part.residues))
    lines = 0 if is_dealt else math.prod(int((c.run_mask == 0).sum()) for c in others)
    full = last.run_length[(last.run_mask == 0) & (last.run_length >= tiling.shortest_run)]
    boxes = math.prod(int(c.run_length.sum()) for c in cuts)
    masked = boxes - lines * int(full.sum())
    tiles, runs = classes * math.prod(len(c.origins) for c in cuts), masked + lines * len(full)
    nbytes = 4 * (tiles * Tile.WIDTH + runs * Run.WIDTH) + sum(c.masks.nbytes for c in cuts)
    copies = 1 if is_dealt else classes
    return Size(boxes * copies, masked * copies, nbytes), tiles + runs


def _plan(part: Part, tiling: Tiling) -> Plan:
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
        # Longest first. In a map that would part the neighbours that share cached keys.
        tiles = tiles[(-tiles[:, Tile.BOXES]).argsort(kind="stable")]
    elif tiling.cached is not None:
        reaches = [Reach.of(axis, box, False) for axis, box in zip(part.axes, tiling.row_box, strict=True)]
        tiles = tiles[in_bands(reaches, tiling.cached)]

    residues = np.array(list(itertools.product(*part.residues)), np.int32)
    every_class = tiles[None].repeat(len(residues), 0)
    every_class[:, :, Tile.RESIDUE : Tile.RESIDUE + RANK] = residues[:, None]
    if tiling.geometry.is_dealt:
        _deal(every_class)
    masks = Masks(tuple(c.masks for c in cuts), tiling.column_box)
    return Plan(part, every_class.reshape(-1, Tile.WIDTH), runs, masks)


def _deal(copies: Indices) -> None:
    """Give each copy of a tile a share of its boxes, which are listed each alone."""
    cuts = np.arange(len(copies) + 1)[:, None] * copies[0, :, Tile.RUNS].astype(np.int64) // len(copies)
    copies[:, :, Tile.FIRST_RUN] += cuts[:-1]
    copies[:, :, [Tile.MASKED_RUNS, Tile.RUNS, Tile.BOXES]] = np.diff(cuts, axis=0)[:, :, None]


def _product(cuts: list[Cut], row_boxes: tuple[Indices, ...]) -> tuple[Indices, Indices]:
    """Every combination of one run per axis, and the tile that each belongs to."""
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
    """Split masked runs into single boxes, and move them to the front of their tile."""
    masked = (runs[:, Run.MASK] != 0) | (runs[:, Run.LENGTH] < tiling.shortest_run) | tiling.geometry.is_dealt
    order = (2 * owner + ~masked).argsort(kind="stable")
    source, place = ragged(np.where(masked, runs[:, Run.LENGTH], 1)[order])
    source = order[source]
    runs, masked = runs[source], masked[source]
    runs[:, Run.ORIGIN + RANK - 1] += place * tiling.column_box[-1]
    runs[masked, Run.LENGTH] = 1
    return owner[source], runs, masked
