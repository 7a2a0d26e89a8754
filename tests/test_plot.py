"""`foveal.plot`. What a figure shows is read back from its artists, and held to the dense reference."""

import io
import itertools
import math
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib.colors import to_hex
from reference import visible_pairs

import foveal
from foveal import Causal, Neighborhood, Window
from foveal.planning.plan import Tile, Tiling, make_plans
from foveal.plotting.panels import FULL
from foveal.plotting.scene import Scene

SEQUENCES = [
    (None, (1,), (0,)),
    (None, (3, 7), (2, 0)),
    (Causal(), (2, 5, 6), (1, 2, 3)),
    (Window(20, 3), (61,), (60,)),
    (Neighborhood(9, stride=2, dilation=3), (50,), (4,)),
    (Neighborhood((1, 5)), (1, 20), (0, 7)),
]
MAPS = [
    (Neighborhood(9), (14, 17), (6, 8)),
    (Neighborhood((3, 4), dilation=(2, 3), causal=(True, False)), (11, 14), (10, 13)),
    (Neighborhood((3, 4, 4), stride=(1, 2, 2), dilation=(1, 1, 2)), (4, 6, 9), (3, 1, 5)),
    (Neighborhood((3, 1)), (9, 1), (0, 0)),
]


def opacity(axes):
    return np.asarray(axes.images[0].get_array())[..., 3]


def rectangles(collection):
    """`[boxes, lowest and highest, row and column]`."""
    return np.array([[path.vertices.min(0), path.vertices.max(0)] for path in collection.get_paths()])[..., ::-1]


def key_boxes(axes):
    (fills,) = (collection for collection in axes.collections if collection.zorder == 1)
    return rectangles(fills), [to_hex(colour) == FULL for colour in fills.get_facecolor()]


def inside(low, high, size, token, step):
    """The tokens of `token`'s dilation class on one axis of a box."""
    return [at for at in range(token % step, size, step) if low < at < high]


def words(figure):
    return "\n".join(text.get_text() for text in figure.texts)


@pytest.mark.parametrize(("pattern", "shape", "query"), SEQUENCES + MAPS, ids=str)
def test_mask_and_keys(pattern, shape, query):
    figure, mask = foveal.plot(pattern, shape, query), visible_pairs(pattern, shape, shape).numpy()
    assert np.array_equal(opacity(figure.axes[0]), mask)
    keys = mask[np.ravel_multi_index(query, shape)].reshape(shape)
    slices = [np.atleast_2d(keys)] if len(shape) < 3 else [keys[query[0]], keys[:, query[1]]]
    for axes, want in zip(figure.axes[-len(slices) :], slices, strict=True):
        assert np.array_equal(opacity(axes), want)
    assert f"It sees {keys.sum()} of {keys.size} keys" in words(figure)


@pytest.mark.parametrize(("pattern", "shape", "query"), SEQUENCES, ids=str)
def test_boxes_cover_a_sequences_pairs_once(pattern, shape, query):
    mask, step = visible_pairs(pattern, shape, shape).numpy(), getattr(pattern, "dilation", 1)
    covered = np.zeros(mask.shape, int)
    for (low, high), is_full in zip(*key_boxes(foveal.plot(pattern, shape, query).axes[1]), strict=True):
        box = np.ix_(*(inside(low[a], high[a], len(mask), query[-1], step) for a in range(2)))
        covered[box] += 1
        assert mask[box].all() if is_full else mask[box].any()
    rows = slice(query[-1] % step, None, step)
    assert (covered[rows][mask[rows]] == 1).all()


@pytest.mark.parametrize(("pattern", "shape", "query"), MAPS[:2], ids=str)
def test_boxes_cover_the_keys_of_the_querys_box_once(pattern, shape, query):
    axes, steps = foveal.plot(pattern, shape, query).axes[1], np.broadcast_to(pattern.dilation, 2)
    ((low, high),) = rectangles(axes.collections[-1])
    queries = list(itertools.product(*map(inside, low, high, shape, query, steps)))
    assert query in queries
    seen = np.array([visible_pairs(pattern, shape, shape).numpy().reshape(shape * 2)[at] for at in queries])
    covered = np.zeros(shape, int)
    for (low, high), is_full in zip(*key_boxes(axes), strict=True):
        box = np.ix_(*map(inside, low, high, shape, query, steps))
        covered[box] += 1
        assert seen.all(0)[box].all() if is_full else seen.any(0)[box].any()
    assert (covered[seen.any(0)] == 1).all()
    assert np.array_equal(opacity(axes) == 0, seen.any(0))


@pytest.mark.parametrize(("pattern", "shape", "query"), SEQUENCES[2:] + MAPS, ids=str)
def test_boxes_are_those_of_the_whole_plan(pattern, shape, query):
    scene = Scene(pattern._geometry(shape, shape), shape, query)
    plans = make_plans(Tiling(scene.geometry, scene.query_box, scene.key_box))
    tiles, boxes = np.concatenate([plan.tiles for plan in plans]), scene.boxes()
    assert scene.pairs_computed == tiles[:, Tile.BOXES].sum() * scene.box_tokens**2
    corners = tiles[:, Tile.ORIGIN :][:, :3] * scene.geometry.dilation + tiles[:, Tile.RESIDUE :][:, :3]
    (tile,) = tiles[(corners == boxes.query_corner[0]).all(1)]
    assert (len(boxes.is_masked), boxes.is_masked.sum()) == (tile[Tile.BOXES], tile[Tile.MASKED_RUNS])


def test_a_cell_of_many_pairs_shows_their_share():
    pattern, shape = Neighborhood((3, 5, 3), dilation=(1, 2, 3)), (4, 16, 16)
    share = visible_pairs(pattern, shape, shape).numpy().reshape(256, 4, 256, 4).mean((1, 3))
    shown = opacity(foveal.plot(pattern, shape).axes[0])
    assert np.array_equal(shown > 0, share > 0)
    assert np.corrcoef(shown[share > 0], share[share > 0])[0, 1] == pytest.approx(1)


@pytest.mark.parametrize(
    ("pattern", "shape", "caption"),
    [
        (Causal(), 10**6, "It sees 500,001 of"),
        (Window(3, 3), 10**6, "Boxes visited, near the query"),
        (Neighborhood(7, dilation=1000), 10**6, "one of 1,000 classes"),
        (None, (1024, 1024), "100% of all pairs"),
        (Neighborhood(7), (1024, 1024), "It sees 49 of"),
        (Neighborhood(63), (128, 128, 128), "It sees 250,047 of"),
        (Neighborhood((18, 24, 24), stride=(2, 8, 8)), (30, 48, 80), "1.00 computed per pair wanted"),
    ],
    ids=str,
)
def test_large_shapes(pattern, shape, caption):
    tracemalloc.start()
    try:
        figure = foveal.plot(pattern, shape)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 64 << 20
    assert caption in words(figure)
    assert "scaled down" not in words(figure)
    assert (opacity(figure.axes[0]).diagonal() > 0.3).all()
    assert opacity(figure.axes[-1]).any()


def test_the_query_is_a_number_or_coordinates_or_central():
    captions = {words(foveal.plot(Causal(), (4, 6), query)) for query in (None, 15, np.int64(15), [2, 3])}
    (caption,) = captions
    assert "Keys of query (2, 3)" in caption
    assert "scaled down from 128" in caption


def test_it_saves_and_displays_under_any_style():
    style = {"figure.autolayout": True, "image.origin": "lower", "axes.grid": True, "text.color": "white"}
    plain = foveal.plot(Causal(), 8)._repr_png_()
    assert plain.startswith(b"\x89PNG")
    with matplotlib.rc_context(style | {"figure.facecolor": "black", "axes.facecolor": "black"}):
        assert foveal.plot(Causal(), 8)._repr_png_() == plain
    foveal.plot(Neighborhood(2), (2, 3, 4)).savefig(drawing := io.StringIO(), format="svg")
    assert "<svg" in drawing.getvalue()


def test_imports_are_lazy_and_leave_pyplot_alone():
    program = """
import io, sys, foveal
assert not {"matplotlib", "triton"} & set(sys.modules)
import matplotlib
before = list(dict.items(matplotlib.rcParams))  # Reading them the usual way would choose a backend.
foveal.plot(None, 4).savefig(io.BytesIO())
assert "matplotlib.pyplot" not in sys.modules
assert list(dict.items(matplotlib.rcParams)) == before
"""
    environment = os.environ | {"PYTHONPATH": str(Path(foveal.__file__).parents[1])}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"needs Matplotlib: pip install 'foveal\[plot\]'"):
        foveal.plot(None, 4)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((Causal, 8), TypeError, "pattern must be .* got the class Causal"),
        ((None, 2.5), TypeError, "shape must be an integer, got 2.5"),
        ((None, (2, 2, 2, 2)), ValueError, "shape must have 1 to 3 token axes"),
        ((None, (4, 0)), ValueError, r"shape must hold from 1 to .* got \(4, 0\)"),
        ((None, (2**20, 2**20)), ValueError, "shape must hold from 1 to 16,777,216 tokens"),
        ((Neighborhood(7), (6, 8)), ValueError, "must fit the token axis"),
        ((Neighborhood((3, 3)), 9), ValueError, "has 2 axes"),
        ((None, (2, 4), 8), ValueError, "query must be below 8.* got 8"),
        ((None, 8, -1), ValueError, "query must be at least 0, got -1"),
        ((None, 8, math.pi), TypeError, "query must be an integer"),
        ((None, (2, 4), (2, 0)), ValueError, r"query must .* within the shape \(2, 4\), got \(2, 0\)"),
        ((None, (2, 4), (1,)), ValueError, "query must have one coordinate per axis"),
        ((None, (2, 4), (1, "a")), TypeError, "each coordinate of query must be an integer"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        foveal.plot(*arguments)
