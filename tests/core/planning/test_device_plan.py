"""A plan that the device lists covers each visible pair exactly once, and fits the room that its bounds reserve."""

import math
import random

import numpy as np
import pytest
import torch

from tests.support.mask_cases import Data, Sizes, random_tree
from tests.support.reference import dense_mask

pytest.importorskip("triton")

from foveal import Causal, Mask, Neighborhood, Packed, Prefix, Window, attention
from foveal._core.kernels.common import device_plan as listing
from foveal._core.kernels.selection_input import SelectionInput
from foveal._core.kernels.support import can_skip_padding
from foveal._core.patterns import Call
from foveal._core.patterns.cells import Cells
from foveal._core.planning.device_plan import CHUNK, layout_for
from foveal._core.planning.plan import Run, Tile, Tiling
from foveal._core.planning.problem import describe
from foveal._core.planning.selected import fitted_boxes
from foveal._runtime import Planner, clear, run_function


def _pose(pattern, sizes, device):
    call = Call(sizes.batch, sizes.heads, sizes.queries, sizes.keys, torch.empty(0, device=device).device)
    selection = pattern._evaluated(call)._selection(call)
    query, key = ((sizes.batch, *tokens, sizes.heads, 8) for tokens in (sizes.queries, sizes.keys))
    return describe(query, key, torch.float16, call.device, selection.rule, None), selection


def _order(problem, rows, columns, rows_are_keys, interleaved):
    geometry = problem.geometry.transposed() if rows_are_keys else problem.geometry
    tiling = Tiling(geometry, *fitted_boxes(problem, rows, columns, rows_are_keys=rows_are_keys), rows_are_keys)
    return listing.Order(tiling, rows_are_keys, None, interleaved, not rows_are_keys and can_skip_padding(problem))


def _mask(words, number, rows, columns, interleaved):
    column = np.arange(columns)
    if interleaved:
        return (
            words[number * rows * 4 :][: rows * 4].reshape(rows, 4)[:, column // 2 % 4] >> column // 8 * 2 + column % 2
            & 1
        )
    count = -(-columns // 32)
    return words[number * rows * count :][: rows * count].reshape(count, rows).T[:, column // 32] >> column % 32 & 1


def _numbers(origin, box, shape):
    """Each token's number, or -1 for padding."""
    places = np.indices(box).reshape(3, -1).T + origin
    return np.where(((places >= 0) & (places < shape)).all(1), np.ravel_multi_index(places.T, shape, "clip"), -1)


def _check(pattern, sizes, device, monkeypatch, *form):
    problem, selection = _pose(pattern, sizes, device)
    order, calls = _order(problem, *form), []
    handle = SelectionInput(selection.rule, Planner(problem.device).input(None))
    schedule, (step,) = listing.device_schedule(problem, handle, order, 4), handle.handle.planner.finish(None).steps
    with monkeypatch.context() as patch:
        patch.setattr(listing, "run_function", lambda *call: calls.append(call) or run_function(*call))
        tiles, runs, masks = (table.cpu().numpy() for table in step.function(selection, *step.arguments[1:]))
    *call, most_found, most_unsure = calls[-1][:6]
    found, unsure = run_function(*call, 0, 0, *calls[-1][6:]).tolist()
    assert found <= most_found
    assert unsure <= most_unsure

    row_box, column_box = order.tiling.boxes
    want = dense_mask(pattern, sizes.queries, sizes.keys, sizes.batch, sizes.heads, device).cpu()
    want = want.expand(sizes.batch, sizes.heads, -1, -1).numpy()
    for entry, head in np.ndindex(want.shape[:2]):
        visible = want[entry, head].T if order.rows_are_keys else want[entry, head]
        counted, written = np.zeros(visible.shape, int), np.zeros(len(visible), int)
        for number in range(schedule.tile_count):
            tile = tiles[(number + entry * schedule.planes.batch + head * schedule.planes.head) * Tile.WIDTH :][
                : Tile.WIDTH
            ]
            rows = _numbers(tile[:3], row_box, schedule.rows)
            written[rows[rows >= 0]] += 1
            own = runs[tile[Tile.FIRST_RUN] * Run.WIDTH :][: tile[Tile.RUNS] * Run.WIDTH].reshape(-1, Run.WIDTH)
            assert own[:, Run.LENGTH].sum() == tile[Tile.BOXES] >= 1
            assert not tile[Tile.RESIDUE :][:3].any()
            for place, run in enumerate(own):
                mask = _mask(masks, run[Run.MASK], len(rows), math.prod(column_box), order.interleaved)
                assert mask.all() == (place >= tile[Tile.MASKED_RUNS])
                assert mask.any() or len(own) == 1
                assert mask.all() or run[Run.LENGTH] == 1
                assert not (order.rows_are_keys and mask[rows < 0].any())
                for box in range(run[Run.LENGTH]):
                    columns = _numbers(run[:3] + np.array([0, 0, box * column_box[2]]), column_box, schedule.columns)
                    assert not mask[:, columns < 0].any()
                    assert not order.skips_padding or columns.max() < selection.key_ends[entry]
                    counted[np.ix_(rows[rows >= 0], columns[columns >= 0])] += mask[rows >= 0][:, columns >= 0]
        assert np.array_equal(counted, visible)
        assert (written == 1).all()
    return (found, unsure), (most_found, most_unsure)


def test_random_rules(portable, monkeypatch, request):
    interpreted = 16 if request.config.getoption("thorough") else 4
    for seed in range(interpreted if portable.is_interpreted else 150):
        draw = random.Random(seed)
        pattern, sizes = random_tree(draw, portable.device)
        if not pattern._has_geometry:
            _check(pattern, sizes, portable.device, monkeypatch, 64, 64, seed % 2 == 1, seed % 4 < 2)


def test_runs_that_cross_chunks(portable, monkeypatch):
    keys = (CHUNK + 9) * 64
    pattern = Causal("end") & Data(portable.device).lengths(keys - 100) | Prefix(3)
    _check(pattern, Sizes((5,), (keys,), 1, 1, True), portable.device, monkeypatch, 64, 64, False, False)


def test_a_plan_with_a_large_bound_is_counted_first(portable, monkeypatch):
    monkeypatch.setattr(listing, "_MOST_UNCOUNTED", 0)
    pattern, sizes = Data(portable.device).packed(0, 70, 150) & Causal(), Sizes((150,), (150,), 1, 1, False)
    needed, room = _check(pattern, sizes, portable.device, monkeypatch, 64, 64, False, False)
    assert needed == room


def test_cells_that_break_their_bound_stay_inside_the_plan(portable):
    """Two cells promise that no box needs a mask, but every id says that it does."""
    ids, bits = torch.full((1, 1, 1, 1), 99, dtype=torch.int32), torch.zeros(2, 128, 16, dtype=torch.uint8)
    x, cells = portable.randn(1, 70, 1, 64), Cells(ids.to(portable.device), bits.to(portable.device), 70, 70)
    assert not attention(x, x, x, cells, backend="portable").any()


def test_room_for_a_window_over_a_padding_mask_grows_linearly():
    tokens = 1 << 17
    pattern = Window(1024, 0) & Mask(torch.ones(tokens, dtype=torch.bool))
    problem, _ = _pose(pattern, Sizes((tokens,), (tokens,), 1, 8, False), "cpu")
    assert layout_for(problem, _order(problem, 128, 128, False, True).tiling, False).nbytes < 250 * tokens


def test_room_for_documents_grows_linearly():
    tokens = 1 << 20
    problem, _ = _pose(Packed(torch.tensor([0, tokens])) & Causal(), Sizes((tokens,), (tokens,), 1, 8, False), "cpu")
    assert layout_for(problem, _order(problem, 128, 128, False, True).tiling, False).nbytes < 80 * tokens


@pytest.mark.interpreter
def test_a_join_without_tensors_is_planned_once(monkeypatch):
    made, make = [], listing._make
    monkeypatch.setattr(listing, "_make", lambda *arguments: made.append(1) or make(*arguments))
    clear()
    x = torch.randn(1, 6, 6, 1, 16)
    for _ in range(3):
        attention(x, x, x, Causal() & Neighborhood(3), backend="portable")
    assert len(made) == 1
