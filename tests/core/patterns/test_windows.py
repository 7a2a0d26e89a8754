"""`Partition`, and `Neighborhood` with other edges or over keys of another shape, against the float64 reference."""

import functools
import io
import math
from random import Random

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import foveal
from foveal import Causal, Lengths, Neighborhood, Packed, Partition, Prefix, RelativeBias
from foveal._core.ops.unfused_passes import KERNELS
from foveal._core.patterns import decode, encode
from foveal._core.patterns.counting import most_pairs
from foveal._core.patterns.dense import geometry_to_dense
from foveal._core.planning import halos, shared_halos
from foveal._core.planning.plan import EACH_ALONE, Tile, Tiling, make_plans, size_of
from foveal._plotting.geometry_scene import GeometryScene
from tests.core.planning.test_planner import _walk
from tests.morphology import test_dilation
from tests.support.derivatives import compare_derivative, forward_mode, reverse_twice
from tests.support.mask_cases import random_window
from tests.support.reference import compare, dense_attention, visible_pairs
from tests.support.score_options import check, make_options

GLOBE = Neighborhood((2, 3, 5), edge=("shift", "cut", "wrap"))
CASES = {
    "swin": (Partition(7, 3), (14, 16), None),
    "partition-3d": (Partition((2, 4, 3), (1, 0, -1)), (3, 8, 7), None),
    "chunks": (Partition(20), (75,), None),
    "chunks-end": (Partition(20, 5, "end"), (17,), (75,)),
    "up": (Neighborhood(3), (17, 20), (5, 6)),
    "down": (Neighborhood((2, 3)), (3, 4), (17, 20)),
    "across": (Neighborhood((3, 3), dilation=(2, 1), edge=("cut", "wrap")), (7, 19), (7, 8)),
    "cut": (Neighborhood(5, edge="cut"), (11, 13), None),
    "cut-wide": (Neighborhood((9, 4), stride=(1, 3), dilation=(1, 2), causal=(False, True), edge="cut"), (3, 17), None),
    "wrap": (Neighborhood(5, edge="wrap"), (9, 14), None),
    "wrap-whole": (Neighborhood(12, edge="wrap"), (12,), None),
    "wrap-strided": (Neighborhood(6, stride=4, dilation=2, edge="wrap"), (90,), None),
    "globe": (GLOBE, (3, 5, 12), None),
}
SQUARE = [name for name, (_, _, keys) in CASES.items() if keys is None]
IN_CI = [f"eager-cpu-float32-{case}" for case in CASES]


def inputs_for(target, case, **sizes):
    pattern, queries, keys = CASES[case]
    return target.inputs(queries, keys, **sizes), pattern


def random_case(random):
    rank = random.randint(1, 3)
    keys = tuple(random.randint(1, [60, 15, 6][rank - 1]) for _ in range(rank))
    return *random_window(random, keys), keys


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.thorough)])
def test_masks_rules_and_plans_hold_each_pair_once(seed):
    random = Random(seed)
    for _ in range(1500 if seed else 60):
        pattern, queries, keys = case = random_case(random)
        want, geometry = visible_pairs(*case).numpy(), pattern._geometry(queries, keys)
        assert decode(*encode(pattern)) == pattern
        assert np.array_equal(pattern.to_dense(queries, keys)[0, 0], want), case
        assert np.array_equal((pattern | Prefix(0)).to_dense(queries, keys)[0, 0], want), case
        assert np.array_equal(geometry_to_dense(geometry.transposed()), want.T), case
        for each, mask in (geometry, want), (geometry.transposed(), want.T):
            boxes = [(random.randint(1, 3), random.randint(1, 5), random.randint(1, 16)) for _ in range(2)]
            tiling = Tiling(each, *boxes, random.random() < 0.5, random.choice([1, 3, EACH_ALONE]))
            counted, written = _walk(tiling)
            assert np.array_equal(counted, mask), case
            assert (written == 1).all(), case
            assert each.pairs() == mask.sum(), case
            assert size_of(tiling).boxes == sum(plan.total(Tile.BOXES) for plan in make_plans(tiling)), case


def test_plans_keep_to_what_the_halo_kernels_assume():
    """A tile has one box, and in `hopper`'s kernel each warp's 16 rows see no more lines than it takes."""
    random, served = Random(2), 0
    for _ in range(80):
        pattern, queries, keys = case = random_case(random)
        for geometry in pattern._geometry(queries, keys), pattern._geometry(queries, keys).transposed():
            if (halo := halos.halo_for(geometry, 32, torch.bfloat16, True)).is_lone:
                plans = make_plans(Tiling(geometry, halo.row_box, halo.column_box, True, EACH_ALONE))
                assert all((plan.tiles[:, Tile.BOXES] == 1).all() for plan in plans), case
            if (tiling := shared_halos.shared_tiling(geometry)) is None:
                continue
            served += 1
            for plan in make_plans(tiling):
                assert (plan.tiles[:, Tile.BOXES] == 1).all(), case
                masks = plan.masks.take(np.unique(plan.runs[:, -1]))
                for lines in masks.reshape(len(masks) * 4, 16, -1, 16).any((1, 3)):
                    assert not lines.any() or np.ptp(lines.nonzero()) < shared_halos.lines_seen(geometry)[1], case
    assert served > 20


@pytest.mark.sample(*IN_CI, "portable-cpu-float32-wrap-whole")
@pytest.mark.parametrize("case", CASES)
def test_attention(target, case):
    check(target, *inputs_for(target, case), "table" * (case in SQUARE))


@pytest.mark.sample(*IN_CI[-4:], "eager-cpu-float32-up")
@pytest.mark.parametrize("case", CASES)
def test_other_options(target, case):
    check(target, *inputs_for(target, case, kv_heads=1), "tensor alibi softcap sink extras dropout")


@pytest.mark.sample(*(f"eager-cpu-float32-{case}" for case in ("swin", "up", "cut", "wrap")))
@pytest.mark.parametrize("case", ["swin", "chunks", "up", "down", "cut", "wrap", "wrap-strided", "globe"])
def test_tiled_kernels(target, case, monkeypatch):
    monkeypatch.setattr(halos, "_LARGEST_WINDOW", 0)
    monkeypatch.setattr(shared_halos, "tiled_cost", lambda *_: 0)
    check(target, *inputs_for(target, case), "tensor table" if case in SQUARE else "tensor")


@pytest.mark.sample(*IN_CI)
@pytest.mark.parametrize("case", CASES)
def test_joined(target, case):
    inputs, pattern = inputs_for(target, case)
    keys = math.prod(inputs[1].shape[1:-2])
    lengths = Lengths(torch.tensor([keys - 3, keys // 2], device=target.device)[: len(inputs[0])])
    check(target, inputs, pattern & lengths, "table" * (case in SQUARE))
    check(target, inputs, pattern | Prefix(2))


@pytest.mark.sample("eager-cpu-float32")
def test_chunks_count_within_each_sequence(target):
    on = functools.partial(torch.tensor, device=target.device)
    inputs = target.inputs((75,), batch=1)
    check(target, inputs, Packed(on([0, 27, 27, 70])) & Partition(20, 3) & Causal())
    check(target, inputs, Packed(on([0, 9, 70]), on([0, 45, 75])) & Partition(20, align="end"))
    check(target, inputs, Lengths(on([60]), on([33])) & Partition(20, align="end") & Causal("end"))


@pytest.mark.sample("eager-cpu-float32-wrap-whole", "eager-cpu-float32-down")
@pytest.mark.parametrize("case", ["wrap-whole", "down", "cut-wide"])
def test_forward_mode_and_second_derivatives(target, case):
    inputs, pattern = inputs_for(target, case)
    options = make_options(target, inputs, pattern, "tensor" + " table" * (case in SQUARE))
    for derivative in forward_mode, reverse_twice:
        compare_derivative(derivative, inputs, pattern, backend=target.backend, **options)


@pytest.mark.sample("eager-cpu-float32")
def test_a_dilated_axis_between_shapes(target):
    """It runs as a rule: in a repeated call too, and prepared or compiled."""
    pattern, shapes = Neighborhood((3, 2), dilation=(2, 3), edge=("cut", "wrap")), ((9, 4), (5, 9))
    inputs, mask = target.inputs(*shapes, heads=1), visible_pairs(pattern, *shapes)
    assert torch.equal(pattern.to_dense(*shapes)[0, 0], mask)
    assert foveal.explain(*inputs, pattern).pairs_wanted == mask.sum() <= most_pairs(pattern, *shapes)
    for given in pattern, pattern, foveal.prepare(pattern, *inputs[:2]):
        call = functools.partial(foveal.attention, pattern=given, return_lse=True, backend=target.backend)
        compare(inputs, pattern, call=call)
    if target.backend == "eager":
        attend = torch.compile(foveal.attention, fullgraph=True, backend="aot_eager")
        compare(inputs, pattern, call=functools.partial(attend, pattern=pattern, return_lse=True))


def test_a_table_around_a_long_axis():
    query, key, value = torch.randn(3, 1, 9000, 1, 4, dtype=torch.float64)
    table, pattern = torch.randn(1, 9, dtype=torch.float64, requires_grad=True), Neighborhood(5, edge="wrap")
    keys, values = (torch.stack([tensor.roll(-step, 1) for step in range(-2, 3)], -2) for tensor in (key, value))
    want = (((keys * query[..., None, :]).sum(-1) / 2 + table[:, 2:7]).softmax(-1)[..., None] * values).sum(-2)
    got = foveal.attention(query, key, value, pattern, bias=RelativeBias(table))
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(out, table, query) for out in (got, want)))


@pytest.fixture(
    params=[
        "eager",
        pytest.param("portable", marks=[pytest.mark.interpreter, pytest.mark.thorough]),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def unfused_device(request, serve_by):
    serve_by("eager" if request.param == "eager" else "portable", KERNELS)
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.mark.parametrize("case", ["up", "down", "cut", "cut-wide", "wrap", "wrap-strided", "globe"])
def test_unfused(unfused_device, case):
    pattern, queries, keys = CASES[case]
    shapes = queries, keys or queries, keys or queries
    inputs = [
        torch.randn(1, *shape, heads, 16, device=unfused_device) for shape, heads in zip(shapes, (2, 1, 1), strict=True)
    ]
    target = type("Random", (), {"randn": staticmethod(functools.partial(torch.randn, device=unfused_device))})

    def unfused(query, key, value, bias):
        scores = foveal.neighborhood_scores(query / 4, key, pattern, bias=bias)
        return foveal.neighborhood_apply(scores.softmax(-1), value, pattern), scores.logsumexp(-1)

    options = make_options(target, inputs, pattern, "tensor alibi" + " table" * (case in SQUARE))
    compare(inputs, pattern, call=unfused, through_lse=True, **options)


def test_slots_follow_the_window_past_the_edges():
    query, key = torch.ones(1, 4, 1, 1), torch.arange(4.0).view(1, 4, 1, 1)
    cut, wrap = (
        foveal.neighborhood_scores(query, key, Neighborhood(3, edge=edge))[0, :, 0] for edge in ("cut", "wrap")
    )
    assert cut.tolist() == [[-math.inf, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, -math.inf]]
    assert wrap.tolist() == [[3, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 0]]
    pattern, table = Neighborhood(3, edge="cut"), torch.zeros(1, 5, requires_grad=True)
    foveal.neighborhood_scores(query, key, pattern, bias=RelativeBias(table)).backward(torch.ones(1, 4, 1, 3))
    assert table.grad.tolist() == [[0, 3, 4, 3, 0]]
    assert foveal.neighborhood_apply(cut[None, :, None], key, pattern).flatten().tolist() == [1, 5, 14, 13]


@pytest.mark.parametrize("pattern", [Partition(3, 1), Neighborhood(3, dilation=1, edge="cut")], ids=str)
def test_empty_axes(pattern):
    empty = torch.zeros(1, 0, 4, 1, 8)
    assert foveal.attention(empty, empty, empty, pattern).shape == empty.shape
    if isinstance(pattern, Neighborhood):
        full = torch.ones(1, 3, 4, 1, 8)
        assert foveal.attention(empty, full, full, pattern).shape == empty.shape
        assert not foveal.attention(full, empty, empty, pattern).any()
        assert foveal.neighborhood_scores(full, empty, pattern).isneginf().all()


@pytest.mark.parametrize(
    "case", ["globe", *(pytest.param(case, marks=pytest.mark.thorough) for case in ("swin", "chunks-end", "up", "cut"))]
)
def test_compiled(native, case):
    torch.compiler.reset()
    inputs, pattern = inputs_for(native, case)
    attend = torch.compile(foveal.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    call = functools.partial(attend, pattern=pattern, return_lse=True)
    check(native, inputs, pattern, "table" * (case in SQUARE), call=call)


@pytest.mark.parametrize(
    "pattern", [Partition((3, 4), 1), Neighborhood((3, 5), edge=("cut", "wrap"))], ids=["swin", "wrap"]
)
def test_a_module_is_saved_and_exported_for_any_size(pattern):
    layer, buffer = foveal.nn.Attention(8, 2, pattern, relative_bias=True), io.BytesIO()
    torch.nn.init.normal_(layer.rpb)
    sizes = {1: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}
    torch.export.save(torch.export.export(layer, (torch.randn(2, 6, 9, 8),), dynamic_shapes=(sizes,)), buffer)
    x = torch.randn(2, 7, 11, 8)
    heads = layer.qkv(x).unflatten(-1, (3, 2, 4)).unbind(-3)
    want = layer.proj(dense_attention(*heads, pattern, bias=RelativeBias(layer.rpb))[0].flatten(-2))
    assert_close(layer(x), want)
    assert_close(torch.export.load(io.BytesIO(buffer.getvalue())).module()(x), want)
    torch.save(pattern, buffer := io.BytesIO())
    assert torch.load(io.BytesIO(buffer.getvalue())) == pattern


@pytest.mark.parametrize("case", CASES)
def test_explained_counted_and_drawn(case):
    pattern, queries, keys = CASES[case]
    mask, (query, key) = (
        visible_pairs(pattern, queries, keys or queries),
        (torch.zeros(1, *s, 1, 8) for s in (queries, keys or queries)),
    )
    assert foveal.explain(query, key, key, pattern).pairs_wanted == mask.sum()
    assert most_pairs(pattern | Prefix(0), queries, keys or queries) == mask.sum()
    if keys is None:
        scene = GeometryScene(pattern._geometry(queries, queries), queries, (0,) * len(queries))
        assert np.array_equal(scene.density(range(len(mask)), 1), mask)
        assert np.array_equal(scene.keys().ravel(), mask[0])


def attend(pattern, queries, keys=None, table=None):
    query, key = (torch.zeros(1, *shape, 1, 8) for shape in (queries, keys or queries))
    return foveal.attention(query, key, key, pattern, bias=table and RelativeBias(torch.zeros(1, *table)))


OFFSETS = torch.tensor([0, 6])
ERRORS = {
    "edge must be 'shift', 'cut' or 'wrap'.*got 'pad'": lambda: Neighborhood(3, edge="pad"),
    "wraps cannot be causal": lambda: Neighborhood(3, causal=True, edge=("cut", "wrap")),
    "has 1 axes, but kernel_size has 2": lambda: Neighborhood((3, 3), edge=["cut"]),
    "must be at most": lambda: Neighborhood(2**31, edge="cut"),
    "dilation must divide an axis that wraps": lambda: attend(Neighborhood(3, dilation=2, edge="wrap"), (7,)),
    "must fit the token axis": lambda: attend(Neighborhood(9, edge="wrap"), (8,)),
    r"kernel_size \+ stride - 1 to fit": lambda: attend(Neighborhood(8, stride=2, edge="wrap"), (8,), table=(15,)),
    r"here \(1, 5\), got shape \(1, 15\)": lambda: attend(Neighborhood(3, edge="wrap"), (8,), table=(15,)),
    "one length on their axis, got stride=2": lambda: attend(Neighborhood(3, stride=2), (8,), (4,)),
    "one length on a dilated axis": lambda: foveal.neighborhood_scores(
        torch.zeros(1, 8, 1, 8), torch.zeros(1, 4, 1, 8), Neighborhood(2, dilation=2)
    ),
    "one length on their axis.*causal=True": lambda: attend(Neighborhood(3, causal=True), (8,), (4,)),
    "RelativeBias needs query and key of one token shape": lambda: attend(Neighborhood(3), (8,), (4,), (5,)),
    "equally many token axes": lambda: attend(Partition(3), (2, 4), (8,)),
    "size must be at least 1": lambda: Partition(0),
    "align must be given when the lengths differ": lambda: attend(Partition(3), (4,), (8,)),
    "several axes needs query and key of one shape": lambda: attend(Partition(3, align="end"), (2, 4), (4, 2)),
    "takes one token axis": lambda: attend(Partition(3) & Packed(OFFSETS), (2, 3)),
    "takes no RelativeBias if": lambda: attend(Partition(3) & Packed(OFFSETS), (6,), table=(5,)),
    "got 2 of them": lambda: attend(Partition(3) & Neighborhood(3), (6,), table=(5,)),
    "unfused operations need query and key of one length": lambda: foveal.neighborhood_scores(
        torch.zeros(1, 8, 1, 8), torch.zeros(1, 4, 1, 8), Neighborhood(3, edge="wrap")
    ),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    with pytest.raises(ValueError, match=message):
        ERRORS[message]()


@pytest.mark.sample("eager-cpu-float32")
def test_morphological_dilation(dilating):
    test_dilation._compare(test_dilation._inputs(dilating, (5, 7)), Neighborhood((3, 5), edge=("cut", "wrap")))
