"""A band's formula visits the boxes that its plan lists, with the same masks."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from foveal._core.patterns.geometry import Band, Geometry
from foveal._core.planning.plan import Run, Tile, Tiling, make_plans
from foveal._runtime.kernel import interpreting

pytest.importorskip("triton")

import triton
import triton.language as tl

from foveal._core.kernels.common.band_schedule import band_interval, enter_tile
from foveal._core.kernels.common.block_schedule import run_length, run_mask, run_origin, tile_origin, tile_runs
from foveal._core.kernels.common.device_tables import band_schedule

pytestmark = pytest.mark.skipif(not interpreting(), reason="reads the formula through Triton's interpreter")
MOST_RUNS = 24


@triton.jit
def dump(tiles, runs, intervals, whole, cfg: tl.constexpr, MOST: tl.constexpr):
    tile, rows = tl.program_id(0), tl.arange(0, cfg.tile_rows)
    schedule = enter_tile(whole, tile, 0, cfg)[0]
    _first, masked, end, boxes = tile_runs(schedule, tile, cfg)
    for place, number in enumerate((tile_origin(schedule, tile, cfg)[2], masked, end, boxes)):
        tl.store(tiles + 4 * tile + place, number)
    for run in range(end):
        at = tile * MOST + run
        tl.store(runs + 2 * at, run_origin(schedule, run, cfg)[2])
        tl.store(runs + 2 * at + 1, run_length(schedule, run, cfg))
        low, high = band_interval(schedule, run_mask(schedule, run, cfg), rows, cfg)
        tl.store(intervals + 2 * at * cfg.tile_rows + rows, low)
        tl.store(intervals + (2 * at + 1) * cfg.tile_rows + rows, high)


@pytest.mark.parametrize("seed", range(40))
def test_the_formula_agrees_with_the_plan(seed):
    draw = random.Random(seed)
    rows, columns, height, width = draw.randint(1, 40), draw.randint(1, 40), draw.choice([4, 16]), draw.choice([2, 8])
    first = draw.choice([-rows, draw.randint(-rows, columns)])
    band = Band(rows, columns, first, draw.choice([columns, draw.randint(first - 1, columns)]))
    tiling = Tiling(Geometry.sequence(band), (1, 1, height), (1, 1, width), hide_padding=seed % 2 == 1)
    (plan,), schedule = make_plans(tiling), band_schedule(tiling, 1, 1, 4)
    count = schedule.tile_count
    tiles, runs = torch.zeros(count, 4, dtype=torch.int32), torch.zeros(count, MOST_RUNS, 2, dtype=torch.int32)
    intervals = torch.zeros(count, MOST_RUNS, 2, height, 1, dtype=torch.int32)
    cfg = SimpleNamespace(banded=True, varlen=False, tile_rows=height, columns=width, rows_are_keys=tiling.hide_padding)
    cfg.boxes_on_grid = tiling.on_grid
    dump[count,](tiles, runs, intervals, schedule, cfg, MOST_RUNS)
    listed = {int(tile[Tile.ORIGIN + 2]): tile for tile in plan.tiles}
    assert sorted(tiles[:, 0].tolist()) == sorted(listed)
    for (origin, masked, end, boxes), own, bounds in zip(tiles.tolist(), runs.numpy(), intervals.numpy(), strict=True):
        tile = listed[origin]
        assert [masked, end, boxes] == tile[[Tile.MASKED_RUNS, Tile.RUNS, Tile.BOXES]].tolist()
        wanted = plan.runs[tile[Tile.FIRST_RUN] :][:end]
        assert own[:end].tolist() == wanted[:, [Run.ORIGIN + 2, Run.LENGTH]].tolist()
        visible = (bounds[:end, 0] <= np.arange(width)) & (np.arange(width) < bounds[:end, 1])
        assert np.array_equal(visible, plan.masks.take(wanted[:, Run.MASK]))
