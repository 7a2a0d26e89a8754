"""`foveal.plot`. What a figure shows is read back from its artists, and held to the dense reference."""

import io
import itertools
import math
import os
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib.colors import to_hex

import foveal
from foveal import Blocks, Causal, Lengths, Mask, Neighborhood, Packed, Predicate, Prefix, Window
from foveal._core.planning.plan import Tile, Tiling, make_plans
from foveal._plotting.geometry_scene import GeometryScene
from foveal._plotting.names import name_of
from foveal._plotting.panels import FULL
from tests.support.reference import visible_pairs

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


def _bools(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 0.4


def diagonals(b, h, i, j):
    return (i - j + b + h) % 5 == 0


LISTED = Blocks.from_indices(_bools(2, 3, 12, 9).float().topk(3).indices, (4, 4))
JOINED_SEQUENCES = {
    "Packed(query_offsets) & (Causal() | Prefix(3))": (
        Packed(torch.tensor([0, 20, 20, 55])) & (Causal() | Prefix(3)),
        (61,),
        (58,),
    ),
    "Lengths(key_lengths) & Mask(visible)": (Lengths(torch.tensor([25, 9])) & Mask(_bools(3, 1, 35)), (5, 7), (1, 2)),
    "Blocks(layout, 8) | Predicate(diagonals)": (Blocks(_bools(2, 3, 9, 9), 8) | Predicate(diagonals), (70,), (33,)),
}
JOINED_MAPS = {
    "Blocks.from_indices(indices, (4, 4)) | Neighborhood(3)": (LISTED | Neighborhood(3), (11, 16), (10, 5)),
    "Blocks(layout, (4, 4), key_block_shape=24)": (Blocks(_bools(6, 4), (4, 4), key_block_shape=24), (8, 12), (1, 1)),
}
JOINED = [*JOINED_SEQUENCES.values(), *JOINED_MAPS.values()]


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


def label(value):
    return name_of(value) if isinstance(value, foveal.Pattern) else str(value)


def words(figure):
    return "\n".join(text.get_text() for text in figure.texts)


@pytest.mark.parametrize(("pattern", "shape", "query"), SEQUENCES + MAPS + JOINED, ids=label)
def test_mask_and_keys(pattern, shape, query):
    figure, mask = foveal.plot(pattern, shape, query), visible_pairs(pattern, shape, shape).numpy()
    assert np.array_equal(opacity(figure.axes[0]), mask)
    keys = mask[np.ravel_multi_index(query, shape)].reshape(shape)
    slices = [np.atleast_2d(keys)] if len(shape) < 3 else [keys[query[0]], keys[:, query[1]]]
    for axes, want in zip(figure.axes[-len(slices) :], slices, strict=True):
        assert np.array_equal(opacity(axes), want)
    assert f"It sees {keys.sum()} of {keys.size} keys" in words(figure)


@pytest.mark.parametrize(("pattern", "shape", "query"), [*SEQUENCES, *JOINED_SEQUENCES.values()], ids=label)
def test_boxes_cover_a_sequences_pairs_once(pattern, shape, query):
    mask, step = visible_pairs(pattern, shape, shape).numpy(), getattr(pattern, "dilation", 1)
    covered = np.zeros(mask.shape, int)
    for (low, high), is_full in zip(*key_boxes(foveal.plot(pattern, shape, query).axes[1]), strict=True):
        box = np.ix_(*(inside(low[a], high[a], len(mask), query[-1], step) for a in range(2)))
        covered[box] += 1
        assert mask[box].all() if is_full else mask[box].any()
    rows = slice(query[-1] % step, None, step)
    assert (covered[rows][mask[rows]] == 1).all()


@pytest.mark.parametrize(("pattern", "shape", "query"), [*MAPS[:2], *JOINED_MAPS.values()], ids=label)
def test_boxes_cover_the_keys_of_the_querys_box_once(pattern, shape, query):
    axes, steps = foveal.plot(pattern, shape, query).axes[1], np.broadcast_to(getattr(pattern, "dilation", 1), 2)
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
    scene = GeometryScene(pattern._geometry(shape, shape), shape, query)
    plans = make_plans(Tiling(scene.geometry, scene.query_box, scene.key_box))
    tiles, boxes = np.concatenate([plan.tiles for plan in plans]), scene.boxes()
    assert scene.pairs_computed == tiles[:, Tile.BOXES].sum() * scene.box_tokens**2
    corners = tiles[:, Tile.ORIGIN :][:, :3] * scene.geometry.dilation + tiles[:, Tile.RESIDUE :][:, :3]
    (tile,) = tiles[(corners == boxes.query_corner[0]).all(1)]
    assert (len(boxes.is_masked), boxes.is_masked.sum()) == (tile[Tile.BOXES], tile[Tile.MASKED_RUNS])


def test_names():
    for name, (pattern, _, _) in (JOINED_SEQUENCES | JOINED_MAPS).items():
        assert name_of(pattern) == name


def test_a_prepared_pattern_shows_its_first_entry_and_head():
    x = torch.empty(2, 40, 3, 8)
    figure = foveal.plot(foveal.prepare(Predicate(diagonals) & Causal(), x, x), 40)
    assert np.array_equal(opacity(figure.axes[0]), visible_pairs(Predicate(diagonals) & Causal(), (40,), (40,)))
    assert "<prepared mask> & Causal() on 40 tokens, batch entry 0, head 0" in words(figure)


@pytest.mark.parametrize(("pattern", "shape"), [(Prefix(0), 200), (Neighborhood(3) & Prefix(0), (3, 3, 100))], ids=str)
def test_nothing_visible(pattern, shape):
    figure = foveal.plot(pattern, shape)
    assert "No pair is wanted" in words(figure)
    assert not opacity(figure.axes[0]).any()


def test_narrow_blocks_get_narrow_boxes():
    figure = foveal.plot(Blocks.from_indices(torch.arange(32)[:, None].flip(0), (4, 4, 4)), (8, 16, 16))
    assert "4×4×4 queries by 4×4×4 keys\n1.00 computed per pair wanted" in words(figure)


def test_a_long_sequence_shows_the_boxes_near_the_query():
    pattern = Packed(torch.tensor([0, 1000, 2100, 2560])) & Window(300, 0)
    axes = foveal.plot(pattern, 2560, 2000).axes[1]
    first = int(axes.get_xlim()[0] + 0.5) // 128
    boxes = visible_pairs(pattern, (2560,), (2560,)).view(20, 128, 20, 128).sum((1, 3))[first:, first:]
    corners, is_full = key_boxes(axes)
    assert first > 0
    assert ((corners[:, 0] + 0.5) / 128 - first).tolist() == boxes.nonzero().tolist()
    assert is_full == (boxes[boxes > 0] == 128**2).tolist()


@pytest.mark.parametrize("more", [None, Prefix(901)], ids=str)
def test_a_cell_of_many_pairs_shows_their_share(more):
    pattern, shape = Neighborhood((3, 5, 3), dilation=(1, 2, 3)) & more, (4, 16, 16)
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


@pytest.mark.parametrize(
    ("pattern", "shape", "seen", "percent"),
    [
        (Causal() | Prefix(4), 40_000, 20_001, 50),
        (Predicate(lambda b, h, i, j: (j // 3600 - i // 3600).abs() < 3), (21, 45, 80), 18_000, 22.4),
        (Blocks(torch.eye(21, dtype=torch.bool), (1, 45, 80)) | Neighborhood(3), (21, 45, 80), 3618, 4.8),
    ],
    ids=["prefix", "predicate", "blocks"],
)
def test_many_tested_pairs_are_sampled(pattern, shape, seen, percent):
    figure = foveal.plot(pattern, shape)
    assert f"It sees {seen:,} of" in words(figure)
    assert float(re.search(r"About ([\d.]+)% of all pairs", words(figure))[1]) == pytest.approx(percent, rel=0.05)
    assert opacity(figure.axes[0]).diagonal().all()
    assert opacity(figure.axes[0])[0, -1] == 0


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
        ((Causal() | Prefix(4), 2**21 + 1), ValueError, r"at most 2,097,152 tokens for Causal\(\) \| Prefix\(4\)"),
        ((Packed(torch.tensor([0, 9])), 8), ValueError, "query_offsets must not exceed the 8 tokens"),
        ((Mask(_bools(7, 8)), 8), ValueError, "visible must broadcast to"),
        ((Mask(_bools(8, 8).to("meta")), 8), ValueError, "plot needs data"),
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
