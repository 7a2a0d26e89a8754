"""The two forms of the portable kernels, whichever the planner would pick, and its picks."""

import pytest
import torch

import foveal
from foveal import Neighborhood, Window, _runtime
from foveal._core.planning import problem as problems
from foveal._core.planning.halos import halo_for
from foveal._core.planning.plan import Tile, Tiling, make_plans
from tests.support.score_options import EVERYTHING, check, make_options, skip_the_interpreter
from tests.support.targets import Target

pytest.importorskip("triton")

from foveal._core.kernels.portable import config, launches, terms

WINDOWS = {
    "3": (Neighborhood(3), (37,)),
    "band": (Window(5, 2), (70,)),
    "7x7": (Neighborhood(7), (17, 22)),
    "7x7-dilated": (Neighborhood(7, dilation=2), (28, 29)),
    "7x7-whole": (Neighborhood(7), (7, 7)),
    "13x13": (Neighborhood(13), (18, 23)),
    "3x7x7": (Neighborhood((3, 7, 7)), (5, 11, 13)),
    "3x3x3-mixed": (Neighborhood(3, stride=(1, 2, 1), dilation=(1, 1, 2), causal=(True, False, False)), (4, 5, 7)),
}


@pytest.fixture
def force(monkeypatch):
    def force(gathered):
        monkeypatch.setattr(config, "takes_halos", lambda problem, _: gathered and problem.geometry.window is not None)
        _runtime.clear()

    yield force
    _runtime.clear()


@pytest.mark.parametrize("names", ["", "table"])
@pytest.mark.parametrize("case", WINDOWS)
def test_windows(portable, force, case, names):
    skip_the_interpreter(portable, (case, names) != ("7x7-whole", "table"))
    force(True)
    pattern, tokens = WINDOWS[case]
    check(portable, portable.inputs(tokens, heads=1 if portable.is_interpreted else 2), pattern, names)


@pytest.mark.gpu
@pytest.mark.parametrize("gathered", [True, False])
@pytest.mark.parametrize(("case", "dim"), [("7x7", 32), ("7x7-dilated", 24), ("3x3x3-mixed", 64)])
def test_float32_on_a_gpu(force, gathered, case, dim):
    """On Hopper both forms multiply it in parts."""
    force(gathered)
    target, (pattern, tokens) = Target("portable", "cuda", torch.float32), WINDOWS[case]
    check(target, target.inputs(tokens, batch=5, dim=dim), pattern, "table")


@pytest.mark.parametrize("case", ["band", "3x3x3-mixed"])
def test_the_tiled_form_on_the_same_windows(portable, force, case):
    skip_the_interpreter(portable, case == "band")
    force(False)
    pattern, tokens = WINDOWS[case]
    check(portable, portable.inputs(tokens, heads=1), pattern, "table")


@pytest.mark.parametrize(("dim", "value_dim"), [(8, 8), (20, 12), (64, 64), (128, 128), (256, 256)])
def test_head_dims(portable, force, dim, value_dim):
    skip_the_interpreter(portable)
    force(True)
    check(portable, portable.inputs((12, 13), dim=dim, value_dim=value_dim), Neighborhood(5))


@pytest.mark.parametrize("names", ["", "table", "table softcap sink extras dropout", EVERYTHING])
@pytest.mark.parametrize("kv_heads", [2, 1])
def test_programs_that_take_several_batch_heads(portable, force, monkeypatch, names, kv_heads):
    """Their last program has fewer."""
    skip_the_interpreter(portable, (names, kv_heads) not in [("table", 2), ("", 1)])
    force(True)
    monkeypatch.setattr(launches, "WARPS", 1)
    monkeypatch.setattr(terms, "_WARPS", 1)
    tokens, batch = ((5, 4), 5) if portable.is_interpreted else ((14, 14), 67)
    inputs = portable.inputs(tokens, batch=batch, kv_heads=kv_heads)
    check(portable, inputs, Neighborhood(3 if portable.is_interpreted else 7), names)


def test_tokens_that_no_single_stride_steps_through(portable, force):
    force(True)
    inputs = portable.inputs((6, 7), heads=1)
    for tensor in inputs:
        tensor[:, :, 5:] = torch.nan
    check(portable, [tensor[:, :, :5] for tensor in inputs], Neighborhood(3), "table")


@pytest.mark.parametrize("case", ["7x7", "7x7-dilated", "13x13", "3x7x7"])
def test_backward_repeats_without_being_asked(portable, force, case):
    skip_the_interpreter(portable)
    force(True)
    pattern, tokens = WINDOWS[case]
    inputs = portable.inputs(tokens, batch=40)
    bias, grad = make_options(portable, inputs, pattern, "table")["bias"], torch.randn_like(inputs[0])
    leaves = [tensor.requires_grad_() for tensor in (*inputs, bias.table)]
    options = {"bias": bias, "backend": "portable"}
    first, *others = (
        torch.autograd.grad(foveal.attention(*inputs, pattern, **options), leaves, grad) for _ in range(4)
    )
    assert all(torch.equal(a, b) for again in others for a, b in zip(first, again, strict=True))


@pytest.mark.parametrize(
    ("pattern", "tokens", "dim", "backend", "most_waste"),
    [
        (Neighborhood(3), (4096,), 64, "portable", 11),
        (Neighborhood(7), (56, 56), 8, "portable", 2.7),
        (Neighborhood(7), (56, 56), 32, "portable", 2.7),
        (Neighborhood(7, dilation=4), (56, 56), 32, "portable", 2.3),
        (Neighborhood(13), (56, 56), 32, "portable", 1.6),
        (Neighborhood((3, 7, 7)), (16, 28, 28), 32, "portable", 2.3),
        (Neighborhood(13), (56, 56), 128, "hopper", 5),
        (Neighborhood(31), (56, 56), 32, "hopper", 3),
        (Window(4095, 0), (32768,), 128, "hopper", 1.1),
    ],
    ids=str,
)
def test_the_choice_on_a_pretended_hopper_gpu(monkeypatch, pattern, tokens, dim, backend, most_waste):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(problems.Hardware, "of", lambda _: problems.Hardware("sm_90", 132, 227 << 10))
    x = torch.zeros(1, *tokens, 1, dim, dtype=torch.bfloat16, device="meta")
    try:
        explanation = foveal.explain(x, x, x, pattern)
        assert foveal.explain(x, x, x, pattern, backend="hopper").backend == "hopper"
    finally:
        _runtime.clear()
    assert explanation.backend == backend
    assert explanation.computed_per_wanted < most_waste
    assert ("small windows" in explanation.declined.get("hopper", "")) == (backend == "portable")


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("size", [1, 2, 3, 7, 8])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_lone_box_holds_every_halo(size, stride, transposed):
    """In every part of a dilated map, though the shape is chosen for the first."""
    for length in range(3 * size, 3 * size + 30):
        tokens, pattern = (length, 3 * size + 4), Neighborhood(size, stride=min(stride, size), dilation=3)
        geometry = pattern._geometry(tokens, tokens)
        geometry = geometry.transposed() if transposed else geometry
        halo = halo_for(geometry, 32, torch.float16, True)
        assert torch.Size(halo.row_box).numel() <= halo.rows
        assert torch.Size(halo.column_box).numel() <= halo.columns
        plans = make_plans(Tiling(geometry, halo.row_box, halo.column_box))
        assert not halo.is_lone or all((plan.tiles[:, Tile.BOXES] == 1).all() for plan in plans)
