"""The pieces of a halo exchange, whose geometries no public pattern has, on every backend. One process runs them."""

import itertools
import math
import random

import pytest
import torch

from foveal import Causal, Mask, Neighborhood, RelativeBias, Window
from foveal._core import passes
from foveal._core.kernels.contract import GradOutputs, Inputs, NeedsGrad, Save
from foveal._core.ops.operators import describe_call
from foveal._core.ops.terms import Scored
from foveal._core.patterns.dense import geometry_to_dense
from foveal._core.planning.plan import Run, Tile, Tiling, make_plans
from foveal.distributed._cropping import Cropper
from tests.support.reference import compare, visible_pairs


def wanted_pairs(pattern, tokens, counted, rows, columns):
    """`[rows, columns]`, cut from the reference's mask of the whole."""
    slab = math.prod(tokens[1:])
    visible = visible_pairs(pattern, tokens, tokens).clone()
    visible[: counted.start * slab] = visible[counted.stop * slab :] = False
    return visible[rows.start * slab : rows.stop * slab, columns.start * slab : columns.stop * slab]


def planned_pairs(tiling):
    """How often the plans of a geometry with one axis count each pair."""
    geometry, height, width = tiling.geometry, tiling.row_box[-1], tiling.column_box[-1]
    counts, step = torch.zeros(geometry.row_shape[-1], geometry.column_shape[-1]), geometry.dilation[-1]
    for plan in make_plans(tiling):
        for tile in plan.tiles:
            residue = tile[Tile.RESIDUE + 2]
            rows = counts[residue::step, residue::step][tile[Tile.ORIGIN + 2] :][:height]
            for run in plan.runs[tile[Tile.FIRST_RUN] :][: tile[Tile.RUNS]]:
                mask = torch.tensor(plan.masks.take(run[None, Run.MASK])[0]).repeat(1, run[Run.LENGTH])
                box = rows[:, run[Run.ORIGIN + 2] :][:, : width * run[Run.LENGTH]]
                assert not mask[: len(box), box.shape[1] :].any()
                box += mask[: len(box), : box.shape[1]]
    return counts


@pytest.mark.parametrize("count", [15, pytest.param(100, marks=pytest.mark.thorough)])
def test_plans_hold_exactly_the_pairs_of_the_whole(count):
    draw = random.Random(0).randint
    for _ in range(count):
        size, dilation = draw(1, 9), max(draw(-1, 4), 1)
        neighborhood = Neighborhood(size, stride=draw(1, size), dilation=dilation, causal=bool(draw(0, 1)))
        pattern = [Window(draw(0, 9), draw(0, 9)), Causal(), neighborhood][min(draw(0, 6), 2)]
        tokens = (size * dilation + draw(0, 50),)
        start = draw(0, tokens[0] - 1)
        cropper, counted = Cropper(pattern, tokens, tokens), range(start, draw(start + 1, tokens[0]))
        seen = visible_pairs(pattern, tokens, tokens)[counted.start : counted.stop].any(0).nonzero()
        assert cropper.reach(counted) == range(int(seen[0]), int(seen[-1]) + 1)
        frames = [(cropper.square(counted),) * 2, (counted, cropper.reach(counted))][: 1 + (cropper.dilation == 1)]
        for (rows, columns), transposed in itertools.product(frames, (False, True)):
            geometry = cropper.crop(counted, rows, columns)._geometry((), ())
            want = wanted_pairs(pattern, tokens, counted, rows, columns)
            geometry, want = (geometry.transposed(), want.T) if transposed else (geometry, want)
            assert torch.equal(torch.tensor(geometry_to_dense(geometry)), want), (pattern, tokens, counted)
            tiling = Tiling(geometry, (1, 1, draw(1, 5)), (1, 1, draw(1, 5)), bool(draw(0, 1)))
            assert torch.equal(planned_pairs(tiling), want.float()), (pattern, tokens, counted)


@pytest.mark.parametrize(
    ("pattern", "tokens", "counted", "is_square"),
    [
        (Neighborhood((3, 2)), (6, 3), range(2, 4), True),
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in [
                (Neighborhood((5, 3)), (9, 4), range(1, 4), False),
                (Neighborhood((5, 3)), (12, 4), range(5, 7), True),
                (Neighborhood(7, dilation=3), (100,), range(40, 62), True),
                (Neighborhood(9, stride=4, causal=True), (100,), range(3, 41), False),
                (Neighborhood(131), (200,), range(70, 100), True),
                (Neighborhood(601), (900,), range(290, 400), False),
                (Neighborhood((9, 8, 8), stride=(2, 4, 4)), (14, 8, 8), range(5, 8), False),
                (Neighborhood((4, 3, 2), causal=(True, False, False)), (7, 4, 4), range(5, 6), True),
                (Neighborhood((3, 3), dilation=(4, 2)), (14, 7), range(12, 13), True),
            ]
        ),
    ],
    ids=str,
)
def test_every_backend_runs_a_piece(target, pattern, tokens, counted, is_square):
    """A square one takes a table."""
    cropper = Cropper(pattern, tokens, tokens)
    rows, columns = (cropper.square(counted),) * 2 if is_square else (counted, cropper.reach(counted))
    inputs = target.inputs((len(rows), *tokens[1:]), (len(columns), *tokens[1:]), heads=1)
    table = torch.randn(1, *(2 * size - 1 for size, *_ in pattern._per_axis(len(tokens))), device=target.device)
    scored, grad = Scored("table", [table], None, 0.0), target.randn(*inputs[0].shape)
    terms, scoring = (scored.terms, [scored.describe()]) if is_square else ((), [])
    problem, operands = describe_call(Inputs(*inputs, terms), cropper.crop(counted, rows, columns), None, *scoring)
    outputs = passes.forward(problem, target.backend, operands, Save.FOR_BACKWARD)
    needs_grad = NeedsGrad(True, True, True, [True] * len(terms))
    grads = passes.backward(problem, target.backend, operands, outputs, GradOutputs(grad, None), needs_grad)
    got = dict(zip(("out", "lse", "dq", "dk", "dv", "dbias"), (*outputs[:2], *grads[:3], *grads.terms), strict=False))

    mask = Mask(wanted_pairs(pattern, tokens, counted, rows, columns).to(target.device))
    if is_square:  # The reference reads a table only beside a neighborhood, of which it then needs just the dilation.
        dilation = tuple(dilation for _, _, dilation, _ in pattern._per_axis(len(tokens)))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("tests.support.reference.dense_mask", lambda *_: mask.visible[None, None])
            compare(inputs, Neighborhood(1, dilation=dilation), grad=grad, got=got, bias=RelativeBias(table))
    else:
        compare(inputs, mask, grad=grad, got=got)
