"""`precision="8bit"` on Hopper: its copies, its plans, and its results for every pattern."""

import math

import numpy as np
import pytest
import torch

import foveal
from foveal import (
    Adaptive,
    Blocks,
    Causal,
    Lengths,
    Mask,
    Neighborhood,
    OnGrid,
    Packed,
    Partition,
    Prefix,
    Window,
    _runtime,
)
from foveal._bench.regimes import HARD_FOR_8_BITS, hard_for_8_bits
from foveal._core.kernels.contract import Inputs
from foveal._core.ops.operators import describe_call
from foveal._core.planning.plan import Run, Tiling, make_plans
from foveal._runtime import planned
from tests.support.reference import dense_attention
from tests.support.targets import Target

quantising = pytest.importorskip("foveal._core.kernels.common.quantising")

HOPPER = Target("hopper", "cuda", torch.bfloat16)
MOST_ERROR = 0.05


def _numbers(*numbers):
    return torch.tensor(numbers, device="cuda")


def _bools(*shape):
    return torch.rand(shape, device="cuda", generator=torch.Generator("cuda").manual_seed(1)) < 0.4


CASES = {  # The batch, the tokens and the pattern.
    "dense": (2, (1000,), lambda: None),
    "causal": (2, (777,), Causal),
    "window": (1, (1500,), lambda: Window(300, 41)),
    "image": (2, (37, 50), lambda: Neighborhood((21, 33))),
    "large image": (1, (64, 64), lambda: Neighborhood((57, 64))),
    "dilated": (1, (45, 61), lambda: Neighborhood((21, 19), dilation=(2, 3))),
    "globe": (1, (5, 22, 45), lambda: Neighborhood((3, 19, 31), edge=("shift", "cut", "wrap"))),
    "chunks": (1, (900,), lambda: Partition(300, 70)),
    "lengths": (3, (900,), lambda: Lengths(_numbers(900, 0, 131), _numbers(700, 5, 900)) & Causal("end")),
    "starts": (2, (900,), lambda: Lengths(_numbers(600, 131), key_starts=_numbers(77, 700)) & Window(200, 150, "end")),
    "packed": (1, (2500,), lambda: Packed(_numbers(0, 1100, 1100, 1101, 2400)) & Causal()),
    "short packed": (1, (700,), lambda: Packed(_numbers(0, 30, 95, 96, 290, 500, 700))),
    "packed plan": (1, (900,), lambda: Packed(_numbers(0, 70, 100, 500, 880)) & (Causal() | Prefix(20))),
    "padded mask": (2, (600,), lambda: Lengths(_numbers(600, 131)) & Mask(_bools(600, 600))),
    "blocks": (2, (1000,), lambda: Blocks(_bools(2, 4, 8, 8), 128)),
    "cubes": (1, (8, 12, 15), lambda: Blocks(_bools(4, 24, 24), (4, 4, 4))),
    "beside text": (2, (2 + 30 * 40 + 150,), lambda: OnGrid(Neighborhood(25), (30, 40), 2)),
}


def _error(got, want):
    return ((got - want).norm() / want.norm()).item()


def _in_8_bits(inputs, pattern=None, **options):
    assert foveal.explain(*inputs, pattern, precision="8bit", **options).kernel == "hopper 8-bit"
    return foveal.attention(*inputs, pattern, precision="8bit", return_lse=True, **options)


def _exact(inputs, pattern=None, **options):
    wide = {
        name: each.double() if torch.is_tensor(each) and each.is_floating_point() else each
        for name, each in options.items()
    }
    return dense_attention(*(each.double() for each in inputs), pattern, **wide)


def _check(inputs, pattern=None, **options):
    (out, lse), (want, want_lse) = _in_8_bits(inputs, pattern, **options), _exact(inputs, pattern, **options)
    assert _error(out, want) < MOST_ERROR
    assert torch.equal(lse.isinf(), want_lse.isinf())
    assert (lse - want_lse).nan_to_num().abs().max() < 0.15


@pytest.mark.hopper
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("name", CASES)
def test_every_pattern(name, dim):
    """Equal logits and small whole values are exact in 8 bits, and so show a single wrong pair."""
    batch, tokens, make = CASES[name]
    inputs, pattern = HOPPER.inputs(tokens, batch=batch, heads=4, kv_heads=2, dim=dim), make()
    _check(inputs, pattern)
    inputs = [inputs[0] * 0, inputs[1], inputs[2].sign()]
    (out, lse), (want, want_lse) = _in_8_bits(inputs, pattern), _exact(inputs, pattern)
    torch.testing.assert_close(lse.double(), want_lse, atol=1e-4, rtol=0)
    torch.testing.assert_close(out.double(), want, atol=1e-3, rtol=2**-8)


@pytest.mark.hopper
def test_options_and_views():
    fused = torch.randn(2, 4, 500, 3, 128, device="cuda").half().transpose(1, 2)
    query, key, value = fused[:, :300, :, 0], fused[:, :, :2, 1], fused[:, :, :2, 2, :64]
    extras = {"extra_key": key[:, :150] + 2, "extra_value": value[:, 150:300], "extra_mask": _bools(2, 150)}
    _check((query, key, value), Causal("end"), sink=torch.randn(4, device="cuda") + 4, scale=-0.07, **extras)


@pytest.mark.hopper
def test_adaptive_blocks():
    inputs, pattern = HOPPER.inputs((5, 20, 30), batch=1, dim=128), Adaptive((2, 8, 8), keep=0.3) | Neighborhood(3)
    assert _error(_in_8_bits(inputs, pattern)[0], foveal.attention(*inputs, pattern).double()) < MOST_ERROR


@pytest.mark.hopper
@pytest.mark.parametrize("regime", HARD_FOR_8_BITS)
def test_hard_inputs(regime):
    inputs = hard_for_8_bits(regime)
    assert _error(_in_8_bits(inputs)[0], _exact(inputs)[0]) < MOST_ERROR


@pytest.mark.hopper
@pytest.mark.parametrize("junk", [math.nan, 1e30])
@pytest.mark.parametrize("more", [Causal("start"), Causal("start") | Prefix(20)], ids=["band", "plan"])
def test_padding_and_other_sequences_change_no_bit(more, junk):
    for pattern in (
        Packed(_numbers(0, 300, 1000, 1400)) & more,
        Lengths(_numbers(700), key_starts=_numbers(300), query_starts=_numbers(300)) & more,
    ):
        inputs = HOPPER.inputs((1500,), batch=1, dim=128)
        before = _in_8_bits(inputs, pattern)[0][:, 300:1000]
        for tensor in inputs:
            tensor[:, :300], tensor[:, 1000:] = junk, junk
        assert torch.equal(_in_8_bits(inputs, pattern)[0][:, 300:1000], before)


@pytest.mark.hopper
def test_new_lengths_graphs_and_compiled_code():
    def attend(*inputs):
        return foveal.attention(*inputs, Causal(), precision="8bit")

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in 300, 513, 640, 1001, 129:
        inputs = HOPPER.inputs((tokens,), dim=64)
        assert _error(want := attend(*inputs), _exact(inputs, Causal())[0]) < MOST_ERROR
        assert torch.equal(compiled(*inputs), want)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attend(*inputs)
    graph.replay()
    assert torch.equal(out, want)


@pytest.mark.parametrize("name", ["image", "dilated", "globe"])
def test_boxes_of_keys_lie_on_a_grid(name):
    _, tokens, make = CASES[name]
    geometry, box = make()._geometry(tokens, tokens), (1, 8, 16)
    for plan in make_plans(Tiling(geometry, box, box, on_grid=True)):
        origins = plan.runs[:, Run.ORIGIN : Run.ORIGIN + 3]
        assert not np.any(origins[(origins < geometry.column_shape).all(1)] % box)


@planned
def _copies(problem, query, key, value):
    narrow, rows, boxes = quantising.quantise(problem, Inputs(query, key, value), (1, 4, 16))
    return narrow, rows.rates, rows.shifts, *boxes[:3]


def test_the_copies_give_the_logits_and_the_values(device, monkeypatch):
    def to_float8(numbers, *_):  # The interpreter's own rounding drops a carry into the exponent.
        return torch.from_numpy(numbers).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    monkeypatch.setattr("triton.runtime.interpreter._convert_float", to_float8)
    query, key, value = Target("portable", device, torch.float16).inputs((3, 5), (7, 16), batch=1, heads=1, dim=64)
    key += 5
    problem = describe_call(Inputs(query, key, value), Neighborhood(3), -0.125)[0].in_8_bits
    narrow, rates, shifts, keys, values, scales = (each.double() for each in _copies(problem, query, key, value))
    key_scales, value_scales = scales[0, 0, :, :, None, None].unbind(1)
    logits = narrow.view(15, 64) @ (keys[0, 0] * key_scales).view(128, 64)[:112].T
    logits = logits * rates.view(15, 1) * math.log(2) + shifts.view(15, 1)
    torch.testing.assert_close(
        logits, -0.125 * query.view(15, 64).double() @ key.view(112, 64).double().T, atol=0.06, rtol=0
    )
    in_order = (values[0, 0] * value_scales).mT.reshape(8, 4, 2, 2, 64).transpose(1, 2).reshape(128, 64)
    assert _error(in_order[:112], value.view(112, 64)) < 0.04
    assert not in_order[112:].any()


def test_programs_that_take_several_heads_make_the_same_copies(device, monkeypatch):
    inputs = Target("portable", device, torch.float16).inputs((3, 5), (4, 9), batch=1, heads=3, dim=64)
    problem, copies = describe_call(Inputs(*inputs), Neighborhood(3), None)[0].in_8_bits, []
    for share in 1, 2:
        monkeypatch.setattr(quantising, "minimum", lambda *_, share=share: share)
        _runtime.clear()
        copies.append([each.view(torch.uint8) for each in _copies(problem, *inputs)])
    _runtime.clear()
    torch.testing.assert_close(*copies)
