"""A plan covers each visible pair exactly once, and so does its transpose."""

import dataclasses
import functools
import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal import Causal, Neighborhood, Window
from foveal._core.ops.checks import checked_pattern
from foveal._core.patterns import decode, encode
from foveal._core.patterns.geometry import Band, Geometry, Part
from foveal._core.planning import order
from foveal._core.planning.boxes import fixed_boxes, gathered_boxes
from foveal._core.planning.plan import EACH_ALONE, Run, Tile, Tiling, make_plans, size_of
from foveal._runtime.cache import PlanCache
from tests.support.reference import visible_pairs

seeded = settings(max_examples=150, derandomize=True, database=None, deadline=None)


@st.composite
def sequences(draw):
    reach, align = st.none() | st.integers(0, 50), st.sampled_from(["start", "end"])
    pattern = draw(st.none() | st.builds(Causal, align) | st.builds(Window, reach, reach, align))
    return pattern, (draw(st.integers(1, 90)),), (draw(st.integers(1, 90)),)


@st.composite
def neighborhoods(draw):
    rank, axes = draw(st.integers(1, 3)), []
    for _ in range(rank):
        length = draw(st.integers(1, [70, 17, 7][rank - 1]))
        dilation = draw(st.integers(1, min(length, 4)))
        size = draw(st.integers(1, length // dilation))
        axes.append((length, size, draw(st.integers(1, size)), dilation, draw(st.booleans())))
    shape, size, stride, dilation, causal = zip(*axes, strict=True)
    return Neighborhood(size, stride=stride, dilation=dilation, causal=causal), shape, shape


cases = sequences() | neighborhoods()
boxes = st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(1, 16))


def _numbers(origin, box, residue, extent, geometry, shape):
    """Each token's number, or -1 for padding."""
    places = np.array(list(itertools.product(*map(range, box)))) + origin
    numbers = np.ravel_multi_index((places * geometry.dilation + residue).T, shape, mode="clip")
    return np.where((places < extent).all(1), numbers, -1)


def _walk(tiling):
    """How often a kernel that walks the plan would count each pair, and write each row."""
    geometry = tiling.geometry
    counted = np.zeros((math.prod(geometry.row_shape), math.prod(geometry.column_shape)), int)
    written = np.zeros(len(counted), int)
    for plan in make_plans(tiling):
        masks = plan.masks.take(np.arange(len(plan.masks)))
        assert masks[0].all()
        for tile in plan.tiles:
            residue = tile[Tile.RESIDUE :][:3]
            rows = _numbers(tile[:3], tiling.row_box, residue, plan.part.rows, geometry, geometry.row_shape)
            written[rows[rows >= 0]] += 1
            runs = plan.runs[tile[Tile.FIRST_RUN] :][: tile[Tile.RUNS]]
            assert runs[:, Run.LENGTH].sum() == tile[Tile.BOXES] >= 1
            assert (runs[: tile[Tile.MASKED_RUNS], Run.LENGTH] == 1).all()
            assert (runs[tile[Tile.MASKED_RUNS] :, Run.MASK] == 0).all()
            for run in runs:
                mask = masks[run[Run.MASK]]
                for box in range(run[Run.LENGTH]):
                    origin = run[:3] + np.array([0, 0, box * tiling.column_box[2]])
                    columns = _numbers(
                        origin, tiling.column_box, residue, plan.part.columns, geometry, geometry.column_shape
                    )
                    assert not mask[:, columns < 0].any()
                    assert not (tiling.hide_padding and mask[rows < 0].any())
                    counted[np.ix_(rows[rows >= 0], columns[columns >= 0])] += mask[rows >= 0][:, columns >= 0]
    return counted, written


@pytest.mark.parametrize("transposed", [False, True])
@seeded
@given(cases, boxes, boxes, st.booleans(), st.integers(1, 4))
def test_each_visible_pair_counts_once(transposed, case, row_box, column_box, hide_padding, shortest_run):
    pattern, queries, keys = case
    geometry, want = checked_pattern(pattern)._geometry(queries, keys), visible_pairs(*case).numpy()
    if transposed:
        geometry, want = geometry.transposed(), want.T
    tiling = Tiling(geometry, row_box, column_box, hide_padding, shortest_run)
    counted, written = _walk(tiling)
    assert np.array_equal(counted, want)
    assert (written == 1).all()
    assert geometry.pairs() == want.sum()
    plans = make_plans(tiling)
    totals = (sum(plan.total(column) for plan in plans) for column in (Tile.BOXES, Tile.MASKED_RUNS))
    assert size_of(tiling) == (*totals, sum(plan.nbytes for plan in plans))


@pytest.mark.parametrize("transposed", [False, True])
@seeded
@given(neighborhoods(), boxes, boxes, st.integers(1, 8), st.integers(1, 50))
def test_bands_keep_every_tile(transposed, case, row_box, column_box, at_once, cached):
    geometry = case[0]._geometry(*case[1:])
    tiling = Tiling(geometry.transposed() if transposed else geometry, row_box, column_box)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(order, "_AT_ONCE", at_once)
        plans = make_plans(dataclasses.replace(tiling, cached=cached))
    for plan, raster in zip(plans, make_plans(tiling), strict=True):
        assert sorted(plan.tiles.tolist()) == sorted(raster.tiles.tolist())
        assert np.array_equal(plan.runs, raster.runs)


def _boxes_missed(plan, room):
    """By a cache of the boxes read last, while 128 tiles at a time take one box each in turn."""
    cache = functools.lru_cache(room)(lambda box: None)
    for first in range(0, len(plan.tiles), 128):
        walks = [plan.runs[tile[Tile.FIRST_RUN] :][: tile[Tile.RUNS], :3].tolist() for tile in plan.tiles[first:][:128]]
        for box in filter(None, itertools.chain(*itertools.zip_longest(*walks))):
            cache(tuple(box))
    return cache.cache_info().misses


def test_bands_spare_the_cache_and_are_only_for_what_overflows_it():
    shape = 24, 64, 64
    geometry = Neighborhood((12, 12, 12), stride=4)._geometry(shape, shape)
    raster, small, large = (
        make_plans(Tiling(geometry, (4, 4, 4), (4, 4, 4), shortest_run=EACH_ALONE, cached=cached))[0]
        for cached in (None, 400 * 64, 1000 * 64)
    )
    assert _boxes_missed(small, 400) < 0.6 * _boxes_missed(raster, 400)
    assert np.array_equal(large.tiles, raster.tiles)


@seeded
@given(cases)
def test_chosen_boxes_fit_their_backends(case):
    geometry = checked_pattern(case[0])._geometry(*case[1:])
    assert [math.prod(box) for box in fixed_boxes(geometry, 128, 64)] == [128, 64]
    counted, _ = _walk(Tiling(geometry, *gathered_boxes(geometry, 1000), hide_padding=True))
    assert np.array_equal(counted, visible_pairs(*case))


@seeded
@given(cases.filter(lambda case: case[0] is not None))
def test_to_dense_and_encoding(case):
    pattern, queries, keys = case
    assert np.array_equal(pattern.to_dense(queries, keys)[0, 0], visible_pairs(*case))
    assert decode(*encode(pattern)) == pattern


def test_the_cache_is_bounded_and_keeps_what_was_used_last():
    cache = PlanCache(most_entries=3, most_bytes=100, least_entries=2)
    for key in "abc":
        cache.put(key, key.upper(), 10)
    cache.get("a")
    cache.put("d", "D", 10)
    assert [cache.get(key) for key in "abcd"] == ["A", None, "C", "D"]
    cache.put("e", "E", 500)
    assert [cache.get(key) for key in "acde"] == [None, None, "D", "E"]


def test_the_size_of_a_dealt_plan():
    part = Part((Band.whole(1, 1), Band.whole(1, 1), Band(5, 100, -5, 90)), (range(3), range(1), range(1)))
    tiling = Tiling(Geometry((3, 1, 5), (3, 1, 100), (part,), (3, 1, 1), is_split=True), (1, 1, 4), (1, 1, 8))
    (plan,) = make_plans(tiling)
    assert size_of(tiling) == (plan.total(Tile.BOXES), plan.total(Tile.MASKED_RUNS), plan.nbytes)
