"""The arithmetic of `hopper`'s lazily rescaled softmax, from its own source, without a GPU."""

import math

import pytest
import torch

pytest.importorskip("triton")

from tests.support.one_warp import COLUMNS, ROWS, Warp

KEYS = 8 * COLUMNS
pytestmark = [
    pytest.mark.parametrize("half", [torch.float16, torch.bfloat16]),
    pytest.mark.parametrize("explicit", [False, True], ids=["folded", "explicit"]),
]


def _hold_to_float64(products, half, explicit, scale=1.0, sink=None):
    """Weights and the output are each rounded once, by half a unit."""
    value = torch.randn(KEYS, 8).to(half)
    out, lse = Warp().attend(products, value, scale, None if sink is None else torch.tensor(sink), explicit)
    logits = torch.nn.functional.pad(products.double() * scale, (0, 1), value=-math.inf if sink is None else sink)
    weights = logits.softmax(1).nan_to_num()[:, :-1]
    assert ((out - weights @ value.double()).abs() <= torch.finfo(half).eps * (weights @ value.double().abs())).all()
    torch.testing.assert_close(lse, logits.logsumexp(1).float())


@pytest.mark.parametrize("rise", [0, 1, 3, 8, 12, 100, -100])
def test_logits_that_rise_from_box_to_box(rise, half, explicit):
    products = torch.randn(ROWS, KEYS)
    products[::2] += torch.arange(KEYS) // COLUMNS * rise
    _hold_to_float64(products * 8, half, explicit, scale=1 / 8)


@pytest.mark.parametrize("sink", [None, 20.0])
@pytest.mark.parametrize("spread", [4, 10, 1000])
def test_widely_spread_logits(spread, sink, half, explicit):
    _hold_to_float64(spread * torch.randn(ROWS, KEYS), half, explicit, sink=sink)


@pytest.mark.parametrize("level", [-3e38, -1e9, -200, 0, 200, 1e9, 3e38])
def test_rows_that_first_see_a_late_key_or_none(level, half, explicit):
    products = level * (1 + torch.rand(ROWS, KEYS) / 16) + torch.randn(ROWS, KEYS)
    products[torch.arange(KEYS) < 73 * torch.arange(ROWS)[:, None]] = -math.inf
    _hold_to_float64(products, half, explicit)


def test_a_late_key_that_outweighs_its_row_is_weighed_as_exactly_as_a_peak(half, explicit):
    """Its value is an output's whole numerator, so nothing but the last rounding may show."""
    products, value = torch.full((ROWS, KEYS), -30.0), torch.zeros(KEYS, 256, dtype=half)
    products[:, 0], products[:, 700], value[700] = 0, torch.linspace(5, 14, ROWS), 1 + torch.rand(256)
    out, _ = Warp().attend(products, value, explicit=explicit)
    error = (out - products.double().softmax(1) @ value.double()).abs().max()
    assert error <= 0.51 * torch.finfo(half).eps


@pytest.mark.parametrize("others", [5, 30, math.nan, -math.inf])
def test_a_row_keeps_every_bit_whatever_its_warps_other_rows_hold(others, half, explicit):
    products, value = 2 * torch.randn(ROWS, KEYS), torch.randn(KEYS, 64).to(half)
    changed = products.clone()
    changed[8:] = others * torch.rand(8, KEYS) * (torch.arange(KEYS) // COLUMNS + 1)
    results = [Warp().attend(each, value, 0.7, explicit=explicit) for each in (products, changed)]
    for before, after in zip(*results, strict=True):
        assert torch.equal(before[:8], after[:8])


@pytest.mark.parametrize(("rise", "branches"), [(0, 0), (6, 1), (13, 2)])
def test_only_large_weights_take_a_branch(rise, branches, half, explicit):
    products, warp = torch.zeros(ROWS, KEYS), Warp()
    products[3, 3 * COLUMNS] = rise
    warp.attend(products, torch.zeros(KEYS, 8, dtype=half), explicit=explicit)
    assert warp.votes == [0, 0, branches, 0, 0, 0, 0]
