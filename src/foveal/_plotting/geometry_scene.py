"""The scene of a pattern that has a geometry. It is computed from the intervals' ends, without testing pairs."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from .._core.patterns.geometry import RANK, Axis, Geometry, Indices, Part, Triple
from .._core.planning.boxes import fixed_boxes
from .._core.planning.cuts import Reach, ragged
from .._core.planning.plan import Plan, Run, Tile, Tiling, make_plans
from .density import Density, find_key_ranges, mask_density
from .scene import Boxes, Scene


@dataclass(frozen=True)
class _Excerpt(Axis):
    """The rows of an axis from `start` on, planned alone since a large video's whole plan can take gigabytes."""

    whole: Axis
    start: int

    @property
    def wraps(self) -> bool:  # type: ignore[override]
        return self.whole.wraps

    def laps(self) -> tuple[Axis, ...]:
        return tuple(replace(self, whole=lap) for lap in self.whole.laps())

    def bounds(self, rows: Indices) -> tuple[Indices, Indices]:
        return self.whole.bounds(rows + self.start)

    def likeness(self, starts: Indices, length: int) -> Indices:
        return starts

    def transposed(self) -> Axis:
        raise NotImplementedError("only the forward pass is drawn")


def _count_boxes(axis: Axis, height: int, width: int) -> int:
    reach = Reach.of(axis, height, hide_padding=False)
    return int(reach.boxes(width)[0][reach.some[0] < reach.some[1]].sum())


class GeometryScene(Scene):
    def __init__(self, geometry: Geometry, shape: tuple[int, ...], query: tuple[int, ...]) -> None:
        super().__init__(shape, query, geometry.is_sequence)
        self.geometry, self.dilation = geometry, geometry.dilation
        self.query_box, self.key_box = fixed_boxes(geometry, self.box_tokens, self.box_tokens)
        self.pairs_wanted = geometry.pairs()
        self.pairs_computed = sum(map(self._count_boxes, geometry.parts)) * self.box_tokens**2
        self._step = np.array(geometry.dilation)
        self._position, self._residue = np.divmod(np.unravel_index(self.number, geometry.row_shape), self._step)
        (self._part,) = (p for p in geometry.parts if all(map(range.__contains__, p.residues, self._residue.tolist())))

    def _count_boxes(self, part: Part) -> int:
        return math.prod(
            sum(_count_boxes(lap, height, width) for lap in axis.laps()) * len(residues)
            for axis, residues, height, width in zip(
                part.axes, part.residues, self.query_box, self.key_box, strict=True
            )
        )

    def density(self, tokens: range, cell: int) -> Density:
        return np.sum([mask_density(lap, tokens, cell) for lap in self.geometry.laps()], 0)

    def keys(self, box: Triple = (1,) * RANK) -> NDArray[np.bool_]:
        low = self._position - self._position % box
        corners = np.array([low, np.minimum(low + box, self._part.rows) - 1]) * self._step + self._residue
        numbers = np.asarray(np.ravel_multi_index(tuple(corners.T), self.geometry.row_shape))
        visible = np.zeros(self.geometry.column_shape, bool)
        for lap in self.geometry.laps():
            first, count = find_key_ranges(lap, numbers)
            visible[tuple(map(slice, first[:, 0], first[:, 1] + count[:, 1] * self._step, self._step))] = True
        return visible.reshape(self.shape)

    def boxes(self, among: range | None = None) -> Boxes:
        start, stop, low, high = self._position.copy(), self._position + 1, 0, self.tokens
        if among is not None:
            start[-1], stop[-1] = low, high = among.start // self._step[-1], -(-among.stop // self._step[-1])
        start -= start % self.query_box
        plan = self._make_plan(start, np.minimum(stop + -stop % self.query_box, self._part.rows))

        tile, place = ragged(plan.tiles[:, Tile.RUNS])
        runs, width = plan.runs[plan.tiles[tile, Tile.FIRST_RUN] + place], self.key_box[-1]
        origin, length = runs[:, Run.ORIGIN + RANK - 1], runs[:, Run.LENGTH]
        first, end = ((low - origin) // width).clip(0, length), (-((origin - high) // width)).clip(0, length)
        run, place = ragged(end - first)
        keys = runs[run, Run.ORIGIN : Run.ORIGIN + RANK]
        keys[:, -1] += (first[run] + place) * width
        queries = start + plan.tiles[tile[run], Tile.ORIGIN : Tile.ORIGIN + RANK]
        return Boxes(queries * self._step + self._residue, keys * self._step + self._residue, runs[run, Run.MASK] != 0)

    def _make_plan(self, start: Indices, stop: Indices) -> Plan:
        """Plan only the queries between these positions in the query's residue class."""
        axes = tuple(
            _Excerpt(high - low, axis.columns, axis, low)
            for axis, low, high in zip(self._part.axes, start.tolist(), stop.tolist(), strict=True)
        )
        (plan,) = make_plans(Tiling(replace(self.geometry, parts=(Part(axes),)), self.query_box, self.key_box))
        return plan
